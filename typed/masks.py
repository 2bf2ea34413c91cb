"""Masks: a `Bool` for each component, from comparing vectors or matrices."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Never,
    NoReturn,
    Self,
    TypeVar,
    TypeVarTuple,
    overload,
)

import numpy as np
from numpy.typing import NDArray

from relalg.staging.errors import SchemaError, StagingError
from relalg.staging.tracing import indexing
from relalg.staging.tracing.arithmetic import negate
from relalg.staging.tracing.symbols import Truth, describe
from relalg.typed.generic import CompositeValue, size_of, specialised
from relalg.typed.scalars import Bool, Integer
from relalg.typed.tensors import folded, mapped, need_alike, shape_of

_Shape = TypeVarTuple("_Shape")
_N = TypeVar("_N", bound=int)
_M = TypeVar("_M", bound=int)


class Mask(CompositeValue, Generic[*_Shape]):
    """What `v < w` gives. It is a `Mask[N]` for vectors, and a `Mask[N, M]` for matrices."""

    __slots__ = ()

    def __init__(self, *parts: Never) -> None:
        raise StagingError("a Mask comes from a comparison, such as `v > 0` or `equal(v, w)`")

    @classmethod
    def __specialise__(cls, arguments: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
        shape = tuple(size_of(size) for size in arguments if size is not bool)
        if len(shape) not in (1, 2):
            raise SchemaError("write Mask[size] or Mask[rows, columns]")
        return f"Mask[{', '.join(map(str, shape))}]", (*shape, bool)

    @classmethod
    def __shape__(cls) -> tuple[int, ...]:
        return cls.__arguments__[:-1]

    @classmethod
    def __describe__(cls) -> NoReturn:
        raise SchemaError(
            "a Mask cannot be stored, or be a parameter of a kernel. Use an Array of Bool, or a "
            "vector of numbers that the kernel compares"
        )

    def __equals__(self, other: Any) -> Any:
        return folded(operator.and_, operator.eq, self, other)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray([bool(part) for part in self.__parts__], dtype).reshape(shape_of(self))

    def __repr__(self) -> str:
        return f"{describe(self)}({', '.join(map(str, self.__parts__))})"

    def __bool__(self) -> NoReturn:
        raise StagingError(f"a {describe(self)} is neither true nor false. {self.__advice__()}")

    def __advice__(self) -> str:
        return (
            "It has a Bool for each component: test mask.any() or mask.all(), combine masks with "
            "&, | and ~, or choose by component with select(mask, a, b)"
        )

    def any(self) -> Bool:
        result: Bool = folded(operator.or_, lambda part: part, self)
        return result

    def all(self) -> Bool:
        result: Bool = folded(operator.and_, lambda part: part, self)
        return result

    def __iter__(self: Mask[_N]) -> Iterator[Bool]:
        if shape_of(self)[1:]:
            raise StagingError(f"a {describe(self)} cannot be iterated. {self.__advice__()}")
        return iter(self.__parts__)

    @overload
    def __getitem__(self: Mask[_N], index: Integer | int) -> Bool: ...
    @overload
    def __getitem__(self: Mask[_N, _M], index: tuple[Integer | int, Integer | int]) -> Bool: ...
    def __getitem__(self, index: Any) -> Any:
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) != len(shape_of(self)):
            raise StagingError(f"a {describe(self)} takes one index for each of its axes")
        return indexing.part(self, *indices)

    def _joined(self, function: Callable[[Any, Any], Any], other: object) -> Self:
        if type(other) is not type(self) and not isinstance(other, Truth | bool | np.bool_):
            raise StagingError(f"{describe(self)} and {describe(other)} do not mix")
        other = bool(other) if isinstance(other, np.bool_) else other
        return self.__assemble__(mapped(function, self, other))

    def __and__(self, other: Self | Bool) -> Self:
        return self._joined(operator.and_, other)

    def __or__(self, other: Self | Bool) -> Self:
        return self._joined(operator.or_, other)

    def __xor__(self, other: Self | Bool) -> Self:
        return self._joined(operator.xor, other)

    def __rand__(self, other: Bool) -> Self:
        return self & other

    def __ror__(self, other: Bool) -> Self:
        return self | other

    def __rxor__(self, other: Bool) -> Self:
        return self ^ other

    def __invert__(self) -> Self:
        return self.__assemble__(mapped(negate, self))

    if not TYPE_CHECKING:

        def __len__(self):  # which lets a kernel loop over a long one
            return len(self.__parts__)


def compared(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """The mask of a comparison of two operands, of which one at least is a vector or a matrix."""
    shape = shape_of(need_alike(a, b))
    return specialised(Mask, *shape).__assemble__(mapped(function, a, b))


def install_comparisons(cls: type[Any]) -> None:
    for name in ("__lt__", "__le__", "__gt__", "__ge__"):
        setattr(cls, name, functools.partialmethod(_compare, getattr(operator, name)))


def _compare(tensor: Any, function: Callable[[Any, Any], Any], other: Any) -> Any:
    return compared(function, tensor, other)
