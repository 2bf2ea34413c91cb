"""Follows integers through a kernel's arithmetic, as functions of the place along a grid's line."""

from __future__ import annotations

from typing import NamedTuple

from relalg.backends.cpu import arithmetic
from relalg.backends.cpu.hoisting import Hoisted, Hoister, Level, Number, level_of
from relalg.backends.cpu.llvm import I64, LlvmValue, constant
from relalg.staging import ir
from relalg.staging.ir.types import Scalar, Table

TRACKED = Scalar.I32, Scalar.I64
LARGEST_STRIDE = 8  # with a larger one, the loads and shuffles cost as much as a gather
_LARGEST_DIVISOR = 1 << 16
_NEAR = 1 << 29  # with smaller offsets, no 32-bit sum of a coordinate overflows
_UNBOUNDED = 1 << 40
_COMMUTATIVE = "add", "mul", "and", "min", "minimum", "max", "maximum"
_SCALAR_OPS = frozenset(
    "add sub mul neg abs floordiv mod shl shr and or xor min max minimum maximum".split()  # noqa: SIM905
)


class Span(NamedTuple):
    """The bounds of a number over all turns of the body's loops, if the tests hold."""

    low: Number
    high: Number
    tests: frozenset[Hoisted] = frozenset()


class LineIndex(NamedTuple):
    """`(scale * z + fixed) // divisor`, where `z` is the last coordinate of the kernel's own cell.

    With a `scale` of 0 it is the same in all lanes. With a `divisor`, the scale is 1.
    """

    fixed: Number
    scale: int = 0
    divisor: int = 1
    bounds: tuple[Number, Number] | None = None  # it is then clamped to these, both included
    period: Table | None = None  # or it is off by some multiple of the length of this grid's lines
    modulus: Number | None = None  # or it is the remainder by this
    tests: frozenset[Hoisted] = frozenset()  # unless all hold, it may have overflowed
    span: Span | None = None  # of `fixed`, where that changes inside the body

    @property
    def is_plain(self) -> bool:
        return self.divisor == 1 and not self.bounds and not self.period

    @property
    def extremes(self) -> Span | None:
        return Span(self.fixed, self.fixed) if level_of(self.fixed) < Level.VECTOR else self.span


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
        if op.name == "cast" and op.type is Scalar.I64:
            return args[0]
        if any(arg.modulus is not None for arg in args):
            return None
        if any(arg.scale for arg in args):
            found = self._counting(op, args[0], args[-1])
        else:
            found = self._uniform(op, [arg.fixed for arg in args])
        if found and level_of(found.fixed) is Level.VECTOR:
            return found._replace(span=self._span(op, args) if found.is_plain else None)
        return found

    def _span(self, op: ir.Op, args: list[LineIndex]) -> Span | None:
        a, b = args[0].extremes, args[-1].extremes
        if a is None or b is None:
            return None
        if op.name.startswith(("min", "max")):  # of a counting index, this is not plain
            fit = self._hoister.least if op.name.startswith("min") else self._hoister.most
            return Span(fit(a.low, b.low), fit(a.high, b.high), a.tests | b.tests)
        if op.name not in ("add", "sub", "neg"):
            return None
        a = Span(0, 0) if op.name == "neg" else a
        low, high = (b.low, b.high) if op.name == "add" else (-b.high, -b.low)
        ends = a.low + low, a.high + high
        tests = self._are_near(*ends, a.low, a.high, b.low, b.high)
        return None if tests is None else Span(*ends, a.tests | b.tests | tests)

    def _counting(self, op: ir.Op, a: LineIndex, b: LineIndex) -> LineIndex | None:
        if op.name in _COMMUTATIVE and not a.scale:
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
            case "min" | "minimum" | "max" | "maximum" if not b.scale and not a.period:
                fit = self._hoister.least if op.name.startswith("min") else self._hoister.most
                low, high = a.bounds or (-_UNBOUNDED, _UNBOUNDED)
                found = a._replace(bounds=(fit(low, b.fixed), fit(high, b.fixed)))
            case "mod" if not b.scale and not a.bounds and not a.period:
                found = a._replace(modulus=b.fixed)
            case "and" if factor > 0 and not factor & factor + 1 and not a.bounds and not a.period:
                found = a._replace(modulus=factor + 1)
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
        if not (a.is_plain and b.is_plain and a.scale + b.scale):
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

    def _are_near(self, *offsets: Number) -> frozenset[Hoisted] | None:
        """The tests that some offsets are small, or None if one is known not to be."""
        if any(isinstance(x, int) and abs(x) >= _NEAR for x in offsets):
            return None
        unknown = (x for x in offsets if isinstance(x, Hoisted))
        return frozenset(self._hoister.compare("ult", x + _NEAR, 2 * _NEAR) for x in unknown)

    def _checked(self, op: ir.Op, found: LineIndex, operand: LineIndex) -> LineIndex | None:
        """Add the tests under which the kernel's own arithmetic does not overflow."""
        tests, stride = self._are_near(found.fixed, operand.fixed), abs(found.scale)
        if tests is None or stride > LARGEST_STRIDE:
            return None
        # A sum with an offset is safe: the other operand was tested, or is a cell's coordinate.
        is_scaled = op.name in ("mul", "shl") or (op.name in ("add", "sub") and operand.scale)
        if op.type is Scalar.I32 and stride > 1 and is_scaled:
            tests |= {self._hoister.compare("sle", self._length * stride, 2 * _NEAR)}
        return found._replace(tests=found.tests | tests)
