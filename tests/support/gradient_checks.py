"""Compares a gradient with central differences of the plain run, each in a store of its own."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytest

from relalg import DataError, Field, Global, Gradient, Graph, Store, gradient

Scene = Callable[[Store], Graph]
Thing = Field[Any, Any] | Global[Any]
_STEP = 1e-6


def least_memory(store: Store, graph: Graph, loss: Global[Any], wrt: Sequence[Thing]) -> int:
    with pytest.raises(DataError, match="too small") as error:
        gradient(store, graph, loss, wrt, memory=0)
    return int(re.findall(r"needs ([\d,]+) bytes", str(error.value))[0].replace(",", ""))


def checked_gradient(
    device: str,
    scene: Scene,
    loss: Global[Any],
    wrt: Sequence[Thing],
    results: Sequence[Thing] = (),
    *,
    share: float | None = None,
) -> tuple[Store, Gradient]:
    """Run a gradient, and check it and the `results` that it leaves.

    With a `share`, it has about so much of the memory that would save every step.
    """
    store = Store(device=device)
    d = gradient(store, scene(store), loss, wrt)
    if share is not None:
        d.run()  # which shows how large the tables become
        size = int(re.findall(r"([\d,]+) bytes", d.explain())[0].replace(",", ""))
        store = Store(device=device)
        graph = scene(store)
        memory = max(least_memory(store, graph, loss, wrt), int(share * size))
        d = gradient(store, graph, loss, wrt, memory=memory)
        assert "checkpoints" in d.explain()
    starts, random = [store[x] for x in wrt], np.random.default_rng(1)
    d.run()

    def run(thing: Thing, value: Any) -> Store:
        other = Store()
        graph = scene(other)
        other[thing] = value
        graph.run()
        return other

    plain = run(wrt[0], starts[0])
    for thing in (loss, *results):
        np.testing.assert_allclose(store[thing], plain[thing], rtol=1e-10, atol=1e-12)
    for thing, start in zip(wrt, starts, strict=True):
        way = random.normal(size=np.shape(start))
        up, down = (run(thing, start + sign * _STEP * way)[loss] for sign in (1, -1))
        assert abs(up - down) > 1e-4 * _STEP
        slope, noise = np.sum(store[d[thing]] * way), 1e-14 * abs(up) / _STEP
        np.testing.assert_allclose(slope, (up - down) / (2 * _STEP), rtol=2e-6, atol=noise)
    return store, d
