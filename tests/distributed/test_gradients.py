"""A gradient on several ranks equals that in one process."""

from __future__ import annotations

import numpy as np
import pytest

from relalg import (
    DeviceError,
    Field,
    Float64,
    Global,
    Graph,
    Grid2,
    Int32,
    Neighbours,
    Query,
    Relation,
    Row,
    Store,
    Vec2d,
    VerificationError,
    cos,
    dot,
    floor,
    grad,
    gradient,
    kernel,
    locate,
    maximum,
    minimum,
    sin,
    sweep,
)
from relalg.bridges.simulation import Simulation
from relalg.solvers import conjugate_gradients, jacobi


class Cells(Grid2, periodic=(True, False)):
    u: Field[Cells, Float64]
    v: Field[Cells, Float64]
    speed: Field[Cells, Float64]


class Nodes(Relation):
    pos: Field[Nodes, Vec2d]
    load: Field[Nodes, Float64]
    peak: Field[Nodes, Float64]
    links: Query[Nodes, Links] = Query(lambda e: e.head)


class Links(Relation):
    head: Field[Links, Row[Nodes]]
    tail: Field[Links, Row[Nodes]]
    weight: Field[Links, Float64]


gain, loss, turns = Global(Float64), Global(Float64), Global(Int32)
SHAPE, NODES, LINKS = (9, 8), 23, 50
FLOATS = {Cells.u: SHAPE, Cells.v: SHAPE, Cells.speed: SHAPE, Nodes.pos: (NODES, 2)}
FLOATS |= {Nodes.load: NODES, Nodes.peak: NODES, Links.weight: LINKS, gain: ()}


def filled(**options):
    store, random = Store(**options), np.random.default_rng(0)
    store.add(Cells, SHAPE), store.add(Nodes, NODES), store.add(Links, LINKS)
    store[Links.head], store[Links.tail] = random.integers(0, NODES, (2, LINKS))
    return store


def load(store, seed):
    random = np.random.default_rng(seed)
    for x, shape in FLOATS.items():
        store[x] = random.uniform(0.1, 1, shape)
    store[loss], store[turns] = 0, 0


def compare(comm, record, wrt, memory=None):
    stores, gradients = [filled(comm=comm), filled()], []
    for store, budget in zip(stores, (memory, None), strict=True):
        record(graph := Graph(store), store)
        gradients.append(gradient(store, graph, loss, wrt, memory=budget))
    for seed in range(2):
        found = []
        for store, d in zip(stores, gradients, strict=True):
            load(store, seed)
            d.run()
            found.append([store[x] for x in (*FLOATS, loss, *map(d.__getitem__, wrt))])
        for ours, theirs in zip(*found, strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-8, 1e-10)
        assert all(np.any(x) for x in found[0])
    return stores[0], gradients[0]


@kernel
def pull(c: Row[Cells]) -> None:
    bend = c(1, 0).u + c(-2, 0).u + c(0, 1).u + c(1, -1).u - 4 * c.u
    c.v = 0.9 * c.v + 0.1 * sin(c.speed * bend * gain.value)


@kernel
def move(c: Row[Cells]) -> None:
    c.u += 0.1 * c.v


@kernel
def measure_cells(c: Row[Cells]) -> None:
    loss.value += sin(3 * c.u) * c.speed


@kernel
def measure_nodes(n: Row[Nodes]) -> None:
    loss.value += sin(n.load) * n.peak + dot(n.pos, n.pos)


def wave(graph, store):
    with graph.repeat(30):
        graph.call(pull, store.all(Cells))
        graph.call(move, store.all(Cells))
    graph.call(measure_cells, store.all(Cells))


@pytest.mark.parametrize("memory", [None, 12_000])
def test_halo_reads_and_checkpoints(comm, memory):
    _, d = compare(comm, wave, [Cells.u, Cells.v, Cells.speed, gain], memory)
    assert ("checkpoints" in d.explain()) or memory is None


@kernel
def scatter(e: Row[Links]) -> None:
    stretch = e.head.pos - e.tail.pos
    e.tail.load += e.weight * dot(stretch, stretch) * gain.value


@kernel
def gather(n: Row[Nodes]) -> None:
    for e in n.links:
        n.peak = cos(n.peak * e.tail.load) + e.weight


@kernel
def drift(n: Row[Nodes]) -> None:
    n.pos += 0.1 * Vec2d(sin(n.peak), cos(n.load))


def tick():
    turns.value += 1
    gain.value = sin(gain.value + 0.01 * loss.value)


def test_scatters_queries_subsets_and_control_flow(comm):
    def record(graph, store):
        nodes, some = store.all(Nodes), store.all(Links).where(np.arange(LINKS) % 3 > 0)
        with graph.loop_while(lambda: turns.value < 4, 9):
            graph.call(scatter, some)
            with graph.when(lambda: turns.value != 1):
                graph.call(gather, nodes)
            graph.call(drift, nodes.where(np.arange(NODES) < 15))
            graph.swap(Nodes.load, Nodes.peak)
            graph.call(measure_nodes, nodes)
            graph.scalar(tick)

    compare(comm, record, [Nodes.pos, Nodes.load, Nodes.peak, Links.weight, gain])


@kernel
def deposit(n: Row[Nodes]) -> None:
    cell = locate(Cells, (n.pos * 7).astype(Int32))
    cell.u += n.load * n.pos.x * cell(1, 0).speed


@kernel
def ride(n: Row[Nodes]) -> None:
    cell = locate(Cells, (n.pos * 7).astype(Int32))
    n.pos = abs(sin(n.pos + Vec2d(cell.u, cell(0, 1).u)))


