"""Finds the Python state that staging depends on, and guards it.

Code can reach only what its names, its imports and its arguments lead to. Where a use of an object
is understood, as `cfg.dt` is, just the part that it reads is guarded. Any other use makes the
object *escape*, and all that can be reached from it is guarded. So a route that nothing here knows
of, such as `copy.copy` or a `ChainMap`, can cause a needless restaging, but not a stale value.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import numbers
import os
import sys
import types
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from relalg.staging.errors import StaleValueWarning
from relalg.staging.source import is_users, user_depth
from relalg.staging.tracing import bytecode, reachability
from relalg.staging.tracing.bytecode import Loaded
from relalg.staging.tracing.guards import MISSING, Guards, contents, members, same
from relalg.staging.tracing.reachability import is_followed, is_inert, is_ours, is_stored

MOST_OBJECTS = 10_000  # that one escape may lead to

_CONTAINERS = (list, dict, set, deque, defaultdict)
_DICT_VIEWS: tuple[type[Any], ...] = (type({}.keys()), type({}.values()), type({}.items()))

# What is known of built-ins makes guards fewer. Leaving one out costs only precision.
_READS_NO_STATE = {*map(id, (callable, id, isinstance, issubclass, super, type, functools.partial))}
_ITERATES = {*map(id, (enumerate, iter, len, list, next, reversed, tuple, zip))}
_MEASURES = {*map(id, (len, np.ndim, np.shape, np.size))}
_ADDS = ("append", "appendleft", "insert", "clear")
_READS_ITEMS = ("copy", "items", "keys", "values", "pop", "popleft")


class PythonReads:
    """What one piece of staged code has read. `is_local` tells what staging itself has made."""

    def __init__(self, is_local: Callable[[object], bool] = lambda _: False) -> None:
        self.guards, self._is_local = Guards(), is_local
        self._escaped: dict[int, object] = {}  # holding each object keeps its id unique
        self._followed: dict[Hashable, object] = {}
        self._importers: dict[Hashable, tuple[FunctionType, bool]] = {}
        self._names: set[str] = set()  # attributes that were read from unknown objects

    # Uses that are understood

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

    def attribute(self, owner: Any, name: str, value: Any) -> None:
        """`owner.name` gave `value`, which is `MISSING` if there is no such attribute."""
        if isinstance(owner, ModuleType):
            self.guards.item(vars(owner), name, f"{owner.__name__}.{name}")
            if value is vars(owner).get(name, MISSING):
                return
        if is_ours(owner):
            self.class_member(owner, name)
            if name in getattr(owner, "__dict__", ()) and not is_ours(value):  # as in `store.dt`
                self.guards.attribute(owner, name)
        elif isinstance(value, types.BuiltinFunctionType) and value.__self__ is owner:
            return  # a method of a list, say. What it reads is told when it is called
        elif self._is_local(owner):
            self.class_member(owner, name)
            if not is_stored(owner, name):
                self.escape(owner)
        elif is_stored(owner, name) or same(getattr(owner, name, MISSING), value):
            if not (is_inert(type(owner)) or type(owner) is tuple or _is_view(owner, value)):
                self.guards.attribute(owner, name)
        elif not _is_view(owner, value):
            self.escape(owner)

    def class_member(self, thing: object, name: str) -> None:
        """Something was looked up on an object's class, or on a base of it."""
        cls = type(thing)
        defining = next((base for base in cls.__mro__ if name in vars(base)), cls)
        if is_users(defining.__module__) and not is_ours(vars(defining).get(name)):
            self.guards.attribute(cls, name)
            if not (is_ours(thing) or self._is_local(thing)):
                self.guards.attribute(thing, "__class__")

    def item(self, container: Any, index: Any) -> None:
        """`container[index]` was read, or tested for, or found to be absent."""
        is_position = isinstance(index, int | np.integer) and not isinstance(index, bool)
        (self.compared if isinstance(container, dict) else self.escape)(index)
        if is_ours(index):  # it may depend on the row, and cannot be hashed then
            self.iterated(container)
        elif type(container) is np.ndarray and not self._is_own(container):
            given = index if isinstance(index, tuple) else (index,)
            parts = tuple(int(x) if isinstance(x, np.integer) else x for x in given)
            if not all(type(part) in (int, slice) for part in parts):
                self.escape(container)
            elif len(parts) == container.ndim and slice not in map(type, parts):
                self.guards.element(container, parts)  # any other result is a view, still unread
        elif type(container) in (dict, defaultdict):
            if not self._is_local(container) and isinstance(index, Hashable):
                self.guards.item(container, index, f"the item {index!r}")
        elif type(container) is list and is_position and not self._is_local(container):
            self.guards.element(container, int(index))
        elif isinstance(container, dict) and not self._is_local(container) and index in container:
            self.guards.value(
                (id(container), index),
                f"the item {index!r}",
                lambda: container[index] if index in container else MISSING,  # noqa: SIM401
            )
        else:
            self.iterated(container)

    def iterated(self, items: Any) -> None:
        """The items of something are taken out or counted, but not looked into."""
        if type(items) in _DICT_VIEWS:
            (items,) = members(items)
        if type(items) in _CONTAINERS:
            if not self._is_local(items):
                self.guards.members(items, f"a {type(items).__name__}")
        elif isinstance(items, tuple) and type(items).__iter__ is tuple.__iter__:
            return
        elif not (isinstance(items, Iterator) and self._is_local(items)):  # told when it was made
            self.escape(items)

    def tested(self, thing: Any) -> None:
        """Python takes the truth of something."""
        if is_inert(type(thing)) or is_ours(thing):
            return
        if hasattr(type(thing), "__bool__") or hasattr(type(thing), "__len__"):
            self.iterated(thing)
        else:
            self.class_member(thing, "__bool__")

    def compared(self, thing: Any) -> None:
        """Something is hashed, or tested for equality."""
        equal: object = type(thing).__eq__
        if not any(equal is plain.__eq__ for plain in (object, int, str)):
            self.escape(thing)

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Loaded:
        """Code that is not rewritten is called. Return its result, if that can be told."""
        given, owner = (*args, *kwargs.values()), getattr(function, "__self__", None)
        if isinstance(function, MethodType):
            return self.call(function.__func__, (owner, *args), kwargs)
        if type(function) is functools.partial:
            self.iterated(function.keywords)
            return self.call(function.func, (*function.args, *args), function.keywords | {**kwargs})
        if reachability.only_stores(function, args):
            self.guards.attribute(
                function.__new__ if isinstance(function, type) else function, "__defaults__"
            )
        elif is_followed(function):
            self._follow(function, args, kwargs)
        elif is_followed(method := inspect.getattr_static(type(function), "__call__", None)):
            self.class_member(function, "__call__")
            self.call(method, (function, *args), kwargs)
        elif type(function) is reachability.CACHED:
            self._cached_call(function, args, kwargs)
        elif function is os.getenv:
            self.escape(os.environ)
        elif id(function) in _MEASURES and given and type(given[0]) is np.ndarray:
            self.attribute(given[0], "shape", given[0].shape)
        elif id(function) in _ITERATES:
            for thing in given:
                self.iterated(thing)
        elif type(owner) in _CONTAINERS and function.__name__ in (*_ADDS, *_READS_ITEMS, "get"):
            if function.__name__ == "get" and args and args[0] is not MISSING:
                self.item(owner, args[0])
            elif function.__name__ not in _ADDS:
                self.iterated(owner)
        elif id(function) not in _READS_NO_STATE:
            self._handed(function, given)
        return Loaded()

    def _cached_call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Guard a call of a cached function.

        What a cache holds changes as it is used, so only its function and its clearing count.
        """
        self.call(function.__wrapped__, args, kwargs)
        for thing in (*args, *kwargs.values()):
            self.compared(thing)
        misses = functools.cache(lambda: function.cache_info().misses)  # first asked at the seal
        self.guards.value(id(function), "a cache", lambda: misses() <= function.cache_info().misses)

    def _handed(self, function: Any, given: Iterable[Any]) -> None:
        """Code that cannot be followed is given some objects."""
        self.escape((function, *given))

    # Any other use

    def escape(self, thing: Any) -> None:
        """Guard all that can be reached from something."""
        if is_inert(type(thing)) or is_ours(thing):
            return
        pending, seen = deque[tuple[Any, str]]([(thing, "")]), dict[int, object]()
        while pending:
            thing, name = pending.popleft()
            if id(thing) in seen or id(thing) in self._escaped:
                continue
            seen[id(thing)] = thing
            if type(thing) is not tuple and not self._is_local(thing):  # else it may gain members
                self._escaped[id(thing)], name = thing, name or _named(thing)
            if name and len(seen) > MOST_OBJECTS:
                _warn_of_size(name)
                return
            found = (x for x in self._open(thing, name) if not (is_inert(type(x)) or is_ours(x)))
            pending.extend((x, name) for x in found)

    def _open(self, thing: Any, name: str) -> Iterable[Any]:
        """Guard what an object holds itself, and return the objects that it leads to."""
        if is_followed(thing):
            self._follow(thing, None, {})
        if not self._is_own(thing):
            reachability.guard(self.guards, thing, name)
        return reachability.successors(thing)

    def _is_own(self, thing: object) -> bool:
        """Whether staging made something, or the array that it is a view of."""
        base = thing.base if isinstance(thing, np.ndarray) else None
        return self._is_local(thing) or (base is not None and self._is_local(base))

    # Code that is followed through its bytecode

    def _follow(
        self, function: FunctionType, args: Sequence[Any] | None, kwargs: Mapping[str, Any]
    ) -> None:
        """Follow a call through the function's bytecode.

        `args` is None where they are not known.
        """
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
        elif function is super or function is functools.partial or id(function) in _ITERATES:
            self.escape(() if function is len else (*args, *kwargs.values()))
        elif type(owner) in _CONTAINERS:
            self.escape((None if function.__name__ in _ADDS else owner, *args))
        return result


def _identity(thing: object) -> Hashable:
    """A key for an argument.

    Numbers and rows go by their type, since following each would find the same.
    """
    is_alike = isinstance(thing, numbers.Number) or is_ours(thing)
    return id(type(thing) if is_alike else thing)


def _is_view(owner: object, value: object) -> bool:
    """Whether an attribute is a view of its array, like `T`: new each time, and not yet read."""
    return isinstance(owner, np.ndarray) and isinstance(value, np.ndarray | np.flatiter)


def _named(thing: object) -> str:
    if isinstance(thing, type | ModuleType | FunctionType):
        return f"something in {thing.__name__}"
    name = "array" if isinstance(thing, np.ndarray) else type(thing).__name__
    return f"something in {'an' if name[0] in 'AEIOaeio' else 'a'} {name}"


def _warn_of_size(name: str) -> None:
    message = (
        f"{name} may be read, but it leads to more than {MOST_OBJECTS:,} objects, so a change to "
        "it may go unnoticed. Take out what is needed beforehand, and pass that as a parameter"
    )
    warnings.warn(message, StaleValueWarning, stacklevel=user_depth())
