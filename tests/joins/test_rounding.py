"""On the CPU a body rounds alike under every traversal, so that none finds other pairs."""

from __future__ import annotations

import numpy as np
import pytest
from support.joins import Balls, Found

from relalg import BVH, Box3, Field, Scan, SpatialHash, Store, Vec3f, emit, join, row_id

square = Field(Balls, Vec3f)


def box(ball):
    return Box3.around(ball.pos, margin=1)


def cell(ball):
    return ball.count


@pytest.mark.sampled
@pytest.mark.parametrize(
    "residue",
    [
        lambda a, b: a.radius * a.radius - square[b].x,
        lambda a, b: square[a].x - b.radius * b.radius,
        lambda a, b: square[b].y + a.radius * a.radius,
    ],
)
def test_a_product_that_one_nest_hoists_and_another_does_not(residue):
    @join
    def find(a, b):
        if residue(a, b) != 0:
            row = emit(Found)
            row.a, row.b, row.step = row_id(a), row_id(b), Vec3f(residue(a, b), 0, 0)

    store, radii = Store(), np.resize(np.float32([0.31, 0.7, 0.5]), 20)
    balls, _ = store.add(Balls, 20), store.add(Found)
    store[Balls.radius], store[square] = radii, np.outer(radii * radii, [1, -1, 0])
    find(balls, balls)
    scanned = [store[field] for field in (Found.a, Found.b, Found.step)]
    left, right = (radii[ids] ** 2 for ids in scanned[:2])
    np.testing.assert_allclose(scanned[2][:, 0], left - right, atol=1e-7)
    assert np.sum(left != right) == np.triu(radii[:, None] != radii).sum()
    tree = BVH(box)
    for indexes in (tree, tree), (SpatialHash(cell), Scan(cell)):
        find.using(*indexes)(balls, balls)
        for field, wanted in zip((Found.a, Found.b, Found.step), scanned, strict=True):
            np.testing.assert_array_equal(store[field], wanted)
