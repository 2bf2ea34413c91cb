"""Which blocks of a table a stencil's path can reach from each block of a launch."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from relalg.backends.grid import stepped
from relalg.backends.memory import BLOCK, Reach, Selection, Slices
from relalg.staging.analysis.stencils import Affine, Follow, Path
from relalg.staging.errors import DataError, SchemaError, StagingError
from relalg.staging.ir.types import NO_ROW, Column, Inverse, Table
from relalg.storage.tables import ColumnData, TableData, slabs

_NOWHERE = 2**31 - 1


class Tables(Protocol):
    """What this module asks of `Storage`."""

    def rows(self, table: Table) -> TableData: ...
    def column(self, column: Column) -> ColumnData: ...
    def target(self, column: ColumnData, slot: int) -> TableData | None: ...
    def slices(self, inverse: Inverse) -> Slices | None: ...


def reach(storage: Tables, start: TableData, path: Path, rows: Selection) -> Reach | None:
    """For each block of `rows`, the range of blocks at the end of a path, or None if unknown."""
    if path and isinstance(path[0], Inverse):
        return _through_slices(storage, path[0], path[1:], rows)
    columns = [storage.column(step.column) for step in path if isinstance(step, Follow)]
    if any(isinstance(step, Inverse) for step in path) or not all(c.is_steady for c in columns):
        return None
    for column in columns:
        column.is_relied_on = True
    found = Reach(*np.empty((2, len(rows.blocks)), np.int32))
    lanes = np.arange(BLOCK, dtype=np.int32)
    for slab in slabs(len(rows.blocks)):
        blocks, table = rows.blocks[slab], start
        present = rows.masks[slab, None] >> lanes & 1
        positions = np.where(present, blocks[:, None] * BLOCK + lanes, NO_ROW)
        for i, step in enumerate(path):
            if isinstance(step, Follow):
                column = storage.column(step.column)
                view = column.places[step.slot].values()
                moved = view[np.divmod(positions, BLOCK)] if i else view[blocks]
                table = storage.target(column, step.slot) or table
            else:
                assert isinstance(step, Affine)
                if _may_overflow(table, step):
                    return None
                source, table = table, storage.rows(step.table)
                moved = _affine(source, step, table, positions)
            positions = np.where(positions < 0, NO_ROW, moved)
        lowest = positions.astype(np.uint32).min(axis=1)  # which ranks NO_ROW last
        found.first[slab] = np.where(lowest > _NOWHERE, _NOWHERE, lowest // BLOCK)
        found.stop[slab] = positions.max(axis=1) // BLOCK + 1
    return found


def check_dense(table: Table) -> None:
    if table.is_sparse:
        raise SchemaError(
            f"a map cannot follow offsets in the sparse grid {table}, since they may lead to cells "
            "that are no rows. Use activate or is_active in a kernel"
        )


def target_of(storage: Tables, source: TableData, step: Affine) -> TableData:
    """The grid that a step leads to, if the step is sure to be what the kernel computes."""
    target = storage.rows(step.table)
    for rows in source, target:
        check_dense(rows.table)
    if _may_overflow(source, step):
        raise StagingError(
            f"an index into {step.table} may overflow 32 bits, so its cell is known only when "
            "the kernel runs"
        )
    if source.count and not target.count:
        raise DataError(f"the kernel needs a cell of {step.table}, which has none")
    return target


def _may_overflow(source: TableData, step: Affine) -> bool:
    """Whether a kernel's arithmetic on an index may wrap at 32 bits, and so lead anywhere."""
    return any(
        abs(offset) + sum(abs(f) * n for f, n in zip(factors, source.shape, strict=True)) >= 2**31
        for factors, offset in zip(step.matrix, step.offset, strict=True)
    )


def _affine(source: TableData, step: Affine, target: TableData, positions: NDArray[Any]) -> Any:
    assert source.grid is not None
    assert target.grid is not None
    return target.grid.position_of_cell(
        stepped(step, source.grid.cell_at(np.maximum(positions, 0)))
    )


def _through_slices(storage: Tables, inverse: Inverse, rest: Path, rows: Selection) -> Reach | None:
    slices, source = storage.slices(inverse), storage.rows(inverse.table)
    if slices is None:
        return None
    starts = slices.starts()
    masks = source.masks.read().view(np.uint16)[: starts[-1]]
    inner = reach(storage, source, rest, Selection(np.arange(len(masks), dtype=np.int32), masks))
    if inner is None:
        return None
    empty = (np.diff(starts) == 0)[rows.blocks]
    first = np.minimum.reduceat(np.r_[inner.first, _NOWHERE], starts[:-1])[rows.blocks]
    stop = np.maximum.reduceat(np.r_[inner.stop, 0], starts[:-1])[rows.blocks]
    return Reach(np.where(empty, _NOWHERE, first), np.where(empty, 0, stop))
