"""Spaces, which say what the ids in a set or a map refer to: a table's rows, or pairs of ids."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from relalg.algebra.pairs import MAX_ID, Ids, Pairs
from relalg.runtime.context import Context, on_host
from relalg.runtime.host import Handle
from relalg.staging.errors import DataError, SchemaError
from relalg.staging.ir.types import Table
from relalg.storage.tables import TableData
from relalg.storage.versions import Snapshot, TableVersion, refusal
from relalg.typed.relations import Relation, table_of

_A_co = TypeVar("_A_co", bound=Relation, covariant=True)
_B_co = TypeVar("_B_co", bound=Relation, covariant=True)


@dataclass(frozen=True)
class PairSpace:
    """The product of two spaces. It numbers the pair (a, b) as `a * second.count + b`."""

    first: Space
    second: Space

    def __post_init__(self) -> None:
        if self.count > MAX_ID:
            raise DataError(f"{self.table} has too many possible members to number in 64 bits")

    @property
    def count(self) -> int:
        return self.first.count * self.second.count

    @property
    def table(self) -> str:
        return f"Pair[{self.first.table}, {self.second.table}]"

    def pack(self, first: Ids, second: Ids) -> Ids:
        return first * self.second.count + second

    def unpack(self, ids: Ids) -> Pairs:
        return np.divmod(ids, max(self.second.count, 1))


Space: TypeAlias = TableData | PairSpace


@dataclass(frozen=True)
class _PairVersion:
    """A `PairSpace`'s numbering."""

    rows: PairSpace
    first: TableVersion | _PairVersion
    second: TableVersion | _PairVersion

    @property
    def count(self) -> int:
        return self.first.count * self.second.count

    @property
    def is_stale(self) -> bool:
        return self.first.is_stale or self.second.is_stale

    def renewed(self) -> _PairVersion:
        return _PairVersion(self.rows, self.first.renewed(), self.second.renewed())

    def follow(self, ids: Ids) -> Ids | Table:
        left, right = np.divmod(ids, max(self.second.count, 1))
        first, second = self.first.follow(left), self.second.follow(right)
        if isinstance(first, Table):
            return first
        if isinstance(second, Table):
            return second
        return PairSpace(self.rows.first, self.rows.second).pack(first, second)


def version_of(space: Space) -> TableVersion | _PairVersion:
    if isinstance(space, TableData):
        return TableVersion(space)
    return _PairVersion(space, version_of(space.first), version_of(space.second))


def snapshot(space: Space, ids: Ids) -> Snapshot:
    return Snapshot(version_of(space), ids)


@dataclass(frozen=True)
class _PairHandle:
    """The host's reference to one pair, made of a reference to each of its members."""

    rows: PairSpace
    first: Handle | _PairHandle
    second: Handle | _PairHandle

    @property
    def row_id(self) -> int:
        return self.first.row_id * self.rows.second.count + self.second.row_id

    @property
    def is_gone(self) -> bool:
        return self.first.is_gone or self.second.is_gone

    @property
    def replaced(self) -> Table | None:
        return self.first.replaced or self.second.replaced

    def part(self, handle: Handle | _PairHandle) -> Any:
        if self.is_gone:
            raise DataError(
                f"a row of this {self.rows.table} has been deleted or replaced. Take another pair"
            )
        return handle.row()

    def row(self) -> Any:
        pair: Pair[Any, Any] = object.__new__(Pair)
        object.__setattr__(pair, "__row__", self)
        return pair


class Pair(Relation, Generic[_A_co, _B_co]):
    """The kind of a set's members, or of one side of a map, that are pairs. It is no table."""

    @property
    def first(self) -> _A_co:
        row: _A_co = self.__row__.part(self.__row__.first)
        return row

    @property
    def second(self) -> _B_co:
        row: _B_co = self.__row__.part(self.__row__.second)
        return row

    def __repr__(self) -> str:
        if self.__row__.is_gone:
            return f"<a {self.__row__.rows.table} of deleted or replaced rows>"
        return f"Pair({self.first!r}, {self.second!r})"


del Pair.__table__


def _handle(
    context: Context, version: TableVersion | _PairVersion, number: int
) -> Handle | _PairHandle:
    if isinstance(version, TableVersion):
        return Handle(context, version.rows, int(version.stable_ids_of(number)))
    a, b = divmod(number, version.second.count)
    return _PairHandle(
        version.rows, _handle(context, version.first, a), _handle(context, version.second, b)
    )


def row_of(context: Context, space: Space, row_id: int) -> Any:
    return _handle(context, version_of(space), row_id).row()


def members(
    context: Context, spaces: Sequence[Space], ids: Sequence[Iterable[Any]]
) -> Iterator[tuple[Any, ...]]:
    """Iterate over tuples with a member of each space, as the ids mean them now.

    Those that have been deleted by their turn are skipped. No step costs more in a larger table.
    """
    versions = [version_of(space) for space in spaces]

    def taken() -> Iterator[tuple[Any, ...]]:
        for numbers in zip(*ids, strict=True):
            on_host("going through rows")
            handles = [_handle(context, x, int(n)) for x, n in zip(versions, numbers, strict=True)]
            for handle in handles:
                if (table := handle.replaced) is not None:
                    raise refusal(table, "this loop", "Begin it again")
            if not any(handle.is_gone for handle in handles):
                yield tuple(handle.row() for handle in handles)

    return taken()


def id_in(space: Space, row: object) -> int | None:
    """A row's id, if it belongs to this space."""
    return row.__row__.row_id if isinstance(row, Relation) and row.__row__.rows == space else None


def check_space(what: str, wanted: Space, given: Space) -> None:
    """Refuse an operand whose space is not the one that is wanted."""
    if wanted != given:
        twin = str(wanted.table) == str(given.table)
        where = " of another store or schema" if twin else ""
        raise SchemaError(f"{what} must be {wanted.table}, not {given.table}{where}")


def check_store(mine: Context, theirs: Context) -> None:
    if mine is not theirs:
        raise SchemaError("rows of two stores cannot be paired")


def factors(what: str, space: Space) -> PairSpace:
    if not isinstance(space, PairSpace):
        raise SchemaError(f"{what} must be pairs, not rows of {space.table}")
    return space


def retagged(context: Context, space: Space, relation: object) -> TableData:
    """The table of `relation`, if equal ids can mean the same thing there."""
    rows = context.storage.rows(table_of(relation))
    if isinstance(space, PairSpace):
        raise SchemaError(f"{space.table} cannot be retagged. Retag its factors before pairing")
    rows.refresh()
    grids = space.table.is_grid and rows.table.is_grid
    if space.count != rows.count or (grids and space.shape != rows.shape):
        mine, theirs = (" x ".join(map(str, each.shape)) for each in (space, rows))
        raise SchemaError(
            f"retagging keeps ids, so it needs tables of one size, but {space.table} has {mine} "
            f"rows and {rows.table} has {theirs}"
        )
    return rows
