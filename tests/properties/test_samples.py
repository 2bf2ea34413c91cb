"""Each device reads what the oracle does round a computed cell, whatever its layout."""

import random

import numpy as np
import pytest
from support.devices import COMPILED, WIDTHS, eager_store
from support.layouts import pin
from support.samples import Samples
from support.seeds import seeds

from relalg import Store

pytestmark = pytest.mark.devices(*COMPILED)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", seeds(24))
def test_a_device_samples_as_the_oracle_does(seed, tmp_path, device):
    rng = random.Random(seed)
    samples = Samples(seed, rng, tmp_path / f"samples_{seed}.py")
    store = samples.add_tables(eager_store(device, rng.choice(WIDTHS)))
    pin(rng, store, {samples.module.Cells: samples.fields}, rng.choice([0, 0, seed]))
    data, oracle = samples.data(), samples.add_tables(Store("python"))
    np.testing.assert_array_equal(samples.totals(store, data), samples.totals(oracle, data))
