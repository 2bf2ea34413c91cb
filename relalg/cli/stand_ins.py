"""Makes up the arguments that need a project's classes or a store: sets, searches and domains."""

from __future__ import annotations

import contextlib
import inspect
import sys
import typing
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

from typing_extensions import override

from relalg.algebra.sets import Set
from relalg.cli.subjects import Class, Subject, bases_of, matches
from relalg.cli.trials import TOO_SHORT, Trial, arguments_of
from relalg.domains.grid import Grid
from relalg.domains.trimesh import TriTree
from relalg.frontend.abstract_arguments import (
    Guess,
    UnknowableError,
    alternatives,
    is_generic,
)
from relalg.frontend.annotations import Repeated, expected_of, relation_of
from relalg.frontend.parameters import Signature
from relalg.frontend.static_arguments import ArgumentKey, Constant, Shape
from relalg.spatial.neighbours import Neighbours
from relalg.spatial.tree import Tree
from relalg.staging.errors import SchemaError
from relalg.staging.source import is_users
from relalg.store import Store
from relalg.typed import kinds
from relalg.typed.fields import named_field
from relalg.typed.globals import Global
from relalg.typed.relations import table_of
from relalg.typed.scalars import Real
from relalg.typed.scopes import Namespace, TypeScope, own_annotations
from relalg.typed.vectors import Vec
from relalg.typed.volumes import Box2, Box3, Sphere
from relalg.worklists.worklist import Worklist

_VOLUMES: tuple[Any, ...] = Box3, Box2, Sphere
_GRID_CELLS = 8  # along each axis
_ITEMS = 2  # in a sequence
_DEPTH = 2  # of objects within objects
_PYTHONS_ERRORS = r": \w+Error\b"  # as opposed to the library's


class _WithStandIns(Trial):
    @override
    def _annotated(self, name: str, annotation: Any) -> list[Shape]:
        if name in self._given:
            return [Constant(self._given[name])]
        try:
            return super()._annotated(name, self._narrowed(annotation))
        except UnknowableError:
            given = (p.default for p in self._signature.given if p.name == name)
            if any(x is not None and x is not inspect.Parameter.empty for x in given):
                raise  # its default is truer than any stand-in
            try:
                options = alternatives(annotation, self._scope)
                if len(options) == 1:
                    return self._stand_ins(name, options[0])
                return [shape for option in options for shape in self._annotated(name, option)]
            except SchemaError as error:
                raise UnknowableError(error) from None

    def _stand_ins(self, name: str, annotation: Any) -> list[Shape]:
        cls, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
        if annotation is type(None):
            return [Constant(None)]
        if isinstance(expected_of(annotation, self._scope), Repeated):
            self.guesses.append(
                Guess(f"{name} has {_ITEMS} items", f"{TOO_SHORT}|{_PYTHONS_ERRORS}")
            )
            items = [self._annotated(f"{name}[{i}]", arguments[0])[0] for i in range(_ITEMS)]
            return [ArgumentKey(list if cls is list else tuple, tuple(items))]
        if not isinstance(cls, type) or cls is Any:
            raise UnknowableError
        if issubclass(cls, Enum) and len(cls):
            return [Constant(self._choose(list(cls)))]
        if names := getattr(cls, "_fields", None) if issubclass(cls, tuple) else None:
            members = self._members(name, cls, arguments_of(annotation))
            if not members.keys() >= set(names):
                raise UnknowableError
            return [ArgumentKey(cls, tuple(members[each] for each in names))]
        self._kept.append(made := self._object(name, cls, annotation))
        return [Constant(made)]

    def _object(self, name: str, cls: Any, annotation: Any) -> object:
        given, pairs = typing.get_args(annotation), arguments_of(annotation)
        if cls is type and given and relation_of(given[0], self._scope):
            return self.resolve(table_of(self._made_up(given[0]))).relation
        if cls is Callable and given:
            result = Global(kinds.kind_of(given[1], self._scope).python)
            self.guesses.append(Guess(f"{name} touches no field", causes="^$"))
            return lambda *_: result.value
        if cls is Grid:
            return self._grid(name, pairs)
        if cls not in (Set, Worklist, Neighbours, Tree, TriTree):
            return self._instance(name, cls, pairs)
        relation, *others = (self._argument(name, *pair) for pair in pairs)
        rows = Store("python").add(relation)
        if cls is Neighbours:
            vector: Any = Vec
            position = named_field(relation, vector[*others], f"the position in {name}")
            return Neighbours(rows, lambda row: position[row], 1.0)
        if cls is Tree:
            kind = self._choose(_VOLUMES)[self._value(name, [Real])]
            self.guesses.append(Guess(f"{name} holds a {kind.__name__} for each row", "overlap"))
            volume = named_field(relation, kind, f"the volume in {name}")
            return Tree(rows, lambda row: volume[row])
        made = rows if cls is Set else cls(rows)
        if isinstance(made, Worklist):
            made.__data__.rounds.name = name  # for messages
        return made

    def _grid(self, name: str, pairs: Sequence[tuple[Any, Any]]) -> object:
        """Cells, vertices and duals that fit their annotations, and have the same axes."""
        schema: Any = ()
        for parameter, given in pairs:
            bases = bases_of(given, self._scope) or bases_of(parameter, self._signature.scope)
            fitting = (x for x in self._subclasses(bases) if matches(given, self._scope, x, {}))
            axes = {table_of(cls).periodic for cls in schema}
            options = [cls for cls in fitting if axes <= {table_of(cls).periodic}]
            if len(bases) == 1 and not is_generic(bases[0]) and bases[0] in self._relations:
                options = bases
            elif not options:
                raise SchemaError(f"{bases[0].__name__} has no subclass in these files that fits")
            schema += (self._choose(options),)
            if options is not bases:
                self._chosen += schema[:1]
                self.doubted.add(chosen := schema[-1].__name__)
                self.guesses.append(Guess(f"{name} has {chosen}", rf"\b{chosen}\b"))
        return Grid(Store("python"), schema, (_GRID_CELLS,) * table_of(schema[0]).axes)

    def _members(self, name: str, cls: Any, pairs: Sequence[tuple[Any, Any]]) -> dict[str, Shape]:
        """The shapes of those of a class's attributes that can be made up."""
        outer, shapes = self._scope, dict[str, Shape]()
        attributes = _attributes(cls, {parameter: (given, outer) for parameter, given in pairs})
        for attribute, annotation, self._scope in attributes if name.count(".") < _DEPTH else ():
            with contextlib.suppress(UnknowableError):
                shapes.setdefault(attribute, self._annotated(f"{name}.{attribute}", annotation)[0])
        self._scope = outer
        return shapes

    def _instance(self, name: str, cls: Any, pairs: Sequence[tuple[Any, Any]]) -> object:
        """An object of the user's, with its annotated attributes made up. No `__init__` runs."""
        is_plain = cls.__new__ is object.__new__ and not getattr(cls, "_is_protocol", False)
        if not (is_plain and is_users(cls.__module__)) or inspect.isabstract(cls):
            raise UnknowableError
        made, values = object.__new__(cls), dict[str, object]()
        for attribute, shape in self._members(name, cls, pairs).items():
            with contextlib.suppress(UnknowableError):
                values[attribute] = _constant(shape)
        if not values:
            raise UnknowableError
        for attribute, value in values.items():
            object.__setattr__(made, attribute, value)
        self.guesses.append(Guess(f"{name} has made-up attributes", _PYTHONS_ERRORS))
        return made


