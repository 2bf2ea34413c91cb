"""Gradients through worklists, against SciPy's shortest paths and against NumPy."""

from __future__ import annotations

import itertools

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from support.differences import least_memory, slopes

from relalg import (
    Field,
    Float64,
    Global,
    Graph,
    Query,
    Relation,
    Row,
    Store,
    Worklist,
    gradient,
    kernel,
    minimum,
)


class Towns(Relation):
    distance: Field[Towns, Float64]
    offer: Field[Towns, Float64]
    roads: Query[Towns, Roads] = Query(lambda road: road.tail)


class Roads(Relation):
    tail: Field[Roads, Row[Towns]]
    head: Field[Roads, Row[Towns]]
    length: Field[Roads, Float64]


loss = Global(Float64)


def roads_of(device, count):
    """Each town has roads to the next, and to two that are a little further on."""
    store, tails = Store(device), np.repeat(np.arange(count), 3)
    heads = (tails + np.tile([1, 5, 17], count)) % count
    towns, _ = store.add(Towns, count), store.add(Roads, len(tails))
    store[Roads.tail], store[Roads.head] = tails, heads
    store[Roads.length] = np.random.default_rng(0).uniform(0.2, 1, len(tails))
    return store, towns, tails, heads


@kernel
def measure(t: Row[Towns]) -> None:
    loss.value += t.distance


@pytest.mark.parametrize(
    ("count", "is_tight"), [(20, False), pytest.param(150, True, marks=pytest.mark.slow)]
)
def test_shortest_paths_by_the_lengths_of_roads(device, count, is_tight):
    store, towns, tails, heads = roads_of(device, count)
    frontier = Worklist(towns.where(np.arange(count) == 0))
    store[Towns.distance] = store[Towns.offer] = np.where(np.arange(count), np.inf, 0)

    @kernel
    def offer(t: Row[Towns]) -> None:
        for road in t.roads:
            if t.distance + road.length < road.head.distance:
                road.head.offer = minimum(road.head.offer, t.distance + road.length)
                frontier.add(road.head)

    @kernel
    def accept(t: Row[Towns]) -> None:
        t.distance = t.offer

    run = Graph(store)
    with run.loop_while(lambda: frontier.size.value > 0, count):
        run.call(offer, frontier)
        run.call(frontier.advance)
        run.call(accept, frontier)
    run.call(measure, towns)
    memory = least_memory(store, run, loss, [Roads.length]) if is_tight else None
    d = gradient(store, run, loss, [Roads.length], memory=memory)
    d.run()

    roads = csr_array((store[Roads.length], (tails, heads)))
    distances, before = dijkstra(roads, indices=0, return_predecessors=True)
    uses = np.zeros(len(tails))
    for end in range(count):
        while (start := before[end]) >= 0:
            uses += (tails == start) & (heads == end)
            end = start
    np.testing.assert_allclose(store[Towns.distance], distances)
    np.testing.assert_allclose(store[d[Roads.length]], uses)
    assert len(frontier) == store[frontier.size] == 0


def test_rounds_that_are_tested_counted_and_left_unfinished(device):
    count = 40
    store, towns, tails, heads = roads_of(device, count)
    frontier = Worklist(towns.where(np.arange(count) == 3))
    start, lengths = np.linspace(0.1, 0.9, count), store[Roads.length]
    store[Towns.distance] = start

    @kernel
    def send(t: Row[Towns]) -> None:
        for road in t.roads:
            road.head.offer += t.distance * road.length
            frontier.add(road.head)

    @kernel
    def settle(t: Row[Towns]) -> None:
        if t in frontier:
            t.distance *= t.offer

    def tally() -> None:
        loss.value = loss.value / Float64(frontier.size.value)

    run = Graph(store)
    with run.repeat(3):
        run.call(send, frontier)
        run.call(frontier.advance)
        run.call(settle, towns)
        run.call(measure, frontier)
        run.scalar(tally)
    run.call(send, frontier)
    rounds = [np.array([3])]
    for _ in range(4):
        rounds.append(np.unique(heads[np.isin(tails, rounds[-1])]))

    def model(x, weights):
        offers, total = np.zeros(count), 0
        for now, later in itertools.pairwise(rounds[:4]):
            np.add.at(offers, heads, x[tails] * weights * np.isin(tails, now))
            x[later] *= offers[later]
            total = (total + x[later].sum()) / len(later)
        return total

    d = gradient(store, run, loss, [Towns.distance, Roads.length])
    d.check()
    d.run()
    assert store[loss] == pytest.approx(model(start.copy(), lengths))
    expected = slopes(model, [start, lengths])
    for field, slope in zip((Towns.distance, Roads.length), expected, strict=True):
        np.testing.assert_allclose(store[d[field]], slope, atol=1e-8)
    for ids in rounds[3:]:
        assert list(frontier.ids()) == list(ids)
        assert store[frontier.size] == len(ids)
        frontier.advance()
