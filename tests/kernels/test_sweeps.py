"""Sweeps: their colours, what makes them colour again, and what they refuse."""

from __future__ import annotations

import numpy as np
import pytest
from support.devices import COMPILED, cpu_store, eager_store

from relalg import (
    DataError,
    DeviceError,
    EffectError,
    Field,
    Float32,
    Global,
    Graph,
    Grid2,
    Grid3,
    Int32,
    KernelError,
    Query,
    Relation,
    Row,
    StagingError,
    Store,
    Vec2i,
    Worklist,
    affine,
    emit,
    export,
    join,
    kernel,
    locate,
    row_id,
    sweep,
)
from relalg.runtime import colour_tasks
from relalg.typed.schemas import table_of


class Knots(Relation):
    x: Field[Knots, Int32]
    heat: Field[Knots, Float32]
    out: Query[Knots, Links] = Query(lambda link: link.tail)


class Links(Relation):
    tail: Field[Links, Row[Knots]]
    head: Field[Links, Row[Knots]]
    y: Field[Links, Int32]


class Cells(Grid2):
    u: Field[Cells, Int32]
    solid: Field[Cells, Int32]


@sweep
def mix(link: Row[Links]) -> None:
    link.tail.x = (3 * link.tail.x + link.head.x) % 1009
    link.head.x = (5 * link.head.x + link.tail.x + 1) % 1009


def mixed(store, order, times=1):
    """What `mix` would make of `Knots.x`."""
    x, tail, head = (store[field].tolist() for field in (Knots.x, Links.tail, Links.head))
    for i in list(order) * times:
        x[tail[i]] = (3 * x[tail[i]] + x[head[i]]) % 1009
        x[head[i]] = (5 * x[head[i]] + x[tail[i]] + 1) % 1009
    return x


def web(store, knots=60, links=200):
    rng = np.random.default_rng(0)
    sets = store.add(Knots, knots), store.add(Links, links)
    store[Knots.x] = rng.integers(0, 1009, knots)
    store[Links.tail], store[Links.head] = rng.integers(0, knots, (2, links))
    return sets


def check(store, links, run=None):
    want = mixed(store, mix.order(links))
    run() if run else mix(links)
    assert store[Knots.x].tolist() == want


def five_point(c):
    c.u = (c(-1, 0).u + 2 * c(1, 0).u + 3 * c(0, -1).u + 5 * c(0, 1).u + 1) % 1009


def seven_point(c):
    c.u = c(-1, 0, 0).u + c(1, 0, 0).u + c(0, -1, 0).u + c(0, 1, 0).u + c(0, 0, -1).u + c(0, 0, 1).u


@pytest.mark.parametrize(
    ("shape", "periodic"), [((7, 9), False), ((8, 130), True), ((5, 4, 7), False), ((2, 6), True)]
)
def test_the_order_of_a_star_is_red_and_then_black(shape, periodic):
    class Plane(Grid2 if len(shape) == 2 else Grid3, periodic=periodic):
        u: Field[Plane, Int32]

    cells = Store("python").add(Plane, shape)
    step = sweep(five_point if len(shape) == 2 else seven_point)
    parity = np.indices(shape).sum(axis=0).ravel() % 2
    assert (step.order(cells) == np.argsort(parity, kind="stable")).all()
    some = np.flatnonzero(cells.ids() % 3)
    found = step.order(cells.where(cells.ids() % 3 > 0))
    assert (found == some[np.argsort(parity[some], kind="stable")]).all()


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(41, 133), (37, 21)])
def test_a_repeated_sweep_is_tiled_in_time_on_an_odd_periodic_grid(shape):
    class Torus(Grid2, periodic=True):
        u: Field[Torus, Int32]

    stores, step = (cpu_store(), Store("python")), sweep(five_point)
    for store in stores:
        graph, cells = Graph(store), store.add(Torus, shape)
        with graph.repeat(3):
            graph.call(step, cells)
        graph.run()
        assert store is stores[1] or "tiled in time" in graph.explain()
    assert (stores[0][Torus.u] == stores[1][Torus.u]).all()


