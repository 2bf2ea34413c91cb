"""What every MeshData must satisfy, checked after reading and before writing."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.io._kinds import Indices, corners_of
from relalg.io._mesh_data import MeshData
from relalg.staging.errors import DataError


def checked(path: Path, mesh: MeshData, advice: str, *, may_be_empty: bool = False) -> MeshData:
    """The mesh with arrays of the documented types, and without kinds that have no cells."""
    try:
        return _checked(mesh, may_be_empty=may_be_empty)
    except ValueError as error:
        raise DataError(f"{path}: {error} {advice}") from None


def _checked(mesh: MeshData, *, may_be_empty: bool) -> MeshData:
    with np.errstate(invalid="ignore"):  # a signalling NaN is reported below
        points = _numbers(mesh.points, "the points").astype(np.float64, copy=False)
    if not (points.size or may_be_empty):
        raise ValueError("the mesh has no points.")
    points = points.reshape(0, 3) if points.shape == (0,) else points
    if points.ndim != 2 or points.shape[1] not in (2, 3):
        raise ValueError(f"the points have shape {points.shape}, not (n, 2) or (n, 3).")
    if not (finite := np.isfinite(points)).all():
        raise ValueError(f"point {finite.all(axis=1).argmin()} is not finite.")

    cells = {}
    for kind, given in _named(mesh.cells, "cells").items():
        if (corners := corners_of(kind)) is None:
            raise ValueError(f"{kind!r} is not a known kind of cell.")
        cells[kind] = array = _indices(given, len(points), f"the {kind} cells")
        if array.size and (array.ndim != 2 or array.shape[1] != corners):
            raise ValueError(f"the {kind} cells have shape {array.shape}, not (n, {corners}).")
    counts = {kind: len(array) if array.size else 0 for kind, array in cells.items()}

    groups: dict[str, dict[str, Indices]] = {}
    for name, parts in _named(mesh.groups, "groups").items():
        groups[name] = {}
        for kind, given in _named(parts, f"the group {name!r}").items():
            count = len(points) if kind == "vertex" else counts.get(kind, 0)
            if (members := _indices(given, count, f"the {kind} members of {name!r}")).size:
                groups[name][kind] = members.ravel()

    point_data = {
        name: _rows(given, len(points), f"the point data {name!r}")
        for name, given in _named(mesh.point_data, "point_data").items()
    }
    cell_data = {}
    for name, parts in _named(mesh.cell_data, "cell_data").items():
        arrays = {
            kind: _rows(given, counts.get(kind, 0), f"the {kind} data {name!r}")
            for kind, given in _named(parts, f"the cell data {name!r}").items()
        }
        if arrays := {kind: array for kind, array in arrays.items() if len(array)}:
            cell_data[name] = arrays
        if len({array.shape[1:] for array in arrays.values()}) > 1:
            raise ValueError(f"the cell data {name!r} differs in shape from kind to kind.")
    return MeshData(
        points=points,
        cells={kind: array for kind, array in cells.items() if counts[kind]},
        groups=groups,
        point_data=point_data,
        cell_data=cell_data,
    )


def _named(given: object, what: str) -> dict[str, Any]:
    if not isinstance(given, dict) or not all(isinstance(name, str) for name in given):
        raise ValueError(f"{what} must be a dict whose keys are strings.")
    return given


def _numbers(given: Any, what: str) -> NDArray[Any]:
    try:
        array = np.asarray(given)
    except ValueError:
        raise ValueError(f"the rows of {what} differ in length.") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{what} must be real numbers, not {array.dtype}.")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _rows(given: Any, count: int, what: str) -> NDArray[Any]:
    array = _numbers(given, what)
    if array.shape[:1] != (count,) or 0 in array.shape[1:]:
        raise ValueError(f"{what} has shape {array.shape}, but needs {count} rows of numbers.")
    return array


def _indices(given: Any, count: int, what: str) -> Indices:
    array = _numbers(given, what)
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"{what} must be integer indices, not {array.dtype}.")
    if array.size and not 0 <= array.min() <= array.max() < count:
        bad = array.min() if array.min() < 0 else array.max()
        raise ValueError(f"{what} hold the index {bad}, which is out of range for {count} rows.")
    return array.astype(np.int64, copy=False)
