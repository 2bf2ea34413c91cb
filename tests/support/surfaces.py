"""What NumPy says of a triangle mesh, given its points and corners."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def topology(tris):
    """Assert that it is an oriented manifold. Give its Euler number and its border's sides."""
    tris = np.asarray(tris, np.int64)
    tails, heads, count = tris.ravel(), np.roll(tris, -1, axis=1).ravel(), tris.max() + 1
    codes = tails * count + heads
    assert (tails != heads).all()
    assert len(np.unique(codes)) == len(codes)
    assert len(np.unique(np.sort(tris), axis=0)) == len(tris)

    # Corners that meet across an edge are in one fan, and each vertex must have just one.
    order, back = np.argsort(codes), heads * count + tails
    twins = order[np.minimum(np.searchsorted(codes[order], back), len(codes) - 1)]
    inner = codes[twins] == back
    ends = np.flatnonzero(inner), (twins - twins % 3 + (twins + 1) % 3)[inner]
    fans = connected_components(coo_array((np.ones(inner.sum()), ends), (len(codes),) * 2))[0]
    assert fans == len(np.unique(tris))
    border = np.column_stack([tails, heads])[~inner]
    return fans - (len(codes) + len(border)) // 2 + len(tris), border


def normals(points, tris):
    """Each as long as its triangle's area."""
    a, b, c = np.asarray(points, np.float64)[np.transpose(tris)]
    return np.cross(b - a, c - a) / 2


def area(points, tris):
    return np.linalg.norm(normals(points, tris), axis=1).sum()


def volume(points, tris):
    return np.linalg.det(np.asarray(points, np.float64)[tris]).sum() / 6