def test_a_stencil_with_a_stride_is_coloured_cell_by_cell(device):
    @sweep
    def coarsen(c: Row[Cells]) -> None:
        far = affine(Cells, [[0, 2], [1, 0]], [0, 1], c)
        far.u = (far.u * 3 + c.u + 1) % 1009

    store = eager_store(device)
    cells, want = store.add(Cells, (9, 20)), np.zeros((9, 20), int)
    for i, j in zip(*np.divmod(coarsen.order(cells), 20), strict=True):
        far = min(2 * j, 8), i + 1
        want[far] = (want[far] * 3 + want[i, j] + 1) % 1009
    coarsen(cells)
    assert (store[Cells.u] == want).all()


@pytest.mark.smoke
def test_it_colours_again_when_keys_or_rows_change(device):
    @kernel
    def rewire(link: Row[Links], first: Row[Knots]) -> None:
        if row_id(link) % 3 == 0:
            link.head = first

    store = eager_store(device)
    knots, links = web(store)
    graph = Graph(store)
    graph.call(mix, links)
    for change in (
        lambda: None,
        lambda: store.__setitem__(Links.head, store[Links.head][::-1]),
        lambda: rewire(links, knots[0]),
        lambda: rewire(links, knots[1]),
        lambda: store.swap(Links.tail, Links.head),
        lambda: store.delete(links.where(links.ids() % 5 == 0)),
        lambda: store.append(Links, 40, {Links.tail: [2] * 40, Links.head: np.arange(40)}),
    ):
        change()
        check(store, links)
        check(store, links, graph.run)


def test_a_graph_colours_again_between_its_own_steps(device):
    @kernel
    def advance(link: Row[Links]) -> None:
        link.head, link.tail = link.tail, link.head
        if row_id(link) % 2:
            link.tail = link.head

    ours, theirs = eager_store(device), Store("python")
    (_, links), (_, others), graph = web(ours), web(theirs), Graph(ours)
    with graph.repeat(3):
        graph.call(mix, links)
        graph.call(advance, links)
    graph.run()
    for _ in range(3):
        check(theirs, others)
        advance(others)
    assert (ours[Knots.x] == theirs[Knots.x]).all()


@pytest.mark.parametrize("by_join", [True, False])
def test_it_follows_the_rows_that_are_emitted(device, by_join):
    class Pairs(Relation):
        tail: Field[Pairs, Row[Knots]]
        head: Field[Pairs, Row[Knots]]
        turns: Field[Pairs, Int32]

    def pair(a: Row[Knots], b: Row[Knots]) -> None:
        if (a.x + 2 * b.x) % 7 == 0:
            made = emit(Pairs)
            made.tail, made.head = a, b

    def along(link: Row[Links]) -> None:
        pair(link.tail, link.head)

    @sweep
    def count(p: Row[Pairs]) -> None:
        p.turns += 1

    @sweep
    def push(p: Row[Pairs]) -> None:
        p.head.x = (3 * p.head.x + p.tail.x) % 1009

    store = eager_store(device)
    (knots, links), pairs, graph = web(store, 20), store.add(Pairs), Graph(store)
    graph.call(*((join(pair), knots, knots) if by_join else (kernel(along), links)))
    graph.call(count, pairs)
    graph.call(push, pairs)
    for _ in range(3):
        x = store[Knots.x].copy()
        graph.run()
        order = push.order(pairs)
        for tail, head in zip(store[Pairs.tail][order], store[Pairs.head][order], strict=True):
            x[head] = (3 * x[head] + x[tail]) % 1009
        assert (store[Knots.x] == x).all()
        assert (store[Pairs.turns] == 1).all()


@pytest.mark.devices(*COMPILED)
def test_changing_keys_make_it_go_through_a_list_and_leave_other_plans_bound(device):
    store = Store(device)
    (_, links), rng = web(store, 300, 1000), np.random.default_rng(1)
    epochs = []
    for _ in range(5):
        store[Links.head] = rng.integers(0, 300, 1000)
        check(store, links)
        epochs.append(store._context.storage.epoch)
    assert epochs[-2] == epochs[-1]
    assert "a list. Links cannot be stored by colour, since Links.head" in mix.explain(links)


@pytest.mark.smoke
@pytest.mark.parametrize("hubs", [1, 3])
def test_a_hub_has_a_colour_for_each_row_and_they_share_launches(device, hubs):
    store, degree = eager_store(device), 400
    _, links = web(store, hubs * (degree + 1), hubs * degree)
    store[Links.tail], store[Links.head] = links.ids() % hubs, hubs + links.ids()
    check(store, links)
    report = " ".join(mix.explain(links).split())
    assert f"colours 400, of {hubs} to {hubs} rows, in 3" in report
    assert f"{hubs * (degree - 32):,} rows run in turn on one thread" in report


