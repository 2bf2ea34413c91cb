"""Dispatches that are past one of the adapter's limits, which are made small here."""

import numpy as np
import pytest
from support.shaders import Sketch, const, downloaded, uploaded
from support.wgpu_shaders import assert_same, driver, run

from relalg import DeviceError
from relalg.backends.gpu.driver import Dispatch
from relalg.staging import ir
from relalg.staging.ir.shaders import Address, Contribute, Fetch, GlobalReduction
from relalg.staging.ir.types import Scalar

pytestmark = pytest.mark.wgpu


@pytest.mark.parametrize(("device", "count"), [("cramped", 22), ("full", 44)])
def test_more_bindings_than_slots(device, count):
    kinds, rows, b = (list(Scalar) * 4)[:count], 37, Sketch()
    arrays = [((np.arange(rows + i) + i) % 50).astype(kind.dtype) for i, kind in enumerate(kinds)]
    expected, total = (
        [array.copy() for array in arrays],
        GlobalReduction(Address(count + 1), Scalar.I64, "add"),
    )
    for i in range(0, count, 2):
        value = b.load(i + 1, kinds[i])
        b.store(i + 2, b.cast(value, kinds[i + 1]), reduction="add" if i % 4 else None)
        b.emit(Contribute(total, args=(b.cast(value, Scalar.I64),)))
        new = arrays[i][:rows].astype(kinds[i + 1].dtype)
        expected[i + 1][:rows] = new + arrays[i + 1][:rows] if i % 4 else new
    b.emit(
        Contribute(total, args=(b.emit(ir.Lookup(Scalar.I64, (*range(rows),), args=(b.thread,))),))
    )
    whole = sum(int(array[:rows].astype(int).sum()) for array in arrays[::2]) + sum(range(rows))
    found = run(driver(device), b, rows, *arrays, np.ones(1, np.int64), block=32)
    for one, other in zip(found, [*expected, np.array([1 + whole])], strict=True):
        assert_same(one, other)
    topics = driver(device).compile(b.shader(bindings=count + 2), 32)
    assert ("bindings" in topics) == (count > driver(device).target.slots)


def test_recorded_dispatches_share_an_arena_and_keep_their_order():
    device, b = driver("cramped"), Sketch()
    for binding in range(1, 12):
        b.store(binding + 1, b.load(binding, Scalar.I32), reduction="add")
    arrays = np.arange(12 * 5, dtype=np.int32).reshape(12, 5)
    status, memories, shader = (
        device.allocate(4),
        [uploaded(device, a) for a in arrays],
        b.shader(bindings=13),
    )
    replay = device.record([Dispatch(shader, (status, *memories[::s]), b"", 5) for s in (1, -1)])
    for _ in range(2):
        replay()
        arrays = arrays.cumsum(0, np.int32)[::-1].cumsum(0, np.int32)[::-1]
    assert_same(np.array([downloaded(memory, np.int32) for memory in memories]), arrays)


@pytest.mark.parametrize(
    "kind", [Scalar.U8, Scalar.I16, Scalar.F32, Scalar.I64, Scalar.F64], ids=str
)
@pytest.mark.parametrize("how", [None, "add", "maximum"])
def test_buffers_larger_than_a_binding(kind, how):
    count, b = 9000 // kind.dtype.itemsize, Sketch()
    source, before = np.random.default_rng(3).integers(0, 100, (2, count)).astype(kind.dtype)
    index = b.op("mod", b.op("mul", b.thread, const(7)), const(count))
    b.store(2, b.load(1, kind, index), index, how)
    threads = min(count, 3000)
    found = run(driver("cramped"), b, threads, source, before)[1]
    touched = np.arange(threads) * 7 % count
    new = {None: source, "add": source + before, "maximum": np.maximum(source, before)}[how]
    before[touched] = new[touched]
    assert_same(found, before)


def test_a_buffer_past_the_real_binding_limit():
    device, b = driver(), Sketch()
    if device.target.piece > 128 << 20:
        pytest.skip("this adapter binds more than a test should allocate")
    count, stride = device.target.piece // 4096 + 3, 1024
    b.store(1, b.thread, b.op("mul", b.thread, const(stride)))
    memory = device.allocate(4 * stride * count)
    device.launch(Dispatch(b.shader(bindings=2), (device.allocate(4), memory), b"", count))
    assert_same(downloaded(memory, np.int32)[::stride], np.arange(count, dtype=np.int32))


def test_more_data_than_all_the_slots_hold():
    b, arrays = Sketch(), [np.zeros(5000, np.int32)] * 2
    b.store(2, b.load(1, Scalar.I32))
    with pytest.raises(DeviceError, match=r"sketch uses more data.*8 buffers of 4,096 bytes"):
        run(driver("cramped"), b, 1, *arrays)


@pytest.mark.parametrize(
    ("device", "count"), [("cramped", 7 * 32 + 1), ("cramped", 1500), ("full", 65_536 * 32 + 5)]
)
def test_more_groups_than_one_axis_holds(device, count):
    b = Sketch()
    b.store(1, const(1, Scalar.U8), reduction="xor")
    if device == "cramped":
        b.emit(Contribute(GlobalReduction(Address(2), Scalar.I32, "add"), args=(b.thread,)))
    marks, total = np.zeros(count + 99, np.uint8), np.zeros(1, np.int32)
    marks, total = run(driver(device), b, count, marks, total, block=32)
    assert marks[:count].all()
    assert not marks[count:].any()
    assert device == "full" or total[0] == sum(range(count))


def test_more_uniforms_than_a_uniform_buffer_holds():
    b, values = Sketch(), np.arange(100) * -(3**30)
    for row in range(len(values)):
        b.store(1, b.uniform(Scalar.I64), const(row))
    assert_same(run(driver("cramped"), b, 1, values * 0, uniforms=values)[0], values)


def test_a_shader_without_long_types_names_none():
    b = Sketch()
    x = b.emit(Fetch(Scalar.F32, Address(1, 2**33, (2**32,)), args=(b.thread,)))
    b.emit(Contribute(GlobalReduction(Address(2), Scalar.F32, "add"), args=(b.op("sin", x),)))
    text = driver().source(b.shader(bindings=3))
    assert not any(name in text for name in ("f64", "i64", "u64"))


def test_a_block_that_is_too_large():
    with pytest.raises(DeviceError, match="block_size is 96, and this adapter's largest is 64"):
        run(driver("cramped"), Sketch(), 1, block=96)
