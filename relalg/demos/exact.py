"""Whether a segment meets a triangle, with no rounding, for points on a grid of integers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from relalg import Bool, Box3, Float32, Int32, Vec3i, cross, dot, sign
from relalg.demos.wide import Wide

GRID = 2**30  # coordinates are from 0 to this, so their differences fit in an Int32
_SIDES = ((0, 1), (1, 2), (2, 0))
# A term of a determinant is rounded 8 times, each by at most 2**-23. This is twice that.
_DOUBT = 2.0**-19


def snap(points: NDArray[np.float64], size: int) -> tuple[NDArray[np.int32], float]:
    """The nearest points of a grid from 0 to `size`, and its spacing, which is a power of two."""
    spacing = float(2 ** np.ceil(np.log2(np.ptp(points, axis=0).max() / size)))
    return np.rint((points - points.min(axis=0)) / spacing).astype(np.int32), spacing


def box(*points: Vec3i) -> Box3:
    """Rounding keeps numbers in order, so boxes that touch on the grid still do as floats."""
    return Box3.around(*(p.astype(Float32) for p in points))


def _wide(vector: Vec3i) -> list[Wide]:
    return [Wide([x], GRID) for x in vector]


def orientation(a: Vec3i, b: Vec3i, c: Vec3i, d: Vec3i) -> Int32:
    """1 if a, b, c run anticlockwise as seen from d, -1 if clockwise, 0 if all are in a plane."""
    u, v, w = ((p - a).astype(Float32) for p in (b, c, d))
    volume = dot(cross(u, v), w)
    size = sum((abs(u[i] * v[j]) + abs(u[j] * v[i])) * abs(w[3 - i - j]) for i, j in _SIDES)
    if abs(volume) >= _DOUBT * size:  # floats decide nearly all cases
        return Int32(sign(volume))
    r, s, t = (_wide(p - a) for p in (b, c, d))
    x, y, z = ((r[i] * s[j] - r[j] * s[i]) * t[3 - i - j] for i, j in _SIDES)
    return (x + y + z).sign()


def meets(p: Vec3i, q: Vec3i, corners: Sequence[Vec3i]) -> Bool:
    """Whether the two have any point in common, ends and borders included. Either may be flat."""
    a, b, c = corners
    start, end = orientation(a, b, c, p), orientation(a, b, c, q)
    if start * end > 0:
        return False
    turns = [orientation(p, q, corners[i], corners[j]) for i, j in _SIDES]
    if start != end:  # one point is in the triangle's plane
        return min(turns) >= 0 or max(turns) <= 0
    if any(turn != 0 for turn in turns):
        return False
    # All is in one plane. A view along an axis may flatten that, but not all three views do.
    return not any(_look_apart(p, q, corners, x, y) for x, y in _SIDES)


def _look_apart(p: Vec3i, q: Vec3i, corners: Sequence[Vec3i], x: int, y: int) -> Bool:
    """Whether, on two axes alone, a line parts the segment from the triangle."""

    def turn(a: Vec3i, b: Vec3i, c: Vec3i) -> Int32:
        u, v = _wide(b - a), _wide(c - a)
        return (u[x] * v[y] - u[y] * v[x]).sign()

    ends, others = (p[x], q[x]), [c[x] for c in corners]
    apart = max(ends) < min(others) or max(others) < min(ends)
    apart |= abs(sum(turn(p, q, c) for c in corners)) == 3
    inward = turn(*corners)
    for i, j in _SIDES:
        start, end = (turn(corners[i], corners[j], point) for point in (p, q))
        apart |= start == end and start != 0 and start != inward
    return apart
