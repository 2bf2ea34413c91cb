"""Random counted loops and computed indices give the oracle's results on every device."""

import numpy as np
import pytest
from support import loops
from support.devices import WIDTHS, cpu_store, eager_store
from support.seeds import seeds


def results(device, seed, kernel):
    store = eager_store(device, WIDTHS[seed % 3])
    kernel(*loops.fill(store, seed))
    return [store[field] for field in loops.RESULTS]


@pytest.mark.devices("cpu", "wgpu", "cuda")
@pytest.mark.parametrize("seed", seeds(24))
def test_a_device_agrees_with_the_oracle(device, seed):
    kernel = loops.random_kernel(seed)
    for found, expected in zip(
        *(results(x, seed, kernel) for x in (device, "python")), strict=True
    ):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(6))
def test_ranks_agree_with_one_process(comm, seed):
    kernel, found = loops.random_kernel(seed), []
    for store in cpu_store(), cpu_store(comm=comm):
        kernel(*loops.fill(store, seed))
        found.append([store[field] for field in loops.RESULTS])
    for pair in zip(*found, strict=True):
        np.testing.assert_array_equal(*pair)
