"""Gradients through sparse grids, against differences and against dense grids."""

from __future__ import annotations

import numpy as np
import pytest

from relalg import (
    DataError,
    Field,
    Float64,
    Global,
    Graph,
    Grid2,
    Int32,
    Relation,
    Row,
    StagingError,
    Store,
    Vec2d,
    Vec2i,
    activate,
    emit,
    floor,
    gradient,
    index,
    is_active,
    kernel,
    locate,
    maximum,
    sin,
)
from relalg.backends.cpu.device import CpuDevice
from relalg.solvers import conjugate_gradients
from tests.support.gradient_checks import checked_gradient, least_memory

pytestmark = pytest.mark.slow


class Nodes(Grid2):
    mass: Field[Nodes, Float64]
    vel: Field[Nodes, Vec2d]
    u: Field[Nodes, Float64]
    next: Field[Nodes, Float64]


class Sparse(Nodes, sparse=True):
    pass


class Dense(Nodes):
    pass


class Dust(Relation):
    pos: Field[Dust, Vec2d]
    vel: Field[Dust, Vec2d]


class Marks(Relation):
    value: Field[Marks, Float64]


loss, rate = Global(Float64), Global(Float64)
SHAPE = (64, 64)


def weights(p, grid):
    corner = floor(p.pos).astype(Int32)
    x, y = p.pos - corner.astype(Float64)
    for i, a in enumerate((1 - x, x)):
        for j, b in enumerate((1 - y, y)):
            yield locate(grid, corner + Vec2i(i, j)), a * b


@kernel
def to_grid(p: Row[Dust], grid: type[Nodes]) -> None:
    for node, weight in weights(p, grid):
        node.mass += weight
        node.vel += weight * p.vel


@kernel
def on_grid(node: Row[Nodes]) -> None:
    pressure = Vec2d(node(-1, 0).mass - node(1, 0).mass, node(0, -1).mass - node(0, 1).mass)
    node.vel = (node.vel + rate.value * node.mass * pressure) / (node.mass + 0.01)


@kernel
def from_grid(p: Row[Dust], grid: type[Nodes]) -> None:
    p.vel = sum((weight * node.vel for node, weight in weights(p, grid)), Vec2d(0))
    p.pos += p.vel


@kernel
def clear(node: Row[Nodes]) -> None:
    node.mass, node.vel = Float64(0), Vec2d(0)


@kernel
def measure(p: Row[Dust]) -> None:
    loss.value += sin(p.pos[0]) * p.vel[1]


def blowing(grid, *, deletes=False):
    def scene(store):
        nodes, dust, graph = store.add(grid, SHAPE), store.add(Dust, 30), Graph(store)
        random = np.random.default_rng(0)
        store[Dust.pos] = random.uniform(10, 16, (30, 2))
        store[Dust.vel], store[rate] = random.uniform(1, 2, (30, 2)), 0.1
        with graph.repeat(12):
            graph.call(store.delete if deletes else clear, nodes)
            graph.call(to_grid, dust, grid)
            graph.call(on_grid, nodes)
            graph.call(from_grid, dust, grid)
        graph.call(measure, dust)
        return graph

    return scene


@pytest.mark.parametrize("share", [None, 0.01])
@pytest.mark.parametrize("deletes", [False, True])
def test_particles_on_a_sparse_grid(device, deletes, share):
    scene, wrt = blowing(Sparse, deletes=deletes), [Dust.pos, Dust.vel, rate]
    store, d = checked_gradient(device, scene, loss, wrt, [Sparse.mass, Sparse.vel], share=share)
    other = Store()
    dense = gradient(other, blowing(Dense)(other), loss, wrt)
    dense.run()
    for x in wrt:
        np.testing.assert_allclose(store[d[x]], other[dense[x]], rtol=1e-8, atol=1e-10)


