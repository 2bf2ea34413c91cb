"""The usual seeds reach all that the generator is meant to, and a wrong value would be seen."""

import numpy as np
import pytest
from support.devices import COMPILED, eager_store
from support.kernels import REDUCTIONS
from support.schemas import SCALARS
from support.worlds import USUAL_SEEDS, USUAL_STEPS, World, leaf_views

from relalg import Store
from relalg.backends.memory import PLANAR
from relalg.storage.tables import Use

FAMILIES = ["scalar", "vector", "matrix", "struct", "tuple"]
FEATURES = {
    *(f"{verb} {what}" for verb in ("read", "write") for what in (*SCALARS, *FAMILIES)),
    *(f"{place} {sign}" for place in ("scatter", "global") for sign in REDUCTIONS),
    *(f"{verb} {what}" for verb in ("load", "swap", "copy") for what in ("keys", "values")),
    *(f"write {keys}" for keys in ("key", "nullable key", "tuple of keys")),
    *(f"query on a {keys}" for keys in ("key", "nullable key", "tuple of keys", "struct")),
    *("query on the own row", "query on another row", "nested query", "intersected query"),
    *("even degrees", "random degrees", "skewed degrees"),
    *("branch", "nested branch", "conditional expression", "short circuit"),
    *("while", "fixed range", "dynamic range", "break", "continue", "return"),
    *("break in a query", "continue in a query", "return in a query"),
    *("gather", "gather through several keys", "nullable key followed", "keys compared"),
    *("key carried round a loop", "dynamic index", "row_id", "linear algebra"),
    *("offset in 1D", "offset in 2D", "offset in 3D", "dynamic offset"),
    *("periodic axis", "clamped axis"),
    *("locate", "affine", "index", "grid_size", "parameter", "global read"),
    *("launch", "subset", "empty subset", "empty table"),
    *("borrow in host order", "borrow in storage order"),
}


@pytest.mark.slow
def test_the_usual_seeds_reach_every_feature(tmp_path):
    reached = set()
    for seed in USUAL_SEEDS:
        world = World(seed, tmp_path)
        world.steps(USUAL_STEPS)
        reached |= world.features
    assert reached == FEATURES


@pytest.mark.slow
@pytest.mark.devices(*COMPILED)
def test_rows_are_renumbered_and_fields_repacked_between_steps(tmp_path, device):
    reached = set()
    for seed in USUAL_SEEDS:
        world = World(seed, tmp_path)
        store = world.fill(eager_store(device, synchronous=False))
        storage = store._context.storage
        columns = [store._column(world.find(member)) for member in world.schema.fields]
        before = [column.places[0].packing for column in columns]
        for kernel in world.kernels:
            world.launch(kernel)(store)
        facts = {
            "repacked": before != [column.places[0].packing for column in columns],
            "renumbered": any(rows.order is not None for rows in storage.tables.values()),
            "sliced": bool(storage.slicings),
            "planes at offsets": any(
                Use.OFFSETS in c.uses and c.places[0].capacity for c in columns
            ),
            "records on a grid": any(
                old.lanes == PLANAR != column.places[0].packing.lanes
                for old, column in zip(before, columns, strict=True)
            ),
        }
        reached |= {name for name, holds in facts.items() if holds}
        if reached == set(facts):
            break
    assert reached == {"repacked", "renumbered", "sliced", "planes at offsets", "records on a grid"}


def test_a_seed_gives_one_world(tmp_path):
    first = World(3, tmp_path)
    text = first.path.read_text()
    second = World(3, tmp_path)
    assert second.path.read_text() == text
    stores = [world.fill(Store("python")) for world in (first, second)]
    for member in first.schema.fields:
        assert np.array_equal(stores[0][first.find(member)], stores[1][second.find(member)])


def test_one_wrong_scalar_is_seen(tmp_path):
    world = World(3, tmp_path)
    expected, plane = world.fill(Store("python")), world.schema.tables["Plane"]
    for member in plane.fields[:5]:
        store = world.fill(Store("python"))
        with store.borrow(world.find(member)) as array:
            last = leaf_views(array, 2)[-1]
            last[-1, -1] = not last[-1, -1]
        with pytest.raises(AssertionError, match=f"Plane.{member.name}"):
            world.assert_equal(store, expected)
