"""Rewrites a block without variables or jumps, so that its data flow can be followed backwards.

A branch gives results, and a loop carries values from turn to turn. A `Leave` becomes a flag that
guards the code which it would skip. Only local arrays stay mutable.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from relalg.staging import ir
from relalg.staging.derivatives.coalescing import coalesced
from relalg.staging.derivatives.hits import hits_of
from relalg.staging.ir.markers import Ruled
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.regions import Branch, Carried, Repeat, Restore, item_of
from relalg.staging.ir.types import NO_ROW, Scalar, Table, Type

TRUE, FALSE = ir.Const(Scalar.BOOL, np.True_), ir.Const(Scalar.BOOL, np.False_)
_MOST_EXITS = 8  # each nests what follows it, so a block with more is cut in two

# What each variable holds, and whether each scope has been left.
_State: TypeAlias = dict[ir.Variable | ir.Label, ir.Value]


def with_item(
    loop: ir.Loop | ir.ForEach, item: ir.Input | None, args: tuple[ir.Value, ...]
) -> ir.Loop | ir.ForEach:
    if item and isinstance(loop, ir.ForEach):
        return replace(loop, row=item, args=args)
    return replace(loop, number=item, args=args) if item and isinstance(loop, ir.For) else loop


def zero(kind: Type) -> ir.Const:
    return ir.Const(kind, NO_ROW if isinstance(kind, Table) else kind.dtype.type(0))


def structured(block: ir.Block, keep: Sequence[ir.Value] = ()) -> tuple[ir.Block, list[ir.Value]]:
    """The rewritten block, and what stands there for each value to `keep`."""
    conversion, nodes = _Conversion(block), list[ir.Node]()
    conversion.block(block, {}, nodes)
    return tuple(nodes), [conversion.values.get(value, value) for value in keep]


def _assigned(block: ir.Block) -> list[ir.Variable]:
    return [node.variable for node in ir.walk(block) if isinstance(node, ir.Assign)]


def _any(tests: Sequence[ir.Value], out: list[ir.Node]) -> ir.Value:
    def either(a: ir.Value, b: ir.Value) -> ir.Value:
        out.append(value := ir.Op(Scalar.BOOL, "or", args=(a, b)))
        return value

    return functools.reduce(either, tests)


class _Conversion:
    def __init__(self, block: ir.Block) -> None:
        self.values: dict[ir.Value, ir.Value] = {}
        # What stands for each variable. Any other belongs to the code round the block.
        self._variables = {x: x for x in _assigned(block)} | coalesced(block)
        self._exits: dict[ir.Node, list[ir.Label]] = {}

    def exits(self, node: ir.Node) -> list[ir.Label]:
        """The scopes round a node that it may leave."""
        if not node.blocks:
            return [node.label] if isinstance(node, ir.Leave) else []
        if node not in self._exits:
            own = node.label if isinstance(node, ir.Scope) else None
            found = (x for block in node.blocks for inner in block for x in self.exits(inner))
            self._exits[node] = [x for x in dict.fromkeys(found) if x is not own]
        return self._exits[node]

    def _args(self, node: ir.Node) -> tuple[ir.Value, ...]:
        return tuple(map(self.values.get, node.args, node.args))

    def block(self, nodes: ir.Block, state: _State, out: list[ir.Node]) -> None:
        places = [i for i, node in enumerate(nodes) if self.exits(node)]
        if len(places) > _MOST_EXITS:
            nodes = self._halved(nodes, places[len(places) // 2])
        for i, node in enumerate(nodes):
            exits = self.exits(node)
            rest = nodes[i + 1 :] if exits else ()
            if isinstance(node, ir.Leave):
                state[node.label] = TRUE
                return
            if isinstance(node, ir.If) and any(ends := [*map(_ends_in_leave, node.blocks)]):
                sides = [x if end else x + rest for x, end in zip(node.blocks, ends, strict=True)]
                self._branch(
                    node, self._args(node)[0], [(x, dict(state)) for x in sides], state, out
                )
                if exits:
                    return
                continue
            self._node(node, state, out)
            if rest and (flags := [state[x] for x in exits if x in state]):
                staying = {key: value for key, value in state.items() if key not in exits}
                sides_after = [((), dict(state)), (rest, staying)]
                self._branch(node, _any(flags, out), sides_after, state, out)
                return

    def _halved(self, nodes: ir.Block, middle: int) -> ir.Block:
        """The same block, with its first nodes in a scope of their own."""
        first, second = nodes[:middle], nodes[middle:]
        used = {arg for node in ir.walk(second) for arg in node.args}
        rules = [x for x in first if isinstance(x, Ruled) and x in used]  # no variable holds one
        used = used.difference(rules).union(*(x.args for x in rules))
        held = {x: ir.Variable(x.type) for x in first if isinstance(x, ir.Value) and x in used}
        self._variables |= {x: x for x in held.values()}
        first += tuple(ir.Assign(variable, args=(x,)) for x, variable in held.items())
        restored = (Restore(x, variable) for x, variable in held.items())
        return ir.Scope(ir.Label(), blocks=(first,)), *restored, *rules, *second

    def _node(self, node: ir.Node, state: _State, out: list[ir.Node]) -> None:
        args = self._args(node)
        match node:
            case ir.Read() if node.variable in self._variables:
                self.values[node] = state.get(self._variables[node.variable]) or zero(node.type)
            case Restore():
                self.values[node.value] = state.get(node.variable) or zero(node.value.type)
            case ir.Assign():
                state[self._variables[node.variable]] = args[0]
            case ir.Scope():
                self.block(node.blocks[0], state, out)
                state.pop(node.label, None)
            case ir.If():
                self._branch(node, args[0], [(x, dict(state)) for x in node.blocks], state, out)
            case ir.Loop() | ir.ForEach() if not isinstance(node, ir.Descent):
                self._loop(node, state, out)
            case _:
                out.append(copy := changed(node, args, node.blocks))
                if isinstance(node, ir.Value) and isinstance(copy, ir.Value):
                    self.values[node] = copy

    def _branch(
        self,
        node: ir.Node,
        test: ir.Value,
        sides: list[tuple[ir.Block, _State]],
        state: _State,
        out: list[ir.Node],
    ) -> None:
        blocks = list[ir.Node](), list[ir.Node]()
        for (nodes, inner), block in zip(sides, blocks, strict=True):
            self.block(nodes, inner, block)
        (_, then), (_, otherwise) = sides
        merged: dict[tuple[ir.Value, ir.Value], ir.Input] = {}
        state |= then
        for key in [x for x in then | otherwise if then.get(x) is not otherwise.get(x)]:
            missing = FALSE if isinstance(key, ir.Label) else zero(key.type)
            a, b = then.get(key, missing), otherwise.get(key, missing)
            if a is b:
                state[key] = a
            elif (a, b) == (TRUE, FALSE):
                state[key] = test
            elif (a, b) == (FALSE, TRUE):
                out.append(opposite := ir.Op(Scalar.BOOL, "not", args=(test,)))
                state[key] = opposite
            else:
                state[key] = merged.setdefault((a, b), ir.Input(missing.type))
        yields = tuple(tuple(pair[side] for pair in merged) for side in (0, 1))
        results, bodies = tuple(merged.values()), tuple(map(tuple, blocks))
        out.append(Branch(results, yields, args=(test,), blocks=bodies, position=node.position))

    def _loop(self, node: ir.Loop | ir.ForEach, state: _State, out: list[ir.Node]) -> None:
        node = hits_of(node) if isinstance(node, ir.For) and node.is_filtered else node
        head, body = changed(node, self._args(node), ()), list[ir.Node]()
        if item := item_of(node):  # two loops of a block may share one
            self.values[item] = own = ir.Input(item.type)
            head = with_item(head, own, head.args)
        starts = {self._variables[x]: ir.Input(x.type) for x in _assigned(node.blocks[0])}
        inner: _State = {**state}
        inner.update(starts.items())
        self.block(node.blocks[0], inner, body)
        flags = {label: inner[label] for label in self.exits(node) if label in inner}
        stop = _any([*flags.values()], body) if flags else None
        carried: list[Carried] = []
        for variable, start in starts.items():
            initial = state.get(variable) or zero(variable.type)
            state[variable] = result = ir.Input(variable.type)
            carried.append(Carried(initial, start, inner[variable], result))
        for label, flag in flags.items():
            state[label] = result = ir.Input(Scalar.BOOL)
            carried.append(Carried(FALSE, ir.Input(Scalar.BOOL), flag, result))
        blocks, at = (tuple(body),), node.position
        out.append(Repeat(head, tuple(carried), stop, args=head.args, blocks=blocks, position=at))


def _ends_in_leave(block: ir.Block) -> bool:
    return bool(block) and isinstance(block[-1], ir.Leave)
