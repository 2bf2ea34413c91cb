"""Gives a type variable's name, in staged code, the type or the size that it stands for.

The scope is lexical. A variable is bound by the arguments of the function that names it, or else by
those of the functions that this one is written in, and never by a caller's.
"""

from __future__ import annotations

import contextlib
import functools
import typing
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, ClassVar, TypeVar

from relalg.staging.capture.access import item
from relalg.staging.capture.calls import callee
from relalg.staging.errors import RelalgError, StagingError
from relalg.staging.ir.types import RowBase
from relalg.staging.source import here
from relalg.staging.tracing.trace import current

Meanings = dict[object, dict[Any, str]]
"""For each type variable, all that it was matched with, and the parameter that gave each."""
_F = TypeVar("_F")


class TypeVariables:
    """The type variables of one call of a rewritten function. They are bound at the first use."""

    __slots__ = ("_arguments", "_function", "_meanings")
    match: ClassVar[
        Callable[[FunctionType, Mapping[str, Any]], Meanings]
    ]  # the floor above sets it

    def __init__(self, function: FunctionType, arguments: Mapping[str, Any]) -> None:
        self._function, self._arguments = function, arguments
        self._meanings: Meanings | None = None

    def encloses(self, inner: _F) -> _F:
        """Record that a function is written in this one."""
        current().enclosing[inner] = self
        return inner

    def _found(self, variable: object) -> dict[Any, str]:
        if self._meanings is None:
            self._meanings = TypeVariables.match(self._function, self._arguments)
        outer: TypeVariables | None = current().enclosing.get(self._function)
        return self._meanings.get(variable) or (outer._found(variable) if outer else {})

    def value(self, thing: Any) -> Any:
        """What a name with this value means.

        A variable without exactly one meaning is left as it is, since `Vec[D, T](x, y)` can take
        its type from the parts. The reason is kept, in case staging fails.
        """
        if type(thing) is not TypeVar:
            return thing
        found = self._found(thing)
        if len(found) == 1:
            return next(iter(found))
        current().unbound.setdefault((thing, here()), _reason(thing.__name__, found))
        return thing

    def item(self, container: Any, index: Any) -> Any:
        """`container[index]`, where the index may name type variables."""
        if _takes_meanings(container, index):
            index = tuple(map(self.value, index)) if type(index) is tuple else self.value(index)
        return item(container, index)

    def subscripted(self, generic: Any, index: Any) -> Any:
        """What staged code calls in `generic[index](...)`."""
        if _takes_meanings(generic, index):
            return functools.partial(_construct, self.item(generic, index), generic, index)
        return callee(item(generic, index))


def _takes_meanings(container: Any, index: Any) -> bool:
    """A relation does not: in `emit(Contacts[T])` it means its subclass in the store."""
    if TypeVar not in (map(type, index) if type(index) is tuple else (type(index),)):
        return False
    return RowBase not in getattr(typing.get_origin(container) or container, "__mro__", ())


def _construct(bound: Any, generic: Any, index: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a value of the bound type or, if the parts state another, of theirs."""
    try:
        return callee(bound)(*args, **kwargs)
    except StagingError:
        with contextlib.suppress(RelalgError, LookupError):
            return callee(generic[index])(*args, **kwargs)
        raise


def _reason(name: str, found: Mapping[Any, str]) -> str:
    if not found:
        return (
            f"The type variable {name} is not bound here. Name it in the annotation of a parameter "
            "of this function that takes a row, a field, a global, a set or a typed value"
        )
    ways = (f"{getattr(x, '__name__', x)} in `{source}`" for x, source in found.items())
    return (
        f"The type variable {name} is {' and '.join(ways)}. Pass arguments that agree, or give "
        "each a variable of its own"
    )
