"""Grids: relations whose rows are cells, with neighbours found by arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    Literal,
    Never,
    Protocol,
    Self,
    TypeAlias,
    TypeVar,
    overload,
)

from relalg.staging import ir
from relalg.staging.errors import SchemaError, StagingError
from relalg.staging.ir.sparse import ACTIVATE, IS_ACTIVE
from relalg.staging.ir.types import Scalar, Table
from relalg.staging.source import here
from relalg.staging.tracing.promotion import operand, scalar_of
from relalg.staging.tracing.symbols import Key, describe, is_symbolic, node_of, typed
from relalg.staging.tracing.trace import const, current, emit, op
from relalg.typed.generic import is_open, size_of
from relalg.typed.maths import maximum, minimum
from relalg.typed.relations import Relation, handle_of, table_of
from relalg.typed.scalars import Bool, Int32, Int64, Integer, UInt64
from relalg.typed.scopes import scope_of
from relalg.typed.tensors import scalar_type
from relalg.typed.vectors import Vec, Vec2i, Vec3i

MAX_EXTENT = 2**30  # so that a coordinate and an offset below it add up within 32 bits
_FARTHEST = 2**62  # likewise within 64, for the sums in `affine`

_D = TypeVar("_D", bound=int)
_D_co = TypeVar("_D_co", bound=int, covariant=True)
_I = TypeVar("_I", bound=Integer)
_Vec1i: TypeAlias = Vec[Literal[1], Int32]


class AnyGrid(Relation):
    """The base of all grids, for code that takes one with any number of axes."""

    __slots__ = ()
    __sparse__: ClassVar[bool] = False
    __periodic__: ClassVar[tuple[bool, ...]] = ()  # an entry for each axis
    __wraps__: ClassVar[object] = False  # `periodic`, as it was given

    def __init_subclass__(
        cls, *, periodic: bool | tuple[bool, ...] | None = None, sparse: bool | None = None
    ) -> None:
        if sparse is not None:
            if not isinstance(sparse, bool):
                raise SchemaError(f"{cls.__name__}: sparse is True or False, not {sparse!r}")
            cls.__sparse__ = sparse
        if periodic is not None:  # otherwise a subclass keeps its base's
            cls.__wraps__ = periodic
        if cls.__module__ != __name__ and (count := _count_axes(cls)):
            axes = (cls.__wraps__,) * count if isinstance(cls.__wraps__, bool) else cls.__wraps__
            if not isinstance(axes, tuple) or [type(axis) for axis in axes] != [bool] * count:
                raise SchemaError(
                    f"{cls.__name__}: periodic is True, False or a tuple of {count} of them"
                )
            cls.__periodic__ = axes
        super().__init_subclass__()

    if TYPE_CHECKING:

        def __call__(self, offset: Vec[Any, _I], /) -> Self: ...

    else:

        def __call__(self, *offsets, **named):
            names = ("dx", "dy", "dz")[len(offsets) : len(offsets) + len(named)]
            if named.keys() != set(names):
                raise StagingError(f"a cell's offsets are dx, dy and dz, not {', '.join(named)}")
            return _shifted(self, (*offsets, *(named[name] for name in names)))


class Grid1(AnyGrid):
    """Like `Grid2`, in one dimension."""

    __slots__ = ()

    if TYPE_CHECKING:

        def __init_subclass__(
            cls, *, periodic: bool | tuple[bool] | None = None, sparse: bool | None = None
        ) -> None: ...
        @overload
        def __call__(self, dx: Integer | int) -> Self: ...
        @overload
        def __call__(self, offset: Vec[Literal[1], _I], /) -> Self: ...
        def __call__(self, *args: Any, **kwargs: Any) -> Self: ...


class Grid2(AnyGrid):
    """A table of cells. `c(dx, dy)` is a neighbour: clamped, or wrapped on a periodic axis.

    A `sparse` one has only its active cells as rows, and reads as zero elsewhere.
    """

    __slots__ = ()

    if TYPE_CHECKING:

        def __init_subclass__(
            cls, *, periodic: bool | tuple[bool, bool] | None = None, sparse: bool | None = None
        ) -> None: ...
        @overload
        def __call__(self, dx: Integer | int, dy: Integer | int) -> Self: ...
        @overload
        def __call__(self, offset: Vec[Literal[2], _I], /) -> Self: ...
        def __call__(self, *args: Any, **kwargs: Any) -> Self: ...


class Grid3(AnyGrid):
    """Like `Grid2`, in three dimensions."""

    __slots__ = ()

    if TYPE_CHECKING:

        def __init_subclass__(
            cls,
            *,
            periodic: bool | tuple[bool, bool, bool] | None = None,
            sparse: bool | None = None,
        ) -> None: ...
        @overload
        def __call__(self, dx: Integer | int, dy: Integer | int, dz: Integer | int) -> Self: ...
        @overload
        def __call__(self, offset: Vec[Literal[3], _I], /) -> Self: ...
        def __call__(self, *args: Any, **kwargs: Any) -> Self: ...


# Grid2 is no subclass of this, since a class could then not name `Generic[...]` before `Grid2`.
class GridN(AnyGrid, Generic[_D_co]):
    """A grid whose number of axes is a type argument, which a library may leave to its users."""

    __slots__ = ()

    if TYPE_CHECKING:

        @overload
        def __call__(self: _N1, dx: Integer | int) -> _N1: ...
        @overload
        def __call__(self: _N2, dx: Integer | int, dy: Integer | int) -> _N2: ...
        @overload
        def __call__(self: _N3, dx: Integer | int, dy: Integer | int, dz: Integer | int) -> _N3: ...
        @overload
        def __call__(self, offset: Vec[_D_co, _I], /) -> Self: ...
        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
        @classmethod
        def __locate__(cls, at: Vec[_D_co, Int32], /) -> Self: ...


_G = TypeVar("_G", bound=AnyGrid)
_G_co = TypeVar("_G_co", bound=AnyGrid, covariant=True)
_G1 = TypeVar("_G1", bound=Grid1 | GridN[Literal[1]])
_G2 = TypeVar("_G2", bound=Grid2 | GridN[Literal[2]])
_G3 = TypeVar("_G3", bound=Grid3 | GridN[Literal[3]])
_N1 = TypeVar("_N1", bound=GridN[Literal[1]])
_N2 = TypeVar("_N2", bound=GridN[Literal[2]])
_N3 = TypeVar("_N3", bound=GridN[Literal[3]])


class _GridClass(Protocol[_D, _G_co]):
    """A subclass of `GridN[_D]`, which the bound of a type variable cannot say."""

    def __locate__(self, at: Vec[_D, Int32], /) -> _G_co: ...


def _count_axes(cls: type[AnyGrid]) -> int:
    """How many axes a class's bases give it; 0 if they leave that open."""
    counts = {n for n, base in enumerate((Grid1, Grid2, Grid3), 1) if issubclass(cls, base)}
    if issubclass(cls, GridN) and not is_open(given := scope_of(cls, GridN).unfold(_D_co)[0]):
        counts.add(size_of(given))
    if len(counts) > 1 or max(counts, default=0) > 3:
        listed = " and ".join(map(str, sorted(counts)))
        raise SchemaError(
            f"a grid has 1, 2 or 3 axes, but the bases of {cls.__name__} say {listed}"
        )
    return max(counts, default=0)


