"""Checks on the arrays that a domain is made from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from relalg import DataError
from relalg.domains._collapsed import collapses
from relalg.domains._shapes import Blocks, Ids, shape_of


def points_of(points: ArrayLike, axes: int, *, flat: bool = False) -> NDArray[np.float64]:
    """Finite points with `axes` coordinates. With `flat`, z = 0 may be added or dropped."""
    found = _table("points", points, (axes, 5 - axes) if flat else (axes,)).astype(np.float64)
    if (bad := first(~np.isfinite(found))) is not None:
        raise DataError(f"point {bad} is not finite: {found[bad]}")
    if (bad := first(found[:, axes:] != 0)) is not None:
        raise DataError(f"point {bad} is {found[bad]}, but this schema's positions have no z")
    return in_space(found)[:, :axes]


def in_space(points: NDArray[Any]) -> NDArray[np.float64]:
    return np.pad(points.astype(np.float64), [(0, 0), (0, 3 - points.shape[1])])


def corners_of(kind: str, cells: ArrayLike, count: int, *, noun: str = "") -> Ids:
    """For each cell of a kind, a row of distinct indices into `count` points."""
    noun = noun or kind
    corners = _indices(kind, noun, cells, count)
    for rows, shape in collapses(kind, corners):
        advice = "" if shape is None else ". Use polymesh, which takes collapsed cells"
        raise DataError(f"{noun} {rows[0]} has the same corner twice: {corners[rows[0]]}{advice}")
    return corners


def _indices(kind: str, noun: str, cells: ArrayLike, count: int) -> Ids:
    corners = _table(f"{noun}es" if noun == "hex" else f"{noun}s", cells, (shape_of(kind).corners,))
    if (bad := first(np.floor(corners) != corners)) is not None:
        raise DataError(f"{noun} {bad} is {corners[bad]}, but its corners must be whole numbers")
    if (bad := first((corners < 0) | (corners >= count))) is not None:
        raise DataError(
            f"{noun} {bad} is {corners[bad]}, but there are {count} points, numbered from 0"
        )
    return corners.astype(np.int64)


def blocks_of(cells: Mapping[str, ArrayLike], count: int) -> Blocks:
    """Indices into `count` points for each kind of cell. A corner may be there twice."""
    if not isinstance(cells, Mapping):
        raise DataError('cells are a dict of arrays by kind, as in {"triangle": ..., "quad": ...}')
    return {kind: _indices(kind, kind, rows, count) for kind, rows in cells.items()}


def check_collapses(cells: Blocks) -> None:
    """What is left of a cell that has a corner twice must be a cell of the same dimension."""
    for kind, corners in cells.items():
        for rows, shape in collapses(kind, corners):
            if shape is None:
                raise DataError(
                    f"{kind} {rows[0]} has the same corner twice, in a way that leaves no "
                    f"{'solid' if shape_of(kind).dimension == 3 else 'polygon'}: {corners[rows[0]]}"
                )


def first(faults: NDArray[np.bool_]) -> int | None:
    """The first row that has a fault."""
    return int(np.nonzero(faults)[0][0]) if faults.any() else None


def _table(name: str, data: ArrayLike, widths: tuple[int, ...]) -> NDArray[Any]:
    try:
        array = np.asarray(data)
    except (TypeError, ValueError):
        raise DataError(f"{name} must be rows of {widths[0]} numbers each") from None
    if np.ma.is_masked(data):
        raise DataError(f"{name} has masked values. Fill them first")
    if array.shape == (0,):
        array = array.reshape(0, widths[0])
    if array.dtype.kind not in "iuf" or array.ndim != 2 or array.shape[1] not in widths:
        shapes = " or ".join(f"(n, {width})" for width in widths)
        raise DataError(
            f"{name} must be numbers of shape {shapes}, not {array.dtype} {array.shape}"
        )
    return array
