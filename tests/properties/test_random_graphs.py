"""Graphs equal their launches run one by one on the oracle, under every layout and strategy."""

import contextlib
import random
import re

import numpy as np
import pytest
from support import plans
from support.devices import COMPILED, WIDTHS, eager_store
from support.layouts import STRATEGIES, pin
from support.scatters import Mesh
from support.seeds import seeds
from support.sweeps import Chains, Sweeps
from support.worlds import World

from relalg import Graph, Store

pytestmark = pytest.mark.devices(*COMPILED)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(8))
def test_any_graph(seed, tmp_path, device):
    rng, world = random.Random(seed), World(1000 + seed, tmp_path, kernels=3)
    store = world.fill(
        eager_store(device, WIDTHS[seed % 3], 1 + seed % 5, STRATEGIES[seed % 4], synchronous=False)
    )
    oracle = world.fill(Store("python"))
    tables = {
        getattr(world.module, table.name): list(map(world.find, table.fields))
        for table in world.schema.tables.values()
    }
    pin(rng, store, tables, seed)
    plan = plans.random_plan(rng, lambda: plans.world_step(rng, world), 6)
    graph = plans.record(plan, Graph(store), store)
    for turn in range(2):
        graph.run()
        plans.run(plan, oracle)
        world.assert_equal(store, oracle, f"after run {turn} of\n{graph}")
        assert store[plans.dial] == oracle[plans.dial]
        for change in (world.change(), world.change()):
            change(store)
            change(oracle)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(12))
def test_scatters_on_a_mesh(seed, tmp_path, device):
    rng, strategy = random.Random(seed), STRATEGIES[seed % 4]
    mesh = Mesh(rng, tmp_path / f"mesh_{seed}.py")
    store = mesh.fill(
        eager_store(device, WIDTHS[seed % 3], 2 + seed % 5 % 4, strategy, synchronous=False)
    )
    oracle = mesh.fill(Store("python"))
    pin(rng, store, mesh.tables, seed)
    for kernel in mesh.scatters if device == "cpu" else ():
        text = kernel.explain(store.all(mesh.module.Cells), 0)
        assert re.search(rf"scatter +(a )?{strategy}", text), text
    scatters, rest = map(mesh.scatter, mesh.scatters), plans.random_plan(rng, mesh.step, 5, depth=1)
    plan = [*mesh.updates(), plans.Turn(1), *scatters, *rest]
    graph = plans.record(plan, Graph(store), store)
    assert "move + relax" in graph.explain()
    for turn in range(3):
        graph.run()
        plans.run(plan, oracle)
        for member in mesh.members:
            note = f"{member} after run {turn} of\n{graph}"
            np.testing.assert_array_equal(store[member], oracle[member], note)
        change = mesh.rekey()
        change(store)
        change(oracle)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", seeds(21))
def test_sweeps_tiled_in_time(seed, tmp_path, device):
    rng, threads = random.Random(seed), 1 + seed % 5
    sweeps = Sweeps(rng, tmp_path / f"sweeps_{seed}.py", threads)
    store, times = (
        eager_store(device, WIDTHS[seed % 3], threads, synchronous=False),
        rng.choice([2, 3, 5, 7, 12, 31]),
    )
    store.add(sweeps.grid, sweeps.shape)
    pin(rng, store, {sweeps.grid: sweeps.fields}, seed)
    graph = Graph(store)
    with graph.repeat(times):
        graph.call(sweeps.turn, store)
    assert ("tiled in time" in graph.explain()) == (device == "cpu")
    for _ in range(2):
        plans.run(loads := sweeps.loads(), store)
        graph.run()
        graph.run()
        expected = sweeps.expected([load.data for load in loads], 2 * times)
        for field, array in zip(sweeps.fields, expected, strict=True):
            np.testing.assert_array_equal(store[field], array, graph.explain())


@pytest.mark.devices("cpu")
@pytest.mark.sampled
@pytest.mark.parametrize("seed", seeds(15))
def test_chains_tiled_in_time_and_in_strips(seed, tmp_path, device):
    rng, threads = random.Random(seed), 1 + seed % 5
    chains = Chains(rng, tmp_path / f"chains_{seed}.py", threads)
    store, times = eager_store(device, WIDTHS[seed % 3], threads), (1, 3)[seed % 2]
    cells, graph = store.add(chains.grid, chains.shape), Graph(store)
    subsets = {name: cells.where(mask) for name, mask in chains.masks.items()}
    with graph.repeat(times) if times > 1 else contextlib.nullcontext():
        chains.record(graph, store, subsets)
    plans.run(loads := chains.loads(), store)
    graph.run()
    assert "tiled in time" in graph.explain()
    expected = chains.expected([load.data for load in loads], times)
    np.testing.assert_array_equal([store[x] for x in chains.fields], expected, graph.explain())


@pytest.mark.parametrize("seed", [1, 4])
def test_the_sweeps_in_numpy_are_those_of_the_oracle(seed, tmp_path):
    sweeps, oracle = Sweeps(random.Random(seed), tmp_path / f"plain_{seed}.py", 0), Store("python")
    oracle.add(sweeps.grid, sweeps.shape)
    plans.run([*(loads := sweeps.loads()), sweeps.turn], oracle)
    expected = sweeps.expected([load.data for load in loads], 1)
    np.testing.assert_array_equal([oracle[field] for field in sweeps.fields], expected)
