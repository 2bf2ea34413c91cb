"""What is dropped gives its buffers back at once, with the cycle collector off."""

from __future__ import annotations

import contextlib
import gc
import weakref

import numpy as np
import pytest
from support.devices import eager_store
from support.items import SIZE, Items, Ties, add, count, double, fill, flip, pull, push, tally, tick

from relalg import (
    BVH,
    Box3,
    DataError,
    Field,
    Float64,
    Graph,
    Grid2,
    Int32,
    RelalgError,
    Relation,
    Row,
    SpatialHash,
    View,
    delete,
    emit,
    join,
    kernel,
    operation,
    row_id,
    viewdef,
)
from relalg.algebra.sets import data_of
from relalg.backends import memory
from relalg.backends.cpu.runtime import launch
from relalg.domains import trimesh
from relalg.solvers import conjugate_gradients, jacobi


class Cells(Grid2):
    now: Field[Cells, Float64]
    later: Field[Cells, Float64]


class Pairs(Relation):
    first: Field[Pairs, Row[Items]]


class Posts(Relation):
    height: Field[Posts, Int32]


class Wires(Relation):
    post: Field[Wires, Row[Posts]]


class Wired(View):
    post: Field[Wired, Row[Posts]]


class Corners(trimesh.Vertices["Sides", "Faces", Float64]): ...


class Sides(trimesh.Edges[Corners]): ...


class Faces(trimesh.Tris[Corners, Sides]): ...


@viewdef
def wired(w: Row[Wires]) -> None:
    emit(Wired).post = w.post


@operation
def cut(w: Row[Wires]) -> None:
    delete(w)


@kernel
def blur(c: Row[Cells], u, v) -> None:
    v[c] = 3 * u[c] - u[c(0, 1)] - u[c(0, -1)]


@kernel
def insist(item: Row[Items]) -> None:
    assert item.x < 0


@kernel
def follow(item: Row[Items], other: Row[Items]) -> None:
    item.y = other.x


@join
def near(a: Row[Items], b: Row[Items]) -> None:
    if a != b and abs(a.x - b.x) < 0.5:
        emit(Pairs).first = a


TREE = BVH(lambda item: Box3.around(item.p))
HASH = SpatialHash(lambda item: Int32(item.x))


def kernels(store, _):
    items, ties = fill(store)
    for _ in range(2):
        add(items, 1), pull(items), push(ties), tally(items), flip(ties), follow(items, items[3])
    add.explain(items), store.profile(), store.swap(Items.x, Items.y), repr(store)


def subsets_and_maps(store, _):
    items, ties = fill(store)
    some = items.where(lambda item: item.x > 5)
    add(some, 1), push(some.apply(store.map(Items.ties))), items.product(ties)
    assert len(list(some[0].ties)) == len(pull.reads(some, Items.x).pairs()) // len(some)


def graphs(store, _):
    (items, ties), graph, outer = fill(store), Graph(store), Graph(store)
    with graph.loop_while(lambda: count.value < 2, 5):
        graph.scalar(tick)
        graph.call(lambda: (add(items, 1), double(items), flip(ties), pull(items)))
        graph.swap(Items.x, Items.y)
        graph.swap(Ties.head, Ties.tail)
    with graph.when(lambda: count.value > 0):
        graph.call(store.__setitem__, Items.x, np.arange(SIZE))
    with graph.otherwise():
        graph.call(store.__setitem__, Ties.head, 0)
    outer.call(graph)
    graph.run(), outer.run(), outer.explain(), outer.draw()


class Simulation:
    """Its staged code refers to it, and so to its store."""

    def __init__(self, store):
        self.store, self.rate, (self.items, _) = store, 2, fill(store)

    def step(self):
        @kernel
        def mix(item: Row[Items]) -> None:
            rates = {}
            for i in range(300):  # which is first tried as a real loop
                rates["last"] = i + self.rate
            item.y = sum(self.rate * tie.head.x for tie in item.ties)
            for tie in item.ties:
                if tie.w > self.rate:
                    break
                item.y += 1 if tie.w < 0 and tie.w > -self.rate else len(rates)
            while item.y > self.rate:
                item.y /= 2

        @operation
        def reset(item: Row[Items]) -> None:
            item.y = self.rate

        mix(self.items.where(lambda item: item.x > self.rate))
        reset.each(self.items)


def closures(store, _):
    Simulation(store).step()


def solvers(store, _):
    cells, store[Cells.now] = store.add(Cells, (6, 20)), 1
    conjugate_gradients(store, cells, blur, Cells.later, Cells.now).run()
    jacobi(store, cells, blur, Cells.later, Cells.now, diagonal=3).run()


def joins(store, _):
    (items, _), graph = fill(store), Graph(store)
    store.add(Pairs)
    near(items, items), near.using(TREE, TREE)(items, items)
    graph.call(near.using(HASH, HASH), items, items)
    graph.run()


def edits(store, _):
    _, wires, view = store.add(Posts, 9), store.add(Wires, 9), store.add(Wired)
    store[Wires.post] = np.arange(9)
    store.append(Wires, 1, {Wires.post: 0}), store.delete(wires.where(wires.ids() == 3))
    assert len(view) == 8
    cut(wires[0]), store.check(), cut(wires[0])


