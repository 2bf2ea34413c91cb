from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import pytest
from support.devices import waiting_store

from relalg import (
    Bool,
    DataError,
    Field,
    Float32,
    Float64,
    Global,
    Int8,
    Int64,
    Mat2d,
    Relation,
    Row,
    StagingError,
    Store,
    Struct,
    UInt64,
    Vec2d,
    Vec2f,
    kernel,
    sqrt,
)

R = TypeVar("R", bound=Relation)


class Items(Relation):
    x: Field[Items, Float64]
    y: Field[Items, Float64]
    small: Field[Items, Float32]
    n: Field[Items, Int64]


class Others(Relation):
    x: Field[Others, Float64]


class Spring(Struct):
    k: Float64
    anchor: Row[Items]


class Pair(NamedTuple):
    a: float
    b: float


class Mode(enum.IntEnum):
    ADD = 1
    SCALE = 2


@pytest.fixture
def store(device):
    store = waiting_store(device)
    store.add(Items, 3)
    store.add(Others, 2)
    store[Items.y] = [10, 20, 30]
    return store


@pytest.fixture
def run(store):
    """Launches a kernel, and gives the `x` that it leaves on the first row."""

    def run(k, *args, **kwargs):
        k(store.all(Items), *args, **kwargs)
        return store[Items.x][0]

    return run


@pytest.fixture
def stagings():
    """A kernel's body runs each time that it is staged, so it can count them in this list."""
    return []


def taking(annotation, use=lambda value: 0):
    """A kernel with one parameter, of which it stores `use(value)`."""

    def body(item, value):
        item.x = use(value)

    body.__annotations__["value"] = annotation
    return kernel(body)


def test_numbers_never_recompile(run, stagings):
    @kernel
    def put(item: Row[Items], a: float, b: int):
        stagings.append(1)
        item.x = a + b

    for a in (0.3, 2, True, np.float32(0.5), np.int8(3), np.array(4.0), Float32(8), -np.inf):
        for b in (0, np.uint8(200), 2**40):
            assert run(put, a, b) == run(put, b=b, a=a) == float(a) + int(b)
    assert len(stagings) == 1


def test_numbers_without_annotations_never_recompile(run, stagings):
    @kernel
    def put(item, a, flag):
        stagings.append(1)
        item.x = a if flag else -a

    for a in (0.3, np.float32(0.5), np.longdouble(2), np.array(4.0)):
        assert (run(put, a, True), run(put, a, np.False_)) == (a, -a)
    assert len(stagings) == 1


def test_table_sizes_never_recompile(stagings, device):
    @kernel
    def put(item: Row[Items], a: float):
        stagings.append(1)
        item.x = a

    for size in (0, 1, 100):
        store = Store(device)
        put(store.add(Items, size), 2)
        assert store[Items.x].sum() == 2 * size
    assert len(stagings) == 1


def test_weak_numbers_keep_64_bits_until_they_meet_a_type(store, run):
    @kernel
    def put(item: Row[Items], a: float, b: int):
        item.x, item.small, item.n = a, (a + 1e9) - 1e9, b + 1

    assert run(put, 0.3, 2**62) == 0.3
    assert store[Items.small][0] == np.float32((0.3 + 1e9) - 1e9)
    assert store[Items.n][0] == 2**62 + 1


@pytest.mark.parametrize(
    ("annotation", "use", "cases"),
    [
        (Float32, Float64, [(0.3, float(np.float32(0.3))), (Float32(2), 2), (np.float64(1), 1)]),
        (Int8, lambda n: Float64(n + 1), [(127, -128), (Int8(-3), -2)]),
        (UInt64, Float64, [(2**64 - 1, 2.0**64), (0, 0)]),
        (Bool, lambda b: 1 if b else 2, [(True, 1), (np.False_, 2)]),
        (Vec2d, lambda v: v.x - v.y, [(Vec2d(3, 1), 2), ([0.3, 0], 0.3), (np.arange(2), -1)]),
        (Mat2d, lambda m: m[0, 1], [(Mat2d([1, 2], [3, 4]), 2), (np.tri(2).T, 1)]),
        (tuple[Float64, Vec2d], lambda t: t[0] * t[1].y, [((2, Vec2d(4)), 8), ([3, [0, 1]], 3)]),
        (tuple[float, int], lambda t: t[0] / 4 + t[1], [((1, 2), 2.25), ([0.5, 0], 0.125)]),
        (tuple[float, ...], sum, [((1, 2), 3), ((0.5, 0.25), 0.75)]),
        (Sequence[float], sum, [([1, 2.5], 3.5), (np.arange(2), 1)]),
        (float | None, lambda a: a * 2, [(1, 2), (0.25, 0.5)]),
        (Pair, lambda p: p.a - p.b, [(Pair(3.0, 1.0), 2), (Pair(0.5, 1.0), -0.5)]),
        (dict, lambda d: d["a"] - d["b"][0], [({"a": 1, "b": [3]}, -2), ({"a": 5, "b": [1]}, 4)]),
        ("KnownOnlyToCheckers", lambda a: a, [(0.5, 0.5), (1.5, 1.5)]),
    ],
)
def test_values_are_passed_at_each_launch(run, stagings, annotation, use, cases):
    put = taking(annotation, lambda value: stagings.append(1) or use(value))
    assert [run(put, value) for value, _ in cases] == [expected for _, expected in cases]
    assert len(stagings) == 1


def test_a_typed_value_keeps_its_type(run):
    put = taking(None, lambda value: Float64(value.x / 3))
    assert run(put, Vec2d(1)) == 1 / 3
    assert run(put, Vec2f(1)) == np.float32(1) / np.float32(3)


