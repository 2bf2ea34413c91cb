"""Worklists, against the same rounds with Python's sets."""

from __future__ import annotations

import re
import signal
from typing import Literal

import numpy as np
import pytest
from support.devices import cpu_store, eager_store

from relalg import (
    Array,
    Box2,
    DataError,
    DeviceError,
    Field,
    Float32,
    Global,
    Graph,
    Grid2,
    Int32,
    KernelError,
    Neighbours,
    Query,
    Relation,
    Row,
    SchemaError,
    Set,
    StagingError,
    Store,
    Tree,
    Vec2f,
    Worklist,
    emit,
    export,
    join,
    kernel,
    minimum,
    operation,
    row_id,
    sweep,
)
from relalg.runtime.context import context_of
from relalg.storage.renumber import reorder

FAR = 10**6


class Nodes(Relation):
    distance: Field[Nodes, Int32]
    offer: Field[Nodes, Int32]
    visits: Field[Nodes, Int32]
    heat: Field[Nodes, Float32]
    out: Query[Nodes, Links] = Query(lambda e: e.tail)


class Links(Relation):
    tail: Field[Links, Row[Nodes]]
    head: Field[Links, Row[Nodes]]
    weight: Field[Links, Int32]


class Cells(Grid2):
    is_wall: Field[Cells, bool]
    depth: Field[Cells, Int32]


class Items(Relation):
    value: Field[Items, Int32]
    tallies: Field[Items, Array[Literal[20], Int32]]


class Notes(Relation):
    number: Field[Notes, Int32]


level, total, warmth = Global(Int32), Global(Int32), Global(Float32)


@kernel
def accept(n: Row[Nodes]) -> None:
    n.distance = n.offer
    n.visits += 1
    total.value += 1


@kernel
def count(i: Row[Items], step: Int32) -> None:
    i.value += step


class Paths:
    """Shortest paths on a random graph with a hub. Rounds start short, grow long and shrink."""

    def __init__(self, store, seed, size=120):
        rng, self.store = np.random.default_rng(seed), store
        self.nodes, _ = store.add(Nodes, size), store.add(Links, 4 * size)
        tail, head = rng.integers(0, size, (2, 4 * size))
        tail[:2], tail[2 : size // 3] = 0, head[0]
        store[Links.tail], store[Links.head] = tail, head
        store[Links.weight] = rng.integers(1, 9, 4 * size)
        store[Nodes.distance] = store[Nodes.offer] = [0, *[FAR] * (size - 1)]
        front = self.front = Worklist(self.nodes.where(self.nodes.ids() == 0))

        @kernel
        def reach(n: Row[Nodes]) -> None:
            for e in n.out:
                if n.distance + e.weight < e.head.distance:
                    e.head.offer = minimum(e.head.offer, n.distance + e.weight)
                    e.head.heat += 1 / Float32(row_id(e) + 3)
                    warmth.value += 1 / Float32(row_id(e) + 3)
                    front.add(e.head)

        self.reach = reach

    def turn(self):
        self.reach(self.front)
        self.front.advance()
        accept(self.front)

    def graph(self):
        graph, size = Graph(self.store), self.front.size
        with graph.loop_while(lambda: size.value > 0, limit=100):
            graph.call(self.turn)
        return graph

    def expected(self):
        """Each round after the first, and the distances."""
        links = [self.store[x].tolist() for x in (Links.tail, Links.head, Links.weight)]
        distance, rounds = [0, *[FAR] * (len(self.nodes) - 1)], [{0}]
        while rounds[-1]:
            offers = [
                (b, distance[a] + w) for a, b, w in zip(*links, strict=True) if a in rounds[-1]
            ]
            rounds.append({b for b, offer in offers if offer < distance[b]})
            for b, offer in offers:
                distance[b] = min(distance[b], offer)
        return list(map(sorted, rounds[1:])), distance

    def check(self):
        rounds, distance = self.expected()
        visits = np.bincount(sum(rounds, []), minlength=len(distance))  # noqa: RUF017
        assert self.store[Nodes.distance].tolist() == distance
        assert (self.store[Nodes.visits] == visits).all()
        assert (self.store[total], len(self.front)) == (visits.sum(), 0)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(3))
