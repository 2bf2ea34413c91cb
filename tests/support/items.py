"""A small schema with the kernels that tests of graphs, layouts and reports share."""

from __future__ import annotations

import numpy as np

from relalg import Field, Float64, Global, Int32, Query, Relation, Row, Vec3f, kernel

SIZE = 40
count = Global(Int32)
total = Global(Float64)


class Items(Relation):
    x: Field[Items, Float64]
    y: Field[Items, Float64]
    p: Field[Items, Vec3f]
    q: Field[Items, Vec3f]
    r: Field[Items, Vec3f]
    ties: Query[Items, Ties] = Query(lambda tie: tie.tail)


class Ties(Relation):
    tail: Field[Ties, Row[Items]]
    head: Field[Ties, Row[Items]]
    w: Field[Ties, Float64]


@kernel
def add(item: Row[Items], amount: float) -> None:
    item.x += amount


@kernel
def double(item: Row[Items]) -> None:
    item.y = 2 * item.x


@kernel
def lift(item: Row[Items]) -> None:
    item.p.z += 1


@kernel
def tally(item: Row[Items]) -> None:
    total.value += item.x


@kernel
def pull(item: Row[Items]) -> None:
    item.y = sum((tie.head.x for tie in item.ties), Float64(0))


@kernel
def push(tie: Row[Ties]) -> None:
    tie.tail.y += tie.head.x


@kernel
def measure(tie: Row[Ties]) -> None:
    tie.w = Float64(tie.head.p.x - tie.tail.p.x)


@kernel
def flip(tie: Row[Ties]) -> None:
    tie.tail, tie.head = tie.head, tie.tail


def tick():
    count.value += 1


def fill(store):
    """A ring, with `x` counting its items. Returns all the items and all the ties."""
    rows = store.add(Items, SIZE), store.add(Ties, SIZE)
    store[Items.x] = store[Ties.tail] = np.arange(SIZE)
    store[Ties.head] = np.roll(np.arange(SIZE), -1)
    return rows
