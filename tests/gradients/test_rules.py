"""`gradient` through the derivatives of functions, and through their rules."""

from typing import Literal

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.devices import waiting_store

import relalg as ra
from relalg import Field, Float32, Global, Mat, Mat2f, Relation, StagingError, Vec, Vec2f, kernel


def slope_of(device, kind, at, *functions):
    """Each function is a kernel, which hands a value like the first to the next."""

    class Cases(Relation):
        pass

    store, loss = waiting_store(device), Global(Float32, 0)
    cases, fields = store.add(Cases, 1), [Field(Cases, kind) for _ in functions]
    store[fields[0]] = [at]

    @kernel
    def step(case, function, source, target):
        target[case] = function(source[case])

    @kernel
    def total(case):
        loss.value += functions[-1](fields[-1][case])

    def run():
        for parts in zip(functions, fields, fields[1:], strict=False):
            step(cases, *parts)
        total(cases)

    d = ra.gradient(store, run, loss, [fields[0]])
    d.run()
    return store[d[fields[0]]][0]


def squared(m):
    w, q = ra.eigh(m)
    return q @ ra.diag(w**2) @ q.T


def arap(f):
    return sum((ra.svd(f)[1] - 1) ** 2)


@ra.custom_jvp(lambda args, tangents, _: 3 * tangents[0])
def rounded(x):
    return ra.floor(x)


@pytest.mark.parametrize(
    ("kind", "at", "functions", "expected"),
    [
        (Vec2f, [0, 0], [lambda v: ra.length(v) ** 2 + ra.length(v)], [0, 0]),
        (Float32, 2, [ra.grad(lambda x: x**4), lambda y: y], 48),
        (Float32, 2, [lambda x: ra.jvp(lambda y: x * y * y, x, x)], 24),
        (Float32, 2.5, [rounded, lambda y: y * ra.stop_gradient(y)], 6),
        (Mat2f, np.eye(2), [squared, lambda m: m[0, 1]], [[0, 0], [2, 0]]),
        (Mat2f, np.eye(2), [ra.grad(arap), lambda m: m[0, 1]], [[0, 1], [1, 0]]),
    ],
)
def test_known_values(device, kind, at, functions, expected):
    assert_allclose(slope_of(device, kind, at, *functions), expected, atol=1e-6)


def test_vectors_that_pass_through_a_field_are_nan_where_values_repeat(device):
    found = slope_of(device, Mat2f, np.eye(2), lambda m: ra.eigh(m)[1], lambda q: q[0, 1])
    assert np.isnan(found).any()


@pytest.mark.slow
@pytest.mark.devices("python", "cpu")
def test_markers_on_large_values(device):
    v = np.arange(80.0) + 0.5
    long, wide = Vec[Literal[80], Float32], Mat[Literal[9], Literal[9], Float32]
    found = slope_of(device, long, v, lambda v: (v % 7) * ra.stop_gradient(v), ra.length)
    assert_allclose(found, (v % 7) * v * v / np.linalg.norm((v % 7) * v), rtol=1e-4)
    found = slope_of(device, wide, np.diag(v[:9]), lambda m: ra.length(ra.svd(m)[1] * 2) ** 2)
    assert_allclose(found, 8 * np.diag(v[:9]), rtol=1e-4)


def test_a_rule_that_misses_a_field_is_refused():
    class Cases(Relation):
        pass

    store, loss, x = waiting_store("python"), Global(Float32, 0), Field(Cases, Float32)
    cases = store.add(Cases, 1)

    @kernel
    def total(case):
        loss.value += ra.custom_jvp(lambda _, t, __: t[0])(lambda a: a * x[case])(x[case])

    with pytest.raises(StagingError, match="not among its arguments"):
        ra.gradient(store, lambda: total(cases), loss, [x])


def test_a_symmetric_matrix_has_a_derivative_by_each_number_that_it_stores(device):
    store, strain, energy = ra.Store(device), ra.Global(ra.SymMat2d), ra.Global(ra.Float64)
    stress = ra.Global(ra.SymMat2d)

    def step() -> None:
        energy.value = ra.ddot(strain.value, strain.value)
        stress.value = ra.grad(lambda s: ra.ddot(s, s))(strain.value)

    store[strain] = ra.SymMat2d(1, 2, 3)
    graph = ra.Graph(store)
    graph.scalar(step)
    d = ra.gradient(store, graph, energy, [strain])
    d.run()
    assert store[stress].tolist() == [2, 4, 6]
    assert store[d[strain]].tolist() == [2, 4, 12]