def test_particles_that_move_through_a_grid(comm):
    def record(graph, store):
        with graph.repeat(4):
            graph.call(deposit, store.all(Nodes))
            graph.call(ride, store.all(Nodes))
        graph.call(measure_nodes, store.all(Nodes))

    compare(comm, record, [Nodes.pos, Nodes.load, Cells.u, Cells.speed])


@kernel
def reduce(e: Row[Links]) -> None:
    e.head.peak = maximum(e.head.peak, e.weight)
    e.tail.load *= e.weight - 1
    gain.value = minimum(gain.value, -e.weight)


@kernel
def add_up(n: Row[Nodes]) -> None:
    loss.value += n.peak + n.load + gain.value / NODES


def test_ties_and_zeros_across_ranks(comm):
    store = filled(comm=comm)
    weight, heads, tails = np.arange(LINKS) % 3.0, store[Links.head], store[Links.tail]
    store[Links.weight], store[Nodes.peak], store[Nodes.load] = weight, -1, 1
    store[gain], store[loss] = 0, 0

    def run():
        reduce(store.all(Links))
        add_up(store.all(Nodes))

    d = gradient(store, run, loss, [Links.weight])
    d.run()
    expected = -(weight == 2).astype(float) / (weight == 2).sum()
    for i in range(LINKS):
        rivals = weight[heads == heads[i]]
        expected[i] += (weight[i] == rivals.max()) / (rivals == rivals.max()).sum()
        expected[i] += np.prod(weight[(tails == tails[i]) & (np.arange(LINKS) != i)] - 1)
    np.testing.assert_allclose(store[d[Links.weight]], expected, atol=1e-14)


@kernel
def diffuse(c: Row[Cells], u: Field[Cells, Float64], v: Field[Cells, Float64], skew: float) -> None:
    v[c] = (4 + c.speed) * u[c] - gain.value * (u[c(1, 0)] + u[c(-1, 0)] + skew * u[c(0, 1)])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_symmetric", [False, True])
def test_implicit_steps(comm, is_symmetric):
    def record(graph, store):
        def multiply(rows, u, v):
            diffuse(rows, u, v, float(not is_symmetric))

        inner = store.all(Cells).where(np.indices(SHAPE)[0] > 0)
        if is_symmetric:
            solver = conjugate_gradients(store, inner, multiply, Cells.v, Cells.u)
        else:
            solver = jacobi(store, inner, multiply, Cells.v, Cells.u, diagonal=4.5)
        with graph.repeat(2):
            graph.call(solver)
            graph.swap(Cells.u, Cells.v)
        graph.call(measure_cells, store.all(Cells))

    compare(comm, record, [Cells.u, Cells.v, Cells.speed, gain])


@kernel
def jump(c: Row[Cells]) -> None:
    loss.value += floor(1e9 * c.u) * 1e-9 + 1e-3 * c.u


@pytest.mark.ranks(1, 3)
def test_a_check(comm):
    store = filled(comm=comm)
    load(store, 0)
    wave(graph := Graph(store), store)
    before = store[Cells.u]
    gradient(store, graph, loss, [Cells.u, gain]).check()
    np.testing.assert_array_equal(store[Cells.u], before)
    with pytest.raises(VerificationError):
        gradient(store, lambda: jump(store.all(Cells)), loss, [Cells.u]).check()


@kernel
def rewire(e: Row[Links]) -> None:
    e.head, e.tail = e.tail, e.head


def test_keys_that_change(comm):
    def record(graph, store):
        with graph.repeat(3):
            graph.call(scatter, store.all(Links))
            graph.call(gather, store.all(Nodes))
            graph.call(rewire, store.all(Links))
        graph.call(measure_nodes, store.all(Nodes))

    compare(comm, record, [Nodes.pos, Links.weight])


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("period", [None, 1.25])
def test_neighbours(comm, period):
    def record(graph, store):
        nodes = store.all(Nodes)
        near = Neighbours(nodes, lambda n: n.pos, 0.3, period=period)

        @kernel
        def press(n: Row[Nodes]) -> None:
            for other, way in near.around(n.pos):
                n.peak += other.load * (0.09 - dot(way, way))

        with graph.repeat(3):
            graph.call(press, nodes)
            graph.call(drift, nodes)
        graph.call(measure_nodes, nodes)

    compare(comm, record, [Nodes.pos, Nodes.load, Nodes.peak])


@sweep
def relax(c: Row[Cells]) -> None:
    c.u = sin(c.u + c(1, 0).u)


@pytest.mark.ranks(2)
def test_a_sweep_is_refused_by_name(comm):
    store = filled(comm=comm)

    def run():
        relax(store.all(Cells))
        measure_cells(store.all(Cells))

    with pytest.raises(DeviceError, match="the sweep relax"):
        gradient(store, run, loss, [Cells.u]).run()


@pytest.mark.ranks(2)
def test_a_bridge_is_refused_by_name(comm):
    store = filled(comm=comm)
    with pytest.raises(DeviceError, match="a bridge to PyTorch or JAX"):
        Simulation(store, lambda: measure_cells(store.all(Cells)), [Cells.u], [loss], None)


@kernel
def find_force(e: Row[Links]) -> None:
    e.head.load += grad(lambda x: x**3 * e.tail.peak)(e.head.peak)


@pytest.mark.ranks(2)
def test_a_kernel_that_uses_grad(comm):
    def record(graph, store):
        graph.call(find_force, store.all(Links))
        graph.call(measure_nodes, store.all(Nodes))

    compare(comm, record, [Nodes.peak])
