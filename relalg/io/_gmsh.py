"""Gmsh (.msh), versions 2 and 4.1, text or binary: sections from $Name to $EndName.

meshio's reader is not used. It takes node 0 for the last node, ignores the node numbers of data,
and loses rows without a word when a count is too small.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.io._groups import dimension_of, with_parts
from relalg.io._kinds import Groups, Indices, first_of_equal_rows, positions_by_value
from relalg.io._line_breaks import seems_shifted
from relalg.io._mesh_data import MeshData
from relalg.io._signatures import other_format
from relalg.io._stream import BinaryStream, Stream, TextStream, chain
from relalg.io._words import Words, as_text
from relalg.staging.errors import DataError

# By Gmsh's element type: the kind, its dimension and its corners.
_TYPES = {
    15: ("vertex", 0, 1),
    1: ("line", 1, 2),
    2: ("triangle", 2, 3),
    3: ("quad", 2, 4),
    4: ("tetra", 3, 4),
    5: ("hexahedron", 3, 8),
    6: ("wedge", 3, 6),
    7: ("pyramid", 3, 5),
}
_CORNERS = np.array([_TYPES[code][2] if code in _TYPES else 0 for code in range(17)])
_BAD_TYPE = "elements of type {} cannot be read: only those of first order can."
_ONCE = {"meshformat", "nodes", "elements"}
_BINARY = re.compile(rb"\$MeshFormat\s+\S+ 1 \d+\r?\n(\x01\0\0\0|\0\0\0\x01)")
_NAME = re.compile(r'(?:([0-3])\s+)?([-+]?[0-9]{1,18})\s*"(.*)"')
_DECORATION = re.compile(r"^\+|\.0*$")  # of a whole number
_COMMENT_LINE = re.compile(rb"^[ \t]*#[^\n]*", re.MULTILINE)


class _Block(NamedTuple):
    code: int
    tags: Indices
    corners: Indices
    physical: Indices  # a row of groups for each element, or one row for all
    entities: Indices | None = None  # in version 2, each element's


def read(path: Path) -> MeshData:
    data = path.read_bytes()
    if other := other_format(data, "a Gmsh file"):
        word, what = other
        raise DataError(f"{path}:1: $MeshFormat should start, not {word!r}: {what}")
    if binary := _BINARY.search(data, 0, 1 << 16):
        return _Reader(BinaryStream(path, data, "<" if binary[1][0] else ">")).read()
    return _Reader(TextStream(Words(path, _COMMENT_LINE.sub(b"", as_text(path, data))))).read()


class _Reader:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.version = 0
        self.size_t = "i8"
        self.names: dict[tuple[int, int], str] = {}
        self.entities: dict[tuple[int, int], list[int]] = {}
        self.points = np.empty((0, 3))
        self.nodes = _Numbering(np.empty(0, np.int64))
        self.blocks: list[_Block] = []
        self.data: dict[tuple[str, str], list[tuple[Indices, Indices, NDArray[Any]]]] = {}

    def read(self) -> MeshData:
        stream, seen = self.stream, set[str]()
        while line := stream.line():
            name = line[1:].lower()
            if not line.startswith("$") or not (self.version or name in ("meshformat", "comments")):
                expected = "a section" if self.version else "$MeshFormat"
                raise stream.error(stream.line_at, f"{expected} should start, not {line[:60]!r}.")
            if self._ends_here(name):
                continue
            if (what := name.removeprefix("parametric")) in seen & _ONCE:
                raise stream.error(stream.line_at, f"{line} appears twice.")
            seen.add(what)
            known = self._section(name)
            while (end := stream.line()).lower() != f"$end{name}":
                if not end:
                    raise stream.error(stream.at, f"{line} has no end: the file seems cut short.")
                if known:
                    raise stream.error(
                        stream.line_at,
                        f"by its counts, {line} should end here, but has {end[:60]!r}.",
                    )
        if "elements" not in seen:
            raise stream.error(None, "the file has no elements, so it may be cut short.")
        return self._mesh()

    def _ends_here(self, name: str) -> bool:
        """Pass over the end of a section, if it has nothing in it, not even a count."""
        stream, before = self.stream, (self.stream.at, self.stream.line_at)
        if stream.line().lower() == f"$end{name}":
            return True
        stream.at, stream.line_at = before
        return False

    def _section(self, name: str) -> bool:
        match name:
            case "meshformat":
                self._format()
            case "physicalnames":
                self._names()
            case "entities":
                self._entities()
            case "partitionedentities":
                raise self.stream.error(
                    self.stream.line_at, "the mesh is partitioned.", "Export it in one piece."
                )
            case "nodes":
                self._nodes(*(self._nodes_2() if self.version == 2 else self._nodes_4()))
            case "parametricnodes":
                self._nodes(*self._parametric_nodes())
            case "elements":
                self._elements_2() if self.version == 2 else self._elements_4()
            case "nodedata" | "elementdata":
                self._data(name)
            case _:
                return False
        return True

    def _word(self) -> str:
        """A number that is text even in a binary file, where it has a line of its own."""
        stream = self.stream
        if not isinstance(stream, TextStream) or stream.at == stream.end:
            return stream.line()
        stream.line_at, stream.at = stream.at, stream.at + 1
        return stream.words.text(stream.line_at, stream.at)

    def _count(self, what: str, word: str | None = None) -> int:
        return self.stream.count(_DECORATION.sub("", self._word() if word is None else word), what)

    def _format(self) -> None:
        stream = self.stream
        version, _, size, *_ = [*stream.line().split(), "", "", ""]
        if not re.fullmatch(r"2(\.\d*)?|4\.10*", version):
            raise stream.error(
                stream.line_at,
                f"version {version[:20]!r} cannot be read.",
                "Export the mesh as version 4.1 or 2.2.",
            )
        self.version, self.size_t = int(version[0]), "i4" if size == "4" else "i8"
        if isinstance(stream, BinaryStream):
            stream.integers(1, "i4", "marks of byte order")

    def _names(self) -> None:
        for _ in range(self._count("names")):
            if not (found := _NAME.fullmatch(self.stream.line())):
                raise self.stream.error(
                    self.stream.line_at, 'a line such as 2 1 "wall" should come here.'
                )
            if found[3]:  # version 2.0 gives no dimension
                for dimension in [int(found[1])] if found[1] else range(4):
                    self.names[dimension, int(found[2])] = found[3]

    def _list(self, what: str) -> list[int]:
        return self.stream.integers(self.stream.integers(1, self.size_t, "counts")[0], "i4", what)

    def _entities(self) -> None:
        for dimension, count in enumerate(self.stream.integers(4, self.size_t, "counts")):
            for _ in range(count):
                (tag,) = self.stream.integers(1, "i4", "entities")
                self.stream.locate(6 if dimension else 3, [("f8", 1)], "coordinates")
                # A negative number means that the group holds the entity reversed.
                self.entities[dimension, tag] = [abs(tag) for tag in self._list("groups")]
                if dimension:
                    self._list("bounding entities")

    def _nodes_2(self) -> tuple[Indices, Indices]:
        """Where the nodes' numbers are, and their coordinates."""
        tags_at, at = self.stream.locate(self._count("nodes"), [("i4", 1), ("f8", 3)], "nodes")
        self._check_lines(tags_at, "a node needs a number and 3 coordinates on its line.")
        return tags_at, at

    def _parametric_nodes(self) -> tuple[Indices, Indices]:
        """Locate nodes that add their entity's dimension and number, and their u, or u and v."""
        stream, count = self.stream, self._count("nodes")
        whole, real = stream.size("i4"), stream.size("f8")
        if count > stream.end - stream.at:
            raise stream.too_many(count, "nodes")
        # Any position may be where a node starts, and the dimension would then give its length.
        stop = min(stream.end, stream.at + count * (3 * whole + 5 * real))
        at = np.arange(stream.at + whole + 3 * real, stop - whole, whole)
        if isinstance(stream, TextStream):
            at = at[at < _section_end(stream)]
            dimensions = stream.gather(at, "f8")
        else:
            dimensions = stream.gather(at, "i4")
        extra = np.select([dimensions == n for n in range(4)], [0, 1, 2, 0], -1)
        lengths = np.where(extra < 0, 0, 3 + (3 + extra) * (real // whole))
        lengths = np.pad(lengths, (0, 2 + 3 * real // whole))  # the rest of the last node
        bounds = chain(lengths, count)
        if (broken := np.flatnonzero(bounds[1:] > len(lengths))).size:
            raise stream.error(
                stream.at + whole * int(bounds[broken[0]]),
                f"{count} nodes should be here, each with a number, 3 coordinates, its entity's "
                "dimension and number, and its parameters.",
            )
        starts = stream.at + whole * bounds[:, None]
        stream.at = int(starts[-1, 0])
        self._check_lines(starts[:-1], "this node has the wrong count of numbers on its line.")
        return starts[:-1], starts[:-1] + whole + real * np.arange(3)

    def _nodes_4(self) -> tuple[Indices, Indices]:
        stream, header = self.stream, self.stream.at
        blocks, total, _, _ = stream.integers(4, self.size_t, "counts")
        tags_parts, parts = [np.empty((0, 1), np.int64)], [np.empty((0, 3), np.int64)]
        for _ in range(blocks):
            dimension, _, parametric = stream.integers(3, "i4", "numbers of a block")
            (count,) = stream.integers(1, self.size_t, "counts")
            tags_parts += stream.locate(count, [(self.size_t, 1)], "nodes")
            width = 3 + (dimension % 4 if parametric else 0)
            parts.append(stream.locate(count, [("f8", width)], "nodes")[0][:, :3])
            self._check_lines(parts[-1], f"a node needs {width} numbers on its line.")
        if (found := sum(map(len, parts))) != total:
            raise stream.error(header, f"the count of nodes is {total}, but {found} follow.")
        return np.concatenate(tags_parts), np.concatenate(parts)

    def _nodes(self, tags_at: Indices, at: Indices) -> None:
        stream, tag_type = self.stream, "i4" if self.version == 2 else self.size_t
        self.points = stream.coordinates(at, "f8")
        tags = stream.gather(tags_at[:, 0], tag_type).astype(np.int64)
        self.nodes = _Numbering(tags)
        is_first = self.nodes.find(tags) == np.arange(len(tags))
        stream.require(is_first, tags_at, tags, "node {} appears twice.")

    def _check_lines(self, at: Indices, fault: str) -> None:
        """Check that the rows just read have a line each. `at` has each row's first word."""
        if isinstance(self.stream, TextStream) and len(at):
            words, starts = self.stream.words, at[:, 0]
            if seems_shifted(words, np.append(starts, self.stream.at)):
                starts_line = words.lines[starts[1:]] != words.lines[starts[1:] - 1]
                words.require(starts_line, starts[:-1], fault)

    def _corners(self, at: Indices, dtype: str) -> Indices:
        tags = self.stream.gather(at, dtype).astype(np.int64)
        corners = self.nodes.find(tags)
        self.stream.require(corners >= 0, at, tags, "the index {} is not the number of any node.")
        return corners

    def _elements_4(self) -> None:
        stream, header = self.stream, self.stream.at
        blocks, total, _, _ = stream.integers(4, self.size_t, "counts")
        for _ in range(blocks):
            dimension, entity, code = stream.integers(3, "i4", "numbers of a block")
            type_at, (count,) = stream.at - 1, stream.integers(1, self.size_t, "counts")
            if not count:
                continue
            if code not in _TYPES:
                raise stream.error(type_at, _BAD_TYPE.format(code))
            size = _TYPES[code][2]
            tags_at, at = stream.locate(count, [(self.size_t, 1), (self.size_t, size)], "elements")
            self._check_lines(tags_at, f"this element needs a number and {size} nodes on its line.")
            tags = stream.gather(tags_at[:, 0], self.size_t)
            physical = np.array([self.entities.get((dimension, entity), [])], np.int64)
            self.blocks.append(_Block(code, tags, self._corners(at, self.size_t), physical))
        if (found := sum(len(block.tags) for block in self.blocks)) != total:
            raise stream.error(header, f"the count of elements is {total}, but {found} follow.")

    def _elements_2(self) -> None:
        stream, count = self.stream, self._count("elements")
        if count > stream.end - stream.at:
            raise stream.too_many(count, "elements")
        if not count:
            return
        if isinstance(stream, TextStream):
            starts, codes, labels = _text_elements(stream, count)
            labels_at = starts + 3
        else:
            starts, codes, labels = _binary_elements(stream, count)
            labels_at = starts + 4
        step = stream.size("i4")
        for code, rows in positions_by_value(codes).items():
            at = labels_at[rows, None] + step * (labels[rows, None] + np.arange(_CORNERS[code]))
            physical = stream.gather(labels_at[rows], "i4") * (labels[rows] > 0)
            tags = stream.gather(starts[rows], "i4")
            entities = stream.gather(labels_at[rows] + step * (labels[rows] > 1), "i4")
            corners = self._corners(at, "i4")
            self.blocks.append(_Block(code, tags, corners, physical[:, None], entities))

    def _data(self, section: str) -> None:
        stream = self.stream
        strings, _, integers = map(self._tags, (stream.line, self._word, self._word))
        if not strings or len(integers) < 3:
            raise stream.error(stream.line_at, "this data lacks its name or its counts.")
        width, count = (self._count("values", word) for word in integers[1:3])
        tags_at, at = stream.locate(count, [("i4", 1), ("f8", width)], "values")
        self._check_lines(tags_at, f"this row needs a number and {width} values.")
        values = stream.gather(at, "f8")
        part = tags_at[:, 0], stream.gather(tags_at[:, 0], "i4"), values
        parts = self.data.setdefault((section, strings[0].strip('"')), [])
        if parts and parts[0][2].shape[1] != width:
            raise stream.error(stream.line_at, f"{strings[0]} changes its count of components.")
        parts.append(part)

    def _tags(self, read: Callable[[], str]) -> list[str]:
        count = self._count("tags")
        if count > self.stream.end - self.stream.at:
            raise self.stream.too_many(count, "tags")
        return [read() for _ in range(count)]

    def _mesh(self) -> MeshData:
        cells: dict[str, Indices] = {}
        groups: Groups = {name: {} for name in self.names.values()}
        numbered = set()
        rows: dict[str, Indices] = {}  # each element's index among the cells of its kind
        tags = [np.empty(0, np.int64)]
        for code in dict.fromkeys(block.code for block in self.blocks):
            kind, dimension, _ = _TYPES[code]
            blocks = [block for block in self.blocks if block.code == code]
            corners = np.concatenate([block.corners for block in blocks])
            rows[kind] = np.arange(len(corners))
            if kind == "vertex":
                rows[kind] = corners[:, 0]
            elif self.version == 2 and blocks[0].physical.any():
                first = _first_listings(blocks[0])
                is_new = first == rows[kind]
                rows[kind], cells[kind] = (np.cumsum(is_new) - 1)[first], corners[is_new]
            else:
                cells[kind] = corners
            tags += [block.tags for block in blocks]
            for number, members in _members(blocks).items():
                if (dimension, number) not in self.names:
                    numbered.add(str(number))
                group = groups.setdefault(self.names.get((dimension, number), str(number)), {})
                group[kind] = np.union1d(group.get(kind, members[:0]), rows[kind][members])

        point_data, cell_data = {}, {}
        for (section, name), parts in self.data.items():
            if section == "nodedata":
                point_data[name] = self._spread(parts, self.nodes, "node")
                continue
            values = self._spread(parts, _Numbering(np.concatenate(tags)), "element")
            by_kind = np.split(values, np.cumsum([len(x) for x in rows.values()], dtype=int))[:-1]
            cell_data[name] = {
                kind: part[np.unique(rows[kind], return_index=True)[1]]
                for kind, part in zip(rows, by_kind, strict=True)
                if kind != "vertex" and not np.isnan(part).all()
            }
        # A name that boundaries of several dimensions share was meant for them all.
        highest = max(map(dimension_of, rows), default=0)
        whole = {name for name in self.names.values() if name not in numbered}
        whole -= {name for name in whole if highest in map(dimension_of, groups[name])}
        return MeshData(
            points=self.points,
            cells=cells,
            groups=with_parts(groups, whole=whole),
            point_data=point_data,
            cell_data=cell_data,
        )

    def _spread(
        self, parts: list[tuple[Indices, Indices, NDArray[Any]]], numbering: "_Numbering", what: str
    ) -> NDArray[np.float64]:
        """A value for each node or element. Later time steps replace earlier ones."""
        spread = np.full((len(numbering), parts[0][2].shape[1]), np.nan)
        for at, tags, values in parts:
            found = numbering.find(tags)
            self.stream.require(found >= 0, at, tags, f"there is no {what} {{}} for this data.")
            spread[found] = values
        return spread[:, 0] if spread.shape[1] == 1 else spread


class _Numbering:
    """Gmsh's numbers for nodes or elements, which may have gaps and any order."""

    def __init__(self, tags: Indices) -> None:
        self._order = np.argsort(tags, kind="stable")
        self._sorted = tags[self._order]

    def __len__(self) -> int:
        return len(self._order)

    def find(self, tags: Indices) -> Indices:
        """Positions in the file's order, or -1."""
        if not len(self):
            return np.full(tags.shape, -1)
        at = np.minimum(np.searchsorted(self._sorted, tags), len(self) - 1)
        return np.where(self._sorted[at] == tags, self._order[at], -1)


def _members(blocks: list[_Block]) -> dict[int, Indices]:
    """For each physical number, positions among the blocks' elements."""
    parts: dict[int, list[Indices]] = {}
    offset = 0
    for block in blocks:
        physical = np.broadcast_to(block.physical, (len(block.tags), block.physical.shape[1]))
        for column in physical.T:
            for number, members in positions_by_value(column).items():
                parts.setdefault(number, []).append(offset + members)
        offset += len(block.tags)
    return {number: np.concatenate(found) for number, found in parts.items() if number}


def _first_listings(block: _Block) -> Indices:
    """For each element of version 2, the first that stands for the same cell.

    A cell is listed once for each time that a group holds its entity, with the corners in another
    order where the group holds it reversed.
    """
    assert block.entities is not None
    physical, own = block.physical[:, 0], np.arange(len(block.corners))
    first = first_of_equal_rows(np.sort(block.corners, axis=1))
    is_repeat = (physical != physical[first]) | (block.entities == block.entities[first])
    if np.ptp(physical):
        is_repeat |= (block.corners == block.corners[first]).all(axis=1)
    return np.where(is_repeat, first, own)


def _section_end(stream: TextStream) -> int:
    ends = stream.words.initials[stream.at :] == ord("$")
    return stream.at + int(ends.argmax()) if ends.any() else stream.end


def _text_elements(stream: TextStream, count: int) -> tuple[Indices, Indices, Indices]:
    """Version 2: where each element starts, its type and its count of labels."""
    stop = _section_end(stream)
    try:
        return _elements_by_line(stream, stop, count)
    except DataError:
        if not (flowing := _flowing_elements(stream.words, stream.at, stop, count)):
            raise
    stream.at = stop
    return flowing


def _elements_by_line(
    stream: TextStream, stop: int, count: int
) -> tuple[Indices, Indices, Indices]:
    words = stream.words
    bounds = np.append(words.line_starts(stream.at, stop), stop)[: count + 1]
    if len(bounds) <= count or stop == stream.end:
        raise stream.too_many(count, "elements")
    starts, lengths = bounds[:-1], np.diff(bounds)
    fault = "element {} has the wrong count of numbers for its type."
    words.require(lengths > 3, starts, fault)
    codes, labels = words.integers_at(starts + 1, "type"), words.integers_at(starts + 2, "count")
    sizes = _CORNERS.take(codes, mode="clip")
    words.require(sizes > 0, starts + 1, _BAD_TYPE)
    words.require((labels >= 0) & (lengths == 3 + labels + sizes), starts, fault)
    stream.at = int(bounds[-1])
    return starts, codes, labels


def _flowing_elements(
    words: Words, start: int, stop: int, count: int
) -> tuple[Indices, Indices, Indices] | None:
    """Elements that wrap or share lines, if `count` of them fill the section."""
    numbers = np.append(words.integers_at(np.arange(start, stop), "value"), [0, 0])
    codes, labels = numbers[1:-1], numbers[2:]
    sizes = _CORNERS.take(codes, mode="clip")
    bounds = chain(np.where((sizes > 0) & (labels >= 0), 3 + labels + sizes, 0), count)
    if start + bounds[-1] != stop or seems_shifted(words, start + bounds):
        return None
    return start + bounds[:-1], codes[bounds[:-1]], labels[bounds[:-1]]


def _binary_elements(stream: Stream, count: int) -> tuple[Indices, Indices, Indices]:
    """Like `_text_elements`, for binary files, whose blocks often hold just one element each."""
    at = np.arange(stream.at, stream.end - 3, 4)
    numbers = np.append(stream.gather(at, "i4").astype(np.int64), [0, 0])
    codes, counts, labels = numbers[:-2], numbers[1:-1], numbers[2:]
    sizes = _CORNERS.take(codes, mode="clip")
    widths = 1 + labels + sizes
    valid = (sizes > 0) & (counts >= 0) & (labels >= 0)
    bounds = chain(np.where(valid, 3 + counts * widths, 0), count)
    heads = bounds[bounds < len(at)]
    heads = heads[: np.searchsorted(np.cumsum(counts[heads]), count) + 1]
    stream.require(sizes[heads] > 0, at[heads], codes[heads], _BAD_TYPE)
    if counts[heads].sum() != count or len(heads) > count or bounds[len(heads)] > len(at):
        raise stream.too_many(count, "elements")
    block = np.repeat(heads, counts[heads])
    within = np.arange(count) - np.searchsorted(block, block)
    starts = at[block + 3 + within * widths[block]]
    stream.at += 4 * int(bounds[len(heads)])
    return starts, codes[block], labels[block]
