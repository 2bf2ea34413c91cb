"""Records each index's last build, since the order of a join's floating-point sums depends on it.

The record belongs to the table and not to the index, under a key that is the same in every process.
So a checkpoint can hold it, and any index with that key continues from it. Nothing but the rounding
of sums depends on it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.storage.tables import TableData

_MOST_ORDERS = 16  # of a whole table; more of its subsets
_OVERHEAD = 64  # what a build costs beyond its ids, counted as ids
_LEAST_ROWS = 1 << 14


class Build(NamedTuple):
    """A tree's row ids as last sorted, and their wear then (see `trees`). A grid records
    only a wear: what its searches have lost since its table was in order (see `ordering`)."""

    leaves: NDArray[np.int32] = np.zeros(0, np.int32)
    wear: float = 0.0


_builds = weakref.WeakKeyDictionary[TableData, tuple[int, dict[str, Build]]]()


def builds_of(rows: TableData) -> dict[str, Build]:
    """Return the latest build for each key, oldest first.

    A tree's order lasts until rows come or go. A grid's wear outlasts that, or else a table that
    changes at every step would never be renumbered.
    """
    generation, builds = _builds.get(rows, (None, {}))
    if generation != rows.generation:
        restore(rows, {key: x for key, x in builds.items() if x.wear and not len(x.leaves)})
    return _builds[rows][1]


def restore(rows: TableData, builds: dict[str, Build]) -> None:
    _builds[rows] = rows.generation, builds


@contextlib.contextmanager
def unchanged(tables: Iterable[TableData]) -> Iterator[None]:
    """Forget the builds in a block, so that looking at an index changes no later sum."""
    before = {rows: dict(builds_of(rows)) for rows in tables}
    try:
        yield
    finally:
        for rows, builds in before.items():
            restore(rows, builds)


def record(rows: TableData, key: str, build: Build) -> None:
    """Record a build. When there are too many, the oldest are evicted, as likely to be
    out of use."""
    builds = builds_of(rows)
    builds.pop(key, None)
    builds[key] = build
    size = sum(len(each.leaves) + _OVERHEAD for each in builds.values())
    while size > _MOST_ORDERS * max(rows.count + _OVERHEAD, _LEAST_ROWS):
        size -= len(builds.pop(next(iter(builds))).leaves) + _OVERHEAD
