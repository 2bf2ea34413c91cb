"""The order of work, what is kept alive, and how the driver fails."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.shaders import Sketch, const, downloaded, packed, uploaded
from support.wgpu_shaders import assert_same, driver

from relalg import DeviceError
from relalg.backends.gpu.driver import Dispatch
from relalg.backends.wgpu import queue
from relalg.backends.wgpu.driver import WgpuDriver
from relalg.staging.ir.types import Scalar

pytestmark = pytest.mark.wgpu


class Hash:
    """A number on the device that tells which uniforms it was given, and in what order."""

    def __init__(self, device):
        b = Sketch()
        old = b.op("mul", b.load(1, Scalar.U32), const(31, Scalar.U32))
        b.store(1, b.op("add", old, b.uniform(Scalar.U32)))
        self.shader, self.memories = b.shader(bindings=2), (device.allocate(4), device.allocate(4))

    def step(self, number):
        return Dispatch(self.shader, self.memories, packed(np.uint32(number)), 1)

    def found(self):
        return downloaded(self.memories[1], np.uint32)[0]

    @staticmethod
    def of(numbers):
        return sum(n * pow(31, i, 2**32) for i, n in enumerate(reversed(numbers))) % 2**32


def counted(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: (calls.append(a), real(*a, **k))[1])
    return calls


@pytest.mark.parametrize("size", [0, 1, 3, 4, 5, 18, 1001])
def test_transfers_touch_only_the_first_bytes(size):
    memory, rng = driver().allocate(size), np.random.default_rng(size)
    expected = np.zeros(size, np.uint8)
    for length in (0, size, size // 2, max(size - 1, 0), min(size, 2)):
        expected[:length] = data = rng.integers(1, 256, length, np.uint8)
        memory.upload(data)
        data[:] = 0
        assert_same(downloaded(memory, np.uint8), expected)
        memory.download(data)
        assert_same(data, expected[:length])


def test_large_transfers_go_in_chunks(monkeypatch):
    monkeypatch.setattr(queue, "CHUNK", 1024)
    data = np.random.default_rng(0).integers(0, 256, 5003, np.uint8)
    assert_same(downloaded(uploaded(WgpuDriver(), data), np.uint8), data)


def test_uploads_and_replays_take_their_turn():
    device = driver()
    h = Hash(device)
    replay = device.record([h.step(3), h.step(4)])
    device.launch(h.step(1))
    h.memories[1].upload(np.array([9, 0, 0, 0], np.uint8))
    device.launch(h.step(2))
    replay()
    device.launch(h.step(5))
    replay()
    device.record([])()
    assert h.found() == Hash.of([9, 2, 3, 4, 5, 3, 4])


def test_launches_are_batched_and_the_backlog_is_bounded(monkeypatch):
    device = driver()
    h = Hash(device)
    device.wait()
    monkeypatch.setattr(queue, "BACKLOG", 5)
    lists = counted(monkeypatch, device.queue.device.queue, "submit")
    waits = counted(monkeypatch, device.queue, "_map")
    groups = counted(monkeypatch, device.queue.device, "create_bind_group")
    for number in range(5 * queue.BATCH):
        device.launch(h.step(number))
    assert (len(lists), len(waits), len(groups)) == (5, 0, 1)
    for number in range(5 * queue.BATCH, 7 * queue.BATCH):
        device.launch(h.step(number))
    assert len(waits) == 1
    assert h.found() == Hash.of(range(7 * queue.BATCH))


def test_a_replay_is_one_list_and_makes_nothing(monkeypatch):
    device = driver()
    h = Hash(device)
    replay = device.record([h.step(number) for number in range(100)])
    device.wait()
    lists = counted(monkeypatch, device.queue.device.queue, "submit")
    made = [
        counted(monkeypatch, device.queue.device, f"create_{x}") for x in ("buffer", "bind_group")
    ]
    replay()
    assert (len(lists), made) == (1, [[], []])
    assert h.found() == Hash.of(range(100))


def test_equal_shaders_share_a_pipeline(monkeypatch):
    device = WgpuDriver()
    compiled = counted(monkeypatch, device.queue.device, "create_compute_pipeline")
    for _ in range(3):
        h = Hash(device)
        device.compile(h.shader, None)
        device.launch(h.step(1))
    assert len(compiled) == 1


@pytest.mark.parametrize("dying", ["shader", "memory"])
def test_caches_keep_nothing_alive(dying):
    device = driver()
    h = Hash(device)
    device.launch(h.step(1))
    group = weakref.ref(next(reversed(device._bound.values()))[0].group)
    device.wait()
    if dying == "shader":
        dead, h.shader = weakref.ref(h.shader), None
    else:
        dead, h.memories = weakref.ref(h.memories[1].buffer), None
    gc.collect()
    assert (dead(), group()) == (None, None)


def test_work_keeps_its_memory():
    device, b = driver(), Sketch()
    b.store(2, b.load(1, Scalar.I32), reduction="add")
    values, out = np.arange(50, dtype=np.int32), device.allocate(200)

    def fleeting():
        return Dispatch(
            b.shader(bindings=3), (device.allocate(4), uploaded(device, values), out), b"", 50
        )

    replay = device.record([fleeting()])
    device.launch(fleeting())
    gc.collect()
    device.wait()
    replay()
    assert_same(downloaded(out, np.int32), 2 * values)


@pytest.mark.smoke
def test_threads_share_the_driver():
    def work(first):
        h = Hash(driver())
        for number in range(first, first + 200):
            driver().launch(h.step(number))
            if number % 37 == 0:
                assert h.found() == Hash.of(range(first, number + 1))
        return h.found()

    firsts = [0, 1000, 2000, 3000]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, firsts)) == [Hash.of(range(n, n + 200)) for n in firsts]


@pytest.mark.parametrize("call", ["create_command_encoder", "submit"])
def test_ctrl_c_neither_drops_nor_repeats_a_launch(call, monkeypatch):
    device = driver()
    h, owner = Hash(device), device.queue.device.queue if call == "submit" else device.queue.device
    real = getattr(owner, call)
    device.launch(h.step(7))
    monkeypatch.setattr(owner, call, lambda *a: (signal.raise_signal(signal.SIGINT), real(*a))[1])
    with pytest.raises(KeyboardInterrupt):
        device.wait()
    monkeypatch.undo()
    assert h.found() == 7


def test_too_large_a_buffer():
    with pytest.raises(DeviceError, match="65,537 bytes, and the adapter's largest has 65,536"):
        driver("cramped").allocate(65_537)


def test_a_lost_device():
    device = WgpuDriver()
    h = Hash(device)
    device.launch(h.step(1))
    device.queue.device.destroy()
    for attempt in (h.found, lambda: device.launch(h.step(2)), device.wait):
        with pytest.raises(DeviceError, match=r"The GPU was lost.*Start the program again"):
            attempt()


PRELUDE = """
import os, signal, sys, threading
import numpy as np
from relalg import DeviceError
from support.shaders import *
from support.wgpu_shaders import *
device, b = driver(), Sketch()
b.repeat(const(30_000), lambda _: b.store(1, const(1), reduction="add"))
memories = device.allocate(4), device.allocate(4 * 64)
slow = Dispatch(b.shader(bindings=2), memories, b"", 64)
def laps():
    return downloaded(memories[1], np.int32)[0] // 30_000
