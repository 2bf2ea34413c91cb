"""Extracts a mesh's boundary surface: the polygons that can be seen from outside."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from relalg.staging.errors import DataError

Ids = NDArray[np.int64]

# The faces of each solid, by corner, in VTK's numbering.
_FACES = {
    "tetra": ("021", "013", "123", "203"),
    "pyramid": ("0321", "014", "124", "234", "304"),
    "wedge": ("012", "354", "0341", "1452", "2530"),
    "hexahedron": ("0321", "4567", "0154", "1265", "2376", "3047"),
}


def dimension(kind: str) -> int:
    if kind in _FACES:
        return 3
    if kind in ("triangle", "quad") or kind.startswith("polygon"):
        return 2
    if kind in ("vertex", "line"):
        return int(kind == "line")
    raise DataError(f"cells of kind {kind!r} cannot be drawn")


def skin(cells: Mapping[str, Ids]) -> tuple[Ids, Ids]:
    """The polygons, and the cell that each is of. A short polygon repeats its last corner."""
    blocks, owners, start = [], [], 0
    for kind, rows in cells.items():
        faces = [rows[:, list(map(int, face))] for face in _FACES.get(kind, ())] or [rows]
        blocks += faces
        owners += [np.arange(start, start + len(rows))] * len(faces)
        start += len(rows)
    width = max(block.shape[1] for block in blocks)
    pads = [((0, 0), (0, width - block.shape[1])) for block in blocks]
    polygons = np.concatenate([np.pad(b, p, "edge") for b, p in zip(blocks, pads, strict=True)])
    if cells.keys().isdisjoint(_FACES):
        return polygons, np.concatenate(owners)
    keys = [np.pad(b, p, constant_values=-1) for b, p in zip(blocks, pads, strict=True)]
    outer = _unshared(np.sort(np.concatenate(keys), axis=1))
    return polygons[outer], np.concatenate(owners)[outer]


def _unshared(keys: Ids) -> Ids:
    order = np.lexsort(keys.T)
    differs = np.ones(len(keys) + 1, bool)
    differs[1:-1] = (keys[order[1:]] != keys[order[:-1]]).any(axis=1)
    return order[differs[:-1] & differs[1:]]
