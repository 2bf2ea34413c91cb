"""What quaternions, rigid transforms and symmetric matrices share: a flat list of floats."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from relalg.staging.errors import SchemaError, StagingError
from relalg.staging.tracing.symbols import describe, is_symbolic
from relalg.typed.generic import CompositeValue, specialised
from relalg.typed.scalars import SCALARS, Bool, Float32, Float64
from relalg.typed.tensors import Tensor, is_scalar, need_floats, scalar_type
from relalg.typed.vectors import EmptySum, Vec

_P = TypeVar("_P", bound="Packed")
LETTERS = {Float32: "f", Float64: "d"}


class Packed(CompositeValue):
    """A value that is stored as a vector is. Its last type argument is its precision."""

    __slots__ = ()
    __count__: ClassVar[int]

    @classmethod
    def __specialise__(cls, arguments: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
        if len(arguments) != 1 or arguments[0] not in LETTERS:
            raise SchemaError(f"write {cls.__name__}[Float32] or {cls.__name__}[Float64]")
        return cls.__name__ + LETTERS[arguments[0]], arguments

    @classmethod
    def __shape__(cls) -> tuple[int, ...]:
        return (cls.__count__,)

    @classmethod
    def __packed__(cls, array: NDArray[Any], axes: int, place: str) -> NDArray[Any]:
        """Data for `axes` axes of rows, with its last axis in the order of storage."""
        return array

    def __equals__(self, other: Any) -> Any:
        return vector_of(self).__equals__(vector_of(other))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(vector_of(self), dtype)

    def __bool__(self) -> bool:
        raise StagingError(f"a {describe(self)} is neither true nor false. Compare it first")

    def __advice__(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{describe(self)}({', '.join(map(str, self.__parts__))})"

    if TYPE_CHECKING:

        def __eq__(self, other: Self) -> Bool: ...  # type: ignore[override]
        def __ne__(self, other: Self) -> Bool: ...  # type: ignore[override]
        def __hash__(self) -> int: ...

    else:
        __iter__ = None


class Summable(Packed):
    """A packed value whose sums and multiples are those of its numbers."""

    __slots__ = ()

    def __pos__(self) -> Self:
        return self

    def __neg__(self) -> Self:
        return like(self, -vector_of(self))

    def _term(self, other: Any, user: str) -> Any:
        """The numbers of a sum's other term, which may be the zero from which `sum` starts."""
        return 0 if is_zero(other) else vector_of(alike(self, other, user))

    def __add__(self, other: Self | EmptySum) -> Self:
        return like(self, vector_of(self) + self._term(other, "+"))

    def __radd__(self, other: int) -> Self:
        """Lets `sum` start from zero."""
        self._term(other, "+")
        return self

    def __sub__(self, other: Self | EmptySum) -> Self:
        return like(self, vector_of(self) - self._term(other, "-"))

    def __rsub__(self, other: EmptySum) -> Self:
        self._term(other, "-")
        return -self


def epsilon(scalar: type[Any]) -> float:
    """The gap between 1 and the next float."""
    return float(np.finfo(SCALARS[scalar].dtype).eps)


def is_zero(value: Any) -> bool:
    return is_scalar(value) and not is_symbolic(value) and bool(value == 0)


def vector_of(value: Packed) -> Any:
    """The numbers of a value, as a `Vec`."""
    made = specialised(Vec, *value.__shape__(), value.__arguments__[-1])
    return made.__assemble__(value.__parts__)


def like(value: _P, numbers: Tensor) -> _P:
    """The value of the same class that holds these numbers."""
    return value.__assemble__(numbers.__parts__)


def alike(value: Packed, other: Any, user: str) -> Any:
    """`other`, if it has the type of `value`."""
    if getattr(other, "__generic__", None) is not value.__generic__ or isinstance(other, type):
        raise StagingError(
            f"{user} needs another {describe(value)}, not {describe(other)}. {value.__advice__()}"
        )
    if other.__arguments__ != value.__arguments__:
        advice = ". Use astype" if other.__shape__() == value.__shape__() else ""
        raise StagingError(f"{describe(value)} and {describe(other)} do not mix{advice}")
    return other


def factor(value: Packed, number: Any) -> Any:
    """`number`, if it can scale a value."""
    if not is_scalar(number):
        raise StagingError(
            f"a {describe(value)} is scaled by a number, not by {describe(number)}. "
            f"{value.__advice__()}"
        )
    return number


def class_for(cls: type[Packed], user: str, given: Any, *shape: int) -> Any:
    """The class that has the precision of a vector or a matrix, which must have this shape."""
    if not isinstance(given, Tensor) or given.__shape__() != shape:
        wanted = f"a {shape[0]} x {shape[1]} matrix" if shape[1:] else f"a vector of {shape[0]}"
        raise StagingError(f"{user} needs {wanted}, not {describe(given)}")
    need_floats(given, user)
    if not cls.__arguments__:
        return specialised(cls, scalar_type(given))
    if cls.__arguments__[-1] is not scalar_type(given):
        raise StagingError(f"{cls.__name__} and {describe(given)} do not mix. Use astype")
    return cls


def precision_of(cls: type[Packed], user: str, example: str) -> Any:
    if not cls.__arguments__:
        raise StagingError(f"{user} needs its type in full, as in {example}")
    return cls.__arguments__[-1]


def spread(given: Iterable[Any]) -> list[Any]:
    """A constructor's arguments, with the numbers of each vector, list or array in its place."""

    def numbers(part: Any) -> Any:
        is_many = isinstance(part, Vec | list | tuple | np.ndarray) and not is_scalar(part)
        return part if is_many else [part]

    return [x for part in given for x in numbers(part)]


def fill(value: Packed, numbers: Sequence[Any], *sizes: int) -> None:
    """Fill a new value. One whose class has no arguments takes its precision from the numbers."""
    if value.__arguments__:
        vector = specialised(Vec, *value.__shape__(), value.__arguments__[-1])(*numbers)
    else:
        vector = Vec(*numbers)
        need_floats(vector, describe(value))
        made = specialised(type(value), *sizes, scalar_type(vector))
        object.__setattr__(value, "__class__", made)
    object.__setattr__(value, "__parts__", vector.__parts__)


def converted(value: Packed, scalar: Any) -> Any:
    """What `astype` gives."""
    made = specialised(value.__generic__, *value.__arguments__[:-1], scalar)
    return made.__assemble__(vector_of(value).astype(scalar).__parts__)
