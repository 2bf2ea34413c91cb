"""`grad`, `jvp` and `hessian`, against known values and Float64 differences."""

import math
from typing import Literal

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.differences import differences

import relalg as ra
from relalg import (
    Float32,
    Float64,
    Int32,
    Mat2f,
    Mat3f,
    StagingError,
    Struct,
    SymMat2f,
    Vec,
    Vec2d,
    Vec2f,
    Vec3d,
    Vec3f,
    custom_jvp,
    grad,
    hessian,
    jvp,
    stop_gradient,
)

UNARY = "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh"
SMOOTH = {name: lambda v, name=name: getattr(ra, name)(v[0] * v[1]) for name in UNARY.split()} | {
    "atan2": lambda v: ra.atan2(v[0], v[1]),
    "hypot": lambda v: ra.hypot(v[0], v[1]),
    "pow": lambda v: v[0] ** v[1] + v[0] ** 2.3 + 2.0 ** v[1] + v[0] ** -1.5 + v[1] ** 2.5,
    "div": lambda v: v[0] / v[1] - v[1],
    "mod": lambda v: (5 * v[0] % v[1]) ** 2 + math.fmod(-5 * v[0], v[1]) + v[0] // v[1],
    "signs": lambda v: ra.copysign(v[0], -v[1]) * abs(-v[1]) * ra.sign(v[0]),
    "extremes": lambda v: min(v[0], v[1]) ** 2 * ra.maximum(v[0], v[1]),
    "shaping": lambda v: ra.smoothstep(0, 1, v[0]) * ra.mix(v[0], 2, v[1]) * ra.fract(v[1]),
    "normalize": lambda v: ra.normalize(v)[0] + ra.length(v) ** 3,
}


@pytest.mark.parametrize("name", SMOOTH)
def test_each_function_to_second_order(name):
    f, at = SMOOTH[name], np.array([0.43, 0.71])
    first = differences(lambda x: float(f(Vec2d(*x))), at)
    assert_allclose(grad(f)(Vec2d(*at)), first, rtol=1e-7)
    assert_allclose(float(jvp(f, Vec2d(*at), Vec2d(2, -3))), first @ [2, -3], rtol=1e-6)
    second = differences(lambda x: np.array(grad(f)(Vec2d(*x))), at)
    assert_allclose(hessian(f)(Vec2d(*at)), second, rtol=1e-6, atol=1e-8)
    assert_allclose(grad(lambda v: grad(f)(v)[0])(Vec2d(*at)), second[0], rtol=1e-6, atol=1e-8)


def both_modes(compute, f, points):
    found = compute(lambda x: (grad(f)(x), jvp(f, x, 1)), (Float32, Float32), (Float32, points))
    assert_allclose(*found, rtol=1e-5, equal_nan=False)
    return found[0]


def clipped_root(x):
    if x < 0:
        x = 0.0
    return ra.sqrt(x)


def squared_until(x):
    while x < 10:
        x = x * x
    return x


def with_jumps(x):
    total = 0.0
    for k in range(Int32(x) + 100):
        if k == 1:
            continue
        if k > 3:
            break
        total = total * x + k
        if total > 50:
            return -total
    return total * x


@pytest.mark.parametrize(
    ("f", "points", "expected"),
    [
        (lambda x: ra.select(x > 0, ra.sqrt(x), 0), [-1, 4], [0, 0.25]),
        (lambda x: ra.sqrt(max(x, 0)), [-1, 4], [0, 0.25]),
        (clipped_root, [-1, 4], [0, 0.25]),
        (lambda x: ra.acos(ra.clamp(x, -1, 1)), [2, 0], [0, -1]),
        (lambda x: max(x, 0) ** 1.5 + abs(x) ** 2.5, [-1, 0, 4], [-2.5, 0, 23]),
        (lambda x: x**0 + x**2.25, [0], [0]),
        (lambda x: Float32(0) ** (x + 1) + x ** (x * 0 + 2), [0], [0]),
        (abs, [-2, 0, 2], [-1, 0, 1]),
        (lambda x: max(x, 1) + ra.minimum(x, x), [0, 1, 2], [1, 1.5, 2]),
        (lambda x: x % 1, [0, -2, 0.5], [1, 1, 1]),
        (lambda x: ra.sign(x) + ra.floor(x), [0, 1.5], [0, 0]),
        (lambda x: ra.hypot(x, 0) + ra.length(Vec2f(x, x)), [0], [0]),
        (lambda x: ra.atan2(x, 1e15) * 1e15, [1e15], [0.5]),
        (squared_until, [2, 11], [32, 1]),
        (with_jumps, [1, 30], [7, -2]),
        (lambda x: x * stop_gradient(x * x), [3], [9]),
    ],
)
def test_singular_points_and_control_flow(compute, f, points, expected):
    assert_allclose(both_modes(compute, f, points), expected, rtol=1e-5)


