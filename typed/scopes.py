"""Resolves annotations late, with the names that were meant where they were written."""

from __future__ import annotations

import builtins
import contextlib
import inspect
import re
import sys
import typing
import weakref
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import FrameType, GenericAlias
from typing import Any, Self, TypeVar

from relalg.staging.errors import SchemaError
from relalg.staging.source import is_library

_NAME = re.compile(r"[^\W\d]\w*")
_CLASS_MACHINERY = ("__init_subclass__", "__new__", "new_class", "__class_getitem__")


class _Site:
    """A module or a running function, and the classes that it has defined."""

    def __init__(self) -> None:
        self.ranks: dict[str, int] = {}  # in the order in which each name was first defined
        self.waiting: weakref.WeakSet[Namespace] = weakref.WeakSet()


_sites: weakref.WeakValueDictionary[object, _Site] = weakref.WeakValueDictionary()


def _mentioned(annotations: Iterable[object]) -> set[str]:
    names: set[str] = set()
    for annotation in annotations:
        text = getattr(annotation, "__forward_arg__", annotation)
        names |= set(_NAME.findall(text)) if isinstance(text, str) else set()
        names |= _mentioned(typing.get_args(annotation))
    return names


def _defining_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back is not None and (
        is_library(frame.f_globals.get("__name__") or "")
        or frame.f_globals.get("__name__") in ("typing", "typing_extensions")
        or frame.f_code.co_name in _CLASS_MACHINERY
        or frame.f_code.co_name.startswith("<generic parameters of")
    ):
        frame = frame.f_back
    return frame


def _visible(frame: FrameType) -> dict[str, Any]:
    """A frame's local names, and those of the running functions that it is written in."""
    names, caller = dict(frame.f_locals), frame.f_back
    while caller is not None:
        if any(constant is frame.f_code for constant in caller.f_code.co_consts):
            return _visible(caller) | names
        caller = caller.f_back
    return names


def _aliases(cls: type[Any], names: set[str]) -> dict[str, Any]:
    """The types among these names that a class's own body defines."""
    own = {name: vars(cls)[name] for name in names & vars(cls).keys()}
    return {name: x for name, x in own.items() if isinstance(x, type) or typing.get_origin(x)}


class Namespace:
    """The names that some annotations mention.

    They are taken at once, so that classes made in a loop each keep their own turn's. A name that
    stands for a class further down means the next class to be defined with it.
    """

    def __init__(
        self,
        annotations: Iterable[object],
        *,
        cls: type[Any] | None = None,
        module: dict[str, Any] | None = None,
        parameters: Iterable[Any] = (),
    ) -> None:
        """`parameters` are the type variables that `def f[T]` declares."""
        frame = _defining_frame()
        self._module = frame.f_globals if module is None else module
        self._wanted = _mentioned(annotations)
        visible = _visible(frame) if frame.f_globals is self._module else {}
        later = {*frame.f_code.co_varnames, *frame.f_code.co_cellvars}
        self._names = {
            name: self._module[name] for name in (self._wanted - later) & self._module.keys()
        }
        self._names |= {name: visible[name] for name in self._wanted & visible.keys()}
        self._names |= {parameter.__name__: parameter for parameter in parameters}
        at_top = frame.f_locals is frame.f_globals
        place = id(frame.f_globals) if at_top else (id(frame), frame.f_code)
        self._site = site = _sites.setdefault(place, _Site())
        self._rank = len(site.ranks)
        if cls is not None:
            self._rank = site.ranks.setdefault(cls.__name__, self._rank)
            self._names |= {p.__name__: p for p in vars(cls).get("__type_params__", ())}
            aliases = _aliases(cls, self._wanted)
            self._names |= aliases
            self._wanted -= aliases.keys()
            for earlier in (*site.waiting, self):
                earlier._learn(cls, self._rank, visible)
        site.waiting.add(self)

    def _learn(self, cls: type[Any], rank: int, visible: Mapping[str, Any]) -> None:
        if cls.__name__ in self._wanted and rank >= self._rank:
            self._names[cls.__name__] = cls
            self._wanted.remove(cls.__name__)
        for name in self._wanted & visible.keys():
            self._names.setdefault(name, visible[name])

    @property
    def names(self) -> dict[str, Any]:
        return self._names

    def evaluate(self, text: str) -> Any:
        return _evaluate(text, self._module, self._names)


def _evaluate(text: str, module: dict[str, Any], names: Mapping[str, Any]) -> Any:
    try:
        return eval(text, module, names)
    except (SchemaError, RecursionError):
        raise
    except Exception as error:
        raise SchemaError(f"cannot resolve the annotation {text!r}: {error}") from error


@dataclass(frozen=True, eq=False)
class LenientNamespace:
    """For annotations whose names were not recorded. One that is not found counts as `Any`."""

    module: dict[str, Any]
    local: dict[str, Any]
    guesses: dict[str, Any] = field(default_factory=dict)

    def evaluate(self, text: str) -> Any:
        known = ChainMap(self.local, self.module, vars(builtins), self.guesses)
        return _evaluate(text, self.module, {x: known.get(x, Any) for x in _mentioned([text])})


