"""Derivatives through solvers, against dense adjoint solves and complex steps in NumPy."""

from __future__ import annotations

import numpy as np
import pytest
from support.devices import COMPILED

from relalg import (
    DataError,
    Field,
    Float32,
    Float64,
    Global,
    Graph,
    KernelError,
    Mat2d,
    Query,
    Relation,
    Row,
    SchemaError,
    StagingError,
    Store,
    Vec2d,
    dot,
    gradient,
    kernel,
    sin,
)
from relalg.integrators import HEUN, RK4, State, runge_kutta
from relalg.solvers import conjugate_gradients, jacobi

SIZE, FREE = 6, [0, 2, 3, 5]
HEADS, TAILS = np.array([0, 1, 2, 3, 4, 0, 2]), np.array([1, 2, 3, 4, 5, 3, 5])


class Nodes(Relation):
    x: Field[Nodes, Float64]
    b: Field[Nodes, Float64]
    mass: Field[Nodes, Float64]
    diagonal: Field[Nodes, Float64]
    links: Query[Nodes, Links] = Query(lambda e: e.head)


class Links(Relation):
    head: Field[Links, Row[Nodes]]
    tail: Field[Links, Row[Nodes]]
    stiffness: Field[Links, Float64]
    flux: Field[Links, Float64]


drift, loss = Global(Float64), Global(Float64)
INPUTS = [Nodes.b, Nodes.mass, Links.stiffness, drift]
both = pytest.mark.parametrize("method", [jacobi, conjugate_gradients])


@kernel
def find_flux(e: Row[Links], u) -> None:
    e.flux = e.stiffness**2 * (u[e.head] - u[e.tail])


@kernel
def spread(e: Row[Links], v) -> None:
    v[e.head] += e.flux
    v[e.tail] -= e.flux


@kernel
def add_own(n: Row[Nodes], u, v) -> None:
    v[n] += n.mass * u[n] + sum(drift.value * u[e.tail] for e in n.links)


@kernel
def measure(n: Row[Nodes]) -> None:
    loss.value += sin(n.x) * n.mass


@kernel
def divide(n: Row[Nodes], u, v) -> None:
    v[n] = u[n] / n.diagonal


def solved(values, free):
    """The same system, as a dense matrix."""
    matrix = np.diag(values[Nodes.mass])
    for head, tail, k in zip(HEADS, TAILS, values[Links.stiffness] ** 2, strict=True):
        matrix[np.ix_([head, tail], [head, tail])] += k * np.array([[1, -1], [-1, 1]])
        matrix[head, tail] += values[drift]
    x = values[Nodes.x].copy()
    x[free] = 0
    x[free] = np.linalg.solve(matrix[np.ix_(free, free)], (values[Nodes.b] - matrix @ x)[free])
    return x


class Network:
    def __init__(self, device, method, *, free=None, unsymmetric=False, **options):
        self.store = store = Store(device)
        self.nodes, self.links = store.add(Nodes, SIZE), store.add(Links, len(HEADS))
        store[Links.head], store[Links.tail] = HEADS, TAILS
        random = np.random.default_rng(0)
        self.start = {x: random.uniform(1, 2, SIZE) for x in (Nodes.x, Nodes.b, Nodes.mass)}
        self.start |= {Links.stiffness: random.uniform(0.2, 0.5, len(HEADS)), loss: 0.0}
        self.start |= {drift: 0.25 * unsymmetric, Nodes.diagonal: self.start[Nodes.mass] + 0.4}
        self.load()
        self.free = list(range(SIZE)) if free is None else free
        rows = self.nodes if free is None else self.nodes.where(np.isin(range(SIZE), free))
        if "precondition" not in options:
            options["diagonal"] = Nodes.diagonal
        self.solver = method(store, rows, self.multiply, Nodes.x, Nodes.b, **options)

    def load(self):
        for x, value in self.start.items():
            self.store[x] = value

    def multiply(self, rows, u, v):
        find_flux(self.links, u)
        spread(self.links, v)
        add_own(rows, u, v)

    def run(self):
        self.solver.run()
        measure(self.nodes)

    def expected(self, x, steps=0):
        found = np.zeros(np.shape(self.start[x]))
        for at in np.ndindex(found.shape):
            s = {key: np.array(value, complex) for key, value in self.start.items()}
            s[x][at] += 1e-30j
            for _ in range(steps):
                s[Nodes.x], s[Nodes.b] = s[Nodes.b], solved(s, self.free)
            found[at] = (np.sin(solved(s, self.free)) * s[Nodes.mass]).sum().imag * 1e30
        return found

    def compare(self, run, wrt, steps=0, memory=None):
        store, solver = self.store, self.solver
        results = [Nodes.x, Links.flux, loss, solver.iterations, solver.residual, solver.converged]
        d = gradient(store, run, loss, wrt, memory=memory)
        self.load()
        run()
        plain = [store[x] for x in results]
        for _ in range(2):
            self.load()
            d.run()
            for x in wrt:
                np.testing.assert_allclose(store[d[x]], self.expected(x, steps), 1e-7, 1e-9)
            for x, value in zip(results, plain, strict=True):
                np.testing.assert_allclose(store[x], value, 1e-9, 1e-13, err_msg=repr(x))
        return d


