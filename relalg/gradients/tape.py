"""Makes the two halves of a vector-Jacobian product, as ordinary steps."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence

from relalg.gradients import activity, choice, counters, decisions, implicit, tables
from relalg.gradients.plans import Plan
from relalg.gradients.reversal import Planner, changes_of, live_before
from relalg.gradients.rules import Data, Derivation, Target, Targets, has_keys, twin
from relalg.gradients.stacks import Depths, Stacks, copy_global, is_swappable, saver
from relalg.graphs.bindings import frozen
from relalg.runtime import steps
from relalg.runtime.specialise import tables_of
from relalg.runtime.steps import OnHost, Step, Swap
from relalg.staging.errors import DataError, StagingError
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.types import Column, Register, Table
from relalg.staging.source import here
from relalg.typed.schemas import is_view

USUAL_MEMORY = 1 << 30


class Tape:
    """The derivative of the `outputs` after some steps, by the `inputs` before them.

    `forward` does what the steps do, and saves values. `backward` may then run once. It takes the
    outputs' adjoints from their shadows, and leaves those of the inputs in theirs. It needs
    `needed` to be as `forward` left it, and leaves all but the shadows as it found them.
    """

    forward: list[Step]
    backward: list[Step]
    needed: Targets

    def __init__(
        self,
        derivation: Derivation,
        body: list[Step],
        inputs: Sequence[Data],
        outputs: Sequence[Data],
        memory: int | None = None,
    ) -> None:
        self._derivation, self._memory = derivation, memory
        derivation.meet([*inputs, *outputs])
        first = tables.survey(derivation, body, inputs, outputs)
        nodes = activity.parse(derivation, frozen(body))
        nodes = decisions.logged(derivation, [*map(activity.Leaf, first), *nodes])
        self.changes = changes_of(nodes)
        # All whose starting values may matter. A changing table's rows stand for its fields.
        self.reads = live_before(nodes, frozenset(outputs)).union(
            x for x in self.changes if isinstance(x, Column) and x.table in derivation.changing
        )
        _check_views(body, derivation.ordered(self.changes))
        self._nodes, reached = activity.activate(nodes, frozenset(inputs), frozenset(outputs))
        self.unreached = [x for x in inputs if x not in reached]  # whose adjoints are zero
        self._counts: dict[Table, int] | None = None  # the tables' rows, when last scheduled
        self.schedule()

    def size(self) -> int:
        """The bytes of its saved values, for the tables as they are now."""
        return self._planner.size(self._held)

    @property
    def is_reusable(self) -> bool:
        """Whether `backward` may run many times after one `forward`, as it restores nothing."""
        return not (self._plan.undoes or self._plan.peak)

    def is_outgrown(self) -> bool:
        """Whether the tables have grown so that it needs another `schedule`."""
        return self.size() > self._allowed

    def schedule(self) -> None:
        """Make the steps, with checkpoints that fit the memory. That has no effect on results."""
        planner = self._planner = Planner(self._derivation)
        budget = USUAL_MEMORY if self._memory is None else self._memory
        tried: list[tuple[int, Plan, Targets]] = []
        for share in (*(0.8**i for i in range(12)), *(0.5**i for i in range(4, 16)), 0):
            plan, needed = planner.plan(self._nodes, activity.NONE, budget * share)
            tried.append((planner.size(_held(plan)), plan, needed))
            if tried[-1][0] <= budget:
                break
        size, plan, needed = min(tried, key=lambda x: x[0])
        counts = {x: rows.count for x, rows in self._derivation.context.storage.tables.items()}
        # A new layout may pad a table, which is no reason to refuse what has been accepted.
        has_grown = self._counts is None or any(
            counts.get(x, 0) > n for x, n in self._counts.items()
        )
        if self._memory is not None and size > budget and has_grown:
            raise DataError(
                f"memory={budget:,} is too small: this gradient needs {size:,} bytes for the "
                f"values that it saves\n{here().quote()}\nAllow that much. Only graph.repeat and "
                "graph.loop_while take checkpoints, so use one in place of any long Python loop"
            )
        self._plan, self.needed, self._held = plan, needed, _held(plan)
        self._counts, least = counts, 2 * size if self._memory is None else size
        self._allowed = budget if size <= budget else least
        self.forward, self.backward = self.halves(again=False)

    def plain(self) -> list[Step]:
        """The forward steps, which save and print nothing."""
        return self._planner.plain(self._nodes, again=True)

    def halves(self, *, again: bool) -> tuple[list[Step], list[Step]]:
        """New steps for both halves. Those that run `again` print nothing."""
        derivation, stacks = self._derivation, Stacks(self._derivation, self._plan.peak)
        forward, backward = self._plan.write(stacks, Counter(), again)
        results = _Results(stacks, derivation.to_save(self._plan.undoes), self.needed)
        start = counters.scalar("begin the gradient", stacks.empty)
        start.recover = results.recover
        return (
            [start, *derivation.preparations, *results.release, *forward],
            [*results.keep, *backward, *results.restore, *derivation.zeros(self.unreached)],
        )

    def notes(self) -> list[str]:
        """What is saved and recomputed."""
        undone = ", ".join({x.name: None for x in self._derivation.ordered(self._plan.undoes)})
        last = [f"sets aside the final {undone}, while it goes backwards"] if undone else []
        return [*self._plan.notes, *last] or ["saves nothing, and recomputes nothing"]


choice.FINDERS.append(implicit.finder(Tape))


def _held(plan: Plan) -> Depths:
    """The stacks, a spare for each field's, and the final values."""
    return plan.peak + Counter(filter(is_swappable, plan.peak)) + Counter(plan.undoes)


