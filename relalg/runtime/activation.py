"""Activates the cells of sparse grids from the host."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from relalg.backends.grid import GridAddressing
from relalg.runtime.context import Context
from relalg.staging.errors import DataError, SchemaError
from relalg.staging.ir.types import Table
from relalg.storage.sparse import SparseRows


def sparse_rows(context: Context, table: Table, user: str) -> SparseRows:
    rows = context.storage.rows(table)
    if not isinstance(rows, SparseRows):
        raise SchemaError(
            f"{user} needs a sparse grid, and {rows.table} is none. Declare one as in "
            "`class Cells(Grid3, sparse=True)`"
        )
    return rows


def activate_cells(rows: SparseRows, coordinates: ArrayLike) -> None:
    """Coordinates outside the grid wrap on a periodic axis, and are refused on any other."""
    table, wanted = rows.table, f"integers shaped (n, {rows.table.axes})"
    try:
        given = np.asarray(coordinates)
    except ValueError as error:
        raise DataError(f"the coordinates of cells of {table} are {wanted}: {error}") from None
    if given.ndim == table.axes == 1:
        given = given[:, None]
    if given.shape in ((0,), (0, table.axes)):
        return
    if given.dtype.kind not in "iu" or given.shape[-1:] != (table.axes,):
        raise DataError(
            f"the coordinates of cells of {table} are {wanted}, not {given.dtype} {given.shape}"
        )
    cells = given.reshape(-1, table.axes).T.astype(given.dtype.kind + "8")
    for x, size, wraps in zip(cells, rows.extent, table.periodic, strict=True):
        if not (wraps and size) and (is_outside := (x < 0) | (x >= size)).any():
            cell = tuple(cells[:, is_outside.argmax()].tolist())
            raise DataError(f"{table} has the shape {rows.extent}, and so no cell {cell}")
    inside = GridAddressing(rows.extent, table.periodic, 1).inside(list(cells))
    rows.activate(np.array(inside, np.int32))
