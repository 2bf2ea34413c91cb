"""Introspection of a user's relations."""

from __future__ import annotations

from typing import Any, TypeVar

from relalg.staging.errors import EffectError
from relalg.staging.ir.types import Column, Table
from relalg.typed.fields import Field
from relalg.typed.relations import Relation, View, table_of

_R = TypeVar("_R", bound=Relation)


def fields_of(relation: type[_R]) -> dict[str, Field[_R, Any]]:
    """The fields that a relation declares or inherits, by name, a base's first.

    A field with two names comes once. One made outside the class, by `Field(...)`, is not listed.
    """
    cls = table_of(relation).relation
    ordered = (name for base in reversed(cls.__mro__) for name in vars(base))
    names: dict[Field[_R, Any], str] = {}
    for name in ordered:
        if isinstance(field := vars(cls).get(name), Field):
            names.setdefault(field, name)
    return {name: field for field, name in names.items()}


def is_view(table: Table) -> bool:
    return issubclass(table.relation, View)


def check_settable(column: Column, where: str = "") -> None:
    if is_view(column.table) and any(isinstance(slot, Table) for slot in column.slots):
        raise EffectError(
            f"{column} is a key of a view, so only its viewdef sets it. Change the rows that the "
            f"view is made of{where}"
        )
