"""The driver's host code, on the stand-in for CuPy, which runs all work as late as CUDA may."""

import gc
import os
import signal
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.cuda import standin_driver
from support.cupy_standin import cupy, gpu
from support.shaders import Sketch, downloaded, packed, uploaded

from relalg import DeviceError
from relalg.backends.cuda import driver as cuda
from relalg.backends.gpu.driver import Dispatch
from relalg.staging import ir
from relalg.staging.ir.shaders import Address, Contribute, GlobalReduction
from relalg.staging.ir.types import Scalar

I32 = np.dtype(np.int32)


@pytest.fixture
def driver():
    made = standin_driver()
    yield made
    gc.collect()


def appending():
    """x = 10 * x + digit, so that the result spells the order of the launches."""
    s, digit = Sketch(), ir.Input(Scalar.I32)
    s.store(0, s.op("add", s.op("mul", s.load(0, Scalar.I32), 10), digit))
    return s.shader("append", [digit])


APPEND = appending()


def append(memory, digit, block_size=None):
    return Dispatch(APPEND, (memory,), packed(np.int32(digit)), memory.size // 4, block_size)


@pytest.mark.parametrize("size", [0, 1, 17, 100_000])
def test_memory_starts_at_zero_and_keeps_what_it_is_given(driver, size):
    memory, data = driver.allocate(size), np.arange(size // 2).astype(np.uint8)
    expected = np.append(data, np.zeros(size - len(data)))
    assert not downloaded(memory, np.uint8).any()
    memory.upload(data)
    data[:] = 9
    np.testing.assert_array_equal(downloaded(memory, np.uint8), expected)


def test_a_launch_neither_waits_nor_copies_nor_compiles_again(driver):
    memory = driver.allocate(8)
    driver.launch(append(memory, 1))
    with gpu.counting() as counts:
        for digit in 2, 2, 3:
            driver.launch(append(memory, digit))
        driver.launch(append(memory, 4)._replace(shader=appending()))
    assert {name: n for name, n in vars(counts).items() if n} == {"launches": 4}
    assert downloaded(memory, I32).tolist() == [12234] * 2


def test_a_recording_is_one_graph_that_keeps_its_memory(driver):
    memory = driver.allocate(4)
    dispatches = [append(memory, 1), append(driver.allocate(4), 5), append(memory, 2)]
    replay = driver.record(dispatches)
    del dispatches
    gc.collect()
    assert downloaded(memory, I32) == 0
    with gpu.counting() as counts:
        replay()
        driver.launch(append(memory, 3))
        replay()
        driver.record([])()
    assert (counts.graph_launches, counts.launches, counts.synchronizations) == (2, 1, 0)
    assert downloaded(memory, I32) == 12312


def test_memory_outlives_its_work_and_is_then_freed(driver):
    gc.collect()
    free = gpu.free_memory()
    driver.launch(append(driver.allocate(4096), 1))
    driver.wait()
    assert gpu.free_memory() == free


@pytest.mark.parametrize(
    ("threads", "asked", "shape"),
    [(5000, None, (20, 256)), (100, None, (2, 64)), (100, 32, (4, 32)), (1025, 1024, (2, 1024))],
)
def test_the_block_size(driver, threads, asked, shape):
    memory = driver.allocate(4 * threads)
    driver.launch(append(memory, 7, asked))
    _, grid, block = gpu.launched[-1]
    assert (grid[0], block[0]) == shape
    assert (downloaded(memory, I32) == 7).all()
    assert driver.compile(APPEND, asked)["block"].startswith(f"{asked or 256} threads")


@pytest.mark.parametrize("asked", [0, 48, 1056])
def test_a_bad_block_size_is_refused(driver, asked):
    with pytest.raises(DeviceError, match="multiple of 32 up to 1024"):
        driver.compile(APPEND, asked)


@pytest.mark.smoke
def test_a_total_takes_only_the_blocks_that_run_at_once(driver):
    s, memory = Sketch(), driver.allocate(4)
    s.emit(Contribute(GlobalReduction(Address(0), Scalar.I32, "add"), args=(s.const(1),)))
    driver.launch(Dispatch(s.shader(), (memory,), b"", 100_001))
    assert gpu.launched[-1].grid[0] == gpu.multiprocessors * 1024 // 256
    assert downloaded(memory, I32) == 100_001


def test_a_view_is_the_memory_itself(driver):
    memory = uploaded(driver, np.arange(8, dtype=I32))
    with gpu.counting() as counts:
        view = driver.view(memory, 4, (2, 2), (4, 16), I32)
    assert not any(vars(counts).values())
    del memory
    assert view.get().tolist() == [[1, 5], [2, 6]]


@pytest.mark.parametrize("kind", ["blocking", "non_blocking", "ptds"])
def test_work_on_the_users_stream_takes_its_turn(driver, kind):
    memory = driver.allocate(4)
    replay = driver.record([append(memory, 5)])
    driver.launch(append(memory, 1))
    with cupy.cuda.Stream(**({} if kind == "blocking" else {kind: True})):
        view = driver.view(memory, 0, (1,), (4,), I32)
        view[...] = view * 10 + 2
        driver.launch(append(memory, 3))
        view[...] = view * 10 + 4
    replay()
    with cupy.cuda.Stream(non_blocking=True):
        assert downloaded(memory, I32) == 12345


def test_threads_with_streams_of_their_own_share_one_order(driver):
    s, memory = Sketch(), driver.allocate(4)
    s.store(0, s.op("add", s.load(0, Scalar.I32), 1))
    count = Dispatch(s.shader(), (memory,), b"", 1)

    def work(_):
        with cupy.cuda.Stream(non_blocking=True):
            for _ in range(25):
                driver.launch(count)
                driver.record([count])()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert downloaded(memory, I32) == 200


def test_another_current_gpu_is_left_current(driver, monkeypatch):
    chosen = [1]
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: chosen[-1])
    monkeypatch.setattr(cupy.cuda.runtime, "setDevice", chosen.append)
    assert driver.queue.submit(lambda _: chosen[-1]) == 0
    assert chosen == [1, 0, 1]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
@pytest.mark.parametrize(("turn", "current", "chosen"), [(1, 0, [1]), (5, 0, [2]), (1, 2, [])])
def test_ranks_take_a_machines_gpus_in_turn(monkeypatch, turn, current, chosen):
    runtime, calls = cupy.cuda.runtime, []
    monkeypatch.setattr(cuda, "_import_cupy", lambda: cupy)
    monkeypatch.setattr(cuda, "_opened", [])
    monkeypatch.setattr(runtime, "getDeviceCount", lambda: 3)
    monkeypatch.setattr(runtime, "getDevice", lambda: current)
    monkeypatch.setattr(runtime, "setDevice", calls.append)
    cuda.choose_gpu(turn)
    assert calls == chosen


def test_ctrl_c_ends_a_wait_and_not_the_work(driver, monkeypatch):
    memory, main = driver.allocate(4), threading.get_ident()
    driver.launch(append(memory, 1))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timers = [threading.Timer(0.05, signal.pthread_kill, (main, signal.SIGINT))]

    def never_done(event):
        if timers:
            timers.pop().start()
        return 600

    try:
        with monkeypatch.context() as patch:
            patch.setattr(cupy.cuda.runtime, "eventQuery", never_done)
            with pytest.raises(KeyboardInterrupt):
                downloaded(memory, I32)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert downloaded(memory, I32) == 1


def test_a_fault_during_a_wait_is_raised_by_name(driver, monkeypatch):
    def faulted(event):
        monkeypatch.setattr(gpu, "failure", 700)
        return 700

    monkeypatch.setattr(cupy.cuda.runtime, "eventQuery", faulted)
    with pytest.raises(DeviceError, match=r"IllegalAddress.*must be restarted"):
        driver.wait()


def test_a_full_gpu_is_an_error_only_after_spare_memory_is_freed(driver, monkeypatch):
    gc.collect()
    monkeypatch.setattr(gpu, "capacity", gpu.capacity - gpu.free_memory() + (1 << 20))
    cycle = [driver.allocate(700_000)]
    cycle.append(cycle)
    with pytest.raises(DeviceError, match=r"memory is full.*make the problem smaller"):
        driver.allocate(700_000)
    del cycle
    assert driver.allocate(700_000).size == 700_000


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("devices", 0, "CUDA_VISIBLE_DEVICES"),
        ("failure", 35, "driver is missing, or too old"),
        ("failure", 3, "spawn"),
        ("compute_capability", (5, 2), "needs sm_60 .* is sm_52"),
    ],
)
def test_a_gpu_that_cannot_be_used_says_what_to_change(driver, monkeypatch, name, value, message):
    monkeypatch.setattr(gpu, name, value)
    with pytest.raises(DeviceError, match=message):
        standin_driver()


