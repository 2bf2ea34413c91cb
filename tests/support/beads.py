"""Beads on a line, and joins whose output has a size that a test can choose."""

from __future__ import annotations

import numpy as np

from relalg import Field, Float32, Global, Int32, Query, Relation, Row, emit, join, kernel, merge


class Beads(Relation):
    x: Field[Beads, Float32]
    force: Field[Beads, Float32]
    total: Field[Beads, Int32]
    links: Query[Beads, Links] = Query(lambda c: c.a)


class Links(Relation, primary_key=("a", "b")):
    a: Field[Links, Row[Beads]]
    b: Field[Links, Row[Beads]]
    age: Field[Links, Int32]
    gap: Field[Links, Float32]
    u: Field[Links, Int32]
    v: Field[Links, Int32]


count = Global(Int32)
COUNT = 40
REACHES = (3.5, 12.5, 0.5, 1.5, 30.5, 0.5, 0.5, 5.5, 3.5)  # 114, 402, 0, 39, 735, 0, 0, 185 pairs


@join
def link(p: Row[Beads], q: Row[Beads], reach: float) -> None:
    if p != q and abs(q.x - p.x) < reach:
        emit(Links).gap = q.x - p.x


@join
def track(p: Row[Beads], q: Row[Beads], reach: float) -> None:
    if p != q and abs(q.x - p.x) < reach:
        c, _ = merge(Links)
        c.gap = q.x - p.x
        c.age += 1


@kernel
def pull(c: Row[Links]) -> None:
    c.a.force += c.gap
    c.b.force -= c.gap
    count.value += 1


def fill(store, size=COUNT):
    beads, links = store.add(Beads, size), store.add(Links)
    store[Beads.x] = np.arange(size)
    return store, beads, links


def pairs(reach, size=COUNT):
    a, b = np.triu_indices(size, 1)
    return a[b - a < reach], b[b - a < reach]


def forces(reach, size=COUNT):
    a, b = pairs(reach, size)
    return np.bincount(a, b - a, size) - np.bincount(b, b - a, size)
