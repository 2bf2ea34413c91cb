"""Writing points and cells alone, for programs that do not read VTU.

meshio writes all but OFF and VTK, where Gmsh and TetGen refuse its layout.
"""

from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from relalg.io._kinds import vtk_type
from relalg.io._mesh_data import MeshData
from relalg.io._vtu_writer import points_in_3d

_SURFACES = ("triangle", "quad", "polygon")
_STANDARD = ("line", "triangle", "quad", "tetra", "pyramid", "wedge", "hexahedron")
_BATCH = 1 << 15
# meshio would skip other kinds with only a warning.
KINDS = {
    ".obj": _SURFACES,
    ".ply": _SURFACES,
    ".off": ("triangle",),
    ".stl": ("triangle",),
    ".mesh": _STANDARD,
    ".vtk": (*_STANDARD, "polygon"),
}


def write(suffix: str, path: Path, mesh: MeshData) -> None:
    families = {kind: kind.rstrip("0123456789") for kind in mesh.cells}
    for kind, family in families.items():
        if family not in KINDS[suffix]:
            raise ValueError(f"{kind} cells cannot be written to {suffix}, but can to .vtu.")
    if not families and suffix not in (".ply", ".mesh"):
        raise ValueError(f"points with no cells cannot be written to {suffix}, but can to .vtu.")
    if suffix in (".off", ".vtk"):
        with path.open("w", encoding="ascii", newline="\n") as file:
            (_write_off if suffix == ".off" else _write_vtk)(file, mesh)
        return

    import meshio

    cells = [(families[kind], array.astype(np.int32)) for kind, array in mesh.cells.items()]
    plain = meshio.Mesh(mesh.points if suffix == ".mesh" else points_in_3d(mesh), cells)
    if suffix == ".stl":  # meshio's own normal of a flat triangle is NaN
        a, b, c = points_in_3d(mesh)[mesh.cells["triangle"].T]
        normals = np.cross(b - a, c - a)
        lengths = np.linalg.norm(normals, axis=1, keepdims=True)
        plain.cell_data["facet_normals"] = [normals / np.where(lengths > 0, lengths, 1)]
    # The scratch file's name does not say which format it is to hold.
    meshio.write(str(path), plain, file_format="medit" if suffix == ".mesh" else suffix[1:])


def _write_off(file: TextIO, mesh: MeshData) -> None:
    file.write(f"OFF\n{len(mesh.points)} {len(mesh.cells['triangle'])} 0\n")
    _write_rows(file, points_in_3d(mesh))
    _write_rows(file, mesh.cells["triangle"], "3 ")


def _write_vtk(file: TextIO, mesh: MeshData) -> None:
    # meshio reads only grids, and TetGen only a closed surface of triangles, as polygonal data.
    is_polygonal = _is_closed_surface(mesh)
    dataset, section = ("POLYDATA", "POLYGONS") if is_polygonal else ("UNSTRUCTURED_GRID", "CELLS")
    file.write(f"# vtk DataFile Version 4.2\nWritten by relalg\nASCII\nDATASET {dataset}\n")
    file.write(f"POINTS {len(mesh.points)} double\n")
    _write_rows(file, points_in_3d(mesh))
    count = sum(map(len, mesh.cells.values()))
    file.write(f"{section} {count} {count + sum(array.size for array in mesh.cells.values())}\n")
    for array in mesh.cells.values():
        _write_rows(file, array, f"{array.shape[1]} ")
    if not is_polygonal:
        file.write(f"CELL_TYPES {count}\n")
        file.writelines(f"{vtk_type(kind)}\n" * len(array) for kind, array in mesh.cells.items())


def _is_closed_surface(mesh: MeshData) -> bool:
    if mesh.cells.keys() != {"triangle"}:
        return False
    tails, heads = mesh.cells["triangle"], np.roll(mesh.cells["triangle"], 1, axis=1)
    edges = np.minimum(tails, heads) * len(mesh.points) + np.maximum(tails, heads)
    return bool(np.unique(edges, return_counts=True)[1].min() > 1)


def _write_rows(file: TextIO, rows: NDArray[Any], prefix: str = "") -> None:
    line = prefix + " ".join(["%r"] * rows.shape[1]) + "\n"
    for start in range(0, len(rows), _BATCH):
        batch = rows[start : start + _BATCH]
        file.write(line * len(batch) % tuple(batch.ravel().tolist()))
