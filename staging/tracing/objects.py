"""Tracks changes to Python objects during staging.

Code under a symbolic branch or loop is run once by Python, but any number of times by a row. So it
may change only the objects that were made under that same branch or loop.
"""

from __future__ import annotations

import copy
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import FunctionType, MemberDescriptorType, ModuleType, NoneType
from typing import Any, TypeVar

import numpy as np

from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.source import Position, derives_from_library, here

_T = TypeVar("_T")
CONTAINERS = (list, dict, set, deque, bytearray, np.ndarray)
_INERT = (NoneType, int, float, str, np.generic, range, type, ModuleType, FunctionType)
_FROZEN = -1


class ObjectSnapshot:
    """The shallow contents of a container, or the attributes of another object."""

    def __init__(self, thing: Any) -> None:
        self._thing, self._slots = thing, _slots(thing)
        self._live = thing if isinstance(thing, CONTAINERS) else getattr(thing, "__dict__", None)
        self._saved: Any = copy.copy(self._live) if isinstance(self._live, CONTAINERS) else None

    def differs(self) -> bool:
        slots_differ = _differ(self._slots, _slots(self._thing))
        return slots_differ or (self._saved is not None and _differ(self._saved, self._live))

    def restore(self) -> None:
        for slot, value in self._slots.items():
            slot.__set__(self._thing, value)
        live: Any = self._live
        if self._saved is None or not _differ(self._saved, live):
            return
        if isinstance(live, np.ndarray):
            live[...] = self._saved
        else:
            live.clear()
            (live.update if isinstance(live, dict | set) else live.extend)(self._saved)


def _slots(thing: object) -> dict[MemberDescriptorType, Any]:
    classes = (cls for cls in type(thing).__mro__ if "__slots__" in vars(cls))
    slots = (x for cls in classes for x in vars(cls).values() if type(x) is MemberDescriptorType)
    return {slot: slot.__get__(thing) for slot in slots if hasattr(thing, slot.__name__)}


def _differ(saved: Any, live: Any) -> bool:
    if isinstance(saved, np.ndarray | bytearray):
        return np.asarray(saved).tobytes() != np.asarray(live).tobytes()
    if isinstance(saved, set):
        return bool(saved != live)
    if isinstance(saved, dict):
        saved, live = [*saved, *saved.values()], [*live, *live.values()]
    return len(saved) != len(live) or any(a is not b for a, b in zip(saved, live, strict=True))


def reachable(things: Iterable[Any], depth: int) -> Iterator[Any]:
    """The user's mutable objects among some things, and in them down to a depth."""
    for thing in things:
        if isinstance(thing, _INERT) or derives_from_library(type(thing)):
            continue
        if not isinstance(thing, tuple):
            yield thing
        if depth:
            yield from reachable(_members(thing), depth - 1)


def _members(thing: object) -> Iterable[Any]:
    if isinstance(thing, list | tuple | deque | dict):
        return thing.values() if isinstance(thing, dict) else thing
    return [*getattr(thing, "__dict__", {}).values(), *_slots(thing).values()]


