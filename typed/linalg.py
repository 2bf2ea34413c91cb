"""Linear algebra on one matrix: its diagonal, norm, determinant and inverse, and solving by it."""

# Every overload takes an empty sum.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar, overload

from relalg.staging import ir
from relalg.staging.capture import builders
from relalg.staging.errors import StagingError
from relalg.staging.tracing import arrays
from relalg.staging.tracing.indexing import choose
from relalg.staging.tracing.symbols import describe, node_of
from relalg.staging.tracing.trace import op
from relalg.typed.derivative_rules import differentiated_as
from relalg.typed.matrices import Mat, rows_of, square
from relalg.typed.scalars import Number, Real
from relalg.typed.symmetric import SymMat, in_full, upper_triangle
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
from relalg.typed.vector_algebra import root_of_squares
from relalg.typed.vectors import EmptySum, Vec
from relalg.typed.workspace import Matrix, Workspace

_N = TypeVar("_N", bound=int)
_M = TypeVar("_M", bound=int)
_S = TypeVar("_S", bound=Number)
_F = TypeVar("_F", bound=Real)
_Square: TypeAlias = Mat[_N, _N, _F] | SymMat[_N, _F] | EmptySum
_Indices: TypeAlias = tuple[int, ...]
_Rows: TypeAlias = list[list[Any]]

_MOST_FOR_COFACTORS = 4  # their number doubles with each row
_MOST_UNROLLED = 6


@overload
def diag(x: Vec[_N, _S] | EmptySum) -> Mat[_N, _N, _S]: ...
@overload
def diag(x: Mat[_N, _N, _S] | EmptySum) -> Vec[_N, _S]: ...
@overload
def diag(x: SymMat[_N, _F]) -> Vec[_N, _F]: ...
def diag(x: Any) -> Any:
    """The matrix with a vector on its diagonal, or the diagonal of a square matrix."""
    x = in_full(x)
    if isinstance(x, Vec):
        return _diagonal_matrix(x)
    if not isinstance(x, Mat) or len(set(shape_of(x))) > 1:
        raise StagingError(f"diag needs a vector or a square matrix, not {describe(x)}")
    n = shape_of(x)[0]
    if not is_looped(n * n, x):
        return build(Vec, [n], (x[k, k] for k in range(n)))
    array = array_of(x)
    return from_array(Vec, arrays.tabulate((n,), lambda k: arrays.part_of(array, [*k, *k])))


def _diagonal_matrix(v: Vec[Any, Any]) -> Mat[Any, Any, Any]:
    n, zero = len(v), scalar_type(v)(0)
    if not is_looped(n * n, v):
        return build(Mat, (n, n), (v[i] if i == j else zero for i in range(n) for j in range(n)))
    array = array_of(v)

    def entry(ij: arrays.Indices) -> ir.Value:
        return op("select", op("eq", *ij), arrays.part_of(array, ij[:1]), node_of(zero))

    return from_array(Mat, arrays.tabulate((n, n), entry))


@overload
def ddot(a: Mat[_N, _M, _S] | EmptySum, b: Mat[_N, _M, _S] | EmptySum) -> _S: ...
@overload
def ddot(a: _Square[_N, _F], b: _Square[_N, _F]) -> _F: ...
def ddot(a: Any, b: Any) -> Any:
    """The Frobenius product `a : b`, which is the sum of the products of the entries."""
    a, b = in_full(a), in_full(b)
    if not isinstance(a, Mat) or not isinstance(b, Mat):
        raise StagingError(f"ddot needs matrices, not {describe(a)} and {describe(b)}")
    return folded(operator.add, lambda x: x, each(operator.mul, a, b))


def norm(x: Mat[_N, _M, _F] | SymMat[_N, _F] | Vec[_N, _F] | EmptySum) -> _F:
    """The Frobenius norm of a matrix, or the length of a vector."""
    x = in_full(x)
    if not isinstance(x, Tensor):
        raise StagingError(f"norm needs a matrix or a vector, not {describe(x)}")
    need_floats(x, "norm")
    size: _F = root_of_squares(x)
    return size


def _minors(a: _Rows) -> Callable[[_Indices, _Indices], Any]:
    """A cached function that gives minors.

    `det` and `inv` expand alike, so a kernel that calls both computes each minor once.
    """

    @functools.cache
    def minor(rows: _Indices, columns: _Indices) -> Any:
        total: Any = 1
        for k, column in enumerate(columns):
            term = a[rows[0]][column] * minor(rows[1:], columns[:k] + columns[k + 1 :])
            total = term if k == 0 else total - term if k % 2 else total + term
        return total

    return minor


def _eliminate(space: Workspace, a: Matrix, width: int) -> Any:
    """Make rows upper triangular in place, with partial pivoting. Return the swaps' parity.

    What lies below the diagonal is left stale.
    """

    def swaps() -> Iterator[Any]:
        for k in space.every():
            for i in space.range(k + 1, space.n):
                swap = abs(a[i, k]) > abs(a[k, k])
                for j in space.range(k, width):
                    pair = a[k, j], a[i, j]
                    a[k, j], a[i, j] = choose(swap, pair[::-1], pair)
                yield swap
            pivot = choose(a[k, k] == 0, 1, a[k, k])  # a column of zeros needs no elimination
            for i in space.range(k + 1, space.n):
                factor = a[i, k] / pivot
                for j in space.range(k + 1, width):
                    a[i, j] -= factor * a[k, j]

    return space.fold(operator.xor, False, swaps())


