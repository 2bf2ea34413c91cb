from __future__ import annotations

import functools
from typing import Literal

import numpy as np
import pytest
from support import crossings

from relalg import Array, Bool, Field, Int32, Relation, Row, Store, Vec3i, kernel
from relalg.demos import exact
from relalg.demos.exact import GRID


class Cases(Relation):
    points: Field[Cases, Array[Literal[5], Vec3i]]
    sign: Field[Cases, Int32]
    meets: Field[Cases, Bool]


@kernel
def orient(c: Row[Cases]) -> None:
    c.sign = exact.orientation(*list(c.points)[:4])


@kernel
def meet(c: Row[Cases]) -> None:
    p, q, *corners = c.points
    c.meets = exact.meets(p, q, corners)


def launch(device, function, points, field):
    assert 0 <= points.min() <= points.max() <= GRID
    store = Store(device)
    cases = store.add(Cases, len(points))
    store[Cases.points] = points
    function(cases)
    return store[field]


def signs(points, dtype):
    u, v, w = (points[:, 1:4] - points[:, :1]).astype(dtype).transpose(1, 2, 0)
    return np.sign(sum((u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2]) * w[i] for i in range(3)))


def sheared(points, rng):
    """Small points, spread over the grid by maps that keep volumes and so leave slivers."""
    found = []
    for each in points:
        for _ in range(400):
            i, j = rng.permutation(3)[:2]
            wider = each.copy()
            wider[:, i] += rng.integers(-60, 60) * each[:, j]
            if np.ptp(wider, axis=0).max() > GRID:
                break
            each = wider
        found.append(each - each.min(axis=0))
    return np.array(found)


@pytest.mark.slow
def test_orientations_are_exact_where_doubles_are_wrong(device):
    rng = np.random.default_rng(0)
    slivers = sheared(rng.integers(0, 3, (200, 5, 3)), rng)
    near = rng.integers(GRID // 4, GRID // 2, (200, 5, 3))  # on both sides of the filter's bound
    near[:, 3] = near[:, 1] + near[:, 2] - near[:, 0]
    near[:, 3] += rng.integers(-8, 9, (200, 3)) << rng.integers(0, 12, (200, 1))
    points = np.vstack([slivers, near, GRID * rng.integers(0, 2, (100, 5, 3))])
    expected = signs(points, object).astype(int)
    assert np.count_nonzero(signs(points, np.float64) * expected < 0) > 10
    np.testing.assert_array_equal(launch(device, orient, points, Cases.sign), expected)


@functools.cache
def hard_cases():
    """Tiny grids, where most cases touch or are flat, and then some of those as slivers."""
    rng = np.random.default_rng(1)
    shapes = [
        (3, 3, 3),
        (2, 2, 2),
        (5, 5, 1),
        (4, 1, 4),
        (1, 3, 3),
        (6, 1, 1),
        (1, 6, 1),
        (1, 1, 6),
    ]
    small = np.vstack([rng.integers(0, shape, (400, 5, 3)) for shape in shapes])
    points = np.vstack([small, sheared(small[::4], rng)])
    return points, np.array([crossings.meets(*case) for case in points])


@pytest.mark.slow
def test_meeting_agrees_with_linear_programming(device):
    points, expected = (a[:: 16 if device == "python" else 1] for a in hard_cases())
    assert 0.3 < expected.mean() < 0.7
    np.testing.assert_array_equal(launch(device, meet, points, Cases.meets), expected)


@pytest.mark.parametrize("scale", [1e-30, 1.0, np.nextafter(1, 2), 3.0, 1e30])
def test_snapping_fills_the_grid_and_moves_no_point_far(scale):
    points = scale * np.vstack([np.random.default_rng(0).random((50, 3)), [0, 0, 0], [1, 1, 1]])
    at, spacing = exact.snap(points, GRID)
    assert at.min() == 0
    assert GRID // 2 <= at.max() <= GRID
    assert np.abs(at * spacing - points).max() <= spacing / 2
