"""Moves whole values between staged code and the slots of fields, globals and parameters."""

from __future__ import annotations

import itertools
import re
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

from relalg.staging import ir
from relalg.staging.capture.convert import is_converted
from relalg.staging.errors import DataError, StagingError
from relalg.staging.ir.types import NO_ROW, Column, Register, Scalar
from relalg.staging.source import here, user_frame
from relalg.staging.tracing.symbols import Key, node_of, typed
from relalg.staging.tracing.trace import const, current
from relalg.typed import kinds
from relalg.typed.kinds import KeyKind, Kind
from relalg.typed.relations import handle_of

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


def _nodes(kind: Kind, value: Any, place: str) -> Iterator[ir.Value]:
    trace = current()
    for leaf, part in zip(kinds.leaves(kind), list(kinds.split(kind, value, place)), strict=True):
        if not isinstance(leaf, KeyKind):
            yield const(Scalar.BOOL, part) if isinstance(part, bool) else node_of(part)
        elif part is None:
            yield ir.Const(trace.resolve(leaf.type), NO_ROW)
        else:
            key = handle_of(part, place)
            assert isinstance(key, Key)
            if key.table is not trace.resolve(leaf.type):
                raise StagingError(f"{place} leads to {trace.resolve(leaf.type)}, not {key.table}")
            yield key.node if leaf.nullable else key.followed()


def _is_untouched(node: ir.Value, owner: Column | Register, slot: int) -> bool:
    """Whether a slot is only being written back, because another component was assigned."""
    load = node.args[0] if isinstance(node, ir.Require) else node
    if (
        not isinstance(load, ir.LoadField | ir.LoadGlobal)
        or not 0 < current().assigning < load.born
    ):
        return False
    source = load.column if isinstance(load, ir.LoadField) else load.register
    return source is owner and load.slot == slot


def load_field(column: Column, key: Key) -> Any:
    trace, row, position = current(), key.followed(), here()
    parts: list[Any] = []
    for slot, leaf in enumerate(kinds.leaves(column.kind)):
        kind = trace.resolve(leaf.type) if isinstance(leaf, KeyKind) else leaf.type
        node: ir.Value = trace.emit(
            ir.LoadField(kind, column, slot, args=(row,), position=position)
        )
        if not isinstance(leaf, KeyKind):
            parts.append(typed(node))
            continue
        if not leaf.nullable:
            message = f"{column} is used, but was never loaded or written"
            node = trace.emit(ir.Require(kind, DataError, message, args=(node,), position=position))
        loaded = Key(node, leaf.nullable, (column, slot, key.path))
        frame = user_frame()
        if loaded.may_be_none(trace.facts) and not (frame and is_converted(frame.f_code)):
            trace.untested = loaded.path, position
        parts.append(loaded.row())
    return kinds.assemble(column.kind, iter(parts))


def _goes_through(path: Hashable, column: Column) -> bool:
    return isinstance(path, tuple) and (path[0] is column or _goes_through(path[-1], column))


def store_field(column: Column, key: Key, value: Any) -> None:
    trace, row, position = current(), key.followed(), here()
    nodes = list(_nodes(column.kind, value, column.name))
    for slot, node in enumerate(nodes):
        if not _is_untouched(node, column, slot):
            trace.emit(ir.StoreField(column, slot, args=(row, node), position=position))
    if any(isinstance(leaf, KeyKind) for leaf in kinds.leaves(column.kind)):
        present = [
            (column, slot, key.path)
            for slot, part in enumerate(kinds.split(column.kind, value, column.name))
            if hasattr(part, "__row__") and not part.__row__.may_be_none(trace.facts)
        ]
        kept = (fact for fact in trace.facts if not _goes_through(fact, column))
        trace.facts = frozenset([*kept, *present])


def load_global(register: Register, kind: Kind) -> Any:
    trace, position = current(), here()
    nodes = [
        trace.emit(ir.LoadGlobal(scalar, register, slot, position=position))
        for slot, scalar in enumerate(register.slots)
    ]
    return kinds.assemble(kind, map(typed, nodes))


def store_global(register: Register, kind: Kind, value: Any) -> None:
    trace, position = current(), here()
    for slot, node in enumerate(_nodes(kind, value, register.name)):
        if not _is_untouched(node, register, slot):
            trace.emit(ir.StoreGlobal(register, slot, args=(node,), position=position))