def test_each_round_has_the_rows_that_were_added(device, seed):
    paths = Paths(eager_store(device), seed)
    for rows in paths.expected()[0]:
        paths.turn()
        assert paths.front.ids().tolist() == rows
        assert len(paths.front) == paths.store[paths.front.size] == len(rows)
    paths.check()


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(3, 6))
def test_a_graph_runs_the_rounds(device, seed):
    paths = Paths(eager_store(device), seed)
    graph = paths.graph()
    graph.run()
    paths.check()
    assert graph.explain().count("one call") == (device != "python")


@pytest.mark.parametrize("shape", [(9, 11), pytest.param((3, 131), marks=pytest.mark.slow)])
def test_a_flood_through_a_maze(device, shape):
    store = eager_store(device)
    cells, walls = store.add(Cells, shape), np.random.default_rng(1).random(shape) < 0.2
    store[Cells.is_wall], store[Cells.depth] = walls, FAR
    front = Worklist(cells - cells)

    @kernel
    def seed(c: Row[Cells]) -> None:
        if row_id(c) % 50 == 0:
            front.add(c)

    @kernel
    def spread(c: Row[Cells]) -> None:
        for step in (1, 0), (-1, 0), (0, 1), (0, -1):
            if c(*step).depth == FAR and not c(*step).is_wall:
                front.add(c(*step))

    @kernel
    def settle(c: Row[Cells]) -> None:
        c.depth = level.value

    def deeper():
        level.value += 1

    graph = Graph(store)
    graph.call(seed, cells)
    graph.call(front.advance)
    with graph.loop_while(lambda: front.size.value > 0, limit=200):
        graph.call(settle, front)
        graph.call(spread, front)
        graph.call(front.advance)
        graph.scalar(deeper)
    graph.run()
    want = np.where(np.arange(walls.size).reshape(shape) % 50, FAR, 0)
    for _ in range(walls.size):
        wide = np.pad(want, 1, constant_values=FAR)
        least = np.min([wide[2:, 1:-1], wide[:-2, 1:-1], wide[1:-1, 2:], wide[1:-1, :-2]], axis=0)
        want = np.where(walls, want, np.minimum(want, least + 1))
    assert (store[Cells.depth] == want).all()


def test_two_worklists_and_a_whole_table_add_to_each_other(device):
    store = eager_store(device)
    paths, rng = Paths(store, 0, 60), np.random.default_rng(0)
    links, tail, head = store.all(Links), store[Links.tail], store[Links.head]
    nodes, edges = paths.front, Worklist(links - links)

    @kernel
    def leave(n: Row[Nodes], odd: Int32) -> None:
        for e in n.out:
            if row_id(e) % 2 == odd:
                edges.add(e)

    @kernel
    def arrive(e: Row[Links]) -> None:
        nodes.add(e.head)

    want = {0}
    for odd in rng.integers(0, 2, 8).tolist():
        extra = [links.where(rng.random(240) < 0.01 * odd) for _ in range(2)]
        leave(nodes, odd)
        edges.advance()
        arrive(extra[0]), arrive(edges), arrive(extra[1])
        nodes.advance()
        left = [e for e in range(240) if tail[e] in want and e % 2 == odd]
        want = set(head[[*left, *extra[0].ids(), *extra[1].ids()]].tolist())
        assert (edges.ids().tolist(), nodes.ids().tolist()) == (left, sorted(want))


def shuffle(store, relation):
    storage = context_of(store).storage
    rows = store.all(relation).__data__.rows
    reorder(storage, rows, np.random.default_rng(0).permutation(rows.occupied()))


def test_rows_may_move_in_the_middle_of_a_round(device):
    paths = Paths(eager_store(device), 6)
    while len(paths.front):
        paths.reach(paths.front)
        shuffle(paths.store, Nodes)
        paths.front.advance()
        accept(paths.front)
    paths.check()


