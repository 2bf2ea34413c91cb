"""Activates the cells of sparse grids: from the host, and round a launch that reduces into them."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from relalg.backends.grid import GridAddressing
from relalg.runtime.auxiliaries import AuxiliaryPlan
from relalg.runtime.context import Context
from relalg.runtime.executor import Ids, Runnable
from relalg.runtime.launch import Plan
from relalg.staging import ir
from relalg.staging.analysis.effects import effects_of
from relalg.staging.errors import DataError, SchemaError
from relalg.staging.ir.types import Table
from relalg.staging.passes.activation import activated_grids, executor, inspector
from relalg.staging.stage import Staged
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


def _split(staged: Staged, is_gpu: bool) -> list[Staged]:
    """The inspector and the executor of a kernel that activates cells."""
    program = staged.program
    # The order of a sum in these loops, and a GPU's rounding, depend on the code around them.
    has_sums = any(isinstance(node, ir.ForEach | ir.Spread) for node in ir.walk(program.body))
    parts = inspector(program), executor(program, marks=has_sums or is_gpu)
    return [dataclasses.replace(staged, program=x, effects=effects_of(x)) for x in parts]


class ActivatingPlan:
    """A `Runnable` that finds the cells, allocates their blocks, and only then runs its kernel."""

    epoch = -1

    def __init__(self, context: Context, staged: Staged, ids: Ids | None) -> None:
        self._context, self._ids, self.guards = context, ids, staged.guards
        self._tables = activated_grids(staged.program)
        self._inspector, self._executor = staged.derive(_split, context.device.has_own_memory)
        self._plans: dict[Staged, Runnable] = {}

    def renew(self, ids: Ids | None) -> bool:
        self._ids = ids
        return True

    def _run(self, part: Staged, numbers: tuple[Any, ...]) -> None:
        if part not in self._plans or not self._plans[part].renew(self._ids):
            kind = AuxiliaryPlan if part.auxiliaries else Plan
            self._plans[part] = kind(self._context, part, self._ids)
        self._plans[part].run(*numbers)
        self._context.device.check()

    def run(self, *numbers: Any) -> None:
        grids = [sparse_rows(self._context, table, "activate") for table in self._tables]
        is_ready = False
        while not is_ready:  # once more for each level of pages that was absent
            for rows in grids:
                rows.clear_marks()
            self._run(self._inspector, numbers)
            is_ready = all([rows.allocate_marked() for rows in grids])  # noqa: C419
        try:
            self._run(self._executor, numbers)
        except DataError:  # which leaves the fields as they were
            grids = []
            raise
        finally:  # an inactive cell must hold zeros, even after a launch that failed
            for rows in grids:
                rows.activate_marked()
