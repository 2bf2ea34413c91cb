"""`svd`, `polar` and `eigh`, by Jacobi's rotations.

Rotations are applied on both sides until the matrix is diagonal. The factors are products of
rotations, so they are orthogonal whatever the rank, and no entry is ever squared.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from relalg.staging.capture import builders
from relalg.staging.tracing.indexing import choose
from relalg.staging.tracing.symbols import is_symbolic
from relalg.typed.maths import copysign, maximum, sqrt
from relalg.typed.matrices import Mat, square_rows
from relalg.typed.products import inner_product
from relalg.typed.scalars import SCALARS, Int32, Real
from relalg.typed.tensors import build, need_floats
from relalg.typed.vectors import Vec

_N = TypeVar("_N", bound=int)
_F = TypeVar("_F", bound=Real)
_Rows: TypeAlias = list[list[Any]]
_Turn: TypeAlias = tuple[Any, Any]  # a cosine and a sine
_Order: TypeAlias = Callable[[Any, Any], Any]  # whether one value goes before another

_MOST_SWEEPS = 100  # a safeguard: 3 x 3 takes about four, and 6 x 6 up to twenty
_FAR = 2.0**60  # a power of two, so that scaling by it is exact


def _turn_rows(a: _Rows, p: int, q: int, turn: _Turn) -> None:
    c, s = turn
    pairs = list(zip(a[p], a[q], strict=True))
    a[p], a[q] = [c * x - s * y for x, y in pairs], [s * x + c * y for x, y in pairs]


def _diagonalising(x: Any, y: Any, z: Any) -> tuple[_Turn, Any, Any]:
    """The lesser rotation that makes [[x, y], [y, z]] diagonal, and that diagonal."""
    ratio = (z - x) / (y + y)
    tangent = choose(y == 0, 0, 1 / (ratio + copysign(sqrt(1 + ratio * ratio), ratio)))
    cosine = 1 / sqrt(1 + tangent * tangent)
    return (cosine, tangent * cosine), x - tangent * y, z + tangent * y


def _symmetrising(trace: Any, skew: Any) -> _Turn:
    """The rotation of rows that makes a 2 x 2 matrix symmetric."""
    size = copysign(maximum(abs(trace), abs(skew)), trace)
    x, y = choose(size == 0, (1, 0), (trace / size, skew / size))
    scale = 1 / sqrt(x * x + y * y)
    return x * scale, y * scale


def _set_diagonal(a: _Rows, p: int, q: int, first: Any, second: Any) -> None:
    """Write a block that is diagonal by construction, so that no rounding error is left in it."""
    a[p][p], a[q][q] = first, second
    a[p][q] = a[q][p] = type(first)(0)


def _symmetric_step(p: int, q: int, a: _Rows, vh: _Rows) -> None:
    turn, first, second = _diagonalising(a[p][p], a[p][q], a[q][q])
    _turn_rows(a, p, q, turn)
    _turn_rows(vh, p, q, turn)
    for k, row in enumerate(a):
        row[p], row[q] = a[p][k], a[q][k]
    _set_diagonal(a, p, q, first, second)


def _general_step(p: int, q: int, a: _Rows, uh: _Rows, vh: _Rows) -> None:
    block = [[a[p][p], a[p][q]], [a[q][p], a[q][q]]]
    c, s = _symmetrising(a[p][p] + a[q][q], a[p][q] - a[q][p])
    _turn_rows(block, 0, 1, (c, s))
    right, first, second = _diagonalising(block[0][0], block[0][1], block[1][1])
    left = right[0] * c - right[1] * s, right[1] * c + right[0] * s
    _turn_rows(a, p, q, left)
    _turn_rows(uh, p, q, left)
    columns = _transposed(a)
    _turn_rows(columns, p, q, right)
    _turn_rows(vh, p, q, right)
    a[:] = _transposed(columns)
    _set_diagonal(a, p, q, first, second)


def _transposed(a: Iterable[Iterable[Any]]) -> _Rows:
    return [list(column) for column in zip(*a, strict=True)]


def _is_unconverged(a: _Rows) -> Any:
    noise = 4 * float(np.finfo(SCALARS[type(a[0][0])].dtype).eps)  # less is not worth a sweep
    tests = (
        abs(a[p][q]) + abs(a[q][p]) > noise * maximum(abs(a[p][p]), abs(a[q][q]))
        for p, q in itertools.combinations(range(len(a)), 2)
    )
    return functools.reduce(operator.or_, tests)


def _sorted(state: list[_Rows], before: _Order) -> list[_Rows]:
    """The same problem, with its diagonal in order."""
    diagonal = [row[k] for k, row in enumerate(state[0])]
    _, rows, *sides = _in_order(diagonal, *state, before=before)
    _, columns = _in_order(diagonal, _transposed(rows), before=before)
    return [_transposed(columns), *sides]


def _converge(step: Callable[..., None], before: _Order, state: list[_Rows]) -> list[_Rows]:
    """Sweep until `state[0]` is diagonal. In a kernel this is a real loop, for compact code."""

    def swept(start: Any) -> list[_Rows]:
        if len(start[0]) > 3:  # repeated values slow convergence down, unless they are neighbours
            start = _sorted(start, before)
        after = [[list(row) for row in matrix] for matrix in start]
        for p, q in itertools.combinations(range(len(after[0])), 2):
            step(p, q, *after)
        return after

    if len(state[0]) <= 2:
        return swept(state)
    if not is_symbolic(state):
        for _ in range(_MOST_SWEEPS):
            if _is_unconverged(state[0]):
                state = swept(state)
        return state
    carried, sweeps = builders.BuilderVariable(_frozen(state)), builders.BuilderVariable(Int32(0))
    with builders.loop_while(
        lambda: _is_unconverged(carried.get()[0]) & (sweeps.get() < _MOST_SWEEPS)
    ):
        carried.set(_frozen(swept(carried.get())))
        sweeps.set(sweeps.get() + 1)
    return [[list(row) for row in matrix] for matrix in carried.get()]


def _frozen(state: list[_Rows]) -> tuple[Any, ...]:
    return tuple(tuple(map(tuple, matrix)) for matrix in state)


def _diagonalise(a: _Rows, step: Callable[..., None], sides: int, before: _Order) -> list[Any]:
    """The diagonal that `step` leads to, in order, then each side, with its vectors as rows."""
    n, scalar = len(a), type(a[0][0])
    size = functools.reduce(maximum, (abs(x) for row in a for x in row))
    scale = choose(size > _FAR, 1 / _FAR, choose(size < 1 / _FAR, _FAR, scalar(1)))
    zero = size * 0  # NaN unless the input is finite, and then so is every result
    scale += zero
    identity = [[zero + 1 if i == j else zero for j in range(n)] for i in range(n)]
    start = [[[x * scale for x in row] for row in a], *[identity] * sides]
    a, *rotations = _converge(step, before, start)
    return _in_order([a[k][k] / scale for k in range(n)], *rotations, before=before)


def _in_order(values: list[Any], *sides: _Rows, before: _Order) -> list[Any]:
    """Sort the values, taking each side's rows along."""
    items = list(zip(values, *(map(tuple, side) for side in sides), strict=True))
    for end in reversed(range(len(items))):
        for k in range(end):
            pair = items[k], items[k + 1]
            items[k : k + 2] = choose(before(pair[1][0], pair[0][0]), pair[::-1], pair)
    return _transposed(items)


