"""Bounding volumes, for a BVH. They work in kernels and on the host.

Volumes that touch overlap, and so do those about which rounding, overflow or NaN leaves a doubt.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, Generic, Literal, Self

import numpy as np
from typing_extensions import TypeVar

from relalg.staging.errors import SchemaError, StagingError
from relalg.staging.tracing.symbols import describe
from relalg.typed.control import select
from relalg.typed.maths import clamp, maximum, minimum
from relalg.typed.records import Struct
from relalg.typed.scalars import SCALARS, Bool, Float32, Real
from relalg.typed.tensors import need_floats
from relalg.typed.vector_algebra import dot, length
from relalg.typed.vectors import Vec, Vec2, Vec3

_F = TypeVar("_F", bound=Real, default=Float32)
_K = TypeVar("_K", bound=int, default=Literal[14])
_G = TypeVar("_G", bound=Real, default=Float32)

_AXES = ((1, 0, 0), (0, 1, 0), (0, 0, 1))
_CORNERS = tuple((1, *signs) for signs in itertools.product((1, -1), repeat=2))
_EDGES = ((1, 1, 0), (1, -1, 0), (1, 0, 1), (1, 0, -1), (0, 1, 1), (0, 1, -1))
_NORMALS = {6: _AXES, 14: _AXES + _CORNERS, 18: _AXES + _EDGES, 26: _AXES + _CORNERS + _EDGES}


class Box2(Struct, Generic[_F]):
    """A rectangle along the axes, from its lowest corner to its highest."""

    lo: Vec2[_F]
    hi: Vec2[_F]

    @classmethod
    def around(cls, *points: Vec2[_G], margin: _G | float = 0) -> Box2[_G]:
        """The least box that holds all within `margin` of the points."""
        box: Box2[_G] = _box_around(cls, 2, points, margin)
        return box

    def union(self, other: Self) -> Self:
        _need_alike(Box2, self, other)
        return type(self)(minimum(self.lo, other.lo), maximum(self.hi, other.hi))

    def overlaps(self, other: Self) -> Bool:
        _need_alike(Box2, self, other)
        return _none_above((*self.lo, *other.lo), (*other.hi, *self.hi))

    @property
    def centre(self) -> Vec2[_F]:
        return self.lo / 2 + self.hi / 2


class Box3(Struct, Generic[_F]):
    """A box along the axes, from its lowest corner to its highest."""

    lo: Vec3[_F]
    hi: Vec3[_F]

    @classmethod
    def around(cls, *points: Vec3[_G], margin: _G | float = 0) -> Box3[_G]:
        """The least box that holds all within `margin` of the points."""
        box: Box3[_G] = _box_around(cls, 3, points, margin)
        return box

    def union(self, other: Self) -> Self:
        _need_alike(Box3, self, other)
        return type(self)(minimum(self.lo, other.lo), maximum(self.hi, other.hi))

    def overlaps(self, other: Self) -> Bool:
        _need_alike(Box3, self, other)
        return _none_above((*self.lo, *other.lo), (*other.hi, *self.hi))

    @property
    def centre(self) -> Vec3[_F]:
        return self.lo / 2 + self.hi / 2


class Sphere(Struct, Generic[_F]):
    """A solid ball."""

    centre: Vec3[_F]
    radius: _F

    if TYPE_CHECKING:  # the signature that the members imply would refuse a plain number

        def __init__(self, centre: Vec3[_F], radius: _F | float) -> None: ...

    @classmethod
    def around(cls, *points: Vec3[_G], margin: _G | float = 0) -> Sphere[_G]:
        """A sphere that holds all within `margin` of the points, centred like their box."""
        _need_points(cls, 3, points)
        make: Any = cls
        centre, radius = points[0], margin
        if len(points) > 1:
            centre = Box3.around(*points).centre
            radius = _rounded_up(reduce(maximum, (length(p - centre) for p in points)) + margin)
        sphere: Sphere[_G] = make(centre, radius)
        return sphere

    def union(self, other: Self) -> Self:
        _need_alike(Sphere, self, other)
        step = other.centre - self.centre
        distance = length(step)
        share = clamp(((other.radius - self.radius) / distance + 1) / 2, 0, 1)
        centre = self.centre + step * select(distance > 0, share, 0)
        # Measured from the centre as it was rounded, which may be far from the ideal one.
        mine, theirs = (length(part.centre - centre) + part.radius for part in (self, other))
        return type(self)(centre, _rounded_up(maximum(mine, theirs)))

    def overlaps(self, other: Self) -> Bool:
        _need_alike(Sphere, self, other)
        step, reach = other.centre - self.centre, self.radius + other.radius
        slack, tiny = _errors(reach)
        return _none_above([dot(step, step)], [reach * reach * (1 + slack) + tiny])


class Dop(Struct, Generic[_K, _F]):
    """A box with its corners cut off (14 faces, the default), its edges (18), both (26) or
    neither (6), as in `Dop[Literal[18]].around(a, b, c)`.

    `reach` is how far it extends along each face's normal, whose components are -1, 0 or 1. The
    first three normals are the axes, and the second half are the opposites of the first.
    """

    reach: Vec[_K, _F]

    @classmethod
    def __specialise__(cls, arguments: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
        name, standard = super().__specialise__(arguments)
        if cls is Dop and standard[0] not in _NORMALS:
            raise SchemaError(f"a Dop has 6, 14, 18 or 26 faces, so there is no {name}")
        return name, standard

    @classmethod
    def around(cls: type[Dop[_K, Any]], *points: Vec3[_G], margin: _G | float = 0) -> Dop[_K, _G]:
        """The least one, but for rounding, that holds all within `margin` of the points."""
        _need_points(cls, 3, points)
        make: Any = cls
        faces = len(make.__describe__().parts[0].parts)
        spans = [_span(normal, points, margin) for normal in _NORMALS[faces]]
        reach: Vec[_K, _G] = Vec(*(hi for _, hi in spans), *(-lo for lo, _ in spans))
        if vars(cls).get("__generic__") is Dop:  # the points give the precision
            make = Dop
        dop: Dop[_K, _G] = make(reach)
        return dop

    def union(self, other: Self) -> Self:
        _need_alike(Dop, self, other)
        return type(self)(maximum(self.reach, other.reach))

    def overlaps(self, other: Self) -> Bool:
        _need_alike(Dop, self, other)
        lows, half = list(-other.reach), len(self.reach) // 2
        return _none_above(lows[half:] + lows[:half], self.reach)

    @property
    def centre(self) -> Vec3[_F]:
        half = len(self.reach) // 2
        return Vec(*(self.reach[i] / 2 - self.reach[half + i] / 2 for i in range(3)))


def _none_above(lows: Iterable[_F], highs: Iterable[_F]) -> Bool:
    """Whether no low is above its high. It tests for separation, so that NaN counts as overlap."""
    return True ^ reduce(operator.or_, (lo > hi for lo, hi in zip(lows, highs, strict=True)))


def _errors(like: Real) -> tuple[float, float]:
    """More than a few operations can lose: by rounding, as a share, and by underflow."""
    limits = np.finfo(SCALARS[type(like)].dtype)
    return 16 * float(limits.eps), 16 * float(limits.smallest_normal)


def _size(x: _F) -> _F:
    return x.__abs__()  # mypy loses the precision in abs(x)


def _rounded_up(distance: _F) -> _F:
    slack, tiny = _errors(distance)
    return distance + (_size(distance) * slack + math.sqrt(tiny))


def _span(normal: Sequence[int], points: Sequence[Vec3[_F]], margin: _F | float) -> tuple[_F, _F]:
    """Bounds on the product of a normal with all that is within `margin` of the points."""
    lows, highs = [], []
    for point in points:
        terms = [x if sign > 0 else -x for sign, x in zip(normal, point, strict=True) if sign]
        middle: _F = reduce(operator.add, terms)
        room = margin
        if len(terms) > 1:
            slack, tiny = _errors(middle)
            size: _F = reduce(operator.add, [_size(term) for term in terms])
            room = size * slack + tiny + margin * (math.sqrt(len(terms)) * (1 + slack))
        lows.append(middle - room)
        highs.append(middle + room)
    return reduce(minimum, lows), reduce(maximum, highs)


def _box_around(cls: Any, size: int, points: Sequence[Vec[Any, Any]], margin: Any) -> Any:
    _need_points(cls, size, points)
    return cls(reduce(minimum, points) - margin, reduce(maximum, points) + margin)


def _need_points(cls: type[Struct], size: int, points: Sequence[object]) -> None:
    user = f"{cls.__name__}.around"
    if not points:
        raise StagingError(f"{user} needs at least one point")
    for point in points:
        if not isinstance(point, Vec) or len(point) != size:
            raise StagingError(f"{user} needs points such as a Vec{size}f, not {describe(point)}")
        need_floats(point, user)


def _need_alike(shape: type[Struct], volume: Struct, other: object) -> None:
    if isinstance(other, shape) and type(other.__parts__[0]) is type(volume.__parts__[0]):
        return
    raise StagingError(
        f"{describe(volume)} and {describe(other)} do not mix. Use one kind of volume for both"
    )
