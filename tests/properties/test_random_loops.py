"""Random counted loops and computed indices give the oracle's results on every device."""

import numpy as np
import pytest
from support import loops
from support.devices import WIDTHS, eager_store
from support.seeds import seeds


def results(device, seed, kernel):
    store = eager_store(device, WIDTHS[seed % 3])
    kernel(*loops.fill(store, seed))
    return [store[field] for field in loops.RESULTS]


@pytest.mark.devices("cpu", "wgpu", "cuda")
@pytest.mark.parametrize("seed", seeds(18))
def test_a_device_agrees_with_the_oracle(device, seed):
    kernel = loops.random_kernel(seed)
    for found, expected in zip(
        *(results(x, seed, kernel) for x in (device, "python")), strict=True
    ):
        np.testing.assert_array_equal(found, expected)
