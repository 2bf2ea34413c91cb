import numpy as np
import pytest

from relalg import (
    Array,
    DataError,
    Field,
    Float32,
    Float64,
    Global,
    Int32,
    KernelError,
    Mat,
    Mat2f,
    Mat3f,
    Quatf,
    Relation,
    StagingError,
    Store,
    Struct,
    SymMat,
    SymMat2f,
    SymMat3,
    SymMat3d,
    SymMat3f,
    Transformf,
    Vec,
    Vec3f,
    ddot,
    det,
    diag,
    eigh,
    inv,
    isfinite,
    kernel,
    norm,
    solve,
    trace,
)

FULL = np.array([[1, 4, 6], [4, 2, 5], [6, 5, 3]])
PACKED = [1, 2, 3, 4, 5, 6]
SIZES = [
    (3, Float32),
    (1, Float64),
    (2, Float64),
    pytest.param(12, Float64, marks=pytest.mark.slow),
]


class Cells(Relation):
    stress: Field["Cells", SymMat3f]
    turn: Field["Cells", Quatf]
    pose: Field["Cells", Transformf]


def transposed(a):
    return a.swapaxes(-1, -2)


def symmetric(n, count=3):
    a = np.random.default_rng(n).normal(size=(count, n, n))
    return a + transposed(a) + 3 * n * np.eye(n)


def check(found, expected):
    for actual, wanted in zip(found, expected, strict=True):
        noise = 50 * np.finfo(actual.dtype).eps * np.abs(wanted).max()
        np.testing.assert_allclose(actual, wanted, 0, noise)


@pytest.mark.smoke
@pytest.mark.parametrize(("n", "scalar"), SIZES)
def test_arithmetic_agrees_with_numpy(compute, n, scalar):
    sym, mat, vec, wide = SymMat[n, scalar], Mat[n, n, scalar], Vec[n, scalar], Mat[2, n, scalar]
    rng, s = np.random.default_rng(0), symmetric(n)
    m, v, w = (rng.normal(size=(3, *shape)) for shape in [(n, n), (n,), (2, n)])

    def results(s, m, v, w):
        mixed = 2 * s - SymMat.from_matrix(m) / 4 + SymMat.outer(v) - sym.identity() * v[0]
        return mixed, s.congruence(w), s.matrix(), s @ v, v @ s, s @ m, w @ s, s @ s

    kinds = sym, SymMat[2, scalar], mat, vec, vec, mat, wide, mat
    found = compute(results, kinds, (sym, s), (mat, m), (vec, v), (wide, w))
    mixed = 2 * s - (m + transposed(m)) / 8 + v[:, None] * v[..., None] - np.eye(n) * v[:, :1, None]
    check(map(SymMat.unpack, found[:2]), [mixed, w @ s @ transposed(w)])
    sv = (s @ v[..., None])[..., 0]
    check(found[2:], [s, sv, sv, s @ m, w @ s, s @ s])


@pytest.mark.sampled
@pytest.mark.parametrize(("n", "scalar"), SIZES)
def test_linear_algebra_agrees_with_numpy(compute, n, scalar):
    sym, s = SymMat[n, scalar], symmetric(n)
    found = compute(
        lambda s: (inv(s), trace(s), det(s), eigh(s)[0], scalar(isfinite(s))),
        (sym, scalar, scalar, Vec[n, scalar], scalar),
        (sym, s),
    )
    found[0] = SymMat.unpack(found[0])
    check(
        found, [np.linalg.inv(s), np.trace(s, 0, 1, 2), np.linalg.det(s), np.linalg.eigvalsh(s), 1]
    )


@pytest.mark.sampled
@pytest.mark.parametrize(("n", "scalar"), SIZES)
def test_frobenius_products_count_both_triangles(compute, n, scalar):
    s, m, vec = symmetric(n), np.tri(n), Vec[n, scalar]
    found = compute(
        lambda s, m: (ddot(s, s), ddot(m, s), norm(s), solve(s, diag(s))),
        (scalar, scalar, scalar, vec),
        (SymMat[n, scalar], s),
        (Mat[n, n, scalar], [m] * 3),
    )
    squares, x = (s * s).sum((1, 2)), np.linalg.solve(s, s.diagonal(0, 1, 2)[..., None])
    check(found, [squares, (m * s).sum((1, 2)), np.sqrt(squares), x[..., 0]])


