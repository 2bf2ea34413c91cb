"""Scalar arithmetic that folds constants, and is emitted in the outermost loop that it can be.

LLVM's own passes for this are not run, since they cost more time than all the rest.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TypeAlias

from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I1, I32, I64, LlvmValue, Spot, constant


class Level(IntEnum):
    """How often a value changes."""

    LAUNCH = 0
    LINE = 1
    VECTOR = 2


@dataclass(frozen=True)
class Hoisted:
    """A value, with the level that it is computed at. Its operators are those of an `int`."""

    value: LlvmValue
    level: Level
    hoister: Hoister = field(compare=False)

    def _binary(self, op: str, a: Number, b: Number) -> Hoisted:
        hoister = self.hoister
        return hoister.emit(op, lambda x, y: hoister.fn.binary(op, x, y), a, b)

    def __add__(self, other: Number) -> Hoisted:
        return self if other == 0 else self._binary("add", self, other)

    def __sub__(self, other: Number) -> Hoisted:
        return self + -other if isinstance(other, int) else self._binary("sub", self, other)

    def __rsub__(self, other: int) -> Hoisted:
        return self._binary("sub", other, self)

    def __neg__(self) -> Hoisted:
        return 0 - self

    def __mul__(self, other: Number) -> Number:
        return 0 if other == 0 else self if other == 1 else self._binary("mul", self, other)

    def __and__(self, other: Number) -> Hoisted:
        return self._binary("and", self, other)

    def __rshift__(self, other: Number) -> Hoisted:
        return self if other == 0 else self._binary("ashr", self, other)

    def __floordiv__(self, divisor: int) -> Hoisted:
        """For a positive divisor."""
        if divisor.bit_count() == 1:
            return self >> divisor.bit_length() - 1
        sign = self >> 63
        quotient = self._binary("udiv", self._binary("xor", self, sign), divisor)
        return self._binary("xor", quotient, sign)

    __radd__, __rmul__ = __add__, __mul__


Number: TypeAlias = int | Hoisted
"""A 64-bit integer."""


def level_of(*numbers: Number) -> Level:
    return max((x.level for x in numbers if isinstance(x, Hoisted)), default=Level.LAUNCH)


def llvm(number: Number) -> LlvmValue:
    return constant(I64, number) if isinstance(number, int) else number.value


class Hoister:
    """Emits each value once, at the level of its deepest operand."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes, self.fn = lanes, lanes.fn
        self.spots: dict[Level, Spot] = {Level.LAUNCH: lanes.invariants}
        self._known: dict[Hashable, Hoisted] = {}

    def given(self, value: LlvmValue, level: Level) -> Hoisted:
        return Hoisted(value, level, self)

    def size(self, *need: Hashable) -> Hoisted:
        return self.given(self._lanes.arguments.size(*need), Level.LAUNCH)

    def emit(self, name: Hashable, make: Callable[..., LlvmValue], *operands: Number) -> Hoisted:
        """Call `make` on the operands' values. `name` says what it computes."""
        level, key = level_of(*operands), (name, *operands)

        def emitted() -> Hoisted:
            spot = self.spots.get(level)
            with contextlib.nullcontext() if spot is None else self.fn.inserting(spot):
                return self.given(make(*map(llvm, operands)), level)

        if level not in self.spots:
            return self._lanes.memory.once(key, emitted)
        if key not in self._known:
            self._known[key] = emitted()
        return self._known[key]

    def least(self, a: Number, b: Number) -> Number:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self.emit("smin", lambda x, y: self.fn.intrinsic("smin", x, y), a, b)

    def most(self, a: Number, b: Number) -> Number:
        if isinstance(a, int) and isinstance(b, int):
            return max(a, b)
        return self.emit("smax", lambda x, y: self.fn.intrinsic("smax", x, y), a, b)

    def clamped(self, x: Number, low: Number, high: Number) -> Number:
        return self.least(self.most(x, low), high)

    def compare(self, predicate: str, a: Number, b: Number) -> Hoisted:
        return self.emit(predicate, lambda x, y: self.fn.compare(predicate, x, y), a, b)

    def select(self, test: Hoisted, a: Number, b: Number) -> Hoisted:
        return self.emit("select", self.fn.select, test, a, b)

    def quotient(self, position: Hoisted, divisor: Number) -> Hoisted:
        """Divide a number below 2**31 by a size, with a product and a shift."""
        fn, (magic, shift) = self.fn, self.reciprocal(divisor)
        return self.emit("lshr", lambda x, y: fn.binary("lshr", x, y), position * magic, shift)

    def reciprocal(self, divisor: Number) -> tuple[Number, Number]:
        """The factor, which is below 2**32, and the shift."""
        fn, divisor = self.fn, self.most(divisor, 1)
        zeros = self.emit("ctlz", lambda x: fn.intrinsic("ctlz", x, _NOT_POISON), divisor - 1)
        shift = 31 + 64 - zeros
        power = self.emit("shl", lambda x, y: fn.binary("shl", x, y), 1, shift)
        return self.emit("udiv", lambda x, y: fn.binary("udiv", x, y), power, divisor) + 1, shift

    def splat(self, number: Number) -> LlvmValue:
        """A number in every lane, in 32 bits."""
        lanes = self._lanes
        if isinstance(number, int):
            return constant(I32.times(lanes.width), number)
        return self.emit(
            "splat", lambda x: lanes.splat(self.fn.cast("trunc", x, I32)), number
        ).value


_NOT_POISON = constant(I1, 0)