def test_a_missing_or_broken_cupy_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setattr(cuda, "_opened", [])
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceError, match=r"needs CuPy.*relalg-sim\[cuda13\].*\[cuda12\]"):
        cuda.open_driver()
    (tmp_path / "cupy.py").write_text("raise ImportError('libcudart.so.13 is gone')")
    monkeypatch.syspath_prepend(tmp_path)
    del sys.modules["cupy"]
    with pytest.raises(DeviceError, match=r"does not load.*\[cuda13\].*libcudart"):
        cuda.open_driver()


def test_a_missing_nvrtc_shows_when_the_device_is_opened(driver, monkeypatch):
    monkeypatch.setattr(cuda, "_opened", [])
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(DeviceError, match=r"NVRTC.*is missing.*\[cuda13\]"):
        cuda.open_driver()


def test_an_image_that_does_not_suit_the_driver(driver, monkeypatch):
    def refuse(path):
        raise cupy.cuda.driver.CUDADriverError(209)

    monkeypatch.setattr(cupy, "RawModule", refuse)
    with pytest.raises(DeviceError, match="Update the driver"):
        driver.compile(APPEND, None)


def test_no_folder_for_temporary_files(driver, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(DeviceError, match="Set TMPDIR"):
        driver.compile(APPEND, None)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_refused_and_the_parent_goes_on(driver, monkeypatch):
    monkeypatch.setattr(cuda, "_opened", [driver])
    memory = driver.allocate(4)
    driver.launch(append(memory, 1))
    with warnings.catch_warnings(action="ignore"):  # of a fork among threads
        child = os.fork()
    if not child:
        refused = 0
        try:
            for use in cuda.open_driver, driver.wait, lambda: driver.launch(append(memory, 2)):
                with pytest.raises(DeviceError, match=r"forked.*spawn"):
                    use()
                refused += 1
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert downloaded(memory, I32) == 1
