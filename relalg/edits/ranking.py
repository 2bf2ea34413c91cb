"""Sorts rows into the order of their ids, when an edit phase is flushed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.backends.cpu.runtime import routines
from relalg.backends.memory import zeros


class Ranked(NamedTuple):
    """One key of a view, with the order of the rows that it leads to."""

    values: NDArray[np.int32]  # by position, with `NO_ROW` in the holes
    capacity: int  # its target's
    positions: NDArray[np.int32]  # of the target's rows, by id


def by_keys(keys: Sequence[Ranked], count: int) -> NDArray[np.int32]:
    """Radix sort a view's `count` rows by the ids that their keys lead to, with the first key the
    most significant. Return their positions."""
    found = _stably(keys[-1], keys[-1].values, count)
    for key in reversed(keys[:-1]):
        found = found.take(_stably(key, key.values.take(found), count))
    return found


def _stably(key: Ranked, values: NDArray[np.int32], count: int) -> NDArray[np.int32]:
    """A counting sort: the indices of `values`, by the ids of the rows that they lead to."""
    cursors, order = routines.count([values], key.capacity), zeros(count, np.int32)
    counts = cursors[key.positions]
    assert counts.sum() == count  # or native code would write astray
    cursors[key.positions] = np.cumsum(counts, dtype=np.int32) - counts
    routines.distribute([values], cursors, 1, order)
    return order


def sorted_by(positions: NDArray[Any], keys: Sequence[NDArray[Any]]) -> NDArray[np.int32]:
    """Sort positions by integer keys. They are packed into one word if they fit, since sorting one
    array is many times faster than an indirect sort."""
    if not len(positions):
        return np.zeros(0, np.int32)
    lows = [*(int(key.min()) for key in keys), 0]
    parts = [*keys, positions]
    widths = [(int(part.max()) - low).bit_length() for part, low in zip(parts, lows, strict=True)]
    if sum(widths) > 63:
        return np.asarray(positions[np.lexsort(keys[::-1])], np.int32)
    words = np.zeros(len(positions), np.int64)
    for part, low, width in zip(parts, lows, widths, strict=True):
        words <<= width
        words += part
        words -= low
    words.sort()
    return words.astype(np.int32) & np.int32((1 << widths[-1]) - 1)
