"""The stand-in for CuPy computes what CUDA would, and each of its checks can fail."""

import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support.cupy_standin import MisuseError, cupy, gpu

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the stand-in needs g++")
cuda = cupy.cuda
CUDAError = cuda.runtime.CUDARuntimeError

BODIES = {
    "add": "x[i] += n;",
    "race": "x[0] += 1;",
    "atomic": "x[1 + atomicAdd(x, 1)] = i;",
    "swap": "int old = *x, seen; while ((seen = atomicCAS(x, old, old + 1)) != old) old = seen;",
    "reverse": "__shared__ int s[64]; s[t] = i; if (n) __syncthreads(); x[i] = s[63 - t];",
    "shuffles": """x[4 * i] = __shfl_down_sync(~0u, i, 3); x[4 * i + 1] = __shfl_up_sync(~0u, i, 3);
        x[4 * i + 2] = __shfl_xor_sync(~0u, i, 5); x[4 * i + 3] = __shfl_sync(~0u, i, 2, 8);""",
    "early_exit": "if (t >= 16) return; x[i] = __shfl_down_sync(~0u, i, 8);",
    "count": "__shared__ int s; x[i] = __syncthreads_count(t % 4 == 0) + (n ? s : 0);",
    "split_barrier": "if (t < 32) __syncthreads();\n else __syncthreads();",
    "split_warp": "if (t < 16) __shfl_down_sync(~0u, 1, 1);\n __syncthreads();",
    "read_at": "x[0] = x[n];",
    "write_at": "x[n] = 0;",
    "atomic_at": "atomicAdd(x + n, 1);",
    "misaligned": "x[0] = *(int *)((char *)x + n);",
    "local": "int a[4] = {}; x[0] = a[n];",
    "overflow": "x[0] = n + n;",
    "divide": "x[0] = 1 / n;",
    "shift": "x[0] = 1 << n;",
    "convert": "x[0] = (int)(n * 1e9f);",
}
TEXT = "".join(
    f'extern "C" __global__ void __launch_bounds__(256) {name}(int *x, int n) {{\n'
    f"int t = threadIdx.x, i = blockIdx.x * blockDim.x + t; {body}\n}}\n"
    for name, body in BODIES.items()
)


def kernel(name):
    return cupy.RawModule(code=TEXT).get_function(name)


def run(name, n=0, blocks=1, threads=64, size=64):
    x = cupy.zeros(size, np.int32)
    kernel(name)((blocks,), (threads,), (x, np.int32(n)))
    return x.get()


def add(x, n=1, stream=None):
    kernel("add")((1,), (x.size,), (x, np.int32(n)), stream=stream)


