"""PLY: a header that declares elements and their properties, then text or binary records."""

import codecs
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.io._cuts import check_last_index
from relalg.io._kinds import Indices, MixedCells, joined, runs
from relalg.io._line_breaks import seems_shifted
from relalg.io._mesh_data import MeshData
from relalg.io._stream import BinaryStream, Stream, TextStream, chain
from relalg.io._words import Words, as_text, bad_index, first_index, without_comments
from relalg.staging.errors import DataError

_TYPES = {
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
    "int": "i4",
    "uint": "u4",
    "float": "f4",
    "double": "f8",
    "float32": "f4",
    "float64": "f8",
    **{f"{u}int{8 * n}": f"{u or 'i'}{n}" for u in ("", "u") for n in (1, 2, 4, 8)},
}
_BINARY = re.compile(rb"^\s*format\s+binary_(little|big)_endian", re.MULTILINE | re.IGNORECASE)
_JOINED: dict[str, list[tuple[str, ...]]] = {
    "normal": [("nx", "ny", "nz")],
    "color": [("red", "green", "blue", "alpha"), ("red", "green", "blue")],
}
# Cells, and the record that each came from.
_Cells = tuple[MixedCells, Indices | slice]


class _Property(NamedTuple):
    name: str
    dtype: str
    count_dtype: str | None  # of a list


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[_Property]


class _Located(NamedTuple):
    dtype: str
    at: Indices
    sizes: Indices | None  # of a list


def read(path: Path) -> MeshData:
    data = path.read_bytes()
    stream: Stream
    if binary := _BINARY.search(data[: 1 << 16].partition(b"end_header")[0]):
        order = "<" if binary[1].lower() == b"little" else ">"
        stream = BinaryStream(path, data.removeprefix(codecs.BOM_UTF8), order)
    else:
        stream = TextStream(Words(path, without_comments(as_text(path, data))))
    header = _header(stream)
    start = stream.at
    try:
        elements = _body(stream, header, by_lines=not binary)
    except DataError as error:
        if binary:
            raise
        # Lines say best where a fault is, so their error stands unless the counts alone fit.
        stream.at = start
        try:
            elements = _body(stream, header, by_lines=False)
        except DataError:
            raise error from None

    vertex = elements.get("vertex", {})
    axes = [vertex.pop(axis) for axis in "xyz" if axis in vertex]
    if len(axes) < 2 or any(axis.sizes is not None for axis in axes) or not len(axes[0].at):
        raise stream.error(None, "the file has no vertices with x and y coordinates.")
    points = np.stack([stream.coordinates(axis.at, axis.dtype) for axis in axes], axis=1)
    if strange := {name for name in ("cell", "tetra", "range_grid") if elements.get(name)}:
        raise stream.error(None, f"{min(strange)} elements cannot be read.", "Export polygons.")

    parts = []
    for name, find in (("face", _faces), ("tristrips", _strips), ("edge", _edges)):
        if elements.get(name):
            mixed, source = find(stream, elements[name], len(points))
            parts.append(
                (
                    mixed.cells,
                    {
                        label: mixed.data(values[source])
                        for label, values in _data(stream, elements[name]).items()
                    },
                )
            )
    cells, cell_data = joined(parts)
    point_data = _data(stream, vertex)
    return MeshData(points=points, cells=cells, point_data=point_data, cell_data=cell_data)


def _header(stream: Stream) -> list[_Element]:
    if (magic := stream.line()).lower() != "ply":
        raise stream.error(0, f"a PLY file starts with ply, not with {magic[:60]!r}.")
    elements: list[_Element] = []
    while line := stream.line():
        match line.lower().split():
            case ["end_header"]:
                return elements
            case ["format" | "comment" | "obj_info", *_]:
                pass
            case ["element", name, count] if all(name != other.name for other in elements):
                elements.append(_Element(name, stream.count(count, f"{name} elements"), []))
            case ["property", dtype, _] if elements and dtype in _TYPES:
                elements[-1].properties.append(_Property(_name(line), _TYPES[dtype], None))
            case ["property", "list", count, dtype, _] if (
                elements and dtype in _TYPES and _TYPES.get(count, "f")[0] != "f"
            ):
                elements[-1].properties.append(_Property(_name(line), _TYPES[dtype], _TYPES[count]))
            case _:
                raise stream.error(stream.line_at, f"{line[:60]!r} is not valid in a PLY header.")
    raise stream.error(stream.at, "the header has no end_header, so the file seems cut short.")


