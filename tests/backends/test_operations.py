"""Each operation and cast, on each type and device, over all pairs of edge values.

Integers are checked against Python's own, wrapped, and floats against NumPy.
"""

import functools
import itertools
import math
import operator

import numpy as np
import pytest
from support.devices import EACH_WIDTH, GPUS, eager_store
from support.schemas import INTEGERS, REALS, SCALARS

import relalg
from relalg import Field, Global, Relation, Row, Store, kernel, select
from relalg.staging import ir
from relalg.staging.ir.operations import ELEMENTARY, OPERATIONS

pytestmark = pytest.mark.devices("python", *EACH_WIDTH, *GPUS)

COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
EXACT_UNARY = ("sqrt", "floor", "ceil", "trunc", "rint")
NUMPY_NAMES = {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2"}


@pytest.fixture
def store(device):
    return eager_store(device, synchronous=False)


def dtype_of(name):
    return np.dtype(name.lower())


def edges(name):
    dtype = dtype_of(name)
    if name == "Bool":
        return np.array([False, True])
    if name in REALS:
        limits = np.finfo(dtype)
        sizes = [0, limits.smallest_subnormal, 0.1, 0.5, 1, 1.5, 2.5, 3, 1e10, limits.max, math.inf]
        return np.array([*sizes, *(-float(x) for x in sizes), math.nan], dtype)
    low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, 8 * dtype.itemsize
    numbers = {low, low + 1, -bits, -7, -2, -1, 0, 1, 2, 3, 7, bits - 1, bits, bits + 1}
    # Division goes through doubles where those are exact.
    numbers |= {high // 2, high // 2 + 1, high - 1, high, 2**52, 2**52 - 1, 2**53 + 1, -(2**53) - 1}
    return np.array(sorted(x for x in numbers if low <= x <= high), dtype)


def pairs(name):
    return tuple(grid.ravel() for grid in np.meshgrid(edges(name), edges(name)))


def compute(store, name, inputs, functions):
    """Run `{label: (result type, function)}` in one kernel, and return an array for each label."""

    class Cases(Relation):
        pass

    rows = store.add(Cases, len(inputs[0]))
    operands = [Field(Cases, getattr(relalg, name)) for _ in inputs]
    for operand, values in zip(operands, inputs, strict=True):
        store[operand] = values
    results = {label: Field(Cases, getattr(relalg, kind)) for label, (kind, _) in functions.items()}

    @kernel
    def apply(row):
        for label, (_, function) in functions.items():
            results[label][row] = function(*[operand[row] for operand in operands])

    apply(rows)
    return {label: store[result] for label, result in results.items()}


def assert_same(found, expected, inputs, label):
    """The sign of a zero counts, and all NaNs are alike."""
    expected = np.asarray(expected, found.dtype)
    same = found == expected
    if found.dtype.kind == "f":
        same &= np.signbit(found) == np.signbit(expected)
        same |= np.isnan(found) & np.isnan(expected)
    wrong = [([x[i] for x in inputs], found[i], expected[i]) for i in np.flatnonzero(~same)[:4]]
    assert not wrong, f"{label}: operands, found, expected"


def wrapped(number, name):
    limits = np.iinfo(dtype_of(name))
    return (number - limits.min) % 2**limits.bits + limits.min


def integer_operations(bits):
    """What a kernel does, and what Python's ints do. A count out of range shifts all bits out."""
    plain = ("add", "sub", "mul", "and_", "or_", "xor")
    alike = {name: getattr(operator, name) for name in plain} | {
        "neg": lambda a, b: -a,
        "abs": lambda a, b: abs(a),
        "invert": lambda a, b: ~a,
        "min": lambda a, b: min(a, b),
        "max": lambda a, b: max(a, b),
        "cube": lambda a, b: a**3,
        "floordiv": lambda a, b: a // b if b != 0 else a,
        "mod": lambda a, b: a % b if b != 0 else a,
    }
    return {name: (function, function) for name, function in alike.items()} | {
        "minimum": (relalg.minimum, min),
        "maximum": (relalg.maximum, max),
        "sign": (lambda a, b: relalg.sign(a), lambda a, b: (a > 0) - (a < 0)),
        "select": (lambda a, b: select(a < b, b, a), max),
        "shl": (operator.lshift, lambda a, b: a << (b if 0 <= b < bits else bits)),
        "shr": (operator.rshift, lambda a, b: a >> (b if 0 <= b < bits else bits)),
    }


def check_integers(store, name, inputs, operations):
    functions = {
        label: ("Bool" if label in COMPARISONS else name, staged)
        for label, (staged, _) in operations.items()
    }
    for label, found in compute(store, name, inputs, functions).items():
        exact = map(operations[label][1], *(values.tolist() for values in inputs))
        assert_same(found, [wrapped(x, name) for x in exact], inputs, label)


@pytest.mark.sampled
@pytest.mark.parametrize("name", INTEGERS)
def test_integer_operations(store, name):
    operations = integer_operations(8 * dtype_of(name).itemsize)
    check_integers(
        store, name, pairs(name), operations | {k: (f, f) for k, f in COMPARISONS.items()}
    )


@pytest.mark.sampled
@pytest.mark.parametrize("name", INTEGERS)
def test_integer_division_by_literals(store, name):
    limits = np.iinfo(dtype_of(name))
    divisors = [x for x in (1, 4, 7, -1, -3, limits.min, limits.max) if x and x >= limits.min]
    operations = {
        f"{divide.__name__} {divisor}": (lambda a, f=divide, b=divisor: f(a, b),) * 2
        for divide, divisor in itertools.product((operator.floordiv, operator.mod), divisors)
    }
    check_integers(store, name, [edges(name)], operations)


@pytest.mark.smoke
@pytest.mark.sampled
@pytest.mark.parametrize("name", ["Int8", "UInt16", "Int32", "UInt32"])
def test_a_widened_integer_meets_literals(store, name):
    """A compiler may narrow these again, by rules that depend on the literal."""
    operations = COMPARISONS | {"minimum": relalg.minimum, "maximum": relalg.maximum}
    cases = {
        (label, literal): lambda a, f=function, b=literal: relalg.Int64(f(relalg.Int64(a), b))
        for label, function in operations.items()
        for literal in (0, 2, -2, 2**31 - 1, 2**31, -(2**31), -(2**40))
    }
    found = compute(store, name, [edges(name)], {k: ("Int64", f) for k, f in cases.items()})
    for (label, literal), results in found.items():
        exact = (COMPARISONS | {"minimum": min, "maximum": max})[label]
        expected = [exact(a, literal) for a in edges(name).tolist()]
        assert_same(results, expected, [edges(name)], f"{label} {literal}")


@pytest.mark.parametrize("name", ["Int64", "UInt64"])
def test_long_division_is_exact_next_to_a_multiple(store, name):
    rng = np.random.default_rng(0)
    # Sorted, so that whole vectors are small enough for the fast path.
    sizes = np.sort(rng.integers(40, 63, 600))
    b = rng.integers(1, 2 ** rng.integers(1, sizes))
    a = rng.integers(2 ** (sizes - 1), 2**sizes) // b * b + rng.integers(-1, 2, 600)
    if name == "Int64":
        a, b = (x * rng.choice([-1, 1], 600) for x in (a, b))
    operations = {f.__name__: (f, f) for f in (operator.floordiv, operator.mod)}
    check_integers(store, name, [x.astype(dtype_of(name)) for x in (a, b)], operations)


def test_bool_operations(store):
    operations = COMPARISONS | {
        "&": operator.and_,
        "|": operator.or_,
        "^": operator.xor,
        "and": lambda a, b: a and b,
        "or": lambda a, b: a or b,
        "not": lambda a, b: not a,
        "if": lambda a, b: b if a else not b,
    }
    inputs = pairs("Bool")
    found = compute(store, "Bool", inputs, {k: ("Bool", f) for k, f in operations.items()})
    for label, function in operations.items():
        assert found[label].tolist() == list(map(function, *(x.tolist() for x in inputs))), label


def unary(function):
    return lambda a, b: function(a)


def float_operations():
    plain = ("add", "sub", "mul", "truediv", "floordiv", "mod")
    alike = COMPARISONS | {name: getattr(operator, name) for name in plain}
    alike |= {"neg": lambda a, b: -a, "abs": lambda a, b: abs(a), "square": lambda a, b: a**2}
    of_one = (*EXACT_UNARY, "isnan", "isinf", "isfinite")
    return {
        **{name: (function, function) for name, function in alike.items()},
        **{name: (unary(getattr(relalg, name)), unary(getattr(np, name))) for name in of_one},
        "copysign": (relalg.copysign, np.copysign),
        "min": (lambda a, b: min(a, b), lambda a, b: np.where(b < a, b, a)),
        "max": (lambda a, b: max(a, b), lambda a, b: np.where(b > a, b, a)),
        # Between the two zeros NumPy's choice depends on the processor.
        "minimum": (relalg.minimum, lambda a, b: np.where(a == b, a, np.minimum(a, b))),
        "maximum": (relalg.maximum, lambda a, b: np.where(a == b, a, np.maximum(a, b))),
        "select": (lambda a, b: select(a < 1, a, b), lambda a, b: np.where(a < 1, a, b)),
    }


@pytest.mark.sampled
@pytest.mark.parametrize("name", REALS)
def test_exact_float_operations(store, name):
    operations, inputs = float_operations(), pairs(name)
    with np.errstate(all="ignore"):
        expected = {label: function(*inputs) for label, (_, function) in operations.items()}
    functions = {
        label: ("Bool" if expected[label].dtype == bool else name, staged)
        for label, (staged, _) in operations.items()
    }
    for label, found in compute(store, name, inputs, functions).items():
        assert_same(found, expected[label], inputs, label)


def elementary_functions():
    functions = {"pow": (operator.pow, np.power)}
    for name in ELEMENTARY.keys() - {"pow", "fmod"}:
        both = getattr(relalg, name), getattr(np, NUMPY_NAMES.get(name, name))
        functions[name] = both if name in ("atan2", "hypot") else tuple(map(unary, both))
    return dict(sorted(functions.items()))


@pytest.mark.sampled
@pytest.mark.parametrize("name", REALS)
def test_elementary_functions(store, name):
    operations, inputs = elementary_functions(), pairs(name)
    functions = {label: (name, staged) for label, (staged, _) in operations.items()}
    limits = np.finfo(dtype_of(name))
    for label, found in compute(store, name, inputs, functions).items():
        with np.errstate(all="ignore"):
            expected = operations[label][1](*(x.astype(np.longdouble) for x in inputs))
            expected = expected.astype(found.dtype)
            close = np.isclose(found, expected, 4 * limits.eps, 2 * limits.smallest_subnormal)
        assert_same(np.where(close & (expected != 0), expected, found), expected, inputs, label)


def cast_inputs(name):
    if name not in REALS:
        # The last two round the wrong way if they reach single precision through double.
        extra = [2**24 + 1, 2**60 + 2**36 + 1, 2**63 + 2**39 + 1] if name != "Bool" else []
        fitting = [x for x in extra if x <= np.iinfo(dtype_of(name)).max]
        return np.concatenate([edges(name), np.array(fitting, dtype_of(name))])
    powers = np.array([2.0**n for n in (7, 8, 15, 16, 31, 32, 63, 64)], dtype_of(name))
    near = [powers, powers - 1, powers - 0.5, powers + 1, np.nextafter(powers, 0)]
    return np.concatenate([edges(name), *near, *(-x for x in near)])


def cast_by_hand(values, target):
    if target not in INTEGERS:
        with np.errstate(over="ignore"):
            return values.astype(dtype_of(target))
    if values.dtype.kind != "f":
        return [wrapped(x, target) for x in values.tolist()]
    low, high = np.iinfo(dtype_of(target)).min, np.iinfo(dtype_of(target)).max
    return [0 if math.isnan(x) else int(min(max(x, low), high)) for x in values.tolist()]


@pytest.mark.sampled
@pytest.mark.parametrize("name", SCALARS)
def test_casts(store, name):
    values = cast_inputs(name)
    casts = {target: (target, getattr(relalg, target)) for target in SCALARS}
    casts["Bool"] = "Bool", lambda a: bool(a)
    for target, found in compute(store, name, [values], casts).items():
        assert_same(found, cast_by_hand(values, target), [values], target)


def reductions(name):
    """What a kernel does, and what NumPy does."""
    signs = ("and_", "or_", "xor") * (name not in REALS) + ("add", "sub", "mul") * (name != "Bool")
    found = {
        sign: (getattr(operator, sign),) * 2 for sign in signs + ("truediv",) * (name in REALS)
    }
    if name != "Bool":
        found |= {"minimum": (relalg.minimum, np.minimum), "maximum": (relalg.maximum, np.maximum)}
    return found


@pytest.mark.sampled
@pytest.mark.parametrize("name", SCALARS)
def test_scatters_of_one_value(store, name):
    """With one term for each row there is no order, so each is the plain operation."""

    class Cases(Relation):
        pass

    (a, b), kind, operations = pairs(name), getattr(relalg, name), reductions(name)
    term, key = Field(Cases, kind), Field(Cases, Row[Cases])
    targets = {label: Field(Cases, kind) for label in operations}

    @kernel
    def scatter(row):
        for label, target in targets.items():
            target[key[row]] = operations[label][0](target[key[row]], term[row])

    rows = store.add(Cases, len(a))
    store[term], store[key] = b[::-1], np.arange(len(a))[::-1]
    for target in targets.values():
        store[target] = a
    scatter(rows)
    for label, target in targets.items():
        with np.errstate(all="ignore"):
            expected, found = operations[label][1](a, b), store[target]
            # A division is a product with the reciprocal, which rounds twice and may overflow.
            free = (np.frexp(abs(b))[0] != 0.5) | np.isinf(1 / b) if label == "truediv" else False
        # The sign of a zero is free, as the order is.
        assert_same(np.where(free | (found == expected), expected, found), expected, (a, b), label)


@pytest.mark.parametrize("name", REALS)
def test_infinities_and_nan_reach_a_global(store, name):
    class Cases(Relation):
        pass

    kind, operations = getattr(relalg, name), reductions(name)
    term, totals = Field(Cases, kind), {label: Global(kind) for label in operations}

    @kernel
    def reduce(row):
        for label, total in totals.items():
            total.value = operations[label][0](total.value, term[row])

    rows, specials = store.add(Cases, 37), (4, math.inf, -math.inf, math.nan)
    for first, special, position in itertools.product(specials, specials, (0, 21, 36)):
        terms = np.resize([2, -0.5, 1, 2, 0.25], 37)
        terms[position] = special
        store[term] = terms
        for total in totals.values():
            store[total] = first
        reduce(rows)
        for label, total in totals.items():
            with np.errstate(all="ignore"):
                expected = functools.reduce(operations[label][1], terms, first)
            np.testing.assert_equal(store[total], expected, f"{label}: {first}, {special}")


def test_every_operation_of_the_ir_is_covered(monkeypatch):
    store, seen = Store("python"), set()
    device = store._context.device

    def bind(task, data):
        seen.update(node.name for node in ir.walk(task.program.body) if isinstance(node, ir.Op))
        return lambda: None

    monkeypatch.setattr(device, "bind", bind)
    tables = {
        "Int32": integer_operations(32),
        "Float32": float_operations() | elementary_functions(),
    }
    for name, operations in tables.items():
        kind = getattr(relalg, name)
        functions = {
            label: (name, lambda a, b, f=staged, kind=kind: kind(f(a, b)))
            for label, (staged, _) in operations.items()
        }
        compute(store, name, pairs(name), functions)
    assert seen == {*OPERATIONS, "cast"} - {"fma"}  # a pass makes that: see test_contraction.py
