"""What the functions that a graph calls read from Python, while their launches are recorded.

Such a function is not called again, so a change cannot be followed, only warned of. That asks two
things which staging does not: few false alarms, and no hold on whatever owns the graph, or a
dropped simulation would keep its memory.
"""

from __future__ import annotations

import contextlib
import functools
import numbers
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

from relalg.staging.source import home, is_library, is_users
from relalg.staging.tracing import reachability
from relalg.staging.tracing.bytecode import Loaded
from relalg.staging.tracing.guards import MISSING, Guards, contents
from relalg.staging.tracing.reachability import is_inert, is_ours
from relalg.staging.tracing.reads import MOST_OBJECTS, PythonReads
from relalg.staging.tracing.symbols import Composite, Symbol


class RecordedGuards(Guards):
    """Guards only data, and not sets, stores or what leads to them."""

    def attribute(self, owner: object, name: str) -> None:
        try:
            reference = weakref.ref(owner)
        except TypeError:
            return super().attribute(owner, name) if _is_data(owner) else None
        if _is_data(value := getattr(owner, name, MISSING)):
            read = functools.partial(_attribute_while_alive, reference, name, value)
            self.value((id(reference), name), f"the attribute {name}", read)
        return None

    def item(self, mapping: dict[Any, Any], key: Hashable, name: str) -> None:
        if _is_data(mapping.get(key)):
            super().item(mapping, key, name)

    def members(self, thing: object, name: str) -> None:
        if _is_data(thing):
            super().members(thing, name)
        elif isinstance(thing, dict):
            for key in thing:
                self.item(thing, key, f"the item {key!r}")

    def accept_filled_caches(self) -> None:
        """A call may change what it reads. That matters only where it advances a number."""
        if self.broken():
            for key, check in self._checks.items():
                if not isinstance(check.seen, numbers.Number):
                    self._checks[key] = check._replace(seen=check.read())
            self._arrange()


class RecordedReads(PythonReads):
    """Follows one call. Of an object that it loses track of, it guards the attributes that the code
    names, since the others are likely to be the state of the program around the graph."""

    def __init__(self, guards: RecordedGuards) -> None:
        super().__init__()
        self.guards: RecordedGuards = guards
        self._lost: dict[int, object] = {}
        self._mentioned: set[str] = set()
        self._takes_all = False  # other people's code has been given the objects that now escape

    @contextlib.contextmanager
    def around(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Iterator[None]:
        """Guard the values that a call starts from, since it may go on to change them."""
        if _is_librarys(function):  # a kernel's arguments are plainly frozen
            yield
            return
        self.call(function, args, kwargs)
        importers = dict(self._importers)
        self.seal()
        yield
        self._importers = importers  # only now have they made their imports
        self.seal()
        self.guards.accept_filled_caches()

    def _definition(self, function: FunctionType, *, is_rewritten: bool) -> None:
        self._importers[function.__code__, id(function.__globals__)] = function, is_rewritten
        self.guards.attribute(function, "__defaults__")
        self.iterated(function.__kwdefaults__)

    def _loaded(self, value: Any, guard: Callable[[], None]) -> Loaded:
        return Loaded(value, guard if _is_data(value) else None)

    def _handed(self, function: Any, given: Iterable[Any]) -> None:
        if _is_librarys(function):  # a kernel has guards of its own, for the functions it is given
            self.escape(tuple(thing for thing in given if not callable(thing)))
        else:
            outer, self._takes_all = self._takes_all, True
            super()._handed(function, given)
            self._takes_all = outer

    def _follow(
        self, function: FunctionType, args: Sequence[Any] | None, kwargs: Mapping[str, Any]
    ) -> None:
        outer, self._takes_all = self._takes_all, False
        super()._follow(function, args, kwargs)
        self._takes_all = outer

    def _open(self, thing: Any, name: str) -> Iterable[Any]:
        if not _holds_a_simulation(thing):
            return super()._open(thing, name)
        if self._takes_all:  # by name, since its dict would keep the graph that it may own
            return [self.load_attribute(thing, key).used() for key in list(vars(thing))]
        del self._escaped[id(thing)]
        if id(thing) not in self._lost:
            self._lost[id(thing)] = thing
            self._names |= self._mentioned
        return ()

    def _read_from_unknown(self, names: set[str], bases: Sequence[type[Any]]) -> None:
        self._mentioned |= names
        for thing in list(self._lost.values()):
            for name in names.intersection(dir(thing)):
                if (id(thing), name) not in self._followed:
                    self._followed[id(thing), name] = thing
                    self.escape(self.load_attribute(thing, name).used())


def _attribute_while_alive(reference: weakref.ref[Any], name: str, first: object) -> object:
    owner = reference()
    return first if owner is None else getattr(owner, name, MISSING)


def _is_librarys(function: Any) -> bool:
    function = getattr(function, "__func__", function)
    if isinstance(function, FunctionType):
        return is_library(home(function))
    return not isinstance(function, type) and any(
        is_library(base.__module__) for base in type(function).__mro__
    )


def _holds_a_simulation(thing: object) -> bool:
    is_instance = is_users(type(thing).__module__) or type(thing).__name__ == "SimpleNamespace"
    return is_instance and hasattr(thing, "__dict__") and not _is_data(thing)


def _is_data(thing: object) -> bool:
    """Whether something leads to no store, set, kernel or graph."""
    pending, seen = [thing], dict[int, object]()
    while pending and len(seen) < MOST_OBJECTS:
        thing = pending.pop()
        is_leaf = is_inert(type(thing)) or isinstance(thing, type | ModuleType | Symbol | Composite)
        if is_leaf or id(thing) in seen:
            continue
        if is_ours(thing):
            return False
        seen[id(thing)] = thing
        pending += reachability.successors(thing)
        if isinstance(thing, FunctionType):
            pending += *map(contents, thing.__closure__ or ()), thing.__defaults__
    return True
