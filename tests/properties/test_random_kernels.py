"""Each device computes what the oracle does, for random kernels and whatever happens between them.

RELALG_TEST_SEEDS=100:400 runs those seeds instead of the usual few.
"""

import pytest
from support.devices import COMPILED, WIDTHS, eager_store
from support.seeds import seeds
from support.worlds import USUAL_SEEDS, USUAL_STEPS, World

from relalg import Store

pytestmark = pytest.mark.devices(*COMPILED)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(len(USUAL_SEEDS)))
def test_a_device_equals_the_oracle(seed, tmp_path, device):
    world = World(seed, tmp_path)
    # Any fifteen seeds in a row pair each width with each number of threads.
    store = world.fill(
        eager_store(device, WIDTHS[seed % 3], threads=1 + seed % 5, synchronous=False)
    )
    oracle = world.fill(Store("python"))
    for number, step in enumerate(world.steps(USUAL_STEPS)):
        step(oracle)
        step(store)
        world.assert_equal(store, oracle, f"after step {number}, {step}")
