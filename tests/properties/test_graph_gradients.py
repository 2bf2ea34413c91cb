"""Gradients of random graphs agree with forward mode and with Float64 differences.

RELALG_TEST_SEEDS=100:400 runs those seeds instead of the usual few.
"""

import random
import re

import numpy as np
import pytest
from support import plans, smooth_kernels
from support.devices import WIDTHS, eager_store
from support.graph_gradients import (
    assert_slope,
    compare_with_forward_mode,
    gradients,
    in_a_loop,
    sloped_world,
    tangent,
)
from support.layouts import STRATEGIES, pin
from support.seeds import seeds
from support.sources import import_source
from support.steps import Copy, Launch, Load, Swap

from relalg import Graph, Store

pytestmark = pytest.mark.slow


def eager(device, seed):
    return eager_store(device, WIDTHS[seed % 3], 1 + seed % 3, STRATEGIES[seed % 4])


class Smooth:
    """Two random kernels of floats, among swaps, copies, loads and new keys."""

    def __init__(self, seed, folder, sums_only, real="Float64"):
        text = smooth_kernels.source(seed, real)
        second = smooth_kernels.source(1000 + seed, real).partition("def work(")[2]
        text += "\n\n@kernel\ndef rework(" + second
        if sums_only:  # forward mode has no other reductions
            text = re.sub(r"(\S+) = m..imum\(\1, ", r"\1 += 0.01 * (", text)
            text = text.replace(".product *= 1 +", ".product +=")
        self.module = m = import_source(folder / f"graph_{seed}_{real}.py", text)
        self._keys, self.floats = smooth_kernels.data(m, seed)
        self._rng, self._numbers = random.Random(seed), np.random.default_rng(seed)
        first = Launch(m.work, m.Nodes, ())
        loop = in_a_loop(self._rng, self._step, self._rng.choice([4, 9]))
        self._plan = [first, *loop, Launch(m.measure, m.Nodes, ())]

    def _step(self):
        rng, m, nodes = self._rng, self.module, self.module.Nodes
        pairs = [(nodes.given, nodes.small), (nodes.long, nodes.wide), (nodes.own, nodes.most)]
        key, size = rng.choice([nodes.next, m.Links.tail]), smooth_kernels.NODES
        mask = self._numbers.random(size) < 0.6 if rng.random() < 0.3 else None
        choices = [
            Launch(rng.choice([m.work, m.rework]), nodes, (), mask),
            Launch(m.measure, nodes, (), mask),
            Swap(*rng.choice(pairs)),
            Copy(*rng.sample(rng.choice(pairs), 2)),
            Load(key, self._numbers.permutation(self._keys[key])),
            Load(nodes.own, self._numbers.uniform(-1, 1, size).astype("f")),
        ]
        return rng.choices(choices, [8, 1, 3, 1, 1, 0.5])[0]

    def record(self, store):
        store.add(self.module.Nodes, smooth_kernels.NODES)
        store.add(self.module.Links, smooth_kernels.LINKS)
        self.start(store)
        return plans.record(self._plan, Graph(store), store)

    def start(self, store):
        for x, value in {**self._keys, **self.floats, self.module.loss: 0, plans.dial: 1}.items():
            store[x] = value


def difference(world, store, graph, ways, step):
    ends = []
    for by in step, -step:
        world.start(store)
        for x, way in ways.items():
            store[x] = world.floats[x] + by * way
        graph.run()
        ends.append(store[world.module.loss])
    return (ends[0] - ends[1]) / (2 * step)


@pytest.mark.parametrize("seed", seeds(2))
def test_smooth_graphs(seed, device, tmp_path):
    sums_only = seed % 2 == 1
    world, random = Smooth(seed, tmp_path, sums_only), np.random.default_rng(seed)
    ways = {x: random.normal(size=np.shape(value)) for x, value in world.floats.items()}
    loss, plain, store = world.module.loss, Store(), eager(device, seed)
    graph = world.record(plain)
    differences = [difference(world, plain, graph, ways, step) for step in (1e-7, 1e-8, 1e-9)]
    slope = tangent(plain, graph, loss, world.start, ways) if sums_only else None
    is_single = device == "wgpu"  # whose Float64 functions take minutes to compile
    tested = Smooth(seed, tmp_path, sums_only, "Float32") if is_single else world
    ways = dict(zip(tested.floats, ways.values(), strict=True))
    for d in gradients(store, tested.record(store), tested.module.loss, list(ways)):
        tested.start(store)
        d.run()
        assert_slope(store, d, ways, np.median(differences), 1e-3 if is_single else 1e-5)
        if sums_only:
            assert_slope(store, d, ways, slope, 1e-3 if is_single else 1e-9)


@pytest.mark.parametrize("seed", seeds(4))
def test_graphs_of_any_kernels(seed, device, tmp_path):
    world = sloped_world(seed, tmp_path)
    store, tables = world.fill(eager(device, seed)), world.schema.tables.values()
    fields = {getattr(world.module, x.name): list(map(world.find, x.fields)) for x in tables}
    pin(random.Random(seed), store, fields, seed)
    compare_with_forward_mode(world, store, seed)
