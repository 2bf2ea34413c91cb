"""A random kernel does over a worklist, or beside an emit, what the oracle does without."""

import numpy as np
import pytest
from support.devices import COMPILED, WIDTHS, eager_store
from support.seeds import seeds
from support.worlds import World

from relalg import Field, Graph, Int32, Relation, Store, Worklist, emit, kernel, row_id
from relalg.frontend.specialiser import specialiser_of
from relalg.worklists import programs

pytestmark = [pytest.mark.devices(*COMPILED), pytest.mark.slow]


class Notes(Relation):
    number: "Field[Notes, Int32]"


def launches(seed, folder, device):
    """Two stores, and for each kernel its relation and some of the rows."""
    world, rng = World(seed, folder, kernels=2), np.random.default_rng(seed)
    store = world.fill(eager_store(device, WIDTHS[seed % 3], threads=1 + seed % 3))
    oracle = world.fill(Store("python"))
    for each, relation in world.kernels.items():
        mask = rng.random(len(store.all(relation))) < rng.choice([0.2, 0.9])
        yield store, each, store.all(relation).where(mask)
        each(oracle.all(relation).where(mask), 3, 1.25)
        world.assert_equal(store, oracle)


def run(store, each, over, *, in_graph):
    if in_graph:
        graph = Graph(store)
        graph.call(each, over, 3, 1.25)
        graph.run()
    else:
        each(over, 3, 1.25)


@pytest.mark.parametrize("seed", seeds(3))
def test_over_a_worklist(seed, tmp_path, device, monkeypatch):
    monkeypatch.setattr(programs, "weight", lambda *_: 1)  # else no heavy kernel would be listed
    for store, each, rows in launches(seed, tmp_path, device):
        run(store, each, Worklist(rows), in_graph=seed % 2)


@pytest.mark.parametrize("seed", seeds(2))
def test_beside_an_emit(seed, tmp_path, device):
    for number, (store, each, rows) in enumerate(launches(seed, tmp_path, device)):

        def noting(r, n: int, t: float, body=specialiser_of(each).function):  # noqa: B008
            body(r, n, t)
            emit(Notes).number = row_id(r)

        if not number:
            store.add(Notes)
        run(store, kernel(noting), rows, in_graph=seed % 2)
        assert store[Notes.number].tolist() == rows.ids().tolist()
