"""Subsets, maps, rows, graphs and joins follow their own rows through edits."""

from __future__ import annotations

import numpy as np
import pytest
from support.cuda import standin_driver
from support.cupy_standin.machine import gpu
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
    strip,
    total,
    weigh,
    weight,
)

from relalg import (
    BVH,
    Box2,
    DataError,
    Global,
    Graph,
    Int32,
    Int64,
    Row,
    SpatialHash,
    Store,
    Vec2f,
    delete,
    floor,
    join,
    kernel,
    operation,
    row_id,
)
from relalg.backends.gpu.device import GpuDevice
from relalg.storage import resizing

tags = Global(Int64)


def refused():
    return pytest.raises(DataError, match="deleted or replaced")


@kernel
def add_to(v: Row[Verts], other: Row[Verts]) -> None:
    v.degree += Int32(other.x)


@kernel
def sum_up(t: Row[Tris]) -> None:
    tags.value += Int64(t.tag) + Int64(t.v[1].x)


@join
def near(a: Row[Verts], b: Row[Verts]) -> None:
    if abs(a.x - b.x) <= 1:
        a.degree += 1


@operation
def drop_last_corner(e: Row[Edges]) -> None:
    for t in Tris.v.inverse(e.tail):
        delete(t)


def test_sets_maps_and_pairs_keep_to_their_rows(device):
    store, verts, tris, edges = strip(waiting_store(device))
    some, late, last = chosen(verts, 1, 5, 9), chosen(tris, 4, 5), chosen(edges, len(edges) - 1)
    corners, ends = store.map(Tris.v).intersect_domain(late), edges_of(store)[-1]
    pairs, before = corners.wrap(), corners.pairs()
    pair = pairs[-1]
    remove_if_unused(verts[0])
    poke(tris[0])
    assert (some.ids().tolist(), [v.x for v in some]) == ([0, 4, 8], [1, 5, 9])
    assert corners.pairs().tolist() == pairs.unwrap().pairs().tolist() == (before - 1).tolist()
    assert corners == store.map(Tris.v).intersect_domain(late)
    assert (pair.first.tag, pair.second.x, pair in pairs, pair == pairs[-1]) == (5, 9, True, True)
    assert edges_of(store)[last.ids()].tolist() == [(ends - 1).tolist()]
    remove(late[0])
    for thing in (late, corners, pairs):
        with refused():
            len(thing)
    assert len(some) == 3


def test_a_view_row_that_goes_and_comes_back_is_another_row():
    store, _, tris, edges = strip(Store("python"))
    first, corners = chosen(edges, 0), store[Tris.v][0]
    remove(tris[0])
    store.append(Tris, 1, {Tris.v: corners, Tris.spare: corners})
    with refused():
        first.ids()


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_subset_and_a_row_in_a_launch(device, is_recorded):
    store, verts, tris, _ = strip(waiting_store(device))
    some, row, graph = chosen(verts, 1, 5), verts[7], Graph(store)
    graph.call(add_to, some, row)
    run = graph.run if is_recorded else lambda: add_to(some, row)
    run()
    remove_if_unused(verts[0])
    run()
    poke.each(tris)
    store.append(Verts, 500)
    run()
    assert {i: x for i, x in enumerate(store[Verts.degree]) if x} == {0: 21, 4: 21}
    remove_if_unused(some[0])
    with refused():
        run()
    assert store[Verts.degree].sum() == 21


def test_a_graph_refuses_a_row_that_has_gone(device):
    store, verts, *_ = strip(waiting_store(device))
    graph = Graph(store)
    graph.call(add_to, verts, verts[1])
    graph.run()
    remove_if_unused(verts[1])
    store.append(Verts, 1, {Verts.x: 50})
    with refused():
        graph.run()


def test_a_key_that_a_graph_loads_keeps_to_its_row(device):
    store, verts, *_ = strip(waiting_store(device))
    one, array = Graph(store), Graph(store)
    one.call(store.__setitem__, Tris.spare, [5, 6, 7])
    array.call(store.__setitem__, Tris.spare, store[Tris.v])
    store.delete(chosen(verts, 0))
    one.run()
    assert store[Verts.x][store[Tris.spare]].tolist() == [[5, 6, 7]] * 6
    with refused():
        array.run()


