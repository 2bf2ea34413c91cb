"""Stores and atomic reductions, with the adapter's own atomics and without them."""

import numpy as np
import pytest
from support.shaders import Sketch, column, const
from support.wgpu_shaders import UFUNCS, assert_same, driver, reducible, reductions, run

from relalg import DeviceError
from relalg.backends.wgpu.bundles import bundles
from relalg.staging.ir.shaders import Address, Fetch, FetchAdd, Put
from relalg.staging.ir.types import Scalar

pytestmark = pytest.mark.wgpu


def scatter(device, kind, hows):
    """All the reductions go into one buffer, as the slots of one field do."""
    rng, count, width = np.random.default_rng(kind.bits), 3000, 24
    where = rng.integers(0, width - 1, count).astype(np.int32)
    start = np.array([reducible(rng, kind, how, width, 1) for how in hows])
    terms = np.array([reducible(rng, kind, how, count, count // width) for how in hows])
    b, size = Sketch(), kind.dtype.itemsize
    target = b.load(1, Scalar.I32)
    for row, how in enumerate(hows):
        value = b.emit(Fetch(kind, column(2, kind, row * count * size), args=(b.thread,)))
        b.store(3, value, target, how, offset=row * width * size)
    found = run(driver(device), b, count, where, terms, start)[-1]
    for how, row, expected, values in zip(hows, found, start, terms, strict=True):
        with np.errstate(all="ignore"):
            UFUNCS[how].at(expected, where, values)
        assert_same(row, expected, how)


@pytest.mark.parametrize("kind", Scalar, ids=str)
def test_reductions(kind):
    scatter("full", kind, reductions(kind))


@pytest.mark.parametrize(("device", "native"), [("full", True), ("bare", False)])
def test_float_sums_swap_only_when_they_must(device, native):
    scatter(device, Scalar.F32, ["add"])
    b = Sketch()
    b.store(1, const(1, Scalar.F32), reduction="add")
    native &= "shader-float32-atomic" in driver().target.features
    assert ("CompareExchange" not in driver(device).source(b.shader(bindings=2))) == native


@pytest.mark.parametrize("kind", [Scalar.I64, Scalar.U64], ids=str)
def test_long_integers_reduce_in_halves_without_long_atomics(kind):
    scatter("plain", kind, ["add", "and", "or", "xor"])


@pytest.mark.parametrize(("kind", "how"), [(Scalar.F64, "add"), (Scalar.I64, "minimum")])
def test_what_cannot_be_done_in_halves_is_refused(kind, how):
    with pytest.raises(DeviceError, match=f"sketch needs an atomic {how} on {kind}.*int64-atomic"):
        scatter("plain", kind, [how])


@pytest.mark.parametrize("device", ["full", "plain"])
def test_one_buffer_holds_every_type(device):
    """A packed record, whose neighbours in a word belong to other slots."""
    kinds = [Scalar.BOOL, Scalar.I8, Scalar.U16, Scalar.F32, Scalar.I64, Scalar.I32, Scalar.U32]
    record = np.dtype([(kind.name, kind.dtype) for kind in kinds] + [("F64", "f8")])
    hows = ["or", "add", "maximum", "add", "add", "minimum", "maximum"]
    count, b = 500, Sketch()
    row, expected = b.op("mod", b.thread, const(7)), np.zeros(7, record)
    number, numbers = b.op("sub", b.thread, const(200)), np.arange(count) - 200
    for kind, how in zip(kinds, hows, strict=True):
        address = Address(1, record.fields[kind.name][1], (record.itemsize,))
        b.emit(Put(address, how, args=(row, b.cast(number, kind))))
        UFUNCS[how].at(expected[kind.name], np.arange(count) % 7, numbers.astype(kind.dtype))
    last = Address(1, record.fields["F64"][1], (record.itemsize,))
    b.emit(Put(last, args=(row, b.cast(row, Scalar.F64))))
    expected["F64"] = np.arange(7)
    assert run(driver(device), b, count, np.zeros(7, record))[0].tolist() == expected.tolist()


@pytest.mark.parametrize("kind", [Scalar.BOOL, Scalar.I8, Scalar.U8, Scalar.I16], ids=str)
def test_narrow_stores_leave_their_neighbours_alone(kind):
    rng, size = np.random.default_rng(2), kind.dtype.itemsize
    source, before = (reducible(rng, kind, "xor", n, 1) for n in (2000, 6003))
    b = Sketch()
    pair, odd = b.op("floordiv", b.thread, const(2)), b.op("mod", b.thread, const(2))
    b.emit(Put(Address(2, size, (5 * size, size)), args=(pair, odd, b.load(1, kind))))
    found = run(driver("bare"), b, len(source), source, before)[1]
    rows = np.arange(len(source))
    before[1 + rows // 2 * 5 + rows % 2] = source
    assert_same(found, before)


@pytest.mark.parametrize("kind", [Scalar.F32, Scalar.F64], ids=str)
def test_long_runs_of_reductions_keep_their_order(kind):
    count, b = 50, Sketch()
    values, expected = np.arange(count, dtype=kind.dtype), np.ones((3, count), kind.dtype)
    x = b.load(1, kind)

    def series(how):
        for n in range(9):
            term = b.op("add", x, const(n, kind))
            b.store(2, term, reduction=how, offset=n % 3 * values.nbytes)
            expected[n % 3] = UFUNCS[how](expected[n % 3], values + n)

    series("add")
    series("minimum")
    series("add")
    b.store(1, b.load(2, kind))
    seen = expected[0].copy()
    series("add")
    before = expected[:, ::2].copy()
    b.branch(b.cast(b.op("and", b.thread, const(1)), Scalar.BOOL), lambda: series("add"))
    expected[:, ::2] = before
    assert [len(bundle) for bundle in bundles(tuple(b.body))] == [9] * 5
    found = run(driver(), b, count, values, np.ones_like(expected))
    assert_same(found[0], seen)
    assert_same(found[1], expected)


def test_claims_give_what_was_there():
    count, b = 1000, Sketch()
    ticket = b.emit(FetchAdd(Scalar.I32, Address(1), "add", args=(const(1),)))
    b.store(2, ticket)
    b.store(3, b.emit(FetchAdd(Scalar.I32, Address(1, 4), "minimum", args=(const(-5),))))
    zeros = np.zeros(count, np.int32)
    head, tickets, seen = run(driver(), b, count, np.array([3, 9], np.int32), zeros, zeros)
    assert head.tolist() == [3 + count, -5]
    assert sorted(tickets) == list(range(3, 3 + count))
    assert sorted(seen) == [-5] * (count - 1) + [9]
