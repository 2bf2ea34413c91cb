"""Every device equals the oracle on random reductions into globals at computed indices."""

import random

import numpy as np
import pytest
from support.bins import bins_source
from support.devices import COMPILED, WIDTHS, eager_store
from support.seeds import seeds
from support.sources import import_source


@pytest.mark.devices(*COMPILED)
@pytest.mark.parametrize("seed", seeds(24))
def test_random_bins(device, seed, tmp_path):
    module = import_source(tmp_path / f"bins{seed}.py", bins_source(random.Random(seed)))
    found = []
    for store in eager_store("python"), eager_store(device, WIDTHS[seed % 3], 1 + seed % 4):
        rng, rows = np.random.default_rng(seed), store.add(module.Samples, 75)
        store[module.Samples.i], store[module.Samples.j] = rng.integers(100, size=(2, 75))
        table = store[module.table]
        store[module.table] = rng.integers(2 if table.dtype == bool else 9, size=table.shape)
        start = np.zeros_like(store[module.bins])
        start[...] = 1
        store[module.bins] = start
        module.tally(rows.where(rng.random(75) < 0.9))
        found.append(store[module.bins])
    np.testing.assert_array_equal(*found)
