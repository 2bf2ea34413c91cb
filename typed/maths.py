"""Elementary functions, of scalars or of each component.

All of them also work on the host. Of Python numbers and of integers they give weak floats.
"""

# Overloads for Python numbers, and for an empty sum, come before others that would take them too.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

import functools
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, overload

from relalg.staging.errors import EntrywiseWarning, StagingError
from relalg.staging.source import user_depth
from relalg.staging.tracing import arithmetic, indexing
from relalg.staging.tracing.promotion import need_operand, scalar_of
from relalg.staging.tracing.symbols import describe
from relalg.typed.masks import Mask, compared
from relalg.typed.matrices import Mat
from relalg.typed.packed import Packed, vector_of
from relalg.typed.scalars import Bool, Integer, Number, Real
from relalg.typed.tensors import (
    Tensor,
    each,
    folded,
    shape_of,
)
from relalg.typed.vectors import EmptySum, Vec

_N = TypeVar("_N", bound=int)
_M = TypeVar("_M", bound=int)
_S = TypeVar("_S", bound=Number)
_F = TypeVar("_F", bound=Real)
_C = TypeVar("_C", bound=Callable[..., Any])
_X = TypeVar("_X", bound="Number | Vec[Any, Any] | Mat[Any, Any, Any]")


class _Unary(Protocol):
    """All take `by_entry`, so that a variable which holds one of them can hold any other."""

    @overload
    def __call__(self, x: _X, *, by_entry: bool = False) -> _X: ...
    @overload
    def __call__(self, x: float, *, by_entry: bool = False) -> float: ...
    @overload
    def __call__(self, x: _X | EmptySum, *, by_entry: bool = False) -> _X: ...


class _Binary(Protocol):
    @overload
    def __call__(self, a: Vec[_N, _S], b: _S) -> Vec[_N, _S]: ...
    @overload
    def __call__(self, a: _S, b: Vec[_N, _S]) -> Vec[_N, _S]: ...
    @overload
    def __call__(self, a: _X, b: _X | float) -> _X: ...
    @overload
    def __call__(self, a: float, b: _X) -> _X: ...
    @overload
    def __call__(self, a: float, b: float) -> float: ...


def _named(function: _C, name: str, doc: str) -> _C:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _of_each(scalar: Callable[[Any], Any], name: str, doc: str, *, warns: bool = False) -> _Unary:
    def function(x: Any, *, by_entry: bool = False) -> Any:
        if warns and isinstance(x, Mat) and not by_entry and shape_of(x)[0] == shape_of(x)[1] > 1:
            message = (
                f"{name} of a square matrix works on each entry by itself. For the matrix "
                f"function use {name}m(m). If you mean each entry, write {name}(m, by_entry=True)"
            )
            warnings.warn(message, EntrywiseWarning, stacklevel=user_depth())
        return each(scalar, x)

    return _named(function, name, doc)


def _unary(name: str, doc: str) -> _Unary:
    return _of_each(functools.partial(arithmetic.apply, name), name, doc)


def _entrywise(name: str, doc: str) -> _Unary:
    """A function whose name, for a square matrix, also means another."""
    doc = f"{doc} Of a square matrix, it warns unless `by_entry`."
    return _of_each(functools.partial(arithmetic.apply, name), name, doc, warns=True)


def _rounding(name: str, doc: str) -> _Unary:
    def rounded(x: Any) -> Any:
        return arithmetic.apply(name, x) if scalar_of(need_operand(x, name)).is_float else x

    return _of_each(rounded, name, doc)


def _binary(name: str, doc: str, *, real: bool = True) -> _Binary:
    def function(a: Any, b: Any) -> Any:
        return each(functools.partial(arithmetic.apply, name, real=real), a, b)

    return _named(function, name, doc)


sqrt = _entrywise("sqrt", "The square root.")
cbrt = _unary("cbrt", "The cube root.")
exp = _entrywise("exp", "e to the power x.")
exp2 = _unary("exp2", "2 to the power x.")
expm1 = _unary("expm1", "exp(x) - 1, accurate near zero.")
log = _entrywise("log", "The natural logarithm.")
log2 = _unary("log2", "The logarithm to base 2.")
log10 = _unary("log10", "The logarithm to base 10.")
log1p = _unary("log1p", "log(1 + x), accurate near zero.")
sin = _unary("sin", "The sine of radians.")
cos = _unary("cos", "The cosine of radians.")
tan = _unary("tan", "The tangent of radians.")
asin = _unary("asin", "The inverse sine.")
acos = _unary("acos", "The inverse cosine.")
atan = _unary("atan", "The inverse tangent.")
sinh = _unary("sinh", "The hyperbolic sine.")
cosh = _unary("cosh", "The hyperbolic cosine.")
tanh = _unary("tanh", "The hyperbolic tangent.")
floor = _rounding("floor", "Rounds down, keeping the type.")
ceil = _rounding("ceil", "Rounds up, keeping the type.")
trunc = _rounding("trunc", "Rounds toward zero, keeping the type.")
rint = _rounding("rint", "Rounds to the nearest, ties to even, keeping the type.")
atan2 = _binary("atan2", "The angle of the point (b, a), from -pi to pi.")
hypot = _binary("hypot", "sqrt(a * a + b * b), with no overflow on the way.")
copysign = _binary("copysign", "The size of a with the sign of b.")
minimum = _binary("minimum", "The lesser. NaN is passed on.", real=False)
maximum = _binary("maximum", "The greater. NaN is passed on.", real=False)


