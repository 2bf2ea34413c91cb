"""An index is redone when something that it read has changed, and only then."""

from __future__ import annotations

import numpy as np
import pytest
from support.joins import (
    TREE,
    UNIT,
    USUAL,
    WIDTH,
    Balls,
    Found,
    Others,
    Touches,
    add_balls,
    box,
    brute_force,
    check_find,
    find,
    on_cpu,
    renumber,
    rows_of,
    touching,
    using,
    world,
)

from relalg import (
    BVH,
    Box3,
    DataError,
    Field,
    Float32,
    Global,
    Graph,
    Int32,
    RelalgError,
    Row,
    SpatialHash,
    Vec3f,
    emit,
    floor,
    join,
    kernel,
    row_id,
)

spare = Field(Balls, Vec3f)
INDEXED = USUAL[1:]


@kernel
def fold(ball):
    """It brings far balls together, so that a stale index would miss pairs."""
    ball.pos = Vec3f(abs(ball.pos.y), ball.pos.z, ball.pos.x - UNIT)


@join
def shove(a, b):
    if row_id(a) % 2 == 0 and row_id(b) == 0:
        a.pos += Vec3f(3, -4, 2) * UNIT


def launches(store, run):
    """What ran under an index's name."""
    store.profile(reset=True)
    run()
    return {name for name in store.profile() if name.startswith(("BVH", "SpatialHash"))}


def change(store, how, folder):
    balls, other = store.all(Balls), np.roll(store[Balls.pos], 1, axis=0)
    store[spare], graph = other, Graph(store)
    match how:
        case "kernel":
            fold(balls)
        case "subset":
            fold(balls.where(balls.ids() % 2 == 0))
        case "join":
            shove(balls, balls | balls)
        case "load":
            store[Balls.pos] = other
        case "swap":
            store.swap(spare, Balls.pos)
        case "copy":
            store.copy(spare, Balls.pos)
        case "loan" | "storage loan":
            with store.borrow(Balls.pos, order="host" if how == "loan" else "storage") as lent:
                lent[::2] *= -1
        case "graph":
            graph.call(fold, balls)
        case "graph swap":
            with graph.repeat(3):
                graph.swap(spare, Balls.pos)
        case "graph copy":
            graph.call(store.copy, spare, Balls.pos)
        case "graph fill":
            graph.call(store.__setitem__, Balls.pos, store[Balls.pos][0])
        case "checkpoint":
            store.load(folder / "saved")
    graph.run()


CHANGES = ["kernel", "subset", "join", "load", "swap", "copy", "loan", "storage loan"]
CHANGES += ["graph", "graph swap", "graph copy", "graph fill", "checkpoint"]


@pytest.mark.parametrize("traversal", USUAL)
@pytest.mark.devices("cpu", "wgpu", "cuda")
def test_every_way_of_changing_a_field_is_noticed(device, traversal, tmp_path):
    store, balls = world(device, 50, Found)
    store.save(tmp_path / "saved")
    way = using(find, traversal)
    before = check_find(store, way, balls, balls)
    for how in CHANGES:
        change(store, how, tmp_path)
        after = check_find(store, way, balls, balls)
        assert after != before, how
        before = after


@pytest.mark.long
@pytest.mark.parametrize("traversal", USUAL)
def test_launches_prepared_before_the_index_are_noticed_too(device, traversal):
    store, balls = world(device, 16, Found)
    graph = Graph(store)
    graph.call(fold, balls)
    for move in (lambda: fold(balls), graph.run) * 2:
        move()
    for move in (graph.run, lambda: fold(balls)):
        check_find(store, using(find, traversal), balls, balls)
        move()
    check_find(store, using(find, traversal), balls, balls)


@pytest.mark.parametrize("order", ["host", "storage"])
@pytest.mark.parametrize("traversal", USUAL)
@on_cpu
def test_a_join_during_a_loan_is_right_or_refused(device, traversal, order):
    store, balls = world(device, 30, Found)
    way = using(find, traversal)
    way(balls, balls)
    with store.borrow(Balls.pos, order=order) as lent:
        try:
            way(balls, balls)
            lent[:] = 0
            way(balls, balls)
        except RelalgError as error:
            assert "Balls.pos" in str(error)  # noqa: PT017
        else:
            assert len(store.all(Found)) == 30 * 31 // 2
    check_find(store, way, balls, balls)


@pytest.mark.long
@pytest.mark.parametrize("traversal", INDEXED)
def test_an_index_rests_while_its_fields_do(device, traversal):
    @kernel
    def tick(ball):
        ball.count += Int32(ball.pos.x)

    @join
    def count(a, b):
        if touching(a, b):
            a.count += 1

    store, balls = world(device, 16, Found)
    way = using(find, traversal)
    assert launches(store, lambda: way(balls, balls))
    tick(balls)
    store[spare] = store[Balls.pos]
    assert not launches(store, lambda: way(balls, balls))
    if device == "cpu":
        assert not launches(store, lambda: using(count, traversal)(balls, balls))
    assert not launches(store, lambda: way(balls, balls))
    fold(balls)
    assert launches(store, lambda: check_find(store, way, balls, balls))


@on_cpu
def test_a_still_side_rests_while_the_other_moves(device):
    def ground(other):
        return box(other)

    store, balls = world(device, 30, Found)
    others = add_balls(store, Others, 100, np.random.default_rng(1))
    way = find.using(TREE, BVH(ground))
    way(balls, others)
    fold(balls)
    ran = launches(store, lambda: check_find(store, way, balls, others))
    assert {name.partition(":")[0] for name in ran} == {"BVH(box)"}


