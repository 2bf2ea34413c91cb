"""Plans the reversal of some steps: what each must save, and where loops take checkpoints.

This is to-be-recorded analysis. A target is needed where the adjoint of an earlier step will read
the value that it has. A step that changes a needed target saves it. Backwards, each step finds the
targets that were needed after it as it left them, and leaves those needed before it as they were.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Collection

from relalg.gradients import counters, plans, schedules
from relalg.gradients.activity import (
    NONE,
    Branch,
    Clear,
    Leaf,
    Loop,
    Node,
    Nodes,
    Swap,
    closure,
    walk,
)
from relalg.gradients.plans import Halves, Plan
from relalg.gradients.rules import Derivation, Target, Targets
from relalg.gradients.schedules import Costs, Schedule
from relalg.gradients.stacks import Depths, Stacks, is_swappable, size_of
from relalg.runtime import steps
from relalg.runtime.steps import Step
from relalg.staging.ir.types import Column

_MOST_UNROLLED = 1024  # steps
_MOST_NUMBERS = 4096  # turns, of a loop that saves no field
_INNER_SHARE = 1 / 8  # of a loop's memory, for a loop inside it


class Planner:
    def __init__(self, derivation: Derivation) -> None:
        self._derivation = derivation
        self._no_test = counters.scalar("branch", lambda _: None)
        self._loops: dict[tuple[Loop, Targets, float], tuple[Plan, Targets]] = {}

    def size(self, depths: Depths) -> int:
        context = self._derivation.context
        return sum(count * size_of(context, target) for target, count in depths.items())

    def plain(self, nodes: Nodes, again: bool) -> list[Step]:
        """The forward steps, with nothing saved."""
        made: list[Step] = []
        for node in nodes:
            match node:
                case Leaf(rule):
                    made += rule.forward(again=again)
                case Swap(step):
                    made.append(step)
                case Branch(flag, arms):
                    body, otherwise = (self.plain(arm, again) for arm in arms)
                    made.append(steps.When(self._no_test, flag, body, otherwise))
                case Loop(times, inner, counted):
                    turn = self.plain(inner, again)
                    made.append(counted.loop(times, turn) if counted else steps.Repeat(times, turn))
        return made

    def plan(self, nodes: Nodes, needed: Targets, memory: float) -> tuple[Plan, Targets]:
        """The plan, and what is needed after it. Each loop may take about `memory`."""
        parts = []
        for node in nodes:
            part, needed = self._node(node, needed, memory)
            parts.append(part)
        return plans.sequence(parts), needed

    def _node(self, node: Node, needed: Targets, memory: float) -> tuple[Plan, Targets]:
        match node:
            case Leaf():
                return self._leaf(node, needed)
            case Swap():
                return self._swap(node, needed), node.swapped(needed)
            case Clear(targets):
                return Plan(lambda *_: ([], self._derivation.zeros(targets))), needed
            case Branch():
                return self._branch(node, needed, memory)
        if (key := (node, needed, memory)) not in self._loops:
            self._loops[key] = self._loop(node, needed, memory)
        return self._loops[key]

    def _leaf(self, leaf: Leaf, needed: Targets) -> tuple[Plan, Targets]:
        rule, adjoint = leaf.rule, leaf.adjoint
        saved = self._derivation.to_save(lost := (needed | adjoint.before) & rule.changes)
        fields = list(filter(is_swappable, saved))
        unread = [x for x in fields if x in rule.overwrites and x not in rule.reads]
        aside = [x for x in fields if x not in unread and rule.can_redirect(x)]
        in_part = {x: like for x in fields if (like := rule.subset_for(x))}
        copied = plans.saving([x for x in saved if x not in (*unread, *aside, *in_part)])

        def write(stacks: Stacks, depths: Depths, again: bool) -> Halves:
            forward, restore = copied.write(stacks, depths, again)
            for column, like in in_part.items():
                push, pop = stacks.save(column, depths[column], like)
                forward, restore = forward + push, restore + pop
            spares = {x: self._derivation.spare(x) for x in unread + aside}
            swaps: dict[Column, list[Step]] = {
                x: [steps.Swap(x, spare), steps.Swap(spare, stacks.slot(x, depths[x]))]
                for x, spare in spares.items()
            }
            forward += (swap for x in unread for swap in swaps[x])
            instead = {x: spares[x] for x in aside}
            forward += rule.redirected(instead, again=again) if aside else rule.forward(again=again)
            forward += (swap for x in aside for swap in swaps[x])
            restore += (swap for pair in swaps.values() for swap in reversed(pair))
            return forward, [*adjoint.first, *restore, *adjoint.steps]

        ways = {x: "a swap" if x in unread + aside else "a copy" for x in saved}
        ways |= {x: "a copy of its rows" for x in saved if x in in_part}
        notes = tuple(f"{rule.name} saves {x.name}, by {way}" for x, way in ways.items())
        one, has_backward = Counter(saved), bool(saved or adjoint.steps or adjoint.first)
        plan = Plan(write, one, one, frozenset(saved), 1 + len(saved), has_backward, notes)
        still = needed.intersection(in_part)
        return plan, (needed | adjoint.before) - lost | still | adjoint.after

    def _swap(self, node: Swap, needed: Targets) -> Plan:
        pair: Targets = frozenset((node.step.a, node.step.b))
        backward: list[Step] = [node.step] if pair & needed else []
        if node.is_active:
            backward.append(steps.Swap(*map(self._derivation.shadow, (node.step.a, node.step.b))))
        forward: list[Step] = [node.step]
        undoes = pair if pair & needed else NONE
        return Plan(lambda *_: (forward, backward), undoes=undoes, has_backward=bool(backward))

    def _branch(self, node: Branch, needed: Targets, memory: float) -> tuple[Plan, Targets]:
        (yes, a), (no, b) = (self.plan(arm, needed, memory) for arm in node.arms)
        both = plans.sequence([yes, no])

        def write(stacks: Stacks, depths: Depths, again: bool) -> Halves:
            arms = zip(*(arm.write(stacks, depths, again) for arm in (yes, no)), strict=True)
            forward, backward = (steps.When(self._no_test, node.flag, *half) for half in arms)
            return [forward], [backward] if both.has_backward else []

        plan = dataclasses.replace(
            both, write=write, kept=yes.kept | no.kept, peak=yes.peak | no.peak
        )
        return plan, a | b | ({node.flag} if both.has_backward else NONE)

    def _loop(self, loop: Loop, needed: Targets, memory: float) -> tuple[Plan, Targets]:
        changes, steady = changes_of(loop.body), needed - changes_of(loop.body)
        while True:
            turn, after = self.plan(loop.body, steady, memory * _INNER_SHARE)
            if after <= steady:
                break
            steady |= after
        live = closure(NONE, functools.partial(live_before, loop.body))
        state = self._derivation.to_save(live & changes)
        if not turn.kept:
            plan, restored = self._retraced(loop, turn), steady
            after, summary = steady, "saves nothing"
        else:
            schedule = schedules.choose(self._costs(loop, turn, state), memory)
            plan = self._scheduled(loop, turn, state, schedule)
            summary, restored = _summary(schedule, state), steady
            if schedule.levels or schedule.is_counted:
                restored = steady & live
                after = (steady | live) - changes | (NONE if schedule.is_counted else after)
        if loop.counted and plan.has_backward:
            after |= {loop.counted.turns}
        # What is needed from before the loop is saved once, unless its turns see to that.
        earlier = self._derivation.to_save((needed & changes) - restored)
        heading = f"loop while, at most {loop.times:,} times" if loop.counted else ""
        notes = (
            f"{heading or f'repeat {loop.times:,}'}: {summary}",
            *(f"  {x.name} is copied before it" for x in earlier),
            *(f"  {note}" for note in turn.notes),
        )
        whole = plans.sequence([plans.saving(earlier), plan])
        return dataclasses.replace(whole, notes=notes), after

    def _retraced(self, loop: Loop, turn: Plan) -> Plan:
        """A loop whose turns save nothing."""
        if (counted := loop.counted) is None:
            return plans.rolled(turn, loop.times)

        def write(stacks: Stacks, depths: Depths, again: bool) -> Halves:
            forward, backward = turn.write(stacks, depths, again)
            left = counters.counter("the turns left")
            back: list[Step] = [
                counters.assign(left, counted.turns),
                counters.count_down(left, backward),
            ]
            return [counted.loop(loop.times, forward)], back if turn.has_backward else []

        return dataclasses.replace(turn, write=write)

    def _scheduled(self, loop: Loop, turn: Plan, state: list[Target], schedule: Schedule) -> Plan:
        checkpoint, changes = plans.saving(state), changes_of(loop.body)
        plain = functools.partial(self.plain, loop.body)
        turns = plans.Turns(turn, plain, checkpoint, changes, schedule)
        if not schedule.is_counted:
            return turns.fixed(loop.times, schedule.levels)
        inner = turns.counted(loop.counted.turns if loop.counted else loop.times, schedule.levels)
        return plans.recomputed(checkpoint, functools.partial(self.plain, [loop]), inner, changes)

    def _costs(self, loop: Loop, turn: Plan, state: Collection[Target]) -> Costs:
        has_fields = any(map(is_swappable, turn.kept))
        return Costs(
            loop.times,
            loop.counted is not None,
            self.size(Counter(state)),
            self.size(turn.kept),
            self._traffic(loop.body),
            max(_MOST_UNROLLED // turn.length, 1) if has_fields else _MOST_NUMBERS,
            self._derivation.context.device.name == "cpu",
        )

    def _traffic(self, nodes: Nodes) -> int:
        total = 0
        for node in nodes:
            if isinstance(node, Leaf):
                total += self.size(Counter([*node.rule.reads, *node.rule.changes]))
            elif isinstance(node, Branch):
                total += max(map(self._traffic, node.arms))
            elif isinstance(node, Loop):
                total += self._traffic(node.body) * (1 if node.counted else node.times)
        return total


def changes_of(nodes: Nodes) -> Targets:
    found: set[Target] = set()
    for node in walk(nodes):
        if isinstance(node, Leaf):
            found |= node.rule.changes
        elif isinstance(node, Swap):
            found |= {node.step.a, node.step.b}
        elif isinstance(node, Loop) and node.counted:
            found.add(node.counted.turns)
    return frozenset(found)


def live_before(nodes: Nodes, live: Targets) -> Targets:
    """What running the nodes and their adjoints depends on, if `live` is used after them."""
    for node in reversed(nodes):
        match node:
            case Leaf(rule):
                live = (live | node.adjoint.after) - rule.overwrites
                live |= rule.reads | node.adjoint.before
            case Swap():
                live = node.swapped(live)
            case Branch(flag, (body, otherwise)):
                live = live_before(body, live) | live_before(otherwise, live) | {flag}
            case Loop(_, body, counted):
                live |= {counted.flag, counted.turns} if counted else NONE
                live = closure(live, functools.partial(live_before, body))
    return live


def _summary(schedule: Schedule, state: Collection[Target]) -> str:
    if not (schedule.levels or schedule.is_counted):
        return "saves every turn, and recomputes none"
    lengths = [f"{schedule.length(i):,}" for i in reversed(range(schedule.levels))]
    where = ["at its start"] * schedule.is_counted
    where += [f"every {', '.join(lengths)} turns"] * bool(lengths)
    count = schedule.levels + schedule.is_counted
    return (
        f"checkpoints {', '.join(x.name for x in state) or 'nothing'} {' and '.join(where)}; "
        f"saves {schedule.span:,} at a time, and recomputes each "
        + {1: "at most once", 2: "at most twice"}.get(count, f"at most {count} times")
    )
