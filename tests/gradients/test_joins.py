"""Gradients through joins, and through kernels that emit."""

from __future__ import annotations

import numpy as np
import pytest

from relalg import (
    BVH,
    Box2,
    Field,
    Float64,
    Global,
    Graph,
    Int32,
    KernelError,
    Neighbours,
    Query,
    Relation,
    Row,
    Scan,
    SchemaError,
    SpatialHash,
    StagingError,
    Store,
    Tree,
    Vec2d,
    Vec2i,
    argmin,
    dot,
    emit,
    floor,
    gradient,
    join,
    kernel,
    length,
    maximum,
    merge,
    rint,
    sin,
    sqrt,
    stop_gradient,
)
from relalg.gradients.tables import OutputRows
from relalg.runtime.context import context_of
from relalg.typed.globals import register_of
from relalg.typed.relations import table_of
from tests.support.gradient_checks import checked_gradient, least_memory

pytestmark = pytest.mark.slow


class Balls(Relation):
    pos: Field[Balls, Vec2d]
    vel: Field[Balls, Vec2d]
    force: Field[Balls, Vec2d]
    mass: Field[Balls, Float64]
    gap: Field[Balls, Float64]
    toward: Field[Balls, Vec2d]
    touches: Query[Balls, Touches] = Query(lambda t: t.a)


class Probes(Relation):
    pos: Field[Probes, Vec2d]
    gap: Field[Probes, Float64]
    seen: Field[Probes, Float64]
    nearest: Field[Probes, Row[Balls] | None]


class Touches(Relation):
    a: Field[Touches, Row[Balls]]
    b: Field[Touches, Row[Balls]]
    push: Field[Touches, Vec2d]
    spare: Field[Touches, Float64]


class Bonds(Relation, primary_key=("a", "b")):
    a: Field[Bonds, Row[Balls]]
    b: Field[Bonds, Row[Balls]]
    slip: Field[Bonds, Vec2d]
    heat: Field[Bonds, Float64]


class Sparks(Relation):
    value: Field[Sparks, Float64]


class Embers(Relation):
    value: Field[Embers, Float64]


loss, stiffness = Global(Float64), Global(Float64)
SIDE, DT = 4, 0.05
STATE = [Balls.pos, Balls.vel]


def add_balls(store, count=24):
    random, balls = np.random.default_rng(0), store.add(Balls, count)
    store[Balls.pos] = random.uniform(0, SIDE, (count, 2))
    store[Balls.vel], store[Balls.mass] = (
        random.normal(size=(count, 2)),
        random.uniform(1, 2, count),
    )
    store[stiffness] = 3.0
    return balls


def cell(ball: Row[Balls]) -> Vec2i:
    return floor(ball.pos).astype(Int32)


def around(ball: Row[Balls]) -> tuple[Vec2i, Vec2i]:
    return cell(ball) - 1, cell(ball) + 1


def box(ball: Row[Balls]) -> Box2[Float64]:
    return Box2.around(ball.pos, margin=0.5)


INDEXES = {
    "hash": (SpatialHash(cell), SpatialHash(around)),
    "tree": (BVH(box),) * 2,
    "scan": (Scan(box), BVH(box)),
}


def push(r):
    return stiffness.value * (1 - dot(r, r)) ** 2 * r


@join
def repel(a: Row[Balls], b: Row[Balls]) -> None:
    r = a.pos - b.pos
    if dot(r, r) < 1:
        f = a.mass * b.mass * push(r)
        a.force += f
        b.force -= f


@kernel
def move(ball: Row[Balls]) -> None:
    ball.vel += DT * ball.force / ball.mass
    ball.pos += DT * ball.vel
    ball.force = Vec2d(0)


@kernel
def measure(ball: Row[Balls]) -> None:
    loss.value += sin(ball.pos[0]) * ball.vel[1]


def stepping(store, balls, *steps, turns=12):
    graph = Graph(store)
    with graph.repeat(turns):
        for step in steps:
            graph.call(*step)
        graph.call(move, balls)
    graph.call(measure, balls)
    return graph


def repelling(how):
    def scene(store):
        balls = add_balls(store)
        return stepping(store, balls, (how, balls, balls))

    return scene


