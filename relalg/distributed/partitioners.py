"""Partitions a graph or a grid into parts of equal size, with a small cut."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from relalg.algebra import pairs
from relalg.distributed.ids import Ids, flattened
from relalg.staging.errors import DeviceError

_CLIQUE = 4  # keys of one row: more are joined only in a ring, and to the first
_NEARLY = 1.25


def links(keys: Sequence[Ids], count: int) -> Ids:
    """The pairs of rows that one referrer joins, each as `lower * count + higher`, once."""
    every = itertools.combinations(range(len(keys)), 2)
    found = []
    for i, j in (p for p in every if len(keys) <= _CLIQUE or p[0] == 0 or p[1] == p[0] + 1):
        low, high = np.minimum(keys[i], keys[j]), np.maximum(keys[i], keys[j])
        found.append(
            pairs.distinct((low.astype(np.int64) * count + high)[(low >= 0) & (low < high)])
        )
    return pairs.distinct(np.concatenate(found))


def cut_graph(joined: Ids, count: int, parts: int) -> Ids:
    """The part of each of `count` rows, by METIS, given their `links`."""
    try:
        import pymetis
    except ImportError:
        raise DeviceError(
            "partitioning a mesh needs pymetis. Install relalg's extra `mpi`, or give the "
            "partition with store.partition"
        ) from None
    low, high = np.divmod(joined, count)
    tails, heads = pairs.union((low, high), (high, low))
    starts = np.r_[0, np.cumsum(np.bincount(tails, minlength=count))]
    index = pymetis.zero_copy_dtype()
    graph = pymetis.CSRAdjacency(starts.astype(index, copy=False), heads.astype(index, copy=False))
    return np.asarray(pymetis.part_graph(parts, graph, recursive=False).vertex_part, np.int32)


@dataclass(frozen=True)
class GridPartition:
    """A grid, cut into `pieces` along each axis."""

    shape: tuple[int, ...]
    pieces: tuple[int, ...]

    @classmethod
    def of(
        cls, shape: tuple[int, ...], parts: int, earlier: Sequence[GridPartition] = ()
    ) -> GridPartition:
        """Choose the cheapest partition. An `earlier` grid's is preferred if it is nearly as good,
        so that the two line up."""
        best = min((cls(shape, pieces) for pieces in _factors(parts, len(shape))), key=cls._cost)
        alike = (cls(shape, other.pieces) for other in earlier if len(other.shape) == len(shape))
        return next((x for x in alike if x._cost() <= _NEARLY * best._cost()), best)

    def _cost(self) -> float:
        """The largest block with a layer round it. Short lines make poor vectors."""
        sizes = [-(-size // n) for size, n in zip(self.shape, self.pieces, strict=True)]
        volume = math.prod(sizes)
        faces = [
            min(n - 1, 2) * volume / max(m, 1) for m, n in zip(sizes, self.pieces, strict=True)
        ]
        return volume / 8 + sum(faces) + 0.5 * faces[-1]

    def ids(self, part: int) -> Ids:
        axes = [
            np.arange(-(-i * size // n), -(-(i + 1) * size // n))
            for i, size, n in zip(
                map(int, np.unravel_index(part, self.pieces)), self.shape, self.pieces, strict=True
            )
        ]
        return flattened(axes, self.shape)

    def owners(self, ids: Ids) -> Ids:
        if not len(ids):
            return ids
        index = zip(np.unravel_index(ids, self.shape), self.shape, self.pieces, strict=True)
        return np.asarray(
            np.ravel_multi_index([x * n // size for x, size, n in index], self.pieces)
        )


def _factors(number: int, count: int) -> Iterator[tuple[int, ...]]:
    if count == 1:
        yield (number,)
        return
    for first in range(number, 0, -1):
        if not number % first:
            yield from ((first, *rest) for rest in _factors(number // first, count - 1))
