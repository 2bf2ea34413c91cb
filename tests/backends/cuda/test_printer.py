"""The printed text, run beside the IR's own definitions, and read by NVRTC."""

import functools
import itertools
import re
import typing

import numpy as np
import pytest
from support.cuda import ARCHITECTURES, need_nvrtc, run
from support.shaders import Sketch, downloaded, uploaded

from relalg import DeviceError, Store
from relalg.backends.cuda import nvrtc, printer
from relalg.backends.gpu.driver import Dispatch
from relalg.staging import ir
from relalg.staging.ir.operations import COMPARISONS, ELEMENTARY, OPERATIONS, cast, identity
from relalg.staging.ir.shaders import Address, Contribute, GlobalReduction
from relalg.staging.ir.types import Scalar

pytestmark = pytest.mark.cuda
each_type = pytest.mark.parametrize("kind", Scalar, ids=str)

ORDERS = ("min", "max", "minimum", "maximum")
OF_ONE = {"not", "neg", "abs", "sqrt", "floor", "ceil", "trunc", "rint"}
OF_ONE |= ELEMENTARY.keys() - {"atan2", "pow", "hypot", "fmod"}


@pytest.fixture
def driver():
    return Store("cuda")._context.device.driver


def edges(kind):
    if kind is Scalar.BOOL:
        return np.array([False, True])
    if kind.is_float:
        limits = np.finfo(kind.dtype)
        sizes = [0, limits.smallest_subnormal, 0.1, 1, 2.5, 127.9, 128, 129, 255.5, 256, 2.0**31]
        sizes += [2.0**32, 2.0**63, 2.0**64, limits.max, np.inf]
        return np.array([*sizes, *(-float(x) for x in sizes), np.nan], kind.dtype)
    low, high, bits = kind.lowest, kind.highest, kind.bits
    numbers = {low, low + 1, -bits, -7, -1, 0, 1, 2, 7, bits - 1, bits, 2**32, high - 1, high}
    return np.array(sorted(x for x in numbers if low <= x <= high), kind.dtype)


def exact_operations(kind):
    names = [*COMPARISONS, *ORDERS, "add", "mul"]
    if kind.is_float:
        return [
            *names,
            "sub",
            "div",
            "neg",
            "copysign",
            "fmod",
            *sorted(OF_ONE - {"not", *ELEMENTARY}),
        ]
    more = ["sub", "neg", "abs", "floordiv", "mod", "shl", "shr"] if kind.is_integer else []
    return [*names, "and", "or", "xor", "not", *more]


def reductions(kind):
    every = typing.get_args(ir.Reduction)
    return [name for name in every if not (kind.is_float and name in ("and", "or", "xor"))]


def assert_same(found, expected, label):
    expected = np.asarray(expected, found.dtype)
    np.testing.assert_array_equal(found, expected, label)
    if found.dtype.kind == "f":
        assert (np.signbit(found) == np.signbit(expected))[found == expected].all(), label


def operations_shader(kind, names):
    s = Sketch()
    a, b = s.load(0, kind), s.load(1, kind)
    results = [s.op(name, *[a, b][: 1 + (name not in OF_ONE)]) for name in names]
    results += [s.op("cast", a, to=target) for target in Scalar]
    for binding, result in enumerate(results, 2):
        s.store(binding, result)
    return s.shader(), [result.type for result in results]


@each_type
def test_every_operation_and_cast_means_what_the_ir_says(driver, kind):
    """Kernels never divide by zero, but the text must not trap if they did."""
    a, b = (grid.ravel() for grid in np.meshgrid(edges(kind), edges(kind)))
    names = exact_operations(kind)
    shader, kinds = operations_shader(kind, names)
    found = run(driver, shader, [a, b, *(np.zeros(len(a), k.dtype) for k in kinds)], len(a))[2:]
    with np.errstate(all="ignore"):
        for name, result in zip(names, found, strict=False):
            operands = [a, b][: 1 + (name not in OF_ONE)]
            assert_same(result, list(map(OPERATIONS[name], *operands)), name)
        for target, result in zip(Scalar, found[len(names) :], strict=True):
            assert_same(result, [cast(x, target) for x in a], f"to {target}")


