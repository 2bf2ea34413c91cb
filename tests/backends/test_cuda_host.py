"""What a store asks of CUDA, as counted by the stand-in: launches, waits and bytes."""

from __future__ import annotations

import gc
import shutil
import threading

import numpy as np
import pytest
from support import cupy_standin
from support.cupy_standin import cupy, gpu

from relalg import (
    DeviceError,
    Field,
    Float32,
    Global,
    Graph,
    Grid2,
    Int32,
    KernelError,
    Relation,
    Row,
    Store,
    Vec2f,
    kernel,
)
from relalg.demos import fluids

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the stand-in needs g++")
N = 1000
START = np.arange(N, dtype=np.float32)


class Dots(Relation):
    x: Field[Dots, Float32]
    y: Field[Dots, Float32]
    unused: Field[Dots, Float32]


class Cells(Grid2):
    v: Field[Cells, Vec2f]


total, turns = Global(Float32), Global(Int32)


@kernel
def shift(d: Row[Dots], by: float) -> None:
    d.x += by


@kernel
def double_into_y(d: Row[Dots]) -> None:
    d.y = 2 * d.x


@kernel
def add_up(d: Row[Dots]) -> None:
    total.value += d.x


@kernel
def demand_positive(d: Row[Dots]) -> None:
    assert d.x >= 0


@kernel
def turn(c: Row[Cells]) -> None:
    c.v = Vec2f(-c.v.y, c.v.x)


def count_a_turn() -> None:
    turns.value += 1


@pytest.fixture(autouse=True)
def standin():
    """Also where there is a real GPU, which counts nothing."""
    was_installed = cupy_standin.installed()
    cupy_standin.install()
    gc.collect()  # freeing another test's memory would count as a wait
    yield
    if not was_installed:
        cupy_standin.uninstall()


def loaded(**options):
    store = Store("cuda", **options)
    dots = store.add(Dots, N)
    store[Dots.x] = START
    return store, dots


def traffic(counts):
    return counts.synchronizations, counts.uploaded, counts.downloaded


def test_launches_neither_wait_nor_move_data():
    store, dots = loaded()
    for step in range(21):
        with gpu.counting() as counts:
            shift(dots, step)
            add_up(dots)
            demand_positive(dots)
        if step:
            assert (counts.launches, counts.kernels_run) == (3, 0)
            assert traffic(counts) == (0, 0, 0)
            assert counts.modules == counts.allocations == 0
    assert np.array_equal(store[Dots.x], START + 210)
    assert store[total] == pytest.approx(21 * START.sum() + N * np.cumsum(range(21)).sum())


def test_a_synchronous_store_waits_for_each_launch():
    _, dots = loaded(synchronous=True)
    shift(dots, 1)
    with gpu.counting() as counts:
        shift(dots, 1)
    assert counts.kernels_run == 1


def test_a_failed_launch_is_raised_by_the_next_read():
    store, dots = loaded()
    shift(dots, -1)
    demand_positive(dots)
    with pytest.raises(KernelError, match="row 0"):
        store[Dots.x]
    assert np.array_equal(store[Dots.x], START - 1)


def test_data_moves_when_needed_and_only_once():
    def fields_moved(action):
        with gpu.counting() as counts:
            action()
        assert max(counts.uploaded % START.nbytes, counts.downloaded % START.nbytes) < 200
        return counts.uploaded // START.nbytes, counts.downloaded // START.nbytes

    store = Store("cuda")
    dots = store.add(Dots, N)

    def load():
        store[Dots.x] = store[Dots.unused] = START

    assert fields_moved(load) == (0, 0)
    assert fields_moved(lambda: double_into_y(dots)) == (1, 0)  # y starts as the device's zeros
    assert fields_moved(lambda: double_into_y(dots)) == (0, 0)
    assert fields_moved(lambda: (store[Dots.x], store[Dots.unused])) == (0, 0)
    assert fields_moved(lambda: store[Dots.y]) == (0, 1)
    assert fields_moved(lambda: store[Dots.y]) == (0, 0)
    assert fields_moved(lambda: shift(dots, 1)) == (0, 0)
    assert fields_moved(load) == (0, 0)  # what is overwritten is not fetched
    assert fields_moved(lambda: store.swap(Dots.x, Dots.y)) == (0, 0)
    assert np.array_equal(store[Dots.x], 2 * START)


def test_a_graph_is_one_launch_and_its_branches_are_taken_on_the_device():
    store, dots = loaded()
    graph = Graph(store)
    with graph.repeat(5):
        graph.scalar(count_a_turn)
        with graph.when(lambda: turns.value % 3 == 0):
            graph.call(shift, dots, 100)
        with graph.otherwise():
            graph.call(shift, dots, 1)
    graph.run()
    with gpu.counting() as counts:
        for _ in range(3):
            graph.run()
    assert (counts.graph_launches, counts.launches, counts.kernels_run) == (3, 0, 0)
    assert traffic(counts) == (0, 0, 0)
    assert np.array_equal(store[Dots.x], START + 6 * 100 + 14)


