"""Checkpoints of edited tables and of views."""

import numpy as np
import pytest
from support.devices import waiting_store
from support.strips import (
    Edges,
    Tris,
    Verts,
    chosen,
    edges_of,
    poke,
    remove,
    remove_if_unused,
    sides_of,
    strip,
    total,
    weigh,
)

from relalg import DataError, Row, Store, abort, new, operation, row_id
from relalg.algebra.sets import data_of

FIELDS = Verts.x, Tris.v, Tris.spare, Tris.tag, Edges.tail, Edges.head, Edges.mark


def contents(store):
    return [store[field].tolist() for field in FIELDS]


def edit(store, seed):
    rng, tris = np.random.default_rng(seed), store.all(Tris)
    for _ in range(2):
        poke.each(tris.where(rng.random(len(tris)) < 0.7))
        remove.each(tris.where(rng.random(len(tris)) < 0.2))
        remove_if_unused.each(store.all(Verts))
        store[Edges.mark] = store[Edges.mark] + 1
        weigh(store.all(Edges))


@pytest.mark.slow
@pytest.mark.parametrize("into", ["fresh", "as at the start", "edited"])
def test_editing_goes_on_as_if_uninterrupted(device, into, tmp_path):
    first, *_ = strip(waiting_store(device))
    edit(first, 1)
    first.save(tmp_path / "saved")
    saved = contents(first)
    edit(first, 2)
    for other in dict.fromkeys([device, "cpu", "python"]):
        second = waiting_store(other) if into == "fresh" else strip(waiting_store(other))[0]
        if into == "edited":
            edit(second, 3)
        second.load(tmp_path / "saved", Verts, Tris, Edges, total)
        assert contents(second) == saved
        edit(second, 2)
        assert contents(second) == contents(first)
        assert edges_of(second).tolist() == sides_of(second[Tris.v]).tolist()


@pytest.mark.slow
def test_a_restarted_run_sums_to_the_same_bits(tmp_path):
    first, second = strip(Store(), 300)[0], Store()
    first[Verts.x] = np.random.default_rng(0).normal(size=304)
    edit(first, 1)
    first.save(tmp_path / "saved")
    second.load(tmp_path / "saved", Verts, Tris, Edges, total)
    for store in (first, second):
        edit(store, 2)
    assert first[total] == second[total]
    for relation in (Verts, Tris, Edges):
        assert np.array_equal(
            *(data_of(store.all(relation)).rows.order for store in (first, second))
        )


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_old_rows_never_mean_others_even_at_the_same_size(device, is_saved_again, tmp_path):
    first, verts, *_ = strip(waiting_store(device))
    remove_if_unused(verts[0])
    first.append(Verts, 1, {Verts.x: 50})
    first.save(tmp_path / "saved")
    if is_saved_again:
        between = Store("python")
        between.load(tmp_path / "saved", Verts, Tris, Edges)
        between.save(tmp_path / "saved")
    for store in (first, strip(waiting_store(device))[0]):
        verts, tri = store.all(Verts), store.all(Tris)[2]
        row, some, loop, edge = verts[3], chosen(verts, 3), iter(verts), store.all(Edges)[0]
        store.load(tmp_path / "saved")
        for use in (row.__getattribute__, "x"), (len, some), (next, loop), (row_id, edge):
            with pytest.raises(DataError, match="deleted or replaced"):
                use[0](use[1])
        assert (tri.tag, tri.v[0].x) == (2, 4)  # its table was never edited


def test_a_stale_view_is_saved_as_it_should_be(device, tmp_path):
    store, *_ = strip(waiting_store(device))
    store[Edges.mark] = edges_of(store) @ [100, 1]
    store[Tris.v] = store[Tris.v][[0, 0, 1, 1, 2, 2]]
    store.save(tmp_path / "saved")
    other = waiting_store(device)
    other.load(tmp_path / "saved", Verts, Tris, Edges)
    assert other[Edges.mark].tolist() == (sides_of(store[Tris.v]) @ [100, 1]).tolist()


def test_a_table_that_only_made_room_loads(tmp_path):
    @operation
    def try_to_grow(t: Row[Tris]) -> None:
        for _ in range(8):
            new(Verts)
        if t.tag >= 0:
            abort()

    store, _, tris, _ = strip(Store())
    assert not try_to_grow(tris[0])
    store.save(tmp_path / "saved")
    other = Store()
    other.load(tmp_path / "saved", Verts, Tris, Edges)
    assert contents(other) == contents(store)
