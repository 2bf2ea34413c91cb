"""A graph whose degrees are as uneven as a test likes, with query loops of every kind."""

from __future__ import annotations

import numpy as np

from relalg import (
    Field,
    Float32,
    Global,
    Int32,
    Int64,
    Query,
    Relation,
    Row,
    Vec3f,
    kernel,
    maximum,
    minimum,
    row_id,
)


class Sites(Relation):
    mark: Field[Sites, Int32]
    count: Field[Sites, Int32]
    other: Field[Sites, Int32]
    total: Field[Sites, Vec3f]
    pull: Field[Sites, Vec3f]
    best: Field[Sites, Row[Sites] | None]
    out: Query[Sites, Arcs] = Query(lambda arc: arc.tail)
    into: Query[Sites, Arcs] = Query(lambda arc: arc.head)
    around: Query[Sites, Arcs] = Query(lambda arc: (arc.tail, arc.head))


class Arcs(Relation):
    tail: Field[Arcs, Row[Sites]]
    head: Field[Arcs, Row[Sites]]
    size: Field[Arcs, Float32]
    push: Field[Arcs, Vec3f]


seen = Global(Int64)

SHAPES = {
    "even": lambda rng, n, m: np.arange(m) % n,
    "power": lambda rng, n, m: (n * rng.random(m) ** 4).astype(int),
    "hubs": lambda rng, n, m: np.where(
        rng.random(m) < 0.6, rng.integers(0, 3, m), rng.integers(0, n, m)
    ),
    "one hub": lambda rng, n, m: np.zeros(m, int),
}


def graph(shape, sites=70, arcs=900, seed=0):
    """Each field's values. The floats are small whole numbers, so any order sums them exactly."""
    rng = np.random.default_rng(seed)
    return {
        Arcs.tail: rng.permutation(sites)[SHAPES[shape](rng, sites, arcs)],
        Arcs.head: rng.permutation(sites)[(sites * rng.random(arcs) ** 2).astype(int)],
        Arcs.size: rng.integers(-4, 9, arcs).astype(np.float32),
        Arcs.push: rng.integers(-3, 4, (arcs, 3)).astype(np.float32),
        Sites.mark: rng.integers(0, 1000, sites).astype(np.int32),
    }


def load(store, values):
    sites, _ = store.add(Sites, len(values[Sites.mark])), store.add(Arcs, len(values[Arcs.tail]))
    for field, array in values.items():
        store[field] = array
    return sites


@kernel
def sums(v: Row[Sites]) -> None:
    least = Int32(5000)
    for arc in v.out:
        if arc.head.mark % 7 == v.mark % 7:
            continue
        v.total += arc.size * arc.push
        least = minimum(least, arc.head.mark + row_id(arc))
    v.count, v.other = least, Int32(len(v.out))


@kernel
def tallies(v: Row[Sites]) -> None:
    v.count = Int32(sum(arc.head.mark ^ v.mark for arc in v.out))
    for arc in v.out:
        seen.value += Int64(arc.size)


@kernel
def digest(v: Row[Sites]) -> None:
    most = Int32(-1)
    for arc in v.out:
        v.count = v.count * 31 + row_id(arc)
        if arc.head.mark > most:
            most, v.best = arc.head.mark, arc.head
        seen.value += 1


@kernel
def search(v: Row[Sites]) -> None:
    for arc in v.out:
        if (arc.head.mark + row_id(arc)) % 211 == 0:
            return
        if (arc.head.mark + row_id(arc)) % 223 == v.mark % 2:
            v.best = arc.head
            break
        v.count += 1
        arc.head.other += 1
    v.count += 10000


@kernel
def extremes(v: Row[Sites]) -> None:
    v.total.x = max((arc.size * Float32(arc.head.mark) + arc.push.z for arc in v.out), default=-1)
    for arc in v.out:
        if arc.head.mark * 900 + row_id(arc) > v.count:
            v.count, v.best = arc.head.mark * 900 + row_id(arc), arc.head
        if row_id(arc) == v.mark:
            break
    v.other = Int32(any(row_id(arc) * v.mark % 499 == 1 for arc in v.out))


@kernel
def frontier(v: Row[Sites]) -> None:
    if v.mark % 3:
        for arc in v.out:
            arc.head.total += arc.push
            arc.head.other = maximum(arc.head.other, v.mark)
            v.count += 1


@kernel
def both_ways(v: Row[Sites]) -> None:
    v.total.x = sum(arc.size * (arc.head.mark % 4) for arc in v.out)
    v.total.y = sum(arc.size * (arc.tail.mark % 4) for arc in v.into)
    for arc in v.around:
        v.count += arc.head.mark
    for arc in v.into:
        v.other = v.other * 3 + arc.tail.mark


@kernel
def two_steps(v: Row[Sites]) -> None:
    for arc in v.out:
        if row_id(arc) % 64 == 0:
            for onward in arc.head.out:
                v.count += onward.head.mark
            for sibling in v.out:
                v.count += Int32(sibling.head == arc.head)


@kernel
def two_steps_in_order(v: Row[Sites]) -> None:
    for arc in v.out:
        if row_id(arc) % 64 == 0:
            for sibling in v.out:
                v.count = v.count * 5 + sibling.head.mark
                if sibling == arc:
                    break


KERNELS = (
    sums,
    tallies,
    digest,
    search,
    extremes,
    frontier,
    both_ways,
    two_steps,
    two_steps_in_order,
)
RESULTS = (Sites.count, Sites.other, Sites.total, Sites.pull, Sites.best)


def results(store):
    return [*(store[field].tolist() for field in RESULTS), int(store[seen])]