@pytest.mark.slow
@both
@pytest.mark.parametrize("free", [None, FREE], ids=["all", "some"])
def test_by_the_right_side_the_matrix_and_the_fixed_rows(method, free, device):
    network = Network(device, method, free=free, unsymmetric=method is jacobi)
    network.compare(network.run, INPUTS + [Nodes.x] * bool(free))


@both
def test_not_by_the_guess_or_the_preconditioner(method):
    network = Network("python", method)
    with pytest.warns(UserWarning, match="not depend on .* Nodes.x, Nodes.diagonal"):
        d = gradient(network.store, network.run, loss, [Nodes.x, Nodes.diagonal, Nodes.b])
    d.run()
    assert not network.store[d[Nodes.x]].any()
    assert not network.store[d[Nodes.diagonal]].any()


def test_a_function_preconditions_the_adjoint_solve():
    network = Network("python", conjugate_gradients, free=FREE, precondition=divide)
    d = network.compare(network.run, INPUTS)
    assert d.draw().count("divide over") == 2
    network.load()
    d.check()


@pytest.mark.slow
@both
@pytest.mark.devices(*COMPILED)
@pytest.mark.parametrize("is_tight", [False, True])
def test_implicit_time_steps(method, is_tight, device):
    steps = 200 if is_tight else 5
    network = Network(device, method, free=FREE, unsymmetric=method is jacobi)
    graph = Graph(network.store)
    with graph.repeat(steps):
        graph.call(network.solver)
        graph.swap(Nodes.x, Nodes.b)
    graph.call(network.run)
    memory, wrt = None, [*INPUTS, Nodes.x]
    if is_tight:
        network.start[Nodes.mass] = np.linspace(0.95, 1, SIZE)  # so that early steps still count
        with pytest.raises(DataError, match="too small") as refusal:
            gradient(network.store, graph, loss, wrt, memory=0)
        memory = int(str(refusal.value).split("needs ")[1].split()[0].replace(",", ""))
    d = network.compare(graph, wrt, steps, memory)
    assert not is_tight or "checkpoints" in d.explain()


def test_a_product_whose_adjoint_needs_saved_values(device):
    """The matrix is `mass**4`, and `multiply` overwrites the factors of it."""
    store, work = Store(device), Field(Nodes, Float64)
    nodes, mass = store.add(Nodes, 2), np.array([1.1, 0.9])

    @kernel
    def square(n: Row[Nodes], v) -> None:
        v[n] *= work[n]
        work[n] *= work[n]

    def multiply(rows, u, v):
        store.copy(Nodes.mass, work)
        stretch(rows, Nodes.mass, u, v)
        square(rows, v)
        square(rows, v)

    graph = Graph(store)
    graph.call(conjugate_gradients(store, nodes, multiply, Nodes.x, Nodes.b))
    graph.call(add_up, nodes, Nodes.x, Global(Float64, 1), loss)
    graph.call(store.__setitem__, Nodes.mass, 7)
    store[Nodes.mass], store[Nodes.b] = mass, 3
    d = gradient(store, graph, loss, [Nodes.mass])
    d.run()
    np.testing.assert_allclose(store[d[Nodes.mass]], -12 / mass**5)
    np.testing.assert_allclose(store[work], mass**4)


