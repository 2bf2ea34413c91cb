"""Blocks of cells with named sets, as finite element programs and meshio list them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.io._groups import dimension_of, with_parts
from relalg.io._kinds import Groups, Indices, MixedCells, corners_of, polygon_kind
from relalg.io._mesh_data import MeshData
from relalg.io._words import EXPORT_AGAIN
from relalg.staging.errors import DataError

# The corners of each side, in the order of Exodus. A solid's faces wind outward.
_SIDES = {
    "triangle": ["01", "12", "20"],
    "quad": ["01", "12", "23", "30"],
    "tetra": ["013", "123", "032", "021"],
    "pyramid": ["014", "124", "234", "304", "0321"],
    "wedge": ["0143", "1254", "0352", "021", "345"],
    "hexahedron": ["0154", "1265", "2376", "0473", "0321", "4567"],
}
WHOLE = 0
"""In place of a side's number, the cell itself, as for either face of a shell."""


def require(path: Path, module: str) -> None:
    if find_spec(module) is None:
        raise DataError(
            f"{path}: reading this format needs {module}. "
            "Install it with: pip install 'relalg-sim[formats]'"
        )


@contextmanager
def reading(path: Path, format_name: str) -> Iterator[None]:
    """Turn whatever another library's reader raises on a bad file into a `DataError`."""
    with path.open("rb") as file:
        if not file.read(1):
            raise DataError(f"{path}: the file is empty. {EXPORT_AGAIN}")
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error)[:200]}".removesuffix(": ")
        raise DataError(
            f"{path}: it cannot be read as {format_name} ({cause}). {EXPORT_AGAIN}"
        ) from error


def unsupported(path: Path, name: str) -> DataError:
    return DataError(
        f"{path}: elements of type {name} cannot be read: only standard shapes of first order can. "
        "Export a mesh of linear elements."
    )


@dataclass
class CellBlocks:
    """Collects a file's blocks of cells and its named sets, and makes a `MeshData` of them.

    Cells are counted through all the blocks. A set is a list of parts, which may overlap.
    """

    path: Path
    blocks: list[tuple[str, Indices]] = field(default_factory=list)
    node_sets: dict[str, list[Indices]] = field(default_factory=dict)
    cell_sets: dict[str, list[Indices]] = field(default_factory=dict)
    side_sets: dict[str, list[Indices]] = field(default_factory=dict)
    """Rows of a cell and the number of its side, from 1."""
    point_data: dict[str, NDArray[Any]] = field(default_factory=dict)
    cell_data: dict[str, NDArray[Any]] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return sum(len(cells) for _, cells in self.blocks)

    def add(self, kind: str, cells: NDArray[Any]) -> Indices:
        """Append a block, and give its cells' positions. A "vertex" only puts a point in sets."""
        start = self.count
        if len(cells):
            if cells.ndim != 2 or cells.shape[1] != (1 if kind == "vertex" else corners_of(kind)):
                raise unsupported(self.path, f"{kind} with {cells[0].size} nodes")
            if cells.dtype.kind not in "iu":
                raise self.error(f"the {kind} cells hold an index that is not a whole number.")
            self.blocks.append((kind, cells.astype(np.int64)))
        return np.arange(start, start + len(cells))

    def error(self, fault: str) -> DataError:
        return DataError(f"{self.path}: {fault} {EXPORT_AGAIN}")

    def mesh(self, points: NDArray[Any]) -> MeshData:
        """Make the `MeshData`. Each side in a set becomes a cell, after the file's own."""
        count = self.count
        for name, values in self.cell_data.items():
            if len(values) != count:
                raise self.error(f"{name!r} has {len(values)} values for {count} cells.")
        for name, parts in (*self.cell_sets.items(), *self.side_sets.items()):
            cells = _all([part.reshape(len(part), -1)[:, 0] for part in parts if len(part)])
            if ((cells < 0) | (cells >= count)).any():
                raise self.error(f"the set {name!r} holds an element that does not exist.")
        self._add_sides()
        kinds = list(dict.fromkeys(kind for kind, _ in self.blocks))
        mixed = MixedCells(
            _all([np.full(len(cells), kinds.index(kind)) for kind, cells in self.blocks]),
            kinds.__getitem__,
            _all([np.full(*cells.shape) for _, cells in self.blocks]),
            _all([cells.ravel() for _, cells in self.blocks]),
        )
        lone_points = mixed.cells.pop("vertex", np.empty((0, 1), np.int64))[:, 0]
        groups: Groups = {}
        whole = []
        for name in self.cell_sets | self.node_sets:
            group = groups[name] = mixed.group(np.unique(_all(self.cell_sets.get(name, []))))
            nodes = [lone_points[group.pop("vertex", [])], *self.node_sets.get(name, [])]
            if (members := np.unique(_all(nodes))).size:
                # Sets of nodes and of elements may share a name, and need not agree.
                corners = _all([mixed.cells[kind][rows].ravel() for kind, rows in group.items()])
                if len(set(map(dimension_of, group))) == 1 and np.array_equal(
                    np.unique(corners), members
                ):
                    whole.append(name)
                group["vertex"] = members
        cell_data = {}
        for name, values in self.cell_data.items():
            if self.count > count:
                values = np.r_[values, np.full((self.count - count, *values.shape[1:]), np.nan)]
            cell_data[name] = {k: x for k, x in mixed.data(values).items() if k != "vertex"}
        return MeshData(
            points=points,
            cells=mixed.cells,
            groups=with_parts(groups, whole=whole),
            point_data=self.point_data,
            cell_data=cell_data,
        )

    def _add_sides(self) -> None:
        if not (parts := [(n, part) for n, parts in self.side_sets.items() for part in parts]):
            return
        pairs, inverse = np.unique(
            np.concatenate([part for _, part in parts]), axis=0, return_inverse=True
        )
        cell, side = pairs.T
        positions, start = np.where(side == WHOLE, cell, -1), 0
        for kind, cells in list(self.blocks):
            in_block = (cell >= start) & (cell < start + len(cells))
            for number, corners in enumerate(_SIDES.get(kind, []), 1):
                chosen = in_block & (side == number)
                faces = cells[cell[chosen] - start][:, list(map(int, corners))]
                positions[chosen] = self.add(polygon_kind(len(corners)), faces)
            start += len(cells)
        bounds = np.cumsum([len(part) for _, part in parts])[:-1]
        for (name, _), members in zip(
            parts, np.split(positions[inverse.ravel()], bounds), strict=True
        ):
            if (members < 0).any():
                raise self.error(f"the set {name!r} holds a side that its element does not have.")
            self.cell_sets.setdefault(name, []).append(members)


def _all(parts: list[Indices]) -> Indices:
    return np.concatenate([np.empty(0, np.int64), *parts])
