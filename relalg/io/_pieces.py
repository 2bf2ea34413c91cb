"""A mesh in pieces for ParaView: a .vtu file from each rank, and a .pvtu index of them.

VTK wants the same arrays in every piece, so the ranks first tell one another which they have.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from relalg.io import _vtu_writer
from relalg.io._atomic import replacing
from relalg.io._checks import checked
from relalg.io._mesh_data import MeshData
from relalg.io._ranks import Ranks
from relalg.io._vtu_writer import GROUP_PREFIX, Arrays, attribute, described
from relalg.staging.errors import DataError

SUFFIX = ".pvtu"
_ADVICE = "Nothing was written."


def write(file: Path, mesh: MeshData, ranks: Ranks) -> None:
    """Write the pieces and their index, as a collective call. No file is replaced until all are
    written.
    """
    piece = ranks.together(lambda: _Piece(file, mesh))
    samples = ranks.gather(piece.samples())
    ranks.together(lambda: piece.conform(samples))
    names = [f"{file.stem}.piece{rank}.vtu" for rank in range(ranks.size)]
    with ExitStack() as index, ExitStack() as ours:
        ranks.on_first(lambda: _draft(index, file, lambda path: piece.write_index(path, names)))
        ranks.together(lambda: _draft(ours, file.with_name(names[ranks.rank]), piece.write))
        ranks.on_first(lambda: _withdraw(file))
        ranks.together(ours.close)
        ranks.together(index.close)


def _draft(stack: ExitStack, file: Path, fill: Callable[[Path], None]) -> None:
    """Write a file that takes its place when `stack` is closed."""
    with ExitStack() as drafting:
        scratch = drafting.enter_context(replacing(file))
        try:
            fill(scratch)
        except ValueError as error:
            raise DataError(f"{file}: {error} {_ADVICE}") from None
        with scratch.open("rb+") as written:  # a full disk must show before anything is replaced
            os.fsync(written.fileno())
        stack.push(drafting.pop_all())


def _withdraw(index: Path) -> None:
    """Delete the old index first. Pieces are renamed one by one, and a kill must not leave an index
    of old and new ones.
    """
    try:
        Path(os.path.realpath(index)).unlink(missing_ok=True)
    except OSError as error:
        raise DataError(f"{index}: cannot be replaced ({error.strerror}). {_ADVICE}") from None


class _Samples(NamedTuple):
    """What a piece has, as arrays of no rows."""

    points: Arrays
    cells: Arrays
    empty_groups: list[str]
    has_rows: bool


class _Piece:
    def __init__(self, file: Path, given: MeshData) -> None:
        mesh = checked(file, given, _ADVICE, may_be_empty=True)
        groups = {name: parts for name, parts in mesh.groups.items() if parts}
        self._file, self._mesh = file, mesh
        self._empty = [GROUP_PREFIX + name for name in mesh.groups if name not in groups]
        try:
            self._points, self._cells = _vtu_writer.flat_data(replace(mesh, groups=groups))
        except ValueError as error:
            raise DataError(f"{file}: {error} {_ADVICE}") from None

    def samples(self) -> _Samples:
        points, cells = ({n: x[:0] for n, x in d.items()} for d in (self._points, self._cells))
        return _Samples(points, cells, self._empty, len(self._mesh.points) > 0)

    def conform(self, everyone: list[_Samples]) -> None:
        """Give this piece the same arrays, of the same types, as every other rank's."""
        # An empty piece has no say, since NumPy takes `[]` for floats of any shape.
        mesh, full = self._mesh, [each for each in everyone if each.has_rows] or everyone
        cells = sum(map(len, mesh.cells.values())) or len(mesh.points)
        self._points = self._alike(self._points, [x.points for x in full], len(mesh.points))
        self._cells = self._alike(self._cells, [x.cells for x in full], cells)
        for name in (name for each in everyone for name in each.empty_groups):
            if name not in self._cells:
                self._points.setdefault(name, np.zeros(len(mesh.points), np.uint8))

    def _alike(self, ours: Arrays, everyone: list[Arrays], count: int) -> Arrays:
        """Match one section's arrays. Data that a piece lacks is NaN, as on a kind of cell that
        lacks it.
        """
        found = {}
        for name in dict.fromkeys(name for arrays in everyone for name in arrays):
            samples = [arrays[name] for arrays in everyone if name in arrays]
            if len({sample.shape for sample in samples}) > 1:
                raise DataError(
                    f"{self._file}: the data {name!r} differs in shape from rank to rank. {_ADVICE}"
                )
            has_gaps = len(samples) < len(everyone) and not name.startswith(GROUP_PREFIX)
            dtype = np.result_type(*samples, *[np.float64] * has_gaps)
            if count and name in ours:
                found[name] = ours[name].astype(dtype, copy=False)
            else:
                shape = count, *samples[0].shape[1:]
                found[name] = np.full(shape, np.nan if has_gaps else 0, dtype)
        return found

    def write(self, path: Path) -> None:
        _vtu_writer.write_flat(path, self._mesh, self._points, self._cells)

    def write_index(self, path: Path, names: list[str]) -> None:
        sections = {
            "PPoints": {"Points": np.zeros((0, 3))},
            "PPointData": self._points,
            "PCellData": self._cells,
        }
        lines = [
            '<?xml version="1.0"?>',
            f'<VTKFile type="PUnstructuredGrid" {_vtu_writer.CONVENTIONS}>',
            '<PUnstructuredGrid GhostLevel="0">',
        ]
        for section, arrays in sections.items():
            listed = (f"<PDataArray {described(name, x)}/>" for name, x in arrays.items())
            lines += [f"<{section}>", *listed, f"</{section}>"]
        lines += [f'<Piece Source="{attribute(name)}"/>' for name in names]
        path.write_text("\n".join([*lines, "</PUnstructuredGrid>", "</VTKFile>\n"]), "utf-8")
