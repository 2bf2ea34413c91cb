"""The rule for a kernel, a scalar step, a copy, a fill or a load."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from typing_extensions import override

from relalg.gradients.rounds import held
from relalg.gradients.rules import Adjoint, Data, Derivation, Rule, Targets, has_floats
from relalg.gradients.searches import Searches, inputs_of
from relalg.gradients.tables import order_of
from relalg.runtime import moves
from relalg.runtime.steps import Launch, OnHost, Step, Swap
from relalg.spatial.cell_search import Search
from relalg.spatial.tree_data import TreeData
from relalg.staging import ir
from relalg.staging.derivatives.flows import Flows, flows_of
from relalg.staging.derivatives.launches import Pass, adjoint_of
from relalg.staging.errors import StagingError
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Column, Register, Scalar, stored_as
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild
from relalg.staging.passes.stencil_gather import scatters_on_its_grid, sent_and_changed
from relalg.staging.source import NOWHERE, here
from relalg.staging.stage import Staged

_MOST_VARIABLES = 64
_NEVER = Register.zeros("a print that is made again", Scalar.BOOL)


class LaunchRule(Rule):
    """A launch whose rows are independent, and which changes only fields and globals."""

    has_fixed_rows = True  # else they are only known when it runs

    def __init__(self, derivation: Derivation, step: Launch) -> None:
        staged, self._is_whole = step.stage(), self.has_fixed_rows and step.subset is None
        self.searches = searches = derivation.once(
            ("searches", staged, self.has_fixed_rows),
            lambda: Searches(staged, records=self.has_fixed_rows and not staged.program.is_sweep),
        )
        if searches.recording is not staged:
            step = dataclasses.replace(step, stage=lambda: searches.recording)
        self.derivation, self.step, self.staged = derivation, step, searches.recording
        self.name, self.program = staged.program.name, searches.program
        accesses = self.staged.effects.accesses
        derivation.meet(access.target for access in accesses)
        self.reads = held(derivation, (a.target for a in accesses if not a.changes))
        self.changes = held(derivation, (a.target for a in accesses if a.changes))
        indexed = (x.tables[0] for x in staged.auxiliaries if isinstance(x, Search | TreeData))
        orders = {order_of(derivation, table) for table in indexed}  # of each row's sums
        self.reads, self.changes = self.reads | orders, self.changes | orders
        flows = derivation.once(("flows", self.program), self.find_flows)
        self.overwrites = frozenset(
            x for x in flows.overwritten if self._is_whole or not isinstance(x, Column)
        ).union(searches.written.values())
        self.sources = {
            x: flows.sources.get(x, frozenset()) | ({x} - self.overwrites)
            for x in (access.target for access in accesses if access.changes)
            if has_floats(x)
        }

    def find_flows(self) -> Flows:
        return flows_of(self.program)

    @override
    def forward(self, *, again: bool) -> list[Step]:
        return self.redirected({}, again=again)

    @override
    def can_redirect(self, column: Column) -> bool:
        staged = self.staged
        # How a reduction is rounded may depend on the rest of the program.
        is_plain = not (staged.auxiliaries or any(a.reduces for a in staged.effects.accesses))
        if not is_plain or not self._is_whole or staged.program.is_sweep:
            return False
        key = "is own", staged, column
        return self.derivation.once(key, lambda: _is_own(staged.program, column))

    @override
    def redirected(self, instead: Mapping[Column, Column], *, again: bool) -> list[Step]:
        is_silenced = again and self.staged.derive(_prints)
        if not (instead or is_silenced):
            return [self.step]

        def made() -> Staged:
            program = _silenced(self.staged.program) if is_silenced else self.staged.program
            if instead:
                return moves.library_code(
                    _in_variables(program, {x: (x, y) for x, y in instead.items()})
                )
            return dataclasses.replace(self.staged, program=program, marked=None)

        staged = self.derivation.once((self.staged, is_silenced, *instead.items()), made)
        return [dataclasses.replace(self.step, stage=lambda: staged)]

    @override
    def subset_for(self, column: Column) -> Launch | None:
        accesses = (a for a in self.staged.effects.accesses if a.target is column)
        is_own = column not in self.overwrites and all(a.own for a in accesses)
        return self.step if self.step.subset and is_own else None

    @override
    def adjoint(self, wanted: Targets, useful: Targets, fresh: Targets) -> Adjoint:
        subset, table = self.step.subset, self.program.table
        is_most = not subset or 2 * subset.count > self.derivation.context.storage.rows(table).count
        is_most &= self.has_fixed_rows and not self.staged.auxiliaries
        key = "adjoint", self.program, self._is_whole, is_most, wanted, useful, fresh
        steps, reads = self.derivation.once(
            key, lambda: self.adjoint_steps(wanted, useful, fresh, is_most=is_most)
        )
        made = [self.on_its_rows(x) if isinstance(x, Staged) else x for x in steps]
        used = (y for x in steps if isinstance(x, Staged) for y in x.auxiliaries)
        reads = held(self.derivation, (*reads, *(access.target for access in inputs_of(used))))
        found = self.searches
        winners = {x: y for rank, x in found.written.items() if (y := found.held[rank]) in reads}
        first = [Swap(*pair) for pair in winners.items()]
        return Adjoint(made, reads.difference(winners.values()), first, frozenset(winners))

    def on_its_rows(self, code: Staged) -> Step:
        """Launch some code on the step's rows, with its numbers."""
        return dataclasses.replace(self.step, stage=lambda: code, notice=None, may_fuse=True)

    def adjoint_steps(
        self, wanted: Targets, useful: Targets, fresh: Targets, *, is_most: bool
    ) -> tuple[list[Step | Staged], Targets]:
        """The adjoint's steps, for any launch of this program, and what they read.

        Bare code is for `on_its_rows`.
        """
        derivation, is_whole = self.derivation, self._is_whole
        varied, seeded = (
            [x for x in derivation.ordered(group) if isinstance(x, Data)]
            for group in (wanted, useful)
        )
        shadows = {x: derivation.shadow(x) for x in varied + seeded}
        found = adjoint_of(self.program, shadows, varied, seeded)
        if len(found.passes) != 1:
            passes = map(self._code, found.passes)
            return [*derivation.zeros(fresh), *passes], frozenset(found.reads)
        program, moved = found.passes[0].program, dict[Column, tuple[Column | None, Column]]()
        for target in varied if is_whole else ():
            shadow = shadows[target]
            if target in fresh and isinstance(shadow, Column) and _is_own(program, shadow):
                moved[shadow], fresh = (None, shadow), fresh - {target}
        before, after = derivation.zeros(fresh), list[Step]()
        # A stencil's scatter can become a gather only if what it sends is not overwritten.
        for shadow in (
            sent_and_changed(program) if is_most and scatters_on_its_grid(program) else ()
        ):
            if shadow not in moved and _is_own(program, shadow):
                spare = derivation.spare(shadow)
                moved[shadow] = (shadow, spare) if is_whole else (spare, shadow)
                after += [Swap(shadow, spare)] if is_whole else []
                before += [] if is_whole else [moves.copy(f"copy {shadow}", (shadow, spare))]
        program = _in_variables(program, moved) if moved else program
        main = self._code(found.passes[0]._replace(program=program))
        return [*before, main, *after], frozenset(found.reads)

    def _code(self, part: Pass) -> Launch | Staged:
        return moves.launch(part.program) if part.over else self.searches.code(part.program)


