"""The public spatial indexes. A join uses them to skip pairs, with no change of result."""

from __future__ import annotations

import numbers
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, Self, TypeAlias, TypeVar

from relalg.algebra.set_data import SetData
from relalg.frontend.specialiser import Resolve, Specialiser, Tables
from relalg.spatial.cells import CellCover
from relalg.spatial.grids import HashGrid
from relalg.spatial.index_state import IndexState, StagedIndex
from relalg.spatial.trees import TreeState, Volumes
from relalg.staging.capture.convert import keep_source
from relalg.staging.errors import DataError, SchemaError, StagingError
from relalg.staging.tracing.symbols import describe
from relalg.support.memo import Memo
from relalg.typed.relations import Relation
from relalg.typed.scalars import Bool, Integer
from relalg.typed.vectors import Vec

_R_contra = TypeVar("_R_contra", bound=Relation, contravariant=True)
Cell: TypeAlias = Integer | Vec[Any, Any]
_MOST_BINS = 1 << 30


class Volume(Protocol):
    """A `Struct` that a BVH can hold. A union must overlap all that either of its parts does."""

    def union(self, other: Self, /) -> Self: ...
    def overlaps(self, other: Any, /) -> Bool: ...
    @property
    def centre(self) -> Any:
        """A number or a vector, by which near volumes are grouped."""


def _function(what: str, function: Any) -> Callable[..., Any]:
    if not callable(function):
        raise StagingError(f"{what} needs a function, not {describe(function)}")
    keep_source(function)
    return function  # type: ignore[no-any-return]


def _count(what: str, given: Any) -> int | None:
    """A number of bins or cells."""
    is_whole = isinstance(given, numbers.Integral) and not isinstance(given, bool)
    if given is not None and not (is_whole and 1 <= given <= _MOST_BINS):
        raise DataError(f"{what} is a whole number from 1 to {_MOST_BINS:,}, not {given!r}")
    return None if given is None else int(given)


def _period(given: Any) -> int | tuple[int | None, ...] | None:
    what = "a period, in cells,"
    is_each = hasattr(given, "__len__") and getattr(given, "ndim", 1) == 1
    return tuple(_count(what, x) for x in given) if is_each else _count(what, given)


class IndexSpecialiser(Specialiser[type[IndexState], StagedIndex]):
    """Stages an index's functions for a table and a kind of structure, and keeps its data
    by set."""

    row_messages = ("{} is for rows",)
    warns_of_restaging = False  # its user does, which may have read the same name

    def __init__(
        self, title: str, function: Callable[..., Any], builds: type[IndexState] | None
    ) -> None:
        name = f"{title}({getattr(function, '__name__', 'a function')})"
        super().__init__(_function(title, function), name)
        self.builds = builds  # None for a `Scan`, which only describes its rows
        self.options: dict[str, Any] = {}  # as the index's constructor takes them
        self.memo = Memo()  # what its users keep for as long as it lives
        self._states = weakref.WeakKeyDictionary[SetData, dict[type[IndexState], IndexState]]()

    def stage(self, tables: Tables, key: type[IndexState], resolve: Resolve) -> StagedIndex:
        make = CellCover if key is HashGrid else Volumes
        return make(self.name, tables[0], resolve, self.function, **self.options)

    def state(self, over: SetData, kind: type[IndexState]) -> IndexState:
        """Its data for a set, as a structure of this kind. Nothing is built yet."""
        staged = self.variant((over.rows.table,), kind, over.context.storage.resolve)
        known = self._states.setdefault(over, {})
        if kind not in known or known[kind].staged is not staged:
            known[kind] = kind(over.context, staged, over.rows, over.subset)
        return known[kind]


class Index(Generic[_R_contra]):
    """The base of indexes. One keeps its data for each set, for any join, until what it read
    changes.
    """

    _builds: type[IndexState] | None = None

    def __init__(self, function: Callable[..., Any]) -> None:
        if type(self) is Index:
            raise SchemaError("an index is a BVH, a SpatialHash or a Scan")
        self._specialiser = IndexSpecialiser(type(self).__name__, function, self._builds)

    def __repr__(self) -> str:
        return self._specialiser.name


def index_specialiser(index: Index[Any]) -> IndexSpecialiser:
    """Return an index's specialiser. This is not a method, so that users do not see it."""
    return index._specialiser


class BVH(Index[_R_contra]):
    """A tree of volumes: `Box2`, `Box3`, `Sphere`, `Dop` or a `Volume` of your own.

    A pair is met if its volumes overlap. A row whose volume is not finite meets every row.
    """

    _builds = TreeState

    def __init__(self, volume: Callable[[_R_contra], Volume]) -> None:
        super().__init__(volume)


class SpatialHash(Index[_R_contra]):
    """Each row has a cell of 1 to 3 integers, or all from a lowest to a highest, both included.

    A pair is met, once, if it shares a cell. A row for which `huge` holds meets every row. `hash`
    maps a cell to an integer, which is taken modulo `bins`; both are chosen well if left out.
    Cells wrap round after `period`: one number of cells, or for each axis a number or None.
    """

    _builds = HashGrid

    def __init__(
        self,
        cells: Callable[[_R_contra], Cell | tuple[Cell, Cell]],
        *,
        hash: Callable[[Any], Integer] | None = None,
        bins: int | None = None,
        huge: Callable[[_R_contra], Bool] | None = None,
        period: int | Sequence[int | None] | None = None,
    ) -> None:
        super().__init__(cells)
        given = {"hash": hash, "huge": huge}
        options = {name: _function(name, f) for name, f in given.items() if f is not None}
        counts = {"bins": _count("bins", bins), "period": _period(period)}
        self._specialiser.options = options | counts


class Scan(Index[_R_contra]):
    """No index on this side: each row looks for its volume, or its cells, in the other side's."""

    def __init__(self, where: Callable[[_R_contra], Volume | Cell | tuple[Cell, Cell]]) -> None:
        super().__init__(where)
