"""VTK's XML format for unstructured grids, with arrays in base 64.

meshio's writer is not used, since it neither escapes names nor takes data on only some kinds.
"""

import base64
import math
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from relalg.io._kinds import vtk_type
from relalg.io._mesh_data import MeshData

GROUP_PREFIX = "group:"
CONVENTIONS = 'version="1.0" byte_order="LittleEndian" header_type="UInt64"'
Arrays = dict[str, NDArray[Any]]
_VTK_VERTEX = 1
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write(path: Path, mesh: MeshData) -> None:
    write_flat(path, mesh, *flat_data(mesh))


def write_flat(path: Path, mesh: MeshData, point_data: Arrays, cell_data: Arrays) -> None:
    # ParaView draws only cells, so bare points become a cell each.
    cells = mesh.cells or {"vertex": np.arange(len(mesh.points))[:, None]}
    counts = [len(array) for array in cells.values()]
    sizes = np.repeat([array.shape[1] for array in cells.values()], counts)
    types = np.repeat([vtk_type(kind) for kind in mesh.cells] or [_VTK_VERTEX], counts)
    sections = {
        "Points": {"Points": points_in_3d(mesh)},
        "Cells": {
            "connectivity": np.concatenate([array.ravel() for array in cells.values()]),
            "offsets": np.cumsum(sizes),
            "types": types.astype(np.uint8),
        },
        "PointData": point_data,
        "CellData": cell_data,
    }
    with path.open("wb") as file:
        file.write(
            f'<?xml version="1.0"?>\n<VTKFile type="UnstructuredGrid" {CONVENTIONS}>\n'
            f'<UnstructuredGrid>\n<Piece NumberOfPoints="{len(mesh.points)}" '
            f'NumberOfCells="{len(sizes)}">\n'.encode()
        )
        for section, arrays in sections.items():
            file.write(f"<{section}>\n".encode())
            for name, array in arrays.items():
                _write_array(file, name, array)
            file.write(f"</{section}>\n".encode())
        file.write(b"</Piece>\n</UnstructuredGrid>\n</VTKFile>\n")


def points_in_3d(mesh: MeshData) -> NDArray[np.float64]:
    return np.pad(mesh.points, ((0, 0), (0, 3 - mesh.points.shape[1])))


def flat_data(mesh: MeshData) -> tuple[Arrays, Arrays]:
    """Arrays over all the points and over all the cells, with each group as a mask."""
    for name in (*mesh.point_data, *mesh.cell_data):
        if name.startswith(GROUP_PREFIX):
            raise ValueError(f"the name {name!r} cannot be used: {GROUP_PREFIX!r} marks a group.")
    point_data = dict(mesh.point_data)
    cell_data = {name: _on_all_cells(mesh, parts) for name, parts in mesh.cell_data.items()}
    for name, parts in mesh.groups.items():
        if "vertex" in parts or not parts:
            point_data[GROUP_PREFIX + name] = _mask(len(mesh.points), parts.get("vertex"))
        if parts.keys() - {"vertex"}:
            masks = [_mask(len(cells), parts.get(kind)) for kind, cells in mesh.cells.items()]
            cell_data[GROUP_PREFIX + name] = np.concatenate(masks)
    return point_data, cell_data


def _mask(count: int, members: NDArray[np.int64] | None) -> NDArray[np.uint8]:
    mask = np.zeros(count, np.uint8)
    if members is not None:
        mask[members] = 1
    return mask


def _on_all_cells(mesh: MeshData, parts: dict[str, NDArray[Any]]) -> NDArray[Any]:
    shape = next(iter(parts.values())).shape[1:]
    return np.concatenate(
        [
            parts[kind] if kind in parts else np.full((len(cells), *shape), np.nan)
            for kind, cells in mesh.cells.items()
        ]
    )


def attribute(text: str) -> str:
    """Text as it stands between double quotes in XML."""
    if _NOT_XML.search(text):
        raise ValueError(f"the name {text!r} holds a character that XML cannot.")
    return re.sub(r'[&<>"\t\n\r]', lambda character: f"&#{ord(character[0])};", text)


def _written_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind == "b":
        return np.dtype(np.uint8)
    is_odd = dtype.kind == "f" and dtype.itemsize not in (4, 8)
    return np.dtype("<f8") if is_odd else dtype.newbyteorder("<")


def described(name: str, array: NDArray[Any]) -> str:
    """An array's attributes, in a file and in an index of pieces."""
    dtype = _written_as(array.dtype)
    scalar = {"f": "Float", "i": "Int", "u": "UInt"}[dtype.kind] + str(8 * dtype.itemsize)
    components = f' NumberOfComponents="{math.prod(array.shape[1:])}"' if array.ndim > 1 else ""
    return f'type="{scalar}" Name="{attribute(name)}"{components}'


def _write_array(file: BinaryIO, name: str, array: NDArray[Any]) -> None:
    raw = array.astype(_written_as(array.dtype), copy=False).tobytes()
    file.write(f'<DataArray {described(name, array)} format="binary">\n'.encode())
    file.write(base64.b64encode(len(raw).to_bytes(8, "little") + raw))
    file.write(b"\n</DataArray>\n")
