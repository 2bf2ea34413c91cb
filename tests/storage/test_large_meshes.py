"""Scatters and hidden renumbering at full size, with nothing forced."""

from __future__ import annotations

import functools
import itertools
import re

import numpy as np
import pytest
from support.devices import COMPILED, GPUS

from relalg import Field, Float32, Graph, Int32, Query, Relation, Row, Store, Vec3f, kernel, row_id
from relalg.backends.cpu.runtime.launch import BoundTask
from relalg.storage.storage import Storage

THREADS = 64


class Verts(Relation):
    pos: Field[Verts, Vec3f]
    force: Field[Verts, Vec3f]
    heat: Field[Verts, Float32]
    flow: Field[Verts, Float32]
    seen: Field[Verts, Int32]
    edges: Query[Verts, Edges] = Query(lambda edge: edge.tail)


class Tets(Relation):
    v: Field[Tets, tuple[Row[Verts], Row[Verts], Row[Verts], Row[Verts]]]


class Edges(Relation):
    tail: Field[Edges, Row[Verts]]
    head: Field[Edges, Row[Verts]]


@kernel
def squeeze(t: Row[Tets]) -> None:
    centre = t.v[0].pos + t.v[1].pos + t.v[2].pos + t.v[3].pos
    for v in t.v:
        v.force += centre - 3 * v.pos


@kernel
def conduct(e: Row[Edges]) -> None:
    flow = e.head.heat - e.tail.heat
    e.tail.flow += flow
    e.head.flow -= flow


@kernel
def last_head(v: Row[Verts]) -> None:
    v.seen = -1
    for edge in v.edges:
        v.seen = row_id(edge.head)


@kernel
def flip(e: Row[Edges]) -> None:
    e.tail, e.head = e.head, e.tail


def lattice(side, kind, *, shuffled):
    """Points, and the six tets or seven edges of each cube."""
    ids = np.arange(side**3, dtype=np.int32).reshape((side,) * 3)
    corners, steps = ids[:-1, :-1, :-1].reshape(-1, 1, 1), [1, side, side**2]
    tets = [np.cumsum([0, *order]) for order in itertools.permutations(steps)]
    edges = [(0, np.dot(steps, bits)) for bits in itertools.product((0, 1), repeat=3) if any(bits)]
    offsets = np.array(tets if kind is Tets else edges, np.int32)
    cells = (corners + offsets).reshape(-1, offsets.shape[1])
    points = np.indices(ids.shape).reshape(3, -1).T
    if not shuffled:
        return points, cells
    rng = np.random.default_rng(0)
    names = rng.permutation(len(points)).astype(np.int32)
    return points[np.argsort(names)], names[cells[rng.permutation(len(cells))]]


def loaded(kind, points, cells, threads=THREADS, device="cpu"):
    store = Store(device, threads=threads if device == "cpu" else None)
    store.add(Verts, len(points))
    store.add(kind, len(cells))
    store[Verts.pos], store[Verts.heat] = points, points.prod(axis=1) % 11
    if kind is Tets:
        store[Tets.v] = cells
    else:
        store[Edges.tail], store[Edges.head] = cells.T
    return store


def spy(monkeypatch, owner, name):
    """The arguments of each call of a method."""
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or method(*args))
    return calls


def forces(points, tets):
    terms = (x[tets].sum(axis=1, keepdims=True) - 3 * x[tets] for x in points.T)
    return np.transpose([np.bincount(tets.ravel(), term.ravel()) for term in terms])


def outflow(store, edges):
    heat = store[Verts.heat]
    flow, add = np.diff(heat[edges])[:, 0], functools.partial(np.bincount, minlength=len(heat))
    return add(edges[:, 0], flow) - add(edges[:, 1], flow)


