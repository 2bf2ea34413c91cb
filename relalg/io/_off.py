"""OFF: counts, then a line for each vertex and a line for each face."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.io._cuts import check_last_index
from relalg.io._kinds import Indices, MixedCells, runs
from relalg.io._mesh_data import MeshData
from relalg.io._words import Words, load_text, without_comments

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
    starts = words.line_starts(at, len(words))
    lengths = np.diff(starts, append=len(words))
    if not len(starts) or lengths[0] not in (2, 3):
        raise words.error(
            min(at, len(words) - 1), "the header needs the counts of vertices, faces and edges."
        )
    count = words.count(at, "the count of vertices")
    faces = words.count(at + 1, "the count of faces")
    if len(starts) - 1 != count + faces:
        raise words.error(
            at,
            f"the header counts {words[at]} vertices and {words[at + 1]} faces, "
            f"but {len(starts) - 1} rows follow.",
            "Correct the counts, or export the file again if it is cut.",
        )
    if not count:
        raise words.error(at, "the mesh has no vertices.")

    vertices, polygons = slice(1, 1 + count), slice(1 + count, None)
    points, point_data = _vertices(words, starts[vertices], lengths[vertices], keyword)
    starts, lengths = starts[polygons], lengths[polygons]
    sizes = words.integers_at(starts, "count of corners")
    words.require(sizes >= 2, starts, "a face cannot have {} corners.")
    extras = lengths - 1 - sizes
    words.require(
        np.isin(extras, (0, 1, 3, 4)),
        starts,
        "this face needs {} indices, and may add only a colour.",
    )
    corners = words.indices_at(runs(starts + 1, sizes), 0, count)
    if faces and not extras[-1]:
        check_last_index(words, sizes, corners, count)
    mixed = MixedCells.polygons(sizes, corners)
    cell_data = {}
    if (coloured := extras >= 3).any():
        colours = np.full((faces, extras[coloured].min()), np.nan)
        first = (starts + 1 + sizes)[coloured, None]
        colours[coloured] = words.numbers_at(first + np.arange(colours.shape[1]))
        cell_data["color"] = mixed.data(colours)
    return MeshData(points=points, cells=mixed.cells, point_data=point_data, cell_data=cell_data)


def _vertices(
    words: Words, starts: Indices, lengths: Indices, keyword: re.Match[str] | None
) -> tuple[NDArray[np.float64], dict[str, NDArray[Any]]]:
    has_texture, has_colour, has_normal = map(bool, keyword.groups() if keyword else (0, 0, 0))
    widths = {"normal": 3 * has_normal, "color": 0, "uv": 2 * has_texture}
    spare = int(lengths[0]) - 3 - sum(widths.values())
    # Some writers add colours without saying so, and some leave out the opacity.
    widths["color"] = spare if spare in (3, 4) else 4 * has_colour
    width = 3 + sum(widths.values())
    words.require(lengths == width, starts, f"a vertex needs {width} numbers on its line.")
    data, column = {}, 3
    for name, size in widths.items():
        if size:
            data[name] = words.numbers_at(starts[:, None] + np.arange(column, column + size))
            column += size
    return words.coordinates_at(starts[:, None] + np.arange(3)), data
