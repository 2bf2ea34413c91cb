"""Analyses of a block's control flow and cost, for the vector lowering."""

from __future__ import annotations

from relalg.backends.cpu import vmath
from relalg.staging import ir

_MOST = 1 << 24


def cost(block: ir.Block, most: int = _MOST) -> int:
    """Roughly, the vector instructions that a block takes. Counting stops at `most`."""
    total = 0
    for node in block:
        turns = {ir.Loop: 64, ir.ForEach: 8, ir.Spread: 64, ir.Descent: 64}.get(type(node), 1)
        if isinstance(node, ir.For):
            turns = node.usual_turns if node.numbers is None else len(node.numbers[:_MOST])
        is_heavy = isinstance(node, ir.StoreField | ir.Claim | ir.Print) or (
            isinstance(node, ir.Op) and node.name in vmath.NAMES
        )
        own = 16 if is_heavy else 6 if isinstance(node, ir.LoadField) else 1
        if isinstance(node, ir.LoadFieldAt | ir.StoreFieldAt):
            own = 16 if isinstance(node, ir.StoreFieldAt) and node.reduction else 4
        if isinstance(node, ir.LoadGlobal | ir.StoreGlobal) and node.axes:
            own = 6 if isinstance(node, ir.LoadGlobal) else 32
        total += own
        for inner in node.blocks:
            total += turns * cost(inner, most - total) if total < most else 0
        if total >= most:
            return most
    return total


def leaves(block: ir.Block) -> bool:
    """Whether some lanes may not reach a block's end."""
    nodes = list(ir.walk(block))
    inner = {node.label for node in nodes if isinstance(node, ir.Scope)}
    return any(isinstance(node, ir.Leave) and node.label not in inner for node in nodes)