@pytest.mark.sampled
@pytest.mark.parametrize("turns", [1, 2, 4, 6])
def test_a_run_resumes_from_a_checkpoint_with_the_same_bits(turns, tmp_path):
    def finish(paths):
        paths.front.advance()
        accept(paths.front)
        paths.graph().run()
        paths.check()
        return paths.store[Nodes.heat].tobytes(), paths.store[warmth]

    paths, other = Paths(cpu_store(), 7), Paths(cpu_store(), 7)
    for _ in range(turns):
        paths.turn()
    paths.reach(paths.front)
    paths.store.save(tmp_path / "saved")
    rows, want = paths.front.ids().tolist(), finish(paths)
    for resumed in paths, other:
        resumed.store.load(tmp_path / "saved")
        assert resumed.front.ids().tolist() == rows
        assert finish(resumed) == want


@operation
def touch(i: Row[Items]) -> None:
    i.value += 100


def test_it_keeps_to_its_rows_while_others_come_and_go(device):
    store = eager_store(device)
    items = store.add(Items, 40)
    work = Worklist(items.where(np.isin(items.ids(), [1, 5, 9])))

    @kernel
    def mark(i: Row[Items]) -> None:
        if row_id(i) in (2, 30):
            work.add(i)

    count(work, 1)
    mark(items)
    store.delete(items.where(np.isin(items.ids(), [2, 5])))
    assert store[work.size] == 2
    store.append(Items, 500)
    touch(items[0])
    count(work, 1)
    assert np.flatnonzero(store[Items.value] == 2).tolist() == work.ids().tolist() == [1, 7]
    work.advance()
    assert work.ids().tolist() == [28]


def test_it_is_a_set_on_the_host():
    store = Store()
    items = store.add(Items, 6)
    work, odd = Worklist(items.where(items.ids() < 3)), items.where(items.ids() % 2 == 1)
    assert (repr(work), list(work), work[-1]) == ("<3 rows of Items>", list(items)[:3], items[2])
    assert (items[1] in work, items[4] in work) == (True, False)
    both = work & odd
    assert [x.ids().tolist() for x in (work | odd, odd - work)] == [[0, 1, 2, 3, 5], [3, 5]]
    touch.each(work)
    work.advance()
    assert (type(both), both.ids().tolist(), len(work)) == (Set, [1], 0)
    assert store[Items.value].tolist() == [100, 100, 100, 0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2, 30])
def test_computed_indices_bins_emits_and_prints_keep_to_the_round(device, rows, capsys):
    store, bins = eager_store(device), Global(Array[Literal[20], Int32])
    items, _ = store.add(Items, 40), store.add(Notes)
    store[Items.value] = value = np.arange(40) * 7 % 20
    ids = np.sort(np.random.default_rng(0).permutation(40)[:rows])
    work = Worklist(items.where(np.isin(items.ids(), ids)))

    @kernel
    def tally(i: Row[Items]) -> None:
        i.tallies[i.value] += 1
        bins.value[i.value] += i.tallies[i.value]

    @kernel
    def note(i: Row[Items]) -> None:
        emit(Notes).number = row_id(i)

    @kernel
    def show(i: Row[Items]) -> None:
        print(row_id(i))

    graph = Graph(store)
    for each in tally, note, show:
        graph.call(each, work)
    graph.run()
    assert (store[bins] == np.bincount(value[ids], minlength=20)).all()
    assert np.flatnonzero(store[Items.tallies]).tolist() == (20 * ids + value[ids]).tolist()
    assert store[Notes.number].tolist() == list(map(int, capsys.readouterr().out.split())) == [*ids]
    assert "it emits, so each round looks at every row's mark" in note.explain(work)
    assert "every row's mark" not in show.explain(work)


def test_a_kernel_tests_for_rows_in_the_round_and_counts_them(device):
    store, other = eager_store(device), Field(Items, Row[Items] | None)
    items = store.add(Items, 40)
    store[other] = others = np.arange(40) * 3 % 7 - 1
    work, odd = Worklist(items.where(items.ids() < 4)), items.where(items.ids() % 2 == 1)

    @kernel
    def look(i: Row[Items]) -> None:
        i.value += len(work) * (other[i] in work) + 100 * (i in odd)

    look(items)
    look(work)
    want = 4 * ((others >= 0) & (others < 4)) + 100 * (items.ids() % 2)
    assert (store[Items.value] == want * (1 + (items.ids() < 4))).all()


