"""B-spline weights between a point and the rows of a grid, for use in kernels."""

from __future__ import annotations

import itertools
import math
from typing import Any

from relalg import Int32, StagingError, clamp, floor, locate

_FAR = 2**30  # beyond any grid, and far from where a coordinate plus a step would wrap


def spline(relation: Any, at: Any, degree: int) -> list[tuple[Any, Any, Any]]:
    """The rows near `at`, each with its weight and the way to it. Row i lies at i."""
    if degree not in (0, 1, 2):
        raise StagingError(f"degree is 0, 1 or 2, not {degree!r}")
    lowest = floor(at + (1 - degree) / 2)
    start, offset = clamp(lowest.astype(Int32), -_FAR, _FAR), at - lowest
    along = [_basis(x, degree) for x in offset]
    found = []
    for steps in itertools.product(range(degree + 1), repeat=len(at)):
        weight = math.prod([axis[step] for axis, step in zip(along, steps, strict=True)])
        row = locate(relation, start + type(start)(*steps))
        found.append((row, weight, type(at)(*steps) - offset))
    return found


def _basis(x: Any, degree: int) -> list[Any]:
    if degree == 0:
        return [type(x)(1)]
    if degree == 1:
        return [1 - x, x]
    return [0.5 * (1.5 - x) ** 2, 0.75 - (x - 1) ** 2, 0.5 * (x - 0.5) ** 2]
