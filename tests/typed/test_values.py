"""Vectors, matrices, arrays and structs."""

from __future__ import annotations

import pickle
from typing import Generic, Literal

import numpy as np
import pytest
from typing_extensions import TypeVar

from relalg import (
    Array,
    Bool,
    Field,
    Float32,
    Float64,
    Global,
    Int32,
    Int64,
    KernelError,
    Mat,
    Mat2,
    Mat2d,
    Mat2f,
    Real,
    Relation,
    Row,
    SchemaError,
    StagingError,
    Struct,
    UInt8,
    Vec,
    Vec2f,
    Vec3,
    Vec3d,
    Vec3f,
    Vec3i,
    kernel,
    row_id,
)

S = TypeVar("S", bound=Real, default=Float32)
T = TypeVar("T")
N = TypeVar("N", bound=int, default=Literal[2])


class Ray(Struct, Generic[S]):
    origin: Vec3[S]
    reach: S = 1

    @property
    def end(self):
        return self.origin.x + self.reach if self.reach > 0 else self.origin.x


class Two(Struct, Generic[T]):
    first: T
    second: T


class Sized(Struct, Generic[N]):
    v: Vec[N, Float32]


class Hit(Struct):
    ray: Ray[Float64]
    what: Row[Things] | None
    sure: Bool


class Things(Relation):
    pos: Field[Things, Vec3f]
    hit: Field[Things, Hit]
    other: Field[Things, Row[Things]]
    near: Field[Things, Array[Literal[2], Row[Things] | None]]
    bin: Field[Things, Int32]


def test_matrix_algebra_matches_numpy(compute):
    rng, wide, tall = np.random.default_rng(0), Mat[2, 3, Float64], Mat[3, 2, Float64]
    a, v = rng.normal(size=(3, 2, 3)), rng.normal(size=(3, 3))

    def every(m, x):
        return (
            m @ m.T - Mat2d.identity(),
            m @ x,
            sum([m, 2 * m]) / 4,
            tall.from_columns(m.row(1), x),
            1 / x - x**2 % 1,
        )

    found = compute(every, (Mat2d, Vec[2, Float64], wide, tall, Vec3d), (wide, a), (Vec3d, v))
    expected = (
        a @ a.swapaxes(1, 2) - np.eye(2),
        (a @ v[..., None])[..., 0],
        0.75 * a,
        np.stack([a[:, 1], v], -1),
        1 / v - v**2 % 1,
    )
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-13)


def test_integer_vectors_compute_as_numpy_does(compute):
    def every(v):
        return v // 2, v % 3, v & 6, 1 | v, v ^ (v << 2), v >> 1, abs(-v)

    a = np.array([[-5, 0, 7]])
    np.testing.assert_array_equal(compute(every, (Vec3i,) * 7, (Vec3i, a)), every(a))


def test_a_subclass_of_a_vector_is_that_vector(compute):
    class Velocity(Vec3f):
        pass

    found = compute(lambda v: Velocity(1) == v, Bool, (Vec3f, [[1, 1, 1], [1, 2, 1]]))
    assert found.tolist() == [True, False]


def test_a_matrix_is_made_in_many_ways():
    rows = [[1, 2], [3, 4]]
    for m in (
        Mat2f(*rows),
        Mat2f(rows),
        Mat2f(Mat2f(rows)),
        Mat2f(np.array(rows)),
        Mat2f(1, 2, 3, 4),
        Mat2(*map(Vec2f, rows)),
    ):
        assert repr(m) == "Mat2f([1.0, 2.0], [3.0, 4.0])"


def test_open_aliases_take_their_type_from_the_parts():
    assert Vec3(Float64(1)) == Vec3d(1)
    assert Vec3[S](Int32(1), 2, Float32(3)) == Vec3f(1, 2, 3)
    assert Array[Literal[3], T](Int32(1)) == Array(Int32(1), 1, 1)
    assert type(Ray[S](Vec3d(0))) is Ray[Float64]


def test_generic_structs_are_specialised():
    assert type(Ray(Vec3d(0))) is Ray[Float64]
    assert type(Ray(0)) is Ray[Float32]
    assert type(Two(Ray(Vec3d(0)), Ray(Vec3d(1)))) is Two[Ray[Float64]]
    assert Field(Things, Sized).kind is Sized[Literal[2]]
    assert type(Sized(Vec3f(0))) is Sized[Literal[3]]