def test_rows_are_passed_at_each_launch(store, run, stagings):
    @kernel
    def pull(item: Row[Items], spring: Spring, other: Row[Items] | None = None):
        stagings.append(1)
        item.x = spring.k * spring.anchor.y + (0 if other is None else other.y)

    a, b, c = store.all(Items)
    assert run(pull, Spring(2, b)) == 40
    assert run(pull, Spring(3, a), c) == 60
    assert len(stagings) == 1


def test_fields_and_globals_specialise_once_each(store, stagings):
    @kernel
    def add(r: Row[R], field: Field[R, Float64], out: Global[Float64]):
        stagings.append(1)
        out.value += field[r]

    first, second = Global(Float64), Global(Float64)
    store[Items.x], store[Others.x] = 1, 100
    for _ in range(2):
        add(store.all(Items), Items.x, first)
        add(store.all(Items), Items.y, second)
        add(store.all(Others), Others.x, first)
    assert (store[first], store[second], len(stagings)) == (406, 120, 3)


def test_a_new_field_is_not_taken_for_a_dropped_one(store, run):
    @kernel
    def put(item, field):
        item.x = field[item]

    for value in range(5):
        field = Field(Items, Float64)
        store[field] = value
        assert run(put, field) == value
        del field


def test_other_objects_specialise_the_code(run, stagings):
    @kernel
    def apply(item, f: Callable, mode: Mode, sign: Literal["+", "-"], extra=None):
        stagings.append(1)
        y = item.y + 6 if mode is Mode.ADD else item.y * 10
        item.x = {"+": f(y), "-": -f(y)}[sign] + (extra or 0)

    for _ in range(2):
        assert run(apply, sqrt, Mode.ADD, "+") == 4
        assert run(apply, sqrt, Mode.SCALE, "-") == -10
        assert run(apply, abs, Mode.ADD, "+", 0.5) == 16.5
    assert len(stagings) == 3


def test_a_changed_list_is_seen(run):
    put, values = taking(None, sum), [1.0, 2.0]
    assert run(put, values) == 3
    values[0] = 5.0
    assert run(put, values) == 7
    values.append(1.0)
    assert run(put, values) == 8


def test_defaults_and_keywords(run, stagings):
    @kernel
    def digits(item: Row[Items], a: int, /, b: int = 2, *, over: int = 3):
        stagings.append(1)
        item.x = 100 * a + 10 * b + over

    assert [run(digits, 1), run(digits, 1, 5), run(digits, 4, over=6, b=5)] == [123, 153, 456]
    assert len(stagings) == 1


def test_starred_parameters(run):
    @kernel
    def weigh(item, a: float, *rest: float, b: float = 0, **named: float):
        item.x = a + 10 * sum(rest) + 100 * b + 1000 * named.get("c", 0)

    @kernel
    def bare(*everything):
        item, *numbers = everything
        item.x = sum(numbers)

    assert [run(weigh, 1), run(weigh, 1, 2, 3, c=4, b=2)] == [1, 4251]
    assert [run(bare), run(bare, 1, 2.5)] == [0, 3.5]


LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (float, 1.0, ["fast", None, 1j, [1.0], np.ones(1), np.ones(2), 10**400, Vec2f(0)]),
        (int, 1, [1.5, 2.0, "1", 2**63, np.float32(1), Float32(1)]),
        (Float32, 1.0, [Float64(1), 1e300, "1"]),
        (Int8, 1, [128, 0.5, Int64(1)]),
        (Bool, True, [2, 0.5, None]),
        (Vec2f, Vec2f(1), [Vec2d(1), [1, 2, 3], ["a", "b"], 1.0, None]),
        (Row[Items] | None, None, [0, "row", Store().add(Items, 1)[0]]),
        (tuple[float, float], (1, 2), [(1,), (1, "2"), 1.0]),
        (tuple[Float32, Float32], (1, 2), [(1,), (1, Float64(2))]),
        (list[int], [1], [[0.5], 3]),
        (Literal["a", "b"], "a", ["c", 1, []]),
        (Field[Items, Float64], Items.y, [Items.small, Others.x, Global(Float64), 1.0]),
        (Global[Float64] | None, None, [Global(Float32), Items.y, 1.0]),
        (None, 1, [{1}, np.zeros(2000), [0] * 2000, LOOP, 2**64]),
    ],
)
def test_a_bad_argument_is_named_and_nothing_runs(store, run, annotation, good, bad):
    put = taking(annotation, lambda value: 1)
    run(put, good)  # a repeated launch takes a shorter path
    store[Items.x] = 0
    for value in bad:
        with pytest.raises((StagingError, DataError), match="body's argument value"):
            run(put, value)
    assert not store[Items.x].any()
    assert run(put, good) == 1


def test_a_row_of_another_table_is_refused(store, run):
    with pytest.raises(StagingError, match=r"Row\[Items\], not Row\[Others\]"):
        run(taking(Row[Items]), store.all(Others)[0])


def test_a_bad_call_is_refused(store, run):
    @kernel
    def put(item: Row[Items], a: float):
        item.x = a

    run(put, 1.0)
    for args, kwargs in [((), {}), ((1, 2), {}), ((1,), {"a": 2}), ((1,), {"b": 2})]:
        with pytest.raises(StagingError, match="put: "):
            run(put, *args, **kwargs)
    for over in (store.all(Others), store, Items, store.all(Items)[0]):
        with pytest.raises(StagingError, match="put runs over"):
            put(over, 2.0)
    assert store[Items.x][0] == 1


@pytest.mark.parametrize("body", [lambda: None, lambda *, row: None])
def test_a_kernel_needs_a_parameter_for_its_row(body):
    with pytest.raises(StagingError, match="first parameter"):
        kernel(body)
