from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

class Mesh:
    cell_data: dict[str, list[NDArray[Any]]]
    def __init__(self, points: NDArray[Any], cells: Sequence[tuple[str, NDArray[Any]]]) -> None: ...

def write(filename: str, mesh: Mesh, file_format: str | None = None) -> None: ...
