from __future__ import annotations

import re

import numpy as np
import pytest
import scipy.sparse as sparse
from scipy.sparse.linalg import cg, spsolve
from support.devices import COMPILED, DEVICES, waiting_store

from relalg import (
    DataError,
    Field,
    Float32,
    Float64,
    Global,
    Graph,
    Grid2,
    Int32,
    Int64,
    KernelError,
    Mat2d,
    Query,
    Relation,
    Row,
    SchemaError,
    Vec2d,
    Vec3f,
    export,
    index,
    kernel,
)
from relalg.solvers import PrecisionWarning, conjugate_gradients, jacobi

pytestmark = pytest.mark.devices(*COMPILED)


class Nodes(Relation):
    entries: Query[Nodes, Entries] = Query(lambda e: e.row)


class Entries(Relation):
    row: Field[Entries, Row[Nodes]]
    column: Field[Entries, Row[Nodes]]


class System:
    """A random symmetric, diagonally dominant matrix, whose rows differ widely in scale."""

    def __init__(self, device, kind=Float64, real=Float64, size=60):
        self.random = np.random.default_rng(1)
        links = sparse.random(size, size, 4 / size, random_state=1)
        links = links + links.T
        own = 1.3 * np.ravel(links.sum(axis=1)) + 10 ** self.random.uniform(-1, 1.5, size)
        self.matrix = (sparse.diags(own) - links).tocsr()
        self.store = store = waiting_store(device, threads=1)
        self.nodes, entries = store.add(Nodes, size), self.matrix.tocoo()
        self.entries = store.add(Entries, entries.nnz)
        self.x, self.b = Field(Nodes, kind), Field(Nodes, kind)
        self.diagonal, self.value = Field(Nodes, real), Field(Entries, real)
        store[Entries.row], store[Entries.column] = entries.row, entries.col
        store[self.value], store[self.diagonal] = entries.data, self.matrix.diagonal()
        store[self.b] = self.random.normal(size=store[self.b].shape)

    def multiply(self, rows, u, v):
        gather(rows, self.value, u, v)

    def solver(self, method, rows=None, **options):
        if method is jacobi:
            options.setdefault("diagonal", self.diagonal)
        rows = self.nodes if rows is None else rows
        return method(self.store, rows, self.multiply, self.x, self.b, **options)

    def error(self):
        exact = spsolve(self.matrix, self.store[self.b].astype(float))
        return np.linalg.norm(self.store[self.x] - exact) / np.linalg.norm(exact)


@kernel
def gather(n: Row[Nodes], value, u, v):
    for e in n.entries:
        v[n] += value[e] * u[e.column]


@kernel
def scatter(e: Row[Entries], value, u, v):
    v[e.row] += value[e] * u[e.column]


both = pytest.mark.parametrize("method", [jacobi, conjugate_gradients])


@pytest.mark.sampled
@both
@pytest.mark.devices(*DEVICES)
@pytest.mark.parametrize(("kind", "real"), [(Float32, Float32), (Vec3f, Float32), (Vec2d, Float64)])
def test_the_answer_is_scipys(method, kind, real, device):
    system = System(device, kind, real, 8 if device == "python" else 60)
    solver = system.solver(method)
    solver.run()
    assert system.store[solver.converged]
    assert system.error() < (2e-4 if real is Float32 else 1e-8)


@pytest.mark.smoke
@pytest.mark.parametrize("how", ["plain", "diagonal", "function"])
def test_each_iterate_is_scipys(how, device):
    system = System(device)

    @kernel
    def divide(n: Row[Nodes], u, v):
        v[n] = u[n] / system.diagonal[n]

    options = {"diagonal": {"diagonal": system.diagonal}, "function": {"precondition": divide}}
    solver = system.solver(conjugate_gradients, limit=5, strict=False, **options.get(how, {}))
    store, inverse = system.store, sparse.diags(1 / system.matrix.diagonal())
    store[system.x] = guess = system.random.normal(size=60)
    b = store[system.b]
    expected, _ = cg(system.matrix, b, guess, maxiter=5, M=None if how == "plain" else inverse)
    solver.run()
    np.testing.assert_allclose(store[system.x], expected, rtol=1e-9)
    assert (store[solver.iterations], store[solver.converged]) == (5, False)
    residual = np.linalg.norm(b - system.matrix @ expected) / np.linalg.norm(b)
    assert store[solver.residual] == pytest.approx(residual)


