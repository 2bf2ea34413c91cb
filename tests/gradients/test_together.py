"""Gradients of runs that mix joins, sweeps, searches, sparse grids and solvers."""

from __future__ import annotations

import numpy as np
import pytest

from relalg import (
    Field,
    Float64,
    Global,
    Graph,
    Grid2,
    Int32,
    Neighbours,
    Relation,
    Row,
    SpatialHash,
    Store,
    Vec2d,
    Vec2i,
    Worklist,
    dot,
    emit,
    floor,
    grad,
    hessian,
    join,
    kernel,
    locate,
    merge,
    sin,
    sweep,
)
from relalg.bridges.simulation import Simulation
from relalg.runtime.context import context_of
from relalg.solvers import conjugate_gradients
from relalg.storage.renumber import reorder
from relalg.typed.relations import table_of
from tests.support.gradient_checks import checked_gradient

pytestmark = pytest.mark.slow


class Balls(Relation):
    pos: Field[Balls, Vec2d]
    vel: Field[Balls, Vec2d]
    new: Field[Balls, Vec2d]
    heat: Field[Balls, Float64]


class Touches(Relation):
    a: Field[Touches, Row[Balls]]
    b: Field[Touches, Row[Balls]]
    depth: Field[Touches, Float64]


class Bonds(Relation, primary_key=("a", "b")):
    a: Field[Bonds, Row[Balls]]
    b: Field[Bonds, Row[Balls]]
    depth: Field[Bonds, Float64]
    impulse: Field[Bonds, Float64]


class Nodes(Grid2, sparse=True):
    mass: Field[Nodes, Float64]


loss, stiffness = Global(Float64), Global(Float64)
WRT = [Balls.pos, Balls.vel, stiffness]


def cell(ball: Row[Balls]) -> Vec2i:
    return floor(ball.pos).astype(Int32)


def around(ball: Row[Balls]) -> tuple[Vec2i, Vec2i]:
    return cell(ball) - 1, cell(ball) + 1


def fade(r):
    return (1 - dot(r, r)) ** 3


@join
def touch(a: Row[Balls], b: Row[Balls]) -> None:
    if a != b and dot(r := a.pos - b.pos, r) < 1:
        t = emit(Touches)
        t.a, t.b, t.depth = a, b, stiffness.value * fade(r)


@join
def bond(a: Row[Balls], b: Row[Balls]) -> None:
    if a != b and dot(r := a.pos - b.pos, r) < 1:
        merge(Bonds)[0].depth = stiffness.value * fade(r)


@kernel
def move(ball: Row[Balls]) -> None:
    ball.pos += 0.1 * ball.vel


@kernel
def measure(ball: Row[Balls]) -> None:
    loss.value += stiffness.value * sin(ball.pos[0]) * ball.vel[1] + ball.heat**2


def scene_of(prepare, turns=9):
    """`prepare` adds what else it needs, and gives a function that records one turn."""

    def scene(store):
        random, balls = np.random.default_rng(0), store.add(Balls, 20)
        store[Balls.pos] = random.uniform(14, 18, (20, 2))
        store[Balls.vel], store[stiffness] = random.normal(size=(20, 2)), 0.3
        turn, graph = prepare(store, balls), Graph(store)
        with graph.repeat(turns):
            turn(graph)
            graph.call(move, balls)
        graph.call(measure, balls)
        return graph

    return scene


def hashed(search):
    return search.using(SpatialHash(cell), SpatialHash(around))


@sweep
def resolve(t: Row[Bonds]) -> None:
    r = t.a.pos - t.b.pos
    t.impulse = 0.5 * t.impulse + t.depth * sin(1 - dot(r, t.a.vel - t.b.vel))
    t.a.vel += t.impulse * r
    t.b.vel -= t.impulse * r


def a_sweep_over_contacts(store, balls):
    bonds = store.add(Bonds)
    hashed(bond)(balls, balls)

    def turn(graph):
        graph.call(hashed(bond), balls, balls)
        with graph.repeat(2):
            graph.call(resolve, bonds)

    return turn


