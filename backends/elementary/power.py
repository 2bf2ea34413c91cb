"""Powers and roots."""

from __future__ import annotations

import math
from collections.abc import Callable

from relalg.backends.elementary.coefficients import CBRT
from relalg.backends.elementary.exponential import extended_exp
from relalg.backends.elementary.logarithm import decompose, extended_log
from relalg.backends.elementary.values import FloatValue, Mask, polynomial, power_of_two

# The binomial series of (cbrt(1 + d) - 1) / d.
_CBRT_SERIES = (1 / 3, -1 / 9, 5 / 81, -10 / 243)


def positive_power(base: FloatValue, y: FloatValue) -> FloatValue:
    """exp(y log(base)). The exponential magnifies the product's error, so that has extra bits."""
    high, low = extended_log(base)
    y_high = y.leading(y.half_bits)
    return extended_exp(y_high * high, (y - y_high).mul_add(high, y * low))


def power(
    x: FloatValue,
    y: FloatValue,
    positive: Callable[[FloatValue, FloatValue], FloatValue] = positive_power,
) -> FloatValue:
    """x to the power y.

    `positive` need only be right for a finite positive base and a finite exponent.
    """
    # Any larger exponent, infinity too, acts as this even integer does.
    y = y.clamp(-(2.0**70), 2.0**70)
    base, size = abs(x), abs(y)
    zero, infinite = base.equals(0), base.equals(math.inf)
    extreme = x.like(math.inf).where(zero ^ (y < 0), 0)
    result = positive(base, y).where(zero | infinite, extreme)

    whole = _is_whole(size)
    odd = whole & ~_is_whole(size * 0.5)
    result = result.where(odd, result.with_sign_of(x))
    undefined = ((x < 0) & ~(whole | infinite)) | x.is_nan() | y.is_nan()
    return result.where(undefined, math.nan).where(x.equals(1) | y.equals(0), 1)


def cbrt(x: FloatValue) -> FloatValue:
    size = abs(x)
    k, f = decompose(size)
    rounded = k.mul_add(1 / 3, x.rounder)
    spare = (rounded - x.rounder).mul_add(-3, k)
    reduced = (f + 1) * power_of_two(spare + x.rounder)
    # The parabola through 2^(spare / 3) at -1, 0 and 1.
    up, down = 2 ** (1 / 3), 2 ** (-1 / 3)
    factor = polynomial(spare, (1, (up - down) / 2, (up + down) / 2 - 1))
    # The guess is cut short to make its cube exact, so that its error is known to the last bit.
    guess = (polynomial(f, CBRT[x.precision]) * factor).leading((x.fraction_bits + 1) // 3)
    cube = guess * guess * guess
    d = (reduced - cube) / cube
    root = (guess * d).mul_add(polynomial(d, _CBRT_SERIES), guess) * power_of_two(rounded)
    return x.where((size > 0) & (size < math.inf), root.with_sign_of(x))


def hypot(x: FloatValue, y: FloatValue) -> FloatValue:
    x, y = abs(x), abs(y)
    # Scale the larger side to where its square is far from both ends of the range.
    limit, step = 2.0 ** (x.bias * 2 // 5), 2.0 ** (x.bias * 3 // 4)
    larger = x.where(y > x, y)
    huge, tiny = larger > limit, larger < 1 / limit
    scale = x.like(1).where(huge, 1 / step).where(tiny, step)
    unscale = x.like(1).where(huge, step).where(tiny, 1 / step)
    a, b = x * scale, y * scale
    result = a.mul_add(a, b * b).sqrt() * unscale
    return result.where(x.equals(math.inf) | y.equals(math.inf), math.inf)


def _is_whole(size: FloatValue) -> Mask:
    limit = 2.0**size.fraction_bits
    return (size > limit) | ((size + limit) - limit).equals(size)
