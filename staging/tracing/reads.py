"""Finds the Python state that staging depends on, and guards it.

Code can reach only what its names, its imports and its arguments lead to. Rewritten code reports
its own `Uses` of those. Any other function of the user's is followed through its bytecode.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import numbers
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import CellType, FunctionType
from typing import Any

import numpy as np

from relalg.staging.source import is_users
from relalg.staging.tracing import bytecode, reachability
from relalg.staging.tracing.bytecode import Loaded
from relalg.staging.tracing.guards import MISSING, contents
from relalg.staging.tracing.reachability import is_followed, is_ours, is_stored
from relalg.staging.tracing.uses import ADDS, CONTAINERS, ITERATES, Uses


class PythonReads(Uses):
    """What one piece of staged code has read. `is_local` tells what staging itself has made."""

    def __init__(self, is_local: Callable[[object], bool] = lambda _: False) -> None:
        super().__init__(is_local)
        self._followed: dict[Hashable, object] = {}
        self._importers: dict[Hashable, tuple[FunctionType, bool]] = {}
        self._names: set[str] = set()  # attributes that were read from unknown objects

    def function(self, function: FunctionType) -> None:
        """A rewritten function is called. It reports what it does with the values of its names."""
        for name in bytecode.global_names(function.__code__):
            self.load_global(function.__globals__, name).used()
        names = function.__code__.co_freevars
        for name, cell in zip(names, function.__closure__ or (), strict=True):
            self.load_cell(cell, name).used()
        self._definition(function, is_rewritten=True)

    def _definition(self, function: FunctionType, *, is_rewritten: bool) -> None:
        self._importers[function.__code__, id(function.__globals__)] = function, is_rewritten
        if self._is_local(function):
            return
        read = functools.partial(getattr, function, "__code__")  # a reloader swaps it in place
        self.guards.value(id(function), f"the code of {function.__name__}", read)
        if function.__defaults__:
            self.guards.attribute(function, "__defaults__")
        if function.__kwdefaults__:
            self.guards.attribute(function, "__kwdefaults__")
            self.iterated(function.__kwdefaults__)

    def _follow(
        self, function: FunctionType, args: Sequence[Any] | None, kwargs: Mapping[str, Any]
    ) -> None:
        given = (*(args or ()), *kwargs.values())
        key = id(function), args is None, *kwargs, *map(_identity, given)
        if key in self._followed:
            return
        if any(map(self._is_local, (function, *given))):  # they may yet change, so follow each call
            key = id(function), "open"
            if key in self._followed:  # a recursive call
                self.escape(given)
                return
        self._followed[key] = function, given
        self._definition(function, is_rewritten=False)
        try:
            bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)  # type: ignore[misc]
        except TypeError:
            self.escape((given, function.__defaults__, function.__kwdefaults__))
            arguments = {}
        else:
            bound.apply_defaults()
            arguments = bound.arguments
        bytecode.follow(function, arguments, _Observer(self))
        self._followed.pop((id(function), "open"), None)

    def load_global(self, names: dict[str, Any], name: str) -> Loaded:
        builtins = names.get("__builtins__", {})
        value = names.get(name, getattr(builtins, "__dict__", builtins).get(name, MISSING))
        return Loaded(value, lambda: self.guards.item(names, name, name))

    def load_cell(self, cell: CellType, name: str) -> Loaded:
        if self._is_local(cell):
            return Loaded(contents(cell))
        return Loaded(contents(cell), lambda: self.guards.cell(cell, name))

    def load_attribute(self, owner: Any, name: str) -> Loaded:
        if owner is MISSING:
            self._names.add(name)
            return Loaded()
        stored = inspect.getattr_static(owner, name, MISSING)
        if (
            isinstance(stored, property)
            and is_followed(stored.fget)
            and not isinstance(owner, type)
        ):
            self.class_member(owner, name)
            return self.call(stored.fget, (owner,), {})
        if is_ours(stored) and hasattr(type(stored), "__get__") and is_ours(owner):
            return Loaded()
        if stored is not MISSING and not is_stored(owner, name):
            self.escape(owner)  # a descriptor, which must not be run before its time
            return Loaded()
        value = MISSING
        with contextlib.suppress(Exception):  # the path to here may never be taken
            value = getattr(owner, name)
        return Loaded(value, lambda: self.attribute(owner, name, value))

    def load_item(self, container: Any, index: Any) -> Loaded:
        if type(index) in (int, str) and type(container) in (dict, list, tuple, np.ndarray):
            value = MISSING
            with contextlib.suppress(LookupError, TypeError):
                value = container[index]
            return Loaded(value, lambda: self.item(container, index))
        self.escape((container, index))
        return Loaded()

    def seal(self, published: Iterable[object] = (), bases: Sequence[type[Any]] = ()) -> None:
        """End the tracking, and record what the guards see.

        Staging made the `published` objects, and left them where others can change them. Rows and
        other symbolic values are of subclasses of `bases`.
        """
        self._is_local = lambda _: False
        self.escape(tuple(published))
        while self._importers or self._names:
            importers, self._importers = self._importers, {}
            for function, is_rewritten in importers.values():
                self._imported(function, is_rewritten=is_rewritten)
            names, self._names = self._names, set()
            self._read_from_unknown(names, bases)
        self.guards.seal()

    def _imported(self, function: FunctionType, *, is_rewritten: bool) -> None:
        """Guard a function's imports, which have been made only once it has run."""
        for name, taken in bytecode.imports(function):
            module = sys.modules.get(name)
            if module is None or not is_users(name):
                continue
            self.guards.item(sys.modules, name, f"the module {name}")
            values = [self.load_attribute(module, each).used() for each in taken]
            if not is_rewritten:
                self.escape(tuple(values) if taken else module)

    def _read_from_unknown(self, names: set[str], bases: Sequence[type[Any]]) -> None:
        """Guard the methods of rows and structs with these names.

        Other unknown objects have escaped.
        """
        for cls in reachability.subclasses(bases) if names else ():
            for name in names & vars(cls).keys() if is_users(cls.__module__) else ():
                if not is_ours(member := vars(cls)[name]):
                    self.guards.attribute(cls, name)
                    self.escape(member)


