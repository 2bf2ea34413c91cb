"""Versions of a table's numbering, by which saved row ids follow insertions and deletions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from relalg.staging.errors import DataError
from relalg.staging.ir.types import NO_ROW, Table
from relalg.storage.tables import TableData

Ids = NDArray[np.int64]


class Versioned(Protocol):
    """Something that holds row ids, and becomes unusable when certain rows come or go."""

    @property
    def lost(self) -> Table | None:
        """The table whose changes have made it unusable, if there is one."""

    def needs(self, table: Table) -> bool:
        """Whether it would be lost if all of a table's rows were replaced."""


class Numbering(Protocol):
    """How some members were numbered at one time."""

    @property
    def is_stale(self) -> bool: ...
    def renewed(self) -> Self: ...
    def follow(self, ids: Ids) -> Ids | Table:
        """The same members' ids now, or a table that has lost one. Edits keep rows in order."""


class TableVersion:
    """A table's `Numbering`. Used by itself as a `Versioned`, it is lost as soon as any row comes
    or goes."""

    def __init__(self, rows: TableData) -> None:
        rows.flush()
        self.rows, self.generation, self.count = rows, rows.generation, rows.count
        self._stable_ids, self._first = rows.stable_ids, rows.next_stable_id - rows.count

    @property
    def is_stale(self) -> bool:
        self.rows.flush()
        return self.generation != self.rows.generation

    @property
    def lost(self) -> Table | None:
        return self.rows.table if self.is_stale else None

    def needs(self, table: Table) -> bool:
        return self.rows.table is table

    def renewed(self) -> TableVersion:
        return TableVersion(self.rows)

    def stable_ids_of(self, ids: Any) -> Any:
        return ids + self._first if self._stable_ids is None else self._stable_ids[ids]

    def follow(self, ids: Ids) -> Ids | Table:
        if not self.is_stale:
            return ids
        found = self.rows.ids_of(self.stable_ids_of(ids)).astype(np.int64, copy=False)
        return self.rows.table if (found == NO_ROW).any() else found


class Snapshot:
    """The ids of some members of a set. They are renumbered after edits, for as long as all those
    members exist."""

    def __init__(self, numbering: Numbering, ids: Ids) -> None:
        self.count = len(ids)
        self._state: tuple[Numbering, Ids] | Table = numbering, ids  # as one, for other threads

    def _current(self) -> Ids | Table:
        state = self._state
        if isinstance(state, Table):
            return state
        numbering, ids = state
        if not numbering.is_stale:
            return ids
        found = numbering.follow(ids)
        self._state = found if isinstance(found, Table) else (numbering.renewed(), found)
        return found

    @property
    def lost(self) -> Table | None:
        found = self._current()
        return found if isinstance(found, Table) else None

    def needs(self, table: Table) -> bool:
        state = self._state
        numbering = None if isinstance(state, Table) else state[0]
        return bool(self.count) and isinstance(numbering, TableVersion) and numbering.needs(table)

    def ids(self, what: str = "this set") -> Ids:
        found = self._current()
        if isinstance(found, Table):
            raise refusal(found, what)
        return found


def refusal(table: Table, what: str, advice: str = "Make it again") -> DataError:
    return DataError(
        f"{what} dates from before rows of {table} were deleted or replaced. "
        f"{advice}, or use store.all({table}), which follows its table"
    )


def check(things: Iterable[Versioned], what: str, advice: str = "Make it again") -> None:
    for thing in things:
        if (table := thing.lost) is not None:
            if isinstance(thing, TableVersion):
                raise DataError(
                    f"{what} dates from before rows of {table} were added, deleted or replaced. "
                    + advice
                )
            raise refusal(table, what, advice)
