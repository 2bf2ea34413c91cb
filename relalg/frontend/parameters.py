"""Reads a staged function's signature, and matches the arguments of a call to its parameters."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from relalg.frontend.annotations import Expected, Repeated, expected_of, relation_of
from relalg.frontend.arguments import Splitter
from relalg.frontend.static_arguments import ArgumentKey, Constant, symbolic
from relalg.runtime.context import Context
from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.ir.types import Type
from relalg.staging.tracing.guards import same
from relalg.typed import binding
from relalg.typed.relations import Relation
from relalg.typed.scopes import Namespace, TypeScope

STARRED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_METHOD = (
    ". The first parameter, here `self`, is the row. For a method of an object, leave out the "
    "decorator, and keep `kernel(self.method)` in an attribute"
)


def _defaults_of(function: object) -> tuple[Any, ...]:
    is_partial = isinstance(function, functools.partial)
    named = getattr(function, "keywords" if is_partial else "__kwdefaults__", None) or {}
    return getattr(function, "__defaults__", None), *named.items()


class Signature:
    """A function's parameters, of which the first `rows` are rows.

    Annotations are resolved at first use, so they may name classes that come later.
    """

    def __init__(self, name: str, function: Callable[..., Any], rows: int = 1) -> None:
        self._name, self._signature = name, inspect.signature(function)
        self._function, self._defaults = function, _defaults_of(function)
        every = list(self._signature.parameters.values())
        if rows > 1 and (len(every) < rows or every[rows - 1].kind >= STARRED[0]):
            raise StagingError(f"the join {name} needs two first parameters, for its rows")
        if not every or every[0].kind > inspect.Parameter.VAR_POSITIONAL:
            raise StagingError(f"the kernel {name} needs a first parameter, for its row")
        self.rows, self.row, self.others = every[:rows], every[0], every[rows:]
        # In `def k(*args)`, the row shares its parameter with the other arguments.
        self.given = every if self.row.kind in STARRED else self.others
        self.written = {p.name: p.annotation for p in every if p.annotation is not p.empty}
        module = getattr(inspect.unwrap(function), "__globals__", None)
        parameters = getattr(function, "__type_params__", ())
        namespace = Namespace(self.written.values(), module=module, parameters=parameters)
        self.scope = TypeScope(namespace, defaults=False)
        binding.record_names(function, namespace)
        self._expected: dict[str, Expected] = {}

    def expected(self, name: str) -> Expected:
        """What a parameter's annotation asks of its argument."""
        if name not in self._expected:
            found = expected_of(self.written.get(name), self.scope)
            is_starred = self._signature.parameters[name].kind in STARRED
            self._expected[name] = Repeated(found) if is_starred else found
        return self._expected[name]

    def relation(self, i: int = 0) -> type[Relation] | None:
        """The class that a row must be of, if the function says."""
        return relation_of(self.written.get(self.rows[i].name), self.scope)

    def plain(self) -> tuple[type[Any], ...] | None:
        """The parameters' types, if all are `float` or `int` and can be given by position."""
        expected = (self.expected(parameter.name) for parameter in self.others)
        types = tuple(each for each in expected if isinstance(each, type))
        by_position = all(p.kind <= p.POSITIONAL_OR_KEYWORD for p in (self.row, *self.others))
        return types if by_position and len(types) == len(self.others) else None

    def handles(self, shape: ArgumentKey) -> list[int] | None:
        """The indices of the fields and globals among the arguments, or None unless all the others
        are declared `float` or `int`. A launch's fast path needs that.
        """
        if any(p.kind > p.POSITIONAL_OR_KEYWORD for p in (self.row, *self.others)):
            return None
        found = [i for i, x in enumerate(shape.shapes) if isinstance(x, Constant) and x.is_weak]
        plain = sum(isinstance(self.expected(parameter.name), type) for parameter in self.others)
        return found if len(found) + plain == len(self.others) else None

    def split(
        self, context: Context, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[ArgumentKey, list[Any]]:
        """Split a call's arguments into a static key, and the numbers that are passed at launch."""
        if not same(defaults := _defaults_of(self._function), self._defaults):
            self._signature, self._defaults = inspect.signature(self._function), defaults
        try:
            bound = self._signature.bind(*[None] * len(self.rows), *args, **kwargs)
        except TypeError as error:
            is_method = self.row.name == "self" and "missing" in str(error)
            raise StagingError(f"{self._name}: {error}{_METHOD if is_method else ''}") from None
        bound.apply_defaults()
        found: list[Any] = []
        shapes = []
        for parameter in self.given:
            name, value = parameter.name, bound.arguments[parameter.name]
            splitter = Splitter(context, f"{self._name}'s argument {name}", found)
            if parameter is self.row:
                shapes.append(splitter.split(value[1:], None))
            else:
                shapes.append(splitter.split(value, self.expected(name)))
        return ArgumentKey(tuple, tuple(shapes)), found

    def build(
        self, shape: ArgumentKey, declare: Callable[[Type], ir.Input]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Symbolic arguments of this shape, to follow the row."""
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for parameter, value in zip(self.given, symbolic(shape, declare), strict=True):
            match parameter.kind:
                case parameter.VAR_POSITIONAL:
                    args += value
                case parameter.VAR_KEYWORD:
                    kwargs |= value
                case parameter.KEYWORD_ONLY:
                    kwargs[parameter.name] = value
                case _:
                    args.append(value)
        return args, kwargs
