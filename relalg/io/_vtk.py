"""Legacy VTK (.vtk), text or binary: unstructured grids and polygonal data.

meshio's reader is not used. It refuses polygonal data, drops the cell data of polygons, and
allocates whatever a count asks for.
"""

import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from relalg.io._cuts import check_last_index
from relalg.io._kinds import Indices, runs
from relalg.io._mesh_data import MeshData
from relalg.io._stream import BinaryStream, Stream, TextStream, chain
from relalg.io._vtk_cells import POLYGON, POLYLINE, STRIP, VERTICES, mesh_of
from relalg.io._words import Words, as_text, bad_index, first_index, without_comments
from relalg.staging.errors import DataError

_TYPES = {
    "char": "i1",
    "short": "i2",
    "int": "i4",
    "long": "i8",
    "float": "f4",
    "double": "f8",
    "unsigned_char": "u1",
    "unsigned_short": "u2",
    "unsigned_int": "u4",
    "unsigned_long": "u8",
    "signed_char": "i1",
    "vtkidtype": "i4",
    **{f"vtktype{u}int{8 * n}": f"{u or 'i'}{n}" for u in ("", "u") for n in (1, 2, 4, 8)},
}
# In the order in which VTK numbers the cells of polygonal data.
_LISTS = {"vertices": VERTICES, "lines": POLYLINE, "polygons": POLYGON, "triangle_strips": STRIP}
_WIDTHS = {"vectors": 3, "normals": 3, "tensors": 9, "tensors6": 6, "global_ids": 1}
_BINARY = re.compile(rb"[^\n]*\n[^\n]*\n\s*BINARY\s", re.IGNORECASE)
# The title may be any text, or none.
_HEAD = re.compile(
    rb"#\s*vtk\s+DataFile\s+Version\s+(\d).*?^[ \t]*(ASCII|BINARY)[ \t\r]*(#[^\n]*)?$(?=\s*[#D])",
    re.IGNORECASE | re.DOTALL | re.MULTILINE,
)
_METADATA = re.compile(rb"^METADATA\n(?:[^\n]+\n)*", re.MULTILINE)


def read(path: Path) -> MeshData:
    data = path.read_bytes()
    is_binary = _BINARY.match(data)
    if not is_binary:
        data = as_text(path, data)
    if not (head := _HEAD.search(data[:4096])):
        raise DataError(
            f"{path}:1: the file does not start with '# vtk DataFile Version', a title, ASCII or "
            "BINARY, and DATASET. Export it again."
        )
    stream: Stream
    if is_binary:
        stream = BinaryStream(path, data, ">")
        stream.at = head.end()
    else:
        text = b"\n" * data.count(b"\n", 0, head.end()) + data[head.end() :]
        text = _METADATA.sub(lambda found: b"\n" * found[0].count(b"\n"), text)
        stream = TextStream(Words(path, without_comments(text)))
    return _Reader(stream, has_offsets=int(head[1]) >= 5).read()


