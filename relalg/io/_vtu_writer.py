"""VTK's XML format for unstructured grids, with arrays in base 64.

meshio's writer is not used, since it neither escapes names nor takes data on only some kinds.
"""

import base64
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from relalg.io._kinds import vtk_type
from relalg.io._mesh_data import MeshData

GROUP_PREFIX = "group:"
_VTK_VERTEX = 1
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write(path: Path, mesh: MeshData) -> None:
    # ParaView draws only cells, so bare points become a cell each.
    cells = mesh.cells or {"vertex": np.arange(len(mesh.points))[:, None]}
    counts = [len(array) for array in cells.values()]
    sizes = np.repeat([array.shape[1] for array in cells.values()], counts)
    types = np.repeat([vtk_type(kind) for kind in mesh.cells] or [_VTK_VERTEX], counts)
    point_data, cell_data = flat_data(mesh)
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
            b'<?xml version="1.0"?>\n<VTKFile type="UnstructuredGrid" version="1.0" '
            b'byte_order="LittleEndian" header_type="UInt64">\n<UnstructuredGrid>\n'
            b'<Piece NumberOfPoints="%d" NumberOfCells="%d">\n' % (len(mesh.points), len(sizes))
        )
        for section, arrays in sections.items():
            file.write(f"<{section}>\n".encode())
            for name, array in arrays.items():
                _write_array(file, name, array)
            file.write(f"</{section}>\n".encode())
        file.write(b"</Piece>\n</UnstructuredGrid>\n</VTKFile>\n")


def points_in_3d(mesh: MeshData) -> NDArray[np.float64]:
    return np.pad(mesh.points, ((0, 0), (0, 3 - mesh.points.shape[1])))


def flat_data(mesh: MeshData) -> tuple[dict[str, NDArray[Any]], dict[str, NDArray[Any]]]:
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


def _write_array(file: BinaryIO, name: str, array: NDArray[Any]) -> None:
    if array.dtype.kind == "b":
        array = array.astype(np.uint8)
    elif array.dtype.kind == "f" and array.itemsize not in (4, 8):
        array = array.astype(np.float64)
    scalar = {"f": "Float", "i": "Int", "u": "UInt"}[array.dtype.kind] + str(8 * array.itemsize)
    components = f' NumberOfComponents="{array[0].size}"' if array.ndim > 1 else ""
    raw = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    tag = f'<DataArray type="{scalar}" Name="{attribute(name)}"{components} format="binary">\n'
    file.write(tag.encode())
    file.write(base64.b64encode(len(raw).to_bytes(8, "little") + raw))
    file.write(b"\n</DataArray>\n")
