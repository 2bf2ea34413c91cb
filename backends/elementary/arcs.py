"""Inverse trigonometric functions, each a multiple of pi/4 plus a short odd polynomial."""

from __future__ import annotations

import math

from relalg.backends.elementary.coefficients import ASIN, ATAN
from relalg.backends.elementary.constants import PI
from relalg.backends.elementary.values import FloatValue, Mask, ordered_sum, polynomial, split


def asin(x: FloatValue) -> FloatValue:
    steep, head, tail = _reduced_asin(abs(x))
    factor = x.like(1).where(steep, -2)
    return _angle(x.like(0).where(steep, 2), head * factor, tail * factor).with_sign_of(x)


def acos(x: FloatValue) -> FloatValue:
    steep, head, tail = _reduced_asin(abs(x))
    factor = x.like(-1).where(steep, 2) * x.like(1).with_sign_of(x)
    octants = x.like(2).where(steep, 2 - factor)
    return _angle(octants, head * factor, tail * factor)


def atan(x: FloatValue) -> FloatValue:
    size, one = abs(x), x.like(1)
    steep = size > 1
    octants, t = _reduced_atan(size.where(steep, one), one.where(steep, size), steep)
    return _add_atan(octants, t).with_sign_of(x)


def atan2(y: FloatValue, x: FloatValue) -> FloatValue:
    rise, run = abs(y), abs(x)
    steep = rise > run
    small, large = rise.where(steep, run), run.where(steep, rise)
    # Two infinities point along a diagonal, and two zeros along the x axis.
    diagonal = small.equals(math.inf) & large.equals(math.inf)
    small, large = small.where(diagonal, 1), large.where(diagonal | large.equals(0), 1)
    # Their sum must not overflow.
    scale = x.like(1).where(small > 1, 0.5)
    octants, t = _reduced_atan(small * scale, large * scale, steep)
    left = x.sign_is_set()
    return _add_atan(octants.where(left, 4 - octants), t.where(left, -t)).with_sign_of(y)


def _reduced_asin(size: FloatValue) -> tuple[Mask, FloatValue, FloatValue]:
    """Where `size` > 1/2, and two terms that add up to acos(size) / 2 there, else asin(size)."""
    steep = size > 0.5
    z = (size * size).where(steep, size.mul_add(-0.5, 0.5))
    s = size.where(steep, z.sqrt())
    return steep, s, s * z * polynomial(z, ASIN[size.precision])


def _reduced_atan(
    small: FloatValue, large: FloatValue, steep: Mask
) -> tuple[FloatValue, FloatValue]:
    """k and |t| <= 1/2, such that k pi/4 + atan(t) is atan(small / large).

    Where `steep`, it is atan(large / small).
    """
    # Within a factor of two, the difference is exact.
    near = small * 2 > large
    t = small.where(near, small - large) / large.where(near, small + large)
    return t.like(0).where(steep, 2).where(near, 1), t.where(steep, -t)


def _add_atan(octants: FloatValue, t: FloatValue) -> FloatValue:
    z = t * t
    return _angle(octants, t, t * z * polynomial(z, ATAN[t.precision]))


def _angle(octants: FloatValue, head: FloatValue, tail: FloatValue) -> FloatValue:
    """octants pi/4 + head + tail, with only the last sum rounding to speak of."""
    high, low = split(PI / 4, head.fraction_bits - 1)
    total, error = ordered_sum(octants * high, head)
    return total + (octants.mul_add(low, error) + tail)
