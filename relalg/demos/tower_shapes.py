"""Where two oriented boxes touch. These are plain functions, staged by the join that calls them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Literal, TypeAlias

from relalg import (
    Array,
    Bool,
    Float32,
    Mat3f,
    Struct,
    Vec3f,
    Vec4f,
    clamp,
    copysign,
    cross,
    det,
    dot,
    inv,
    length,
)

MARGIN = 0.002  # boxes this near count as touching
BIAS = 0.0005  # how much better a later axis must be, so that rounding does not choose
Four: TypeAlias = Array[Literal[4], Vec3f]


class Shape(Struct):
    centre: Vec3f
    axes: Mat3f  # one in each row
    half: Vec3f  # of the side along each

    def to_world(self, point: Vec3f) -> Vec3f:
        return self.centre + self.axes.T @ point

    def to_own(self, point: Vec3f) -> Vec3f:
        return self.axes @ (point - self.centre)

    def reach(self, direction: Vec3f) -> Float32:
        return dot(abs(self.axes @ direction), self.half)

    def facing(self, direction: Vec3f) -> Shape:
        """The same box, whose first axis is the one nearest to `direction`."""
        best, most = self, Float32(-1)
        for order in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
            first, second, third = (self.axes.row(i) for i in order)
            along = dot(first, direction)
            if abs(along) > most:
                axes = Mat3f(first if along > 0 else -first, second, third)
                best = Shape(self.centre, axes, Vec3f(*(self.half[i] for i in order)))
                most = abs(along)
        return best


class Manifold(Struct):
    """Pairs of points on the two boxes. Where fewer than four are needed, some repeat."""

    found: Bool
    normal: Vec3f  # from a to b
    on_a: Four
    on_b: Four


def touch(a: Shape, b: Shape) -> Manifold:
    """Two boxes are apart if one of 15 axes separates them. If not, the best one is the normal."""
    gap, normal, edge_a, edge_b = Float32(-1e30), Vec3f(0), Vec3f(0), Vec3f(0)
    kind, apart = 0, False
    for source, axis, u, v in _axes(a, b):
        if length(axis) > 0.01:  # parallel edges give no axis
            unit = axis / copysign(length(axis), dot(axis, b.centre - a.centre))
            space = dot(unit, b.centre - a.centre) - a.reach(unit) - b.reach(unit)
            apart |= space > MARGIN
            if space > gap + BIAS:
                gap, normal, kind, edge_a, edge_b = space, unit, source, u, v
    if apart:
        return Manifold(False, normal, Four(Vec3f(0)), Four(Vec3f(0)))
    if kind == 2:
        on_a, on_b = _crossing(a, b, normal, edge_a, edge_b)
        return Manifold(True, normal, Four(on_a), Four(on_b))
    base, other, up = (a, b, normal) if kind == 0 else (b, a, -normal)
    found, low, high = _clip(base.facing(up), other.facing(-up))
    return Manifold(found, normal, low, high) if kind == 0 else Manifold(found, normal, high, low)


def _axes(a: Shape, b: Shape) -> Iterator[tuple[int, Vec3f, Vec3f, Vec3f]]:
    """Each axis, after its source: 0 for a face of a, 1 for one of b, 2 for the edges given."""
    for source, box in enumerate((a, b)):
        for i in range(3):
            yield source, box.axes.row(i), Vec3f(0), Vec3f(0)
    for i, j in itertools.product(range(3), repeat=2):
        u, v = a.axes.row(i), b.axes.row(j)
        yield 2, cross(u, v), u, v


def _crossing(a: Shape, b: Shape, normal: Vec3f, u: Vec3f, v: Vec3f) -> tuple[Vec3f, Vec3f]:
    """The nearest points of a's edge along `u` and b's along `v`."""
    a, b = a.facing(u), b.facing(v)
    p, q = copysign(a.half, a.axes @ normal), copysign(b.half, b.axes @ -normal)
    p.x = q.x = Float32(0)  # the middles of the two edges
    between, cosine = b.to_world(q) - a.to_world(p), dot(u, v)
    p.x = clamp(dot(between, u - cosine * v) / (1 - cosine**2), -a.half.x, a.half.x)
    q.x = clamp(b.to_own(a.to_world(p)).x, -b.half.x, b.half.x)
    return a.to_world(p), b.to_world(q)


def _clip(base: Shape, other: Shape) -> tuple[Bool, Four, Four]:
    """The outermost corners of the patch where two boxes' first faces meet, on each face."""
    found, reached, low, high = False, Vec4f(-1e30), Four(Vec3f(0)), Four(Vec3f(0))
    for corner, is_real in _corners(base, other):
        height, y, z = base.to_own(corner)
        if is_real and height - base.half.x < MARGIN:
            found = True
            # Four directions at right angles find all of a rectangle's corners. These are askew,
            # since a direction that is square to a side leaves a tie.
            for i, reach in enumerate((y + 0.7 * z, z - 0.7 * y, -y - 0.7 * z, 0.7 * y - z)):
                if reach > reached[i]:
                    reached[i], high[i] = reach, corner
    for i in range(4):
        low[i] = high[i] - (base.to_own(high[i]).x - base.half.x) * base.axes.row(0)
    return found, low, high


def _corners(base: Shape, other: Shape) -> Iterator[tuple[Vec3f, Bool]]:
    """A corner is where two sides, of either box, cut the other's face within all the rest."""
    origin = base.centre if length(base.half) < length(other.half) else other.centre  # for accuracy
    level = other.half.x + dot(other.axes.row(0), other.centre - origin)
    slabs = [
        (box.axes.row(i), dot(box.axes.row(i), box.centre - origin), box.half[i])
        for box in (base, other)
        for i in (1, 2)
    ]
    for (u, mid_u, half_u), (v, mid_v, half_v) in itertools.combinations(slabs, 2):
        planes = Mat3f(other.axes.row(0), u, v)
        for s, t in itertools.product((-1, 1), repeat=2):
            p = inv(planes) @ Vec3f(level, mid_u + s * half_u, mid_v + t * half_v)
            within = all(abs(dot(w, p) - mid) < half + 1e-4 for w, mid, half in slabs)
            yield origin + p, within and abs(det(planes)) > 1e-3
