"""Chooses the relations, precisions and sizes that a function's annotations leave open."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from typing_extensions import override

from relalg.cli.subjects import Class, Subject, aliases_of, bases_of, reached_from, type_arguments
from relalg.frontend.abstract_arguments import (
    AbstractArguments,
    Guess,
    is_generic,
    limits_of,
    with_table,
)
from relalg.frontend.annotations import FieldOrGlobal, relation_of
from relalg.frontend.parameters import Signature
from relalg.staging.errors import SchemaError
from relalg.staging.ir.types import Table
from relalg.typed import kinds
from relalg.typed.fields import FieldOf
from relalg.typed.generic import CompositeValue
from relalg.typed.globals import Global
from relalg.typed.grids import AnyGrid, GridN
from relalg.typed.linear import Linear
from relalg.typed.relations import Relation, table_of
from relalg.typed.scalars import Float32, Float64, Int32, Int64, Integer, Number, Real
from relalg.typed.scopes import TypeScope
from relalg.typed.vectors import Vec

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
_HOLDERS = FieldOf, Global, CompositeValue
TOO_SHORT = r"out of range|parts|unpack|Vec\d|Mat\d|Array"  # what another size might mend
NOT_OF_ROWS = r"^(?!.*cannot be indexed by Row)"  # what another type of value might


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
            chosen = [self._argument(cls.__name__, *pair) for pair in arguments_of(alias)]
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
            self.guesses.append(Guess(text, TOO_SHORT if values else NOT_OF_ROWS))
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
            self.guesses.append(Guess(f"{name} holds {kind}", NOT_OF_ROWS))
            wanted = dataclasses.replace(wanted, kind=kind)
        return super()._field_or_global(name, wanted)

    def _by_likelihood(self, options: Sequence[Any]) -> list[Any]:
        """The precision and the dimension of the row's own class come first."""
        return sorted(options, key=lambda option: option not in self._likely)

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


def arguments_of(alias: Any) -> list[tuple[Any, Any]]:
    """Each type parameter of a class, with its argument or else `Any`."""
    parameters = getattr(typing.get_origin(alias) or alias, "__parameters__", ())
    given = itertools.chain(typing.get_args(alias), itertools.repeat(Any))
    return list(zip(parameters, given, strict=False))


def _stored(annotation: Any, scope: TypeScope) -> list[Any]:
    try:
        return [kinds.type_argument(annotation, scope)]
    except SchemaError:
        return []