@kernel
def copy(ball: Row[Balls], u: Field[Balls, Vec2d], v: Field[Balls, Vec2d]) -> None:
    v[ball] = u[ball]


@kernel
def drag(t: Row[Touches], u: Field[Balls, Vec2d], v: Field[Balls, Vec2d]) -> None:
    v[t.a] += t.depth * (u[t.a] - u[t.b])
    v[t.b] -= t.depth * (u[t.a] - u[t.b])


def solving(store, balls, multiply, *first):
    solver = conjugate_gradients(store, balls, multiply, Balls.new, Balls.vel, tolerance=1e-14)

    def turn(graph):
        for step in (*first, (solver,), (copy, balls, Balls.new, Balls.vel)):
            graph.call(*step)

    return turn


def a_matrix_of_contacts(store, balls):
    touches = store.add(Touches)

    def multiply(rows, u, v):
        copy(rows, u, v)
        drag(touches, u, v)

    return solving(store, balls, multiply, (hashed(touch), balls, balls))


def a_product_that_joins(store, balls):
    touches = store.add(Touches)

    def multiply(rows, u, v):
        hashed(touch)(balls, balls)
        copy(rows, u, v)
        drag(touches, u, v)

    return solving(store, balls, multiply)


def a_product_that_searches_and_differentiates(store, balls):
    near = Neighbours(balls, lambda b: b.pos, 1.0)

    @kernel
    def multiply(ball: Row[Balls], u: Field[Balls, Vec2d], v: Field[Balls, Vec2d]) -> None:
        v[ball] = u[ball]
        for other, r in near.around(ball.pos):
            curvature = hessian(lambda x: dot(x, x) ** 2)(r)
            v[ball] += stiffness.value * fade(r) * (curvature @ (u[ball] - u[other]))

    return solving(store, balls, multiply)


@kernel
def push(t: Row[Bonds], u: Field[Bonds, Float64]) -> None:
    t.a.new += u[t] * (t.a.pos - t.b.pos)
    t.b.new -= u[t] * (t.a.pos - t.b.pos)


@kernel
def closing(t: Row[Bonds], u: Field[Bonds, Float64], v: Field[Bonds, Float64]) -> None:
    v[t] = u[t] + dot(t.a.new - t.b.new, t.a.pos - t.b.pos)


@kernel
def kick(ball: Row[Balls]) -> None:
    ball.vel += ball.new


def a_solve_on_contacts(store, balls):
    bonds = store.add(Bonds)
    hashed(bond)(balls, balls)

    def multiply(rows, u, v):
        store[Balls.new] = 0
        push(rows, u)
        closing(rows, u, v)

    solver = conjugate_gradients(
        store, bonds, multiply, Bonds.impulse, Bonds.depth, tolerance=1e-14
    )

    def turn(graph):
        graph.call(hashed(bond), balls, balls)
        graph.call(solver)
        graph.call(store.__setitem__, Balls.new, 0)
        graph.call(push, bonds, Bonds.impulse)
        graph.call(kick, balls)

    return turn


def cells_that_search(store, balls):
    nodes, near = store.add(Nodes, (32, 32)), Neighbours(balls, lambda b: b.pos, 1.0)

    @kernel
    def splat(ball: Row[Balls]) -> None:
        for other, r in near.around(ball.pos):
            locate(Nodes, cell(ball)).mass += dot(grad(fade)(r), other.vel)

    @kernel
    def relax(node: Row[Nodes]) -> None:
        node.mass = 0.5 * sin(node.mass)

    @kernel
    def gather(ball: Row[Balls]) -> None:
        node = locate(Nodes, cell(ball))
        ball.vel += stiffness.value * Vec2d(node.mass, node(1, 0).mass)

    def turn(graph):
        graph.call(splat, balls)
        graph.call(relax, nodes)
        graph.call(gather, balls)

    return turn


def a_worklist_that_searches(store, balls):
    near, hot = Neighbours(balls, lambda b: b.pos, 1.0), Worklist(balls.where(balls.ids() < 3))

    @kernel
    def warm(ball: Row[Balls]) -> None:
        for other, r in near.around(ball.pos):
            other.heat += stiffness.value * fade(r)
            hot.add(other)

    def turn(graph):
        graph.call(warm, hot)
        graph.call(hot.advance)

    return turn