@pytest.mark.parametrize("index", [None, *INDEXES])
def test_a_self_join_that_reduces(device, index):
    scene = repelling(repel.using(*INDEXES[index]) if index else repel)
    share = 0.6 if index == "tree" else None
    checked_gradient(device, scene, loss, [*STATE, Balls.mass, stiffness], STATE, share=share)


def test_a_join_agrees_with_the_formula_and_takes_its_arguments(device):
    @join
    def overlap(p: Row[Probes], b: Row[Balls], power: float, first: Row[Balls]) -> None:
        r = p.pos - b.pos
        loss.value += power * first.mass * dot(r, r) + stop_gradient(b.mass)

    store = Store(device=device)
    balls, probes = add_balls(store), store.add(Probes, 3)
    store[Probes.pos] = at = np.array([[0.0, 1], [2, 3], [1, 1]])
    some = balls.where(np.arange(24) % 3 == 0)
    wrt = [Probes.pos, Balls.pos, Balls.mass]
    d = gradient(store, lambda: overlap(probes, some, 1.5, balls[1]), loss, wrt)
    d.run()
    r, mass = at[:, None] - store[Balls.pos], store[Balls.mass][1]
    r[:, np.arange(24) % 3 != 0] = 0
    np.testing.assert_allclose(store[d[Probes.pos]], 3 * mass * r.sum(axis=1))
    np.testing.assert_allclose(store[d[Balls.pos]], -3 * mass * r.sum(axis=0))
    np.testing.assert_allclose(store[d[Balls.mass]], 1.5 * (r * r).sum() * (np.arange(24) == 1))


def test_a_periodic_join(device):
    @join
    def wrapped(a: Row[Balls], b: Row[Balls]) -> None:
        r = a.pos - b.pos
        r -= SIDE * rint(r / SIDE)
        if dot(r, r) < 1:
            a.force += b.mass * push(r)
            b.force -= push(r)

    indexes = SpatialHash(cell, period=SIDE), SpatialHash(around, period=SIDE)
    checked_gradient(device, repelling(wrapped.using(*indexes)), loss, [Balls.pos, Balls.mass])


def test_a_join_that_takes_maxima_and_products(device):
    @join
    def crowd(a: Row[Balls], b: Row[Balls]) -> None:
        r = a.pos - b.pos
        if a != b and dot(r, r) < 1:
            a.gap = maximum(a.gap, r[0] * b.vel[1] + r[1] * a.vel[0])
            b.mass *= 1 + dot(r, r)

    @kernel
    def total(ball: Row[Balls]) -> None:
        loss.value += ball.gap * ball.mass

    def scene(store):
        balls, graph = add_balls(store), Graph(store)
        graph.call(crowd.using(*INDEXES["hash"]), balls, balls)
        graph.call(total, balls)
        return graph

    checked_gradient(device, scene, loss, [*STATE, Balls.mass])


@join
def touch(a: Row[Balls], b: Row[Balls]) -> None:
    r = a.pos - b.pos
    if a != b and dot(r, r) < 1:
        t = emit(Touches)
        t.a, t.b, t.push = a, b, push(r)


@kernel
def weigh(t: Row[Touches]) -> None:
    t.push *= t.a.mass * t.b.mass + t.spare
    t.spare = t.push[0]


@kernel
def act(t: Row[Touches]) -> None:
    t.a.force += t.push
    t.b.force -= t.push


def touching(store):
    balls, touches = add_balls(store), store.add(Touches)
    search = touch.using(*INDEXES["hash"]), balls, balls
    return stepping(store, balls, search, (weigh, touches), (act, touches))


@pytest.mark.parametrize("share", [None, 0.1])
def test_contacts_that_are_made_at_every_step(device, share):
    wrt, left = [*STATE, Balls.mass, stiffness], [Touches.a, Touches.push, Touches.spare]
    store, d = checked_gradient(device, touching, loss, wrt, STATE + left, share=share)
    other = Store()
    direct = gradient(other, repelling(repel)(other), loss, wrt)
    for again in range(2 if share is None else 1):
        if again:
            d.run()
        direct.run()
        for x in wrt:
            np.testing.assert_allclose(store[d[x]], other[direct[x]], rtol=1e-9, atol=1e-12)


