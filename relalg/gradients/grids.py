"""The rule for a plain kernel over a dense grid, or most of one, whose adjoint should only gather.

Such a subset is run as the whole grid, under a test. Its fields are then saved by swaps too.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
from typing_extensions import override

from relalg.gradients.launches import LaunchRule
from relalg.gradients.rules import Adjoint, Derivation, Rule, Targets
from relalg.runtime import moves
from relalg.runtime.steps import Launch, Step, When
from relalg.staging import ir
from relalg.staging.analysis.sparse import sparse_grids
from relalg.staging.ir.types import Column, Scalar
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.stencil_gather import margins_of, within
from relalg.staging.passes.transfer_gather import gather_transfers
from relalg.staging.stage import Staged
from relalg.typed.kinds import kind_of
from relalg.typed.scalars import Bool

_Guard = Callable[[ir.Program], ir.Program]  # puts a program under a test of its cell


def rule_for(derivation: Derivation, step: Step) -> Rule | None:
    """There is none under MPI, where each rank sees only its own part of a subset."""
    context = derivation.context
    if not isinstance(step, Launch) or not context.executor.batches_launches:
        return None
    staged, subset = step.stage(), step.subset
    program, count = staged.program, context.storage.rows
    if not program.table.is_grid or program.is_sweep or sparse_grids(program):
        return None
    if staged.auxiliaries or staged.listing or staged.effects.resized:
        return None
    is_most = 2 * (subset or count(program.table)).count > count(program.table).count
    return GridRule(derivation, step) if is_most else None


class GridRule(LaunchRule):
    def __init__(self, derivation: Derivation, step: Launch) -> None:
        self._as_given = LaunchRule(derivation, step)
        if step.subset is not None:
            key = "whole", step.stage(), step.subset
            staged, has_box = derivation.once(key, lambda: _over_whole_grid(derivation, step))
            step = dataclasses.replace(step, stage=lambda: staged, subset=None, has_box=has_box)
        super().__init__(derivation, step)

    @override
    def redirected(self, instead: Mapping[Column, Column], *, again: bool) -> list[Step]:
        """The order of a sum follows the rows, so only a kernel with none may have other rows."""
        if instead:
            return super().redirected(instead, again=again)
        return self._as_given.forward(again=again)

    @override
    def adjoint(self, wanted: Targets, useful: Targets, fresh: Targets) -> Adjoint:
        found, steps = super().adjoint(wanted, useful, fresh), list[Step]()
        for step in found.steps:
            is_ours = isinstance(step, Launch) and step.stage().program.table is self.program.table
            steps += _with_gathers(step) if isinstance(step, Launch) and is_ours else [step]
        return dataclasses.replace(found, steps=steps)


def _over_whole_grid(derivation: Derivation, step: Launch) -> tuple[Staged, bool]:
    guard, has_box = derivation.once(("guard", step.subset), lambda: _guard(derivation, step))
    staged = step.stage()
    code = moves.library_code(guard(staged.program))
    return dataclasses.replace(code, marked=lambda: guard(staged.differentiable())), has_box


def _guard(derivation: Derivation, step: Launch) -> tuple[_Guard, bool]:
    """A subset's test, and whether that is for a box, whose margins are then part of the code."""
    table, ids = step.stage().program.table, step.ids if derivation.knows_subsets else None
    grid = derivation.context.storage.rows(table).grid
    if grid and ids is not None and (margins := margins_of(grid.shape, ids)) is not None:
        return lambda program: within(program, margins), True
    marks = Column(f"a subset of {table}", table, (Scalar.BOOL,), kind_of(Bool))
    mark = moves.fill(marks, [np.array(True)])
    mark.subset, mark.versions = step.subset, step.versions
    derivation.preparations += moves.clear(marks), mark

    @ir_pass
    def where_marked(program: ir.Program) -> ir.Program:
        test = ir.LoadField(Scalar.BOOL, marks, 0, args=(program.row,))
        branch = ir.If(args=(test,), blocks=(program.body, ()))
        return dataclasses.replace(program, body=(test, branch))

    return where_marked, False


def _with_gathers(step: Launch) -> list[Step]:
    """A launch, with what it sends to other grids taken by launches over those."""

    def like(staged: Staged) -> Launch:
        return dataclasses.replace(step, stage=lambda: staged)

    transfers, rest = step.stage().derive(_transfers)
    made: list[Step] = [
        each
        for gather, when, walls in transfers
        for each in (like(gather), dataclasses.replace(when, body=[like(walls)]))
    ]
    return [*made, like(rest)] if rest.program.body else made


def _transfers(staged: Staged) -> tuple[list[tuple[Staged, When, Staged]], Staged]:
    transfers, rest = gather_transfers(staged.program)
    code = moves.library_code
    found = [(code(x.gather), When(moves.launch(x.test), x.flag), code(x.walls)) for x in transfers]
    return found, code(rest) if found else staged