def _signed_svd(m: Mat[Any, Any, Any], user: str) -> list[Any]:
    """Values of either sign, largest first, and the two sides, which have one handedness."""
    a = square_rows(m, user)
    need_floats(m, user)
    return _diagonalise(a, _general_step, 2, lambda x, y: abs(x) > abs(y))


def _signed(rows: _Rows, signs: Iterable[Any]) -> _Rows:
    return [[sign * x for x in row] for sign, row in zip(signs, rows, strict=True)]


def _like(m: Mat[_N, _N, _F], rows: _Rows) -> Mat[_N, _N, _F]:
    return m.__assemble__([x for row in rows for x in row])


def svd(m: Mat[_N, _N, _F]) -> tuple[Mat[_N, _N, _F], Vec[_N, _F], Mat[_N, _N, _F]]:
    """`U, s, Vh` with `m = U diag(s) Vh`. As in NumPy, `s` descends and is not negative."""
    values, uh, vh = _signed_svd(m, "svd")
    uh = _signed(uh, (copysign(1.0, value) for value in values))
    return _like(m, _transposed(uh)), build(Vec, (len(values),), map(abs, values)), _like(m, vh)


def polar(m: Mat[_N, _N, _F]) -> tuple[Mat[_N, _N, _F], Mat[_N, _N, _F]]:
    """`R, S` with `m = R @ S`, where `R` is the rotation nearest to `m` and `S` is symmetric.

    `R` never reflects. Where `det(m) < 0`, the eigenvalue of `S` that is least in size is negative.
    """
    values, uh, vh = _signed_svd(m, "polar")
    signs = [copysign(1.0, value) for value in values[:-1]]
    signs.append(functools.reduce(operator.mul, signs, 1))
    u, v = _transposed(_signed(uh, signs)), _transposed(vh)
    stretched = _transposed(_signed(vh, map(operator.mul, signs, values)))
    every = range(len(values))
    rotation = [[inner_product(u[i], v[j]) for j in every] for i in every]
    stretch = [[inner_product(stretched[min(i, j)], v[max(i, j)]) for j in every] for i in every]
    return _like(m, rotation), _like(m, stretch)


def eigh(m: Mat[_N, _N, _F]) -> tuple[Vec[_N, _F], Mat[_N, _N, _F]]:
    """A symmetric matrix's eigenvalues, ascending, and its eigenvectors, as columns.

    As in NumPy, only the lower triangle is read.
    """
    a = square_rows(m, "eigh")
    need_floats(m, "eigh")
    every = range(len(a))
    a = [[a[max(i, j)][min(i, j)] for j in every] for i in every]
    values, vh = _diagonalise(a, _symmetric_step, 1, operator.lt)
    return build(Vec, (len(a),), values), _like(m, _transposed(vh))
