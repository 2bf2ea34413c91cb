"""The passes that keep fields in variables must hold for a sweep, whose paths to one may meet."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Literal

import numpy as np
import pytest
from support.devices import COMPILED, eager_store

from relalg import Bool, Field, Float32, Int32, Mat, Query, Relation, Row, Store, Vec, sweep

COUNT = 100


class Nodes(Relation):
    a: Field[Nodes, Int32]
    b: Field[Nodes, Int32]
    flag: Field[Nodes, Bool]
    w: Field[Nodes, Vec[Literal[20], Int32]]
    m: Field[Nodes, Mat[Literal[8], Literal[8], Int32]]
    x: Field[Nodes, Float32]
    peer: Field[Nodes, Row[Nodes] | None]
    to: Field[Nodes, Row[Nodes]]
    sources: Query[Nodes, Nodes] = Query(lambda node: node.to)


FIELDS = {name: getattr(Nodes, name) for name in ("a", "b", "flag", "w", "m")}


def fill(store):
    rng, nodes = np.random.default_rng(0), store.add(Nodes, COUNT)
    for field in FIELDS.values():
        store[field] = rng.integers(
            0, 2 if field is Nodes.flag else 200, store[field].shape
        ).astype(store[field].dtype)
    store[Nodes.peer] = np.where(rng.random(COUNT) < 0.3, -1, rng.integers(0, COUNT, COUNT))
    store[Nodes.to] = np.where(rng.random(COUNT) < 0.2, nodes.ids(), rng.integers(0, COUNT, COUNT))
    return nodes


def row_by_row(store, body, order):
    values = {name: store[field].copy() for name, field in FIELDS.items()}
    rows = [
        SimpleNamespace(sources=[], **{k: v[i] for k, v in values.items()}) for i in range(COUNT)
    ]
    for row, peer, to in zip(rows, store[Nodes.peer], store[Nodes.to], strict=True):
        row.peer, row.to = None if peer < 0 else rows[peer], rows[to]
        row.to.sources.append(row)
    for i in order:
        body(rows[i])
    return {name: np.array([getattr(row, name) for row in rows]).tolist() for name in FIELDS}


def reads_in_vain_after_a_write(n):
    if n.a > 100:
        n.a = 1
    n.b = n.to.a
    n.b = 0


def updates_an_entry_of_a_row_that_may_be_none(n):
    peer, k = n.peer, n.b % 20
    for i in range(n.a % 40):
        if peer is not None:
            peer.w[k] += i


def multiplies(n):
    n.to.m = n.m.T + n.m @ n.to.m


def swaps(n):
    n.w, n.to.w = n.to.w + 1, n.w * 2 % 91


def scans(n):
    for k in range(1, 20):
        n.w[k] = (n.to.w[k - 1] + n.w[k]) % 91


def leaves_early(n):
    n.flag = not n.to.flag
    for source in n.sources:
        if source.flag:
            source.b += 1
            break
        if source.a % 5 == 0:
            return
    while n.a > 3:
        n.a //= 2
        n.to.a -= 1


@pytest.mark.parametrize(
    "body",
    [
        reads_in_vain_after_a_write,
        updates_an_entry_of_a_row_that_may_be_none,
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in (multiplies, swaps, scans, leaves_early)
        ),
    ],
)
def test_it_equals_its_order_run_row_by_row(device, body):
    store, step = eager_store(device), sweep(body)
    nodes = fill(store)
    want = row_by_row(store, body, step.order(nodes))
    step(nodes)
    assert {name: store[field].tolist() for name, field in FIELDS.items()} == want


@pytest.mark.devices(*COMPILED)
def test_it_rounds_alike_when_it_goes_through_a_list(device):
    @sweep
    def step(n: Row[Nodes]) -> None:
        n.x *= 1.1
        n.x -= 0.3
        n.to.a += 1

    store, rng, found = Store(device), np.random.default_rng(0), []
    nodes, x = store.add(Nodes, 1000), rng.random(1000)
    for _ in range(5):
        store[Nodes.to], store[Nodes.x] = rng.integers(0, 100, 1000), x
        step(nodes)
        found.append(store[Nodes.x].tobytes())
    assert "through a list" in " ".join(step.explain(nodes).split())
    assert len(set(found)) == 1