def test_a_sweep_or_a_join_on_the_host_takes_the_present_round():
    store = Store()
    items = store.add(Items, 6)
    work = Worklist(items.where(items.ids() < 3))

    @sweep
    def double(i: Row[Items]) -> None:
        i.value = 2 * i.value + 1

    @join
    def pairs(a: Row[Items], b: Row[Items]) -> None:
        a.value += 10

    for _ in range(2):
        double(work), pairs(work, items)
        work.advance()
    assert store[Items.value].tolist() == [61, 61, 61, 0, 0, 0]
    with pytest.raises(StagingError, match="changes from round to round"):
        Graph(store).call(double, work)


def test_emitted_rows_may_be_added_and_replacing_the_rest_empties_it(device):
    store = eager_store(device)
    items, notes = store.add(Items, 9), store.add(Notes, 4)
    work = Worklist(notes)

    @kernel
    def note(i: Row[Items]) -> None:
        made = emit(Notes)
        if row_id(i) % 4 == 0:
            work.add(made)

    note(items)
    assert store[work.size] == 0
    work.advance()
    assert work.ids().tolist() == [0, 4, 8]


def test_its_size_follows_an_emit_within_a_graph():
    store, seen = Store(), Global(Int32, -1)
    items, work = store.add(Items, 2), Worklist(store.add(Notes, 4))

    @kernel
    def note(i: Row[Items]) -> None:
        emit(Notes).number = 1

    def look():
        seen.value = Int32(work.size.value)

    graph = Graph(store)
    graph.call(note, items)
    graph.scalar(look)
    graph.run()
    assert store[seen] == 0


@pytest.mark.parametrize("test", [lambda work: len(work) > 0, lambda work: work])
def test_a_graph_and_a_kernel_may_ask_whether_it_is_empty(test):
    store = Store()
    items = store.add(Items, 4)
    work, graph = Worklist(items.where(items.ids() < 3)), Graph(store)

    @kernel
    def fall(i: Row[Items]) -> None:
        if test(work):
            i.value += 1
            if i.value <= row_id(i):
                work.add(i)

    with graph.loop_while(lambda: bool(test(work)), limit=9):
        graph.call(fall, work)
        graph.call(work.advance)
    graph.run()
    fall(items)
    assert store[Items.value].tolist() == [1, 2, 3, 0]


def test_its_size_cannot_be_written():
    store = Store()
    items = store.add(Items, 3)
    work = Worklist(items)

    def clear():
        work.size.value = 0

    with pytest.raises(SchemaError, match=r"work\.size is kept by the library"):
        store[work.size] = 0
    with pytest.raises(SchemaError, match=r"work\.size is kept by the library"):
        Graph(store).scalar(clear)
    assert store[work.size] == 3


def test_it_may_be_an_argument_while_a_field_is_borrowed():
    store = Store()
    items = store.add(Items, 100)
    a, b = Worklist(items.where(items.ids() == 3)), Worklist(items - items)

    @kernel
    def hand(i: Row[Items], to: Worklist[Items]) -> None:
        i.value += 1
        to.add(i)

    with store.borrow(Items.value) as value:
        for source, target in (a, b), (b, a), (a, b):
            hand(source, target)
            a.advance(), b.advance()
        assert (value[3], value.sum(), len(a), b.ids().tolist()) == (3, 3, 0, [3])


def test_many_adds_from_one_short_round():
    store = Store()
    nodes, _ = store.add(Nodes, 3000), store.add(Links, 5000)
    store[Links.tail], store[Links.head] = 0, np.arange(5000) % 2500
    front = Worklist(nodes.where(nodes.ids() == 0))

    @kernel
    def spread(n: Row[Nodes]) -> None:
        for e in n.out:
            if row_id(e) % 3:
                front.add(e.head)

    spread(front)
    front.advance()
    assert front.ids().tolist() == sorted({e % 2500 for e in range(5000) if e % 3})


def test_it_cannot_be_exported():
    store = Store()
    items = store.add(Items, 3)
    work = Worklist(items)
    module = export.Module("m", store)
    with pytest.raises(DeviceError, match="the worklist work, so it cannot be exported"):
        module.kernel("count", count, work, 1)
    with pytest.raises(DeviceError, match="is a Worklist"):
        module.name(work=work)