def test_a_loop_goes_over_the_rows_as_they_were_and_never_renumbers(device, monkeypatch):
    _, _, tris, edges = strip(waiting_store(device))
    assert len(edges) == 13
    relabel, calls = resizing.relabel, []
    monkeypatch.setattr(resizing, "relabel", lambda *args: (calls.append(1), relabel(*args)))
    seen = []
    for t in tris:
        seen.append(int(t.tag))
        poke(t)
    assert (seen, len(tris), calls) == (list(range(6)), 18, [])


def test_a_loop_skips_rows_that_have_gone_as_each_does(device):
    (one, _, _, edges), (other, *_) = (strip(waiting_store(device), 20) for _ in range(2))
    count = len(edges)
    assert (
        sum(drop_last_corner(e) for e in edges) == drop_last_corner.each(other.all(Edges)) < count
    )
    assert one[Tris.v].tolist() == other[Tris.v].tolist()


INDEXES = {
    "scan": lambda: near,
    "bvh": lambda: near.using(*[BVH(lambda v: Box2(Vec2f(v.x - 0.6, 0), Vec2f(v.x + 0.6, 1)))] * 2),
    "hash": lambda: near.using(
        *[SpatialHash(lambda v: (Int32(floor(v.x - 0.6)), Int32(floor(v.x + 0.6))))] * 2
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("index", INDEXES)
def test_joins_and_graphs_between_edits(device, index):
    store, verts, tris, edges = strip(waiting_store(device))
    meet, some, graph = INDEXES[index](), chosen(verts, 3, 4, 8), Graph(store)
    graph.call(meet, some, verts)
    graph.call(meet, verts, some)
    graph.call(weigh, edges)
    edits = [
        lambda: None,
        lambda: remove_if_unused(verts[0]),
        lambda: poke.each(tris),
        lambda: (remove_if_unused(verts[0]), poke(tris[0])),  # as many vertices as before
        lambda: store.append(Verts, 300, {Verts.x: np.arange(300) / 8}),
        lambda: store.delete(verts.where(verts.ids() > 20)),
    ]
    for edit in edits:
        store[Verts.degree], store[total] = 0, 0
        edit()
        graph.run()
        meet(verts, verts)
        x, is_in = store[Verts.x], np.isin(verts.ids(), some.ids())
        close = abs(x[:, None] - x) <= 1
        expected = is_in * close.sum(1) + close[:, is_in].sum(1) + np.triu(close).sum(1)
        assert x[is_in].tolist() == [3, 4, 8]
        assert store[Verts.degree].tolist() == expected.tolist()
        assert store[total] == pytest.approx(weight(store))
    assert row_id(some[0]) == 1


@pytest.mark.cuda
@pytest.mark.parametrize("edit", ["operation", "append", "delete"])
def test_a_small_edit_uploads_only_the_pages_that_it_changed(edit):
    count = 50_000
    store, _, tris, edges = strip(Store(GpuDevice(standin_driver())), count)
    edits = {
        "operation": lambda: poke(tris[count // 2]),
        "append": lambda: store.append(Tris, 2, {Tris.v: [5, 900, 70], Tris.spare: 2, Tris.tag: 9}),
        "delete": lambda: store.delete(chosen(tris, 7, count // 2)),
    }
    for _ in range(2):  # the first makes room
        store[total], store[tags] = 0, 0
        with gpu.counting() as counts:
            edits[edit]()
            weigh(edges)
            sum_up(tris)
            found = store[total], store[tags]
    assert found[0] == pytest.approx(weight(store), 1e-6)
    assert found[1] == store[Tris.tag].sum() + store[Verts.x][store[Tris.v][:, 1]].astype(int).sum()
    assert 0 < counts.uploaded < store[Verts.x].nbytes / 2  # the smallest field
