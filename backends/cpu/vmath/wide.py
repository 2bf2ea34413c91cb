"""Steps of Float32 functions done in Float64, which on a CPU beats float-float arithmetic."""

from __future__ import annotations

from relalg.backends.cpu.vmath.emitter import low_half, narrow, widen
from relalg.backends.elementary.coefficients import ATANH, EXP
from relalg.backends.elementary.constants import LN2, PI
from relalg.backends.elementary.logarithm import decompose
from relalg.backends.elementary.trigonometric import nearest_quadrant
from relalg.backends.elementary.values import Bits, FloatValue, polynomial, power_of_two, split


def reduce(size: FloatValue) -> tuple[Bits, FloatValue]:
    """Range reduction by pi/2, as in `trigonometric.reduce`, over the range it has for doubles."""
    size = widen(size)
    rounded, n = nearest_quadrant(size)
    first, second = split(PI / 2, 30)
    r = narrow(n.mul_add(-second, n.mul_add(-first, size)))
    return low_half(rounded.bits()), r


def positive_power(base: FloatValue, y: FloatValue) -> FloatValue:
    return narrow(_exp(widen(y) * _log(base)))


def _log(x: FloatValue) -> FloatValue:
    """The log of finite positive floats, as doubles good to 37 bits."""
    k, f = map(widen, decompose(x))
    s = f / (f + 2)
    z = s * s
    return k.mul_add(float(LN2), s * polynomial(z, ATANH["wide"]).mul_add(z, 2))


def _exp(x: FloatValue) -> FloatValue:
    """exp of doubles, to 32 bits and over the range of floats."""
    x = x.clamp(-110, 110)
    rounded = x.mul_add(float(1 / LN2), x.rounder)
    r = (rounded - x.rounder).mul_add(-float(LN2), x)
    return polynomial(r, EXP["wide"]).mul_add(r, 1).mul_add(r, 1) * power_of_two(rounded)