@overload
def clamp(x: Vec[_N, _S], low: _S | float, high: _S | float) -> Vec[_N, _S]: ...
@overload
def clamp(x: _X, low: _X | float, high: _X | float) -> _X: ...
@overload
def clamp(x: float, low: float, high: float) -> float: ...
def clamp(x: Any, low: Any, high: Any) -> Any:
    """`minimum(maximum(x, low), high)`."""
    return minimum(maximum(x, low), high)


def _sign(x: Any) -> Any:
    if not scalar_of(need_operand(x, "sign")).is_float:
        unsigned = isinstance(x, Integer) and not scalar_of(x).is_signed
        return minimum(x, 1) if unsigned else clamp(x, -1, 1)
    return indexing.choose(abs(x) > 0, copysign(1.0, x), trunc(x))  # so no slope


def _fract(x: Any) -> Any:
    need_operand(x, "fract")
    return x - floor(x)


sign = _of_each(_sign, "sign", "-1, 0 or 1. NaN is passed on.")
fract = _of_each(_fract, "fract", "`x - floor(x)`.")


def _of_floats(user: str, function: Callable[..., Any], *values: Any) -> Any:
    """Apply a function to each component. Integers count as weak floats, and so cannot wrap."""

    def real(part: Any) -> Any:
        return part if scalar_of(need_operand(part, user)).is_float else part * 1.0

    return each(lambda *parts: function(*map(real, parts)), *values)


@overload
def mix(a: _F, b: _F | float, t: _F | float) -> _F: ...
@overload
def mix(a: float, b: _F, t: _F | float) -> _F: ...
@overload
def mix(a: float, b: float, t: _F) -> _F: ...
@overload
def mix(a: Integer | float, b: Integer | float, t: float) -> float: ...
@overload
def mix(
    a: Vec[_N, _F] | _F | float, b: Vec[_N, _F] | _F | float, t: Vec[_N, _F] | _F | float
) -> Vec[_N, _F]: ...
@overload
def mix(
    a: Mat[_N, _M, _F], b: Mat[_N, _M, _F], t: Mat[_N, _M, _F] | _F | float
) -> Mat[_N, _M, _F]: ...
def mix(a: Any, b: Any, t: Any) -> Any:
    """`a * (1 - t) + b * t`, which is exactly `a` at 0 and `b` at 1."""
    return _of_floats("mix", lambda a, b, t: a * (1 - t) + b * t, a, b, t)


@overload
def smoothstep(low: _F | float, high: _F | float, x: _F) -> _F: ...
@overload
def smoothstep(low: float, high: float, x: Integer | float) -> float: ...
@overload
def smoothstep(low: _F | float, high: _F | float, x: float) -> _F: ...
@overload
def smoothstep(
    low: Vec[_N, _F] | _F | float, high: Vec[_N, _F] | _F | float, x: Vec[_N, _F] | _F | float
) -> Vec[_N, _F]: ...
@overload
def smoothstep(low: _F | float, high: _F | float, x: Mat[_N, _M, _F]) -> Mat[_N, _M, _F]: ...
def smoothstep(low: Any, high: Any, x: Any) -> Any:
    """0 up to `low` and 1 from `high`, with a cubic between them that has no slope at its ends."""

    def scalar(low: Any, high: Any, x: Any) -> Any:
        share = arithmetic.binary("div", x - low, high - low)
        t = clamp(indexing.choose(x == high, 1, share), 0, 1)  # with no width, that is 0 / 0
        return t * t * (3 - 2 * t)

    return _of_floats("smoothstep", scalar, low, high, x)


@overload
def equal(a: Vec[_N, _S], b: Vec[_N, _S] | _S | float) -> Mask[_N]: ...
@overload
def equal(a: _S | float, b: Vec[_N, _S]) -> Mask[_N]: ...
@overload
def equal(a: Mat[_N, _M, _S], b: Mat[_N, _M, _S] | _S | float) -> Mask[_N, _M]: ...
@overload
def equal(a: _S | float, b: Mat[_N, _M, _S]) -> Mask[_N, _M]: ...
def equal(a: Any, b: Any) -> Any:
    """The mask of the components that are equal. `a == b` tells whether all of them are."""
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        raise StagingError(
            f"equal needs a vector or a matrix, not {describe(a)} and {describe(b)}. Use =="
        )
    return compared(operator.eq, a, b)


def _test(x: Any, user: str, test: Callable[[Any], Bool], join: Callable[..., Bool]) -> Bool:
    x = vector_of(x) if isinstance(x, Packed) else x
    result: Bool = folded(join, test, x) if isinstance(x, Tensor) else test(need_operand(x, user))
    return result


def isnan(x: Number | Vec[Any, Any] | Mat[Any, Any, Any] | Packed | float) -> Bool:
    """Whether any component is NaN."""
    return _test(x, "isnan", lambda part: part != part, operator.or_)


def isinf(x: Number | Vec[Any, Any] | Mat[Any, Any, Any] | Packed | float) -> Bool:
    """Whether any component is infinite."""
    return _test(x, "isinf", lambda part: abs(part) == math.inf, operator.or_)


def isfinite(x: Number | Vec[Any, Any] | Mat[Any, Any, Any] | Packed | float) -> Bool:
    """Whether every component is finite."""
    return _test(x, "isfinite", lambda part: abs(part) < math.inf, operator.and_)
