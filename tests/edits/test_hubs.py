"""Edits round a row of very high degree are right, and take linear time."""

from __future__ import annotations

import cProfile
import pstats

import numpy as np
import pytest

from relalg import (
    Field,
    Int32,
    Query,
    Relation,
    Row,
    Store,
    VerificationError,
    View,
    delete,
    emit,
    new,
    operation,
    row_id,
    viewdef,
)
from relalg.edits.operation import OperationSpecialiser


class Towns(Relation):
    digest: Field[Towns, Int32]
    roads: Query[Towns, Roads] = Query(lambda road: road.start)
    pairs: Query[Towns, Pairs] = Query(lambda pair: pair.of)


class Roads(Relation):
    start: Field[Roads, Row[Towns]]
    end: Field[Roads, Row[Towns]]
    name: Field[Roads, Int32]


class Pairs(View):
    of: Field[Pairs, Row[Towns]]
    other: Field[Pairs, Row[Towns]]


@viewdef
def both_ways(road: Row[Roads]) -> None:
    for a, b in (road.start, road.end), (road.end, road.start):
        pair = emit(Pairs)
        pair.of, pair.other = a, b


@operation
def move_to(town: Row[Towns], hub: Row[Towns]) -> None:
    if row_id(hub) < row_id(town):
        for road in town.roads:
            road.start = hub


@operation
def halve(road: Row[Roads]) -> None:
    first, second, middle = new(Roads), new(Roads), new(Towns)
    first.start, first.end, second.start, second.end = road.start, middle, middle, road.end
    delete(road)


@operation
def read_in_order(town: Row[Towns]) -> None:
    digest = Int32(0)
    for road in town.roads:
        digest = digest * 31 + road.name
    for pair in town.pairs:
        digest = digest * 31 + pair.other.digest
    town.digest = digest


@operation
def rename(town: Row[Towns]) -> None:
    for road in town.roads:
        road.end.digest = road.name


def ring(device, count):
    """Each town starts one road, and the roads are in no order."""
    store, rng = Store(device), np.random.default_rng(0)
    towns, _, _ = store.add(Towns, count), store.add(Roads, count), store.add(Pairs)
    store[Roads.start], store[Roads.end] = rng.permutation(count), rng.permutation(count)
    store[Roads.name] = store[Towns.digest] = np.arange(count)
    return store, towns


def assert_pairs_are_right(store):
    ends = list(zip(store[Roads.start].tolist(), store[Roads.end].tolist(), strict=True))
    found = zip(store[Pairs.of].tolist(), store[Pairs.other].tolist(), strict=True)
    assert list(found) == sorted({*ends, *(pair[::-1] for pair in ends)})


@pytest.mark.slow
@pytest.mark.devices("cpu")
def test_a_hubs_queries_keep_their_order_and_its_view_its_rows(device):
    store, towns = ring(device, 300)
    hub, halves = towns[0], [towns.where(np.arange(300) % 2 == k) for k in (0, 1)]
    read_in_order(hub)  # so that no later use needs other lists
    store[Towns.digest] = np.arange(300)
    for half in halves:
        move_to.each(half, hub)
    read_in_order(hub)
    digest = 0
    for number in [*range(300), *range(300)]:
        digest = (digest * 31 + number) % 2**32
    assert store[Towns.digest][0] % np.int64(2**32) == digest
    assert_pairs_are_right(store)
    for _ in range(2):
        halve.each(store.all(Roads).where(store[Roads.start] == 0))
        assert_pairs_are_right(store)


def gather_and_halve(store, towns):
    read_in_order(towns[0])
    move_to.each(towns, towns[0])
    rename(towns[0])
    halve.each(store.all(Roads))


@pytest.mark.slow
@pytest.mark.usefixtures("short_walks")
def test_the_work_round_a_hub_is_linear(monkeypatch):
    """The oracle's function calls stand for time. The operations run with their checks."""
    monkeypatch.setattr(OperationSpecialiser, "is_proved", lambda *_: False)
    calls = []
    for count in 4, 20, 80:
        store, towns = ring("python", count)
        with cProfile.Profile() as profile:
            gather_and_halve(store, towns)
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[2] < 4.8 * calls[1]


@pytest.mark.slow
def test_a_conflict_is_found_among_a_hubs_writes(monkeypatch):
    monkeypatch.setattr(OperationSpecialiser, "is_proved", lambda *_: False)
    store, towns = ring("cpu", 500)
    store[Roads.start] = 0
    assert rename(towns[0])
    store[Roads.end] = np.r_[499, 1:500]
    with pytest.raises(VerificationError, match="conflict"):
        rename(towns[0])
