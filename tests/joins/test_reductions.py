"""Joins that reduce into their rows, through keys and into globals."""

from __future__ import annotations

import numpy as np
import pytest
from support.devices import EACH_WIDTH, cpu_store, eager_store
from support.joins import (
    USUAL,
    Ball,
    Balls,
    Others,
    add_balls,
    brute_force,
    on_cpu,
    renumber,
    touching,
    using,
    world,
)

from relalg import (
    Bool,
    DataError,
    Field,
    Float32,
    Global,
    Int8,
    Int32,
    Relation,
    Row,
    UInt32,
    Vec3f,
    join,
    maximum,
    minimum,
    row_id,
    sin,
)

same = np.testing.assert_array_equal
force, lowest = Field(Balls, Vec3f), Field(Balls, Int32)
pairs, widest, drift = Global(Int32, 5), Global(Float32, -np.inf), Global(Vec3f)


@join
def push(a: Row[Balls], b: Row[Balls]):
    if touching(a, b):
        step = b.pos - a.pos
        force[a] -= step
        force[b] += 2 * step
        a.count += 1
        b.count += 100
        lowest[b] = minimum(lowest[b], row_id(a))
        pairs.value += 1
        drift.value += step
        widest.value = maximum(widest.value, -1 - a.radius)


def check_push(store, way, left, right):
    store[force], store[Balls.count], store[lowest], store[pairs], store[drift] = 1, 7, 9, 5, 0
    way(left, right)
    a, b = np.array(brute_force(store, left, right)).T
    pos, count = store[Balls.pos], len(store.all(Balls))
    steps, forces, lows = pos[b] - pos[a], np.ones((count, 3)), np.full(count, 9)
    np.add.at(forces, a, -steps)
    np.add.at(forces, b, 2 * steps)
    np.minimum.at(lows, b, a)
    same(store[force], forces)
    same(store[lowest], lows)
    same(store[Balls.count], 7 + np.bincount(a, None, count) + 100 * np.bincount(b, None, count))
    same(store[drift], steps.sum(axis=0))
    assert store[pairs] == 5 + len(a)
    assert store[widest] == -1 - store[Balls.radius][a].min()


@pytest.mark.long
@pytest.mark.parametrize("traversal", ["scan", "box3", "huge"])
def test_each_pair_counts_once(device, traversal):
    store, balls = world(device, 20 if device == "python" else 400)
    check_push(store, using(push, traversal), balls, balls)


@on_cpu
@pytest.mark.parametrize("traversal", ["scan", "tree-scan", "point-range3"])
def test_subsets_of_a_renumbered_table(device, traversal):
    store, balls = world(device, 300)
    renumber(store, Balls)
    few, many = balls.where(balls.ids() % 5 == 0), balls.where(balls.ids() % 7 > 0)
    for left, right in (few, many), (many, few):
        check_push(store, using(push, traversal), left, right)


def test_products_bits_flags_and_narrow_integers(device):
    product, bits, flag, small = (Field(Others, kind) for kind in (Float32, UInt32, Bool, Int8))

    @join
    def mix(ball, other):
        if touching(ball, other):
            product[other] *= -2
            bits[other] ^= UInt32(1) << UInt32(row_id(ball))
            flag[other] |= ball.radius > 0
            small[other] += 100

    store, balls = world(device, 25)
    others = add_balls(store, Others, 20, np.random.default_rng(1))
    store[product] = 3
    mix(balls, others)  # the larger side drives a scan, so these take both ways
    few = balls.where(balls.ids() < 9)
    mix(few, others)
    a, b = np.array(brute_force(store, balls, others) + brute_force(store, few, others)).T
    counts = np.bincount(b, None, 20)
    same(store[product], 3 * (-2.0) ** counts)
    same(store[bits], np.bincount(b, (a >= 9) << a, 20))
    same(store[flag], np.bincount(b, store[Balls.radius][a], 20) > 0)
    same(store[small], (100 * counts).astype(np.int8))


class Bodies(Relation):
    hits: Field[Bodies, Int32]
    weight: Field[Bodies, Int32]


class Parts(Ball):
    body: Field[Parts, Row[Bodies] | None]
    owner: Field[Parts, Row[Bodies]]


def parts_world(device, count):
    store, rng = eager_store(device), np.random.default_rng(2)
    store.add(Bodies, 6)
    parts = add_balls(store, Parts, count, rng)
    store[Parts.body], store[Bodies.weight] = rng.integers(-1, 6, count), np.arange(6)
    return store, parts


@pytest.mark.long
def test_reads_and_reductions_through_nullable_keys(device):
    @join
    def collide(a, b):
        if a.body is None or b.body is None:
            return
        if a.body != b.body and a.body.weight != 0 and touching(a, b):
            a.body.hits += 60 // a.body.weight + b.body.weight
            b.body.hits += 1

    store, parts = parts_world(device, 25)
    for step in range(3):
        store[Bodies.hits] = 0
        if step == 1:
            renumber(store, Bodies)
        if step == 2:
            store[Bodies.weight] = np.arange(6)[::-1]
        using(collide, "ranges3")(parts, parts)
        hits, weight = np.zeros(6, int), store[Bodies.weight]
        for a, b in store[Parts.body][brute_force(store, parts, parts)]:
            if min(a, b) >= 0 and a != b and weight[a]:
                hits[[a, b]] += 60 // weight[a] + weight[b], 1
        assert store[Bodies.hits].tolist() == hits.tolist() != [0] * 6


@join
def blame(a, b):
    pairs.value += 1
    b.owner.hits += 1


def test_an_unset_key_is_refused_before_anything_changes(device):
    store, parts = parts_world(device, 5)
    with pytest.raises(DataError, match=r"Parts\.owner"):
        blame(parts, parts)
    assert (store[pairs], store[Bodies.hits].sum()) == (5, 0)


@on_cpu
@pytest.mark.parametrize("traversal", USUAL)
def test_sums_have_the_same_bits_on_every_run(device, traversal):
    total = Global(Float32)

    @join
    def rough(a, b):
        if touching(a, b):
            wave = sin(a.pos * 1e3 + b.pos * 77) * 10.0 ** (row_id(a) % 5)
            force[a] += wave
            force[b] -= wave
            total.value += wave.x

    def run():
        store = cpu_store(threads=4)
        balls = add_balls(store, Balls, 1500, np.random.default_rng(0))
        store[Balls.pos] = store[Balls.pos] / 2
        using(rough, traversal)(balls, balls)
        assert store[total] != 0
        return store[force].tobytes(), store[total]

    assert len({run() for _ in range(8)}) == 1


@pytest.mark.parametrize("width", EACH_WIDTH)
def test_every_vector_width(width):
    store, balls = world(width, 500)
    check_push(store, using(push, "ranges3"), balls, balls)


def test_a_long_sum_into_a_global_is_accurate(device):
    total = Global(Float32)

    @join
    def add(a, b):
        total.value += 1 / 255

    count = 30 if device == "python" else 1000
    store, balls = world(device, count)
    add(balls, balls | balls)
    assert store[total] == pytest.approx(count**2 / 255, rel=2e-6)
