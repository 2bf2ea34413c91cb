"""Follows integers through a kernel's arithmetic, as functions of the place along a grid's line."""

from __future__ import annotations

from typing import NamedTuple

from relalg.backends.cpu import arithmetic
from relalg.backends.cpu.hoisting import Hoisted, Hoister, Number
from relalg.backends.cpu.llvm import I64, LlvmValue, constant
from relalg.staging import ir
from relalg.staging.ir.types import Scalar, Table

TRACKED = Scalar.I32, Scalar.I64
LARGEST_STRIDE = 8  # with a larger one, the loads and shuffles cost as much as a gather
_LARGEST_DIVISOR = 1 << 16
_NEAR = 1 << 29  # with smaller offsets, no 32-bit sum of a coordinate overflows
_SCALAR_OPS = frozenset(
    "add sub mul neg abs floordiv mod shl shr and or xor min max minimum maximum".split()  # noqa: SIM905
)


class LineIndex(NamedTuple):
    """`(scale * z + fixed) // divisor`, where `z` is the last coordinate of the kernel's own cell.

    With a `scale` of 0 it is the same in all lanes. With a `divisor`, the scale is 1.
    """

    fixed: Number
    scale: int = 0
    divisor: int = 1
    bounds: tuple[Number, Number] | None = None  # it is then clamped to these, both included
    period: Table | None = None  # or it is off by some multiple of the length of this grid's lines
    tests: frozenset[Hoisted] = frozenset()  # unless all hold, it may have overflowed


class Neighbour(NamedTuple):
    coordinate: Number
    table: Table
    axis: int
    offset: int = 0


class LineArithmetic:
    """Gives the `LineIndex` of an operation from those of its operands, where it has one."""

    def __init__(self, hoister: Hoister, length: Number) -> None:
        self._hoister, self._length = hoister, length
        # The numbers that are a coordinate on some axis of some grid, plus a small constant.
        self.neighbours: dict[Number, Neighbour] = {}

    def result(self, op: ir.Op, args: list[LineIndex]) -> LineIndex | None:
        a, b = args[0], args[-1]
        if op.name == "cast" and op.type is Scalar.I64:
            return a
        if not (a.scale or b.scale):
            return self._uniform(op, [arg.fixed for arg in args])
        if op.name in ("add", "mul") and not a.scale:
            a, b = b, a
        found, factor = None, b.fixed if not b.scale and isinstance(b.fixed, int) else 0
        if op.name in ("shl", "shr"):
            factor = 1 << factor if isinstance(b.fixed, int) and 0 < factor < 31 else 0
        match op.name:
            case "add":
                found = self._sum(a, b)
            case "sub" if not b.scale:
                found = self._sum(a, LineIndex(-b.fixed))
            case "sub" if negated := self._product(op, b, -1):
                found = self._sum(negated, a)
            case "neg":
                found = self._product(op, a, -1)
            case "mul" | "shl" if factor:
                found = self._product(op, a, factor)
            case "floordiv" | "shr" if factor > 0:
                found = self._quotient(a, factor)
        return found and self._checked(op, found, b)

    def _uniform(self, op: ir.Op, args: list[Number]) -> LineIndex | None:
        fn, kind = self._hoister.fn, op.type
        assert isinstance(kind, Scalar)
        if op.name in ("add", "sub") and args[0] in self.neighbours and isinstance(args[1], int):
            near = self.neighbours[args[0]]
            offset = near.offset + (args[1] if op.name == "add" else -args[1])
            if abs(offset) < _NEAR:
                self.neighbours[near.coordinate + offset] = near._replace(offset=offset)
                return LineIndex(near.coordinate + offset)
        if op.name != "cast" and op.name not in _SCALAR_OPS:
            return None

        def emit(*wide: LlvmValue) -> LlvmValue:
            narrow = arithmetic.element(kind)
            own = [
                constant(narrow, arg) if isinstance(arg, int) else fn.cast("trunc", x, narrow)
                for arg, x in zip(args, wide, strict=True)
            ]
            value = own[0] if op.name == "cast" else arithmetic.operate(fn, op.name, kind, *own)
            return fn.cast("sext", value, I64)

        return LineIndex(self._hoister.emit((op.name, kind), emit, *args))

    def _sum(self, a: LineIndex, b: LineIndex) -> LineIndex | None:
        if not b.scale:
            bounds = a.bounds and (a.bounds[0] + b.fixed, a.bounds[1] + b.fixed)
            return a._replace(fixed=a.fixed + b.fixed * a.divisor, bounds=bounds)
        if any(x.divisor > 1 or x.bounds or x.period for x in (a, b)) or not a.scale + b.scale:
            return None
        return LineIndex(a.fixed + b.fixed, a.scale + b.scale, tests=a.tests | b.tests)

    def _product(self, op: ir.Op, a: LineIndex, factor: int) -> LineIndex | None:
        if factor == 1:
            return a
        if a.divisor > 1 or a.period or (a.bounds and op.type is Scalar.I32 and factor != -1):
            return None
        bounds = None
        if a.bounds:
            low, high = a.bounds if factor > 0 else a.bounds[::-1]
            bounds = low * factor, high * factor
        return a._replace(fixed=a.fixed * factor, scale=a.scale * factor, bounds=bounds)

    def _quotient(self, a: LineIndex, divisor: int) -> LineIndex | None:
        if a.scale != 1 or a.period or a.divisor * divisor > _LARGEST_DIVISOR:
            return None
        bounds = a.bounds and (a.bounds[0] // divisor, a.bounds[1] // divisor)
        return a._replace(divisor=a.divisor * divisor, bounds=bounds)

    def _checked(self, op: ir.Op, found: LineIndex, operand: LineIndex) -> LineIndex | None:
        """Add the tests under which the kernel's own arithmetic does not overflow."""
        hoister, tests = self._hoister, set(found.tests)
        if abs(found.scale) > LARGEST_STRIDE:
            return None
        for offset in found.fixed, operand.fixed:
            if not isinstance(offset, int):
                tests.add(hoister.compare("ult", offset + _NEAR, 2 * _NEAR))
            elif abs(offset) >= _NEAR:
                return None
        if op.type is Scalar.I32 and abs(found.scale) > 1:
            tests.add(hoister.compare("sle", self._length * abs(found.scale), 2 * _NEAR))
        return found._replace(tests=frozenset(tests))
