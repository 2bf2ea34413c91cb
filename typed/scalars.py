"""Numbers of a stated width. `staging.tracing.arithmetic` gives them the operators typed here."""

# The overloads without a body describe methods that are installed at run time.
# mypy: disable-error-code="no-overload-impl"

from __future__ import annotations

import collections
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Protocol,
    Self,
    TypeAlias,
    TypeVar,
    final,
    overload,
)

import numpy as np

from relalg.staging.errors import StagingError
from relalg.staging.ir.types import Scalar
from relalg.staging.tracing import arithmetic  # noqa: F401 - installs the operators
from relalg.staging.tracing.promotion import explicit
from relalg.staging.tracing.symbols import CLASSES, Typed

Bool: TypeAlias = bool  # there is no precision to guard, and `not` gives nothing else
SCALARS: dict[type[Any], Scalar] = {bool: Scalar.BOOL}


class Number(Typed):
    """A scalar. Calling a subclass converts: integers wrap, floats truncate and saturate."""

    __slots__ = ()

    def __init__(self, value: Number | float) -> None:
        if type(self) not in SCALARS:
            raise StagingError(f"{type(self).__name__} has no width. Use one such as Float32")
        self._node = explicit(value, SCALARS[type(self)])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._known(),)

    if TYPE_CHECKING:

        def __neg__(self) -> Self: ...
        def __pos__(self) -> Self: ...
        def __abs__(self) -> Self: ...
        def __int__(self) -> int: ...
        def __lt__(self, other: Self | float) -> Bool: ...
        def __le__(self, other: Self | float) -> Bool: ...
        def __gt__(self, other: Self | float) -> Bool: ...
        def __ge__(self, other: Self | float) -> Bool: ...
        def __eq__(self, other: Self | float) -> Bool: ...  # type: ignore[override]
        def __ne__(self, other: Self | float) -> Bool: ...  # type: ignore[override]
        def __hash__(self) -> int: ...
        # Staging puts relalg's functions in place of NumPy's.
        def __array_ufunc__(self, *args: Any, **kwargs: Any) -> Any: ...  # type: ignore[override]


class Real(Number):
    __slots__ = ()

    if TYPE_CHECKING:

        def __float__(self) -> float: ...  # on the host only
        def __round__(self) -> int: ...
        def __add__(self, other: Self | Integer | float) -> Self: ...
        def __sub__(self, other: Self | Integer | float) -> Self: ...
        def __mul__(self, other: Self | Integer | float) -> Self: ...
        def __truediv__(self, other: Self | Integer | float) -> Self: ...
        def __floordiv__(self, other: Self | Integer | float) -> Self: ...
        def __mod__(self, other: Self | Integer | float) -> Self: ...
        def __pow__(self, other: Self | Integer | float) -> Self: ...
        def __radd__(self, other: Integer | float) -> Self: ...
        def __rsub__(self, other: Integer | float) -> Self: ...
        def __rmul__(self, other: Integer | float) -> Self: ...
        def __rtruediv__(self, other: Integer | float) -> Self: ...
        def __rfloordiv__(self, other: Integer | float) -> Self: ...
        def __rmod__(self, other: Integer | float) -> Self: ...
        def __rpow__(self, other: Integer | float) -> Self: ...


