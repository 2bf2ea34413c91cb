"""Everything that uses a table is right straight after a join has replaced its rows."""

import gc

import numpy as np
import pytest
from support.beads import (
    COUNT,
    REACHES,
    Beads,
    Links,
    count,
    fill,
    forces,
    link,
    pairs,
    pull,
    track,
)
from support.devices import COMPILED, eager_store, waiting_store

from relalg import (
    DataError,
    EffectError,
    Field,
    Float32,
    Float64,
    Global,
    Graph,
    Grid2,
    Int32,
    Relation,
    Row,
    Store,
    Vec2i,
    argmin,
    emit,
    join,
    kernel,
    locate,
    row_id,
    solvers,
)
from relalg.algebra.sets import data_of
from relalg.backends.cpu import device as cpu
from relalg.backends.gpu import device as gpu


@pytest.fixture
def world(device):
    return fill(eager_store(device))


def as_graph(store, function):
    graph = Graph(store)
    graph.call(function)
    return graph


either_way = pytest.mark.parametrize("make", [lambda _, f: f, as_graph], ids=["launches", "graph"])


@kernel
def gather(p: Row[Beads]) -> None:
    p.total = 0
    for c in p.links:
        p.total += row_id(c.b)


@kernel
def mark(p: Row[Beads]) -> None:
    for c in p.links:
        c.u += row_id(p) + 1


@kernel
def number(c: Row[Links]) -> None:
    c.v += row_id(c) + c.u


@kernel
def label(c: Row[Links]) -> None:
    c.u = row_id(c)


@kernel
def double(c: Row[Links]) -> None:  # it fuses with `label`
    c.v = 2 * c.u + 1


@pytest.mark.slow
@either_way
def test_kernels_and_queries_follow_the_output(world, make):
    store, beads, links = world

    def step():
        store[Beads.force] = store[count] = 0
        store[Links.v] = 5
        pull(links)
        gather(beads)
        mark(beads)
        number(links)

    run = make(store, step)
    run()
    for reach in REACHES:
        link(beads, beads, reach)
        run()
        a, b = pairs(reach)
        assert store[count] == len(links) == len(a)
        assert store[Beads.force].tolist() == forces(reach).tolist()
        assert store[Beads.total].tolist() == np.bincount(a, b, COUNT).tolist()
        assert store[Links.v].tolist() == (5 + np.arange(len(a)) + a + 1).tolist()
        assert [row_id(c.b) for c in beads[3].links] == b[a == 3].tolist()
        assert links.where(lambda c: c.gap > 1).ids().tolist() == np.flatnonzero(b - a > 1).tolist()
        assert store.map(Links.b).pairs().tolist() == list(map(list, enumerate(b)))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [None, "soa", "aos", "blocks"])
def test_swaps_copies_and_branches_in_a_graph_with_its_join(world, layout):
    store, beads, links = world
    reach, extra = Global(Float32), Field(Links, Int32)
    if layout:
        store.pin_layout(Links, layout)

    @join
    def near(p: Row[Beads], q: Row[Beads]) -> None:
        if p != q and q.x - p.x < reach.value:
            emit(Links).u = row_id(q)

    graph = Graph(store)
    graph.call(near, beads, beads)
    graph.call(store.copy, Links.u, extra)
    with graph.repeat(3):
        graph.call(number, links)
        graph.swap(Links.u, Links.v)
    with graph.when(lambda: reach.value > 4):
        graph.swap(Links.u, Links.v)
    for value in REACHES:
        store[reach] = value
        graph.run()
        b = pairs(value)[1]
        u, v = b, 0 * b
        for _ in range(3):
            u, v = v + np.arange(len(b)) + u, u
        u, v = (v, u) if value > 4 else (u, v)
        assert [store[f].tolist() for f in (Links.u, Links.v, extra)] == [
            x.tolist() for x in (u, v, b)
        ]


@pytest.mark.parametrize("size", [0, 1])
def test_a_fill_is_one_whatever_the_size_at_which_it_was_recorded(device, size):
    store, other = waiting_store(device), Field(Links, Row[Beads] | None)
    beads, _ = store.add(Beads, COUNT), store.add(Links, size)
    store[Beads.x] = np.arange(COUNT)
    graph = Graph(store)
    graph.call(store.__setitem__, Links.u, 7)
    graph.call(store.__setitem__, other, 3)
    link(beads, beads, 1.5)
    graph.run()
    assert (store[Links.u].tolist(), store[other].tolist()) == ([7] * 39, [3] * 39)


def test_a_fused_subset_is_not_taken_for_the_whole_table(world):
    store, beads, links = world
    link(beads, beads, 5.5)
    first = links.where(np.arange(len(links)) < 128)
    as_graph(store, lambda: (label(first), double(links))).run()
    ids = np.arange(len(links))
    assert store[Links.v].tolist() == (2 * ids * (ids < 128) + 1).tolist()


@pytest.mark.slow
def test_a_solver_that_was_made_while_the_table_was_empty(world):
    store, beads, links = world
    x = Field(Links, Float32)

    @kernel
    def multiply(c: Row[Links], u: Field[Links, Float32], v: Field[Links, Float32]) -> None:
        v[c] = (1 + c.a.x % 3) * u[c]

    if (
        store._context.device.name == "wgpu"
        and not store._context.device.driver.capabilities.float64
    ):
        pytest.skip("solvers sum in double precision")
    solver = solvers.conjugate_gradients(store, links, multiply, x, Links.gap)
    for reach in REACHES[:4]:
        link(beads, beads, reach)
        solver.run()
        a, b = pairs(reach)
        assert store[x] == pytest.approx((b - a) / (1 + a % 3), rel=1e-3)


