"""`store.append` and `store.delete`."""

from __future__ import annotations

import numpy as np
import pytest
from support.devices import eager_store, waiting_store
from support.strips import Edges, Tris, Verts, chosen, edges_of, poke, sides_of, strip

from relalg import (
    DataError,
    Field,
    Grid2,
    Int32,
    Relation,
    Row,
    SchemaError,
    Store,
    Vec3f,
    kernel,
    row_id,
)
from relalg.algebra.sets import data_of


class Dots(Relation):
    name: Field[Dots, Int32]
    pos: Field[Dots, Vec3f]
    parent: Field[Dots, Row[Dots] | None]
    children: Field[Dots, Int32]


class Cells(Grid2): ...


@kernel
def age(d: Row[Dots]) -> None:
    d.pos.x += 1
    d.children = sum(1 for _ in Dots.parent.inverse(d))


@pytest.mark.parametrize("is_lent", [False, True])
def test_random_batches_agree_with_numpy(device, is_lent):
    rng, store = np.random.default_rng(1), eager_store(device)
    dots, named = store.add(Dots), 0
    if is_lent:
        with store.borrow(Dots.pos, order="storage"):
            pass
    names, parents, ages = np.zeros((3, 0), int)
    for _ in range(8):
        count = int(rng.choice([0, 3, 40, 400]))
        fresh, keys = named + np.arange(count), rng.integers(-1, len(names) + count, count)
        made = store.append(Dots, count, {Dots.name: fresh, Dots.parent: keys})
        assert made.ids().tolist() == list(range(len(names), len(names) + count))
        names, parents, named = np.r_[names, fresh], np.r_[parents, keys], named + count
        ages = np.r_[ages, np.zeros(count)] + 1
        age(dots)
        counts = np.bincount(parents[parents >= 0], minlength=len(names))
        assert store[Dots.children].tolist() == counts.tolist()
        goes = (counts == 0) & (rng.random(len(names)) < 0.8)
        store.delete(dots.where(goes))
        renamed = np.r_[np.cumsum(~goes) - 1, -1]
        names, parents, ages = names[~goes], renamed[parents[~goes]], ages[~goes]
        assert store[Dots.name].tolist() == names.tolist()
        assert store[Dots.parent].tolist() == parents.tolist()
        assert store[Dots.pos].tolist() == [[x, 0, 0] for x in ages]
    assert len(names) > 100


def test_a_table_seldom_moves_as_it_grows():
    store = Store("python")
    dots, capacities = store.add(Dots), set()
    for i in range(300):
        store.append(Dots, 20, {Dots.name: i})
        capacities.add(data_of(dots).rows.capacity)
    assert len(capacities) <= 8
    assert store[Dots.name].tolist() == np.repeat(range(300), 20).tolist()


@pytest.mark.parametrize(
    ("count", "data", "message"),
    [
        (1, None, "Tris.v may not be None"),
        (1, {Tris.v: 0}, "Tris.spare may not be None"),
        (500, {Tris.v: 0, Tris.spare: 10}, "Verts has 10 rows"),
        (1, {Tris.v: -1, Tris.spare: 0}, "would be -1"),
        (2, {Tris.v: 0, Tris.spare: 0, Tris.tag: [1, 2, 3]}, "shape"),
        (1, {Tris.v: 0, Tris.spare: 0, Verts.x: 1}, "no field of Tris"),
        (1, {"v": 0}, "fields"),
        (1, [0], "a dict"),
        (-1, None, "from 0 up"),
        (1.5, None, "whole number"),
        (2**40, {Tris.v: 0, Tris.spare: 0}, "limited"),
    ],
)
def test_bad_data_changes_nothing(count, data, message):
    store, _, tris, _ = strip(Store("python"))
    before = store[Tris.v].tolist()
    with pytest.raises((DataError, SchemaError), match=message):
        store.append(Tris, count, data)
    assert (len(tris), store[Tris.v].tolist()) == (6, before)


def test_a_row_that_a_key_leads_to_is_not_deleted(device):
    store, verts, *_ = strip(waiting_store(device))
    with pytest.raises(DataError, match=r"row 9 of Verts .* Tris.v leads to it from row 5"):
        store.delete(chosen(verts, 0, 9))
    assert store[Verts.x].tolist() == list(range(10))


def test_rows_that_lead_to_each_other_go_together(device):
    store = waiting_store(device)
    dots = store.add(Dots)
    store.append(Dots, 4, {Dots.parent: [1, 0, 3, -1]})
    first, last = dots[0], dots[3]
    with pytest.raises(DataError, match="cannot be deleted"):
        store.delete(chosen(dots, 0))
    store.delete(chosen(dots, 0, 1))
    assert (store[Dots.parent].tolist(), row_id(last)) == ([1, -1], 1)
    store.delete(dots)
    store.append(Dots, 4)
    with pytest.raises(DataError, match="deleted"):
        _ = first.name


def test_views_follow_batches_between_operations(device):
    store, verts, tris, _ = strip(waiting_store(device))
    store[Edges.mark] = edges_of(store) @ [100, 1]
    store.delete(chosen(tris, 5))
    store.delete(chosen(verts, 0, 9))  # while the view still has rows that lead there
    assert edges_of(store).tolist() == sides_of(np.arange(5)[:, None] + [1, 2, 3]).tolist()
    assert store[Edges.mark].tolist() == ((edges_of(store) + 1) @ [100, 1]).tolist()
    for _ in range(2):
        poke(tris[0])
        made = store.append(Verts, 300)
        store.append(Tris, 100, {Tris.v: made.ids().reshape(-1, 3), Tris.spare: 3})
        poke(tris[-1])
        assert edges_of(store).tolist() == sides_of(store[Tris.v]).tolist()


def test_grids_other_stores_and_borrowed_tables_are_refused():
    store = Store("python")
    cells, dots = store.add(Cells, (2, 2)), store.add(Dots, 2)
    for edit in (lambda: store.append(Cells, 1), lambda: store.delete(cells)):
        with pytest.raises(SchemaError, match="is a grid"):
            edit()
    with pytest.raises(SchemaError, match="another store"):
        Store("python").delete(dots)
    for edit in (lambda: store.append(Dots, 1), lambda: store.delete(dots)):
        with store.borrow(Dots.pos), pytest.raises(DataError, match="borrowed"):
            edit()
    assert (len(cells), len(dots)) == (4, 2)
