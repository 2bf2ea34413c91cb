"""A sweep may search, and loop over a set, if those read only fields that it does not write."""

from __future__ import annotations

import numpy as np
import pytest
from support.devices import COMPILED, eager_store

from relalg import (
    EffectError,
    Field,
    Graph,
    Int32,
    Neighbours,
    Relation,
    Row,
    Sphere,
    Store,
    Tree,
    Vec3f,
    Worklist,
    length,
    sweep,
)

COUNT, RADIUS = 40, 0.5


class Knots(Relation):
    pos: Field[Knots, Vec3f]
    mass: Field[Knots, Int32]
    x: Field[Knots, Int32]
    to: Field[Knots, Row[Knots]]


def scatter(store, count=COUNT):
    rng, knots = np.random.default_rng(0), store.add(Knots, count)
    store[Knots.pos] = rng.random((count, 3))
    store[Knots.mass], store[Knots.x] = rng.integers(0, 100, (2, count))
    return knots


def searches(knots):
    """Ways to go through the knots near one, or at least those."""
    near, tree = Neighbours(knots, lambda k: k.pos, RADIUS), Tree(knots, lambda k: Sphere(k.pos, 0))
    return {
        "set": lambda k: knots,
        "neighbours": lambda k: (b for b, _ in near.around(k.pos)),
        "tree": lambda k: tree.overlapping(Sphere(k.pos, RADIUS)),
    }


@pytest.mark.parametrize(
    "way", ["neighbours", *(pytest.param(x, marks=pytest.mark.slow) for x in ("set", "tree"))]
)
def test_it_writes_between_and_within_searches(device, way):
    store, rng = eager_store(device), np.random.default_rng(1)
    knots = scatter(store)
    found, tree = searches(knots)[way], Tree(knots, lambda k: Sphere(k.pos, 0))

    @sweep
    def step(k: Row[Knots]) -> None:
        k.to.x = (3 * k.to.x + k.x) % 1009
        k.x += sum(Int32(b.mass > k.to.x % 100) for b in found(k) if length(b.pos - k.pos) < RADIUS)
        for b in found(k):
            if length(b.pos - k.pos) < RADIUS:
                k.x += b.mass
                k.to.x += 1
        nearest, _ = tree.nearest(k.pos, lambda b: length(b.pos - k.pos) + (b.mass < k.x % 50))
        if nearest is not None:
            k.x += nearest.mass

    graph, pos, mass = Graph(store), store[Knots.pos].copy(), store[Knots.mass].copy()
    graph.call(step, knots)
    for run in graph.run, lambda: step(knots), graph.run:
        to = np.where(rng.random(COUNT) < 0.2, knots.ids(), rng.integers(0, COUNT, COUNT))
        store[Knots.to], x = to, store[Knots.x].copy()
        for i in step.order(knots):
            distances = np.linalg.norm(pos - pos[i], axis=1)
            near = mass[distances < RADIUS]
            x[to[i]] = (3 * x[to[i]] + x[i]) % 1009
            x[i] += np.count_nonzero(near > x[to[i]] % 100) + near.sum()
            x[to[i]] += len(near)
            x[i] += mass[np.argmin(distances + (mass < x[i] % 50))]
        run()
        assert store[Knots.x].tolist() == x.tolist()


@pytest.mark.slow
@pytest.mark.devices(*COMPILED)
@pytest.mark.parametrize("way", ["set", "neighbours", "tree"])
def test_it_searches_while_it_goes_through_a_list(device, way):
    store, rng, count = Store(device), np.random.default_rng(1), 600
    knots = scatter(store, count)
    found, pos, mass = searches(knots)[way], store[Knots.pos].copy(), store[Knots.mass].copy()
    totals = (np.linalg.norm(pos[:, None] - pos, axis=2) < RADIUS) @ mass

    @sweep
    def step(k: Row[Knots]) -> None:
        total = sum(b.mass for b in found(k) if length(b.pos - k.pos) < RADIUS)
        k.to.x = (3 * k.to.x + total) % 1009

    for _ in range(5):
        store[Knots.to] = to = rng.integers(0, 100, count)
        x = store[Knots.x].copy()
        for i in step.order(knots):
            x[to[i]] = (3 * x[to[i]] + totals[i]) % 1009
        step(knots)
        assert store[Knots.x].tolist() == x.tolist()
    assert "through a list" in " ".join(step.explain(knots).split())


def test_it_tests_whether_a_row_is_in_a_worklist(device):
    store = eager_store(device)
    knots = scatter(store, 4)
    store[Knots.x], store[Knots.to] = 0, [1, 2, 3, 3]
    front = Worklist(knots.where(knots.ids() > 1))

    @sweep
    def step(k: Row[Knots]) -> None:
        k.to.x = 2 * k.to.x + (k.to in front)

    step(knots)
    assert store[Knots.x].tolist() == [0, 0, 1, 3]


@pytest.mark.parametrize("way", ["set", "neighbours", "tree"])
def test_it_may_not_write_what_a_search_reads_or_finds(way):
    knots = scatter(Store("python"))
    found = searches(knots)[way]

    def moves(k):
        k.pos.x = sum(b.pos.x for b in found(k))

    def pushes(k):
        for b in found(k):
            b.x += 1

    for body in moves, pushes:
        with pytest.raises(EffectError, match=r"writes Knots\.(pos|x), .* only when it runs"):
            sweep(body)(knots)


def test_it_may_not_move_what_an_index_holds():
    knots = scatter(Store("python"))
    found = searches(knots)["neighbours"]

    def moves(k):
        k.pos.x = sum(0.5 for _ in found(k))

    with pytest.raises(EffectError, match=r"writes Knots\.pos"):
        sweep(moves)(knots)
