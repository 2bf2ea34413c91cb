"""Converts between the coordinates and the positions of grid cells, lane by lane.

This serves any cell, and a read of one is a gather. `line_cells.py` and `thin_cells.py` do better
for the cells that follow the kernel's own.
"""

from __future__ import annotations

from collections.abc import Callable, Container

from relalg.backends.cpu import arithmetic, sampling
from relalg.backends.cpu.access import Positions
from relalg.backends.cpu.footprints import displaced
from relalg.backends.cpu.hoisting import Hoisted, Hoister, Level, Number
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I32, Function, LlvmValue, constant
from relalg.backends.needs import Need, Word
from relalg.staging import ir
from relalg.staging.ir.types import Scalar, Table


def stored_extent(table: Table, axis: int) -> Need:
    """The size of an axis in storage, padding included."""
    return (Word.PITCH, table) if axis == table.axes - 1 else (Word.EXTENT, table, axis)


def axis_steps(hoister: Hoister, table: Table) -> list[Number]:
    """For each axis, the positions from one cell to the next."""
    steps: list[Number] = [1]
    for axis in reversed(range(1, table.axes)):
        steps.insert(0, hoister.size(*stored_extent(table, axis)) * steps[0])
    return steps


def coordinates_at(hoister: Hoister, table: Table, position: Hoisted) -> list[Number]:
    found = []
    for step in axis_steps(hoister, table)[:-1]:
        found.append(hoister.quotient(position, step))
        position -= found[-1] * step
    return [*found, position]


def wrapped(fn: Function, x: LlvmValue, size: LlvmValue) -> LlvmValue:
    """`x % size`. Nearly always one period is enough, and a division is not needed."""
    near = fn.select(fn.compare("slt", x, 0), fn.binary("add", x, size), x)
    near = fn.select(fn.compare("sge", x, size), fn.binary("sub", x, size), near)
    result, far = fn.variable(x.type), fn.compare("uge", near, size)
    fn.store(near, result)
    with fn.when(fn.any(far) if x.type.lanes else far, rarely=True):
        kind = Scalar.I32 if x.type.bits == 32 else Scalar.I64
        fn.store(arithmetic.operate(fn, "mod", kind, x, size), result)
    return fn.load(x.type, result)