def test_a_loop_ends_on_the_device_and_the_host_looks_once_a_batch():
    store, dots = loaded()
    graph = Graph(store)
    with graph.loop_while(lambda: turns.value < 43, limit=100):
        graph.scalar(count_a_turn)
        graph.call(shift, dots, 1)
    graph.run()
    store[turns] = 0
    with gpu.counting() as counts:
        graph.run()
    assert counts.graph_launches <= 43 // 8 + 1
    assert counts.downloads <= counts.graph_launches
    assert counts.downloaded < START.nbytes
    assert np.array_equal(store[Dots.x], START + 86)


def test_a_graph_keeps_its_memory_and_follows_a_reload():
    store, dots = loaded()
    graph = Graph(store)
    graph.call(double_into_y, dots)
    graph.run()
    store[Dots.x] = -START
    gc.collect()
    graph.run()
    assert np.array_equal(store[Dots.y], -2 * START)


def test_borrow_lends_the_devices_own_memory():
    store, start = Store("cuda"), np.random.default_rng(0).random((12, 10, 2), np.float32)
    cells = store.add(Cells, (12, 10))
    store[Cells.v] = start
    turn(cells)
    with gpu.counting() as counts:
        with store.borrow(Cells.v) as v:
            assert isinstance(v, cupy.ndarray)
            assert v.shape == start.shape
            v[..., 0] *= 3
        turn(cells)
    assert traffic(counts) == (0, 0, 0)
    assert counts.copied == 0
    assert np.array_equal(store[Cells.v], -start * np.float32([1, 3]))


def test_the_fluids_fft_stays_on_the_device():
    ours, oracle = (fluids.Fluid(Store(name), 8, 1e-3, None) for name in ("cuda", "python"))
    for fluid in (ours, oracle):
        fluid.store[fluids.Cells.vel] = np.random.default_rng(0).normal(size=(8, 8, 2))
        fluid.step()
    with gpu.counting() as counts:
        ours.step()
    oracle.step()
    assert traffic(counts) == (0, 0, 0)
    np.testing.assert_allclose(
        ours.store[fluids.Cells.vel], oracle.store[fluids.Cells.vel], atol=1e-5
    )


@pytest.mark.parametrize("non_blocking", [False, True])
def test_work_keeps_its_order_across_streams_and_threads(non_blocking):
    store, dots = loaded()
    shift(dots, 1)
    with cupy.cuda.Stream(non_blocking=non_blocking):
        double_into_y(dots)
        with store.borrow(Dots.y, order="storage") as y:
            y += 5
    thread = threading.Thread(target=store.swap, args=(Dots.x, Dots.y))
    thread.start()
    thread.join()
    with cupy.cuda.Stream.ptds:
        double_into_y(dots)
    assert np.array_equal(store[Dots.y], 2 * (2 * (START + 1) + 5))


def test_a_full_device_is_an_error_that_loses_nothing(monkeypatch):
    store, dots = loaded()
    shift(dots, 1)
    graph = Graph(store)
    graph.call(shift, dots, 1)
    graph.call(double_into_y, dots)
    with monkeypatch.context() as patch:
        patch.setattr(gpu, "capacity", gpu.capacity - gpu.free_memory() + START.nbytes // 2)
        for too_much in (lambda: double_into_y(dots), graph.run, store.borrow(Dots.y).__enter__):
            with pytest.raises(DeviceError, match="memory is full"):
                too_much()
        with pytest.raises(DeviceError, match="memory is full"):
            Store("cuda")
        shift(dots, 1)
        assert np.array_equal(store[Dots.x], START + 2)
        assert not store[Dots.y].any()
    graph.run()
    assert np.array_equal(store[Dots.y], 2 * (START + 3))


def test_a_dropped_store_gives_its_memory_back():
    free = gpu.free_memory()
    store, dots = loaded()
    graph = Graph(store)
    graph.call(double_into_y, dots)
    graph.run()
    shift(dots, 1)
    assert gpu.free_memory() <= free - 2 * START.nbytes
    del store, dots, graph
    gc.collect()
    assert gpu.free_memory() >= free


def test_a_lost_device_is_an_error_and_not_a_hang(monkeypatch):
    store, dots = loaded()
    shift(dots, 1)
    monkeypatch.setattr(gpu, "failure", 702)
    for use in (store.synchronize, lambda: store[Dots.x], lambda: shift(dots, 1)):
        with pytest.raises(DeviceError, match="LaunchTimeout"):
            use()


@pytest.mark.parametrize("block_size", [32, 96, 1024])
def test_the_block_size_can_be_chosen(block_size):
    store, dots = loaded(block_size=block_size)
    graph = Graph(store)
    graph.call(add_up, dots)
    for run in (lambda: shift(dots, 1), graph.run):
        gpu.launched.clear()
        run()
        assert {launch.block for launch in gpu.launched} == {(block_size, 1, 1)}
    assert store[total] == (START + 1).sum()


def test_the_block_size_otherwise_comes_from_occupancy(monkeypatch):
    monkeypatch.setattr(cupy.cuda.driver, "occupancyMaxPotentialBlockSize", lambda *_: (2, 160))

    @kernel
    def negate(d: Row[Dots]) -> None:
        d.x = -d.x

    store, dots = loaded()
    negate(dots)
    assert gpu.launched[-1].block == (160, 1, 1)
    assert np.array_equal(store[Dots.x], -START)
