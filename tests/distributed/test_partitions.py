"""Where rows go, what a rank holds, and reading and loading in parts."""

from __future__ import annotations

import numpy as np
import pytest
from support.sheets import Links, Nodes, both, count_heads, links_of, sheet, spread

from relalg import Field, Float64, Global, Grid2, Grid3, Int32, Relation, Row, Store, kernel, row_id

pytestmark = pytest.mark.ranks(4)


def owners(comm, store, relation):
    found = np.full(len(store.all(relation)), -1)
    for rank, ids in enumerate(comm.allgather(store.owned(relation).ids())):
        assert (found[ids] == -1).all()
        found[ids] = rank
    assert found.min(initial=0) >= 0
    return found


def held(store):
    """This rank's bytes of fields, ghosted or owned-only."""
    tables = store.comm and store._context.executor._tables
    storage = store._context.storage if tables is None else tables.storage
    columns = [column for rows in storage.tables.values() for column in rows.columns.values()]
    owned_only = [] if tables is None else [s.owned_values or () for s in tables._fields.values()]
    ghosted = sum(buffer.size for buffer in {x for column in columns for x in column.buffers})
    return ghosted + sum(slot.nbytes for slots in owned_only for slot in slots)


def test_a_shuffled_mesh_is_cut_well_and_no_rank_keeps_it(comm):
    store, alone = Store(comm=comm), Store()
    for each in store, alone:
        spread(sheet(each, 100)[0], Nodes.x, Nodes.y)
    nodes, (tails, heads) = owners(comm, store, Nodes), links_of(100)
    assert np.bincount(nodes).max() <= 1.05 * len(nodes) / 4
    assert (nodes[tails] != nodes[heads]).mean() < 0.025  # two straight cuts give 0.013
    np.testing.assert_array_equal(owners(comm, store, Links), nodes[tails])
    assert held(store) <= 0.35 * held(alone)
    np.testing.assert_array_equal(store[Nodes.y], alone[Nodes.y])


def test_keys_that_come_after_the_first_launch_still_decide(comm):
    @kernel
    def number(n: Row[Nodes]) -> None:
        n.x = Float64(row_id(n))

    store, (tails, heads) = Store("python", comm=comm), links_of(20)
    number(nodes := store.add(Nodes, 400))
    store.add(Links, len(tails))
    store[Links.tail], store[Links.head] = tails, heads
    spread(nodes, Nodes.x, Nodes.y)
    ranks = owners(comm, store, Nodes)
    assert (ranks[tails] != ranks[heads]).mean() < 0.15
    np.testing.assert_array_equal(store[Nodes.y], np.bincount(tails, heads))


@pytest.mark.smoke
@pytest.mark.parametrize("given", [Nodes, Links])
def test_tables_follow_the_users_partition(comm, given):
    store, (tails, heads) = Store("python", comm=comm), links_of(12)
    nodes, links = sheet(store)
    spread(nodes, Nodes.x, Nodes.y)
    ranks = np.arange(144) % 7 % 3
    store.partition(given, ranks if given is Nodes else ranks[tails])
    count_heads(links)
    np.testing.assert_array_equal(owners(comm, store, Links), ranks[tails])
    assert (owners(comm, store, Nodes) == ranks).mean() > 0.9
    spread(nodes, Nodes.y, Nodes.x)
    np.testing.assert_array_equal(store[Nodes.x], np.bincount(tails, store[Nodes.y][heads]))
    np.testing.assert_array_equal(store[Nodes.count], np.bincount(heads))


def test_each_rank_loads_reads_and_claims_its_own_part(comm):
    store, (tails, heads) = Store("python", comm=comm), links_of(12)
    nodes, _ = store.add(Nodes, 144), store.add(Links, len(tails))
    ours = np.arange(comm.rank, len(tails), comm.size)[::-1]
    store.load_part(Links.tail, ours, tails[ours])
    store.load_part(Links.head, ours, heads[ours])
    store.load_part(Nodes.x, heads[ours], heads[ours] ** 2)  # with many repeats
    store.partition(Nodes, comm.rank, ids=np.arange(comm.rank, 144, comm.size))
    spread(nodes, Nodes.x, Nodes.y)
    ids, expected = store.owned(Nodes).ids(), np.bincount(tails, heads**2)
    np.testing.assert_array_equal(ids, np.arange(comm.rank, 144, comm.size))
    for asked in ids, tails[ours], []:
        np.testing.assert_array_equal(store.read_part(Nodes.y, asked), expected[asked])
    np.testing.assert_array_equal(store.read_part(Links.head, ours), heads[ours])
    store.load_part(Nodes.x, [comm.rank + 1], 0)
    spread(nodes, Nodes.x, Nodes.y)
    np.testing.assert_array_equal(store[Nodes.y], np.bincount(tails, heads**2 * (heads > 4)))


