"""Finds what type variables stand for, by matching annotations with arguments and with classes."""

from __future__ import annotations

import contextlib
import inspect
import sys
import types
import typing
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any, TypeVar

from relalg.staging.capture.type_variables import Meanings, TypeVariables
from relalg.staging.errors import SchemaError
from relalg.staging.ir.types import Table
from relalg.staging.source import is_library
from relalg.staging.tracing.guards import MISSING, contents
from relalg.staging.tracing.reachability import is_stored
from relalg.staging.tracing.trace import current
from relalg.typed import kinds
from relalg.typed.fields import Field, column_of
from relalg.typed.generic import CompositeValue
from relalg.typed.globals import Global, global_kind
from relalg.typed.relations import Relation
from relalg.typed.rows import Rows
from relalg.typed.scalars import Number
from relalg.typed.scopes import (
    NO_SCOPE,
    LenientNamespace,
    Namespace,
    TypeScope,
    own_annotations,
    scope_of,
)

_namespaces = weakref.WeakKeyDictionary[FunctionType, weakref.ref[Namespace]]()


def record_names(function: object, namespace: Namespace) -> None:
    """Resolve a function's annotations with these names, for as long as the caller keeps them."""
    if isinstance(function, FunctionType):
        _namespaces[function] = weakref.ref(namespace)


