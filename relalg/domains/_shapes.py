"""The kinds of cell, with corners in VTK's order, and the numbering of their shared parts."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from relalg import DataError

Ids: TypeAlias = NDArray[np.int64]
Blocks: TypeAlias = dict[str, Ids]
"""For each kind of cell, a row of corners a cell. Cells are numbered through the kinds in turn."""


@dataclass(frozen=True)
class Shape:
    dimension: int
    corners: int
    facets: tuple[tuple[int, ...], ...]
    """A polygon's sides in turn, or a solid's faces, anticlockwise when seen from outside."""

    @property
    def edges(self) -> list[tuple[int, int]]:
        """Each edge, once in each direction."""
        return sorted({(facet[i - 1], b) for facet in self.facets for i, b in enumerate(facet)})

    def facets_in(self, cells: Ids, width: int) -> Ids:
        """Each cell's facets in turn, as their corners filled out with -1."""
        local = np.array([facet + (-1,) * (width - len(facet)) for facet in self.facets])
        return np.where(local < 0, -1, cells[:, local]).reshape(-1, width)


def _solid(corners: int, faces: str) -> Shape:
    return Shape(3, corners, tuple(tuple(map(int, face)) for face in faces.split()))


_OTHERS = {
    "vertex": Shape(0, 1, ()),
    "line": Shape(1, 2, ()),
    "tetra": _solid(4, "021 013 123 032"),
    "pyramid": _solid(5, "0321 014 124 234 304"),
    "wedge": _solid(6, "021 345 0143 1254 2035"),
    "hexahedron": _solid(8, "0321 4567 0154 1265 2376 3047"),
}


def shape_of(kind: str) -> Shape:
    if kind in _OTHERS:
        return _OTHERS[kind]
    polygon = re.fullmatch(r"polygon([5-9]|[1-9]\d{1,5})", str(kind))
    n = int(polygon[1]) if polygon else {"triangle": 3, "quad": 4}.get(kind)
    if n is None:
        raise DataError(
            f"{kind!r} is no kind of cell. The kinds are line, triangle, quad, polygon5 and so on, "
            "tetra, pyramid, wedge and hexahedron"
        )
    return Shape(2, n, tuple((i, (i + 1) % n) for i in range(n)))


def of_dimension(blocks: Blocks, dimension: int) -> Blocks:
    return {k: rows for k, rows in blocks.items() if shape_of(k).dimension == dimension}


def highest(blocks: Blocks) -> int:
    return max((shape_of(k).dimension for k, rows in blocks.items() if len(rows)), default=0)


def spans(blocks: Blocks) -> dict[str, slice]:
    """Which cells are of each kind."""
    ends = np.cumsum([len(rows) for rows in blocks.values()]).tolist()
    return {k: slice(end - len(blocks[k]), end) for k, end in zip(blocks, ends, strict=True)}


def by_kind(arrays: dict[str, NDArray[Any]], blocks: Blocks) -> dict[str, dict[str, NDArray[Any]]]:
    where = spans(blocks)
    return {name: {k: array[where[k]] for k in blocks} for name, array in arrays.items()}


def padded(rows: Ids, width: int) -> Ids:
    return np.pad(rows, [(0, 0), (0, width - rows.shape[1])], constant_values=-1)


def stacked(parts: list[Ids], width: int) -> Ids:
    """Rows of several widths as one array, filled out with -1."""
    return np.concatenate([np.empty((0, width), np.int64), *(padded(p, width) for p in parts)])


def facets_of(blocks: Blocks, width: int) -> tuple[Ids, Ids]:
    """Each cell's facets in turn, as their corners filled out with -1, and their cell."""
    corners, counts = [], [np.empty(0, np.int64)]
    for kind, rows in blocks.items():
        shape = shape_of(kind)
        corners.append(shape.facets_in(rows, width))
        counts.append(np.full(len(rows), len(shape.facets)))
    each = np.concatenate(counts)
    return stacked(corners, width), np.repeat(np.arange(len(each)), each)


def numbered(rows: Ids) -> tuple[Ids, Ids]:
    """Number rows by their set of corners. Return each row's number, and each number's first row.

    The numbers ascend with the sorted corners.
    """
    keys = np.sort(rows, axis=1) + 1
    # Two ids fit one word, which halves the passes of the sort.
    words = [
        keys[:, i] << 31 | keys[:, min(i + 1, keys.shape[1] - 1)]
        for i in range(0, keys.shape[1], 2)
    ]
    order = np.lexsort(words[::-1])
    is_first = np.any([np.diff(word[order], prepend=-1) != 0 for word in words], axis=0)
    numbers = np.empty(len(rows), np.int64)
    numbers[order] = np.cumsum(is_first) - 1
    return numbers, order[is_first]


def mask_of(ids: Ids, count: int) -> NDArray[np.bool_]:
    """Which of `count` rows are among `ids`, where -1 stands for none."""
    mask = np.zeros(count + 1, bool)
    mask[ids] = True
    return mask[:-1]
