"""The disk cache of compiled code, for every device. Any failure counts as a cache miss."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

_LIMIT = 512 << 20  # bytes
_BLOCK = 4096  # the least that a file takes on disk
_CHECKSUM = 32  # bytes, at the start of each entry
# The folder may be the user's choice and hold their files. The tail marks an unfinished write.
_OURS = re.compile(r"[0-9a-f]{64}\.relalg(\.[0-9a-f]{16})?")


def digest(*parts: str) -> str:
    """A key that depends on each of `parts`, and on where one ends and the next begins."""
    state = hashlib.sha256()
    for part in parts:
        data = part.encode("utf-8", "surrogatepass")
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()


def directory() -> Path | None:
    """The cache's folder, which need not exist yet, or None if the cache is off."""
    chosen = os.environ.get("RELALG_CACHE_DIR")
    try:
        if chosen is None:
            return _user_caches() / "relalg"
        return Path(chosen).expanduser() if chosen else None
    except RuntimeError:  # the user has no home
        return None


def load(key: str) -> bytes | None:
    """What was saved under `key`, if it is still there and whole."""
    path = _path(key)
    if path is None:
        return None
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    data = entry[_CHECKSUM:]
    if entry[:_CHECKSUM] != _checksum(key, data):
        return None
    with suppress(OSError):
        os.utime(path)  # pruning spares what is in use
    return data


def save(key: str, data: bytes) -> None:
    """Keep `data` under `key`, if the folder allows. Readers see all of it or none."""
    path = _path(key)
    if path is None:
        return
    checksum = _checksum(key, data)
    unfinished = path.with_name(f"{path.name}.{os.urandom(8).hex()}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # entries are run as code
        unfinished.write_bytes(checksum + data)
        unfinished.replace(path)
    except OSError:
        with suppress(OSError):
            unfinished.unlink()
        return
    # Pruning lists the folder, so do it about once for each 32nd of the limit that is written.
    # The checksum serves as a random number, so short-lived processes need no shared count.
    if int.from_bytes(checksum, "little") % (_LIMIT // 32) < max(len(data), _BLOCK):
        _prune(path.parent)


def _user_caches() -> Path:
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local")
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches"
    chosen = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return chosen if chosen.is_absolute() else Path.home() / ".cache"


def _path(key: str) -> Path | None:
    folder = directory()
    return None if folder is None else folder / f"{digest(key)}.relalg"


def _checksum(key: str, data: bytes) -> bytes:
    """Hash the data and its key, so that a sound entry under another's name fails too."""
    return hashlib.sha256(digest(key).encode() + data).digest()


def _prune(folder: Path) -> None:
    """Delete the least recently used entries, until the rest fit the limit."""
    entries: list[tuple[int, int, str]] = []
    with suppress(OSError), os.scandir(folder) as listing:
        for entry in listing:
            if _OURS.fullmatch(entry.name):
                with suppress(OSError):  # another process may be pruning too
                    status = entry.stat(follow_symlinks=False)
                    entries.append((status.st_mtime_ns, max(status.st_size, _BLOCK), entry.name))
    total = 0
    for _, size, name in sorted(entries, reverse=True):
        total += size
        if total > _LIMIT:
            with suppress(OSError):
                (folder / name).unlink()
