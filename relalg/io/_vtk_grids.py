"""VTK's structured grids, rectilinear grids and images, as lists of points and cells."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.io._mesh_data import MeshData
from relalg.io._vtk_cells import EMPTY, PIXEL, POLYLINE, VOXEL, check_rows, mesh_of

Arrays = dict[str, NDArray[Any]]
# An image's file need hold nothing for each point, so its length puts no bound on the counts.
_MOST_POINTS = 2**31 - 1
_GHOSTS, _HIDDEN_POINT, _HIDDEN_CELL = "vtkGhostType", 2, 32


def counts(shape: Sequence[int]) -> tuple[int, int]:
    """Count the points and the cells of a grid that has `shape` points along x, y and z."""
    if min(shape) < 1 or math.prod(shape) > _MOST_POINTS:
        raise ValueError(f"a grid cannot have {' by '.join(map(str, shape))} points.")
    return math.prod(shape), math.prod(max(size - 1, 1) for size in shape)


def lattice(axes: Sequence[NDArray[Any]]) -> NDArray[np.float64]:
    """The points with these coordinates along x, y and z, of which x runs fastest."""
    z, y, x = np.meshgrid(*(axis.ravel() for axis in axes[::-1]), indexing="ij", copy=False)
    return np.stack([x, y, z], axis=-1, dtype=np.float64).reshape(-1, 3)


def image_points(
    first: Sequence[int], shape: Sequence[int], placement: Arrays
) -> NDArray[np.float64]:
    """The points of an image. `placement` may have an origin, a spacing, and a direction
    by rows."""
    steps = lattice([at + np.arange(size) for at, size in zip(first, shape, strict=True)])
    direction = placement.get("direction", np.eye(3)).reshape(3, 3)
    with np.errstate(all="ignore"):  # points that are not finite are reported later
        return (steps * placement.get("spacing", 1)) @ direction.T + placement.get("origin", 0)


def mesh_of_grid(
    shape: Sequence[int],
    make_points: Callable[[], NDArray[np.float64]],
    point_data: Arrays,
    cell_data: Arrays,
) -> MeshData:
    """Make a grid's mesh. Raises ValueError if the points or the data do not fit the shape."""
    count, cells = counts(shape)
    check_rows(point_data, count, "point")
    check_rows(cell_data, cells, "cell")
    if len(points := make_points()) != count:
        raise ValueError(f"the grid's dimensions call for {count} points, not {len(points)}.")
    firsts = np.arange(count).reshape(shape[::-1])[tuple(slice(n - 1 or 1) for n in shape[::-1])]
    offsets = [0]
    for axis, size in enumerate(shape):
        if size > 1:
            offsets += [offset + math.prod(shape[:axis]) for offset in offsets]
    corners = firsts.reshape(-1, 1) + offsets
    types = np.full(cells, {1: EMPTY, 2: POLYLINE, 4: PIXEL, 8: VOXEL}[len(offsets)])
    if _GHOSTS in cell_data:
        types[_is_flagged(cell_data, _HIDDEN_CELL)] = EMPTY
    if _GHOSTS in point_data:
        types[_is_flagged(point_data, _HIDDEN_POINT)[corners].any(axis=1)] = EMPTY
    sizes = np.full(cells, len(offsets))
    return mesh_of(points, types, sizes, corners.ravel(), point_data, cell_data)


def _is_flagged(data: Arrays, bit: int) -> NDArray[np.bool_]:
    flagged: NDArray[np.bool_] = data[_GHOSTS][:, 0].astype(np.int64) & bit != 0
    return flagged