@pytest.mark.smoke
@pytest.mark.parametrize("kind", [kind for kind in Scalar if kind.is_integer], ids=str)
def test_literal_counts_and_divisors(driver, kind):
    s, a = Sketch(), edges(kind)
    cases = list(itertools.product(("shl", "shr", "floordiv", "mod"), a))
    value = s.load(0, kind)
    for i, (name, b) in enumerate(cases):
        s.store(1, s.op(name, value, s.const(b, kind)), offset=i * a.nbytes)
    _, found = run(driver, s.shader(), [a, np.zeros((len(cases), len(a)), a.dtype)], len(a))
    with np.errstate(all="ignore"):
        assert found.tolist() == [OPERATIONS[name](a, b).tolist() for name, b in cases]
    need_nvrtc()
    assert nvrtc.build(printer.source(s.shader()), 75).startswith(b"\x7fELF")


def constants_shader(kind):
    s, numbers, size = Sketch(), edges(kind), kind.bits // 8
    for i, number in enumerate(numbers):
        s.put(Address(0, i * size), s.const(number, kind))
    s.store(1, s.emit(ir.Lookup(kind, tuple(numbers), args=(s.thread,))))
    uniforms = [ir.Input(kind) for _ in numbers]
    for i, uniform in enumerate(uniforms):
        s.put(Address(2, i * size), uniform)
    return s.shader(uniforms=uniforms)


@each_type
def test_literals_tables_and_uniforms_keep_every_bit(driver, kind):
    numbers = edges(kind)
    arrays = [np.zeros_like(numbers)] * 3
    for found in run(driver, constants_shader(kind), arrays, len(numbers), numbers):
        assert found.tobytes() == numbers.tobytes()


def reductions_shader(kind):
    """For each reduction, three cells that lie side by side, and a total."""
    s, size = Sketch(), kind.bits // 8
    value, cell = s.load(0, kind), s.op("mod", s.thread, 3)
    for i, name in enumerate(reductions(kind)):
        s.store(1, value, cell, name, offset=3 * size * i)
        s.emit(Contribute(GlobalReduction(Address(2, size * i), kind, name), args=(value,)))
    return s.shader()


@each_type
@pytest.mark.parametrize(("count", "block_size"), [(1, None), (70, 32), (333, 96), (5001, 1024)])
def test_atomics_and_global_reductions_count_each_value_and_the_earlier_one_once(
    driver, kind, count, block_size
):
    rng, names = np.random.default_rng(count), reductions(kind)
    if kind.is_float:  # their sums and products are exact in any order
        values = rng.choice([1, -1], count).astype(kind.dtype)
        values[rng.integers(count, size=6)] *= rng.choice([0.25, 8], 6)
    else:  # odd, or every product would wrap to zero
        values = rng.integers(
            kind.lowest, kind.highest, count, np.dtype(f"{'ui'[kind.is_signed]}8")
        )
        values = (values | 1 if kind.is_integer else values % 2).astype(kind.dtype)
    first = np.array(3).astype(kind.dtype)[()]
    arrays = [values, np.full((len(names), 3), first), np.full(len(names), first)]
    _, cells, totals = run(driver, reductions_shader(kind), arrays, count, block_size=block_size)
    with np.errstate(over="ignore"):
        for i, name in enumerate(names):
            parts = [values[0::3], values[1::3], values[2::3], values]
            expected = [functools.reduce(OPERATIONS[name], part, first) for part in parts]
            assert [*cells[i], totals[i]] == expected, name