class _Reader:
    def __init__(self, stream: Stream, *, has_offsets: bool) -> None:
        self.stream, self.has_offsets = stream, has_offsets
        self.points = np.empty((0, 3))
        self.lists: dict[str, tuple[Indices, Indices]] = {}
        self.types = np.empty(0, np.int64)
        self.data: dict[str, dict[str, NDArray[Any]]] = {"point_data": {}, "cell_data": {}}
        self.owner, self.rows = "", 0  # of the arrays that come next

    def read(self) -> MeshData:
        stream = self.stream
        dataset = stream.line().lower().split()
        if dataset not in (["dataset", "unstructured_grid"], ["dataset", "polydata"]):
            raise stream.error(
                stream.line_at,
                "only DATASET UNSTRUCTURED_GRID and DATASET POLYDATA can be read.",
                "Convert it to one of them, or export it again if it is cut.",
            )
        while line := self._line():
            self._section(line)
        if self.owner and not self.data[self.owner]:
            raise stream.error(stream.at, "no arrays follow, so the file seems cut short.")
        if not self.lists and not self.owner:
            raise stream.error(stream.at, "there are no cells, so the file seems cut short.")
        names = [name for name in ("cells", *_LISTS) if name in self.lists]
        none = np.empty(0, np.int64)
        sizes, corners = (
            np.concatenate([none, *(self.lists[n][k] for n in names)]) for k in (0, 1)
        )
        types = [np.full(len(self.lists[n][0]), _LISTS[n]) for n in names if n in _LISTS]
        try:
            return mesh_of(
                self.points,
                np.concatenate([self.types, *types]),
                sizes,
                corners,
                self.data["point_data"],
                self.data["cell_data"],
            )
        except ValueError as error:
            raise stream.error(None, str(error)) from None

    def _line(self) -> str:
        stream = self.stream
        while (line := stream.line()) == "METADATA" and isinstance(stream, BinaryStream):
            stream.skip_paragraph()
        return line

    def _section(self, line: str) -> None:
        stream = self.stream
        match line.lower().split():
            case ["points", count, dtype] if dtype in _TYPES and not len(self.points):
                (at,) = stream.locate(stream.count(count, "points"), [(_TYPES[dtype], 3)], "points")
                self.points = stream.coordinates(at, _TYPES[dtype])
            case [name, count, size] if name in ("cells", *_LISTS) and name not in self.lists:
                counts = stream.count(count, "cells"), stream.count(size, "indices")
                self.lists[name] = self._cells(*counts)
            case ["cell_types", count]:
                types = stream.array(stream.count(count, "cells"), 1, "i4", "cell types")
                self.types = types[:, 0].astype(np.int64)
            case ["point_data" | "cell_data" as owner, count]:
                self.owner, self.rows = owner, stream.count(count, "values")
            case ["scalars", _, dtype, *width] if dtype in _TYPES and len(width) < 2:
                components = stream.count(width[0], "components") if width else 1
                at_values = stream.at
                if not stream.line().lower().startswith("lookup_table"):
                    stream.at = at_values
                self._array(line.split()[1], self.rows, components, _TYPES[dtype])
            case [keyword, _, dtype] if keyword in _WIDTHS and dtype in _TYPES:
                self._array(line.split()[1], self.rows, _WIDTHS[keyword], _TYPES[dtype])
            case ["texture_coordinates", _, size, dtype] if dtype in _TYPES:
                self._array(line.split()[1], self.rows, stream.count(size, "axes"), _TYPES[dtype])
            case ["color_scalars", _, size]:
                self._array(line.split()[1], self.rows, stream.count(size, "colours"), self._shade)
            case ["lookup_table", _, count]:
                stream.locate(stream.count(count, "colours"), [(self._shade, 4)], "colours")
            case ["field", _, count]:
                for _ in range(stream.count(count, "arrays")):
                    self._field(self._line())
            case _:
                raise stream.error(
                    stream.line_at, f"by the counts, a keyword should come here, not {line[:60]!r}."
                )

    @property
    def _shade(self) -> str:
        return "u1" if isinstance(self.stream, BinaryStream) else "f4"

    def _field(self, line: str) -> None:
        stream = self.stream
        match line.split():
            case [name, width, rows, dtype] if dtype.lower() in _TYPES:
                counts = stream.count(rows, "values"), stream.count(width, "components")
                self._array(name, *counts, _TYPES[dtype.lower()])
            case _:
                raise stream.error(
                    stream.line_at, f"an array of numbers should start here, not {line[:60]!r}."
                )

    def _array(self, name: str, rows: int, width: int, dtype: str) -> None:
        values = self.stream.array(rows, width, dtype, f"values of {name}")
        if self.owner:  # arrays of the whole data set have no place in a MeshData
            self.data[self.owner][unquote(name)] = values

    def _cells(self, count: int, size: int) -> tuple[Indices, Indices]:
        stream, header = self.stream, self.stream.line_at
        if self.has_offsets:
            bounds = stream.gather(*self._labelled("offsets", count)).astype(np.int64)
            at, dtype = self._labelled("connectivity", size)
            sizes = np.diff(bounds)
            fits = (bounds[:1] == 0).all() and (sizes >= 0).all() and sizes.sum() == size
        else:
            at, dtype = stream.locate(size, [("i4", 1)], "indices")[0][:, 0], "i4"
            bounds = chain(1 + stream.gather(at, dtype).astype(np.int64), min(count, size))
            sizes, fits = np.diff(bounds) - 1, count <= size and bounds[-1] == size
            if fits:
                at = at[runs(bounds[:-1] + 1, sizes)]
        if not fits:
            raise stream.error(header, "the cells do not add up to the counts on this line.")
        values, points = stream.gather(at, dtype).astype(np.int64), len(self.points)
        first = first_index(values, 0, points)
        in_range = (values >= first) & (values < first + points)
        stream.require(in_range, at, values, bad_index(first, points))
        if isinstance(stream, TextStream) and len(at) and stream.at == stream.end:
            check_last_index(stream.words, sizes, values - first, points)
        return sizes, values - first

    def _labelled(self, label: str, count: int) -> tuple[Indices, str]:
        match self._line().lower().split():
            case [found, name] if found == label and _TYPES.get(name, "f")[0] != "f":
                return self.stream.locate(count, [(_TYPES[name], 1)], label)[0][:, 0], _TYPES[name]
        raise self.stream.error(self.stream.line_at, f"{label.upper()} should come here.")
