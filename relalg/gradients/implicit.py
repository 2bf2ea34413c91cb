"""The rule for a block that solves for a field, by the implicit function theorem.

The block finds the `x` at which a defect is zero, and `A` is minus the defect's Jacobian by `x`.
Backwards, solve `transpose(A) y = d[x]`, and then pull `y` back through the defect's steps.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from typing_extensions import override

from relalg.frontend.specialiser import parts_of
from relalg.gradients.activity import NONE, parse, varied_after
from relalg.gradients.plans import saving
from relalg.gradients.reversal import Planner, changes_of, live_before
from relalg.gradients.rules import (
    Adjoint,
    Data,
    Derivation,
    HostState,
    Rule,
    Target,
    Targets,
    has_floats,
)
from relalg.gradients.stacks import Stacks
from relalg.graphs.bindings import frozen
from relalg.runtime import moves, steps
from relalg.runtime.steps import Implicit, Launch, Step
from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.types import Column
from relalg.staging.source import here


class _Tape(Protocol):
    forward: list[Step]
    backward: list[Step]

    @property
    def is_reusable(self) -> bool: ...
    def halves(self, *, again: bool) -> tuple[list[Step], list[Step]]: ...


_MakeTape = Callable[[Derivation, list[Step], Sequence[Data], Sequence[Data]], _Tape]


def finder(make_tape: _MakeTape) -> Callable[[Derivation, Step], Rule | None]:
    return lambda derivation, step: (
        ImplicitRule(derivation, step, make_tape) if isinstance(step, Implicit) else None
    )


class ImplicitRule(Rule):
    def __init__(self, derivation: Derivation, step: Implicit, make_tape: _MakeTape) -> None:
        self._derivation, self._step, self._make_tape = derivation, step, make_tape
        x, self.name = step.x, f"the solve for {step.x}"
        self._nodes, self._where = parse(derivation, step.body), here()
        self._defect = [moves.clear(step.defect), *step.find_defect]
        self._key: Any = step.adjoint, *(x.stage() for x in steps.staged(step.find_defect))
        defect = parse(derivation, self._defect)
        self._defect_reads, self._work = live_before(defect, NONE), changes_of(defect)
        self.reads = live_before(self._nodes, NONE) | self._defect_reads
        self.changes = changes_of(self._nodes) | self._work | {x}
        candidates = self._defect_reads | self._work
        of_x = {y for y in candidates if step.defect in varied_after(defect, frozenset([y]))}
        probe = step.over(moves.clear(x))
        has_fixed_rows = not isinstance(probe, Launch) or probe.subset is not None
        self.sources = {y: self.reads | {y} for y in self.changes if has_floats(y)}
        self.sources[x] = frozenset(of_x | {x} if has_fixed_rows else of_x - {x})

    @override
    def forward(self, *, again: bool) -> list[Step]:
        return Planner(self._derivation).plain(self._nodes, again) if again else [self._step]

    @override
    def adjoint(self, wanted: Targets, useful: Targets, fresh: Targets) -> Adjoint:
        derivation, step, x = self._derivation, self._step, self._step.x
        self._check(wanted, useful)
        derivation.noise = max(derivation.noise, step.tolerance)
        y, solve = derivation.once(("adjoint solve", self._key), self._solve)
        pull = derivation.once(
            ("pull back", self._key, wanted, fresh), lambda: self._pull_back(y, wanted, fresh)
        )
        read, changed = _touched(solve)
        shared = derivation.ordered(self._work | self.changes & changed)
        kept = saving(shared)
        push, pop = kept.write(Stacks(derivation, kept.peak), Counter(), True)
        reads = self._defect_reads | read - self._work - (changed - self.changes)
        reads |= {state for state in self.reads if isinstance(state, HostState)}
        return Adjoint(first=[*push, *solve, *pull, *pop], after=reads - {derivation.shadow(x)})

    def _check(self, wanted: Targets, useful: Targets) -> None:
        ordered, x, where = self._derivation.ordered, self._step.x, self._where.quote()
        for other in ordered(useful - {x}):
            raise StagingError(
                f"the loss depends on {other.name}, which {self.name} changes, but a solve has a "
                f"derivative only for its answer\n{where}\nCompute it again from {x} after the "
                "solve. If it is a work field of `multiply`, set all of it to 0 there first"
            )
        for other in ordered(wanted & self.changes - self._work - {x}):
            raise StagingError(
                f"{self.name} changes {other.name}, on which its equations depend, so it cannot be "
                f"differentiated\n{where}\nSet it before the solve, or where the defect is found"
            )

    def _solve(self) -> tuple[Column, list[Step]]:
        """The adjoint unknown, and the steps that find it from the shadow of `x`."""
        step, inner = self._step, Derivation(self._derivation.context)
        inner.knows_subsets = self._derivation.knows_subsets
        y, load = (replace(step.x, name=f"the adjoint {x}") for x in (step.x, "right side"))
        tape = self._make_tape(inner, self._defect, [step.x], [step.defect])
        forward, backward = tape.halves(again=True)
        before, each = (forward, backward) if tape.is_reusable else ([], forward + backward)
        seed, product = (inner.shadow(x) for x in (step.defect, step.x))

        def transposed(u: Column, v: Column) -> list[Step]:
            def make() -> list[Step]:
                return [*self._on_rows(u, seed), *each, step.over(_negated(product, v))]

            return steps.copied(inner.once((u, v), make))

        start = [*self._on_rows(self._derivation.shadow(step.x), load), moves.clear(y)]
        return y, frozen([*start, *before, *step.adjoint(transposed, y, load)])

    def _pull_back(self, y: Column, wanted: Targets, fresh: Targets) -> list[Step]:
        derivation, step = self._derivation, self._step
        inputs = [x for x in derivation.ordered(wanted) if isinstance(x, Data)]
        outputs = [
            step.defect,
            *(x for x in inputs if x not in fresh),
        ]  # whose shadows are added to
        tape = self._make_tape(
            Derivation(derivation.context, derivation), self._defect, inputs, outputs
        )
        forward, backward = tape.halves(again=True)
        seed = self._on_rows(y, derivation.shadow(step.defect))
        guess = [step.over(moves.clear(derivation.shadow(step.x)))] * (step.x in wanted)
        return [*forward, *seed, *backward, *guess]

    def _on_rows(self, source: Column, target: Column) -> list[Step]:
        """Copy the solved rows, and set the fixed ones to zero."""
        copy = self._step.over(moves.copy(f"copy {source} to {target}", (source, target)))
        is_whole = isinstance(copy, Launch) and copy.subset is None
        return [copy] if is_whole else [moves.clear(target), copy]


def _touched(body: list[Step]) -> tuple[Targets, Targets]:
    """What some steps read, and what they change. They need have no derivatives."""
    read, changed = set[Target](), set[Target]()
    for step in steps.leaves(body):
        if isinstance(step, steps.Swap):
            read |= {step.a, step.b}
            changed |= {step.a, step.b}
        elif isinstance(step, steps.OnHost):
            read.update(filter(None, [step.source]))
            changed.update(filter(None, [step.target]))
        else:
            for part in parts_of(step.stage()):
                for access in part.effects.accesses:
                    (changed if access.changes else read).add(access.target)
    return frozenset(read), frozenset(changed)


def _negated(source: Column, target: Column) -> Launch:
    c, row = Builder(), ir.Input(source.table)
    for slot, kind in enumerate(source.slots):
        value = c.emit(ir.LoadField(kind, source, slot, args=(row,)))
        c.emit(ir.StoreField(target, slot, args=(row, c.op("neg", value))))
    return moves.launch(ir.Program(f"negate {source}", row, (), c.body, "rows"))
