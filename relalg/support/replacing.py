"""Replaces a file so that a reader, or a crash, finds either the old one or the new one."""

from __future__ import annotations

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def scratch_for(path: Path) -> Iterator[Path]:
    """An empty file, which takes the place of `path` only once all of it is on the disk."""
    target = Path(os.path.realpath(path))  # write through a link, not over it
    scratch = target.parent / f".{target.name[:48]}.{secrets.token_hex(6)}.partial"
    scratch.touch(exist_ok=False)
    try:
        # From the start, nobody else may read what they could not read before.
        _copy_mode(target, scratch, stat.S_IRUSR | stat.S_IWUSR)
        yield scratch
        with scratch.open("rb+") as file:
            _copy_mode(target, scratch)
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        with suppress(OSError):
            scratch.unlink()
    with suppress(OSError):  # not every system can sync a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _copy_mode(source: Path, target: Path, extra: int = 0) -> None:
    with suppress(OSError):  # there is no earlier file, or no modes here
        target.chmod(stat.S_IMODE(source.stat().st_mode) | extra)