@kernel
def stretch(n: Row[Nodes], by, u, v) -> None:
    v[n] = by[n] * u[n]


@kernel
def add_up(n: Row[Nodes], x, weight, total) -> None:
    total.value += weight.value * x[n]


def diagonal_system(device, method, real, entries, weight, right, guess=0):
    store = Store(device)
    nodes = store.add(Nodes, len(entries))
    x, b, diagonal = Field(Nodes, real), Field(Nodes, real), Field(Nodes, real)
    total, factor = Global(real), Global(real, weight)
    store[x], store[b], store[diagonal] = guess, right, entries
    solver = method(
        store, nodes, lambda rows, u, v: stretch(rows, diagonal, u, v), x, b, diagonal=diagonal
    )
    d = gradient(store, lambda: (solver.run(), add_up(nodes, x, factor, total))[0], total, [b])
    d.run()
    return store[d[b]], store[solver.iterations]


@both
def test_a_tiny_adjoint_does_not_underflow(method, device):
    found, _ = diagonal_system(device, method, Float32, [1e6, 2e6, 4e6], 1e-17, 1)
    np.testing.assert_allclose(found, [1e-23, 5e-24, 2.5e-24], 1e-5)


@both
@pytest.mark.parametrize("weight", [1e-200, 1e200, 0])
def test_an_adjoint_of_any_size(method, weight):
    found, _ = diagonal_system("python", method, Float64, [1, 2, 4], weight, 1)
    np.testing.assert_allclose(found, weight / np.array([1, 2, 4]), 1e-9)


@both
@pytest.mark.parametrize(("right", "guess"), [(2, 1), (0, 1)])
def test_a_solve_that_makes_no_turns(method, right, guess):
    found, iterations = diagonal_system("python", method, Float64, [2], 1, right, guess)
    assert found == pytest.approx([0.5], 1e-14)
    assert iterations == 0


def test_jacobi_transposes_its_blocks():
    store = Store("python")
    nodes, block = store.add(Nodes, 1), np.array([[1.0, 9.0], [-0.5, 2.0]])
    x, b, blocks = Field(Nodes, Vec2d), Field(Nodes, Vec2d), Field(Nodes, Mat2d)
    store[blocks], store[b] = block[None], 1

    @kernel
    def multiply(n: Row[Nodes], u, v) -> None:
        v[n] = blocks[n] @ u[n]

    @kernel
    def project(n: Row[Nodes]) -> None:
        loss.value += dot(x[n], Vec2d(3, 4))

    solver = jacobi(store, nodes, multiply, x, b, diagonal=blocks)
    d = gradient(store, lambda: (solver.run(), project(nodes))[0], loss, [b, blocks])
    d.run()
    y = np.linalg.solve(block.T, [3, 4])
    np.testing.assert_allclose(store[d[b]][0], y)
    np.testing.assert_allclose(store[d[blocks]][0], -np.outer(y, store[x][0]))


@both
def test_a_solve_that_has_not_converged_is_refused(method):
    network = Network("python", method, strict=False, limit=2)
    d = gradient(network.store, network.run, loss, [Nodes.b])
    with pytest.raises(KernelError, match="only a solve that converges has a derivative"):
        d.run()
    assert network.store[network.solver.iterations] == 2
    network = Network("python", method, strict=False)
    network.compare(network.run, [Nodes.b])


def test_a_fixed_number_of_sweeps_is_refused_only_on_the_path():
    network = Network("python", jacobi, strict=False, limit=3, tolerance=0)
    with pytest.raises(StagingError, match="fixed number of iterations"):
        gradient(network.store, network.run, loss, [Nodes.b])
    gradient(network.store, network.run, loss, [loss]).run()