class Materials(Relation):
    density: Field[Materials, Float64]


class Grains(Relation):
    material: Field[Grains, Row[Materials]]
    mass: Field[Grains, Float64]


def test_a_small_table_leads_no_large_one(comm):
    @kernel
    def weigh(g: Row[Grains]) -> None:
        g.mass = g.material.density

    store = Store("python", comm=comm)
    store.add(Materials, 2), store.add(Grains, 200)
    store[Materials.density], store[Grains.material] = [3, 7], np.arange(200) % 2
    weigh(store.all(Grains))
    assert len(store.owned(Grains)) == 50
    assert store[Grains.mass].tolist() == [3, 7] * 100


class Coarse(Grid3):
    pass


class Fine(Grid3):
    pass


class Flat(Grid2):
    pass


def test_grids_are_cut_into_blocks_that_line_up(comm):
    store = Store("python", comm=comm)
    store.add(Coarse, (8, 8, 8)), store.add(Fine, (16, 16, 16)), store.add(Flat, (3, 40))
    coarse, fine = owners(comm, store, Coarse), owners(comm, store, Fine)
    blocks = np.kron(np.arange(4).reshape(2, 2, 1), np.ones((4, 4, 8), int))
    np.testing.assert_array_equal(coarse.reshape(8, 8, 8), blocks)
    np.testing.assert_array_equal(fine.reshape(16, 16, 16)[::2, ::2, ::2], blocks)
    assert owners(comm, store, Flat).tolist() == [rank for rank in range(4) for _ in range(10)] * 3
    store.partition(Coarse, blocks.T)
    np.testing.assert_array_equal(
        owners(comm, store, Fine).reshape(16, 16, 16)[::2, ::2, ::2], blocks.T
    )


@pytest.mark.ranks(2, 4)
@pytest.mark.devices("python", "cpu")
def test_more_ranks_than_rows_and_two_sets_counted_into_one_global(comm, device):
    total = Global(Int32)

    @kernel
    def count(row: Relation) -> None:
        total.value += 1

    store = Store(device, comm=comm)
    count(store.add(Materials, 3))
    count(store.add(Grains, 4))
    assert store[total] == 7
    count(store.add(Flat, (1, 1)))
    count(store.add(Coarse, (0, 2, 2)))
    count(store.add(Nodes, 0))
    assert store[total] == 8
    assert store[Nodes.pos].shape == (0, 2)


@pytest.mark.ranks(3)
def test_rows_sets_and_maps_on_the_host(comm):
    @kernel
    def measure(n: Row[Nodes], origin: Row[Nodes]) -> None:
        n.y = n.x - sum((link.head.x for link in origin.links), Float64(0))
        n.parent = origin if n.x > origin.x else None

    results = []
    for store in both(comm):
        nodes, links = sheet(store)
        large = nodes.where(lambda n: any(link.head.x > 130 for link in n.links))
        found = [large.ids(), store.map(Nodes.links).pairs(), links[17].head.x]
        for origin in 5, 140, 5, 77:
            measure(large, nodes[origin])
            found += store[Nodes.y], store[Nodes.parent]
        found += [[row_id(link.head) for link in nodes[9].links], large[-1].parent == nodes[77]]
        results.append(found)
    for ours, expected in zip(*results, strict=True):
        np.testing.assert_array_equal(ours, expected)


@pytest.mark.ranks(2)
def test_explain_shows_the_ghosts(comm):
    store = Store(comm=comm)
    nodes, links = sheet(store)
    assert f"rows from ranks [{1 - comm.rank}]" in spread.explain(nodes, Nodes.x, Nodes.y)
    assert f"rows to ranks [{1 - comm.rank}]" in count_heads.explain(links)
