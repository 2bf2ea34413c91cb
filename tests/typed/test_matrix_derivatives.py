"""The rules of the factors and matrix functions, against differences of NumPy's and SciPy's."""

from typing import Literal

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from support.differences import differences

import relalg as ra
from relalg import Float32, Float64, Mat, Mat2f, Mat3f, diag, eigh, grad, hessian, jvp, polar, svd


def matrix(array, scalar=Float64):
    n = len(array)
    return Mat[Literal[n], Literal[n], scalar](*np.ravel(array).tolist())


def rotation(n, seed):
    q = np.linalg.qr(np.random.default_rng(seed).normal(size=(n, n)))[0]
    q[:, 0] *= np.linalg.det(q)
    return q


def weights(n):
    return np.random.default_rng(n).normal(size=(n, n))


def stretched(*values, symmetric=False):
    n = len(values)
    return rotation(n, 1) @ np.diag(values) @ rotation(n, 1 if symmetric else 2).T


GENERAL = [np.eye(2), np.eye(3), stretched(1, 1, 1), stretched(2, 2, 0.5), stretched(3, 1.5, 0.7)]
GENERAL += [stretched(1 + 1e-9, 1, 1 - 1e-7), stretched(2, 1)]
SYMMETRIC = [np.eye(3), np.diag([4.0, 1, 1]), stretched(9, 9, 1, symmetric=True)]


def check(ours, theirs, at, *, second=False):
    """Of a random sum of the entries, in both modes, and perhaps to second order."""
    w = weights(len(at))

    def f(m):
        y = ours(m)
        return ra.ddot(y, matrix(w)) if isinstance(y, Mat) else y

    def reference(m):
        y = np.real(theirs(m))
        return (y * w).sum() if np.ndim(y) else y

    first = differences(reference, at)
    assert_allclose(grad(f)(matrix(at)), first, atol=1e-6, rtol=1e-6, equal_nan=False)
    assert_allclose(
        float(jvp(f, matrix(at), matrix(w.T))), (first * w.T).sum(), atol=1e-6, rtol=1e-6
    )
    if second:
        along = differences(lambda t: differences(reference, at + t * w.T, 1e-3), 0.0, 1e-3)
        assert_allclose(jvp(grad(f), matrix(at), matrix(w.T)), along, atol=1e-4, rtol=1e-4)


def test_the_cases_at_rest(compute):
    def turned(s):
        u, _, vh = svd(Mat2f(1, s, 0, 1))
        return (u @ vh)[0, 1]

    def squared(s):
        w, q = eigh(Mat2f(1, s, s, 1))
        return (q @ diag(w**2) @ q.T)[0, 1]

    def derivatives(s):
        return grad(turned)(s), jvp(turned, s, 1), grad(squared)(s), jvp(squared, s, 1)

    found = compute(derivatives, (Float32,) * 4, (Float32, [0]))
    assert_allclose(np.ravel(found), [0.5, 0.5, 2, 2], rtol=1e-6)


def arap(f):
    s = svd(f)[1]
    return ra.dot(s - 1, s - 1)


def arap_by_polar(f):
    return ra.norm(f - polar(f)[0]) ** 2


def arap_by_sides(f):
    u, _, vh = svd(f)
    return ra.norm(f - u @ vh) ** 2


@pytest.mark.slow
@pytest.mark.parametrize("energy", [arap, arap_by_polar])
def test_hessians_at_rest_in_single_precision(compute, energy):
    turns = np.array([np.eye(3), rotation(3, 1), rotation(3, 2)])
    kinds = Mat3f, Mat[Literal[9], Literal[9], Float32]
    first, second = compute(lambda f: (grad(energy)(f), hessian(energy)(f)), kinds, (Mat3f, turns))
    expected = np.eye(9) + np.einsum("nil,nkj->nijkl", turns, turns).reshape(3, 9, 9)
    assert_allclose(first, 0, atol=1e-5)
    assert_allclose(second, expected, atol=1e-4)


@pytest.mark.slow
def test_the_product_of_the_sides_to_second_order():
    def reference(m):
        return ((np.linalg.svd(m)[1] - 1) ** 2).sum()

    check(arap_by_sides, reference, stretched(1, 1, 1), second=True)


@pytest.mark.slow
@pytest.mark.parametrize("at", [*GENERAL, stretched(2, 2, 1, 1)])
def test_svd_and_polar(at):
    def mapped(svd, diag, log):
        def f(m):
            u, s, vh = svd(m)
            return u @ diag(log(s) * s[0] * s[1] if len(s) == 2 else log(s) * sum(s)) @ vh

        return f

    def hencky(svd, log):
        return lambda m: sum(log(svd(m)[1]) ** 2) + sum(log(svd(m)[1])) ** 2

    check(mapped(svd, diag, ra.log), mapped(np.linalg.svd, np.diag, np.log), at)
    check(hencky(svd, ra.log), hencky(np.linalg.svd, np.log), at, second=True)
    for k in (0, 1):
        check(lambda m, k=k: polar(m)[k], lambda m, k=k: scipy.linalg.polar(m)[k], at, second=True)


@pytest.mark.slow
@pytest.mark.parametrize("at", [*SYMMETRIC, np.zeros((3, 3)), np.eye(9)])
def test_eigh(at):
    def ours(m):
        w, q = eigh(m + m.T)
        return q @ diag(ra.exp(w / 8)) @ q.T

    check(ours, lambda m: scipy.linalg.expm((m + m.T) / 8), at)


