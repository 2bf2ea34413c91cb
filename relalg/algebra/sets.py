"""Sets of rows, and maps between them. Each has methods that give the other."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    NoReturn,
    Self,
    SupportsIndex,
    TypeVar,
    cast,
    overload,
)

import numpy as np
from numpy.typing import ArrayLike, NDArray

from relalg.algebra import cells, pairs, spaces
from relalg.algebra.filters import filter_rows
from relalg.algebra.pairs import Ids, Pairs
from relalg.algebra.set_data import SetData
from relalg.algebra.spaces import Pair, PairSpace, Space, check_space, check_store, factors
from relalg.runtime.context import Context, on_host
from relalg.staging.errors import DataError, SchemaError
from relalg.staging.tracing.rows import RowLoop
from relalg.staging.tracing.symbols import describe
from relalg.staging.tracing.trace import Trace
from relalg.storage.tables import TableData
from relalg.storage.versions import Snapshot
from relalg.typed.grids import AnyGrid
from relalg.typed.relations import Relation
from relalg.typed.scalars import Bool

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_A = TypeVar("_A", bound=Relation)
_B = TypeVar("_B", bound=Relation)
_C = TypeVar("_C", bound=Relation)
_B_co = TypeVar("_B_co", bound=Relation, covariant=True)
_R_co = TypeVar("_R_co", bound=Relation, covariant=True)


class Set(RowLoop, Generic[_R_co]):
    """Rows of one table in one store, in the order of their ids.

    The set from `Store.add` and `Store.all` follows its table. Any other is a snapshot, which
    keeps to its own rows through edits, and refuses use once one of them has gone.
    """

    # With no dict, `vertices.mass = 1` fails, where it would be a lost write.
    __slots__ = ("__data__", "__weakref__")
    __data__: SetData

    def __init__(self) -> None:
        raise SchemaError("sets come from store.add, store.all and other sets")

    @property
    def _context(self) -> Context:
        return self.__data__.context

    @property
    def _space(self) -> Space:
        return self.__data__.space

    @property
    def _ids(self) -> Ids | None:
        return self.__data__.ids

    def __relation__(self) -> Any:
        """For binding type variables. A set of pairs has none."""
        return getattr(self._space.table, "relation", Any)

    def _like(self, ids: Ids) -> Self:
        """A plain set. The one subclass, `Worklist`, tells the checkers so."""
        return cast("Self", set_of(self._context, self._space, ids))

    def __repr__(self) -> str:
        if any(subset.lost is not None for subset in self.__data__.versions):
            return f"<a set of deleted or replaced rows of {self._space.table}>"
        return f"<{self.__data__.size} rows of {self._space.table}>"

    def __reduce__(self) -> NoReturn:
        raise DataError("a set belongs to its store, and cannot be copied or pickled. Use ids()")

    def _repr_html_(self) -> str | None:
        from relalg.displays.html import set_html

        data = self.__data__
        is_plain = isinstance(data.space, PairSpace) or data.size == "?"
        return None if is_plain else set_html(data.context, data.rows, data.ids)

    def __len__(self) -> int:
        return self.__data__.count

    def __iter__(self) -> Iterator[_R_co]:
        on_host("going through a set's rows", ". In a kernel, a `for` loop takes the set itself")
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

    def __visit__(self, trace: Trace) -> AbstractContextManager[Any]:
        return self.__data__.in_kernels.each(trace)

    def __count__(self, trace: Trace) -> Any:
        return self.__data__.in_kernels.count(trace)

    def __has__(self, trace: Trace, item: object) -> Any:
        return self.__data__.in_kernels.has(trace, item)

    def ids(self) -> NDArray[np.int64]:
        """The rows' ids, ascending. For a grid, they index its flattened arrays."""
        on_host("a set's ids")
        return self.__data__.listed()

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
            return self._like(ids[kept])
        masks = np.zeros((2, self.__data__.rows.count), bool)
        masks[0, self.ids()] = masks[1, other.ids()] = True
        return self._like(np.flatnonzero(combine(*masks)))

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
            mask = filter_rows(self._context, self.__data__.rows, self._ids, keep, args)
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
        return self._like(ids[mask.astype(bool)])

    def apply(self, m: Map[_R_co, _B]) -> Set[_B]:
        """The rows to which a map leads from these."""
        check_space("the domain of apply's map", self._space, as_map("apply", m)._from)
        return set_of(self._context, m._to, pairs.image(self.ids(), m._pairs))

    def identity(self) -> Map[_R_co, _R_co]:
        """The map from each of these rows to itself."""
        ids = self.ids()
        return Map._of(self._context, self._space, self._space, (ids, ids))

    def shift(self: Set[AnyGrid], *offsets: Sequence[int]) -> Map[_R_co, _R_co]:
        """The map from each of these cells `c` to `c(*offset)`, for each offset."""
        held = cells.shifted(self._space, offsets, self.ids())
        return Map._of(self._context, self._space, self._space, held)

    def grow(self, stencil: Map[_R_co, _R_co] | Sequence[Sequence[int]], steps: int = 1) -> Self:
        """These rows, and those within `steps` of them by a map or by a grid's offsets."""
        count: object = steps
        if not isinstance(count, int | np.integer) or count < 0:
            raise DataError(f"steps is a whole number from 0 up, not {steps!r}")
        if isinstance(stencil, Map):
            check_space("the domain of grow's map", self._space, stencil._from)
            check_space("the range of grow's map", self._space, stencil._to)
        else:
            stencil = list(stencil) if isinstance(stencil, Iterator) else stencil
            cells.shifted(self._space, stencil, self.ids()[:0])  # refuses bad ones, at 0 steps too

        def step(ids: NDArray[np.int64]) -> NDArray[np.int64]:
            if isinstance(stencil, Map):
                return pairs.image(ids, stencil._pairs)
            return pairs.distinct(cells.shifted(self._space, stencil, ids)[1])

        grown = pairs.closure(self.ids(), step, steps, self._space.count)
        return self._like(grown)

    def product(self, other: Set[_B]) -> Set[Pair[_R_co, _B]]:
        """Each of these rows paired with each of those."""
        check_store(self._context, as_set("product", other)._context)
        space, (i, j) = PairSpace(self._space, other._space), pairs.every(len(self), len(other))
        return set_of(self._context, space, space.pack(self.ids()[i], other.ids()[j]))

    def unwrap(self: Set[Pair[_A, _B]]) -> Map[_A, _B]:
        """A set of pairs as a map."""
        space = factors("to be unwrapped, a set's members", self._space)
        return Map._of(self._context, space.first, space.second, space.unpack(self.ids()))

    def retag(self, relation: type[_A]) -> Set[_A]:
        """The rows with the same ids in another table of the same size."""
        rows = spaces.retagged(self._context, self._space, relation)
        return set_of(self._context, rows, self.ids())