def test_values_pickle_and_hash():
    values = [Vec3i(1), Mat2d(2), Array(Vec2f(1), 0), Two(Ray(Vec3d(1)), Ray(Vec3d(2), 0.1))]
    values.append(Array((Vec[5, Int32](1), True)))
    assert set(pickle.loads(pickle.dumps(values))) == set(values)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Vec3f(1, 2),
        lambda: Vec3(Float32(1), Float32(2)),
        lambda: Vec(1, 2),
        lambda: Vec(Int32(1), Int64(2**40)),
        lambda: Vec3f(Float64(1)),
        lambda: Vec3i(0.5),
        lambda: Vec3i(1) / 2,
        lambda: Vec3f(1) + Vec3d(1),
        lambda: bool(Vec3f(1)),
        lambda: Mat2f([1, 2], [3]),
        lambda: Mat2f(1) * Mat2f(1),
        lambda: Mat2f(1) + 1,
        lambda: Mat2f.from_columns(1, 2),
        lambda: Two[Mat[2, 3, Float32]](0, Mat[3, 2, Float32](1)),
        lambda: Two(Vec3f(0), Vec3d(0)),
        lambda: Ray(),
        lambda: Ray(0, 1, reach=2),
        lambda: setattr(Vec3f(0), "x", 1),
    ],
)
def test_mistakes_are_refused(mistake):
    with pytest.raises(StagingError):
        mistake()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Vec[0, Float32],
        lambda: Vec[3, float],
        lambda: Vec[3],
        lambda: Ray[Float32, Float32],
        lambda: Array[4096, Vec3f](0),
    ],
)
def test_bad_types_are_refused(mistake):
    with pytest.raises(SchemaError):
        mistake()


def test_values_are_copied_and_fields_are_updated_in_part(store):
    @kernel
    def step(t: Row[Things]):
        a = t.pos
        b = a
        b.x = 0
        t.pos.y += a.x + b.x
        t.hit.ray.origin.z = 0.1
        t.hit.ray.reach = Float64(Ray(a, 2).end)
        t.hit.what = t.other if a.x > 1 else None
        t.hit.sure = type(t.hit.ray) is Ray[Float64] and t.hit != Hit(Ray(Vec3d(0)), None, False)
        t.near[row_id(t)] = t.other

    things = store.add(Things, 2)
    store[Things.pos] = [[1, 2, 3], [4, 5, 6]]
    store[Things.other] = [1, 0]
    step(things)
    assert store[Things.pos].tolist() == [[1, 3, 3], [4, 9, 6]]
    assert store[Things.near].tolist() == [[1, -1], [-1, 0]]
    assert things[1].hit == Hit(Ray(Vec3d(0, 0, 0.1), 6), things[0], True)
    assert things[0].hit.what is None


def test_a_component_of_another_row_is_copied(store):
    source = Field(Things, Vec3f)

    @kernel
    def copy(t: Row[Things]):
        t.pos.x = source[t.other].x

    things = store.add(Things, 2)
    store[source], store[Things.other] = [[1, 2, 3], [4, 5, 6]], [1, 0]
    copy(things)
    assert store[Things.pos].tolist() == [[4, 0, 0], [1, 0, 0]]


def test_updates_at_a_computed_index_are_reductions(store):
    counts, table, sums = Global(Vec3i), Global(Mat2f, 1), Global(Array[Literal[3], Vec2f])
    masks, totals = Global(Array[Literal[3], UInt8], 255), Global(Vec3d)

    @kernel
    def tally(t: Row[Things]):
        counts.value[t.bin] += row_id(t)
        totals.value[t.bin] -= row_id(t)
        table.value[t.bin % 2, 1] *= 2
        sums.value[t.bin] += Vec2f(1, t.bin)
        masks.value[t.bin] &= ~(UInt8(1) << UInt8(row_id(t)))

    things = store.add(Things, 5)
    store[Things.bin] = [0, 2, -1, 1, 0]
    tally(things)
    assert store[counts].tolist() == (-store[totals]).tolist() == [4, 3, 3]
    assert store[table].tolist() == [[1, 8], [1, 4]]
    assert store[sums].tolist() == [[2, 0], [1, 1], [2, 1]]
    assert store[masks].tolist() == [255 - 17, 255 - 8, 255 - 6]
    store[Things.bin] = 3
    with pytest.raises(KernelError, match="index 3"):
        tally(things)


def test_computed_indices_read_like_numpy(compute):
    a = np.arange(12).reshape(2, 2, 3)
    found = compute(
        lambda m, i: (m[i, 1 - i], m.column(i)[-1]),
        (Int32, Int32),
        (Mat[2, 3, Int32], a),
        (Int32, [1, -1]),
    )
    assert [x.tolist() for x in found] == [[3, 11], [4, 11]]


def test_a_struct_cannot_hold_itself():
    class Chain(Struct):
        rest: Chain

    with pytest.raises(SchemaError, match="its own struct"):
        Global(Chain)


@pytest.mark.parametrize("convert", [np.array, list, tuple])
def test_arithmetic_with_a_sequence_suggests_a_conversion_that_works(compute, convert):
    gravity, velocities = convert([0.0, -9.5, 0.0]), (Vec3f, [[1, 2, 3]])
    with pytest.raises(StagingError, match=r"as in Vec3f\(\*values\)"):
        compute(lambda v: v + gravity, Vec3f, velocities)
    assert compute(lambda v: v + Vec3f(*gravity), Vec3f, velocities).tolist() == [[1, -7.5, 3]]
