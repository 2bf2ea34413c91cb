"""Computes once what neighbours along a line would each compute (predictive commoning).

The flux through a cell's far face is that through the next cell's near face, to the bit. So of the
expressions that differ only by a shift along the line, the tight loop computes the foremost. The
others are shuffles of that vector and of the one that it kept from the turn before.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

from relalg.backends.cpu.grids.interior import invariants
from relalg.backends.cpu.grids.shifts import shifts
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I64, LlvmValue, Spot, constant
from relalg.backends.memory import BLOCK
from relalg.staging import ir
from relalg.staging.ir.operations import ELEMENTARY
from relalg.staging.ir.types import Table

WORTH_CARRYING = 12  # operations
_COSTLY = {*ELEMENTARY, "div", "sqrt"}  # each is worth it alone

Group = dict[int, ir.Value]
"""Expressions of one form, by their shift along the line."""


class _Shape(NamedTuple):
    form: int  # a number for the expression, less its shift
    shift: int | None  # None if it is the same for every cell
    cost: int


def _shapes(lanes: Lanes, program: ir.Program) -> dict[ir.Node, _Shape]:
    near, steady = shifts(program), invariants(program)
    forms, found = dict[Hashable, int](), dict[ir.Node, _Shape]()
    # A load from lane blocks is a gather, which leaves out the lanes that are off.
    gathered = {column for column, places in lanes.layout.slots if places[0][1].lanes == BLOCK}
    # What a sweep writes may have changed since the turn before, or since the block began.
    stores = (x for x in ir.walk(program.body) if isinstance(x, ir.StoreField | ir.StoreFieldAt))
    excluded = gathered | {store.column for store in stores if program.is_sweep}

    def number(*form: Hashable) -> int:
        return forms.setdefault(form, len(forms))

    def shape(x: ir.Value) -> _Shape | None:
        if isinstance(x, ir.Const):
            return _Shape(number(x.type, repr(x.value)), None, 0)
        return _Shape(number(x), None, 0) if x in steady else found.get(x)

    for node in ir.walk(program.body):
        if not isinstance(node, ir.Value) or isinstance(node.type, Table) or node in steady:
            continue
        if isinstance(node, ir.LoadField) and node.args[0] in near and node.column not in excluded:
            *outer, shift = near[node.args[0]]
            found[node] = _Shape(number(node.column, node.slot, *outer), shift, 1)
        elif isinstance(node, ir.Op):
            args = [each for x in node.args if (each := shape(x))]
            if len(args) == len(node.args):
                shift = min(x.shift for x in args if x.shift is not None)
                operands = ((x.form, None if x.shift is None else x.shift - shift) for x in args)
                cost = sum(x.cost for x in args) + (WORTH_CARRYING if node.name in _COSTLY else 1)
                form = number(node.name, node.type, *operands)
                found[node] = _Shape(form, shift, min(cost, WORTH_CARRYING))
    return found


def _blocks(block: ir.Block) -> Iterator[ir.Block]:
    """The blocks that run at most once for a vector."""
    yield block
    for node in block:
        for inner in node.blocks if isinstance(node, ir.If | ir.Scope) else ():
            yield from _blocks(inner)


class Carries:
    def __init__(self, lanes: Lanes, program: ir.Program, new_line: Spot) -> None:
        self._lanes, self._new_line, shapes = lanes, new_line, _shapes(lanes, program)
        self.groups: dict[ir.Node, list[Group]] = {}  # by the first node of their block
        for block in _blocks(program.body):
            forms: dict[int, Group] = {}
            for node in block:
                form, shift, cost = shapes.get(node) or (0, None, 0)
                if isinstance(node, ir.Op) and shift is not None and cost >= WORTH_CARRYING:
                    forms.setdefault(form, {})[shift] = node
            if found := [x for x in forms.values() if 0 < max(x) - min(x) < lanes.width]:
                self.groups[block[0]] = found

    def emit(
        self,
        block: ir.Block,
        start: LlvmValue,
        define: Callable[[ir.Value], None],
        values: dict[ir.Value, LlvmValue],
    ) -> set[ir.Node]:
        """Lower the shared expressions at the start of their block, and return their nodes."""
        groups = self.groups.get(block[0]) if block else None
        if not groups:
            return set()
        fn, width = self._lanes.fn, self._lanes.width
        expected, places = fn.variable(I64), list[LlvmValue]()
        with fn.inserting(self._new_line):
            fn.store(constant(I64, -1), expected)
        is_first = fn.compare("ne", fn.load(I64, expected), start)
        fn.store(fn.binary("add", start, width), expected)
        with fn.when(is_first, rarely=True), self._lanes.memory.scope():
            for node in _needed(block, [group[min(group)] for group in groups], {}):
                define(node)
            for group in groups:
                last, lead = values[group[min(group)]], max(group) - min(group)
                places.append(self._lanes.variable(constant(last.type, 0)))
                turned = fn.shuffle(last, last, [(i + lead) % width for i in range(width)])
                fn.store(turned, places[-1])
        earlier = [
            fn.load(values[x[min(x)]].type, at) for x, at in zip(groups, places, strict=True)
        ]
        leaders = {node: x[max(x)] for x in groups for node in x.values() if node is not x[max(x)]}
        sources = {
            node: (old, width - max(group) + shift)
            for group, old in zip(groups, earlier, strict=True)
            for shift, node in group.items()
        }
        needed = _needed(block, list(sources), leaders)
        for node in needed:
            if node in leaders:
                old, first = sources[node]
                values[node] = fn.shuffle(old, values[leaders[node]], range(first, first + width))
            else:
                define(node)
        for group, place in zip(groups, places, strict=True):
            fn.store(values[group[max(group)]], place)
        return set(needed)


def _needed(
    block: ir.Block, wanted: list[ir.Value], leaders: Mapping[ir.Value, ir.Value]
) -> list[ir.Value]:
    """The nodes of a block that some of them need, each after its operands or after its leader."""
    left, found = set(block), list[ir.Value]()
    pending = [(node, False) for node in reversed(wanted)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            found.append(node)
        elif node in left:
            left.remove(node)
            operands = (leaders[node],) if node in leaders else node.args
            pending += (node, True), *((x, False) for x in reversed(operands))
    return found
