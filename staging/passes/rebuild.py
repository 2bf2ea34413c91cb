"""The walk that passes share: copying a program while replacing some of its nodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import TypeVar

from relalg.staging import ir

_N = TypeVar("_N", bound=ir.Node)


def changed(node: _N, args: tuple[ir.Value, ...], blocks: tuple[ir.Block, ...]) -> _N:
    if args == node.args and blocks == node.blocks:
        return node
    new = object.__new__(type(node))  # several times quicker than dataclasses.replace
    vars(new).update(vars(node), args=args, blocks=blocks)
    return new


def rebuild(
    program: ir.Program, replace: Callable[[ir.Node, ir.Node], Iterable[ir.Node]]
) -> ir.Program:
    """Replace each node by `replace(original, copy)`, whose last node stands for its value.

    The copy already has the new operands and blocks.
    """
    return dataclasses.replace(program, body=_rebuilt(program.body, replace, {}))


def _rebuilt(
    nodes: ir.Block,
    replace: Callable[[ir.Node, ir.Node], Iterable[ir.Node]],
    values: dict[ir.Node, ir.Value],
) -> ir.Block:
    result: list[ir.Node] = []
    for node in nodes:
        args = tuple(values.get(value, value) for value in node.args)
        blocks = tuple([_rebuilt(inner, replace, values) for inner in node.blocks])
        new = list(replace(node, changed(node, args, blocks)))
        if new and isinstance(new[-1], ir.Value):
            values[node] = new[-1]
        result += new
    return tuple(result)
