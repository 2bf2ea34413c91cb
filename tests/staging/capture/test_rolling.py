"""Which plain ranges become real loops, and what that costs to find out."""

import itertools
import random
from types import SimpleNamespace
from typing import Literal

import numpy as np
import pytest

from relalg import Field, Float32, Float64, Grid2, Relation, Row, Store, Vec, kernel, sin
from relalg.staging import ir, stage


class Points(Relation):
    x: "Field[Points, Float32]"
    y: "Field[Points, Float64]"
    line: "Field[Points, Vec[Literal[80], Float64]]"
    other: "Field[Points, Vec[Literal[80], Float64]]"


class Sheet(Grid2):
    u: "Field[Sheet, Float32]"
    v: "Field[Sheet, Float32]"


def loops_of(function, relation=Points):
    """The turns of each counted loop, outermost first."""
    staged = stage.stage("test", function, relation.__table__, lambda _: ([], {}), lambda t: t)
    loops = (node for node in ir.walk(staged.program.body) if isinstance(node, ir.For))
    return [loop.numbers and len(loop.numbers) for loop in loops]


def heavy(x, count):
    for _ in [0] * count:
        x = sin(x)
    return x


@pytest.mark.parametrize(
    ("outer", "inner", "size", "rolled"),
    [
        (3, 3, 10, []),
        (4, 3, 200, [4]),
        (2, 4, 500, [4, 4]),
        (16, 16, 4, []),
        (16, 8, 16, [16]),
        (16, 16, 8, [16, 16]),
        (20, 2, 1, []),
        (20, 2, 10, [20]),
        (65, 2, 1, [65]),
    ],
)
def test_a_range_is_rolled_by_its_cost(outer, inner, size, rolled):
    def nest(p):
        for _ in range(outer):
            for _ in range(inner):
                p.x = heavy(p.x, size)

    assert loops_of(nest) == rolled


def walks_back(p):
    for i in reversed(range(3, 90, 2)):
        p.y = p.y / 2 + heavy(p.y, 4) * i


def walks_a_box(p):
    for i, j, k in itertools.product(range(70), range(1, 3), range(20, 0, -1)):
        if p.y > i * 30 + j:
            continue
        p.y += heavy(p.y, 4) / 9 + i * j - k / 4
        if p.y > 1000:
            break


def walks_vectors(p):
    for a, b in zip(p.line, p.other, strict=True):
        p.y = p.y / 2 + a * b
    for a in reversed(p.line):
        p.y = p.y / 2 + a


def resumes_iterators(p):
    pairs = zip(p.line, p.other, strict=True)
    for items in reversed(range(99)), pairs, itertools.product(range(9), repeat=2):
        next(items)
        for k, item in enumerate(items):
            p.y = p.y / 2 + (item if isinstance(item, int) else item[0] - item[1])
            if k == 70:
                break
        p.y += len(list(items))


@pytest.mark.parametrize(
    ("function", "rolled"),
    [
        (walks_back, [44]),
        (walks_a_box, [70, 20, 20]),
        (walks_vectors, [80, 80]),
        (resumes_iterators, None),
    ],
)
def test_reversed_zip_and_product_are_rolled_too(function, rolled):
    store, lines = Store("python"), np.random.default_rng(0).random((2, 80))
    rows, twin = store.add(Points, 1), SimpleNamespace(y=0.5, line=lines[0], other=lines[1])
    store[Points.y], store[Points.line], store[Points.other] = 0.5, lines[:1], lines[1:]
    kernel(function)(rows)
    function(twin)
    assert store[Points.y][0] == pytest.approx(twin.y, 1e-9)
    assert rolled is None or loops_of(function) == rolled


def test_turns_that_grow_are_noticed():
    def triangle(p):
        for i in range(16):
            for _ in range(i):
                p.x = heavy(p.x, 40)

    assert loops_of(triangle) == [16, None]


def test_a_wide_stencil_stays_unrolled():
    def blur(c):
        c.v = sum(c(i, j).u * i for i in range(-9, 10) for j in range(-4, 5))

    assert loops_of(blur, Sheet) == []