class _Matcher:
    """Collects meanings for the type variables that are free in one scope."""

    def __init__(self, scope: TypeScope, resolve: Callable[[Table], Table]) -> None:
        self.scope = TypeScope(scope.namespace, defaults=False)
        self.found: Meanings = {}
        self.source = ""  # the parameter that is being matched
        self._resolve = resolve
        self._open: list[object] = []  # the matches under way, since schemas and aliases recur

    def type(self, pattern: Any, scope: TypeScope, actual: Any, home: TypeScope = NO_SCOPE) -> None:
        """Match an annotation in `scope` with a type that is written in `home`."""
        with contextlib.suppress(SchemaError):  # what cannot be resolved binds nothing
            actual, home = home.unfold(actual)
            actual, home = next(_alternatives(actual, home), (None, home))
            cls = typing.get_origin(actual) or actual
            pattern, scope = self._choose(pattern, scope, cls)
            origin, arguments = typing.get_origin(pattern), typing.get_args(pattern)
            if isinstance(pattern, TypeVar) and scope is self.scope:
                is_class = (
                    isinstance(cls, type) and issubclass(cls, Relation) and cls is not Relation
                )
                self._bind(
                    pattern, self._meant(cls) if is_class else kinds.type_argument(actual, home)
                )
            elif origin is tuple and cls is tuple:
                for inner, part in _paired(arguments, typing.get_args(actual)):
                    self.type(inner, scope, part, home)
            elif _is_subclass(cls, origin):
                meant = self._meant(cls)
                given = [(x, home) for x in typing.get_args(actual)] if meant is cls else []
                self._arguments(pattern, scope, meant, scope_of(meant, origin, given))

    def _arguments(self, pattern: Any, scope: TypeScope, actual: Any, home: TypeScope) -> None:
        """Match a generic class's arguments with those that `home` gives its parameters."""
        parameters = _parameters(typing.get_origin(pattern))
        for _ in self._once(pattern, scope, actual):
            for inner, parameter in zip(typing.get_args(pattern), parameters, strict=False):
                self.type(inner, scope, parameter, home)

    def _once(self, pattern: Any, scope: TypeScope, actual: object) -> Iterator[None]:
        """Yield unless the same match is already under way."""
        variables = []
        for inner in typing.get_args(pattern):
            with contextlib.suppress(SchemaError):
                inner = scope.unfold(inner)[0]
            variables.append(inner if isinstance(inner, TypeVar) else None)
        key = typing.get_origin(pattern), variables, id(actual)
        if key not in self._open:
            self._open.append(key)
            try:
                yield
            finally:
                self._open.pop()

    def _meant(self, cls: Any) -> Any:
        """A generic relation may stand for its subclass in the store, which has the arguments."""
        is_open = hasattr(cls, "__table__") and _parameters(cls)
        return self._resolve(cls.__table__).relation if is_open else cls

    def _choose(self, pattern: Any, scope: TypeScope, cls: Any) -> tuple[Any, TypeScope]:
        """The member of a union that is meant for this class. A bare variable comes last."""
        members = list(_alternatives(pattern, scope))
        fitting = (x for x in members if _is_subclass(cls, typing.get_origin(x[0]) or x[0]))
        variables = (x for x in members if isinstance(x[0], TypeVar))
        return members[0] if len(members) == 1 else next(fitting, next(variables, (None, scope)))

    def _bind(self, variable: TypeVar, meaning: Any) -> None:
        limit = variable.__bound__
        if _is_subclass(limit, Number) and not _is_subclass(meaning, limit):
            return  # an integer that is passed for a real number says nothing of its precision
        known = self.found.setdefault(variable, {})
        if _is_subclass(meaning, Relation):  # a base's field may be used with a subclass's row
            if any(_is_subclass(other, meaning) for other in known):
                return
            for base in [other for other in known if _is_subclass(meaning, other)]:
                del known[base]
        known.setdefault(meaning, self.source)

    def value(self, pattern: Any, scope: TypeScope, value: Any) -> None:
        """Match an annotation with an argument. What is read from the argument is guarded."""
        with contextlib.suppress(SchemaError):
            pattern, scope = self._choose(pattern, scope, type(value))
            origin, arguments = typing.get_origin(pattern), typing.get_args(pattern)
            if isinstance(pattern, TypeVar) or isinstance(value, CompositeValue | Relation):
                self._stated(pattern, scope, value)
            elif not isinstance(origin, type) or not arguments:
                return
            elif isinstance(value, type):
                self.type(arguments[0] if origin is type else pattern, scope, value)
            elif is_library(origin.__module__) and (given := self._type_arguments(value)):
                for inner, actual in zip(arguments, given, strict=False):
                    self.type(inner, scope, actual)
            elif typing.Generic in origin.__mro__:
                self._object(pattern, scope, value)
            elif isinstance(value, tuple | list | dict):
                current().reads.iterated(value)
                items = list(value.values() if isinstance(value, dict) else value)
                for inner, item in _paired(
                    arguments if origin is tuple else (arguments[-1], ...), items
                ):
                    self.value(inner, scope, item)

    def _stated(self, pattern: Any, scope: TypeScope, value: object) -> None:
        if isinstance(value, Relation) and not isinstance(pattern, TypeVar):  # its class is final
            origin: Any = typing.get_origin(pattern)
            if _is_subclass(type(value), origin):
                self._arguments(pattern, scope, type(value), scope_of(type(value), origin))
        elif (actual := kinds.annotation_of(value)) is not None:
            self.type(pattern, scope, actual)

    def _type_arguments(self, value: Any) -> Sequence[Any]:
        """Those of a field, a global, a set or another generic object of the library's."""
        if isinstance(value, Field):
            relation = self._meant(value.relation)
            return relation, column_of(value, relation).kind.python
        if isinstance(value, Global):
            return (global_kind(value).python,)
        if isinstance(value, Rows):
            return [inverse.table.relation for inverse, _ in value.__terms__[:1]]
        return (value.__relation__(),) if hasattr(type(value), "__relation__") else ()

    def _object(self, pattern: Any, scope: TypeScope, value: Any) -> None:
        """Python keeps no type arguments for `Mesh(...)`, but annotated attributes tell them."""
        origin = typing.get_origin(pattern)
        if origin not in type(value).__mro__:
            return
        written = _attribute(value, "__orig_class__")
        stated = type(value) if written is MISSING else written
        given = [(x, NO_SCOPE) for x in typing.get_args(stated)]
        self._arguments(
            pattern, scope, stated, scope_of(type(value), origin, given, defaults=False)
        )
        for _ in self._once(pattern, scope, value):
            for base in origin.__mro__:
                inner = scope_of(origin, base, [(x, scope) for x in typing.get_args(pattern)])
                module = getattr(sys.modules.get(base.__module__), "__dict__", {})
                names = LenientNamespace(module, _type_parameters(base))
                for name, annotation in own_annotations(base).items():
                    self._member(annotation, replace(inner, namespace=names), value, name)

    def _member(self, annotation: Any, scope: TypeScope, owner: object, name: str) -> None:
        with contextlib.suppress(SchemaError):
            annotation, scope = scope.unfold(annotation)
            if isinstance(annotation, TypeVar) or _parameters(annotation):
                self.value(annotation, scope, _attribute(owner, name))


