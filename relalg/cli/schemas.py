"""Checks a project's relations as a store would, and the schemas that it gives to domains."""

from __future__ import annotations

import ast
import contextlib
import inspect
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from relalg.cli.reports import Diagnostic, Place, Status, Verdict
from relalg.cli.sources import parsed
from relalg.cli.subjects import Class, bases_of, targets_of, type_arguments
from relalg.cli.syntax import Call
from relalg.constraints.definitions import view_slots
from relalg.frontend.abstract_arguments import is_generic
from relalg.staging.errors import RelalgError
from relalg.staging.source import Position
from relalg.storage.sparse import check_keys_of
from relalg.typed.fields import Field, column_of
from relalg.typed.queries import Query, inverse_of
from relalg.typed.relations import Relation, table_of
from relalg.typed.schemas import is_view
from relalg.typed.scopes import NO_SCOPE, own_annotations

_Fault = tuple[str | None, str]  # the member that has it, if any, and the message
_APART = "Give each mesh classes of its own"


def faults_of(cls: Class) -> list[_Fault]:
    """What is wrong with a class that is meant to be a table."""
    table, faults = table_of(cls), list[_Fault]()
    for name, member in list(vars(cls).items()):
        try:
            if isinstance(member, Field):
                check_keys_of(column_of(member))
            elif isinstance(member, Query):
                inverse_of(member, lambda x: table if issubclass(cls, x.relation) else x)
        except RelalgError as error:
            faults.append((name, str(error)))
    if is_view(table) and not faults:
        try:
            view_slots(table)
        except RelalgError as error:
            faults.append((None, str(error)))
    return faults or [(None, message) for message in _beyond_bounds(cls)]


def _beyond_bounds(cls: Class) -> Iterator[str]:
    for base in (typing.get_origin(x) for x in vars(cls).get("__orig_bases__", ())):
        if isinstance(base, type) and issubclass(base, Relation):
            pairs = zip(vars(base)["__parameters__"], type_arguments(cls, base), strict=True)
            for i, (parameter, given) in enumerate(pairs, 1):
                bounds = tuple(bases_of(parameter, NO_SCOPE))
                if bounds and isinstance(given, type) and not issubclass(given, bounds):
                    yield (
                        f"type argument {i} of {base.__name__} is a subclass of "
                        f"{' or '.join(x.__name__ for x in bounds)}, and {given.__name__} is none"
                    )


def judge_relation(
    cls: Class, faults: Sequence[_Fault], positions: dict[Class, Position]
) -> Verdict:
    """Place each fault at the member that has it, or at the class whose arguments cause it."""
    verdict = Verdict(Place.of(positions[cls]), cls.__name__, "relation")
    by_place: dict[Place, list[str]] = {}
    for name, message in faults:
        owners = (x for x in reversed(cls.__mro__) if name in vars(x) or name in own_annotations(x))
        owner = next(owners, None)
        is_own = owner in positions and not is_generic(owner)
        place = _member(positions[owner], name) if owner and is_own else verdict.place
        by_place.setdefault(place, []).append(message)
    for place, messages in by_place.items():
        first, *rest = "\n".join(messages).splitlines()
        notes = tuple((place, line) for line in rest)
        verdict.add(Status.ERROR, Diagnostic(place, "error", first, "SchemaError", notes))
    return verdict


def _member(position: Position, name: str | None) -> Place:
    for node in ast.walk(parsed(Path(position.file))):
        if isinstance(node, ast.ClassDef) and node.lineno == position.line:
            for each in node.body:
                target = getattr(each, "target", None) or getattr(each, "targets", [each])[0]
                if name in (getattr(target, "id", ""), getattr(target, "name", "")):
                    return Place.of(position._replace(line=each.lineno), each.col_offset)
    return Place.of(position)


def mixed_meshes(call: Call) -> Iterator[tuple[Class, str]]:
    """For the argument `schema` of a call, each class that another passes over, with a message."""
    schema: Any = None
    with contextlib.suppress(TypeError, ValueError):
        bound = inspect.signature(call.callee).bind_partial(*call.args, **call.kwargs)
        schema = bound.arguments.get("schema")
    if not isinstance(schema, tuple) or not all(hasattr(cls, "__table__") for cls in schema):
        return
    for cls in schema:
        targets = list(targets_of(cls))
        for meant in (x for x in schema if x is not cls and not issubclass(x, tuple(targets))):
            base = next(filter(is_generic, meant.__mro__), None)
            others = [x for x in targets if base and issubclass(x, base) and x not in schema]
            if base and others:
                problem = f"{cls.__name__} leads to {others[0].__name__}, but the {base.__name__}"
                yield meant, f"{problem} of this schema are {meant.__name__}. {_APART}"
