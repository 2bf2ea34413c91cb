"""Kernels that find cells by `locate`, and particles that move between ranks."""

from __future__ import annotations

from unittest import mock

import numpy as np
import pytest
from support.sheets import both

from relalg import (
    Field,
    Grid2,
    Int32,
    Query,
    Relation,
    Row,
    Store,
    Vec2i,
    index,
    kernel,
    locate,
    row_id,
)

pytestmark = [pytest.mark.ranks(2, 4), pytest.mark.devices("cpu")]
SHAPE = 64, 40


class Cells(Grid2, periodic=(True, False)):
    hits: Field[Cells, Int32]
    jump: Field[Cells, Vec2i]
    order: Field[Cells, Int32]
    beads: Query[Cells, Beads] = Query(lambda bead: bead.cell)


class Beads(Relation):
    at: Field[Beads, Vec2i]
    cell: Field[Beads, Row[Cells]]
    earlier: Field[Beads, Row[Cells]]
    seen: Field[Beads, Int32]


@kernel
def drift(b: Row[Beads], dx: int) -> None:
    b.at += Vec2i(dx, row_id(b) % 3 - 1)
    b.cell = locate(Cells, b.at)
    b.cell(0, 1).hits += 1


@kernel
def look_around(b: Row[Beads]) -> None:
    for dx in -1, 0, 1:
        for other in b.cell(dx, 0).beads:
            b.seen = 31 * b.seen + row_id(other) + other.at.y  # which depends on their order


@kernel
def hop(b: Row[Beads]) -> None:
    """Each cell depends on what is in the one before."""
    at, hops = b.at, Int32(0)
    while hops < 6 and locate(Cells, at).jump.x != 0:
        at, hops = at + locate(Cells, at).jump, hops + 1
    b.seen = row_id(locate(Cells, at))


@kernel
def slide(c: Row[Cells]) -> None:
    at = c
    while at.hits == 0 and index(at).y > 0:
        at = at(1, -1)
    c.order = row_id(at)


def filled(store, count=300):
    numbers = np.random.default_rng(1)
    cells, beads = store.add(Cells, SHAPE), store.add(Beads, count)
    store[Beads.at] = numbers.integers(0, SHAPE, (count, 2))
    store[Cells.jump] = numbers.integers(-9, 10, (*SHAPE, 2))
    return cells, beads


def assert_same(store, alone):
    for field in Beads.at, Beads.cell, Beads.seen, Cells.hits, Cells.order:
        np.testing.assert_array_equal(store[field], alone[field], err_msg=str(field))


def strays(store):
    """How many cells the furthest of this rank's beads is from the rank's own."""
    cells = np.transpose(np.unravel_index(store.owned(Cells).ids(), SHAPE))
    at = store.read_part(Beads.at, store.owned(Beads).ids())
    dx = (at[:, None, 0] - cells[:, 0] + SHAPE[0] // 2) % SHAPE[0] - SHAPE[0] // 2
    dy = np.clip(at[:, None, 1], 0, SHAPE[1] - 1) - cells[:, 1]
    return np.maximum(abs(dx), abs(dy)).min(axis=1).max(initial=0)


def test_beads_go_round_the_world_and_stay_with_their_cells(comm, device):
    stores, visitors = (Store(device, comm=comm), Store(device)), set()
    beads = [filled(store)[1] for store in stores]
    for _ in range(34):
        for each in beads:
            drift(each, 2)
        assert strays(stores[0]) <= 4
        visitors |= set(stores[0].owned(Beads).ids())
    assert len(visitors) >= 300 // (comm.size // 2) - 30
    box = stores[0]._context.executor._tables.storage.rows(Cells.hits._column.table)
    assert box.count < 0.75 * np.prod(SHAPE)
    assert_same(*stores)


def test_a_query_finds_the_beads_of_other_ranks_in_order(comm, device):
    stores = both(comm, device)
    for store in stores:
        _, beads = filled(store)
        for dx in 1, 3, -30, 1:
            drift(beads, dx)
            look_around(beads)
    assert_same(*stores)


@kernel
def listen(b: Row[Beads]) -> None:
    b.seen += b.cell(2, -1).hits + 3 * b.cell.hits
    b.cell(-1, 1).order += b.seen


def test_a_key_that_changes_at_every_step_is_followed_with_no_new_search(comm, device):
    stores = both(comm, device)
    for store in stores:
        _, beads = filled(store)
        for dx in 1, 3, -30, 1, 20, 1, 1:
            drift(beads, dx)
            listen(beads)
    assert_same(*stores)
    with mock.patch("relalg.distributed.schedules.find_ghosts", side_effect=AssertionError):
        for _ in range(2):
            stores[0].swap(Beads.cell, Beads.earlier)
            stores[0].swap(Beads.cell, Beads.earlier)
            listen(stores[0].all(Beads))
            listen(stores[1].all(Beads))
    assert_same(*stores)


def test_cells_that_are_found_from_other_cells(comm, device):
    stores = both(comm, device)
    for store in stores:
        cells, beads = filled(store)
        hop(beads)
        drift(beads, 5)
        slide(cells)
        store[Cells.jump] = store[Cells.jump][::-1]
        hop(beads)
    assert_same(*stores)


def test_beads_that_the_user_has_placed_stay_and_wild_ones_are_clamped(comm, device):
    stores = both(comm, device)
    for store in stores:
        _, beads = filled(store, 8)
        store.partition(Beads, np.arange(8) % (store.comm.size if store.comm else 1))
        store.load_part(Beads.at, [0, 1], [[-(2**31), 2**31 - 2], [2**31 - 3, -(2**31) + 1]])
        drift(beads, 1)
    np.testing.assert_array_equal(stores[0].owned(Beads).ids(), range(comm.rank, 8, comm.size))
    assert_same(*stores)
