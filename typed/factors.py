"""`svd`, `polar` and `eigh`, by Jacobi's rotations.

Rotations are applied on both sides until the matrix is diagonal. The factors are products of
rotations, so they are orthogonal whatever the rank, and no entry is ever squared.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from relalg.staging.tracing.indexing import choose
from relalg.typed.derivative_rules import ruled
from relalg.typed.factor_rules import polar_change, spectrum
from relalg.typed.maths import copysign, maximum, minimum, sqrt
from relalg.typed.matrices import Mat, square
from relalg.typed.scalars import SCALARS, Real
from relalg.typed.symmetric import SymMat, in_full
from relalg.typed.tensors import need_floats
from relalg.typed.vectors import EmptySum, Vec
from relalg.typed.workspace import Index, Matrix, Workspace

_N = TypeVar("_N", bound=int)
_F = TypeVar("_F", bound=Real)
_Turn: TypeAlias = tuple[Any, Any]  # a cosine and a sine
_Order: TypeAlias = Callable[[Any, Any], Any]  # whether one value goes before another

_MOST_SWEEPS = 100  # a safeguard: 3 x 3 takes about four, and 6 x 6 up to twenty
_MOST_UNROLLED = 4
_FAR = 2.0**60  # a power of two, so that scaling by it is exact


def _turned(x: Any, y: Any, turn: _Turn) -> tuple[Any, Any]:
    c, s = turn
    return c * x - s * y, s * x + c * y


def _turn_rows(space: Workspace, a: Matrix, p: Index, q: Index, turn: _Turn) -> None:
    for j in space.every():
        a[p, j], a[q, j] = _turned(a[p, j], a[q, j], turn)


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


def _set_diagonal(a: Matrix, p: Index, q: Index, first: Any, second: Any) -> None:
    """Write a block that is diagonal by construction, so that no rounding error is left in it."""
    a[p, p], a[q, q] = first, second
    a[p, q] = a[q, p] = type(first)(0)


def _symmetric_step(space: Workspace, p: Index, q: Index, a: Matrix, vh: Matrix) -> None:
    turn, first, second = _diagonalising(a[p, p], a[p, q], a[q, q])
    _turn_rows(space, a, p, q, turn)
    _turn_rows(space, vh, p, q, turn)
    for k in space.every():
        a[k, p], a[k, q] = a[p, k], a[q, k]
    _set_diagonal(a, p, q, first, second)


def _general_step(space: Workspace, p: Index, q: Index, a: Matrix, uh: Matrix, vh: Matrix) -> None:
    c, s = _symmetrising(a[p, p] + a[q, q], a[p, q] - a[q, p])
    x, _ = _turned(a[p, p], a[q, p], (c, s))
    right, first, second = _diagonalising(x, *_turned(a[p, q], a[q, q], (c, s)))
    left = right[0] * c - right[1] * s, right[1] * c + right[0] * s
    for matrix, turn in (a, left), (uh, left), (a.T, right), (vh, right):
        _turn_rows(space, matrix, p, q, turn)
    _set_diagonal(a, p, q, first, second)


def _is_unconverged(space: Workspace, a: Matrix) -> Any:
    noise = 4 * float(np.finfo(SCALARS[space.scalar].dtype).eps)  # less is not worth a sweep
    tests = (
        abs(a[p, q]) + abs(a[q, p]) > noise * maximum(abs(a[p, p]), abs(a[q, q]))
        for p in space.every()
        for q in space.range(p + 1, space.n)
    )
    return space.fold(operator.or_, False, tests)


def _sort(space: Workspace, values: Matrix, before: _Order, *sides: Matrix) -> None:
    """Sort the values, taking each side's rows along."""
    for end in space.range(space.n - 1, 0, -1):
        for k in space.range(0, end):
            pair = values[k], values[k + 1]
            swap = before(pair[1], pair[0])
            values[k], values[k + 1] = choose(swap, pair[::-1], pair)
            for side in sides:
                for j in space.every():
                    pair = side[k, j], side[k + 1, j]
                    side[k, j], side[k + 1, j] = choose(swap, pair[::-1], pair)


