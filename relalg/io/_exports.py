"""Writing points and cells alone, through meshio, for programs that do not read VTU."""

from pathlib import Path

import numpy as np

from relalg.io._mesh_data import MeshData
from relalg.io._vtu_writer import points_in_3d

_SURFACES = ("triangle", "quad", "polygon")
_STANDARD = ("line", "triangle", "quad", "tetra", "pyramid", "wedge", "hexahedron")
# meshio mirrors wedges as it writes VTK. Mirroring them first keeps the mesh's order.
_MIRRORED_WEDGE = [0, 2, 1, 3, 5, 4]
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
    import meshio

    cells = []
    for kind, array in mesh.cells.items():
        family = kind.rstrip("0123456789")
        if family not in KINDS[suffix]:
            raise ValueError(f"{kind} cells cannot be written to {suffix}, but can to .vtu.")
        mirrored = kind == "wedge" and suffix == ".vtk"
        cells.append((family, (array[:, _MIRRORED_WEDGE] if mirrored else array).astype(np.int32)))
    if not cells and suffix not in (".ply", ".mesh"):
        raise ValueError(f"points with no cells cannot be written to {suffix}, but can to .vtu.")
    plain = meshio.Mesh(mesh.points if suffix == ".mesh" else points_in_3d(mesh), cells)
    if suffix == ".stl":  # meshio's own normal of a flat triangle is NaN
        a, b, c = points_in_3d(mesh)[mesh.cells["triangle"].T]
        normals = np.cross(b - a, c - a)
        lengths = np.linalg.norm(normals, axis=1, keepdims=True)
        plain.cell_data["facet_normals"] = [normals / np.where(lengths > 0, lengths, 1)]
    # The scratch file's name does not say which format it is to hold.
    meshio.write(str(path), plain, file_format="medit" if suffix == ".mesh" else suffix[1:])
