"""Gradients through searches on several ranks, against the same on one."""

from __future__ import annotations

import numpy as np
import pytest
from support.devices import cpu_store

from relalg import (
    Field,
    Float64,
    Global,
    Graph,
    Neighbours,
    Relation,
    Row,
    Vec2d,
    dot,
    gradient,
    kernel,
)


class Drops(Relation):
    pos: Field[Drops, Vec2d]
    push: Field[Drops, Vec2d]


def slope(comm, way):
    store, loss = cpu_store(comm=comm), Global(Float64)
    drops = store.add(Drops, 200)
    store[Drops.pos] = np.random.default_rng(0).random((200, 2))
    near = Neighbours(drops, lambda p: p.pos, 0.15, period=1 if way == "periodic" else None)

    @kernel
    def repel(p: Row[Drops]) -> None:
        p.push = Vec2d(0)
        if way == "set":
            for q in drops:
                p.push += q.pos * dot(p.pos, q.pos) / 1000
        else:
            for q, to in near.around(p.pos):
                p.push -= to * q.pos.x * (0.15**2 - dot(to, to))

    @kernel
    def move(p: Row[Drops]) -> None:
        p.pos += 3 * p.push
        loss.value += p.pos.x * p.pos.y

    run = Graph(store)
    with run.repeat(3):
        run.call(repel, drops)
        run.call(move, drops)
    d = gradient(store, run, loss, [Drops.pos])
    d.run()
    return store[d[Drops.pos]]


@pytest.mark.slow
@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("way", ["open", "periodic", "set"])
def test_a_gradient_through_a_search(comm, way):
    np.testing.assert_allclose(slope(comm, way), slope(None, way), atol=1e-10)
