"""Exponentials and hyperbolic functions, all from x = n log(2) + r with |r| <= log(2) / 2."""

from __future__ import annotations

from relalg.backends.elementary.coefficients import EXP, EXP2, EXPM1
from relalg.backends.elementary.constants import LN2
from relalg.backends.elementary.values import (
    FloatValue,
    ordered_sum,
    polynomial,
    power_of_two,
    split,
)

_LN2, _LOG2_E = float(LN2), float(1 / LN2)


def exp(x: FloatValue) -> FloatValue:
    low, high = _exponent_range(x)
    x = x.clamp(low * _LN2, high * _LN2)
    rounded = x.mul_add(_LOG2_E, _scaling_rounder(x))
    n = rounded - _scaling_rounder(x)
    ln2_high, ln2_low = ln2_terms(x)
    r = n.mul_add(-ln2_low, n.mul_add(-ln2_high, x))
    return _scale(polynomial(r, EXP[x.precision]).mul_add(r, 1).mul_add(r, 1), rounded)


def exp2(x: FloatValue) -> FloatValue:
    x = x.clamp(*_exponent_range(x))
    rounded = x + _scaling_rounder(x)
    r = x - (rounded - _scaling_rounder(x))
    return _scale(polynomial(r, EXP2[x.precision]).mul_add(r, 1), rounded)


def expm1(x: FloatValue) -> FloatValue:
    # Below -40 the result is -1 in either precision.
    return _unless_tiny(x, _quarter_expm1(x.where(x < -40, -40)) * 4)


def sinh(x: FloatValue) -> FloatValue:
    # With t = expm1(x), 2 sinh(x) = t + t / (t + 1), in which nothing cancels.
    quarter = _quarter_expm1(abs(x))
    return _unless_tiny(x, quarter.mul_add(2, quarter / quarter.mul_add(2, 0.5)).with_sign_of(x))


def cosh(x: FloatValue) -> FloatValue:
    quarter = _quarter_expm1(abs(x)) + 0.25
    return quarter.mul_add(2, 0.125 / quarter)


def tanh(x: FloatValue) -> FloatValue:
    quarter = _quarter_expm1(abs(x) * 2)
    return _unless_tiny(x, (quarter / (quarter + 0.5)).with_sign_of(x))


def extended_exp(high: FloatValue, low: FloatValue) -> FloatValue:
    """exp(high + low), where `low` lies in the lower half of the bits. Exact if it can be."""
    limit = 110 if high.is_single else 760
    low = low.where(abs(high) > limit, 0)
    high = high.clamp(-limit, limit)
    rounded = (high + low).mul_add(_LOG2_E, _scaling_rounder(high))
    n = rounded - _scaling_rounder(high)
    ln2_high, ln2_low = ln2_terms(high)
    # Where the terms are out of order, both are too small for their rounding to matter.
    r, r_error = ordered_sum(n.mul_add(-ln2_high, high), n.mul_add(-ln2_low, low))
    head, error = ordered_sum(r.like(1), r)
    tail = (r * r).mul_add(polynomial(r, EXP[r.precision]), r_error.mul_add(head, error))
    return _scale(head + tail, rounded)


def _quarter_expm1(x: FloatValue) -> FloatValue:
    """expm1(x) / 4 for x >= -40, which is finite until after sinh and cosh have overflowed."""
    x = x.at_most((x.bias + 2.25) * _LN2)
    rounded = x.mul_add(_LOG2_E, x.rounder)
    n = rounded - x.rounder
    ln2_high, ln2_low = ln2_terms(x)
    r, r_error = ordered_sum(n.mul_add(-ln2_high, x), n * -ln2_low)
    tail = (r * r).mul_add(polynomial(r, EXPM1[x.precision]), r_error)
    scale = power_of_two(rounded, -2)
    return scale.mul_add(tail, scale.mul_add(r, scale - 0.25))


def _unless_tiny(x: FloatValue, result: FloatValue) -> FloatValue:
    """Near zero the answer is `x`, whose sign or last bits `_quarter_expm1` would lose."""
    return result.where(abs(x) < 2.0 ** -(x.fraction_bits + 2), x)


def ln2_terms(x: FloatValue) -> list[float]:
    """log(2), with a first term whose product with any exponent is exact."""
    return split(LN2, 16 if x.is_single else 42)


def _exponent_range(x: FloatValue) -> tuple[int, int]:
    """Powers of two that round to zero and to infinity."""
    return -(x.bias + x.fraction_bits + 1), x.bias + 2


def _scaling_rounder(x: FloatValue) -> float:
    """A rounder that also adds the biases of both factors in `_scale`."""
    return x.rounder + 2 * x.bias


def _scale(x: FloatValue, rounded: FloatValue) -> FloatValue:
    """x 2^n, from n + `_scaling_rounder`. Two factors reach subnormals and infinity."""
    bits = rounded.bits()
    first = (bits >> 1) << x.fraction_bits
    second = (bits << x.fraction_bits) - first
    return x * first.as_real() * second.as_real()