def test_a_query_into_an_output_that_is_made_only_at_times(device):
    turn = Global(Int32)

    @kernel
    def gather(ball: Row[Balls]) -> None:
        for t in ball.touches:
            ball.force += t.push * t.b.mass

    def count():
        turn.value += 1

    def scene(store):
        balls, touches, graph = add_balls(store), store.add(Touches), Graph(store)
        with graph.loop_while(lambda: turn.value < 11, 20):
            with graph.when(lambda: turn.value % 4 == 0):
                graph.call(touch, balls, balls)
            graph.call(weigh, touches)
            graph.call(gather, balls)
            graph.call(move, balls)
            graph.scalar(count)
        graph.call(measure, balls)
        store[Balls.mass] = store[Balls.mass] / 2
        return graph

    _, d = checked_gradient(device, scene, loss, [*STATE, Balls.mass], [Touches.b, Touches.push])
    assert "the rows of Touches" in d.explain()


@join
def rub(a: Row[Balls], b: Row[Balls]) -> None:
    r = a.pos - b.pos
    if a != b and dot(r, r) < 1:
        bond, is_new = merge(Bonds)
        bond.slip = 0.1 * r if is_new else sin(bond.slip) + DT * (a.vel - b.vel)
        f = push(r) - bond.slip
        a.force += f
        b.force -= f


@rub.keep_if
def lingers(bond: Row[Bonds]) -> bool:
    r = bond.a.pos - bond.b.pos
    bond.slip *= 1 / dot(r, r)
    return dot(r, r) < 1.5


@kernel
def warm(bond: Row[Bonds]) -> None:
    bond.heat = 0.9 * bond.heat + dot(bond.slip, bond.slip)


@kernel
def feel(bond: Row[Bonds]) -> None:
    loss.value += bond.heat * bond.a.mass


def rubbing(store):
    balls, bonds = add_balls(store), store.add(Bonds)
    graph = stepping(store, balls, (rub.using(*INDEXES["tree"]), balls, balls), (warm, bonds))
    graph.call(feel, bonds)
    return graph


@pytest.mark.parametrize("share", [None, 0.1])
def test_state_that_persists_in_pairs(device, share):
    left = [Bonds.a, Bonds.b, Bonds.slip, Bonds.heat]
    checked_gradient(device, rubbing, loss, [*STATE, stiffness], STATE + left, share=share)


def test_check_leaves_the_rows_as_they_were():
    store = Store()
    graph = rubbing(store)
    graph.run()
    before = [store[x] for x in (Bonds.b, Bonds.slip, Balls.pos)]
    gradient(store, graph, loss, [stiffness]).check()
    for x, old in zip((Bonds.b, Bonds.slip, Balls.pos), before, strict=True):
        np.testing.assert_array_equal(store[x], old)


@kernel
def glow(spark: Row[Sparks]) -> None:
    loss.value += spark.value**2


def test_a_pair_that_emits_many_rows_into_two_tables(device, capsys):
    @join
    def strike(a: Row[Balls], b: Row[Balls]) -> None:
        r = a.pos - b.pos
        if a != b and dot(r, r) < 1:
            for k in range(Int32(4 * dot(r, r))):
                spark = emit(Sparks)
                spark.value = k + r[0]
                spark.value *= a.mass
            emit(Embers).value = r[1]
            print("struck")

    @kernel
    def fade(ember: Row[Embers]) -> None:
        loss.value += sin(ember.value)

    def scene(store):
        balls, sparks, embers = add_balls(store), store.add(Sparks), store.add(Embers)
        return stepping(store, balls, (strike, balls, balls), (glow, sparks), (fade, embers))

    checked_gradient(device, scene, loss, [*STATE, Balls.mass], [Sparks.value, Embers.value])
    store, counts = Store(device=device), []
    graph = scene(store)
    d = gradient(store, graph, loss, STATE, memory=least_memory(store, graph, loss, STATE))
    other = Store(device=device)
    for each in d, scene(other):
        capsys.readouterr()
        each.run()
        counts.append(capsys.readouterr().out.count("struck"))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("emits", [False, True])
