"""What every reader returns and every writer takes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, kw_only=True)
class MeshData:
    """The points, cells, groups and data of a mesh file, in the file's order."""

    points: NDArray[np.float64]
    """Finite coordinates, of shape (n, 2) or (n, 3)."""

    cells: dict[str, NDArray[np.int64]]
    """For each kind of cell that the file has, one row of indices into `points` a cell, from 0.

    The kinds are "line", "triangle", "quad", "polygon5" and so on, "tetra", "pyramid", "wedge" and
    "hexahedron".
    """

    groups: dict[str, dict[str, NDArray[np.int64]]] = field(default_factory=dict)
    """For each named group, marker or material, and each kind that it holds, ascending indices
    into that kind's cells. Those under "vertex" are indices into `points`."""

    point_data: dict[str, NDArray[Any]] = field(default_factory=dict)
    """Named arrays with one row a point."""

    cell_data: dict[str, dict[str, NDArray[Any]]] = field(default_factory=dict)
    """For each name, and each kind of cell that has such data, an array with one row a cell."""

    comm: Any = None
    """If this is one rank's piece of a mesh, the communicator of mpi4py whose ranks have the rest.
    They write their pieces together."""
