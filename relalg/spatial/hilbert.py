"""Computes Hilbert curve codes. Points whose codes are close are close in space."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Scalar

WORD = 30  # bits in each half of a code
_BITS = 20  # for each axis
_OCTAVES = 256
OUTLIERS = 32  # a frame leaves out one sample in this many, at each end of each axis
FILL = 0.9  # how far from zero it puts the others
LEAST_SCALE, MOST_SCALE = 1e-30, 1e30


def frame(samples: NDArray[Any]) -> list[float]:
    """Choose a centre and a scale that bring most samples, shaped (axes, count), within 1
    of zero."""
    finite = samples[:, np.isfinite(samples).all(axis=0)].astype(np.float64) / 2
    if not finite.size:
        return [*[0.0] * len(samples), 1.0]
    ranked, skip = np.sort(finite, axis=1), finite.shape[1] // OUTLIERS
    low, high = ranked[:, skip], ranked[:, -1 - skip]
    with np.errstate(all="ignore"):
        scale = np.clip(FILL / (high - low).max(), LEAST_SCALE, MOST_SCALE)
    return [*map(float, low + high), float(scale)]


def _quantised(c: Builder, x: Expr) -> Expr:
    """Quantise a coordinate: linearly up to 1, then logarithmically, lest outliers crowd
    the rest."""
    size = c.apply("abs", x.to(Scalar.F32))
    warped = (size <= 1).pick(size, c.apply("log2", size) * (1 / _OCTAVES) + 1)
    spread = ((x < 0).pick(0 - warped, warped) + 2) * (1 << (_BITS - 2))
    return spread.to(Scalar.I32).max(0).min((1 << _BITS) - 1)


def encode(c: Builder, point: Sequence[Expr]) -> tuple[Expr, Expr]:
    """The high and the low word of the code of a point, in the units of its `frame`.

    This is Skilling's method: undo the curve's turns from the top bit down, then read a Gray code.
    """
    axes = [c.var(_quantised(c, x)) for x in point]
    high, low, parity = c.var(0), c.var(0), c.var(0)
    with c.range(0, _BITS) as level:
        shift = (_BITS - 1) - level
        below, xs = (1 << shift) - 1, [axis.get() for axis in axes]
        top, bottom, gray = high.get(), low.get(), parity.get()
        for i in range(len(xs)):
            bit = (xs[i] >> shift) & 1
            swapped = bit.eq(0).pick((xs[0] ^ xs[i]) & below, 0)
            xs[i] ^= swapped
            xs[0] ^= bit.eq(0).pick(swapped, below)
            gray ^= bit
            top, bottom = (
                (top << 1) | (bottom >> (WORD - 1)),
                ((bottom << 1) | gray) & (2**WORD - 1),
            )
        for variable, value in zip(
            (*axes, high, low, parity), (*xs, top, bottom, gray), strict=True
        ):
            variable.set(value)
    spare, top, bottom = 2 * WORD - _BITS * len(point), high.get(), low.get()
    if spare >= WORD:
        return bottom << (spare - WORD), c.value(0)
    return (top << spare) | (bottom >> (WORD - spare)), bottom & ((1 << (WORD - spare)) - 1)
