"""A sparse grid's page table, on the host. `staging/ir/sparse.py` describes it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from relalg.staging.ir.sparse import BITS, SIZE, Geometry

Coordinates: TypeAlias = NDArray[np.int32]
"""Shaped (axes, count)."""


class PageTable(NamedTuple):
    """It never changes, so a step that fails half way leaves the old one whole."""

    geometry: Geometry
    entries: NDArray[np.int32]
    corners: Coordinates  # of each page
    levels: NDArray[np.int32]

    @classmethod
    def empty(cls, geometry: Geometry) -> PageTable:
        top, across = geometry.top, geometry.pages_across(geometry.top)
        corners = np.zeros((len(across), 1 + math.prod(across)), np.int32)
        corners[:, 1:] = np.indices(across).reshape(len(across), -1) << geometry.bits * (top + 1)
        levels = np.full(corners.shape[1], top, np.int32)
        return cls(geometry, np.zeros(SIZE * len(levels), np.int32), corners, levels)

    def entries_of(self, cells: Coordinates, level: int = 1) -> NDArray[np.int32]:
        """The entry that each cell has on a level. It is in page 0 if its own is absent."""
        geometry = self.geometry
        found = geometry.top_page(cells) << BITS | geometry.place(cells, geometry.top)
        for below in range(geometry.top - 1, level - 1, -1):
            found = self.entries[found] << BITS | geometry.place(cells, below)
        return np.asarray(found)

    def blocks_of(self, cells: Coordinates) -> NDArray[np.int32]:
        return self.entries.take(self.entries_of(cells))

    def neighbours(
        self, origins: Coordinates, steps: Iterable[Sequence[int]]
    ) -> Iterator[NDArray[np.int32]]:
        """For each step, the blocks that are so many blocks away, as if every axis wrapped."""
        geometry = self.geometry

        @functools.cache
        def share(axis: int, step: int) -> list[Any]:
            """What one coordinate adds to the entry on each level."""
            moved: list[Any] = [0] * len(origins)
            moved[axis] = (origins[axis] + step * geometry.side) % max(geometry.shape[axis], 1)
            top, *others = (geometry.place(moved, level) for level in range(geometry.top, 0, -1))
            return [(geometry.top_page(moved) - 1 << BITS) + top, *others]

        for step in steps:
            found: Any = 1
            for shares in zip(*map(share, range(len(step)), step), strict=True):
                found = self.entries.take(sum(shares, found << BITS))
            yield found

    def corners_of(self, entries: NDArray[Any]) -> Coordinates:
        """The first cell of the page or block to which each entry leads."""
        pages = entries >> BITS
        steps = np.array(self.geometry.digits(entries), np.int32)
        steps <<= self.geometry.bits * self.levels[pages]
        return np.asarray(self.corners.take(pages, 1) | steps)

    def leading(self, entries: NDArray[Any], numbers: NDArray[Any] | int) -> PageTable:
        """A table in which these entries lead to those pages or blocks."""
        changed = self.entries.copy()
        changed[entries] = numbers
        return self._replace(entries=changed)

    def with_pages(self, entries: NDArray[Any]) -> PageTable:
        """A table with a new page under each of these entries."""
        table = self.leading(entries, len(self.levels) + np.arange(len(entries)))
        return PageTable(
            self.geometry,
            np.concatenate([table.entries, np.zeros(SIZE * len(entries), np.int32)]),
            np.concatenate([self.corners, self.corners_of(entries)], axis=1),
            np.concatenate([self.levels, self.levels[entries >> BITS] - 1]),
        )

    def reaching(
        self,
        cells: Coordinates,
        grown: Callable[[PageTable, NDArray[Any]], PageTable] = with_pages,
    ) -> PageTable:
        """A table with all the pages that these cells need."""
        table = self
        for level in range(self.geometry.top, 1, -1):
            if len(entries := table.absent(cells, level)):
                table = grown(table, entries)
        return table

    def rebuilt(self, origins: Coordinates) -> PageTable:
        """A table of some of these blocks, numbered anew, with only the pages that are in use."""
        is_used = self.entries.reshape(-1, SIZE).any(axis=1) & (self.levels == 1)
        table = PageTable.empty(self.geometry).reaching(self.corners[:, is_used])
        return table.leading(table.entries_of(origins), 1 + np.arange(origins.shape[1]))

    def absent(self, cells: Coordinates, level: int) -> NDArray[np.intp]:
        """The distinct entries of a level that these cells need, and that lead nowhere."""
        is_wanted = np.zeros(len(self.entries), bool)
        is_wanted[self.entries_of(cells, level)] = True
        return np.flatnonzero(is_wanted & (self.entries == 0))
