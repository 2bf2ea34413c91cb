"""What generic code needs of a value whose type it does not know: sums, multiples and zero."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeAlias, TypeVar, overload

from relalg.staging.capture import operators
from relalg.staging.errors import SchemaError, StagingError
from relalg.staging.ir.types import Scalar
from relalg.staging.tracing.promotion import explicit, operand
from relalg.staging.tracing.symbols import Weak, describe, is_symbolic, known_value
from relalg.staging.tracing.trace import active
from relalg.typed import kinds
from relalg.typed.kinds import Kind, Product, ScalarKind
from relalg.typed.matrices import Mat
from relalg.typed.packed import is_zero
from relalg.typed.quaternions import Quat
from relalg.typed.records import Array, Struct
from relalg.typed.scalars import Integer, Number, Real
from relalg.typed.symmetric import SymMat
from relalg.typed.transforms import Transform
from relalg.typed.vectors import EmptySum, Vec


class Linear(Protocol):
    """A bound for values that can be added, and scaled by a float.

    Floats, their vectors and matrices, and structs with these operators satisfy it.
    """

    def __add__(self, other: Self, /) -> Self: ...
    def __sub__(self, other: Self, /) -> Self: ...
    def __neg__(self) -> Self: ...
    def __rmul__(self, factor: float, /) -> Self: ...
    def __radd__(self, zero: Any, /) -> Self:
        """`0 + x` is `x`, so that `sum` can start. Any annotation will do for the 0."""


_X = TypeVar("_X")
_X_co = TypeVar("_X_co", covariant=True)
_L = TypeVar("_L", bound=Linear)
_S = TypeVar("_S", bound=Number)
_F = TypeVar("_F", bound=Real)
_N = TypeVar("_N", bound=int)
_M = TypeVar("_M", bound=int)
_HOST = {"Add": operator.add, "Sub": operator.sub, "Mult": operator.mul, "Div": operator.truediv}


def _apply(name: str, left: Any, right: Any) -> Any:
    """In a kernel, a struct's own operator must be rewritten like any code of the user's."""
    return operators.binary(name, left, right) if active.trace else _HOST[name](left, right)


def _parts(value: Any) -> Any:
    return value if isinstance(value, tuple) else value.__parts__


def _by_member(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply a function to each member of a struct, or to the parts of one without operators."""

    def apply(*parts: Any) -> Any:
        is_plain = isinstance(parts[0], tuple | Array | Struct) and not hasattr(parts[0], "__neg__")
        return _by_member(function, *parts) if is_plain else function(*parts)

    results = tuple(map(apply, _parts(first), *map(_parts, others)))
    return results if isinstance(first, tuple) else type(first)(*results)


class LinearStruct(Struct):
    """A struct of floats that is added, subtracted and scaled member by member."""

    __slots__ = ()

    @classmethod
    def __describe__(cls) -> Product:
        kind = super().__describe__()
        for name, part in zip(cls.__members__, kind.parts, strict=True):
            if not all(isinstance(x, ScalarKind) and x.type.is_float for x in kinds.leaves(part)):
                raise SchemaError(
                    f"{cls.__name__}.{name} holds {part}, which cannot be scaled. A LinearStruct "
                    "holds only floats. Use a Struct, with operators of your own"
                )
        return kind

    def __add__(self, other: Self, /) -> Self:
        return _combined("Add", self, other)

    def __sub__(self, other: Self, /) -> Self:
        return _combined("Sub", self, other)

    def __radd__(self, zero: int, /) -> Self:
        """Lets `sum` start from zero."""
        return _combined("Add", self, zero)

    def __rsub__(self, zero: EmptySum, /) -> Self:
        return -_combined("Sub", self, zero)

    def __neg__(self) -> Self:
        negated: Self = _by_member(
            lambda x: operators.unary("USub", x) if active.trace else -x, self
        )
        return negated

    def __mul__(self, factor: Real | Integer | float, /) -> Self:
        return _multiple(self, factor, lambda x: _apply("Mult", factor, x))

    def __rmul__(self, factor: Real | Integer | float, /) -> Self:
        return _multiple(self, factor, lambda x: _apply("Mult", factor, x))

    def __truediv__(self, divisor: Real | Integer | float, /) -> Self:
        return _multiple(self, divisor, lambda x: _apply("Div", x, divisor))


