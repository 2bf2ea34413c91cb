"""Keeps what a lowering makes of its arguments on disk, so that a later process can skip it.

The key spells out the arguments, and names the library's code. It leaves out only which objects
they are made of: tables, nodes, classes and source positions are numbered as they appear. The
result is pickled with those numbers, so it comes back referring to this process's objects.

Nothing here knows what the arguments or the result hold. What cannot be spelt or pickled is simply
not cached, but that is an error while `RELALG_VERIFY_IR` is 1. Each lowering is then also run, and
compared with its entry.
"""

from __future__ import annotations

import dataclasses
import enum
import io
import operator
import pickle
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

import numpy as np

from relalg.staging import cache, ir
from relalg.staging.code_version import CodeVersion
from relalg.staging.collector import collector_paused
from relalg.staging.ir.types import Column, Register, Table
from relalg.staging.passes.pipeline import PipelineError, is_verifying
from relalg.staging.source import NOWHERE, Position

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

# No back end looks at these, but for the four that `_Key._block` spells itself.
_LEFT_OUT: dict[type, tuple[str, ...]] = {
    Table: ("relation",),
    Column: ("kind",),
    Register: ("initial",),
    ir.Node: ("args", "blocks", "position", "born"),
}
_PLAIN = {type(None), bool, int, str, bytes, range}

LOWERING_CODE = CodeVersion(
    "relalg.backends.", "relalg.staging.ir", "relalg.staging.analysis.", "relalg.staging.passes."
)
"""A device has it `watch` the modules of its lowering, once it has imported them."""


