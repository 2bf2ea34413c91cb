"""Turns short-circuit tests (`and`, `or`, `any`, `all`) into selects, where each part is cheap.

A choice among neighbouring cells is treated alike. A part is then computed even where Python would
skip it, so it may only hold what cannot fail: arithmetic, and reads of the program's own row and of
grid cells near it.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Container
from typing import NamedTuple

from relalg.staging import ir
from relalg.staging.ir.operations import ELEMENTARY
from relalg.staging.ir.types import Scalar
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild

_LONGEST_PART = 12  # nodes
_COSTLY = {*ELEMENTARY, "div", "floordiv", "mod", "sqrt"}


class _Part(NamedTuple):
    nodes: ir.Block
    test: ir.Value | None  # if this holds, and no earlier one did, the result is `value`
    value: ir.Value


@ir_pass
def flatten_short_circuits(program: ir.Program, near: Container[ir.Value]) -> ir.Program:
    """`near` holds the rows that are cheap to read."""
    nodes = list(ir.walk(program.body))
    reads = Counter(node.variable for node in nodes if isinstance(node, ir.Read))
    results = {
        node: read.variable
        for block in (program.body, *(block for node in nodes for block in node.blocks))
        for node, read in itertools.pairwise(block)
        if isinstance(node, ir.If | ir.Scope) and isinstance(read, ir.Read)
        if (read.type is Scalar.BOOL or read.type is program.table) and reads[read.variable] == 1
    }
    cheap: set[ir.Node] = set()
    flattened: dict[ir.Variable, list[ir.Node]] = {}

    def replace(original: ir.Node, node: ir.Node) -> list[ir.Node]:
        if original in results and (parts := _parts(node, results[original])):
            if all(len(x.nodes) <= _LONGEST_PART and cheap.issuperset(x.nodes) for x in parts):
                flattened[results[original]] = selects = _selects(parts, node)
                cheap.update(selects)
                return [each for part in parts for each in part.nodes]
        elif isinstance(node, ir.Read) and node.variable in flattened:
            return flattened[node.variable]
        elif _is_cheap(original, near):
            cheap.add(node)
        return [node]

    changed = rebuild(program, replace) if results else program
    return eliminate_common_values(changed) if flattened else program


def _is_cheap(node: ir.Node, near: Container[ir.Value]) -> bool:
    match node:
        case ir.Op():
            return node.name not in _COSTLY
        case ir.LoadField() | ir.Coordinate():
            return node.args[0] in near
        case ir.Cell():
            return node in near
        case ir.LoadGlobal():
            return not node.args
    return isinstance(node, ir.Read | ir.Extent)


def _ending(block: ir.Block, variable: ir.Variable, test: ir.Value | None) -> _Part | None:
    if block and isinstance(block[-1], ir.Assign) and block[-1].variable is variable:
        return _Part(block[:-1], test, block[-1].args[0])
    return None


def _parts(node: ir.Node, variable: ir.Variable) -> list[_Part] | None:
    """Take apart a node that does nothing but give a variable one of several values."""
    if isinstance(node, ir.If):
        parts = [_ending(node.blocks[0], variable, node.args[0])]
        rest = node.blocks[1]
    else:
        assert isinstance(node, ir.Scope)
        parts, start = [], 0
        for i, each in enumerate(node.blocks[0]):
            match each:
                case ir.If(blocks=((ir.Assign() as assign, ir.Leave(label=node.label)), ())) if (
                    assign.variable is variable
                ):
                    parts.append(_Part(node.blocks[0][start:i], each.args[0], assign.args[0]))
                    start = i + 1
        rest = node.blocks[0][start:]
    parts.append(_ending(rest, variable, None))
    found = [part for part in parts if part]
    return found if len(found) == len(parts) > 1 else None


def _selects(parts: list[_Part], node: ir.Node) -> list[ir.Node]:
    value, found = parts[-1].value, list[ir.Node]()
    for _, test, chosen in reversed(parts[:-1]):
        assert test is not None
        value = ir.Op(value.type, "select", args=(test, chosen, value), position=node.position)
        found.append(value)
    return found
