from __future__ import annotations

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
    kernel,
)
from relalg.solvers import conjugate_gradients, jacobi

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


@both
@pytest.mark.devices(*DEVICES)
@pytest.mark.parametrize(("kind", "real"), [(Float32, Float32), (Vec3f, Float32), (Vec2d, Float64)])
def test_the_answer_is_scipys(method, kind, real, device):
    system = System(device, kind, real, 8 if device == "python" else 60)
    solver = system.solver(method)
    solver.run()
    assert system.store[solver.converged]
    assert system.error() < (2e-4 if real is Float32 else 1e-8)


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
