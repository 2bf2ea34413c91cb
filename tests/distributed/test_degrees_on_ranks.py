"""Tails, hubs and sliced indices within each rank's own store."""

from __future__ import annotations

import numpy as np
import pytest
from support import degrees
from support.degrees import Arcs, Sites, graph, load, results
from support.devices import cpu_store

from relalg import Store, kernel

pytestmark = [pytest.mark.ranks(3), pytest.mark.slow]


@kernel
def conduct(arc):
    arc.tail.count += arc.head.mark
    arc.head.count -= 2 * arc.tail.mark
    degrees.seen.value += 1


@kernel
def move_on(arc):
    arc.size += 1
    arc.tail = arc.head.best or arc.tail


def test_indices_follow_the_changes_of_their_keys_and_numbers(comm):
    store, oracle = cpu_store(scatter="gather", comm=comm), Store("python")
    for each in store, oracle:
        sites = load(each, graph("hubs"))
        each[Sites.best] = np.where(np.arange(70) % 3, -1, np.arange(70)[::-1])
        for _ in range(2):
            conduct(each.all(Arcs))
            for step in degrees.tallies, degrees.both_ways, degrees.two_steps:
                step(sites)
            move_on(each.all(Arcs))
    assert results(store) == results(oracle)
