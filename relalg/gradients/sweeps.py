"""The rule for a sweep.

Its adjoint is a sweep that takes the colours backwards. If that needs the values that the rows saw,
the sweep first runs again from its start, and each row logs what it may overwrite. Each row of the
adjoint then begins by putting those values back.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Mapping, Sequence

from typing_extensions import override

from relalg.gradients.launches import LaunchRule
from relalg.gradients.rules import Data, Targets, has_keys, twin
from relalg.runtime import moves
from relalg.runtime.steps import Step
from relalg.staging import ir
from relalg.staging.analysis.effects import with_accesses
from relalg.staging.derivatives.activity import reached
from relalg.staging.derivatives.flows import Flows, flows_of
from relalg.staging.derivatives.launches import Pass, adjoint_of
from relalg.staging.derivatives.sweeps import Writes
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.types import Column
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.rebuild import rebuild_block
from relalg.staging.passes.substitute import substituted
from relalg.staging.stage import Staged


class SweepRule(LaunchRule):
    @property
    def _writes(self) -> Writes:
        resolve = self.derivation.context.storage.resolve
        return self.derivation.once(("writes", self.program), lambda: Writes(self.program, resolve))

    @override
    def find_flows(self) -> Flows:
        """What one row writes, a later one may read."""
        direct: dict[Hashable, list[Hashable]] = {}
        fields = {place.result: place.column for place in self._writes.places}
        for target, found in flows_of(self._writes.kernel).sources.items():
            own = fields.get(target, target) if isinstance(target, Column) else target
            direct.setdefault(own, []).extend(found)

        sources = {
            x: frozenset(y for y in reached(direct, [x]) if isinstance(y, Data) and y not in fields)
            for x in direct
            if isinstance(x, Data)
        }
        return Flows(sources, frozenset())

    @override
    def adjoint_steps(
        self, wanted: Targets, useful: Targets, fresh: Targets, *, is_most: bool
    ) -> tuple[list[Step | Staged], Targets]:
        writes, derivation = self._writes, self.derivation
        written = frozenset(place.column for place in writes.places)
        needed = useful.union(*(self.sources[x] for x in useful))
        active = frozenset(x for x in written & needed if self.sources[x] & wanted)
        varied, totals = (
            [x for x in derivation.ordered(group) if isinstance(x, Data)]
            for group in (wanted | active, useful - written)
        )
        results = [place.result for place in writes.places if place.column in active]
        shadows = {x: derivation.shadow(x) for x in varied + totals}
        shadows |= {x: twin(x, f"d[{x}]") for x in results}
        found = adjoint_of(writes.kernel, shadows, varied, totals + results)
        name, passes = f"adjoint of {self.name}", list(found.passes)
        if not passes or passes[-1].program.name != name:  # it still clears what is overwritten
            passes.append(Pass(dataclasses.replace(writes.kernel, name=name, body=())))
        replays = not written.isdisjoint(found.reads)
        launches: list[Step | Staged] = [*derivation.zeros(fresh | active - useful)]
        for each in passes:
            if each.over is not None:
                launches.append(moves.launch(each.program))
                continue
            seeded = active if each is passes[-1] else ()
            backward = self._backward(each.program, shadows, seeded, undoes=replays)
            codes = [derivation.once(("replay", self.program), self._replay)] if replays else []
            launches += *codes, backward
        keys = filter(has_keys, self.reads)  # on which the colours depend
        return launches, frozenset((*found.reads, *(self.reads | written if replays else keys)))

    def _sweep(self, program: ir.Program, c: Builder, body: ir.Block) -> Staged:
        """A sweep of `c`'s code and then a body, which conflicts wherever the user's does."""
        program = dataclasses.replace(program, body=(*c.body, *body), is_sweep=True)
        staged = self.searches.code(eliminate_dead_code(eliminate_common_values(program)))
        theirs = (x for x in self.staged.effects.accesses if isinstance(x.target, Column))
        effects = with_accesses(staged.effects, (x for x in theirs if x.stencil is not None))
        return dataclasses.replace(staged, effects=effects)

    def _replay(self) -> Staged:
        program = self.staged.unadapted or self.staged.program
        self._writes.log(c := Builder())
        body = rebuild_block(
            program.body, lambda _, x: () if isinstance(x, ir.StoreGlobal | ir.Print) else (x,)
        )
        return self._sweep(dataclasses.replace(program, name=f"replay of {self.name}"), c, body)

    def _backward(
        self,
        program: ir.Program,
        shadows: Mapping[Data, Data],
        active: Collection[object],
        *,
        undoes: bool,
    ) -> Staged:
        """Make a sweep of a pass over the rows, which takes the adjoints of the `active` fields."""
        c, writes = Builder(), self._writes
        if undoes:
            writes.undo(c)
        places = [place for place in writes.places if place.column in active]
        in_place, seeds = {shadows[x.column] for x in places}, dict[object, ir.Value]()
        for place in places:
            shadow = shadows[place.column]
            assert isinstance(shadow, Column)
            seeds |= {(shadows[place.result], k): x for k, x in writes.take(c, place, shadow)}

        def seed(_: ir.Node, node: ir.Node) -> ir.Value | None:
            return seeds.get((node.column, node.slot)) if isinstance(node, ir.LoadField) else None

        def added(_: ir.Node, node: ir.Node) -> Sequence[ir.Node]:
            if not (isinstance(node, ir.StoreField) and node.reduction and node.column in in_place):
                return [node]
            row, term = node.args
            old = ir.LoadField(term.type, node.column, node.slot, args=(row,))
            new = ir.Op(term.type, "add", args=(old, term))
            return [old, new, dataclasses.replace(node, reduction=None, args=(row, new))]

        body = rebuild_block(substituted(program.body, seed, {}), added)
        return dataclasses.replace(self._sweep(program, c, body), reverses=self.staged)
