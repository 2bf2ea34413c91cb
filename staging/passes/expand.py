"""Rewrites counted loops and computed indices as plain loops, selects and branches.

This serves the code that knows only those, such as the prover. An access at a computed index grows
to a few nodes for each place that it may reach.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from relalg.staging import ir
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.types import NO_ROW, Register, Scalar, Table, Type, stored_as
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild

_EXPANDED = ir.For, ir.LoadElement, ir.StoreElement, ir.LoadFieldAt, ir.StoreFieldAt


@ir_pass
def expand(program: ir.Program, wanted: Callable[[ir.Node], bool] = lambda _: True) -> ir.Program:
    """Expand the `wanted` nodes. Those of one local array must be wanted all or none."""
    chosen = set[ir.Node](
        n for n in ir.walk(program.body) if isinstance(n, _EXPANDED) and wanted(n)
    )
    if not chosen:
        return program
    expansion = _Expansion(chosen)
    body = expansion.block(program.body)
    start = (  # a select reads the elements that it does not choose, too
        ir.Assign(variable, args=(_const(variable.type, 0),))
        for variables in expansion.variables.values()
        for variable in variables
    )
    return dataclasses.replace(program, body=(*start, *body))


@ir_pass
def expand_globals(program: ir.Program, wanted: Callable[[Register], bool] = bool) -> ir.Program:
    """Expand the computed indices into globals, as for operations, whose logs name fixed slots."""

    def replace(_: ir.Node, node: ir.Node) -> list[ir.Node]:
        if not isinstance(node, ir.LoadGlobal | ir.StoreGlobal) or not node.axes:
            return [node]
        if not wanted(node.register):
            return [node]
        flat, slots, at = list[ir.Value]([_const(Scalar.I32, 0)]), [node.slot], node.position
        for (length, stride), index in zip(node.axes, node.args, strict=False):
            size = _const(Scalar.I32, length)
            flat.append(ir.Op(Scalar.I32, "mul", args=(flat[-1], size), position=at))
            flat.append(ir.Op(Scalar.I32, "add", args=(flat[-1], index), position=at))
            slots = [first + k * stride for first in slots for k in range(length)]
        fixed = functools.partial(
            dataclasses.replace, node, axes=(), args=node.args[len(node.axes) :]
        )
        return [*flat[1:], *_one_of(flat[-1], len(slots), lambda k: fixed(slot=slots[k]))]

    return rebuild(program, replace)


def _const(kind: Type, number: int) -> ir.Const:
    return ir.Const(kind, NO_ROW if isinstance(kind, Table) else kind.dtype.type(number))


class _Expansion:
    def __init__(self, chosen: set[ir.Node]) -> None:
        self._chosen = chosen
        self._values: dict[ir.Value, ir.Value] = {}
        self.variables: dict[ir.LocalArray, list[ir.Variable]] = {}

    def block(self, nodes: ir.Block) -> ir.Block:
        result: list[ir.Node] = []
        for node in nodes:
            args = tuple(self._values.get(value, value) for value in node.args)
            if node not in self._chosen:
                new = [changed(node, args, tuple(map(self.block, node.blocks)))]
            elif isinstance(node, ir.For):
                new = self._loop(node, *args)
            else:
                new = self._access(node, args)
            if isinstance(node, ir.Value):
                assert isinstance(new[-1], ir.Value)
                self._values[node] = new[-1]
            result += new
        return tuple(result)

    def _loop(self, node: ir.For, first: ir.Value, stop: ir.Value) -> list[ir.Node]:
        kind, at, label = node.number.type, node.position, ir.Label()
        counter = ir.Variable(kind, node.numbers)
        number = self._values[node.number] = ir.Read(kind, counter, position=at)
        ends = (stop, number) if node.step > 0 else (number, stop)
        is_done = ir.Op(Scalar.BOOL, "le", args=ends, position=at)
        following = ir.Op(kind, "add", args=(number, _const(kind, node.step)), position=at)
        body = (
            number,
            is_done,
            ir.If(args=(is_done,), blocks=((ir.Leave(label, position=at),), ()), position=at),
            following,
            ir.Assign(counter, args=(following,), position=at),
            *self.block(node.blocks[0]),
        )
        loop = ir.Scope(label, blocks=((ir.Loop(blocks=(body,), position=at),),), position=at)
        return [ir.Assign(counter, args=(first,), position=at), loop]

    def _elements(self, array: ir.LocalArray) -> list[ir.Variable]:
        if array not in self.variables:
            self.variables[array] = [ir.Variable(array.type) for _ in range(array.length)]
        return self.variables[array]

    def _access(self, node: ir.Node, args: tuple[ir.Value, ...]) -> list[ir.Node]:
        at = node.position
        match node:
            case ir.LoadElement(type=kind):
                variables = self._elements(node.array)
                return _one_of(
                    args[0], len(variables), lambda k: ir.Read(kind, variables[k], position=at)
                )
            case ir.StoreElement():
                variables = self._elements(node.array)
                return _one_of(
                    args[0],
                    len(variables),
                    lambda k: ir.Assign(variables[k], args=args[1:], position=at),
                )
            case ir.LoadFieldAt(type=kind, column=column, slots=slots):
                return _one_of(
                    args[1],
                    len(slots),
                    lambda k: ir.LoadField(kind, column, slots[k], args=args[:1], position=at),
                )
        assert isinstance(node, ir.StoreFieldAt)
        column, slots, how = node.column, node.slots, node.reduction
        return _one_of(
            args[1],
            len(slots),
            lambda k: ir.StoreField(column, slots[k], how, args=args[::2], position=at),
        )


def _one_of(index: ir.Value, count: int, make: Callable[[int], ir.Node]) -> list[ir.Node]:
    """The nodes that give the value, or have the effect, of `make(index)`."""
    if isinstance(index, ir.Const) or count == 1:
        return [make(int(index.value) if isinstance(index, ir.Const) else 0)]
    nodes: list[ir.Node] = []
    for k in range(count):
        node, so_far = make(k), nodes[-1] if nodes else None
        at, number = node.position, _const(stored_as(index.type), k)
        test = ir.Op(Scalar.BOOL, "eq", args=(index, number), position=at)
        if not isinstance(node, ir.Value):
            nodes += [test, ir.If(args=(test,), blocks=((node,), ()), position=at)]
        elif isinstance(so_far, ir.Value):
            nodes += [
                node,
                test,
                ir.Op(node.type, "select", args=(test, node, so_far), position=at),
            ]
        else:
            nodes.append(node)
    return nodes
