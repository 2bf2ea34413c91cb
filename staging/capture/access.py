"""Attributes and items in staged code: reading them, and assigning to them or to their parts."""

from __future__ import annotations

import functools
import inspect
import operator
from collections import defaultdict
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from relalg.staging import indexing, ir
from relalg.staging.capture.calls import callee, is_users, special
from relalg.staging.capture.operators import inplace
from relalg.staging.errors import StagingError
from relalg.staging.objects import CONTAINERS
from relalg.staging.source import is_library
from relalg.staging.symbols import (
    Composite,
    RowBase,
    Symbol,
    advice_on,
    describe,
    is_symbolic,
    python_type,
)
from relalg.staging.trace import current

_SUPER = operator.attrgetter("__self_class__.__mro__", "__thisclass__")


def _users_property(thing: Any, name: str) -> property | None:
    bases = type(thing).__mro__
    if type(thing) is super:
        bases, after = _SUPER(thing)
        bases = bases[bases.index(after) + 1 :]
    for base in bases:
        if name in vars(base):
            found = vars(base)[name]
            return found if isinstance(found, property) and is_users(base.__module__) else None
    return None


def _is_ours(thing: object) -> bool:
    return isinstance(thing, RowBase | Composite | Symbol) or is_library(type(thing).__module__)


def attribute(thing: Any, name: str) -> Any:
    found, trace = _users_property(thing, name), current()
    if found is not None:
        if type(thing) is super:
            return callee(found.fget)(operator.attrgetter("__self__")(thing))
        trace.guards.attribute(type(thing), name)
        return callee(found.fget)(thing)
    if isinstance(thing, Symbol) and not hasattr(thing, name) and hasattr(python_type(thing), name):
        raise StagingError(f"a {describe(thing)} that depends on the row has no .{name}")
    cached = getattr(type(thing), name, None) if trace.objects.is_local(thing) else None
    if isinstance(cached, functools.cached_property) and name not in vars(thing):
        vars(changing(thing))[name] = callee(cached.func)(thing)
    value = getattr(thing, name)
    if _is_ours(thing) or trace.objects.is_local(thing):
        if _is_users_member(type(thing), name):
            trace.guards.attribute(type(thing), name)
    elif isinstance(thing, ModuleType):
        trace.guards.item(vars(thing), name, f"{thing.__name__}.{name}")
    elif _can_be_rebound(thing, name, value):
        trace.guards.attribute(thing, name)
    return value


def _is_users_member(cls: type[Any], name: str) -> bool:
    """Whether a user's class holds a constant or a method of this name, which may be rebound."""
    for base in cls.__mro__:
        if name in vars(base):
            is_descriptor = hasattr(type(vars(base)[name]), "__set__")
            return is_users(base.__module__) and not is_descriptor
    return False


def _can_be_rebound(thing: object, name: str, value: object) -> bool:
    if isinstance(thing, (*CONTAINERS, tuple, str, super)) and not hasattr(thing, "__dict__"):
        return False
    stored = inspect.getattr_static(thing, name, None)
    if stored is value or isinstance(stored, MemberDescriptorType):
        return True
    if isinstance(value, MethodType | FunctionType):
        return isinstance(stored, FunctionType | staticmethod | classmethod)
    if isinstance(value, int | float | str | tuple | np.generic):  # from a __getattr__, say
        return not is_symbolic(value)
    return not isinstance(value, Symbol) and getattr(thing, name) is value


def item(container: Any, index: Any) -> Any:
    method, trace = special(container, "__getitem__"), current()
    if method is not None:
        return method(index)
    if is_symbolic(index):
        if isinstance(container, np.ndarray):
            return indexing.from_array(container, index)
        if isinstance(container, tuple | list | range):
            return indexing.get(container, index)
    if isinstance(container, defaultdict) and index not in container:
        changing(container)
    if not hasattr(container, "__getitem__") and (advice := advice_on(container)):
        raise StagingError(f"{describe(container)} cannot be indexed{advice}")
    value = container[index]
    if isinstance(container, dict) and not trace.objects.is_local(container):
        trace.guards.item(container, index, f"the item {index!r}")
    is_copy = isinstance(index, slice) and isinstance(container, list)
    return trace.objects.made(value) if is_copy else value


def changing(thing: Any) -> Any:
    current().objects.change(thing)
    return thing


class Place:
    """The target of `a.b[c].d = x`.

    Vectors and structs are values, so assigning to a part makes a new whole, which is assigned in
    its turn, until a field, a Python object or the name `a` takes it.
    """

    def __init__(self, root: Any, rebinds: bool, *steps: tuple[str, Any]) -> None:
        self._rebinds, self._steps, self._began = rebinds, steps, ir.tick()
        self._chain = [root]
        for step in steps[:-1]:
            self._chain.append(_read(self._chain[-1], *step))

    def read(self) -> Any:
        return _read(self._chain[-1], *self._steps[-1])

    def update(self, name: str, old: Any, operand: Any) -> Any:
        whole, (kind, index) = self._chain[-1], self._steps[-1]
        if kind == "[" and is_symbolic(index) and hasattr(whole, "__update_item__"):
            updated = whole.__update_item__(index, name, operand)
            if updated is not None:
                return self._write_back(updated, len(self._steps) - 1)
        return self.assign(inplace(name, old, operand))

    def assign(self, value: Any) -> Any:
        """Return the new value of the root."""
        return self._write_back(value, len(self._steps))

    def _write_back(self, value: Any, depth: int) -> Any:
        trace = current()
        for i in reversed(range(depth)):
            whole, (kind, part) = self._chain[i], self._steps[i]
            if isinstance(whole, Composite):
                change = whole.__with_attribute__ if kind == "." else whole.__with_item__
                value = change(part, value)
            elif type(whole) is tuple and i < len(self._steps) - 1:
                value = tuple(indexing.replaced(whole, part, value))
            else:
                trace.assigning = self._began if i < len(self._steps) - 1 else 0
                _write(whole, kind, part, value)
                trace.assigning = 0
                return self._chain[0]
        if not self._rebinds:
            raise StagingError(
                f"this {describe(value)} is a value that no local name or field holds, so the "
                "change would be lost. Copy it to a local name first; in a method, return the copy"
            )
        return value


def _read(thing: Any, kind: str, part: Any) -> Any:
    return attribute(thing, part) if kind == "." else item(thing, part)


def _write(thing: Any, kind: str, part: Any, value: Any) -> None:
    found = _users_property(thing, part) if kind == "." else None
    if found is not None and found.fset is not None:
        callee(found.fset)(thing, value)
        return
    method = special(thing, "__setitem__" if kind == "[" else "__setattr__")
    if method is not None:
        method(part, value)
        return
    if isinstance(thing, np.ndarray) and thing.dtype != object and is_symbolic((part, value)):
        raise StagingError(
            "a NumPy array cannot be written with values that depend on the row. For results, "
            "use a field; for scratch, a list, a Vec or an Array"
        )
    if not _is_ours(thing):
        changing(thing)
    if kind == ".":
        setattr(thing, part, value)
    elif isinstance(thing, list) and is_symbolic(part):
        thing[:] = indexing.replaced(thing, part, value)
    else:
        thing[part] = value