@pytest.mark.slow
def test_one_factorisation_after_another_in_a_loop():
    def relaxed(svd, diag):
        def f(m):
            while m[0, 0] > 1.5:
                u, s, vh = svd(m)
                m = u @ diag(s**0.5) @ vh
            return svd(m)[0] @ diag(svd(m)[1] ** 2) @ svd(m)[2]

        return f

    check(relaxed(svd, diag), relaxed(np.linalg.svd, np.diag), 4 * np.eye(2))


def rayleigh(m):
    q = eigh(m)[1]
    return (q @ diag(diag(q.T @ m @ q) ** 2) @ q.T)[0, 1]


def spectral_square(m):
    w, q = eigh(m)
    return (q @ diag(w * w) @ q.T)[0, 1] ** 2


@pytest.mark.parametrize(
    "derivative",
    [
        grad(lambda m: eigh(m)[1][0, 1]),
        grad(lambda m: svd(m)[0][0, 1]),
        lambda m: jvp(lambda m: eigh(m)[1], m, type(m)(1)),
        grad(rayleigh),
        hessian(lambda m: eigh(m)[0][0]),
        hessian(spectral_square),
    ],
)
def test_what_is_unknown_at_repeated_values_is_nan(derivative):
    assert np.isnan(np.array(derivative(matrix(np.eye(2))))).any()
    assert np.isfinite(np.array(derivative(matrix([[2, 0.5], [0.5, 1]])))).all()


def test_a_vector_whose_own_value_does_not_repeat():
    def projection(eigh, outer):
        return lambda m: outer(eigh(m)[1] @ last(m), eigh(m)[1] @ last(m))

    def last(m):
        return ra.Vec3d(0, 0, 1) if isinstance(m, Mat) else np.array([0, 0, 1])

    check(projection(eigh, ra.outer), projection(np.linalg.eigh, np.outer), SYMMETRIC[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["expm", "logm", "sqrtm"])
@pytest.mark.parametrize("at", [np.eye(2), np.diag([1.0, 16]), [[1, 3], [0, 4]], SYMMETRIC[1]])
def test_matrix_functions(name, at):
    at = np.array(at) / (4 if name == "expm" else 1)
    check(getattr(ra, name), getattr(scipy.linalg, name), at, second=True)


@pytest.mark.slow
@pytest.mark.parametrize("n", [3, 5, 7])
def test_elimination(n):
    at = np.eye(n)[::-1] + np.triu(weights(n), 1) / 9
    check(ra.inv, np.linalg.inv, at)
    check(lambda m: ra.solve(m, m.T), lambda m: np.linalg.solve(m, m.T), at)
    check(ra.det, np.linalg.det, at, second=True)
    at[:, 0] = 0
    check(ra.det, np.linalg.det, at, second=True)


def stretch_from_vectors(f):
    q = eigh(f.T @ f)[1]
    sizes = type(q.row(0))(*(ra.length(f @ q.T.row(k)) for k in range(len(q.row(0)))))
    return (q @ diag(sizes) @ q.T)[0, 1]


def shifted_rayleigh(m):
    q = eigh(m + type(m).identity())[1]
    return (q @ diag(diag(q.T @ m @ q)) @ q.T)[0, 1]


def after_another(m):
    u, s, vh = svd(m)
    return stretch_from_vectors(u @ diag(s * s) @ vh)


@pytest.mark.slow
@pytest.mark.parametrize("scalar", [Float32, Float64])
@pytest.mark.parametrize(
    ("f", "at"),
    [
        (stretch_from_vectors, np.eye(2)),
        (stretch_from_vectors, stretched(2, 2, 0.5)),
        (shifted_rayleigh, np.zeros((2, 2))),
        (after_another, np.eye(2)),
    ],
)
def test_values_from_the_vectors_and_another_matrix_give_nan(f, at, scalar):
    assert np.isnan(np.array(grad(f)(matrix(at, scalar)))).any()
    assert np.isnan(float(jvp(f, matrix(at, scalar), matrix(weights(len(at)), scalar))))


@pytest.mark.slow
@pytest.mark.parametrize("gap", [0, 1e-4])
def test_the_vectors_may_meet_a_matrix_that_is_very_sensitive(gap):
    def turned(x):
        f = x * 1e4
        w, q = eigh(f.T @ f)
        return (f @ q @ diag(ra.log(w)) @ q.T)[0, 1]

    def reference(f):
        return (f @ scipy.linalg.logm(f.T @ f))[0, 1]

    at = stretched(1, 1 + gap)
    found = np.array(grad(turned)(matrix(at / 1e4, Float32))) / 1e4
    assert_allclose(found, differences(reference, at), atol=1e-3)


@pytest.mark.slow
def test_rounding_in_single_precision_neither_hides_nor_feigns_a_use_of_the_gap(compute):
    def by_values(f):
        u, s, vh = svd(f)
        return (u @ diag(ra.log(s)) @ vh @ f.T)[0, 1]

    def by_vectors(f):
        u, _, vh = svd(f)
        return (u @ diag(ra.Vec3f(*(ra.length(f @ vh.row(k)) for k in range(3)))) @ vh)[0, 0]

    def derivatives(x, rest):
        return grad(lambda x: by_values(x @ rest))(x), grad(lambda x: by_vectors(x @ rest))(x)

    shapes = 0.01 * (np.eye(3) + 0.3 * np.random.default_rng(0).normal(size=(12, 3, 3)))
    values = [(1, 1 + gap, last) for gap in (0, 1e-6, 1e-4) for last in (1, 2)] * 2
    at = [stretched(*each) @ shape for each, shape in zip(values, shapes, strict=True)]
    right, unknown = compute(derivatives, (Mat3f,) * 2, (Mat3f, at), (Mat3f, np.linalg.inv(shapes)))
    assert np.isfinite(right).all()
    assert np.isnan(unknown).any(axis=(1, 2)).all()