def _eliminated_det(space: Workspace, m: Mat[Any, Any, Any]) -> Any:
    a = space.matrix(space.reader(m))
    odd = _eliminate(space, a, space.n)
    product = space.fold(operator.mul, space.scalar(1), (a[k, k] for k in space.every()))
    return choose(odd, -product, product)


def _smooth_det(m: Mat[Any, Any, Any]) -> Any:
    """Elimination skips a column of zeros, and so would lose the derivatives by its entries."""
    space = Workspace(m, "det", _MOST_FOR_COFACTORS)
    result = builders.BuilderVariable(_eliminated_det(space, m))
    with builders.when(result.get() == 0):
        result.set(_division_free_det(space, m))
    return result.get()


def _division_free_det(space: Workspace, m: Mat[Any, Any, Any]) -> Any:
    """Bird's algorithm. It never divides, so it is exact whenever the result fits."""
    n, a = space.n, space.reader(m)
    x = space.matrix(a)

    def total(terms: Iterator[Any]) -> Any:
        return space.fold(operator.add, space.scalar(0), terms)

    for _ in space.range(1, n):
        for i in space.every():  # a row needs only itself and the diagonal below it
            row = space.matrix(lambda k: x[i, k], [n])  # noqa: B023
            row[i] = -total(x[k, k] for k in space.range(i + 1, n))
            for j in space.every():
                x[i, j] = total(row[k] * a(k, j) for k in space.range(i, n))
    return x[0, 0] if n % 2 else -x[0, 0]


@overload
def det(m: Mat[_N, _N, _S] | EmptySum) -> _S: ...
@overload
def det(m: SymMat[_N, _F] | EmptySum) -> _F: ...
def det(m: Any) -> Any:
    """The determinant."""
    m = square(in_full(m), "det")
    space = Workspace(m, "det", _MOST_UNROLLED)
    if space.n <= _MOST_FOR_COFACTORS:
        every = tuple(range(space.n))
        result = _minors(rows_of(m))(every, every)
    elif issubclass(space.scalar, Real):
        result = differentiated_as(_smooth_det, m, _eliminated_det(space, m))
    else:
        result = _division_free_det(space, m)
    return result


@overload
def inv(m: Mat[_N, _N, _F] | EmptySum) -> Mat[_N, _N, _F]: ...
@overload
def inv(m: SymMat[_N, _F] | EmptySum) -> SymMat[_N, _F]: ...
def inv(m: Any) -> Any:
    """The inverse. A zero determinant or pivot gives infinities or NaN."""
    if isinstance(m, SymMat):
        return upper_triangle(inv(m.matrix()))
    m = square(m, "inv")
    space = Workspace(m, "inv", _MOST_UNROLLED)
    need_floats(m, "inv")
    if space.n <= _MOST_FOR_COFACTORS:
        return m.__assemble__(_by_cofactors(rows_of(m)))
    x = _solved(space, m, lambda i, j: space.scalar(i == j), space.n)
    return m.__assemble__(space.result(Mat, x).__parts__)


@overload
def solve(m: _Square[_N, _F], b: Vec[_N, _F] | EmptySum) -> Vec[_N, _F]: ...
@overload
def solve(m: _Square[_N, _F], b: Mat[_N, _M, _F] | EmptySum) -> Mat[_N, _M, _F]: ...
def solve(m: Any, b: Any) -> Any:
    """The `x` with `m @ x = b`, by elimination. A zero pivot gives infinities or NaN."""
    m = square(in_full(m), "solve")
    need_floats(m, "solve")
    if not isinstance(b, Vec | Mat) or shape_of(b)[0] != shape_of(m)[0]:
        raise StagingError(
            f"solve with a {describe(m)} needs a vector of {shape_of(m)[0]}, or a matrix with as "
            f"many rows, not {describe(b)}"
        )
    if scalar_type(b) is not scalar_type(m):
        raise StagingError(f"{describe(m)} and {describe(b)} do not mix. Use astype")
    space = Workspace(m, "solve", _MOST_UNROLLED, b)
    given = space.reader(b)
    if isinstance(b, Mat):
        return space.shaped(Mat, _solved(space, m, given, shape_of(b)[1]), shape_of(b))
    x = _solved(space, m, lambda i, _: given(i), 1)
    return space.result(Vec, lambda i: x(i, 0), axes=1)


def _by_cofactors(a: _Rows) -> list[Any]:
    minor, every = _minors(a), tuple(range(len(a)))
    scale = 1 / minor(every, every)
    signed = scale, -scale
    without = [every[:k] + every[k + 1 :] for k in every]
    return [minor(without[j], without[i]) * signed[(i + j) % 2] for i in every for j in every]


def _solved(
    space: Workspace, m: Mat[Any, Any, Any], right: Callable[..., Any], columns: int
) -> Callable[..., Any]:
    """The entries of the solution, for a right side with so many columns."""
    n, given, width = space.n, space.reader(m), space.n + columns
    a = space.matrix(lambda i, j: space.scalar(0), (n, width))
    for i in space.every():
        for j in space.every():
            a[i, j] = given(i, j)
        for j in space.range(0, columns):
            a[i, j + n] = right(i, j)
    _eliminate(space, a, width)
    for k in space.range(n - 1, -1, -1):
        pivot = a[k, k]
        for j in space.range(n, width):
            a[k, j] /= pivot
        for i in space.range(0, k):
            factor = a[i, k]
            for j in space.range(n, width):
                a[i, j] -= factor * a[k, j]
    return lambda i, j: a[i, j + n]
