"""`emit` from a plain kernel, against the same loops in Python."""

from __future__ import annotations

from typing import Literal

import numpy as np
import pytest
from support.devices import cpu_store, eager_store

from relalg import (
    Array,
    Box2,
    DataError,
    DeviceError,
    EffectError,
    Field,
    Float32,
    Global,
    Graph,
    Grid2,
    Int32,
    KernelError,
    Query,
    Relation,
    Row,
    SchemaError,
    StagingError,
    Store,
    Tree,
    Vec2f,
    emit,
    export,
    kernel,
    merge,
    row_id,
)
from relalg.joins import outputs


class Nodes(Relation):
    wanted: Field[Nodes, Int32]
    calls: Field[Nodes, Int32]
    hits: Field[Nodes, Int32]
    tallies: Field[Nodes, Array[Literal[40], Int32]]
    out: Query[Nodes, Links] = Query(lambda e: e.tail)


class Links(Relation):
    tail: Field[Links, Row[Nodes]]
    head: Field[Links, Row[Nodes]]


class Cells(Grid2):
    height: Field[Cells, Float32]


class Notes(Relation):
    node: Field[Notes, Row[Nodes]]
    number: Field[Notes, Int32]
    twice: Field[Notes, Int32]


class Marks(Relation):
    number: Field[Marks, Int32]
    digits: Field[Marks, Array[Literal[40], Int32]]


class Pairs(Relation, primary_key=("a", "b")):
    a: Field[Pairs, Row[Nodes]]
    b: Field[Pairs, Row[Nodes]]


total, extra = Global(Int32), Global(Int32)


def world(store, seed=0, count=50):
    """Node 3 is a hub."""
    rng = np.random.default_rng(seed)
    nodes = store.add(Nodes, count)
    store.add(Links, 4 * count), store.add(Notes), store.add(Marks)
    store[Nodes.wanted] = rng.integers(0, 4, count)
    store[Links.tail] = np.where(rng.random(4 * count) < 0.3, 3, rng.integers(0, count, 4 * count))
    store[Links.head] = rng.integers(0, count, 4 * count)
    return nodes, rng


def notes(store):
    return list(zip(store[Notes.node].tolist(), store[Notes.number].tolist(), strict=True))


@kernel
def in_loops(n: Row[Nodes], limit: Int32) -> None:
    n.calls += 1
    for i in range(n.wanted + n.calls - 1):
        note = emit(Notes)
        note.node = n
        note.number += i
    for e in n.out:
        if row_id(e.head) > limit:
            continue
        note = emit(Notes)
        note.node, note.number = e.head, 100 + row_id(e)
        e.head.hits += 1
    if n.wanted == 2:
        emit(Marks).number = row_id(n)
        total.value += 1


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(3))
def test_rows_are_ordered_by_their_emitter_and_each_effect_happens_once(device, seed):
    store = eager_store(device)
    nodes, rng = world(store, seed)
    wanted, tail, head = store[Nodes.wanted], store[Links.tail], store[Links.head]
    calls, hits, twos = np.zeros(50, int), np.zeros(50, int), 0
    for over in (nodes, nodes.where(rng.random(50) < 0.4), nodes - nodes, nodes):
        in_loops(over, limit := int(rng.integers(10, 50)))
        want = []
        for n in over.ids():
            want += [(n, i) for i in range(wanted[n] + calls[n])]
            links = np.flatnonzero((tail == n) & (head <= limit))
            want += [(head[e], 100 + e) for e in links]
            np.add.at(hits, head[links], 1)
            calls[n] += 1
        marks = [n for n in over.ids() if wanted[n] == 2]
        twos += len(marks)
        assert (notes(store), store[Marks.number].tolist()) == (want, marks)
        assert (store[Nodes.calls] == calls).all()
        assert (store[Nodes.hits] == hits).all()
        assert store[total] == twos


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(7, 5), (3, 130)])
def test_a_grid_emits_in_the_order_of_its_cells(device, shape):
    store = eager_store(device)
    cells, _ = store.add(Cells, shape), store.add(Marks)
    store[Cells.height] = height = np.random.default_rng(0).random(shape, np.float32)

    @kernel
    def rises(c: Row[Cells]) -> None:
        for step in (1, 0), (0, 1):
            if c(*step).height > c.height:
                emit(Marks).number = 2 * row_id(c) + step[1]

    rises(cells)
    padded = np.pad(height, (0, 1), "edge")
    want = np.stack([padded[1:, :-1] > height, padded[:-1, 1:] > height], axis=2)
    assert store[Marks.number].tolist() == np.flatnonzero(want).tolist()


