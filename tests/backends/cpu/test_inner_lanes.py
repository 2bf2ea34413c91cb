"""An inner loop whose lanes stand for other rows reuses no address from outside it."""

from __future__ import annotations

from typing import Literal

import numpy as np
from support.degrees import Arcs, Sites, graph, load
from support.devices import cpu_store

from relalg import (
    Array,
    Field,
    Float32,
    Global,
    Grid2,
    Int32,
    Relation,
    Row,
    Vec2i,
    join,
    kernel,
    locate,
    sin,
)

table = Global(Array[Literal[100], Int32])
ENTRIES = np.arange(100) ** 2
CELLS = np.arange(77).reshape(7, 11) ** 2


class Ring(Grid2, periodic=True):
    u: Field[Ring, Int32]


class Points(Relation):
    k: Field[Points, Int32]


def sample(k):
    return locate(Ring, Vec2i(k, k)).u + table.value[k]


def sampled(k):
    return CELLS[k % 7, k % 11] + ENTRIES[k]


def filled():
    store = cpu_store()
    store.add(Ring, CELLS.shape)
    store[Ring.u], store[table] = CELLS, ENTRIES
    return store


def test_a_loop_along_a_long_row():
    @kernel
    def step(v: Row[Sites]) -> None:
        if (k := v.mark % 5) < 4:
            total = sample(k)
            for _ in v.out:
                total += sample(k + 1)
            v.count = total

    sites = load(store := filled(), graph("hubs"))
    store[Sites.count], k = 0, store[Sites.mark] % 5
    step(sites)
    degrees = np.bincount(store[Arcs.tail], minlength=len(k))
    expected = (k < 4) * (sampled(k) + degrees * sampled(k + 1))
    np.testing.assert_array_equal(store[Sites.count], expected)


def test_the_pairs_that_pass_a_joins_test():
    total = Global(Int32)

    @join
    def step(a: Row[Points], b: Row[Points]) -> None:
        if sample(k := a.k + b.k) % 5 == 0:
            never = sum(sin(Float32(k * j)) for j in range(6)) > 9  # makes hits worth a queue
            total.value += sample(k + 1) + Int32(never)

    points = (store := filled()).add(Points, 200)
    store[Points.k] = k = np.random.default_rng(0).integers(49, size=200)
    first = points.where(np.arange(200) < 100)
    step(first, points - first)
    sums = k[:100, None] + k[100:]
    assert store[total] == ((sampled(sums) % 5 == 0) * sampled(sums + 1)).sum()
