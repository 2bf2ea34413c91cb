"""Gives immutable arrays memory, and turns the nodes that use them into loops, loads and stores.

This is register allocation with copy coalescing. Two arrays interfere if one is written while the
other is live. Those that do not may share a `LocalArray`, and then an update happens in place and a
variable takes an array without a copy.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from relalg.staging import ir
from relalg.staging.ir.array_values import (
    Array,
    ArrayVariable,
    Entry,
    Listed,
    LoadSlot,
    Shape,
    StoreSlot,
    Tabulate,
    Updated,
    flat_index,
    index,
    same_entries,
    shape_of,
)
from relalg.staging.ir.markers import Differentiate
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.types import Register, Scalar, Table, Type
from relalg.staging.source import NOWHERE

_Name: TypeAlias = ir.Value | ArrayVariable
_Live: TypeAlias = frozenset[_Name]
_MOST_UNROLLED = 16  # constants that are stored one by one
_LEAST_SHARED = 64  # a smaller array keeps its own memory, so that it may yet become registers


def allocate_arrays(body: ir.Block) -> ir.Block:
    return _Lowering(_Interference(body).allocated()).block(body)


def _shape(name: _Name) -> Shape:
    return name.shape if isinstance(name, ArrayVariable) else shape_of(name)


def _variable(node: ir.Node) -> ArrayVariable | None:
    """The variable of a node that reads or assigns an array."""
    variable = node.variable if isinstance(node, ir.Read | ir.Assign) else None
    return variable if isinstance(variable, ArrayVariable) else None


def _copy_of(node: ir.Node, variable: ArrayVariable) -> tuple[_Name, _Name]:
    """What a read or an assignment of a variable writes, and what it reads."""
    return (node, variable) if isinstance(node, ir.Read) else (variable, node.args[0])


class _Interference:
    """Liveness analysis, backwards over the program until what is live at each loop is settled."""

    def __init__(self, body: ir.Block) -> None:
        self._names: dict[_Name, None] = {}  # in order, so that every run gives the same code
        self._others = defaultdict[_Name, set[_Name]](set)
        self._copies: dict[tuple[_Name, _Name], tuple[bool, int]] = {}  # with their urgency
        self._heads: dict[ir.Node, _Live] = {}
        self._exits: dict[ir.Label, _Live] = {}
        before = None
        while before != self._heads:
            before = dict(self._heads)
            self._block(body, frozenset(), 0)

    def _define(self, name: _Name, live: _Live, *equal: _Name) -> _Live:
        """`name` is written. The arrays that are `equal` hold the same entries just then."""
        self._names[name] = None
        for other in live.difference(equal, [name]):
            self._others[name].add(other)
            self._others[other].add(name)
        return live - {name}

    def _block(self, nodes: ir.Block, live: _Live, depth: int) -> _Live:
        twins = _twins(nodes)
        for node in reversed(nodes):
            if isinstance(node, Entry):
                live |= {node.args[0]}
            elif isinstance(node, Updated):
                source, part = node.args[0], {x for x in node.args[-1:] if shape_of(x)}
                live = self._define(node, live | part) | {source}
                self._copies[node, source] = True, depth
            elif isinstance(node, Tabulate):
                live = self._tabulate(node, live)
            elif isinstance(node, Array):
                live = self._define(node, live)
            elif (variable := _variable(node)) is not None:
                name, copied = _copy_of(node, variable)
                live = self._define(name, live, copied, *twins.get(node, ())) | {copied}
                self._copies[name, copied] = False, depth
            else:
                live = self._control(node, live, depth)
        return live

    def _tabulate(self, node: Tabulate, live: _Live) -> _Live:
        """It may overwrite an array that it reads only at the entry which it is computing."""
        entries = [inner for inner in ir.walk(node.blocks[0]) if isinstance(inner, Entry)]
        elsewhere = {
            entry.args[0]
            for entry in entries
            if entry.args[1:] != node.numbers or shape_of(entry.args[0]) != node.shape
        }
        return self._define(node, live | elsewhere) | {entry.args[0] for entry in entries}

    def _control(self, node: ir.Node, live: _Live, depth: int) -> _Live:
        if isinstance(node, ir.Leave | ir.Fail):
            return self._exits[node.label] if isinstance(node, ir.Leave) else frozenset()
        if isinstance(node, ir.Loop | ir.ForEach):
            ends = live if isinstance(node, ir.For | ir.ForEach | ir.Descent) else frozenset()
            after = self._heads.get(node, frozenset()) | ends
            head = self._heads[node] = self._block(node.blocks[0], after, depth + 1)
            return head if isinstance(node, ir.For) and node.numbers else head | ends
        if isinstance(node, ir.Scope):
            self._exits[node.label] = live
        if isinstance(node, Differentiate):  # it may run again, so it overwrites no outer array
            live = self._block(node.blocks[0], live, depth)
        if not node.blocks:
            return live
        return frozenset().union(*(self._block(inner, live, depth) for inner in node.blocks))

    def allocated(self) -> dict[_Name, ir.LocalArray]:
        groups = {name: [name] for name in self._names}

        def merge(a: _Name, b: _Name) -> bool:
            ours, theirs = sorted((groups[a], groups[b]), key=len)
            clashes = (groups[other] is theirs for name in ours for other in self._others[name])
            if ours is theirs or any(clashes):
                return False
            theirs += ours
            groups.update(dict.fromkeys(ours, theirs))
            return True

        for pair in sorted(self._copies, key=self._copies.__getitem__, reverse=True):
            merge(*pair)
        alike = defaultdict[tuple[Type, int], list[_Name]](list)
        for name in {id(group): group[0] for group in groups.values()}.values():
            size = math.prod(_shape(name))
            if size >= _LEAST_SHARED and not isinstance(name.type, Table):
                earlier = alike[name.type, size]
                if not any(merge(name, other) for other in earlier):
                    earlier.append(name)
        memory = {
            id(group): ir.LocalArray(name.type, math.prod(_shape(name)))
            for name, group in groups.items()
        }
        return {name: memory[id(group)] for name, group in groups.items()}


def _twins(nodes: ir.Block) -> dict[ir.Node, list[_Name]]:
    """For each assignment of an array, the variables that have just been given the same one."""
    holders: dict[ArrayVariable, ir.Value] = {}
    found: dict[ir.Node, list[_Name]] = {}
    for node in nodes:
        if node.blocks:
            holders.clear()
        elif isinstance(node, ir.Assign) and (variable := _variable(node)) is not None:
            found[node] = [other for other, held in holders.items() if held is node.args[0]]
            holders[variable] = node.args[0]
    return found


class _Lowering:
    def __init__(self, memory: dict[_Name, ir.LocalArray]) -> None:
        self._memory = memory
        self._values: dict[ir.Value, ir.Value] = {}
        self._blocks: list[list[ir.Node]] = []
        self._at = NOWHERE

    def block(self, nodes: ir.Block) -> ir.Block:
        self._blocks.append([])
        for node in nodes:
            self._node(node)
        return tuple(self._blocks.pop())

    def _emit(self, node: ir.Node) -> None:
        self._blocks[-1].append(node)

    def _node(self, node: ir.Node) -> None:
        args, self._at = tuple(self._values.get(x, x) for x in node.args), node.position
        result: ir.Node | None = None
        if isinstance(node, Entry):
            result = self._load(args[0], self._flat(args[1:], shape_of(args[0])))
        elif isinstance(node, LoadSlot | StoreSlot):
            result = self._access(node, args)
        elif isinstance(node, Tabulate):
            with self._loops(node.numbers, node.shape):
                for inner in node.blocks[0]:
                    self._node(inner)
                entry = self._values.get(node.args[0], node.args[0])
                self._store(node, self._flat(node.numbers, node.shape), entry)
        elif isinstance(node, Listed):
            self._list(node, args)
        elif isinstance(node, Updated):
            self._update(node, args[0], args[1:-1], args[-1])
        elif (variable := _variable(node)) is not None:
            self._copy(*_copy_of(node, variable))
        elif not isinstance(node, Array):
            self._emit(result := changed(node, args, tuple(map(self.block, node.blocks))))
        if isinstance(node, ir.Value) and isinstance(result, ir.Value):
            self._values[node] = result

    def _flat(self, indices: Sequence[ir.Value], shape: Shape) -> ir.Value:
        return flat_index(indices, shape, self._at, self._emit)

    def _load(self, name: _Name, at: ir.Value) -> ir.Value:
        self._emit(
            new := ir.LoadElement(name.type, self._memory[name], args=(at,), position=self._at)
        )
        return new

    def _store(self, name: _Name, at: ir.Value, value: ir.Value) -> None:
        self._emit(ir.StoreElement(self._memory[name], args=(at, value), position=self._at))

    @contextlib.contextmanager
    def _loops(self, numbers: Sequence[ir.Input], shape: Shape) -> Iterator[None]:
        position = self._at
        self._blocks += ([] for _ in numbers)
        yield
        for number, length in reversed(list(zip(numbers, shape, strict=True))):
            body, ends = tuple(self._blocks.pop()), (index(0), index(length))
            self._emit(ir.For(number, args=ends, blocks=(body,), position=position))

    @contextlib.contextmanager
    def _each(self, name: _Name) -> Iterator[ir.Value]:
        """One loop over all the entries of an array."""
        number = ir.Input(Scalar.I32, position=self._at)
        with self._loops([number], (math.prod(_shape(name)),)):
            yield number

    def _copy(self, name: _Name, source: _Name) -> None:
        if self._memory[name] is not self._memory[source] and type(source) is not Array:
            with self._each(name) as number:
                self._store(name, number, self._load(source, number))

    def _update(
        self, node: Updated, source: ir.Value, indices: Sequence[ir.Value], part: ir.Value
    ) -> None:
        self._copy(node, source)
        if not shape_of(part):
            self._store(node, self._flat(indices, node.shape), part)
            return
        shape = (*node.shape[: len(indices)], math.prod(shape_of(part)))
        with self._each(part) as number:
            self._store(node, self._flat([*indices, number], shape), self._load(part, number))

    def _list(self, node: Listed, entries: Sequence[ir.Value]) -> None:
        """A loop fills in the commonest entry or all the constants, and the rest follow."""
        names = same_entries(entries)
        ((commonest, count),) = Counter(names).most_common(1)
        constants = [x for x in entries if isinstance(x, ir.Const)]
        done = [False] * len(entries)
        if len(constants) - count > _MOST_UNROLLED:
            done = [isinstance(x, ir.Const) for x in entries]
            numbers = tuple((x if isinstance(x, ir.Const) else constants[0]).value for x in entries)
            with self._each(node) as number:
                self._emit(
                    value := ir.Lookup(node.type, numbers, args=(number,), position=self._at)
                )
                self._store(node, number, value)
        elif count > _MOST_UNROLLED:
            done = [name == commonest for name in names]
            with self._each(node) as number:
                self._store(node, number, entries[names.index(commonest)])
        for k, entry in enumerate(entries):
            if not done[k]:
                self._store(node, index(k), entry)

    def _access(self, node: LoadSlot | StoreSlot, args: tuple[ir.Value, ...]) -> ir.Node:
        """A load or a store of a field or a global, with the constant indices in its slot."""
        owner, slot, at = node.place.owner, node.place.first, node.position
        row = () if isinstance(owner, Register) else args[:1]
        value = () if isinstance(node, LoadSlot) else args[-1:]
        indices, axes = list[ir.Value](), tuple[tuple[int, int], ...]()
        for number, (length, stride) in zip(args[len(row) :], node.place.axes, strict=False):
            if isinstance(number, ir.Const):
                slot += int(number.value) * stride
            else:
                indices.append(number)
                axes += ((length, stride),)
        new: ir.Node
        if isinstance(owner, Register):
            args = (*indices, *value)
            if isinstance(node, LoadSlot):
                new = ir.LoadGlobal(node.type, owner, slot, axes, args=args, position=at)
            else:
                new = ir.StoreGlobal(owner, slot, None, axes, args=args, position=at)
        elif indices:
            slots = _slots(slot, axes)
            args = (*row, self._flat(indices, tuple(length for length, _ in axes)), *value)
            if isinstance(node, LoadSlot):
                new = ir.LoadFieldAt(node.type, owner, slots, args=args, position=at)
            else:
                new = ir.StoreFieldAt(owner, slots, args=args, position=at)
        elif isinstance(node, LoadSlot):
            new = ir.LoadField(node.type, owner, slot, args=row, position=at)
        else:
            new = ir.StoreField(owner, slot, args=(*row, *value), position=at)
        self._emit(new)
        return new


def _slots(first: int, axes: ir.Axes) -> Sequence[int]:
    """The slots along some axes, row by row: a range, if they are evenly spaced."""
    steps = (range(0, length * stride, stride) for length, stride in axes)
    if all(a[1] == b[0] * b[1] for a, b in itertools.pairwise(axes)):
        stride = axes[-1][1]
        return range(first, first + stride * math.prod(length for length, _ in axes), stride)
    return tuple(first + sum(offsets) for offsets in itertools.product(*steps))