@either_way
def test_a_key_that_only_some_calls_set_is_never_trusted(world, make):
    store, beads, _ = world

    class Notes(Relation):
        about: Field["Notes", Row[Beads]]
        x: Field["Notes", Float32]

    @join
    def note(p: Row[Beads], q: Row[Beads], last: int) -> None:
        if p == q:
            n = emit(Notes)
            if row_id(p) <= last:
                n.about = p

    @kernel
    def look(n: Row[Notes]) -> None:
        n.x = n.about.x

    notes = store.add(Notes)
    run = make(store, lambda: look(notes))
    for _ in range(2):
        note(beads, beads, COUNT)
        run()
        assert store[Notes.x].tolist() == list(range(COUNT))
        note(beads, beads, 5)
        with pytest.raises(DataError, match="never loaded or written"):
            run()
        assert not store[Notes.x].any()


def test_an_empty_grid_is_an_error_once_there_are_rows(world):
    store, beads, links = world

    class Cells(Grid2):
        height: Field["Cells", Float32]

    @kernel
    def sample(c: Row[Links]) -> None:
        c.gap = locate(Cells, Vec2i(0, 0)).height

    store.add(Cells)
    link(beads, beads, 0.5)
    sample(links)
    link(beads, beads, 1.5)
    with pytest.raises(DataError, match="has none"):
        sample(links)


def test_loaded_keys_leave_no_rows_in_the_holes(world):
    store, beads, _ = world
    store.pin_layout(Links, "soa")
    for reach in (5.5, 1.5):
        link(beads, beads, reach)
    store[Links.a] = 7
    assert [len(p.links) for p in beads] == [39 * (i == 7) for i in range(COUNT)]


def test_loans(world):
    store, beads, links = world
    for reach in REACHES[:4]:
        link(beads, beads, reach)
        with store.borrow(Links.gap) as gap:
            gap *= 2
            with pytest.raises(DataError, match="borrowed"):
                link(beads, beads, 9.0)
        store[Beads.force] = 0
        pull(links)
        assert store[Beads.force].tolist() == (2 * forces(reach)).tolist()


def test_where_leaves_no_field_for_a_join_to_carry():
    _, beads, links = fill(Store())
    link(beads, beads, 3.5)
    before = list(data_of(links).rows.columns)
    gc.disable()
    try:
        links.where(lambda c: c.gap > 1)
        assert list(data_of(links).rows.columns) == before
    finally:
        gc.enable()


@pytest.mark.devices(*COMPILED)
@either_way
def test_a_step_binds_and_lowers_nothing_again(world, make, monkeypatch):
    store, beads, links = world

    @kernel
    def drift(p: Row[Beads]) -> None:
        p.force *= 0.5

    run = make(store, lambda: (label(links), double(links), pull(links), gather(beads)))

    def step(reach):
        link(beads, beads, reach)
        run()
        drift(beads)

    for reach in (3.5, 4.5, 4.5, 4.5):
        step(reach)
    seen, device = [], store._context.device

    def spy(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: seen.append(name) or real(*args))

    for owner, name in ((cpu, "lower"), (gpu, "lower"), (device, "bind"), (device, "record")):
        spy(owner, name)
    step(12.5)  # far more rows, for which the work is divided anew
    assert seen
    assert "lower" not in seen
    seen.clear()
    for reach in REACHES:
        step(reach)
    assert not seen


@pytest.mark.parametrize("key", [Links.a, Links.b])
def test_only_its_own_join_or_a_load_sets_a_primary_key(key):
    store, beads, links = fill(Store("python"))

    @kernel
    def rewire(c: Row[Links]) -> None:
        key[c] = c.a if key is Links.b else c.b

    @join
    def steal(c: Row[Links], p: Row[Beads]) -> None:
        with argmin(Links.gap, c, p.x):
            key[c] = p

    track(beads, beads, 2.5)
    for launch in (lambda: rewire(links), lambda: steal(links, beads)):
        with pytest.raises(EffectError, match=r"primary key\n.*key\[c\] = "):
            launch()
    store[Links.a], store[Links.b] = 0, 1
    with pytest.raises(DataError, match="repeats"):
        track(beads, beads, 2.5)


def test_displays_show_the_present_rows_and_no_scratch(device):
    store, beads, links = fill(waiting_store(device))
    added = Field(Beads, Float64 if device == "cpu" else Float32)

    @join
    def closest(p: Row[Beads], c: Row[Links]) -> None:
        with argmin(Beads.force, p, c.gap):
            p.total = row_id(c)

    link(beads, beads, 1.5)
    closest(beads, links)
    store[added] = 1
    graph = as_graph(store, lambda: store.__setitem__(Beads.x, np.arange(COUNT)))
    for text in (store._repr_html_(), beads._repr_html_()):
        assert "added" in text
        assert not any(word in text for word in ("the least", "the tie", "the data"))
    assert "39 of the 39 rows" in links._repr_html_()
    graph.run()
    link(beads, beads, 0.5)
    assert "0 of the 0 rows" in links._repr_html_()