def test_jacobi_makes_weighted_sweeps(device):
    system, x = System(device), np.zeros(60)
    system.solver(jacobi, weight=0.7, tolerance=0, limit=4, strict=False).run()
    for _ in range(4):
        x += 0.7 * (system.store[system.b] - system.matrix @ x) / system.matrix.diagonal()
    np.testing.assert_allclose(system.store[system.x], x)


@both
def test_right_sides_that_are_zero_tiny_or_not_numbers(method, device):
    system = System(device)
    store, solver, b = system.store, system.solver(method), system.store[system.b]
    store[system.b], store[system.x] = 0, 3
    solver.run()
    assert not store[system.x].any()
    assert (store[solver.iterations], store[solver.residual]) == (0, 0)
    for bad in (np.nan, np.inf, 1e-200):
        store[system.b] = bad
        with pytest.raises(KernelError, match="after 0 iterations"):
            solver.run()
    store[system.b] = b * 1e-100
    solver.run()
    assert system.error() < 1e-8
    solver.run()
    assert store[solver.iterations] == 0


@both
def test_a_solver_that_runs_out_says_so(method, device):
    with pytest.raises(KernelError, match=f"{method.__name__} on .* after 2 iterations"):
        System(device).solver(method, limit=2).run()


def test_a_breakdown_keeps_the_last_iterate(device):
    system = System(device)
    system.store[system.value], system.store[system.x] = 0, 2
    solver = system.solver(conjugate_gradients, strict=False)
    solver.run()
    assert (system.store[system.x] == 2).all()
    assert (system.store[solver.converged], system.store[solver.iterations]) == (False, 1)


@both
def test_rows_left_out_are_fixed_even_under_a_scatter(method, device):
    system = System(device)
    store, free = system.store, np.arange(60) % 5 > 0
    system.multiply = lambda _, u, v: scatter(system.entries, system.value, u, v)
    store[system.b], store[system.x] = 0, np.arange(60)
    system.solver(method, system.nodes.where(free)).run()
    x, matrix = np.arange(60.0), system.matrix[free]
    x[free] = spsolve(matrix[:, free], -matrix[:, ~free] @ x[~free])
    np.testing.assert_allclose(store[system.x], x, atol=1e-7)


def test_a_diagonal_of_blocks(device):
    store = waiting_store(device, threads=1)
    nodes, block = store.add(Nodes, 5), Field(Nodes, Mat2d)
    x, b = Field(Nodes, Vec2d), Field(Nodes, Vec2d)
    store[block], store[b] = [[2, 1], [0, 4]], [4, 8]

    @kernel
    def multiply(n: Row[Nodes], u, v):
        v[n] = block[n] @ u[n]

    solver = jacobi(store, nodes, multiply, x, b, diagonal=block)
    solver.run()
    assert store[solver.iterations] == 1
    np.testing.assert_allclose(store[x], [[1, 2]] * 5)


class Cells(Grid2, periodic=True):
    old: Field[Cells, Float64]
    new: Field[Cells, Float64]


@kernel
def implicit_heat(c: Row[Cells], u, v):
    v[c] = 5 * u[c] - u[c(1, 0)] - u[c(-1, 0)] - u[c(0, 1)] - u[c(0, -1)]


@both
def test_time_steps_on_a_grid_are_one_native_call(method, device):
    store, total = waiting_store(device, threads=1), Global(Int64)
    cells = store.add(Cells, (12, 7))
    store[Cells.old] = start = np.random.default_rng(0).random((12, 7))
    options = {"diagonal": 5} if method is jacobi else {}
    solver = method(store, cells, implicit_heat, Cells.new, Cells.old, **options)

    def tally():
        total.value += solver.iterations.value

    graph = Graph(store)
    with graph.repeat(3):
        graph.call(solver)
        graph.scalar(tally)
        graph.swap(Cells.old, Cells.new)
    graph.run()
    kx, ky = (2 * np.cos(2 * np.pi * np.fft.fftfreq(n)) for n in start.shape)
    expected = np.fft.ifft2(np.fft.fft2(start) / (5 - kx[:, None] - ky) ** 3).real
    np.testing.assert_allclose(store[Cells.old], expected, atol=1e-8)
    assert store[total] > store[solver.iterations] > 0
    assert graph.explain().count("one call") == 1


