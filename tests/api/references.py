"""What programs/springs.py computes, in NumPy."""

import itertools

import numpy as np

ONE_TET = (
    "MeshVersionFormatted 1\nDimension 3\nVertices 4\n1 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 0 0\n"
    "Tetrahedra 1\n1 2 3 4 0\nEnd\n"
)


def springs_in_numpy(points, tets, steps):
    pairs = [tets[:, pair] for pair in itertools.permutations(range(4), 2)]
    tail, head = np.unique(np.concatenate(pairs), axis=0).T
    rest = np.linalg.norm(points[head] - points[tail], axis=1)
    pos, vel = points * [1.1, 1, 1], np.zeros_like(points)
    for _ in range(steps):
        d = pos[head] - pos[tail]
        np.add.at(vel, tail, 1e-3 * 50 * (1 - rest / np.linalg.norm(d, axis=1))[:, None] * d)
        pos += 1e-3 * vel
    return 0.5 * (vel**2).sum()


def springs_on_one_tet(steps):
    return springs_in_numpy(np.eye(4, 3), np.array([[0, 1, 2, 3]]), steps)