@pytest.mark.slow
def test_computed_indices_reach_the_own_row_and_the_new_one(device):
    store = eager_store(device)
    nodes, _ = world(store, count=9)

    @kernel
    def tally(n: Row[Nodes]) -> None:
        n.tallies[n.wanted] += 1
        if n.tallies[n.wanted] == 1:
            emit(Marks).digits[n.wanted] = 7

    tally(nodes)
    want = np.eye(40, dtype=int)[store[Nodes.wanted]]
    assert (store[Marks.digits] == 7 * want).all()
    tally(nodes)
    assert (len(store.all(Marks)), (store[Nodes.tallies] == 2 * want).all()) == (0, True)


@kernel
def several(n: Row[Nodes]) -> None:
    assert extra.value < 1000
    for i in range(n.wanted * extra.value):
        note = emit(Notes)
        note.node, note.number = n, i


@kernel
def use(note: Row[Notes]) -> None:
    note.twice = 2 * note.number
    note.node.hits += note.number
    total.value += 1


def rounds(store, nodes, times):
    def more():
        extra.value += 1

    graph = Graph(store)
    with graph.repeat(times):
        graph.call(use, store.all(Notes))
        graph.scalar(more)
        graph.call(several, nodes)
    graph.call(use, store.all(Notes))
    return graph