def test_squares_are_smooth_at_zero(compute):
    def f(v):
        return 1.5 * ra.length(v) * ra.length(v) + ra.hypot(*v) ** 2 + abs(v[0]) ** 2

    found = compute(lambda v: (grad(f)(v), hessian(f)(v)), (Vec2f, Mat2f), (Vec2f, [[0, 0]]))
    assert_allclose(found[0], 0)
    assert_allclose(found[1], [[[7, 0], [0, 5]]])


def test_a_length_has_no_second_derivative_at_zero():
    assert np.isnan(np.array(hessian(ra.length)(Vec2d(0)))).all()


def test_a_loop_tells_a_zero_slope_from_a_value_that_it_drops():
    def f(x, limit):
        v = ra.sqrt(x)
        for _ in range(Int32(x) + 1):
            v = v * v if v < limit else x
        return v

    assert np.isnan(float(grad(f)(Float64(0), 1)))  # zero times infinity
    assert grad(f)(Float64(0), -1) == 1


def test_nested_perturbations_are_not_confused(compute):
    def derivatives(x):
        return (
            grad(lambda a: a * grad(lambda b: a + b)(a))(x),
            jvp(lambda a: a * jvp(lambda b: a * b * x, a, a), x, 1),
            grad(grad(grad(grad(lambda a: a**6))))(x),
            hessian(squared_until)(x),
            grad(grad(squared_until))(x),
        )

    found = compute(derivatives, (Float32,) * 5, (Float32, [2]))
    assert_allclose(np.ravel(found), [1, 24, 1440, 48, 48])


class Spring(Struct):
    way: Vec2f
    stiffness: Float32
    count: Int32


def test_structs_tuples_and_further_arguments(compute):
    def energy(spring, scale, *, offset):
        return scale * spring.count * spring.stiffness * ra.dot(spring.way, spring.way) + offset

    def parts(v):
        slope = grad(energy)(Spring(v, 3, 2), 0.5, offset=v[0])
        pair = grad(lambda pair: pair[0][1] * pair[1])((v, v[0]))
        return slope.way, slope.stiffness, slope.count, *pair

    found = compute(parts, (Vec2f, Float32, Int32, Vec2f, Float32), (Vec2f, [[1, 2]]))
    assert [x[0].tolist() for x in found] == [[6, 12], 5, 0, [0, 1], 2]


def test_the_gradient_by_a_symmetric_matrix_is_the_tensor(compute):
    found = compute(grad(lambda s: ra.ddot(s, s)), SymMat2f, (SymMat2f, [[1, 2, 3]]))
    assert_allclose(found, [[2, 4, 6]])


def test_quaternions_at_no_angle(compute):
    def height(w):
        return ra.Quatf.from_rotation_vector(w).rotate(Vec3f(1, 0, 1))[2]

    def there_and_back(w):
        return ra.Quatf.from_rotation_vector(w).rotation_vector()

    def derivatives(w):
        return grad(height)(w), hessian(height)(w), jvp(there_and_back, w, Vec3f(1, 2, 3))

    found = compute(derivatives, (Vec3f, Mat3f, Vec3f), (Vec3f, [[0, 0, 0]]))
    assert_allclose(found[0], [[0, -1, 0]])
    assert_allclose(found[1], [[[-1, 0, 0.5], [0, -1, 0], [0.5, 0, 0]]])
    assert_allclose(found[2], [[1, 2, 3]])


@pytest.mark.sampled
def test_large_values_and_a_closure_over_one(compute):
    long = Vec[Literal[80], Float32]
    x, w = np.random.default_rng(0).normal(size=(2, 2, 80))
    x[0] = 0

    def derivatives(x, w):
        weights = w * 2

        def f(x):
            scaled = weights
            for k in range(80):
                scaled[k] = scaled[k] * x[k]
            return ra.length(scaled) ** 2 + ra.length(x)

        return grad(f)(x), jvp(f, x, w)

    slope, along = compute(derivatives, (long, Float32), (long, x), (long, w))
    expected = 8 * w * w * x + x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-30)
    assert_allclose(slope, expected, rtol=1e-4)
    assert_allclose(along, (expected * w).sum(1), rtol=1e-3)


