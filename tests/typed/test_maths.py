import warnings

import numpy as np
import pytest

import relalg
from relalg import (
    Bool,
    EntrywiseWarning,
    Float32,
    Float64,
    Int32,
    Mat,
    Mat2f,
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
    fract,
    isfinite,
    isinf,
    isnan,
    length,
    maximum,
    mix,
    normalize,
    outer,
    sign,
    smoothstep,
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


def test_cross_in_the_plane(compute):
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 5, 3)) * [1, 1, 0]
    found = compute(cross, Float32, (Vec2f, a[:, :2]), (Vec2f, b[:, :2]))
    np.testing.assert_array_equal(found, np.cross(a, b)[:, 2])


@pytest.mark.parametrize("n", [3, 70])
def test_mix_smoothstep_and_fract(compute, n):
    def results(a, b, t):
        steps = smoothstep(-1, t + 1, a), smoothstep(a, a + 2, t)
        return mix(a, b, t), mix(2, t, a), *steps, fract(a), mix(a[0], 3, t), fract(-t)

    kind, t = relalg.Vec[n, Float32], np.array([0, 1, 0.25, 1.5, -0.5])
    a, b = np.random.default_rng(n).uniform(-3, 3, (2, 5, n)).astype(np.float32)
    found = compute(results, (*[kind] * 5, Float32, Float32), (kind, a), (kind, b), (Float32, t))
    s = t[:, None]
    ramps = np.clip([(a + 1) / (s + 2), (s - a) / 2], 0, 1)
    expected = [a + (b - a) * s, 2 + (s - 2) * a, *np.polyval([-2, 3, 0, 0], ramps), a % 1]
    for one, other in zip(found, [*expected, a[:, 0] + (3 - a[:, 0]) * t, -t % 1], strict=True):
        np.testing.assert_allclose(one, other, 0, 2e-6)
    np.testing.assert_array_equal(found[0][:2], [a[0], b[1]])


def test_a_smoothstep_of_no_width_is_a_step(compute):
    found = compute(lambda x: smoothstep(1, 1, x), Float32, (Float32, [0.5, 1, 1.5, np.nan]))
    np.testing.assert_array_equal(found, [0, 1, 1, np.nan])


def test_integers_mix_and_step_as_floats(compute):
    def results(n):
        return smoothstep(100, 200, n), mix(n, 250, 0.5), mix(n, n + 1, 2)

    found = compute(results, (Float32,) * 3, (UInt8, [0, 150, 254]))
    np.testing.assert_allclose(found, [[0, 0.5, 1], [125, 200, 252], [2, 152, 256]], 1e-6)
    assert (mix(1, 3, 0.25), smoothstep(0, 4, 2), fract(-0.25)) == (1.5, 0.5, 0.75)
    with pytest.raises(StagingError, match="holds integers"):
        mix(Vec3i(0), Vec3i(1), 1)


@pytest.mark.parametrize("name", ["log", "exp", "sqrt"])
def test_a_square_matrix_warns_once_for_a_line(compute, name):
    function, a = getattr(relalg, name), np.random.default_rng(0).uniform(1, 2, (3, 2, 2))

    def twice(m):
        return sum(function(m) for _ in range(2))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", EntrywiseWarning)
        found = compute(twice, Mat2f, (Mat2f, a))
    np.testing.assert_allclose(found, 2 * getattr(np, name)(a), 1e-5, 1e-6)
    (warning,) = caught
    assert (warning.filename, warning.lineno) == (__file__, twice.__code__.co_firstlineno + 1)
    assert f"{name}m(m)" in str(warning.message)
    assert f"{name}(m, by_entry=True)" in str(warning.message)


@pytest.mark.filterwarnings("error")
def test_by_entry_and_other_shapes_do_not_warn(compute):
    def roots(m):
        return sqrt(m, by_entry=True)[1, 0] + sqrt(m[1:, :])[0, 0] + sqrt(m[1:, :1])[0, 0]

    assert compute(roots, Float32, (Mat2f, [[[1, 4], [9, 16]]])).tolist() == [9]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["sin", "floor", "sign"])
def test_the_other_functions_take_by_entry_and_never_warn(name):
    function, wanted = getattr(relalg, name), getattr(np, name)(-1.5)
    for m in function(Mat3d(-1.5)), function(Mat3d(-1.5), by_entry=True):
        assert float(m[1, 2]) == pytest.approx(wanted)