@pytest.mark.slow
@pytest.mark.devices(*COMPILED)
def test_many_large_colours_and_small_ones_between_them(device):
    store, hubs = eager_store(device), 1100
    _, links = web(store, 2000, hubs * 35 + 300)
    store[Links.tail] = np.where(links.ids() < 300, 0, links.ids() % hubs)
    store[Links.head] = np.where(links.ids() % 97, store[Links.tail], 1999)
    check(store, links)


@pytest.mark.devices(*COMPILED)
def test_rows_are_stored_by_colour_and_a_checkpoint_keeps_that(device, tmp_path):
    total = Global(Float32)

    @kernel
    def gather(k: Row[Knots]) -> None:
        k.heat = Float32(sum(link.head.x for link in k.out))

    @sweep
    def relax(link: Row[Links]) -> None:
        link.tail.heat = link.head.heat = (link.tail.heat + link.head.heat) / 2.1
        total.value += link.tail.heat

    def advance(store):
        gather(store.all(Knots))
        relax(store.all(Links))
        return store[Knots.heat].tobytes(), store[total] if device == "cpu" else None

    store, resumed = eager_store(device), eager_store(device)
    _, links = web(store, 300, 1000)
    advance(store)
    advance(store)
    assert "Links: by colour" in relax.explain(links)
    store.save(tmp_path / "run")
    resumed.load(tmp_path / "run", Knots, Links, total)
    assert advance(resumed) == advance(store)
    assert "Links: by colour" in relax.explain(resumed.all(Links))


def test_subsets_share_the_order_of_their_table():
    store, rng = cpu_store(), np.random.default_rng(0)
    _, links = web(store, 40, 600)
    check(store, links)
    rows = store._context.storage.rows(table_of(Links))
    orders = rows.orders
    for _ in range(12):
        check(store, links.where(rng.random(600) < 0.6))
    check(store, links)
    assert rows.orders == orders


@pytest.mark.slow
def test_sweeps_that_want_different_orders_come_to_rest():
    def along(key):
        @sweep
        def push(link: Row[Links]) -> None:
            key[link].x = (3 * key[link].x + row_id(link)) % 1009

        return push

    store, rng = cpu_store(), np.random.default_rng(0)
    (_, links), graph = web(store, 40, 600), Graph(store)
    x = store[Knots.x].copy()
    for key in [Field(Links, Row[Knots]) for _ in range(4)]:
        store[key] = knots = rng.integers(0, 40, 600)
        graph.call(push := along(key), links)
        for i in push.order(links):
            x[knots[i]] = (3 * x[knots[i]] + i) % 1009
    graph.run()
    assert (store[Knots.x] == x).all()
    assert store._context.storage.rows(table_of(Links)).colour_sorts == colour_tasks._MOST_SORTS


def test_a_query_sees_what_the_sweep_wrote_to_its_rows(device):
    @kernel
    def look(k: Row[Knots]) -> None:
        k.heat = Float32(sum(link.y for link in Links.head.inverse(k)))

    @sweep
    def pass_on(k: Row[Knots]) -> None:
        for link in k.out:
            link.y += k.x
        for link in Links.head.inverse(k):
            k.x = (k.x + link.y) % 1009

    store = eager_store(device)
    knots, _ = web(store)
    x, y, tail, head = (store[f].copy() for f in (Knots.x, Links.y, Links.tail, Links.head))
    for _ in range(2):
        look(knots)
        pass_on(knots)
        for k in pass_on.order(knots):
            y[tail == k] += x[k]
            x[k] = (x[k] + y[head == k].sum()) % 1009
    assert (store[Knots.x] == x).all()


def test_it_prints_in_its_order_and_names_the_row_that_fails(device, capsys):
    @sweep
    def shout(link: Row[Links]) -> None:
        link.tail.x = row_id(link)
        print(row_id(link))

    @sweep
    def insist(link: Row[Links]) -> None:
        link.tail.x = row_id(link)
        assert row_id(link) != 70

    store = eager_store(device)
    _, links = web(store, 2, 90)
    shout(links)
    assert capsys.readouterr().out.split() == list(map(str, shout.order(links)))
    with pytest.raises(KernelError, match="row 70 of Links"):
        insist(links)


