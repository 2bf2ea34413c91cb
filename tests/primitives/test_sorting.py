"""Sums and sorts on every device, against NumPy."""

import numpy as np
import pytest
from support.devices import eager_store

from relalg.primitives import grouping, scan, sorting
from relalg.primitives.workspace import Workspace


@pytest.fixture
def space(device):
    return Workspace(eager_store(device)._context, "test")


@pytest.mark.parametrize("count", [1, 31, 32, 33, 1025, 2100])
def test_running_sums(space, count):
    counts = np.random.default_rng(count).integers(0, 50, count)
    space.write(scan.COUNTS, counts)
    scan.accumulate(space, count)
    assert scan.accumulated(space) == (counts.sum(), counts.max())
    np.testing.assert_array_equal(space.read(scan.COUNTS, count)[0], np.cumsum(counts) - counts)


def test_a_sum_that_would_overflow_stops_at_the_most(space):
    space.write(scan.COUNTS, np.full(100, 2**30))
    scan.accumulate(space, 100)
    assert scan.accumulated(space) == (scan.MOST, 2**30)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("width", "count", "bins"), [(2, 0, 5), (2, 300, 90), (3, 330, 1), (4, 400, 3)]
)
def test_sorting_drops_holes_and_orders_the_rest(space, width, count, bins):
    rng = np.random.default_rng(count)
    items = rng.integers(-2, 3, (width, count))
    items[0], items[-1] = rng.integers(-1, bins, count), rng.permutation(count)
    space.reserve(grouping.ungrouped(width), count)
    for place, values in zip(space.places(grouping.ungrouped(width)), items, strict=True):
        place.view().reshape(-1)[:count] = values
    kept = items[:, items[0] >= 0]
    assert sorting.sort(space, width, count, bins) == kept.shape[1]
    found = space.read(sorting.in_order(width), kept.shape[1])
    np.testing.assert_array_equal(found, kept[:, np.lexsort(kept[::-1])])
