"""B-spline weights between a point and the rows of a grid, for use in kernels."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any, TypeVar, cast

from relalg import (
    AnyGrid,
    Int32,
    Real,
    StagingError,
    Vec,
    clamp,
    floor,
    locate,
)

_G = TypeVar("_G", bound=AnyGrid)
_D = TypeVar("_D", bound=int)
_F = TypeVar("_F", bound=Real)
_FAR = 2**30  # beyond any grid, and far from where a coordinate plus a step would wrap


def spline(relation: type[_G], at: Vec[_D, _F], degree: int) -> list[tuple[_G, _F, Vec[_D, _F]]]:
    """The rows near `at`, each with its weight and the way to it. Row i lies at i."""
    if degree not in (0, 1, 2):
        raise StagingError(f"degree is 0, 1 or 2, not {degree!r}")
    lowest = floor(at + (1 - degree) / 2)
    start, offset = clamp(lowest.astype(Int32), -_FAR, _FAR), at - lowest
    along = [_basis(x, degree) for x in offset]
    found = []
    for steps in itertools.product(range(degree + 1), repeat=len(at)):
        weight = functools.reduce(
            operator.mul, [axis[i] for axis, i in zip(along, steps, strict=True)]
        )
        row = locate(relation, cast("Vec[Any, Int32]", start + type(start)(*steps)))
        found.append((row, weight, type(at)(*steps) - offset))
    return found


def _basis(x: _F, degree: int) -> list[_F]:
    if degree == 0:
        return [type(x)(1)]
    if degree == 1:
        return [1 - x, x]
    return [0.5 * (1.5 - x) ** 2, 0.75 - (x - 1) ** 2, 0.5 * (x - 0.5) ** 2]
