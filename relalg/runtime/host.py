"""Rows as objects on the host, which read their fields and follow their keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relalg.backends.grid import GridAddressing
from relalg.runtime.context import Context
from relalg.staging import messages
from relalg.staging.errors import DataError
from relalg.staging.ir.types import NO_ROW, Column, Inverse, Table
from relalg.staging.tracing.symbols import typed
from relalg.staging.tracing.trace import const
from relalg.storage.tables import TableData
from relalg.typed import kinds
from relalg.typed.kinds import KeyKind


@dataclass(frozen=True)
class Handle:
    """Names a row by its stable id, which survives renumbering and edits."""

    context: Context
    rows: TableData
    stable_id: int
    hint: int = field(default=-1, compare=False)  # its position, if it was made by an open edit

    @classmethod
    def of(cls, context: Context, rows: TableData, row_id: int) -> Handle:
        rows.flush()
        return cls(context, rows, int(rows.stable_ids_of(row_id)))

    def __str__(self) -> str:
        self.rows.flush()
        found = self.rows.id_of(self.stable_id)
        return f"{self.rows.table}[{'gone' if found is None else found}]"

    def _found(self, number: int | None) -> int:
        if number is None and self.rows.table.is_sparse:
            raise DataError(f"the cell {self.coordinates()} of {self.rows.table} is not active")
        if number is None:
            raise DataError(
                f"this row of {self.rows.table} has been deleted or replaced. Take another from "
                f"store.all({self.rows.table})"
            )
        return number

    @property
    def row_id(self) -> int:
        self.rows.flush()
        return self._found(self.rows.id_of(self.stable_id))

    @property
    def is_gone(self) -> bool:
        """Whether the row has been deleted. Asking does not end an open edit phase."""
        rows = self.rows
        rows.refresh()
        allocator = rows.allocator
        return (
            allocator.position(self.stable_id, self.hint)
            if allocator
            else rows.id_of(self.stable_id)
        ) is None

    @property
    def replaced(self) -> Table | None:
        """Its table, if a join or a checkpoint has since replaced all of that."""
        return self.rows.table if self.stable_id < self.rows.first_stable_id else None

    def row(self) -> Any:
        row = object.__new__(self.rows.table.relation)
        object.__setattr__(row, "__row__", self)
        return row

    @property
    def position(self) -> int:
        rows = self.rows
        rows.refresh()
        if rows.allocator is not None:
            return self._found(rows.allocator.position(self.stable_id, self.hint))
        return int(rows.positions_of(np.array([self._found(rows.id_of(self.stable_id))]))[0])

    def _rows_at(self, rows: TableData, positions: Any) -> list[Any]:
        at = np.asarray(positions)
        stable_ids = (
            rows.allocator.stable_ids_at(at)
            if rows.allocator
            else rows.stable_ids_of(rows.ids_at(at))
        )
        return [
            Handle(self.context, rows, *x).row()
            for x in zip(stable_ids.tolist(), at.tolist(), strict=True)
        ]

    def resolve(self, table: Table) -> Table:
        return self.context.storage.resolve(table)

    def read(self, column: Column) -> Any:
        with self.context.access("reading a row", flushes=False) as storage:
            parts, values = [], [0] * len(column.slots)
            if not (self.rows.table.is_sparse and self.is_gone):
                values = self.context.executor.read_row(column, self)
            for leaf, value in zip(kinds.leaves(column.kind), values, strict=True):
                if not isinstance(leaf, KeyKind):
                    parts.append(typed(const(leaf.type, value)))
                elif value != NO_ROW:
                    parts += self._rows_at(storage.rows(leaf.type), [value])
                elif leaf.nullable:
                    parts.append(None)
                else:
                    raise DataError(messages.UNSET_KEY.format(field=column, row=self.row_id))
        return kinds.assemble(column.kind, iter(parts))

    def referrers(self, inverse: Inverse) -> list[Any]:
        with self.context.access("a query") as storage:
            found = self.context.executor.referrers(inverse, self)
            return self._rows_at(storage.rows(inverse.table), found)

    def coordinates(self) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(self.stable_id, self.rows.extent)))

    def cell(self, table: Table, coordinates: Sequence[int]) -> Any:
        rows = self.context.storage.rows(table)
        if not rows.table.axes or rows.is_empty_grid:
            raise DataError(f"{rows.table} has no cells. Add it with a shape")
        grid = GridAddressing(rows.extent, rows.table.periodic, 1)
        return Handle(self.context, rows, int(grid.id_of_cell(coordinates))).row()
