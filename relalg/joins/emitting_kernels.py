"""Runs a kernel that emits: once to count each row's emits, and once more to act and to write them.

One program serves both phases, since separate ones might round differently.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from relalg.backends.cpu.flow import cost, leaves
from relalg.joins import rules
from relalg.joins.body import Output
from relalg.joins.emit import ManyRows, NextRows
from relalg.joins.outputs import OutputTable, commit
from relalg.joins.pairs import Phase
from relalg.primitives.workspace import Workspace
from relalg.runtime.context import Context
from relalg.runtime.executor import Ids, Runnable
from relalg.staging import ir
from relalg.staging.analysis.effects import effects_of, with_accesses
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.dialects import Emit, ReadBack, Write
from relalg.staging.ir.inlining import Inliner
from relalg.staging.ir.types import Scalar, Table
from relalg.staging.passes.expand import expand
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.promote import promote_own_fields
from relalg.staging.stage import Staged
from relalg.support.memo import Memo

_EFFECTS = ir.StoreField, ir.StoreFieldAt, ir.StoreGlobal, ir.Print
_WORTH_SKIPPING = 100  # operations: a row's two counts take about as long to gather


class KernelBody(Memo):
    """A kernel that emits, with a cache of the programs made from it."""

    def __init__(self, staged: Staged) -> None:
        super().__init__()
        self.name = staged.program.name
        self.parts = [dataclasses.replace(staged)]  # a copy, since `staged` itself holds this
        self.outputs = [Output(table, False, False, ()) for table in staged.effects.resized]

    def lowered(self, drafts: Sequence[NextRows]) -> Staged:
        """The kernel as devices run it. Its last parameter is the phase."""

        def lower() -> Staged:
            (staged,) = self.parts
            program = _phased(_holding_own_fields(staged.program), drafts)
            effects = with_accesses(effects_of(program), staged.effects.accesses)
            return dataclasses.replace(staged, program=program, effects=effects)

        return self.once(tuple(draft.made for draft in drafts), lower)


def body_of(staged: Staged) -> KernelBody:
    return staged.derive(KernelBody)


@ir_pass
def _holding_own_fields(program: ir.Program) -> ir.Program:
    """Keep the row's own fields in variables, so that it can read back what it has not stored."""
    stores = (x for x in ir.walk(program.body) if isinstance(x, ir.StoreField | ir.StoreFieldAt))
    written = {x.column for x in stores if x.args[0] is program.row and not x.reduction}
    return promote_own_fields(expand(program, lambda x: getattr(x, "column", None) in written))


class _Phased(Inliner):
    """Copies a kernel, with its emits lowered and its other effects left to the final phase."""

    def __init__(
        self,
        code: Builder,
        program: ir.Program,
        phase: Expr | None,
        outputs: Mapping[Table, ManyRows],
    ) -> None:
        super().__init__(code, {x: x for x in (program.row, *program.parameters)})
        self._phase, self._outputs = phase, outputs

    def node(self, node: ir.Node) -> bool:
        match node:
            case Emit(site=site):
                self._outputs[site.table].begin(site)
            case ReadBack(site=site):
                value = self._outputs[site.table].slot(site, node.column, node.slot).get()
                self.values[node] = value.to(node.type).node
            case Write(site=site):
                slot = self._outputs[site.table].slot(site, node.column, node.slot)
                slot.set(self.get(*node.args))
            case _ if isinstance(node, _EFFECTS) and self._phase is not None:
                with self.code.when(self._phase.eq(Phase.FINAL)):
                    super().node(node)
            case _:
                return super().node(node)
        return True


def _least_cost(block: ir.Block) -> int:
    """About what a row costs that takes no branch, and leaves as soon as it can."""
    total = 0
    for node in block:
        if isinstance(node, ir.Scope):
            total += _least_cost(node.blocks[0])
        elif not isinstance(node, ir.If):
            total += cost((node,))
        if leaves((node,)):
            break
    return total


@ir_pass
def _phased(program: ir.Program, drafts: Sequence[NextRows]) -> ir.Program:
    c = Builder()
    phase, row_id = c.parameter(name="phase"), c.compute(ir.RowId(Scalar.I32, args=(program.row,)))
    with c.scope() as end:
        only_emits = not any(isinstance(node, _EFFECTS) for node in ir.walk(program.body))
        if only_emits and _least_cost(program.body) > _WORTH_SKIPPING:
            with c.when(phase.eq(Phase.FINAL)):
                ends = ([c.load(x.counts, row_id + k) for k in (0, 1)] for x in drafts)
                c.leave_if(c.every([start.eq(stop) for start, stop in ends]), end)
        sites = rules.sites_of(program)
        outputs = {x.output.table: ManyRows(c, x, sites, phase, row_id) for x in drafts}
        _Phased(c, program, phase, outputs).block(program.body)
        for rows in outputs.values():
            rows.finish()
    built = c.program(program.name)
    parameters = program.parameters + built.parameters
    return dataclasses.replace(program, parameters=parameters, body=built.body)


@ir_pass
def final_phase(program: ir.Program, drafts: Sequence[NextRows]) -> ir.Program:
    """The kernel as it runs once its rows have been counted."""
    c, sites = Builder(), rules.sites_of(program)
    phase, row_id = c.value(Phase.FINAL), c.compute(ir.RowId(Scalar.I32, args=(program.row,)))
    outputs = {x.output.table: ManyRows(c, x, sites, phase, row_id) for x in drafts}
    _Phased(c, program, None, outputs).block(program.body)
    for rows in outputs.values():
        rows.finish()
    return dataclasses.replace(program, body=c.body)


class EmitPlan:
    """A `Runnable` for a kernel that emits. It replaces the rows of its outputs, as a join does."""

    epoch = -1

    def __init__(self, context: Context, staged: Staged, ids: Ids | None) -> None:
        self._context, self._table, self._ids = context, staged.program.table, ids
        self._body, self.guards = body_of(staged), staged.guards
        self._space = space = Workspace(context, self._body.name)
        self._outputs = [OutputTable(space, self._body, output) for output in self._body.outputs]
        self._bound: tuple[Staged, Runnable] | None = None

    def renew(self, ids: Ids | None) -> bool:
        self._ids = ids
        return True

    def prepare(self) -> Staged:
        """Make room for the counts, and give the kernel that fills them and the new rows."""
        self._context.storage.flush()
        (rows := self._context.storage.rows(self._table)).refresh()
        for output in self._outputs:
            output.prepare()
            output.begin(rows.count)
            draft = output.draft
            self._space.expose(draft.counts, draft.made, *draft.columns.values())
        return self._body.lowered([output.draft for output in self._outputs])

    def run(self, *numbers: Any) -> None:
        lowered = self.prepare()
        self._launch(lowered, *numbers, Phase.COUNT)
        for output in self._outputs:
            output.make_room()
        self._launch(lowered, *numbers, Phase.FINAL)
        commit(self._outputs)

    def starts(self) -> list[NDArray[Any]]:
        return [output.starts() for output in self._outputs]

    def _launch(self, lowered: Staged, *numbers: Any) -> None:
        if not (self._bound and self._bound[0] is lowered and self._bound[1].renew(self._ids)):
            self._bound = lowered, self._context.executor.plan(lowered, self._ids)
        self._bound[1].run(*numbers)
