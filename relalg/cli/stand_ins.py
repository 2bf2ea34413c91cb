"""Makes up the arguments that need a project's classes or a store: sets, searches and domains."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
import sys
import types
import typing
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from typing_extensions import override

from relalg.algebra.sets import Set
from relalg.cli.subjects import Class, Subject, aliases_of, bases_of, reached_from, type_arguments
from relalg.domains.grid import Grid
from relalg.domains.trimesh import TriTree
from relalg.frontend.abstract_arguments import (
    AbstractArguments,
    Guess,
    UnknowableError,
    alternatives,
    is_generic,
    limits_of,
    with_table,
)
from relalg.frontend.annotations import FieldOrGlobal, Repeated, expected_of, relation_of
from relalg.frontend.parameters import Signature
from relalg.frontend.static_arguments import ArgumentKey, Constant, Shape
from relalg.spatial.neighbours import Neighbours
from relalg.spatial.tree import Tree
from relalg.staging.errors import SchemaError
from relalg.staging.ir.types import Table
from relalg.staging.source import is_users
from relalg.store import Store
from relalg.typed import kinds
from relalg.typed.fields import FieldOf, named_field
from relalg.typed.generic import CompositeValue
from relalg.typed.globals import Global
from relalg.typed.grids import AnyGrid, GridN
from relalg.typed.linear import Linear
from relalg.typed.relations import Relation, table_of
from relalg.typed.scalars import Float32, Float64, Int32, Int64, Integer, Number, Real
from relalg.typed.scopes import Namespace, TypeScope, own_annotations
from relalg.typed.vectors import Vec
from relalg.typed.volumes import Box2, Box3, Sphere
from relalg.worklists.worklist import Worklist

_T = TypeVar("_T")
_VEC: Any = Vec  # to subscript with values
_GRID: Any = GridN
_REALS = Float32, Float64
_ANY_VALUE = *_REALS, *(_VEC[size, real] for size in (3, 2) for real in _REALS)
_OPTIONS: dict[Any, tuple[Any, ...]] = {
    Real: _REALS,
    Integer: (Int32, Int64),
    Number: (*_REALS, Int32),
    Linear: _ANY_VALUE,
    int: (3, 2),
}
_VOLUMES: tuple[Any, ...] = Box3, Box2, Sphere
_HOLDERS = FieldOf, Global, CompositeValue
_GRID_CELLS = 8  # along each axis
_ITEMS = 2  # in a sequence
_DEPTH = 2  # of objects within objects
_TOO_SHORT = r"out of range|parts|unpack|Vec\d|Mat\d|Array"  # what another size might mend
_NOT_OF_ROWS = r"^(?!.*cannot be indexed by Row)"  # what another type of value might
_PYTHONS_ERRORS = r": \w+Error\b"  # as opposed to the library's


class Trial(AbstractArguments):
    """The arguments for one subject, and for one set of picks wherever there is a choice.

    The annotation `Field[V, T]` does not say which precision goes with a mesh's own, so a kernel
    is wrong only if every choice fails.
    """

    def __init__(
        self,
        signature: Signature,
        subject: Subject,
        relations: Sequence[Class],
        picks: Sequence[int] = (),
        given: Mapping[str, object] | None = None,
    ) -> None:
        self.generic: list[str] = []
        """The generic relations that had to stand for themselves."""
        self.doubted: set[str] = set()
        """The relations that were guessed, and may lack a field that the true ones have."""
        self._subject, self._picks, self._given = subject, picks, given or {}
        self._counts: list[int] = []  # of the options at each choice
        self._chosen: list[Class] = []  # in place of generic relations and type variables
        self._meanings: dict[Table, Table] = {}
        self._rows = [row for row in subject.rows if row]
        self._near = [cls for cls in reached_from(self._rows) if not is_generic(cls)]
        self._relations = [cls for cls in relations if not is_generic(cls)]
        self._likely = [
            x for row in self._near[:1] for base in row.__mro__ for x in type_arguments(row, base)
        ]
        super().__init__(signature)

    def others(self) -> Iterator[tuple[int, ...]]:
        """The picks that differ from this trial's in one later choice."""
        for i in range(len(self._picks), len(self._counts)):
            start = (*self._picks, *[0] * (i - len(self._picks)))
            yield from ((*start, pick) for pick in range(1, self._counts[i]))

    def _choose(self, options: Sequence[_T]) -> _T:
        options, i = list(dict.fromkeys(options)), len(self._counts)
        self._counts.append(len(options))
        return options[min(self._picks[i], len(options) - 1) if i < len(self._picks) else 0]

    @override
    def _table(self, row: str) -> Table:
        cls = self._subject.rows[[each.name for each in self._signature.rows].index(row)]
        if cls is not None:
            return table_of(cls)
        written = self._signature.written.get(row)
        for alias in aliases_of(written, self._signature.scope):
            self._rows.append(self._subclass_of(alias))
            return self.resolve(table_of(self._rows[-1]))
        if relation_of(written, self._scope) is None:
            self.doubted.add("Rows")
            self._rows.append(super()._table(row).relation)
        else:
            self._rows.append(self._made_up(written))
        return table_of(self._rows[-1])

    def _made_up(self, annotation: Any, name: str = "Rows") -> Any:
        """The class that an annotation names, or one with no fields if that is no table itself."""
        alias = self._scope.unfold(annotation)[0]
        cls = relation_of(alias, self._scope)
        assert cls is not None
        if cls not in (AnyGrid, GridN):
            return with_table(cls, name)
        size = next(iter(typing.get_args(alias)), int)
        axes = (
            self._choose([3, 2, 1])
            if size in (int, Any)
            else kinds.type_argument(size, self._scope)
        )
        return types.new_class(name, (_GRID[axes],))

    def _subclass_of(self, alias: Any) -> Any:
        """Make one of a generic relation that has none, unless it needs other relations too."""
        cls: Any = typing.get_origin(alias) or alias
        limits = (
            x for each in getattr(cls, "__parameters__", ()) for x in limits_of(each, self._scope)
        )
        if not is_generic(cls) or any(relation_of(limit, self._scope) for limit in limits):
            return cls
        try:
            chosen = [self._argument(cls.__name__, *pair) for pair in _arguments(alias)]
        except SchemaError:
            return cls
        return types.new_class(cls.__name__, (cls[*chosen],))

    @override
    def resolve(self, declared: Table) -> Table:
        if declared not in self._meanings:
            cls = declared.relation
            options = [row for row in self._rows if issubclass(row, cls)]
            options = options or (self._subclasses([cls]) if is_generic(cls) else [cls])
            self._meanings[declared] = table_of(self._choose(options)) if options else declared
            self._chosen += [self._meanings[declared].relation] * is_generic(cls)
            if is_generic(self._meanings[declared].relation):
                self.generic.append(str(declared))
        return self._meanings[declared]

    @property
    def is_mixed(self) -> bool:
        """Whether a generic relation was taken to mean a subclass that the rows do not lead to."""
        return any(cls not in self._near for cls in self._chosen)

    def nearby(self, declared: Table) -> Table:
        """Like `resolve`, but it chooses nothing: a relation that is not reached means itself."""
        family = self._near if is_generic(declared.relation) else self._rows
        found = (table_of(cls) for cls in family if issubclass(cls, declared.relation))
        return self._meanings.get(declared) or next(found, declared)

    def _subclasses(self, bases: Sequence[Class]) -> list[Class]:
        return [cls for cls in (*self._near, *self._relations) if issubclass(cls, tuple(bases))]

    @override
    def meaning(self, variable: Any) -> Any:
        if variable in self._subject.bindings:
            return self._subject.bindings[variable]
        limits, scope = limits_of(variable, self._signature.scope), self._signature.scope
        if bases := bases_of(variable, scope):
            options = [*(x for x in bases if not is_generic(x)), *self._subclasses(bases)]
            free = [cls for cls in options if cls not in self._subject.bindings.values()]
            self._chosen.append(self._choose(free or options or bases))
            return self._chosen[-1]
        if plain := [cls for limit in limits if (cls := relation_of(limit, scope))]:
            made = [self._made_up(x, variable.__name__) for x in limits if relation_of(x, scope)]
            taken = self._subject.bindings.values()
            near = [x for x in self._near if issubclass(x, tuple(plain)) and x not in taken]
            return self._choose([*made, *near])
        return self._value(variable.__name__, limits)

    def _value(self, name: str, limits: Sequence[Any]) -> Any:
        """A size or a value's type within these limits."""
        values = [x for limit in limits for x in _OPTIONS.get(limit) or _stored(limit, self._scope)]
        chosen = self._choose(self._by_likelihood(values or _ANY_VALUE))
        if not values or int in limits:
            text = f"{name} is {getattr(chosen, '__name__', chosen)}"
            self.guesses.append(Guess(text, _TOO_SHORT if values else _NOT_OF_ROWS))
        return chosen

    @override
    def _any_relation(self, name: str) -> type[Any]:
        cls = self._choose([*self._rows, *self._near, *self._relations])
        causes = rf"\b{name} is a field of|\b{cls.__name__} is not"
        self.guesses.append(Guess(f"{name} is a field of {cls.__name__}", causes))
        return cls

    @override
    def _field_or_global(self, name: str, wanted: FieldOrGlobal) -> object:
        if wanted.kind is None:
            kind = kinds.kind_of(self._choose(self._by_likelihood(_ANY_VALUE)))
            self.guesses.append(Guess(f"{name} holds {kind}", _NOT_OF_ROWS))
            wanted = dataclasses.replace(wanted, kind=kind)
        return super()._field_or_global(name, wanted)

    def _by_likelihood(self, options: Sequence[Any]) -> list[Any]:
        """The precision and the dimension of the row's own class come first."""
        return sorted(options, key=lambda option: option not in self._likely)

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

    def _narrowed(self, annotation: Any, *, is_argument: bool = False) -> Any:
        """Choose a type for each `Real` and the like, as in `FieldOf[Edges, Real]`."""
        with contextlib.suppress(SchemaError):
            found, scope = self._scope.unfold(annotation)
            origin: Any = typing.get_origin(found)
            if isinstance(found, type) and found in _OPTIONS and (is_argument or found is not int):
                return self._value(f"the {found.__name__}", [found])
            is_ours = isinstance(origin, type) and issubclass(origin, _HOLDERS)
            if is_ours and scope is self._scope:
                arguments = (self._narrowed(x, is_argument=True) for x in typing.get_args(found))
                return types.GenericAlias(origin, tuple(arguments))
        return annotation

    def _stand_ins(self, name: str, annotation: Any) -> list[Shape]:
        cls, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
        if annotation is type(None):
            return [Constant(None)]
        if isinstance(expected_of(annotation, self._scope), Repeated):
            self.guesses.append(
                Guess(f"{name} has {_ITEMS} items", f"{_TOO_SHORT}|{_PYTHONS_ERRORS}")
            )
            items = [self._annotated(f"{name}[{i}]", arguments[0])[0] for i in range(_ITEMS)]
            return [ArgumentKey(list if cls is list else tuple, tuple(items))]
        if not isinstance(cls, type) or cls is Any:
            raise UnknowableError
        self._kept.append(made := self._object(name, cls, annotation))
        return [Constant(made)]

    def _object(self, name: str, cls: Any, annotation: Any) -> object:
        given, pairs = typing.get_args(annotation), _arguments(annotation)
        if cls is type and given and relation_of(given[0], self._scope):
            return self.resolve(table_of(self._made_up(given[0]))).relation
        if cls is Callable and given:
            result = Global(kinds.kind_of(given[1], self._scope).python)
            self.guesses.append(Guess(f"{name} touches no field", causes="^$"))
            return lambda *_: result.value
        if cls is Grid:
            schema: Any = tuple(self._argument(name, *pair) for pair in pairs[:3])
            return Grid(Store("python"), schema, (_GRID_CELLS,) * table_of(schema[0]).axes)
        if cls not in (Set, Worklist, Neighbours, Tree, TriTree):
            return self._instance(name, cls, pairs)
        relation, *others = (self._argument(name, *pair) for pair in pairs)
        rows = Store("python").add(relation)
        if cls is Neighbours:
            position = named_field(relation, _VEC[*others], f"the position in {name}")
            return Neighbours(rows, lambda row: position[row], 1.0)
        if cls is Tree:
            kind = self._choose(_VOLUMES)[self._value(name, [Real])]
            self.guesses.append(Guess(f"{name} holds a {kind.__name__} for each row", "overlap"))
            volume = named_field(relation, kind, f"the volume in {name}")
            return Tree(rows, lambda row: volume[row])
        return rows if cls is Set else cls(rows)

    def _argument(self, name: str, parameter: Any, given: Any) -> Any:
        """A type argument of a parameter's class, which is chosen if the annotation has `Any`."""
        if self._scope.unfold(given)[0] in (Any, Relation, *_OPTIONS):
            limits = limits_of(parameter, self._scope)
            if not any(relation_of(limit, self._scope) for limit in limits):
                return self._value(f"{parameter.__name__.strip('_')} in {name}", limits)
            bases = bases_of(parameter, self._signature.scope)
            options = self._subclasses(bases) if bases else [*self._rows, *self._relations]
            if not options:
                raise SchemaError(f"{bases[0].__name__} has no subclass in these files")
            given = self._choose(options)
            self.doubted.add(given.__name__)
            self.guesses.append(Guess(f"{name} is of {given.__name__}", rf"\b{given.__name__}\b"))
        if relation_of(given, self._scope):
            return self.resolve(table_of(self._made_up(given))).relation
        return kinds.type_argument(given, self._scope)

    def _instance(self, name: str, cls: Any, pairs: Sequence[tuple[Any, Any]]) -> object:
        """An object of the user's, with its annotated attributes made up. No `__init__` runs."""
        is_plain = cls.__new__ is object.__new__ and not getattr(cls, "_is_protocol", False)
        if not (is_plain and is_users(cls.__module__)) or inspect.isabstract(cls):
            raise UnknowableError
        made, outer = object.__new__(cls), self._scope
        attributes = _attributes(cls, {parameter: (given, outer) for parameter, given in pairs})
        values: dict[str, object] = {}
        for attribute, annotation, self._scope in attributes if name.count(".") < _DEPTH else ():
            with contextlib.suppress(UnknowableError):
                shape = self._annotated(f"{name}.{attribute}", annotation)[0]
                if shape is float or isinstance(shape, Constant):
                    values.setdefault(
                        attribute, shape.get() if isinstance(shape, Constant) else 1.0
                    )
        self._scope = outer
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
        yield (trial := Trial(signature, subject, relations, pending.popleft(), given))
        pending += trial.others()