def test_bad_arguments_are_refused(device):
    system = System(device)
    for options in ({"tolerance": -1}, {"limit": 1.5}, {"weight": 0}, {"diagonal": 0}):
        with pytest.raises(DataError, match=next(iter(options))):
            system.solver(jacobi, **options)
    with pytest.raises(SchemaError, match="not both"):
        system.solver(conjugate_gradients, diagonal=system.diagonal, precondition=print)
    for b in (system.x, Field(Nodes, Float32)):
        system.b = b
        with pytest.raises(SchemaError, match="two fields of one type"):
            system.solver(jacobi)
    system.x = Field(Nodes, Int32)
    with pytest.raises(SchemaError, match="Float32, Float64 or vectors"):
        system.solver(jacobi)


class Plate(Grid2):
    x: Field[Plate, Float32]
    b: Field[Plate, Float32]


@kernel
def laplacian(c: Row[Plate], u, v):
    v[c] = 4 * u[c] - u[c(1, 0)] - u[c(-1, 0)] - u[c(0, 1)] - u[c(0, -1)]


def plate(device, method, size, **options):
    """A Poisson problem in single precision, and its solver."""
    store = waiting_store(device, threads=1)
    cells = store.add(Plate, (size + 2, size + 2))
    inner = cells.where(lambda c: 0 < index(c).x <= size and 0 < index(c).y <= size)
    store[Plate.b] = np.random.default_rng(2).uniform(0.5, 1.5, (size + 2, size + 2))
    options |= {"diagonal": 4} if method is jacobi else {}
    return store, method(store, inner, laplacian, Plate.x, Plate.b, **options)


def true_residual(store):
    x, b = store[Plate.x].astype(float), store[Plate.b][1:-1, 1:-1]
    product = 4 * x[1:-1, 1:-1] - x[2:, 1:-1] - x[:-2, 1:-1] - x[1:-1, 2:] - x[1:-1, :-2]
    return np.linalg.norm(b - product) / np.linalg.norm(b)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("method", "size", "tolerance"),
    [(conjugate_gradients, 64, 1e-5), (conjugate_gradients, 8, 1e-30), (jacobi, 8, 1e-9)],
)
def test_a_tolerance_beyond_the_precision_gives_a_warning(method, size, tolerance, device):
    store, solver = plate(device, method, size, tolerance=tolerance, limit=500)
    with pytest.warns(PrecisionWarning, match="Plate.x.* rounding in Float32") as caught:
        solver.run()
    assert [warning.filename for warning in caught] == [__file__]
    assert 0.5 < store[solver.residual] / true_residual(store) < 2
    assert not store[solver.converged]


def test_a_restart_reaches_what_the_recurrence_only_claims(device):
    store, solver = plate(device, conjugate_gradients, 64, tolerance=1e-4)
    solver.run()
    assert store[solver.converged]
    assert true_residual(store) < 1.2e-4


def test_a_solver_warns_once_from_within_other_graphs(device):
    store, solver = plate(device, conjugate_gradients, 64)
    inner, outer = Graph(store), Graph(store)
    with inner.repeat(3):
        inner.call(solver)
    outer.call(inner)
    outer.call(store.__setitem__, Plate.b, 0)
    outer.call(solver)
    with pytest.warns(PrecisionWarning, match=r"about \de-05") as caught:
        outer.run()
    assert len(caught) == 1
    assert store[solver.converged]
    outer.run()  # with no load left, it has nothing to warn of


@both
def test_a_fixed_number_of_iterations_gives_no_warning(method, device):
    store, solver = plate(device, method, 8, tolerance=0, limit=400, strict=False)
    solver.run()
    assert 0.5 < store[solver.residual] / true_residual(store) < 2


