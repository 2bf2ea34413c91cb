"""Staged numbers with Python's operators, so that the formulas read as formulas.

Everything here maps to plain instructions on SSE2 and NEON. That rules out `floor`, `rint` and
conversions of 64-bit integers, which would be done one lane at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, Protocol

Operation = Literal[
    # On masks
    "not", "differ",
    # On masks or bits
    "and", "or",
    # On bits
    "xor", "add", "sub", "nonzero", "as_real",
    # On reals
    "fadd", "fsub", "fmul", "fdiv", "fneg", "fabs", "sqrt", "copysign", "mul_add", "horner_step",
    "less", "greater", "equal", "is_nan", "sign_is_set", "select", "as_bits",
]  # fmt: skip


class Emitter(Protocol):
    """Writes code on floats and integers of one width. Only it looks inside its values.

    Each operation must round as IEEE 754 says, in the order written. The exception is
    "horner_step", a "mul_add" that a compiler may rearrange with the next one.
    """

    @property
    def width(self) -> int: ...

    def real(self, number: float) -> Any: ...

    def integer(self, number: int) -> Any: ...

    def apply(self, operation: Operation, *operands: Any) -> Any: ...

    def shift(self, value: Any, count: int) -> Any:
        """To the left if `count` is positive, and otherwise to the right, bringing in zeros."""


@dataclass(frozen=True)
class Mask:
    emitter: Emitter
    value: Any

    def _apply(self, operation: Operation, *others: Mask) -> Mask:
        operands = (other.value for other in others)
        return Mask(self.emitter, self.emitter.apply(operation, self.value, *operands))

    def __and__(self, other: Mask) -> Mask:
        return self._apply("and", other)

    def __or__(self, other: Mask) -> Mask:
        return self._apply("or", other)

    def __xor__(self, other: Mask) -> Mask:
        return self._apply("differ", other)

    def __invert__(self) -> Mask:
        return self._apply("not")


@dataclass(frozen=True)
class Bits:
    """Unsigned integers that wrap. Shifts are by constants, so none is undefined."""

    emitter: Emitter
    value: Any

    def _apply(self, operation: Operation, other: Bits | int) -> Bits:
        operand = other.value if isinstance(other, Bits) else self.emitter.integer(other)
        return Bits(self.emitter, self.emitter.apply(operation, self.value, operand))

    def __add__(self, other: Bits | int) -> Bits:
        return self._apply("add", other)

    def __sub__(self, other: Bits | int) -> Bits:
        return self._apply("sub", other)

    def __and__(self, other: Bits | int) -> Bits:
        return self._apply("and", other)

    def __or__(self, other: Bits | int) -> Bits:
        return self._apply("or", other)

    def __xor__(self, other: Bits | int) -> Bits:
        return self._apply("xor", other)

    def __lshift__(self, count: int) -> Bits:
        return Bits(self.emitter, self.emitter.shift(self.value, count))

    def __rshift__(self, count: int) -> Bits:
        return Bits(self.emitter, self.emitter.shift(self.value, -count))

    def nonzero(self) -> Mask:
        return Mask(self.emitter, self.emitter.apply("nonzero", self.value))

    def as_real(self) -> FloatValue:
        return FloatValue(self.emitter, self.emitter.apply("as_real", self.value))


@dataclass(frozen=True)
class FloatValue:
    """Floats or doubles. Only `mul_add` may fuse, and every comparison with NaN is false."""

    emitter: Emitter
    value: Any

    # The format

    @property
    def precision(self) -> str:
        return "float" if self.is_single else "double"

    @property
    def is_single(self) -> bool:
        return self.emitter.width == 32

    @property
    def half_bits(self) -> int:
        """Numbers of this many significant bits multiply exactly."""
        return (self.fraction_bits + 1) // 2

    @property
    def fraction_bits(self) -> int:
        return 23 if self.is_single else 52

    @property
    def bias(self) -> int:
        return 127 if self.is_single else 1023

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to an integer, left in the sum's low bits."""
        return float(3 << (self.fraction_bits - 1))

    def like(self, number: FloatValue | float) -> FloatValue:
        if isinstance(number, FloatValue):
            return number
        return FloatValue(self.emitter, self.emitter.real(number))

    def bits(self) -> Bits:
        return Bits(self.emitter, self._emit("as_bits"))

    def _emit(self, operation: Operation, *others: FloatValue | float) -> Any:
        operands = (self.like(other).value for other in others)
        return self.emitter.apply(operation, self.value, *operands)

    # Arithmetic

    def _apply(self, operation: Operation, *others: FloatValue | float) -> FloatValue:
        return FloatValue(self.emitter, self._emit(operation, *others))

    def __add__(self, other: FloatValue | float) -> FloatValue:
        return self._apply("fadd", other)

    def __sub__(self, other: FloatValue | float) -> FloatValue:
        return self._apply("fsub", other)

    def __rsub__(self, other: float) -> FloatValue:
        return self.like(other) - self

    def __mul__(self, other: FloatValue | float) -> FloatValue:
        return self._apply("fmul", other)

    def __truediv__(self, other: FloatValue | float) -> FloatValue:
        return self._apply("fdiv", other)

    def __rtruediv__(self, other: float) -> FloatValue:
        return self.like(other) / self

    def __neg__(self) -> FloatValue:
        return self._apply("fneg")

    def __abs__(self) -> FloatValue:
        return self._apply("fabs")

    def mul_add(self, factor: FloatValue | float, addend: FloatValue | float) -> FloatValue:
        """`self * factor + addend`, rounded once or twice: no formula may count on either."""
        return self._apply("mul_add", factor, addend)

    def horner_step(self, x: FloatValue, coefficient: float) -> FloatValue:
        return self._apply("horner_step", x, coefficient)

    def sqrt(self) -> FloatValue:
        return self._apply("sqrt")

    def with_sign_of(self, other: FloatValue) -> FloatValue:
        return self._apply("copysign", other)

    def clamp(self, low: float, high: float) -> FloatValue:
        """Limit the value to a range. NaN stays NaN."""
        return self.where(self < low, low).at_most(high)

    def at_most(self, high: float) -> FloatValue:
        return self.where(self > high, high)

    def leading(self, count: int) -> FloatValue:
        """The first `count` significant bits. Short numbers multiply exactly, fused or not."""
        return (self.bits() & -(1 << (self.fraction_bits + 1 - count))).as_real()

    # Tests

    def __lt__(self, other: FloatValue | float) -> Mask:
        return Mask(self.emitter, self._emit("less", other))

    def __gt__(self, other: FloatValue | float) -> Mask:
        return Mask(self.emitter, self._emit("greater", other))

    def equals(self, other: FloatValue | float) -> Mask:
        return Mask(self.emitter, self._emit("equal", other))

    def is_nan(self) -> Mask:
        return Mask(self.emitter, self._emit("is_nan"))

    def sign_is_set(self) -> Mask:
        return Mask(self.emitter, self._emit("sign_is_set"))

    def where(self, mask: Mask, other: FloatValue | float) -> FloatValue:
        """This value, but `other` in the lanes of `mask`."""
        chosen = self.emitter.apply("select", mask.value, self.like(other).value, self.value)
        return FloatValue(self.emitter, chosen)


