"""Numbers the edges and faces of cells, each once, and finds the sign that each has in a cell."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from relalg import DataError
from relalg.domains import _volumes
from relalg.domains._faces import turned
from relalg.domains._shapes import Ids, facets_of, numbered, shape_of

_Mask: TypeAlias = NDArray[np.bool_]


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
    parts, firsts = numbered(rings)
    counts = np.bincount(parts)
    if counts.max(initial=0) > 2:
        raise DataError(
            f"the face {sorted(rings[firsts[counts.argmax()]].tolist())} belongs to {counts.max()} "
            "cells, but a solid's face has only two sides. Remove the cells that overlap"
        )
    # A ring's direction is that in which it leaves its lowest corner for the lower neighbour.
    rows, lowest = np.arange(len(rings)), rings.argmin(axis=1)
    ways = np.sign(rings[rows, lowest - 1] - rings[rows, (lowest + 1) % rings.shape[1]])
    seconds = np.flatnonzero(firsts[parts] != rows)
    pairs = np.stack([firsts[parts[seconds]], seconds])
    solids = _volumes.of_solids(points, rings, cell)
    volumes = np.where(solids.reversed, -solids.volumes, solids.volumes)
    is_turned = _mirrored(volumes, cell[pairs], ways[pairs[0]] == ways[pairs[1]])[cell]
    ways = np.where(is_turned, -ways, ways)
    signs, width = ways * ways[firsts][parts], len(facets)
    outward = turned(rings[firsts], is_turned[firsts])
    return Incidence(parts.reshape(-1, width), signs.reshape(-1, width), outward)


def _mirrored(volumes: _volumes.Reals, pairs: Ids, differ: _Mask) -> _Mask:
    """The cells to turn, so that each pair of neighbours sees its face from opposite sides.

    A flat or folded cell's own volume does not tell, so each connected part is turned as a whole.
    """
    count, (a, b), is_negative = len(volumes), pairs, volumes < 0
    if np.array_equal(is_negative[a] != is_negative[b], differ):
        return is_negative
    from scipy.sparse import coo_array, csgraph

    # Node i is cell i as it is given, and node count + i is that cell turned.
    links = np.r_[a, a + count], np.r_[b + count * differ, b + count * ~differ]
    graph = coo_array((np.ones(2 * len(a)), links), shape=(2 * count, 2 * count))
    labels = csgraph.connected_components(graph, directed=False)[1]
    kept, flipped = labels[:count], labels[count:]
    if (kept == flipped).any():
        raise DataError(
            f"the solid that holds cell {np.argmax(kept == flipped)} cannot be oriented: a path "
            "through its cells comes back mirrored. Check the cells' corners"
        )
    # By width and not by volume, which adds up to zero in a mesh that wraps round.
    votes = np.bincount(labels, np.cbrt(np.r_[volumes, -volumes]))
    return np.where(votes[kept] == votes[flipped], flipped < kept, votes[flipped] > votes[kept])
