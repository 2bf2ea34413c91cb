"""Generic code on values that add and scale."""

from __future__ import annotations

from typing import Generic, Literal, TypeVar

import numpy as np
import pytest
from numpy.lib.recfunctions import structured_to_unstructured

from relalg import (
    Array,
    Bool,
    Field,
    Float32,
    Float64,
    Global,
    Int32,
    Linear,
    LinearStruct,
    Mat2d,
    Quatf,
    Query,
    Real,
    Relation,
    Row,
    SchemaError,
    StagingError,
    Store,
    Struct,
    SymMat2f,
    SymMat3d,
    Vec2,
    Vec2d,
    Vec2f,
    Vec2i,
    Vec3f,
    kernel,
    scalar_type,
    scaled,
    zero,
)

T = TypeVar("T", bound=Real)
X = TypeVar("X", bound=Linear)


class Nodes(Relation):
    arriving: Query[Nodes, Links] = Query(lambda e: e.head)


class Links(Relation):
    head: Field[Links, Row[Nodes]]


class Own(Struct, Generic[T]):
    a: T
    b: Vec2[T]

    def __add__(self, other):
        return Own(self.a + other.a, self.b + other.b)

    def __radd__(self, other):
        return self

    def __sub__(self, other):
        return self + -other

    def __neg__(self):
        return -1.0 * self

    def __rmul__(self, k):
        if k == 0:  # a branch, which only a rewritten function can take
            return Own[T](0, Vec2[T](0))
        return Own(k * self.a, k * self.b)


class Flow(LinearStruct, Generic[T]):
    mass: T
    momentum: Vec2[T]


class Mixed(LinearStruct):
    flow: Flow[Float64]
    own: Own[Float32]
    species: Array[Literal[2], Float32]
    pair: tuple[Float64, Float32]


class Tagged(Struct):
    x: Float32
    count: Int32
    is_set: Bool
    node: Row[Nodes] | None


def numbers(array):
    array = structured_to_unstructured(array) if array.dtype.names else array
    return array.reshape(len(array), -1)


def fill(array, rng):
    for name in array.dtype.names or ():
        fill(array[name], rng)
    if not array.dtype.names:
        array[...] = rng.integers(-8, 8, array.shape)
    return array


@kernel
def scatter(e: Row[Links], x: Field[Links, X], out: Field[Nodes, X], k: Global[Float64]) -> None:
    out[e.head] += scaled(x[e], k.value) - (-x[e] + 0.5 * x[e])


@kernel
def gather(v: Row[Nodes], x: Field[Links, X], out: Field[Nodes, X]) -> None:
    out[v] = sum(x[e] for e in v.arriving)


@kernel
def clear(v: Row[Nodes], out: Field[Nodes, X]) -> None:
    out[v] = 0


@pytest.mark.parametrize(
    "kind", [Mixed, Float32, Vec3f, Mat2d, Own[Float32], Flow[Float64], Quatf, SymMat3d]
)
def test_generic_kernels_agree_with_numpy(device, kind):
    store, rng = Store(device), np.random.default_rng(0)
    nodes, links = store.add(Nodes, 5), store.add(Links, 40)
    x, out, heads = Field(Links, kind), Field(Nodes, kind), rng.integers(0, 4, 40)
    store[Links.head], store[x] = heads, fill(store[x].copy(), rng)
    sums = np.eye(5)[heads].T @ numbers(store[x])
    gather(nodes, x, out)
    assert np.array_equal(numbers(store[out]), sums)
    scatter(links, x, out, Global(Float64, 0.25))
    assert np.array_equal(numbers(store[out]), 1.75 * sums)
    clear(nodes, out)
    assert not numbers(store[out]).any()


def test_operators_on_the_host():
    a, b = Flow[Float64](1, Vec2d(2, 3)), Flow[Float64](10, Vec2d(20, 30))
    assert sum([a, b]) == 11 * a == a * Float64(11) == Flow[Float64](11, Vec2d(22, 33))
    assert Float64(9) * -a == a - b == Int32(-9) * a
    assert b / 10 == a
    assert scaled(a, Float32(10)) == b


@pytest.mark.parametrize("x", [Flow[Float64](1, Vec2d(2, 3)), Quatf(1, 2, 3, 4), SymMat2f(1, 2, 3)])
def test_an_empty_sum_may_stand_on_either_side(x):
    assert x + sum([]) == x - sum([]) == x
    assert sum([]) - x == -x
    with pytest.raises(StagingError, match="int"):
        1 - x


def test_a_factor_is_rounded_once_for_each_precision(device):
    class Two(LinearStruct):
        single: Float32
        double: Float64

    store, x, k = Store(device), Field(Nodes, Two), Global(Float64, 0.1)

    @kernel
    def scale(v: Row[Nodes]) -> None:
        x[v] = scaled(Two(3, 3), k.value)

    scale(store.add(Nodes, 1))
    assert store[x].tolist() == [(np.float32(0.1) * np.float32(3), 0.1 * 3)]


def test_scalar_types_and_zeros():
    assert scalar_type(Vec2f(1)) is scalar_type(Vec2f) is scalar_type(Tagged) is Float32
    assert scalar_type(Field(Nodes, Mat2d)) is scalar_type(Float64(1)) is Float64
    assert scalar_type(Vec2i) is Int32
    assert zero(Mat2d) == Mat2d(0)
    assert zero(tuple[Float32, Bool]) == (Float32(0), False)
    assert zero(Tagged) == Tagged(0, 0, False, None)


class Counted(LinearStruct):
    count: Int32


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Field(Nodes, Counted), "Counted.count holds Int32, which cannot be scaled"),
        (lambda: zero(Flow[Float32]) + zero(Flow[Float64]), "do not mix"),
        (lambda: 1 + zero(Mixed), "Mixed and int do not mix"),
        (lambda: zero(Mixed) * zero(Mixed), "scaled by a number"),
        (lambda: Float64(2) * zero(Flow[Float32]), "Float64"),
        (lambda: scaled(Int32(1), 0.5), "cannot be scaled"),
        (lambda: scaled(zero(Tagged), 0.5), "cannot be scaled"),
        (lambda: scaled(Vec2i(1), Float32(0.5)), "holds integers"),
        (lambda: scalar_type(Mixed), "holds Float32 and Float64"),
        (lambda: scalar_type(0.5), "no precision"),
        (lambda: zero(Row[Nodes]), "has no zero"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((StagingError, SchemaError), match=message):
        mistake()


def test_zero_is_no_value_of_a_struct_without_operators():
    with pytest.raises(StagingError, match="holds Tagged, not int"):
        clear(Store("python").add(Nodes, 1), Field(Nodes, Tagged))