"""


def script(code):
    """What it prints. It must end well, with nothing on stderr."""
    tests = Path(__file__).parents[2]
    environment = {**os.environ, "PYTHONPATH": f"{tests.parent}{os.pathsep}{tests}"}
    environment.pop("XDG_RUNTIME_DIR", None)
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_process_ends_quietly_with_work_in_flight():
    code = """
        device.record([slow] * 20)()
        device.launch(slow)
        print("XDG_RUNTIME_DIR" in os.environ)
    """
    assert script(code) == "False\n"


@pytest.mark.skipif(sys.platform != "linux", reason="it needs POSIX signals")
@pytest.mark.parametrize("then", ["", "print(laps())"])
def test_ctrl_c_ends_the_waiting_but_not_the_work(then):
    code = f"""
        device.record([slow] * 30)()
        try:
            threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
            while True:
                device.wait()
        except KeyboardInterrupt:
            print("stopped")
        {then}
    """
    assert script(code).split() == ["stopped", "30"][: 1 + bool(then)]


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_forked_child_is_refused_and_can_exit():
    code = """
        device.record([slow] * 10)()
        if os.fork() == 0:
            signal.alarm(10)
            for attempt in (device.wait, type(device)):
                try:
                    attempt()
                except DeviceError as error:
                    print("spawn" in str(error))
            sys.exit(0)
        print(os.wait()[1], laps())
    """
    assert script(code).split() == ["True", "True", "0", "10"]


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_a_full_device_says_so_and_goes_on():
    if "llvmpipe" not in driver().capabilities.adapter:
        pytest.skip("only a software adapter's memory is the process's own")
    code = """
        import resource
        device.launch(slow)
        device.wait()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (400 << 20),) * 2)
        try:
            device.allocate(1 << 30)
        except DeviceError as error:
            print(error)
        device.launch(slow)
        print(laps())
    """
    message, laps = script(code).splitlines()
    assert (message.split(".")[0], laps) == ("The device is out of memory", "2")
