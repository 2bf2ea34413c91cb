"""The box of a grid's cells that a kernel's tight loop runs, and the tests that it settles there.

A test of a coordinate against a bound, such as `i == 0` or `j < n - 4`, is taken to come out as it
does in the middle of the grid. The box shrinks to where that holds, and the test is a real branch.
If the bound is plainly near a wall, the test is a constant.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

from relalg.backends.cpu.flow import cost
from relalg.backends.cpu.footprints import displaced
from relalg.backends.cpu.grids.shifts import coordinate_plus
from relalg.backends.cpu.hoisting import Hoister, Level, Number
from relalg.backends.cpu.llvm import I1, I64, LlvmValue, constant
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.ir.operations import COMPARISONS
from relalg.staging.ir.types import Table

_BEYOND = 1 << 40  # any coordinate
_NEAR = 16  # cells from a wall
_WORTH = 32  # a tight loop is written if it saves one operation in this many
_BY_LOOP, _BY_TEST = 6, 4  # the operations that are saved


class _Test(NamedTuple):
    axis: int
    offset: int
    side: int  # which operand is the coordinate
    is_at_end: bool | None  # which wall the bound is near, if that is known


def invariants(program: ir.Program) -> set[ir.Node]:
    """The values that are the same for a whole launch, and are computed before its loops."""
    nodes, found = list(ir.walk(program.body)), set[ir.Node](program.parameters)
    written = {node.register for node in nodes if isinstance(node, ir.StoreGlobal)}
    for node in nodes:
        if isinstance(node, ir.LoadGlobal):
            is_invariant = not node.args and node.register not in written
        else:
            is_invariant = isinstance(node, ir.Op | ir.Extent) and all(
                isinstance(x, ir.Const) or x in found for x in node.args
            )
        if is_invariant:
            found.add(node)
    return found


def _wall(bound: ir.Value, table: Table, axis: int, offset: int) -> bool | None:
    """Whether a bound is near the end of an axis or near its start; None if it may be neither."""
    while found := displaced(bound):
        bound, offset = found[0], offset - found[1]
    if isinstance(bound, ir.Const):
        return False if abs(int(bound.value) - offset) <= _NEAR else None
    is_size = isinstance(bound, ir.Extent) and (bound.table, bound.axis) == (table, axis)
    return True if is_size and abs(offset) <= _NEAR else None


def _tests(program: ir.Program, axes: Collection[int]) -> dict[ir.Node, _Test]:
    invariant, found = invariants(program), dict[ir.Node, _Test]()
    for node in ir.walk(program.body):
        if not isinstance(node, ir.Op) or node.name not in COMPARISONS:
            continue
        varying = [x for x in node.args if not isinstance(x, ir.Const) and x not in invariant]
        if len(varying) == 1:
            x, offset = coordinate_plus(varying[0]) or (None, 0)
            if x and x.args[0] is program.row:
                side = node.args.index(varying[0])
                wall = _wall(node.args[1 - side], program.table, x.axis, offset)
                if x.axis in axes or (wall is not None and x.axis < program.table.axes - 1):
                    found[node] = _Test(x.axis, offset, side, wall)
    return found


class Interior:
    """It starts as the whole grid, and narrows along `axes` while the tight loop is written.

    It also leaves out the lines that are near a wall for which the kernel tests.
    """

    def __init__(self, hoister: Hoister, program: ir.Program, axes: Collection[int]) -> None:
        self._hoister, self._program = hoister, program
        self.tests = _tests(program, axes)
        self.ranges: dict[int, tuple[Number, Number]] = {}
        self.saving = _BY_TEST * len(self.tests)  # in operations, against the body for any cell

    @property
    def is_worth_a_loop(self) -> bool:
        return self.saving > 0 and (self.saving + _BY_LOOP) * _WORTH >= cost(self._program.body)

    def _size(self, axis: int) -> Number:
        return self._hoister.size(Word.EXTENT, self._program.table, axis)

    def range(self, axis: int) -> tuple[Number, Number]:
        return self.ranges.get(axis) or (0, self._size(axis))

    def narrow(self, axis: int, begin: Number, stop: Number) -> None:
        low, high = self.range(axis)
        self.ranges[axis] = self._hoister.most(low, begin), self._hoister.least(high, stop)

    def settle(self, node: ir.Op, scalar_of: Callable[[ir.Value], LlvmValue]) -> LlvmValue:
        """Return the result of one of `tests`, and keep to where it has that."""
        hoister, fn = self._hoister, self._hoister.fn
        axis, offset, side, is_at_end = self.tests[node]
        given = hoister.given(scalar_of(node.args[1 - side]), Level.LAUNCH)
        wide = hoister.emit("widened", lambda x: fn.cast("sext", x, I64), given)
        bound, size = hoister.clamped(wide, -_BEYOND, _BEYOND) - offset, self._size(axis)
        is_equality = node.name in ("eq", "ne")
        if not is_equality and (node.name == "le") != side:
            bound += 1  # the first coordinate with the other result
        if is_at_end is not None:
            self.narrow(axis, *((0, bound) if is_at_end else (bound + int(is_equality), size)))
            return constant(I1, node.name == "ne" if is_equality else is_at_end != side)
        is_below = hoister.compare("slt", size >> 1, bound)
        begin = hoister.select(is_below, 0, bound + int(is_equality))
        self.narrow(axis, begin, hoister.select(is_below, bound, size))
        if is_equality:
            return constant(I1, node.name == "ne")
        return hoister.compare("sge", size >> 1, bound).value if side else is_below.value
