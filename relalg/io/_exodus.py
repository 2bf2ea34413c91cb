"""Exodus II (.e, .exo, .ex2, .g, .gen): a netCDF file, whose arrays netCDF4 reads.

meshio's reader is not used. It fails on TETRA4 and WEDGE6, drops blocks' names and side sets,
merges node sets that have no names, and takes what a cut file lacks for zeros.
"""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from relalg.io._blocks import WHOLE, CellBlocks, reading, require, unsupported
from relalg.io._kinds import Indices
from relalg.io._mesh_data import MeshData
from relalg.io._words import decode

if TYPE_CHECKING:
    from netCDF4 import Dataset

# Only the first three letters of a type count. With them goes the count of nodes.
_KINDS = {
    **{(name, 1): "vertex" for name in ("SPH", "CIR")},
    **{(name, 2): "line" for name in ("BAR", "BEA", "TRU", "EDG", "ROD", "SHE")},
    **{(name, 3): "triangle" for name in ("TRI", "SHE")},
    **{(name, 4): "quad" for name in ("QUA", "SHE")},
    ("TET", 4): "tetra",
    ("PYR", 5): "pyramid",
    ("WED", 6): "wedge",
    ("HEX", 8): "hexahedron",
}


def read(path: Path) -> MeshData:
    require(path, "netCDF4")
    with reading(path, "Exodus"):
        from netCDF4 import Dataset

        # From memory, reading past the end of a cut file is an error.
        with Dataset(path.name, memory=path.read_bytes()) as file:
            file.set_auto_mask(False)
            file.set_auto_chartostring(False)
            return _mesh(file, CellBlocks(path))


def _mesh(file: "Dataset", blocks: CellBlocks) -> MeshData:
    arrays = file.variables
    if "coord" in arrays:
        points = arrays["coord"][:].T
    elif "coordx" in arrays:
        points = np.stack([arrays[f"coord{x}"][:] for x in "xyz" if f"coord{x}" in arrays], axis=1)
    else:
        raise blocks.error("the file has no coordinates.")
    points = np.pad(points, ((0, 0), (0, max(2 - points.shape[1], 0))))

    sizes, types = {}, []
    for n, name in _sets(file, "eb", "connect", "block").items():
        written, cells = str(arrays[f"connect{n}"].elem_type).upper(), _indices(file, f"connect{n}")
        if (kind := _KINDS.get((written[:3], cells.shape[-1]))) is None:
            raise unsupported(blocks.path, f"{written} with {cells.shape[-1]} nodes")
        blocks.cell_sets.setdefault(name, []).append(blocks.add(kind, cells))
        sizes[n] = len(cells)
        types.append("TRISHELL" if written.startswith("TRISHELL") else written[:3])
    for n, name in _sets(file, "ns", "node_ns", "nodeset").items():
        blocks.node_sets.setdefault(name, []).append(_indices(file, f"node_ns{n}"))
    side_sets = [
        (name, _indices(file, f"elem_ss{n}"), _indices(file, f"side_ss{n}") + 1)
        for n, name in _sets(file, "ss", "elem_ss", "sideset").items()
    ]
    _add_side_sets(blocks, side_sets, np.repeat(types, list(sizes.values())), points)

    for n, name in enumerate(_names(file, "name_nod_var"), 1):
        if (values := _last_step(file, f"vals_nod_var{n}")) is not None:
            blocks.point_data[name] = values
        elif (values := _last_step(file, "vals_nod_var")) is not None:
            blocks.point_data[name] = values[n - 1]
    for n, name in enumerate(_names(file, "name_elem_var"), 1):
        parts = {block: _last_step(file, f"vals_elem_var{n}eb{block}") for block in sizes}
        if any(part is not None for part in parts.values()):
            whole = [np.full(sizes[b], np.nan) if x is None else x for b, x in parts.items()]
            blocks.cell_data[name] = np.concatenate(whole)
    return blocks.mesh(np.ascontiguousarray(points))


def _add_side_sets(
    blocks: CellBlocks,
    side_sets: list[tuple[str, Indices, Indices]],
    types: NDArray[np.str_],
    points: NDArray[Any],
) -> None:
    """A shell's sides are its two faces and then its edges. A triangle in space is a shell, but
    libMesh gives a flat mesh three coordinates too, and numbers its edges from 1."""
    shells = ["SHE", "TRISHELL"]
    has_five_sides = any(
        (sides[types.take(cells, mode="clip") == "TRI"] > 3).any() for _, cells, sides in side_sets
    )
    if has_five_sides or points[:, 2:].any():
        shells.append("TRI")
    for name, cells, sides in side_sets:
        is_shell = np.isin(types.take(cells, mode="clip"), shells)
        numbers = np.where(is_shell, np.maximum(sides - 2, WHOLE), sides)
        numbers[sides < 1] = -1
        blocks.side_sets.setdefault(name, []).append(np.stack([cells, numbers], axis=1))


def _sets(file: "Dataset", prefix: str, array: str, what: str) -> dict[int, str]:
    """The name of each block or set that has members, by its place in the file, from 1."""
    places = (re.fullmatch(array + r"(\d+)", name) for name in file.variables)
    names = dict(enumerate(_names(file, f"{prefix}_names"), 1))
    key = f"{prefix}_prop1"
    numbers = dict(enumerate(file.variables[key][:].tolist(), 1)) if key in file.variables else {}
    return {
        n: names.get(n) or f"{what} {numbers.get(n, n)}"
        for n in sorted(int(place[1]) for place in places if place)
    }


def _names(file: "Dataset", array: str) -> list[str]:
    rows = file.variables[array][:] if array in file.variables else []
    return [decode(row.tobytes().partition(b"\0")[0]).strip() for row in rows]


def _indices(file: "Dataset", array: str) -> Indices:
    return np.asarray(file.variables[array][:]).astype(np.int64, casting="same_kind") - 1


def _last_step(file: "Dataset", array: str) -> NDArray[Any] | None:
    steps = file.variables.get(array)
    return np.asarray(steps[-1]) if steps is not None and len(steps) else None
