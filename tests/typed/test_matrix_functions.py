import numpy as np
import pytest
import scipy.linalg
from scipy.spatial.transform import Rotation
from support.devices import COMPILED

from relalg import (
    Float32,
    Float64,
    Mat,
    Mat2d,
    Mat2i,
    Mat3d,
    StagingError,
    SymMat,
    SymMat3d,
    Vec3d,
    expm,
    logm,
    sqrtm,
)

DTYPES = {Float32: np.float32, Float64: np.float64}
SMALL = [(3, Float32), (2, Float64)]
SIZES = [*SMALL, (1, Float32), (2, Float32), (3, Float64), (4, Float32), (9, Float64)]
each_size = pytest.mark.parametrize(("n", "scalar"), SIZES)


def transposed(a):
    return a.swapaxes(-1, -2)


def with_spectra(values, dtype):
    n = values.shape[1]
    q = np.linalg.qr(np.random.default_rng(n).normal(size=(len(values), n, n)))[0]
    a = (q * values[:, None] @ transposed(q)).astype(dtype)
    return np.tril(a) + transposed(np.tril(a, -1))


def spectral(function, a):
    values, vectors = np.linalg.eigh(a.astype(float))
    return vectors * function(values)[:, None] @ transposed(vectors)


def definite(n, dtype, count):
    """At rest, near it, on both sides of the series' radius, repeated, and at far scales."""
    rng = np.random.default_rng(0)
    found = [np.exp(rng.uniform(-s, s, (count, n))) for s in (0, 1e-3, 0.1, 0.5, 0.8, 2)]
    found.append(np.where(np.arange(n) == 0, rng.uniform(0.1, 8, (count, 1)), 1))
    found += [found[k] * scale for k in (2, 5) for scale in (1e-25, 1e25)]
    return with_spectra(np.concatenate(found), dtype)


def check(actual, expected, roundings, floor=0):
    """Each matrix is right to so many roundings of its largest entry."""
    size = np.maximum(np.abs(expected).max((1, 2)), floor)
    error = np.abs(actual - expected).max((1, 2))
    np.testing.assert_array_less(error, roundings * np.finfo(actual.dtype).eps * size + 1e-300)


def reference(function, a):
    return np.array([function(m) for m in a.astype(float)])


def check_definite(compute, n, scalar, count):
    a, sym, mat = definite(n, DTYPES[scalar], count), SymMat[n, scalar], Mat[n, n, scalar]
    found = compute(
        lambda s, m: (logm(s).matrix(), logm(m), sqrtm(s).matrix(), sqrtm(m)),
        (mat,) * 4,
        (sym, a),
        (mat, a),
    )
    for logarithm in found[:2]:
        check(logarithm, spectral(np.log, a), 30 * n, floor=1)
    for root in found[2:]:
        check(root, spectral(np.sqrt, a), 10 * n)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "scalar"), SMALL)
def test_definite_matrices(compute, n, scalar):
    check_definite(compute, n, scalar, 1)


@pytest.mark.slow
@pytest.mark.devices("cpu")
@each_size
def test_many_definite_matrices(compute, n, scalar):
    check_definite(compute, n, scalar, 100)


@pytest.mark.sampled
@pytest.mark.parametrize("scalar", DTYPES)
def test_a_tiny_strain_keeps_its_relative_accuracy(compute, scalar):
    rng, dtype = np.random.default_rng(1), DTYPES[scalar]
    strain = rng.normal(size=(4, 3, 3)) * np.array([1e-2, 1e-4, 1e-6, 0])[:, None, None]
    a = (np.eye(3) + (strain + transposed(strain))).astype(dtype)
    found = compute(logm, SymMat[3, scalar], (SymMat[3, scalar], a))
    check(SymMat.unpack(found), spectral(np.log1p, a.astype(float) - np.eye(3)), 16)


@pytest.mark.slow
@pytest.mark.devices(*COMPILED)
@each_size
def test_unsymmetric_matrices(compute, device, n, scalar):
    if device == "wgpu" and scalar is Float64:  # a software adapter limits a thread's turns
        n = min(n, 5)
    rng, mat = np.random.default_rng(2), Mat[n, n, scalar]
    x = rng.normal(size=(60, n, n)) * np.geomspace(1e-3, 0.8, 60)[:, None, None] / np.sqrt(n)
    skew = x - transposed(x)
    shear = np.eye(n) + np.eye(n, k=1) * np.array([0.1, 1, 3])[:, None, None]
    a = np.concatenate([reference(scipy.linalg.expm, m) for m in (x, skew * 0.7)] + [shear])
    a = np.concatenate([a, a[::7] * 1e-20, a[::7] * 1e20]).astype(DTYPES[scalar])
    logarithm, root = compute(lambda m: (logm(m), sqrtm(m)), (mat, mat), (mat, a))
    size = np.abs(a).max((1, 2), keepdims=True).astype(float)
    expected = reference(scipy.linalg.logm, a / size) + np.log(size) * np.eye(n)
    check(logarithm, expected, 30 * n, floor=1)
    check(root, reference(scipy.linalg.sqrtm, a / size) * np.sqrt(size), 20 * n)