def check_axes(table: Table) -> None:
    """Refuse a grid whose number of axes is still open."""
    if not table.axes and issubclass(table.relation, AnyGrid):
        raise SchemaError(
            f"{table} leaves its number of axes open. Subclass it with Grid1, Grid2 or Grid3 as a "
            "second base, or give its type argument, such as Literal[2]"
        )


def _grid(relation: object, user: str) -> Table:
    check_axes(table := table_of(relation))
    if not table.axes:
        raise StagingError(f"{user} needs a grid, and {table} is none")
    return table


def _coordinates(cell: object, user: str) -> list[Any]:
    handle = handle_of(cell, user)
    axes = range(_grid(type(cell), user).axes)
    if not isinstance(handle, Key):
        return list(map(Int32, handle.coordinates()))
    args, position = (handle.followed(),), here()
    return [typed(emit(ir.Coordinate(Scalar.I32, i, args=args, position=position))) for i in axes]


def _cell(table: Table, coordinates: Sequence[Any], near: Any = None, path: Any = None) -> Any:
    if near is not None and not isinstance(near.__row__, Key):
        return near.__row__.cell(table, [int(x) for x in coordinates])
    args = tuple(node_of(x) for x in coordinates)
    return Key(emit(ir.Cell(current().resolve(table), args=args, position=here())), path=path).row()