class Map(Generic[_R_co, _B_co]):
    """A set of pairs of rows. It is a snapshot, and does not follow the keys that it came from."""

    _context: Context
    _from: Space
    _to: Space
    _taken: tuple[Snapshot, Snapshot]

    def __init__(self) -> None:
        raise SchemaError("maps come from store.map, Map.from_pairs, sets and other maps")

    @staticmethod
    def _of(context: Context, source: Space, target: Space, held: Pairs) -> Map[Any, Any]:
        on_host("the algebra of maps")
        new: Map[Any, Any] = object.__new__(Map)
        new._context, new._from, new._to = context, source, target
        new._taken = spaces.snapshot(source, held[0]), spaces.snapshot(target, held[1])
        return new

    @property
    def _pairs(self) -> Pairs:
        return self._taken[0].ids("this map"), self._taken[1].ids("this map")

    def _with(self, source: Space, target: Space, left: Ids, right: Ids) -> Map[Any, Any]:
        return self._of(self._context, source, target, pairs.normal(left, right))

    def _like(self, held: Pairs) -> Self:
        return self._of(self._context, self._from, self._to, held)  # type: ignore[return-value]

    def _kept(self, mask: NDArray[np.bool_]) -> Self:
        return self._like((self._pairs[0][mask], self._pairs[1][mask]))

    @staticmethod
    def from_pairs(domain: Set[_A], range: Set[_B], ids: ArrayLike) -> Map[_A, _B]:
        """The map with these pairs of row ids, shaped (n, 2), each from `domain` to `range`."""
        sides = as_set("from_pairs", domain), as_set("from_pairs", range)
        check_store(domain._context, range._context)
        try:
            given = np.asarray(ids)
        except ValueError as error:
            raise DataError(f"these pairs are no array: {error}") from None
        if given.shape in ((0,), (0, 2)):
            given = np.zeros((0, 2), np.int64)
        if given.dtype.kind not in "iu" or given.shape[1:] != (2,):
            raise DataError(f"pairs are integers shaped (n, 2), not {given.dtype} {given.shape}")
        for side, column in zip(sides, given.T, strict=True):
            good = (column >= 0) & (column < spaces.version_of(side._space).count)
            if good.all() and side._ids is not None:
                good = pairs.among(column.astype(np.int64), side._ids)
            if not good.all():
                i = good.argmin()
                raise DataError(f"pair {i} names row {column[i]}, which is not among {side!r}")
        return Map._of(domain._context, domain._space, range._space, pairs.normal(*given.T))

    def __repr__(self) -> str:
        is_stale = any(side.lost is not None for side in self._taken)
        what = "deleted or replaced rows" if is_stale else f"{len(self)} pairs"
        return f"<map of {what} from {self._from.table} to {self._to.table}>"

    def __len__(self) -> int:
        on_host("a map's length")
        return len(self._pairs[0])

    def __iter__(self) -> Iterator[tuple[_R_co, _B_co]]:
        on_host("going through a map's pairs")
        found: Iterator[Any] = spaces.members(self._context, [self._from, self._to], self._pairs)
        return found

    def __contains__(self, pair: object) -> bool:
        on_host("a test for being in a map")
        left, right = self._pairs
        if not isinstance(pair, tuple) or len(pair) != 2:
            return False
        a, b = spaces.id_in(self._from, pair[0]), spaces.id_in(self._to, pair[1])
        if a is None or b is None:
            return False
        start, stop = np.searchsorted(left, [a, a + 1])
        return b in right[start:stop]

    def pairs(self) -> NDArray[np.int64]:
        """The pairs' row ids, shaped (n, 2) and sorted."""
        on_host("a map's pairs")
        return np.stack(self._pairs, axis=1)

    def to_scipy(self) -> csr_array[np.float64]:
        """A sparse matrix over the two whole tables, with a 1 for each pair.

        Its `data` is in the order of `pairs()`, and so of the rows from `Store.tabulate`.
        """
        from scipy.sparse import csr_array

        left = self._pairs[0]
        pairs.check_count(self._from.count)
        starts = np.searchsorted(left, np.arange(self._from.count + 1))
        parts = np.ones(len(self)), self._pairs[1].copy(), starts
        return csr_array(parts, shape=(self._from.count, self._to.count))

    def _same(self, sign: str, other: object) -> Pairs:
        m = as_map(sign, other)
        check_space(f"the domain on the right of {sign}", self._from, m._from)
        check_space(f"the range on the right of {sign}", self._to, m._to)
        return m._pairs

    def __or__(self, other: Self) -> Self:
        return self._like(pairs.union(self._pairs, self._same("|", other)))

    def __and__(self, other: Self) -> Self:
        return self._kept(pairs.shared(self._pairs, self._same("&", other)))

    def __sub__(self, other: Self) -> Self:
        return self._kept(~pairs.shared(self._pairs, self._same("-", other)))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Map)
            and (self._from, self._to) == (other._from, other._to)
            and all(map(np.array_equal, self._pairs, other._pairs))
        )

    def domain(self) -> Set[_R_co]:
        """The rows that are first in some pair."""
        return set_of(self._context, self._from, pairs.distinct(self._pairs[0]))

    def range(self) -> Set[_B_co]:
        """The rows that are second in some pair."""
        return set_of(self._context, self._to, pairs.distinct(self._pairs[1]))

    def reverse(self) -> Map[_B_co, _R_co]:
        return self._with(self._to, self._from, *self._pairs[::-1])

    def intersect_domain(self, rows: Set[_R_co]) -> Self:
        """The pairs that start in `rows`."""
        check_space("intersect_domain's rows", self._from, as_set("intersect_domain", rows)._space)
        return self._kept(pairs.among(self._pairs[0], rows.ids()))

    def intersect_range(self, rows: Set[_B_co]) -> Self:
        """The pairs that end in `rows`."""
        check_space("intersect_range's rows", self._to, as_set("intersect_range", rows)._space)
        return self._kept(pairs.among(self._pairs[1], rows.ids()))

    def apply_range(self, m: Map[_B_co, _A]) -> Map[_R_co, _A]:
        """This map and then `m`: a -> c wherever a -> b here and b -> c there."""
        check_space("the domain of apply_range's map", self._to, as_map("apply_range", m)._from)
        return self._of(self._context, self._from, m._to, pairs.compose(self._pairs, m._pairs))

    def apply_domain(self, m: Map[_R_co, _A]) -> Map[_A, _B_co]:
        """c -> b wherever a -> b here and a -> c there."""
        check_space("the domain of apply_domain's map", self._from, as_map("apply_domain", m)._from)
        i, j = pairs.matches(m._pairs[0], self._pairs[0])
        return self._with(m._to, self._to, m._pairs[1][i], self._pairs[1][j])

    def retag_domain(self, relation: type[_A]) -> Map[_A, _B_co]:
        """The same ids, with the first of each pair as a row of another table of the same size."""
        rows = spaces.retagged(self._context, self._from, relation)
        return self._of(self._context, rows, self._to, self._pairs)

    def retag_range(self, relation: type[_A]) -> Map[_R_co, _A]:
        """The same ids, with the second of each pair as a row of another table of the same size."""
        rows = spaces.retagged(self._context, self._to, relation)
        return self._of(self._context, self._from, rows, self._pairs)

    def wrap(self) -> Set[Pair[_R_co, _B_co]]:
        """The pairs as a set."""
        space = PairSpace(self._from, self._to)
        return set_of(self._context, space, space.pack(*self._pairs))

    def product(self, m: Map[_A, _B]) -> Map[Pair[_R_co, _A], Pair[_B_co, _B]]:
        """(a, c) -> (b, d) wherever a -> b here and c -> d there."""
        check_store(self._context, as_map("product", m)._context)
        source, target = PairSpace(self._from, m._from), PairSpace(self._to, m._to)
        (a, b), (c, d), (i, j) = self._pairs, m._pairs, pairs.every(len(self), len(m))
        return self._with(source, target, source.pack(a[i], c[j]), target.pack(b[i], d[j]))

    def range_product(self, m: Map[_R_co, _A]) -> Map[_R_co, Pair[_B_co, _A]]:
        """a -> (b, c) wherever a -> b here and a -> c there."""
        other = as_map("range_product", m)
        check_space("the domain of range_product's map", self._from, other._from)
        target, (a, b) = PairSpace(self._to, m._to), self._pairs
        i, j = pairs.matches(a, m._pairs[0])
        return self._with(self._from, target, a[i], target.pack(b[i], m._pairs[1][j]))

    def domain_product(self, m: Map[_A, _B_co]) -> Map[Pair[_R_co, _A], _B_co]:
        """(a, c) -> b wherever a -> b here and c -> b there."""
        check_space("the range of domain_product's map", self._to, as_map("domain_product", m)._to)
        return self.reverse().range_product(m.reverse()).reverse()

    def _factor(self, side: int, part: int) -> Map[Any, Any]:
        ends, held = [self._from, self._to], list(self._pairs)
        whole = factors(f"to have factors, a map's {('domain', 'range')[side]}", ends[side])
        ends[side], held[side] = (whole.first, whole.second)[part], whole.unpack(held[side])[part]
        return self._with(ends[0], ends[1], held[0], held[1])

    def domain_factor_domain(self: Map[Pair[_A, _B], _C]) -> Map[_A, _C]:
        """a -> c from (a, b) -> c."""
        return self._factor(0, 0)

    def domain_factor_range(self: Map[Pair[_A, _B], _C]) -> Map[_B, _C]:
        """b -> c from (a, b) -> c."""
        return self._factor(0, 1)

    def range_factor_domain(self: Map[_A, Pair[_B, _C]]) -> Map[_A, _B]:
        """a -> b from a -> (b, c)."""
        return self._factor(1, 0)

    def range_factor_range(self: Map[_A, Pair[_B, _C]]) -> Map[_A, _C]:
        """a -> c from a -> (b, c)."""
        return self._factor(1, 1)

    def curry(self: Map[Pair[_A, _B], _C]) -> Map[_A, Pair[_B, _C]]:
        """a -> (b, c) from (a, b) -> c."""
        whole = factors("to be curried, a map's domain", self._from)
        (a, b), target = whole.unpack(self._pairs[0]), PairSpace(whole.second, self._to)
        return self._with(whole.first, target, a, target.pack(b, self._pairs[1]))

    def uncurry(self: Map[_A, Pair[_B, _C]]) -> Map[Pair[_A, _B], _C]:
        """(a, b) -> c from a -> (b, c)."""
        whole = factors("to be uncurried, a map's range", self._to)
        (b, c), source = whole.unpack(self._pairs[1]), PairSpace(self._from, whole.first)
        return self._with(source, whole.second, source.pack(self._pairs[0], b), c)


