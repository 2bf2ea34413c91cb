"""Closest points, signed distances and ray casts on triangles, for kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import (
    Any,
    Generic,
    NamedTuple,
    Protocol,
    TypeVar,
    cast,
)

from relalg import (
    Bool,
    Box3,
    Float32,
    Real,
    Relation,
    Set,
    Tree,
    Vec3,
    atan2,
    clamp,
    cross,
    custom_jvp,
    dot,
    length,
    maximum,
    select,
    sign,
    sqrt,
)

_C = TypeVar("_C", bound=Relation)
_F = TypeVar("_F", bound=Real)
_SKEW = 0.5377, 0.6619, 0.7243  # a direction that no mesh or grid is likely to line up with


class _Corner(Protocol[_F]):
    @property
    def pos(self) -> Vec3[_F]: ...


class _Triangle(Protocol[_F]):
    @property
    def v(self) -> tuple[_Corner[_F], _Corner[_F], _Corner[_F]]: ...


class Hit(NamedTuple, Generic[_C, _F]):
    """A place on a triangle. If `tri` is None, `distance` is `within` and the rest is zero."""

    tri: _C | None
    distance: _F
    point: Vec3[_F]
    weights: Vec3[_F]
    """Barycentric: `weights[i]` is the share of `tri.v[i]`."""


class TriTree(Tree[_C]):
    """A `Tree` of rows that have three vertices `v`, each with a `pos`."""

    def __init__(self, tris: Set[_C]) -> None:
        super().__init__(tris, triangle_box)

    def closest_point(self, point: Vec3[_F], within: _F | float = math.inf) -> Hit[_C, _F]:
        """The nearest place on any triangle."""
        tri, distance = self.nearest(point, lambda t: _closest(t, point)[0], within)
        return _hit(tri, distance, type(point)(0) if tri is None else _closest(tri, point)[1])

    def signed_distance(self, point: Vec3[_F], within: _F | float = math.inf) -> _F:
        """The distance to a closed surface, which is negative inside. Seen from outside, corners
        go anticlockwise. A point that is not `within` reach of it, on either side, gets `within`.
        """
        tri, distance, _, weights = self.closest_point(point, within)
        if tri is None:
            return distance
        corners = _corners(tri, type(point))
        outward = _mixed(weights, [point - p for p in corners])
        side = dot(outward, self._pseudonormal(tri, weights, distance))
        if abs(side) <= 0 and distance > 0:  # a ray from inside first meets the back of a triangle
            way = type(point)(*_SKEW)
            if (first := self.ray_cast(point, way).tri) is not None:
                side = -dot(way, _normal(*_corners(first, type(point))))
        return _signed(select(side < 0, -distance, distance), point, weights, tuple(corners))

    def ray_cast(
        self, origin: Vec3[_F], direction: Vec3[_F], within: _F | float = math.inf
    ) -> Hit[_C, _F]:
        """The first place that a ray hits, from either side. `distance` is a multiple of
        `direction`. No ray passes between triangles that share an edge or a vertex.
        """
        axes = _ray_axes(direction)
        tri, reach = self.first_hit(origin, direction, lambda t: _cut(t, origin, axes)[0], within)
        return _hit(tri, reach, type(origin)(0) if tri is None else _cut(tri, origin, axes)[1])

    def _pseudonormal(self, tri: _C, weights: Vec3[_F], distance: _F) -> Vec3[_F]:
        """The sum of the normals round a place, each weighted by its triangle's angle there.

        Corners are compared by position, so the triangles need not share their vertices. It is zero
        beside a sliver, since rounding may then have chosen the place on the wrong side of that.
        """
        corners = _corners(tri, type(weights))
        zero = total = type(corners[0])(0)
        if min(weights) > 0:
            return select(_is_sliver(corners, distance), zero, _normal(*corners))
        first = select(weights[0] > 0, corners[0], select(weights[1] > 0, corners[1], corners[2]))
        last = select(weights[2] > 0, corners[2], select(weights[1] > 0, corners[1], corners[0]))
        for other in self.overlapping(Box3.around(first)):
            a, b, c = _corners(other, type(weights))
            if _is_same(b, first):
                a, b, c = b, c, a
            elif _is_same(c, first):
                a, b, c = c, a, b
            if not _is_same(a, first):
                continue
            if _is_sliver([a, b, c], distance):
                return zero
            normal = _normal(a, b, c)
            if _is_same(a, last):
                total += normal * atan2(dot(cross(b - a, c - a), normal), dot(b - a, c - a))
            elif _is_same(b, last) or _is_same(c, last):
                total += normal
        return total


def triangle_box(tri: Relation) -> Box3[Real]:
    return Box3.around(*_corners(tri))


def _corners(tri: Relation, _: type[Vec3[_F]] | None = None) -> list[Vec3[_F]]:
    """Any rows with three vertices will do. Their positions are of the type that is given."""
    a, b, c = cast("_Triangle[_F]", tri).v
    return [a.pos, b.pos, c.pos]


def _is_same(a: Vec3[_F], b: Vec3[_F]) -> Bool:
    return (a[0] == b[0]) & (a[1] == b[1]) & (a[2] == b[2])


def _rescaled(way: Vec3[_F]) -> Vec3[_F]:
    """A multiple of a vector whose products neither overflow nor underflow."""
    return way * (1 / max(abs(way)))


def _normal(a: Vec3[_F], b: Vec3[_F], c: Vec3[_F]) -> Vec3[_F]:
    way = _rescaled(cross(b - a, c - a))
    return way / length(way)


def _is_sliver(corners: Sequence[Vec3[_F]], distance: _F) -> Bool:
    """Whether a triangle's width is within about 100 rounding errors, seen from this far away."""
    (a, b, c), (span, error) = corners, _span_and_error(corners, distance)
    return max(abs(cross(b - a, c - a))) <= error * span