def _plus(coordinate: Any, offset: Any, table: Table, axis: int) -> Any:
    """A coordinate on an axis of `table`, moved with no overflow."""
    number = operand(offset)
    if number is None or scalar_of(number).is_float:
        raise StagingError(f"a grid offset is an integer, not {describe(offset)}")
    if is_symbolic(number):
        if scalar_of(number).bits == 64 and getattr(number, "bounds", None) is None:
            offset = _nearer(offset, table, axis)
        return Int64(coordinate) + Int64(offset)
    step = operator.index(offset)
    if abs(step) >= _FARTHEST:
        raise StagingError(f"the grid offset {step} is too large: the limit is 2**62")
    if abs(step) >= MAX_EXTENT:
        return Int64(coordinate) + step
    return coordinate + step if step else coordinate


def _nearer(offset: Any, table: Table, axis: int) -> Any:
    """An offset to the same cell as a 64-bit one, which leaves room for the coordinate."""
    wide: Any = offset if isinstance(offset, UInt64) else Int64(offset)
    if table.periodic[axis]:
        size = type(wide)(grid_size(table.relation)[axis])
        return typed(op("mod", node_of(wide), node_of(size)))  # `%` would also test for zero
    return minimum(wide if isinstance(wide, UInt64) else maximum(wide, -_FARTHEST), _FARTHEST)


def _shifted(cell: _G, offsets: Sequence[Any]) -> _G:
    table, start, path = table_of(type(cell)), _coordinates(cell, "an offset"), None
    if len(offsets) == 1 and isinstance(offsets[0], Vec):
        offsets = tuple(offsets[0])
    if len(offsets) != table.axes:
        raise StagingError(
            f"a cell of {table} takes an offset for each axis, which makes {table.axes}, not "
            f"{len(offsets)}"
        )
    moved = [_plus(x, offsets[axis], table, axis) for axis, x in enumerate(start)]
    if not is_symbolic(offsets):
        steps = tuple(map(operator.index, offsets))
        if not any(steps):
            return cell
        path = steps, getattr(cell.__row__, "path", None)
    neighbour: _G = _cell(table, moved, cell, path)
    return neighbour


# Grid2 comes first, since mypy gives the parameter of an untyped lambda the first overload.
@overload
def index(cell: Grid2) -> Vec2i: ...
@overload
def index(cell: Grid3) -> Vec3i: ...
@overload
def index(cell: Grid1) -> _Vec1i: ...
@overload
def index(cell: GridN[_D]) -> Vec[_D, Int32]: ...
@overload
def index(cell: AnyGrid) -> Vec[Any, Int32]: ...
def index(cell: AnyGrid) -> Any:
    """A cell's coordinates."""
    return Vec(*_coordinates(cell, "index"))


