"""Grids: relations whose rows are cells, with neighbours found by arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, ClassVar, Self, TypeVar, overload

from relalg.staging import ir
from relalg.staging.errors import SchemaError, StagingError
from relalg.staging.ir.sparse import ACTIVATE, IS_ACTIVE
from relalg.staging.ir.types import Scalar, Table
from relalg.staging.source import here
from relalg.staging.tracing.promotion import operand, scalar_of
from relalg.staging.tracing.symbols import Key, describe, is_symbolic, node_of, typed
from relalg.staging.tracing.trace import const, current, emit, op
from relalg.typed.maths import maximum, minimum
from relalg.typed.relations import Relation, handle_of, table_of
from relalg.typed.scalars import Bool, Int32, Int64, Integer, UInt64
from relalg.typed.tensors import scalar_type
from relalg.typed.vectors import Vec, Vec2i, Vec3i

MAX_EXTENT = 2**30  # so that a coordinate and an offset below it add up within 32 bits
_FARTHEST = 2**62  # likewise within 64, for the sums in `affine`


def _set_axes(cls: type[Any], periodic: object, sparse: object, count: int) -> None:
    if sparse is not None:
        if not isinstance(sparse, bool):
            raise SchemaError(f"{cls.__name__}: sparse is True or False, not {sparse!r}")
        cls.__sparse__ = sparse
    if periodic is None:  # a subclass keeps its base's axes
        return
    axes = (periodic,) * count if isinstance(periodic, bool) else periodic
    if not isinstance(axes, tuple) or [type(axis) for axis in axes] != [bool] * count:
        raise SchemaError(f"{cls.__name__}: periodic is True, False or a tuple of {count} of them")
    cls.__periodic__ = axes


class Grid2(Relation):
    """A table of cells. `c(dx, dy)` is a neighbour: clamped, or wrapped on a periodic axis.

    A `sparse` one has only its active cells as rows, and reads as zero elsewhere.
    """

    __slots__ = ()
    __sparse__: ClassVar[bool] = False
    __periodic__: ClassVar[tuple[bool, ...]] = (False, False)

    def __init_subclass__(
        cls, *, periodic: bool | tuple[bool, bool] | None = None, sparse: bool | None = None
    ) -> None:
        _set_axes(cls, periodic, sparse, 2)
        super().__init_subclass__()

    def __call__(self, dx: Integer | int, dy: Integer | int) -> Self:
        return _shifted(self, (dx, dy))


class Grid3(Relation):
    """Like `Grid2`, in three dimensions."""

    __slots__ = ()
    __sparse__: ClassVar[bool] = False
    __periodic__: ClassVar[tuple[bool, ...]] = (False, False, False)

    def __init_subclass__(
        cls, *, periodic: bool | tuple[bool, bool, bool] | None = None, sparse: bool | None = None
    ) -> None:
        _set_axes(cls, periodic, sparse, 3)
        super().__init_subclass__()

    def __call__(self, dx: Integer | int, dy: Integer | int, dz: Integer | int) -> Self:
        return _shifted(self, (dx, dy, dz))


_G = TypeVar("_G", bound=Grid2 | Grid3)
_G2 = TypeVar("_G2", bound=Grid2)
_G3 = TypeVar("_G3", bound=Grid3)


def _grid(relation: object, user: str) -> Table:
    table = table_of(relation)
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
    moved = [_plus(x, offsets[axis], table, axis) for axis, x in enumerate(start)]
    if not is_symbolic(offsets):
        steps = tuple(map(operator.index, offsets))
        if not any(steps):
            return cell
        path = steps, getattr(cell.__row__, "path", None)
    neighbour: _G = _cell(table, moved, cell, path)
    return neighbour


@overload
def index(cell: Grid2) -> Vec2i: ...
@overload
def index(cell: Grid3) -> Vec3i: ...
def index(cell: Grid2 | Grid3) -> Any:
    """A cell's coordinates."""
    return Vec(*_coordinates(cell, "index"))


@overload
def grid_size(grid: type[Grid2] | Grid2) -> Vec2i: ...
@overload
def grid_size(grid: type[Grid3] | Grid3) -> Vec3i: ...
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
def locate(grid: type[Any], at: Any) -> Any:
    """The cell with these coordinates: clamped, or wrapped on a periodic axis."""
    table = _grid(grid, "locate")
    size = table.axes
    if not isinstance(at, Vec) or len(at) != size or scalar_type(at) is not Int32:
        raise StagingError(
            f"locate in {table} needs a Vec{size}i, not {describe(at)}. For a position, write "
            "floor(x).astype(Int32)"
        )
    return _cell(table, list(at))


def activate(cell: Grid2 | Grid3) -> None:
    """In a kernel, make a cell active from the end of the launch. A dense grid's always are."""
    handle = handle_of(cell, "activate")
    if not isinstance(handle, Key):
        raise StagingError("activate works in a kernel. On the host, use store.activate")
    if _grid(type(cell), "activate").is_sparse:
        args = handle.followed(), const(Scalar.BOOL, True)
        emit(ir.StoreField(ACTIVATE, 0, "or", args=args, position=here()))


def is_active(cell: Grid2 | Grid3) -> Bool:
    """Whether a cell is active. In a kernel, that is as the launch began."""
    handle, table = handle_of(cell, "is_active"), _grid(type(cell), "is_active")
    node: ir.Value = const(Scalar.BOOL, isinstance(handle, Key) or not handle.is_gone)
    if isinstance(handle, Key) and table.is_sparse:
        args = (handle.followed(),)
        node = emit(ir.LoadField(Scalar.BOOL, IS_ACTIVE, 0, args=args, position=here()))
    found: Bool = typed(node)
    return found


def affine(grid: type[_G], a: Sequence[Sequence[int]], b: Sequence[int], cell: Grid2 | Grid3) -> _G:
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