@kernel
def smooth(c: Row[Nodes]) -> None:
    c.next = sin(c.u) + 0.3 * c(1, 0).u * c(0, -1).u + (0.2 * c.u if is_active(c(0, 1)) else c.u)


@kernel
def grow(c: Row[Nodes]) -> None:
    c(0, 1).next += 0.1 * c.u * (2 if is_active(c(0, 1)) else 3) + 0.1 * c(0, 1).u
    activate(c(-1, 0))


@kernel
def total(c: Row[Nodes]) -> None:
    loss.value += sin(c.u + index(c)[0])


def spreading(*kernels):
    def scene(store):
        cells, graph, random = store.add(Sparse, SHAPE), Graph(store), np.random.default_rng(0)
        store.activate(Sparse, random.integers(12, 19, (25, 2)))
        store[Sparse.u] = random.uniform(-1, 1, len(cells))
        with graph.repeat(9):
            for each in kernels:
                graph.call(each, cells)
            graph.swap(Sparse.u, Sparse.next)
        graph.call(total, cells)
        return graph

    return scene


@pytest.mark.parametrize("share", [None, 0.01])
def test_a_stencil_activates_no_cell_backwards(device, share):
    checked_gradient(device, spreading(smooth), loss, [Sparse.u], [Sparse.u], share=share)


@pytest.mark.parametrize("is_tight", [False, True])
def test_the_derivative_by_a_grid_that_grows(device, is_tight):
    store, scene = Store(device=device), spreading(smooth, grow)
    graph = scene(store)
    start, first = store[Sparse.u], store.coordinates(store.all(Sparse))
    memory = least_memory(store, graph, loss, [Sparse.u]) if is_tight else None
    d = gradient(store, graph, loss, [Sparse.u], memory=memory)
    d.run()

    def run(values):
        other = Store()
        graph = scene(other)
        other[Sparse.u] = values
        graph.run()
        return other

    last = store.coordinates(store.all(Sparse))
    np.testing.assert_allclose(store[Sparse.u], run(start)[Sparse.u], atol=1e-12)
    was_active, found = (last[:, None] == first).all(axis=2).any(axis=1), store[d[Sparse.u]]
    assert len(last) > 3 * len(first)
    assert not found[~was_active].any()
    way = 1e-6 * np.random.default_rng(1).normal(size=len(start))
    change = run(start + way)[loss] - run(start - way)[loss]
    np.testing.assert_allclose(2 * found[was_active] @ way, change, rtol=1e-6)


def test_check_leaves_the_cells_as_they_were():
    store = Store()
    graph = spreading(smooth, grow)(store)
    start, first = store[Sparse.u], store.coordinates(store.all(Sparse))
    gradient(store, graph, loss, [Sparse.u]).check()
    np.testing.assert_array_equal(store.coordinates(store.all(Sparse)), first)
    np.testing.assert_array_equal(store[Sparse.u], start)


def test_cells_that_emit(device):
    @kernel
    def cross(c: Row[Nodes]) -> None:
        if c.u * c(1, 0).u < 0:
            emit(Marks).value = c.u / (c.u - c(1, 0).u)

    @kernel
    def add_up(mark: Row[Marks]) -> None:
        loss.value += mark.value**2

    def scene(store):
        graph, marks = spreading(smooth)(store), store.add(Marks)
        graph.call(cross, store.all(Sparse))
        graph.call(add_up, marks)
        return graph

    store, _ = checked_gradient(device, scene, loss, [Sparse.u], [Marks.value])
    assert len(store[Marks.value])


def test_only_sums_into_a_sparse_grid_are_differentiated():
    @kernel
    def peak(c: Row[Nodes]) -> None:
        c(1, 0).next = maximum(c(1, 0).next, c.u)

    store = Store()
    with pytest.raises(StagingError, match=r"(?s)sparse grid with maximum.*c\(1, 0\)\.next"):
        gradient(store, spreading(peak)(store), loss, [Sparse.u])