class _Results:
    """The steps that set aside what the backward half will change, and put it back at its end."""

    def __init__(self, stacks: Stacks, targets: Sequence[Target], needed: Targets) -> None:
        derivation = stacks.derivation
        self._context, self._stacks = derivation.context, list(stacks.on_host.values())
        self._is_away = derivation.is_backward
        self._finals = {
            x: derivation.once(("final", x), functools.partial(twin, x, f"final {x}"))
            for x in targets
            if isinstance(x, Register) or is_swappable(x)
        }
        savers = [saver(self._context, x) for x in targets if x not in self._finals]
        self._on_host = on_host = list[Callable[[], None]]()
        pairs = self._finals.items()
        self._swaps = [Swap(x, y) for x, y in pairs if is_swappable(x) and is_swappable(y)]
        self._return = counters.scalar("restore the results", self._move_back)
        self.release: list[Step] = []
        self.keep: list[Step] = [stacks.copy(x.a, x.b) for x in self._swaps if x.a in needed]
        self.keep += [x for x in self._swaps if x.a not in needed]
        self.restore: list[Step] = []
        if savers:
            lists = [on_host, *self._stacks]
            names = ", ".join(x.name for x in targets if x not in self._finals)
            self.release = [
                OnHost(f"drop a gradient's copies of {names}", functools.partial(_clear, lists))
            ]
            keep = OnHost("set the results aside", lambda: on_host.extend(x() for x in savers))
            self.keep.insert(0, keep)
            self.restore = [OnHost("restore the results", functools.partial(_put_back, on_host))]
        if targets:
            away = counters.scalar("set the results aside", self._move_away)
            away.recover = self.recover  # for a backward half that is run by itself
            self.keep.append(away)
            self.restore += [self._return, *self._swaps]

    def _move_away(self, c: Builder) -> None:
        for ours, final in self._finals.items():
            if isinstance(ours, Register) and isinstance(final, Register):
                copy_global(c, ours, final)
        c.store_global(self._is_away, 0, True)

    def _move_back(self, c: Builder) -> None:
        for ours, final in self._finals.items():
            if isinstance(ours, Register) and isinstance(final, Register):
                copy_global(c, final, ours)
        c.store_global(self._is_away, 0, False)

    def recover(self, error: BaseException) -> None:
        """After a run has failed or was interrupted, put the results back if they are away."""
        context = self._context
        if context.storage.register(self._is_away).read()[0]:
            _put_back(self._on_host)
            context.executor.plan(self._return.stage(), None).run()
            for swap in self._swaps:
                context.executor.swap(swap.a, swap.b)
            error.add_note(
                "A gradient was stopped while it went backwards. The store is as its forward run "
                "left it, and the derivatives are incomplete."
            )
        _clear([self._on_host, *self._stacks])


def _clear(lists: Sequence[list[Callable[[], None]]]) -> None:
    for each in lists:
        each.clear()


def _put_back(restorers: list[Callable[[], None]]) -> None:
    for restore in restorers:
        restore()
    restorers.clear()


def _check_views(body: list[Step], changes: Sequence[Target]) -> None:
    """A view's rows follow keys, and the values saved on them would not survive that."""
    launches = (step for step in steps.leaves(body) if isinstance(step, steps.Launch))
    views = [table for x in launches for table in tables_of(x.stage()) if is_view(table)]
    for key in filter(has_keys, changes) if views else ():
        raise StagingError(
            f"a gradient cannot use the view {views[0]} in a run that changes the keys of "
            f"{key.name}\n{here().quote()}\nChange the keys before the gradient"
        )
