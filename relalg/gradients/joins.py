"""The rule for a join. Its pairs are constants of the run.

If the join only reduces, its adjoint is a join on the same indexes. If it lists its pairs, the list
is saved, and the adjoint goes through it with no search. The adjoint of an argmin's block is that
of the program which runs it for each winner.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import override

from relalg.gradients.emits import HostCode, NewRows
from relalg.gradients.launches import silenced
from relalg.gradients.rules import Adjoint, Data, Derivation, Rule, Target, Targets, has_floats
from relalg.gradients.tables import order_of, rows_of
from relalg.graphs.bindings import unfrozen
from relalg.joins import argmin, programs
from relalg.joins.join import StagedJoin
from relalg.joins.pairs import Phase
from relalg.primitives import sorting
from relalg.primitives.workspace import Workspace
from relalg.runtime import moves
from relalg.runtime.launch import LaunchHooks, positions
from relalg.runtime.steps import JoinCode, JoinStep, Step
from relalg.spatial import reads
from relalg.spatial.sides import POSITIONS, Side
from relalg.staging import ir
from relalg.staging.derivatives.flows import flows_of
from relalg.staging.derivatives.launches import adjoint_of
from relalg.staging.ir.dialects import Emit, Wins, Write
from relalg.staging.ir.types import Column
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild
from relalg.staging.stage import Staged


class _Part(NamedTuple):
    """A program for some of a join's effects, and what runs a pass of its adjoint."""

    program: ir.Program
    runner: Callable[[ir.Program], JoinCode]


class _Parts:
    """What the steps that run one staged join have in common."""

    def __init__(self, derivation: Derivation, search: StagedJoin) -> None:
        self._derivation, self._search, body = derivation, search, search.session.body
        self.new = NewRows(derivation, body.name, body.outputs) if body.outputs else None
        self._space = self.new.space if self.new else Workspace(derivation.context, body.name)
        self._sides = [Side(table, role, False, True) for role, table in enumerate(body.tables)]
        self._placed: list[object] = [None, None]
        self._marked = [_without(ir.Print, part.differentiable()) for part in body.parts]
        self.scratch: dict[Column, Column] = {}  # an argmin's, and the copies that adjoints read
        self.parts = [self._pairs(), *self._winners()]
        flows = (flows_of(part.program).sources for part in self.parts)
        self.sources: dict[Target, Targets] = {x: y for each in flows for x, y in each.items()}
        if self.new:
            self.sources |= self.new.sources(self.sources)

    def _pairs(self) -> _Part:
        marked = [_without_argmins(program) for program in self._marked]
        if (new := self.new) is None:
            return _Part(marked[0], self._searching)
        body = self._search.session.body.with_parts(list(map(moves.library_code, marked)))
        program = new.as_sums(programs.act(body, self._sides, new.drafts))
        return _Part(program, functools.partial(self._over_items, lambda: new.count, True))

    def _winners(self) -> list[_Part]:
        own, storage, parts = self._search.session.body, self._derivation.context.storage, []
        body = own.with_parts(list(map(moves.library_code, self._marked)))
        body.scratch = {}
        for column in own.argmins:
            self.scratch |= zip(*(argmin.scratch(x, column) for x in (own, body)), strict=True)
            program = _without(Emit | Write, programs.act_on_winners(body, self._sides, column))
            count = functools.partial(lambda x: storage.rows(x).capacity, column.table)
            parts.append(_Part(program, functools.partial(self._over_items, count, False)))
        return parts

    def _searching(self, program: ir.Program) -> StagedJoin:
        session = self._search.session
        body = session.body.with_parts([moves.library_code(program)])
        # The derivative of a symmetric body is symmetric, though its code may not show that.
        body.is_symmetric = session.body.is_symmetric
        return self._search._replace(session=session.with_body(body), verify=False)

    def _over_items(self, items: Callable[[], int], is_list: bool, program: ir.Program) -> HostCode:
        staged, storage = moves.library_code(program), self._derivation.context.storage
        packed = [-1]

        def run(numbers: Sequence[Any]) -> None:
            if count := items():
                reads.prepare(storage, [staged], packs=packed != [storage.epoch])
                packed[0] = storage.epoch
                self._place_rows()
                launch = LaunchHooks(storage, [staged.effects]).around(self._space.run)
                launch(program, count, *positions(numbers), *(Phase.FINAL, count) * is_list)

        return HostCode([staged], (), run)

    def _place_rows(self) -> None:
        for table, role, *_ in self._sides:
            rows = self._derivation.context.storage.rows(table)
            if self._placed[role] != (order := (rows.orders, rows.generation)):
                ids = np.arange(rows.count, dtype=np.int32)
                self._space.write(POSITIONS[role], rows.positions_of(ids))
                self._placed[role] = order

    def forward(self, *, again: bool) -> JoinCode:
        search, new = self._search, self.new
        if again:
            parts = list(map(silenced, (body := search.session.body).parts))
            session = search.session
            session = session if parts == body.parts else session.with_body(body.with_parts(parts))
            search = search._replace(session=session, verify=False)

        def run(numbers: Sequence[Any]) -> None:
            search.run(numbers)
            if new:
                pairs, starts = search.session.last_list()
                new.note(starts, {sorting.in_order(len(pairs)): pairs})

        return HostCode(list(map(Staged.unguarded, search.parts)), search.outputs, run)

    def passes(self, wanted: Targets, useful: Targets) -> tuple[list[Step | HostCode], Targets]:
        """The adjoint, and what it reads as it was before the join."""
        derivation, made, before = self._derivation, list[Step | HostCode](), set[Target]()
        varied, seeded = (
            [x for x in derivation.ordered(group) if isinstance(x, Data)]
            for group in (wanted, self.new.renamed(useful) if self.new else useful)
        )
        shadows = {x: derivation.shadow(x) for x in varied + seeded}
        for part in self.parts:
            found = adjoint_of(part.program, shadows, varied, seeded)
            before |= {x for x in found.reads if not _is_scratch(x)}
            for program, over in found.passes:
                if over is not None:
                    made.append(moves.launch(program))
                    continue
                code = part.runner(program)
                made.append(HostCode(list(map(Staged.unguarded, code.parts)), (), code.run))
                if isinstance(code, StagedJoin):
                    indexed = (x for state in code.states for x in state.staged.parts)
                    before |= {a.target for x in indexed for a in x.effects.accesses}
        return made, frozenset(before - {*self.scratch.values()})


