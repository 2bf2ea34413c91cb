"""Orders come back once edits stop, and are not made again and again while they go on."""

from __future__ import annotations

import numpy as np
import pytest

from relalg import Field, Float32, Graph, Query, Relation, Row, Store, kernel
from relalg.algebra.sets import data_of
from relalg.storage import renumber

HUBS, SPOKES = 20_000, 80_000


class Hubs(Relation):
    total: Field[Hubs, Float32]
    spokes: Query[Hubs, Spokes] = Query(lambda s: s.hub)


class Spokes(Relation):
    hub: Field[Spokes, Row[Hubs]]
    weight: Field[Spokes, Float32]


@kernel
def add_up(h: Row[Hubs]):
    h.total = sum(s.weight for s in h.spokes)


@kernel
def double(s: Row[Spokes]):
    s.weight = 2 - s.weight


def shuffle(store, seed):
    store[Spokes.hub] = np.random.default_rng(seed).permutation(SPOKES) % HUBS


def is_sliced(store):
    return bool(store._context.storage.slicings)


def is_right(store):
    sums = np.bincount(store[Spokes.hub], store[Spokes.weight], len(store.all(Hubs)))
    return np.array_equal(store[Hubs.total], sums)


def launch(store, times):
    for _ in range(times):
        add_up(store.all(Hubs))


@pytest.fixture
def store():
    """Its key has changed too often to be followed."""
    store = Store()
    store.add(Hubs, HUBS)
    store.add(Spokes, SPOKES)
    store[Spokes.weight] = np.arange(SPOKES) % 7
    for seed in range(3):
        shuffle(store, seed)
        launch(store, 1)
    assert not is_sliced(store)
    return store


@pytest.fixture
def moves(monkeypatch):
    calls, finish = [], renumber.finish
    monkeypatch.setattr(renumber, "finish", lambda steps: (calls.append(1), finish(steps)))
    return calls


def test_a_key_that_rests_is_sliced_again_each_time(store):
    for seed in range(3):
        shuffle(store, seed)
        launch(store, 20)
        assert not is_sliced(store)
        launch(store, 40)
        assert is_sliced(store)
        assert is_right(store)


def test_a_key_that_changes_every_few_launches_moves_no_row(store, moves):
    for seed in range(30):
        shuffle(store, seed)
        launch(store, 10)
    assert not moves
    assert is_right(store)


def test_a_target_that_grows_at_every_step_is_not_sliced_at_every_step(store, moves):
    launch(store, 60)
    moves.clear()
    for _ in range(10):
        store.append(Hubs, 1)
        launch(store, 2)
    assert not moves
    assert is_right(store)


def test_launches_over_a_few_rows_pay_for_no_order(store):
    few = store.all(Hubs).where(np.arange(HUBS) < 100)
    for _ in range(200):
        add_up(few)
    assert not is_sliced(store)


@pytest.mark.parametrize(("times", "runs"), [(100, 1), (10, 7)])
def test_a_graph_counts_each_of_its_launches(store, times, runs):
    graph = Graph(store)
    with graph.repeat(times):
        graph.call(add_up, store.all(Hubs))
    for _ in range(runs):
        assert not is_sliced(store)
        graph.run()
        if is_sliced(store):
            break
    assert is_sliced(store)
    assert is_right(store)


def test_a_checkpoint_keeps_the_wait(store, tmp_path):
    launch(store, 30)
    store.save(tmp_path / "saved")
    other = Store()
    other.load(tmp_path / "saved", Hubs, Spokes)
    for _ in range(30):
        launch(store, 1)
        launch(other, 1)
        assert is_sliced(store) == is_sliced(other)
    assert is_sliced(other)


def test_a_few_holes_are_closed_after_many_launches(store, moves, tmp_path):
    spokes = store.all(Spokes)
    store.delete(spokes.where(np.arange(SPOKES) % 20 == 0))
    weights = store[Spokes.weight]
    for _ in range(400):
        double(spokes)
    assert not moves
    store.save(tmp_path / "saved")
    other = Store()
    other.load(tmp_path / "saved", Hubs, Spokes)
    for each in store, other:
        for _ in range(600):
            double(each.all(Spokes))
        assert data_of(each.all(Spokes)).rows.capacity == len(spokes)
        assert np.array_equal(each[Spokes.weight], weights)
    assert len(moves) == 2
