"""TetGen: points in a .node file and cells in an .ele file, each a header and numbered rows.

Triangle, the 2D mesher, writes the same format.
"""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from relalg.io._cuts import check_last_tag
from relalg.io._groups import groups_of_tags
from relalg.io._mesh_data import MeshData
from relalg.io._table import NumberTable
from relalg.io._words import Words, load_text, without_comments
from relalg.staging.errors import DataError

# By nodes a cell: its kind and its corners, which come before the nodes on its edges.
_CELLS = {4: ("tetra", 4), 10: ("tetra", 4), 3: ("triangle", 3), 6: ("triangle", 3)}
# TetGen takes commas between numbers. One with no space after it may be a decimal comma.
_SEPARATOR = re.compile(rb",(?=\s)")
_LABELS = slice(0, 1)
Numbers = NDArray[np.float64]


def read(path: Path) -> MeshData:
    given = _words(path)
    is_node = path.suffix.lower() == ".node"
    other_suffix = ".ele" if is_node else ".node"
    other = _find(path.with_suffix(""), other_suffix, upper_first=path.suffix.isupper())
    if other is None:
        raise DataError(
            f"{path.with_suffix(other_suffix)}: this file is missing, and {path.name} is only half "
            "of a TetGen mesh. Keep the .node and .ele files in one folder."
        )
    nodes, elements = (given, _words(other)) if is_node else (_words(other), given)
    points, first, point_attributes, markers = _points(nodes)
    kind, cells, attributes = _cells(elements, points, first)
    # The last attribute is the number of the region, if TetGen was asked for that.
    regions = attributes[:, -1:].ravel()
    tags = {"vertex": markers}
    if regions.size and (np.isfinite(regions) & (regions == np.floor(regions))).all():
        check_last_tag(elements, regions)
        tags[kind] = regions
    return MeshData(
        points=points,
        cells={kind: cells},
        groups=groups_of_tags(tags),
        point_data=_named(point_attributes),
        cell_data={name: {kind: values} for name, values in _named(attributes).items()},
    )


def _words(path: Path) -> Words:
    return Words(path, _SEPARATOR.sub(b" ", without_comments(load_text(path))))


def _named(attributes: Numbers) -> dict[str, Numbers]:
    return {f"attribute{n}": column.copy() for n, column in enumerate(attributes.T)}


def file_with_stem(stem: Path) -> Path | None:
    """One file of the pair that has this stem, if there is any."""
    return _find(stem, ".node") or _find(stem, ".ele")


def _find(stem: Path, suffix: str, *, upper_first: bool = False) -> Path | None:
    spellings = [suffix.upper(), suffix] if upper_first else [suffix, suffix.upper()]
    # A stem may hold dots of its own (bar.1), which with_suffix would take for a suffix.
    paths = (Path(f"{stem}{spelling}") for spelling in [*spellings, suffix.title()])
    return next((path for path in paths if path.exists()), None)


def _points(words: Words) -> tuple[Numbers, int, Numbers, Numbers]:
    """The points, the number that the file gives to the first, their attributes and markers."""
    count, dimension, attributes, markers = _header(
        words, {"count of points": 0, "dimension": 3, "count of attributes": 0, "marker flag": 0}
    )
    if dimension not in (2, 3):
        raise words.error(0, f"the dimension must be 2 or 3, not {words[1]}.")
    if markers > 1:
        raise words.error(0, f"the marker flag must be 0 or 1, not {words[3]}.")
    table = _table(words, count, 1 + dimension + attributes + markers)

    # TetGen itself goes by position and ignores the labels, while other programs go by label.
    labels = table.values[:, _LABELS]
    first = 0 if labels[0, 0] == 0 else 1
    table.require(
        labels == np.arange(first, first + count)[:, None],
        _LABELS,
        "point {} is out of order: points must be numbered from 0 or 1, without gaps.",
    )
    marker = 1 + dimension + attributes
    return (
        table.coordinates(slice(1, 1 + dimension)),
        first,
        table.values[:, 1 + dimension : marker],
        table.whole_numbers(slice(marker, None), "marker").ravel(),
    )


def _cells(words: Words, points: Numbers, first: int) -> tuple[str, NDArray[np.int64], Numbers]:
    dimension = points.shape[1]
    count, nodes, attributes = _header(
        words, {"count of cells": 0, "count of nodes": dimension + 1, "count of attributes": 0}
    )
    if nodes not in _CELLS or _CELLS[nodes][1] > dimension + 1:
        allowed = "4 or 10" if dimension == 3 else "3 or 6"
        raise words.error(0, f"a cell in {dimension}D has {allowed} nodes, not {words[1]}.")
    kind, corners = _CELLS[nodes]
    table = _table(words, count, 1 + nodes + attributes)
    table.whole_numbers(_LABELS, "cell number")
    indices = table.indices(slice(1, 1 + nodes), first, len(points))

    # A cut inside the very last index leaves all counts right, and another valid index.
    last = int(indices[-1, -1]) + first
    ends_in_corner = words.ends_abruptly and nodes + attributes == corners
    if ends_in_corner and 0 < 10 * last < first + len(points):
        raise words.error(
            len(words) - 1,
            f"the file stops at {last} with no line break, so that index may be cut short.",
            "Add a line break if the file is whole, or else export it again.",
        )
    return kind, np.ascontiguousarray(indices[:, :corners]), table.values[:, 1 + nodes :]


def _header(words: Words, defaults: dict[str, int]) -> list[int]:
    """The numbers on the first line. As in TetGen, all but the first may be left out."""
    length = int(np.searchsorted(words.lines, words.lines[0], side="right"))
    values = [
        words.count(at, f"the {name}") if at < length else default
        for at, (name, default) in enumerate(defaults.items())
    ]
    if length > len(defaults):
        raise words.error(0, f"the header must hold no more than: {', '.join(defaults)}.")
    return values


def _table(words: Words, count: int, width: int) -> NumberTable:
    """The rows after the header, one a line."""
    starts = words.line_starts(0, len(words))[1:]
    lengths = np.diff(starts, append=len(words))
    if (odd := np.flatnonzero(lengths != width)).size:
        at, length = int(starts[odd[0]]), int(lengths[odd[0]])
        words.numbers(at, at + length)  # a word that is no number explains the mismatch best
        cut = " The file seems cut short." if at + length == len(words) and length < width else ""
        raise words.error(
            at, f"the header calls for {width} numbers a row, but this line has {length}.{cut}"
        )
    if len(starts) != count:
        raise words.error(
            0,
            f"the header's count is {words[0]}, but {len(starts)} rows follow.",
            "Correct the count, or export the file again if it is cut.",
        )
    if not count:
        raise words.error(0, "the file has no rows.")
    return NumberTable(words, int(starts[0]), count, width)
