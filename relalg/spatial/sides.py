"""The rows on one side of a join.

An index names a row by a handle. A tree's is the id, which survives renumbering. A hash is built
anew when rows move, so its handle is the position: it then reads the table in the stored order.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.primitives.arrays import integers
from relalg.primitives.workspace import Workspace
from relalg.staging import ir
from relalg.staging.ir.builder import Expr
from relalg.staging.ir.types import Scalar, Table
from relalg.storage.tables import TableData
from relalg.storage.versions import Snapshot

MEMBERS = tuple(integers(f"members {role}") for role in (0, 1))
OCCUPIED = tuple(integers(f"the positions of members {role}") for role in (0, 1))
POSITIONS = tuple(integers(f"positions {role}") for role in (0, 1))


class Side(NamedTuple):
    """What generated code must know of a set. `role` is 0 on the left, and 1 on the right."""

    table: Table
    role: int
    is_subset: bool
    is_moved: bool  # ids are not positions
    by_position: bool = False  # its handles are positions

    def member(self, i: Expr) -> Expr:
        """The handle of the set's `i`-th row. Handles ascend."""
        members = OCCUPIED if self.by_position else MEMBERS
        return i.code.load(members[self.role], i) if self.is_subset else i

    def key(self, handle: Expr) -> Expr:
        is_id = self.is_moved and not self.by_position
        return (handle.code.load(POSITIONS[self.role], handle) if is_id else handle).to(self.table)

    def row_id(self, handle: Expr) -> Expr:
        if not self.by_position:
            return handle
        return handle.code.compute(ir.RowId(Scalar.I32, args=(self.key(handle).node,)))

    def name(self, row_id: Expr) -> list[str | Expr]:
        return [f"{self.table}[", row_id, "]"]


class Members:
    """Keeps a set's ids, and its table's map from id to position, in a workspace."""

    def __init__(
        self, space: Workspace, role: int, rows: TableData, subset: Snapshot | None
    ) -> None:
        self._space, self._role, self.rows, self.subset = space, role, rows, subset
        self._order: tuple[Any, ...] = ()
        self._placed: tuple[Any, ...] = ()  # what `OCCUPIED` was listed for
        self._has_gaps = False
        self._ids: NDArray[np.int64] | None = None  # as the workspace has them

    @property
    def count(self) -> int:
        return self.rows.count if self.subset is None else self.subset.count

    def side(self, *, by_position: bool = False) -> Side:
        """Upload those arrays if they have changed, and return the set's `Side`."""
        rows = self.rows
        if by_position and rows.row_ids is not None:
            return Side(rows.table, self._role, self._list_positions(), True, by_position=True)
        if self.subset is not None and (ids := self.subset.ids()) is not self._ids:
            self._space.write(MEMBERS[self._role], ids)
            self._ids = ids
        is_moved = rows.row_ids is not None or rows.grid is not None
        if is_moved and self._order != (rows.row_ids, rows.shape):
            positions = rows.positions_of(np.arange(rows.count, dtype=np.int32))
            self._space.write(POSITIONS[self._role], positions)
            self._order = rows.row_ids, rows.shape
        return Side(rows.table, self._role, self.subset is not None, is_moved)

    def _list_positions(self) -> bool:
        """Upload the set's positions, unless they are all those below its count. Say which."""
        rows, ids = self.rows, None if self.subset is None else self.subset.ids()
        if self._placed[:2] != (rows.orders, rows.generation) or self._placed[2] is not ids:
            positions = rows.occupied() if ids is None else np.sort(rows.positions_of(ids))
            self._has_gaps = bool(len(positions) and positions[-1] >= len(positions))
            if self._has_gaps:
                self._space.write(OCCUPIED[self._role], positions)
            self._placed = rows.orders, rows.generation, ids
        return self._has_gaps