def _arguments(alias: Any) -> list[tuple[Any, Any]]:
    """Each type parameter of a class, with its argument or else `Any`."""
    parameters = getattr(typing.get_origin(alias) or alias, "__parameters__", ())
    given = itertools.chain(typing.get_args(alias), itertools.repeat(Any))
    return list(zip(parameters, given, strict=False))


def _stored(annotation: Any, scope: TypeScope) -> list[Any]:
    try:
        return [kinds.type_argument(annotation, scope)]
    except SchemaError:
        return []


def _attributes(cls: type[Any], bindings: dict[Any, Any]) -> Iterator[tuple[str, Any, TypeScope]]:
    """The attributes that a class or its bases annotate, and give no value."""
    module = vars(sys.modules[cls.__module__]) if cls.__module__ in sys.modules else {}
    scope = TypeScope(Namespace((), module=module), bindings)
    for name, annotation in own_annotations(cls).items():
        if not hasattr(cls, name) or inspect.ismemberdescriptor(getattr(cls, name)):
            yield name, annotation, scope
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        parent, given = typing.get_origin(base) or base, typing.get_args(base)
        pairs = zip(getattr(parent, "__parameters__", ()), given, strict=False)
        found = _attributes(parent, {parameter: (x, scope) for parameter, x in pairs})
        yield from (each for each in found if not isinstance(getattr(cls, each[0], None), property))