class Integer(Number):
    """With a Python float, and under `/`, an integer gives a weak `float`."""

    __slots__ = ()

    if TYPE_CHECKING:

        def __index__(self) -> int: ...
        @overload
        def __add__(self, other: Self | int) -> Self: ...
        @overload
        def __add__(self, other: float) -> float: ...
        @overload
        def __sub__(self, other: Self | int) -> Self: ...
        @overload
        def __sub__(self, other: float) -> float: ...
        @overload
        def __mul__(self, other: Self | int) -> Self: ...
        @overload
        def __mul__(self, other: float) -> float: ...
        @overload
        def __radd__(self, other: int) -> Self: ...
        @overload
        def __radd__(self, other: float) -> float: ...
        @overload
        def __rsub__(self, other: int) -> Self: ...
        @overload
        def __rsub__(self, other: float) -> float: ...
        @overload
        def __rmul__(self, other: int) -> Self: ...
        @overload
        def __rmul__(self, other: float) -> float: ...
        def __truediv__(self, other: Self | float) -> float: ...
        def __rtruediv__(self, other: float) -> float: ...
        def __pow__(self, other: Self | int) -> Self: ...
        def __invert__(self) -> Self: ...
        def __floordiv__(self, other: Self | int) -> Self: ...
        def __mod__(self, other: Self | int) -> Self: ...
        def __and__(self, other: Self | int) -> Self: ...
        def __or__(self, other: Self | int) -> Self: ...
        def __xor__(self, other: Self | int) -> Self: ...
        def __lshift__(self, other: Self | int) -> Self: ...
        def __rshift__(self, other: Self | int) -> Self: ...
        def __rfloordiv__(self, other: int) -> Self: ...
        def __rmod__(self, other: int) -> Self: ...
        def __rand__(self, other: int) -> Self: ...
        def __ror__(self, other: int) -> Self: ...
        def __rxor__(self, other: int) -> Self: ...
        def __rlshift__(self, other: int) -> Self: ...
        def __rrshift__(self, other: int) -> Self: ...


_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)
_P = TypeVar("_P", bound=float)
_D = TypeVar("_D", bound=np.generic)
_F = TypeVar("_F", bound=Real)
_I = TypeVar("_I", bound=Integer)

if TYPE_CHECKING:

    class _Width(Generic[_T, _P, _D]):
        """A base that only checkers see: the class, the Python numbers that it takes, its dtype."""

        __dtype__: _D

        # A struct's member takes what its type's `__set__` takes. pyright would also ask it about
        # any class's attribute of a type such as `Float32 | str`, and reject the string.
        if False:  # mypy still sees what this declares

            def __get__(self, owner: object, kind: object) -> _T: ...
            def __set__(self, owner: object, value: _T | _P) -> None: ...

else:
    _Width = collections.defaultdict(lambda: object)


@final
class Float32(Real, _Width["Float32", float, np.float32]):
    __slots__ = ()


@final
class Float64(Real, _Width["Float64", float, np.float64]):
    __slots__ = ()


@final
class Int8(Integer, _Width["Int8", int, np.int8]):
    __slots__ = ()


@final
class Int16(Integer, _Width["Int16", int, np.int16]):
    __slots__ = ()


@final
class Int32(Integer, _Width["Int32", int, np.int32]):
    __slots__ = ()


@final
class Int64(Integer, _Width["Int64", int, np.int64]):
    __slots__ = ()


@final
class UInt8(Integer, _Width["UInt8", int, np.uint8]):
    __slots__ = ()


@final
class UInt16(Integer, _Width["UInt16", int, np.uint16]):
    __slots__ = ()


@final
class UInt32(Integer, _Width["UInt32", int, np.uint32]):
    __slots__ = ()


@final
class UInt64(Integer, _Width["UInt64", int, np.uint64]):
    __slots__ = ()


for _class in (*Real.__subclasses__(), *Integer.__subclasses__()):
    SCALARS[_class] = Scalar(_class.__name__.lower())
    CLASSES[SCALARS[_class]] = _class


class AnyOf(Protocol[_T_co]):
    """The same numbers as the union `_T_co`. Only in this form does mypy pass it on to `max`."""

    def __pos__(self) -> _T_co: ...
    def __lt__(self, other: int, /) -> Any: ...


class NumberAttribute(Generic[_T]):
    """To a checker, an attribute that reads as `_T` and also takes a Python number."""

    if TYPE_CHECKING:

        def __get__(self, owner: object, kind: Any) -> _T: ...
        @overload
        def __set__(self, owner: object, value: _T) -> None: ...
        @overload
        def __set__(self: NumberAttribute[_F], owner: object, value: AnyOf[_F | float]) -> None: ...
        @overload
        def __set__(self: NumberAttribute[_I], owner: object, value: AnyOf[_I | int]) -> None: ...