class KeyLoadRule(LaunchRule):
    """A load or a copy of a field with keys, which the host makes. It may have floats too."""

    def __init__(self, derivation: Derivation, step: OnHost) -> None:
        assert step.target is not None
        self._on_host, target, source = step, step.target, step.source
        like = moves.copy(step.name, (source, target)) if source else moves.clear(target)
        super().__init__(derivation, like)

    @override
    def forward(self, *, again: bool) -> list[Step]:
        return [self._on_host]


def refusal(what: str, program: ir.Program | None = None) -> StagingError:
    """The error for a step that has no rule."""
    positions = (node.position for node in ir.walk(program.body if program else ()))
    where = next((x for x in positions if x != NOWHERE), here())
    return StagingError(
        f"{what} cannot be differentiated\n{where.quote()}\n"
        "Run it before the gradient, or do its work in a plain kernel"
    )


def silenced(staged: Staged) -> Staged:
    """The same code, for a step that runs again."""
    return staged.derive(_silent) if staged.derive(_prints) else staged


def _silent(staged: Staged) -> Staged:
    return dataclasses.replace(staged, program=_silenced(staged.program), marked=None)


def _prints(staged: Staged) -> bool:
    return any(isinstance(node, ir.Print) for node in ir.walk(staged.program.body))


@ir_pass
def _silenced(program: ir.Program) -> ir.Program:
    """With each print under a test that never holds. To drop it could change how the program is
    divided among threads, and which products are rounded."""

    def replace(original: ir.Node, node: ir.Node) -> list[ir.Node]:
        if not isinstance(node, ir.Print):
            return [node]
        never = ir.LoadGlobal(Scalar.BOOL, _NEVER, 0)
        return [never, ir.If(args=(never,), blocks=((node,), ()))]

    return rebuild(program, replace)


def _is_own(program: ir.Program, target: Data) -> bool:
    """Whether a target is a field that the program touches only at fixed slots of its own row."""
    if not isinstance(target, Column) or target.table is not program.table:
        return False
    return len(target.slots) <= _MOST_VARIABLES and all(
        isinstance(x, ir.LoadField | ir.StoreField) and x.args[0] is program.row
        for x in ir.walk(program.body)
        if getattr(x, "column", None) is target
    )


@ir_pass
def _in_variables(
    program: ir.Program, moved: Mapping[Column, tuple[Column | None, Column]]
) -> ir.Program:
    """Keep some fields of the own row in variables. Each is loaded from the first of its pair, or
    starts as zero, and at the end is stored in the second."""
    held = {
        (column, slot): ir.Variable(stored_as(kind))
        for column in moved
        for slot, kind in enumerate(column.slots)
    }

    def replace(original: ir.Node, node: ir.Node) -> list[ir.Node]:
        if not isinstance(node, ir.LoadField | ir.StoreField) or node.column not in moved:
            return [node]
        variable = held[node.column, node.slot]
        old = ir.Read(variable.type, variable)
        if isinstance(node, ir.LoadField):
            return [old]
        if node.reduction is None:
            return [ir.Assign(variable, args=node.args[1:])]
        new = ir.Op(variable.type, node.reduction, args=(old, node.args[1]))
        return [old, new, ir.Assign(variable, args=(new,))]

    c = Builder()
    row = Expr(c, program.row)
    for (column, slot), x in held.items():
        source = moved[column][0]
        c.assign(x, c.load(source, row, slot).node if source else c.const(0, x.type))
    for node in rebuild(program, replace).body:
        c.emit(node)
    for (column, slot), x in held.items():
        c.store(moved[column][1], row, Expr(c, c.read(x)), first=slot)
    return eliminate_dead_code(dataclasses.replace(program, body=c.body))