@pytest.mark.parametrize("n", [2, 3, 12])
def test_computed_indices_reach_one_entry_either_way_round(store, n):
    class Pairs(Relation):
        pass

    sym = SymMat[n, Float32]
    at, own, read = Field(Pairs, Vec[2, Int32]), Field(Pairs, sym), Field(Pairs, Float32)
    counts = Global(sym)

    @kernel
    def visit(p):
        i, j = at[p]
        read[p] = own[p][i, j]
        own[p][j, i] = -1
        own[p][1, 0] += 100
        counts.value[i, j] += 1

    pairs, (i, j) = store.add(Pairs, n * n), np.indices((n, n)).reshape(2, -1)
    s = np.round(symmetric(n, n * n))
    store[at], store[own] = np.column_stack([i, j - n]), s
    visit(pairs)
    rows = np.arange(n * n)
    assert (store[read] == s[rows, i, j]).all()
    s[rows, i, j] = s[rows, j, i] = -1
    s[:, [0, 1], [1, 0]] += 100
    assert (SymMat.unpack(store[own]) == s).all()
    assert (SymMat.unpack(store[counts]) == 2 - np.eye(n)).all()
    store[at] = [0, n]
    with pytest.raises(KernelError, match=f"out of range for length {n}"):
        visit(pairs)


def test_a_scatter_and_a_sum_add_each_entry_once(store):
    class Bonds(Relation):
        cell: Field["Bonds", Cells]
        arm: Field["Bonds", Vec3f]

    @kernel
    def spread(b, start: SymMat3f):
        total = 0
        for _ in range(Int32(b.arm.x)):
            total += SymMat.outer(b.arm)
        b.cell.stress += total + start

    store.add(Cells, 2)
    bonds = store.add(Bonds, 3)
    store[Bonds.cell], store[Bonds.arm] = [0, 1, 0], [[1, 2, 3], [0, 1, 1], [2, 0, 1]]
    spread(bonds, FULL)
    first = np.outer([1, 2, 3], [1, 2, 3]) + 2 * np.outer([2, 0, 1], [2, 0, 1]) + 2 * FULL
    assert (SymMat.unpack(store[Cells.stress]) == [first, FULL]).all()


@pytest.mark.parametrize("rows", [3, 6])
def test_a_field_takes_packed_or_full_matrices_and_gives_packed_ones(rows):
    store, value, one = Store("python"), SymMat3f(*PACKED), Global(SymMat3f)
    store.add(Cells, rows)
    for data in PACKED, FULL, value, [PACKED] * rows, [FULL] * rows, [value] * rows:
        store[Cells.stress] = 0
        store[Cells.stress] = data
        assert store[Cells.stress].tolist() == [PACKED] * rows
    for data in PACKED, FULL, value, FULL + np.tri(3) * 1e-12:
        store[one] = 0
        store[one] = data
        assert store[one].tolist() == PACKED
    with pytest.raises(DataError, match="has one that is not"):
        store[Cells.stress] = np.tri(3)
    with pytest.raises(DataError, match=r"Cells\.stress"):
        store[Cells.stress] = np.eye(2)
    assert store[Cells.stress].tolist() == [PACKED] * rows


def test_nested_matrices_load_in_full():
    class State(Struct):
        stress: SymMat3f
        age: Int32

    store, state, history = Store("python"), Field(Cells, State), Field(Cells, Array[2, SymMat3f])
    store.add(Cells, 2)
    for data in {"stress": FULL, "age": 1}, [(FULL, 1)] * 2:
        store[state] = data
        assert store[state]["stress"].tolist() == [PACKED] * 2
    store[history] = [FULL, 0 * FULL]
    assert store[history].tolist() == [[PACKED, [0] * 6]] * 2


def test_values_on_the_host():
    s = SymMat3[Float32](*PACKED)
    assert (np.asarray(s) == FULL).all()
    assert s == SymMat.from_matrix(Mat3f(FULL)) == SymMat(*map(Float32, PACKED)) != -s
    assert s == s.T == SymMat3f(np.array(PACKED))
    assert s[0, 2] == s[-1, 0] == 6
    assert repr(SymMat2f.identity().astype(Float64)) == "SymMat2d(1.0, 1.0, 0.0)"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s: SymMat3f(1, 2, 3), "one number, or 6"),
        (lambda s: SymMat3f(Mat3f(1)), "use from_matrix"),
        (lambda s: SymMat3f.from_matrix(Mat2f(1)), "needs a 3 x 3 matrix"),
        (lambda s: s + Mat3f(1), r"Its matrix\(\) is a Mat"),
        (lambda s: s + SymMat3d(1), "astype"),
        (Mat3f, r"call its matrix\(\)"),
        (lambda s: SymMat3f(FULL), "one number, or 6"),
        (lambda s: s * s, "For a product use @"),
        (lambda s: s @ Mat2f(1), "do not match"),
        (lambda s: s[0], r"as m\[i, j\]"),
        (lambda s: s[:2, 0], r"slice its matrix\(\)"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises(StagingError, match=message):
        mistake(SymMat3f(1))
