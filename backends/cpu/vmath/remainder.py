"""C's fmod, which is exact."""

from __future__ import annotations

import math

from relalg.backends.cpu.vmath.emitter import defer_to_libm, narrow, widen
from relalg.backends.elementary.values import FloatValue

# Up to here, an integer quotient times a float, or times a double's high or low bits, is exact.
_LIMIT = 2.0**26


def fmod(x: FloatValue, y: FloatValue) -> FloatValue:
    dividend, divisor = abs(x), abs(y)
    a, b = widen(dividend), widen(divisor)
    quotient = a / b
    # The nearest integer is the truncated quotient or one more. If infinite, `rest` is NaN.
    n = (quotient + a.rounder) - a.rounder
    extreme = quotient > _LIMIT
    if x.is_single:
        rest = narrow(n.mul_add(-b, a))
    else:
        high = b.leading(27)
        rest = n.mul_add(high - b, n.mul_add(-high, a))
        extreme |= (a > 2.0**1023) & (quotient > 0.5)  # n b could overflow.
    result = rest.where(rest < 0, rest + divisor).with_sign_of(x).where(dividend < divisor, x)
    return defer_to_libm("fmod", extreme & (dividend < math.inf) & (divisor > 0), result, x, y)
