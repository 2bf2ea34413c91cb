"""Keeps elements that are reached at a computed index in registers, where they are used again.

An element belongs to a local array or to a field of the own row. Two accesses whose indices are a
constant apart are either to the same element or to different ones. Any others may overlap.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

from relalg.staging import ir
from relalg.staging.analysis.indices import Indices
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.types import Column
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild

_Owner: TypeAlias = ir.LocalArray | Column
_MOST_PROMOTED = 16


class _Element(NamedTuple):
    owner: _Owner
    group: Hashable  # the elements of one group differ only in their offsets
    offset: int


def _element(node: ir.Node, indices: Indices) -> _Element | None:
    match node:
        case ir.LoadElement() | ir.StoreElement():
            form = indices.form(node.args[0])
            return _Element(node.array, form.varying, form.constant)
        case ir.LoadFieldAt() | ir.StoreFieldAt(reduction=None):
            form = indices.form(node.args[1])
            return _Element(node.column, (node.args[0], node.slots, form.varying), form.constant)
        case ir.LoadField() | ir.StoreField(reduction=None):
            return _Element(node.column, node.args[0], node.slot)
    return None


@ir_pass
def index_whole_fields(program: ir.Program) -> ir.Program:
    """Index among all the slots of a field of one type, so that its accesses can be compared.

    Only indices of a known range are rewritten, since no other can be compared anyway.
    """
    indices, is_even = Indices(program.body), functools.cache(lambda x: len(set(x.slots)) == 1)

    def replace(original: ir.Node, node: ir.Node) -> ir.Block:
        if not isinstance(node, ir.LoadFieldAt | ir.StoreFieldAt) or not is_even(node.column):
            return (node,)
        slots, whole = node.slots, range(len(node.column.slots))
        is_known = indices.is_below(original.args[1], len(slots))
        if not isinstance(slots, range) or slots == whole or not is_known:
            return (node,)
        code, (row, index, *value) = Builder(), node.args
        index = code.op("add", code.op("mul", index, slots.step), slots.start)
        return *code.body, dataclasses.replace(node, slots=whole, args=(row, index, *value))

    return rebuild(program, replace)


@ir_pass
def forward_stores(program: ir.Program) -> ir.Program:
    """In straight-line code, give each load what was stored, and drop the stores that are
    overwritten."""
    body = _Forwarding(program).block(program.body)
    return dataclasses.replace(program, body=body)


class _Forwarding:
    def __init__(self, program: ir.Program) -> None:
        self._indices = Indices(program.body)
        self._values: dict[ir.Value, ir.Value] = {}

    def block(self, nodes: ir.Block) -> ir.Block:
        result: list[ir.Node | None] = []
        known = defaultdict[_Owner, dict[Hashable, dict[int, ir.Value]]](dict)
        unread = defaultdict[_Owner, dict[Hashable, dict[int, int]]](dict)  # places in `result`
        for original in nodes:
            args = tuple(self._values.get(value, value) for value in original.args)
            node = changed(original, args, tuple(map(self.block, original.blocks)))
            if node.blocks or isinstance(node, ir.Leave | ir.Claim | ir.Append):
                known.clear()
                unread.clear()
            elif element := _element(original, self._indices):
                owner, group, offset = element
                values = known[owner].setdefault(group, {})
                stores = unread[owner].setdefault(group, {})
                if not isinstance(node, ir.Value):
                    if offset in stores:
                        result[stores[offset]] = None
                    values[offset], stores[offset] = args[-1], len(result)
                    known[owner] = {group: values}
                elif offset in values and values[offset].type is node.type:
                    assert isinstance(original, ir.Value)
                    self._values[original] = values[offset]
                    continue
                else:
                    values[offset], unread[owner] = node, {group: stores}
                    stores.pop(offset, None)
            if isinstance(original, ir.Value) and isinstance(node, ir.Value):
                self._values[original] = node
            result.append(node)
        return tuple(node for node in result if node is not None)


@ir_pass
def promote_elements(program: ir.Program) -> ir.Program:
    """Keep in variables the elements that every turn of a counted loop updates."""
    indices = Indices(program.body)
    variables: dict[ir.Node, ir.Variable] = {}
    moved: dict[ir.Node, list[ir.Node]] = {}  # for each loop, a store to each of its elements
    for loop in ir.walk(program.body):
        for accesses in _promotable(loop, program.row, indices) if isinstance(loop, ir.For) else ():
            stores = [node for node in accesses if not isinstance(node, ir.Value)]
            if stores and accesses[0] not in variables:
                variables |= dict.fromkeys(accesses, ir.Variable(stores[0].args[-1].type))
                moved.setdefault(loop, []).append(stores[0])
    copies: dict[ir.Node, ir.Node] = {}

    def replace(original: ir.Node, node: ir.Node) -> list[ir.Node]:
        if original in variables:
            copies[original], variable, at = node, variables[original], node.position
            if isinstance(node, ir.Value):
                return [ir.Read(node.type, variable, position=at)]
            return [ir.Assign(variable, args=node.args[-1:], position=at)]
        before, after = list[ir.Node](), list[ir.Node]()
        for each in moved.get(original, ()):
            store, variable = copies[each], variables[each]
            old, new = _load_for(store), ir.Read(variable.type, variable)
            before += old, ir.Assign(variable, args=(old,))
            after += new, changed(store, (*store.args[:-1], new), ())
        return [*before, node, *after]

    return rebuild(program, replace) if moved else program


def _promotable(loop: ir.For, row: ir.Value, indices: Indices) -> list[list[ir.Node]]:
    """The accesses to each element, of the owners whose elements are the same on every turn."""
    nodes = list(ir.walk(loop.blocks[0]))
    labels = {node.label for node in nodes if isinstance(node, ir.Scope)}
    if any(isinstance(node, ir.Leave) and node.label not in labels for node in nodes):
        return []
    inside = {loop.number, *nodes}
    inside |= {x for node in nodes for x in vars(node).values() if isinstance(x, ir.Input)}
    found = defaultdict[_Owner, dict[_Element, list[ir.Node]]](dict)
    for node in nodes:
        if element := _element(node, indices):
            found[element.owner].setdefault(element, []).append(node)
    return [
        accesses
        for elements in found.values()
        if len(elements) <= _MOST_PROMOTED and len({x.group for x in elements}) == 1
        if all(_is_fixed(x, row, inside, indices) for each in elements.values() for x in each)
        for accesses in elements.values()
    ]


def _is_fixed(node: ir.Node, row: ir.Value, inside: set[ir.Node], indices: Indices) -> bool:
    """Whether the element is known before the loop, and can be touched with no check."""
    match node:
        case ir.LoadElement() | ir.StoreElement():
            where, count = node.args[:1], node.array.length
        case ir.LoadFieldAt() | ir.StoreFieldAt() if node.args[0] is row:  # another may be None
            where, count = node.args[:2], len(node.slots)
        case _:
            return False
    return inside.isdisjoint(where) and indices.is_below(where[-1], count)


def _load_for(store: ir.Node) -> ir.Value:
    kind, args = store.args[-1].type, store.args[:-1]
    if isinstance(store, ir.StoreElement):
        return ir.LoadElement(kind, store.array, args=args, position=store.position)
    assert isinstance(store, ir.StoreFieldAt)
    return ir.LoadFieldAt(kind, store.column, store.slots, args=args, position=store.position)
