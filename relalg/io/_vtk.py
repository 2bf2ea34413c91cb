"""Legacy VTK (.vtk), text or binary: unstructured, polygonal and structured data.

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
from relalg.io._vtk_grids import image_points, lattice, mesh_of_grid
from relalg.io._words import Words, as_text, bad_index, first_index, number_words, without_comments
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
    "vtktypefloat32": "f4",
    "vtktypefloat64": "f8",
    **{f"vtktype{u}int{8 * n}": f"{u or 'i'}{n}" for u in ("", "u") for n in (1, 2, 4, 8)},
}
# In the order in which VTK numbers the cells of polygonal data.
_LISTS = {"vertices": VERTICES, "lines": POLYLINE, "polygons": POLYGON, "triangle_strips": STRIP}
_NOT_KEPT = ("bit", "string", "utf8_string", "variant")
_WIDTHS = {"vectors": 3, "normals": 3, "tensors": 9, "tensors6": 6}
_WIDTHS |= {"global_ids": 1, "pedigree_ids": 1, "edge_flags": 1}
_GRIDS = ("structured_grid", "rectilinear_grid", "structured_points")
_AXES = ("x_coordinates", "y_coordinates", "z_coordinates")
_PLACEMENT = {"origin": 3, "spacing": 3, "aspect_ratio": 3, "direction": 9}
# How many words follow each keyword, where that is not 2.
_ARGUMENTS = {"cell_types": 1, "point_data": 1, "cell_data": 1, "texture_coordinates": 3}
_ARGUMENTS |= {"dimensions": 3, "extent": 6, **_PLACEMENT}
_BINARY = re.compile(rb"[^\n]*\n[^\n]*\n\s*BINARY\s", re.IGNORECASE)
# The title may be any text, or none.
_HEAD = re.compile(
    rb"#\s*vtk\s+DataFile\s+Version\s+(\d).*?^[ \t]*(ASCII|BINARY)[ \t\r]*(#[^\n]*)?$(?=\s*[#D])",
    re.IGNORECASE | re.DOTALL | re.MULTILINE,
)
# VTK escapes a name's spaces, but not its number signs.
_SIGN_IN_NAME = re.compile(
    rb"#(?<=\S#)(?=\S*(?: \d+ \d+)? (?:%b)\b)" % "|".join([*_TYPES, *_NOT_KEPT]).encode(),
    re.IGNORECASE,
)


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
        stream = TextStream(Words(path, without_comments(_SIGN_IN_NAME.sub(b"%23", text))))
    reader = _Reader(stream, has_offsets=int(head[1]) >= 5)
    try:
        return reader.read(ends_in_line_break=data.rstrip(b" \t").endswith(b"\n"))
    except ValueError as error:
        raise stream.error(None, str(error)) from None


class _Reader:
    def __init__(self, stream: Stream, *, has_offsets: bool) -> None:
        self.stream, self.has_offsets = stream, has_offsets
        self.points = np.empty((0, 3))
        self.lists: dict[str, tuple[Indices, Indices]] = {}
        self.types = np.empty(0, np.int64)
        self.data: dict[str, dict[str, NDArray[Any]]] = {"point_data": {}, "cell_data": {}}
        self.owner, self.rows = "", 0  # of the arrays that come next
        self.width = 0  # of the last array
        self.first, self.shape = [0, 0, 0], [0, 0, 0]  # of a structured grid
        self.geometry: dict[str, NDArray[Any]] = {}

    def read(self, *, ends_in_line_break: bool) -> MeshData:
        stream = self.stream
        match stream.phrase(2).lower().split():
            case ["dataset", dataset] if dataset in ("unstructured_grid", "polydata", *_GRIDS):
                pass
            case _:
                raise stream.error(
                    stream.line_at,
                    "DATASET should come here, with a kind of grid or POLYDATA.",
                    "Convert it to one of them, or export it again if it is cut.",
                )
        while keyword := self._peek():
            self._section(stream.phrase(1 + _ARGUMENTS.get(keyword, 2)))
        if dataset in _GRIDS:
            return mesh_of_grid(self.shape, lambda: self._grid_points(dataset), *self.data.values())
        if not self.lists and not self.owner and not ends_in_line_break:
            raise stream.error(stream.at, "there are no cells, so the file seems cut short.")
        names = [name for name in ("cells", *_LISTS) if name in self.lists]
        none = np.empty(0, np.int64)
        sizes, corners = (
            np.concatenate([none, *(self.lists[n][k] for n in names)]) for k in (0, 1)
        )
        types = [np.full(len(self.lists[n][0]), _LISTS[n]) for n in names if n in _LISTS]
        every_type = np.concatenate([self.types, *types])
        return mesh_of(self.points, every_type, sizes, corners, *self.data.values())

    def _grid_points(self, dataset: str) -> NDArray[np.float64]:
        if dataset == "structured_points":
            if not {"origin", "spacing"} & self.geometry.keys() and not self.owner:
                raise ValueError("ORIGIN and SPACING are missing, so the file seems cut short.")
            return image_points(self.first, self.shape, self.geometry)
        if dataset == "structured_grid":
            return self.points
        axes = [self.geometry.get(axis, np.empty(0)) for axis in _AXES]
        if [len(axis) for axis in axes] != self.shape:
            raise ValueError("the coordinates along x, y and z do not match DIMENSIONS.")
        return lattice(axes)

    def _peek(self) -> str:
        """The next word that is not part of the last array's metadata."""
        stream = self.stream
        if stream.peek() == "metadata":
            stream.line()
            if stream.peek() == "component_names":
                stream.line()
                stream.skip_lines(self.width, "names")  # a component with no name has a blank line
            if stream.peek() == "information":
                stream.line()
                stream.skip_paragraph()
        return stream.peek()

    def _section(self, line: str) -> None:
        stream = self.stream
        match line.lower().split():
            case ["points", count, dtype] if dtype in _TYPES and not len(self.points):
                (at,) = stream.locate(stream.count(count, "points"), [(_TYPES[dtype], 3)], "points")
                self.points, self.width = stream.coordinates(at, _TYPES[dtype]), 3
            case ["dimensions", *sizes] if len(sizes) == 3:
                self.shape = [stream.count(size, "points") for size in sizes]
            case ["extent", *bounds] if len(bounds) == 6:
                self.first = [int(low) for low in bounds[::2]]
                self.shape = [int(bounds[n + 1]) - int(bounds[n]) + 1 for n in (0, 2, 4)]
            case [axis, count, dtype] if axis in _AXES and dtype in _TYPES:
                (at,) = stream.locate(stream.count(count, "points"), [(_TYPES[dtype], 1)], "points")
                self.geometry[axis], self.width = stream.coordinates(at, _TYPES[dtype]), 1
            case [name, *numbers] if len(numbers) == _PLACEMENT.get(name):
                values = np.array(number_words(" ".join(numbers).encode()), np.float64)
                self.geometry["spacing" if name == "aspect_ratio" else name] = values
            case [name, count, size] if name in ("cells", *_LISTS) and name not in self.lists:
                counts = stream.count(count, "cells"), stream.count(size, "indices")
                self.lists[name] = self._cells(*counts)
            case ["cell_types", count]:
                types = stream.array(stream.count(count, "cells"), 1, "i4", "cell types")
                self.types = types[:, 0].astype(np.int64)
            case ["point_data" | "cell_data" as owner, count]:
                self.owner, self.rows = owner, stream.count(count, "values")
            case ["scalars", _, dtype, *width] if len(width) < 2:
                if isinstance(stream, TextStream) and stream.peek().isdigit():
                    lines = stream.words.lines
                    width = [stream.phrase(1)] if lines[stream.at] == lines[stream.at - 1] else []
                components = stream.count(width[0], "components") if width else 1
                if stream.peek() == "lookup_table":
                    stream.phrase(2)
                self._array(line.split()[1], self.rows, components, dtype)
            case [keyword, _, dtype] if keyword in _WIDTHS:
                self._array(line.split()[1], self.rows, _WIDTHS[keyword], dtype)
            case ["texture_coordinates", _, size, dtype]:
                self._array(line.split()[1], self.rows, stream.count(size, "axes"), dtype)
            case ["color_scalars", _, size]:
                self._array(line.split()[1], self.rows, stream.count(size, "colours"), self._shade)
            case ["lookup_table", _, count]:
                stream.locate(stream.count(count, "colours"), [(_TYPES[self._shade], 4)], "colours")
            case ["field", _, count]:
                for _ in range(stream.count(count, "arrays")):
                    self._field(stream.phrase(1 if self._peek() == "null_array" else 4))
            case _:
                raise stream.error(
                    stream.line_at, f"by the counts, a keyword should come here, not {line[:60]!r}."
                )

    @property
    def _shade(self) -> str:
        return "unsigned_char" if isinstance(self.stream, BinaryStream) else "float"

    def _field(self, line: str) -> None:
        stream = self.stream
        match line.split():
            case ["NULL_ARRAY"]:
                pass
            case [name, width, rows, dtype]:
                counts = stream.count(rows, "values"), stream.count(width, "components")
                self._array(name, *counts, dtype.lower())
            case _:
                raise stream.error(
                    stream.line_at, f"an array should start here, not {line[:60]!r}."
                )

    def _array(self, name: str, rows: int, width: int, dtype: str) -> None:
        stream, what, self.width = self.stream, f"values of {name}", width
        is_binary = isinstance(stream, BinaryStream)
        if dtype in _TYPES:
            values = stream.array(rows, width, _TYPES[dtype], what)
            if self.owner:  # arrays of the whole data set have no place in a MeshData
                self.data[self.owner][unquote(name)] = values
        elif dtype not in _NOT_KEPT:
            raise stream.error(stream.line_at, f"the array {name} has the unknown type {dtype!r}.")
        elif dtype == "bit":
            stream.locate((rows * width + 7) // 8 if is_binary else rows * width, [("u1", 1)], what)
        elif is_binary and dtype != "variant":
            for _ in range(rows * width):
                self._skip_string(what)
        else:
            stream.skip_lines(rows * width, what)

    def _skip_string(self, what: str) -> None:
        """Its length comes first, in 8, 4, 2 or 1 bytes, as the top two bits say."""
        stream = self.stream
        (first,) = stream.integers(1, "u1", what)
        rest = stream.integers((8 >> (first >> 6)) - 1, "u1", what)
        stream.locate(int.from_bytes([first & 0x3F, *rest], "big"), [("u1", 1)], what)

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
        self._peek()
        match self.stream.phrase(2).lower().split():
            case [found, name] if found == label and _TYPES.get(name, "f")[0] != "f":
                return self.stream.locate(count, [(_TYPES[name], 1)], label)[0][:, 0], _TYPES[name]
        raise self.stream.error(self.stream.line_at, f"{label.upper()} should come here.")
