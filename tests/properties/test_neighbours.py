"""`Neighbours` finds what brute force does, for random clouds, radii and periods."""

import numpy as np
import pytest
from support.clouds import Cloud, brute_force, cloud_of
from support.devices import EACH_WIDTH, GPUS
from support.seeds import seeds

from relalg import Global

SHAPES = "even", "lumps", "far", "outliers", "lattice", "one point", "flat", "not finite"


def points_of(rng, shape, count, axes):
    """Multiples of 1/64, so that distances are exact and no pair is in doubt."""
    points = rng.uniform(-5, 9, (count, axes)) * rng.choice([0.3, 1])
    if shape == "lumps":
        points = points / 4 + rng.integers(-300, 300, (4, axes))[rng.integers(0, 4, count)]
    elif shape == "far":
        points = points + rng.choice([-1e5, 3e6, 5e9, 1e15], axes)
    elif shape == "lattice":
        points = np.rint(points / 2)
    elif shape == "one point":
        points[:] = points[:1]
    elif shape == "flat":
        points[:, rng.integers(axes)] = 0
    points, odd = np.rint(64 * points) / 64, rng.random((count, axes)) < 0.04
    if shape in ("outliers", "not finite"):
        values = [1e9, -1e18, 3e38] if shape == "outliers" else [np.nan, np.inf, -np.inf]
        points[odd] = rng.choice(values, odd.sum())
    return points


@pytest.mark.devices("python", *EACH_WIDTH, *GPUS)
@pytest.mark.parametrize("seed", seeds(4))
@pytest.mark.slow("python")
@pytest.mark.sampled
def test_both_forms_of_loop_equal_brute_force(device, seed):
    rng = np.random.default_rng([seed, len(device), ord(device[-1])])
    axes, dtype = 2 + seed % 2, (np.float32, np.float64)[seed // 2 % 2]
    lengths = [rng.choice([None, 4.0, 6.5, 40.0]) for _ in range(axes)]
    period = [None, lengths, 4.0][seed % 3]
    count, schema = 16 if device == "python" else 400, cloud_of(axes, dtype)
    members = rng.random(count) < 0.6 if rng.random() < 0.4 else np.ones(count, bool)
    radius = Global(schema.real)
    cloud = Cloud(device, schema, count, count // 2, radius, period, members)
    for shape in SHAPES:
        both = points_of(rng, shape, count + count // 2, axes).astype(dtype)
        points, probes, reach = both[:count], both[count:], rng.choice([0.25, 0.75, 1, 1.375, 2])
        cloud.store[radius] = reach
        near, ways = brute_force(points, probes, reach, period)
        cloud.check(points, probes, near & members, ways, shape)