def test_python_floats(compute):
    assert grad(lambda x: x**3)(2.0) == 12
    assert hessian(lambda x: math.sin(x) + x**3)(0) == 0
    assert jvp(lambda x: (x * x, 1.0), 3.0, 2) == (12, 0)
    found = compute(lambda y: grad(lambda x: x * x * y)(3.0) * y, Float32, (Float32, [2]))
    assert_allclose(found, [24])


def test_a_cast_passes_the_derivative_on():
    assert grad(lambda x: Float64(x) ** 2 + Float64(Int32(x)))(Float32(3)) == 6
    assert jvp(lambda x: Float32(x) ** 2, Float64(3), 1) == 6


@custom_jvp(lambda args, tangents, y: tangents[0] / (args[1] * y ** (args[1] - 1)))
def root(x, n=2):
    """Bisection, whose own derivative is that of its first guess."""
    low, high = type(x)(0), type(x)(8)
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if middle**n < x else (low, middle)
    return low


def test_a_rule_of_the_users_holds_to_any_order(compute):
    def derivatives(x):
        return root(x), grad(root)(x), jvp(lambda x: root(2 * x, n=3), x, 1), hessian(root)(x)

    found = compute(derivatives, (Float32,) * 4, (Float32, [4]))
    assert_allclose(np.ravel(found), [2, 0.25, 1 / 6, -1 / 32], rtol=1e-5)


def test_a_rule_may_call_its_function():
    @custom_jvp(lambda args, tangents, _: 2 * growth(*args) * tangents[0])
    def growth(x):
        return ra.exp(2 * stop_gradient(x))

    assert grad(grad(grad(growth)))(Float64(0)) == 8


def hidden_input(x):
    return custom_jvp(lambda args, tangents, y: tangents[0])(lambda a: a * x)(x)


def rule_with_a_closure(x):
    return custom_jvp(lambda args, tangents, y: tangents[0] * x)(lambda a: a)(x + 1)


def with_a_var(x):
    total = ra.Var(x)

    def f(y):
        total.value = y
        return y

    return grad(f)(x) + total.value


def offset_on_one_side(args, tangents, result):
    change = tangents[0]
    if args[0] > 0:
        change = args[0]
    return change


def offset_from_a_branch(args, tangents, result):
    offset = args[0] * 2
    if args[0] > 0:
        offset = args[0]
    return tangents[0] + offset


def series(args, tangents, result):
    total = 0.0
    for k in range(Int32(args[0])):
        if k > 0:
            total += k * tangents[0] + args[0] * tangents[1]
    return total


def test_a_rule_may_branch_and_loop():
    f = custom_jvp(series)(lambda a, b: a * b)
    assert grad(f)(Float64(4), Float64(1)) == 6
    assert jvp(lambda b: f(Float64(4), b), Float64(1), 1) == 12


