"""Common subexpression elimination (CSE): computes each value once, so equal rows are one node.

A load is shared until its field is written. What a variable, or a key field, was just given is
passed straight to its readers.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

from relalg.staging import ir
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.types import Table
from relalg.staging.passes.pipeline import ir_pass

_COMMON = {field.name for field in dataclasses.fields(ir.Node)}
assert {field.name for field in dataclasses.fields(ir.Op)} - _COMMON == {"name", "type"}  # see _key


@ir_pass
def eliminate_common_values(program: ir.Program, *, forwards_keys: bool = True) -> ir.Program:
    return dataclasses.replace(program, body=_ValueNumbering(forwards_keys).block(program.body, {}))


def without_common_values(block: ir.Block) -> ir.Block:
    return _ValueNumbering(forwards_keys=False).block(block, {})


def _place(node: ir.Node) -> Hashable:
    """The mutable state that a node reads or writes."""
    if isinstance(node, ir.LoadField | ir.StoreField):
        return node.column, node.slot
    if isinstance(node, ir.LoadFieldAt | ir.StoreFieldAt):
        return node.column, node.slots
    if isinstance(node, ir.LoadElement | ir.StoreElement):
        return node.array
    if isinstance(node, ir.LoadGlobal | ir.StoreGlobal):
        return node.register  # since an index may reach any slot
    return node.variable if isinstance(node, ir.Read | ir.Assign | ir.Claim) else None


class _ValueNumbering:
    def __init__(self, forwards_keys: bool) -> None:
        self._forwarded = Table if forwards_keys else ()
        self._values: dict[ir.Node, ir.Value] = {}
        self._constants: dict[Hashable, ir.Value] = {}
        self._versions: dict[Hashable, int | None] = {}
        self._replaced: dict[Hashable, int | None] = {}  # the versions before the present block

    def _operand(self, value: ir.Value) -> ir.Value:
        if (known := self._values.get(value)) is not None:
            return known
        if isinstance(value, ir.Const):
            return self._constants.setdefault((value.type, repr(value.value)), value)
        return value

    def _forget_writes(self, block: ir.Block) -> None:
        for node in ir.walk(block):
            if isinstance(node, ir.Value):
                continue
            if isinstance(node, ir.StoreField | ir.StoreGlobal | ir.Assign | ir.Claim):
                self._renew(_place(node))
            if isinstance(node, ir.StoreField | ir.StoreFieldAt):
                self._renew(node.column)
            if isinstance(node, ir.StoreFieldAt):
                self._renew((node.column, None))
            elif isinstance(node, ir.StoreElement):
                self._renew(node.array)

    def _renew(self, place: Hashable) -> None:
        self._replaced.setdefault(place, self._versions.get(place))
        self._versions[place] = ir.tick()

    def _blocks(self, node: ir.Node, known: dict[Hashable, ir.Value]) -> tuple[ir.Block, ...]:
        """Each starts from the versions before the node. What any writes is unknown after it."""
        if isinstance(node, ir.Loop | ir.ForEach | ir.Spread):
            self._forget_writes(node.blocks[0])
        outer, written, blocks = self._replaced, list[Hashable](), []
        for inner in node.blocks:
            self._replaced = {}
            blocks.append(self.block(inner, known))
            self._versions |= self._replaced
            written += self._replaced
        self._replaced = outer
        for place in written:
            self._renew(place)
        return tuple(blocks)

    def _key(self, node: ir.Node, args: tuple[ir.Value, ...]) -> Hashable:
        if type(node) is ir.Op:  # as most are
            return node.name, node.type, args
        place = _place(node)
        if isinstance(node, ir.LoadFieldAt):  # any write to the field may be to this slot
            return place, self._versions.get(node.column), args
        if isinstance(node, ir.LoadField | ir.StoreField):  # and so may one at a computed index
            return place, self._versions.get(place), self._versions.get((node.column, None)), args
        if isinstance(node, ir.LoadGlobal):
            return place, self._versions.get(place), args, node.slot, node.axes
        if place is not None:
            return place, self._versions.get(place), args
        return type(node), args, *(v for name, v in vars(node).items() if name not in _COMMON)

    def block(self, nodes: ir.Block, known: dict[Hashable, ir.Value]) -> ir.Block:
        result: list[ir.Node] = []
        added: list[Hashable] = []
        for original in nodes:
            args = tuple(map(self._operand, original.args))
            if isinstance(original, ir.Value):
                key = self._key(original, args)
                if key not in known:
                    known[key] = changed(original, args, ())
                    added.append(key)
                    result.append(known[key])
                self._values[original] = known[key]
                continue
            if original.blocks:
                result.append(changed(original, args, self._blocks(original, known)))
                continue
            self._forget_writes((original,))
            result.append(changed(original, args, ()))
            if isinstance(original, ir.Assign | ir.StoreElement) or (
                isinstance(original, ir.StoreField) and isinstance(args[-1].type, self._forwarded)
            ):
                added.append(self._key(original, args[:-1]))
                known[added[-1]] = args[-1]
        for key in added:
            del known[key]
        return tuple(result)
