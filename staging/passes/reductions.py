"""Recognises `x.f = x.f OP y` as a reduction.

A field that is touched only on the kernel's own row is left alone: it needs no reordering. So are
all the fields of a sweep.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from typing import TypeAlias

from relalg.staging import ir
from relalg.staging.ir.types import Scalar
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild

_Write: TypeAlias = ir.StoreField | ir.StoreFieldAt | ir.StoreGlobal
_Load: TypeAlias = ir.LoadField | ir.LoadFieldAt | ir.LoadGlobal
_Access: TypeAlias = _Load | _Write
# The owner, what names the slot, and for a computed one all that it may be.
_Place: TypeAlias = tuple[object, object, frozenset[object] | None]
_Fresh: TypeAlias = dict[_Place, frozenset[ir.Node]]
_Step: TypeAlias = tuple[ir.Op, int]  # an operation, and which operand carries the earlier value

_FAMILY: dict[str, ir.Reduction] = {
    "add": "add",
    "sub": "add",
    "mul": "mul",
    "div": "mul",
    "minimum": "minimum",
    "min": "minimum",
    "maximum": "maximum",
    "max": "maximum",
    "and": "and",
    "or": "or",
    "xor": "xor",
}


@ir_pass
def find_reductions(program: ir.Program) -> ir.Program:
    nodes = list(ir.walk(program.body))
    uses = Counter(value for node in nodes for value in node.args)
    shared = {
        node.column
        for node in nodes
        if isinstance(node, ir.LoadField | ir.LoadFieldAt | ir.StoreField | ir.StoreFieldAt)
        if node.args[0] is not program.row and not program.is_sweep
    }
    indexed = {
        place[0] for node in nodes if isinstance(node, _Access) and (place := _place(node))[2]
    }
    chains: dict[ir.Node, list[_Step]] = {
        write: chain
        for write, loads in _writes(program.body, {}, indexed)
        if isinstance(write, ir.StoreGlobal) or write.column in shared
        if (chain := _chain(write, loads, uses)) is not None
    }
    copies: dict[ir.Node, ir.Node] = {}

    def replace(original: ir.Node, node: ir.Node) -> list[ir.Node]:
        copies[original] = node
        if not isinstance(node, _Write) or original not in chains:
            return [node]
        steps = [(copies[op], side) for op, side in chains[original]]
        return _reduce(node, [(op, side) for op, side in steps if isinstance(op, ir.Op)])

    return rebuild(program, replace) if chains else program


def _place(node: _Load | _Write) -> _Place:
    if isinstance(node, ir.LoadFieldAt | ir.StoreFieldAt):
        return node.column, node.slots, frozenset(node.slots)
    if isinstance(node, ir.LoadField | ir.StoreField):
        return node.column, node.slot, None
    if node.axes:
        return node.register, (node.slot, node.axes), ir.slots_reached(node.slot, node.axes)
    return node.register, node.slot, None


def _forget(fresh: _Fresh, write: _Write, indexed: set[object]) -> None:
    """Drop the loads that a write may have made stale. Only the `indexed` have computed slots."""
    owner, slot, reached = place = _place(write)
    fresh.pop(place, None)
    if owner not in indexed:
        return
    for other, at, slots in [x for x in fresh if x[0] is owner and (reached or x[2])]:
        if not (reached or frozenset([slot])).isdisjoint(slots or [at]):
            del fresh[other, at, slots]


def _writes(
    block: ir.Block, fresh: _Fresh, indexed: set[object]
) -> Iterator[tuple[_Write, frozenset[ir.Node]]]:
    """Each write, with the loads of its slot that no other write can have followed."""
    for node in block:
        if isinstance(node, _Load):
            fresh[_place(node)] = fresh.get(_place(node), frozenset()) | {node}
        elif isinstance(node, _Write):
            yield node, fresh.get(_place(node), frozenset())
            _forget(fresh, node, indexed)
        for inner in node.blocks:
            is_loop = isinstance(node, ir.Loop | ir.ForEach)
            yield from _writes(inner, {} if is_loop else dict(fresh), indexed)
        for inner in node.blocks:
            for write in ir.walk(inner):
                if isinstance(write, _Write):
                    _forget(fresh, write, indexed)


def _chain(write: _Write, loads: frozenset[ir.Node], uses: Counter[ir.Value]) -> list[_Step] | None:
    """The operations from the earlier value to the written one, if they form a reduction."""
    top = write.args[-1]
    family = _FAMILY.get(top.name) if isinstance(top, ir.Op) else None
    pending: list[tuple[ir.Value, list[_Step]]] = [(top, [])]
    while pending:
        value, steps = pending.pop()
        if uses[value] != 1:
            continue
        if value in loads and value.args == write.args[:-1]:
            return steps
        if isinstance(value, ir.Op) and family and _FAMILY.get(value.name) == family:
            sides = (0,) if value.name in ("sub", "div") else (0, 1)
            pending += [(value.args[side], [(value, side), *steps]) for side in sides]
    return None


def _reduce(write: _Write, steps: list[_Step]) -> list[ir.Node]:
    """The nodes that combine the chain's other operands, and reduce the result into the place."""
    if not steps:  # `x.f *= 1`
        return []
    nodes: list[ir.Node] = []
    kind, family = write.args[-1].type, _FAMILY[steps[0][0].name]
    assert isinstance(kind, Scalar)

    def op(name: str, *args: ir.Value, result: Scalar = kind) -> ir.Value:
        value = ir.Op(result, name, args=args, position=write.position)
        nodes.append(value)
        return value

    def number(value: float) -> ir.Value:
        return ir.Const(kind, kind.dtype.type(value))

    total: ir.Value | None = None
    for step, side in steps:
        term = step.args[1 - side]
        if step.name in ("min", "max") and kind.is_float and side == 0:  # these skip a later NaN
            ignored = number(math.inf if step.name == "min" else -math.inf)
            term = op("select", op("ne", term, term, result=Scalar.BOOL), ignored, term)
        if total is not None:
            total = op(step.name if step.name in ("sub", "div") else family, total, term)
        elif step.name == "sub":
            total = op("neg", term)
        else:
            total = op("div", number(1), term) if step.name == "div" else term
    assert total is not None
    return [*nodes, dataclasses.replace(write, args=(*write.args[:-1], total), reduction=family)]