def _name(line: str) -> str:
    name = line.split()[-1]
    return name.lower() if name.lower() in ("x", "y", "z", "vertex_indices") else name


def _body(
    stream: Stream, header: list[_Element], *, by_lines: bool
) -> dict[str, dict[str, _Located]]:
    elements: dict[str, dict[str, _Located]] = {}
    records = []
    for element in header:
        elements[element.name], starts = _locate(stream, element, by_lines)
        records.append(starts)
    if stream.line():
        raise stream.error(stream.line_at, "the file holds more than its header counts.")
    if (
        isinstance(stream, TextStream)
        and not by_lines
        and seems_shifted(stream.words, np.concatenate([*records, [stream.at]]))
    ):
        raise stream.error(None, "a line has lost a number, and another has gained one.")
    return elements


def _locate(
    stream: Stream, element: _Element, by_lines: bool
) -> tuple[dict[str, _Located], Indices]:
    """Where each property is, and where each record starts."""
    if not element.rows or not element.properties:
        return {}, np.empty(0, np.int64)
    what = f"{element.name} elements"
    if element.rows > stream.end - stream.at:
        raise stream.too_many(element.rows, what)
    if by_lines and isinstance(stream, TextStream):
        bounds = np.append(stream.words.line_starts(stream.at, stream.end), stream.end)
    else:
        bounds = _counted_bounds(stream, element)
    if len(bounds) <= element.rows or bounds[element.rows] > stream.end:
        raise stream.too_many(element.rows, what)
    starts, stops = bounds[: element.rows], bounds[1 : element.rows + 1]

    located = {}
    at = starts
    fault = f"this {element.name} does not have the numbers that the header declares."
    for name, dtype, count_dtype in element.properties:
        stream.require(at < stops, starts, starts, fault)
        if count_dtype is None:
            located[name] = _Located(dtype, at, None)
            at = at + stream.size(dtype)
        else:
            sizes = stream.gather(at, count_dtype).astype(np.int64)
            stream.require((sizes >= 0) & (sizes < stops - at), starts, starts, fault)
            at = at + stream.size(count_dtype)
            located[name] = _Located(dtype, at, sizes)
            at = at + sizes * stream.size(dtype)
    stream.require(at == stops, starts, starts, fault)
    stream.at = int(stops[-1])
    return located, starts


def _counted_bounds(stream: Stream, element: _Element) -> Indices:
    def sizes_at(at: Indices, dtype: str) -> Indices:
        if not isinstance(stream, TextStream):
            return stream.gather(at, dtype).astype(np.int64)
        # Most of these words are not counts, and need not be whole.
        places, inverse = np.unique(at, return_inverse=True)
        values = np.nan_to_num(stream.gather(places, "f8")).clip(0, stream.end)
        return np.asarray(values[inverse], np.int64)

    def lengths(starts: Indices) -> Indices:
        at = starts
        for _, dtype, count_dtype in element.properties:
            if count_dtype is None:
                at = at + stream.size(dtype)
            else:
                last = stream.end - stream.size(count_dtype)
                sizes = sizes_at(np.minimum(at, last), count_dtype)
                at = at + stream.size(count_dtype) + sizes.clip(0, last) * stream.size(dtype)
        return at - starts

    # Most files have records of one length.
    length = int(lengths(np.array([stream.at]))[0])
    fixed = all(count_dtype is None for _, _, count_dtype in element.properties)
    if fixed or stream.at + length * element.rows <= stream.end:
        bounds = stream.at + length * np.arange(element.rows + 1)
        if fixed or (lengths(bounds[:-1]) == length).all():
            return bounds
    return stream.at + chain(lengths(np.arange(stream.at, stream.end)), element.rows)