def test_a_graph_follows_an_output_that_grows_and_shrinks(device):
    store = eager_store(device)
    nodes, _ = world(store, count=21)
    graph, wanted = rounds(store, nodes, 3), store[Nodes.wanted]
    hits, last = 0 * wanted, 0 * wanted
    for first in (0, 9, -3, 2):
        store[extra], store[total] = first, 0
        graph.run()
        counts = [last, *(wanted * max(first + k, 0) for k in (1, 2, 3))]
        hits, last = hits + sum(count * (count - 1) // 2 for count in counts), counts[-1]
        assert notes(store) == [(n, i) for n in range(21) for i in range(last[n])]
        assert (store[Notes.twice] == 2 * store[Notes.number]).all()
        assert (store[total], store[Nodes.hits].tolist()) == (np.sum(counts), hits.tolist())


@pytest.mark.sampled
@pytest.mark.parametrize("threads", [1, 3])
def test_on_the_cpu_a_graph_needs_the_host_only_for_more_room(threads, monkeypatch):
    store = cpu_store(threads=threads)
    nodes, _ = world(store, count=5000)
    graph, checks = rounds(store, nodes, 20), []
    monkeypatch.setattr(outputs.OutputTable, "check_count", lambda _, count: checks.append(count))
    assert graph.explain().count("one call") == 1
    graph.run()
    assert 0 < len(checks) < 10
    checks.clear()
    store[extra], store[total], before = 0, 0, len(store.all(Notes))
    graph.run()
    assert (checks, store[total]) == ([], before + 210 * store[Nodes.wanted].sum())


@pytest.mark.slow
def test_loops_over_sets_and_trees_emit_in_their_order(device):
    store = eager_store(device)
    nodes, _ = world(store, count=20)
    few, wanted = nodes.where(nodes.ids() % 3 == 0), store[Nodes.wanted]
    tree = Tree(nodes, lambda n: Box2.around(Vec2f(n.wanted)))

    @kernel
    def alike(n: Row[Nodes]) -> None:
        for other in few:
            if other.wanted == n.wanted:
                note = emit(Notes)
                note.node, note.number = n, row_id(other)
        for other in tree.overlapping(Box2.around(Vec2f(n.wanted), margin=0.5)):
            emit(Marks).number = 20 * row_id(n) + row_id(other)

    graph, same = Graph(store), wanted[:, None] == wanted
    graph.call(alike, nodes)
    graph.run()
    assert notes(store) == [(a, b) for a, b in np.argwhere(same) if b % 3 == 0]
    assert sorted(store[Marks.number]) == np.flatnonzero(same).tolist()
    assert (np.diff(store[Marks.number] // 20) >= 0).all()


@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["aos", "soa"])
def test_a_graph_writes_an_output_whose_layout_has_changed(layout):
    store = cpu_store()
    nodes, _ = world(store)
    graph = rounds(store, nodes, 2)
    graph.run()
    store.pin_layout([Notes.number, Notes.node], layout)
    graph.run()
    wanted = store[Nodes.wanted]
    assert notes(store) == [(n, i) for n in range(50) for i in range(4 * wanted[n])]


def test_a_graph_writes_a_field_that_comes_into_use_later():
    store = Store()
    nodes, _ = world(store)
    graph, later = rounds(store, nodes, 1), Field(Notes, Int32)
    graph.run()
    store[later] = 5
    graph.run()
    assert store[later].tolist() == [0] * 2 * store[Nodes.wanted].sum()


def test_a_graph_notices_a_key_that_is_left_unset():
    store = Store()
    nodes, _ = world(store)

    @kernel
    def forgetful(n: Row[Nodes]) -> None:
        note = emit(Notes)
        if n.wanted:
            note.node = n

    graph = Graph(store)
    graph.call(forgetful, nodes)
    graph.call(use, store.all(Notes))
    with pytest.raises(DataError, match=r"Notes\.node"):
        graph.run()


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_failure_or_too_many_rows_leave_the_old_rows(in_graph, monkeypatch):
    store = Store()
    nodes, _ = world(store)
    graph = Graph(store)
    graph.call(several, nodes)
    run = graph.run if in_graph else lambda: several(nodes)
    store[extra] = 2
    run()
    before, store[extra] = notes(store), 1000
    with pytest.raises(KernelError, match="in several, on row 0 of Nodes"):
        run()
    store[extra] = 900
    monkeypatch.setattr(outputs.log, "memory", lambda: 100_000)
    with pytest.raises(DataError, match="several emits more than"):
        run()
    assert notes(store) == before
    store[extra] = 3
    run()
    assert len(notes(store)) == 3 * store[Nodes.wanted].sum()


def test_emitted_rows_go_through_a_checkpoint(tmp_path):
    store = Store()
    nodes, _ = world(store)
    graph = rounds(store, nodes, 2)
    graph.run()
    store.save(tmp_path / "saved")
    graph.run()
    want = notes(store), store[Nodes.hits].tolist()
    store.load(tmp_path / "saved")
    graph.run()
    assert (notes(store), store[Nodes.hits].tolist()) == want


def keeps_the_row(n: Row[Nodes]) -> None:
    n.hits = row_id(emit(Marks))


class Owned(Relation):
    node: Field[Owned, Row[Nodes]]


def emits_its_own(n: Row[Nodes]) -> None:
    emit(Nodes)


def emits_a_target(e: Row[Links]) -> None:
    emit(Nodes).hits = e.head.hits


def emits_a_pair(n: Row[Nodes]) -> None:
    emit(Pairs)


def merges(n: Row[Nodes]) -> None:
    merge(Pairs)


def emits_cells(n: Row[Nodes]) -> None:
    emit(Cells)


def emits_no_table(n: Row[Nodes]) -> None:
    emit(Owned)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (keeps_the_row, StagingError, "until the kernel ends"),
        (emits_its_own, EffectError, "cannot also replace its rows"),
        (emits_a_target, EffectError, "races on Nodes"),
        (emits_a_pair, SchemaError, "primary key"),
        (merges, StagingError, "only in the body of a @join"),
        (emits_cells, SchemaError, "is a grid"),
        (emits_no_table, SchemaError, r"store\.add\(Owned\)"),
    ],
)
def test_what_a_join_may_not_do_is_refused(body, error, message):
    store = Store("python")
    nodes, _ = world(store)
    with pytest.raises(error, match=message):
        kernel(body)(store.all(Links) if body is emits_a_target else nodes)


def test_it_cannot_be_exported():
    store = Store()
    nodes, _ = world(store)
    with pytest.raises(DeviceError, match="several emits, so it cannot be exported"):
        export.Module("m", store).kernel("several", several, nodes)


def test_a_filter_may_not_emit_and_explain_names_the_output():
    store = Store()
    nodes, _ = world(store)
    with pytest.raises(StagingError, match="emit works only in"):
        nodes.where(lambda n: emit(Marks).number == 0)
    assert "Notes: emits its rows" in several.explain(nodes)