def test_a_turn_with_an_effect_in_python_is_never_forgotten(capsys):
    def effects(p):
        found, table, more = [], np.zeros(1), iter(range(99))
        for i in range(4):
            found += [heavy(p.x, 400) * i]
        for _ in range(4):
            np.add(table, 1, out=table)
            p.x = heavy(p.x, 400)
        for _ in range(4):
            p.x = heavy(p.x, 400) + next(more)
        for i in range(4):
            print(i, end="")
            p.x = heavy(p.x, 400)
        assert (len(found), table[0], next(more)) == (4, 4, 4)

    assert loops_of(effects) == []
    assert capsys.readouterr().out == "0123"


def gives_up_rolling(p):
    for i in range(2):
        p.x = heavy(p.x, 800) * {0: 1, 1: 2}[i]


@pytest.mark.parametrize(
    "source",
    [
        lambda: random.Random(1).random,
        lambda: np.random.default_rng(1).random,
        lambda: np.random.RandomState(1).standard_normal,
    ],
)
def test_starting_over_draws_the_same_numbers_and_prints_once(source, capsys):
    draw, twin = source(), source()

    def draws(p):
        print(draw())
        gives_up_rolling(p)
        print(draw())

    assert loops_of(draws) == []
    assert capsys.readouterr().out == f"{twin()}\n{twin()}\n"
    assert draw() == twin()


def test_an_iterator_from_outside_is_drawn_on_once():
    numbers, items = itertools.count(), iter([10, 20])

    @kernel
    def draws(p: Row[Points]) -> None:
        p.y = next(numbers)
        for item in items:
            p.y += item
        gives_up_rolling(p)

    store = Store("python")
    draws(rows := store.add(Points, 1))
    assert (store[Points.y][0], next(numbers)) == (30, 1)
    assert "since it draws on an iterator from outside" in draws.explain(rows)


def test_only_the_range_that_needs_python_is_unrolled():
    def looks_up(p):
        for i in range(65):
            for _ in range(100):
                p.x = p.x * {0: 2}.get(i, 3)

    assert loops_of(looks_up) == [100] * 65


@pytest.mark.parametrize("turns", [17, 100])
def test_staging_does_not_double_with_each_level_of_nesting(turns, monkeypatch):
    def level(p, depth):
        if not depth:
            return p.x
        total = 0
        for _ in range(turns):
            total += level(p, depth - 1) * heavy(p.x, 16)
        return total

    def nest(p):
        p.x = level(p, 9)

    emitted, emit = [], stage.Trace.emit
    monkeypatch.setattr(stage.Trace, "emit", lambda *args: emitted.append(0) or emit(*args))
    assert loops_of(nest) == [turns] * 9
    assert len(emitted) < 9**2 * 30


def test_one_loop_may_have_other_types_in_each_call():
    def total(x):
        found = 0
        for k in range(70):
            found += x * k
        return found

    @kernel
    def mixed(p: Row[Points]) -> None:
        carried = 0
        for i in range(70):
            wide, narrow, weak = (total(x) for x in (p.y, p.x, i + 1 / 3))
            carried += wide + Float64(narrow) + weak
        p.y = carried

    store = Store("python")
    rows = store.add(Points, 1)
    store[Points.x], store[Points.y] = 2, 3
    mixed(rows)
    expected = sum(sum(range(70)) * (5 + i + 1 / 3) for i in range(70))
    assert store[Points.y][0] == pytest.approx(expected, 1e-13)


@pytest.mark.slow
def test_explain_names_what_had_to_be_unrolled_or_selected():
    @kernel
    def slow(p: Row[Points]) -> None:
        found = []
        for _ in range(70):
            found.insert(0, heavy(p.x, 90))
        for i in range(4):
            p.x += heavy(p.x, 1600) * {0: 1, 1: 2, 2: 3, 3: 4}[i]
        for count in 3000, 3100:
            p.x = heavy(p.x, count)
        while count < 9300:
            p.x, count = heavy(p.x, 3100), count + 3100
        found[int(p.x)] = 0
        p.x = sum(found) + sum(tuple([heavy(p.x, 90) for _ in range(70)]))

    report = slow.explain(Store("python").add(Points, 1))
    assert "unrolled to 6,300 operations, since as a real loop it fails: a Python list is" in report
    assert "cannot become a Python value" in report
    assert "a computed index selects among 70 items" in report
    assert "6,102 operations, since it is over a tuple" in report
    assert "6,202 operations, since its test is plain Python" in report
    assert "since Python collects its items" in report