class Hits(Relation):
    depth: Field[Hits, Float64]
    ball: Field[Hits, Row[Balls]]


@kernel
def absorb(hit: Row[Hits]) -> None:
    hit.ball.heat += hit.depth


def a_join_over_contacts(store, balls):
    touches, hits = store.add(Touches), store.add(Hits)

    @join
    def graze(t: Row[Touches], ball: Row[Balls]) -> None:
        if dot(r := (t.a.pos + t.b.pos) / 2 - ball.pos, r) < 1:
            hit = emit(Hits)
            hit.ball, hit.depth = ball, t.depth * fade(r)

    def turn(graph):
        graph.call(hashed(touch), balls, balls)
        with graph.repeat(2):
            graph.call(graze, touches, balls)
            graph.call(absorb, hits)
            graph.call(move, balls)

    return turn


MIXTURES = [
    a_join_over_contacts,
    a_sweep_over_contacts,
    a_matrix_of_contacts,
    a_product_that_joins,
    a_product_that_searches_and_differentiates,
    a_solve_on_contacts,
    cells_that_search,
    a_worklist_that_searches,
]


@pytest.mark.parametrize("prepare", MIXTURES)
def test_with_checkpoints_and_through_a_bridge(prepare):
    scene = scene_of(prepare, 30 if prepare is a_solve_on_contacts else 9)  # for checkpoints to pay
    first, d = checked_gradient("cpu", scene, loss, WRT, [Balls.pos], share=0.01)
    store = Store()
    f = Simulation(store, scene(store), WRT, [loss], None)
    given = [np.array(store[x]) for x in WRT]
    (result,), call = f.forward(given)
    f.forward([x[::-1] if x.ndim else x for x in given])
    f.evaluate([1.1 * x for x in given[:2]] + given[2:])
    np.testing.assert_allclose(result, first[loss])
    for x, found in zip(WRT, f.backward(call, given, [np.array(1.0)]), strict=True):
        np.testing.assert_allclose(found, first[d[x]], atol=1e-9)


@kernel
def deepen(t: Row[Touches]) -> None:
    t.depth = sin(t.depth + dot(t.a.vel, t.b.vel))
    loss.value += t.depth**2


@kernel
def fill(ball: Row[Balls]) -> None:
    locate(Nodes, cell(ball)).mass += 1


@kernel
def stir(node: Row[Nodes]) -> None:
    node.mass = sin(stiffness.value * node.mass)
    loss.value += node.mass**2


@pytest.mark.parametrize("change", ["contacts", "cells", "order", "checkpoint"])
def test_rows_that_are_made_again_or_moved_before_a_backward_pass(change, tmp_path):
    store = Store()
    scene_of(lambda *_: lambda graph: None)(store)
    balls, touches, nodes = store.all(Balls), store.add(Touches), store.add(Nodes, (32, 32))
    storage = context_of(store).storage
    changes = {
        "contacts": lambda: touch(balls, balls),
        "cells": lambda: (store.delete(nodes), fill(balls)),
        "order": lambda: reorder(storage, storage.rows(table_of(Balls)), np.arange(20)[::-1]),
        "checkpoint": lambda: (store.save(tmp_path / "all"), store.load(tmp_path / "all")),
    }
    changes["contacts"](), changes["cells"]()
    graph = Graph(store)
    with graph.repeat(3):
        graph.call(
            *{"contacts": (deepen, touches), "cells": (stir, nodes)}.get(change, (move, balls))
        )
        graph.call(move, balls)
        graph.call(measure, balls)
    f, given = Simulation(store, graph, WRT, [loss], None), [np.array(store[x]) for x in WRT]
    expected = f.backward(f.forward(given)[1], given, [np.array(1.0)])
    _, call = f.forward(given)
    changes[change]()
    for x, y in zip(f.backward(call, given, [np.array(1.0)]), expected, strict=True):
        np.testing.assert_allclose(x, y)
