"""A check on frozen arguments is made once, so it does not keep a sweep from being tiled."""

from __future__ import annotations

import numpy as np
import pytest
from support.devices import COMPILED, eager_store

from relalg import Field, Graph, Grid2, Int32, KernelError, kernel

pytestmark = pytest.mark.devices(*COMPILED)


class Cells(Grid2):
    u: Field[Cells, Int32]
    next: Field[Cells, Int32]


@kernel
def sweep(c, add: int, divide: int):
    c.next = c(1, 0).u // divide + add


def sweeps(device, *arguments):
    store = eager_store(device, threads=2)
    cells, graph = store.add(Cells, (64, 20)), Graph(store)
    store[Cells.u] = np.arange(64 * 20).reshape(64, 20) ** 2
    for numbers in arguments:
        with graph.repeat(4):
            graph.call(sweep, cells, *numbers)
            graph.swap(Cells.u, Cells.next)
    return store, graph


def test_good_arguments_are_tiled(device):
    store, graph = sweeps(device, (7, 3))
    expected = store[Cells.u]
    for _ in range(4):
        expected = expected[np.minimum(np.arange(64) + 1, 63)] // 3 + 7
    graph.run()
    assert ("tiled" in graph.explain()) == (device == "cpu")
    assert np.array_equal(store[Cells.u], expected)


@pytest.mark.parametrize(("bad", "message"), [((2**40, 3), "does not fit"), ((7, 0), "by zero")])
def test_bad_arguments_still_fail_beside_good_ones(bad, message, device):
    _, graph = sweeps(device, (7, 3), bad)
    with pytest.raises(KernelError, match=message):
        graph.run()