def test_atomics_lose_nothing_and_a_race_does():
    taken = run("atomic", blocks=5, size=321)
    assert taken[0] == 320
    assert sorted(taken[1:]) == list(range(320))
    assert list(taken[1::64] // 64) != list(range(5))
    assert list(taken[1:65]) != sorted(taken[1:65])
    assert run("swap", blocks=5)[0] == 320
    assert run("race", blocks=5)[0] < 320


def test_a_barrier_orders_shared_memory_and_its_absence_shows():
    expected = np.arange(192).reshape(3, 64)[:, ::-1].ravel()
    assert np.array_equal(run("reverse", 1, blocks=3, size=192), expected)
    assert not np.array_equal(run("reverse", 0, blocks=3, size=192), expected)
    assert set(run("count")) == {16}
    assert run("count", 1).min() > 1 << 30


def test_shuffles_stay_within_their_warp():
    i = np.arange(64)
    down, up, xor, index = run("shuffles", size=256).reshape(64, 4).T
    assert np.array_equal(down, np.where(i % 32 < 29, i + 3, i))
    assert np.array_equal(up, np.where(i % 32 >= 3, i - 3, i))
    assert np.array_equal(xor, i ^ 5)
    assert np.array_equal(index, i // 8 * 8 + 2)
    after_exit = run("early_exit")
    assert list(after_exit[:8]) == list(range(8, 16))
    assert after_exit[8:16].min() > 1 << 30


@pytest.mark.parametrize(
    ("name", "harmless", "harmful", "message"),
    [
        ("read_at", 63, 64, "read of 4 bytes"),
        ("read_at", 0, -1, "out of bounds"),
        ("write_at", 63, 64, "write of 4 bytes"),
        ("write_at", 63, 1 << 30, "out of bounds"),
        ("atomic_at", 63, 64, "atomic of 4 bytes"),
        ("misaligned", 4, 2, "misaligned read"),
        ("local", 3, 4, "outside its array"),
        ("overflow", 1 << 29, 1 << 30, "signed overflow at line"),
        ("divide", 1, 0, "undefined division"),
        ("shift", 30, 32, "undefined shift"),
        ("convert", 2, 3, "conversion out of range"),
    ],
)
def test_undefined_behaviour_is_trapped(name, harmless, harmful, message):
    with pytest.raises(MisuseError, match=f"in the kernel {name}: .*{message}"):
        run(name, harmful)
    run(name, harmless)


@pytest.mark.parametrize(("name", "message"), [("barrier", "wait at lines"), ("warp", "never")])
def test_divergent_waits_are_trapped(name, message):
    with pytest.raises(MisuseError, match=message):
        run(f"split_{name}")


@pytest.mark.parametrize("wrong", [1, 1.0, True, np.uint32(1), np.int16(1), np.float32(1), None])
def test_a_scalar_must_have_the_type_of_its_parameter(wrong):
    with pytest.raises(MisuseError, match="argument 1 of add is int32"):
        kernel("add")((1,), (1,), (cupy.zeros(1, np.int32), wrong))


def test_pointers_and_the_number_of_arguments_are_checked():
    x, one = cupy.zeros(4, np.int32), np.int32(1)
    for args, message in [
        ((x,), "takes 2 arguments, but got 1"),
        ((x, one, one), "but got 3"),
        ((x.data.ptr, one), "is a pointer, but got int64"),
        ((x.view(np.float32), one), "array of float32"),
        ((x.data + 64, one), "outside device memory"),
    ]:
        with pytest.raises(MisuseError, match=message):
            kernel("add")((1,), (1,), args)
    with pytest.raises(TypeError, match="size one"):
        kernel("add")((1,), (1,), (np.zeros(4, np.int32), one))


def test_the_limits_of_a_launch():
    args = (cupy.zeros(512, np.int32), np.int32(1))
    for grid, block in [((1,), (257,)), ((1 << 31,), (1,)), ((1, 65536), (1,)), ((1,), (1, 1, 65))]:
        with pytest.raises(cuda.driver.CUDADriverError, match="INVALID_VALUE"):
            kernel("add")(grid, block, args)
    with pytest.raises(MisuseError, match="at least 1"):
        kernel("add")((0,), (32,), args)
    with pytest.raises(TypeError, match="tuple"):
        kernel("add")(1, 32, args)
    with pytest.raises(cuda.driver.CUDADriverError, match="NOT_FOUND"):
        kernel("absent")


@pytest.mark.parametrize("text", ["#include <math.h>", "void f(long long *x) { atomicAdd(x, 1); }"])
def test_what_nvrtc_lacks_does_not_compile(text):
    with pytest.raises(cuda.compiler.CompileException, match="error"):
        cupy.RawModule(code=text).get_function("f")


def test_memory_is_not_zeroed_and_runs_out(monkeypatch):
    assert cupy.empty(8, np.uint8).get().all()
    monkeypatch.setattr(gpu, "capacity", gpu.capacity - gpu.free_memory() + 1000)
    held = cuda.alloc(600)
    with pytest.raises(cuda.memory.OutOfMemoryError):
        cuda.alloc(600)
    with pytest.raises(CUDAError, match="MemoryAllocation"):
        cuda.Memory(600)
    del held
    assert cuda.Memory(600).size == 600


def test_copies_and_views_stay_within_their_allocation():
    pointer, host = cuda.alloc(16), np.zeros(32, np.uint8)
    with pytest.raises(MisuseError, match="not within one allocation"):
        (pointer + 1).copy_from_host_async(host.ctypes.data, 16)
    with pytest.raises(MisuseError, match="as the host's"):
        pointer.copy_to_host_async(pointer.ptr, 16)
    with pytest.raises(MisuseError, match="does not fit"):
        cupy.ndarray((3,), np.int32, pointer, (8,))
    with pytest.raises(MisuseError, match="misaligned"):
        cupy.ndarray((2,), np.int32, pointer + 2)


def test_nothing_happens_until_a_wait():
    x, host = cupy.zeros(4, np.int32), np.full(4, -1, np.int32)
    with gpu.counting() as counts:
        add(x)
        x.data.copy_to_host_async(host.ctypes.data, 16)
        assert not cuda.Stream.null.done
        assert list(host) == [-1] * 4
        cuda.Stream.null.synchronize()
    assert list(host) == [1] * 4
    assert (counts.launches, counts.synchronizations, counts.downloaded) == (1, 1, 16)


def test_an_upload_reads_pageable_memory_at_once_and_pinned_memory_late():
    x = cupy.empty(4, np.int32)
    pinned = np.frombuffer(cuda.alloc_pinned_memory(16), np.int32, 4)
    for host, expected in [(np.empty(4, np.int32), 1), (pinned, 2)]:
        host[:] = 1
        x.set(host)
        host[:] = 2
        assert x.tolist() == [expected] * 4


@pytest.mark.parametrize("order", ["none", "event", "blocking"])
def test_streams_are_ordered_only_as_cuda_promises(order):
    x, side = cupy.zeros(4, np.int32), cuda.Stream(non_blocking=order != "blocking")
    cuda.Stream.null.synchronize()
    add(x, stream=side)
    if order == "event":
        cuda.Stream.null.wait_event(side.record())
    assert x.tolist() == [order != "none"] * 4
    side.synchronize()


def test_pooled_memory_outlives_only_the_work_of_its_own_stream():
    add(cupy.zeros(4, np.int32))
    cuda.Stream.null.synchronize()
    x, side = cupy.empty(4, np.int32), cuda.Stream(non_blocking=True)
    add(x, 0, side)
    del x
    with pytest.raises(MisuseError, match="freed before"):
        side.synchronize()


def test_freeing_plain_memory_waits():
    memory = cuda.Memory(16)
    with gpu.counting() as counts:
        del memory
    assert counts.synchronizations == 1


def test_a_graph_replays_and_keeps_nothing_alive():
    x, stream = cupy.zeros(4, np.int32), cuda.Stream(non_blocking=True)
    with gpu.counting() as counts:
        stream.begin_capture()
        add(x, 1, stream)
        add(x, 10, stream)
        graph = stream.end_capture()
        graph.launch()
        graph.launch()
        assert x.tolist() == [22] * 4
    assert (counts.launches, counts.graph_launches, counts.kernels_run) == (0, 2, 4)
    del x
    graph.launch()
    with pytest.raises(MisuseError, match="freed before"):
        cuda.Stream.null.synchronize()


@pytest.mark.parametrize(
    ("mode", "act"),
    [
        (None, lambda stream, x: stream.synchronize()),
        (None, lambda stream, x: stream.done),
        (None, lambda stream, x: cuda.runtime.deviceSynchronize()),
        (None, lambda stream, x: add(x, stream=cuda.Stream.null)),
        (cuda.runtime.streamCaptureModeGlobal, lambda stream, x: cuda.Memory(16)),
    ],
)
def test_what_spoils_a_capture(mode, act):
    x, stream = cupy.zeros(4, np.int32), cuda.Stream()
    kernel("add")
    stream.begin_capture(mode)
    with pytest.raises(CUDAError, match="StreamCapture"):
        act(stream, x)
    with pytest.raises(CUDAError, match="Invalidated"):
        stream.end_capture()
    assert x.tolist() == [0] * 4


def test_cupy_itself_refuses_transfers_in_a_capture():
    x = cupy.zeros(4, np.int32)
    with pytest.raises(RuntimeError, match="legacy"):
        cuda.Stream.null.begin_capture()
    with cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for transfer in (x.get, lambda: x.set(np.zeros(4, np.int32))):
            with pytest.raises(RuntimeError, match="is capturing"):
                transfer()
        stream.end_capture()


def test_the_current_stream_belongs_to_a_thread():
    seen = []
    with cuda.Stream() as stream:
        thread = threading.Thread(target=lambda: seen.append(cuda.get_current_stream()))
        thread.start()
        thread.join()
        assert (cuda.get_current_stream(), seen) == (stream, [cuda.Stream.null])


def test_arrays_compute_on_the_device_and_never_mix_with_the_hosts():
    host = np.arange(12, dtype=np.float32).reshape(3, 4)
    x = cupy.asarray(host)
    with gpu.counting() as counts:
        x[1:, ::2] *= 2
        x[...] = np.fft.irfft2(np.fft.rfft2(x) / 2, (3, 4), axes=(0, 1))
        total = np.sqrt(abs(x.T) + 1).sum()
    assert counts.downloads == counts.synchronizations == 0
    host[1:, ::2] *= 2
    assert float(total) == pytest.approx(np.sqrt(host / 2 + 1).sum())
    for mix in (lambda: np.asarray(x), lambda: x + host, lambda: host + x):
        with pytest.raises(TypeError):
            mix()
    with pytest.raises(ValueError, match="non-scalar"):
        x[...] = host


@pytest.mark.slow
def test_every_name_is_one_of_cupys_and_installing_can_be_undone():
    script = """
import functools, sys
try:
    import cupy as real
except ImportError:
    sys.exit(77)
from support import cupy_standin as standin
for path, module in standin.MODULES.items():
    theirs = functools.reduce(getattr, path.split(".")[1:], real)
    for name, value in vars(module).items():
        their = getattr(theirs, name, None)
        if name.startswith("__") or name == "get_default_memory_pool":
            continue
        assert their is not None, (path, name)
        if isinstance(value, int):
            assert value == their, name
        if isinstance(value, type) and issubclass(value, Exception):
            assert value.__bases__ == their.__bases__, name
        elif isinstance(value, type):
            assert not {n for n in dir(value) if n[0] != "_"} - set(dir(their)), name
standin.install()
assert __import__("cupy") is standin.cupy
standin.uninstall()
assert __import__("cupy") is real
"""
    tests = Path(__file__).resolve().parents[1]
    prefix = f"import sys; sys.path[:0] = {[str(tests), str(tests.parent)]}"
    done = subprocess.run([sys.executable, "-c", prefix + script], capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("CuPy is not installed")
    assert done.returncode == 0, done.stderr
