"""The rows of one table that this rank holds: its own, and ghosts of others."""

from __future__ import annotations

from relalg.distributed.ids import Box, Ids, find
from relalg.distributed.ownership import Ownership
from relalg.staging.ir.types import Column, Scalar, Table
from relalg.typed import kinds
from relalg.typed.scalars import Int32


def integers(name: str, table: Table) -> Column:
    """Make an integer field of the library's own, which stays on its rank."""
    return Column(name, table, (Scalar.I32,), kinds.kind_of(Int32))


class LocalTable:
    def __init__(self, ownership: Ownership) -> None:
        self.ownership, self.table = ownership, ownership.table
        self.held: Ids | Box | None = None  # None while it is owned-only
        self.row_ids = integers(f"the ids of {ownership.table}", ownership.table)

    def ids(self) -> Ids:
        assert self.held is not None
        return self.held.ids() if isinstance(self.held, Box) else self.held

    def local_ids(self, ids: Ids) -> Ids:
        """Ids in the local table, and `NO_ROW` for rows that are not there."""
        assert self.held is not None
        return self.held.find(ids) if isinstance(self.held, Box) else find(self.held, ids)
