"""VTK's XML formats, such as .vtu. Arrays are text, base 64 or raw, and may be compressed.

meshio's reader is not used. It drops the cells of all pieces but the last, skips cells and arrays
that it cannot read, and does not hold a cell's type against its count of corners.
"""

import base64
import lzma
import re
import xml.etree.ElementTree as ET
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.io._kinds import Indices
from relalg.io._mesh_data import MeshData
from relalg.io._vtk_cells import POLYGON, POLYLINE, STRIP, VERTICES, mesh_of
from relalg.io._vtk_grids import counts, image_points, lattice, mesh_of_grid
from relalg.io._words import EXPORT_AGAIN, number_words
from relalg.staging.errors import DataError

_TYPES = {"Float32": "f4", "Float64": "f8"}
_TYPES |= {f"{u}Int{8 * n}": f"{u.lower() or 'i'}{n}" for u in ("", "U") for n in (1, 2, 4, 8)}
# In the order in which VTK numbers the cells of polygonal data.
_LISTS = {"Verts": VERTICES, "Lines": POLYLINE, "Polys": POLYGON, "Strips": STRIP}
_GRIDS = ("StructuredGrid", "RectilinearGrid", "ImageData")
# Raw data is not XML, so it is cut out before parsing.
_APPENDED = re.compile(rb"(<AppendedData[^>]*>)\s*_(.*)(?=</AppendedData>)", re.DOTALL)
# The header and the values may be encoded apart, each with its own padding.
_BASE64_RUN = re.compile(rb"[^=]+=*")

Arrays = dict[str, NDArray[Any]]


def read(path: Path) -> MeshData:
    data, appended = path.read_bytes(), b""
    if found := _APPENDED.search(data):
        data, appended = data[: found.end(1)] + data[found.end() :], found[2]
    try:
        root = ET.fromstring(data)
    except (ET.ParseError, LookupError, ValueError) as error:
        line = f":{error.position[0]}" if isinstance(error, ET.ParseError) else ""
        raise DataError(
            f"{path}{line}: the XML is cut short or damaged ({error}). {EXPORT_AGAIN}"
        ) from None
    try:
        return _mesh(root, _Decoder(root, appended))
    except ValueError as error:
        raise DataError(f"{path}: {error} {EXPORT_AGAIN}") from None


def _mesh(root: ET.Element, decoder: "_Decoder") -> MeshData:
    if grids := [child for child in root if child.tag in _GRIDS]:
        return _grid(grids[0], decoder)
    sections = ["Cells"] if root.find("PolyData") is None else list(_LISTS)
    pieces = root.findall("UnstructuredGrid/Piece") + root.findall("PolyData/Piece")
    if not (pieces := [piece for piece in pieces if _count(piece, "NumberOfPoints")]):
        raise ValueError("the file holds no grid or polygonal data with points.")
    points: list[NDArray[Any]] = []
    cells, point_data, cell_data = [], [], []
    for piece in pieces:
        count, cell_count = _count(piece, "NumberOfPoints"), 0
        for section in sections:
            types, sizes, corners = _cells(piece, section, decoder, count)
            cells.append((types, sizes, corners + sum(map(len, points))))
            cell_count += len(types)
        points.append(decoder.array(_child(piece, "Points/DataArray"), count))
        point_data.append(decoder.arrays(piece.findall("PointData/DataArray"), count))
        if cell_count:
            cell_data.append(decoder.arrays(piece.findall("CellData/DataArray"), cell_count))
    types, sizes, corners = map(np.concatenate, zip(*cells, strict=True))
    return mesh_of(
        np.concatenate(points), types, sizes, corners, _joined(point_data), _joined(cell_data)
    )


def _grid(grid: ET.Element, decoder: "_Decoder") -> MeshData:
    if len(pieces := grid.findall("Piece")) != 1:
        raise ValueError(f"a {grid.tag} must be saved as one piece, not {len(pieces)}.")
    piece = pieces[0]
    extent = [int(word) for word in piece.get("Extent", "").split()]
    if len(extent) != 6:
        raise ValueError("the Extent of a piece needs 6 numbers.")
    shape = [extent[n + 1] - extent[n] + 1 for n in (0, 2, 4)]
    count, cell_count = counts(shape)

    def points() -> NDArray[np.float64]:
        if grid.tag == "StructuredGrid":
            return decoder.array(_child(piece, "Points/DataArray"), count)
        if grid.tag == "RectilinearGrid":
            axes = (_child(piece, f"Coordinates/DataArray[{n}]") for n in (1, 2, 3))
            return lattice([decoder.array(*pair) for pair in zip(axes, shape, strict=True)])
        placement = {}
        for name, size in (("Origin", 3), ("Spacing", 3), ("Direction", 9)):
            if words := number_words(grid.get(name, "").encode()):
                if len(words) != size:
                    raise ValueError(f"the {name} needs {size} numbers.")
                placement[name.lower()] = np.array(words, np.float64)
        return image_points(extent[::2], shape, placement)

    point_data = decoder.arrays(piece.findall("PointData/DataArray"), count)
    cell_data = decoder.arrays(piece.findall("CellData/DataArray"), cell_count)
    return mesh_of_grid(shape, points, point_data, cell_data)


