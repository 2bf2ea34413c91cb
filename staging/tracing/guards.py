"""Guards: the Python state that staged code depends on, to tell when it must be staged again.

They are checked at every launch, so each kind of check is one or two calls into C.
"""

from __future__ import annotations

import functools
import gc
import numbers
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain
from operator import is_
from types import CellType, MethodType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MISSING = object()
_MOST_ITEMS = 8  # of one list or array that are guarded singly. Beyond that, the whole is cheaper
_BYTES_AN_ITEM = 2048  # that are compared in the time that a single item takes
_SEPARATOR = (MISSING,)  # keeps apart the members of neighbouring objects


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def same(a: object, b: object) -> bool:
    """Whether code staged for `a` is right for `b`. Zeros of different signs differ."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) in (float, int, str, bytes) and a:
        return a == b or (a != a and b != b)
    if isinstance(a, MethodType) and isinstance(b, MethodType):
        return a.__func__ is b.__func__ and a.__self__ is b.__self__
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return isinstance(a, numbers.Number | np.generic | str | bytes | range) and repr(a) == repr(b)


def _views(thing: Any) -> tuple[Iterable[Any], ...]:
    """Live views of all that a list, a dict or a class holds. Other objects have none."""
    if isinstance(thing, type):
        return vars(thing).keys(), vars(thing).values()
    if type(thing) is dict:
        return thing.keys(), thing.values()
    if isinstance(thing, dict):  # the collector leaves out keys that are strings
        return dict.keys(thing), dict.values(thing)
    return (thing,) if type(thing) is list else ()


def _is_opaque(thing: object) -> bool:
    return not isinstance(thing, type) and type(thing) not in (list, dict)


def members(thing: object) -> tuple[Any, ...]:
    """All that an object refers to. The garbage collector knows that of every type."""
    return (*chain(*_views(thing)), *(gc.get_referents(thing) if _is_opaque(thing) else ()))


def _item_of(items: Any, index: Any) -> Any:
    try:
        return items.item(index) if isinstance(items, np.ndarray) else items[index]
    except (IndexError, ValueError):
        return MISSING


def _weak_attribute(reference: weakref.ref[Any], name: str) -> Any:
    """A method is given without its object, which it would keep alive."""
    owner = reference()
    value = getattr(owner, name, MISSING)
    return value.__func__ if isinstance(value, MethodType) and value.__self__ is owner else value


class ArrayCopy:
    """What an array holds now, to compare it with later."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array, self._form, self._bytes = (
            array,
            (array.shape, array.dtype),
            np.ndarray.tobytes(array),
        )
        self._objects = array.tolist() if array.dtype.hasobject else None  # keeps addresses unique
        self._in_place = array.flags.c_contiguous and array.dtype.kind in "biufc"

    def matches(self) -> bool:
        array: Any = self._array
        if (array.shape, array.dtype) != self._form:
            return False
        return self._bytes.startswith(array if self._in_place else np.ndarray.tobytes(array))


class _Check(NamedTuple):
    read: Callable[[], Any]
    seen: Any
    name: str

    def holds(self) -> bool:
        return same(self.read(), self.seen)


class _MemberChecks:
    """Checks the members of many objects in one pass, and singly only if some have changed."""

    def __init__(self, things: Sequence[object], checks: Sequence[_Check]) -> None:
        self._views = [view for thing in things for view in (*_views(thing), _SEPARATOR)]
        self._opaque = [x for thing in things if _is_opaque(thing) for x in (thing, _SEPARATOR)]
        self._checks, self._seen = checks, [MISSING]

    def broken(self) -> str | None:
        now = [*chain.from_iterable(self._views), *gc.get_referents(*self._opaque)]
        if len(now) != len(self._seen) or not all(map(is_, now, self._seen)):
            for check in self._checks:
                if not check.holds():
                    return check.name
            self._seen = now
        return None


