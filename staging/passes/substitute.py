"""Replaces values by others that are already at hand."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping

from relalg.staging import ir
from relalg.staging.ir.nodes import changed


def substitute(
    program: ir.Program,
    instead: Callable[[ir.Node, ir.Node], ir.Value | None],
    inputs: Mapping[ir.Input, ir.Value] | None = None,
) -> ir.Program:
    """Drop each node for which `instead(original, copy)` names a value, and use that value."""
    values: dict[ir.Node, ir.Value] = dict((inputs or {}).items())
    return dataclasses.replace(program, body=substituted(program.body, instead, values))


def copied(nodes: Iterable[ir.Node], values: dict[ir.Value, ir.Value]) -> ir.Block:
    """New nodes, to stand beside the old ones. They share their variables and labels."""
    result = []
    for node in nodes:
        args = tuple(map(values.get, node.args, node.args))
        blocks = tuple(copied(block, values) for block in node.blocks)
        result.append(copy := dataclasses.replace(node, args=args, blocks=blocks))
        if isinstance(node, ir.Value) and isinstance(copy, ir.Value):
            values[node] = copy
    return tuple(result)


def substituted(
    nodes: ir.Block,
    instead: Callable[[ir.Node, ir.Node], ir.Value | None],
    values: dict[ir.Node, ir.Value],
) -> ir.Block:
    """The block, substituted.

    This is no closure, since a recursive one would be a reference cycle and keep the program's
    fields alive.
    """
    result = []
    for original in nodes:
        args = tuple(map(values.get, original.args, original.args))
        blocks = original.blocks and tuple(
            [substituted(x, instead, values) for x in original.blocks]
        )
        node = changed(original, args, blocks)
        other = instead(original, node)
        if other is None:
            result.append(node)
        if isinstance(node, ir.Value):
            values[original] = other or node
    return tuple(result)
