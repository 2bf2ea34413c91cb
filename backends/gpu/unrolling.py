"""Unrolls inner loops for an adapter that ends a thread's loops after some turns in all."""

from __future__ import annotations

import functools

from relalg.staging import ir
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.unroll import unroll

_MOST_TURNS = 48_000  # of lavapipe's 65,535, to leave some for loops whose length is not known
_MOST_NODES = 2048  # that one loop may grow to


@ir_pass
def save_turns(program: ir.Program) -> ir.Program:
    """Unroll from the inside out, for as long as the counted loops would be cut short."""
    while _turns(program.body) > _MOST_TURNS:
        short = set(filter(_is_short, ir.walk(program.body)))
        if not short:
            break
        program = unroll(program, functools.partial(_factor, short))
    return program


def _turns(block: ir.Block) -> int:
    total = 0
    for node in block:
        inner = sum(map(_turns, node.blocks))
        numbers = node.numbers if isinstance(node, ir.For) else None
        total += inner if numbers is None else len(numbers) * (inner + 1) + 1
    return total


def _is_short(node: ir.Node) -> bool:
    if not isinstance(node, ir.For) or node.numbers is None:
        return False
    inside = list(ir.walk(node.blocks[0]))
    is_innermost = not any(isinstance(x, ir.Loop | ir.ForEach | ir.Spread) for x in inside)
    return is_innermost and len(node.numbers) * len(inside) <= _MOST_NODES


def _factor(short: set[ir.Node], original: ir.For, _: ir.For) -> int:
    return max(len(original.numbers or ()), 1) if original in short else 0
