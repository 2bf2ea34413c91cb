"""Inverses of keys, in CSR form: for each row, the rows that refer to it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from relalg.backends.cpu.runtime import routines
from relalg.backends.memory import Buffer, Csr, SlicedIndex, zeros
from relalg.staging import messages
from relalg.staging.errors import DataError
from relalg.staging.ir.types import Column
from relalg.storage.tables import MAX_POSITIONS, ColumnData, TableData

Slots = Sequence[tuple[ColumnData, int]]


def by_position(keys: Slots) -> list[NDArray[np.int32]]:
    return [column.places[slot].values() for column, slot in keys]


def by_id(keys: Slots) -> list[NDArray[np.int32]]:
    rows, views = keys[0][0].rows, by_position(keys)
    if rows.order is None and not rows.grid:
        return views
    return [rows.in_host_order(view).reshape(-1) for view in views]


def referrers(keys: routines.Keys, size: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Invert keys, by a counting sort. The rows that hold key `k` are `rows[starts[k] : starts[k +
    1]]`, in ascending order."""
    counts = routines.count(keys, size)
    total = int(counts.sum(dtype=np.int64))
    if total > MAX_POSITIONS:
        raise DataError(messages.INVERSE_TOO_LARGE.format(most=MAX_POSITIONS))
    # Each key's cursor starts at its list, and ends at the next one's.
    starts, rows = zeros(size + 1, np.int32), zeros(total, np.int32)
    np.cumsum(counts[:-1], out=starts[2:])
    del counts
    routines.distribute(keys, starts[1:], 1, rows)
    return starts, rows


@dataclass
class Copy:
    """One slot of the referrers, in an inverse's order: see `copies`."""

    column: ColumnData
    slot: int
    target: TableData | None  # of a key
    buffer: Buffer
    version: int = 0  # the field's, when it was copied
    uses: int = 0  # launches that have read it since then

    @property
    def is_key(self) -> bool:
        return self.slot in self.column.key_slots


_Copies = weakref.WeakKeyDictionary[Column, list[Copy]]


class InverseIndex:
    """The CSR of one inverse. It is built when first needed, and again after its keys change."""

    def __init__(self, keys: Slots, target: TableData) -> None:
        self.keys, self.target = keys, target
        self.is_stale = True
        self._csr = Csr(Buffer(), Buffer())
        self.sliced: SlicedIndex | None = None  # see `sliced_index`
        # In the order of the sliced index, and in that of the CSR. They go with a dropped field.
        self.copies = _Copies(), _Copies()

    def copied(self, *, in_csr: bool) -> dict[tuple[Column, int], Copy]:
        return {(field, x.slot): x for field, each in self.copies[in_csr].items() for x in each}

    def note_change(self, changed: ColumnData | TableData) -> None:
        """Drop what follows a field's keys, or a table's order."""
        is_own = changed in (self.target, self.keys[0][0].rows, *(key for key, _ in self.keys))
        self.is_stale |= is_own
        if is_own:
            self.sliced = None
        for in_csr in False, True:
            copies = self.copied(in_csr=in_csr).values()
            if is_own or any(changed in (x.column, x.target) for x in copies):
                self.copies[in_csr].clear()

    def csr(self) -> Csr:
        if self.is_stale:
            starts, ids = referrers(by_id(self.keys), self.target.capacity)
            self._csr.starts.fill(starts)
            self._csr.entries.fill(self.keys[0][0].rows.positions_of(ids))
            self.is_stale = False
        return self._csr