class Guards:
    """A set of guards.

    Each has a name for messages, and takes its expected value at the next `seal`.
    """

    def __init__(self) -> None:
        self._new: dict[Hashable, tuple[str, Callable[[], Any] | NDArray[Any]]] = {}
        self._checks: dict[Hashable, _Check] = {}
        self._given_up: set[Hashable] = set()
        self._containers: dict[Hashable, object] = {}  # the objects whose members are guarded
        self._weak: dict[int, weakref.ref[Any]] = {}
        self._items = Counter[int]()
        self._single: list[tuple[Callable[[], Any], Any, str]] = []
        self._together: _MemberChecks | None = None

    def value(self, key: Hashable, name: str, read: Callable[[], Any]) -> None:
        """Guard what `read` gives. It must keep alive the objects whose ids are in `key`."""
        self._new.setdefault(key, (name, read))

    def cell(self, cell: CellType, name: str) -> None:
        self.value(id(cell), name, functools.partial(contents, cell))

    def hold_weakly(self, owner: object) -> None:
        """Let the guards on an object's attributes end with it, and not keep it alive."""
        self._weak[id(owner)] = weakref.ref(owner)

    def attribute(self, owner: object, name: str) -> None:
        read: Callable[[], Any] = functools.partial(getattr, owner, name, MISSING)
        if id(owner) in self._weak:
            read = functools.partial(_weak_attribute, self._weak[id(owner)], name)
        self.value((id(owner), ".", name), f"the attribute {name}", read)

    def item(self, mapping: dict[Any, Any], key: Hashable, name: str) -> None:
        self.value((id(mapping), key), name, functools.partial(mapping.get, key, MISSING))

    def element(self, items: list[Any] | NDArray[Any], index: int | tuple[int, ...]) -> None:
        key, name = (id(items), index), "a list" if isinstance(items, list) else "an array"
        self._items[id(items)] += key not in self._new
        most = _MOST_ITEMS + (0 if isinstance(items, list) else items.nbytes // _BYTES_AN_ITEM)
        if self._items[id(items)] <= most:
            self.value(key, f"an item of {name}", functools.partial(_item_of, items, index))
        elif isinstance(items, list):
            self.members(items, name)
        else:
            self.array(items, name)

    def members(self, thing: object, name: str) -> None:
        """Guard which objects this one refers to, though not what those hold in their turn."""
        self._containers[id(thing), "members"] = thing
        self.value((id(thing), "members"), name, functools.partial(members, thing))

    def array(self, array: NDArray[Any], name: str) -> None:
        place = array.__array_interface__["data"][0], array.shape, array.strides, array.dtype
        self._new.setdefault(place, (name, array))

    def values(self) -> list[Any]:
        """What the guards that are not yet sealed see now."""
        return [read() for _, read in self._new.values() if callable(read)]

    def seal(self) -> None:
        """Record the expected value of each new guard."""
        new = [(key, *guard) for key, guard in self._new.items() if key not in self._checks]
        self._new.clear()
        for key, name, source in new:
            read = source if callable(source) else ArrayCopy(source).matches
            self._checks[key] = _Check(read, read(), name)
        if new:
            self._arrange()

    def _arrange(self) -> None:
        checks = {key: check for key, check in self._checks.items() if key not in self._given_up}
        self._single = [(*check,) for key, check in checks.items() if key not in self._containers]
        held = [key for key in self._containers if key in checks]
        things, together = [self._containers[key] for key in held], [checks[key] for key in held]
        self._together = _MemberChecks(things, together) if held else None

    def broken(self) -> str | None:
        """The name of something that has changed, if anything has."""
        for read, seen, name in self._single:
            if (now := read()) is not seen and not same(now, seen):
                return name
        return self._together.broken() if self._together else None

    def adopt(self, other: Guards) -> None:
        """Guard all that another does, against the values that it has seen."""
        self._checks, self._containers = (
            other._checks | self._checks,
            other._containers | self._containers,
        )
        self._arrange()

    def give_up_broken(self) -> None:
        """Stop guarding what has changed, for good."""
        if self.broken():
            self._given_up |= {key for key, check in self._checks.items() if not check.holds()}
            self._arrange()