class VectorCells:
    """Emits the addressing of cells."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes, self._fn = lanes, lanes.fn
        self._known: dict[ir.Value, list[LlvmValue]] = {}
        self.uniform: set[ir.Node] = set()  # what the loop makes the same in all lanes
        self.regular: set[ir.Value] = set()  # the cells that are read without a gather

    def scalar(self, node: ir.Value, scalar_of: Callable[[ir.Value], LlvmValue]) -> LlvmValue:
        """The value of a node that is `uniform`."""
        raise NotImplementedError

    def _size(self, kind: LlvmValue, *need: object) -> LlvmValue:
        """A table's size, in the type of `kind`."""

        def emit() -> LlvmValue:
            size = self._lanes.arguments.size(*need)
            with self._fn.inserting(self._lanes.invariants):
                return self._lanes.splat(self._fn.cast("trunc", size, kind.type.times(0)))

        return self._lanes.memory.once((kind.type, need), emit)

    def shared(
        self,
        block: ir.Block,
        start: LlvmValue,
        define: Callable[[ir.Value], None],
        values: dict[ir.Value, LlvmValue],
    ) -> Container[ir.Node]:
        """Lower the values of a block that neighbouring cells can share, and return them."""
        return ()

    def track_uniform(self, node: ir.Value, value: LlvmValue, level: Level = Level.VECTOR) -> None:
        """Learn that a value is the same in all lanes. It is given as a scalar or as a vector."""

    def track_counter(self, loop: ir.For, number: LlvmValue) -> None:
        """Learn the number of a loop whose bounds are the same in all lanes."""

    def track(self, node: ir.Value) -> bool:
        """Follow a coordinate through integer arithmetic. Return whether this value is one."""
        return False

    def shuffled(
        self, key: ir.Op, vector: LlvmValue, scalars: dict[ir.Value, LlvmValue]
    ) -> Positions | None:
        """The rows of a position that is cast to a key, if they can be read without a gather."""
        return None

    def coordinates(self, table: Table, key: LlvmValue) -> list[LlvmValue]:
        fn, found = self._fn, []
        for axis in reversed(range(1, table.axes)):
            size = self._size(key, *stored_extent(table, axis))
            above = self._quotient(key, stored_extent(table, axis))
            found.append(fn.binary("sub", key, fn.binary("mul", above, size)))
            key = above
        return [key, *reversed(found)]

    def _quotient(self, x: LlvmValue, size: Need) -> LlvmValue:
        """Divide by a size, with a product and a shift. Only a lane that is off can be negative."""
        fn, lanes, wide = self._fn, self._lanes, x.type.of("i64")

        def reciprocal() -> list[LlvmValue]:
            hoister = Hoister(lanes)
            return [hoister.splat(k) for k in hoister.reciprocal(hoister.size(*size))]

        factors = x, *lanes.memory.once(("reciprocal", size), reciprocal)
        x64, magic, shift = (fn.cast("zext", k, wide) for k in factors)
        return fn.cast("trunc", fn.binary("lshr", fn.binary("mul", x64, magic), shift), x.type)

    def _coordinates(self, cell: ir.Value, key: LlvmValue) -> list[LlvmValue]:
        table, once = ir.table_of(cell), self._lanes.memory.once
        return self._known.get(cell) or once((table, key), lambda: self.coordinates(table, key))

    def coordinate(self, node: ir.Coordinate, key: LlvmValue) -> LlvmValue:
        return self._coordinates(node.args[0], key)[node.axis]

    def row_id(self, cell: ir.Value, key: LlvmValue) -> LlvmValue:
        return self._flattened(ir.table_of(cell), self._coordinates(cell, key), padded=False)

    def _flattened(
        self, table: Table, coordinates: list[LlvmValue], *, padded: bool = True
    ) -> LlvmValue:
        *outer, last = coordinates
        return self._fn.binary("add", self._start_of(table, outer, padded=padded), last)

    def _start_of(self, table: Table, outer: list[LlvmValue], *, padded: bool = True) -> LlvmValue:
        """The number of the first cell with these leading coordinates."""
        if not outer:
            return constant(I32.times(self._lanes.width), 0)

        def emit() -> LlvmValue:
            axis = len(outer)
            count = self._flattened(table, outer, padded=padded) if axis > 1 else outer[0]
            need = stored_extent(table, axis) if padded else (Word.EXTENT, table, axis)
            return self._fn.binary("mul", count, self._size(count, *need))

        return self._lanes.memory.once(("start", table, padded, *outer), emit)

    def _fitted(self, table: Table, axis: int, x: LlvmValue) -> LlvmValue:
        """Clamp a coordinate to its axis, or wrap it if the axis is periodic."""
        fn = self._fn

        def emit() -> LlvmValue:
            size = self._size(x, Word.EXTENT, table, axis)
            if table.periodic[axis]:
                inside = wrapped(fn, x, size)
            else:
                low = fn.intrinsic("smax", x, constant(x.type, 0))
                inside = fn.intrinsic("smin", low, fn.binary("sub", size, 1))
            return fn.cast("trunc", inside, I32.times(self._lanes.width))

        once = self._lanes.memory.once
        inside = once(("fitted", table, axis, x), emit)
        return once(("fitted", table, axis, inside), lambda: inside)  # so it is not fitted again

    def cell(self, node: ir.Cell, coordinates: list[LlvmValue]) -> Positions:
        table = ir.table_of(node)
        found = [self._near(table, axis, node.args[axis], x) for axis, x in enumerate(coordinates)]
        self._known[node] = found
        return sampling.in_line(self._lanes, node, self._start_of(table, found[:-1]), found[-1])

    def _near(self, table: Table, axis: int, node: ir.Value, x: LlvmValue) -> LlvmValue:
        """A fitted coordinate. On a periodic axis, those a constant apart are wrapped only once."""
        if not table.periodic[axis] or node.type is not Scalar.I32:
            return self._fitted(table, axis, x)
        (root, offset), once = displaced(node) or (node, 0), self._lanes.memory.once
        first, start = once(("first", table, axis, root), lambda: (x, offset))
        inside = self._fitted(table, axis, first)
        if offset == start:
            return inside
        size = self._lanes.arguments.size(Word.EXTENT, table, axis)
        return once(
            ("fitted", table, axis, x),
            lambda: sampling.stepped(self._lanes, first, inside, offset - start, size),
        )