@pytest.mark.slow
@pytest.mark.devices("cpu")
@pytest.mark.parametrize("scalar", DTYPES)
def test_any_matrix_is_answered_rightly_or_with_nan(compute, scalar):
    rng, mat, dtype = np.random.default_rng(3), Mat[3, 3, scalar], DTYPES[scalar]
    a = np.concatenate([rng.normal(size=(1500, 3, 3)), rng.integers(-1, 3, (1500, 3, 3))])
    a = a.astype(dtype)
    logarithm, root = compute(lambda m: (logm(m), sqrtm(m)), (mat, mat), (mat, a))
    values = np.linalg.eigvals(a.astype(float))
    is_clear = ((np.abs(np.angle(values)) < 3) & (np.abs(values) > 0.05)).all(1)
    has_none = (((values.imag == 0) & (values.real < -1e-3)).sum(1) % 2).astype(bool)
    for found in logarithm, root:
        is_nan = np.isnan(found).all((1, 2))
        assert (is_nan | np.isfinite(found).all((1, 2))).all()
        assert is_nan[has_none].all()
        assert not is_nan[is_clear].any()
    check(logarithm[is_clear], reference(scipy.linalg.logm, a[is_clear]), 1000)
    for found, undo in (logarithm, scipy.linalg.expm), (root, lambda m: m @ m):
        given = np.isfinite(found[:, 0, 0])
        check(reference(undo, found[given]).astype(dtype), a[given], 5000, floor=1)


@pytest.mark.slow
@pytest.mark.devices("cpu")
@pytest.mark.parametrize("scalar", DTYPES)
def test_the_logarithm_of_a_rotation_is_its_rotation_vector(compute, scalar):
    angles = np.concatenate([np.geomspace(1e-6, 3, 40), np.pi - np.geomspace(0.1, 1e-2, 10)])
    axes = Rotation.random(len(angles), 0).apply([1, 0, 0])
    a, mat = Rotation.from_rotvec(axes * angles[:, None]).as_matrix(), Mat[3, 3, scalar]
    expected = np.cross(np.eye(3), (axes * angles[:, None])[:, None])
    check(compute(logm, mat, (mat, a)), expected, 40 / (np.pi - angles), floor=1)


def check_exponentials(compute, n, scalar, count):
    rng, mat = np.random.default_rng(4), Mat[n, n, scalar]
    scales = np.repeat([0, 1e-6, 0.1, 1, 5], count)[:, None, None] / np.sqrt(n)
    x = rng.normal(size=(len(scales), n, n)) * scales
    a = np.concatenate([x, x - 30 * np.eye(n), x - transposed(x)]).astype(DTYPES[scalar])
    s = a / 2 + transposed(a) / 2
    found = compute(
        lambda m, s: (expm(m), expm(s).matrix()), (mat, mat), (mat, a), (SymMat[n, scalar], s)
    )
    roundings = 10 * (1 + np.linalg.norm(a, axis=(1, 2)))
    decay = np.trace(a.astype(float), 0, 1, 2)[:, None, None] / n
    expected = reference(scipy.linalg.expm, a - decay * np.eye(n)) * np.exp(decay)
    check(found[0], expected, roundings * (30 if scalar is Float64 else 1))  # SciPy's own error
    check(found[1], spectral(np.exp, s), roundings)


@pytest.mark.sampled
@pytest.mark.parametrize(("n", "scalar"), SMALL)
def test_exponentials(compute, n, scalar):
    check_exponentials(compute, n, scalar, 1)


@pytest.mark.slow
@pytest.mark.devices("cpu")
@each_size
def test_many_exponentials(compute, n, scalar):
    check_exponentials(compute, n, scalar, 40)


def test_a_large_entry_does_not_spoil_the_small_ones():
    expected = [[np.e, 1e8 * np.sinh(1)], [0, 1 / np.e]]
    np.testing.assert_allclose(expm(Mat2d([1, 1e8], [0, -1])), expected, 1e-14)
    stiff = expm(Mat2d([-200, 0], [0, 1e-3]))
    np.testing.assert_allclose(stiff, np.diag(np.exp([-200, 1e-3])), 1e-13)


@pytest.mark.slow
def test_what_has_no_real_answer_is_nan_throughout(compute):
    mat = Mat[2, 2, Float32]
    a = [np.diag([1, -1]), -np.eye(2), [[1, 2], [3, 4]], [[0, 1], [0, 0]], [[1, np.nan], [0, 1]]]
    a += [np.diag([1, np.inf])]
    *found, exponential = compute(lambda m: (logm(m), sqrtm(m), expm(m)), (mat,) * 3, (mat, a))
    assert np.isnan(found).all()
    assert np.isnan(exponential[-2:]).all()


def test_a_semidefinite_matrix_has_a_root_but_no_logarithm():
    v = np.array([0.1, 0.2, 0.3])
    root = sqrtm(SymMat3d.outer(Vec3d(v)))
    np.testing.assert_allclose(root, np.outer(v, v) / np.linalg.norm(v), 0, 1e-8)
    assert sqrtm(Mat3d(0)) == Mat3d(0)
    assert np.isnan(np.asarray(logm(SymMat3d(1, 1, 0, 0, 0, 0)))).all()


def test_a_shear_is_not_symmetrised():
    np.testing.assert_allclose(logm(Mat2d([1, 1e-9], [0, 1])), [[0, 1e-9], [0, 0]], 1e-14)
    np.testing.assert_allclose(sqrtm(Mat2d([4, 5], [0, 9])), [[2, 1], [0, 3]], 1e-14)


@pytest.mark.parametrize("function", [expm, logm, sqrtm])
def test_other_values_are_refused(function):
    with pytest.raises(StagingError, match=f"{function.__name__} needs a square matrix"):
        function(Mat[2, 3, Float32](0))
    with pytest.raises(StagingError, match=f"{function.__name__} needs floats"):
        function(Mat2i(0))
