"""Triangle meshes for demos: from a file, or made for those that are given none."""

import numpy as np
from numpy.typing import NDArray

from relalg import DataError, io

Surface = tuple[NDArray[np.float64], NDArray[np.int64]]


def read(path: str) -> Surface:
    """A file's points and triangles. Other polygons are cut into fans."""
    mesh = io.read(path)
    faces = {k: v for k, v in mesh.cells.items() if k.startswith(("triangle", "quad", "polygon"))}
    if not faces or mesh.cells.keys() - {*faces, "line", "vertex"}:
        raise DataError(f"{path} is no surface: its cells are {', '.join(mesh.cells) or 'none'}")
    fans = [rows[:, [0, k - 1, k]] for rows in faces.values() for k in range(2, rows.shape[1])]
    tris = np.concatenate(fans)
    tris = tris[(tris != np.roll(tris, 1, axis=1)).all(axis=1)]  # a repeated corner leaves no area
    points = np.pad(mesh.points, ((0, 0), (0, 3 - mesh.points.shape[1])))
    if not np.cross(*(points[tris[:, k]] - points[tris[:, 0]] for k in (1, 2))).any():
        raise DataError(f"{path} is no surface: it has no area")
    return points, tris


def torus(rings: int = 120, around: int = 48) -> Surface:
    """Around the z axis, with radii of 1 and 0.4."""
    u, v = 2 * np.pi * np.indices((rings, around)).reshape(2, -1) / [[rings], [around]]
    reach = 1 + 0.4 * np.cos(v)
    points = np.column_stack([reach * np.cos(u), reach * np.sin(u), 0.4 * np.sin(v)])
    return points, _bands(rings, around, rings)


def arm(rings: int = 81, around: int = 24) -> Surface:
    """A tapering tube along the x axis, from 0 to 1, with open ends."""
    x, v = np.indices((rings, around)).reshape(2, -1) / [[rings - 1], [around / (2 * np.pi)]]
    radius = 0.08 - 0.05 * x
    points = np.column_stack([x, radius * np.cos(v), radius * np.sin(v)])
    return points, _bands(rings, around, rings - 1)


def _bands(rings: int, around: int, count: int) -> NDArray[np.int64]:
    """The triangles between each of the first `count` rings of points and the next."""
    a = np.arange(rings * around).reshape(rings, around)
    b, c, d = (np.roll(a, step, (0, 1)) for step in [(-1, 0), (-1, -1), (0, -1)])
    return np.stack([a, b, c, a, c, d], axis=-1)[:count].reshape(-1, 3)
