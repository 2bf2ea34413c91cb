"""Differentiates the making of rows, and has the rule for a kernel that emits.

The forward step notes where the rows of each source row or pair start. In the program that is
differentiated, the values of a new row are added to scratch arrays at that place. The shadows of
those arrays are copies of the output's, taken before its old rows come back.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray
from typing_extensions import override

from relalg.gradients.launches import LaunchRule, refusal, silenced
from relalg.gradients.rules import Adjoint, Derivation, HostState, Rule, Target, Targets
from relalg.gradients.tables import OutputRows, rows_of
from relalg.joins.body import Output
from relalg.joins.emitting_kernels import EmitPlan, body_of, final_phase
from relalg.joins.outputs import next_rows
from relalg.primitives.workspace import Workspace
from relalg.runtime.steps import JoinStep, Launch, OnHost, Step
from relalg.staging import ir
from relalg.staging.analysis.effects import effects_of
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Column, Table, stored_as
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild
from relalg.staging.stage import Staged
from relalg.worklists.rounds import Rounds

Arrays = dict[Column, Sequence[NDArray[Any]]]  # the slots of some scratch arrays


@dataclass(eq=False)
class HostCode:
    """The code of a step that the host drives, as it does a join."""

    parts: Sequence[Staged]
    outputs: Sequence[tuple[str, Table]]
    run: Callable[[Sequence[Any]], None]


class NewRows(HostState):
    """What a step's last run made: which rows came from where, and for a join its list of pairs."""

    def __init__(self, derivation: Derivation, name: str, outputs: Sequence[Output]) -> None:
        self.name, self._step, self._derivation = f"the sources of {name}'s rows", name, derivation
        self.space, self._arrays = Workspace(derivation.context, f"adjoint of {name}"), Arrays()
        tables = (rows_of(derivation, output.table) for output in outputs)
        self._tables = [rows for rows in tables if isinstance(rows, OutputRows)]
        drafts = (
            next_rows(output, tuple(dict.fromkeys((*output.primary, *rows.columns))), number)
            for number, (output, rows) in enumerate(zip(outputs, self._tables, strict=True))
        )
        # The store finds a kernel's scratch arrays by their columns, so these must be their own.
        self.drafts = [x._replace(counts=dataclasses.replace(x.counts)) for x in drafts]
        self.aliases: dict[Target, Target] = {
            column: alias for draft in self.drafts for column, alias in draft.columns.items()
        }
        self.changes: Targets = frozenset([self, *self._tables, *self.aliases])
        self.count = 0  # of source rows or pairs, in the step whose adjoint runs

    @override
    def save(self) -> Callable[[], None]:
        arrays = self._arrays
        return lambda: setattr(self, "_arrays", arrays)

    @override
    def size(self) -> int:
        return sum(slot.nbytes for slots in self._arrays.values() for slot in slots)

    def note(self, starts: Sequence[NDArray[Any]], others: Arrays | None = None) -> None:
        counts = zip(self.drafts, starts, strict=True)
        self._arrays = {draft.counts: [each] for draft, each in counts} | (others or {})
        for rows in self._tables:
            rows.replaced()

    @ir_pass
    def as_sums(self, program: ir.Program) -> ir.Program:
        """A program that writes `drafts`, with each float of a new row added at its final place."""
        owners = {alias: draft for draft in self.drafts for alias in draft.columns.values()}
        unused = {x for draft in self.drafts for x in (draft.counts, draft.made)}

        def replace(_: ir.Node, node: ir.Node) -> Sequence[ir.Node]:
            if isinstance(node, ir.Prefetch) or getattr(node, "register", None) in unused:
                return []
            if not isinstance(node, ir.StoreField) or node.column not in (*owners, *unused):
                return [node]
            if node.column in unused or not stored_as(node.column.slots[node.slot]).is_float:
                return []
            if not owners[node.column].output.is_single:
                return [dataclasses.replace(node, reduction="add")]
            c, counts = Builder(), owners[node.column].counts
            item, value = (Expr(c, arg) for arg in node.args)
            with c.when((start := c.load(counts, item)) < c.load(counts, item + 1)):
                c.reduce(node.column, node.slot, "add", start, value)
            return c.body

        return eliminate_dead_code(rebuild(program, replace))

    def sources(self, found: Mapping[Any, Targets]) -> dict[Target, Targets]:
        """What each field of the outputs depends on, given that of the scratch arrays."""
        return {x: found.get(y, frozenset()) - {y} for x, y in self.aliases.items()}

    def renamed(self, useful: Targets) -> Targets:
        return frozenset(self.aliases.get(x, x) for x in useful)

    def seeding(self, useful: Targets) -> Step:
        """The step that fills the adjoint's scratch arrays. It needs the new rows."""
        shadow, storage = self._derivation.shadow, self._derivation.context.storage
        seeds = {
            shadow(alias): shadow(column)
            for draft in self.drafts
            for column, alias in draft.columns.items()
            if column in useful
        }
        self.space.expose(*seeds, *(draft.counts for draft in self.drafts))

        def run() -> None:
            for array, slots in self._arrays.items():
                self.space.write(array, *slots)
            self.count = len(self._arrays[self.drafts[0].counts][0]) - 1
            for rows in self._tables:
                rows.spend_shadows()
            for array, column in seeds.items():
                self.space.write(array, *(x.values().ravel() for x in storage.places(column)))

        return OnHost(f"take the adjoints of the rows of {self._step}", run)


