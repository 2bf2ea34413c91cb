"""A join as a step of a graph, and as a Python object."""

import copy
import pickle
import types
import warnings

import numpy as np
import pytest
from support.beads import COUNT, Beads, Links, count, fill, link, pairs, track
from support.devices import waiting_store

from relalg import (
    Field,
    Float32,
    Graph,
    Int32,
    RestagingWarning,
    Row,
    SpatialHash,
    Store,
    floor,
    join,
    kernel,
)


def cells(p: Row[Beads]) -> tuple[Int32, Int32]:
    return Int32(floor(p.x)), Int32(floor(p.x)) + 3


def counter(settings, indexed):
    """It counts the pairs within `settings.reach`, which its body or else its index reads."""

    @join
    def tally(p: Row[Beads], q: Row[Beads]) -> None:
        if p != q and (indexed or q.x - p.x <= settings.reach):
            count.value += 1

    def span(p: Row[Beads]) -> tuple[Int32, Int32]:
        return Int32(p.x), Int32(p.x) + settings.reach

    grid = SpatialHash(span)
    return tally.using(grid, grid) if indexed else tally


def counted(store, run):
    store[count] = 0
    run()
    return store[count]


def within(*reaches):
    return sum(len(pairs(reach + 0.5)[0]) for reach in reaches)


@pytest.mark.parametrize("indexed", [False, True])
def test_a_name_that_is_rebound_between_steps_has_a_value_for_each(device, indexed):
    store, beads, _ = fill(waiting_store(device))
    settings, graph, outer = types.SimpleNamespace(), Graph(store), Graph(store)
    tally = counter(settings, indexed)
    for settings.reach in (1, 3):
        graph.call(tally, beads, beads)
    assert counted(store, graph) == within(1, 3)

    @kernel
    def add(p: Row[Beads]) -> None:
        count.value += settings.reach

    outer.call(graph)
    outer.call(add, beads)
    for settings.reach in (5, 6):
        assert counted(store, outer) == within(1, 3) + COUNT * settings.reach


@pytest.mark.parametrize("indexed", [False, True])
def test_a_name_that_is_rebound_between_runs_restages(indexed):
    store, beads, _ = fill(Store())
    settings, graph = types.SimpleNamespace(reach=1), Graph(store)
    graph.call(counter(settings, indexed), beads, beads)
    for settings.reach in (1, 2):
        assert counted(store, graph) == within(settings.reach)
    graph.call(counter(settings, indexed), beads, beads)
    settings.reach = 4
    assert counted(store, graph) == within(4, 4)


@pytest.mark.parametrize("indexed", [False, True])
def test_frequent_restaging_warns(indexed):
    _, beads, _ = fill(Store("python"), 4)
    settings = types.SimpleNamespace()
    tally = counter(settings, indexed)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for settings.reach in (1, 1, 1, 1, 1, 1, 2, 3, 4, 5):
            tally(beads, beads)
    settings.reach = 6
    with pytest.warns(RestagingWarning, match="tally is compiled again .* reach changes") as caught:
        tally(beads, beads)
    assert caught[0].filename == __file__


def test_a_drawing_shows_its_effects():
    store, beads, _ = fill(Store("python"))
    graph, grid = Graph(store), SpatialHash(cells)
    graph.call(track.using(grid, grid), beads, beads, 1.5)
    graph.call(link, beads.where(np.arange(COUNT) < 3), beads, 1.5)
    graph.call(counter(types.SimpleNamespace(reach=1), False), beads, beads)
    using = "using SpatialHash(cells) and SpatialHash(cells)"
    assert graph.draw().splitlines() == [
        f"track over Beads and Beads {using}  (reads Beads.x; merges Links)",
        "link over 3 rows of Beads and Beads  (reads Beads.x; emits Links)",
        "tally over Beads and Beads  (reads Beads.x; reduces count)",
    ]
    assert "merges Links" in graph.draw("dot")


