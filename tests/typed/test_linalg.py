import numpy as np
import pytest

from relalg import Float32, Float64, Int32, Mat, Mat2i, StagingError, Vec3f, det, inv


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("n", "scalar"),
    [(1, Float32), (2, Float64), (3, Float32), (4, Float64), (5, Float32), (8, Float64)],
)
def test_det_and_inv_match_numpy(compute, n, scalar):
    rng, kind = np.random.default_rng(n), Mat[n, n, scalar]
    shuffled = [rng.permutation(np.eye(n)) for _ in range(4)]
    a = 4 * np.array(shuffled) + np.reshape([0, 1e-20, 0.5, 1], (4, 1, 1)) * rng.random((4, n, n))
    d, b = compute(lambda m: (det(m), inv(m)), (scalar, kind), (kind, a))
    tolerance = 20 * np.finfo(d.dtype).eps
    np.testing.assert_allclose(d, np.linalg.det(a), tolerance)
    np.testing.assert_allclose(b, np.linalg.inv(a), 0, tolerance)


@pytest.mark.parametrize("n", [3, 5, 7])
def test_singular_matrices(compute, n):
    kind = Mat[n, n, Float64]
    a = [np.zeros((n, n)), np.ones((n, n)), np.diag(np.arange(n))]
    d, b = compute(lambda m: (det(m), inv(m)), (Float64, kind), (kind, a))
    assert d.tolist() == [0, 0, 0]
    assert not np.isfinite(b).all((1, 2)).any()


@pytest.mark.parametrize("n", [2, 5, 6, 7])
def test_an_integer_determinant_is_exact(compute, n):
    a = np.random.default_rng(n).integers(-20, 20, (3, n, n)) // (1 + n // 7)
    found = compute(det, Int32, (Mat[n, n, Int32], a))
    assert found.tolist() == np.rint(np.linalg.det(a)).tolist()


def test_wrong_arguments_are_refused():
    with pytest.raises(StagingError, match="inv needs floats"):
        inv(Mat2i(1))
    with pytest.raises(StagingError, match="det needs a square matrix"):
        det(Vec3f(1))
