"""Guards the part of a Python object that one use of it reads.

Where a use is understood, as `cfg.dt` is, just that part is guarded. Any other use makes the
object *escape*, and all that can be reached from it is guarded. So a route that nothing here knows
of, such as `copy.copy` or a `ChainMap`, can cause a needless restaging, but not a stale value.
"""

from __future__ import annotations

import functools
import inspect
import os
import types
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from relalg.staging.errors import StaleValueWarning
from relalg.staging.source import is_users, user_depth
from relalg.staging.tracing import reachability
from relalg.staging.tracing.bytecode import Loaded
from relalg.staging.tracing.guards import MISSING, Guards, members, same
from relalg.staging.tracing.reachability import is_followed, is_inert, is_ours, is_stored

MOST_OBJECTS = 10_000  # that one escape may lead to

CONTAINERS = (list, dict, set, deque, defaultdict)
_DICT_VIEWS: tuple[type[Any], ...] = (type({}.keys()), type({}.values()), type({}.items()))

# What is known of built-ins makes guards fewer. Leaving one out costs only precision.
_READS_NO_STATE = {*map(id, (callable, id, isinstance, issubclass, super, type, functools.partial))}
ITERATES = {*map(id, (enumerate, iter, len, list, next, reversed, tuple, zip))}
_MEASURES = {*map(id, (len, np.ndim, np.shape, np.size))}
ADDS = ("append", "appendleft", "insert", "clear")
_READS_ITEMS = ("copy", "items", "keys", "values", "pop", "popleft")


class Uses(ABC):
    """Is told of each use of an object. `is_local` tells what staging itself has made."""

    def __init__(self, is_local: Callable[[object], bool]) -> None:
        self.guards, self._is_local = Guards(), is_local
        self._escaped: dict[int, object] = {}  # holding each object keeps its id unique

    @abstractmethod
    def _follow(
        self, function: FunctionType, args: Sequence[Any] | None, kwargs: Mapping[str, Any]
    ) -> None:
        """Tell of the uses in a call of the user's function. `args` is None if not known."""

    # Uses that are understood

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
        if type(items) in CONTAINERS:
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
        elif id(function) in ITERATES:
            for thing in given:
                self.iterated(thing)
        elif type(owner) in CONTAINERS and function.__name__ in (*ADDS, *_READS_ITEMS, "get"):
            if function.__name__ == "get" and args and args[0] is not MISSING:
                self.item(owner, args[0])
            elif function.__name__ not in ADDS:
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
