"""ASCII Medit (.mesh): keywords, most of them followed by a count and that many rows."""

import difflib
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.io._cuts import check_last_tag
from relalg.io._groups import groups_of_tags
from relalg.io._line_breaks import seems_shifted
from relalg.io._mesh_data import MeshData
from relalg.io._signatures import other_format
from relalg.io._table import NumberTable
from relalg.io._words import Words
from relalg.staging.errors import DataError

# Each keyword's kind of cell and its number of corners.
_CELLS = {
    "edges": ("line", 2),
    "triangles": ("triangle", 3),
    "quadrilaterals": ("quad", 4),
    "tetrahedra": ("tetra", 4),
    "pyramids": ("pyramid", 5),
    "prisms": ("wedge", 6),
    "hexahedra": ("hexahedron", 8),
    # Older spellings.
    "quadrangles": ("quad", 4),
    "tetraedra": ("tetra", 4),
    "pentahedra": ("wedge", 6),
    "hexaedra": ("hexahedron", 8),
}
_READ = ("dimension", "vertices", *_CELLS)
# Only sections known to hold no cells are skipped, or a misspelt keyword would lose cells silently.
_SKIPPED = re.compile(
    r"meshversion\w*|corners|ridges|identifier|geometry|comments|boundingbox|time|iterations"
    r"|angleofcornerbound|maximalangleofcorner|h(max|min)|(integer|real)references?|\w+globalid"
    r"|(required|parallel|normal|tangent|subdomain|cracked|equivalence|periodic|reference)\w*"
    r"|[dhi]?solat\w+|(h|metric)vertices|physical\w+|domains|\w+on(geometr|support)\w+"
)
_UNSUPPORTED_CELLS = re.compile(r"[a-z]+[pq][2-4](ordering)?|\w*poly(gon|hedr)\w*")
_NOT_FINITE = re.compile(r"nan(\(\w*\))?|inf|infinity")


class _Section(NamedTuple):
    keyword: str
    at: int
    stop: int


def read(path: Path) -> MeshData:
    _check_format(path)
    words = Words(path)
    sections, has_end = _sections(words)
    dimension = _dimension(words, _only(words, sections, "dimension"))
    vertices = _only(words, sections, "vertices")
    point_table = _table(words, vertices, dimension + 1)
    points = point_table.coordinates(slice(0, dimension))
    if not len(points):
        raise words.error(vertices.at, "the mesh has no vertices.")

    blocks = []
    for section in sections:
        if section.keyword in _CELLS:
            kind, corners = _CELLS[section.keyword]
            table = _table(words, section, corners + 1)
            if len(table.values):
                blocks.append((kind, table))
        elif section.keyword not in _READ:
            _check_skipped(words, section, dimension)
    if not blocks and not has_end:
        raise words.error(
            len(words) - 1,
            "the file stops with no cells and no End, so it seems cut short.",
            "Export it again, or add End if it holds only points.",
        )
    cells = _cells(blocks, len(points))
    tags: dict[str, list[NDArray[np.float64]]] = {}
    for kind, table in [*blocks, ("vertex", point_table)]:
        last = table.values.shape[1] - 1
        tags.setdefault(kind, []).append(table.whole_numbers(slice(last, None), "reference")[:, 0])
    if not has_end and sections[-1].keyword in _CELLS:
        check_last_tag(words, blocks[-1][1].values[:, -1])
    groups = groups_of_tags({kind: np.concatenate(parts) for kind, parts in tags.items()})
    return MeshData(points=points, cells=cells, groups=groups)


