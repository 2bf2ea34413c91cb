"""Data moves only when it must, and the host and the device never see a stale value."""

import gc
import itertools
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.devices import GPUS, driver_of
from support.items import SIZE, Items, Ties, add, count, double, fill, lift, push, tally, total

from relalg import Field, Float64, Graph, Store, kernel

pytestmark = pytest.mark.devices(*GPUS)
RAMP = np.arange(SIZE, dtype=float)
MANY = 50_000
BYTES = 8 * MANY


@pytest.fixture
def traffic(device, monkeypatch):
    """A function that gives the transfers and the waits since it was last called."""
    driver, events = driver_of(device), []

    def watch(owner, name):
        method = getattr(owner, name)

        def watched(self, *arrays):
            events.append((name, *(array.nbytes for array in arrays)))
            return method(self, *arrays)

        monkeypatch.setattr(owner, name, watched)

    for name in ("upload", "download"):
        watch(type(driver.allocate(4)), name)
    watch(type(driver), "wait")
    return lambda at_least=0: [e for e in take(events) if not at_least or e[1:] >= (at_least,)]


def take(events):
    taken, events[:] = events[:], []
    return taken


@pytest.fixture
def large(device):
    store = Store(device)
    store.add(Items, MANY)
    store[Items.x] = np.arange(MANY)
    return store


def test_a_field_goes_over_once_and_comes_back_once(large, traffic):
    items = large.all(Items)
    assert not traffic(MANY)
    double(items)
    assert traffic(MANY) == [("upload", BYTES)]  # y is still all zeros
    assert (large[Items.x] == np.arange(MANY)).all()
    assert not traffic(MANY)
    for _ in range(2):
        assert (large[Items.y] == 2 * np.arange(MANY)).all()
    assert traffic(MANY) == [("download", BYTES)]
    double(items)
    assert not traffic(MANY)


def test_launches_swaps_and_graphs_neither_move_data_nor_wait(large, traffic):
    items, graph = large.all(Items), Graph(large)
    with graph.repeat(3), graph.when(lambda: total.value > 0):
        graph.call(add, items, 1)

    def step(amount):
        add(items, amount)
        double(items)
        tally(items)
        large.swap(Items.x, Items.y)
        graph.run()

    expected = np.arange(MANY)
    for amount in range(6):
        traffic()
        step(amount)
        expected = 2 * (expected + amount) + 3
        assert amount < 2 or not traffic()
    assert (large[Items.x] == expected).all()


def test_reading_a_global_brings_back_no_field(large, traffic):
    add(large.all(Items), 1)
    tally(large.all(Items))
    traffic()
    assert large[total] == MANY * (MANY + 1) / 2
    assert not traffic(MANY)


def test_a_load_does_not_fetch_what_it_replaces(large, traffic):
    add(large.all(Items), 1)
    traffic()
    large[Items.x] = -np.arange(MANY)
    add(large.all(Items), 1)
    assert traffic(MANY) == [("upload", BYTES)]
    assert (large[Items.x] == 1 - np.arange(MANY)).all()


def test_fills_and_copies_are_made_on_the_device(large, traffic):
    double(large.all(Items))
    traffic()
    large.copy(Items.y, Items.x)
    large[Items.y] = 0.3
    add(large.all(Items), 1)
    assert not traffic(MANY)
    assert (large[Items.x] == 2 * np.arange(MANY) + 1).all()
    assert (large[Items.y] == 0.3).all()


def test_a_field_that_is_dropped_gives_up_its_memory_on_the_device(store, items):
    @kernel
    def keep(item, field):
        field[item] = item.x

    scratch = Field(Items, Float64)
    keep(items, scratch)
    memory = weakref.ref(store._column(scratch).mirror.memory)
    del scratch
    store.synchronize()
    gc.collect()
    assert memory() is None


def test_a_launch_sees_the_values_of_its_own_time(store, items):
    @kernel
    def append(item):
        item.y = 10 * item.y + item.x + total.value

    data = np.empty(SIZE)
    for digit in (1, 2, 3):
        data[:] = digit
        store[Items.x], store[total] = data, digit
        append(items)
    assert (store[Items.y] == 246).all()


@pytest.mark.parametrize("layout", [None, "soa", "aos", "blocks"])
def test_host_and_device_may_take_turns_in_any_order(device, layout):
    def borrow(store, order):
        with store.borrow(Items.x, order=order) as x:
            x += 1
            add(store.all(Items), 1)
            x *= -1

    steps = [
        lambda store: add(store.all(Items), 3),
        lambda store: double(store.all(Items).where(RAMP % 3 == 0)),
        lambda store: lift(store.all(Items)),
        lambda store: push(store.all(Ties)),
        lambda store: store.__setitem__(Items.x, RAMP[::-1]),
        lambda store: store.__setitem__(Items.y, 2),
        lambda store: store.__setitem__(Items.p, RAMP[:, None]),
        lambda store: store.swap(Items.x, Items.y),
        lambda store: store.swap(Items.p, Items.q),
        lambda store: store.copy(Items.y, Items.x),
        lambda store: store.copy(Items.p, Items.r),
        lambda store: borrow(store, "host"),
        lambda store: borrow(store, "storage"),
    ]
    rng, store, oracle = random.Random(layout or ""), Store(device), Store("python")
    fields = Items.x, Items.y, Items.p, Items.q, Items.r
    fill(store), fill(oracle)
    if layout:
        store.pin_layout(Items, layout)
    for number, step in enumerate(rng.choices(steps, k=300)):
        step(store), step(oracle)
        # Reads are rare, since each one brings the two copies together.
        for field in fields if number == 299 else rng.sample(fields, rng.random() < 0.3):
            np.testing.assert_array_equal(store[field], oracle[field], f"after step {number}")


@pytest.mark.parametrize("order", ["host", "storage"])
def test_a_loan_lasts_through_launches_and_graphs(store, items, order):
    graph = Graph(store)
    with graph.repeat(3):
        graph.call(double, items)
        graph.call(add, items, 1)
    add(items, 1)
    with store.borrow(Items.x, order=order) as x, store.borrow(Items.y, order=order) as y:
        assert x.tolist() == (RAMP + 1).tolist()
        x *= 10
        double(items)
        assert y.tolist() == (20 * RAMP + 20).tolist()
        x[:] = y
        graph.run()
        assert (x.tolist(), y.tolist()) == ((20 * RAMP + 23).tolist(), (40 * RAMP + 44).tolist())
        x[0] = -1
    double(items)
    assert store[Items.y].tolist() == [-2, *(40 * RAMP[1:] + 46)]


@pytest.mark.parametrize("shared", [False, True], ids=["a store each", "one store"])
def test_threads_may_launch_run_graphs_and_read_at_once(device, shared):
    stores = [Store(device)] * 2 if shared else [Store(device), Store(device)]
    for store in set(stores):
        fill(store)

    def work(store, amount):
        def note():
            count.value += amount

        graph, seen = Graph(store), []
        with graph.repeat(2):
            graph.call(add, store.all(Items), amount)
            graph.scalar(note)
        for _ in range(30):
            add(store.all(Items), amount)
            graph.run()
            (added,) = set(store[Items.x] - RAMP)
            seen.append(added)
        assert all(b >= a + 3 * amount for a, b in itertools.pairwise(seen))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, stores, (1, 1000)))
    for store, amount in zip(stores, (1001, 1001) if shared else (1, 1000), strict=True):
        assert (store[Items.x] == RAMP + 90 * amount).all()
        assert store[count] == 60 * amount