def _lists(stream: Stream, element: dict[str, _Located]) -> tuple[Indices, Indices, Indices, str]:
    """Where each list of indices starts, its size, where each index is, and their type."""
    lists = element.get("vertex_indices") or element.get("vertex_index")
    if lists is None or lists.sizes is None:
        raise stream.error(None, "the faces have no list called vertex_indices.")
    dtype, starts, sizes = lists.dtype, lists.at, lists.sizes
    within = runs(np.zeros_like(sizes), sizes)
    return starts, sizes, np.repeat(starts, sizes) + stream.size(dtype) * within, dtype


def _strips(stream: Stream, strips: dict[str, _Located], points: int) -> _Cells:
    """An index of -1 starts a new strip. A repeated corner only turns or joins strips."""
    _, sizes, at, dtype = _lists(stream, strips)
    source = np.repeat(np.arange(len(sizes)), sizes)
    is_index = stream.gather(at, dtype) != -1
    strip = (source + np.cumsum(~is_index))[is_index]
    indices = _indices(stream, at[is_index], dtype, points)
    firsts = np.flatnonzero(strip[:-2] == strip[2:])
    is_odd = (firsts - np.searchsorted(strip, strip[firsts])) % 2
    triangles = indices[np.stack([firsts + is_odd, firsts + 1 - is_odd, firsts + 2], axis=1)]
    if isinstance(stream, TextStream) and len(firsts) and at[is_index][-1] == stream.end - 1:
        check_last_index(stream.words, np.full(len(firsts), 3), triangles.ravel(), points)
    kept = (triangles != np.roll(triangles, 1, axis=1)).all(axis=1)
    mixed = MixedCells.polygons(np.full(kept.sum(), 3), triangles[kept].ravel())
    return mixed, source[is_index][firsts[kept]]


def _faces(stream: Stream, face: dict[str, _Located], points: int) -> _Cells:
    starts, sizes, at, dtype = _lists(stream, face)
    stream.require(sizes >= 3, starts - 1, sizes, "a face cannot have {} corners.")
    corners = _indices(stream, at, dtype, points)
    if isinstance(stream, TextStream) and at[-1] == stream.end - 1:
        check_last_index(stream.words, sizes, corners, points)
    return MixedCells.polygons(sizes, corners), slice(None)


def _edges(stream: Stream, edge: dict[str, _Located], points: int) -> _Cells:
    if not {"vertex1", "vertex2"} <= edge.keys():
        raise stream.error(None, "the edges have no vertex1 and vertex2.")
    ends = [edge.pop("vertex1"), edge.pop("vertex2")]
    corners = np.stack([stream.gather(end.at, end.dtype) for end in ends], axis=1)
    at = np.stack([end.at for end in ends], axis=1)
    stream.require((corners >= 0) & (corners < points), at, corners, bad_index(0, points))
    return MixedCells.polygons(np.full(len(corners), 2), corners.ravel()), slice(None)


def _indices(stream: Stream, at: Indices, dtype: str, points: int) -> Indices:
    if dtype.startswith("f"):
        raise stream.error(None, "the header must declare vertex_indices as integers.")
    values = stream.gather(at, dtype).astype(np.int64)
    first = first_index(values, 0, points)
    in_range = (values >= first) & (values < first + points)
    stream.require(in_range, at, values, bad_index(first, points))
    return values - first


def _data(stream: Stream, located: dict[str, _Located]) -> dict[str, NDArray[Any]]:
    data = {
        name: stream.gather(at, dtype)
        for name, (dtype, at, sizes) in located.items()
        if sizes is None
    }
    for name, choices in _JOINED.items():
        for parts in choices:
            if name not in data and all(part in data for part in parts):
                data[name] = np.stack([data.pop(part) for part in parts], axis=1)
    return data
