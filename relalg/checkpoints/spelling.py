"""The names of types in a checkpoint. They are part of the format, and follow no class's name."""

from __future__ import annotations

from typing import Any

from relalg.typed.fields import Field, attribute_of, fields_of
from relalg.typed.kinds import KeyKind, Kind, ScalarKind
from relalg.typed.relations import Relation


def spelled(kind: Kind) -> str:
    if isinstance(kind, ScalarKind):
        return kind.type.dtype.name
    if isinstance(kind, KeyKind):
        return f"key({kind.type.name})" + "?" * kind.nullable
    parts = list(map(spelled, kind.parts))
    if kind.names is not None:
        return "{" + ", ".join(f"{n}: {p}" for n, p in zip(kind.names, parts, strict=True)) + "}"
    if len(set(parts)) == 1:
        return f"{parts[0]}[{', '.join(map(str, kind.shape))}]"
    return f"({', '.join(parts)})"


def declared(relation: type[Relation]) -> dict[str, Field[Any, Any]]:
    """The fields in the bodies of a class and its bases, by attribute."""
    fields = fields_of(relation)
    return {name: field for field in fields if (name := attribute_of(field)) is not None}
