"""Sets of pairs of integers, as two arrays sorted by the first and then by the second."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from relalg.staging.errors import DataError

Ids: TypeAlias = NDArray[np.int64]
Pairs: TypeAlias = tuple[Ids, Ids]

MAX_ID = 2**63 - 1
MAX_PAIRS = 2**31  # 32 GB, and more rows than a table holds


def check_count(count: float) -> None:
    if count > MAX_PAIRS:
        raise DataError(
            f"this needs {count:,.0f} pairs, and the limit is {MAX_PAIRS:,}. Narrow the sets or "
            "maps first, with where() or intersect_domain()"
        )


def _firsts(ordered: Ids) -> NDArray[np.bool_]:
    first = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=first[1:])
    return first


def distinct(ids: Ids) -> Ids:
    """Sort, and drop repeats. That beats the hash table of `np.unique` several times over."""
    if (ids[1:] < ids[:-1]).any():
        ids = np.sort(ids)
    return ids[_firsts(ids)]


def among(ids: Ids, ordered: Ids) -> NDArray[np.bool_]:
    """Which of `ids` occur in an ascending array."""
    if not len(ordered) or not len(ids):
        return np.zeros(len(ids), bool)
    size = int(max(ids.max(), ordered[-1])) + 1
    if size <= 16 * (len(ids) + len(ordered)):
        mask = np.zeros(size, bool)
        mask[ordered] = True
        return mask[ids]
    return np.asarray(ordered.take(np.searchsorted(ordered, ids), mode="clip") == ids)


def codes(left: Ids, right: Ids) -> Ids:
    """One number for each pair, in the pairs' order."""
    if (int(left.max(initial=0)) + 1) * (int(right.max(initial=0)) + 1) > MAX_ID:
        left, right = (np.searchsorted(distinct(ids), ids) for ids in (left, right))
    return np.asarray(left * (right.max(initial=0) + 1) + right)


def normal(left: NDArray[Any], right: NDArray[Any]) -> Pairs:
    """Sort, and drop repeats."""
    left, right = left.astype(np.int64, copy=False), right.astype(np.int64, copy=False)
    width = int(right.max(initial=0)) + 1
    if (int(left.max(initial=0)) + 1) * width <= MAX_ID:
        return np.divmod(distinct(left * width + right), width)
    kept = np.unique(codes(left, right), return_index=True)[1]
    return left[kept], right[kept]


def union(*parts: Pairs) -> Pairs:
    empty = np.zeros(0, np.int64)
    return normal(*(np.concatenate([empty, *(part[i] for part in parts)]) for i in (0, 1)))


def shared(a: Pairs, b: Pairs) -> NDArray[np.bool_]:
    """Which pairs of `a` are in `b`."""
    both = codes(np.concatenate([a[0], b[0]]), np.concatenate([a[1], b[1]]))
    return among(both[: len(a[0])], both[len(a[0]) :])


def matches(ids: Ids, ordered: Ids) -> Pairs:
    """Every (i, j) with `ids[i] == ordered[j]`, where `ordered` ascends."""
    size = int(max(ids.max(initial=0), ordered[-1:].max(initial=0))) + 1
    if size + len(ordered) <= 32 * len(ids):  # a table spares two searches in a random order
        each = np.bincount(ordered, minlength=size)
        starts, counts = (np.cumsum(each) - each)[ids], each[ids]
    else:
        starts = np.searchsorted(ordered, ids)
        counts = np.searchsorted(ordered, ids, "right") - starts
    check_count(int(counts.sum()))
    i = np.repeat(np.arange(len(ids)), counts)
    return i, np.arange(len(i)) + (starts - np.cumsum(counts) + counts)[i]


def compose(a: Pairs, b: Pairs) -> Pairs:
    i, j = matches(a[1], b[0])
    return normal(a[0][i], b[1][j])


def image(ids: Ids, held: Pairs) -> Ids:
    """The seconds of the pairs whose first is one of `ids`. A few ids take little time."""
    return distinct(held[1][matches(ids, held[0])[1]])


def closure(ids: Ids, step: Callable[[Ids], Ids], steps: int, bound: int) -> Ids:
    """The ids, all below `bound`, that up to `steps` steps reach."""
    if bound > MAX_PAIRS:  # of pairs of rows, and too many for a mask
        for _ in range(steps):
            before, ids = ids, distinct(np.concatenate([ids, step(ids)]))
            if len(ids) == len(before):
                break
        return ids
    seen = np.zeros(bound, bool)
    seen[ids] = True
    for _ in range(steps):
        ids = step(ids)
        ids = ids[~seen[ids]]
        if not len(ids):
            break
        seen[ids] = True
    return np.flatnonzero(seen)


def every(first: int, second: int) -> Pairs:
    """Every (i, j) below these two bounds."""
    check_count(first * second)
    return np.divmod(np.arange(first * second), max(second, 1))
