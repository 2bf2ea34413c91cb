"""The static part of a call's arguments, called their shape, for which code is specialised.

A shape holds types, constants and the structure of containers, and is the key of the cache of
variants. The numbers and rows in the arguments are passed at launch.
"""

from __future__ import annotations

import inspect
import numbers
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeAlias

from relalg.runtime.context import BaseStore
from relalg.staging import ir
from relalg.staging.ir.types import Scalar, Type
from relalg.staging.source import is_users
from relalg.staging.tracing.guards import same
from relalg.staging.tracing.symbols import Key, Weak, typed
from relalg.staging.tracing.trace import current
from relalg.typed import kinds
from relalg.typed.fields import Field
from relalg.typed.globals import Global
from relalg.typed.kinds import KeyKind, Kind

_PLAIN = str | bytes | numbers.Number | range


class Constant:
    """An argument that the code is specialised for."""

    def __init__(self, value: Any) -> None:
        # A dropped field, set or simulation should free its memory, so the cache must not hold it.
        self.is_weak = isinstance(value, Field | Global) or _is_set(value) or _holds_data(value)
        self.get: Callable[[], Any] = weakref.ref(value) if self.is_weak else lambda: value
        is_plain = isinstance(value, _PLAIN)
        self._hash = hash(value) if is_plain or inspect.ismethod(value) else id(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant):
            return False
        a, b = self.get(), other.get()
        return same(a, b) or (inspect.ismethod(a) and a == b)


@dataclass(frozen=True)
class ArgumentKey:
    """The shape of a tuple, a list or a dict of arguments."""

    container: type[Any]
    shapes: tuple[Shape, ...]
    names: tuple[Hashable, ...] = ()


NO_ARGUMENTS = ArgumentKey(tuple, ())

Shape: TypeAlias = "type[float | int] | Kind | Constant | ArgumentKey"
"""`float` and `int` stand for weakly typed numbers, which take the type of what they meet."""


def _is_set(thing: object) -> bool:
    """Whether it is a set, or a search that is bound to one."""
    return hasattr(type(thing), "__data__") or hasattr(type(thing), "__searches__")


def _holds_data(thing: object) -> bool:
    """Whether an object of the user's has a store or a set, as a simulation does."""
    if not (is_users(type(thing).__module__) and type(thing).__weakrefoffset__):
        return False
    held = getattr(thing, "__dict__", {}).values()
    return any(isinstance(x, BaseStore) or _is_set(x) for x in held)


def symbolic(shape: Shape, declare: Callable[[Type], ir.Input]) -> Any:
    """A value of this shape, with a run-time parameter for each number and each row."""
    if isinstance(shape, type):
        return Weak(declare(Scalar.F64 if shape is float else Scalar.I64))
    if isinstance(shape, Constant):
        if shape.is_weak:
            current().reads.guards.hold_weakly(shape.get())
        return shape.get()
    if isinstance(shape, ArgumentKey):
        items = [symbolic(part, declare) for part in shape.shapes]
        if issubclass(shape.container, dict):
            return dict(zip(shape.names, items, strict=True))
        return getattr(shape.container, "_make", shape.container)(items)
    parts = [
        Key(declare(current().resolve(leaf.type)), leaf.nullable).row()
        if isinstance(leaf, KeyKind)
        else typed(declare(leaf.type))
        for leaf in kinds.leaves(shape)
    ]
    return kinds.assemble(shape, iter(parts))


def weakly_held(shape: object) -> list[Any]:
    """The fields and globals that the code is specialised for; None for one that was dropped."""
    if isinstance(shape, ArgumentKey):
        return [thing for part in shape.shapes for thing in weakly_held(part)]
    return [shape.get()] if isinstance(shape, Constant) and shape.is_weak else []


def is_gone(shape: object) -> bool:
    """Whether a field or a global in this shape has been garbage collected."""
    return any(thing is None for thing in weakly_held(shape))


def object_in(shape: Shape) -> type[Any] | None:
    """The class of the first argument that the code is specialised for by its identity alone."""
    if isinstance(shape, ArgumentKey):
        return next(filter(None, map(object_in, shape.shapes)), None)
    if isinstance(shape, Constant) and not shape.is_weak:
        value = shape.get()
        return None if isinstance(value, _PLAIN | Enum | type | None) else type(value)
    return None
