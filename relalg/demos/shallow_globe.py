"""A triangle mesh of the unit sphere, for the shallow-water demo."""

import itertools

import numpy as np
from numpy.typing import NDArray


def globe(level: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """An icosahedron, its triangles split in four `level` times. Their normals point outwards."""
    golden = (1 + 5**0.5) / 2
    rectangle = [(0, y, z) for y in (-1, 1) for z in (-golden, golden)]
    points = np.concatenate([np.roll(rectangle, shift, axis=1) for shift in range(3)])
    triples = np.array(list(itertools.combinations(range(12), 3)))
    sides = np.linalg.norm(points[triples] - points[np.roll(triples, 1, axis=1)], axis=2)
    triangles = triples[np.isclose(sides, 2).all(axis=1)]
    inward = np.linalg.det(points[triangles]) < 0
    triangles[inward] = triangles[inward, ::-1]
    points /= np.linalg.norm(points, axis=1, keepdims=True)

    for _ in range(level):
        count, following = len(points), np.roll(triangles, -1, axis=1)
        codes = np.minimum(triangles, following) * count + np.maximum(triangles, following)
        edges, which = np.unique(codes, return_inverse=True)
        middles = points[edges // count] + points[edges % count]
        points = np.concatenate([points, middles / np.linalg.norm(middles, axis=1, keepdims=True)])
        six = np.hstack([triangles, count + which.reshape(-1, 3)])
        triangles = six[:, [[0, 3, 5], [1, 4, 3], [2, 5, 4], [3, 4, 5]]].reshape(-1, 3)
    return points, triangles