def _check_format(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(4096)
    if start.startswith((b"\1\0\0\0", b"\0\0\0\1")):
        raise DataError(f"{path}: the file is binary Medit. Rename it to end in .meshb.")
    if other := other_format(start, "a Medit file"):
        word, what = other
        raise DataError(f"{path}:1: {word!r} is neither a number nor a Medit keyword: {what}")


def _sections(words: Words) -> tuple[list[_Section], bool]:
    """The sections before End, and whether there is an End."""
    lower_case = words.initials | 0x20
    keywords = []
    has_end = False
    for at in np.flatnonzero((lower_case >= ord("a")) & (lower_case <= ord("z"))).tolist():
        keyword = words[at].lower()
        if has_end:
            if keyword in _READ and words.lines[at - 1] != words.lines[at]:
                raise words.error(at, f"{words[at]} comes after End.", "Keep one mesh in a file.")
        elif not _NOT_FINITE.fullmatch(keyword):
            _check_keyword(words, at)
            keywords.append((keyword, at))
            has_end = keyword == "end"
    if not keywords or keywords[0][1] != 0:
        raise words.error(
            0,
            f"a Medit file starts with MeshVersionFormatted, not with {words[0]!r}.",
            "Export it as ASCII Medit.",
        )
    stops = [at for _, at in keywords[1:]] + [len(words)]
    sections = [_Section(*keyword, stop) for keyword, stop in zip(keywords, stops, strict=True)]
    return sections[:-1] if has_end else sections, has_end


def _check_keyword(words: Words, at: int) -> None:
    keyword = words[at].lower()
    if keyword in _READ or keyword == "end" or _SKIPPED.fullmatch(keyword):
        return
    if _is_empty(words, at):
        return
    if _UNSUPPORTED_CELLS.fullmatch(keyword):
        raise words.error(
            at,
            f"{words[at]} holds cells of a kind that cannot be read.",
            "Export the mesh with first-order cells of standard shapes.",
        )
    if close := difflib.get_close_matches(keyword, _READ, n=1, cutoff=0.7):
        advice = f"Correct it to {close[0].capitalize()}, or export the file again if it is cut."
    else:
        advice = (
            "Remove it, with any rows that belong to it, or export the file again as ASCII Medit."
        )
    raise words.error(at, f"{words[at]!r} is neither a number nor a known Medit keyword.", advice)


def _is_empty(words: Words, at: int) -> bool:
    """Whether a line starts a section that has the count 0, and so can hold nothing to lose."""
    if not 0 < at < len(words) - 1 or words.lines[at - 1] == words.lines[at]:
        return False
    return words[at + 1] == "0" and (at + 2 == len(words) or words[at + 2][0].isalpha())


def _only(words: Words, sections: list[_Section], keyword: str) -> _Section:
    found = [section for section in sections if section.keyword == keyword]
    if not found:
        raise words.error(None, f"the keyword {keyword.capitalize()} is missing.")
    if len(found) > 1:
        at = found[1].at
        raise words.error(at, f"{words[at]} appears twice.", "Keep one mesh in a file.")
    return found[0]


def _dimension(words: Words, section: _Section) -> int:
    values = words.numbers(section.at + 1, section.stop).tolist()
    if values not in ([2], [3]):
        raise words.error(section.at, "Dimension must be followed by 2 or 3, and no other number.")
    return int(values[0])


def _table(words: Words, section: _Section, width: int) -> NumberTable:
    name, start, stop = words[section.at], section.at + 2, section.stop
    if start > stop:
        raise words.error(section.at, f"{name} is not followed by a count.")
    count = words.count(start - 1, f"the count of {name}")

    if stop - start == count * width and not seems_shifted(
        words, np.arange(start, stop + 1, width)
    ):
        return NumberTable(words, start, count, width)

    line_starts = words.line_starts(start, stop)
    lengths = np.diff(line_starts, append=stop)
    words.numbers(start, stop)  # a word that is no number explains the mismatch best
    if (odd := np.flatnonzero(lengths % width)).size:
        at = int(line_starts[odd[0]])
        cut = " The file seems cut short." if at + lengths[odd[0]] == len(words) else ""
        raise words.error(
            at, f"a row of {name} needs {width} numbers, but this line has {lengths[odd[0]]}.{cut}"
        )
    raise words.error(
        start - 1,
        f"the count of {name} is {words[start - 1]}, but {(stop - start) // width} rows follow.",
        "Correct the count, or export the file again if it is cut.",
    )


def _check_skipped(words: Words, section: _Section, dimension: int) -> None:
    """Check the length of a section that is not read.

    End is optional, so a short section may be the only sign that the cells after it are lost.
    """
    keyword = section.keyword
    if keyword in ("corners", "ridges") or keyword.startswith("required"):
        _table(words, section, 1)
    elif keyword in ("normalatvertices", "tangentatvertices"):
        _table(words, section, 2)
    elif keyword in ("normals", "tangents"):
        _table(words, section, dimension)
    elif section.at + 1 == len(words):
        raise words.error(section.at, f"nothing follows {words[section.at]}: the file seems cut.")


def _cells(blocks: list[tuple[str, NumberTable]], points: int) -> dict[str, NDArray[np.int64]]:
    corners = slice(0, -1)  # the last column is a material or boundary number
    # Medit numbers from 1. A lone 0 is more likely damage than numbering from 0, so that is
    # believed only where the indices span exactly the points.
    lowest = min((table.values[:, corners].min() for _, table in blocks), default=1)
    highest = max((table.values[:, corners].max() for _, table in blocks), default=points)
    first = 0 if (lowest, highest) == (0, points - 1) else 1

    # Some writers give each material a section of its own.
    parts: dict[str, list[NDArray[np.int64]]] = {}
    for kind, table in blocks:
        parts.setdefault(kind, []).append(table.indices(corners, first, points))
    return {kind: np.concatenate(arrays) for kind, arrays in parts.items()}
