"""Generates the loops in which a query goes through a BVH. `trees` describes its nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from relalg.spatial.functions import PureFunction
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Column

INNER, UNBOUNDED = -1, -2
_RUN_LEVEL, _RUN_LEAVES, _RUN_NODES = 2, 16, 21  # a subtree whose leaves are tested side by side


def node_at(c: Builder, first: Expr, level: Expr, depth: Expr) -> Expr:
    """The depth-first index of the node at `level` whose leaves start at `first`."""
    before = c.var(0)
    with c.range(0, depth + 1) as other:
        whole, is_inside = first >> (2 * other), (first & ((1 << (2 * other)) - 1)).ne(0)
        before.set(before.get() + whole + (is_inside | (other > level)).pick(1, 0))
    return before.get()


@dataclass(frozen=True)
class TreeWalk:
    """The stackless traversal of a tree by one query.

    If it `spreads`, it stops above the leaves, and tests a run of them at once. The items of its
    array then have a leaf's volume after its id.
    """

    nodes: Column
    overlap: PureFunction
    query_role: int
    is_half: bool
    spreads: bool

    def _meets(self, c: Builder, volume: Sequence[Expr], item: Sequence[Expr]) -> Expr:
        return self.overlap(c, *((*volume, *item) if self.query_role else (*item, *volume)))[0]

    @contextlib.contextmanager
    def __call__(self, c: Builder, item: Sequence[Expr], payload: Column) -> Iterator[Expr]:
        (end, depth), leaf = c.named_parameters("end", "depth"), c.var(0)
        own, level = (c.item & -_RUN_LEAVES, _RUN_LEVEL) if self.spreads else (c.item, 0)
        node = c.var(node_at(c, own, depth.min(level), depth) if self.is_half else 0)
        with c.loop() as done:
            # Rows that run side by side each find a leaf, and then do the costly part together.
            with c.loop() as found:
                at = node.get()
                c.leave_if(at >= end, done)
                *volume, after, what = c.loads(self.nodes, at)
                meets = self._meets(c, volume, item) | what.eq(UNBOUNDED)
                is_lowest = after - at <= _RUN_NODES if self.spreads else what >= 0
                node.set((meets & ~is_lowest).pick(at + 1, after))
                leaf.set(what)
                c.leave_if(meets & is_lowest, found)
            if not self.spreads:
                yield leaf.get()
                return
            last = c.load(self.nodes, node.get() - 1, len(volume) + 1)
            with c.spread(last & -_RUN_LEAVES, last + 1) as entry:
                held = c.loads(payload, entry)[1 : len(volume) + 1]
                with c.when(self._meets(c, held, item)):
                    yield entry
