from __future__ import annotations

import itertools

import numpy as np
import pytest
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from relalg import Field, Relation, Row, Store, kernel
from relalg.demos.tower_shapes import BIAS, MARGIN, Manifold, Shape, touch

SIGNS = np.array(list(itertools.product((-1, 1), repeat=3)))


class Cases(Relation):
    a: Field[Cases, Shape]
    b: Field[Cases, Shape]
    answer: Field[Cases, Manifold]


@kernel
def answer(case: Row[Cases]) -> None:
    case.answer = touch(case.a, case.b)


def answers(a, b):
    store = Store("cpu")
    cases = store.add(Cases, len(b["centre"]))
    store[Cases.a], store[Cases.b] = a, b
    answer(cases)
    return store[Cases.a], store[Cases.b], store[Cases.answer]


def corners(box):
    return box["centre"] + (SIGNS * box["half"].astype(float)) @ box["axes"]


def outside(box, points):
    """Zero on the surface."""
    return (abs((points - box["centre"]) @ box["axes"].T) - box["half"]).max(axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("turns", ["any", "about z", "slight"])
def test_random_boxes_touch_as_the_hull_of_their_differences_says(turns):
    random, count = np.random.default_rng(0), 400
    scale = {"any": 3, "about z": [0, 0, 3], "slight": 0.01}[turns]
    a, b = (
        {
            "centre": random.uniform(-0.4, 0.4, (count, 3)),
            "axes": Rotation.from_rotvec(random.normal(size=(count, 3)) * scale).as_matrix(),
            "half": random.uniform(0.05, 0.4, (count, 3)),
        }
        for _ in "ab"
    )
    differences = [
        (corners(p)[:, None] - corners(q)).reshape(-1, 3)
        for p, q in zip(*answers(a, b)[:2], strict=True)
    ]
    # The origin is as deep in the hull as the boxes are in each other. Those that overlap are
    # drawn apart until they do so only a little, as in a simulation.
    planes = [ConvexHull(points).equations for points in differences]
    nearest = np.array([each[each[:, 3].argmax()] for each in planes])
    gaps = np.maximum(nearest[:, 3], -0.005)
    b["centre"] += (gaps - nearest[:, 3])[:, None] * nearest[:, :3]
    assert (gaps < 0).sum() > 100 < (gaps > 2 * MARGIN).sum()

    for p, q, found, gap in zip(*answers(a, b), gaps, strict=True):
        if gap > 2 * MARGIN:
            assert not found["found"]
        elif gap < -2 * BIAS:
            assert found["found"]
            normal, between = found["normal"], found["on_b"] - found["on_a"]
            along = (corners(q) @ normal).min() - (corners(p) @ normal).max()
            assert gap - BIAS - 1e-4 < along < gap + 1e-5
            assert abs(outside(p, found["on_a"])).max() < 2e-4
            assert abs(outside(q, found["on_b"])).max() < 2e-4
            assert along - 2e-4 < (between @ normal).min() < 0
            assert (between @ normal).max() < MARGIN


ROOT = 0.5 * np.sqrt(2)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("centre", "degrees", "half", "expected"),
    [
        ((0, 0, 1), 0, 0.5, itertools.product((-0.5, 0.5), (-0.5, 0.5), [0.5])),
        ((0.3, -0.4, 1), 0, 0.5, itertools.product((-0.2, 0.5), (-0.5, 0.1), [0.5])),
        ((3, 2, -30.5), (0, 0, 20), 30, itertools.product((-0.5, 0.5), (-0.5, 0.5), [-0.5])),
        ((0.2, 0, 0.5 + ROOT), (45, 0, 0), 0.5, [(-0.3, 0, 0.5), (0.5, 0, 0.5)]),
        ((0.5 + ROOT, 0, 1), (0, 0, 45), 0.501, [(0.5, 0, 0.5)]),
    ],
    ids=["stacked", "shifted", "on a floor", "on an edge", "by a corner"],
)
def test_a_cube_is_touched_at_the_corners_of_the_patch(centre, degrees, half, expected):
    axes = Rotation.from_rotvec(np.broadcast_to(degrees, 3).copy(), degrees=True).as_matrix().T
    cube = {"centre": 0, "axes": np.eye(3), "half": 0.5}
    (found,) = answers(cube, {"centre": [centre], "axes": axes, "half": half})[2]
    assert found["found"]
    assert set(map(tuple, found["on_a"].astype(float).round(2))) == set(expected)