def _combined(name: str, left: _X, right: object) -> _X:
    if is_zero(right):
        return left
    if type(left) is not type(right):
        raise StagingError(f"{describe(left)} and {describe(right)} do not mix")
    result: _X = _by_member(lambda a, b: _apply(name, a, b), left, right)
    return result


def _multiple(value: _X, factor: object, function: Callable[[Any], Any]) -> _X:
    _need_number(value, factor)
    result: _X = _by_member(function, value)
    return result


def _need_number(value: object, factor: object) -> None:
    if operand(factor) is None:
        raise StagingError(f"a {describe(value)} is scaled by a number, not by {describe(factor)}")


def scaled(value: _L, factor: Real | Integer | float) -> _L:
    """`factor * value`, where the factor adapts to the value's precision as a Python float does."""
    _need_number(value, factor)
    if isinstance(value, Integer) or not hasattr(value, "__rmul__") or isinstance(value, Sequence):
        raise StagingError(
            f"a {describe(value)} cannot be scaled. That takes floats, their vectors and matrices, "
            "or a struct with operators, such as a LinearStruct"
        )
    weak: Any = factor
    if isinstance(factor, Number):
        nodes = (explicit(factor, scalar) for scalar in (Scalar.F64, Scalar.F32))
        weak = Weak(*nodes) if is_symbolic(factor) else float(known_value(factor))
    result: _L = _apply("Mult", weak, value)
    return result


class _Holder(Protocol[_X_co]):
    """A field."""

    @property
    def kind(self) -> type[_X_co]: ...


_Of: TypeAlias = _X | type[_X] | _Holder[_X]


def _kind(thing: Any, user: str) -> Kind:
    """That of a value, a type or a field."""
    is_field = hasattr(type(thing), "relation") and hasattr(type(thing), "kind")
    annotation = kinds.annotation_of(thing) or (thing.kind if is_field else thing)
    if operand(annotation) is not None:
        raise StagingError(f"{user} needs a type, and a Python {describe(thing)} has no precision")
    return kinds.kind_of(annotation)


@overload
def scalar_type(of: _Of[Vec[_N, _S]], /) -> type[_S]: ...
@overload
def scalar_type(of: _Of[Mat[_N, _M, _S]], /) -> type[_S]: ...
@overload
def scalar_type(of: _Of[SymMat[_N, _F]], /) -> type[_F]: ...
@overload
def scalar_type(of: _Of[Quat[_F]] | _Of[Transform[_F]], /) -> type[_F]: ...
@overload
def scalar_type(of: _S, /) -> type[_S]: ...
@overload
def scalar_type(of: type[_S] | _Holder[_S], /) -> type[_S]: ...
@overload
def scalar_type(of: _Of[Linear | Struct], /) -> type[Real]: ...
def scalar_type(of: Any, /) -> Any:
    """The class of the numbers in a value, a value's type or a field. In a struct, floats count."""
    kind = _kind(of, "scalar_type")
    numbers = {x.python for x in kinds.leaves(kind) if isinstance(x, ScalarKind)} - {bool}
    found = {x for x in numbers if issubclass(x, Real)}
    found = found if found or getattr(kind, "names", None) else numbers
    if len(found) != 1:
        held = " and ".join(sorted(x.__name__ for x in found)) or "no floats"
        raise StagingError(f"{kind} has no one scalar type, since it holds {held}")
    return found.pop()


def zero(kind: type[_X], /) -> _X:
    """The value of a type in which each number is 0, each Bool false and each key None."""
    result: _X = kinds.zero(_kind(kind, "zero"))
    return result
