"""Writes a mesh's file whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from relalg.staging.errors import DataError
from relalg.support.replacing import scratch_for


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path, which takes the place of `path` if the block succeeds."""
    try:
        with scratch_for(path) as scratch:
            yield scratch
    except OSError as error:
        raise DataError(
            f"{path}: cannot be written ({error.strerror}). Check the folder and its free space."
        ) from None
