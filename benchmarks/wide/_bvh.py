"""The tree over triangles that the Numba peers search."""

import numba as nb
import numpy as np

F = np.float32


@nb.njit
def build(corners):
    """Median splits, with leaves of up to 4. A node is (first child or first triangle, count)."""
    n = len(corners)
    mid, order = corners.sum(axis=1), np.arange(n)
    box, node, todo, used = np.empty((n, 6), F), np.zeros((n, 2), np.int32), [(0, 0, n)], 1
    while todo:
        at, a, b = todo.pop()
        for k in range(3):
            lo, hi = np.inf, -np.inf
            for i in order[a:b]:
                for c in range(3):
                    lo, hi = min(lo, corners[i, c, k]), max(hi, corners[i, c, k])
            box[at, k], box[at, k + 3] = lo, hi
        if b - a <= 4:
            node[at, 0], node[at, 1] = a, b - a
        else:
            axis = np.argmax(box[at, 3:] - box[at, :3])
            order[a:b] = order[a:b][np.argsort(mid[:, axis][order[a:b]])]
            node[at, 0] = used
            todo.append((used, a, (a + b) // 2))
            todo.append((used + 1, (a + b) // 2, b))
            used += 2
    return box, node, order
