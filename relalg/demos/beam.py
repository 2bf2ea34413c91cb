"""A tetrahedral mesh for demos that are given none."""

import itertools

import numpy as np
from numpy.typing import NDArray


def beam(nx: int = 48, ny: int = 12, nz: int = 12) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """The points and tets of a box of unit cubes, each cut into six around its diagonal."""
    points = np.indices((nx + 1, ny + 1, nz + 1), np.float64).reshape(3, -1).T
    origins = np.arange(len(points)).reshape(nx + 1, ny + 1, nz + 1)[:-1, :-1, :-1]
    # Each order of the three axes is a walk from one end of the diagonal to the other.
    steps = ((ny + 1) * (nz + 1), nz + 1, 1)
    walks = np.array([np.cumsum((0, *order)) for order in itertools.permutations(steps)])
    tets = (origins.reshape(-1, 1, 1) + walks).reshape(-1, 4)
    inverted = np.linalg.det(points[tets[:, 1:]] - points[tets[:, :1]]) < 0
    tets[inverted] = tets[inverted][:, [1, 0, 2, 3]]
    return points, tets
