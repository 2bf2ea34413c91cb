"""Determinants and inverses: by cofactors for small matrices, and by elimination for the rest."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

from relalg.staging.tracing.indexing import choose
from relalg.typed.matrices import Mat, rows_of
from relalg.typed.scalars import Number, Real
from relalg.typed.tensors import need_floats
from relalg.typed.workspace import Matrix, Workspace

_N = TypeVar("_N", bound=int)
_S = TypeVar("_S", bound=Number)
_F = TypeVar("_F", bound=Real)
_Indices: TypeAlias = tuple[int, ...]
_Rows: TypeAlias = list[list[Any]]

_MOST_FOR_COFACTORS = 4  # their number doubles with each row
_MOST_UNROLLED = 6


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


def _integer_det(space: Workspace, m: Mat[Any, Any, Any]) -> Any:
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


def det(m: Mat[_N, _N, _S]) -> _S:
    """The determinant."""
    space = Workspace(m, "det", _MOST_UNROLLED)
    result: _S
    if space.n <= _MOST_FOR_COFACTORS:
        every = tuple(range(space.n))
        result = _minors(rows_of(m))(every, every)
    elif issubclass(space.scalar, Real):
        a = space.matrix(space.reader(m))
        odd = _eliminate(space, a, space.n)
        product = space.fold(operator.mul, space.scalar(1), (a[k, k] for k in space.every()))
        result = choose(odd, -product, product)
    else:
        result = _integer_det(space, m)
    return result


def inv(m: Mat[_N, _N, _F]) -> Mat[_N, _N, _F]:
    """The inverse. A zero determinant or pivot gives infinities or NaN."""
    space = Workspace(m, "inv", _MOST_UNROLLED)
    need_floats(m, "inv")
    if space.n <= _MOST_FOR_COFACTORS:
        return m.__assemble__(_by_cofactors(rows_of(m)))
    return m.__assemble__(_by_elimination(space, m).__parts__)


def _by_cofactors(a: _Rows) -> list[Any]:
    minor, every = _minors(a), tuple(range(len(a)))
    scale = 1 / minor(every, every)
    signed = scale, -scale
    without = [every[:k] + every[k + 1 :] for k in every]
    return [minor(without[j], without[i]) * signed[(i + j) % 2] for i in every for j in every]


def _by_elimination(space: Workspace, m: Mat[Any, Any, Any]) -> Mat[Any, Any, Any]:
    n, given = space.n, space.reader(m)
    a = space.matrix(lambda i, j: space.scalar(j == i + n), (n, 2 * n))
    for i in space.every():
        for j in space.every():
            a[i, j] = given(i, j)
    _eliminate(space, a, 2 * n)
    for k in space.range(n - 1, -1, -1):
        pivot = a[k, k]
        for j in space.range(n, 2 * n):
            a[k, j] /= pivot
        for i in space.range(0, k):
            factor = a[i, k]
            for j in space.range(n, 2 * n):
                a[i, j] -= factor * a[k, j]
    return space.result(Mat, lambda i, j: a[i, j + n])
