"""The faces and edges of a mesh of mixed cells, with the cell on each side of a face."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from relalg import DataError
from relalg.domains import _volumes
from relalg.domains._checks import first
from relalg.domains._collapsed import facets_left
from relalg.domains._shapes import Blocks, Ids, mask_of, numbered, padded, stacked
from relalg.domains._volumes import Reals, dots, lengths, unit


class FaceArrays:
    """Corners, edges and sides are ids, with -1 for none."""

    def __init__(self, points: Reals, cells: Blocks, dimension: int) -> None:
        facets, cell = facets_left(cells, 4 if dimension == 3 else 2)
        measure = _volumes.of_solids if dimension == 3 else _volumes.of_polygons
        self.cells = geometry = measure(points, facets, cell)
        if (bad := first(geometry.volumes == 0)) is not None:
            raise DataError(f"cell {bad} has no {'volume' if dimension == 3 else 'area'}")
        near, far = _two_sides(facets, cell)
        self.inside, self.outside = cell[near], np.where(far < 0, -1, cell[far])
        self.corners = padded(turned(facets[near], geometry.reversed[self.inside]), 4)
        self.centers = geometry.facet_centers[near]
        ours = geometry.facet_vectors[near]
        theirs = geometry.facet_vectors[far] * (far >= 0)[:, None]
        self.areas = lengths(ours)
        if (bad := first(self.areas == 0)) is not None:
            raise DataError(f"cell {self.inside[bad]} has a face of no size, {facets[near[bad]]}")
        # On a curved surface two cells disagree, and only their mean conserves a flux. They may
        # meet at any angle there, so only a fold that closes completely is a fault.
        folded = dots(ours, theirs) > (1 - 1e-12) * self.areas**2
        if (bad := first(folded)) is not None:
            raise DataError(
                f"cells {self.inside[bad]} and {self.outside[bad]} overlap: they lie on the same "
                "side of the face that they share"
            )
        self.normals = unit(ours - theirs)
        self.ends, self.edges = _edges(self.corners, dimension)


def matching(rows: Ids, markers: list[Ids], what: str) -> NDArray[np.bool_]:
    """Which rows have the same corners as a marker."""
    width = max(part.shape[1] for part in [rows, *markers])
    if not markers:
        return np.zeros(len(rows), bool)
    wanted = stacked(markers, width)
    wanted[np.triu(wanted[:, :, None] == wanted[:, None], 1).any(axis=1)] = -1  # if collapsed
    # Only rows that lie wholly among the marked corners are worth sorting.
    near = np.flatnonzero((np.isin(rows, wanted) | (rows < 0)).all(axis=1))
    numbers, firsts = numbered(stacked([rows[near], wanted], width))
    found = firsts[numbers[len(near) :]]
    if (bad := first(found >= len(near))) is not None:
        raise DataError(f"{what} has the corners {wanted[bad][wanted[bad] >= 0]}, but no cell does")
    return mask_of(near[found], len(rows))


def _two_sides(facets: Ids, cell: Ids) -> tuple[Ids, Ids]:
    """For each face, the facet of its first cell, and that of its second or -1."""
    numbers, near = numbered(facets)
    if (bad := first(np.bincount(numbers) > 2)) is not None:
        corners = facets[near[bad]]
        raise DataError(
            f"the face with corners {corners[corners >= 0]} belongs to the cells "
            f"{cell[numbers == bad]}, but a face has only two sides"
        )
    others = np.flatnonzero(~mask_of(near, len(facets)))
    far = np.full(len(near), -1)
    far[numbers[others]] = others
    return near, far


def turned(corners: Ids, turn: NDArray[np.bool_]) -> Ids:
    size, slot = (corners >= 0).sum(axis=1, keepdims=True), np.arange(corners.shape[1])
    order = np.where(turn[:, None] & (slot < size), size - 1 - slot, slot)
    return np.take_along_axis(corners, order, axis=1)


def _edges(corners: Ids, dimension: int) -> tuple[Ids, Ids]:
    """Each edge's ends, and each face's edges."""
    following = np.roll(corners, -1, axis=1)
    sides = np.stack([corners, np.where(following < 0, corners[:, :1], following)], axis=2)
    real = (corners >= 0) & (np.arange(4) < (4 if dimension == 3 else 1))
    edges = np.full(corners.shape, -1)
    edges[real], firsts = numbered(sides[real])
    return np.sort(sides[real][firsts], axis=1), edges
