"""Logs the outcomes of a graph's tests, so that a recomputed turn takes the same branches.

A test may read a sum. That rounds differently each time on a GPU, and on the CPU if its rows have
been reordered meanwhile.
"""

from __future__ import annotations

import dataclasses

from typing_extensions import override

from relalg.gradients import counters
from relalg.gradients.activity import Branch, Leaf, Loop, Node, Nodes
from relalg.gradients.launches import LaunchRule
from relalg.gradients.rules import Adjoint, Derivation, Rule, Targets
from relalg.runtime.steps import Step
from relalg.staging import ir
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.types import Register, Scalar

_MOST = 1 << 20  # outcomes. Later tests are simply made again
_BITS = 32


def logged(derivation: Derivation, nodes: Nodes) -> list[Node]:
    """The nodes, with a step after each test in a loop that logs its outcome or replays it."""
    count = sum(_tests([node]) for node in nodes if isinstance(node, Loop))
    if not count:
        return list(nodes)
    log = Register.zeros("the branches taken", Scalar.U32, -(-min(count, _MOST) // _BITS))
    cursor = Register.zeros("the tests made", Scalar.I32)

    def within(body: Nodes, *, in_loop: bool) -> list[Node]:
        made: list[Node] = []
        for node in body:
            if isinstance(node, Branch):
                made += [Leaf(_Decision(derivation, node.flag, log, cursor))] * in_loop
                yes, no = (within(arm, in_loop=in_loop) for arm in node.arms)
                node = Branch(node.flag, (yes, no))
            elif isinstance(node, Loop):
                turn = within(node.body, in_loop=True)
                if node.counted and in_loop:  # else it is retraced by its count
                    made.append(
                        decision := Leaf(_Decision(derivation, node.counted.flag, log, cursor))
                    )
                    turn.append(decision)
                node = dataclasses.replace(node, body=turn)
            made.append(node)
        return made

    return [Leaf(LaunchRule(derivation, counters.assign(cursor, 0))), *within(nodes, in_loop=False)]


def _tests(nodes: Nodes, *, in_loop: bool = False) -> int:
    """The most that are logged."""
    count = 0
    for node in nodes:
        if isinstance(node, Branch):
            count += 1 + max(_tests(arm, in_loop=in_loop) for arm in node.arms)
        elif isinstance(node, Loop):
            count += node.times * _tests(node.body, in_loop=True)
            count += node.times + 1 if node.counted and in_loop else 0
    return count


class _Decision(Rule):
    """The cursor is checkpointed as any global is. The log is not, so its rule leaves it out."""

    def __init__(
        self, derivation: Derivation, flag: Register, log: Register, cursor: Register
    ) -> None:
        self.name, self.sources = "the log of branches", {}
        self.reads = self.changes = frozenset((flag, cursor))
        size = len(log.slots)

        def write(c: Builder) -> None:
            with c.when((at := c.load_global(cursor)) < size * _BITS):
                index = (at >> 5).max(0).min(size - 1).node
                bit = 1 << (at & (_BITS - 1)).to(Scalar.U32)
                word = c.compute(ir.LoadGlobal(Scalar.U32, log, 0, ((size, 1),), args=(index,)))
                is_replayed, is_set = c.load_global(derivation.is_backward), (word & bit).ne(0)
                holds = is_replayed.pick(is_set, c.load_global(flag))
                new = holds.pick(word | bit, word & (bit ^ 0xFFFFFFFF))
                c.emit(ir.StoreGlobal(log, 0, None, ((size, 1),), args=(index, new.node)))
                c.store_global(flag, 0, holds)
                c.store_global(cursor, 0, at + 1)

        self._step = counters.scalar("log a branch", write)

    @override
    def forward(self, *, again: bool) -> list[Step]:
        return [self._step]

    @override
    def adjoint(self, wanted: Targets, useful: Targets, fresh: Targets) -> Adjoint:
        return Adjoint()
