import numpy as np
import pytest
from support.shaders import Sketch, column, const, downloaded, uploaded
from support.wgpu_shaders import UFUNCS, assert_same, driver, reducible, reductions, run

from relalg.backends.gpu.driver import Dispatch
from relalg.staging.ir.shaders import Address, Contribute, Fetch, GlobalReduction
from relalg.staging.ir.types import Scalar

pytestmark = pytest.mark.wgpu


def contribute(sketch, binding, value, how="add", offset=0):
    sketch.emit(
        Contribute(GlobalReduction(Address(binding, offset), value.type, how), args=(value,))
    )


@pytest.mark.parametrize(
    ("device", "kind"),
    [("full", kind) for kind in Scalar] + [("bare", Scalar.F32), ("bare", Scalar.I16)],
    ids=str,
)
def test_every_reduction(device, kind):
    rng, hows, count = np.random.default_rng(kind.bits), reductions(kind), 1001
    start = np.array([reducible(rng, kind, how, 1, count)[0] for how in hows])
    terms = np.array([reducible(rng, kind, how, count, count) for how in hows])
    b, size = Sketch(), kind.dtype.itemsize
    for row, how in enumerate(hows):
        value = b.emit(Fetch(kind, column(1, kind, row * count * size), args=(b.thread,)))
        contribute(b, 2, value, how, row * size)
    expected = [
        UFUNCS[how].reduce(row, initial=first, dtype=kind.dtype)
        for how, row, first in zip(hows, terms, start, strict=True)
    ]
    assert_same(run(driver(device), b, count, terms, start)[1], np.array(expected))


@pytest.mark.parametrize("how", ["minimum", "maximum"])
@pytest.mark.parametrize("where", [0, 77, 999])
def test_a_nan_spoils_an_extreme(how, where):
    values, b = np.arange(1000, dtype=np.float32), Sketch()
    values[where] = np.nan
    contribute(b, 2, b.load(1, Scalar.F32), how)
    assert np.isnan(run(driver(), b, len(values), values, np.zeros(1, np.float32))[1][0])


@pytest.mark.parametrize("device", ["full", "bare"])
@pytest.mark.parametrize("block", [32, 96, None])
def test_each_thread_counts_once_at_every_depth_of_the_tree(device, block):
    b = Sketch()
    contribute(b, 1, b.op("add", b.thread, const(1)))
    for count in (1, 31, 32, 33, 96, 256, 257, 32 * 256, 32 * 256 + 1, 70_000):
        (total,) = run(driver(device), b, count, np.array([5], np.int32), block=block)
        assert total.view(np.uint32)[0] == 5 + count * (count + 1) // 2


def test_many_global_reductions_in_the_largest_block():
    b, count, kinds = Sketch(), 3000, [Scalar.I64, Scalar.I32, Scalar.F64] * 5
    for slot, kind in enumerate(kinds):
        contribute(b, 1, b.cast(b.op("add", b.thread, const(slot)), kind), offset=8 * slot)
    block = driver().target.largest_block
    (found,) = run(driver(), b, count, np.zeros((len(kinds), 8), np.uint8), block=block)
    totals = [row.view(kind.dtype)[0] for row, kind in zip(found, kinds, strict=True)]
    assert totals == [sum(range(slot, slot + count)) for slot in range(len(kinds))]


def test_float_sums_are_as_accurate_as_pairwise_ones():
    term, count = np.float32(0.1), 1_000_000
    across, within = Sketch(), Sketch()
    contribute(across, 1, const(term, Scalar.F32))
    within.repeat(const(count // 20), lambda _: contribute(within, 1, const(term, Scalar.F32)))
    for b, threads in ((across, count), (within, 20)):
        (total,) = run(driver(), b, threads, np.zeros(1, np.float32))
        assert float(total[0]) == pytest.approx(float(term) * count, rel=4e-7)


def test_a_compensated_sum_can_be_infinite():
    b = Sketch()
    b.repeat(const(3), lambda turn: contribute(b, 2, b.load(1, Scalar.F32, turn)))
    terms = np.array([1, np.inf, 1], np.float32)
    assert run(driver(), b, 5, terms, np.zeros(1, np.float32))[1][0] == np.inf


def test_recorded_global_reductions_feed_the_next_dispatch():
    device, summing, using = driver(), Sketch(), Sketch()
    contribute(summing, 2, summing.load(1, Scalar.U32))
    using.store(1, using.load(2, Scalar.U32, const(0)), reduction="add")
    values, total = np.arange(70_000, dtype=np.uint32), np.ones(1, np.uint32)
    memories = device.allocate(4), uploaded(device, values), uploaded(device, total)
    replay = device.record(
        [Dispatch(b.shader(bindings=3), memories, b"", len(values)) for b in (summing, using)]
    )
    for _ in range(3):
        replay()
        total += values.sum(dtype=np.uint32)
        values += total
    assert_same(downloaded(memories[1], np.uint32), values)
