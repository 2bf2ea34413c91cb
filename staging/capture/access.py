"""Implements attributes and items in staged code: reading them, and assigning to them."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from typing import Any

import numpy as np

from relalg.staging import ir
from relalg.staging.capture.calls import callee, special
from relalg.staging.capture.operators import inplace
from relalg.staging.capture.updates import updated
from relalg.staging.errors import StagingError
from relalg.staging.source import is_users
from relalg.staging.tracing import indexing, symbolic_arrays
from relalg.staging.tracing.guards import MISSING
from relalg.staging.tracing.reachability import is_ours, is_stored
from relalg.staging.tracing.symbols import (
    Composite,
    Symbol,
    advice_on,
    describe,
    is_symbolic,
    key_of,
    python_type,
)
from relalg.staging.tracing.trace import current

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


def attribute(thing: Any, name: str) -> Any:
    """Read an attribute, rewriting a user's property and recording the read for the guards."""
    found, trace = _users_property(thing, name), current()
    if found is not None:
        if type(thing) is super:
            bases, thing = _SUPER(thing)[0], operator.attrgetter("__self__")(thing)
            for base in bases:
                if vars(base).get(name) is found:
                    trace.reads.guards.attribute(base, name)
        trace.reads.class_member(thing, name)
        return callee(found.fget)(thing)
    if isinstance(thing, Symbol) and not hasattr(thing, name) and hasattr(python_type(thing), name):
        raise StagingError(f"a {describe(thing)} that depends on the row has no .{name}")
    if isinstance(thing, symbolic_arrays.SymbolicArray):
        if name not in symbolic_arrays.ATTRIBUTES and hasattr(thing, name):
            raise symbolic_arrays.refusal(f".{name}")
        return iter(thing.reshape(-1)) if name == "flat" else getattr(thing, name)
    cached = getattr(type(thing), name, None) if trace.objects.is_local(thing) else None
    if isinstance(cached, functools.cached_property) and name not in vars(thing):
        vars(changing(thing))[name] = callee(cached.func)(thing)
    value = MISSING
    try:
        value = getattr(thing, name)
    finally:
        trace.reads.attribute(thing, name, value)
    return value


def item(container: Any, index: Any) -> Any:
    """Read an item, by a plain or a symbolic index, and record the read for the guards."""
    method, trace = special(container, "__getitem__"), current()
    if method is not None:
        return method(index)
    trace.reads.item(container, index)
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
    is_copy = isinstance(index, slice) and isinstance(container, list)
    return trace.objects.made(value) if is_copy else value


def changing(thing: Any) -> Any:
    current().objects.change(thing)
    return thing


class AssignmentTarget:
    """The target of `a.b[c].d = x`.

    Vectors and structs are values, so assigning to a part makes a new whole, which is assigned in
    its turn, until a field, a Python object or the name `a` takes it.
    """

    def __init__(self, root: Any, rebinds: bool, *steps: tuple[str, Any]) -> None:
        self._rebinds, self._began = rebinds, ir.tick()
        self._chain, self._steps = [root], list[tuple[str, Any]]()
        for kind, part in steps:
            if self._steps:
                self._chain.append(self.read())
            whole = self._chain[-1]
            if kind == "[" and isinstance(whole, Composite) and not special(whole, "__getitem__"):
                part = indexing.once(part, whole.__shape__())
            self._steps.append((kind, part))

    def read(self) -> Any:
        return _read(self._chain[-1], *self._steps[-1])

    def update(self, name: str, old: Any, operand: Any) -> Any:
        new = inplace(name, old, operand)
        if name != "MatMult" and (block := self._stored_block()):
            block.check(new)
            for at, part in block.entries(operand):
                target = self._entry(at)
                target.update(name, target.read(), part)
            return self._chain[0]
        if (i := self._selecting_step()) is not None:

            def assigned(whole: Any, part: Any) -> Any:
                return AssignmentTarget(whole, True, *self._steps[i:]).assign(part)

            if (whole := updated(self._chain[i], assigned, old, name, operand)) is not None:
                return self._write_back(whole, i)
        return self.assign(new)

    def _selecting_step(self) -> int | None:
        """The first step whose computed index is reached by selects, which would hide a reduction.

        Any but a last, plain index is looked for only once staging has failed without it.
        """
        hints, last = current().hints, len(self._steps) - 1
        is_thorough = (hints.never_selects or hints.plain) and self._is_stored()
        for i in range(self._holder() + 1 if is_thorough else last, last + 1):
            whole, (kind, index) = self._chain[i], self._steps[i]
            if kind != "[" or not isinstance(whole, Composite) or special(whole, "__getitem__"):
                continue
            indices = index if isinstance(index, tuple) else (index,)
            if not is_thorough and any(isinstance(x, slice) for x in indices):
                continue
            starts = [x.start if isinstance(x, slice) else x for x in indices]
            if len(whole.__shape__()) == 1:  # a symmetric matrix makes one position of two
                starts = [x for x in starts if is_symbolic(x)]
            if is_symbolic(starts) and not indexing.is_one_access(whole, starts):
                return i
        return None

    def assign(self, value: Any) -> Any:
        """Return the new value of the root."""
        if not (block := self._stored_block()):
            return self._write_back(value, len(self._steps))
        for at, part in block.entries(block.check(value)):
            self._entry(at).assign(part)
        return self._chain[0]

    def _holder(self) -> int:
        """The last link of the chain that is no value, and so stores the rest. -1 if none is."""
        links = enumerate(self._chain)
        return max((i for i, x in links if not isinstance(x, Composite | tuple)), default=-1)

    def _is_stored(self) -> bool:
        """Whether the target is in a field or a global."""
        if (i := self._holder()) < 0:
            return False
        holder, (kind, part) = self._chain[i], self._steps[i]
        is_computed = kind == "." and _users_property(holder, part) is not None
        return not is_computed and bool(key_of(holder) or is_ours(holder))

    def _stored_block(self) -> Any:
        """The target, if it is a block of a field or a global that is written entry by entry.

        It is then changed in place, and the update of each entry can be a reduction.
        """
        whole, (kind, index) = self._chain[-1], self._steps[-1]
        if kind != "[" or not hasattr(type(whole), "__addressed_block__") or not self._is_stored():
            return None
        return whole.__addressed_block__(index)

    def _entry(self, index: Any) -> AssignmentTarget:
        i = self._holder()
        return AssignmentTarget(self._chain[i], False, *self._steps[i:-1], ("[", index))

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


def _only_stores(thing: Any, kind: str, part: Any) -> bool:
    """Whether an assignment is sure to leave the value unread."""
    if kind == ".":
        return is_stored(thing, part)
    return type(thing) in (list, dict) and type(part) in (int, str)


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
        raise symbolic_arrays.not_writable()
    if isinstance(thing, np.ndarray) or not is_ours(thing):
        changing(thing)
    if isinstance(thing, np.ndarray) or is_ours(thing) or not _only_stores(thing, kind, part):
        current().reads.escape((part, value))
    if kind == ".":
        setattr(thing, part, value)
    elif isinstance(thing, list) and is_symbolic(part):
        thing[:] = indexing.replaced(thing, part, value)
    else:
        thing[part] = value
