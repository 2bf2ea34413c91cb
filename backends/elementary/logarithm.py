"""Logarithms, all from x = 2^k (1 + f) with 1 + f between sqrt(1/2) and sqrt(2)."""

from __future__ import annotations

import math
from fractions import Fraction

from relalg.backends.elementary.coefficients import ATANH, ATANH_TAIL, LOG
from relalg.backends.elementary.constants import LN2, LN10
from relalg.backends.elementary.exponential import ln2_terms
from relalg.backends.elementary.values import FloatValue, ordered_sum, polynomial, split


def log(x: FloatValue) -> FloatValue:
    k, f = decompose(x)
    return _with_special_values(x, _add_octaves(k, _add_curvature(f, f)))


def log1p(x: FloatValue) -> FloatValue:
    total = x + 1
    k, f = decompose(total, subnormals=False)
    lost = (x - (total - 1)) / total
    result = _add_octaves(k, f + _add_curvature(f, lost))
    return _with_special_values(total, result).where(x.equals(0), x)


def log2(x: FloatValue) -> FloatValue:
    return _log_to_base(x, LN2)


def log10(x: FloatValue) -> FloatValue:
    return _log_to_base(x, LN10)


def decompose(x: FloatValue, *, subnormals: bool = True) -> tuple[FloatValue, FloatValue]:
    """k and f, exactly, for a finite positive `x`. For any other they are merely finite."""
    width = x.fraction_bits
    # An integer put in the low bits of 2^width is converted by one subtraction.
    offset = x.like(2.0**width + x.bias)
    if subnormals:
        tiny = x < 2.0 ** (1 - x.bias)
        x = x.where(tiny, x * 2.0**width)
        offset = offset.where(tiny, 2.0**width + x.bias + width)
    # This much carries into the exponent just when the significand reaches sqrt(2).
    carry = round((2 - math.sqrt(2)) * 2**width)
    bits = x.bits() + carry
    k = ((bits >> width) | ((x.bias + width) << width)).as_real() - offset
    significand = (bits & ((1 << width) - 1)) + ((x.bias << width) - carry)
    return k, significand.as_real() - 1


def extended_log(x: FloatValue) -> tuple[FloatValue, FloatValue]:
    """The log of a finite positive `x`, as a term of half its bits and a remainder.

    Together they are good to 63 bits for doubles, and 31 for floats.
    """
    half, third = x.half_bits, (x.fraction_bits + 1) // 3
    k, f = decompose(x)
    # log(1 + f) = 2 atanh(s) with s = f / (2 + f). A head of a third of the bits has an exact cube.
    reciprocal = 1 / (f + 2)
    s_high, f_high = (f * reciprocal).leading(third), f.leading(half)
    residual = s_high.mul_add(f_high - f, s_high.mul_add(-f_high, s_high.mul_add(-2, f)))
    s_low = residual * reciprocal
    s = s_high + s_low
    z, square = s * s, s_high * s_high
    cube = square * s_high
    cube_high = cube.leading(half)
    cube_low = s_low.mul_add(s.mul_add(s_high, z + square), cube - cube_high)

    ln2_high, ln2_low = ln2_terms(k)
    factor_high, factor_low = split(Fraction(2, 3), half)
    head, first_error = ordered_sum(k * ln2_high, s_high * 2)
    head, second_error = ordered_sum(head, cube_high * factor_high)
    tail = k.mul_add(ln2_low, first_error + second_error)
    tail = s_low.mul_add(2, cube_low.mul_add(2 / 3, cube_high.mul_add(factor_low, tail)))
    tail = ((cube_high + cube_low) * z).mul_add(polynomial(z, ATANH_TAIL[x.precision]), tail)
    high = (head + tail).leading(half)
    return high, (head - high) + tail


def _add_curvature(f: FloatValue, addend: FloatValue) -> FloatValue:
    """log(1 + f) - f + addend."""
    if f.is_single:
        return (f * f).mul_add(polynomial(f, LOG["float"]), addend)
    # A division saves doubles a dozen terms. As 2 s = f - s f, its error is in a small term.
    s = f / (f + 2)
    z = s * s
    return s.mul_add(z.mul_add(polynomial(z, ATANH["double"]), -f), addend)


def _add_octaves(k: FloatValue, rest: FloatValue) -> FloatValue:
    """k log(2) + rest."""
    if k.is_single:  # log(2) happens to lie within 0.04 ulp of a float.
        return k.mul_add(float(LN2), rest)
    high, low = ln2_terms(k)
    return k.mul_add(high, k.mul_add(low, rest))


def _log_to_base(x: FloatValue, log_of_base: Fraction) -> FloatValue:
    """The large products are exact, so that powers of the base give whole numbers."""
    k, f = decompose(x)
    half = x.half_bits
    factor_high, factor_low = split(1 / log_of_base, half)
    octave_high, octave_low = split(LN2 / log_of_base, half)
    f_high = f.leading(half)
    head, tail = ordered_sum(k * octave_high, f_high * factor_high)
    if octave_low:
        tail = k.mul_add(octave_low, tail)
    tail = f_high.mul_add(factor_low, tail)
    tail = _add_curvature(f, f - f_high).mul_add(float(1 / log_of_base), tail)
    return _with_special_values(x, head + tail)


def _with_special_values(x: FloatValue, result: FloatValue) -> FloatValue:
    # Chosen apart from the result, so that only one selection waits for the polynomial.
    positive = x > 0
    special = x.like(math.nan).where(x.equals(0), -math.inf).where(positive, math.inf)
    return special.where(positive & (x < math.inf), result)
