"""Determinants and inverses: by cofactors for small matrices, and by elimination for the rest."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from relalg.staging.tracing.indexing import choose
from relalg.typed.matrices import Mat, square_rows
from relalg.typed.products import inner_product
from relalg.typed.scalars import Number, Real
from relalg.typed.tensors import need_floats

_N = TypeVar("_N", bound=int)
_S = TypeVar("_S", bound=Number)
_F = TypeVar("_F", bound=Real)
_Indices: TypeAlias = tuple[int, ...]
_Rows: TypeAlias = list[list[Any]]

_MOST_FOR_COFACTORS = 4  # their number doubles with each row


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


def _eliminate(a: _Rows) -> Any:
    """Make rows upper triangular in place, with partial pivoting. Return the swaps' parity.

    What lies below the diagonal is left stale.
    """
    odd: Any = False
    for k, top in enumerate(a):
        for row in a[k + 1 :]:
            swap = abs(row[k]) > abs(top[k])
            pair = tuple(top[k:]), tuple(row[k:])
            top[k:], row[k:] = choose(swap, pair[::-1], pair)
            odd = odd ^ swap
        pivot = choose(top[k] == 0, 1, top[k])  # a column of zeros needs no elimination
        for row in a[k + 1 :]:
            factor = row[k] / pivot
            row[k + 1 :] = [x - factor * y for x, y in zip(row[k + 1 :], top[k + 1 :], strict=True)]
    return odd


def _integer_det(a: _Rows) -> Any:
    """Bird's algorithm. It never divides, so it is exact whenever the result fits."""
    n, x = len(a), a
    for _ in range(n - 1):
        upper = [[-sum(x[k][k] for k in range(i + 1, n)), *x[i][i + 1 :]] for i in range(n)]
        x = [
            [inner_product(upper[i], (row[j] for row in a[i:])) for j in range(n)] for i in range(n)
        ]
    return x[0][0] if n % 2 else -x[0][0]


def det(m: Mat[_N, _N, _S]) -> _S:
    """The determinant."""
    a = square_rows(m, "det")
    every = tuple(range(len(a)))
    result: _S
    if len(a) <= _MOST_FOR_COFACTORS:
        result = _minors(a)(every, every)
    elif isinstance(a[0][0], Real):
        odd = _eliminate(a)
        product = math.prod(a[k][k] for k in every)
        result = choose(odd, -product, product)
    else:
        result = _integer_det(a)
    return result


def inv(m: Mat[_N, _N, _F]) -> Mat[_N, _N, _F]:
    """The inverse. A zero determinant or pivot gives infinities or NaN."""
    a = square_rows(m, "inv")
    need_floats(m, "inv")
    method = _by_cofactors if len(a) <= _MOST_FOR_COFACTORS else _by_elimination
    return m.__assemble__(method(a))


def _by_cofactors(a: _Rows) -> list[Any]:
    minor, every = _minors(a), tuple(range(len(a)))
    scale = 1 / minor(every, every)
    signed = scale, -scale
    without = [every[:k] + every[k + 1 :] for k in every]
    return [minor(without[j], without[i]) * signed[(i + j) % 2] for i in every for j in every]


def _by_elimination(a: _Rows) -> list[Any]:
    n, scalar = len(a), type(a[0][0])
    for i, row in enumerate(a):
        row.extend(scalar(i == j) for j in range(n))
    _eliminate(a)
    for k in reversed(range(n)):
        solved = a[k][n:] = [x / a[k][k] for x in a[k][n:]]
        for row in a[:k]:
            row[n:] = [x - row[k] * y for x, y in zip(row[n:], solved, strict=True)]
    return [x for row in a for x in row[n:]]
