"""Kinds: how a value of an annotated type is made of scalars and keys."""

from __future__ import annotations

import functools
import math
import types
import typing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from relalg.staging.errors import SchemaError, StagingError
from relalg.staging.ir.types import RowBase, Scalar, Table, stored_as
from relalg.staging.tracing.promotion import meet
from relalg.staging.tracing.symbols import InArrays, Truth, describe, typed
from relalg.typed.generic import MAX_SLOTS, CompositeValue, size_of, specialised
from relalg.typed.packed import Packed, Summable, is_zero
from relalg.typed.scalars import SCALARS
from relalg.typed.scopes import NO_SCOPE, TypeScope
from relalg.typed.tensors import Tensor


@dataclass(frozen=True)
class ScalarKind:
    python: type[Any]

    @property
    def type(self) -> Scalar:
        return SCALARS[self.python]

    def __str__(self) -> str:
        return str(self.type)


@dataclass(frozen=True)
class KeyKind:
    type: Table
    nullable: bool = False

    @property
    def python(self) -> Any:
        return self.type.relation | None if self.nullable else self.type.relation

    def __str__(self) -> str:
        return f"Row[{self.type}]" + " | None" * self.nullable


@dataclass(frozen=True)
class Product:
    """A tuple, a vector, a matrix, an array or a struct."""

    cls: type[Any]
    parts: tuple[Kind, ...]
    shape: tuple[int, ...] = field(compare=False)
    names: tuple[str, ...] | None = field(default=None, compare=False)

    @property
    def python(self) -> Any:
        if self.cls is tuple:
            return types.GenericAlias(tuple, tuple(part.python for part in self.parts))
        return self.cls

    @functools.cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        return tuple(leaf for part in self.parts for leaf in leaves(part))

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        """As in `arrays.dtype_of`. It is structured if the parts have names, or differ in dtype."""
        dtypes = [
            x.dtype if isinstance(x, Product) else stored_as(x.type).dtype for x in self.parts
        ]
        if self.names is None and len(set(dtypes)) == 1:
            return np.dtype((dtypes[0].base, self.shape + dtypes[0].shape))
        names = self.names or (f"f{i}" for i in range(len(dtypes)))
        return np.dtype(list(zip(names, dtypes, strict=True)), align=True)

    def __str__(self) -> str:
        is_tuple = self.cls is tuple
        return f"tuple[{', '.join(map(str, self.parts))}]" if is_tuple else self.cls.__name__


Leaf: TypeAlias = ScalarKind | KeyKind
Kind: TypeAlias = Leaf | Product


def leaves(kind: Kind) -> tuple[Leaf, ...]:
    return kind.leaves if isinstance(kind, Product) else (kind,)


def kind_of(annotation: Any, scope: TypeScope = NO_SCOPE) -> Kind:
    annotation, scope = scope.unfold(annotation)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    cls = origin or annotation
    if origin in (typing.Union, types.UnionType):
        others = [part for part in arguments if part is not types.NoneType]
        key = kind_of(others[0], scope)
        if len(others) == 1 and isinstance(key, KeyKind):
            return KeyKind(key.type, nullable=True)
        raise SchemaError(f"{annotation} is no field type: only `Row[X] | None` may be a union")
    if origin is tuple and arguments and ... not in arguments:
        parts = tuple(kind_of(part, scope) for part in arguments)
        return _bounded(Product(tuple, parts, (len(parts),)))
    if isinstance(cls, type):
        if cls in SCALARS:
            return ScalarKind(cls)
        if issubclass(cls, RowBase) and hasattr(cls, "__table__"):
            return KeyKind(cls.__table__)
        if issubclass(cls, CompositeValue):
            if arguments:
                cls = specialised(cls, *(type_argument(part, scope) for part in arguments))
            return _of_class(cls)
    if isinstance(annotation, TypeVar):
        raise SchemaError(
            f"the type variable {annotation} is not bound. Give a value's type its arguments, as "
            "in Vec3[Float32] or Vec3f, and subclass a generic relation with arguments"
        )
    advice = {float: "Float32 or Float64", int: "Int32 or Int64"}.get(
        cls if isinstance(cls, type) else object,
        "a number such as Float32, Bool, a Vec, Mat, Array or Struct, a Row, or a tuple of these",
    )
    raise SchemaError(
        f"{getattr(annotation, '__name__', annotation)} cannot be stored. Use {advice}"
    )


def type_argument(annotation: Any, scope: TypeScope = NO_SCOPE) -> Any:
    """A size as an int, or a type in its standard form."""
    annotation, scope = scope.unfold(annotation)
    is_size = isinstance(annotation, int) or typing.get_origin(annotation) is Literal
    return size_of(annotation) if is_size else kind_of(annotation, scope).python