@pytest.mark.slow
@pytest.mark.devices("cpu")
def test_an_exported_solver_has_the_true_residual_and_names_a_cause(device, tmp_path):
    example = waiting_store(device)
    cells = example.add(Plate, (4, 4))
    inner = cells.where(lambda c: 0 < index(c).x < 3 and 0 < index(c).y < 3)
    solver = conjugate_gradients(example, inner, laplacian, Plate.x, Plate.b)
    module = export.Module("plate", example)
    module.graph("solve", solver)
    module.name(inner=inner, residual=solver.residual, converged=solver.converged)
    store = export.load(module.write(tmp_path)).store({"Plate": (66, 66)}, threads=1)
    store.choose("inner", np.arange(66 * 66).reshape(66, 66)[1:-1, 1:-1].ravel())
    store["Plate.b"] = 1
    store.run("solve")
    fields = {Plate.x: store["Plate.x"], Plate.b: store["Plate.b"]}
    assert 0.5 < store["residual"] / true_residual(fields) < 2
    assert not store["converged"]
    store["Plate.b"] = np.nan
    with pytest.raises(KernelError, match=r"right side .* is not finite on row 67"):
        store.run("solve")


def failure_of(solver):
    with pytest.raises(KernelError) as caught:
        solver.run()
    return str(caught.value)


@both
def test_bad_input_is_named_with_its_row(method, device):
    system = System(device, Vec2d)
    store, solver = system.store, system.solver(method, diagonal=system.diagonal)
    for field, bad, cause in [
        (system.b, np.inf, "the right side .* is not finite on row 7"),
        (system.x, np.nan, "the first guess is not finite on row 7"),
        (system.diagonal, np.nan, "the diagonal is not finite on row 7"),
        (system.diagonal, 0, "the diagonal is zero or singular on row 7"),
        (system.value, np.nan, "`multiply` gives values that are not finite"),
    ]:
        good, store[system.x] = store[field], 0
        store.load_part(field, [7, 30], bad)
        assert re.search(cause, message := failure_of(solver)), message
        assert "raise the limit" not in message.lower()
        store[field] = good


@both
def test_a_negative_diagonal_is_named_only_if_the_run_fails(method, device):
    system = System(device)
    store, solver = system.store, system.solver(method, diagonal=system.diagonal, limit=12)
    store.load_part(system.diagonal, [7], -1e-3)
    assert "the diagonal is negative on row 7" in failure_of(solver)
    store[system.value], store[system.x] = -store[system.value], 0
    store[system.diagonal], system.matrix = -system.matrix.diagonal(), -system.matrix
    system.solver(method, diagonal=system.diagonal).run()
    assert system.error() < 1e-8


def test_a_singular_block_is_named(device):
    system, block = System(device, Vec2d), Field(Nodes, Mat2d)
    system.store[block] = [[0, 1], [1, 0]]
    system.store.load_part(block, [9], [[1, 2], [2, 4]])
    assert "singular on row 9" in failure_of(system.solver(jacobi, diagonal=block))


def test_a_matrix_that_does_not_suit_the_method_is_named(device):
    system = System(device)
    store, values = system.store, system.store[system.value]
    solver = system.solver(conjugate_gradients, limit=10)
    assert "at its limit" in failure_of(solver)
    for scale in (0, np.where(store[Entries.row] % 2, 1, -1)):
        store[system.value], store[system.x] = values * scale, 0
        assert "the matrix is singular or not positive definite" in failure_of(solver)
    store[system.value] = values
    for limit in (5, 5000):  # before it overflows, and after
        store[system.x] = 0
        assert "it diverges" in failure_of(system.solver(jacobi, weight=3, limit=limit))


def test_a_bad_preconditioner_is_named(device):
    system = System(device)

    @kernel
    def divide(n: Row[Nodes], u, v):
        v[n] = u[n] / system.diagonal[n]

    solver = system.solver(conjugate_gradients, precondition=divide, limit=20)
    system.store[system.diagonal] = 0
    assert "`precondition` gives values that are not finite" in failure_of(solver)
    system.store[system.diagonal] = np.resize([1, -1], 60)
    assert "the preconditioner is not positive definite" in failure_of(solver)
