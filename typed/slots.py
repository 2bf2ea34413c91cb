"""Moves whole values between staged code and the slots of fields, globals and parameters.

A vector, a matrix or an array is also read as arrays of the IR, through which a computed index
reaches one slot. A large one is read only so, and no slot is loaded until it is used.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from relalg.staging import ir
from relalg.staging.capture.convert import is_converted
from relalg.staging.errors import DataError, StagingError
from relalg.staging.ir.array_values import (
    LoadSlot,
    Place,
    StoreSlot,
    Tabulate,
    shape_of,
    strides_of,
)
from relalg.staging.ir.types import NO_ROW, Column, Register, Type
from relalg.staging.source import here, user_frame
from relalg.staging.tracing import arrays, forms, stored
from relalg.staging.tracing.stored import Stored
from relalg.staging.tracing.symbols import Key, is_symbolic, typed
from relalg.staging.tracing.trace import current
from relalg.typed import kinds
from relalg.typed.kinds import KeyKind, Kind, Leaf, Product
from relalg.typed.relations import handle_of
from relalg.typed.tensors import node_for

# The fields and globals that were made by a call, oldest first, for checkpoints to find.
externals = weakref.WeakValueDictionary[int, Any]()
_serials = itertools.count()


def register_external(thing: object) -> None:
    externals[next(_serials)] = thing


def assigned_name(default: str) -> str:
    """The name in `name = Global(...)`, for messages about something that has none of its own."""
    position = here()
    found = re.match(r"([\w.]+)\s*(:[^=]+)?=\s*[\w.]+[(\[]", position.text)
    return found[1] if found else f"the {default} made at {position}"


def _has_axes(kind: Product) -> bool:
    return kind.cls is not tuple and bool(kind.cls.__shape__())


def _is_indexed(kind: Product) -> bool:
    """Whether a computed index into a value is worth an access of its own."""
    return _has_axes(kind) and (len(kind.leaves) > stored.FEW or current().hints.never_selects)


def _type(leaf: Leaf) -> Type:
    return current().resolve(leaf.type) if isinstance(leaf, KeyKind) else leaf.type


def _form(kind: Kind) -> forms.Form:
    """The form of a value of some kind in arrays."""
    if not isinstance(kind, Product):
        return forms.Leaf(_type(kind), nullable=isinstance(kind, KeyKind) and kind.nullable)
    if _has_axes(kind):
        return forms.Indexed(kind.cls, kind.shape, _form(kind.parts[0]))
    return forms.Parts(kind.cls, tuple(map(_form, kind.parts)))


def _with_slots(kind: Product, first: int) -> Iterator[tuple[Kind, int]]:
    """Each part of a kind, with its first slot."""
    for part in kind.parts:
        yield part, first
        first += len(kinds.leaves(part))


def _places(kind: Kind, place: Place) -> Iterator[tuple[Leaf, Place]]:
    """The leaf and the slots of each array that holds a value, which begins at `place`."""
    if not isinstance(kind, Product):
        yield kind, place
    elif _has_axes(kind):
        size = len(kinds.leaves(kind.parts[0]))
        axes = zip(kind.shape, (size * stride for stride in strides_of(kind.shape)), strict=True)
        yield from _places(kind.parts[0], dataclasses.replace(place, axes=(*place.axes, *axes)))
    else:
        for part, first in _with_slots(kind, place.first):
            yield from _places(part, dataclasses.replace(place, first=first))


def _bare(node: ir.Value) -> ir.Value:
    return node.args[0] if isinstance(node, ir.Require) else node


class _Slots:
    """A field on one row, or a global, as one line of staged code reads or writes it."""

    def __init__(self, owner: Column | Register, key: Key | None = None) -> None:
        self._trace, self._position = current(), here()
        self._owner, self._key = owner, key
        self._row = () if key is None else (key.followed(),)
        self._uses_arrays = self._trace.uses_arrays and (key is None or self._trace.indexes_fields)

    def load(self, kind: Kind, first: int = 0) -> Any:
        if not isinstance(kind, Product):
            return self._scalar(kind, first)
        whole = None
        if self._uses_arrays and _is_indexed(kind):
            places = list(_places(kind, Place(self._owner, first, ())))
            nodes = (
                arrays.tabulate(x.shape, functools.partial(self._at, leaf, x)) for leaf, x in places
            )
            whole = Stored(kind.shape, _form(kind.parts[0]), tuple(nodes))
            # A test of a nullable key holds for the next read only if both are of a known slot.
            is_tested = any(isinstance(leaf, KeyKind) and leaf.nullable for leaf, _ in places)
            if len(kind.leaves) > stored.SMALL and not is_tested:
                return kind.cls.__assemble__(whole)
        parts = [self.load(part, slot) for part, slot in _with_slots(kind, first)]
        if kind.cls is tuple:
            return tuple(parts)
        return kind.cls.__assemble__(parts if whole is None else stored.both(parts, whole))

    def _required(self, leaf: Leaf, load: ir.Value) -> ir.Value:
        self._trace.emit(load)
        if not isinstance(leaf, KeyKind) or leaf.nullable:
            return load
        message = f"{self._owner} is used, but was never loaded or written"
        check = ir.Require(load.type, DataError, message, args=(load,), position=self._position)
        return self._trace.emit(check)

    def _at(self, leaf: Leaf, place: Place, indices: arrays.Indices) -> ir.Value:
        load = LoadSlot(_type(leaf), place, args=(*self._row, *indices), position=self._position)
        return self._required(leaf, load)

    def _scalar(self, leaf: Leaf, slot: int) -> Any:
        trace, owner, position = self._trace, self._owner, self._position
        if isinstance(owner, Register):
            return typed(trace.emit(ir.LoadGlobal(leaf.type, owner, slot, position=position)))
        load = ir.LoadField(_type(leaf), owner, slot, args=self._row, position=position)
        node = self._required(leaf, load)
        if not isinstance(leaf, KeyKind):
            return typed(node)
        assert self._key is not None
        loaded = Key(node, leaf.nullable, (owner, slot, self._key.path))
        frame = user_frame()
        if loaded.may_be_none(trace.facts) and not (frame and is_converted(frame.f_code)):
            trace.untested = loaded.path, position
        return loaded.row()

    def store(self, kind: Kind, value: Any) -> list[int]:
        """Write a value. Return the slots that are then known to hold a row."""
        present: list[int] = []
        for place, node in list(self._nodes(kind, value, 0, present)):
            self._write(place, node)
        return present

    def _nodes(
        self, kind: Kind, value: Any, first: int, present: list[int]
    ) -> Iterator[tuple[Place, ir.Value]]:
        place = Place(self._owner, first, ())
        if not isinstance(kind, Product):
            (part,) = kinds.split(kind, value, self._owner.name)
            yield place, self._node(kind, part)
            if hasattr(part, "__row__") and not part.__row__.may_be_none(self._trace.facts):
                present.append(first)
            return
        parts = kinds.parts_for(kind, value, self._owner.name)
        if self._uses_arrays and _is_indexed(kind) and (whole := _arrays(kind, value, parts)):
            yield from zip((inner for _, inner in _places(kind, place)), whole, strict=True)
            return
        for (inner, slot), part in zip(_with_slots(kind, first), parts, strict=True):
            yield from self._nodes(inner, part, slot, present)

    def _node(self, leaf: Leaf, part: Any) -> ir.Value:
        if not isinstance(leaf, KeyKind):
            return node_for(part)
        if part is None:
            return ir.Const(_type(leaf), NO_ROW)
        key = handle_of(part, self._owner.name)
        assert isinstance(key, Key)
        if key.table is not _type(leaf):
            raise StagingError(f"{self._owner} leads to {_type(leaf)}, not {key.table}")
        return key.node if leaf.nullable else key.followed()

    def _is_untouched(self, place: Place, node: ir.Value) -> bool:
        """Whether slots are only being written back, because another component was assigned."""
        load = _bare(node.args[0] if isinstance(node, Tabulate) else node)
        if not 0 < self._trace.assigning < load.born:
            return False
        if isinstance(node, Tabulate):
            is_whole = load.args[len(self._row) :] == node.numbers
            return isinstance(load, LoadSlot) and load.place == place and is_whole
        if isinstance(load, ir.LoadField | ir.LoadGlobal):
            source = load.column if isinstance(load, ir.LoadField) else load.register
            return source is self._owner and load.slot == place.first
        return False

    def _write(self, place: Place, node: ir.Value) -> None:
        emit, owner, position = self._trace.emit, self._owner, self._position
        changes = arrays.changes_since(node, functools.partial(self._is_untouched, place))
        for indices, part in [((), node)] if changes is None else changes:
            if place.axes:
                with arrays.each_index(shape_of(part)) as inner:
                    entry = arrays.part_of(part, inner) if inner else part
                    args = (*self._row, *indices, *inner, entry)
                    emit(StoreSlot(place, args=args, position=position))
            elif isinstance(owner, Register):
                emit(ir.StoreGlobal(owner, place.first, args=(part,), position=position))
            else:
                emit(ir.StoreField(owner, place.first, args=(*self._row, part), position=position))


def _arrays(kind: Product, value: Any, parts: Sequence[Any]) -> Sequence[ir.Value]:
    """The arrays of a value that a loop is to store: one that is in arrays, or a large fill."""
    form = _form(kind)
    assert isinstance(form, forms.Indexed)
    wanted = [leaf for leaf, _ in stored.array_leaves(form)]
    if isinstance(parts, Stored):
        given = (leaf for leaf, _ in stored.array_leaves(parts.item))
        pairs = zip(wanted, given, strict=True)
        fits = all(a.type is b.type and a.nullable >= b.nullable for a, b in pairs)
        return parts.arrays if fits else ()  # else key by key, to find the one that does not fit
    if forms.has_keys(form) or len(kind.leaves) <= stored.LARGE or isinstance(parts, stored.Both):
        return ()
    # A loop over constants is short, but one over many scalars has to store each of them first.
    is_short = len({id(part) for part in parts if is_symbolic(part)}) <= len(parts) // 4
    return stored.to_nodes(form, value) if is_short and not current().assigning else ()


def _goes_through(path: Hashable, column: Column) -> bool:
    return isinstance(path, tuple) and (path[0] is column or _goes_through(path[-1], column))


def load_field(column: Column, key: Key) -> Any:
    return _Slots(column, key).load(column.kind)


def store_field(column: Column, key: Key, value: Any) -> None:
    trace, present = current(), _Slots(column, key).store(column.kind, value)
    if trace.facts or present:
        kept = (fact for fact in trace.facts if not _goes_through(fact, column))
        trace.facts = frozenset([*kept, *((column, slot, key.path) for slot in present)])


def load_global(register: Register, kind: Kind) -> Any:
    return _Slots(register).load(kind)


def store_global(register: Register, kind: Kind, value: Any) -> None:
    _Slots(register).store(kind, value)
