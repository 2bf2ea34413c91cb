"""How a compiled graph runs: native calls, fusion, barriers and Ctrl-C."""

import contextlib
import signal

import numpy as np
import pytest
from support import items as ring
from support.devices import COMPILED, eager_store
from support.items import SIZE, Items, Ties, add, count, double, lift, push, tally, tick, total

from relalg import Field, Graph, Grid2, Int32, Store, index, kernel, locate
from relalg.backends.cpu.runtime.assembler import Assembler
from relalg.backends.memory import Buffer

pytestmark = pytest.mark.devices(*COMPILED)

RAMP = np.arange(SIZE, dtype=float)


@pytest.fixture
def store(device):
    store = eager_store(device)
    ring.fill(store)
    return store


@pytest.fixture
def calls(monkeypatch):
    """Has an entry for each native call."""
    made, make = [], Assembler.job

    def counting(assembler):
        job = make(assembler)
        return lambda: made.append(job) or job()

    monkeypatch.setattr(Assembler, "job", counting)
    return made


def schedule(graph):
    return [line.strip() for line in graph.explain().splitlines()[1:]]


@pytest.mark.devices("cpu")
def test_a_run_is_one_native_call(store, calls):
    graph = Graph(store)
    graph.call(store.__setitem__, Items.x, RAMP[::-1])
    with graph.loop_while(lambda: count.value < 4, limit=9):
        graph.scalar(tick)
        with graph.when(lambda: count.value > 2), graph.repeat(3):
            graph.call(ring.pull, store.all(Items))
            graph.swap(Items.x, Items.y)
        with graph.otherwise():
            graph.call(store.copy, Items.x, Items.y)
    graph.run()
    assert len(calls) == 1
    assert (store[Items.x] == np.roll(RAMP[::-1], -6)).all()


@pytest.mark.devices("cpu")
def test_the_host_steps_in_only_where_an_inverted_key_changes(store, calls):
    graph = Graph(store)
    for _ in range(2):
        with graph.repeat(10):
            graph.call(ring.pull, store.all(Items))
        graph.call(ring.flip, store.all(Ties))
    graph.run()
    assert len(calls) == 4
    assert (store[Items.y] == np.roll(RAMP, 1)).all()


def test_launches_on_the_same_fields_are_fused(store):
    graph, items = Graph(store), store.all(Items)
    graph.call(add, items, 1)
    graph.call(double, items)
    graph.call(tally, items)
    graph.call(add, items, 2)
    graph.run()
    assert schedule(graph) == ["add + double + tally", "add"]
    assert (store[Items.x] == RAMP + 3).all()
    assert (store[Items.y] == 2 * RAMP + 2).all()
    assert store[total] == RAMP.sum() + SIZE


@kernel
def normalise(item):
    item.x /= total.value


def test_launches_that_need_a_barrier_keep_it(store):
    graph, items = Graph(store), store.all(Items)
    graph.call(tally, items)
    graph.call(normalise, items)
    graph.call(ring.pull, items)
    graph.call(add, items.where(RAMP < 5), 1)
    graph.call(tally, items)
    graph.run()
    assert schedule(graph) == ["tally", "normalise", "pull", "add", "tally"]
    assert (store[Items.y] == np.roll(RAMP, -1) / RAMP.sum()).all()


def test_a_reduction_into_the_own_row_lands_before_it_is_read(store):
    @kernel
    def bump(item):
        item.x += 1
        for tie in item.ties:
            tie.head.x *= 1

    graph = Graph(store)
    graph.call(bump, store.all(Items))
    graph.call(double, store.all(Items))
    graph.run()
    assert (store[Items.y] == 2 * RAMP + 2).all()


@pytest.mark.parametrize("shared", [False, True])
def test_unrelated_launches_overlap_unless_they_share_records(store, shared, device):
    store.pin_layout([Items.y, Items.p] if shared else Items.p, "aos")
    graph = Graph(store)
    graph.call(push, store.all(Ties))
    graph.call(lift, store.all(Items))
    graph.run()
    overlap = device == "cpu" and not shared  # a GPU takes its launches in turn
    assert schedule(graph) == (["push | lift"] if overlap else ["push", "lift"])
    assert (store[Items.y] == np.roll(RAMP, -1)).all()
    assert (store[Items.p] == [0, 0, 1]).all()


class Cells(Grid2, periodic=True):
    pass


old, new = Field(Cells, Int32), Field(Cells, Int32)


@kernel
def shift(c):
    new[c] = old[c(-1, 2)] + 1


def test_a_large_grid_is_tiled_unforced_and_ctrl_c_stops_its_tiles():
    store, data = Store(threads=2), np.arange(1700 * 1600).reshape(1700, 1600)
    cells, graphs = store.add(Cells, data.shape), (Graph(store), Graph(store))
    for graph, times in zip(graphs, (2**40, 101), strict=True):
        with graph.repeat(times):
            graph.call(shift, cells)
            graph.swap(old, new)
        assert "tiled in time" in graph.explain()
    with ctrl_c():
        graphs[0].run()
    store[old] = data
    graphs[1].run()
    assert (store[old] == np.roll(data, (101, -202), (0, 1)) + 101).all()
    assert (store[new] == np.roll(data, (100, -200), (0, 1)) + 100).all()


def test_a_scatter_lands_where_an_index_that_wraps_leads(device):
    @kernel
    def throw(c):
        new[locate(Cells, index(c) * 2**30)] += 1

    stores = eager_store(device, threads=4), Store("python")
    for store in stores:
        throw(store.add(Cells, (7, 3)))
    assert stores[0][new].tolist() == stores[1][new].tolist()


@contextlib.contextmanager
def ctrl_c():
    """A timer of processor time, so that it rings while the block is at work."""
    usual = signal.signal(signal.SIGVTALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, usual)


def assert_consistent(store):
    """The fields hold the two arrays either way round, and kernels see what the host does."""
    x, y = store[Items.x], store[Items.y]
    assert sorted([x.tolist(), y.tolist()]) == [[0] * SIZE, RAMP.tolist()]
    store[total] = 0
    tally(store.all(Items))
    assert store[total] == x.sum()


@pytest.mark.parametrize("layout", ["soa", "aos"])
def test_ctrl_c_stops_an_endless_graph(store, layout):
    store.pin_layout(Items, layout)
    graph = Graph(store)
    with graph.loop_while(lambda: count.value >= 0, limit=2**62):
        graph.swap(Items.x, Items.y)
        graph.call(tally, store.all(Items))
    graph.explain()
    for _ in range(3):
        with ctrl_c():
            graph.run()
        if layout == "soa":  # a swap within records is a launch, which may stop half done
            assert_consistent(store)
    assert (store[Items.x] + store[Items.y] == RAMP).all()


def test_loops_of_nothing_end_at_once(store):
    graph = Graph(store)
    with graph.repeat(2**62), graph.repeat(0):
        graph.scalar(tick)
    graph.run()
    assert store[count] == 0


def test_ctrl_c_just_after_a_native_call_leaves_swaps_whole(store, monkeypatch):
    graph, adopt, turns = Graph(store), Buffer.adopt, iter([False, True])
    graph.swap(Items.x, Items.y)
    graph.explain()

    def interrupted(buffer, other):
        if next(turns, False):
            raise KeyboardInterrupt
        adopt(buffer, other)

    monkeypatch.setattr(Buffer, "adopt", interrupted)
    with pytest.raises(KeyboardInterrupt):
        graph.run()
    assert (store[Items.y] == RAMP).all()
    assert_consistent(store)