def _diagonalise(
    space: Workspace,
    entry: Callable[..., Any],
    step: Callable[..., None],
    sides: int,
    before: _Order,
) -> list[Matrix]:
    """The diagonal that `step` leads to, in order, then each side, with its vectors as rows."""
    n, scalar = space.n, space.scalar
    sizes = (abs(entry(i, j)) for i in space.every() for j in space.every())
    size = space.fold(maximum, scalar(0), sizes)
    scale = choose(size > _FAR, 1 / _FAR, choose(size < 1 / _FAR, _FAR, scalar(1)))
    zero = size * 0  # NaN unless the input is finite, and then so is every result
    scale += zero
    a, one = space.matrix(lambda i, j: entry(i, j) * scale), zero + 1
    rotations = [space.matrix(lambda i, j: choose(i == j, one, zero)) for _ in range(sides)]

    def sweep() -> None:
        if n > 3:  # repeated values slow convergence down, unless they are neighbours
            _sort(space, space.matrix(lambda k: a[k, k], [n]), before, a, a.T, *rotations)
        for p in space.every():
            for q in space.range(p + 1, n):
                step(space, p, q, a, *rotations)

    if n <= 2:
        sweep()
    else:
        test = functools.partial(_is_unconverged, space, a)
        space.repeat(sweep, test, _MOST_SWEEPS, a, *rotations)
    values = space.matrix(lambda k: a[k, k] / scale, [n])
    _sort(space, values, before, *rotations)
    return [values, *rotations]


def _workspace(m: Mat[Any, Any, Any], user: str) -> Workspace:
    space = Workspace(m, user, _MOST_UNROLLED)
    need_floats(m, user)
    return space


def _signed_svd(space: Workspace, m: Mat[Any, Any, Any]) -> list[Matrix]:
    """Values of either sign, largest first, and the two sides, which have one handedness."""
    return _diagonalise(space, space.reader(m), _general_step, 2, lambda x, y: abs(x) > abs(y))


def _like(space: Workspace, m: Mat[_N, _N, _F], entry: Callable[..., Any]) -> Mat[_N, _N, _F]:
    return m.__assemble__(space.result(Mat, entry).__parts__)


def svd(m: Mat[_N, _N, _F] | EmptySum) -> tuple[Mat[_N, _N, _F], Vec[_N, _F], Mat[_N, _N, _F]]:
    """`U, s, Vh` with `m = U diag(s) Vh`. As in NumPy, `s` descends and is not negative."""
    m = square(m, "svd")
    space = _workspace(m, "svd")
    values, uh, vh = _signed_svd(space, m)
    u = _like(space, m, lambda i, j: copysign(1.0, values[j]) * uh[j, i])
    s = space.result(Vec, lambda k: abs(values[k]), axes=1)
    s, u, right = spectrum(m, s, u, _like(space, m, lambda i, j: vh[i, j]))
    return u, s, right


def polar(m: Mat[_N, _N, _F] | EmptySum) -> tuple[Mat[_N, _N, _F], Mat[_N, _N, _F]]:
    """`R, S` with `m = R @ S`, where `R` is the rotation nearest to `m` and `S` is symmetric.

    `R` never reflects. Where `det(m) < 0`, the eigenvalue of `S` that is least in size is negative.
    """
    m = square(m, "polar")
    space = _workspace(m, "polar")
    (values, uh, vh), last = _signed_svd(space, m), space.n - 1
    signs = space.matrix(lambda k: copysign(1.0, values[k]), [space.n])
    others = (signs[k] for k in space.range(0, last))
    signs[last] = space.fold(operator.mul, space.scalar(1), others)
    u = space.matrix(lambda i, k: signs[k] * uh[k, i])
    stretched = space.matrix(lambda i, k: signs[k] * values[k] * vh[k, i])

    def product(a: Matrix, i: Index, j: Index) -> Any:
        terms = (a[i, k] * vh[k, j] for k in space.every())
        return space.fold(operator.add, space.scalar(-0.0), terms)

    rotation = _like(space, m, functools.partial(product, u))
    stretch = _like(space, m, lambda i, j: product(stretched, minimum(i, j), maximum(i, j)))
    rotation, stretch = ruled(functools.partial(polar_change, eigh), m, rotation, stretch)
    return rotation, stretch


def eigh(m: Mat[_N, _N, _F] | SymMat[_N, _F] | EmptySum) -> tuple[Vec[_N, _F], Mat[_N, _N, _F]]:
    """A symmetric matrix's eigenvalues, ascending, and its eigenvectors, as columns.

    As in NumPy, only the lower triangle is read.
    """
    a = in_full(m)
    space = _workspace(a, "eigh")
    entry = space.reader(a)
    values, vh = _diagonalise(
        space, lambda i, j: entry(maximum(i, j), minimum(i, j)), _symmetric_step, 1, operator.lt
    )
    w = space.result(Vec, lambda k: values[k], axes=1)
    w, q = spectrum(a, w, _like(space, a, lambda i, j: vh[j, i]))
    return w, q
