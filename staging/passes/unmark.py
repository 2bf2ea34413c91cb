"""Removes the markers of derivatives, which change no value."""

from __future__ import annotations

from collections.abc import Callable

from relalg.staging import ir
from relalg.staging.ir.array_values import Listed, MarkedArray
from relalg.staging.ir.markers import MARKERS
from relalg.staging.ir.nodes import changed

_Instead = Callable[[ir.Node], int | None]  # which operand takes a node's place


def unmarked(body: ir.Block) -> ir.Block:
    return _bypassed(body, lambda x: 0 if isinstance(x, (*MARKERS, MarkedArray)) else None, {})


def with_marked_entries(body: ir.Block) -> ir.Block:
    """Has each marked array made from its marked entries."""
    return _bypassed(body, lambda x: 1 if isinstance(x, MarkedArray) else None, {})


def _bypassed(block: ir.Block, instead: _Instead, values: dict[ir.Node, ir.Value]) -> ir.Block:
    """Unlike `substituted`, this knows immutable arrays, whose operands may be in their blocks."""
    result = []
    for original in block:
        blocks = tuple([_bypassed(inner, instead, values) for inner in original.blocks])
        node = changed(original, _operands(original, values), blocks)
        if (k := instead(node)) is None:
            result.append(node)
        if isinstance(node, ir.Value):
            values[original] = node if k is None else node.args[k]
    return tuple(result)


def _operands(node: ir.Node, values: dict[ir.Node, ir.Value]) -> tuple[ir.Value, ...]:
    for x in node.args:
        if isinstance(x, Listed) and x not in values:
            values[x] = changed(x, _operands(x, values), ())
    return tuple(map(values.get, node.args, node.args))