# What the library asks of sets and maps. These are not methods, so that users do not see them.


def data_of(rows: Set[Any]) -> SetData:
    return rows.__data__.frozen()


def lasting_data_of(rows: Set[Any]) -> SetData:
    """For what keeps a set. A worklist is refused, since it would be left with one round."""
    _ = rows.__data__.subset
    return rows.__data__


def set_of(context: Context, space: Space, ids: Ids | None) -> Set[Any]:
    """Make a set. With no `ids`, it is the set of all rows, which follows its table."""
    if ids is not None:
        on_host("the algebra of sets")
    new: Set[Any] = object.__new__(Set)
    new.__data__ = SetData(context, space, ids)
    return new


def map_of(context: Context, source: Space, target: Space, held: Pairs) -> Map[Any, Any]:
    return Map._of(context, source, target, held)


def spaces_of(m: Map[Any, Any]) -> tuple[Space, Space]:
    """The spaces of a map's domain and of its range."""
    return m._from, m._to


def as_set(user: str, given: object) -> Set[Any]:
    if not isinstance(given, Set):
        advice = f"a class. Use store.all({given.__name__})" if isinstance(given, type) else ""
        raise SchemaError(f"{user} needs a set of rows, not {advice or describe(given)}")
    return given


def as_map(user: str, given: object) -> Map[Any, Any]:
    if not isinstance(given, Map):
        raise SchemaError(f"{user} needs a map, as from store.map(key), not {describe(given)}")
    return given