def _of_class(cls: type[Any]) -> Product:
    if "__kind__" not in vars(cls):
        if issubclass(cls, Tensor) and not cls.__arguments__:
            raise SchemaError(f"{cls.__name__} needs a size and a scalar, as in Vec3f or Mat3d")
        if issubclass(cls, Packed) and not cls.__arguments__:
            raise SchemaError(f"{cls.__name__} needs its type arguments, as in Quatf or SymMat3d")
        if issubclass(cls, Tensor | Packed):
            shape, scalar = cls.__shape__(), cls.__arguments__[-1]
            kind = Product(cls, (ScalarKind(scalar),) * math.prod(shape), shape)
        else:
            kind = cls.__describe__()
        cls.__kind__ = _bounded(kind)
    found: Product = cls.__kind__
    return found


def _bounded(kind: Product) -> Product:
    if sum(len(leaves(part)) for part in kind.parts) > MAX_SLOTS:
        raise SchemaError(f"{kind} holds more than the {MAX_SLOTS} scalars that a value may")
    return kind


def annotation_of(value: object) -> Any:
    """The type of a value that states one, and otherwise None."""
    if isinstance(value, tuple):
        parts = tuple(map(annotation_of, value))
        return None if None in parts else types.GenericAlias(tuple, parts)
    if isinstance(value, Truth):
        return bool
    return (
        type(value)
        if type(value) in SCALARS or isinstance(value, CompositeValue | RowBase)
        else None
    )


def split(kind: Kind, value: Any, place: str) -> Iterator[Any]:
    """The scalars and rows of a value that `place` is to hold. Weak numbers become typed."""
    if isinstance(kind, ScalarKind):
        yield typed(meet(value, kind.type, place))
    elif isinstance(kind, KeyKind):
        if not (isinstance(value, kind.type.relation) or (value is None and kind.nullable)):
            raise StagingError(f"{place} holds {kind}, not {describe(value)}")
        yield value
    else:
        for part, item in zip(kind.parts, parts_for(kind, value, place), strict=True):
            yield from split(part, item, place)


def is_instance(kind: Product, value: CompositeValue) -> bool:
    """Whether a value has this kind. Its keys are left for the caller to check."""
    if type(value) is kind.cls:
        return True
    if kind.cls is tuple or not value.__generic__ or value.__generic__ is not kind.cls.__generic__:
        return False
    given = _of_class(type(value))
    if (given.shape, given.names) != (kind.shape, kind.names):
        return False
    return given.parts == kind.parts or _has_keys(kind)


def _has_keys(kind: Product) -> bool:
    return any(isinstance(leaf, KeyKind) for leaf in kind.leaves)


def parts_for(kind: Product, value: Any, place: str) -> Sequence[Any]:
    """The parts of a value that `place` is to hold."""
    if kind.names and hasattr(kind.cls, "__radd__") and type(value) in (int, float) and value == 0:
        return [zero(part) for part in kind.parts]
    if kind.cls is tuple:
        if isinstance(value, tuple | list) and len(value) == len(kind.parts):
            return value
    elif isinstance(value, CompositeValue):
        if is_instance(kind, value):
            return value.__parts__
    elif issubclass(kind.cls, Tensor | Summable) and is_zero(value):
        return [0] * len(kind.parts)
    raise StagingError(f"{place} holds {kind}, not {describe(value)}")


def assemble(kind: Kind, items: Iterator[Any]) -> Any:
    """The inverse of `split`."""
    if not isinstance(kind, Product):
        return next(items)
    parts = [assemble(part, items) for part in kind.parts]
    return tuple(parts) if kind.cls is tuple else kind.cls.__assemble__(parts)


def zero(kind: Kind) -> Any:
    """The value in which each number is 0, each Bool false and each key None."""
    if any(isinstance(leaf, KeyKind) and not leaf.nullable for leaf in leaves(kind)):
        raise StagingError(f"{kind} has no zero, since it holds a key that cannot be None")
    zeros = (None if isinstance(leaf, KeyKind) else leaf.python(0) for leaf in leaves(kind))
    return assemble(kind, zeros)


def coerce(kind: Kind, value: Any, place: str) -> Any:
    """A value as `place` holds it. One that is of the kind already is left as it is."""
    if not isinstance(kind, Product):
        return next(split(kind, value, place))
    if type(value) is kind.cls is not tuple:
        return value
    parts = parts_for(kind, value, place)
    if not isinstance(parts, InArrays) or _has_keys(kind):
        parts = [coerce(part, item, place) for part, item in zip(kind.parts, parts, strict=True)]
    return tuple(parts) if kind.cls is tuple else kind.cls.__assemble__(parts)
