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
from relalg.staging.analysis.effects import effects_of, with_accesses
from relalg.staging.analysis.stencils import OWN, Affine, Follow, Path, Stencil, Stencils
from relalg.staging.derivatives.activity import reached
from relalg.staging.derivatives.flows import Flows, flows_of
from relalg.staging.derivatives.launches import Pass, adjoint_of
from relalg.staging.derivatives.sweeps import Writes
from relalg.staging.errors import StagingError
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Column, Table
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.fma import contract
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild_block
from relalg.staging.passes.substitute import substituted
from relalg.staging.stage import Staged
from relalg.typed import kinds

_MOST_PARTS = 8


class SweepRule(LaunchRule):
    @property
    def _writes(self) -> Writes:
        key = "writes", self.program
        return self.derivation.once(key, lambda: Writes(self.program, self._target_of))

    def _target_of(self, step: Follow) -> tuple[Table, bool]:
        leaf, table = kinds.leaves(step.column.kind)[step.slot], step.column.slots[step.slot]
        assert isinstance(table, Table)
        return self.derivation.context.storage.resolve(table), getattr(leaf, "nullable", True)

    @override
    def find_flows(self) -> Flows:
        """What one row writes, a later one may read."""
        direct: dict[Hashable, list[Hashable]] = {}
        try:
            fields = {place.result: place.column for place in self._writes.places}
        except StagingError:  # it is refused only if its adjoint is needed
            every = frozenset(access.target for access in self.staged.effects.accesses)
            return Flows(dict.fromkeys(every, every), frozenset())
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
            backward = self._backward(
                each.program, shadows, seeded, undoes=replays, is_most=is_most
            )
            codes = [derivation.once(("replay", self.program), self._replay)] if replays else []
            launches += *codes, *backward
        keys = filter(has_keys, self.reads)  # on which the colours depend
        return launches, frozenset((*found.reads, *(self.reads | written if replays else keys)))

    def _replay(self) -> Staged:
        """The sweep with a log, and with no effect on globals. It rounds as it did."""
        self._writes.log(c := Builder())
        staged, name = self.staged, f"replay of {self.name}"
        log = effects_of(dataclasses.replace(staged.program, body=c.body))
        body = rebuild_block(
            contract(staged.program).body,
            lambda _, x: () if isinstance(x, ir.StoreGlobal | ir.Print) else (x,),
        )
        program = dataclasses.replace(
            staged.program, name=name, body=c.body + body, contracts=False
        )
        effects = with_accesses(staged.effects, log.accesses)
        return dataclasses.replace(staged, program=_tidied(program), effects=effects, marked=None)

    def _backward(
        self,
        program: ir.Program,
        shadows: Mapping[Data, Data],
        active: Collection[object],
        *,
        undoes: bool,
        is_most: bool,
    ) -> list[Step | Staged]:
        """Make a sweep of a pass over the rows, which takes the adjoints of the `active` fields."""
        c, writes, stencils = Builder(), self._writes, Stencils(program)
        places = [place for place in writes.places if place.column in active]
        in_place = {x: None for place in places if isinstance(x := shadows[place.column], Column)}
        by_offset = self._parts(program, stencils, in_place) if is_most else {}
        known: dict[tuple[Data, int, Stencil], ir.Value] = {}
        for place, k, value in writes.undo(c) if undoes else ():
            known[place.column, k, frozenset([place.path])] = value
        for place in places:
            (shadow,) = (x for x in in_place if x is shadows[place.column])
            parts = [shadow, *(part for (of, _), part in by_offset.items() if of is shadow)]
            known |= {(shadows[place.result], k, OWN): x for k, x in writes.take(c, place, parts)}

        def at_hand(node: ir.Node, _: ir.Node) -> ir.Value | None:
            if not isinstance(node, ir.LoadField):
                return None
            return known.get((node.column, node.slot, stencils.of(node.args[0])))

        def added(original: ir.Node, node: ir.Node) -> Sequence[ir.Node]:
            if not (isinstance(node, ir.StoreField) and node.reduction and node.column in in_place):
                return [node]
            column = by_offset.get((node.column, stencils.of(original.args[0])), node.column)
            row, term = node.args
            old = ir.LoadField(term.type, column, node.slot, args=(row,))
            new = ir.Op(term.type, "add", args=(old, term))
            return [old, new, ir.StoreField(column, node.slot, args=(row, new))]

        body = substituted(program.body, at_hand, {})
        stencils = Stencils(dataclasses.replace(program, body=body))
        body = c.body + rebuild_block(body, added)
        sweep = self.searches.code(_tidied(dataclasses.replace(program, body=body, is_sweep=True)))
        # It must conflict wherever the user's sweep does, and follow the same keys.
        theirs = [x for x in self.staged.effects.accesses if x.stencil is not None]
        # An adjoint's loops may hide its stencil, but it reaches no more rows than the sweep.
        hidden = {x.target for x in sweep.effects.accesses if x.stencil is None} & {*in_place}
        theirs += [
            dataclasses.replace(x, target=shadows[x.target], mode="write")
            for x in theirs
            if shadows.get(x.target) in hidden
        ]
        effects = with_accesses(sweep.effects, theirs)
        return [
            *(moves.clear(part) for part in by_offset.values()),
            dataclasses.replace(sweep, effects=effects, reverses=self.staged),
            *(_added_to(shadow, part) for (shadow, _), part in by_offset.items()),
        ]

    def _parts(
        self, program: ir.Program, stencils: Stencils, shadows: Collection[Column]
    ) -> dict[tuple[Column, Stencil], Column]:
        """A part of a shadow for each offset on a grid at which the sweep only reads.

        Cells of one colour that read the same cell then add to different fields, and need no more
        colours. The parts are cleared and summed on the whole grid.
        """
        found: dict[tuple[Column, Stencil], Column] = {}
        written = [OWN, *(frozenset([place.path]) for place in self._writes.places)]
        for node in ir.walk(program.body):
            if isinstance(node, ir.StoreField) and node.column in shadows:
                (path, *others) = stencil = stencils.of(node.args[0]) or [()]
                if path and not others and stencil not in written and _is_offset(path):
                    found.setdefault(
                        (node.column, frozenset(stencil)), dataclasses.replace(node.column)
                    )
        return found if len(found) <= _MOST_PARTS else {}


@ir_pass
def _tidied(program: ir.Program) -> ir.Program:
    return eliminate_dead_code(eliminate_common_values(program))


def _is_offset(path: Path) -> bool:
    return all(isinstance(step, Affine) for step in path)


def _added_to(total: Column, part: Column) -> Step:
    c, row = Builder(), ir.Input(total.table)
    at = Expr(c, row)
    c.store(total, at, *map(Expr.__add__, c.loads(total, at), c.loads(part, at)))
    return moves.launch(ir.Program(f"sum {total}", row, (), c.body, "rows"))
