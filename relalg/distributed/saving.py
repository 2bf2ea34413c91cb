"""Saves a store that ranks share. Each writes its own rows into one file, as a part of each table.

The first rank makes the file, adds the globals and the manifest, and renames it once every other
has synced its blocks.
"""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import NDArray

from relalg.checkpoints import container, external_fields
from relalg.checkpoints.container import ContainerWriter
from relalg.checkpoints.external_fields import External
from relalg.checkpoints.parts import types_of
from relalg.checkpoints.saving import Saving
from relalg.distributed.channel import Channel
from relalg.distributed.rank_state import RankState
from relalg.staging.errors import DataError
from relalg.staging.ir.types import Column
from relalg.storage.tables import TableData

_T = TypeVar("_T")


def digest_of_path(path: Path) -> int:
    return zlib.crc32(os.fsencode(path))


def together(channel: Channel, preface: str, attempt: Callable[[], _T]) -> _T:
    """In lockstep, do one step on the file. One rank's failure is every rank's `DataError`."""

    def explained() -> _T:
        with container.AsDataError(preface):
            return attempt()

    return channel.together(explained)


def save(rank_state: RankState, path: str | PathLike[str]) -> None:
    channel, is_first = rank_state.channel, rank_state.channel.rank == 0
    with (
        rank_state.call(
            "saving a checkpoint", lambda: container.path_of(path), digest_of_path
        ) as target,
        contextlib.ExitStack() as stack,
    ):

        def step(attempt: Callable[[], _T]) -> _T:
            return together(channel, f"cannot save {target}: ", attempt)

        def write() -> tuple[ContainerWriter, dict[str, Any]]:
            writer = ContainerWriter(file, has_ends=is_first)
            manifest = _SharedSaving(rank_state, writer, counts).write(used)
            file.flush()
            os.fsync(file.fileno())
            if not is_first:
                file.close()  # a network's file system may report a failure only now
            return writer, manifest

        def finish() -> None:
            if is_first:
                for theirs in digests:
                    for number, digest in theirs.items():
                        writer.blocks[number]["sha256"] = digest
                writer.finish(manifest)
                file.close()
                stack.close()

        used = _common_externals(rank_state)
        owned = {
            rows: rank_state.tables.of(t).ownership.owned
            for t, rows in rank_state.whole.tables.items()
        }
        counts = {rows: channel.counts(len(ids)).tolist() for rows, ids in owned.items()}
        made = step(lambda: stack.enter_context(container.replacing(target)) if is_first else None)
        scratch: Path = channel.comm.bcast(made)
        file = step(lambda: _opened(scratch))
        stack.callback(_close, file)
        writer, manifest = step(write)
        ours = {i: block["sha256"] for i, block in enumerate(writer.blocks) if "sha256" in block}
        digests = channel.comm.gather(ours) or []
        step(finish)


def _opened(scratch: Path) -> BinaryIO:
    try:
        return scratch.open("r+b")
    except FileNotFoundError:
        raise DataError("its folder is not one that all ranks share") from None


def _close(file: BinaryIO) -> None:
    """Close a file quietly. What could not be written fails again here, after the ranks have agreed
    on the error."""
    with contextlib.suppress(OSError):
        file.close()


def _common_externals(rank_state: RankState) -> list[External]:
    """The fields that all ranks still have, in one order, and on the first rank its globals."""
    used, name = external_fields.in_use(rank_state.whole), rank_state.tables.name
    fields = {name(each.target): each for each in used if isinstance(each.target, Column)}
    first, *others = rank_state.channel.comm.allgather(list(fields))
    common = set(first).intersection(*others)
    globals_ = [each for each in used if each.table is None and rank_state.channel.rank == 0]
    return [fields[number] for number in first if number in common] + globals_


class _SharedSaving(Saving):
    """Writes this rank's rows as one part of each table. It sends no message, so it may fail on any
    rank."""

    def __init__(
        self, rank_state: RankState, writer: ContainerWriter, counts: dict[TableData, list[int]]
    ) -> None:
        super().__init__(rank_state.whole, writer)
        self._tables, self._rank, self._counts = rank_state.tables, rank_state.channel.rank, counts

    def _parts(self, rows: TableData) -> list[dict[str, int]]:
        ids = self._tables.of(rows.table).ownership.owned.astype(np.int32, copy=False)
        blocks = self._side_by_side(rows, ids.itemsize, [ids])
        return [{"rows": n, "ids": b} for n, b in zip(self._counts[rows], blocks, strict=True)]

    def _blocks(self, column: Column) -> list[int]:
        types = types_of(column)
        slots = (
            self._tables.take(column, None, [slot])[0].astype(dtype, copy=False)
            for slot, dtype in enumerate(types)
        )
        width = sum(dtype.itemsize for dtype in types)
        return self._side_by_side(self._storage.rows(column.table), width, slots)

    def _side_by_side(self, rows: TableData, width: int, ours: Iterable[NDArray[Any]]) -> list[int]:
        """A block for each rank, with `width` bytes for each of its rows."""
        return [
            self._writer.block(ours) if rank == self._rank else self._writer.skip(width * count)
            for rank, count in enumerate(self._counts[rows])
        ]
