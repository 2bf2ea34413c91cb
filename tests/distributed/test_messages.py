"""What is sent, counted at the communicator, and what is run meanwhile."""

from __future__ import annotations

import numpy as np
import pytest
from support.devices import eager_store
from support.sheets import Links, Nodes, count_heads, counting, sheet, spread

from relalg import Field, Float64, Graph, Grid2, Row, Store, kernel

pytestmark = pytest.mark.ranks(2, 4)


@kernel
def double(n: Row[Nodes]) -> None:
    n.x *= 2


@kernel
def gather_two(n: Row[Nodes]) -> None:
    n.y = sum((link.head.x + link.head.pos.y for link in n.links), Float64(0))


@kernel
def spread_twice(n: Row[Nodes]) -> None:
    n.y = sum((far.head.x for link in n.links for far in link.head.links), Float64(0))


@kernel
def weigh(link: Row[Links]) -> None:
    link.weight = link.head.x - link.tail.x


def sends(comm, *steps):
    """This rank's messages."""
    comm.sent.clear()
    for function, *arguments in steps:
        function(*arguments)
    return list(comm.sent)


def borders(comm, store, kernel, rows, field, *arguments):
    """For each other rank, how many of this one's nodes it reads, by the algebra of maps."""
    reads, owned = kernel.reads(rows, field, *arguments), store.owned(Nodes)
    theirs = comm.allgather((owned.apply(reads) - owned).ids())
    counts = {rank: np.isin(ids, owned.ids()).sum() for rank, ids in enumerate(theirs)}
    return {rank: count for rank, count in counts.items() if count}


def test_a_field_that_nobody_wrote_is_not_sent_again(comm):
    store = Store("python", comm=(comm := counting(comm)))
    nodes, links = sheet(store)
    step = spread, nodes, Nodes.x, Nodes.y
    first = sends(comm, step)
    ghosts = borders(comm, store, spread, nodes, Nodes.x, Nodes.x, Nodes.y)
    assert ghosts
    assert first == [(rank, 8 * count) for rank, count in ghosts.items()]
    assert sends(comm, step, step, (weigh, links), (store.__getitem__, Nodes.x), step) == []
    assert sends(comm, (double, nodes)) == []
    assert sends(comm, step, step) == first
    assert sends(comm, (store.__setitem__, Nodes.x, 1), step) == first


def test_ghosts_go_with_a_swap_and_a_copy(comm):
    store = Store("python", comm=(comm := counting(comm)))
    nodes, _ = sheet(store)
    z = Field(Nodes, Float64)
    first = sends(comm, (spread, nodes, Nodes.x, z))
    assert sends(comm, (store.swap, Nodes.x, Nodes.y), (spread, nodes, Nodes.y, z)) == []
    assert sends(comm, (spread, nodes, Nodes.x, z)) == first
    assert sends(comm, (store.copy, Nodes.y, Nodes.x), (spread, nodes, Nodes.x, z)) == []
    tails, heads = store[Links.tail], store[Links.head]
    np.testing.assert_array_equal(store[z], np.bincount(tails, heads))


def test_a_neighbour_gets_one_message_with_only_the_stale_fields(comm):
    store = Store("python", comm=(comm := counting(comm)))
    nodes, _ = sheet(store)
    first = sends(comm, (gather_two, nodes))
    ghosts = borders(comm, store, gather_two, nodes, Nodes.x).items()
    assert first == [(rank, 24 * count) for rank, count in ghosts]
    assert sends(comm, (double, nodes), (gather_two, nodes)) == [(r, 8 * n) for r, n in ghosts]


def test_a_wide_stencil_serves_a_narrow_one_and_not_the_reverse(comm):
    store = Store("python", comm=(comm := counting(comm)))
    nodes, _ = sheet(store)
    wide, narrow = (spread_twice, nodes), (spread, nodes, Nodes.x, Nodes.y)
    sends(comm, wide, narrow)
    far = [(r, 8 * n) for r, n in borders(comm, store, spread_twice, nodes, Nodes.x).items()]
    assert sends(comm, (double, nodes), wide, narrow) == far
    near = sends(comm, (double, nodes), narrow)
    assert sum(size for _, size in near) < sum(size for _, size in far)
    assert sends(comm, wide) == far


def test_reductions_go_home_in_one_message_each(comm):
    store = Store("python", comm=(comm := counting(comm)))
    _, links = sheet(store)
    first = sends(comm, (count_heads, links))
    assert 0 < len(first) == len(dict(first))
    assert sends(comm, (count_heads, links)) == first
    np.testing.assert_array_equal(store[Nodes.count], 2 * np.bincount(store[Links.head]))


def test_a_graph_sends_what_its_launches_would(comm):
    store = Store("python", comm=(comm := counting(comm)))
    nodes, _ = sheet(store)
    graph = Graph(store)
    with graph.repeat(3):
        graph.call(spread, nodes, Nodes.x, Nodes.y)
        graph.call(spread, nodes, Nodes.x, Nodes.y)
        graph.swap(Nodes.x, Nodes.y)
    one = sends(comm, (spread, nodes, Nodes.x, Nodes.y), (double, nodes))
    assert sends(comm, (graph.run,)) == 3 * one


class Ring(Grid2, periodic=True):
    u: Field[Ring, Float64]
    v: Field[Ring, Float64]


@kernel
def blur(c: Row[Ring]) -> None:
    c.v = c(-1, 0).u + c(1, 0).u + c(0, -1).u + c(0, 1).u


@pytest.mark.smoke
def test_a_periodic_grid_sends_its_rim_and_runs_its_inside_meanwhile(comm):
    from mpi4py import MPI

    store = eager_store("cpu", comm=(comm := counting(comm)))
    cells, u = store.add(Ring, (24, 20)), np.random.default_rng(0).random((24, 20))
    store[Ring.u] = u
    rim = {2: 2 * 20, 4: 2 * (12 + 10)}[comm.size]
    assert sum(size for _, size in sends(comm, (blur, cells))) == 8 * rim
    expected = sum(np.roll(u, step, axis) for step in (1, -1) for axis in (0, 1))
    np.testing.assert_allclose(store[Ring.v], expected)

    store[Ring.u], seen, request = u, [], MPI.Request

    class Watching(request):
        @staticmethod
        def Waitall(requests):  # noqa: N802
            seen.append(sum(int(m.words[0, 1]) for m in store._context.storage.meters.values()))
            request.Waitall(requests)

    store.profile(reset=True)
    MPI.Request = Watching
    try:
        blur(cells)
    finally:
        MPI.Request = request
    assert seen == [1]
    np.testing.assert_allclose(store[Ring.v], expected)
