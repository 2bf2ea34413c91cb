"""Ranges give Python's own numbers, up to the very ends of their bounds' types."""

from __future__ import annotations

import itertools
import sys

import numpy as np
import pytest

from relalg import (
    Field,
    Int32,
    Int64,
    KernelError,
    Relation,
    Store,
    UInt32,
    UInt64,
    kernel,
)

LOW, HIGH = -(2**63), 2**63 - 1
MOST = 5  # turns, after which each loop breaks


class Spans(Relation):
    turns: Field[Spans, Int64]
    first: Field[Spans, Int64]
    last: Field[Spans, Int64]


def ends(kind):
    limits = np.iinfo({Int32: "i4", Int64: "i8", UInt32: "u4", UInt64: "u8"}[kind])
    low, high = int(limits.min), min(int(limits.max), HIGH)
    near = {low, low + 1, low + 3, low // 2, -2, -1, 0, 1, 3, high // 2 + 1, high - 2, high - 1}
    return sorted(x for x in near | {high} if x >= low)


def filled(device, kind, cases):
    store, fields = Store(device), [Field(Spans, kind) for _ in range(3)]
    rows = store.add(Spans, len(cases))
    for field, values in zip(fields, zip(*cases, strict=True), strict=True):
        store[field] = np.array(values, store[field].dtype)
    return store, rows, fields


def walk(numbers):
    turns, first, last = 0, 0, 0
    for k, number in enumerate(numbers):
        if k == 0:
            first = number
        turns, last = k + 1, number
        if turns == MOST:
            break
    return turns, first, last


def walked(store):
    return list(
        zip(*(store[f].tolist() for f in (Spans.turns, Spans.first, Spans.last)), strict=True)
    )


def finished(store, body, rows):
    """A GPU reports a failure at the next read."""
    body(rows)
    return walked(store)


def same(numbers):
    return numbers


@pytest.mark.parametrize("order", [same, reversed], ids=["forwards", "reversed"])
@pytest.mark.parametrize("kind", [Int64, Int32, UInt32, UInt64], ids=lambda kind: kind.__name__)
def test_every_start_stop_and_step(device, kind, order):
    cases = [case for case in itertools.product(ends(kind), repeat=3) if case[2]]
    cases = cases[:: 5 if device == "python" else 1]
    store, rows, (start, stop, step) = filled(device, kind, cases)

    @kernel
    def loop(s):
        s.turns, s.first, s.last = walk(order(range(start[s], stop[s], step[s])))

    loop(rows)
    assert walked(store) == [walk(order(range(*case))) for case in cases]


@pytest.mark.sampled
@pytest.mark.parametrize("order", [same, reversed], ids=["forwards", "reversed"])
@pytest.mark.parametrize("kind", [Int64, Int32], ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("step", [1, -1, 3, HIGH, LOW])
def test_plain_steps(device, kind, order, step):
    cases = list(itertools.product(ends(kind), ends(kind), [0]))
    store, rows, (start, stop, _) = filled(device, kind, cases)

    @kernel
    def loop(s):
        s.turns, s.first, s.last = walk(order(range(start[s], stop[s], step)))

    loop(rows)
    assert walked(store) == [walk(order(range(a, b, step))) for a, b, _ in cases]


@pytest.mark.parametrize("kind", [Int64, Int32], ids=lambda kind: kind.__name__)
def test_lengths(device, kind):
    every = itertools.product(ends(kind), repeat=3)
    cases = [case for case in every if case[2] and not range(*case)[HIGH:]]
    store, rows, (start, stop, step) = filled(device, kind, cases)

    @kernel
    def measure(s):
        s.turns = len(range(start[s], stop[s], step[s]))

    measure(rows)
    assert store[Spans.turns].tolist() == [len(range(*case)) for case in cases]


def test_a_length_that_python_refuses_stops_the_launch(device):
    store, rows, (start, stop, _) = filled(device, Int64, [(-1, HIGH, 1)])

    @kernel
    def measure(s):
        s.turns = len(range(start[s], stop[s]))

    with pytest.raises(KernelError, match="the length of this range does not fit in Int64"):
        finished(store, measure, rows)


def test_an_unsigned_bound_beyond_int64_stops_the_launch(device):
    store, rows, (start, stop, _) = filled(device, UInt64, [(HIGH - 1, HIGH + 2, 1)])

    @kernel
    def loop(s):
        s.turns, s.first, s.last = walk(range(start[s], stop[s]))

    with pytest.raises(KernelError, match=f"range.. takes Int64 bounds, and {HIGH + 2} is"):
        finished(store, loop, rows)


@pytest.mark.parametrize(
    "span",
    [
        range(HIGH - 40, HIGH + 1),
        range(LOW + 40, LOW - 1, -1),
        range(LOW, HIGH, 2**59),
        range(HIGH, LOW, -(2**59) - 1),
        range(0, HIGH, 2**58),
        range(sys.maxsize),
        range(0, LOW, -3),
    ],
    ids=str,
)
def test_long_plain_ranges(device, span):
    store = Store(device)
    rows = store.add(Spans, 3)
    store[Spans.turns] = wanted = [0, 20, 31]

    @kernel
    def pick(s):
        for number in span:
            s.last = number
            if s.first == s.turns:
                break
            s.first += 1

    pick(rows)
    assert store[Spans.last].tolist() == [span[k] for k in wanted]


def test_a_plain_range_may_be_longer_than_len_can_say(device):
    @kernel
    def pick(s):
        for number in range(LOW, 2**70):
            if number == LOW + 2:
                break
            s.last = number

    store = Store(device)
    pick(store.add(Spans, 1))
    assert store[Spans.last].tolist() == [LOW + 1]


def test_membership_of_a_range_wider_than_int64(device):
    span, numbers = range(LOW, HIGH, 3), [LOW, LOW + 1, -2, 0, 1, 2, HIGH - 3, HIGH - 2, HIGH]

    @kernel
    def find(s):
        s.last = 1 if s.first in span else 0

    store = Store(device)
    rows = store.add(Spans, len(numbers))
    store[Spans.first] = numbers
    find(rows)
    assert store[Spans.last].tolist() == [number in span for number in numbers]
