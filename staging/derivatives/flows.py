"""Finds which fields and globals a launch's results depend on differentiably."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from relalg.staging import ir
from relalg.staging.derivatives.activity import Dependences, Load, Store, reached
from relalg.staging.derivatives.drafts import Draft
from relalg.staging.derivatives.structured import structured
from relalg.staging.errors import StagingError
from relalg.staging.ir.types import Column, Register, Scalar, Type
from relalg.staging.passes.descents import expand_descents
from relalg.staging.passes.rebuild import rebuild_block

Target: TypeAlias = Column | Register


class Flows(NamedTuple):
    """`sources` has, for each changed target, those on whose earlier values it depends.

    That includes itself, if any of its old value may survive on a row of the launch.
    """

    sources: dict[Target, frozenset[Target]]
    overwritten: frozenset[Target]


def flows_of(program: ir.Program) -> Flows:
    body, state = with_local_state(program)
    flow, stores = Dependences(body), defaultdict[Target, list[Store]](list)
    for node in ir.walk(body):
        if isinstance(node, Store):
            stores[target_of(node)].append(node)
    sources, overwritten = dict[Target, frozenset[Target]](), set[Target]()
    for target, nodes in stores.items():
        found = {target_of(x) for x in reached(flow.slopes, nodes) if isinstance(x, Load)}
        old = reached(flow.choices, (x.args[-1] for x in nodes))
        is_indexed = any(len(x.args) > 1 + isinstance(target, Column) for x in nodes)
        survives = any(isinstance(x, Load) and target_of(x) is target for x in old)
        if target in state and not is_indexed and not survives:
            overwritten.add(target)
        else:
            found.add(target)
        sources[target] = frozenset(found)
    return Flows(sources, frozenset(overwritten))


def target_of(node: Load | Store) -> Target:
    return node.register if isinstance(node, ir.LoadGlobal | ir.StoreGlobal) else node.column


def with_local_state(program: ir.Program) -> tuple[ir.Block, set[Target]]:
    """The structured body, and the targets that each row writes for itself.

    All slots of those are loaded at the start and stored at the end, and nowhere else.
    """
    nodes = [x for x in ir.walk(program.body) if isinstance(x, Load | Store)]
    stores = [x for x in nodes if isinstance(x, Store)]
    written = {target_of(x): x for x in stores if program.kind == "scalar" or not x.reduction}
    for node in nodes:
        is_own = program.kind == "scalar" or node.args[:1] == (program.row,)
        if target_of(node) in written and not is_own:
            raise StagingError(
                f"{program.name} cannot be differentiated as a kernel, since it writes "
                f"{target_of(node)} and reaches it on another row\n{node.position.quote()}"
            )
    indexed = {target_of(x) for x in nodes if _indices(x)}
    start, end, homes = Draft(), Draft(), dict[Target, _Home]()
    for target, store in written.items():
        start.position = end.position = store.position
        homes[target] = _Home(target, program.row, is_indexed=target in indexed)
        homes[target].connect(start, end)

    def replace(_: ir.Node, node: ir.Node) -> Sequence[ir.Node]:
        if isinstance(node, Load | Store) and target_of(node) in homes:
            return homes[target_of(node)].access(node)
        return (node,)

    body = rebuild_block(expand_descents(program).body, replace)
    return structured((*start.finished(), *body, *end.finished()))[0], set(written)


def _indices(node: Load | Store) -> tuple[ir.Value, ...]:
    place = node.args[:-1] if isinstance(node, Store) else node.args
    return place[isinstance(target_of(node), Column) :]


def runs_of(target: Target) -> Iterator[tuple[Type, range]]:
    """The runs of slots that have one type."""
    first = 0
    for kind, run in itertools.groupby(target.slots):
        yield kind, (slots := range(first, first + len(list(run))))
        first = slots.stop


def load_at(code: Draft, target: Target, row: ir.Value, slots: range, at: ir.Value | int) -> Load:
    """Load the slot `slots[at]` of a global, or of a field on a row."""
    kind, position = target.slots[slots[0]], code.position
    node: Load
    if isinstance(target, Register) and isinstance(at, int):
        node = ir.LoadGlobal(kind, target, slots[at], position=position)
    elif isinstance(target, Column) and isinstance(at, int):
        node = ir.LoadField(kind, target, slots[at], args=(row,), position=position)
    elif isinstance(target, Register):
        assert not isinstance(at, int)
        axes = ((len(slots), 1),)
        node = ir.LoadGlobal(kind, target, slots[0], axes, args=(at,), position=position)
    else:
        assert not isinstance(at, int)
        node = ir.LoadFieldAt(kind, target, slots, args=(row, at), position=position)
    return code.emit(node)


def store_like(
    access: Load | Store,
    target: Target,
    args: Sequence[ir.Value],
    reduction: ir.Reduction | None = None,
) -> Store:
    """A store to the slot of another target that an access has in its own."""
    args, at = tuple(args), access.position
    if isinstance(access, ir.LoadGlobal | ir.StoreGlobal):
        assert isinstance(target, Register)
        return ir.StoreGlobal(target, access.slot, reduction, access.axes, args=args, position=at)
    assert isinstance(target, Column)
    if isinstance(access, ir.LoadField | ir.StoreField):
        return ir.StoreField(target, access.slot, reduction, args=args, position=at)
    return ir.StoreFieldAt(target, access.slots, reduction, args=args, position=at)


def load_like(access: Load | Store, target: Target, place: Sequence[ir.Value]) -> Load:
    args, at = tuple(place), access.position
    if isinstance(access, ir.LoadGlobal | ir.StoreGlobal):
        assert isinstance(target, Register)
        kind = target.slots[access.slot]
        return ir.LoadGlobal(kind, target, access.slot, access.axes, args=args, position=at)
    assert isinstance(target, Column)
    if isinstance(access, ir.LoadField | ir.StoreField):
        return ir.LoadField(target.slots[access.slot], target, access.slot, args=args, position=at)
    slots = access.slots
    return ir.LoadFieldAt(target.slots[slots[0]], target, slots, args=args, position=at)


class _Home:
    """The variables that hold a target's slots or, if it `is_indexed`, an array for each type."""

    def __init__(self, target: Target, row: ir.Value, *, is_indexed: bool) -> None:
        self._target, self._row, self._is_indexed = target, row, is_indexed
        self._variables = [ir.Variable(kind) for kind in target.slots]
        self._arrays = {kind: ir.LocalArray(kind, len(target.slots)) for kind in target.slots}

    def connect(self, start: Draft, end: Draft) -> None:
        target, row = self._target, self._row
        for kind, slots in runs_of(target):
            if not self._is_indexed:
                for k, variable in enumerate(self._variables[slots.start : slots.stop]):
                    start.assign(variable, load := load_at(start, target, row, slots, k))
                    end.emit(store_like(load, target, (*load.args, end.read(variable))))
                continue
            with start.each(0, len(slots)) as (code, index):
                load = load_at(code, target, row, slots, index)
                code.set_element(self._arrays[kind], code.op("add", index, slots.start), load)
            with end.each(0, len(slots)) as (code, index):
                value = code.element(self._arrays[kind], code.op("add", index, slots.start))
                code.emit(store_like(load, target, (*load.args[:-1], index, value)))

    def access(self, node: Load | Store) -> ir.Block:
        code = Draft()
        code.position = node.position
        first = node.slots[0] if isinstance(node, ir.LoadFieldAt | ir.StoreFieldAt) else node.slot
        array, variable = self._arrays[self._target.slots[first]], self._variables[first]
        index = self._slot(code, node)
        old = code.element(array, index) if self._is_indexed else code.read(variable)
        if isinstance(node, Store):
            new = code.op(node.reduction, old, node.args[-1]) if node.reduction else node.args[-1]
            code.set_element(array, index, new) if self._is_indexed else code.assign(variable, new)
        return code.finished()

    def _slot(self, code: Draft, node: Load | Store) -> ir.Value:
        if isinstance(node, ir.LoadFieldAt | ir.StoreFieldAt):
            slots, index = node.slots, node.args[1]
            if isinstance(slots, range):
                return code.op("add", code.op("mul", index, slots.step), slots.start)
            numbers = tuple(map(Scalar.I32.dtype.type, slots))
            return code.emit(ir.Lookup(Scalar.I32, numbers, args=(index,)))
        slot: ir.Value = code.const(node.slot)
        for (_, stride), index in zip(getattr(node, "axes", ()), _indices(node), strict=True):
            slot = code.op("add", slot, code.op("mul", index, stride))
        return slot
