import numpy as np
import pytest

import relalg
from relalg import (
    Bool,
    Float32,
    Float64,
    Int32,
    Mat,
    Mat3d,
    StagingError,
    UInt8,
    Vec2d,
    Vec2f,
    Vec3d,
    Vec3f,
    Vec3i,
    clamp,
    cross,
    dot,
    floor,
    isfinite,
    isinf,
    isnan,
    length,
    maximum,
    normalize,
    outer,
    sign,
    sqrt,
    trace,
)

UNARY = [
    *("sqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan"),
    *("asin", "acos", "atan", "sinh", "cosh", "tanh", "floor", "ceil", "trunc", "rint", "sign"),
]
BINARY = ["atan2", "hypot", "copysign", "minimum", "maximum"]
VALUES = [-np.inf, -1e30, -2.5, -1, -0.3, -0.0, 0.0, 1e-20, 0.5, 1, 3.5, 80, 1e30, np.inf, np.nan]
PRECISIONS = [(Float32, np.float32), (Float64, np.float64)]


def check(compute, names, scalar, *arrays):
    functions = [getattr(relalg, name) for name in names]
    inputs = [(scalar, array) for array in arrays]
    found = compute(lambda *x: [f(*x) for f in functions], (scalar,) * len(names), *inputs)
    for name, actual in zip(names, found, strict=True):
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(*arrays)
        np.testing.assert_allclose(actual, expected, 5 * np.finfo(actual.dtype).eps, err_msg=name)


@pytest.mark.parametrize(("scalar", "dtype"), PRECISIONS)
def test_elementary_functions_match_numpy(compute, scalar, dtype):
    values = np.array(VALUES, dtype)
    check(compute, UNARY, scalar, values)
    check(compute, BINARY, scalar, *(grid.ravel() for grid in np.meshgrid(values, values)))


def test_functions_of_integers(compute):
    def every(i, u):
        return sign(i), floor(i), clamp(i, -2, 5), sqrt(abs(i)), sign(u), isfinite(i)

    found = compute(
        every,
        (Int32, Int32, Int32, Float64, UInt8, Bool),
        (Int32, [-9, 0, 16]),
        (UInt8, [200, 0, 1]),
    )
    assert [x.tolist() for x in found] == [
        [-1, 0, 1],
        [-9, 0, 16],
        [-2, 0, 5],
        [3, 0, 4],
        [1, 0, 1],
        [True] * 3,
    ]


def test_tests_look_at_every_component(compute):
    data = [[1, 2], [1, np.nan], [-np.inf, 2]]
    found = compute(lambda v: (isfinite(v), isnan(v), isinf(v)), (Bool,) * 3, (Vec2f, data))
    assert np.array(found).tolist() == np.eye(3).tolist()


def test_products_match_numpy(compute):
    a, b = np.random.default_rng(0).normal(size=(2, 5, 3))

    def every(p, q):
        return (
            dot(p, q),
            cross(p, q),
            outer(p, Vec2d(q.x, q.y)),
            trace(outer(p, q)),
            length(p),
            normalize(p),
            maximum(q.x, p),
        )

    types = Float64, Vec3d, Mat[3, 2, Float64], Float64, Float64, Vec3d, Vec3d
    inner, size = (a * b).sum(1), np.linalg.norm(a, axis=1)
    expected = (
        inner,
        np.cross(a, b),
        a[:, :, None] * b[:, None, :2],
        inner,
        size,
        a / size[:, None],
        np.maximum(b[:, :1], a),
    )
    for actual, wanted in zip(compute(every, types, (Vec3d, a), (Vec3d, b)), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-13)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: sqrt(Vec3i(4)),
        lambda: length(Vec3i(1)),
        lambda: dot(Vec3f(1), Vec3d(1)),
        lambda: dot(Vec3f(1), 2.0),
        lambda: dot(Mat3d(1), Mat3d(1)),
        lambda: outer(Vec3f(1), Vec3d(1)),
        lambda: sqrt([4.0]),
        lambda: maximum(Vec3i(1), 0.5),
    ],
)
def test_wrong_arguments_are_refused(mistake):
    with pytest.raises(StagingError):
        mistake()
