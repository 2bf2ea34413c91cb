"""Applies affine steps, such as offsets, to arrays of grid cells' ids."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from relalg.algebra import pairs
from relalg.algebra.pairs import Ids, Pairs
from relalg.algebra.spaces import Space
from relalg.backends.grid import stepped
from relalg.staging.analysis.stencils import Affine
from relalg.staging.errors import DataError, SchemaError
from relalg.storage.reach import check_dense
from relalg.storage.tables import TableData


def moved(source: TableData, step: Affine, target: TableData, ids: Ids) -> Ids:
    """Where a step leads from each of these cells: clamped, or wrapped on a periodic axis."""
    if not len(ids):
        return ids
    assert source.grid is not None
    assert target.grid is not None
    found = target.grid.id_of_cell(stepped(step, source.grid.cell_with_id(ids)))
    return np.full(len(ids), found, np.int64)  # a constant step gives only one id


def _step(grid: TableData, offset: Any) -> Affine:
    axes = range(len(grid.shape))
    try:
        given = [operator.index(x) for x in offset]
    except TypeError:
        given = []
    if len(given) != len(axes):
        wanted = f"{len(axes)} whole numbers" if len(axes) > 1 else "a tuple such as (1,)"
        raise DataError(f"an offset in {grid.table} is {wanted}, not {offset!r}")
    assert grid.grid is not None
    near = grid.grid.shortest(given)
    return Affine(grid.table, tuple(tuple(int(i == j) for j in axes) for i in axes), near)


def shifted(grid: Space, offsets: Any, ids: Ids) -> Pairs:
    """Pair each of these cells with the cell at each offset."""
    if isinstance(grid, TableData):
        check_dense(grid.table)
    if not isinstance(grid, TableData) or not grid.grid:
        raise SchemaError(f"offsets need a grid, and {grid.table} is none. Use a map of its keys")
    if not np.iterable(offsets):
        raise DataError(f"a stencil is a map or a list of offsets, not {offsets!r}")
    steps = [_step(grid, offset) for offset in offsets]
    pairs.check_count(len(steps) * len(ids))
    return pairs.union(*((ids, moved(grid, step, grid, ids)) for step in steps))