def test_what_else_a_solve_changes_has_no_derivative():
    network = Network("python", conjugate_gradients)

    @kernel
    def add_flux(e: Row[Links]) -> None:
        loss.value += e.flux

    with pytest.raises(StagingError, match=r"depends on Links.flux(.|\n)*test_solves.py"):
        gradient(network.store, lambda: (network.run(), add_flux(network.links))[0], loss, INPUTS)


def cube_roots(store, nodes):
    """Newton's method for `mass * x**3 = b`."""
    defect = Field(Nodes, Float64)

    @kernel
    def find_defect(n: Row[Nodes]) -> None:
        defect[n] = n.b - n.mass * n.x**3

    @kernel
    def newton(n: Row[Nodes]) -> None:
        n.diagonal = 3 * n.mass * n.x**2
        n.x += (n.b - n.mass * n.x**3) / n.diagonal

    def adjoint(multiply, y, b):
        jacobi(store, nodes, multiply, y, b, diagonal=Nodes.diagonal).run()

    graph = Graph(store)
    with (
        graph.implicit(nodes, Nodes.x, defect, lambda: find_defect(nodes), adjoint),
        graph.repeat(9),
    ):
        graph.call(newton, nodes)
    return graph


def test_a_block_of_ones_own(device):
    store = Store(device)
    nodes = store.add(Nodes, 2)
    store[Nodes.x], store[Nodes.b], store[Nodes.mass] = 2.5, [8, 54], [1, 2]
    graph = cube_roots(store, nodes)
    graph.call(add_up, nodes, Nodes.x, Global(Float64, 1), loss)
    d = gradient(store, graph, loss, [Nodes.b, Nodes.mass])
    d.run()
    np.testing.assert_allclose(store[d[Nodes.b]], [1 / 12, 1 / 54])
    np.testing.assert_allclose(store[d[Nodes.mass]], [-2 / 3, -1 / 2])


def test_bad_blocks_are_refused():
    store, defect = Store("python"), Field(Nodes, Float64)
    nodes, graph = store.add(Nodes, 2), Graph(store)
    for other in Nodes.x, Field(Nodes, Float32):
        with pytest.raises(SchemaError, match="two of its table's fields"):
            graph.implicit(nodes, Nodes.x, other, print, print)
    with graph.implicit(nodes, Nodes.x, defect, lambda: store.copy(Nodes.b, defect), print):
        graph.call(store.copy, Nodes.mass, Nodes.b)
    graph.call(measure, nodes)
    with pytest.raises(StagingError, match=r"changes Nodes\.b, on which its equations depend"):
        gradient(store, graph, loss, [Nodes.b])


@pytest.mark.parametrize(("method", "order"), [(HEUN, 2), (RK4, 4)])
def test_a_runge_kutta_method(method, order, device):
    store, dt, time = Store(device), Global(Float64, 0.1), Global(Float64)
    nodes, mass, x = store.add(Nodes, 3), np.array([1.0, -2, 0.5]), np.array([1.0, 2, 3])
    store[Nodes.mass], store[Nodes.x] = mass, x
    states = [State(Nodes.x, Nodes.b)]

    def rates():
        stretch(nodes, Nodes.mass, Nodes.x, Nodes.b)

    graph, step = Graph(store), runge_kutta(store, states, rates, dt, method=method, time=time)
    with graph.repeat(7):
        graph.call(step)
    graph.call(add_up, nodes, Nodes.x, time, loss)
    d = gradient(store, graph, loss, [Nodes.x, Nodes.mass, dt, time])
    d.run()
    growth = np.polynomial.Polynomial([1, 1, 1 / 2, 1 / 6, 1 / 24][: order + 1]) ** 7
    value, slope = growth(0.1 * mass), growth.deriv()(0.1 * mass)
    np.testing.assert_allclose(store[d[Nodes.x]], 0.7 * value)
    np.testing.assert_allclose(store[d[Nodes.mass]], 0.07 * x * slope)
    np.testing.assert_allclose(store[d[time]], x @ value)
    np.testing.assert_allclose(store[d[dt]], 7 * x @ value + 0.7 * x @ (mass * slope))
