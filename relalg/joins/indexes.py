"""Indexes: how a join may skip pairs. None of them changes what it computes."""

from __future__ import annotations

import numbers
import weakref
from collections.abc import Callable
from typing import Any, Generic, Protocol, Self, TypeAlias, TypeVar

from relalg.algebra.set_data import SetData
from relalg.frontend.parameters import Signature
from relalg.frontend.specialiser import Resolve
from relalg.spatial.cells import CellCover
from relalg.spatial.grids import HashGrid
from relalg.spatial.index_state import IndexState, StagedIndex
from relalg.spatial.trees import Tree, Volumes
from relalg.staging.capture.convert import keep_source
from relalg.staging.errors import DataError, SchemaError, StagingError
from relalg.staging.ir.types import Table
from relalg.staging.tracing.symbols import describe
from relalg.typed.relations import Relation, redefinition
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


class Index(Generic[_R_contra]):
    """It keeps its data for each set, for any join, until something that it read changes."""

    _builds: type[IndexState] | None = None

    def __init__(self, function: Callable[..., Any]) -> None:
        if type(self) is Index:
            raise SchemaError("an index is a BVH, a SpatialHash or a Scan")
        self._function = _function(type(self).__name__, function)
        self._name = f"{type(self).__name__}({getattr(function, '__name__', 'a function')})"
        self._signature = Signature(self._name, function)
        self._options: dict[str, Any] = {}
        self._outlines: dict[tuple[Table, type[IndexState]], StagedIndex] = {}
        self._surveys = weakref.WeakKeyDictionary[SetData, dict[type[IndexState], IndexState]]()
        self._joins: dict[object, Any] = {}  # made by `using`, with this on the left

    def __repr__(self) -> str:
        return self._name

    def _outline(self, table: Table, kind: type[IndexState], resolve: Resolve) -> StagedIndex:
        outline = self._outlines.get((table, kind))
        if outline is None or not outline.is_current(resolve):
            wanted = self._signature.relation()
            if wanted is not None and not issubclass(table.relation, wanted):
                raise StagingError(
                    f"{self} is for rows of {wanted.__name__}, not of {table}"
                    + redefinition(wanted, table.relation)
                )
            make = CellCover if kind is HashGrid else Volumes
            outline = make(self._name, table, resolve, self._function, **self._options)
            self._outlines[table, kind] = outline
        return outline

    def _survey(self, over: SetData, kind: type[IndexState]) -> IndexState:
        outline = self._outline(over.rows.table, kind, over.context.storage.resolve)
        known = self._surveys.setdefault(over, {})
        if kind not in known or known[kind].outline is not outline:
            known[kind] = kind(
                over.context,
                outline,
                over.rows,
                over.subset,
            )
        return known[kind]


class BVH(Index[_R_contra]):
    """A tree of volumes: `Box2`, `Box3`, `Sphere`, `Dop` or a `Volume` of your own.

    A pair is met if its volumes overlap. A row whose volume is not finite meets every row.
    """

    _builds = Tree

    def __init__(self, volume: Callable[[_R_contra], Volume]) -> None:
        super().__init__(volume)


class SpatialHash(Index[_R_contra]):
    """Each row has a cell of 1 to 3 integers, or all from a lowest to a highest, both included.

    A pair is met, once, if it shares a cell. A row for which `huge` holds meets every row. `hash`
    maps a cell to an integer, which is taken modulo `bins`; both are chosen well if left out.
    """

    _builds = HashGrid

    def __init__(
        self,
        cells: Callable[[_R_contra], Cell | tuple[Cell, Cell]],
        *,
        hash: Callable[[Any], Integer] | None = None,
        bins: int | None = None,
        huge: Callable[[_R_contra], Bool] | None = None,
    ) -> None:
        super().__init__(cells)
        is_count = isinstance(bins, numbers.Integral) and not isinstance(bins, bool)
        if bins is not None and not (is_count and 1 <= bins <= _MOST_BINS):
            raise DataError(f"bins is a whole number from 1 to {_MOST_BINS:,}, not {bins!r}")
        given = {"hash": hash, "huge": huge}
        self._options = {name: _function(name, f) for name, f in given.items() if f is not None}
        self._options["bins"] = bins and int(bins)


class Scan(Index[_R_contra]):
    """No index on this side: each row looks for its volume, or its cells, in the other side's."""

    def __init__(self, where: Callable[[_R_contra], Volume | Cell | tuple[Cell, Cell]]) -> None:
        super().__init__(where)
