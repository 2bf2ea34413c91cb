"""Nothing but its viewdef sets a view's keys, and every use of it finds it up to date."""

from __future__ import annotations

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
    sides_of,
    strip,
    take_spares,
    total,
    weigh,
    weight,
)

from relalg import (
    DataError,
    EffectError,
    Graph,
    Int32,
    Map,
    Row,
    SchemaError,
    Store,
    argmin,
    emit,
    join,
    kernel,
    plot,
    row_id,
)


@kernel
def turn(e: Row[Edges]) -> None:
    e.head = e.tail


@join
def make_edges(a: Row[Verts], b: Row[Verts]) -> None:
    e = emit(Edges)
    e.tail, e.head = a, b


@join
def aim_edges(e: Row[Edges], v: Row[Verts]) -> None:
    with argmin(Edges.mark, e, Int32(v.x) - 100):
        e.head = v


@kernel
def count_tails(v: Row[Verts]) -> None:
    v.degree = sum(1 for _ in Edges.tail.inverse(v))


@join
def weigh_pairs(e: Row[Edges], v: Row[Verts]) -> None:
    if e.head == v:
        total.value += e.tail.x + 2 * v.x


@join
def weigh_by_query(a: Row[Verts], b: Row[Verts]) -> None:
    for e in Edges.tail.inverse(a):
        if e.head == b:
            total.value += a.x + 2 * b.x
    for e in Edges.head.inverse(a):
        if e.tail == b:
            total.value += b.x + 2 * a.x


