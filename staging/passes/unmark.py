"""Removes the markers of derivatives, which change no value."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from relalg.staging import ir
from relalg.staging.ir.array_values import Entry, Listed, MarkedArray, index, shape_of
from relalg.staging.ir.markers import MARKERS, Output, Ruled
from relalg.staging.ir.nodes import changed

_Instead = Callable[[ir.Node, list[ir.Node]], ir.Value | None]  # it may first add some nodes


def unmarked(body: ir.Block) -> ir.Block:
    kinds = *MARKERS, MarkedArray
    return _bypassed(body, lambda x, _: x.args[0] if isinstance(x, kinds) else None, {})


def with_marked_entries(body: ir.Block) -> ir.Block:
    """Has each rule take and give scalars. That is put off until a derivative is taken."""
    return _bypassed(body, _by_entries, {})


def _by_entries(node: ir.Node, out: list[ir.Node]) -> ir.Value | None:
    at = node.position
    if isinstance(node, Ruled) and any(map(shape_of, node.args)):
        inputs = [*_entries(node.args[: node.inputs], out)]
        args = *inputs, *_entries(node.args[node.inputs :], out)
        out.append(ruled := Ruled(node.type, node.rule, len(inputs), args=args, position=at))
        return ruled
    if isinstance(node, MarkedArray) and isinstance(token := node.args[1], Ruled):
        numbers = range(node.number, node.number + math.prod(node.shape))
        outputs = [
            Output(node.type, k, args=(token.args[token.inputs + k], token), position=at)
            for k in numbers
        ]
        out += outputs
        return Listed(node.type, node.shape, args=tuple(outputs), position=at)
    return None


def _entries(values: Sequence[ir.Value], out: list[ir.Node]) -> Iterator[ir.Value]:
    for value in values:
        if isinstance(value, Listed) or not shape_of(value):
            yield from value.args if isinstance(value, Listed) else [value]
            continue
        for place in itertools.product(*map(range, shape_of(value))):
            entry = Entry(value.type, args=(value, *map(index, place)), position=value.position)
            out.append(entry)
            yield entry


def _bypassed(block: ir.Block, instead: _Instead, values: dict[ir.Node, ir.Value]) -> ir.Block:
    """Unlike `substituted`, this knows immutable arrays, whose operands may be in their blocks."""
    result: list[ir.Node] = []
    for original in block:
        blocks = tuple([_bypassed(inner, instead, values) for inner in original.blocks])
        node = changed(original, _operands(original, values), blocks)
        if (other := instead(node, result)) is None:
            result.append(node)
        if isinstance(node, ir.Value):
            values[original] = other or node
    return tuple(result)


def _operands(node: ir.Node, values: dict[ir.Node, ir.Value]) -> tuple[ir.Value, ...]:
    for x in node.args:
        if isinstance(x, Listed) and x not in values:
            values[x] = changed(x, _operands(x, values), ())
    return tuple(map(values.get, node.args, node.args))
