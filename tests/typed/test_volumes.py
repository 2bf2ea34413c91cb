"""Bounding volumes, against exact fractions, on the host and on every device."""

import itertools
from fractions import Fraction
from typing import Literal

import numpy as np
import pytest

from relalg import (
    Bool,
    Box2,
    Box3,
    Dop,
    Float32,
    Float64,
    SchemaError,
    Sphere,
    StagingError,
    Vec2f,
    Vec3,
    Vec3d,
    Vec3f,
    Vec3i,
)

SOLIDS = [Box3, Sphere, *(Dop[Literal[faces]] for faces in (6, 14, 18, 26))]
on_host = pytest.mark.devices("host")
exact = np.vectorize(lambda x: Fraction(float(x)), otypes=[object])


def name(shape):
    return shape.__name__


def awkward(rng, shape, dtype=np.float32):
    """Each row has a scale of its own, and may lie far from the origin for its size."""
    each = (shape[0],) + (1,) * (len(shape) - 1)
    scale = 10.0 ** rng.choice([-30, -22, -3, 0, 0, 0, 6, 17], each)
    return ((rng.normal(size=shape) + rng.choice([0, 1e6], each)) * scale).astype(dtype)


@on_host
def test_known_values(device):
    a, b = Vec3f(1, 5, -2), Vec3f(3, 1, 2)
    assert Box3.around(a, b, margin=1) == Box3(Vec3f(0, 0, -3), Vec3f(4, 6, 3))
    flat = Box2.around(Vec2f(0, 1)).union(Box2.around(Vec2f(4, -1)))
    assert (flat, flat.centre) == (Box2(Vec2f(0, -1), Vec2f(4, 1)), Vec2f(2, 0))
    assert flat.overlaps(Box2.around(Vec2f(5, 2), margin=1))
    assert not flat.overlaps(Box2.around(Vec2f(5, 2.5), margin=1))
    assert Sphere.around(a, margin=2) == Sphere(a, 2)
    assert float(Sphere.around(a, b, margin=1).radius) == pytest.approx(4, rel=1e-5)
    for shape in SOLIDS:
        assert shape.around(a, b).centre == Vec3f(2, 3, 0)


@on_host
def test_the_precision_follows_the_points(device):
    point = Vec3d(0.1, 0.2, 0.3)
    for shape, made in (Box3, Box3[Float64]), (Sphere, Sphere[Float64]):
        assert type(shape.around(point)) is made
    assert type(Dop.around(point)) is Dop[Literal[14], Float64]
    assert type(Dop[Literal[18]].around(point)) is Dop[Literal[18], Float64]
    assert Dop[Literal[26], Float64].around(point).centre == point


@pytest.mark.parametrize("real", [Float32, Float64])
def test_a_union_of_spheres_holds_both_and_little_more(compute, real):
    rng, dtype = np.random.default_rng(0), np.dtype(real.__name__.lower())
    points = awkward(rng, (60, 2, 3), dtype)
    radii = abs(points[:, 0] - points[:, 1])[:, :2] * rng.choice([0, 0.1, 1, 9], (60, 2))
    points[:5, 1], radii = points[:5, 0], radii.astype(dtype)

    def union(p, q, r, s):
        joined = Sphere(p, r).union(Sphere(q, s))
        return joined.centre, joined.radius

    inputs = [(Vec3[real], points[:, i]) for i in (0, 1)] + [(real, radii[:, i]) for i in (0, 1)]
    centre, radius = compute(union, (Vec3[real], real), *inputs)
    room = exact(radius)[:, None] - exact(radii)
    assert (room >= 0).all()
    assert (((exact(points) - exact(centre)[:, None]) ** 2).sum(axis=2) <= room**2).all()
    distance = np.linalg.norm(points[:, 0].astype(float) - points[:, 1], axis=1)
    least = np.maximum((distance + radii.sum(axis=1)) / 2, radii.max(axis=1))
    assert (radius <= least * 1.0001 + abs(points).max(axis=(1, 2)) * 1e-6 + 1e-18).all()


