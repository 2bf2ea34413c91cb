"""SU2's native format: `KEYWORD= value` lines, some followed by that many rows."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from relalg.io._cuts import check_last_index
from relalg.io._kinds import KIND_OF_VTK_TYPE, Indices, MixedCells, corners_of, runs
from relalg.io._mesh_data import MeshData
from relalg.io._words import Words, load_text

_COMMENT = re.compile(rb"%[^\n]*|#(?<![^\s]#)[^\n]*")
_ONCE = ("NDIME", "NELEM", "NPOIN", "NMARK")
_CORNERS = np.array([corners_of(KIND_OF_VTK_TYPE.get(code, "")) or 0 for code in range(16)])


class _Section(NamedTuple):
    keyword: str
    at: int
    stop: int  # of the keyword's own line
    starts: Indices
    lengths: Indices


def read(path: Path) -> MeshData:
    words = Words(path, _COMMENT.sub(b" ", load_text(path)).replace(b"=", b" "))
    sections = _sections(words)
    zones = [section for section in sections if section.keyword == "NZONE"]
    if zones and _value(words, zones[0]) != 1:
        raise words.error(zones[0].at, "the file has several zones.", "Keep one zone in a file.")
    ndime, nelem, npoin, nmark = (_only(words, sections, keyword) for keyword in _ONCE)
    dimension = _value(words, ndime)
    if dimension not in (2, 3):
        raise words.error(ndime.at, f"NDIME must be 2 or 3, not {dimension}.")
    markers = _markers(words, sections, nmark)
    blocks = sorted([nelem, *(block for _, block in markers)], key=lambda block: block.at)
    for section in (npoin, *blocks):
        _check_count(words, section)
    if not len(npoin.starts) or not len(nelem.starts):
        raise words.error(None, "the mesh has no points or no elements.")

    # Up to two numbers of the point's own may follow its coordinates.
    widths = npoin.lengths
    words.require(
        (widths >= dimension) & (widths <= dimension + 2) & (widths == widths[0]),
        npoin.starts,
        f"a point needs {dimension} coordinates, in as many numbers as the other points have.",
    )
    points = words.coordinates_at(npoin.starts[:, None] + np.arange(dimension))

    starts = np.concatenate([block.starts for block in blocks])
    lengths = np.concatenate([block.lengths for block in blocks])
    codes = words.integers_at(starts, "element type")
    sizes = _CORNERS.take(codes, mode="clip")
    words.require(sizes > 0, starts, "the element type {} is unknown.")
    words.require(
        (lengths > sizes) & (lengths <= sizes + 3),
        starts,
        "this line has the wrong count of indices for an element of type {}.",
    )
    corners = words.indices_at(runs(starts + 1, sizes), 0, len(points))
    if starts[-1] + sizes[-1] == len(words) - 1:
        check_last_index(words, sizes, corners, len(points))

    mixed = MixedCells(codes, KIND_OF_VTK_TYPE.__getitem__, sizes, corners)
    members: dict[str, list[Indices]] = {}
    for name, block in markers:
        members.setdefault(name, []).append(np.searchsorted(starts, block.starts))
    groups = {name: mixed.group(np.concatenate(parts)) for name, parts in members.items()}
    return MeshData(points=points, cells=mixed.cells, groups=groups)


def _sections(words: Words) -> list[_Section]:
    starts, lengths = words.rows()
    initials = words.initials[starts] | 0x20
    is_keyword = (initials >= ord("a")) & (initials <= ord("z"))
    heads = np.flatnonzero(is_keyword & ~words.are(starts, "nan") & ~words.are(starts, "inf"))
    if not len(heads) or heads[0]:
        raise words.error(0, f"an SU2 mesh starts with NDIME=, not with {words[0]!r}.")
    return [
        _Section(
            words[starts[head]].upper(),
            int(starts[head]),
            int(starts[head] + lengths[head]),
            starts[head + 1 : stop],
            lengths[head + 1 : stop],
        )
        for head, stop in zip(heads, [*heads[1:], len(starts)], strict=True)
    ]


def _only(words: Words, sections: list[_Section], keyword: str) -> _Section:
    found = [section for section in sections if section.keyword == keyword]
    if not found:
        raise words.error(None, f"{keyword}= is missing, so the file may be cut short.")
    if len(found) > 1:
        raise words.error(found[1].at, f"{keyword} appears twice.", "Keep one zone in a file.")
    return found[0]


def _value(words: Words, section: _Section) -> int:
    if section.stop == section.at + 1:
        raise words.error(section.at, f"{section.keyword} is not followed by a number.")
    return words.count(section.at + 1, section.keyword)


def _check_count(words: Words, section: _Section) -> None:
    if _value(words, section) != len(section.starts):
        raise words.error(
            section.at,
            f"{section.keyword} is {words[section.at + 1]}, but {len(section.starts)} rows follow.",
            "Correct the count, or export the file again if it is cut.",
        )


def _markers(words: Words, sections: list[_Section], nmark: _Section) -> list[tuple[str, _Section]]:
    tags = [section for section in sections if section.keyword == "MARKER_TAG"]
    blocks = [section for section in sections if section.keyword == "MARKER_ELEMS"]
    if not _value(words, nmark) == len(tags) == len(blocks):
        raise words.error(
            nmark.at,
            f"NMARK is {words[nmark.at + 1]}, but {len(tags)} MARKER_TAG and {len(blocks)} "
            "MARKER_ELEMS lines follow.",
            "Correct the count, or export the file again if it is cut.",
        )
    names = [words.text(tag.at + 1, tag.stop) for tag in tags]
    return list(zip(names, blocks, strict=True))
