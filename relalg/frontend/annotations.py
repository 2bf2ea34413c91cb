"""Parses a parameter's annotation into what it asks of the argument, once and not at each
launch."""

from __future__ import annotations

import types
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from relalg.staging.errors import SchemaError
from relalg.typed import kinds
from relalg.typed.fields import Field, FieldOf
from relalg.typed.globals import Global
from relalg.typed.kinds import Kind
from relalg.typed.relations import Relation
from relalg.typed.scopes import TypeScope


@dataclass(frozen=True)
class FieldOrGlobal:
    """A `Field` or a `Global`. What the annotation leaves open is None."""

    cls: type[Any]
    relation: type[Relation] | None
    kind: Kind | None


@dataclass(frozen=True)
class Choice:
    """A `Literal`."""

    values: tuple[Any, ...]


@dataclass(frozen=True)
class Fixed:
    """A tuple that no field could hold, such as `tuple[float, int]`."""

    items: tuple[Expected, ...]


@dataclass(frozen=True)
class Repeated:
    """Any number of items: `tuple[X, ...]`, `list[X]` or `Sequence[X]`."""

    item: Expected


@dataclass(frozen=True)
class Maybe:
    """`X | None`, where X is no row."""

    value: Expected


Expected: TypeAlias = (
    "type[float | int] | Kind | FieldOrGlobal | Choice | Fixed | Repeated | Maybe | None"
)
"""None leaves it to the argument."""


def expected_of(annotation: Any, scope: TypeScope) -> Expected:
    try:
        annotation, scope = scope.unfold(annotation)
    except SchemaError:  # a name that only a type checker imports
        return None
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if annotation is float or annotation is int:
        return float if annotation is float else int
    if (kind := _kind(annotation, scope)) is not None:
        return kind
    if origin is Literal:
        return Choice(arguments)
    origin = Field if origin is FieldOf else origin
    if origin is Field or origin is Global:
        relation = relation_of(arguments[0], scope) if origin is Field and arguments else None
        return FieldOrGlobal(origin, relation, _kind(arguments[-1], scope) if arguments else None)
    if origin is tuple and arguments and arguments[-1] is not ...:
        return Fixed(tuple(expected_of(item, scope) for item in arguments))
    if origin in (tuple, list, Sequence) and arguments:
        return Repeated(expected_of(arguments[0], scope))
    if origin in (typing.Union, types.UnionType):
        others = [part for part in arguments if part is not types.NoneType]
        if len(others) == 1:
            return Maybe(expected_of(others[0], scope))
    return None


def relation_of(annotation: Any, scope: TypeScope) -> type[Relation] | None:
    """The class that a row must be of, if the annotation says."""
    try:
        found, scope = scope.unfold(annotation)
        found = scope.unfold(getattr(found, "__bound__", found))[0]
    except SchemaError:
        return None
    found = typing.get_origin(found) or found
    return found if isinstance(found, type) and issubclass(found, Relation) else None


def _kind(annotation: Any, scope: TypeScope) -> Kind | None:
    try:
        return kinds.kind_of(annotation, scope)
    except SchemaError:
        return None