def test_a_short_round_touches_nothing_of_the_size_of_its_table():
    store = Store()
    paths = Paths(store, 0, 4000)
    paths.turn()
    work = paths.front.__data__
    for plan in (plan for plans in work.plans.values() for plan in plans.values()):
        assert [each._plan is None for each in plan._plans.values()] == [True, False]
    assert "runs from its list" in paths.reach.explain(paths.front)


def test_a_heavy_kernel_leaves_the_list_sooner():
    store = Store(threads=2)
    items = store.add(Items, 640)
    work = Worklist(items.where(items.ids() < 10))

    @kernel
    def heavy(i: Row[Items], turns: Int32) -> None:
        for _ in range(turns):
            i.value = (i.value * i.value + 1) % 1009

    heavy(work, 3)
    assert store[Items.value].tolist() == [5] * 10 + [0] * 630
    shares = [int(re.findall(r"one row in (\d+)", k.explain(work, 1))[0]) for k in (count, heavy)]
    assert shares[0] == 32 < shares[1]


def test_ctrl_c_stops_an_endless_loop_and_leaves_each_row_once():
    store = Store()
    items = store.add(Items, 640)
    work = Worklist(items.where(items.ids() == 5))

    @kernel
    def spin(i: Row[Items], stop: Int32) -> None:
        work.add(i)
        while i.value != stop:
            i.value = (i.value + 2) % 10

    spin(work, 0)
    usual = signal.signal(signal.SIGVTALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
        with pytest.raises(KeyboardInterrupt):
            spin(work, 1)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, usual)
    spin(work, 0)
    work.advance()
    assert work.ids().tolist() == [5]


def test_a_failure_names_its_row_and_leaves_the_worklist_usable(device):
    store = eager_store(device)
    items = store.add(Items, 40)
    work = Worklist(items.where(items.ids() == 7))

    @kernel
    def fails(i: Row[Items]) -> None:
        assert i.value > 0, "no value"
        work.add(i)

    with pytest.raises(KernelError, match=r"on row 7 of Items: .*no value"):
        fails(work)
    count(work, 1)
    fails(work)
    work.advance()
    assert work.ids().tolist() == [7]


def test_a_graph_that_is_rolled_back_restores_the_rounds():
    store = cpu_store()
    paths = Paths(store, 0)
    unset, graph = Field(Nodes, Row[Nodes]), Graph(store)

    @kernel
    def follow(n: Row[Nodes]) -> None:
        n.visits = unset[n].offer

    graph.call(paths.turn)
    graph.call(follow, paths.nodes)
    with pytest.raises(DataError, match="never loaded"):
        graph.run()
    assert paths.front.ids().tolist() == [0]
    paths.graph().run()
    paths.check()


def test_misuse_is_refused():
    store, elsewhere = Store(), Store().add(Items, 3)
    items, notes = store.add(Items, 3), store.add(Notes, 3)
    work, graph = Worklist(items), Graph(store)

    @join
    def pairs(a: Row[Items], b: Row[Items]) -> None:
        a.value += 1

    with pytest.raises(SchemaError, match=r"store\.all\(Items\)"):
        Worklist(Items)
    with pytest.raises(StagingError, match="add works only in a kernel"):
        work.add(items[0])
    with pytest.raises(StagingError, match="holds rows of Items"):
        kernel(lambda note: work.add(note))(notes)
    with pytest.raises(DataError, match="of another store"):
        kernel(lambda item: work.add(item))(elsewhere)
    with pytest.raises(StagingError, match="belongs on the host"):
        kernel(lambda item: work.advance())(items)
    with pytest.raises(StagingError, match="works only in a kernel"):
        join(lambda a, b: work.add(a))(items, items)
    with pytest.raises(StagingError, match="changes from round to round"):
        graph.call(pairs, work, items)
    with pytest.raises(StagingError, match="changes from round to round"):
        Neighbours(work, lambda i: Vec2f(0), 1.0)
    with pytest.raises(StagingError, match="changes from round to round"):
        Tree(work, lambda i: Box2.around(Vec2f(0)))
    with pytest.raises(StagingError, match="cannot loop over"):
        kernel(lambda item: print(sum(i.value for i in work)))(items)
    with pytest.raises(StagingError, match="cannot be part of a graph"):
        graph.call(lambda: count(work | items, 1))
