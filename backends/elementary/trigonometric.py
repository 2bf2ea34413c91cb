"""Sine, cosine and tangent, all from |x| = n pi/2 + r with |r| <= pi/4.

They reduce alike, so a compiler shares most of the work between the sine and cosine of one angle.
"""

from __future__ import annotations

from relalg.backends.elementary.coefficients import COS, SIN
from relalg.backends.elementary.constants import PI
from relalg.backends.elementary.values import Bits, FloatValue, ordered_sum, polynomial, split

# `reduce` serves angles up to 2 to this power.
REACH = {"float": 10, "double": 23}


def sin(x: FloatValue, n: Bits, r: FloatValue) -> FloatValue:
    sine, cosine = _sine_and_cosine(r)
    result = sine.where((n & 1).nonzero(), cosine)
    return _flip(result, _bit_as_sign(n, 1) ^ x.bits())


def cos(x: FloatValue, n: Bits, r: FloatValue) -> FloatValue:
    sine, cosine = _sine_and_cosine(r)
    result = cosine.where((n & 1).nonzero(), sine)
    return _flip(result, _bit_as_sign(n + 1, 1))


def tan(x: FloatValue, n: Bits, r: FloatValue) -> FloatValue:
    sine, cosine = _sine_and_cosine(r)
    odd = (n & 1).nonzero()
    result = sine.where(odd, cosine) / cosine.where(odd, sine)
    return _flip(result, _bit_as_sign(n, 0) ^ x.bits())


def reduce(size: FloatValue) -> tuple[Bits, FloatValue]:
    """The low bits of n, and r. An infinite `size` makes r NaN."""
    rounded, n = nearest_quadrant(size)
    # Next to a multiple of pi/2 all of x cancels. Terms this short have exact products with n.
    width = size.fraction_bits + 1 - REACH[size.precision]
    first, second, third, fourth = split(PI / 2, width, width, width)
    # Where the terms of these sums are out of order, the sums are exact.
    r, error = ordered_sum(n.mul_add(-first, size), n * -second)
    r, next_error = ordered_sum(r, n * -third)
    r += n.mul_add(-fourth, error + next_error)
    return rounded.bits(), r


def nearest_quadrant(size: FloatValue) -> tuple[FloatValue, FloatValue]:
    """n + `rounder`, and n."""
    rounded = size.mul_add(float(2 / PI), size.rounder)
    return rounded, rounded - size.rounder


def _sine_and_cosine(r: FloatValue) -> tuple[FloatValue, FloatValue]:
    z = r * r
    sine = (r * z).mul_add(polynomial(z, SIN[r.precision]), r)
    return sine, z.mul_add(polynomial(z, COS[r.precision]), 1)


def _bit_as_sign(n: Bits, position: int) -> Bits:
    return n << (n.emitter.width - 1 - position)


def _flip(x: FloatValue, sign: Bits) -> FloatValue:
    """`x`, negated where the top bit of `sign` is set."""
    return (x.bits() ^ (sign & (1 << (sign.emitter.width - 1)))).as_real()
