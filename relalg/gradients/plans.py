"""A plan for running some steps forwards and backwards, and the ways in which plans combine."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from relalg.gradients import counters
from relalg.gradients.rules import Target, Targets
from relalg.gradients.schedules import Schedule
from relalg.gradients.stacks import Depths, Stacks, is_swappable
from relalg.runtime.steps import Repeat, Step
from relalg.staging.ir.types import Register

Halves: TypeAlias = tuple[list[Step], list[Step]]
Write: TypeAlias = Callable[[Stacks, Depths, bool], Halves]
"""Makes the forward and the backward steps, given how full the stacks are, and whether the forward
ones have run before."""
Plain: TypeAlias = Callable[[bool], list[Step]]
"""Makes forward steps that save nothing, given whether they have run before."""


@dataclass(frozen=True)
class Plan:
    """Its sizes are known at once. Its steps are made only for the plan that is chosen."""

    write: Write
    kept: Depths = field(default_factory=Counter)  # values on the stacks between its halves
    peak: Depths = field(default_factory=Counter)  # the most at any time
    undoes: Targets = frozenset()  # what its backward half changes, other than shadows
    length: int = 1  # about how many steps it makes
    has_backward: bool = True
    notes: tuple[str, ...] = ()  # for `explain`


def sequence(plans: Sequence[Plan]) -> Plan:
    def write(stacks: Stacks, depths: Depths, again: bool) -> Halves:
        halves = []
        for plan in plans:
            halves.append(plan.write(stacks, depths, again))
            depths = depths + plan.kept if plan.kept else depths
        return [x for one, _ in halves for x in one], [x for _, one in halves[::-1] for x in one]

    kept, peak = Counter[Target](), Counter[Target]()
    for plan in plans:
        for target, count in plan.peak.items():
            peak[target] = max(peak[target], kept[target] + count)
        kept.update(plan.kept)
    return Plan(
        write,
        kept,
        peak,
        frozenset[Target]().union(*(plan.undoes for plan in plans)),
        sum(plan.length for plan in plans),
        any(plan.has_backward for plan in plans),
        tuple({note: None for plan in plans for note in plan.notes}),
    )


def saving(targets: Sequence[Target]) -> Plan:
    """Copy some values forwards, and restore them backwards."""

    def write(stacks: Stacks, depths: Depths, again: bool) -> Halves:
        halves = [stacks.save(target, depths[target]) for target in targets]
        pushes = [x for push, _ in halves for x in push]
        # With the copies side by side, they fuse.
        copies = [push[0] for push, _ in halves]
        rest = [x for x in pushes if x not in copies]
        return copies + rest, [x for _, pop in halves for x in pop]

    one = Counter(targets)
    return Plan(write, one, one, frozenset(targets), len(targets), bool(targets))


def _times(depths: Depths, times: int) -> Depths:
    return +Counter({target: count * times for target, count in depths.items()})


def _repeat(times: int, body: list[Step]) -> list[Step]:
    return [Repeat(times, body)] if times > 1 and body else body * min(times, 1)


def _rotating(turn: Plan, most: int) -> Plan:
    """One turn of a loop, which makes room for the values of up to `most` turns."""
    others = _times(turn.kept, most - 1)

    def write(stacks: Stacks, depths: Depths, again: bool) -> Halves:
        forward, backward = turn.write(stacks, depths + others, again)
        swaps = stacks.rotation(depths, turn.kept, most)
        return forward + swaps, swaps[::-1] + backward

    return replace(turn, write=write, kept=others + turn.kept, peak=others + turn.peak)


def rolled(turn: Plan, times: int) -> Plan:
    """A loop that stays a loop. Each turn takes a swap for every field that any has saved."""
    rotating = _rotating(turn, times)

    def write(stacks: Stacks, depths: Depths, again: bool) -> Halves:
        forward, backward = rotating.write(stacks, depths, again)
        return _repeat(times, forward), _repeat(times, backward)

    return replace(rotating, write=write)


def stored(turn: Plan, times: int) -> Plan:
    """A loop that keeps every turn's values. It is unrolled if fields are among them."""
    return sequence([turn] * times) if any(map(is_swappable, turn.kept)) else rolled(turn, times)


def recomputed(checkpoint: Plan, plain: Plain, inner: Plan, changes: Targets) -> Plan:
    """Forwards, take a checkpoint and save nothing else. Backwards, run all of `inner` from it."""

    def write(stacks: Stacks, depths: Depths, again: bool) -> Halves:
        push, pop = checkpoint.write(stacks, depths, again)
        forward, backward = inner.write(stacks, depths, True)
        return push + plain(again), pop + forward + backward

    peak, undoes = checkpoint.peak | inner.peak, changes | inner.undoes
    return Plan(write, checkpoint.kept, peak, undoes, inner.length + checkpoint.length)


@dataclass(frozen=True)
class Turns:
    """Plans some turns of one loop by a schedule."""

    turn: Plan
    plain: Plain  # one turn
    checkpoint: Plan
    changes: Targets
    schedule: Schedule

    def fixed(self, times: int, level: int) -> Plan:
        """For a number of turns that is known now. The last span needs no checkpoint."""
        if not level:
            return stored(self.turn, times)
        length = self.schedule.length(level - 1)
        whole, rest = divmod(times - 1, length)
        last = self.fixed(rest + 1, level - 1)
        if not whole:
            return last
        span = recomputed(
            self.checkpoint,
            lambda again: _repeat(length, self.plain(again)),
            self.fixed(length, level - 1),
            self.changes,
        )
        return sequence([rolled(span, whole), last])

    def counted(self, turns: Register | int, level: int) -> Plan:
        """For a number that the device knows. It runs them again, and all in its backward half."""
        left, depth = counters.counter("the turns left"), counters.counter("the spans done")
        start: list[Step] = [counters.assign(left, turns), counters.assign(depth, 0)]
        if not level:
            turn = _rotating(self.turn, self.schedule.span)

            def write_turns(stacks: Stacks, depths: Depths, again: bool) -> Halves:
                forward, backward = turn.write(stacks, depths, True)
                there = counters.count_down(left, forward, turns=depth)
                return [], [*start, there, counters.count_down(depth, backward)]

            return Plan(write_turns, Counter(), turn.peak, turn.undoes, turn.length)
        length = self.schedule.length(level - 1)
        marks = _rotating(self.checkpoint, self.schedule.width - 1)
        inner = self.counted(left, level - 1)

        def write(stacks: Stacks, depths: Depths, again: bool) -> Halves:
            push, pop = marks.write(stacks, depths, True)
            _, span = inner.write(stacks, depths + marks.kept, True)
            advance = push + _repeat(length, self.plain(True))
            earlier = counters.when_above(depth, -1, [*pop, counters.assign(left, length)])
            there = counters.count_down(left, advance, length, length, depth)
            return [], [*start, there, counters.count_down(depth, [*span, earlier], until=-1)]

        return replace(inner, write=write, peak=marks.kept + inner.peak)
