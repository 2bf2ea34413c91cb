"""Sorted arrays of row ids, and boxes of cells."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from relalg.algebra.pairs import distinct
from relalg.staging.ir.types import NO_ROW

Ids: TypeAlias = NDArray[Any]
"""32 bits each wherever they are kept."""
NONE: Ids = np.zeros(0, np.int32)


def merged(parts: Iterable[Ids]) -> Ids:
    """The union of some arrays of ids, in ascending order."""
    return distinct(np.concatenate([NONE, *parts], dtype=np.int32, casting="same_kind"))


def find(ordered: Ids, ids: Ids) -> Ids:
    """Where each id is in an ascending array, or `NO_ROW`."""
    if not len(ordered):
        return np.full(ids.shape, NO_ROW, np.int32)
    first, span = int(ordered[0]), int(ordered[-1]) - int(ordered[0]) + 1
    if span + len(ordered) <= 16 * ids.size:
        table = np.full(span + 2, NO_ROW, np.int32)
        table[ordered - (first - 1)] = np.arange(len(ordered), dtype=np.int32)
        return table.take(ids - (first - 1), mode="clip")
    at = np.searchsorted(ordered, ids.astype(ordered.dtype, copy=False)).astype(np.int32)
    return np.where(ordered.take(at, mode="clip") == ids, at, np.int32(NO_ROW))


def flattened(axes: Sequence[Ids], shape: Sequence[int]) -> Ids:
    """The ids of the cells that have one of the given coordinates on each axis."""
    ids = np.zeros(1, np.int32)
    for along, size in zip(axes, shape, strict=True):
        ids = (ids[:, None] * size + along.astype(np.int32)).reshape(-1)
    return ids


def projections(ids: Ids, shape: Sequence[int]) -> list[NDArray[np.bool_]]:
    """For each axis, which coordinates occur among some cells."""
    found = [np.zeros(size, bool) for size in shape]
    for projection, along in zip(
        found, np.unravel_index(ids, shape) if len(ids) else (), strict=False
    ):
        projection[along] = True
    return found


@dataclass(frozen=True)
class Box:
    """Cells of a grid of the shape `whole`. On a periodic axis they may pass the end."""

    origin: tuple[int, ...]
    shape: tuple[int, ...]
    whole: tuple[int, ...]

    @classmethod
    def around(cls, occupied: Sequence[NDArray[np.bool_]], wraps: Sequence[bool]) -> Box:
        """The smallest box with these `projections`. It has a cell, if the grid has."""
        spans = [
            _span(projection, wraps=flag) for projection, flag in zip(occupied, wraps, strict=True)
        ]
        origin, shape = zip(*spans, strict=True)
        return cls(origin, shape, tuple(map(len, occupied)))

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def axes(self) -> list[Ids]:
        spans = zip(self.origin, self.shape, self.whole, strict=True)
        return [(first + np.arange(size)) % max(whole, 1) for first, size, whole in spans]

    def ids(self) -> Ids:
        """The ids of its cells in the box's own order, which ascends unless it passes an end."""
        return flattened(self.axes(), self.whole)

    def covers(self, occupied: Sequence[NDArray[np.bool_]]) -> bool:
        pairs = zip(occupied, self.axes(), strict=True)
        return all(projection[along].sum() == projection.sum() for projection, along in pairs)

    @property
    def wraps(self) -> bool:
        return any(a + n > whole for a, n, whole in zip(*vars(self).values(), strict=True))

    def find(self, ids: Ids) -> Ids:
        """Where each cell is in the box, or `NO_ROW`."""
        found, is_inside, rest, step = np.zeros(ids.shape, np.int32), ids >= 0, ids, 1
        for first, size, whole in reversed(
            [*zip(self.origin, self.shape, self.whole, strict=True)]
        ):
            rest, along = np.divmod(rest, max(whole, 1))
            along = along - first
            along[along < 0] += whole
            is_inside &= along < size
            found += np.minimum(along, size - 1).astype(np.int32) * step
            step *= size
        return np.where(is_inside, found, np.int32(NO_ROW))


def _span(projection: NDArray[np.bool_], *, wraps: bool) -> tuple[int, int]:
    taken, size = np.flatnonzero(projection), len(projection)
    if not len(taken):
        return 0, min(size, 1)
    gaps = np.diff(taken, prepend=taken[-1] - size)  # the first is the one across the end
    widest = int(gaps.argmax()) if wraps else 0
    return int(taken[widest]), size - int(gaps[widest]) + 1
