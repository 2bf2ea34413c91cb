"""Exported kernels and graphs equal the oracle, also on other data than they were exported with.

RELALG_TEST_SEEDS=100:400 runs those seeds instead of the usual few.
"""

import contextlib
import random

import numpy as np
import pytest
from support import plans
from support.devices import cpu_store
from support.large_values import Case
from support.layouts import STRATEGIES, pin
from support.scatters import Mesh
from support.seeds import seeds
from support.steps import Launch, Load
from support.sweeps import Chains, Sweeps
from support.worlds import World

from relalg import Graph, Store, export


def name_of(module, thing):
    found = (name for name, value in vars(module).items() if value is thing)
    return next(found, None) or thing._column.name


def opened(library, example, module, things, threads):
    """A store of the library's, with the example's data."""
    sizes = {table.name: rows.shape for table, rows in example._context.storage.tables.items()}
    store = export.load(library).store(sizes, threads=threads)
    for thing in things:
        store[name_of(module, thing)] = example[thing]
    return store


def assert_equal(store, oracle, module, things, note):
    for thing in things:
        name = name_of(module, thing)
        np.testing.assert_array_equal(store[name], oracle[thing], err_msg=f"{name}, {note}")


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(6))
def test_kernels_swaps_and_loads(seed, tmp_path):
    rng, world = random.Random(seed), World(3000 + seed, tmp_path)
    example, oracle = world.fill(cpu_store()), world.fill(Store("python"))
    things = [world.find(member) for member in world.schema.fields + world.schema.globals]
    tables = {
        getattr(world.module, table.name): list(map(world.find, table.fields))
        for table in world.schema.tables.values()
    }
    pin(rng, example, tables, seed)
    module = export.Module("world", example)
    module.name(**{member.name: world.find(member) for member in world.schema.globals})
    for i, (kernel, relation) in enumerate(world.kernels.items()):
        rows = example.all(relation)
        module.name(**{f"some{i}": (some := rows.where(np.ones(len(rows), bool)))})
        module.kernel(f"all{i}", kernel, rows, 0, 0.0)
        module.kernel(f"over{i}", kernel, some, 0, 0.0)
    for relation, fields in tables.items():
        for name, a, b in ("values", fields[0], fields[4]), ("keys", fields[5], fields[-1]):
            (graph := Graph(example)).swap(a, b)
            module.graph(f"swap_{relation.__name__}_{name}", graph)
    store = opened(module.write(tmp_path), oracle, world.module, things, 1 + seed % 4)

    for step in world.steps(25):
        if isinstance(step, Launch):
            i = list(world.kernels).index(step.kernel)
            if step.mask is not None:
                store.choose(f"some{i}", np.flatnonzero(step.mask))
            store.run(f"all{i}" if step.mask is None else f"over{i}", *step.arguments)
            step(oracle)
        elif isinstance(step, Load):
            store[name_of(world.module, step.target)] = step.data
            step(oracle)
        else:
            relation, is_keys = rng.choice(list(tables)), rng.random() < 0.5
            store.run(f"swap_{relation.__name__}_{'keys' if is_keys else 'values'}")
            oracle.swap(*(tables[relation][i] for i in ((5, -1) if is_keys else (0, 4))))
        assert_equal(store, oracle, world.module, things, f"after {step} in {world.path}")


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(4))
def test_graphs_of_scatters_on_a_mesh_of_another_size(seed, tmp_path):
    rng = random.Random(seed)
    mesh = Mesh(rng, tmp_path / f"mesh_{seed}.py")
    example, m = mesh.fill(cpu_store(scatter=STRATEGIES[seed % 4])), mesh.module

    def leaf():
        step = mesh.step()
        return leaf() if isinstance(step, Load) or getattr(step, "mask", None) is not None else step

    plan = [*map(mesh.scatter, mesh.scatters), *plans.random_plan(rng, leaf, 6)]
    module = export.Module("mesh", example)
    module.name(total=m.total, dial=plans.dial)
    module.graph("go", plans.record(plan, Graph(example), example))
    library = module.write(tmp_path)

    for threads in 2, 5:
        oracle = mesh.resized().fill(Store("python"))
        store = opened(library, oracle, m, mesh.members, threads)
        for _ in range(2):
            store.run("go")
            plans.run(plan, oracle)
            assert_equal(store, oracle, m, mesh.members, f"on {threads} threads")
            assert store["dial"] == oracle[plans.dial]


@pytest.mark.parametrize("seed", seeds(5))
def test_sweeps_tiled_in_time(seed, tmp_path):
    rng, threads = random.Random(seed), 1 + seed % 5
    sweeps, example = Sweeps(rng, tmp_path / f"sweeps_{seed}.py", threads), cpu_store()
    example.add(sweeps.grid, (3,) * len(sweeps.shape))
    pin(rng, example, {sweeps.grid: sweeps.fields}, seed)
    graph, times = Graph(example), rng.choice([3, 5, 7, 12, 31])
    with graph.repeat(times):
        graph.call(sweeps.turn, example)
    module = export.Module("sweeps", example)
    module.graph("go", graph)
    store = export.load(module.write(tmp_path)).store({"Cells": sweeps.shape}, threads=threads)
    names, arrays = [f"Cells.{name}" for name in "uvw"], [load.data for load in sweeps.loads()]
    for name, array in zip(names, arrays, strict=True):
        store[name] = array
    store.run("go"), store.run("go")
    np.testing.assert_array_equal([store[x] for x in names], sweeps.expected(arrays, 2 * times))


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(6))
def test_chains_tiled_in_time_and_in_strips(seed, tmp_path):
    rng, threads, times = random.Random(seed), 1 + seed % 5, (1, 3)[seed % 2]
    chains, example = Chains(rng, tmp_path / f"chains_{seed}.py", threads), cpu_store()
    cells, graph = example.add(chains.grid, (3, 3, 3)), Graph(example)
    subsets = {name: cells.where(np.arange(27) == i) for i, name in enumerate(chains.masks)}
    with graph.repeat(times) if times > 1 else contextlib.nullcontext():
        chains.record(graph, example, subsets)
    module = export.Module("chains", example)
    module.name(**subsets)
    module.graph("go", graph)
    store = export.load(module.write(tmp_path)).store({"Cells": chains.shape}, threads=threads)
    names, arrays = [f"Cells.{name}" for name in "uvw"], [load.data for load in chains.loads()]
    for name, array in zip(names, arrays, strict=True):
        store[name] = array
    for name, mask in chains.masks.items():
        store.choose(name, np.flatnonzero(mask))
    store.run("go"), store.run("go")
    np.testing.assert_array_equal([store[x] for x in names], chains.expected(arrays, 2 * times))


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(3))
def test_large_values(seed, tmp_path):
    case, example = Case(seed, tmp_path), cpu_store()
    rows, m = case.fill(example), case.module
    names = "seed", "out", "given", "m", "v", "items", "sums", "links"
    things = [*(getattr(m.Things, name) for name in names), m.bins, m.totals, m.table]
    module = export.Module("large", example)
    module.name(bins=m.bins, totals=m.totals, table=m.table)
    module.kernel("body", case.kernel, rows)
    store = opened(module.write(tmp_path), example, m, things, 1 + seed % 3)
    store.run("body")
    for thing in things:
        example[thing] = store[name_of(m, thing)]
    case.check(example)
