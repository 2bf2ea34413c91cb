"""Derives tables and arguments from a function's annotations, to stage it with no data."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from relalg.frontend.annotations import (
    Choice,
    Expected,
    FieldOrGlobal,
    Fixed,
    Maybe,
    Repeated,
    expected_of,
    relation_of,
)
from relalg.frontend.arguments import Splitter
from relalg.frontend.parameters import STARRED, Signature
from relalg.frontend.static_arguments import ArgumentKey, Constant, Shape
from relalg.runtime.context import Context
from relalg.runtime.devices import open_device
from relalg.staging.errors import SchemaError
from relalg.staging.ir.types import Table
from relalg.typed.fields import named_field
from relalg.typed.globals import Global, register_of
from relalg.typed.relations import Relation, table_of
from relalg.typed.scalars import Float32, Int32, Integer, Number, Real
from relalg.typed.scopes import Namespace, TypeScope

_MOST_CALLS = 64
_MEANINGS: dict[Any, Any] = {int: Literal[3], Integer: Int32, Real: Float32, Number: Float32}


class UnknowableError(Exception):
    """No argument can be made up for a parameter."""


class Guess(NamedTuple):
    """What was assumed without the annotations' backing."""

    text: str
    causes: str = ""
    """A pattern that is found in each error which may be the guess's fault."""


class AbstractArguments:
    """The made-up tables and argument keys for one signature."""

    def __init__(self, signature: Signature) -> None:
        self.guesses: list[Guess] = []
        self.uses_defaults = False
        self._signature = signature
        self._scope = TypeScope(signature.scope.namespace, _Variables(self))
        self._kept: list[object] = []  # shapes hold fields and globals weakly
        self.tables = [self._table(row.name) for row in signature.rows]
        self.table = self.tables[0]

    def _table(self, row: str) -> Table:
        relation = relation_of(self._signature.written.get(row), self._scope)
        if relation is None:
            self.guesses.append(Guess(f"{row} is a row with no fields"))
        return self.resolve(table_of(with_table(relation or Relation)))

    def resolve(self, declared: Table) -> Table:
        """Choose a table for a declared one. A generic relation needs a concrete subclass."""
        found = (cls for cls in _family(declared.relation) if not is_generic(cls))
        return table_of(next(found, declared.relation))

    def calls(self) -> list[ArgumentKey]:
        """The arguments of a call for each way to choose among `Literal`s and `None`."""
        choices = [self._parameter(parameter) for parameter in self._signature.given]
        calls = list(itertools.islice(itertools.product(*choices), _MOST_CALLS + 1))
        if len(calls) > _MOST_CALLS:
            self.guesses.append(
                Guess(f"the first {_MOST_CALLS} choices of arguments stand for all")
            )
        return [ArgumentKey(tuple, shapes) for shapes in calls[:_MOST_CALLS]]

    def meaning(self, variable: Any) -> Any:
        """A type that a type variable may stand for."""
        limit = next(iter(limits_of(variable, self._scope)), None)
        if relation := relation_of(limit, self._scope):
            return with_table(relation, variable.__name__)
        meaning = Float32 if limit is None else _MEANINGS.get(limit, limit)
        if limit is None or limit is int:
            self.guesses.append(Guess(f"{variable.__name__} is {'3' if limit else 'Float32'}"))
        return meaning

    def _parameter(self, parameter: inspect.Parameter) -> list[Shape]:
        name, written = parameter.name, self._signature.written.get(parameter.name)
        if parameter.kind in STARRED:
            self.guesses.append(Guess(f"{name} is empty"))
            return [ArgumentKey(dict if parameter.kind is parameter.VAR_KEYWORD else tuple, ())]
        try:
            return self._annotated(name, written)
        except UnknowableError as error:
            if parameter.default is not parameter.empty:
                self.uses_defaults = True
                splitter = Splitter(Context(open_device("python")), f"the default of {name}", [])
                return [splitter.split(parameter.default, self._signature.expected(name))]
            if written is None:
                self.guesses.append(Guess(f"{name} is a float"))
                return [float]
            text = written if isinstance(written, str) else inspect.formatannotation(written)
            why = f" ({error})" if error.args else ""
            raise UnknowableError(f"no argument can be made up for {name}: {text}{why}") from None

    def _annotated(self, name: str, annotation: Any) -> list[Shape]:
        return self._shapes(name, expected_of(annotation, self._scope))

    def _shapes(self, name: str, expected: Expected) -> list[Shape]:
        match expected:
            case None | Repeated():
                raise UnknowableError
            case Choice(values):
                return list(map(Constant, values))
            case Maybe(inner):
                return [*self._shapes(name, inner), Constant(None)]
            case Fixed(items):
                choices = itertools.product(*(self._shapes(name, item) for item in items))
                return [
                    ArgumentKey(tuple, each) for each in itertools.islice(choices, _MOST_CALLS + 1)
                ]
            case FieldOrGlobal():
                self._kept.append(self._field_or_global(name, expected))
                return [Constant(self._kept[-1])]
            case _:
                return [expected]

    def _field_or_global(self, name: str, wanted: FieldOrGlobal) -> object:
        if wanted.kind is None:
            raise UnknowableError
        # Messages should call it by its parameter's name, and not by the line that makes it here.
        if wanted.cls is Global:
            made = Global(wanted.kind.python)
            register_of(made).name = name
            return made
        relation = wanted.relation
        if relation is None or not hasattr(relation, "__table__"):
            relation = self._any_relation(name)
        return named_field(relation, wanted.kind.python, name)

    def _any_relation(self, name: str) -> type[Any]:
        """The relation of a field whose annotation names none."""
        self.guesses.append(Guess(f"{name} is a field of the kernel's own rows"))
        return self.table.relation


class _Variables(dict[object, tuple[Any, TypeScope]]):
    """Binds each type variable when it is first met, so that it means one thing throughout."""

    def __init__(self, owner: AbstractArguments) -> None:
        self._owner = owner

    def __contains__(self, variable: object) -> bool:
        return True

    def __missing__(self, variable: object) -> tuple[Any, TypeScope]:
        self[variable] = self._owner.meaning(variable), self._owner._scope
        return self[variable]


def limits_of(variable: Any, scope: TypeScope) -> list[Any]:
    """A type variable's constraints, or the alternatives of its bound."""
    limits = variable.__constraints__ or [variable.__bound__] * (variable.__bound__ is not None)
    module = sys.modules.get(variable.__module__)
    scopes = [scope, TypeScope(Namespace((), module=vars(module)))] if module else [scope]
    for each in reversed(scopes):  # a bound in quotes means what it did where it was written
        with contextlib.suppress(SchemaError):
            return [part for limit in limits for part in alternatives(limit, each)]
    return []


def alternatives(annotation: Any, scope: TypeScope) -> list[Any]:
    """The members of a union, or else the one type."""
    annotation, scope = scope.unfold(annotation)
    if typing.get_origin(annotation) not in (typing.Union, types.UnionType):
        return [annotation]
    return [each for part in typing.get_args(annotation) for each in alternatives(part, scope)]


def with_table(relation: type[Relation], name: str = "Rows") -> type[Relation]:
    """`Relation`, `Grid2` and `Grid3` are no tables themselves."""
    return relation if hasattr(relation, "__table__") else types.new_class(name, (relation,))


def is_generic(cls: type[Any]) -> bool:
    return bool(getattr(cls, "__parameters__", ()))


def _family(cls: type[Any]) -> Iterator[type[Any]]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _family(subclass)
