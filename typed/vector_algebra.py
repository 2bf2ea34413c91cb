"""The products and the length of vectors, and the trace of a matrix."""

# Every overload takes an empty sum.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import Any, Literal, TypeVar, overload

from relalg.staging import ir
from relalg.staging.derivatives.rules import length_rule
from relalg.staging.errors import StagingError
from relalg.staging.tracing import arrays
from relalg.staging.tracing.derivatives import with_rule
from relalg.staging.tracing.promotion import need_operand
from relalg.staging.tracing.symbols import describe, node_of, typed
from relalg.staging.tracing.trace import op
from relalg.typed.maths import sqrt
from relalg.typed.matrices import Mat, square
from relalg.typed.scalars import Number, Real
from relalg.typed.symmetric import SymMat, in_full
from relalg.typed.tensors import (
    Tensor,
    array_of,
    build,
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
    size: _F = root_of_squares(a)
    return size


def root_of_squares(a: Tensor) -> Any:
    total = folded(operator.add, lambda x: x * x, a)
    if not is_looped(len(a.__parts__), a):  # derivatives recognise an unrolled sum of squares
        return sqrt(total)
    return typed(with_rule(length_rule, [node_of(total)], [node_of(sqrt(total))])[0])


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
