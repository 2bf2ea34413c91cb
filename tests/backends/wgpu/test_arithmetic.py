"""Every operation on every type, bit for bit as `operations` defines it."""

import itertools

import numpy as np
import pytest
from support.shaders import Sketch, const
from support.wgpu_shaders import assert_same, driver, run

from relalg.staging import ir
from relalg.staging.ir import operations
from relalg.staging.ir.shaders import Quotient
from relalg.staging.ir.types import Scalar

pytestmark = pytest.mark.wgpu

UNARY = {"neg", "abs", "not", "sqrt", "floor", "ceil", "trunc", "rint"}
SHARED = ["add", "mul", "min", "max", "minimum", "maximum", "abs", *operations.COMPARISONS]
BITWISE = ["and", "or", "xor", "not"]


def names(kind):
    if kind.is_float:
        return [*SHARED, "sub", "neg", "div", "sqrt", "floor", "ceil", "trunc", "rint", "copysign"]
    if kind.is_integer:
        return [*SHARED, *BITWISE, "sub", "neg", "floordiv", "mod", "shl", "shr"]
    return [*SHARED, *BITWISE]


def edges(kind):
    if kind is Scalar.BOOL:
        return np.array([False, True])
    if kind.is_integer:
        small = [0, 1, 2, 3, 7, kind.bits - 1, kind.bits, 100, 2**32, 2**24 + 1, 2**60 + 2**36 + 1]
        numbers = [*small, *(-n for n in small), kind.lowest, kind.lowest + 1, kind.highest]
        return np.unique(np.array([n % 2**64 for n in numbers], np.uint64).astype(kind.dtype))
    info = np.finfo(kind.dtype)
    sizes = [0, 0.3, 0.5, 1, 1.5, 2.5, 127.5, 255.5, 2**23 + 1, 2**31, 2**32, 2**52 + 1, 2**63]
    sizes += [2**31 - 0.5, 2**64, info.max, info.tiny, info.smallest_subnormal, np.inf, np.nan]
    sizes += [np.nextafter(kind.dtype.type(n), 0) for n in (0.5, 2.0**31, 2.0**63, 2.0**64)]
    return np.array([*sizes, *(-x for x in sizes)], kind.dtype)


def meaning(name, *columns):
    function = operations.OPERATIONS[name]
    with np.errstate(all="ignore"):
        return np.array([function(*row) for row in zip(*columns, strict=True)])


