"""Numbers the edges and faces of cells, each once, and finds the sign that each has in a cell."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from relalg.domains import _volumes
from relalg.domains._faces import turned
from relalg.domains._shapes import Ids, facets_of, numbered, shape_of


@dataclass(frozen=True)
class Incidence:
    """For each cell, a row of its parts and a row of their signs, filled out with -1 and 0."""

    parts: Ids
    signs: Ids
    corners: Ids
    """Those of each part, in the order that has the sign 1."""

    def outer(self) -> Ids:
        """The parts that belong to one cell only."""
        return np.flatnonzero(np.bincount(self.parts[self.parts >= 0]) == 1)


def edges_of_faces(corners: Ids) -> Incidence:
    """The edge from each corner to the next. A row of corners may be filled out with -1."""
    following = np.roll(corners, -1, axis=1)
    return _edges(corners, np.where(following < 0, corners[:, :1], following))


def edges_of_cells(kind: str, corners: Ids) -> Incidence:
    """They have the numbers that `edges_of_faces` gives them, as both sort edges by their ends."""
    first, second = np.transpose([(a, b) for a, b in shape_of(kind).edges if a < b])
    return _edges(corners[:, first], corners[:, second])


def _edges(starts: Ids, ends: Ids) -> Incidence:
    is_real = starts >= 0
    pairs, parts = np.stack([starts[is_real], ends[is_real]], axis=1), np.full(starts.shape, -1)
    parts[is_real], firsts = numbered(pairs)
    return Incidence(parts, np.sign(ends - starts) * is_real, np.sort(pairs[firsts], axis=1))


def faces_of_cells(kind: str, corners: Ids, points: _volumes.Reals) -> Incidence:
    """A face winds anticlockwise when seen from outside the first cell that has it."""
    facets = shape_of(kind).facets
    rings, cell = facets_of({kind: corners}, len(facets[0]))
    rings = turned(rings, _volumes.of_solids(points, rings, cell).reversed[cell])
    parts, firsts = numbered(rings)
    # A ring's direction is that in which it leaves its lowest corner for the lower neighbour.
    rows, lowest = np.arange(len(rings)), rings.argmin(axis=1)
    ways = np.sign(rings[rows, lowest - 1] - rings[rows, (lowest + 1) % rings.shape[1]])
    signs = ways * ways[firsts][parts]
    return Incidence(parts.reshape(-1, len(facets)), signs.reshape(-1, len(facets)), rings[firsts])