class EmitRule(Rule):
    """A kernel that emits. Its adjoint is that of the same kernel, adding to arrays."""

    def __init__(self, derivation: Derivation, step: Launch) -> None:
        self._derivation, self._step, staged = derivation, step, step.stage()
        self.name = staged.program.name
        derivation.context.executor.check_alone(f"{self.name}, which emits rows,")
        if any(isinstance(x, Rounds) for x in staged.auxiliaries):
            raise refusal(f"{self.name}, which emits rows and uses a worklist,", staged.program)
        self._new, plain = self._lowered(staged)
        rule = LaunchRule(derivation, dataclasses.replace(step, stage=lambda: plain))
        self._rule, arrays = rule, frozenset(self._new.aliases.values())
        # That rule may have the kernel record what its searches find.
        accesses = tuple(x for x in rule.staged.effects.accesses if x.target not in arrays)
        effects = dataclasses.replace(staged.effects, accesses=accesses)
        self._staged = dataclasses.replace(rule.staged, effects=effects, marked=None)
        self.reads, self.changes = rule.reads, rule.changes - arrays | self._new.changes
        self.overwrites = rule.overwrites | {self._new, *self._new.aliases}
        self.sources = {x: y for x, y in rule.sources.items() if x not in arrays}
        self.sources |= self._new.sources(rule.sources)

    def _lowered(self, staged: Staged) -> tuple[NewRows, Staged]:
        new = NewRows(self._derivation, self.name, body_of(staged).outputs)
        program = new.as_sums(final_phase(staged.differentiable(), new.drafts))
        sums = (x for x in effects_of(program).scratch if x.target in new.aliases.values())
        accesses = (*staged.effects.accesses, *sums)
        effects = dataclasses.replace(staged.effects, accesses=accesses, resized=())
        return new, dataclasses.replace(staged, effects=effects, marked=lambda: program)

    @override
    def forward(self, *, again: bool) -> list[Step]:
        step, new, context = self._step, self._new, self._derivation.context
        staged = silenced(self._staged) if again else self._staged
        plan = self._derivation.once((self, staged), lambda: EmitPlan(context, staged, None))

        def run(numbers: Sequence[Any]) -> None:
            plan.renew(step.ids)
            plan.run(*numbers)
            new.note(plan.starts())

        code = HostCode([staged], [("emit", table) for table in staged.effects.resized], run)
        return [JoinStep(self.name, lambda: code, step.numbers, step.versions)]

    @override
    def adjoint(self, wanted: Targets, useful: Targets, fresh: Targets) -> Adjoint:
        found, new = self._rule.adjoint(wanted, self._new.renamed(useful), fresh), self._new
        first = [new.seeding(useful), *found.first]
        return Adjoint(found.steps, found.before, first, found.after | {new})