@pytest.mark.parametrize("faces", [6, 14, 18, 26])
@pytest.mark.devices("host", "cpu")
def test_a_dop_holds_its_points_and_its_margin(compute, faces):
    rng, shape = np.random.default_rng(faces), Dop[Literal[faces]]
    points = awkward(rng, (20, 2, 3))
    margins = abs(points[:, 0, 0] - points[:, 1, 0]) * (np.arange(20) % 2)
    inputs = (Vec3f, points[:, 0]), (Vec3f, points[:, 1]), (Float32, margins)
    reach = compute(lambda p, q, m: shape.around(p, q, margin=m), shape, *inputs)["reach"]
    normals = np.rint([shape.around(Vec3f(*axis)).reach for axis in np.eye(3)]).astype(int).T
    sizes = {6: {1}, 14: {1, 3}, 18: {1, 2}, 26: {1, 2, 3}}[faces]
    wanted = [n for n in itertools.product((-1, 0, 1), repeat=3) if np.dot(n, n) in sizes]
    assert sorted(map(tuple, normals)) == wanted
    slanted = (normals**2).sum(axis=1) > 1  # along an axis, rounding keeps the order
    room = (exact(reach) - (exact(points) @ normals.T).max(axis=1))[:, slanted]
    assert (room >= 0).all()
    assert (room**2 >= np.outer(exact(margins) ** 2, (normals[slanted] ** 2).sum(axis=1))).all()
    ideal = (points @ normals.T).max(axis=1) + np.outer(margins, np.linalg.norm(normals, axis=1))
    assert (abs(reach - ideal) <= 2e-5 * abs(points).max(axis=(1, 2))[:, None]).all()


@pytest.mark.parametrize("shape", SOLIDS, ids=name)
def test_touching_overflow_and_nan_overlap_and_a_gap_does_not(compute, shape):
    cases = [
        ((0, 0, 0), (2, 0, 0), 1, True),
        ((0, 0, 0), (0, -2.001, 0), 1, False),
        ((1, 2, 3), (1, 2, 3), 0, True),
        ((1, 2, 3), (1, 2, 3.001), 0, False),
        ((0, 0, 0), (4, 8, -8), 6, True),
        ((1e6, 1e6, 1e6), (1e6 + 4, 1e6 - 8, 1e6 + 8), 6, True),
        ((0, 0, 0), (2**-74, 2**-73, 2**-73), 3 * 2**-75, True),
        ((0, 0, 0), (1e30, 0, 0), 1, False),
        ((-3e38, 0, 0), (3e38, 0, 0), 3e38, True),
        ((3e38, 3e38, -3e38), (3e38, 3e38, -3e38), 0, True),
        ((0, 0, 0), (1e30, 1e30, 0), np.inf, True),
        ((0, 0, 0), (np.nan, 0, 0), 1, True),
    ]
    p, q, margins, expected = zip(*cases, strict=True)

    def tests(p, q, margin):
        a, b = (shape.around(point, margin=margin) for point in (p, q))
        return a.overlaps(b), b.overlaps(a), a.union(b).overlaps(shape.around(q))

    inputs = (Vec3f, np.array(p)), (Vec3f, np.array(q)), (Float32, np.array(margins))
    forth, back, joined = compute(tests, (Bool, Bool, Bool), *inputs)
    assert tuple(forth) == tuple(back) == expected
    assert joined.all()


@on_host
def test_more_faces_tell_more_apart(device):
    corner = Vec3f(1, 0, 0), Vec3f(0, 1, 0), Vec3f(0, 0, 1)
    for point, expected in (Vec3f(0.45), [1, 0, 1, 0]), (Vec3f(0.7, 0.7, 0), [1, 0, 0, 0]):
        assert [
            shape.around(*corner).overlaps(shape.around(point)) for shape in SOLIDS[2:]
        ] == expected


@pytest.mark.parametrize("shape", [Box2, *SOLIDS], ids=name)
def test_mistakes(shape):
    point, other = (Vec2f(0), Vec3f(0)) if shape is Box2 else (Vec3f(0), Vec2f(0))
    with pytest.raises(StagingError, match="at least one point"):
        shape.around()
    for wrong in other, 0.5, (0, 0, 0):
        with pytest.raises(StagingError, match="needs points such as"):
            shape.around(point, wrong)
    with pytest.raises(StagingError, match="astype"):
        shape.around(point, point.astype(Float64))
    strangers = [s.around(Vec3f(0)) for s in SOLIDS if s is not shape]
    for stranger in (*strangers, Box3.around(Vec3d(0)), point):
        for method in "union", "overlaps":
            with pytest.raises(StagingError, match="do not mix"):
                getattr(shape.around(point), method)(stranger)


def test_integer_points_and_odd_numbers_of_faces_are_refused():
    with pytest.raises(StagingError, match="needs floats"):
        Box3.around(Vec3i(0))
    with pytest.raises(SchemaError, match="6, 14, 18 or 26 faces"):
        Dop[Literal[8]]