def test_an_argmin_and_its_winner(device, emits):
    @join
    def look(p: Row[Probes], b: Row[Balls]) -> None:
        for shift in (0.0, 0.3):
            r = p.pos + shift - b.pos
            with argmin(Probes.gap, p, sqrt(dot(r, r))):
                p.nearest = b
                if b.mass > 1.3:
                    p.seen = b.mass * r[0]
        loss.value += 0.01 * dot(p.pos, b.vel)
        if emits and b.mass > 1.8:
            emit(Sparks).value = p.pos[0] * b.mass

    @kernel
    def report(p: Row[Probes]) -> None:
        loss.value += p.gap**2 * p.seen
        p.gap += 0.1

    def scene(store):
        balls, probes, sparks = add_balls(store), store.add(Probes, 9), store.add(Sparks)
        store[Probes.pos] = np.random.default_rng(2).uniform(-1, SIDE, (9, 2))
        store[Probes.gap], store[Probes.seen] = 0.35, 0.7
        return stepping(store, balls, (look, probes, balls), (report, probes), (glow, sparks))

    wrt = [*STATE, Balls.mass, Probes.pos, Probes.gap, Probes.seen]
    checked_gradient(device, scene, loss, wrt, [Probes.nearest, Probes.gap], share=0.3)


def test_an_argmin_of_a_self_join(device):
    @join
    def closest(a: Row[Balls], b: Row[Balls]) -> None:
        r = a.pos - b.pos
        if a != b and dot(r, r) < 1:
            with argmin(Balls.gap, a, dot(r, r)):
                a.toward = -r * b.mass
            with argmin(Balls.gap, b, dot(r, r)):
                b.toward = r * a.mass

    @kernel
    def follow(ball: Row[Balls]) -> None:
        ball.force += ball.gap * ball.toward
        ball.gap = Float64(2)

    def scene(store):
        balls = add_balls(store)
        search = closest.using(*INDEXES["hash"]), balls, balls
        return stepping(store, balls, search, (follow, balls))

    checked_gradient(device, scene, loss, [*STATE, Balls.mass], [Balls.toward])


def test_each_row_that_a_kernel_emits_keeps_its_place(device):
    @kernel
    def square(ball: Row[Balls]) -> None:
        emit(Sparks).value = ball.mass

    store = Store(device=device)
    balls, sparks = store.add(Balls, 3), store.add(Sparks)
    store[Balls.mass] = [1, 2, 3]

    def run():
        square(balls)
        glow(sparks)

    d = gradient(store, run, loss, [Balls.mass])
    d.run()
    assert store[d[Balls.mass]].tolist() == [2, 4, 6]
    assert store[Sparks.value].tolist() == [1, 2, 3]


@pytest.mark.parametrize("share", [None, 0.1])
def test_kernels_that_emit_from_each_other(device, share):
    @kernel
    def shed(ball: Row[Balls], rate: float) -> None:
        ball.mass = ball.mass + 0.1 * sin(ball.mass)
        for k in range(Int32(ball.pos[0])):
            emit(Embers).value = rate * ball.mass * ball.vel[1] + k
        ball.force += ball.mass * ball.pos

    @kernel
    def split(ember: Row[Embers]) -> None:
        if ember.value > 0.5:
            first, second = emit(Sparks), emit(Sparks)
            first.value = sin(ember.value)
            second.value = first.value * ember.value

    def scene(store):
        balls, sparks, embers = add_balls(store), store.add(Sparks), store.add(Embers)
        some = balls.where(np.arange(24) % 5 > 0)
        return stepping(store, balls, (shed, some, 0.5), (split, embers), (glow, sparks))

    left = [Sparks.value, Embers.value, Balls.mass]
    checked_gradient(device, scene, loss, [*STATE, Balls.mass], left, share=share)