class _Observer:
    """Passes what the bytecode does on to `PythonReads`.

    The interpreter loses track of what a call returns, so all that it may return has to escape.
    """

    def __init__(self, reads: PythonReads) -> None:
        self._reads, self.escape = reads, reads.escape
        self.load_global, self.load_cell = reads.load_global, reads.load_cell
        self.load_attribute, self.load_item = reads.load_attribute, reads.load_item

    def store_attribute(self, owner: Any, name: str) -> None:
        stored = inspect.getattr_static(type(owner), name, None)
        if isinstance(stored, property) or is_followed(type(owner).__setattr__):
            self.escape((owner, stored))

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Loaded:
        owner, first = getattr(function, "__self__", None), args[0] if args else MISSING
        if function is importlib.import_module and isinstance(first, str):
            return Loaded(sys.modules.get(first, MISSING))
        if function is getattr and len(args) > 1 and isinstance(args[1], str):
            self.escape(tuple(args[2:]))
            return self.load_attribute(first, args[1])
        if type(owner) is dict and function.__name__ == "get" and type(first) in (int, str):
            self.escape(tuple(args[1:]))
            return self.load_item(owner, first)
        if function is type and len(args) == 1 and first is not MISSING:
            return Loaded(type(first))
        result = self._reads.call(function, args, kwargs)
        if reachability.only_stores(function, args):
            self.escape((*args, *kwargs.values()))
        elif function is super or function is functools.partial or id(function) in ITERATES:
            self.escape(() if function is len else (*args, *kwargs.values()))
        elif type(owner) in CONTAINERS:
            self.escape((None if function.__name__ in ADDS else owner, *args))
        return result


def _identity(thing: object) -> Hashable:
    """A key for an argument.

    Numbers and rows go by their type, since following each would find the same.
    """
    is_alike = isinstance(thing, numbers.Number) or is_ours(thing)
    return id(type(thing) if is_alike else thing)
