"""A table that a hash sorts at each step is kept in that order, and nothing but speed shows it."""

from __future__ import annotations

import re

import numpy as np
import pytest
from support.devices import cpu_store
from support.pair_bodies import INDEXES, REACH, Effect, Motes, Teams, check, join_of, scatter

from relalg import (
    Field,
    Float32,
    Global,
    Graph,
    Relation,
    Row,
    Vec3f,
    dot,
    join,
    kernel,
    row_id,
    sin,
)
from relalg.algebra.sets import data_of

EFFECTS = [Effect(role, "total", lambda a, b: a.x - b.x, lambda a, b: True) for role in (0, 1)]
PULL = join_of(EFFECTS, [Motes] * 2)


def world(count=600):
    store, rng = cpu_store(), np.random.default_rng(0)
    store.add(Teams, 3)
    motes = store.add(Motes, count)
    scatter(store, Motes, rng, 4)
    return store, motes, data_of(motes).rows


@pytest.mark.sampled
@pytest.mark.parametrize("indexes", ["cells3", "huge"])
def test_shuffled_rows_follow_at_once_and_then_with_hysteresis(indexes):
    (store, motes, rows), rng = world(), np.random.default_rng(1)
    way, pos, orders = PULL.using(*INDEXES[indexes]()), store[Motes.pos].copy(), []
    assert "as loaded" in way.explain(motes, motes)
    for step in range(9):
        if step > 2:
            store[Motes.pos] = pos = rng.permutation(pos)
        check(store, way, EFFECTS, (motes, motes), [Motes] * 2)
        np.testing.assert_array_equal(store[Motes.pos], pos)
        orders.append(rows.orders)
        if step < 3 and indexes == "cells3":
            assert (np.diff(pos[rows.order[: rows.count], 0] // REACH) >= 0).all()
    assert np.diff([0, *orders]).tolist() == [1, 0, 0, 0, 0, 0, 1, 0, 0]
    assert "Motes: renumbered" in way.explain(motes, motes)


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["subset", "borrowed", "in order"])
def test_some_tables_stay_as_they_are(cause):
    store, motes, rows = world()
    over = motes.where(motes.ids() > 0) if cause == "subset" else motes
    if cause == "borrowed":
        with store.borrow(Motes.pos, order="storage"):
            pass
    elif cause == "in order":
        store[Motes.pos] = sorted(store[Motes.pos].tolist(), key=lambda p: [x // REACH for x in p])
    way = PULL.using(*INDEXES["cells3"]())
    for _ in range(4):
        check(store, way, EFFECTS, (over, over), [Motes] * 2)
    assert rows.order is None
    reasons = re.findall("cannot be renumbered since (.*)", way.explain(over, over))
    assert [cause in reason for reason in reasons] == [True] * (cause != "in order")


class Tags(Relation):
    mote: Field[Tags, Row[Motes]]
    weight: Field[Tags, Float32]


@kernel
def weigh(tag):
    tag.weight = tag.mote.weight


@pytest.mark.slow
def test_a_table_that_is_sorted_by_a_key_follows_the_keys_target():
    store, motes, rows = world()
    tags, keys = store.add(Tags, 600), np.random.default_rng(3).permutation(600)
    store[Tags.mote] = keys
    weigh(tags)
    PULL.using(*INDEXES["cells3"]())(motes, motes)
    weigh(tags)
    np.testing.assert_array_equal(store[Tags.weight], store[Motes.weight][keys])
    np.testing.assert_array_equal(keys[data_of(tags).rows.order[:600]], rows.order[:600])


spent = Global(Vec3f)


@join
def jostle(a, b, special: Row[Motes]):
    if dot(d := b.pos - a.pos, d) < REACH**2:
        a.total += sin(d.x * 77) + special.weight
        b.total -= sin(d.x * 77)


@kernel
def leap(m):
    m.pos = sin(m.pos * 3 + m.total + row_id(m)) * 10
    spent.value += m.pos


@pytest.mark.slow
def test_a_graph_that_is_saved_and_reopened_has_the_same_bits(tmp_path):
    def steps(store, count):
        graph, motes = Graph(store), store.all(Motes)
        with graph.repeat(count):
            graph.call(jostle.using(*INDEXES["cells3"]()), motes, motes, motes[5])
            graph.call(leap, motes)
        graph.run()
        return store[Motes.pos].tobytes(), store[Motes.total].tobytes(), tuple(store[spent])

    store, _, rows = world()
    wanted = steps(store, 8)
    assert rows.orders >= 3
    for first in (1, 2, 3):
        store, motes, _ = world()
        steps(store, first)
        jostle.using(*INDEXES["cells3"]()).explain(motes, motes, motes[5])
        store.save(tmp_path / "run")
        other = cpu_store()
        other.load(tmp_path / "run", Motes, Teams, spent)
        assert steps(other, 8 - first) == wanted == steps(store, 8 - first)


@pytest.mark.slow
def test_rows_that_come_and_go_leave_holes_that_a_hash_skips():
    (store, motes, rows), rng = world(), np.random.default_rng(2)
    way, had_holes = PULL.using(*INDEXES["huge"]()), False
    for _ in range(5):
        for over in motes, motes.where(rng.random(len(motes)) < 0.6):
            check(store, way, EFFECTS, (over, over), [Motes] * 2)
        store.delete(motes.where(rng.random(len(motes)) < 0.03))
        had_holes |= rows.order is not None and bool((rows.order[: rows.count] < 0).any())
        check(store, way, EFFECTS, (motes, motes), [Motes] * 2)
        store.append(Motes, 9)
    assert had_holes
