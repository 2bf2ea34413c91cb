"""Guards what a function reads from Python while a graph calls it to record its launches.

Such a function is not called again, so a change cannot be followed, only warned of. That asks two
things which staging does not: few false alarms, and no hold on whatever owns the graph, or a
dropped simulation would keep its memory.
"""

from __future__ import annotations

import contextlib
import functools
import numbers
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from relalg.staging.source import derives_from_library, home, is_library, is_users
from relalg.staging.tracing import reachability
from relalg.staging.tracing.guards import MISSING, Guards, contents
from relalg.staging.tracing.reachability import is_inert, is_ours
from relalg.staging.tracing.reads import PythonReads
from relalg.staging.tracing.symbols import Composite, Symbol
from relalg.staging.tracing.uses import MOST_OBJECTS


class RecordedGuards(Guards):
    """Guards that skip any object which may own the graph, though not its attributes and items."""

    def attribute(self, owner: object, name: str) -> None:
        if not _is_data(value := getattr(owner, name, MISSING)):
            return
        try:
            reference = weakref.ref(owner)
        except TypeError:
            super().attribute(owner, name)
        else:
            read = functools.partial(_attribute_while_alive, reference, name, value)
            self.value((id(reference), name), f"the attribute {name}", read)

    def item(self, mapping: dict[Any, Any], key: Hashable, name: str) -> None:
        if _is_data(mapping.get(key)):
            super().item(mapping, key, name)

    def cell(self, cell: CellType, name: str) -> None:
        if name != "self" and _is_data(contents(cell)):
            super().cell(cell, name)

    def members(self, thing: object, name: str) -> None:
        if isinstance(thing, dict) and _leads_to_a_store(thing):
            for key in thing:
                self.item(thing, key, f"the item {key!r}")
        elif isinstance(thing, list) or not _leads_to_a_store(thing):
            super().members(thing, name)

    def give_up_own_state(self) -> None:
        """Drop the guards that the call itself broke, as on a cache or a timer, except on
        numbers."""
        if self.broken():
            checks = self._checks.items()
            others = (x for x in checks if not isinstance(x[1].seen, numbers.Number))
            self._given_up |= {key for key, check in others if not check.holds()}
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
        self.guards.give_up_own_state()

    def _definition(self, function: FunctionType, *, is_rewritten: bool) -> None:
        self._importers[function.__code__, id(function.__globals__)] = function, is_rewritten
        self.guards.attribute(function, "__defaults__")
        self.iterated(function.__kwdefaults__)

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
        if not (_is_instance(thing) and _leads_to_a_store(thing)):
            return super()._open(thing, name)
        if self._takes_all:  # by name, since its dict would keep the graph that it may own
            names = [name for name in dir(thing) if not name.startswith("__")]
            return [self.load_attribute(thing, name).used() for name in names]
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
    return not isinstance(function, type) and derives_from_library(type(function))


def _is_instance(thing: object) -> bool:
    return is_users(type(thing).__module__) or type(thing).__name__ == "SimpleNamespace"


def _is_data(thing: object) -> bool:
    """Whether replacing something would be a change of value, and holding it does no harm."""
    if is_ours(thing):
        return isinstance(thing, Symbol | Composite)
    is_bound = isinstance(thing, MethodType) or (
        isinstance(thing, FunctionType) and any(map(_leads_to_a_set, thing.__closure__ or ()))
    )
    return not is_bound and not _leads_to_a_store(thing)


def _leads_to_a_set(thing: object) -> bool:
    return any(not isinstance(x, Symbol | Composite) for x in _ours_within(thing))


def _leads_to_a_store(thing: object) -> bool:
    """An object that holds a store or a graph is likely to be the simulation, which owns both."""
    bases = (base for found in _ours_within(thing) for base in type(found).__mro__)
    return any(base.__name__ in ("Store", "Graph") for base in bases)


def _ours_within(thing: object) -> Iterator[object]:
    """The library's objects that something leads to, other than through a module or a class."""
    pending, seen = [thing], dict[int, object]()
    while pending and len(seen) < MOST_OBJECTS:
        thing = pending.pop()
        if is_inert(type(thing)) or isinstance(thing, type | ModuleType) or id(thing) in seen:
            continue
        seen[id(thing)] = thing
        if is_ours(thing):
            yield thing
            continue
        pending += reachability.successors(thing)
        if isinstance(thing, FunctionType):
            pending += thing.__closure__, thing.__defaults__