class Objects:
    """Records when each Python object was made, refuses unsafe changes, and can undo the others."""

    def __init__(self, barrier: Callable[[], int]) -> None:
        self._barrier: Any = weakref.WeakMethod(barrier)  # a cycle would hold the user's objects
        self._created: dict[int, tuple[object, int]] = {}  # holding the object keeps its id unique
        self._sources: dict[int, list[object]] = {}  # the iterators that an iterator draws on
        self._undo: dict[Hashable, tuple[object, Callable[[], None]]] = {}
        self._names: list[tuple[str, Callable[[], Any], Position]] = []  # outer ones, assigned
        self._changed: list[tuple[object, ObjectSnapshot, Position]] = []
        self.changes: list[int] = []  # for each change so far, when the object was made

    def made(self, thing: _T) -> _T:
        """Record that `thing` has just been created."""
        self._created.setdefault(id(thing), (thing, ir.tick()))
        return thing

    def is_local(self, thing: object) -> bool:
        return id(thing) in self._created

    def freeze(self, thing: _T) -> _T:
        """Forbid changes to something whose identity or progress differs between rows."""
        self._created[id(thing)] = thing, _FROZEN
        for source in self._sources.pop(id(thing), ()):
            self.freeze(source)
        return thing

    def is_frozen(self, thing: object) -> bool:
        return self._created.get(id(thing), (None, 0))[1] == _FROZEN

    def draws_on(self, iterator: object, sources: list[object]) -> None:
        self._sources.setdefault(id(self.made(iterator)), []).extend(sources)

    def age(self, things: Iterable[object]) -> None:
        """Treat as old what a jump takes along, since the rows that jumped see no later change."""
        for thing in things:
            if self._created.get(id(thing), (None, 0))[1] > 0:
                self._created[id(thing)] = thing, 0
                self.age(getattr(thing, "__dict__", {}).values())
                if isinstance(thing, list | dict):
                    self.age(thing.values() if isinstance(thing, dict) else thing)
            elif isinstance(thing, tuple):
                self.age(thing)

    def may_change(self, thing: object, barrier: int | None = None) -> bool:
        born = self._created.get(id(thing), (None, 0))[1]
        return born >= (self._barrier()() if barrier is None else barrier)

    def note_change(self, thing: object = None) -> None:
        """Record a change. With no object, it is to the world outside, such as printed text."""
        self.changes.append(self._created.get(id(thing), (None, 0))[1])

    def remember(self, thing: object) -> None:
        """Keep what an object from outside holds, in case staging has to start over."""
        if id(thing) not in self._created and id(thing) not in self._undo:
            snapshot = ObjectSnapshot(thing)
            self._undo[id(thing)] = thing, snapshot.restore
            self._changed.append((thing, snapshot, here()))

    def kept(self, name: str, read: Callable[[], Any]) -> None:
        """Note an assignment to a name that outlasts the staging."""
        self._names.append((name, read, here()))

    def check_kept(
        self, is_symbolic: Callable[[object], bool], outside: Callable[[], Iterable[Any]]
    ) -> None:
        """Refuse a symbolic value that is left where the host would look for a row's result."""
        for name, read, position in self._names:
            if is_symbolic(read()):
                raise _escape(name, position)
        for thing, snapshot, position in self._changed:
            holds = snapshot.differs() and any(map(is_symbolic, _members(thing)))
            if holds and any(thing is other for other in reachable(outside(), 3)):
                raise _escape(f"a Python {type(thing).__name__}", position)

    def published(self) -> list[object]:
        """The objects that staging made and left in older ones, as a cache does."""
        kept = [read() for _, read, _ in self._names]
        kept += [member for thing, _, _ in self._changed for member in _members(thing)]
        return [thing for thing in reachable(kept, 1) if self.is_local(thing)]

    def on_undo(self, key: Hashable, restore: Callable[[], None]) -> None:
        self._undo.setdefault(key, (None, restore))

    def change(self, thing: object) -> None:
        """Allow or refuse a change that is about to be made."""
        if not self.may_change(thing):
            raise self.refusal(thing)
        self.note_change(thing)
        self.remember(thing)

    def refusal(self, thing: object) -> StagingError:
        name = type(thing).__name__
        if not self.is_frozen(thing):
            return refusal(f"a Python {name}")
        if isinstance(thing, list):
            return StagingError(
                "this list is changed after a choice between lists that depends on the row. Copy "
                "it first, or use a tuple, a Vec or an Array"
            )
        return StagingError(f"this {name} is used again after a loop that only some rows finished")

    def undo(self) -> None:
        for _, restore in self._undo.values():
            restore()


def refusal(what: str) -> StagingError:
    return StagingError(
        f"{what} is changed under a branch or loop that depends on the row, but Python runs this "
        "line once, while staging. Keep such state in a local name, a Vec, an Array or a Var"
    )


def _escape(what: str, position: Position) -> StagingError:
    return StagingError(
        f"{what} is left holding a value that depends on the row, but Python runs this line once, "
        "while staging. Write results to a field, or reduce them into a Global\n" + position.quote()
    )
