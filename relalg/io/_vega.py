"""Vega FEM (.veg): sections that start with a star, of which the first two are like TetGen's."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.io._cuts import check_last_index
from relalg.io._kinds import Indices
from relalg.io._mesh_data import MeshData
from relalg.io._words import Words, bad_index, load_text, without_comments

_CELLS = {"TET": ("tetra", 4), "TETS": ("tetra", 4), "CUBIC": ("hexahedron", 8)}
_KEYWORDS = ("*VERTICES", "*ELEMENTS", "*MATERIAL", "*SET", "*REGION")
_ENU = ("density", "youngs_modulus", "poissons_ratio")


class _Section(NamedTuple):
    keyword: str
    name: str
    at: int
    start: int  # of the lines after the keyword's
    stop: int


def read(path: Path) -> MeshData:
    words = Words(path, without_comments(load_text(path)).replace(b",", b" "))
    sections = _sections(words)
    vertices, elements = (_only(words, sections, keyword) for keyword in _KEYWORDS[:2])
    rows = _rows(words, vertices, vertices.start, 3)
    first = _first_label(words, rows, "vertex")
    points = words.coordinates_at(rows[:, None] + np.arange(1, 4))

    shape = words[elements.start].upper() if elements.start < elements.stop else ""
    if shape not in _CELLS:
        raise words.error(elements.at, "*ELEMENTS must be followed by TET or CUBIC.")
    kind, size = _CELLS[shape]
    rows = _rows(words, elements, elements.start + 1, size)
    at = rows[:, None] + np.arange(1, 1 + size)
    cells = words.integers_at(at, "index") - first
    words.require((cells >= 0) & (cells < len(points)), at, bad_index(first, len(points)))
    if at[-1, -1] == len(words) - 1:
        check_last_index(words, np.full(len(cells), size), cells.ravel(), len(points))

    sets = _sets(words, sections, _first_label(words, rows, "element"), len(cells))
    materials, data = _materials(words, sections, sets, len(cells))
    return MeshData(
        points=points,
        cells={kind: cells},
        groups={name: {kind: members} for name, members in (materials | sets).items()},
        cell_data={name: {kind: values} for name, values in data.items()},
    )


def _sections(words: Words) -> list[_Section]:
    starts, lengths = words.rows()
    heads = np.flatnonzero(words.initials[starts] == ord("*"))
    if not len(heads) or heads[0]:
        raise words.error(0, f"a Vega file starts with *VERTICES, not with {words[0]!r}.")
    sections = []
    for head, stop in zip(heads, [*starts[heads[1:]], len(words)], strict=True):
        at, start = int(starts[head]), int(starts[head] + lengths[head])
        keyword = words[at].upper()
        if keyword == "*INCLUDE":
            raise words.error(at, "*INCLUDE is not followed.", "Paste that file in its place.")
        if keyword not in _KEYWORDS:
            raise words.error(at, f"{words[at]!r} is not a Vega keyword.")
        sections.append(_Section(keyword, words.text(at + 1, start), at, start, int(stop)))
    return sections


def _only(words: Words, sections: list[_Section], keyword: str) -> _Section:
    found = [section for section in sections if section.keyword == keyword]
    if not found:
        raise words.error(None, f"{keyword} is missing, so the file may be cut short.")
    if len(found) > 1:
        raise words.error(found[1].at, f"{keyword} appears twice.", "Keep one mesh in a file.")
    return found[0]


def _rows(words: Words, section: _Section, start: int, width: int) -> Indices:
    """The first words of the numbered rows, which follow a line that counts them."""
    starts = words.line_starts(start, section.stop)
    if len(starts) < 2:
        raise words.error(section.at, f"{section.keyword} has no rows: the file seems cut short.")
    rows = starts[1:]
    words.require(
        np.diff(rows, append=section.stop) == 1 + width,
        rows,
        f"a row of {section.keyword} needs {1 + width} numbers.",
    )
    if words.count(start, f"the count of {section.keyword}") != len(rows):
        raise words.error(
            start,
            f"the count of {section.keyword} is {words[start]}, but {len(rows)} rows follow.",
            "Correct the count, or export the file again if it is cut.",
        )
    return rows


def _first_label(words: Words, rows: Indices, what: str) -> int:
    labels = words.integers_at(rows, f"{what} number")
    first = 0 if labels[0] == 0 else 1
    words.require(
        labels == np.arange(first, first + len(rows)),
        rows,
        f"{what} {{}} is out of order: rows must be numbered from 0 or 1, without gaps.",
    )
    return first


def _sets(words: Words, sections: list[_Section], first: int, count: int) -> dict[str, Indices]:
    sets: dict[str, Indices] = {}
    for section in sections:
        if section.keyword == "*SET":
            if not section.name or section.name in sets:
                raise words.error(section.at, "each *SET needs a name of its own.")
            at = np.arange(section.start, section.stop)
            members = words.integers_at(at, "element") - first
            words.require((members >= 0) & (members < count), at, "there is no element {}.")
            sets[section.name] = np.unique(members)
    return sets


def _materials(
    words: Words, sections: list[_Section], sets: dict[str, Indices], count: int
) -> tuple[dict[str, Indices], dict[str, NDArray[Any]]]:
    """Each material's cells, and the cells' constants. A later region overrides an earlier."""
    materials = {section.name: section for section in sections if section.keyword == "*MATERIAL"}
    names = list(materials)
    constants = np.full((len(names) + 1, len(_ENU)), np.nan)  # the last row is for no material
    for row, (_, _, at, start, stop) in enumerate(materials.values()):
        is_enu = start < stop and words[start].upper() == "ENU"
        if stop - start < 2 or (is_enu and stop - start != 4):
            raise words.error(at, "*MATERIAL needs a line such as: ENU, 1000, 1e6, 0.45.")
        known = len(_ENU) if is_enu else 1  # every model starts with the density
        constants[row, :known] = words.numbers(start + 1, start + 1 + known)

    sets = {"allElements": np.arange(count)} | sets
    material_of = np.full(count, -1)
    for keyword, _, at, start, stop in sections:
        if keyword == "*REGION":
            if stop - start != 2:
                raise words.error(at, "*REGION needs the names of a set and of a material.")
            members, name = words.text(start, start + 1), words.text(start + 1, stop)
            if members not in sets or name not in materials:
                raise words.error(start, f"the set {members} or the material {name} is missing.")
            material_of[sets[members]] = names.index(name)
    groups = {name: np.flatnonzero(material_of == row) for row, name in enumerate(names)}
    data = dict(zip(_ENU, constants.T[:, material_of], strict=True))
    return groups, {name: values for name, values in data.items() if not np.isnan(values).all()}
