"""A run that ends in a `DataError` leaves the store as it was."""

from __future__ import annotations

import contextlib

import numpy as np
import pytest
from support.devices import eager_store
from support.items import SIZE, Items, Ties, add, count, fill, flip, lift, pull, push, tick

from relalg import (
    DataError,
    Field,
    Float64,
    Graph,
    Grid2,
    Relation,
    Row,
    Vec2i,
    emit,
    join,
    kernel,
    locate,
    row_id,
)


class Marks(Relation):
    weight: Field[Marks, Float64]


class Pairs(Relation):
    first: Field[Pairs, Row[Items]]
    gap: Field[Pairs, Float64]


class Cells(Grid2):
    level: Field[Cells, Float64]


mate = Field(Items, Items)
FIELDS = Items.x, Items.y, Items.p, Ties.tail, Ties.head, Pairs.first, Pairs.gap, mate, count


@kernel
def stir(m: Row[Marks]) -> None:
    m.weight += 1


@kernel
def borrow_weight(item: Row[Items], m: Row[Marks]) -> None:
    item.y += m.weight


@kernel
def pair(item: Row[Items]) -> None:
    mate[item] = item


@kernel
def look(item: Row[Items]) -> None:
    item.y += mate[item].x


@kernel
def widen(p: Row[Pairs]) -> None:
    p.gap += 1


@join
def near(a: Row[Items], b: Row[Items], reach: float) -> None:
    if 0 < abs(b.x - a.x) < reach:
        made = emit(Pairs)
        made.first, made.gap = a, b.x - a.x


@join
def meet(a: Row[Items], m: Row[Marks]) -> None:
    a.y += m.weight + mate[a].x


class World:
    """A graph whose first steps change every kind of thing, and to which a test adds more."""

    def __init__(self, device):
        self.store = store = eager_store(device)
        (self.items, self.ties), self.marks = fill(store), store.add(Marks, 4)
        self.pairs, self.graph = store.add(Pairs), Graph(store)
        near(self.items, self.items, 1.5)
        with self.graph.repeat(3):
            self.graph.call(add, self.items, 1)
            self.graph.call(lift, self.items)
            self.graph.call(flip, self.ties)
            self.graph.call(push, self.ties)
            self.graph.scalar(tick)
        self.graph.call(pull, self.items)
        self.graph.call(store.__setitem__, Ties.head, 2)
        self.graph.call(near, self.items, self.items, 2.5)
        self.graph.call(pair, self.items.where(self.items.ids() < 5))

    def is_refused(self, message):
        before = [self.store[field] for field in FIELDS]
        for _ in range(2):
            with pytest.raises(DataError, match=message):
                self.graph.run()
            for field, values in zip(FIELDS, before, strict=True):
                np.testing.assert_array_equal(self.store[field], values, repr(field))
        return True


@pytest.fixture
def world(device):
    return World(device)


@pytest.fixture(params=["certain", "under a test"])
def block(request, world):
    is_certain = request.param == "certain"
    return contextlib.nullcontext() if is_certain else world.graph.when(lambda: count.value > 0)


@pytest.mark.sampled
@pytest.mark.parametrize("use", ["subset", "row", "array", "join", "inner graph"])
def test_deleted_rows(world, block, use):
    store, graph, last = world.store, world.graph, world.marks.where(np.arange(4) == 3)
    store[mate], inner = 0, Graph(store)
    inner.call(stir, last)
    steps = {
        "subset": (stir, last),
        "row": (borrow_weight, world.items, last[0]),
        "array": (store.__setitem__, Marks.weight, np.arange(4)),
        "join": (meet, world.items, last),
        "inner graph": (inner,),
    }
    with block:
        graph.call(*steps[use])
    store.delete(last)
    assert world.is_refused("frozen in this graph")


def test_a_dead_subset_in_a_branch_that_is_not_taken_is_no_error(world):
    last = world.marks.where(np.arange(4) == 3)
    with world.graph.when(lambda: count.value < 0):
        world.graph.call(stir, last)
    with world.graph.repeat(0):
        world.graph.call(stir, last)
    world.store.delete(last)
    world.graph.run()
    assert world.store[count] == 3


@pytest.mark.parametrize("use", ["kernel", "join"])
def test_a_key_that_is_set_on_only_some_rows(world, use):
    world.graph.call(
        *((look, world.items) if use == "kernel" else (meet, world.items, world.marks))
    )
    row, some = world.pairs[3], world.pairs.where(world.pairs.ids() < 2)
    assert world.is_refused("never loaded or written")
    widen(world.pairs)
    widen(some)
    assert (row_id(row), world.store[Pairs.gap][:4].tolist()) == (3, [3, 3, 2, 2])
    world.store[mate] = 0
    world.graph.run()
    assert (world.store[count], len(world.pairs)) == (3, 2 * SIZE - 3)


@pytest.mark.parametrize("verb", ["swap", "copy"])
def test_a_key_that_the_run_unsets(world, verb):
    world.store[mate] = 1
    world.graph.call(getattr(world.store, verb), Field(Items, Items), mate)
    world.graph.call(look, world.items)
    assert world.is_refused("never loaded or written")
    look(world.items)
    assert (world.store[Items.y] == 1).all()


def test_a_swap_of_a_borrowed_field(world, block):
    world.store[mate] = 0
    with block:
        world.graph.swap(Items.x, Items.y)
    with world.store.borrow(Items.x) as x:
        assert world.is_refused("is borrowed")
        assert x.tolist() == list(range(SIZE))


def test_a_join_into_a_borrowed_table(world):
    world.store[mate] = 0
    with world.store.borrow(Pairs.gap):
        assert world.is_refused("is borrowed")


def test_rows_that_an_earlier_join_replaces(world, block):
    world.store[mate] = 0
    with block:
        world.graph.call(widen, world.pairs.where(world.pairs.ids() < 2))
    assert world.is_refused("frozen in this graph")


def test_a_cell_of_an_empty_grid(world):
    @kernel
    def sample(item: Row[Items]) -> None:
        item.y += locate(Cells, Vec2i(0, 0)).level

    world.store[mate] = 0
    world.store.add(Cells)
    world.graph.call(sample, world.items)
    assert world.is_refused("needs a cell of Cells")