def test_a_term_of_a_rule_adds_nothing_if_its_argument_is_constant():
    @custom_jvp(lambda x, t, y: t[0] * x[1] * y / x[0] + t[1] * y * ra.log(x[0]))
    def power(a, b):
        return a**b

    assert grad(power)(Float64(-2), Float64(2)) == -4
    assert jvp(lambda a: power(a, Float64(2)), Float64(-2), 1) == -4


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: grad(lambda x: x)(Int32(1)), "by floats"),
        (lambda: grad(lambda v: v)(Vec3d(1)), "gives one float"),
        (lambda: grad(lambda x: stop_gradient({"x": x})["x"])(1.0), "not on a dict"),
        (lambda: grad(custom_jvp(lambda _, t, y: t[0] * t[0])(abs))(Float64(1)), "linear"),
        (lambda: jvp(custom_jvp(lambda _, t, y: ra.sin(t[0]))(abs), Float64(1), 1), "linear"),
        (lambda: grad(custom_jvp(lambda x, t, y: 2 * x[0])(abs))(Float64(1)), "linear"),
        (lambda: grad(custom_jvp(lambda _, t, y: root(t[0]))(abs))(Float64(1)), "linear"),
        (lambda: grad(custom_jvp(offset_on_one_side)(abs))(Float64(1)), "linear"),
        (lambda: grad(custom_jvp(offset_from_a_branch)(abs))(Float64(1)), "linear"),
        (lambda: grad(3.0), "needs a function"),
        (lambda: jvp(lambda v: v, Vec3d(1), Vec2d(1)), "direction must be a Vec3d"),
        (lambda: jvp(lambda v: v, Vec3d(1), Vec3f(1)), "direction must be a Vec3d"),
        (lambda: jvp(lambda x: x > 0, 1.0, 1.0), "gives floats"),
        (lambda: hessian(lambda s: s.stiffness)(Spring(Vec2f(0), 1, 1)), "a Vec or a Mat"),
        (lambda: grad(hidden_input)(Float64(1)), "not among its arguments"),
        (lambda: jvp(hidden_input, Float64(1), 1), "not among its arguments"),
        (lambda: grad(rule_with_a_closure)(Float64(1)), "only its arguments"),
        (lambda: grad(with_a_var)(Float64(1)), "changes something outside"),
        (lambda: grad(custom_jvp(lambda *_: Vec2d(0))(lambda x: x))(Float64(1)), "what the rule"),
    ],
)
def test_misuse_is_refused(misuse, message):
    with pytest.raises(StagingError, match=message):
        misuse()


class Points(ra.Relation):
    x: ra.Field["Points", Vec2f]
    slope: ra.Field["Points", Vec2f]
    other: ra.Field["Points", Vec2f]


def some_points(store):
    points = store.add(Points, 20)
    store[Points.x] = x = np.random.default_rng(1).uniform(size=(20, 2))
    return points, x


def test_a_write_is_refused_and_a_print_happens_once(store, capfd):
    points, _ = some_points(store)

    @ra.kernel
    def writes(p: ra.Row[Points]):
        def f(x):
            p.other = x
            return x[0]

        p.slope = grad(f)(p.x)

    with pytest.raises(StagingError, match=r"(?s)outside itself.*p\.other = x"):
        writes(points)

    @ra.kernel
    def prints(p: ra.Row[Points]):
        def f(x):
            print("seen", x[0])
            return x[0] ** 3

        p.slope = hessian(f)(p.x).row(0)

    prints(points)
    store[Points.slope]
    assert capfd.readouterr().out.count("seen") == 20


def test_through_searches_and_field_reads(store):
    points, x = some_points(store)
    near = ra.Neighbours(points, lambda p: p.x, 0.4)
    tree = ra.Tree(points, lambda p: ra.Box2.around(p.x))

    def energy(at):
        total = sum(ra.dot(way, way) for _, way in near.around(at))
        total += sum(ra.dot(at, q.x) for q in points)
        return total + tree.nearest(at, lambda q: ra.length(q.x - at))[1]

    @ra.kernel
    def forces(p: ra.Row[Points]):
        at = p.x + 0.02
        p.slope = grad(energy)(at)
        p.other = Vec2f(jvp(energy, at, Vec2f(1, 0)), jvp(energy, at, Vec2f(0, 1)))

    forces(points)
    ways = x[:, None] + 0.02 - x
    sizes = np.linalg.norm(ways, axis=2, keepdims=True)
    nearest = (ways / sizes)[np.arange(20), sizes[..., 0].argmin(1)]
    expected = (2 * ways * (sizes < 0.4)).sum(1) + x.sum(0) + nearest
    assert_allclose(store[Points.slope], expected, rtol=1e-4)
    assert_allclose(store[Points.other], expected, rtol=1e-4)


def test_in_a_sweep_a_join_and_a_scalar_step(store):
    points, x = some_points(store)
    total, slope = ra.Global(Float32, 3), grad(lambda v: ra.length(v) ** 2)

    @ra.sweep
    def swept(p: ra.Row[Points]):
        p.slope = slope(p.x)

    @ra.join
    def paired(p: ra.Row[Points], q: ra.Row[Points]):
        p.other += slope(q.x)

    def step():
        total.value = grad(squared_until)(total.value)

    swept(points)
    paired(points, points)
    graph = ra.Graph(store)
    graph.scalar(step)
    graph.run()
    assert_allclose(store[Points.slope], 2 * x, rtol=1e-5)
    assert_allclose(store[Points.other], 2 * x[::-1].cumsum(0)[::-1], rtol=1e-5)
    assert store[total] == 108
