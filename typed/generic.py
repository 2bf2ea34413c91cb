"""Generic value classes. `Vec[Literal[3], Float32]` is a real subclass that knows its arguments."""

from __future__ import annotations

import operator
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from types import GenericAlias
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar

from relalg.staging.errors import SchemaError, StagingError
from relalg.staging.tracing.symbols import Composite, describe
from relalg.staging.tracing.trace import active
from relalg.typed.scalars import Integer, Number, Real
from relalg.typed.scopes import QuotedArgument

MAX_SLOTS = 4096  # scalars in one value
_UNRESOLVED = TypeVar, str, typing.ForwardRef, QuotedArgument


class _Partial(GenericAlias):
    """A subscript in which a type variable remains, or a bound such as `Real`."""

    def __getitem__(self, arguments: Any) -> Any:
        filled = super().__getitem__(arguments)
        return filled.__origin__[filled.__args__]  # type: ignore[index]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        generic: Any = self.__origin__
        return generic.__completed__(self.__args__, args)(*args, **kwargs)


def is_open(argument: object) -> bool:
    if isinstance(argument, _UNRESOLVED) or argument in (Any, Self, Number, Real, Integer):
        return True
    origin = typing.get_origin(argument)
    parts = typing.get_args(argument)[: 1 if origin is typing.Annotated else None]
    return origin is not Literal and any(map(is_open, parts))


def _lacks_a_size(cls: type[Any], arguments: Sequence[object]) -> bool:
    """Whether `int` stands for any size, as in `Vec[int, Float32]`."""
    pairs = zip(getattr(cls, "__parameters__", ()), arguments, strict=False)
    # A TypeVarTuple, which has no bound, stands for the sizes of a Mask.
    return any(getattr(p, "__bound__", int) is int and argument is int for p, argument in pairs)


def size_of(argument: object) -> int:
    (size,) = typing.get_args(argument) if typing.get_origin(argument) is Literal else (argument,)
    if type(size) is not int or not 0 < size <= MAX_SLOTS:
        raise SchemaError(f"a size is a Literal from 1 to {MAX_SLOTS}, not {argument!r}")
    return size


class CompositeValue(Composite):
    """The base of vectors, matrices, arrays and structs."""

    __slots__ = ()
    __generic__: ClassVar[Any] = None  # for a specialised class: the class that was subscripted
    __arguments__: ClassVar[tuple[Any, ...]] = ()

    @classmethod
    def __specialise__(cls, arguments: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
        """Check a subscript. Return the subclass's name, and its arguments in a standard form."""
        raise NotImplementedError

    @classmethod
    def __completed__(cls, arguments: tuple[Any, ...], given: Sequence[Any]) -> Any:
        """The class that makes a value of `given`, for a subscript with type variables left."""
        return cls

    if not TYPE_CHECKING:

        def __class_getitem__(cls, arguments):
            arguments = arguments if isinstance(arguments, tuple) else (arguments,)
            if any(map(is_open, arguments)) or _lacks_a_size(cls, arguments):
                return _Partial(cls, arguments)
            return specialised(cls, *arguments)

        def __setattr__(self, name, value):
            raise _immutable(self)

        def __setitem__(self, index, value):
            raise _immutable(self)

        def __eq__(self, other):
            if active.trace is None and not _comparable(self, other):
                return NotImplemented
            return other is not None and _all_equal(self, other)

        def __ne__(self, other):
            return True ^ (self == other)

        def __hash__(self):
            return hash(tuple(self.__parts__))

    def __equals__(self, other: Any) -> Any:
        return _each_equal(self.__parts__, other.__parts__)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (_Recipe(type(self)), self.__parts__)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


@dataclass
class _Recipe:
    """Pickles as a type. Pickle cannot find a specialised class by its name."""

    type: Any

    def __reduce__(self) -> tuple[Any, ...]:
        if typing.get_origin(self.type) is tuple:
            return GenericAlias, (tuple, tuple(map(_Recipe, typing.get_args(self.type))))
        if isinstance(self.type, type) and "__generic__" in vars(self.type):
            made = vars(self.type)
            return specialised, (made["__generic__"], *map(_Recipe, made["__arguments__"]))
        return operator.getitem, ((self.type,), 0)


def _restore(cls: type[CompositeValue], parts: tuple[Any, ...]) -> CompositeValue:
    return cls.__assemble__(parts)


def specialised(cls: type[CompositeValue], *arguments: Any) -> Any:
    if "__made__" not in vars(cls):
        cls.__made__ = {}  # type: ignore[attr-defined]
    made: dict[tuple[Any, ...], type[CompositeValue]] = vars(cls)["__made__"]
    if arguments not in made:
        if cls.__arguments__:
            raise SchemaError(f"{cls.__name__} takes no more type arguments")
        name, standard = cls.__specialise__(arguments)
        body: dict[str, Any] = {"__slots__": (), "__module__": cls.__module__}
        body |= {"__generic__": cls, "__arguments__": standard}
        made[arguments] = made.get(standard) or made.setdefault(standard, type(name, (cls,), body))
    return made[arguments]


def _immutable(value: object) -> StagingError:
    return StagingError(
        f"a {describe(value)} is a value: its parts can be assigned only in a kernel whose source "
        "text is at hand. Build a new one instead"
    )


def _comparable(a: object, b: object) -> bool:
    """A subclass of a vector only adds methods. A struct's may add members."""
    if (
        isinstance(a, CompositeValue)
        and isinstance(b, CompositeValue)
        and not hasattr(a, "__members__")
    ):
        return (a.__generic__, a.__arguments__) == (b.__generic__, b.__arguments__)
    return type(a) is type(b)


def _all_equal(a: Any, b: Any) -> Any:
    """Whether two values of one type are equal in every part."""
    if isinstance(a, CompositeValue | tuple):
        if not _comparable(a, b):
            raise StagingError(f"{describe(a)} cannot be compared with {describe(b)}")
        return a.__equals__(b) if isinstance(a, CompositeValue) else _each_equal(a, b)
    return b == a if a is None else a == b


def _each_equal(a: Sequence[Any], b: Sequence[Any]) -> Any:
    result: Any = True
    for pair in zip(a, b, strict=True):
        result = result & _all_equal(*pair)
    return result
