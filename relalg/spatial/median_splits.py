"""Orders points as a k-d tree does, for a tree that is searched enough to repay it.

A run of a Hilbert curve may leave a surface and come back elsewhere, so the boxes of runs overlap.
Those of median splits hardly do, and a ray enters about half as many.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def split_order(axes: Sequence[NDArray[Any]], leaf: int) -> NDArray[np.intp]:
    """An order in which each aligned run of `leaf` times a power of two is cut across its longest
    side. `axes` has the points' coordinates."""
    points, count = np.array(axes), len(axes[0])
    order, half = np.arange(count), 1 << (count - 1).bit_length() >> 1
    while half >= leaf:
        whole = count - count % (2 * half)
        moves = np.arange(count)
        for start, stop, length in ((0, whole, 2 * half), (whole, count, count - whole)):
            if stop - start > half:
                runs = points[:, start:stop].reshape(len(points), -1, length)
                with np.errstate(all="ignore"):
                    longest = np.ptp(runs, axis=2).argmax(axis=0)
                within = np.argpartition(runs[longest, np.arange(len(longest))], half, axis=1)
                moves[start:stop] = (within + np.arange(start, stop, length)[:, None]).ravel()
        points, order, half = points.take(moves, axis=1), order[moves], half // 2
    return order
