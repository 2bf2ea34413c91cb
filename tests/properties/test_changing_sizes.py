"""Any mix of joins, launches, graphs, layouts and checkpoints gives what the oracle does."""

from __future__ import annotations

import random

import numpy as np
import pytest
from support.beads import COUNT, Beads, Links, count, fill, link, pull, track
from support.devices import COMPILED, eager_store
from support.seeds import seeds

from relalg import Field, Graph, Int32, Relation, Row, argmin, emit, join, kernel, row_id


class Ropes(Relation):
    ends: Field[Ropes, tuple[Row[Beads], Row[Beads]]]


class Echoes(Relation):
    bead: Field[Echoes, Row[Beads]]
    n: Field[Echoes, Int32]


@kernel
def tie(r: Row[Ropes]) -> None:  # it makes storage renumber the beads
    r.ends[0].total += row_id(r.ends[1])


@kernel
def gather(p: Row[Beads]) -> None:
    for c in p.links:
        p.total += c.u + c.age


@kernel
def spread(p: Row[Beads]) -> None:
    for c in p.links:
        c.v += row_id(p)


@kernel
def grow(c: Row[Links]) -> None:
    c.u += row_id(c) - c.v


@kernel
def ring(e: Row[Echoes]) -> None:
    e.bead.total += e.n


@join
def echo(c: Row[Links], p: Row[Beads]) -> None:
    if c.b == p:
        c.u += 1
        for i in range(row_id(c) % 3):
            e = emit(Echoes)
            e.bead, e.n = p, i + c.age


@join
def claim(c: Row[Links], p: Row[Beads]) -> None:
    with argmin(Links.v, c, row_id(p) - row_id(c.a)):
        c.u = row_id(p) + 1


def history(store, seed, path):
    rng, (_, beads, links) = random.Random(seed), fill(store)
    ropes, echoes, few = store.add(Ropes, 30), store.add(Echoes), beads.where(store[Beads.x] < 3)
    store[Ropes.ends] = np.random.default_rng(seed).integers(0, COUNT, (30, 2))
    recordable = [
        lambda: pull(links),
        lambda: grow(links),
        lambda: gather(beads),
        lambda: spread(beads),
        lambda: tie(ropes),
        lambda: ring(echoes),
        lambda: echo(links, few),
        lambda: claim(links, few),
        lambda: store.swap(Links.u, Links.v),
        lambda: store.swap(Links.a, Links.b) or store.swap(Links.b, Links.a),
        lambda: store.copy(Links.age, Links.u),
        lambda: store.__setitem__(Links.v, 2),
    ]
    graph = Graph(store)
    with graph.repeat(2):
        for action in rng.choices(recordable, k=5):
            graph.call(action)
    others = [
        lambda: store.pin_layout(Links, rng.choice(["soa", "aos", "blocks"])),
        lambda: store.save(path),
        lambda: path.exists() and store.load(path),
    ]
    for _ in range(8):
        rng.choice([link, track])(beads, beads, rng.choice([0.5, 1.5, 2.5, 7.5, 8.5]))
        for action in rng.choices([*recordable, *others, *[graph] * 4], k=4):
            action()
        fields = Links.a, Links.age, Links.u, Links.v, Beads.force, Beads.total, Echoes.n
        yield [store[count], *(store[field].tolist() for field in fields)]


@pytest.mark.slow
@pytest.mark.devices(*COMPILED)
@pytest.mark.parametrize("seed", seeds(3))
def test_a_random_history(device, seed, tmp_path):
    runs = (history(eager_store(each), seed, tmp_path / each) for each in (device, "python"))
    for got, wanted in zip(*runs, strict=True):
        assert got == wanted