def trials(
    signature: Signature,
    subject: Subject,
    relations: Sequence[Class],
    given: Mapping[str, object] | None = None,
) -> Iterator[Trial]:
    """Each trial, the likeliest first. Staging chooses too, so stage one before taking the next."""
    pending = deque[tuple[int, ...]]([()])
    while pending:
        yield (trial := _WithStandIns(signature, subject, relations, pending.popleft(), given))
        pending += trial.others()


def _constant(shape: Shape) -> Any:
    """An object's attribute is no parameter, so it needs a value. Any float serves."""
    if isinstance(shape, ArgumentKey):
        return getattr(shape.container, "_make", shape.container)(map(_constant, shape.shapes))
    if shape is not float and not isinstance(shape, Constant):
        raise UnknowableError
    return shape.get() if isinstance(shape, Constant) else 1.0


def _attributes(cls: type[Any], bindings: dict[Any, Any]) -> Iterator[tuple[str, Any, TypeScope]]:
    """The attributes that a class or its bases annotate, and give no value."""
    module = vars(sys.modules[cls.__module__]) if cls.__module__ in sys.modules else {}
    scope = TypeScope(Namespace((), module=module), bindings)
    for name, annotation in own_annotations(cls).items():
        is_slot = issubclass(cls, tuple) or inspect.ismemberdescriptor(getattr(cls, name, None))
        if is_slot or not hasattr(cls, name):
            yield name, annotation, scope
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        parent, given = typing.get_origin(base) or base, typing.get_args(base)
        pairs = zip(getattr(parent, "__parameters__", ()), given, strict=False)
        found = (
            _attributes(parent, {x: (y, scope) for x, y in pairs}) if parent in cls.__mro__ else ()
        )
        yield from (each for each in found if not isinstance(getattr(cls, each[0], None), property))
