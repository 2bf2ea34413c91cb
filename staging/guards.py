"""Guards: the Python bindings that a staged function read, to tell when it must be staged again."""

from __future__ import annotations

import dis
import functools
import numbers
from collections.abc import Callable, Hashable
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

_MISSING = object()


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def same(a: object, b: object) -> bool:
    """Whether code staged for `a` is right for `b`. Zeros of different signs differ."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, MethodType) and isinstance(b, MethodType):
        return a.__func__ is b.__func__ and a.__self__ is b.__self__
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return isinstance(a, numbers.Number | str | bytes | range) and repr(a) == repr(b)


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> frozenset[str]:
    """The global names that a function, or one defined in it, reads."""
    names = {i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"}
    return frozenset(names).union(
        *(global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    )


class Guards:
    def __init__(self) -> None:
        self._readers: dict[Hashable, tuple[str, Callable[[], Any]]] = {}
        self._seen: list[tuple[Callable[[], Any], Any, str]] = []

    def function(self, function: FunctionType, is_local: Callable[[object], bool]) -> None:
        """Watch a function's code, globals and closure."""
        if not is_local(function):  # a reloader swaps the code in place
            read = functools.partial(getattr, function, "__code__")
            self._readers[id(function)] = f"the code of {function.__name__}", read
        for name in global_names(function.__code__):
            self.item(function.__globals__, name, name)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if not is_local(cell):
                self._readers[id(cell)] = name, functools.partial(contents, cell)

    def item(self, mapping: dict[Any, Any], key: Hashable, name: str) -> None:
        self._readers[id(mapping), key] = name, functools.partial(mapping.get, key, _MISSING)

    def every_item(self, mapping: dict[Any, Any]) -> None:
        self._readers[id(mapping)] = "a dict", lambda: (*mapping, *mapping.values())

    def attribute(self, owner: object, name: str) -> None:
        read = functools.partial(getattr, owner, name, _MISSING)
        self._readers[id(owner), ".", name] = f"the attribute {name}", read

    def values(self) -> list[Any]:
        return [read() for _, read in self._readers.values()]

    def seal(self) -> None:
        """Note each binding's value, once staging is over and can change it no more."""
        self._seen = [(read, read(), name) for name, read in self._readers.values()]

    def broken(self) -> str | None:
        """The name of a binding that has changed, if any has."""
        for read, seen, name in self._seen:
            if read() is not seen and not same(read(), seen):
                return name
        return None
