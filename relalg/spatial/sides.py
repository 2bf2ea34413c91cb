"""The rows on one side of a join. Programs name them by id, which survives renumbering."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.primitives.arrays import integers
from relalg.primitives.workspace import Workspace
from relalg.staging.ir.builder import Expr
from relalg.staging.ir.types import Table
from relalg.storage.tables import TableData
from relalg.storage.versions import Snapshot

MEMBERS = tuple(integers(f"members {role}") for role in (0, 1))
POSITIONS = tuple(integers(f"positions {role}") for role in (0, 1))


class Side(NamedTuple):
    """What generated code must know of a set. `role` is 0 on the left, and 1 on the right."""

    table: Table
    role: int
    is_subset: bool
    is_moved: bool  # ids are not positions

    def member(self, i: Expr) -> Expr:
        """The id of the set's `i`-th row."""
        return i.code.load(MEMBERS[self.role], i) if self.is_subset else i

    def key(self, row_id: Expr) -> Expr:
        position = row_id.code.load(POSITIONS[self.role], row_id) if self.is_moved else row_id
        return position.to(self.table)

    def name(self, row_id: Expr) -> list[str | Expr]:
        return [f"{self.table}[", row_id, "]"]


class Members:
    """Keeps a set's ids, and its table's map from id to position, in a workspace."""

    def __init__(
        self, space: Workspace, role: int, rows: TableData, subset: Snapshot | None
    ) -> None:
        self._space, self._role, self.rows, self.subset = space, role, rows, subset
        self._order: tuple[Any, ...] = ()
        self._ids: NDArray[np.int64] | None = None  # as the workspace has them

    @property
    def count(self) -> int:
        return self.rows.count if self.subset is None else self.subset.count

    def side(self) -> Side:
        """Upload those arrays if they have changed, and return the set's `Side`."""
        rows = self.rows
        if self.subset is not None and (ids := self.subset.ids()) is not self._ids:
            self._space.write(MEMBERS[self._role], ids)
            self._ids = ids
        is_moved = rows.row_ids is not None or rows.grid is not None
        if is_moved and self._order != (rows.row_ids, rows.shape):
            positions = rows.positions_of(np.arange(rows.count, dtype=np.int32))
            self._space.write(POSITIONS[self._role], positions)
            self._order = rows.row_ids, rows.shape
        return Side(rows.table, self._role, self.subset is not None, is_moved)
