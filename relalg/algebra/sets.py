"""Sets of rows, which kernels run over."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    NoReturn,
    Self,
    SupportsIndex,
    TypeVar,
    overload,
)

import numpy as np
from numpy.typing import NDArray

from relalg.algebra import cells, pairs, spaces
from relalg.algebra.filters import filter_rows
from relalg.algebra.spaces import Pair, PairSpace, Space
from relalg.runtime.context import Context, on_host
from relalg.runtime.launch import Runnable
from relalg.staging.errors import DataError, SchemaError
from relalg.staging.tracing.symbols import describe
from relalg.storage.tables import TableData
from relalg.storage.versions import Snapshot
from relalg.typed.grids import Grid2, Grid3
from relalg.typed.relations import Relation
from relalg.typed.scalars import Bool

if TYPE_CHECKING:
    from relalg.algebra.maps import Map

_A = TypeVar("_A", bound=Relation)
_B = TypeVar("_B", bound=Relation)
_R_co = TypeVar("_R_co", bound=Relation, covariant=True)


class Set(Generic[_R_co]):
    """Rows of one table in one store, in the order of their ids.

    The set from `Store.add` and `Store.all` follows its table. Any other is a snapshot, which
    keeps to its own rows through edits, and refuses use once one of them has gone.
    """

    # With no dict, `vertices.mass = 1` fails, where it would be a lost write.
    __slots__ = ("__weakref__", "_context", "_plans", "_space", "_taken")
    _context: Context
    _space: Space
    _taken: Snapshot | None
    _plans: dict[object, dict[Any, Runnable]]  # by kernel, then by arguments

    def __init__(self) -> None:
        raise SchemaError("sets come from store.add, store.all and other sets")

    @classmethod
    def _of(cls, context: Context, rows: Space, ids: NDArray[np.int64] | None) -> Self:
        new = object.__new__(cls)
        new._context, new._space, new._plans = context, rows, {}
        new._taken = None if ids is None else spaces.snapshot(rows, ids)
        return new

    @property
    def _ids(self) -> NDArray[np.int64] | None:
        return None if self._taken is None else self._taken.ids()

    @property
    def _stamps(self) -> tuple[Snapshot, ...]:
        return () if self._taken is None else (self._taken,)

    @property
    def _rows(self) -> TableData:
        if isinstance(self._space, PairSpace):
            raise SchemaError(
                f"this needs the rows of a table, not a set of {self._space.table}. Give the pairs "
                "a table: store.tabulate(pairs.unwrap(), first_key, second_key)"
            )
        self._space.refresh()
        return self._space

    @property
    def _is_stale(self) -> bool:
        return self._taken is not None and self._taken.lost is not None

    def __repr__(self) -> str:
        if self._is_stale:
            return f"<a set of deleted or replaced rows of {self._space.table}>"
        return f"<{self._size} rows of {self._space.table}>"

    def __reduce__(self) -> NoReturn:
        raise DataError("a set belongs to its store, and cannot be copied or pickled. Use ids()")

    @property
    def _size(self) -> str:
        """A view has none while the keys that it is made of are not loaded."""
        try:
            return str(len(self))
        except (DataError, SchemaError):
            return "?"

    def _repr_html_(self) -> str | None:
        from relalg.displays.html import set_html

        is_plain = isinstance(self._space, PairSpace) or self._size == "?"
        return None if is_plain else set_html(self._context, self._rows, self._ids)

    def __len__(self) -> int:
        on_host("a set's length")
        if isinstance(self._space, TableData):
            self._space.refresh()
        return self._space.count if self._ids is None else len(self._ids)

    def __iter__(self) -> Iterator[_R_co]:
        on_host("going through a set's rows", ". To reach other rows, use a query or a @join")
        ids = range(len(self)) if self._ids is None else self._ids
        return map(operator.itemgetter(0), spaces.members(self._context, [self._space], [ids]))

    def __getitem__(self, i: SupportsIndex) -> _R_co:
        on_host("taking a row from a set")
        try:
            position = operator.index(i)
        except TypeError:
            raise DataError(
                f"a set is indexed by one whole number, not by {describe(i)}. For a subset, give "
                "where() a Boolean array or a function; for a field's values, use store[field]"
            ) from None
        if not -len(self) <= position < len(self):
            raise IndexError(f"there is no row {position} among {len(self)}")
        row_id = position % len(self) if self._ids is None else int(self._ids[position])
        row: _R_co = spaces.row_of(self._context, self._space, row_id)
        return row

    def __contains__(self, row: object) -> bool:
        on_host("a test for being in a set")
        ids, row_id = self._ids, spaces.id_in(self._space, row)
        return row_id is not None and (ids is None or row_id in ids)

    def ids(self) -> NDArray[np.int64]:
        """The rows' ids, ascending. For a grid, they index its flattened arrays."""
        on_host("a set's ids")
        return np.arange(len(self), dtype=np.int64) if self._ids is None else self._ids.copy()

    def _combined(self, other: object, combine: Callable[[Any, Any], Any]) -> Self:
        if not isinstance(other, Set) or other._space != self._space:
            theirs = f"rows of {other._space.table}" if isinstance(other, Set) else describe(other)
            where = (
                " in another store"
                if getattr(other, "_context", self._context) is not self._context
                else ""
            )
            raise SchemaError(f"rows of {self._space.table} do not combine with {theirs}{where}")
        if isinstance(self._space, PairSpace):  # far too many for a mask over them all
            ids = pairs.distinct(np.concatenate([self.ids(), other.ids()]))
            kept = combine(pairs.among(ids, self.ids()), pairs.among(ids, other.ids()))
            return self._of(self._context, self._space, ids[kept])
        masks = np.zeros((2, self._rows.count), bool)
        masks[0, self.ids()] = masks[1, other.ids()] = True
        return self._of(self._context, self._rows, np.flatnonzero(combine(*masks)))

    def __or__(self, other: Self) -> Self:
        return self._combined(other, operator.or_)

    def __and__(self, other: Self) -> Self:
        return self._combined(other, operator.and_)

    def __sub__(self, other: Self) -> Self:
        return self._combined(other, operator.gt)

    @overload
    def where(self, keep: Callable[[_R_co], Bool] | NDArray[np.bool_]) -> Self: ...
    @overload
    def where(
        self, keep: Callable[Concatenate[_R_co, ...], Bool], first: Any, /, *more: Any
    ) -> Self: ...
    def where(self, keep: Any, *args: Any) -> Self:
        """The rows for which a staged function, or a mask over the table or this set, is true.

        Further arguments go to the function, as they would to a kernel.
        """
        ids, table = self.ids(), self._space
        if callable(keep):
            mask = filter_rows(self._context, self._rows, self._ids, keep, args)
        elif args:
            raise DataError("a mask takes no further arguments")
        else:
            try:
                mask = np.asarray(keep)
            except ValueError as error:
                raise DataError(f"this mask is no array: {error}") from None
        if mask.dtype != bool and mask.size:
            raise DataError(f"where() takes a function or a Boolean array, not one of {mask.dtype}")
        shape = table.shape if isinstance(table, TableData) else ids.shape
        if isinstance(table, TableData) and mask.shape == shape:
            mask = mask.reshape(-1)[ids]
        elif mask.shape != ids.shape:
            advice = "" if mask.shape else ". To test a field, pass a function of the row"
            raise DataError(f"a mask for {table.table} has shape {shape}, not {mask.shape}{advice}")
        return self._of(self._context, table, ids[mask.astype(bool)])

    def apply(self, m: Map[_R_co, _B]) -> Set[_B]:
        """The rows to which a map leads from these."""
        from relalg.algebra.maps import as_map

        spaces.check_meet("the domain of apply's map", self._space, as_map("apply", m)._from)
        return set_of(self._context, m._to, pairs.image(self.ids(), m._pairs))

    def identity(self) -> Map[_R_co, _R_co]:
        """The map from each of these rows to itself."""
        from relalg.algebra.maps import Map

        ids = self.ids()
        return Map._of(self._context, self._space, self._space, (ids, ids))

    def shift(self: Set[Grid2 | Grid3], *offsets: Sequence[int]) -> Map[_R_co, _R_co]:
        """The map from each of these cells `c` to `c(*offset)`, for each offset."""
        from relalg.algebra.maps import Map

        held = cells.shifted(self._space, offsets, self.ids())
        return Map._of(self._context, self._space, self._space, held)

    def grow(self, stencil: Map[_R_co, _R_co] | Sequence[Sequence[int]], steps: int = 1) -> Self:
        """These rows, and those within `steps` of them by a map or by a grid's offsets."""
        from relalg.algebra.maps import Map

        count: object = steps
        if not isinstance(count, int | np.integer) or count < 0:
            raise DataError(f"steps is a whole number from 0 up, not {steps!r}")
        if isinstance(stencil, Map):
            spaces.check_meet("the domain of grow's map", self._space, stencil._from)
            spaces.check_meet("the range of grow's map", self._space, stencil._to)
        else:
            stencil = list(stencil) if isinstance(stencil, Iterator) else stencil
            cells.shifted(self._space, stencil, self.ids()[:0])  # refuses bad ones, at 0 steps too

        def step(ids: NDArray[np.int64]) -> NDArray[np.int64]:
            if isinstance(stencil, Map):
                return pairs.image(ids, stencil._pairs)
            return pairs.distinct(cells.shifted(self._space, stencil, ids)[1])

        grown = pairs.closure(self.ids(), step, steps, self._space.count)
        return self._of(self._context, self._space, grown)

    def product(self, other: Set[_B]) -> Set[Pair[_R_co, _B]]:
        """Each of these rows paired with each of those."""
        spaces.check_store(self._context, as_set("product", other)._context)
        space, (i, j) = PairSpace(self._space, other._space), pairs.every(len(self), len(other))
        return set_of(self._context, space, space.pack(self.ids()[i], other.ids()[j]))

    def unwrap(self: Set[Pair[_A, _B]]) -> Map[_A, _B]:
        """A set of pairs as a map."""
        from relalg.algebra.maps import Map

        space = spaces.factors("to be unwrapped, a set's members", self._space)
        return Map._of(self._context, space.first, space.second, space.unpack(self.ids()))

    def retag(self, relation: type[_A]) -> Set[_A]:
        """The rows with the same ids in another table of the same size."""
        rows = spaces.retagged(self._context, self._space, relation)
        return set_of(self._context, rows, self.ids())


def set_of(context: Context, space: Space, ids: NDArray[np.int64]) -> Set[Any]:
    on_host("the algebra of sets")
    return Set._of(context, space, ids)


def as_set(user: str, given: object) -> Set[Any]:
    if not isinstance(given, Set):
        advice = f"a class. Use store.all({given.__name__})" if isinstance(given, type) else ""
        raise SchemaError(f"{user} needs a set of rows, not {advice or describe(given)}")
    return given
