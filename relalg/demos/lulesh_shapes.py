"""The geometry of a trilinear hexahedron, as plain functions of a vector at each corner."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import add

from relalg import Float64, Vec3d, cross, dot, sqrt

Corners = Sequence[Vec3d]

# Which side of the element each corner is on, along each of its three directions.
SIDES = (
    (-1, +1, +1, -1, -1, +1, +1, -1),
    (-1, -1, +1, +1, -1, -1, +1, +1),
    (-1, -1, -1, -1, +1, +1, +1, +1),
)
# The four motions that change neither the volume nor the mean strain.
HOURGLASSES = tuple(
    zip(*((j * k, i * k, i * j, i * j * k) for i, j, k in zip(*SIDES, strict=True)), strict=True)
)
FACES = ((0, 1, 2, 3), (0, 4, 5, 1), (1, 5, 6, 2), (2, 6, 7, 3), (3, 7, 4, 0), (4, 7, 6, 5))
# For each corner, the six others that share a face with it.
RINGS = (
    *((1, 2, 3, 4, 5, 7), (2, 3, 0, 5, 6, 4), (3, 0, 1, 6, 7, 5), (0, 1, 2, 7, 4, 6)),
    *((7, 6, 5, 0, 3, 1), (4, 7, 6, 1, 0, 2), (5, 4, 7, 2, 1, 3), (6, 5, 4, 3, 2, 0)),
)


def total(vectors: Iterable[Vec3d]) -> Vec3d:
    return reduce(add, vectors)


def signed_sum(signs: Sequence[int], y: Corners) -> Vec3d:
    """Sums each sign's corners apart, so that equal values give an exact zero."""
    plus, minus = (total(y[a] for a in range(8) if signs[a] == sign) for sign in (+1, -1))
    return plus - minus


def differences(y: Corners) -> list[Vec3d]:
    """How much `y` changes across the element, along each direction."""
    return [0.25 * signed_sum(signs, y) for signs in SIDES]


def sections(spans: Sequence[Vec3d]) -> list[Vec3d]:
    """The area vector of the section across each direction, given the positions' differences."""
    return [cross(spans[(d + 1) % 3], spans[(d + 2) % 3]) for d in range(3)]


def volume(x: Corners) -> Float64:
    return (
        dot((x[3] - x[1]) + (x[7] - x[2]), cross(x[6] - x[3], x[2] - x[0]))
        + dot((x[4] - x[3]) + (x[5] - x[7]), cross(x[6] - x[4], x[7] - x[0]))
        + dot((x[1] - x[4]) + (x[2] - x[5]), cross(x[6] - x[1], x[5] - x[0]))
    ) / 12


def volume_gradient(x: Corners) -> list[Vec3d]:
    """The derivative of the volume by each corner's position."""
    rings = ([x[a] for a in ring] for ring in RINGS)
    return [
        (cross(b + c, a + b) + cross(a + e, d + e) + cross(d + f, c + f)) * (1 / 12)
        for a, b, c, d, e, f in rings
    ]


def face_areas(x: Corners) -> list[Vec3d]:
    """Each face's outward area vector."""
    return [0.5 * cross(x[d] - x[b], x[c] - x[a]) for a, b, c, d in FACES]


def corner_areas(x: Corners) -> list[Vec3d]:
    """Each corner's share, a quarter, of the area vectors of its three faces."""
    areas = face_areas(x)
    return [0.25 * total(areas[f] for f in range(6) if a in FACES[f]) for a in range(8)]


def largest_face(x: Corners) -> Float64:
    return sqrt(max(dot(area, area) for area in face_areas(x)))
