"""Ranks combine what they reduce into a global at computed indices."""

import random

import numpy as np
import pytest
from support.bins import bins_source
from support.devices import cpu_store
from support.seeds import seeds
from support.sources import import_source


@pytest.mark.parametrize("seed", seeds(6))
def test_random_bins(comm, seed, tmp_path):
    module = import_source(
        tmp_path / f"bins{seed}_{comm.rank}.py", bins_source(random.Random(seed))
    )
    found = []
    for store in cpu_store(), cpu_store(comm=comm):
        rng, rows = np.random.default_rng(seed), store.add(module.Samples, 75)
        store[module.Samples.i], store[module.Samples.j] = rng.integers(100, size=(2, 75))
        store[module.table] = rng.integers(2, size=store[module.table].shape)
        store[module.bins] = np.ones_like(store[module.bins])
        module.tally(rows)
        found.append(store[module.bins])
    np.testing.assert_array_equal(*found)
