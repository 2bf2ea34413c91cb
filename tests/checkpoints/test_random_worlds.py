"""A random program that is saved and loaded between its steps agrees with the oracle."""

import random

import pytest
from support.checkpoints import read
from support.devices import COMPILED, WIDTHS, eager_store
from support.layouts import STRATEGIES, pin
from support.seeds import seeds
from support.worlds import World

from relalg import Store

pytestmark = pytest.mark.devices(*COMPILED)


def hidden_state(path):
    """The hints, less where fields lie in a record, which closes up when one has left it."""
    manifest = read(path)
    for table in manifest["hints"]["tables"]:
        for field in table["fields"]:
            del field["offset"]
    return manifest


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(4))
def test_any_program(seed, tmp_path, device):
    world, first, second = World(2000 + seed, tmp_path, kernels=3), tmp_path / "a", tmp_path / "b"
    store = world.fill(
        eager_store(device, WIDTHS[seed % 3], 1 + seed % 5, STRATEGIES[seed % 4], synchronous=False)
    )
    oracle = world.fill(Store("python"))
    tables = {
        getattr(world.module, table.name): list(map(world.find, table.fields))
        for table in world.schema.tables.values()
    }
    if seed % 2:
        pin(random.Random(seed), store, tables, seed)
    for step in world.steps(8):
        step(oracle)
        step(store)
        store.save(first)
        store.load(first)
        store.save(second)
        assert hidden_state(first) == hidden_state(second)
        world.assert_equal(store, oracle)