@dataclass(frozen=True, eq=False)
class QuotedArgument:
    """A quoted type argument that names type variables, as in `Verts["Edge[D, T]", D, T]`.

    `typing` does not look into strings. Through this it sees the variables, and substitutes them.
    """

    text: str
    namespace: Namespace
    variables: tuple[Any, ...]
    meanings: tuple[Any, ...]

    @staticmethod
    def of(argument: object) -> object:
        """Any other argument is left as it is."""
        if not isinstance(argument, str):
            return argument
        namespace, found = Namespace([argument]), []
        for name in re.findall(r"[^\W\d][\w.]*", argument):
            with contextlib.suppress(SchemaError):
                found.append(namespace.evaluate(name))
        variables = tuple(dict.fromkeys(x for x in found if isinstance(x, TypeVar)))
        return QuotedArgument(argument, namespace, variables, variables) if variables else argument

    @property
    def __parameters__(self) -> tuple[Any, ...]:
        return GenericAlias(tuple, self.meanings).__parameters__

    def __getitem__(self, arguments: Any) -> QuotedArgument:
        return replace(self, meanings=GenericAlias(tuple, self.meanings)[arguments].__args__)

    def __repr__(self) -> str:
        return repr(self.text)


@dataclass(frozen=True)
class TypeScope:
    """A namespace, and what its type variables stand for."""

    namespace: Namespace | LenientNamespace | None = None
    bindings: Mapping[object, tuple[Any, TypeScope]] = field(default_factory=dict)
    defaults: bool = True  # whether a type variable that is not bound means its default

    def unfold(self, annotation: Any) -> tuple[Any, TypeScope]:
        """Strip strings, bound type variables and `Annotated` from the outside of an annotation."""
        text = getattr(annotation, "__forward_arg__", annotation)
        if isinstance(text, str):
            if self.namespace is None:
                raise SchemaError(f"{text!r} is a string here. Give the type itself")
            return self.unfold(self.namespace.evaluate(text))
        if isinstance(annotation, QuotedArgument):
            meanings = ((meaning, self) for meaning in (Self, *annotation.meanings))
            inner = dict(zip((Self, *annotation.variables), meanings, strict=True))
            return TypeScope(annotation.namespace, inner).unfold(annotation.text)
        if isinstance(annotation, TypeVar) or annotation is Self:
            if annotation in self.bindings:
                meaning, scope = self.bindings[annotation]
                return scope.unfold(meaning)
            if self.defaults and getattr(annotation, "has_default", bool)():
                return self.unfold(annotation.__default__)  # type: ignore[union-attr]
        origin = typing.get_origin(annotation)
        if origin is typing.Annotated:
            return self.unfold(typing.get_args(annotation)[0])
        alias = origin or annotation
        if type(alias).__name__ == "TypeAliasType":  # the `type` statement
            given = ((argument, self) for argument in typing.get_args(annotation))
            bindings = dict(zip(alias.__type_params__, given, strict=False))
            return TypeScope(self.namespace, bindings).unfold(alias.__value__)
        return annotation, self


NO_SCOPE = TypeScope()


def own_annotations(thing: Any) -> dict[str, Any]:
    """A class's or a function's annotations, without evaluating any that are postponed."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(thing, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(thing)


def is_class_variable(annotation: object) -> bool:
    if isinstance(annotation, str):
        return bool(re.match(r"[\w.]*\b(ClassVar|Final)\b", annotation))
    return (typing.get_origin(annotation) or annotation) in (typing.ClassVar, typing.Final)


def record_namespace(cls: type[Any], extra: Iterable[object] = ()) -> None:
    """Record the names that a class's annotations may use. Call this from `__init_subclass__`."""
    annotations = [*own_annotations(cls).values(), *vars(cls).get("__orig_bases__", ()), *extra]
    ours = vars(sys.modules[cls.__module__]) if is_library(cls.__module__) else None
    cls.__namespace__ = Namespace(annotations, cls=cls, module=ours)


def scope_of(
    cls: type[Any],
    ancestor: type[Any],
    own: Iterable[tuple[Any, TypeScope]] = (),
    *,
    defaults: bool = True,
) -> TypeScope:
    """The scope of an ancestor's annotations, with the type arguments that `cls` gives it.

    `own` are those that `cls` is given itself.
    """
    itself: dict[object, tuple[Any, TypeScope]] = {Self: (cls, NO_SCOPE)}
    bindings = dict(zip(getattr(cls, "__parameters__", ()), own, strict=False))
    scope = TypeScope(vars(cls).get("__namespace__"), itself | bindings, defaults)
    while cls is not ancestor:
        arguments: Iterable[Any] = vars(cls).get("__arguments__", ())
        # Of several ways up, a direct one states the arguments, where a mixin may leave them open.
        ways = (base for base in cls.__bases__ if issubclass(base, ancestor))
        parent = ancestor if ancestor in cls.__bases__ else next(ways)
        for base in vars(cls).get("__orig_bases__", ()):
            if typing.get_origin(base) is parent:
                arguments = typing.get_args(base)
        given = ((argument, scope) for argument in arguments)
        bindings = dict(zip(getattr(parent, "__parameters__", ()), given, strict=False))
        cls = parent
        scope = TypeScope(vars(parent).get("__namespace__"), itself | bindings, defaults)
    return scope
