import numpy as np
import pytest

from relalg import (
    Float32,
    Float64,
    Int32,
    Mat,
    Mat2i,
    Mat3d,
    Mat3f,
    StagingError,
    Vec,
    Vec2f,
    Vec3f,
    ddot,
    det,
    diag,
    inv,
    norm,
    solve,
)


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


@pytest.mark.parametrize(
    ("n", "k", "scalar"),
    [(1, 1, Float32), (2, 3, Float32), (3, 40, Float64), (4, 2, Float32), (9, 2, Float64)],
)
def test_solve_pivots_and_matches_numpy(compute, n, k, scalar):
    rng, kinds = np.random.default_rng(n), (Vec[n, scalar], Mat[n, k, scalar])
    shifted = [np.roll(np.eye(n), shift, 0) for shift in (1, -1, 2, 0)]
    a = 4 * np.array(shifted) + np.reshape([0, 1e-20, 0.5, 1], (4, 1, 1)) * rng.random((4, n, n))
    v, b = rng.random((4, n)), rng.random((4, n, k))
    inputs = (Mat[n, n, scalar], a), *zip(kinds, (v, b), strict=True)
    x, y = compute(lambda m, v, b: (solve(m, v), solve(m, b)), kinds, *inputs)
    tolerance = 20 * np.finfo(x.dtype).eps
    np.testing.assert_allclose(x, np.linalg.solve(a, v[..., None])[..., 0], 0, tolerance)
    np.testing.assert_allclose(y, np.linalg.solve(a, b), 0, tolerance)


@pytest.mark.parametrize("n", [3, 8])
def test_solve_with_a_constant_or_singular_matrix(compute, n):
    rng, line, square = np.random.default_rng(n), Vec[n, Float64], Mat[n, n, Float64]
    a, v = rng.random((n, n)) + np.eye(n), rng.random((2, n))
    x, y = compute(lambda v: (solve(square(a), v), solve(square(1), v)), (line, line), (line, v))
    np.testing.assert_allclose(x, np.linalg.solve(a, v.T).T, 0, 1e-13)
    assert not np.isfinite(y).all(1).any()


@pytest.mark.parametrize(("n", "k"), [(3, 2), (20, 15)])
def test_products_norms_and_diagonals(compute, n, k):
    def results(v, a, b, m):
        return v @ a, v @ m @ v, ddot(a, b), norm(a), norm(v), diag(v), diag(m)

    line, wide, square = Vec[n, Float32], Mat[n, k, Float32], Mat[n, n, Float32]
    rng, kinds = np.random.default_rng(n), (line, wide, wide, square)
    v, a, b, m = data = [rng.integers(-9, 9, (3, *kind.__shape__())) for kind in kinds]
    found = compute(
        results, (Vec[k, Float32], *[Float32] * 4, square, line), *zip(kinds, data, strict=True)
    )
    expected = [np.einsum("ri,rij->rj", v, a), np.einsum("ri,rij,rj->r", v, m, v)]
    expected += [(a * b).sum((1, 2)), np.linalg.norm(a, axis=(1, 2)), np.linalg.norm(v, axis=1)]
    expected += [list(map(np.diag, v)), list(map(np.diag, m))]
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, 1e-6)


def test_an_empty_sum_adds_to_a_matrix():
    m = Mat3f(np.arange(9).reshape(3, 3))
    assert m + sum([]) == m - sum([]) == -(sum([]) - m) == m


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: solve(Mat3f(1), Vec2f(1)), "needs a vector of 3"),
        (lambda: solve(Mat3d(1), Vec3f(1)), "do not mix"),
        (lambda: solve(Mat2i(1), Mat2i(1)), "solve needs floats"),
        (lambda: solve(Mat3f(1)[:2, :], Vec2f(1)), "solve needs a square matrix"),
        (lambda: diag(Mat3f(1)[:2, :]), "diag needs a vector or a square matrix"),
        (lambda: ddot(Mat3f(1), Vec3f(1)), "ddot needs matrices"),
        (lambda: ddot(Mat3f(1), Mat3d(1)), "do not mix"),
        (lambda: norm(Mat2i(1)), "norm needs floats"),
        (lambda: norm(1.0), "norm needs a matrix or a vector"),
        (lambda: Vec2f(1) @ Mat3f(1), "the sizes of Vec2f @ Mat3f do not match"),
        (lambda: Vec3f(1) @ Mat3d(1), "Vec3f and Mat3d do not mix"),
        (lambda: Vec3f(1) @ Vec2f(1), "do not mix"),
        (lambda: Vec3f(1) @ 2, "To scale, use"),
        (lambda: 1 - Mat3f(1), "cannot be added"),
    ],
)
def test_mismatched_operands_are_refused(mistake, message):
    with pytest.raises(StagingError, match=message):
        mistake()
