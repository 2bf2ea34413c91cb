from __future__ import annotations

import operator

import numpy as np
import pytest
from support.devices import waiting_store

from relalg import (
    DataError,
    EffectError,
    Field,
    Float32,
    Grid2,
    Int32,
    Query,
    RelalgError,
    Relation,
    Row,
    SchemaError,
    Set,
    StagingError,
    Store,
    Vec2f,
    Vec2i,
    index,
    kernel,
    row_id,
)

COUNT = 41
IDS = np.arange(COUNT)


class Items(Relation):
    n: Field[Items, Int32]
    hits: Field[Items, Int32]
    pos: Field[Items, Vec2f]
    parent: Field[Items, Row[Items] | None]
    children: Query[Items, Items] = Query(lambda item: item.parent)

    @property
    def is_even(self):
        return self.n % 2 == 0


class Cells(Grid2, periodic=(True, False)):
    heat: Field[Cells, Float32]


@kernel
def hit(item: Row[Items]):
    item.hits += 1


@pytest.fixture
def store(device):
    return waiting_store(device)


@pytest.fixture
def items(store):
    """A binary tree, in which item `n` has the parent `(n - 1) // 2`."""
    items = store.add(Items, COUNT)
    store[Items.n], store[Items.parent] = IDS, (IDS - 1) // 2
    store[Items.pos] = np.c_[IDS, -IDS] / 2
    return items


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        (lambda i: i.n % 3 == 1 and not i.n > 30, range(1, 31, 3)),
        (lambda i: i.is_even, range(0, COUNT, 2)),
        (lambda i: i.parent is not None and i.parent.n == 3, [7, 8]),
        (lambda i: any(child.n > 37 for child in i.children), [18, 19]),
        (lambda i: True, range(COUNT)),
        (lambda i: False, []),
        (IDS > 37, [38, 39, 40]),
        ((IDS < 2).tolist(), [0, 1]),
    ],
)
def test_a_launch_touches_a_subsets_rows_alone(store, items, keep, expected):
    subset = items.where(keep)
    hit(subset)
    assert subset.ids().tolist() == list(expected)
    assert (len(subset), subset.ids().dtype) == (len(expected), np.int64)
    assert store[Items.hits].tolist() == [n in expected for n in range(COUNT)]


def test_a_subset_of_a_subset(items):
    late = items.where(IDS > 36)
    assert late.where(lambda i: i.is_even).ids().tolist() == [38, 40]
    assert late.where(IDS % 2 == 0).ids().tolist() == [38, 40]
    assert late.where(np.array([False, True, False, True])).ids().tolist() == [38, 40]
    assert len(items.where(IDS < 0).where([])) == 0