@pytest.mark.parametrize("kind", [Scalar.F32, Scalar.F64], ids=str)
def test_reductions_pass_nan_on_from_either_side(driver, kind):
    values = np.ones(600, kind.dtype)
    values[301] = np.nan
    arrays = [values, np.tile([np.nan, 1, 1], (4, 1)).astype(kind.dtype), np.ones(4, kind.dtype)]
    _, cells, totals = run(driver, reductions_shader(kind), arrays, len(values))
    assert np.isnan(cells).tolist() == [[True, True, False]] * 4
    assert np.isnan(totals).all()


def test_a_float32_scatter_keeps_subnormal_terms(driver):
    tiny = np.finfo(np.float32).smallest_subnormal
    arrays = [np.full(300, tiny), np.full((4, 3), tiny), np.full(4, tiny)]
    _, cells, totals = run(driver, reductions_shader(Scalar.F32), arrays, 300)
    assert [*cells[0], totals[0]] == [101 * tiny] * 3 + [301 * tiny]


def test_a_float32_total_is_rounded_once_in_every_launch_and_place(driver):
    s = Sketch()
    s.emit(
        Contribute(GlobalReduction(Address(1), Scalar.F32, "add"), args=(s.load(0, Scalar.F32),))
    )
    values = np.random.default_rng(0).uniform(0, 1, 20_000).astype(np.float32)
    shader, memory = s.shader(), uploaded(driver, values)
    for count, first in (20_000, 2.0**24), (1, 0.0), (777, -5.0), (20_000, 0.0):
        total = uploaded(driver, np.float32([first]))
        driver.launch(Dispatch(shader, (memory, total), b"", count))
        assert downloaded(total, np.float32) == np.float32(first + values[:count].sum(dtype=float))


def test_threads_that_leave_early_still_bring_their_part_of_a_total(driver):
    s, total = Sketch(), GlobalReduction(Address(0), Scalar.I64, "add")
    with s.scope() as end, s.count(s.const(0), s.const(10)) as (i, _):
        s.leave_if(s.op("le", s.op("mod", s.thread, 7), i), end)
        s.emit(Contribute(total, args=(s.cast(i, Scalar.I64),)))
    (found,) = run(driver, s.shader(), [np.zeros(1, np.int64)], 9000)
    assert found == sum(sum(range(thread % 7)) for thread in range(9000))


def test_a_variable_starts_at_zero_for_each_row_that_a_thread_takes(driver):
    s, seen = Sketch(), ir.Variable(Scalar.I32)
    s.assign(seen, s.op("add", s.read(seen), 1))
    s.emit(Contribute(GlobalReduction(Address(0), Scalar.I32, "add"), args=(s.read(seen),)))
    assert run(driver, s.shader(), [np.zeros(1, np.int32)], 400_000) == [400_000]


NAMES = ["", "<lambda>", "naïve 温度", "a */ b\n#error", "main", "9", "x" * 5000, "\ud800"]


def named(name):
    s = Sketch()
    s.store(0, s.thread)
    return s.shader(name)


def test_a_name_stays_out_of_the_code(driver):
    for name in NAMES:
        assert run(driver, named(name), [np.zeros(3, np.int32)], 3)[0].tolist() == [0, 1, 2]
        assert re.fullmatch(r"relalg_\w{0,80}", printer.entry_point(named(name)), re.ASCII)


def wide_shader(bindings, uniforms):
    s, inputs = Sketch(), [ir.Input(Scalar.F64) for _ in range(uniforms)]
    for i, uniform in enumerate(inputs):
        s.put(Address(bindings - 1, 8 * i), uniform)
    return s.shader("wide", inputs)


@pytest.mark.parametrize(("bindings", "uniforms"), [(1, 509), (1, 510), (510, 1), (3, 700)])
def test_uniforms_may_pass_the_limit_on_arguments(driver, bindings, uniforms):
    shader, numbers = wide_shader(bindings, uniforms), np.arange(1.0, uniforms + 1)
    unused = tuple(driver.allocate(0) for _ in range(bindings - 1))
    outputs = [driver.allocate(8 * uniforms) for _ in range(4)]
    dispatches = [
        Dispatch(shader, (*unused, output), (i * numbers).tobytes(), 1)
        for i, output in enumerate(outputs, 1)
    ]
    replay = driver.record(dispatches[2:])
    for dispatch in dispatches[:2]:
        driver.launch(dispatch)
    replay()
    for i, output in enumerate(outputs, 1):
        np.testing.assert_array_equal(downloaded(output, np.float64), i * numbers)


