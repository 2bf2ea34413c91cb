"""Analyses of a block's control flow and cost, for the vector lowering."""

from __future__ import annotations

from collections.abc import Iterator

from relalg.backends.cpu import vmath
from relalg.staging import ir


def cost(block: ir.Block) -> int:
    """Roughly, the vector instructions that a block takes."""
    total = 0
    for node in block:
        turns = {ir.Loop: 64, ir.ForEach: 8, ir.Spread: 64}.get(type(node), 1)
        is_heavy = isinstance(node, ir.StoreField | ir.Claim | ir.Print) or (
            isinstance(node, ir.Op) and node.name in vmath.NAMES
        )
        own = 16 if is_heavy else 6 if isinstance(node, ir.LoadField) else 1
        if isinstance(node, ir.LoadGlobal | ir.StoreGlobal) and node.axes:
            own = 6 if isinstance(node, ir.LoadGlobal) else 32
        total += own + turns * sum(map(cost, node.blocks))
    return total


def leaves(block: ir.Block) -> bool:
    """Whether some lanes may not reach a block's end."""
    nodes = list(ir.walk(block))
    inner = {node.label for node in nodes if isinstance(node, ir.Scope)}
    return any(isinstance(node, ir.Leave) and node.label not in inner for node in nodes)


def unmasked_assignments(block: ir.Block) -> set[ir.Node]:
    """Find the assignments that need no mask.

    Each is a variable's first, where no lane has a value from an earlier turn to keep.
    """
    loops: dict[ir.Variable, list[tuple[ir.Node, ...]]] = {}
    first: dict[ir.Variable, ir.Node] = {}
    for node, around in _within_loops(block, ()):
        if isinstance(node, ir.Read | ir.Assign | ir.Claim):
            first.setdefault(node.variable, node)
            loops.setdefault(node.variable, []).append(around)
    return {
        first[variable]
        for variable, (home, *others) in loops.items()
        if all(other[: len(home)] == home for other in others)
    }


def _within_loops(
    nodes: ir.Block, around: tuple[ir.Node, ...]
) -> Iterator[tuple[ir.Node, tuple[ir.Node, ...]]]:
    """Each node, with the loops that it is in."""
    for node in nodes:
        yield node, around
        repeats = isinstance(node, ir.Loop | ir.ForEach | ir.Spread)
        for inner in node.blocks:
            yield from _within_loops(inner, (*around, node) if repeats else around)