@pytest.mark.parametrize("table", [Bonds, Touches])
def test_pairs_that_a_recomputed_step_finds_otherwise(monkeypatch, table):
    """As on a GPU, where sums round differently. These pairs come and go with no effect."""
    reach, value = Global(Float64), Bonds.heat if table is Bonds else Touches.spare

    @join
    def meet(a: Row[Balls], b: Row[Balls]) -> None:
        r = a.pos - b.pos
        if dot(r, r) < reach.value:
            pair = merge(Bonds)[0] if table is Bonds else emit(Touches)
            pair.a, pair.b = a, b
            value[pair] = (value[pair] + r[0]) * maximum(1 - dot(r, r), 0)

    @kernel
    def pull(pair) -> None:
        pair.a.force += Vec2d(value[pair])

    def by_position(*, is_disturbed):
        store = Store()
        balls, pairs = add_balls(store), store.add(table)
        graph = stepping(store, balls, (pull, pairs), (meet, balls, balls), turns=50)
        store[reach] = 2.0
        memory = least_memory(store, graph, loss, [Balls.pos])
        d, spend = (
            gradient(store, graph, loss, [Balls.pos], memory=memory),
            OutputRows.spend_shadows,
        )

        def disturbed(rows):
            context_of(store).storage.register(register_of(reach)).data.view(float)[0] *= 1.01
            spend(rows)

        assert "checkpoints" in d.explain()
        if is_disturbed:
            monkeypatch.setattr(OutputRows, "spend_shadows", disturbed)
        d.run()
        return store[d[Balls.pos]]

    expected = by_position(is_disturbed=False)
    if table is Bonds:
        np.testing.assert_allclose(by_position(is_disturbed=True), expected, rtol=1e-10)
    else:
        with pytest.raises(KernelError, match="other rows of Touches"):
            by_position(is_disturbed=True)


def test_a_kernel_that_searches_and_emits(device):
    def scene(store):
        balls, probes, sparks = add_balls(store), store.add(Probes, 5), store.add(Sparks)
        store[Probes.pos] = np.random.default_rng(2).uniform(0, SIDE, (5, 2))
        tree, near = Tree(balls, box), Neighbours(balls, lambda b: b.pos, 1.0)

        @kernel
        def sense(p: Row[Probes]) -> None:
            ball, distance = tree.nearest(p.pos, lambda b: length(b.pos - p.pos))
            if ball is not None:
                emit(Sparks).value = distance * ball.mass
            for other, r in near.around(p.pos):
                emit(Sparks).value = other.mass * r[0]

        return stepping(store, balls, (sense, probes), (glow, sparks), turns=4)

    checked_gradient(device, scene, loss, [Balls.pos, Probes.pos])


def test_a_large_table_that_follows_its_hash():
    def by_position(share):
        store = Store(threads=2)
        balls = add_balls(store, 40_000)
        store[Balls.pos] = 40 * store[Balls.pos]
        graph = stepping(store, balls, (repel.using(*INDEXES["hash"]), balls, balls), turns=30)
        memory = share and share * least_memory(store, graph, loss, STATE)
        d = gradient(store, graph, loss, STATE, memory=memory)
        d.run()
        assert context_of(store).storage.rows(table_of(Balls)).order is not None
        return store[Balls.pos], store[d[Balls.pos]]

    (pos, slope), (pos_again, slope_again) = by_position(None), by_position(2)
    np.testing.assert_array_equal(pos, pos_again)
    np.testing.assert_allclose(slope, slope_again, rtol=1e-7, atol=1e-9)


def test_descent_in_a_graph_and_a_checkpoint_after_it(tmp_path):
    def descent(*, in_graph):
        store = Store()
        d = gradient(store, rubbing(store), loss, [stiffness])
        slope, outer = d[stiffness], Graph(store)

        def descend():
            stiffness.value -= 0.01 * slope.value

        with outer.repeat(3 if in_graph else 0):
            outer.call(d)
            outer.scalar(descend)
        outer.run()
        for _ in range(0 if in_graph else 3):
            d.run()
            store[stiffness] = store[stiffness] - 0.01 * store[slope]
        store.save(tmp_path / str(in_graph))
        return store[stiffness]

    assert 3 != descent(in_graph=True) == pytest.approx(descent(in_graph=False), rel=1e-9)


def test_refusals():
    store = Store()
    graph = rubbing(store)
    with pytest.raises(SchemaError, match=r"(?s)replaces the rows of Bonds.*test_joins\.py"):
        gradient(store, graph, loss, [Bonds.slip])

    @join
    def both(a: Row[Balls], b: Row[Balls]) -> None:
        bond, _ = merge(Bonds)
        for row in a, b:
            with argmin(Balls.gap, row, bond.heat):
                pass

    balls = store.all(Balls)
    with pytest.raises(StagingError, match=r"bond\.heat"):
        gradient(store, lambda: both(balls, balls), loss, [Balls.pos])
