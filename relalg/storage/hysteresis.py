"""Hysteresis for reordering: decides when a table has stopped changing for long enough that its
order may follow a key again, or its holes be closed.

An order is made anew once the launches since the last change have lost about as much time as that
takes. So whenever the next change comes, at most about half of the time has been wasted.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from relalg.staging.analysis.effects import Effects
from relalg.storage.locality import keys_used
from relalg.storage.storage import Storage
from relalg.storage.tables import ColumnData, TableData

_QUERY = 2  # a loop over CSR loses so many times what a gather from a poor order does


class TableUse(NamedTuple):
    rows: TableData
    effects: Effects
    sweeps: float  # how many times it goes over its whole table


class Amortiser:
    """Counts one run of some launches against the cost of reordering their tables.

    It counts down `compact_after` for the tables that have holes, and `steady_after` for the keys
    that have been changing.
    """

    def __init__(self, storage: Storage, uses: Iterable[TableUse]) -> None:
        self._storage, self._losses = storage, dict[ColumnData, int]()
        changed: set[ColumnData] = set()
        self._visits: dict[TableData, int] = {}
        for rows, effects, sweeps in uses if storage.optimises else ():
            if rows.compact_after:
                self._visits[rows] = self._visits.get(rows, 0) + round(sweeps * rows.count)
            changed.update(map(storage.column, effects.changed))
            for declared in dict.fromkeys(column for column, _ in keys_used(effects)):
                column = storage.column(declared)
                if not (column.is_steady or column.rows.is_output):
                    loss = round(
                        sweeps * column.rows.count * (_QUERY if effects.own_inverses else 1)
                    )
                    self._losses[column] = self._losses.get(column, 0) + loss
        self._losses = {c: loss for c, loss in self._losses.items() if loss and c not in changed}

    def charge_ahead(self) -> None:
        """Count the run before it happens, wherever that alone would pay for a new order."""
        for column, loss in self._losses.items():
            if loss >= column.steady_after:
                self._spend(column, loss)
        for rows, visits in self._visits.items():
            if visits >= (rows.compact_after or 0):
                self._visit(rows, visits)

    def around(self, run: Callable[..., None]) -> Callable[..., None]:
        """Wrap a launch so that each run of it is counted."""

        def counted(*numbers: Any) -> None:
            run(*numbers)
            for column, loss in self._losses.items():
                self._spend(column, loss)
            for rows, visits in self._visits.items():
                self._visit(rows, visits)

        return counted if self._losses or self._visits else run

    def _visit(self, rows: TableData, visits: int) -> None:
        if rows.compact_after:
            rows.compact_after = max(rows.compact_after - visits, 0)
            if not rows.compact_after:
                self._storage.invalidate()

    def _spend(self, column: ColumnData, loss: int) -> None:
        if not column.is_steady:
            column.steady_after = max(column.steady_after - loss, 0)
            if column.is_steady:
                self._storage.review(column)
