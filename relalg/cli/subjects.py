"""Finds the relations of a project that a function's rows may be of, and what its type variables
then stand for."""

from __future__ import annotations

import contextlib
import itertools
import typing
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from relalg.frontend.abstract_arguments import alternatives, is_generic, limits_of
from relalg.frontend.annotations import relation_of
from relalg.frontend.parameters import Signature
from relalg.staging.errors import SchemaError
from relalg.typed import kinds
from relalg.typed.fields import column_of, fields_of
from relalg.typed.generic import CompositeValue
from relalg.typed.queries import queries_of, query_source
from relalg.typed.relations import Relation
from relalg.typed.scopes import TypeScope, scope_of

Class = type[Relation]


class Subject(NamedTuple):
    """One way to launch a function. A row is None if its annotation leads to no class."""

    rows: tuple[Class | None, ...]
    bindings: dict[Any, Any]

    def name(self, *, in_full: bool = False) -> str:
        rows = filter(None, self.rows)
        return " and ".join(
            f"{x.__module__}.{x.__qualname__}" if in_full else x.__name__ for x in rows
        )


def subjects_of(signature: Signature, relations: Sequence[Class]) -> list[Subject]:
    """Each choice among `relations`, and the annotated classes themselves, that fits the rows."""
    written = (signature.written.get(row.name) for row in signature.rows)
    choices = itertools.product(*(_fitting(each, signature.scope, relations) for each in written))
    found = [subject for rows in choices if (subject := subject_on(signature, rows))]
    found = found or [Subject((None,) * len(signature.rows), {})]
    # A store cannot hold a class beside its subclass, and one mesh's tables go together.
    found = [x for x in found if not _are_kin(*x.rows)] or found
    return [x for x in found if are_related(*x.rows)] or found


def subject_on(signature: Signature, rows: Sequence[Class | None]) -> Subject | None:
    """None if the rows do not fit their annotations, or disagree about a type variable."""
    bindings: dict[Any, Any] = {}
    pairs = [
        (signature.written.get(x.name), row) for x, row in zip(signature.rows, rows, strict=True)
    ]
    fits = all(matches(each, signature.scope, row, bindings) for each, row in pairs if row)
    return Subject(tuple(rows), bindings) if fits else None


def _fitting(annotation: Any, scope: TypeScope, relations: Sequence[Class]) -> list[Class | None]:
    bases = bases_of(annotation, scope)
    family = [*bases, *(cls for cls in relations if issubclass(cls, tuple(bases)))]
    fitting = (x for x in family if not is_generic(x) and matches(annotation, scope, x, {}))
    return [*dict.fromkeys(fitting)] or [None]


def bases_of(annotation: Any, scope: TypeScope) -> list[Class]:
    return [typing.get_origin(alias) or alias for alias in aliases_of(annotation, scope)]


def aliases_of(annotation: Any, scope: TypeScope) -> list[Any]:
    """The declared relations that an annotation or its bound names, with their type arguments."""
    try:
        options = alternatives(annotation, scope)
    except SchemaError:
        return []
    limits = (y for x in options for y in (limits_of(x, scope) if isinstance(x, TypeVar) else [x]))
    return [limit for limit in limits if hasattr(relation_of(limit, scope), "__table__")]


def matches(annotation: Any, scope: TypeScope, given: Any, bindings: dict[Any, Any]) -> bool:
    """Whether a class or a size may be what an annotation means. Its variables join `bindings`."""
    try:
        options = alternatives(annotation, scope)
        if len(options) > 1:
            return any(matches(option, scope, given, bindings) for option in options)
        wanted, scope = scope.unfold(annotation)
        origin, arguments = typing.get_origin(wanted) or wanted, typing.get_args(wanted)
        if isinstance(wanted, TypeVar):
            limits = [x for x in limits_of(wanted, scope) if relation_of(x, scope)]
            is_within = not limits or any(matches(x, scope, given, {}) for x in limits)
            return is_within and bindings.setdefault(wanted, given) == given
        if isinstance(origin, type) and issubclass(origin, Relation):
            if not (isinstance(given, type) and issubclass(given, origin)):
                return isinstance(given, type) and issubclass(origin, given)
            actual = type_arguments(given, origin)
        elif isinstance(origin, type) and issubclass(origin, CompositeValue) and arguments:
            actual = getattr(given, "__arguments__", [])
        else:
            return bool(kinds.type_argument(wanted, scope) == given)
    except SchemaError:  # `Any`, or a name that only a type checker imports
        return True
    pairs = zip(arguments, actual, strict=False)
    return all(matches(x, scope, y, bindings) for x, y in pairs if y is not None)


def type_arguments(cls: type[Any], base: type[Any]) -> list[Any]:
    """The sizes and types that a class gives a generic base, with None for any that it does not."""
    scope, found = scope_of(cls, base), []
    for parameter in getattr(base, "__parameters__", ()):
        try:
            found.append(kinds.type_argument(parameter, scope))
        except SchemaError:
            found.append(None)
    return found


def targets_of(cls: Class) -> Iterator[Class]:
    """The relations that a class's keys and queries lead to."""
    for field in fields_of(cls):
        with contextlib.suppress(SchemaError):
            leaves = kinds.leaves(column_of(field).kind)
            yield from (leaf.type.relation for leaf in leaves if isinstance(leaf, kinds.KeyKind))
    for query in queries_of(cls):
        with contextlib.suppress(SchemaError):
            yield query_source(query).relation


def reached_from(classes: Iterable[Class]) -> list[Class]:
    """These, and all that their keys and queries lead to, the nearest first."""
    found = list(dict.fromkeys(classes))
    for cls in found:  # which grows
        found += [target for target in dict.fromkeys(targets_of(cls)) if target not in found]
    return found


def _are_kin(a: Class | None, b: Class | None = None) -> bool:
    return bool(a and b and a is not b and (issubclass(a, b) or issubclass(b, a)))


def are_related(a: Class | None, b: Class | None = None) -> bool:
    return not (a and b) or b in reached_from([a]) or a in reached_from([b])
