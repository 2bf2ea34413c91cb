"""A small schema with keys, a query and a grid, for what the host does to a store with `comm`."""

from __future__ import annotations

import numpy as np
import pytest

from relalg import (
    Bool,
    DataError,
    Field,
    Global,
    Grid2,
    Int8,
    Int64,
    Query,
    Relation,
    Row,
    Store,
    Vec2d,
    kernel,
)


class Plots(Grid2, periodic=(True, False)):
    height: Field[Plots, Int64]


class Joints(Relation):
    load: Field[Joints, Int64]
    total: Field[Joints, Int64]
    mixed: Field[Joints, tuple[Int8, Vec2d, Bool]]
    plot: Field[Joints, Row[Plots] | None]
    buddy: Field[Joints, Row[Joints] | None]
    bars: Query[Joints, Bars] = Query(lambda bar: bar.tail)


class Bars(Relation):
    tail: Field[Bars, Row[Joints]]
    head: Field[Bars, Row[Joints]]


strain = Field(Bars, Int64)
turns = Global(Int64, 7)
SCHEMA = (Plots, Joints, Bars)
EVERYTHING = (
    *(Plots.height, Joints.load, Joints.total, Joints.mixed, Joints.plot, Joints.buddy),
    *(Bars.tail, Bars.head, strain, turns),
)


@kernel
def gather(j: Row[Joints]) -> None:
    j.total += sum(bar.head.load for bar in j.bars)
    if j.plot is not None:
        j.total += j.plot.height
    if j.buddy is not None:
        j.total += j.buddy.load


@kernel
def scatter(bar: Row[Bars]) -> None:
    strain[bar] += bar.head.total - bar.tail.total
    bar.head.load += bar.tail.total % 5
    turns.value += 1


def step(store):
    gather(store.all(Joints))
    scatter(store.all(Bars))


def truss(comm=None, *, joints=11, seed=0, device="python"):
    store, numbers = Store(device, comm=comm), np.random.default_rng(seed)
    for relation, size in zip(SCHEMA, [(3, 4), joints, 2 * joints], strict=True):
        store.add(relation, size)
    store[Plots.height] = numbers.integers(0, 9, (3, 4))
    store[Joints.load] = numbers.integers(0, 99, joints)
    store[Joints.mixed] = [(i % 99, [i / 3, -seed], i % 3 == 0) for i in range(joints)]
    store[Joints.plot] = numbers.integers(-1, 12, joints)
    store[Joints.buddy] = numbers.integers(-1, joints, joints)
    store[Bars.tail], store[Bars.head] = numbers.integers(0, joints, (2, 2 * joints))
    return store


def assert_same(store, expected):
    for what in EVERYTHING:
        assert np.array_equal(store[what], expected[what]), what


def refusal(comm, call, *arguments, kind=DataError):
    """The text of an error that every rank raises alike."""
    with pytest.raises(kind) as caught:
        call(*arguments)
    (text,) = set(comm.allgather(str(caught.value)))
    return text


def on_first(comm, call, *arguments):
    """For a change to files, which no rank is reading and all then see."""
    comm.Barrier()
    if comm.rank == 0:
        call(*arguments)
    comm.Barrier()
