"""VTK's list of cells and its arrays, from either of its formats, as a MeshData."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.io._kinds import (
    KIND_OF_VTK_TYPE,
    Groups,
    Indices,
    MixedCells,
    corners_of,
    polygon_kind,
    runs,
)
from relalg.io._mesh_data import MeshData
from relalg.io._vtu_writer import GROUP_PREFIX

EMPTY, _VERTEX, VERTICES, POLYLINE, STRIP, POLYGON, PIXEL, VOXEL = 0, 1, 2, 4, 6, 7, 8, 11
_LEAST = {EMPTY: 0, _VERTEX: 1, VERTICES: 1, POLYLINE: 2, STRIP: 3, POLYGON: 3}
_SOLIDS = {code: kind for code, kind in KIND_OF_VTK_TYPE.items() if code >= 10} | {
    VOXEL: "hexahedron"
}


def mesh_of(
    points: NDArray[np.float64],
    types: Indices,
    sizes: Indices,
    corners: Indices,
    point_data: dict[str, NDArray[Any]],
    cell_data: dict[str, NDArray[Any]],
) -> MeshData:
    """Make a mesh. Raises ValueError for cells that are unknown or do not fit their type."""
    _check(types, sizes)
    check_rows(point_data, len(points), "point")
    check_rows(cell_data, len(types), "cell")

    # Polylines and strips become their pieces, and single points are no cells.
    is_run = np.isin(types, (POLYLINE, STRIP))
    piece_sizes = np.where(is_run, types // 2, sizes)
    pieces = np.where(types <= VERTICES, 0, sizes - piece_sizes + 1)
    source = np.repeat(np.arange(len(types)), pieces)
    within = runs(np.zeros_like(pieces), pieces)
    at = runs((np.cumsum(sizes) - sizes)[source] + within, piece_sizes[source])
    types, sizes, corners = types[source], piece_sizes[source], corners[at]
    starts = np.cumsum(sizes) - sizes
    # Every other triangle of a strip is listed backwards, and pixels and voxels in a zigzag.
    for swapped in (
        starts[(types == STRIP) & (within % 2 == 1)],
        starts[np.isin(types, (PIXEL, VOXEL))] + 2,
        starts[types == VOXEL] + 6,
    ):
        corners[swapped], corners[swapped + 1] = corners[swapped + 1], corners[swapped]

    types[types == VOXEL] = 12
    codes = np.where(types >= 10, -types, sizes)
    mixed = MixedCells(codes, lambda code: _SOLIDS.get(-code) or polygon_kind(code), sizes, corners)
    groups: Groups = {}
    for name in [name for name in point_data if name.startswith(GROUP_PREFIX)]:
        members = np.flatnonzero(point_data.pop(name))
        groups[name.removeprefix(GROUP_PREFIX)] = {"vertex": members}
    for name in [name for name in cell_data if name.startswith(GROUP_PREFIX)]:
        members = np.flatnonzero(cell_data.pop(name)[source])
        groups.setdefault(name.removeprefix(GROUP_PREFIX), {}).update(mixed.group(members))
    return MeshData(
        points=points,
        cells=mixed.cells,
        groups=groups,
        point_data={name: _flat(values) for name, values in point_data.items()},
        cell_data={name: mixed.data(_flat(values)[source]) for name, values in cell_data.items()},
    )


def check_rows(data: dict[str, NDArray[Any]], count: int, what: str) -> None:
    for name, values in data.items():
        if len(values) != count:
            raise ValueError(f"{name!r} has {len(values)} values for {count} {what}s.")


def _check(types: Indices, sizes: Indices) -> None:
    if len(types) != len(sizes):
        raise ValueError(f"there are {len(sizes)} cells but {len(types)} cell types.")
    kinds = KIND_OF_VTK_TYPE | _SOLIDS | {PIXEL: "quad"}
    for code in np.unique(types).tolist():
        if code in kinds:
            fits = sizes == corners_of(kinds[code])
        elif code in _LEAST:
            fits = sizes >= _LEAST[code]
        else:
            raise ValueError(
                f"cells of VTK type {code} cannot be read: only standard shapes of first order can."
            )
        if (bad := np.flatnonzero((types == code) & ~fits)).size:
            raise ValueError(f"cell {bad[0]}, of type {code}, cannot have {sizes[bad[0]]} corners.")


def _flat(values: NDArray[Any]) -> NDArray[Any]:
    return values[:, 0] if values.shape[1:] == (1,) else values
