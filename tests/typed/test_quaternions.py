import itertools
import pickle

import numpy as np
import pytest
from scipy.spatial.transform import Rotation, Slerp

from relalg import (
    Field,
    Float32,
    Float64,
    Global,
    Int32,
    Mat,
    Mat4d,
    Quat,
    Quatd,
    Quatf,
    Relation,
    SchemaError,
    StagingError,
    Transform,
    Transformd,
    Transformf,
    Vec,
    Vec2f,
    Vec3d,
    Vec3f,
    Vec3i,
    Vec4f,
    kernel,
)

DTYPES = {Float32: np.float32, Float64: np.float64}
each_precision = pytest.mark.parametrize("scalar", DTYPES)


def rotations(seed=0):
    """Random ones, those of a cube, which take every branch of from_matrix, and near half turns."""
    random = Rotation.random(12, seed)
    near_half = Rotation.from_rotvec(random.apply([0, 0, np.pi - 1e-5]))
    return Rotation.concatenate([random, Rotation.create_group("O"), near_half])


def vectors(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 3))


def check(actual, expected, roundings=12):
    np.testing.assert_allclose(actual, expected, 0, roundings * np.finfo(actual.dtype).eps)


def check_turn(actual, expected, roundings=12):
    signs = np.sign((actual * expected.as_quat()).sum(1, keepdims=True))
    check(actual, signs * expected.as_quat(), roundings)


@pytest.mark.smoke
@each_precision
def test_products_and_conversions_agree_with_scipy(compute, scalar):
    quat, vec, mat = Quat[scalar], Vec[3, scalar], Mat[3, 3, scalar]
    a, b = rotations(), rotations(1)[::-1]
    v = vectors(len(a))

    def results(p, q, v, m):
        turns = p * q, p.conjugate(), (p * 3).inverse() * 3, (p * 5).normalized()
        return *turns, Quat.from_matrix(m), Quat.from_axis_angle(v, v.x), p.rotate(v), p.matrix()

    inputs = (quat, a.as_quat()), (quat, b.as_quat()), (vec, v), (mat, a.as_matrix())
    *turns, turned, matrix = compute(results, (*[quat] * 6, vec, mat), *inputs)
    about = Rotation.from_rotvec(v / np.linalg.norm(v, axis=1, keepdims=True) * v[:, :1])
    for turn, expected in zip(turns, [a * b, a.inv(), a.inv(), a, a, about], strict=True):
        check_turn(turn, expected)
    check(turned, a.apply(v))
    check(matrix, a.as_matrix())


@each_precision
def test_rotation_vectors_are_accurate_at_every_angle(compute, scalar):
    angles = np.array([0, 1e-30, 1e-9, 1e-4, 0.0099, 0.0101, 0.0199, 0.0201, 0.5, 3, 3.1415])
    v = Rotation.random(len(angles), 0).apply([1, 0, 0]) * angles[:, None]
    q, quat, vec = Rotation.from_rotvec(v).as_quat(), Quat[scalar], Vec[3, scalar]
    found = compute(
        lambda q, v: (
            Quat.from_rotation_vector(v),
            q.rotation_vector(),
            (-7 * q).rotation_vector(),
        ),
        (quat, vec, vec),
        (quat, q),
        (vec, v),
    )
    noise = 6 * np.finfo(DTYPES[scalar]).eps
    np.testing.assert_allclose(found[0][:, :3], q[:, :3], noise)
    check(found[0][:, 3], q[:, 3])
    np.testing.assert_allclose(found[1:], [v, v], noise)


@each_precision
def test_between_is_the_least_turn_even_for_opposite_directions(compute, scalar):
    start, aside, vec = np.vstack([vectors(5), np.eye(3)]), vectors(8, 1), Vec[3, scalar]
    cases = itertools.product([3, -1, -3], [0, 1e-16, 1e-15, 1e-11, 1e-7, 1e-6, 1e-3, 1])
    end = np.vstack([start * scale + aside * gap for scale, gap in cases])
    start = np.resize(start, end.shape)
    found = compute(Quat.between, Quat[scalar], (vec, start), (vec, end))
    a, b = (v / np.linalg.norm(v, axis=1, keepdims=True) for v in (start, end))
    check(np.linalg.norm(found, axis=1), 1)
    check(Rotation.from_quat(found).apply(a).astype(found.dtype), b, 16)
    check((found[:, :3] * a).sum(1).astype(found.dtype), 0)


@each_precision
def test_slerp_takes_the_shorter_way(compute, scalar):
    a, quat = Rotation.random(12, 2), Quat[scalar]
    b = a * Rotation.from_rotvec(
        a.apply([0, 1, 0]) * np.append(0, np.geomspace(1e-9, 3, 11))[:, None]
    )
    t, signs = np.resize([0.3, 1, 0, 0.5, 0.9], 12), np.resize([1, -1], (12, 1))
    found = compute(Quat.slerp, quat, (quat, a.as_quat()), (quat, b.as_quat() * signs), (scalar, t))
    ways = (Slerp([0, 1], Rotation.concatenate(ends)) for ends in zip(a, b, strict=True))
    check_turn(found, Rotation.concatenate([way(x) for way, x in zip(ways, t, strict=True)]))