def _cells(
    piece: ET.Element, section: str, decoder: "_Decoder", points: int
) -> tuple[Indices, Indices, Indices]:
    def integers(name: str, rows: int) -> Indices:
        path = f"{section}/DataArray[@Name='{name}']"
        if not rows and piece.find(path) is None:
            return np.empty(0, np.int64)
        values = decoder.values(_child(piece, path))
        if len(values) != rows or not (np.abs(values) < 2**62).all() or (values % 1).any():
            raise ValueError(f"{name} needs {rows} whole numbers, and has {len(values)} values.")
        return values.astype(np.int64)

    count = _count(piece, f"NumberOf{section}", "0")
    sizes = np.diff(integers("offsets", count), prepend=0)
    types = np.full(count, _LISTS[section]) if section in _LISTS else integers("types", count)
    if (sizes < 0).any():
        raise ValueError("the offsets of the cells do not ascend.")
    corners = integers("connectivity", int(sizes.sum()))
    if (bad := corners[(corners < 0) | (corners >= points)]).size:
        raise ValueError(f"the index {bad[0]} is out of range: there are {points} points.")
    return types, sizes, corners


def _joined(pieces: list[Arrays]) -> Arrays:
    if any(piece.keys() != pieces[0].keys() for piece in pieces):
        raise ValueError("the pieces do not all have the same arrays.")
    names = pieces[0] if pieces else {}
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in names}


def _child(element: ET.Element, path: str) -> ET.Element:
    if (child := element.find(path)) is None:
        raise ValueError(f"a {element.tag} has no {path}.")
    return child


def _count(element: ET.Element, name: str, default: str = "") -> int:
    word = element.get(name, "").strip() or default
    if not re.fullmatch(r"[0-9]{1,18}", word):
        raise ValueError(f"{name} must be a whole number, 0 or more, not {word[:60]!r}.")
    return int(word)


class _Decoder:
    def __init__(self, root: ET.Element, appended: bytes) -> None:
        self._order = ">" if root.get("byte_order") == "BigEndian" else "<"
        self._header = np.dtype(
            self._order + ("u8" if root.get("header_type") == "UInt64" else "u4")
        )
        self._compressor = root.get("compressor", "")
        self._is_raw = root.find("AppendedData[@encoding='raw']") is not None
        self._appended = appended
        self._offsets = [_count(array, "offset") for array in root.findall(".//*[@offset]")]

    def arrays(self, elements: list[ET.Element], rows: int) -> Arrays:
        return {
            element.get("Name", ""): self.array(element, rows)
            for element in elements
            if element.get("type") not in ("String", "Bit", "Variant")
        }

    def array(self, element: ET.Element, rows: int) -> NDArray[Any]:
        values, width = self.values(element), _count(element, "NumberOfComponents", "1")
        if len(values) != rows * width:
            raise ValueError(
                f"the array {element.get('Name', 'Points')!r} needs {rows} rows of {width} values, "
                f"but has {len(values)} values."
            )
        return values.reshape(rows, width)

    def values(self, element: ET.Element) -> NDArray[Any]:
        name = element.get("Name", "Points")
        if (dtype := _TYPES.get(element.get("type", ""))) is None:
            raise ValueError(f"the array {name!r} has the unknown type {element.get('type')!r}.")
        text = " ".join([element.text or "", *(child.tail or "" for child in element)]).encode()
        try:
            match element.get("format", "ascii"):
                case "binary":
                    data = _from_base64(text)
                case "appended":
                    start = _count(element, "offset")
                    stop = min((at for at in self._offsets if at > start), default=None)
                    data = self._appended[start:stop]
                    data = data if self._is_raw else _from_base64(data)
                case _:
                    return _from_text(text, dtype)
            if not data:
                return np.empty(0, dtype)
            return np.frombuffer(self._payload(data), self._order + dtype).astype(dtype)
        except (ValueError, OverflowError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"the array {name!r} cannot be read ({str(error)[:100]}).") from None

    def _payload(self, data: bytes) -> bytes:
        step = self._header.itemsize
        if not self._compressor:
            size = int(np.frombuffer(data, self._header, 1)[0])
            if len(data) < step + size:
                raise ValueError("it is cut short")
            return data[step : step + size]
        blocks, whole, last = np.frombuffer(data, self._header, 3).tolist()
        start, parts = step * (3 + blocks), []
        for n, size in enumerate(np.frombuffer(data, self._header, 3 + blocks)[3:].tolist(), 1):
            length = last if last and n == blocks else whole
            parts.append(self._decompress(data[start : start + size], length))
            start += size
        return b"".join(parts)

    def _decompress(self, block: bytes, length: int) -> bytes:
        match self._compressor:
            case "vtkZLibDataCompressor":
                return zlib.decompress(block)
            case "vtkLZMADataCompressor":
                return lzma.decompress(block)
            case "vtkLZ4DataCompressor":
                import lz4.block

                try:  # no byte of LZ4 stands for more than 255
                    return lz4.block.decompress(block, min(length, 255 * len(block)))
                except lz4.block.LZ4BlockError as error:
                    raise ValueError(error) from None
        raise ValueError(f"it needs {self._compressor}, and only zlib, LZ4 and LZMA are supported")


def _from_text(text: bytes, dtype: str) -> NDArray[Any]:
    """Text keeps all its digits, and may spell an integer as 3.0 or 1e3."""
    words = number_words(text)
    if dtype.startswith("f"):
        return np.array(words, np.float64)
    try:
        return np.array(words, dtype)
    except ValueError:
        values = np.array(words, np.float64)
        if not (np.abs(values) < 2**53).all() or (values % 1).any():
            raise
        return np.array(values.astype(np.int64).tolist(), dtype)


def _from_base64(text: bytes) -> bytes:
    runs = _BASE64_RUN.findall(b"".join(text.split()))
    return b"".join(base64.b64decode(run, validate=True) for run in runs)
