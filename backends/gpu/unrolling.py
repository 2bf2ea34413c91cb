"""Unrolls the loops that an adapter could not run as they are."""

from __future__ import annotations

import functools
from collections.abc import Container

from relalg.backends.gpu.hoisting import movable
from relalg.staging import ir
from relalg.staging.ir.types import Type
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.fold import fold
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.unroll import unroll

_MOST_TURNS = 48_000  # of lavapipe's 65,535, to leave some for loops whose length is not known
_MOST_NODES = 2048  # that one loop may grow to
_MOST_IN_ALL = 100_000


@ir_pass
def avoid_types(program: ir.Program, lacking: Container[Type]) -> ir.Program:
    """Unroll the loops that compute in types which the adapter lacks.

    Python's numbers, such as a weight that is halved on each turn, then become constants again.
    """
    while True:
        on_host, nodes = movable(program), list(ir.walk(program.body))
        wide = {x for x in nodes if isinstance(x, ir.Value) and x.type in lacking} - on_host.keys()
        bodies = {x: set(ir.walk(x.blocks[0])) for x in nodes if isinstance(x, ir.For)}
        sizes: dict[ir.Node, int] = {}
        for loop, body in reversed(bodies.items()):  # so the inner ones come first
            if loop.numbers and not wide.isdisjoint(body) and body.isdisjoint(sizes):
                sizes[loop] = len(loop.numbers) * len(body)
        if not 0 < sum(sizes.values()) <= _MOST_IN_ALL:
            return program
        program = unroll(program, functools.partial(_factor, set(sizes)))
        program = eliminate_dead_code(fold(eliminate_common_values(program)))


@ir_pass
def save_turns(program: ir.Program) -> ir.Program:
    """Unroll from the inside out, while an adapter that counts all turns would cut loops short."""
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
