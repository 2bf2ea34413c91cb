"""The kinds of cell, and sorting a file's mixed list of cells by kind."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Groups = dict[str, dict[str, Indices]]
CellData = dict[str, dict[str, NDArray[Any]]]

# VTK's number for each kind, which SU2 uses too, and its count of corners.
_FIXED = {
    "line": (3, 2),
    "triangle": (5, 3),
    "quad": (9, 4),
    "tetra": (10, 4),
    "hexahedron": (12, 8),
    "wedge": (13, 6),
    "pyramid": (14, 5),
}
KIND_OF_VTK_TYPE = {number: kind for kind, (number, _) in _FIXED.items()}
_VTK_POLYGON = 7


def corners_of(kind: str) -> int | None:
    """The count of corners, or None if there is no such kind."""
    if kind in _FIXED:
        return _FIXED[kind][1]
    polygon = re.fullmatch(r"polygon([5-9]|[1-9][0-9]+)", kind)
    return int(polygon[1]) if polygon else None


def vtk_type(kind: str) -> int:
    return _FIXED[kind][0] if kind in _FIXED else _VTK_POLYGON


def polygon_kind(corners: int) -> str:
    return {2: "line", 3: "triangle", 4: "quad"}.get(corners, f"polygon{corners}")


def runs(starts: Indices, lengths: Indices) -> Indices:
    """The ranges of these starts and lengths, one after another."""
    offsets = np.cumsum(lengths) - lengths
    positions = np.arange(int(lengths.sum()), dtype=np.int64)
    positions += np.repeat(starts - offsets, lengths)
    return positions


def positions_by_value(values: NDArray[Any]) -> dict[int, Indices]:
    """Where each whole number occurs, ascending."""
    if not len(values):
        return {}
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    parts = np.split(order, np.flatnonzero(ordered[1:] != ordered[:-1]) + 1)
    return {int(values[part[0]]): part for part in parts}


def first_of_equal_rows(rows: NDArray[Any]) -> Indices:
    """For each row, the position of the first that has the same values."""
    order = np.lexsort(rows.T)
    ordered = rows[order]
    is_new = np.append(True, (ordered[1:] != ordered[:-1]).any(axis=1))
    first = np.empty(len(rows), np.int64)
    first[order] = order[is_new][np.cumsum(is_new) - 1]
    return first


def joined(
    parts: Sequence[tuple[dict[str, Indices], CellData]],
) -> tuple[dict[str, Indices], CellData]:
    """Several lists of cells and their data as one. Data that a list lacks is NaN there."""
    cells: dict[str, Indices] = {}
    data: CellData = {}
    for kind in dict.fromkeys(kind for part, _ in parts for kind in part):
        having = [(part[kind], arrays) for part, arrays in parts if kind in part]
        cells[kind] = _concatenated([rows for rows, _ in having])
        samples = {name: x[kind] for _, arrays in having for name, x in arrays.items() if kind in x}
        for name, sample in samples.items():
            data.setdefault(name, {})[kind] = _concatenated(
                [
                    arrays[name][kind]
                    if kind in arrays.get(name, ())
                    else np.full((len(rows), *sample.shape[1:]), np.nan)
                    for rows, arrays in having
                ]
            )
    return cells, data


def _concatenated(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


class MixedCells:
    """Cells listed in any order, each with a code for its kind and a run of `corners`."""

    def __init__(
        self, codes: Indices, kind_of: Callable[[int], str], sizes: Indices, corners: Indices
    ) -> None:
        starts = np.cumsum(sizes) - sizes
        self._rows = {kind_of(code): rows for code, rows in positions_by_value(codes).items()}
        self.cells = {
            kind: corners.reshape(len(rows), -1)
            if len(rows) == len(sizes)
            else corners[starts[rows, None] + np.arange(sizes[rows[0]])]
            for kind, rows in self._rows.items()
        }

    @classmethod
    def polygons(cls, sizes: Indices, corners: Indices) -> "MixedCells":
        return cls(sizes, polygon_kind, sizes, corners)

    def data(self, values: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Values in the order of the list, by kind."""
        return {kind: values[rows] for kind, rows in self._rows.items()}

    def group(self, members: Indices) -> dict[str, Indices]:
        """Ascending positions in the list, as indices into each kind."""
        group = {}
        for kind, rows in self._rows.items():
            found = np.minimum(np.searchsorted(rows, members), len(rows) - 1)
            if (found := found[rows[found] == members]).size:
                group[kind] = found
        return group
