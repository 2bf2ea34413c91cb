"""The walk that passes share: copying a program while replacing some of its nodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable

from relalg.staging import ir
from relalg.staging.ir.nodes import changed


def rebuild(
    program: ir.Program, replace: Callable[[ir.Node, ir.Node], Iterable[ir.Node]]
) -> ir.Program:
    """Replace each node by `replace(original, copy)`, whose last node stands for its value.

    The copy already has the new operands and blocks.
    """
    return dataclasses.replace(program, body=rebuild_block(program.body, replace))


def rebuild_block(
    block: ir.Block, replace: Callable[[ir.Node, ir.Node], Iterable[ir.Node]]
) -> ir.Block:
    return _rebuilt(block, replace, {})


def _rebuilt(
    nodes: ir.Block,
    replace: Callable[[ir.Node, ir.Node], Iterable[ir.Node]],
    values: dict[ir.Node, ir.Value],
) -> ir.Block:
    result: list[ir.Node] = []
    for node in nodes:
        args = tuple(map(values.get, node.args, node.args))
        blocks = node.blocks and tuple([_rebuilt(inner, replace, values) for inner in node.blocks])
        new = list(replace(node, changed(node, args, blocks)))
        if new and isinstance(new[-1], ir.Value):
            values[node] = new[-1]
        result += new
    return tuple(result)
