"""The rows that a query loop visits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Generic, Self, TypeVar

from relalg.staging.errors import StagingError
from relalg.staging.ir.types import Inverse, Table
from relalg.staging.tracing.rows import QueryRows
from relalg.staging.tracing.symbols import Key, describe, key_of, needs_source
from relalg.staging.tracing.trace import current
from relalg.typed.relations import Relation, handle_of

_R_co = TypeVar("_R_co", bound=Relation, covariant=True)


class Rows(QueryRows, Generic[_R_co]):
    """The rows that a query or `Tree.overlapping` finds, once each.

    Only a query's are in ascending `row_id`, and can be intersected by `&`.
    """

    __slots__ = ()

    def _found(self) -> list[_R_co]:
        if any(key_of(row) for _, row in self.__terms__):
            raise needs_source("the number of rows in a query")
        first, *others = (row.__row__.referrers(inverse) for inverse, row in self.__terms__)
        return [row for row in first if all(row in other for other in others)]

    def __iter__(self) -> Iterator[_R_co]:
        return iter(self._found())

    def __len__(self) -> int:
        return len(self._found())

    def __repr__(self) -> str:
        if any(key_of(row) for _, row in self.__terms__):
            return f"<rows of {self.__terms__[0][0].table}>"
        return f"Rows({self._found()})"

    def __advice__(self) -> str:
        return "Loop over a query's rows, as in `sum(e.weight for e in v.edges)`"

    def __and__(self, other: Self) -> Self:
        if not isinstance(other, Rows):
            raise StagingError(f"a query's rows cannot be intersected with {describe(other)}")
        if not (self.__terms__ and other.__terms__):
            raise StagingError("a search's rows cannot be intersected. Test them in the loop")
        ours, theirs = (rows.__terms__[0][0].table for rows in (self, other))
        if ours is not theirs:
            raise StagingError(f"rows of {ours} cannot be intersected with rows of {theirs}")
        both = type(self)()
        both.__terms__ = self.__terms__ + other.__terms__
        return both


def referrers(row: Any, inverse: Callable[[Callable[[Table], Table]], Inverse]) -> Rows[Any]:
    """The rows that point at `row`. Which keys count depends on the tables that a store has."""
    handle = handle_of(row, "a query")
    rows: Rows[Any] = Rows()
    resolve = current().resolve if isinstance(handle, Key) else handle.resolve
    rows.__terms__ = ((inverse(resolve), row),)
    return rows
