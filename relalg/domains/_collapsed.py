"""Cells that name a corner more than once, as a hex does that stands for a wedge."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from relalg.domains._shapes import Blocks, Ids, Shape, facets_of, mask_of, shape_of, spans


def repeating(rows: Ids) -> Ids:
    """The rows that have a corner twice."""
    return np.flatnonzero((np.diff(np.sort(rows), axis=1) == 0).any(axis=1))


def collapses(kind: str, rows: Ids) -> Iterator[tuple[Ids, Shape | None]]:
    """For each way in which corners repeat, its rows and the shape that is left, if any is."""
    ids = repeating(rows)
    firsts = (rows[ids, :, None] == rows[ids, None, :]).argmax(axis=2)
    patterns, which = np.unique(firsts, axis=0, return_inverse=True)
    for number, pattern in enumerate(patterns.tolist()):
        yield ids[which.ravel() == number], _left(shape_of(kind), pattern)


def facets_left(blocks: Blocks, width: int) -> tuple[Ids, Ids]:
    """As `facets_of`, but a collapsed cell has the facets of the shape that is left of it."""
    facets, cell = facets_of(blocks, width)
    corners, cells = [], []
    for kind, span in spans(blocks).items():
        for ids, shape in collapses(kind, blocks[kind]):
            assert shape is not None, "the corners have been checked"
            corners.append(shape.facets_in(blocks[kind][ids], width))
            cells.append(np.repeat(span.start + ids, len(shape.facets)))
    if not cells:
        return facets, cell
    whole = ~mask_of(np.concatenate(cells), cell[-1] + 1)[cell]
    facets, cell = np.concatenate([facets[whole], *corners]), np.concatenate([cell[whole], *cells])
    order = np.argsort(cell, kind="stable")
    return facets[order], cell[order]


def _left(shape: Shape, first: list[int]) -> Shape | None:
    """`first` has, for each corner, the first that is the same point."""
    corners = sorted(set(first))
    rings = [
        tuple(first[b] for i, b in enumerate(facet) if first[b] != first[facet[i - 1]])
        for facet in shape.facets
    ]
    facets = tuple(ring for ring in rings if len(ring) >= shape.dimension)
    if shape.dimension < 3:
        return Shape(2, shape.corners, facets) if len(facets) == len(corners) > 2 else None
    if (len(corners), len(facets)) == (4, 3):  # LS-DYNA's tet, which has one quad for two faces
        tet = tuple(tuple(corners[i] for i in facet) for facet in shape_of("tetra").facets)
        return Shape(3, shape.corners, tet)
    left = Shape(3, shape.corners, facets)
    sides = sum(map(len, facets))
    is_simple = len(left.edges) == sides and all(len(set(f)) == len(f) for f in facets)
    is_sphere = len(corners) - sides // 2 + len(facets) == 2
    return left if is_simple and is_sphere and len(facets) > 3 else None
