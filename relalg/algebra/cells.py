"""Steps from cell to cell of grids, for arrays of ids."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from relalg.algebra import pairs
from relalg.algebra.pairs import Ids, Pairs
from relalg.algebra.spaces import Space
from relalg.staging.analysis.stencils import Affine
from relalg.staging.errors import DataError, SchemaError
from relalg.storage.tables import TableData


def moved(source: TableData, step: Affine, target: TableData, ids: Ids) -> Ids:
    """Where a step leads from each of these cells: clamped, or wrapped on a periodic axis."""
    if not len(ids):
        return ids
    index, found = np.unravel_index(ids, source.shape), np.zeros(len(ids), np.int64)
    axes = zip(step.matrix, step.offset, target.shape, target.table.periodic, strict=True)
    for factors, offset, size, wraps in axes:
        x = sum(k * i for k, i in zip(factors, index, strict=True) if k) + offset
        found = found * size + (x % size if wraps else np.clip(x, 0, size - 1))
    return found


def _step(grid: TableData, offset: Any) -> Affine:
    axes = range(len(grid.shape))
    try:
        given = [operator.index(x) for x in offset]
    except TypeError:
        given = []
    if len(given) != len(axes):
        raise DataError(f"an offset in {grid.table} is {len(axes)} whole numbers, not {offset!r}")
    near = tuple(  # the same cell by a shorter way, which cannot overflow
        x % max(size, 1) if wraps else min(max(x, -size), size)
        for x, size, wraps in zip(given, grid.shape, grid.table.periodic, strict=True)
    )
    return Affine(grid.table, tuple(tuple(int(i == j) for j in axes) for i in axes), near)


def shifted(grid: Space, offsets: Any, ids: Ids) -> Pairs:
    if not isinstance(grid, TableData) or not grid.table.periodic:
        raise SchemaError(f"offsets need a grid, and {grid.table} is none. Use a map of its keys")
    if not np.iterable(offsets):
        raise DataError(f"a stencil is a map or a list of offsets, not {offsets!r}")
    steps = [_step(grid, offset) for offset in offsets]
    pairs.check_count(len(steps) * len(ids))
    return pairs.union(*((ids, moved(grid, step, grid, ids)) for step in steps))
