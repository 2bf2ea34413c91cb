import numpy as np
import pytest
from support.devices import COMPILED

from relalg import (
    Field,
    Float32,
    Float64,
    Mat,
    Mat2f,
    Mat2i,
    Mat3d,
    Relation,
    StagingError,
    Vec,
    Vec3d,
    eigh,
    kernel,
    polar,
    svd,
)

DTYPES = {Float32: np.float32, Float64: np.float64}
SIZES = [(1, Float32), (2, Float32), (2, Float64), (3, Float32), (3, Float64), (6, Float64)]


def transposed(a):
    return a.swapaxes(-1, -2)


def awkward(n, dtype, count):
    """Special matrices, and `count` random ones of each awkward spectrum and scale."""
    rng, eye, limits = np.random.default_rng(n), np.eye(n), np.finfo(dtype)
    mirror, quarter = np.diag([*np.ones(n - 1), -1]), np.roll(eye, 1, 0)
    quarter[0] *= -1
    found = [0 * eye, eye, -eye, 2 * eye, mirror, quarter, np.ones((n, n)), np.eye(n, k=-1)]
    steps = np.arange(n)
    spectra = [steps == 0, steps > 0, np.ones(n), 1 + (steps == 0), 1 + steps * limits.eps * 8]
    for _ in range(count):
        u, v = np.linalg.qr(rng.normal(size=(2, n, n)))[0]
        found += [u * s @ v for s in (*spectra, 1e-5**steps)] + [u * s @ u.T for s in spectra]
        scales = (1, limits.max / 8, limits.tiny * 4, limits.max**0.6, limits.tiny**0.6)
        found += [rng.uniform(-1, 1, (n, n)) * float(scale) for scale in scales]
    return np.array(found).astype(dtype)


def checker(a):
    """Compares with a few roundings' tolerance: plainly, or relative to each matrix's size."""
    size = np.abs(a).max((1, 2), keepdims=True).astype(float)
    size[size == 0] = 1

    def check(actual, expected):
        expected = np.broadcast_to(expected, actual.shape)
        np.testing.assert_allclose(
            actual, expected, 0, 20 * len(a[0]) * np.finfo(a.dtype).eps, False
        )

    return size, check


def check_svd(a, u, s, vh):
    size, check = checker(a)
    assert (s >= 0).all()
    assert (np.diff(s) <= 0).all()
    check(s / size[:, 0], np.linalg.svd(a / size, compute_uv=False))
    check(u * (s[:, None] / size) @ vh, a / size)
    check(u @ transposed(u), np.eye(a.shape[1]))
    check(vh @ transposed(vh), np.eye(a.shape[1]))


def check_polar(a, r, s):
    size, check = checker(a)
    check(r @ (s / size), a / size)
    check(r @ transposed(r), np.eye(a.shape[1]))
    assert (np.linalg.det(r) > 0).all()
    assert (s == transposed(s)).all()
    values = np.linalg.svd(a / size, compute_uv=False)
    values[:, -1] *= np.linalg.slogdet(a / size)[0]
    check(np.linalg.eigvalsh(s / size)[:, ::-1], values)


def check_eigh(a, w, v):
    a = np.tril(a) + transposed(np.tril(a, -1))
    size, check = checker(a)
    assert (np.diff(w) >= 0).all()
    check(w / size[:, 0], np.linalg.eigvalsh(a / size))
    check(v * (w[:, None] / size) @ transposed(v), a / size)
    check(v @ transposed(v), np.eye(a.shape[1]))


def factor(m):
    return *svd(m), *polar(m), *eigh(m)


def types(n, scalar):
    mat, vec = Mat[n, n, scalar], Vec[n, scalar]
    return mat, vec, mat, mat, mat, vec, mat


def check_all(a, found):
    check_svd(a, *found[:3])
    check_polar(a, *found[3:5])
    check_eigh(a, *found[5:])


@pytest.mark.sampled
@pytest.mark.parametrize(("n", "scalar"), SIZES[:4])
def test_factors_rebuild_awkward_matrices(compute, n, scalar):
    a = awkward(n, DTYPES[scalar], 1)
    check_all(a, compute(factor, types(n, scalar), (Mat[n, n, scalar], a)))


@pytest.mark.sampled
@pytest.mark.devices(*COMPILED)
@pytest.mark.parametrize(("n", "scalar"), SIZES)
def test_thousands_of_awkward_matrices(compute, n, scalar):
    a = awkward(n, DTYPES[scalar], 300)
    small = np.random.default_rng(0).integers(-1, 2, (3000, n, n)).astype(a.dtype)
    a = np.concatenate([a, small])
    check_all(a, compute(factor, types(n, scalar), (Mat[n, n, scalar], a)))


def test_a_diagonal_is_exact():
    _, s, _ = svd(Mat3d([1e-200, 0, 0], [0, -3, 0], [0, 0, 0.1]))
    assert s == Vec3d(3, 0.1, 1e-200)


def test_polar_leaves_an_inversion_in_the_least_stretch():
    r, s = polar(Mat2f([3, 0], [0, -1]))
    assert (r, s) == (Mat2f.identity(), Mat2f([3, 0], [0, -1]))


@pytest.mark.parametrize("n", [2, 3])
def test_input_that_is_not_finite_gives_nan(compute, n):
    a = np.ones((2, n, n))
    a[:, 1, 0] = np.nan, np.inf
    for found in compute(factor, types(n, Float32), (Mat[n, n, Float32], a)):
        assert np.isnan(found).all()


def test_factors_work_under_branches_and_loops(store):
    class Cases(Relation):
        m: Field["Cases", Mat3d]
        total: Field["Cases", Float64]

    @kernel
    def add_norms(c):
        for i in range(100):
            if i % 40 == 0 and c.m[0, 0] > 0:
                c.total += svd(c.m * i)[1].x + svd(Mat3d(1))[1].x

    a = np.random.default_rng(0).normal(size=(9, 3, 3))
    cases = store.add(Cases, 9)
    store[Cases.m] = a
    add_norms(cases)
    expected = (120 * np.linalg.norm(a, 2, (1, 2)) + 9) * (a[:, 0, 0] > 0)
    np.testing.assert_allclose(store[Cases.total], expected, 1e-13)


@pytest.mark.parametrize("function", [svd, polar, eigh])
def test_factors_need_square_matrices_of_floats(function):
    with pytest.raises(StagingError, match="needs floats"):
        function(Mat2i(1))
    with pytest.raises(StagingError, match="square"):
        function(Mat[2, 3, Float32](1))
