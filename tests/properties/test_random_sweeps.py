"""A random sweep computes what its rows would, run one by one in its `order` in plain Python.

RELALG_TEST_SEEDS=100:400 runs those seeds instead of the usual few.
"""

import random

import numpy as np
import pytest
from support import in_place, layouts
from support.devices import WIDTHS, eager_store
from support.seeds import seeds
from support.sources import import_source

from relalg import Graph, Store, sweep
from relalg.typed.fields import column_of


def some_of(rng, rows):
    share = rng.choice([1, 1, 0.7])
    return rows if share == 1 else rows.where(np.array([rng.random() < share for _ in rows.ids()]))


def check(rng, store, model, module, text, rows, table):
    step, times = sweep(module.step), rng.choice([1, 3])
    order = step.order(rows)
    assert sorted(order) == list(rows.ids())
    if times == 1:
        step(rows)
    else:
        graph = Graph(store)
        with graph.repeat(times):
            graph.call(step, rows)
        graph.run()
    model.run(text, table, np.tile(order, times))
    assert not model.differences(), text
    assert store[module.total] == model.value
    assert (sweep(module.step).order(rows) == order).all()  # though storage has moved the rows
    return order


@pytest.mark.parametrize("seed", seeds(12))
def test_on_a_mesh(seed, tmp_path, device):
    rng, table = random.Random(seed), ["Links", "Nodes", "Faces"][seed % 3]
    text = in_place.Writer(rng, table).text
    module = import_source(tmp_path / f"mesh_sweep_{seed}.py", in_place.MESH + text)
    relations, sizes = (module.Nodes, module.Links, module.Faces), [70, 100, 40]
    store = eager_store(device, rng.choice(WIDTHS), rng.randint(1, 4))
    for relation, size in zip(relations, sizes, strict=True):
        store.add(relation, size)
    layouts.pin(rng, store, in_place.fields(*relations), rng.choice([0, 0, seed]))
    model = in_place.Model(store, relations, seed)
    model.link(module, in_place.random_keys(rng, *sizes))
    if seed % 4 == 3:  # so the rows are not stored by colour
        store._context.storage.expect_changes(
            map(column_of, (module.Links.tail, module.Faces.corners))
        )
    check(rng, store, model, module, text, some_of(rng, store.all(vars(module)[table])), table)


@pytest.mark.parametrize("seed", seeds(12))
def test_on_a_grid(seed, tmp_path, device):
    rng, axes = random.Random(seed), 2 + (seed % 3 == 2) if seed % 12 < 9 else 1
    periodic = tuple(rng.random() < 0.5 for _ in range(axes))
    shape = (*(rng.randint(1, 14 // axes) for _ in range(axes - 1)), rng.choice([2, 7, 11, 16, 37]))
    shape = (*[3] * (axes - 1), 131) if seed % 4 == 1 else shape
    steps = [str(tuple(rng.choice([-2, -1, -1, 0, 0, 1, 1]) for _ in shape)) for _ in range(4)]
    text = in_place.Writer(rng, "Cells", [*steps[:3], steps[2] + steps[3]][: 2 + seed % 3]).text
    source = in_place.grid_schema(periodic) + text
    module = import_source(tmp_path / f"grid_sweep_{seed}.py", source)
    store = eager_store(device, rng.choice(WIDTHS), rng.randint(1, 4))
    rows = some_of(rng, store.add(module.Cells, shape))
    layouts.pin(rng, store, in_place.fields(module.Cells), rng.choice([0, 0, seed]))
    model = in_place.Model(store, [module.Cells], seed)
    model.lay_out(shape, periodic)
    order = check(rng, store, model, module, text, rows, "Cells")
    plain = Store("python").add(module.Cells, shape)
    assert (sweep(module.step).order(plain.where(np.isin(plain.ids(), order))) == order).all()