class Ring(Grid2, sparse=True, periodic=(True, False)):
    u: Field[Ring, Float64]
    next: Field[Ring, Float64]


def test_a_stencil_at_walls_and_round_a_period(device):
    @kernel
    def mix(c: Row[Ring]) -> None:
        c.next = sin(c(-1, 0).u + c(2, 1).u) + c(0, -2).u * c.u + 0.1 * c.next

    @kernel
    def add_up(c: Row[Ring]) -> None:
        loss.value += sin(c.u + index(c)[0])

    def scene(store):
        cells, graph, random = store.add(Ring, (19, 11)), Graph(store), np.random.default_rng(0)
        store.activate(Ring, np.argwhere(random.random((19, 11)) < 0.6))
        store[Ring.u] = random.uniform(-1, 1, len(cells))
        with graph.repeat(3):
            graph.call(mix, cells)
            graph.swap(Ring.u, Ring.next)
        graph.call(add_up, cells)
        return graph

    checked_gradient(device, scene, loss, [Ring.u], [Ring.u])
    if device == "cpu":
        checked_gradient(CpuDevice(3, grain=1, scatter="gather"), scene, loss, [Ring.u], [Ring.u])


def test_a_graph_deletes_the_cells(device):
    stores = Store(device=device), Store(device=device)
    blowing(Sparse, deletes=True)(stores[0]).run()
    blowing(Sparse)(stores[1]).run()
    stores[1].delete(stores[1].all(Sparse).where(lambda c: c.mass == 0))
    for read in (lambda x: x.coordinates(x.all(Sparse)), lambda x: x[Sparse.vel]):
        np.testing.assert_allclose(*map(read, stores), rtol=1e-10)


def test_a_failed_graph_gets_its_deleted_cells_back():
    class Links(Relation):
        to: Field[Links, Row[Dust]]

    @kernel
    def follow(link: Row[Links]) -> None:
        loss.value += link.to.pos[0]

    store = Store()
    graph, links = blowing(Sparse, deletes=True)(store), store.add(Links, 1)
    graph.run()
    cells, mass = store.coordinates(store.all(Sparse)), store[Sparse.mass]
    with graph.when(lambda: rate.value > 0):
        graph.call(follow, links)
    with pytest.raises(DataError, match=r"Links\.to"):
        graph.run()
    np.testing.assert_array_equal(store.coordinates(store.all(Sparse)), cells)
    np.testing.assert_array_equal(store[Sparse.mass], mass)


@pytest.mark.parametrize("share", [None, 0.01])
def test_a_solve_on_cells_that_come_and_go(share):
    @kernel
    def multiply(c: Row[Sparse], u: Field[Sparse, Float64], v: Field[Sparse, Float64]) -> None:
        v[c] = (5 + c.mass) * u[c] - u[c(1, 0)] - u[c(-1, 0)] - u[c(0, 1)] - u[c(0, -1)]

    @kernel
    def load(c: Row[Sparse]) -> None:
        c.next = c.vel[0]

    @kernel
    def push(c: Row[Sparse]) -> None:
        c.vel -= 0.1 * c.mass * c.u

    def scene(store):
        nodes, dust, graph = store.add(Sparse, SHAPE), store.add(Dust, 9), Graph(store)
        store[Dust.pos], store[Dust.vel] = np.random.default_rng(0).uniform(1, 3, (2, 9, 2))
        solver = conjugate_gradients(store, nodes, multiply, Sparse.u, Sparse.next, tolerance=1e-13)
        with graph.repeat(14):
            graph.call(store.delete, nodes)
            graph.call(to_grid, dust, Sparse)
            for step in (load, nodes), (solver,), (push, nodes), (on_grid, nodes):
                graph.call(*step)
            graph.call(from_grid, dust, Sparse)
        graph.call(measure, dust)
        return graph

    checked_gradient("cpu", scene, loss, [Dust.pos, Dust.vel], [Sparse.u], share=share)
