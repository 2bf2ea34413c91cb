"""Finding the tet that holds each of many points."""

from __future__ import annotations

import itertools

import numpy as np

from relalg import DataError
from relalg.domains._checks import first
from relalg.domains._shapes import Ids
from relalg.domains._volumes import Reals, dots, lengths

_BATCH = 1 << 15  # points at a time, since each has some dozens of candidates


def locate_in_tets(points: Reals, corners: Reals, reach: float) -> tuple[Ids, Reals]:
    """Each point's tet, of those with these (n, 4, 3) corners, and its barycentric weights there.

    A point may lie up to `reach` beyond the planes of its tet's faces.
    """
    from scipy.spatial import KDTree

    sides = corners[:, 1:] - corners[:, :1]
    solid = np.flatnonzero(np.linalg.det(sides))
    corners, last = corners[solid], np.linalg.inv(sides[solid]).transpose(0, 2, 1)
    gradients = np.concatenate([-last.sum(axis=1, keepdims=True), last], axis=1, dtype=np.float64)
    heights, middles = 1 / lengths(gradients), corners.mean(axis=1)
    radii = lengths(corners - middles[:, None]).max(axis=1) + reach
    tets, weights = np.full(len(points), -1), np.zeros((len(points), 4))
    for start in range(0, len(points), _BATCH):
        near = KDTree(points[start : start + _BATCH]).query_ball_point(middles, radii)
        point = start + np.fromiter(itertools.chain.from_iterable(near), np.int64)
        tet = np.repeat(np.arange(len(near)), np.fromiter(map(len, near), np.int64))
        shares = 0.25 + dots(gradients[tet], (points[point] - middles[tet])[:, None])
        beyond = -(shares * heights[tet]).min(axis=1)
        order = np.lexsort((beyond, point))
        best = order[(np.diff(point[order], prepend=-1) != 0) & (beyond[order] <= reach)]
        tets[point[best]], weights[point[best]] = solid[tet[best]], shares[best]
    if (bad := first(tets < 0)) is not None:
        raise DataError(
            f"point {bad}, at {points[bad]}, is outside the tet mesh, as are {(tets < 0).sum() - 1}"
            " more. Give `reach`, the distance by which a point may stand out"
        )
    return tets, weights