def test_empty_sets_and_unset_keys(device):
    store = eager_store(device)
    store.add(Knots, 3)
    links = store.add(Links, 2)
    for attempt in mix, mix.order:
        with pytest.raises(DataError, match=r"Links\.(tail|head)"):
            attempt(links)
    store[Links.tail] = store[Links.head] = 0
    nothing, cells = links.where(links.ids() < 0), store.add(Cells, (0, 3))
    for step, rows in (mix, nothing), (sweep(five_point), cells):
        step(rows)
        assert step.order(rows).tolist() == []
        assert "colours none" in " ".join(step.explain(rows).split())
    assert not store[Knots.x].any()


def test_a_field_that_it_does_not_write_may_be_read_anywhere(device):
    @sweep
    def sample(link: Row[Links]) -> None:
        link.tail.x = 2 * link.tail.x + locate(Cells, Vec2i(0, link.tail.x)).solid

    store = eager_store(device)
    store.add(Cells, (1, 4))
    _, links = web(store, 1, 3)
    store[Cells.solid], store[Knots.x] = [[1, 0, 3, 0]], 0
    sample(links)
    assert store[Knots.x][0] == 7


counter = Global(Int32)


def changes_a_key(link):
    link.head = link.tail


def computes_a_key(link):
    locate(Cells, Vec2i(link.y)).u = 1


def carries_a_key(link):
    knot = link.tail
    while knot.x:
        for other in knot.out:
            knot = other.head
    knot.x = 1


def counts_and_reads(link):
    counter.value += 1
    link.tail.x = counter.value


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (changes_a_key, r"changes Links\.head, which holds keys\n.*link\.head = link\.tail"),
        (computes_a_key, r"writes Cells\.u, .* known only when it runs\n.*locate"),
        (carries_a_key, r"writes Knots\.x, .* known only when it runs\n.*while knot\.x"),
        (counts_and_reads, "races on counter"),
    ],
)
def test_what_a_sweep_refuses_is_not_suggested_to_a_kernel(body, message):
    def racing(link):
        link.head.heat = link.tail.heat
        body(link)

    store = Store("python")
    store.add(Cells, (2, 2))
    _, links = web(store)
    with pytest.raises(EffectError, match=message):
        sweep(body)(links)
    with pytest.raises(EffectError) as caught:
        kernel(racing)(links)
    assert "@sweep" not in str(caught.value)


def test_the_wrong_set_a_second_decorator_and_export_are_refused():
    store = Store()
    knots, links = web(store)
    with pytest.raises(StagingError, match="mix runs over rows of Links, not of Knots"):
        mix(knots)
    with pytest.raises(StagingError, match="@sweep goes on a function"):
        sweep(mix)
    with pytest.raises(DeviceError, match="mix is a sweep, so it cannot be exported"):
        export.Module("m", store).kernel("mix", mix, links)


def test_it_runs_over_the_present_round_of_a_worklist(device):
    store = eager_store(device)
    _, links = web(store)
    front = Worklist(links.where(links.ids() % 2 == 0))

    @kernel
    def choose(link: Row[Links]) -> None:
        if link.tail.x % 3 == 0:
            front.add(link)

    for _ in range(3):
        assert sorted(mix.order(front)) == list(front.ids())
        check(store, front)
        choose(links)
        front.advance()


def test_too_many_accesses_are_refused_before_they_fill_memory():
    @sweep
    def spread(link: Row[Links]) -> None:
        link.y = sum(other.y for other in link.tail.out)

    store = Store("python")
    _, links = web(store, 1, 50_000)
    with pytest.raises(DataError, match="2,500,000,000 accesses"):
        spread(links)


def test_what_only_kernels_may_use_is_refused_by_name():
    store = Store()
    _, links = web(store)
    front = Worklist(links)
    for body in lambda link: front.add(link), lambda _: emit(Links):
        with pytest.raises(
            StagingError, match=r"a sweep cannot add to the worklist front|emit works only"
        ):
            sweep(body)(links)
    with pytest.raises(StagingError, match="front changes from round to round"):
        Graph(store).call(mix, front)
