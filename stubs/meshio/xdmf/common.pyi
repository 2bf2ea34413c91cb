from typing import Any

from meshio import CellBlock
from numpy.typing import NDArray

xdmf_to_meshio_type: dict[str, str]

def translate_mixed_cells(data: NDArray[Any]) -> list[CellBlock]: ...
