"""STL, text or binary: triangles that each list their own corners."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.io._kinds import Groups, Indices, first_of_equal_rows
from relalg.io._mesh_data import MeshData
from relalg.io._stream import BinaryStream
from relalg.io._words import Words, as_text, is_wide_text, without_comments

_HEADER, _RECORD = 84, 50
_FACET = ("facet", "outer", "vertex", "vertex", "vertex", "endloop", "endfacet")
_CONTROL = re.compile(rb"[\x00-\x08]")


def read(path: Path) -> MeshData:
    data = path.read_bytes()
    groups: Groups = {}
    # Binary files often start with "solid" too, but their count holds a byte that no text does.
    if _CONTROL.search(data, 0, _HEADER) and not _is_wide_solid(data):
        corners = _binary(BinaryStream(path, data, "<"))
    else:
        corners, groups = _text(Words(path, without_comments(as_text(path, data))))
    first = first_of_equal_rows(corners)
    is_new = first == np.arange(len(first))
    triangles = (np.cumsum(is_new) - 1)[first].reshape(-1, 3)
    return MeshData(points=corners[is_new], cells={"triangle": triangles}, groups=groups)


def _is_wide_solid(data: bytes) -> bool:
    return is_wide_text(data) and b"facet" in data[:4096].replace(b"\0", b"").lower()


def _binary(stream: BinaryStream) -> NDArray[np.float64]:
    if stream.end < _HEADER:
        raise stream.error(None, "the file is cut short in its header.")
    stream.at = _HEADER - 4
    (count,) = stream.integers(1, "u4", "counts")
    room = (stream.end - _HEADER) // _RECORD
    # Some programs pad the file to a whole block.
    padding = stream.gather(np.arange(min(_HEADER + count * _RECORD, stream.end), stream.end), "u1")
    if not 0 < count <= room or (count < room and padding.any()):
        raise stream.error(
            None,
            f"the header counts {count} triangles, and the file has room for {room}.",
            "Export it again: it is empty, cut short or damaged.",
        )
    _, at, _ = stream.locate(count, [("f4", 3), ("f4", 9), ("u2", 1)], "triangles")
    return stream.coordinates(at.reshape(-1, 3), "f4")


def _statements(words: Words) -> Indices:
    """Where the keywords are. Lines may break anywhere, and a solid's name may hold keywords."""
    at = np.flatnonzero(words.initials > ord("9"))
    found = {word: words.are(at, word) for word in {*_FACET, "solid", "endsolid"}}
    is_bound = found["solid"] | found["endsolid"]
    opens_facet = found["facet"] & words.are(np.minimum(at + 1, len(words) - 1), "normal")
    # A name runs to the end of its line, or to a facet on that line.
    mark = np.maximum.accumulate(np.where(is_bound | opens_facet, np.arange(len(at)), 0))
    before = np.append(0, mark[:-1])
    in_name = is_bound[before] & (words.lines[at[before]] == words.lines[at]) & ~opens_facet
    in_name[0] = False
    is_keyword: NDArray[np.bool_] = np.logical_or.reduce(list(found.values())) & ~in_name
    return at[is_keyword]


def _text(words: Words) -> tuple[NDArray[np.float64], Groups]:
    if words[0].lower() != "solid":
        raise words.error(0, f"a text STL file starts with solid, not with {words[0]!r}.")
    starts = _statements(words)
    lengths = np.diff(starts, append=len(words))
    opens, closes = words.are(starts, "solid"), words.are(starts, "endsolid")
    if not closes[-1]:
        raise words.error(len(words) - 1, "there is no endsolid, so the file seems cut short.")
    body = np.flatnonzero(~(opens | closes))
    if not len(body):
        raise words.error(0, "the file has no triangles.")
    # A last facet that lacks lines meets endsolid in their place.
    missing = np.full(-len(body) % len(_FACET), len(starts) - 1)
    facets = np.append(body, missing).reshape(-1, len(_FACET))
    expected: NDArray[Any] = np.stack(
        [words.are(starts[facets[:, n]], keyword) for n, keyword in enumerate(_FACET)], axis=1
    )
    keyword = _FACET[expected.argmin() % len(_FACET)]
    words.require(expected, starts[facets], f"{keyword} should come here, not {{}}.")
    vertices = facets[:, 2:5].ravel()
    words.require(lengths[vertices] == 4, starts[vertices], "a vertex needs 3 coordinates.")
    ends = starts[facets[:, 5:]]
    words.require(lengths[facets[:, 5:]] == 1, ends + 1, "{} is not an STL keyword.")
    corners = words.coordinates_at(starts[vertices, None] + np.arange(1, 4))

    solids = np.flatnonzero(opens)
    bounds = np.append(np.searchsorted(facets[:, 0], solids), len(facets))
    parts: dict[str, list[Indices]] = {}
    for row, start, stop in zip(solids, bounds[:-1], bounds[1:], strict=True):
        at = starts[row]
        on_its_line = np.count_nonzero(words.lines[at : at + lengths[row]] == words.lines[at])
        if name := words.text(at + 1, at + on_its_line):
            parts.setdefault(name, []).append(np.arange(start, stop))
    return corners, {name: {"triangle": np.concatenate(ranges)} for name, ranges in parts.items()}
