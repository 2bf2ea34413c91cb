"""The measures, centres and normals of cells and faces, always in double precision."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from relalg.domains._shapes import Ids

Reals: TypeAlias = NDArray[np.float64]


@dataclass(frozen=True)
class Geometry:
    """Of each cell, and of each facet as its own cell sees it."""

    volumes: Reals
    centers: Reals
    facet_vectors: Reals
    """Outward normals, as long as the facet is large."""
    facet_centers: Reals
    reversed: NDArray[np.bool_]
    """The cells whose corners are given in mirrored order."""


def of_polygons(points: Reals, sides: Ids, cell: Ids) -> Geometry:
    a, b = points[sides[:, 0]], points[sides[:, 1]]
    middle = _means(a, cell, np.ones(len(a)))
    a, b = a - middle[cell], b - middle[cell]
    fans = np.cross(a, b) / 2
    vectors = _sums(fans, cell)
    up = unit(vectors)[cell]
    centers = middle + _means((a + b) / 3, cell, dots(fans, up))
    # A side of a warped polygon leaves the mean plane, and must keep its whole length.
    outward = unit(np.cross(b - a, up)) * lengths(b - a)[:, None]
    is_flat = not np.ptp(points[:, 2]) if len(points) else True
    mirrored = (vectors[:, 2] < 0) & is_flat
    return Geometry(lengths(vectors), centers, outward, middle[cell] + (a + b) / 2, mirrored)


def of_solids(points: Reals, faces: Ids, cell: Ids) -> Geometry:
    """Each face is a fan about the mean of its corners, which gives a hex its trilinear volume."""
    real = faces >= 0
    ring = points[np.where(real, faces, faces[:, :1])]
    hub = (ring * real[:, :, None]).sum(axis=1) / real.sum(axis=1)[:, None]
    middle = _means(hub, cell, np.ones(len(hub)))
    a = ring - hub[:, None]
    b = np.roll(a, -1, axis=1)
    fans = np.cross(a, b) / 2
    vectors, height = fans.sum(axis=1), hub - middle[cell]
    areas, cones = dots(fans, unit(vectors)[:, None]), dots(fans, height[:, None]) / 3
    face_centers = hub + _ratio((areas[..., None] * (a + b)).sum(axis=1) / 3, areas.sum(axis=1))
    moments = (cones[..., None] * (3 * height[:, None] + a + b)).sum(axis=1) / 4
    volumes = _sums(cones.sum(axis=1)[:, None], cell)[:, 0]
    centers = middle + _ratio(_sums(moments, cell), volumes)
    outward = vectors * np.sign(volumes)[cell, None]
    return Geometry(np.abs(volumes), centers, outward, face_centers, volumes < 0)


def dots(a: Reals, b: Reals) -> Reals:
    products: Reals = np.einsum("...i,...i", a, b)
    return products


def lengths(vectors: Reals) -> Reals:
    return np.sqrt(dots(vectors, vectors))


def unit(vectors: Reals) -> Reals:
    return _ratio(vectors, lengths(vectors))


def _ratio(vectors: Reals, sizes: Reals) -> Reals:
    """Zero where the size is zero. The caller refuses such cells by name."""
    return vectors / np.where(sizes == 0, np.inf, sizes)[:, None]


def _sums(vectors: Reals, cell: Ids) -> Reals:
    return np.stack([np.bincount(cell, column) for column in vectors.T], axis=1, dtype=np.float64)


def _means(vectors: Reals, cell: Ids, weights: Reals) -> Reals:
    return _ratio(_sums(vectors * weights[:, None], cell), _sums(weights[:, None], cell)[:, 0])
