"""What only many edits at once reach: prefetching, growth in place, and views sorted late."""

from __future__ import annotations

import numpy as np
import pytest
from support.strips import Edges, Tris, Verts, edges_of, poke, remove, sides_of, strip

from relalg import Field, Int32, Query, Relation, Row, Store, operation
from relalg.algebra.sets import data_of
from relalg.edits import counts, row_allocator
from relalg.frontend.specialiser import specialiser_of
from relalg.storage.renumber import reorder
from relalg.support.memo import Memo


@pytest.fixture
def sorts(monkeypatch):
    calls, by_keys = [], row_allocator.by_keys
    monkeypatch.setattr(
        row_allocator, "by_keys", lambda *args: (calls.append(1), by_keys(*args))[1]
    )
    return calls


@pytest.mark.slow("python")
def test_a_batch_does_what_single_calls_do(device):
    (one, _, tris, _), (other, *_) = (strip(Store(device), 300) for _ in range(2))
    assert poke.each(tris) == sum(poke(t) for t in other.all(Tris))
    for field in Tris.v, Edges.tail, Edges.head:
        assert one[field].tolist() == other[field].tolist()
    assert np.array_equal(edges_of(one), sides_of(one[Tris.v]))


def test_a_view_is_sorted_only_when_its_ids_are_needed(device, sorts):
    store, _, tris, edges = strip(Store(device))
    first = edges[0]
    ends = first.tail, first.head
    sorts.clear()
    for _ in range(3):
        poke.each(tris)
        assert len(store[Tris.v]) == len(tris)
    assert len(edges) == len(sides_of(store[Tris.v]))
    assert not sorts
    assert (first.tail, first.head) == ends
    assert np.array_equal(edges_of(store), sides_of(store[Tris.v]))
    assert len(sorts) == 1


def test_an_unsorted_view_outlasts_moves_and_further_edits(device):
    store, verts, tris, edges = strip(Store(device), 20)
    kept = edges[len(edges) - 1]
    ends = kept.tail, kept.head
    poke.each(tris)
    store[Verts.x]
    reorder(store._context.storage, data_of(verts).rows, data_of(verts).rows.occupied()[::-1])
    remove.each(tris.where(np.arange(len(tris)) < 5))
    assert (kept.tail, kept.head) == ends  # while the edit phase is open
    poke.each(tris)
    assert np.array_equal(edges_of(store), sides_of(store[Tris.v]))


def test_emits_that_share_a_bucket_stay_apart(monkeypatch):
    monkeypatch.setattr(counts, "_MIXER", 0)
    monkeypatch.setattr(specialiser_of(poke), "memo", Memo())
    store, _, tris, _ = strip(Store("python"))
    poke.each(tris)
    poke.each(tris)
    assert np.array_equal(edges_of(store), sides_of(store[Tris.v]))


class Towns(Relation):
    roads: Query[Towns, Roads] = Query(lambda r: r.start)


class Roads(Relation):
    start: Field[Roads, Row[Towns] | None]
    rivals: Field[Roads, Int32]


@operation
def count_rivals(r: Row[Roads]):
    if r.start is not None:
        r.rivals = len(r.start.roads)


def test_lists_may_be_long_and_belong_to_a_table_that_is_never_edited():
    store, starts = Store(), np.random.default_rng(0).integers(-1, 3, 3000)
    store.add(Towns, 3)
    roads = store.add(Roads, len(starts))
    store[Roads.start] = starts
    assert count_rivals.each(roads) == len(starts)
    assert (
        store[Roads.rivals].tolist() == np.r_[0, np.bincount(starts + 1)[1:]][starts + 1].tolist()
    )
