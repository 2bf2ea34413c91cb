"""Elementary functions, of scalars or of each component, and the products of vectors.

All of them also work on the host. Of Python numbers and of integers they give weak floats.
"""

# Overloads for Python numbers, and for an empty sum, come before others that would take them too.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

import functools
import itertools
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar, overload

from relalg.staging import ir
from relalg.staging.errors import EntrywiseWarning, StagingError
from relalg.staging.source import user_depth
from relalg.staging.tracing import arithmetic, arrays, indexing
from relalg.staging.tracing.promotion import need_operand, scalar_of
from relalg.staging.tracing.symbols import describe
from relalg.staging.tracing.trace import op
from relalg.typed.masks import Mask, compared
from relalg.typed.matrices import Mat, square
from relalg.typed.packed import Packed, vector_of
from relalg.typed.scalars import Bool, Integer, Number, Real
from relalg.typed.symmetric import SymMat, in_full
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
    shape_of,
)
from relalg.typed.vectors import EmptySum, Vec, Vec3

_N = TypeVar("_N", bound=int)
_M = TypeVar("_M", bound=int)
_S = TypeVar("_S", bound=Number)
_F = TypeVar("_F", bound=Real)
# As bounds, so that mypy does not find a size of Any ambiguous.
_Two = TypeVar("_Two", bound=Literal[2])
_Three = TypeVar("_Three", bound=Literal[3])
_C = TypeVar("_C", bound=Callable[..., Any])
_X = TypeVar("_X", bound="Number | Vec[Any, Any] | Mat[Any, Any, Any]")


class _Unary(Protocol):
    @overload
    def __call__(self, x: _X) -> _X: ...
    @overload
    def __call__(self, x: float) -> float: ...
    @overload
    def __call__(self, x: _X | EmptySum) -> _X: ...


class _Entrywise(Protocol):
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


def _unary(name: str, doc: str) -> _Unary:
    def function(x: Any) -> Any:
        return each(functools.partial(arithmetic.apply, name), x)

    return _named(function, name, doc)


def _entrywise(name: str, doc: str) -> _Entrywise:
    """A function whose name, for a square matrix, also means another."""
    plain = _unary(name, doc)

    def function(x: Any, *, by_entry: bool = False) -> Any:
        if isinstance(x, Mat) and not by_entry and shape_of(x)[0] == shape_of(x)[1] > 1:
            message = (
                f"{name} of a square matrix works on each entry by itself. For the matrix "
                f"function use {name}m(m). If you mean each entry, write {name}(m, by_entry=True)"
            )
            warnings.warn(message, EntrywiseWarning, stacklevel=user_depth())
        return plain(x)

    return _named(function, name, f"{doc} Of a square matrix, it warns unless `by_entry`.")


def _rounding(name: str, doc: str) -> _Unary:
    def rounded(x: Any) -> Any:
        return arithmetic.apply(name, x) if scalar_of(need_operand(x, name)).is_float else x

    return _named(lambda x: each(rounded, x), name, doc)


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


@overload
def fract(x: _X) -> _X: ...
@overload
def fract(x: float) -> float: ...
def fract(x: Any) -> Any:
    """`x - floor(x)`."""

    def scalar(part: Any) -> Any:
        need_operand(part, "fract")
        return part - floor(part)

    return each(scalar, x)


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
        t = clamp(arithmetic.binary("div", x - low, high - low), 0, 1)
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


def _vector(user: str, value: Vec[_N, _S] | _S | EmptySum, *operands: object) -> Vec[_N, _S]:
    """One of some operands, which must be a vector."""
    if not isinstance(value, Vec):
        given = " and ".join(map(describe, operands or [value]))
        raise StagingError(f"{user} needs vectors, not {given}")
    return value


def dot(a: Vec[_N, _S] | _S | EmptySum, b: Vec[_N, _S] | _S | EmptySum) -> _S:
    """The inner product. Two scalars multiply."""
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return Vec.__matmul__(_vector("dot", a, a, b), _vector("dot", b, a, b))
    result: _S = operator.mul(need_operand(a, "dot"), need_operand(b, "dot"))
    return result


@overload
def cross(a: Vec[_Three, _S] | EmptySum, b: Vec[_Three, _S] | EmptySum) -> Vec3[_S]: ...
@overload
def cross(a: Vec[_Two, _S] | EmptySum, b: Vec[_Two, _S] | EmptySum) -> _S: ...
def cross(a: Any, b: Any) -> Any:
    """The cross product. Of two vectors in the plane it is a number: the z of theirs in space."""
    a, b = _vector("cross", a, a, b), _vector("cross", b, a, b)
    if len(a) not in (2, 3) or a.__arguments__ != b.__arguments__:
        raise StagingError(
            f"cross needs two alike vectors of 3 or of 2, not {describe(a)} and {describe(b)}"
        )
    p, q = a.__parts__, b.__parts__
    if len(a) == 2:
        return p[0] * q[1] - p[1] * q[0]
    return a.__assemble__([p[i] * q[j] - p[j] * q[i] for i, j in ((1, 2), (2, 0), (0, 1))])


def outer(a: Vec[_N, _S] | EmptySum, b: Vec[_M, _S] | EmptySum) -> Mat[_N, _M, _S]:
    a, b = _vector("outer", a, a, b), _vector("outer", b, a, b)
    if scalar_type(a) is not scalar_type(b):
        raise StagingError(f"{describe(a)} and {describe(b)} do not mix. Use astype")
    shape = len(a), len(b)
    if not is_looped(math.prod(shape), a, b):
        return build(Mat, shape, itertools.starmap(operator.mul, itertools.product(a, b)))
    sides = array_of(a), array_of(b)

    def entry(ij: arrays.Indices) -> ir.Value:
        return op("mul", *(arrays.part_of(side, [k]) for side, k in zip(sides, ij, strict=True)))

    return from_array(Mat, arrays.tabulate(shape, entry))


def length(a: Vec[_N, _F] | EmptySum) -> _F:
    a = _vector("length", a)
    need_floats(a, "length")
    total: _F = folded(operator.add, lambda x: x * x, a)
    return sqrt(total)


def normalize(a: Vec[_N, _F] | EmptySum) -> Vec[_N, _F]:
    """`a / length(a)`, which is NaN for a zero vector."""
    return _vector("normalize", a) / length(a)


@overload
def trace(m: Mat[_N, _N, _S] | EmptySum) -> _S: ...
@overload
def trace(m: SymMat[_N, _F] | EmptySum) -> _F: ...
def trace(m: Any) -> Any:
    """The sum of the diagonal."""
    m = square(in_full(m), "trace")
    diagonal = [m[k, k] for k in range(shape_of(m)[0])]
    return functools.reduce(operator.add, diagonal)
