"""Liveness analysis: finds the nodes on which a block's effects depend, and drops the rest."""

from __future__ import annotations

from collections.abc import Iterable

from relalg.staging import ir
from relalg.staging.ir.nodes import changed


def without_dead_code(body: ir.Block) -> ir.Block:
    return _keep(body, _live(body), frozenset())


def without_dead_loops(body: ir.Block, keep: Iterable[ir.Value] = ()) -> ir.Block:
    """Also drop the loops that have no effect, which must be known to end."""
    return _keep(body, _live(body, keep, loops_end=True), frozenset())


def _live(
    body: ir.Block, keep: Iterable[ir.Value] = (), *, loops_end: bool = False
) -> set[ir.Node]:
    parents: dict[ir.Node, ir.Node] = {}
    assignments: dict[ir.Variable | ir.LocalArray, list[ir.Node]] = {}
    leaves: dict[ir.Label, list[ir.Node]] = {}
    pending: list[ir.Node] = [*keep]
    for node in ir.walk(body):
        for block in node.blocks:
            parents |= dict.fromkeys(block, node)
        if isinstance(node, ir.Value):
            continue
        if isinstance(node, ir.Assign):
            assignments.setdefault(node.variable, []).append(node)
        elif isinstance(node, ir.StoreElement):
            assignments.setdefault(node.array, []).append(node)
        elif loops_end and isinstance(node, ir.Leave):
            leaves.setdefault(node.label, []).append(node)
        elif loops_end and type(node) is ir.Loop:
            continue
        elif not isinstance(node, ir.If | ir.Scope | ir.For | ir.ForEach | ir.Spread):
            pending.append(node)
    live: set[ir.Node] = set()
    while pending:
        node = pending.pop()
        if node not in live:
            live.add(node)
            pending += node.args
            if node in parents:
                pending.append(parents[node])
            if type(node) is ir.Op:  # as most are
                continue
            if isinstance(node, ir.Value) and node.blocks:  # its users know it as it stands
                pending += ir.walk(node.blocks[0])
            elif isinstance(node, ir.Read):
                pending += assignments.pop(node.variable, ())
            elif isinstance(node, ir.LoadElement):
                pending += assignments.pop(node.array, ())
            elif isinstance(node, ir.Scope):
                pending += leaves.pop(node.label, ())
            elif isinstance(node, ir.Descent):
                pending += assignments.pop(node.bound, []) + assignments.pop(node.limit, [])
    return live


def _keep(block: ir.Block, live: set[ir.Node], next_up: frozenset[ir.Label]) -> ir.Block:
    """The live nodes of a block.

    `next_up` are the scopes that end where this block does, so that leaving them does nothing.
    """
    nodes = [node for node in block if node in live]
    result: list[ir.Node] = []
    for node in nodes:
        if not node.blocks and type(node) is not ir.Leave:
            result.append(node)
            continue
        ending = next_up if node is nodes[-1] else frozenset()
        if isinstance(node, ir.Leave) and node.label in ending:
            continue
        if isinstance(node, ir.Scope):
            ending |= {node.label}
        elif not isinstance(node, ir.If):
            ending = frozenset()
        blocks = tuple(_keep(inner, live, ending) for inner in node.blocks)
        if isinstance(node, ir.Scope) and not any(
            isinstance(inner, ir.Leave) and inner.label is node.label
            for inner in ir.walk(blocks[0])
        ):
            result += blocks[0]
        else:
            result.append(changed(node, node.args, blocks))
    return tuple(result)