def _attribute(owner: object, name: str) -> Any:
    value = getattr(owner, name, MISSING) if is_stored(owner, name) else MISSING
    if value is not MISSING:
        current().reads.attribute(owner, name, value)
    return value


def _is_subclass(cls: object, base: object) -> bool:
    """Unlike `issubclass`, it takes anything, protocols included."""
    return isinstance(cls, type) and base in cls.__mro__


def _alternatives(annotation: Any, scope: TypeScope) -> Iterator[tuple[Any, TypeScope]]:
    """The members of a union other than None, or else the annotation itself."""
    annotation, scope = scope.unfold(annotation)
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        for member in typing.get_args(annotation):
            yield from _alternatives(member, scope)
    elif annotation is not types.NoneType:
        yield annotation, scope


def _paired(patterns: Sequence[Any], items: Sequence[Any]) -> Iterable[tuple[Any, Any]]:
    """The annotation of each item of a tuple."""
    return zip([patterns[0]] * len(items) if ... in patterns else patterns, items, strict=False)


def _parameters(generic: object) -> tuple[Any, ...]:
    return getattr(generic, "__parameters__", ())


def _type_parameters(thing: object) -> dict[str, Any]:
    return {x.__name__: x for x in getattr(thing, "__type_params__", ())}


def _classes(value: object) -> Iterable[type[Any]]:
    return value.__mro__ if isinstance(value, type) else type(value).__mro__


def _of_call(function: FunctionType, arguments: Mapping[str, Any]) -> Meanings:
    """Match a function's annotations with its arguments, and a method's class with `self`."""
    code, receiver = function.__code__, next(iter(arguments.values()), None)
    home = code.co_qualname.rpartition(".")[0]
    owner = next((cls for cls in _classes(receiver) if cls.__qualname__ == home), None)
    # An annotation may name a class that is local to a call that has ended, or is not imported.
    classes = {cls.__name__: cls for value in arguments.values() for cls in _classes(value)}
    cells = zip(code.co_freevars, map(contents, function.__closure__ or ()), strict=True)
    names = dict(cells) | _type_parameters(owner) | _type_parameters(function)
    if function in _namespaces and (recorded := _namespaces[function]()) is not None:
        names = recorded.names | names
    scope = TypeScope(LenientNamespace(function.__globals__, names, classes))
    matcher, written = _Matcher(scope, current().resolve), own_annotations(function)
    if owner is not None and _parameters(owner):
        matcher.source = next(iter(arguments))
        matcher.value(types.GenericAlias(owner, owner.__parameters__), matcher.scope, receiver)
    # A generic class that is given no arguments has its defaults, unless the others say otherwise.
    defaults = {}
    if isinstance(receiver, type) and _parameters(receiver):
        # In `MyStruct[T].method()` with a T that is at fault, they would be a wrong guess.
        defaults, matcher.found = {} if current().unbound else matcher.found, {}
    for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
        if name in written and name in arguments:
            matcher.source, value = name, arguments[name]
            is_starred = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            pattern = types.GenericAlias(list, written[name]) if is_starred else written[name]
            matcher.value(pattern, matcher.scope, value)
    return defaults | matcher.found


TypeVariables.match = staticmethod(_of_call)
