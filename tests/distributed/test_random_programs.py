"""Generated kernels and graphs give on any number of ranks what the oracle gives on one.

RELALG_TEST_SEEDS=100:400 runs those seeds instead of the usual few.
"""

import random

import numpy as np
import pytest
from support import plans
from support.devices import eager_store
from support.graph_gradients import compare_with_forward_mode, sloped_world
from support.layouts import pin
from support.scatters import Mesh
from support.seeds import seeds
from support.worlds import World

from relalg import DeviceError, Graph, Store

WALK = "key carried round a loop"


def world_of(comm, seed, folder, kernels=4):
    (own := folder / str(comm.rank)).mkdir()
    return World(seed, own, kernels)


def filled(comm, world, seed, device):
    """Every third seed scatters the rows of some tables over the ranks at random."""
    store = world.fill(eager_store(device, threads=1 + seed % 2, synchronous=False, comm=comm))
    numbers = np.random.default_rng(seed)
    for table in world.schema.tables.values() if seed % 3 == 0 else ():
        if numbers.random() < 0.6:
            ranks = numbers.integers(0, comm.size, table.shape)
            store.partition(getattr(world.module, table.name), ranks)
    return store


def drop_walkers(world, store):
    for kernel, relation in list(world.kernels.items()):
        try:
            kernel.explain(store.all(relation), 0, 0.0, code="ir")
        except DeviceError as error:
            assert WALK in world.features and "round a loop" in str(error)  # noqa: PT017, PT018
            del world.kernels[kernel]
    assert world.kernels


def check_kernels(comm, seed, folder, device):
    world = world_of(comm, seed, folder)
    drop_walkers(world, world.fill(Store("python", comm=comm)))
    store, oracle = filled(comm, world, seed, device), world.fill(Store("python"))
    for number, step in enumerate(world.steps(10)):
        step(oracle)
        step(store)
        if number % 3 == 0:
            world.assert_equal(store, oracle, f"after step {number}, {step}")
    world.assert_equal(store, oracle, "at the end")


@pytest.mark.sampled
@pytest.mark.parametrize("seed", seeds(6))
def test_kernels_in_the_interpreter(comm, seed, tmp_path):
    check_kernels(comm, 4 * seed + comm.size, tmp_path, "python")


@pytest.mark.parametrize("seed", seeds(3))
def test_compiled_kernels(comm, seed, tmp_path):
    check_kernels(comm, 5000 + 4 * seed + comm.size, tmp_path, "cpu")


@pytest.mark.slow
@pytest.mark.ranks(2, 3)
@pytest.mark.devices("wgpu", "cuda")
@pytest.mark.parametrize("seed", seeds(1))
def test_kernels_on_a_gpu_in_each_rank(comm, seed, tmp_path, device):
    check_kernels(comm, 7000 + 4 * seed + comm.size, tmp_path, device)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("seed", seeds(2))
def test_graphs_under_pinned_layouts(comm, seed, tmp_path):
    seed = 9000 + 4 * seed + comm.size
    rng, world = random.Random(seed), world_of(comm, seed, tmp_path, kernels=3)
    drop_walkers(world, world.fill(Store("python", comm=comm)))
    store, oracle = filled(comm, world, seed, "cpu"), world.fill(Store("python"))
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
        for change in (world.change(), world.change()):
            change(store)
            change(oracle)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("strategy", ["gather", "owners"])
def test_scatters_on_a_mesh(comm, strategy, tmp_path):
    (own := tmp_path / str(comm.rank)).mkdir()
    mesh = Mesh(random.Random(comm.size), own / "mesh.py")
    store = mesh.fill(eager_store("cpu", threads=2, scatter=strategy, comm=comm))
    oracle = mesh.fill(Store("python"))
    scatters = [mesh.scatter(kernel) for kernel in mesh.scatters]
    for step in (*scatters, *mesh.updates(), *scatters, mesh.rekey(), *scatters):
        step(store)
        step(oracle)
    for field in (field for fields in mesh.tables.values() for field in fields):
        np.testing.assert_array_equal(store[field], oracle[field], err_msg=str(field))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("seed", seeds(2))
def test_gradients_of_graphs(comm, seed, tmp_path):
    (own := tmp_path / str(comm.rank)).mkdir()
    world = sloped_world(seed, own)
    drop_walkers(world, world.fill(Store("python", comm=comm)))
    compare_with_forward_mode(world, filled(comm, world, seed, "cpu"), seed)