def _span_and_error(corners: Sequence[Vec3[_F]], distance: _F) -> tuple[_F, _F]:
    a, b, c = corners
    span = max(maximum(abs(b - a), abs(c - a)))
    return span, (distance + span + max(abs(a))) * (
        1e-5 if isinstance(distance, Float32) else 2e-14
    )


def _signed_slope(args: tuple[Any, ...], tangents: tuple[Any, ...], result: Any) -> Any:
    """Near a face, the way to it is mostly rounding, but its normal is not."""
    _, _, weights, corners = args
    across = dot(_normal(*corners), tangents[1] - _mixed(weights, tangents[3]))
    is_flat = (min(weights) > 0) | (abs(result) <= _span_and_error(corners, abs(result))[1])
    return select(is_flat and not _is_sliver(corners, abs(result)), across, tangents[0])


@custom_jvp(_signed_slope)
def _signed(distance: _F, point: Vec3[_F], weights: Vec3[_F], corners: Sequence[Vec3[_F]]) -> _F:
    return distance


def _mixed(weights: Vec3[_F], values: Sequence[Vec3[_F]]) -> Vec3[_F]:
    return weights[0] * values[0] + weights[1] * values[1] + weights[2] * values[2]


def _hit(tri: _C | None, distance: _F, weights: Vec3[_F]) -> Hit[_C, _F]:
    return Hit(
        tri,
        distance,
        weights if tri is None else _mixed(weights, _corners(tri, type(weights))),
        weights,
    )


def _closest(tri: Relation, point: Vec3[_F]) -> tuple[_F, Vec3[_F]]:
    """The distance to a triangle, and the weights of its nearest place.

    Each candidate is a mean of the corners, so a sliver is never taken to be nearer than it is.
    """
    corners = _corners(tri, type(point))
    ways, vec = [p - point for p in corners], type(point)
    sides = [corners[(i + 1) % 3] - corners[i] for i in range(3)]
    normal = _rescaled(cross(sides[0], sides[1]))
    areas = vec(*(dot(cross(ways[i], sides[i]), normal) for i in (1, 2, 0)))
    weights = areas * (1 / sum(areas))
    offset = _mixed(weights, ways)
    least = select(all(w > 0 for w in weights), dot(offset, offset), math.inf)
    for i, (way, side) in enumerate(zip(ways, sides, strict=True)):
        span = dot(side, side)
        share = select(span > 0, clamp(-dot(way, side) / span, 0, 1), 0)
        offset = way + share * side
        if dot(offset, offset) < least:
            least = dot(offset, offset)
            weights = (1 - share) * _axis(vec, i) + share * _axis(vec, (i + 1) % 3)
    return select(least <= 0, 0, sqrt(least)), weights  # with slope 0 at 0, as a length has


def _axis(vec: type[Vec3[_F]], axis: int) -> Vec3[_F]:
    return vec(*(int(i == axis) for i in range(3)))


def _ray_axes(direction: Vec3[_F]) -> list[Vec3[_F]]:
    """The rows of a shear that takes `direction` to (0, 0, 1)."""
    size = abs(direction)
    x, y, z = (_axis(type(direction), i) for i in range(3))
    if size[0] >= max(size[1], size[2]):
        x, y, z = y, z, x
    elif size[1] >= size[2]:
        x, y, z = z, x, y
    z /= dot(z, direction)
    return [x - dot(x, direction) * z, y - dot(y, direction) * z, z]


@custom_jvp(lambda args, tangents, _: tangents[0] * sign(sum(args[0])))
def _sizes(areas: Vec3[_F]) -> Vec3[_F]:
    """Of areas that have one sign but for rounding. On an edge, `abs` would have no slope."""
    return abs(areas)


def _cut(tri: Relation, origin: Vec3[_F], axes: Sequence[Vec3[_F]]) -> tuple[_F, Vec3[_F]]:
    """The reach at which a ray hits a triangle, and the weights there (Woop, Benthin and Wald).

    Two triangles compare the same two rounded products for the edge between them, so at least one
    of them takes the ray. A difference of the products would not do, since one might be fused.
    """
    corners = _corners(tri, type(origin))
    vec = type(origin)
    xs, ys, zs = (vec(*(dot(axis, p - origin) for p in corners)) for axis in axes)
    products = [(xs[i] * ys[j], ys[i] * xs[j]) for i, j in ((1, 2), (2, 0), (0, 1))]
    is_inside = all(a >= b for a, b in products) or all(a <= b for a, b in products)
    # Seen edge on, a triangle has products that round alike however far away it is.
    is_near = max(min(xs), min(ys)) <= 0 <= min(max(xs), max(ys))
    areas = _sizes(vec(*(a - b for a, b in products)))
    weights = areas / sum(areas)
    return select(is_inside and is_near, dot(weights, zs), math.inf), weights