@each_precision
def test_transforms_agree_with_their_matrices(compute, scalar):
    pose, vec, mat = Transform[scalar], Vec[3, scalar], Mat[4, 4, scalar]
    turns = rotations()[::3], rotations(1)[::-3]
    shifts, v = (vectors(16, 1), vectors(16, 2)), vectors(16)
    a, b = np.tile(np.eye(4), (2, 16, 1, 1))
    for m, turn, shift in zip((a, b), turns, shifts, strict=True):
        m[:, :3, :3], m[:, :3, 3] = turn.as_matrix(), shift

    def results(p, m, v):
        matrices = p.matrix(), (p * Transform.from_matrix(m)).matrix(), p.inverse().matrix()
        return *matrices, p.transform_point(v), p.transform_direction(v)

    inputs = (pose, np.hstack([turns[0].as_quat(), shifts[0]])), (mat, b), (vec, v)
    found = compute(results, (mat, mat, mat, vec, vec), *inputs)
    expected = a, a @ b, np.linalg.inv(a), turns[0].apply(v) + shifts[0], turns[0].apply(v)
    for pair in zip(found, expected, strict=True):
        check(*pair, 30)


def test_parts_are_assigned_and_sums_are_scattered(store):
    class Groups(Relation):
        pass

    class Bodies(Relation):
        pass

    pose, group, total = Field(Bodies, Transformf), Field(Bodies, Groups), Field(Groups, Quatf)
    everything = Global(Quatf)

    @kernel
    def step(b, push: Quatf):
        pose[b].translation.y += 2
        pose[b].rotation.w = 3
        total[group[b]] += 0.5 * (pose[b].rotation + push)
        everything.value -= pose[b].rotation / 2

    store.add(Groups, 2)
    bodies = store.add(Bodies, 3)
    store[pose], store[group] = Transformf.identity(), [0, 1, 0]
    step(bodies, Quatf(2, 4, 6, 1))
    assert store[pose].tolist() == [[0, 0, 0, 3, 0, 2, 0]] * 3
    assert store[total].tolist() == [[2, 4, 6, 4], [1, 2, 3, 2]]
    assert store[everything].tolist() == [0, 0, 0, -4.5]


def test_values_on_the_host():
    q = Quatf(1, 2, 3, 4)
    assert q == Quatf(w=4, x=1, y=2, z=3) == Quat(Vec3f(1, 2, 3), w=4) == Quat(Vec4f(1, 2, 3, 4))
    assert q == Quatf([1, 2, 3, 4]) == Quatf(np.asarray(q))
    assert Quat.from_axis_angle(q.xyz, Int32(2)) == Quat.from_axis_angle(q.xyz, 2.0)
    assert (q.x, q.w, q.xyz) == (1, 4, Vec3f(1, 2, 3))
    assert sum([q, q]) == 2 * q == q - -q + Quatf(0)
    assert q != q.conjugate()
    assert repr(q.astype(Float64)) == "Quatd(1.0, 2.0, 3.0, 4.0)"
    assert Transformd.identity().matrix() == Mat4d.identity()
    pose = Transform(q, Vec3f(5, 6, 7))
    assert pickle.loads(pickle.dumps(pose)) == pose
    assert np.asarray(pose.astype(Float64)).tolist() == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda q: Quatf(1), "use identity"),
        (lambda q: Quatf(1, 2, 3, x=4), "takes x, y, z and w"),
        (lambda q: Quat(0, 0, 0, 1), "no precision"),
        (lambda q: Quat.identity(), "Quatf.identity"),
        (lambda q: q * Vec3f(1), "rotate"),
        (lambda q: q + 1, "needs another Quatf"),
        (lambda q: q + Vec4f(1), "needs another Quatf"),
        (lambda q: q * Quatd.identity(), "do not mix. Use astype"),
        (lambda q: q.rotate(Vec3d(1)), "do not mix"),
        (lambda q: q.rotate(Vec2f(1)), "rotate needs a vector of 3"),
        (lambda q: Quatf.from_rotation_vector(Vec3d(1)), "do not mix"),
        (lambda q: Quat.from_rotation_vector(Vec3i(1)), "needs floats"),
        (lambda q: Quat.from_matrix(Mat4d(1)), "needs a 3 x 3 matrix"),
        (lambda q: Transform(Vec3f(0), q), "rotation is a Quat"),
        (lambda q: Transformd(q, Vec3f(0)), "do not mix"),
        (lambda q: Transformf.identity() * Vec3f(0), "transform_point"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises(StagingError, match=message):
        mistake(Quatf.identity())


def test_a_field_needs_a_precision():
    with pytest.raises(SchemaError, match=r"Quat\[Float32\]"):
        Quat[int]
    with pytest.raises(SchemaError, match="as in Quatf"):
        Global(Quat)