@pytest.mark.slow
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("kind", [Tets, Edges])
def test_a_scatter_uses_every_thread_and_little_memory(kind, shuffled, monkeypatch):
    monkeypatch.setattr("relalg.runtime.specialise._LIGHT", -1)  # or no scatter would be left
    points, cells = lattice(64, kind, shuffled=shuffled)
    store, bounds = loaded(kind, points, cells), spy(monkeypatch, BoundTask, "phases")
    scatter, field = (squeeze, Verts.force) if kind is Tets else (conduct, Verts.flow)
    scatter(store.all(kind))
    expected = forces(points, cells) if kind is Tets else outflow(store, cells)
    np.testing.assert_array_equal(store[field], expected)

    bound, text = bounds[0][0], scatter.explain(store.all(kind))
    assert f"{THREADS} of {THREADS}" in text, text
    assert int(re.search(r"([\d,]+) bytes", text)[1].replace(",", "")) == bound.scatter_bytes
    assert bound.scatter_bytes < 2 * store[field].nbytes, text
    sizes = np.diff(bound.plan.division.shares)
    loads = [[sizes[parts].sum() for parts in phase] for phase in bound.plan.phases]
    assert min(max(loads, key=len)) > 0, text
    assert (
        sum(map(max, loads)) < (3.5 if shuffled else 1.5) * len(bound.task.rows.blocks) / THREADS
    ), text


@pytest.mark.slow
def test_a_light_scatter_through_both_ends_becomes_two_gathers():
    points, edges = lattice(48, Edges, shuffled=True)
    store = loaded(Edges, points, edges)
    conduct(store.all(Edges))
    np.testing.assert_array_equal(store[Verts.flow], outflow(store, edges))
    assert "inverse of Edges.tail and inverse of Edges.head" in conduct.explain(store.all(Edges))


@pytest.mark.devices(*GPUS)
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_scatter_by_atomics_loses_no_term(shuffled, device):
    points, tets = lattice(40, Tets, shuffled=shuffled)
    store = loaded(Tets, points, tets, device=device)
    squeeze(store.all(Tets))
    np.testing.assert_array_equal(store[Verts.force], forces(points, tets))


def spread(store):
    """How far apart in storage an edge's ends are, and those of two edges in a row."""
    tails, heads = (store._column(key).places[0].view().ravel() for key in (Edges.tail, Edges.head))
    tails, heads = tails[tails >= 0], heads[heads >= 0]
    return np.abs(tails - heads).mean(), np.abs(np.diff([tails, heads])).mean(axis=1).min()


@pytest.mark.devices(*COMPILED)
def test_renumbering_improves_locality_and_never_shows(device):
    side = 40
    points, edges = lattice(side, Edges, shuffled=True)
    store = loaded(Edges, points, edges, 2, device)
    some, row = store.all(Edges).where(np.arange(len(edges)) % 3 == 0), store.all(Edges)[12345]
    assert min(spread(store)) > side**3 / 4
    conduct(some)
    assert "Verts: renumbered" in conduct.explain(some)
    ends, neighbours = spread(store)
    assert ends < 3 * side**2
    assert neighbours < 50
    last_head(store.all(Verts))
    last = np.full(len(points), -1)
    last[edges[:, 0]] = edges[:, 1]
    np.testing.assert_array_equal(store[Verts.seen], last)
    np.testing.assert_array_equal(store[Verts.flow], outflow(store, edges[::3]))
    np.testing.assert_array_equal(store[Verts.pos], points)
    np.testing.assert_array_equal([store[Edges.tail], store[Edges.head]], edges.T)
    assert (int(row_id(row)), int(row_id(row.head))) == (12345, edges[12345, 1])


@pytest.mark.sampled
@pytest.mark.parametrize("how", ["loads", "swaps", "a kernel", "a graph"])
@pytest.mark.devices(*COMPILED)
def test_keys_that_keep_changing_are_not_followed(how, monkeypatch, device):
    points, edges = lattice(33, Edges, shuffled=True)
    store, renumberings = (
        loaded(Edges, points, edges, 2, device),
        spy(monkeypatch, Storage, "order_changed"),
    )
    rng, counts = np.random.default_rng(1), []

    def step():
        if how == "loads":
            store[Edges.tail] = rng.permutation(edges[:, 0])
        elif how == "swaps":
            store.swap(Edges.tail, Edges.head)
        else:
            flip(store.all(Edges))
        store[Verts.flow] = 0
        conduct(store.all(Edges))
        last_head(store.all(Verts))

    graph = Graph(store)
    graph.call(step)
    for _ in range(8):
        graph.run() if how == "a graph" else step()
        counts.append(len(renumberings))
    assert counts[2] == counts[-1] <= 8, counts
    now = np.stack([store[Edges.tail], store[Edges.head]], axis=1)
    np.testing.assert_array_equal(store[Verts.flow], outflow(store, now))
