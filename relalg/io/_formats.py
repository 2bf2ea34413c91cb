"""Choosing a reader or a writer by a file's suffix."""

from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path

from relalg.io import (
    _abaqus,
    _exodus,
    _exports,
    _gmsh,
    _medit,
    _meshb,
    _nastran,
    _obj,
    _off,
    _pieces,
    _ply,
    _stl,
    _su2,
    _tetgen,
    _vega,
    _vtk,
    _vtu,
    _vtu_writer,
    _xdmf,
)
from relalg.io._atomic import replacing
from relalg.io._checks import checked
from relalg.io._mesh_data import MeshData
from relalg.io._ranks import Ranks
from relalg.io._words import EXPORT_AGAIN
from relalg.staging.errors import DataError

_READERS: dict[str, Callable[[Path], MeshData]] = {
    ".mesh": _medit.read,
    ".node": _tetgen.read,
    ".ele": _tetgen.read,
    ".obj": _obj.read,
    ".off": _off.read,
    ".ply": _ply.read,
    ".stl": _stl.read,
    ".veg": _vega.read,
    ".msh": _gmsh.read,
    ".su2": _su2.read,
    ".vtk": _vtk.read,
    **dict.fromkeys((".vtu", ".vtp", ".vts", ".vtr", ".vti"), _vtu.read),
    ".meshb": _meshb.read,
    ".inp": _abaqus.read,
    **dict.fromkeys((".bdf", ".nas", ".fem"), _nastran.read),
    **dict.fromkeys((".e", ".exo", ".ex2", ".g", ".gen"), _exodus.read),
    **dict.fromkeys((".xdmf", ".xmf"), _xdmf.read),
}
# A writer raises ValueError for a mesh that its format cannot hold.
_WRITERS: dict[str, Callable[[Path, MeshData], None]] = {
    ".vtu": _vtu_writer.write,
    **{suffix: partial(_exports.write, suffix) for suffix in _exports.KINDS},
}


def read(path: str | PathLike[str]) -> MeshData:
    """Read a mesh file, in the format that its suffix names.

    The formats are OBJ, OFF, PLY, STL, Medit (`.mesh`, `.meshb`), Vega (`.veg`), Gmsh (`.msh`),
    SU2, VTK (`.vtk`, `.vtu`, `.vtp`, `.vts`, `.vtr`, `.vti`), Abaqus (`.inp`), Nastran (`.bdf`),
    Exodus (`.exo`), XDMF and TetGen (`.node` with `.ele`; give either file, or their common stem).

    Raises DataError, naming the file and where possible the line, if it is missing or broken.
    """
    file = as_path(path)
    try:
        return checked(file, _read(file), EXPORT_AGAIN)
    except OSError as error:
        raise DataError(
            f"{error.filename or file}: cannot be read ({error.strerror}). Check the path."
        ) from None
    except MemoryError:
        raise DataError(
            f"{file}: the mesh does not fit in memory. Check its counts, or coarsen it."
        ) from None


def write(path: str | PathLike[str], mesh: MeshData) -> None:
    """Write a mesh in the format that the suffix names. Only `.vtu` keeps groups and data.

    A `.pvtu` file is an index of `.vtu` pieces, one from each rank of `mesh.comm`.

    The file is replaced in one step. Raises DataError, and leaves any earlier file as it was, if
    the mesh is inconsistent, the format cannot hold its cells, or the file cannot be written.
    """
    ranks = ranks_of(mesh)
    with ranks.call("writing pieces"):
        file = ranks.together(lambda: _target(path, mesh))
        ranks.check_same(file, "the path")
        if file.suffix.lower() == _pieces.SUFFIX:
            _pieces.write(file, mesh, ranks)
        else:
            _write_whole(file, mesh)


def ranks_of(mesh: object) -> Ranks:
    return Ranks(mesh.comm if isinstance(mesh, MeshData) else None)


def _target(path: str | PathLike[str], mesh: object) -> Path:
    file, suffixes = as_path(path), [*_WRITERS, _pieces.SUFFIX]
    if file.suffix.lower() not in suffixes:
        raise DataError(
            f"{file}: cannot write a mesh with the suffix {file.suffix!r}. "
            f"Give a name that ends in one of {', '.join(suffixes)}."
        )
    if not isinstance(mesh, MeshData):
        raise DataError(
            f"{file}: cannot write a {type(mesh).__name__}. Give a MeshData, such as a domain's "
            "data()."
        )
    if mesh.comm is not None and file.suffix.lower() != _pieces.SUFFIX:
        raise DataError(
            f"{file}: this MeshData has `comm`, so it is only one rank's piece. "
            f"Give a name that ends in {_pieces.SUFFIX}."
        )
    return file


def _write_whole(file: Path, mesh: MeshData) -> None:
    mesh = checked(file, mesh, "Nothing was written.")
    with replacing(file) as scratch:
        try:
            _WRITERS[file.suffix.lower()](scratch, mesh)
        except ValueError as error:
            raise DataError(f"{file}: {error} Nothing was written.") from None


def as_path(path: str | PathLike[str]) -> Path:
    try:
        file = Path(path)
    except TypeError:
        raise DataError(f"A {type(path).__name__} is no path. Give the path of a file.") from None
    if "\0" in str(file):
        raise DataError(f"{str(file)!r}: a path cannot hold a null character. Check the path.")
    return file


def _read(file: Path) -> MeshData:
    if reader := _READERS.get(file.suffix.lower()):
        return reader(file)
    if not file.is_file() and (member := _tetgen.file_with_stem(file)):
        return _tetgen.read(member)
    file.stat()  # that a file is missing says more than that its suffix is unknown
    fault = "this is a folder" if file.is_dir() else f"the suffix {file.suffix!r} is unknown"
    raise DataError(f"{file}: {fault}. Give a file that ends in one of {', '.join(_READERS)}.")
