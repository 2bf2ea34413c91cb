"""OFF: counts, then the vertices, then the faces. A colour runs to the end of its face's line."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.io._cuts import check_last_index
from relalg.io._kinds import Indices, MixedCells, runs
from relalg.io._line_breaks import seems_shifted
from relalg.io._mesh_data import MeshData
from relalg.io._stream import chain
from relalg.io._words import Words, load_text, without_comments
from relalg.staging.errors import DataError

_KEYWORD = re.compile(r"(ST)?(C)?(N)?OFF")
# The ModelNet collection runs the keyword into the first count.
_RUN_TOGETHER = re.compile(rb"\A(\s*OFF)(?=[0-9])")


def read(path: Path) -> MeshData:
    words = Words(path, _RUN_TOGETHER.sub(rb"\1 ", without_comments(load_text(path)), count=1))
    keyword = _KEYWORD.fullmatch(words[0].upper())
    if not keyword and not words[0].isdigit():  # the keyword is optional
        raise words.error(
            0, f"an OFF file starts with OFF, not with {words[0]!r}.", "Export it as 3D text OFF."
        )
    at = 1 if keyword else 0
    try:
        return _by_lines(words, at, keyword)
    except DataError:
        # Lines say best where a fault is, so their error stands unless the counts alone fit.
        with suppress(DataError):
            if records := _by_counts(words, at, keyword):
                return _mesh(words, *records, keyword)
        raise


def _by_lines(words: Words, at: int, keyword: re.Match[str] | None) -> MeshData:
    starts = words.line_starts(at, len(words))
    lengths = np.diff(starts, append=len(words))
    if not len(starts) or lengths[0] not in (2, 3):
        raise words.error(
            min(at, len(words) - 1), "the header needs the counts of vertices, faces and edges."
        )
    count = words.count(at, "the count of vertices")
    faces = words.count(at + 1, "the count of faces")
    extra = lengths[1 + count + faces :]
    # A few programs list the edges that the header counts.
    lists_edges = lengths[0] == 3 and words[at + 2] == str(len(extra)) and (extra == 2).all()
    if len(starts) - 1 != count + faces and not (len(extra) and lists_edges):
        raise words.error(
            at,
            f"the header counts {words[at]} vertices and {words[at + 1]} faces, "
            f"but {len(starts) - 1} rows follow.",
            "Correct the counts, or export the file again if it is cut.",
        )
    if not count:
        raise words.error(at, "the mesh has no vertices.")
    rows = slice(1, 1 + count + faces)
    return _mesh(words, count, starts[rows], lengths[rows], keyword)


def _by_counts(
    words: Words, at: int, keyword: re.Match[str] | None
) -> tuple[int, Indices, Indices] | None:
    """The count of vertices, and each record's first word and length, wherever the lines break.
    None unless the records end exactly where the file does."""
    count, faces, _ = (words.count(min(at + n, len(words) - 1), "a count") for n in range(3))
    width = 3 + sum(_declared(keyword).values())
    first = at + 3 + count * width
    if not count or first + 3 * faces > len(words):
        return None
    sizes = np.nan_to_num(words.numbers(first, len(words))).clip(0, len(words)).astype(np.int64)
    here, lines = np.arange(len(sizes)), words.lines[first:]
    line_ends = np.searchsorted(lines, lines.take(here + sizes, mode="clip"), side="right")
    for lengths in (np.maximum(line_ends - here, 1 + sizes), 1 + sizes):
        bounds = chain(np.where(sizes >= 3, lengths, 0), faces)
        if bounds[-1] == len(sizes):
            bounds = np.append(at + 3 + width * np.arange(count), first + bounds)
            return None if seems_shifted(words, bounds) else (count, bounds[:-1], np.diff(bounds))
    return None


def _mesh(
    words: Words, count: int, starts: Indices, lengths: Indices, keyword: re.Match[str] | None
) -> MeshData:
    points, point_data = _vertices(words, starts[:count], lengths[:count], keyword)
    starts, lengths, faces = starts[count:], lengths[count:], len(starts) - count
    sizes = words.integers_at(starts, "count of corners")
    words.require(sizes >= 2, starts, "a face cannot have {} corners.")
    extras = lengths - 1 - sizes
    words.require(
        np.isin(extras, (0, 1, 3, 4)),
        starts,
        "this face needs {} indices, and may add only a colour.",
    )
    corners = words.indices_at(runs(starts + 1, sizes), 0, count)
    if faces and starts[-1] + sizes[-1] == len(words) - 1:
        check_last_index(words, sizes, corners, count)
    mixed = MixedCells.polygons(sizes, corners)
    cell_data = {}
    if (coloured := extras >= 3).any():
        colours = np.full((faces, extras[coloured].min()), np.nan)
        first = (starts + 1 + sizes)[coloured, None]
        colours[coloured] = words.numbers_at(first + np.arange(colours.shape[1]))
        cell_data["color"] = mixed.data(colours)
    return MeshData(points=points, cells=mixed.cells, point_data=point_data, cell_data=cell_data)


def _declared(keyword: re.Match[str] | None) -> dict[str, int]:
    """How many numbers of each sort follow a vertex's coordinates."""
    has_texture, has_colour, has_normal = map(bool, keyword.groups() if keyword else (0, 0, 0))
    return {"normal": 3 * has_normal, "color": 4 * has_colour, "uv": 2 * has_texture}


def _vertices(
    words: Words, starts: Indices, lengths: Indices, keyword: re.Match[str] | None
) -> tuple[NDArray[np.float64], dict[str, NDArray[Any]]]:
    widths = _declared(keyword)
    spare = int(lengths[0]) - 3 - widths["normal"] - widths["uv"]
    # Some writers add colours without saying so, and some leave out the opacity.
    if spare in (3, 4):
        widths["color"] = spare
    width = 3 + sum(widths.values())
    words.require(lengths == width, starts, f"a vertex needs {width} numbers on its line.")
    data, column = {}, 3
    for name, size in widths.items():
        if size:
            data[name] = words.numbers_at(starts[:, None] + np.arange(column, column + size))
            column += size
    return words.coordinates_at(starts[:, None] + np.arange(3)), data
