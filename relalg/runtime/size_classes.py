"""Keeps launches bound while joins replace the rows of their tables.

Work over such a table is divided for a nominal size, and each launch reads the true one. The
nominal size depends on the true one alone, so a restarted run reduces in the same order.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Generic, TypeVar

from relalg.runtime.colouring import keys_followed
from relalg.runtime.context import Context
from relalg.runtime.sparse_cells import Premises
from relalg.staging.ir.types import Column
from relalg.staging.stage import Staged
from relalg.storage.tables import ColumnData, Dependent, TableData

_T = TypeVar("_T")
_MOST_KEPT = 3  # each may hold accumulators


def nominal(count: int) -> int:
    """The middle of a count's size class. Counts up to 255 are one class, and then each fourfold
    range is."""
    return 1 << (max(count.bit_length(), 8) - 1 | 1)


class SizeClassCache(Generic[_T]):
    """A cache of what was bound for some staged code in this epoch, by nominal size."""

    def __init__(self, context: Context, *, has_subsets: bool) -> None:
        self._storage, self._is_elastic = context.storage, context.device.optimises
        self._epoch = -1
        self._kept: dict[Hashable, _T] = {}
        self._tables: list[TableData] = []
        self._rigid: set[TableData] = set()  # a binding is for their present rows alone
        self._launched: set[TableData] = set()
        self._keys: list[ColumnData] = []  # whose checks are dropped while they are all set
        self._by_blocks = context.device.lanes > 1 and not has_subsets
        self._sparse = Premises(self._storage, [], by_blocks=False)
        self._coloured_by: list[ColumnData] = []

    @property
    def is_current(self) -> bool:
        return self._epoch == self._storage.epoch

    def find(self) -> _T | None:
        return self._kept.get(self._premises()) if self.is_current else None

    def keep(self, bound: _T, every: Collection[Staged]) -> _T:
        if not self.is_current:
            self._kept = {}
            self._analyse(every)
            self._epoch = self._storage.epoch
        if self._sparse.grids:  # their earlier states seldom come back
            self._kept = {}
        self._kept = dict(list(self._kept.items())[1 - _MOST_KEPT :]) | {self._premises(): bound}
        return bound

    def depend(self, dependent: Dependent) -> None:
        """Mark something as valid, until the epoch or the rows of one of the tables change."""
        for rows in (*self._tables, *self._sparse.grids):
            rows.dependents.add(dependent)
        dependent.epoch = self._epoch

    def _analyse(self, every: Collection[Staged]) -> None:
        storage, each = self._storage, [staged.effects for staged in every]
        self._tables = list({storage.rows(t): None for effects in each for t in effects.tables})
        self._sparse = Premises(storage, [x.program for x in every], by_blocks=self._by_blocks)
        self._launched = {storage.rows(staged.program.table) for staged in every}
        accesses = [a for effects in each for a in effects.accesses]
        self._rigid = {  # an accumulator has its table's size
            storage.rows(a.target.table)
            for a in accesses
            if isinstance(a.target, Column) and a.reduces and not a.own
        }
        # Whether an empty grid is an error depends on whether there are rows to run.
        if not self._is_elastic or any(rows.is_empty_grid for rows in self._tables):
            self._rigid = set(self._tables)
        for staged in every:
            if staged.program.is_sweep:  # a colouring is of the present rows
                self._rigid.update(map(storage.rows, staged.effects.tables))
        self._coloured_by = [key for staged in every for key in keys_followed(storage, staged)]
        used = [column for effects in each for column in effects.required]
        used += [key for effects in each for inverse in effects.inverses for key, _ in inverse.keys]
        self._keys = list(dict.fromkeys(map(storage.column, used)))

    def _premises(self) -> Hashable:
        sizes = [
            rows.generation
            if rows in self._rigid
            else rows in self._launched and nominal(rows.count)
            for rows in self._tables
            if rows.is_output
        ]
        sizes += [key.key_changes for key in self._coloured_by]
        outputs = [rows.is_output for rows in self._tables]
        complete = [key.check_complete() for key in self._keys if key.rows.is_output]
        return *outputs, *sizes, *complete, self._sparse.now()