@overload
def grid_size(grid: type[Grid2] | Grid2) -> Vec2i: ...
@overload
def grid_size(grid: type[Grid3] | Grid3) -> Vec3i: ...
@overload
def grid_size(grid: type[Grid1] | Grid1) -> _Vec1i: ...
@overload
def grid_size(grid: type[GridN[_D]] | GridN[_D]) -> Vec[_D, Int32]: ...
@overload
def grid_size(grid: type[AnyGrid] | AnyGrid) -> Vec[Any, Int32]: ...
def grid_size(grid: Any) -> Any:
    """In a kernel, how many cells a grid has along each axis. It takes the class or any cell."""
    trace = current()
    table = trace.resolve(_grid(grid if isinstance(grid, type) else type(grid), "grid_size"))
    axes = range(table.axes)
    return Vec(*(typed(emit(ir.Extent(Scalar.I32, table, i, position=here()))) for i in axes))


@overload
def locate(grid: type[_G2], at: Vec2i) -> _G2: ...
@overload
def locate(grid: type[_G3], at: Vec3i) -> _G3: ...
@overload
def locate(grid: type[_G1], at: _Vec1i | Int32 | int) -> _G1: ...
@overload
def locate(grid: _GridClass[_D, _G], at: Vec[_D, Int32]) -> _G: ...
@overload
def locate(grid: type[_G], at: Vec[Never, Int32]) -> _G: ...  # only a size of Any fits
def locate(grid: Any, at: Any) -> Any:
    """The cell with these coordinates: clamped, or wrapped on a periodic axis."""
    table = _grid(grid, "locate")
    size = table.axes
    if size == 1 and (type(at) is int or isinstance(at, Int32)):
        at = Vec(Int32(at))
    if not isinstance(at, Vec) or len(at) != size or scalar_type(at) is not Int32:
        wanted, cast = f"a Vec{size}i", "floor(x).astype(Int32)"
        if size == 1:
            wanted, cast = "an Int32, or a vector of one", "Int32(floor(x))"
        raise StagingError(
            f"locate in {table} needs {wanted}, not {describe(at)}. For a position, write {cast}"
        )
    return _cell(table, list(at))


def activate(cell: AnyGrid) -> None:
    """In a kernel, make a cell active from the end of the launch. A dense grid's always are."""
    handle = handle_of(cell, "activate")
    if not isinstance(handle, Key):
        raise StagingError("activate works in a kernel. On the host, use store.activate")
    if _grid(type(cell), "activate").is_sparse:
        args = handle.followed(), const(Scalar.BOOL, True)
        emit(ir.StoreField(ACTIVATE, 0, "or", args=args, position=here()))


def is_active(cell: AnyGrid) -> Bool:
    """Whether a cell is active. In a kernel, that is as the launch began."""
    handle, table = handle_of(cell, "is_active"), _grid(type(cell), "is_active")
    node: ir.Value = const(Scalar.BOOL, isinstance(handle, Key) or not handle.is_gone)
    if isinstance(handle, Key) and table.is_sparse:
        args = (handle.followed(),)
        node = emit(ir.LoadField(Scalar.BOOL, IS_ACTIVE, 0, args=args, position=here()))
    found: Bool = typed(node)
    return found


def affine(grid: type[_G], a: Sequence[Sequence[int]], b: Sequence[int], cell: AnyGrid) -> _G:
    """The cell of `grid` at `a @ index(cell) + b`: clamped, or wrapped on a periodic axis."""
    table, source = _grid(grid, "affine"), _coordinates(cell, "affine")
    size = table.axes
    if len(b) != size or [len(row) for row in a] != [len(source)] * size:
        raise StagingError(f"affine needs a {size} x {len(source)} matrix and {size} offsets here")
    coordinates = []
    for axis, (row, offset) in enumerate(zip(a, b, strict=True)):
        terms = [(operator.index(k), x) for k, x in zip(row, source, strict=True) if k]
        if any(abs(k) >= MAX_EXTENT for k, _ in terms):
            raise StagingError(f"affine takes factors below {MAX_EXTENT}")
        unit = len(terms) == 1 and terms[0][0] == 1
        total = terms[0][1] if unit else sum((k * Int64(x) for k, x in terms), Int64(0))
        coordinates.append(_plus(total, offset, table, axis))
    target: _G = _cell(table, coordinates, cell)
    return target
