"""Values whose parts may be any values: structs, with names, and arrays, with positions."""

from __future__ import annotations

import typing
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, dataclass_transform

from relalg.staging.errors import SchemaError, StagingError
from relalg.staging.tracing import indexing
from relalg.staging.tracing.symbols import describe
from relalg.typed import kinds
from relalg.typed.generic import CompositeValue, is_open, size_of, specialised
from relalg.typed.kinds import Product, kind_of
from relalg.typed.scalars import Integer
from relalg.typed.scopes import (
    TypeScope,
    is_class_variable,
    own_annotations,
    record_namespace,
    scope_of,
)

_N = TypeVar("_N", bound=int)
_T = TypeVar("_T")
_REQUIRED = object()


def _product(cls: type[CompositeValue]) -> Product:
    kind = kind_of(cls)
    assert isinstance(kind, Product)
    return kind


def _fill(value: CompositeValue, given: list[Any]) -> None:
    kind = _product(type(value))
    places = (
        [f"{kind}.{name}" for name in kind.names] if kind.names else [f"an {kind}"] * len(given)
    )
    parts = tuple(map(kinds.coerce, kind.parts, given, places))
    object.__setattr__(value, "__parts__", parts * (len(kind.parts) // len(parts)))


class Array(CompositeValue, Generic[_N, _T]):
    """A fixed number of values, which unlike a tuple's can be assigned. One item fills it."""

    __slots__ = ()

    def __init__(self, *items: _T) -> None:
        if not self.__arguments__:
            object.__setattr__(self, "__class__", Array.__completed__((len(items), Any), items))
        size = self.__arguments__[0]
        if len(items) not in (1, size):
            raise StagingError(f"{describe(self)} takes {size} items or one, not {len(items)}")
        _fill(self, list(items))

    @classmethod
    def __specialise__(cls, arguments: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
        if len(arguments) != 2:
            raise SchemaError("write Array[size, type]")
        size, kind = size_of(arguments[0]), kind_of(arguments[1])
        return f"Array[{size}, {kind}]", (size, kind.python)

    @classmethod
    def __completed__(cls, arguments: tuple[Any, ...], given: Sequence[Any]) -> Any:
        size, item = arguments
        if is_open(item):
            item = next(filter(None, map(kinds.annotation_of, given)), None)
        if item is None:
            raise StagingError("these items have no type. Write Array[Literal[n], Float32](...)")
        return specialised(cls, len(given) if is_open(size) else size, item)

    @classmethod
    def __describe__(cls) -> Product:
        if not cls.__arguments__:
            raise SchemaError("Array needs a size and a type, as in Array[Literal[4], Float32]")
        size, item = cls.__arguments__
        return Product(cls, (kind_of(item),) * size, (size,))

    @classmethod
    def __shape__(cls) -> tuple[int, ...]:
        return cls.__arguments__[:1]

    def __len__(self) -> int:
        return len(self.__parts__)

    def __iter__(self) -> Iterator[_T]:
        return iter(self.__parts__)

    def __getitem__(self, i: Integer | int) -> _T:
        item: _T = indexing.part(self, i)
        return item

    def __with_item__(self, index: Any, value: Any) -> Self:
        item = kinds.coerce(_product(type(self)).parts[0], value, f"an {describe(self)}")
        return indexing.with_part(self, (index,), item)

    def __repr__(self) -> str:
        return f"{describe(self)}({', '.join(map(str, self.__parts__))})"

    if TYPE_CHECKING:

        def __setitem__(self, i: Integer | int, value: _T) -> None: ...
        @property
        def __item__(self) -> _T: ...


def _member(i: int) -> property:
    return property(lambda struct: struct.__parts__[i])


@dataclass_transform()
class Struct(CompositeValue):
    """A record of values, declared like a dataclass."""

    __slots__ = ()
    __members__: ClassVar[dict[str, tuple[type[Any], Any, Any]]] = {}  # owner, annotation, default

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__generic__" in vars(cls):
            return
        if "__init__" in vars(cls) or "__post_init__" in vars(cls):
            raise SchemaError(f"the struct {cls.__name__} has its own __init__. Use a classmethod")
        record_namespace(cls)
        cls.__members__ = {
            name: member
            for base in reversed(cls.__mro__)
            for name, member in vars(base).get("__members__", {}).items()
        }
        for name, annotation in own_annotations(cls).items():
            if not is_class_variable(annotation):
                cls.__members__[name] = cls, annotation, vars(cls).get(name, _REQUIRED)
        for i, name in enumerate(cls.__members__):
            setattr(cls, name, _member(i))
        type.__setattr__(cls, "__match_args__", tuple(cls.__members__))

    if not TYPE_CHECKING:

        def __init__(self, *args, **kwargs):
            given = _bind(type(self), args, kwargs)
            if getattr(self, "__parameters__", ()) and not self.__arguments__:
                object.__setattr__(self, "__class__", _inferred(type(self), given))
            _fill(self, given)

    @classmethod
    def __specialise__(cls, arguments: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
        parameters = getattr(cls, "__parameters__", ())
        if len(arguments) > len(parameters):
            raise SchemaError(f"{cls.__name__} takes {len(parameters)} type arguments")
        standard = tuple(map(kinds.type_argument, (*arguments, *parameters[len(arguments) :])))
        names = (str(part if isinstance(part, int) else kind_of(part)) for part in standard)
        return f"{cls.__name__}[{', '.join(names)}]", standard

    @classmethod
    def __describe__(cls) -> Product:
        if getattr(cls, "__parameters__", ()) and not cls.__arguments__:
            return _product(specialised(cls))
        if not cls.__members__:
            raise SchemaError(f"the struct {cls.__name__} has no members")
        parts = []
        for name, (owner, annotation, _) in cls.__members__.items():
            try:
                parts.append(kind_of(annotation, scope_of(cls, owner)))
            except RecursionError:
                raise SchemaError(f"{cls.__name__}.{name} holds its own struct") from None
        return Product(cls, tuple(parts), (len(parts),), tuple(cls.__members__))

    def __with_attribute__(self, name: str, value: Any) -> Self:
        if name not in self.__members__:
            return super().__with_attribute__(name, value)
        i = list(self.__members__).index(name)
        part = kinds.coerce(_product(type(self)).parts[i], value, f"{describe(self)}.{name}")
        return self.__assemble__(indexing.replaced(self.__parts__, i, part))

    def __repr__(self) -> str:
        pairs = zip(self.__members__, self.__parts__, strict=True)
        return f"{describe(self)}({', '.join(f'{name}={part}' for name, part in pairs)})"


def _bind(cls: type[Struct], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    names = list(cls.__members__)
    given = {name: member[2] for name, member in cls.__members__.items()}
    given |= dict(zip(names, args, strict=False)) | kwargs
    extra = len(args) > len(names) or kwargs.keys() - set(names[len(args) :])
    if extra or any(value is _REQUIRED for value in given.values()):
        raise StagingError(f"{cls.__name__} takes each of {', '.join(names)} once")
    return list(given.values())


def _inferred(cls: Any, given: list[Any]) -> Any:
    """The specialisation of a generic struct that its members' values call for."""
    found: dict[object, Any] = {}

    def match(annotation: Any, scope: TypeScope, actual: Any) -> None:
        while isinstance(annotation, str) and scope.namespace is not None:
            annotation = scope.namespace.evaluate(annotation)
        if isinstance(annotation, TypeVar):
            if annotation in scope.bindings:
                match(*scope.bindings[annotation], actual)
            elif actual is not None:
                found.setdefault(annotation, actual)
        elif typing.get_origin(annotation) is typing.Annotated:
            match(typing.get_args(annotation)[0], scope, actual)
        else:
            arguments = getattr(actual, "__arguments__", None) or typing.get_args(actual)
            for inner, argument in zip(typing.get_args(annotation), arguments, strict=False):
                match(inner, scope, argument)

    for (owner, annotation, _), value in zip(cls.__members__.values(), given, strict=True):
        match(annotation, scope_of(cls, owner), kinds.annotation_of(value))
    return specialised(cls, *(found.get(p, p) for p in cls.__parameters__))
