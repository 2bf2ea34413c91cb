"""Wavefront OBJ: one statement a line. All the statements of one keyword are read at once."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from relalg.io._cuts import WHOLE_OR_CUT, check_last_index
from relalg.io._kinds import Groups, Indices, MixedCells, runs
from relalg.io._mesh_data import MeshData
from relalg.io._words import Words, bad_index, first_index, load_text, without_comments

_NAMING = ("g", "o", "usemtl")
# Only statements known to hold no cells are skipped, or damage would lose cells silently.
_SKIPPED = (
    *("vt", "vn", "s", "mtllib", "vp", "vc", "mg", "usemap", "maplib", "lod", "bevel"),
    *("c_interp", "d_interp", "shadow_obj", "trace_obj", "ctech", "stech", "vw"),
)
_FREE_FORM = ("cstype", "deg", "curv", "curv2", "surf", "parm")
_NUMBER = re.compile(r"v?[-+.,\d]+([eEdD][-+]?\d+)?")
_NUMBERED = re.compile(rb"#\d[^\n]*")


def read(path: Path) -> MeshData:
    words = Words(path, _uncommented(load_text(path)), continued=True)
    starts, lengths = words.rows()
    rows = _rows_by_keyword(words, starts)
    if not len(rows["v"]):
        raise words.error(None, "the file has no vertices.")
    points, point_data = _vertices(words, starts[rows["v"]], lengths[rows["v"]] - 1)
    for keyword, least, what in (("f", 3, "face"), ("l", 2, "line")):
        enough = lengths[rows[keyword]] > least
        words.require(enough, starts[rows[keyword]], f"a {what} needs at least {least} corners.")

    elements = np.sort(np.concatenate([rows["f"], rows["l"], rows["p"]]), kind="stable")
    if not len(elements) and len(rows["vt"]):
        fault = "the file has texture coordinates but no faces, so it seems cut short."
        raise words.error(len(words) - 1, fault)
    sizes = lengths[elements] - 1
    defined = np.searchsorted(rows["v"], elements)
    corners = _corners(words, starts[elements], sizes, defined, len(points))
    last = int(starts[-1])
    ends_in_vertex = words.initials[last] == ord("v") and words.is_in_unfinished_line(last)
    if len(rows["f"]) and rows["f"][-1] == len(starts) - 1:
        _check_last_face(words, sizes, corners, len(points))
    elif ends_in_vertex and corners.max(initial=-1) < len(points) - 1:
        fault = "the file stops with no line break among vertices that no face uses."
        raise words.error(len(words) - 1, fault, WHOLE_OR_CUT)
    if len(rows["f"]) < len(elements):
        elements, sizes, corners = _split_lines(rows, elements, sizes, corners)

    mixed = MixedCells.polygons(sizes, corners)
    groups: Groups = {
        name: mixed.group(members)
        for name, members in _members(words, starts, lengths, rows, elements).items()
    }
    return MeshData(points=points, cells=mixed.cells, groups=groups, point_data=point_data)


def _uncommented(text: bytes) -> bytes:
    """Strip comments, but not a `#` before a digit in a name, as in `Material #25`."""
    if b"#" not in text:
        return text

    def hide(rest: re.Match[bytes]) -> bytes:
        before = text[text.rfind(b"\n", 0, rest.start()) + 1 : rest.start()].split()
        in_name = len(before) > 1 and before[0].decode("latin-1") in _NAMING
        # Loaded text holds no NUL, so one can stand in for the sign.
        return re.sub(rb"#(?=\d)", b"\0", rest[0]) if in_name else rest[0]

    return without_comments(_NUMBERED.sub(hide, text)).replace(b"\0", b"#")


def _rows_by_keyword(words: Words, starts: Indices) -> dict[str, Indices]:
    rows = {}
    left = np.arange(len(starts))
    for keyword in ("f", "v", *_SKIPPED, "l", "p", *_NAMING):
        found = words.are(starts[left], keyword)
        rows[keyword], left = left[found], left[~found]
    stops = np.append(starts[1:], len(words))
    for row in left:
        at, stop = int(starts[row]), int(stops[row])
        # Some programs sign their files with no `#`. A line that ends in numbers may be a damaged
        # vertex, without which every index would name the wrong point.
        is_title = len(rows["v"]) and row < rows["v"][0] and words[at] not in (*_FREE_FORM, "call")
        if is_title and not (
            stop - at > 1 and all(_NUMBER.fullmatch(words[stop - n]) for n in (1, 2))
        ):
            continue
        if words[at] in _FREE_FORM:
            raise words.error(
                at, "free-form curves and surfaces cannot be read.", "Export them as polygons."
            )
        raise words.error(at, f"{words[at]!r} is not an OBJ statement.")
    return rows


def _vertices(
    words: Words, starts: Indices, sizes: Indices
) -> tuple[NDArray[np.float64], dict[str, NDArray[np.float64]]]:
    dimension = 2 if (sizes == 2).all() else 3
    words.require(
        np.isin(sizes, (dimension, 4, 6, 7)),
        starts,
        "a vertex needs 3 coordinates, and may add only a weight or a colour.",
    )
    points = words.coordinates_at(starts[:, None] + np.arange(1, 1 + dimension))
    words.numbers_at(starts[sizes == 4] + 4)  # a weight, which only curves use
    coloured = sizes >= 6
    if not coloured.any():
        return points, {}
    colours = np.full((len(points), 3), np.nan)
    colours[coloured] = words.numbers_at(starts[coloured, None] + np.arange(4, 7))
    return points, {"color": colours}


def _corners(
    words: Words, starts: Indices, sizes: Indices, defined: Indices, points: int
) -> Indices:
    at = runs(starts + 1, sizes)
    corners = words.integers_at(at, "index", before_slash=True)
    first, relative = first_index(corners, 1, points), corners < 0
    corners -= first
    if relative.any():
        corners[relative] += first + np.repeat(defined, sizes)[relative]
        words.require(
            ~relative | (corners >= 0), at, "the index {} reaches back before the first vertex."
        )
    words.require((corners >= 0) & (corners < points), at, bad_index(first, points))
    return corners


def _check_last_face(words: Words, sizes: Indices, corners: Indices, points: int) -> None:
    """OBJ has no counts, so the only sign of a cut is a last face unlike the others."""
    last = len(words) - 1
    if not words.is_in_unfinished_line(last):
        return
    lost_slashes = words[last].count("/") < words[last - 1].count("/")
    lost_corners = len(sizes) > 8 and sizes[-1] < sizes[:-1].min()
    if lost_slashes or lost_corners:
        raise words.error(
            last, "the file stops with no line break in a face that seems cut short.", WHOLE_OR_CUT
        )
    check_last_index(words, sizes, corners, points)


def _split_lines(
    rows: dict[str, Indices], elements: Indices, sizes: Indices, corners: Indices
) -> tuple[Indices, Indices, Indices]:
    """Make each polyline its segments, and drop the lists of points."""
    is_face, is_line = np.isin(elements, rows["f"]), np.isin(elements, rows["l"])
    pieces = is_face + is_line * (sizes - 1)
    starts = runs(np.cumsum(sizes) - sizes, pieces)
    sizes = np.repeat(np.where(is_face, sizes, 2), pieces)
    return np.repeat(elements, pieces), sizes, corners[runs(starts, sizes)]


def _members(
    words: Words, starts: Indices, lengths: Indices, rows: dict[str, Indices], elements: Indices
) -> dict[str, Indices]:
    """The cells of each group, object and material. A name holds until its keyword recurs."""
    parts: dict[str, list[Indices]] = {}
    for keyword in _NAMING:
        bounds = np.append(np.searchsorted(elements, rows[keyword]), len(elements))
        for n in np.flatnonzero(np.diff(bounds)).tolist():
            row = rows[keyword][n]
            text = words.text(starts[row] + 1, starts[row] + lengths[row])
            for name in text.split() if keyword == "g" else filter(None, [text]):
                parts.setdefault(name, []).append(np.arange(bounds[n], bounds[n + 1]))
    return {
        name: ranges[0] if len(ranges) == 1 else np.unique(np.concatenate(ranges))
        for name, ranges in parts.items()
    }