def test_too_many_bindings_are_refused():
    with pytest.raises(DeviceError, match=r"wide uses 511 arrays.*Split the kernel"):
        printer.source(wide_shader(511, 1))


@pytest.mark.sampled
@each_type
def test_nvrtc_takes_all_of_that(kind):
    need_nvrtc()
    names = [*exact_operations(kind), *(ELEMENTARY if kind.is_float else ())]
    shaders = operations_shader(kind, names)[0], constants_shader(kind), reductions_shader(kind)
    for shader, architecture in zip(shaders, itertools.cycle(ARCHITECTURES), strict=False):
        assert nvrtc.build(printer.source(shader), architecture).startswith(b"\x7fELF")


def test_nvrtc_takes_odd_names_and_the_most_arguments():
    need_nvrtc()
    for shader in *map(named, NAMES), wide_shader(1, 509), wide_shader(510, 1):
        assert nvrtc.usage(printer.source(shader), 75).spilled == 0


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("slots", [3, 4])
def test_a_record_is_loaded_in_one_instruction_by_a_64_bit_address(architecture, slots):
    need_nvrtc()
    s = Sketch()
    key = s.load(0, Scalar.I32)
    for slot in range(slots):
        s.store(2 + slot, s.fetch(Scalar.F32, Address(1, 4 * slot, (16,)), key))
    ptx = nvrtc.ptx(printer.source(s.shader()), architecture)
    assert re.findall(r"ld\.global(\S*)\.\w32", ptx) == [".nc", ".nc.v4"]  # nc: read-only
    assert re.search(r"(mul|mad)\.wide\.u32.*, 16\b", ptx)


def test_the_compiled_code_is_exact_and_its_atomics_are_native():
    need_nvrtc()
    kind = Scalar.F32
    ptx = nvrtc.ptx(printer.source(operations_shader(kind, ["div", "sqrt", "mul"])[0]), 75)
    assert {"div.rn.f32", "sqrt.rn.f32", "mul.rn.f32"} <= set(ptx.split())
    assert not re.search(r"\.(ftz|approx)", ptx)
    for kind, suffix in (Scalar.F32, "f32"), (Scalar.F64, "f64"), (Scalar.I64, "u64"):
        ptx = nvrtc.ptx(printer.source(reductions_shader(kind)), 75)
        assert re.search(rf"(atom|red)\.global\.add\.{suffix}", ptx)
        assert "shfl.sync.down" in ptx


@each_type
def test_a_total_of_nothing_changes_nothing(driver, kind):
    s, names, size = Sketch(), reductions(kind), kind.bits // 8
    with s.when(s.op("lt", s.thread, 0)):
        for i, name in enumerate(names):
            total = GlobalReduction(Address(0, size * i), kind, name)
            s.emit(Contribute(total, args=(s.const(identity("mul", kind), kind),)))
    for number in edges(kind)[[0, -1]]:
        before = np.full(len(names), number)
        assert run(driver, s.shader(), [before], 100)[0].tobytes() == before.tobytes()


def test_a_large_block_limits_the_registers_so_that_it_can_be_launched():
    need_nvrtc()
    s, count = Sketch(), 100
    values = [s.fetch(Scalar.F32, Address(0, 4 * i, (4,)), s.thread) for i in range(count)]
    for i, value in enumerate(reversed(values)):
        s.store(0, value, s.load(1, Scalar.I32), offset=4 * i)
    free, bound = (nvrtc.usage(printer.source(s.shader(), size), 75) for size in (None, 1024))
    assert (free.registers > count, free.spilled) == (True, 0)
    assert bound.registers * 1024 <= 1 << 16
