"""Reads and writes the file's container: a header, blocks of bytes, a manifest and a trailer. Every
byte is validated or under a checksum."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import stat
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from relalg.checkpoints.manifest import Record, damaged, pick
from relalg.staging.errors import DataError
from relalg.support.replacing import scratch_for

VERSION = 1
_MAGIC = b"\x89relalg\r\n\x1a\n\0"  # a transfer as text spoils it, as it does PNG's
_HEADER = struct.Struct("<12sI")
_TRAILER = struct.Struct("<Q32s")
SPARSE_GRIDS = "sparse grids"  # what a manifest may require
_LARGEST_MANIFEST = 1 << 26
_PIECE = 1 << 20


def path_of(path: object) -> Path:
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or not name or "\0" in name:
        raise DataError(f"a checkpoint needs the path of a file, not {path!r}")
    return Path(name)


class AsDataError:
    """Makes the system's errors in a block `DataError`s, and puts a preface on all of those.

    It is no generator, whose frame would keep the error, and so the store, in a reference cycle.
    """

    def __init__(self, preface: str = "") -> None:
        self._preface = preface

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, OSError):
            raise DataError(f"{self._preface}{error.strerror or error}") from error
        if isinstance(error, DataError):
            raise DataError(f"{self._preface}{error}") from None


def replacing(path: Path) -> contextlib.AbstractContextManager[Path]:
    """A new file, which takes the place of `path` only once all of it is on the disk."""
    if path.exists() and not path.is_file():
        raise DataError("something other than a file has that name")
    return scratch_for(path)


class ContainerWriter:
    """Writes blocks and a manifest. Several writers may fill one file, if each skips the others'
    blocks and one `has_ends`: the header and the trailer."""

    def __init__(self, file: BinaryIO, *, has_ends: bool = True) -> None:
        self._file = file
        self.blocks: list[dict[str, Any]] = []
        if has_ends:
            file.write(_HEADER.pack(_MAGIC, VERSION))
        else:
            file.seek(_HEADER.size)

    def skip(self, size: int) -> int:
        """Leave room for another writer's block, whose checksum must be added before `finish`."""
        self._file.seek(size, os.SEEK_CUR)
        self.blocks.append({"size": size})
        return len(self.blocks) - 1

    def block(self, arrays: Iterable[NDArray[Any]]) -> int:
        """Write arrays end to end, one in memory at a time. Return the block's number."""
        digest, size = hashlib.sha256(), 0
        for array in arrays:
            flat = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
            data = flat.view(np.uint8).data
            digest.update(data)
            size += self._file.write(data)
        self.blocks.append({"size": size, "sha256": digest.hexdigest()})
        return len(self.blocks) - 1

    def finish(self, manifest: dict[str, Any]) -> None:
        text = json.dumps({**manifest, "blocks": self.blocks}).encode()
        if len(text) > _LARGEST_MANIFEST:
            raise DataError("the store has too many fields for a checkpoint")
        self._file.write(text + _TRAILER.pack(len(text), hashlib.sha256(text).digest()))


def opened(path: Path) -> BinaryIO:
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
        raise DataError("it is not a file")
    return path.open("rb")


class Reader:
    """Reads and verifies a file. No block is claimed twice, so what it allocates is bounded by the
    size of the file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.manifest, self.length = self._read_manifest()
        for feature in self.manifest.items("requires", str):
            if feature != SPARSE_GRIDS:
                raise DataError(f"it needs {feature!r:.80}, which a later release of relalg has")
        blocks = self.manifest.records("blocks")
        self._sizes = [block.get("size", int) for block in blocks]
        self._digests = [block.get("sha256", str) for block in blocks]
        self._starts = list(itertools.accumulate(self._sizes, initial=_HEADER.size))
        if self._starts[-1] != self.length:
            raise damaged("its blocks do not fill it")
        self._names: dict[int, str] = {}  # of the blocks that are claimed
        self._untested = set(range(len(blocks)))

    def _read_manifest(self) -> tuple[Record, int]:
        header = self._file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise DataError("it is not a relalg checkpoint")
        version = _HEADER.unpack(header)[1]
        if version != VERSION:
            raise DataError(f"its format is version {version}, and this release reads {VERSION}")
        end = self._file.seek(0, os.SEEK_END) - _TRAILER.size
        if end < _HEADER.size:
            raise damaged("it is cut short")
        size, digest = _TRAILER.unpack(self._bytes(end, _TRAILER.size))
        self.fingerprint: bytes = digest
        if size > min(end - _HEADER.size, _LARGEST_MANIFEST):
            raise damaged("it is cut short, or its end is overwritten")
        text = self._bytes(end - size, size)
        if hashlib.sha256(text).digest() != digest:
            raise damaged("it is cut short, or its manifest fails its checksum")
        try:
            return Record(json.loads(text.decode()), "the whole"), end - size
        except (ValueError, RecursionError):
            raise damaged("its manifest is not JSON") from None

    def _bytes(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        data = self._file.read(size)
        if len(data) != size:
            raise damaged("it shrank while it was read")
        return data

    def size(self, number: object) -> int:
        return pick(self._sizes, number, "block")

    def claim(self, number: int, dtypes: list[np.dtype[Any]], count: int, what: str) -> None:
        """Reserve a block for one use, and check that it holds `count` values of each type."""
        if self.size(number) != count * sum(dtype.itemsize for dtype in dtypes):
            raise damaged(f"{what} has the wrong number of values")
        if number in self._names:
            raise damaged(f"{what} shares its block")
        self._names[number] = what

    def arrays(
        self, number: int, dtypes: list[np.dtype[Any]], count: int, what: str
    ) -> Iterator[NDArray[Any]]:
        self.claim(number, dtypes, count, what)
        return self.stream(number, dtypes, count)

    def stream(
        self, number: int, dtypes: list[np.dtype[Any]], count: int
    ) -> Iterator[NDArray[Any]]:
        """A claimed block's arrays. They are known to be sound only once all are taken."""
        digest, start = hashlib.sha256(), self._starts[number]
        for dtype in dtypes:
            data = self._bytes(start, count * dtype.itemsize)
            start += len(data)
            digest.update(data)
            yield self._decoded(number, data, dtype)
        self._test(number, digest.hexdigest())

    def piece(self, number: int, offset: int, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
        """Values from `offset` bytes into a claimed block. Its checksum remains to be tested."""
        data = self._bytes(self._starts[number] + offset, count * dtype.itemsize)
        return self._decoded(number, data, dtype)

    def _decoded(self, number: int, data: bytes, dtype: np.dtype[Any]) -> NDArray[Any]:
        if dtype.kind == "b" and np.frombuffer(data, np.uint8).max(initial=0) > 1:
            raise damaged(f"{self._names[number]} has a Bool that is neither true nor false")
        return np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype, copy=False)

    def _test(self, number: int, digest: str) -> None:
        if digest != self._digests[number]:
            raise damaged(f"{self._names.get(number, f'block {number}')} fails its checksum")
        self._untested.discard(number)

    def check_the_rest(self, reader: int = 0, readers: int = 1) -> None:
        """Test the checksums of the blocks that were not read, so that a damaged file is refused
        whichever parts of it this store uses.

        Among several readers, each tests the blocks that start in its range of the file.
        """
        for number in sorted(self._untested):
            first, stop = self._starts[number : number + 2]
            if first * readers // (self.length + 1) == reader:
                digest = hashlib.sha256()
                for start in range(first, stop, _PIECE):
                    digest.update(self._bytes(start, min(_PIECE, stop - start)))
                self._test(number, digest.hexdigest())