def test_the_test_runs_only_on_the_sets_rows(items):
    assert items.where(IDS > 0).where(lambda i: 40 // i.n > 15).ids().tolist() == [1, 2]


def test_a_subset_is_a_snapshot(store, items):
    mask = IDS < 3
    subsets = [items.where(mask), items.where(lambda i: i.n < 3)]
    store[Items.n], mask[:] = 0, True
    for subset in subsets:
        subset.ids()[:] = 9
        assert subset.ids().tolist() == [0, 1, 2]


@pytest.mark.parametrize("keep", [IDS, np.ones(COUNT - 1, bool), True, None, "n", [[True], []]])
def test_a_bad_mask_is_refused(items, keep):
    with pytest.raises(DataError):
        items.where(keep)


def test_a_test_that_names_no_field_is_refused(items):
    with pytest.raises(StagingError, match="mass"):
        items.where(lambda i: i.mass > 0)


def test_a_test_may_not_write(store, items):
    def counting(item):
        item.hits += 1
        return True

    with pytest.raises(EffectError):
        items.where(counting)
    assert not store[Items.hits].any()


@pytest.mark.parametrize("combine", [operator.or_, operator.and_, operator.sub])
def test_algebra_is_that_of_pythons_sets(items, combine):
    sets = [items, items.where(IDS % 2 == 0), items.where(IDS % 3 == 0), items.where(IDS < 0)]
    for a in sets:
        for b in sets:
            assert combine(a, b).ids().tolist() == sorted(combine(set(a.ids()), set(b.ids())))


@pytest.mark.parametrize("combine", [operator.or_, operator.and_, operator.sub])
def test_algebra_needs_one_table_of_one_store(store, items, combine):
    others = {"Cells": store.add(Cells, (2, 2)), "another store": Store().add(Items, 1), "int": 3}
    for message, other in others.items():
        with pytest.raises(SchemaError, match=message):
            combine(items, other)


def test_subsets_of_a_grid(store):
    @kernel
    def warm(c: Row[Cells]):
        c.heat += 1

    cells = store.add(Cells, (3, 19))
    x, y = np.indices((3, 19))
    wall = cells.where(lambda c: index(c).y == 18) | cells.where(x == 0)
    warm(wall)
    assert wall.ids().tolist() == np.flatnonzero((y == 18) | (x == 0)).tolist()
    assert store[Cells.heat].tolist() == ((y == 18) | (x == 0)).tolist()


def test_indexing_and_iterating_give_rows(items):
    odd = items.where(IDS % 2 == 1)
    assert [int(item.n) for item in odd] == list(range(1, COUNT, 2))
    assert [int(row_id(row)) for row in (odd[0], odd[-1], items[np.int8(-2)])] == [1, 39, 39]
    assert type(odd[0]) is Items
    assert odd[1] == items[3] != items[4]
    assert len({odd[1], items[3], items[4]}) == 2
    assert [row in odd for row in (items[3], items[4], 3)] == [True, False, False]
    assert (bool(odd), bool(odd - odd)) == (True, False)
    for outside in (20, -21):
        with pytest.raises(IndexError):
            odd[outside]


def test_rows_read_the_present_values(store, items):
    item = items[5]
    assert (item.pos, item.parent, items[0].parent) == (Vec2f(2.5, -2.5), items[2], None)
    assert list(item.children) == [items[11], items[12]]
    assert not item.is_even
    hit(items)
    store[Items.parent] = None
    assert (int(item.hits), item.parent, list(item.children)) == (1, None, [])


def test_rows_of_a_grid_have_neighbours(store):
    cells = store.add(Cells, (3, 19))
    store[Cells.heat] = np.arange(57).reshape(3, 19)
    corner = cells[-1]
    assert index(corner) == Vec2i(2, 18)
    assert [float(corner(*step).heat) for step in ((1, 0), (0, 1), (-1, -1))] == [18, 56, 36]


def test_rows_cannot_be_written_on_the_host(store, items):
    with pytest.raises(RelalgError, match="for reading"):
        items[1].n = 7
    with pytest.raises(RelalgError):
        items[1].pos.x = 7
    assert (store[Items.n][1], store[Items.pos][1, 0]) == (1, 0.5)


def test_rows_of_two_stores_differ(items):
    other = Store().add(Items, COUNT)
    assert other[0] != items[0]
    assert other[0] not in items


def test_sets_are_not_made_by_hand_or_read_in_kernels(items):
    @kernel
    def count(item: Row[Items]):
        item.n = len(items.ids())

    with pytest.raises(SchemaError, match=r"store\.add"):
        Set()
    with pytest.raises(StagingError, match="belongs on the host"):
        count(items)


@pytest.mark.parametrize("key", [slice(3), IDS[:3], 1.0, Items.n])
def test_indexing_by_anything_but_a_number_says_what_to_use(items, key):
    with pytest.raises(DataError, match=r"where\(\).*store\[field\]"):
        items[key]


def test_a_kernel_that_uses_a_sets_rows_is_told_so(items):
    with pytest.raises(StagingError, match="taking a row from a set belongs on the host"):
        items.where(lambda item: item == items[0])
    with pytest.raises(StagingError, match="a set of Items works only in a kernel"):
        items.where(lambda item: any(other.n > item.n for other in items))