WRITES = {
    "load": lambda s: s.__setitem__(Edges.head, 0),
    "copy": lambda s: s.copy(Edges.tail, Edges.head),
    "swap": lambda s: s.swap(Edges.tail, Edges.head),
    "kernel": lambda s: turn(s.all(Edges)),
    "emit": lambda s: make_edges(s.all(Verts), s.all(Verts)),
    "argmin": lambda s: aim_edges(s.all(Edges), s.all(Verts)),
    "append": lambda s: s.append(Edges, 1, {Edges.tail: 0, Edges.head: 1}),
    "delete": lambda s: s.delete(s.all(Edges)),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_views_keys_cannot_be_written(device, write):
    store, *_ = strip(waiting_store(device))
    with pytest.raises((SchemaError, EffectError), match="viewdef"):
        WRITES[write](store)
    if write not in ("append", "delete"):
        with pytest.raises((SchemaError, EffectError), match="viewdef"):
            Graph(store).call(WRITES[write], store)
    assert edges_of(store).tolist() == sides_of(store[Tris.v]).tolist()


def _checkpoint(store, folder):
    other, *_ = strip(Store("python"))
    take_spares(other.all(Tris))
    other.save(folder / "other")
    store.load(folder / "other")


def _graph(store, _):
    graph = Graph(store)
    graph.call(take_spares, store.all(Tris))
    graph.run()


CHANGES = {
    "load": lambda s, _: s.__setitem__(Tris.v, s[Tris.spare]),
    "kernel": lambda s, _: take_spares(s.all(Tris)),
    "swap": lambda s, _: s.swap(Tris.v, Tris.spare),
    "copy": lambda s, _: s.copy(Tris.spare, Tris.v),
    "graph": _graph,
    "checkpoint": _checkpoint,
    "operation": lambda s, _: poke(s.all(Tris)[1]),
    "append": lambda s, _: s.append(Tris, 1, {Tris.v: [0, 5, 9], Tris.spare: 2}),
    "delete": lambda s, _: s.delete(chosen(s.all(Tris), 0, 3)),
}


def _totalled(store, run):
    run()
    found, store[total] = store[total], 0
    return found


def _borrowed(store):
    with store.borrow(Edges.head) as heads:
        return heads.tolist()


def _under_a_loan(store):
    with store.borrow(Verts.degree):
        return len(store.all(Edges))


def _degrees(store):
    count_tails(store.all(Verts))
    return store[Verts.degree].tolist()


def uses(store):
    """Each use, and its right result for an array of the view's pairs."""
    verts, edges, graph, joins = store.all(Verts), store.all(Edges), Graph(store), Graph(store)
    graph.call(weigh, edges)
    joins.call(weigh_by_query, verts, verts)

    def heavy(_):
        return pytest.approx(weight(store))

    return [
        (lambda: len(edges), len),
        (lambda: edges_of(store).tolist(), np.ndarray.tolist),
        (lambda: [[row_id(e.tail), row_id(e.head)] for e in edges], np.ndarray.tolist),
        (lambda: row_id(edges[-1].head), lambda x: x[-1, 1]),
        (lambda: _totalled(store, lambda: weigh(edges)), heavy),
        (lambda: _totalled(store, graph.run), heavy),
        (lambda: _totalled(store, joins.run), heavy),
        (lambda: _totalled(store, lambda: weigh_pairs(edges, verts)), heavy),
        (lambda: _degrees(store), lambda x: np.bincount(x[:, 0], minlength=len(verts)).tolist()),
        (lambda: len(edges.where(lambda e: e.head.x == 4)), lambda x: (x[:, 1] == 4).sum()),
        (lambda: store.map(Edges.head).pairs()[:, 1].tolist(), lambda x: x[:, 1].tolist()),
        (lambda: Map.from_pairs(edges, verts, [[0, 0]]).to_scipy().shape[0], len),
        (lambda: len(verts.product(edges)), lambda x: len(x) * len(verts)),
        (lambda: _borrowed(store), lambda x: x[:, 1].tolist()),
        (lambda: _under_a_loan(store), len),
        (lambda: repr(store).split()[-1], lambda x: f"{len(x)}>"),
        (lambda: int(edges._repr_html_().split("<caption>")[1].split()[0]), len),
    ]


@pytest.mark.sampled
@pytest.mark.slow("python")
@pytest.mark.parametrize("change", CHANGES)
def test_the_first_use_after_a_change_is_right(device, change, tmp_path):
    for i in range(len(uses(strip(Store("python"))[0]))):
        store, *_ = strip(waiting_store(device))
        use, expected = uses(store)[i]
        before = sides_of(store[Tris.v])
        assert use() == expected(before), i
        CHANGES[change](store, tmp_path)
        found, after = use(), sides_of(store[Tris.v])
        assert before.tolist() != after.tolist()
        assert found == expected(after), i


def test_one_graph_writes_keys_and_then_uses_the_view(device):
    store, _, tris, edges = strip(waiting_store(device))
    corners, first, graph = store[Tris.v], weight(store), Graph(store)
    graph.call(weigh, edges)
    with graph.repeat(2):
        graph.call(take_spares, tris)
        graph.call(weigh, edges)
    for _ in range(2):
        store[Tris.v] = corners
        assert _totalled(store, graph.run) == first + 2 * weight(store)
        assert weight(store) != first


@join
def fan(a: Row[Verts], b: Row[Verts], reach: float) -> None:
    if b.x == a.x + reach:
        t = emit(Tris)
        t.v = t.spare = a, b, a


def test_a_view_of_a_joins_output_which_is_edited_too(device):
    store, verts, tris, edges = strip(waiting_store(device))
    graph = Graph(store)
    graph.call(fan, verts, verts, 4)
    graph.call(weigh, edges)
    for reach in (1, 7):
        fan(verts, verts, reach)
        assert (len(tris), len(edges)) == (len(verts) - reach, 3 * len(tris))
        store.append(Tris, 30, {Tris.v: [0, 5, 9], Tris.spare: 2})
        remove(tris[0])
        store.delete(chosen(tris, 1))
        assert len(tris) == len(verts) - reach + 28
        assert _totalled(store, lambda: weigh(edges)) == weight(store)
        assert _totalled(store, graph.run) == weight(store)
        assert len(tris) == len(verts) - 4


def test_a_views_data_may_be_written_and_stays_with_its_rows(device):
    store, _, tris, _ = strip(waiting_store(device))
    store[Edges.mark] = edges_of(store) @ [100, 1]
    remove(tris[0])
    assert store[Edges.mark].tolist() == (edges_of(store) @ [100, 1]).tolist()


def test_a_view_does_not_change_under_a_loan_of_its_own_field():
    store, _, _, edges = strip(Store("python"))
    with store.borrow(Edges.mark):
        store.swap(Tris.v, Tris.spare)
        with pytest.raises(DataError, match="borrowed"):
            len(edges)
    assert len(edges) == len(sides_of(store[Tris.v]))


def test_a_store_can_be_shown_and_saved_before_its_keys_are_loaded(tmp_path):
    store = Store("python")
    store.add(Verts, 3), store.add(Tris, 1), store.add(Edges)
    assert repr(store).endswith("Edges ?>")
    assert ">?<" in store._repr_html_()
    store.save(tmp_path / "early")
    store.load(tmp_path / "early")
    store[Tris.v] = [0, 1, 2]
    assert repr(store).endswith("Edges 3>")


def test_a_plot_and_a_profile_straight_after_an_edit():
    pytest.importorskip("matplotlib")
    store, verts, tris, edges = strip(Store())
    poke(tris[0])
    points = np.random.default_rng(0).random((11, 2))
    (dots,) = plot.field(verts, Verts.x, at=points).collections
    assert len(dots.get_offsets()) == len(dots.get_facecolors()) == 11
    weigh(edges)
    poke(tris[0])
    assert "weigh" in str(store.profile())