def test_it_pickles_by_name_and_copies_as_itself():
    store, beads, _ = fill(Store("python"))
    grid = SpatialHash(cells, bins=7)
    indexed = link.using(grid, grid)
    indexed(beads, beads, 1.5)
    assert pickle.loads(pickle.dumps(link)) is link
    assert all(f(j) is j for f in (copy.copy, copy.deepcopy) for j in (link, indexed))
    again = pickle.loads(pickle.dumps(indexed.using(grid, grid)))
    again(beads, beads, 9.0)
    assert store[Links.b].tolist() == pairs(3.5)[1].tolist()  # all that the index lets it meet
    wrapped = SpatialHash(cells, period=3)
    link.using(wrapped, wrapped)(beads, beads, 9.0)
    want = store[Links.b].tolist()
    pickle.loads(pickle.dumps(link.using(wrapped, wrapped)))(beads, beads, 9.0)
    assert store[Links.b].tolist() == want != pairs(3.5)[1].tolist()


@kernel
def stretch(p: Row[Beads]) -> None:
    p.x *= 2


@kernel
def stretch_into(p: Row[Beads], field: Field[Beads, Float32]) -> None:
    field[p] = 2 * p.x


@join
def stretch_by_pairs(p: Row[Beads], q: Row[Beads]) -> None:
    if p == q:
        p.x += p.force


def by_loan(store, order):
    with store.borrow(Beads.x, order=order) as x:
        x *= 2


def by_checkpoint(store, path):
    other = fill(Store("python"))[0]
    other[Beads.x] = 2 * store[Beads.x]
    other.save(path)
    store.load(path)


CHANGES = {
    "kernel": lambda store, beads: stretch(beads),
    "subset": lambda store, beads: stretch(beads & beads),
    "swap": lambda s, beads: (stretch_into(beads, Beads.force), s.swap(Beads.force, Beads.x)),
    "copy": lambda s, beads: (stretch_into(beads, Beads.force), s.copy(Beads.force, Beads.x)),
    "join": lambda s, beads: (s.copy(Beads.x, Beads.force), stretch_by_pairs(beads, beads)),
}


def check_index_follows(store, beads, change):
    """`change` doubles every position, and runs once before the index has read them."""
    grid = SpatialHash(cells)
    store[Beads.x] = np.arange(COUNT) / 4
    for _ in range(3):
        change()
        link.using(grid, grid)(beads, beads, 100.0)
        cell = np.floor(store[Beads.x])
        assert len(store.all(Links)) == np.triu(abs(cell - cell[:, None]) <= 3, 1).sum()
    assert store[Beads.x][1] == 2


@pytest.mark.sampled
@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("how", CHANGES)
def test_an_index_sees_every_launch_that_changes_its_field(device, how, recorded):
    store, beads, _ = fill(waiting_store(device))
    graph = Graph(store)
    graph.call(CHANGES[how], store, beads)
    check_index_follows(store, beads, graph if recorded else lambda: CHANGES[how](store, beads))


@pytest.mark.sampled
@pytest.mark.parametrize("how", ["load", "host", "storage", "checkpoint"])
def test_an_index_sees_every_change_from_the_host(device, how, tmp_path):
    store, beads, _ = fill(waiting_store(device))
    changes = {
        "load": lambda: store.__setitem__(Beads.x, 2 * store[Beads.x]),
        "checkpoint": lambda: by_checkpoint(store, tmp_path / "run"),
    }
    check_index_follows(store, beads, changes.get(how, lambda: by_loan(store, how)))


@pytest.mark.parametrize("order", ["host", "storage"])
def test_an_index_sees_writes_to_an_array_that_is_still_on_loan(device, order):
    store, beads, _ = fill(waiting_store(device))
    with store.borrow(Beads.x, order=order) as x:
        check_index_follows(store, beads, lambda: x.__imul__(2))