class JoinRule(Rule):
    def __init__(self, derivation: Derivation, step: JoinStep) -> None:
        search = unfrozen(step.stage())
        assert isinstance(search, StagedJoin)
        body, accesses = search.session.body, [a for x in search.parts for a in x.effects.accesses]
        self.name, self._derivation, self._step = body.name, derivation, step
        key = "join", search, *(tuple(rows_of(derivation, x.table).columns) for x in body.outputs)
        self._parts = parts = derivation.once(key, lambda: _Parts(derivation, search))
        derivation.meet([*(access.target for access in accesses), *parts.scratch])
        orders = {order_of(derivation, table) for table in body.tables if search.states}
        self.reads = frozenset(
            [*(a.target for a in accesses if not a.changes), *body.argmins, *orders]
        )
        self.overwrites = frozenset([*parts.scratch, *filter(None, [parts.new])])
        self.changes = self.overwrites.union(orders, (a.target for a in accesses if a.changes))
        self.changes |= parts.new.changes if parts.new else frozenset()
        self.sources = {
            x: y for x, y in parts.sources.items() if x in self.changes and has_floats(x)
        }

    def _as_step(self, name: str, code: JoinCode) -> JoinStep:
        return dataclasses.replace(self._step, name=name, stage=lambda: code)

    @override
    def forward(self, *, again: bool) -> list[Step]:
        make = functools.partial(self._parts.forward, again=again)
        return [self._as_step(self._step.name, self._derivation.once((self._parts, again), make))]

    @override
    def adjoint(self, wanted: Targets, useful: Targets, fresh: Targets) -> Adjoint:
        derivation, parts, new = self._derivation, self._parts, self._parts.new
        passes, before = derivation.once(
            (parts, wanted, useful), lambda: parts.passes(wanted, useful)
        )
        name = f"adjoint of {self._step.name}"
        made = [self._as_step(name, x) if isinstance(x, HostCode) else x for x in passes]
        first: list[Step] = [
            derivation.once(pair, functools.partial(moves.copy, f"copy {pair[0]}", pair))
            for pair in parts.scratch.items()
        ]
        if new:  # a merge's old rows come back with no adjoints
            first, fresh = [*first, new.seeding(useful)], fresh | wanted.intersection(new.aliases)
        return Adjoint([*derivation.zeros(fresh), *made], before, first, self.overwrites)


def _is_scratch(target: Data) -> bool:
    return isinstance(target, Column) and target.table.is_internal


@ir_pass
def _without(kinds: Any, program: ir.Program) -> ir.Program:
    return eliminate_dead_code(rebuild(program, lambda _, x: [] if isinstance(x, kinds) else [x]))


@ir_pass
def _without_argmins(program: ir.Program) -> ir.Program:
    def replace(_: ir.Node, node: ir.Node) -> list[ir.Node]:
        return [] if isinstance(node, ir.If) and isinstance(node.args[0], Wins) else [node]

    return eliminate_dead_code(rebuild(program, replace))