@pytest.mark.long
@pytest.mark.devices("cpu", "wgpu", "cuda")
def test_a_tree_is_refitted_for_small_motion_and_rebuilt_for_large(device):
    store, balls = world(device, 1000, Found)
    way, rng = using(find, "box3"), np.random.default_rng(0)

    def steps(pos):
        store[Balls.pos] = pos
        ran = launches(store, lambda: check_find(store, way, balls, balls))
        return {name.partition(": ")[2] for name in ran} & {"build", "refit"}

    pos = store[Balls.pos]
    assert steps(pos) == {"build", "refit"}
    assert steps(pos + rng.integers(0, 2, pos.shape) * UNIT) == {"refit"}
    assert steps(pos * 2 + 64) == {"refit"}
    assert steps(rng.permutation(pos)) == {"build", "refit"}


@pytest.mark.long
@pytest.mark.parametrize("kind", ["tree", "hash"])
def test_a_global_that_an_index_reads(device, kind):
    reach = Global(Float32, 0)

    @kernel
    def widen(ball):
        reach.value += UNIT

    def cells(ball):
        ends = ball.pos - reach.value, ball.pos + reach.value
        return tuple(floor(end / WIDTH).astype(Int32) for end in ends)

    tree = BVH(lambda ball: Box3.around(ball.pos, margin=reach.value))
    index = tree if kind == "tree" else SpatialHash(cells)
    store, balls = world(device, 20, Found)
    way, three = find.using(index, index), balls.where(balls.ids() < 3)
    for grow in (lambda: widen(three), lambda: store.__setitem__(reach, 3 * UNIT)):
        store[reach] = 0
        way(balls, balls)
        assert len(store.all(Found)) < len(brute_force(store, balls, balls))
        grow()
        check_find(store, way, balls, balls)
        assert not launches(store, lambda: way(balls, balls))


@on_cpu
def test_rebinding_a_name_that_an_index_or_a_body_read(device):
    margin, label = 0, 1

    @join
    def labelled(a, b):
        if touching(a, b):
            emit(Found).a = label

    tree = BVH(lambda ball: Box3.around(ball.pos, margin=margin))
    store, balls = world(device, 40, Found)
    way, count = labelled.using(tree, tree), len(brute_force(store, balls, balls))
    way(balls, balls)
    assert len(store.all(Found)) < count
    margin = 3 * UNIT
    way(balls, balls)
    assert store[Found.a].tolist() == [1] * count
    label = 2
    way(balls, balls)
    assert store[Found.a].tolist() == [2] * count


@pytest.mark.slow
@pytest.mark.long
def test_an_index_over_keys_and_queries_of_a_changing_output(device):
    @join
    def link(a: Row[Balls], b: Row[Balls], step: int):
        if row_id(b) == (row_id(a) + step) % 12:
            row = emit(Touches)
            row.a, row.b = a, b

    def reached(ball):
        volume = Box3.around(ball.pos)
        for t in ball.firsts:
            volume = volume.union(Box3.around(t.b.pos))
        return volume

    def span(t):
        return Box3.around(t.a.pos, t.b.pos)

    @join
    def cross(ball, t):
        if reached(ball).overlaps(span(t)):
            row = emit(Found)
            row.a, row.b = row_id(ball), row_id(t)

    store, balls = world(device, 12, Found, Touches)
    way = cross.using(BVH(reached), BVH(span))
    for turn, step in enumerate((1, 5, 5, 2)):
        if turn == 2:
            fold(balls)
        else:
            link(balls, balls | balls, step)
        way(balls, store.all(Touches))
        ends = store[Balls.pos], np.roll(store[Balls.pos], -step, axis=0)
        lo, hi = np.minimum(*ends), np.maximum(*ends)
        meet = ((lo[:, None] <= hi) & (lo <= hi[:, None])).all(axis=2)
        assert rows_of(store, Found.a, Found.b) == list(zip(*np.nonzero(meet), strict=True))


@on_cpu
@pytest.mark.parametrize("traversal", USUAL)
def test_renumbering_between_calls(device, traversal):
    store, balls = world(device, 70, Found)
    for seed in range(3):
        check_find(store, using(find, traversal), balls, balls)
        renumber(store, Balls, seed)
        check_find(store, using(find, traversal), balls, balls)
        fold(balls)


@on_cpu
def test_an_index_recovers_from_its_own_error(device):
    store, balls = world(device, 30, Found)
    way, radii = using(find, "ranges3"), store[Balls.radius]
    check_find(store, way, balls, balls)
    store[Balls.radius] = 100
    for _ in range(2):
        with pytest.raises(DataError, match="cells"):
            way(balls, balls)
    store[Balls.radius] = radii[::-1]
    check_find(store, way, balls, balls)


@pytest.mark.long
@pytest.mark.parametrize("traversal", USUAL)
def test_joins_in_a_graph_compute_what_they_do_one_by_one(device, traversal):
    total, turns = Global(Int32), Global(Int32)

    @kernel
    def tally(row):
        total.value += row.a + row.b * turns.value

    def advance():
        turns.value += 1

    (store, balls), (plain, others) = (world(device, 12, Found) for _ in range(2))
    graph = Graph(store)
    with graph.repeat(2):
        graph.call(fold, balls)
        graph.scalar(advance)
        with graph.when(lambda: turns.value != 3):
            graph.call(using(find, traversal), balls, balls)
        graph.call(tally, store.all(Found))
    assert len(store.all(Found)) == 0
    graph.run()
    graph.run()
    expected = 0
    for turn in range(1, 5):
        fold(others)
        pairs = brute_force(plain, others, others) if turn != 3 else pairs  # noqa: F821
        expected += sum(a + b * turn for a, b in pairs)
    assert store[total] == expected
    assert rows_of(store, Found.a, Found.b) == pairs
    assert "find" in graph.draw()
