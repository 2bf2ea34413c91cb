"""Elementary functions, of scalars or of each component, and the products of vectors.

All of them also work on the host. Of Python numbers and of integers they give weak floats.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar, overload

from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.tracing import arithmetic, arrays, indexing
from relalg.staging.tracing.promotion import need_operand, scalar_of
from relalg.staging.tracing.symbols import describe
from relalg.staging.tracing.trace import op
from relalg.typed.matrices import Mat, square_size
from relalg.typed.scalars import Bool, Integer, Number, Real
from relalg.typed.tensors import (
    Tensor,
    array_of,
    build,
    each,
    folded,
    from_array,
    is_looped,
    need_floats,
    scalar_type,
)
from relalg.typed.vectors import Vec

_N = TypeVar("_N", bound=int)
_M = TypeVar("_M", bound=int)
_S = TypeVar("_S", bound=Number)
_F = TypeVar("_F", bound=Real)
_C = TypeVar("_C", bound=Callable[..., Any])
_X = TypeVar("_X", bound="Number | Vec[Any, Any] | Mat[Any, Any, Any]")


class _Unary(Protocol):
    @overload
    def __call__(self, x: _X) -> _X: ...
    @overload
    def __call__(self, x: float) -> float: ...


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


def _unary(name: str, doc: str) -> _Unary:
    def function(x: Any) -> Any:
        return each(functools.partial(arithmetic.apply, name), x)

    return _named(function, name, doc)


def _rounding(name: str, doc: str) -> _Unary:
    def rounded(x: Any) -> Any:
        return arithmetic.apply(name, x) if scalar_of(need_operand(x, name)).is_float else x

    return _named(lambda x: each(rounded, x), name, doc)


def _binary(name: str, doc: str, *, real: bool = True) -> _Binary:
    def function(a: Any, b: Any) -> Any:
        return each(functools.partial(arithmetic.apply, name, real=real), a, b)

    return _named(function, name, doc)


sqrt = _unary("sqrt", "The square root.")
cbrt = _unary("cbrt", "The cube root.")
exp = _unary("exp", "e to the power x.")
exp2 = _unary("exp2", "2 to the power x.")
expm1 = _unary("expm1", "exp(x) - 1, accurate near zero.")
log = _unary("log", "The natural logarithm.")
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


@overload
def sign(x: _X) -> _X: ...
@overload
def sign(x: float) -> float: ...
def sign(x: Any) -> Any:
    """-1, 0 or 1. NaN is passed on."""

    def scalar(part: Any) -> Any:
        if not scalar_of(need_operand(part, "sign")).is_float:
            unsigned = isinstance(part, Integer) and not scalar_of(part).is_signed
            return minimum(part, 1) if unsigned else clamp(part, -1, 1)
        return indexing.choose(abs(part) > 0, copysign(1.0, part), part)

    return each(scalar, x)


def _test(x: Any, user: str, test: Callable[[Any], Bool], join: Callable[..., Bool]) -> Bool:
    result: Bool = folded(join, test, x) if isinstance(x, Tensor) else test(need_operand(x, user))
    return result


def isnan(x: Number | Vec[Any, Any] | Mat[Any, Any, Any] | float) -> Bool:
    """Whether any component is NaN."""
    return _test(x, "isnan", lambda part: part != part, operator.or_)


def isinf(x: Number | Vec[Any, Any] | Mat[Any, Any, Any] | float) -> Bool:
    """Whether any component is infinite."""
    return _test(x, "isinf", lambda part: abs(part) == math.inf, operator.or_)


def isfinite(x: Number | Vec[Any, Any] | Mat[Any, Any, Any] | float) -> Bool:
    """Whether every component is finite."""
    return _test(x, "isfinite", lambda part: abs(part) < math.inf, operator.and_)


def _vectors(user: str, *values: object) -> None:
    if not all(isinstance(value, Vec) for value in values):
        raise StagingError(f"{user} needs vectors, not {' and '.join(map(describe, values))}")


def dot(a: Vec[_N, _S] | _S, b: Vec[_N, _S] | _S) -> _S:
    """The inner product. Two scalars multiply."""
    result: _S
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        _vectors("dot", a, b)
        result = folded(operator.add, lambda x: x, each(operator.mul, a, b))
    else:
        result = operator.mul(need_operand(a, "dot"), need_operand(b, "dot"))
    return result


def cross(a: Vec[Literal[3], _S], b: Vec[Literal[3], _S]) -> Vec[Literal[3], _S]:
    _vectors("cross", a, b)
    if len(a) != 3 or a.__arguments__ != b.__arguments__:
        raise StagingError(
            f"cross needs two alike vectors of 3, not {describe(a)} and {describe(b)}"
        )
    p, q = a.__parts__, b.__parts__
    return a.__assemble__([p[i] * q[j] - p[j] * q[i] for i, j in ((1, 2), (2, 0), (0, 1))])


def outer(a: Vec[_N, _S], b: Vec[_M, _S]) -> Mat[_N, _M, _S]:
    _vectors("outer", a, b)
    if scalar_type(a) is not scalar_type(b):
        raise StagingError(f"{describe(a)} and {describe(b)} do not mix. Use astype")
    shape = len(a), len(b)
    if not is_looped(math.prod(shape), a, b):
        return build(Mat, shape, itertools.starmap(operator.mul, itertools.product(a, b)))
    sides = array_of(a), array_of(b)

    def entry(ij: arrays.Indices) -> ir.Value:
        return op("mul", *(arrays.part_of(side, [k]) for side, k in zip(sides, ij, strict=True)))

    return from_array(Mat, arrays.tabulate(shape, entry))


def length(a: Vec[_N, _F]) -> _F:
    _vectors("length", a)
    need_floats(a, "length")
    square: _F = folded(operator.add, lambda x: x * x, a)
    return sqrt(square)


def normalize(a: Vec[_N, _F]) -> Vec[_N, _F]:
    """`a / length(a)`, which is NaN for a zero vector."""
    return a / length(a)


def trace(m: Mat[_N, _N, _S]) -> _S:
    """The sum of the diagonal."""
    diagonal: list[_S] = [m[k, k] for k in range(square_size(m, "trace"))]
    return functools.reduce(operator.add, diagonal)
