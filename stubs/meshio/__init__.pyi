from collections.abc import Sequence
from typing import Any

from meshio import abaqus as abaqus
from meshio import medit as medit
from meshio import nastran as nastran
from numpy.typing import NDArray

class CellBlock:
    type: str
    data: NDArray[Any]

class Mesh:
    points: NDArray[Any]
    cells: list[CellBlock]
    point_data: dict[str, NDArray[Any]]
    cell_data: dict[str, list[NDArray[Any]]]
    points_id: NDArray[Any]  # only from Nastran
    def __init__(self, points: NDArray[Any], cells: Sequence[tuple[str, NDArray[Any]]]) -> None: ...

def write(filename: str, mesh: Mesh, file_format: str | None = None) -> None: ...
