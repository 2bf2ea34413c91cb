"""Launches a kernel that activates cells of sparse grids."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from relalg.runtime.activation import sparse_rows
from relalg.runtime.auxiliaries import AuxiliaryPlan
from relalg.runtime.context import Context
from relalg.runtime.executor import Ids, Runnable
from relalg.runtime.launch import Plan
from relalg.spatial import deposit_order
from relalg.staging import ir
from relalg.staging.analysis.effects import effects_of
from relalg.staging.errors import DataError
from relalg.staging.ir.types import Column, Scalar, Table
from relalg.staging.passes.activation import (
    activated_grids,
    executor,
    first_activation,
    inspector,
    noting_cells,
)
from relalg.staging.stage import Staged
from relalg.typed.generic import specialised
from relalg.typed.kinds import kind_of
from relalg.typed.scalars import Int32
from relalg.typed.vectors import Vec


def _with_program(staged: Staged, program: ir.Program) -> Staged:
    return dataclasses.replace(staged, program=program, effects=effects_of(program))


def _split(staged: Staged, is_gpu: bool) -> list[Staged]:
    """The inspector and the executor of a kernel that activates cells."""
    program = staged.program
    # The order of a sum in these loops, and a GPU's rounding, depend on the code around them.
    has_sums = any(isinstance(node, ir.ForEach | ir.Spread) for node in ir.walk(program.body))
    parts = inspector(program), executor(program, marks=has_sums or is_gpu)
    return [_with_program(staged, part) for part in parts]


class _Noting(NamedTuple):
    """An inspector that also notes a cell of a grid for each row, in a hidden field."""

    inspector: Staged
    grid: Table
    cells: Column


def _noting(staged: Staged) -> _Noting | None:
    if (first := first_activation(staged.program.body)) is None:
        return None
    grid = ir.table_of(first.args[0])
    kind = kind_of(specialised(Vec, grid.axes, Int32))
    cells = Column(f"cells of {grid}", staged.program.table, (Scalar.I32,) * grid.axes, kind)
    return _Noting(_with_program(staged, noting_cells(staged.program, cells)), grid, cells)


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
        is_whole = self._ids is None and not self._executor.is_frontier
        may_follow = is_whole and deposit_order.may_follow(self._context, self._executor)
        noting = self._inspector.derive(_noting) if may_follow else None
        is_ready = False
        while not is_ready:  # once more for each level of pages that was absent
            for rows in grids:
                rows.clear_marks()
            self._run(noting.inspector if noting else self._inspector, numbers)
            is_ready = all([rows.allocate_marked() for rows in grids])  # noqa: C419
        if noting:
            geometry = grids[self._tables.index(noting.grid)].geometry
            deposit_order.follow(self._context.storage, noting.cells, geometry)
        try:
            self._run(self._executor, numbers)
        except DataError:  # which leaves the fields as they were
            grids = []
            raise
        finally:  # an inactive cell must hold zeros, even after a launch that failed
            for rows in grids:
                rows.activate_marked()
