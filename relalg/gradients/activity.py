"""Activity analysis: which adjoints each step needs, and which shadows must be cleared.

A target is varied where it depends on an input, and useful where an output depends on it. Its
shadow holds an adjoint only where it is both. Elsewhere the shadow stands for zero, whatever is
in it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from relalg.gradients.choice import rule_for
from relalg.gradients.counters import Counted
from relalg.gradients.launches import LaunchRule
from relalg.gradients.rules import Adjoint, Derivation, Rule, Targets, has_floats
from relalg.runtime import steps
from relalg.runtime.steps import Step
from relalg.staging.ir.types import Register

NONE: Targets = frozenset()


@dataclass(frozen=True, eq=False)
class Leaf:
    """A step with a rule. See `Rule.adjoint` for the three sets."""

    rule: Rule
    wanted: Targets = NONE
    useful: Targets = NONE
    fresh: Targets = NONE

    @functools.cached_property
    def adjoint(self) -> Adjoint:
        if not self.wanted:
            return Adjoint()
        found, rows = self.rule.adjoint(self.wanted, self.useful, self.fresh), self.rule.rows
        after = found.after | rows if found.first else found.after
        return dataclasses.replace(found, before=found.before | rows, after=after)


@dataclass(frozen=True, eq=False)
class Swap:
    step: steps.Swap
    is_active: bool = False

    def swapped(self, targets: Targets) -> Targets:
        a, b = self.step.a, self.step.b
        return targets if (a in targets) == (b in targets) else targets ^ {a, b}


@dataclass(frozen=True, eq=False)
class Clear:
    """Does nothing forwards. Backwards it zeroes shadows, where paths of the program meet."""

    targets: Targets


@dataclass(frozen=True, eq=False)
class Branch:
    """Its test is a leaf before it."""

    flag: Register
    arms: tuple[Nodes, Nodes]


@dataclass(frozen=True, eq=False)
class Loop:
    """It makes `times` turns, or at most as many if it is `counted` as it runs. Then its test is a
    leaf before it, and again at the end of its body."""

    times: int
    body: Nodes
    counted: Counted | None = None
    # Results of its analysis, which would otherwise take exponential time in nested loops.
    known: dict[tuple[Targets, Targets], tuple[Nodes, Targets]] = dataclasses.field(
        default_factory=dict, init=False
    )


Node: TypeAlias = Leaf | Swap | Clear | Branch | Loop
Nodes: TypeAlias = Sequence[Node]


def parse(derivation: Derivation, body: Sequence[Step]) -> list[Node]:
    nodes: list[Node] = []
    for step in body:
        if isinstance(step, steps.Repeat | steps.While):
            _keep_sums_apart(step.body)
        if rule := rule_for(derivation, step):
            nodes.append(Leaf(rule))
        elif isinstance(step, steps.Swap):
            derivation.meet([step.a, step.b])
            nodes += [Swap(step)] * (step.a is not step.b)
        elif isinstance(step, steps.Repeat):
            nodes += _repeated(step.times, parse(derivation, step.body) if step.times else [])
        elif isinstance(step, steps.When):
            arms = parse(derivation, step.body), parse(derivation, step.otherwise)
            nodes += [*parse(derivation, [step.test]), Branch(step.flag, arms)]
        else:
            assert isinstance(step, steps.While)
            counted, test = Counted(step.flag, step.message), parse(derivation, [step.test])
            turn = parse(derivation, step.body) + test
            start = Leaf(LaunchRule(derivation, counted.start))
            nodes += [*test, start, Loop(step.limit, turn, counted)]
    return nodes


def _keep_sums_apart(body: list[Step]) -> None:
    """Fusion may change how a sum is divided among threads. Saved values would come between
    launches in only some runs of a turn, and all those runs must give the same bits."""
    for leaf in steps.leaves(body):
        if isinstance(leaf, steps.Launch):
            accesses = leaf.stage().effects.accesses
            leaf.may_fuse = not any(a.reduces and has_floats(a.target) for a in accesses)


def _repeated(times: int, body: Nodes) -> Nodes:
    return [Loop(times, body)] if times > 1 and body else list(body) * min(times, 1)


def walk(nodes: Nodes) -> Iterator[Node]:
    for node in nodes:
        yield node
        if isinstance(node, Branch):
            yield from walk([*node.arms[0], *node.arms[1]])
        elif isinstance(node, Loop):
            yield from walk(node.body)


def closure(start: Targets, step: Callable[[Targets], Targets]) -> Targets:
    """The least set that has `start`, and what `step` makes of it."""
    while not (found := step(start)) <= start:
        start |= found
    return start


def varied_after(nodes: Nodes, varied: Targets) -> Targets:
    for node in nodes:
        match node:
            case Leaf(rule):
                reached = {x for x, sources in rule.sources.items() if sources & varied}
                varied = varied - rule.changes | reached
            case Swap():
                varied = node.swapped(varied)
            case Branch(_, (body, otherwise)):
                varied = varied_after(body, varied) | varied_after(otherwise, varied)
            case Loop(_, body):
                varied = closure(varied, functools.partial(varied_after, body))
                varied = varied if node.counted else varied_after(body, varied)
    return varied


def activate(nodes: Nodes, varied: Targets, useful: Targets) -> tuple[list[Node], Targets]:
    """The nodes with their activity, and the targets that are active before them.

    `varied` holds before them, and `useful` after them.
    """
    at = [varied]
    for node in nodes:
        at.append(varied_after([node], at[-1]))
    backwards: list[Node] = []
    for node, before, after in reversed(list(zip(nodes, at, at[1:], strict=False))):
        made, useful = _activated(node, before, useful & after)
        backwards += reversed(made)
    return backwards[::-1], useful & varied


def _activated(node: Node, varied: Targets, useful: Targets) -> tuple[Nodes, Targets]:
    match node:
        case Leaf(rule):
            seeded = useful & rule.changes
            wanted = varied & NONE.union(*(rule.sources.get(x, NONE) for x in seeded))
            return [Leaf(rule, wanted, seeded, wanted - useful)], useful - seeded | wanted
        case Swap(step):
            return [Swap(step, step.a in useful or step.b in useful)], node.swapped(useful)
        case Branch(flag, arms):
            (body, a), (otherwise, b) = (activate(arm, varied, useful) for arm in arms)
            return [Branch(flag, (_cleared(b - a) + body, _cleared(a - b) + otherwise))], a | b
        case Loop():
            if (varied, useful) not in node.known:
                node.known[varied, useful] = _loop(node, varied, useful)
            return node.known[varied, useful]
    return [node], useful


def _loop(loop: Loop, first: Targets, useful: Targets) -> tuple[Nodes, Targets]:
    varied = closure(first, functools.partial(varied_after, loop.body))
    ends = varied if loop.counted else varied_after(loop.body, varied)

    def back(after: Targets) -> Targets:
        return activate(loop.body, varied, after)[1] & ends

    steady = closure(back(useful), back)
    if not (loop.counted or useful & ends <= steady):
        # Some results count only in the last turn. The others need not carry zeros for them.
        last, useful = activate(loop.body, varied, useful)
        others, useful = _turns(
            dataclasses.replace(loop, times=loop.times - 1), varied, useful & ends, steady
        )
        return [*others, *last], useful
    return _turns(loop, varied, useful, closure(useful, back))


def _turns(loop: Loop, varied: Targets, useful: Targets, steady: Targets) -> tuple[Nodes, Targets]:
    """The loop, with the shadows of `steady` valid between any two turns."""
    body, before = activate(loop.body, varied, steady)
    turns = dataclasses.replace(loop, body=_cleared(steady - before) + body)
    return [turns, *_cleared(steady - useful)], steady if loop.counted else before


def _cleared(targets: Targets) -> list[Node]:
    return [Clear(targets)] if targets else []