def meshes(store, _):
    mesh = trimesh.TriMesh(store, (Corners, Sides, Faces), np.eye(3), [[0, 1, 2]])
    kernel(lambda v: None)(mesh.vertices)


def loans(store, _):
    items, _ = fill(store)
    with store.borrow(Items.x), store.borrow(Items.y, order="storage"):
        double(items)


def checkpoints(store, folder):
    items, _ = fill(store)
    pull(items), store.save(folder / "state"), store.load(folder / "state"), pull(items)


def errors(store, _):
    items, ties, graph = store.add(Items, 4), store.add(Ties, 4), Graph(store)
    graph.call(lambda: (add(items, 1), push(ties)))
    for mistake in (
        lambda: insist(items),
        lambda: push(ties),
        lambda: store.__setitem__(Items.x, [1, 2]),
        lambda: store[Cells.now],
        lambda: add(items, "much"),
        lambda: kernel(lambda item: item.z)(items),
        graph.run,
    ):
        with contextlib.suppress(RelalgError):
            mistake()
            pytest.fail("it was not refused")


def broken_checkpoints(store, folder):
    fill(store), store.save(path := folder / "state")
    data = path.read_bytes()
    ramp = np.arange(SIZE, dtype=np.float64).tobytes()
    path.write_bytes(data.replace(ramp, ramp[::-1]))
    with contextlib.suppress(DataError):
        store.load(path)
        pytest.fail("it was not refused")


USES = [kernels, subsets_and_maps, graphs, closures, solvers, joins, edits, meshes, loans]
USES += [checkpoints, errors, broken_checkpoints]


@pytest.fixture
def held(monkeypatch):
    """A function that counts the allocations made since now which are still alive."""
    made, zeros = [], memory.zeros

    def noted(count, dtype):
        made.append(weakref.ref(array := zeros(count, dtype)))
        return array

    def count_alive():
        launch._runs.cache_clear()  # a few small buffers, which all stores share
        return sum(reference() is not None for reference in made)

    monkeypatch.setattr(memory, "zeros", noted)
    gc.disable()
    yield count_alive
    gc.enable()


@pytest.mark.sampled
@pytest.mark.parametrize("use", USES)
def test_a_dropped_store_holds_nothing(use, device, held, tmp_path):
    store = eager_store(device)
    use(store, tmp_path)
    assert held()
    del store
    assert not held()


@kernel
def scale(item: Row[Items], u, v) -> None:
    v[item] = 5 * u[item] - sum(u[tie.head] for tie in item.ties)


@kernel
def scatter(tie: Row[Ties], u, v) -> None:
    v[tie.head] -= u[tie.tail]


@pytest.mark.sampled
@pytest.mark.parametrize("method", [conjugate_gradients, jacobi])
def test_dropped_graphs_and_solvers_give_their_fields_back(method, device, held):
    store = eager_store(device)
    (items, ties), diagonal = fill(store), Field(Items, Float64)
    store[diagonal], store[Items.y] = 5, 0

    def multiply(rows, u, v):
        scale(rows, u, v), scatter(ties, u, v)

    def solve():
        graph = Graph(store)
        graph.call(method(store, items, multiply, Items.y, Items.x, diagonal=diagonal))
        graph.call(store.copy, Items.x, Field(Items, Float64))
        graph.run()
        return held()

    solve()  # which also makes what the store keeps, such as the inverse of a key
    assert len(data_of(items).rows.columns) == 3
    before = held()
    assert solve() > before == held()


def test_sets_rows_graphs_and_arrays_outlive_their_store(device, held):
    store = eager_store(device)
    (items, _), graph = fill(store), Graph(store)
    _, wires, view = store.add(Posts, 3), store.add(Wires, 3), store.add(Wired)
    store[Wires.post], row = [0, 1, 1], items[7]
    graph.call(add, items, 1)
    with store.borrow(Items.x, order="storage") as array:
        pass
    del store, _
    graph.run()
    del graph
    add(items, 2)
    assert cut(wires[0])
    assert (len(view), row_id(view[0].post)) == (1, 1)
    del items, wires, view
    assert (row.x, [tie.head.x for tie in row.ties]) == (10, [11])
    del row
    assert array.shape == (SIZE,)
    assert array[0] in (0, 3)  # which a GPU may not have brought back
    del array
    assert not held()


class Model:
    def __init__(self, device):
        self.store, self.rate = eager_store(device), 2.0
        self.items = self.store.add(Items, 4)

    def gain(self):
        return self.rate


@kernel
def advance(item: Row[Items], simulation) -> None:
    item.x += simulation.gain()


def test_a_kernel_does_not_keep_a_simulation_that_it_was_given(device):
    gc.disable()
    try:
        simulation = Model(device)
        for simulation.rate in (2.0, 2.0, 3.0):
            advance(simulation.items, simulation)
        assert simulation.store[Items.x].tolist() == [7] * 4
        store = weakref.ref(simulation.store)
        del simulation
        assert store() is None
    finally:
        gc.enable()
