"""Reads the shares of a table's rows that were written apart, as by several ranks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.checkpoints import hints
from relalg.checkpoints.container import Reader
from relalg.checkpoints.manifest import Record, damaged
from relalg.staging.ir.types import Column, stored_as
from relalg.storage.tables import TableData

Types = list[np.dtype[Any]]


def types_of(column: Column) -> Types:
    return [stored_as(slot).dtype for slot in column.slots]


class TableParts:
    """Reads one table's arrays. They come in the file's order of rows, which is the parts' end to
    end.

    A `row_range` of that order is read without any checksum being tested.
    """

    def __init__(self, reader: Reader, entries: list[Record], rows: TableData) -> None:
        self._reader, self._what = reader, f"the list of rows of {rows.table}"
        self._entries, self._counts = entries, [entry.get("rows", int) for entry in entries]
        if not entries or sum(self._counts) != rows.count:
            raise damaged(f"the parts of {rows.table} do not add up to it")

    def ids(self, row_range: range | None = None) -> NDArray[Any] | None:
        """Each row's id, or None if the file's order is that of the ids."""
        if not any(entry.has("ids") for entry in self._entries):
            return None
        blocks = [entry.get("ids", int) for entry in self._entries]
        (ids,) = self._arrays(blocks, [np.dtype(np.int32)], self._what, row_range)
        if ids.min(initial=0) < 0 or ids.max(initial=-1) >= sum(self._counts):
            raise damaged(f"{self._what} loses a row")
        return ids

    def check_each_once(self, ids: NDArray[Any], count: int) -> None:
        if not hints.is_permutation(ids, count):
            raise damaged(f"{self._what} loses a row")

    def slots(
        self, blocks: list[int], column: Column, row_range: range | None = None
    ) -> Iterator[NDArray[Any]]:
        """An array for each slot of a field. Sizes are checked at the call, so before the field
        takes any memory."""
        return self._arrays(blocks, types_of(column), column.name, row_range)

    def _arrays(
        self, blocks: list[int], types: Types, what: str, row_range: range | None
    ) -> Iterator[NDArray[Any]]:
        if len(blocks) != len(self._counts):
            raise damaged(f"{what} has the wrong number of parts")
        pairs = list(zip(blocks, self._counts, strict=True))
        for block, count in pairs:
            self._reader.claim(block, types, count, what)
        if row_range is not None:
            return (self._pieces(pairs, types, slot, row_range) for slot in range(len(types)))
        streams = [self._reader.stream(block, types, count) for block, count in pairs]
        # Being strict, zip takes each stream to its end, where its checksum is tested.
        return (p[0] if len(p) == 1 else np.concatenate(p) for p in zip(*streams, strict=True))

    def _pieces(
        self, blocks: list[tuple[int, int]], types: Types, slot: int, row_range: range
    ) -> NDArray[Any]:
        dtype, before = types[slot], sum(earlier.itemsize for earlier in types[:slot])
        found, first = [np.empty(0, dtype)], 0
        for block, count in blocks:
            start, stop = max(row_range.start - first, 0), min(row_range.stop - first, count)
            if start < stop:
                offset = before * count + start * dtype.itemsize
                found.append(self._reader.piece(block, offset, dtype, stop - start))
            first += count
        return np.concatenate(found)
