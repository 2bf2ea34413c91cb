"""Views evenly spaced slots as one array, so that a large value is copied in one pass.

Slot by slot, each pass over records would touch a cache line for every element that it moves.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

_FEWEST = 8  # slots: NumPy is slow over fewer
_FEWEST_ROWS = 256
_SLAB_BYTES = 1 << 18
_Array = NDArray[Any]


def stacked(
    targets: Sequence[_Array], sources: Sequence[_Array]
) -> Iterator[tuple[_Array, _Array]]:
    """Pair two lists of arrays, one for each slot. Where many slots in a row are evenly spaced in
    both, they come as one pair, with a first axis that counts them."""
    pairs, first, at = list(zip(targets, sources, strict=True)), 0, 0
    pays = len(pairs) >= _FEWEST and targets[0].size >= _FEWEST_ROWS
    steps = zip(_steps(targets), _steps(sources), strict=True) if pays else ()
    for (ours, theirs), run in itertools.groupby(steps):
        start, at = max(at, first), at + len(list(run))
        if ours is not None and theirs is not None and (count := at + 1 - start) >= _FEWEST:
            yield from pairs[first:start]
            yield _stack(targets[start], ours, count), _stack(sources[start], theirs, count)
            first = at + 1
    yield from pairs[first:]


def copy_slots(targets: Sequence[_Array], sources: Sequence[_Array]) -> None:
    for target, source in stacked(targets, sources):
        copy_rows(target, source, target.ndim - targets[0].ndim)


def copy_rows(target: _Array, source: _Array, axis: int) -> None:
    """Copy rows, which start at this axis. NumPy follows the target's order, and so would pass over
    the source once for each plane, unless it gets only so much at a time as the cache holds."""
    length, slots = target.shape[axis], (slice(None),) * axis
    step = max(length * _SLAB_BYTES // max(target.nbytes, 1) if axis else length, 1)
    for first in range(0, length, step):
        part = (*slots, slice(first, first + step))
        target[part] = source[part]


def _steps(slots: Sequence[_Array]) -> list[int | None]:
    """The bytes from each slot to the next, where they are alike and views of one array."""
    forms = [(id(x.base), x.dtype, x.shape, x.strides) for x in slots]
    starts = [x.ctypes.data for x in slots]
    return [
        starts[i + 1] - starts[i] if forms[i] == forms[i + 1] and slot.base is not None else None
        for i, slot in enumerate(slots[:-1])
    ]


def _stack(first: _Array, step: int, count: int) -> _Array:
    return as_strided(first, (count, *first.shape), (step, *first.strides))