def check(sketch, inputs, results, device="full"):
    """`results` holds a description, a value and what it should be in each row."""
    count, first = len(inputs[0]), len(inputs) + 1
    stride = -(-count // 8) * 64
    for index, (_, value, _) in enumerate(results):
        sketch.store(first, value, offset=index * stride)
    out = run(driver(device), sketch, count, *inputs, np.zeros((len(results), stride), np.uint8))
    for row, (what, value, expected) in zip(out[-1], results, strict=True):
        assert_same(row.view(value.type.dtype)[:count], expected, what)


@pytest.mark.parametrize("kind", Scalar, ids=str)
def test_operations(kind):
    columns = np.array(list(itertools.product(edges(kind), repeat=2))).T
    b = Sketch()
    args = b.load(1, kind), b.load(2, kind)
    results = []
    for name in names(kind):
        n = 1 if name in UNARY else 2
        results.append((name, b.op(name, *args[:n]), meaning(name, *columns[:n])))
        if n == 2:
            twice = b.op(name, args[0], args[0])
            results.append((f"{name} of twins", twice, meaning(name, columns[0], columns[0])))
    less = columns[0] < columns[1]
    results.append(("select", b.op("select", b.op("lt", *args), *args), np.where(less, *columns)))
    results.append(("not lt", b.op("not", b.op("lt", *args)), ~less))
    check(b, columns, results, "full" if kind.is_float or kind.bits == 64 else "bare")


@pytest.mark.parametrize(("device", "kind"), [("bare", Scalar.F32), ("plain", Scalar.F64)], ids=str)
def test_division_and_roots_are_refined_where_they_may_be_rough(device, kind):
    whole = np.arange(1, 500, dtype=kind.dtype)
    xs, ys = np.array(list(itertools.product(edges(kind), repeat=2))).T
    xs, ys, b = np.r_[whole * whole, xs], np.r_[whole, ys], Sketch()
    x, y = b.load(1, kind), b.load(2, kind)
    b.store(1, b.op("div", x, y))
    b.store(2, b.op("sqrt", x))
    assert "m_div" in driver(device).source(b.shader(bindings=3))
    results = run(driver(device), b, len(xs), xs, ys)
    for found, expected in zip(results, [meaning("div", xs, ys), meaning("sqrt", xs)], strict=True):
        exact = ~np.isfinite(expected) | (expected == 0) | (np.arange(len(xs)) < len(whole))
        assert_same(found[exact], expected[exact])
        np.testing.assert_array_max_ulp(found[~exact], expected[~exact], 1)


@pytest.mark.parametrize("source", Scalar, ids=str)
def test_casts(source):
    values, b = edges(source), Sketch()
    x = b.load(1, source)
    with np.errstate(all="ignore"):
        results = [
            (
                str(kind),
                b.op("cast", x, to=kind),
                np.array([operations.cast(v, kind) for v in values]),
            )
            for kind in Scalar
        ]
    for name, wide in itertools.product(operations.COMPARISONS, [Scalar.I64, Scalar.U64]):
        if source.is_integer:
            expected = meaning(name, values.astype(wide.dtype), np.full(len(values), 2, wide.dtype))
            results.append((name, b.op(name, b.cast(x, wide), const(2, wide)), expected))
    check(b, [values], results)


@pytest.mark.parametrize(
    "kind", [Scalar.I8, Scalar.I32, Scalar.U32, Scalar.I64, Scalar.F32, Scalar.F64]
)
def test_constants_are_not_folded_by_other_rules(kind):
    values, b = edges(kind), Sketch()
    x, results = b.load(1, kind), []
    numbers = [0, -0.0, np.inf, np.nan] if kind.is_float else [0, kind.lowest, kind.highest]
    rest = ["div"] if kind.is_float else ["floordiv", "mod", "shl"]
    for name, number in itertools.product(["add", "sub", "mul", "lt", *rest], numbers):
        c, same = const(number, kind), np.full(len(values), number, kind.dtype)
        results.append((f"x {name} {number}", b.op(name, x, c), meaning(name, values, same)))
        results.append((f"{number} {name} itself", b.op(name, c, c), meaning(name, same, same)))
    for number in numbers:
        c, same = const(number, kind), np.full(len(values), number, kind.dtype)
        results.append((f"-{number}", b.op("neg", c), meaning("neg", same)))
        for to in (Scalar.U8, Scalar.I32, Scalar.U64, Scalar.F32):
            expected = np.full(len(values), operations.cast(same[0], to))
            results.append((f"{to}({number})", b.op("cast", c, to=to), expected))
    check(b, [values], results)


@pytest.mark.parametrize("kind", [Scalar.F32, Scalar.F64], ids=str)
def test_floats_are_not_treated_as_real_numbers(kind):
    xs, ys = np.array(list(itertools.product(edges(kind), repeat=2))).T
    b, big = Sketch(), kind.dtype.type(2.0**100)
    x, y, c, op = b.load(1, kind), b.load(2, kind), const(big, kind), b.op
    root, half = op("sqrt", x), const(0.5, kind)
    with np.errstate(all="ignore"):
        results = [
            ("x + y - x", op("sub", op("add", x, y), x), xs + ys - xs),
            ("x + c + -c", op("add", op("add", x, c), const(-big, kind)), xs + big + -big),
            ("x * c / c", op("div", op("mul", x, c), c), xs * big / big),
            ("x * y / y", op("div", op("mul", x, y), y), xs * ys / ys),
            ("x < x + y", op("lt", x, op("add", x, y)), xs < xs + ys),
            ("x - y == 0", op("eq", op("sub", x, y), const(0, kind)), xs - ys == 0),
            ("factored", op("add", op("mul", half, x), op("mul", half, y)), xs / 2 + ys / 2),
            ("Kahan's", op("sub", op("sub", op("add", x, y), x), y), xs + ys - xs - ys),
            ("root * root", op("mul", root, root), np.sqrt(xs) * np.sqrt(xs)),
            ("narrowed", b.cast(b.cast(x, Scalar.F32), kind), xs.astype("f").astype(kind.dtype)),
        ]
    check(b, [xs, ys], results)


@pytest.mark.parametrize("kind", Scalar, ids=str)
def test_lookups_and_uniforms(kind):
    values, b = edges(kind), Sketch()
    rows = np.arange(len(values), dtype=np.int32)
    results = [
        ("lookup", b.emit(ir.Lookup(kind, tuple(table), args=(b.thread,))), table)
        for table in (values, values[::-1])
    ]
    check(b, [rows], results)
    b = Sketch()
    for row in rows:
        b.store(1, b.uniform(kind), const(row))
    assert_same(run(driver(), b, 1, np.zeros_like(values), uniforms=values)[0], values)


def test_quotients():
    rng = np.random.default_rng(1)
    n = np.r_[rng.integers(0, 2**31, 1000), [0, 1, 2**31 - 1] * 8].astype(np.int32)
    d = np.maximum(rng.integers(1, 2**31, len(n)) >> rng.integers(0, 31, len(n)), 1)
    shift = np.array([int(x - 1).bit_length() for x in d], np.uint32)
    magic = np.array([-(-(2 ** (31 + int(s))) // int(x)) for s, x in zip(shift, d, strict=True)])
    b, kinds = Sketch(), (Scalar.I32, Scalar.I32, Scalar.U32, Scalar.U32)
    args = tuple(b.load(binding, kind) for binding, kind in enumerate(kinds, 1))
    inputs = [n, d.astype(np.int32), magic.astype(np.uint32), shift]
    check(b, inputs, [("n // d", b.emit(Quotient(Scalar.I32, args=args)), n // inputs[1])], "bare")