def cached(lower: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
    """`lower(*arguments)`, for a function of this floor that depends on nothing else."""
    with collector_paused():
        return _cached(lower, *arguments)


def _cached(lower: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
    if (version := LOWERING_CODE.key()) is None:
        return lower(*arguments)
    try:
        key = _Key(arguments)
    except (TypeError, RecursionError) as fault:
        _refuse(lower, fault)
        return lower(*arguments)
    name = cache.digest("lowered", version, lower.__module__, lower.__qualname__, key.text())
    entry = cache.load(name)
    if entry is not None and not is_verifying():
        try:
            return key.loads(entry)  # type: ignore[no-any-return]
        except Exception:
            entry = None
    result = lower(*arguments)
    try:
        data = key.dumps(result)
    except Exception as fault:
        _refuse(lower, fault)
        return result
    if entry is None:
        cache.save(name, data)
    if is_verifying():
        # So every test runs on a result that has been through the cache.
        made, result = result, key.loads(entry or data)
        if getattr(made, "text", None) != getattr(result, "text", None):
            raise PipelineError(f"{lower.__module__} makes different code of equal arguments")
    return result


def _refuse(lower: Callable[..., Any], fault: Exception) -> None:
    if is_verifying() and not isinstance(fault, RecursionError):
        raise PipelineError(f"what {lower.__module__} makes cannot be cached: {fault}") from fault


class _Key:
    """Some arguments as a flat list of words, and the objects that those give only by number."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self._words: list[object] = []
        self._objects: list[object] = [NOWHERE]
        self._numbers: dict[int | Position, int] = {NOWHERE: 0}  # by id, or by equal positions
        self._spell(arguments)

    def text(self) -> str:
        return repr(self._words)

    def dumps(self, result: object) -> bytes:
        file = io.BytesIO()
        _Pickler(file, self._numbers).dump(result)
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        return _Unpickler(io.BytesIO(data), self._objects).load()

    def _add(self, name: int | Position, thing: object) -> int:
        number = self._numbers[name] = len(self._objects)
        self._objects.append(thing)
        return number

    def _spell(self, thing: Any) -> None:
        """Each thing starts with a word that tells how many follow. A bare integer is a number."""
        cls: Any = type(thing)
        say = self._words.append
        if cls in _PLAIN:
            say((thing,) if cls is int else thing)
        elif (number := self._numbers.get(id(thing))) is not None:
            say(number)
        elif cls is Position:
            known = self._numbers.get(thing)
            say(["at", self._add(thing, thing) if known is None else known])
        elif isinstance(thing, ir.Node):
            self._block((thing,))
        elif isinstance(thing, tuple | list):
            say([cls.__name__, len(thing)])
            for item in thing:
                self._spell(item)
        elif isinstance(thing, enum.Enum):
            self._add(id(thing), thing)
            say([cls.__qualname__, thing.name])
        elif isinstance(thing, np.generic | np.ndarray | float):
            self._array(thing)
        elif isinstance(thing, type):
            self._add(id(thing), thing)
            say(["class", thing.__module__, thing.__qualname__])
        elif isinstance(thing, dict):
            say(["dict"])
            self._spell([*thing.items()])
        elif isinstance(thing, set | frozenset):
            say(["set"])
            self._spell(sorted(thing, key=self._rank))
        elif dataclasses.is_dataclass(thing):
            if not cls.__dataclass_params__.eq:
                self._add(id(thing), thing)
            name, fields = _FORMS[cls]
            say(name)
            for value in fields(thing):
                self._spell(value)
        else:
            raise TypeError(f"a {cls.__qualname__} is not plain data")

    def _array(self, numbers: Any) -> None:
        array = np.asarray(numbers)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"an array of {array.dtype} is not plain data")
        self._words.append([type(numbers).__name__, array.dtype.str, array.shape, array.tobytes()])

    def _block(self, block: ir.Block) -> None:
        """Nearly all of a key is nodes, so their usual parts are spelt without a call."""
        numbers, objects, say, spell = self._numbers, self._objects, self._words.append, self._spell
        find = numbers.get
        for node in block:
            if (number := find(id(node))) is not None:
                say(number)
                continue
            numbers[id(node)] = len(objects)
            objects.append(node)
            if (position := find(node.position)) is None:
                position = self._add(node.position, node.position)
            name, fields = _FORMS[type(node)]
            say([*name, position, len(node.args), *map(len, node.blocks)])
            for part in (*fields(node), *node.args):
                if (number := find(id(part))) is None:
                    spell(part)
                else:
                    say(number)
            for inner in node.blocks:
                self._block(inner)

    def _rank(self, member: Any) -> str:
        """Orders a set alike in every process. Any order is sound, but another one would miss."""
        if (number := self._numbers.get(id(member))) is not None:
            return f"#{number}"
        if dataclasses.is_dataclass(member):
            member = _FORMS[type(member)][1](member)
        return repr([*map(self._rank, member)] if isinstance(member, tuple) else member)


class _Forms(dict[type, tuple[list[str], Callable[[Any], tuple[Any, ...]]]]):
    """For each dataclass, its name and a function that gives the fields that count."""

    def __missing__(self, cls: type) -> tuple[list[str], Callable[[Any], tuple[Any, ...]]]:
        left_out = {name for base in cls.__mro__ for name in _LEFT_OUT.get(base, ())}
        names = [field.name for field in dataclasses.fields(cls) if field.name not in left_out]

        def few(thing: object) -> tuple[Any, ...]:  # `attrgetter` makes no tuple of one
            return (getattr(thing, names[0]),) if names else ()

        self[cls] = [cls.__qualname__], operator.attrgetter(*names) if len(names) > 1 else few
        return self[cls]


_FORMS = _Forms()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, numbers: dict[int | Position, int]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._numbers = numbers

    def persistent_id(self, thing: Any) -> int | None:
        cls = type(thing)
        number = self._numbers.get(thing if cls is Position else id(thing))
        if number is None and cls in (Table, Column, Register, Position):
            raise TypeError(f"the {cls.__name__} {thing} is in none of the arguments")
        return number


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, objects: list[object]) -> None:
        super().__init__(file)
        self._objects = objects

    def persistent_load(self, number: int) -> object:
        return self._objects[number]