def polynomial(x: FloatValue, coefficients: Sequence[float]) -> FloatValue:
    """Evaluate a polynomial at `x`. The constant term comes first."""
    if len(coefficients) <= 6:
        return _horner(x, coefficients)
    # Two chains halve the latency. The largest term still goes in last, for accuracy.
    square = x * x
    even, odd = _horner(square, coefficients[2::2]), _horner(square, coefficients[1::2])
    return even.mul_add(x, odd).mul_add(x, coefficients[0])


def _horner(x: FloatValue, coefficients: Sequence[float]) -> FloatValue:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.horner_step(x, coefficient)
    return total


def ordered_sum(large: FloatValue, small: FloatValue) -> tuple[FloatValue, FloatValue]:
    """A sum and its rounding error, which is exact if `large` is zero or the larger."""
    total = large + small
    return total, (large - total) + small


def power_of_two(rounded: FloatValue, offset: int = 0) -> FloatValue:
    """2^(n + offset), which must be a normal number, from n + `rounder`."""
    return ((rounded.bits() + (rounded.bias + offset)) << rounded.fraction_bits).as_real()


def split(number: Fraction, *widths: int) -> list[float]:
    """Terms that add up to `number`: one of each width in bits, then the remainder."""
    terms = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        term = round(number / unit) * unit
        terms.append(float(term))
        number -= term
    return [*terms, float(number)]
