"""The exponential, the principal logarithm and the principal square root of a square matrix.

Near a multiple of the identity the last two are power series, which are fast and smooth. Further
out, a symmetric matrix goes through its eigenvalues, and any other through Denman and Beavers'
iteration for square roots. What has no real answer, or fails its check, is NaN in every entry.
"""

# Every overload takes an empty sum.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, overload

from relalg.staging.capture import builders
from relalg.staging.tracing.derivatives import stopped
from relalg.staging.tracing.indexing import choose
from relalg.staging.tracing.symbols import is_symbolic, node_of, typed
from relalg.typed.derivative_rules import differentiated_as
from relalg.typed.factors import eigh
from relalg.typed.linalg import ddot, inv, solve
from relalg.typed.maths import ceil, exp2, isfinite, log, log2, maximum, minimum, sqrt
from relalg.typed.matrices import Mat, square_size
from relalg.typed.packed import epsilon
from relalg.typed.scalars import Int32, Real
from relalg.typed.symmetric import MOST_UNROLLED, SymMat, in_full, upper_triangle
from relalg.typed.tensors import each, folded, need_floats, scalar_type
from relalg.typed.vector_algebra import trace
from relalg.typed.vectors import EmptySum
from relalg.typed.workspace import Index, Workspace

_N = TypeVar("_N", bound=int)
_F = TypeVar("_F", bound=Real)
_Mat: TypeAlias = Any
_State: TypeAlias = tuple[Any, ...]

_EXP_RADIUS = 0.5  # of the Frobenius norm, within which Taylor's series is used
_CAYLEY_RADIUS = 0.35  # likewise. An eigenvalue may then be half or twice the mean
_MOST_ROOTS, _MOST_STEPS = 64, 40  # safeguards: a few of each are usual
_MOST_RESIDUAL = 64  # roundings, for a square root to be believed


def _while(state: _State, test: Callable[..., Any], step: Callable[..., _State]) -> _State:
    """Steps a tuple while it passes a test. In a kernel this is a real loop."""
    if not is_symbolic(state):
        while test(*state):
            state = step(*state)
        return state
    carried = builders.BuilderVariable(state)
    with builders.loop_while(lambda: test(*carried.get())):
        carried.set(step(*carried.get()))
    return tuple(carried.get())


def _if(test: Any, compute: Callable[[], Any], otherwise: Any) -> Any:
    """Unlike `choose`, this computes its value only where it is needed."""
    if not is_symbolic(test):
        return compute() if test else otherwise
    result = builders.BuilderVariable(otherwise)
    with builders.when(test):
        result.set(compute())
    return result.get()


def _by_entry(entry: Callable[..., Any], *matrices: _Mat) -> _Mat:
    """The matrix of `entry(i, j, *readers)`."""
    space = Workspace(matrices[0], "a matrix function", MOST_UNROLLED, *matrices[1:])
    readers = [space.reader(m) for m in matrices]
    return space.result(Mat, lambda i, j: entry(i, j, *readers))


def _shifted(m: _Mat, shift: Any) -> _Mat:
    """`m + shift I`."""
    if is_symbolic(shift) and not is_symbolic(m):
        return m + type(m).identity() * shift
    return _by_entry(lambda i, j, a: choose(i == j, a(i, j) + shift, a(i, j)), m)


def _squared_norm(m: _Mat) -> Any:
    return ddot(m, m)


def _or_nan(is_right: Any, m: _Mat) -> _Mat:
    return m * choose(is_right, 1, scalar_type(m)(math.nan))


def _product(a: _Mat, b: _Mat, *, symmetric: bool) -> _Mat:
    return upper_triangle(a @ b).matrix() if symmetric else a @ b


def _series(x: _Mat, coefficient: Callable[[int], float], radius: float, symmetric: bool) -> _Mat:
    """A power series, to rounding within a radius, by Paterson and Stockmeyer's scheme."""
    noise = epsilon(scalar_type(x)) / 2
    count = next(k for k in itertools.count(1) if coefficient(k) * radius**k < noise)
    width = math.isqrt(count - 1) + 1
    powers = [x]
    while len(powers) < width:
        powers.append(_product(powers[-1], x, symmetric=symmetric))

    def block(first: int) -> _Mat:
        terms = (power * coefficient(first + k) for k, power in enumerate(powers[:-1], 1))
        return _shifted(functools.reduce(operator.add, terms), coefficient(first))

    *firsts, last = range(0, count, width)
    total = block(last)
    for first in reversed(firsts):
        total = _product(total, powers[-1], symmetric=symmetric) + block(first)
    return total


def _exponential(m: _Mat, symmetric: bool) -> _Mat:
    """Scaling and squaring. The power is held as `D + E`, where the diagonal of `D` has a 1 for
    each entry that has not decayed, so that neither `1 + tiny` nor `1 - nearly 1` is rounded."""
    square = _squared_norm(m)
    is_finite = isfinite(square)
    halvings = ceil(log2(maximum(choose(is_finite, square, 0) / _EXP_RADIUS**2, 1)) / 2)
    x = m * exp2(-halvings)
    series = _series(x, lambda k: 1 / math.factorial(k + 1), _EXP_RADIUS, symmetric)

    def squared(e: _Mat, d: _Mat, left: Any) -> _State:
        def decayed(i: Index, j: Index, e: Any, d: Any) -> Any:
            return choose((i == j) & (e(i, j) < -0.5), d(i, j), 0)

        moved = _by_entry(decayed, e, d)
        e, d = e + moved, d - moved
        cross = _by_entry(lambda i, j, e, d: (d(i, i) + d(j, j)) * e(i, j), e, d)
        return cross + _product(e, e, symmetric=symmetric), d, left - 1

    first = _product(x, series, symmetric=symmetric), type(m).identity(), halvings
    e, d, _ = _while(first, lambda _, __, left: left > 0, squared)
    return _or_nan(is_finite, e + d)


def _cayley(m: _Mat, symmetric: bool) -> _State:
    """`c`, `Z` with `m = c (I + Z) / (I - Z)`, and whether `Z` is small enough for a series."""
    mean = trace(m) / square_size(m, "")
    b = _shifted(m, -mean) * (1 / mean)
    z = _product(b, inv(_shifted(b, 2)), symmetric=symmetric)
    # The test of `b` rules out an inverse that has overflowed or cancelled.
    is_near = (mean > 0) & (_squared_norm(b) < 2) & (_squared_norm(z) < _CAYLEY_RADIUS**2)
    return mean, z, is_near


def _is_symmetric(m: _Mat) -> Any:
    return m == m.T


def _spectral(m: _Mat, function: Callable[[Any], Any]) -> _Mat:
    """`V diag(function(values)) V.T`, of a symmetric matrix."""
    values, vectors = eigh(m)
    mapped = function(values)
    scaled = _by_entry(lambda i, j, v: v(i, j) * mapped[j], vectors)
    return _or_nan(isfinite(mapped), _product(scaled, vectors.T, symmetric=True))


def _roots_of_eigenvalues(values: Any) -> Any:
    """Rounding may have made a zero negative."""
    least = -4 * len(values) * epsilon(scalar_type(values)) * values[-1]
    return each(lambda x: sqrt(choose((x < 0) & (x >= least), 0, x)), values)


def _iterated_root(m: _Mat, smooth: bool) -> _Mat:
    """Denman and Beavers' iteration, in which `y` tends to the root and `z` to its inverse.

    Derivatives converge later than the value, so with `smooth` it takes two more steps.
    """
    noise = epsilon(scalar_type(m))

    def size(a: _Mat) -> Any:
        largest = folded(maximum, abs, a)
        return typed(stopped(node_of(largest))) if smooth else largest

    def inverse(a: _Mat) -> _Mat:  # cofactors would square the condition number
        return solve(a, type(a).identity())

    def step(y: _Mat, z: _Mat, turns: Any, *errors: Any) -> _State:
        error = _squared_norm(_shifted(y @ z, -1))  # which this step squares
        yi, zi = inverse(y), inverse(z)
        scale = sqrt(sqrt(size(yi) / size(z) * (size(zi) / size(y))))
        ours, theirs = scale / 2, 0.5 / scale
        return y * ours + zi * theirs, z * ours + yi * theirs, turns + 1, *errors[1:], error

    half = sqrt(size(m))
    a = m / half / half
    first = a, type(m).identity(), Int32(0), *[scalar_type(m)(1)] * (3 if smooth else 1)
    y, _, _, error, *_ = _while(
        first, lambda _, __, turns, e, *later: (e > noise) & (turns < _MOST_STEPS), step
    )
    # A huge root solves a nearby matrix that may be nothing like this one, so the bound is capped.
    allowed = minimum(_MOST_RESIDUAL * noise * _squared_norm(y), math.sqrt(noise))
    return _or_nan((error <= noise) & (_squared_norm(y @ y - a) <= allowed * allowed), y * half)


def _square_root(m: _Mat, symmetric: bool, smooth: bool = False) -> _Mat:
    mean, z, is_near = _cayley(m, symmetric)
    square = _product(z, z, symmetric=symmetric)
    # sqrt((1 + z) / (1 - z)) = (1 + z) / sqrt(1 - z^2)
    series = _series(square, lambda k: math.comb(2 * k, k) / 4**k, _CAYLEY_RADIUS**2, symmetric)
    root = (series + _product(z, series, symmetric=symmetric)) * sqrt(mean)
    is_far, has_spectrum = True ^ is_near, symmetric or _is_symmetric(m)
    if smooth:
        return _if(is_far, lambda: _iterated_root(m, smooth), root)
    root = _if(is_far & has_spectrum, lambda: _spectral(m, _roots_of_eigenvalues), root)
    if symmetric:
        return root
    return _if(is_far & (True ^ has_spectrum), lambda: _iterated_root(m, smooth), root)


def _logarithm(m: _Mat, symmetric: bool, smooth: bool = False) -> _Mat:
    """Inverse scaling and squaring: log(m) = 2 log(sqrt(m)), until a series serves."""
    has_spectrum = not smooth and (symmetric or _is_symmetric(m))

    def goes_on(a: _Mat, weight: Any, *cayley: Any) -> Any:
        return (
            (True ^ (cayley[-1] | has_spectrum)) & isfinite(a[0, 0]) & (weight < 2.0**_MOST_ROOTS)
        )

    def rooted(a: _Mat, weight: Any, *_: Any) -> _State:
        root = _iterated_root(a, smooth)
        return root, weight * 2, *_cayley(root, symmetric)

    state = m, scalar_type(m)(1), *_cayley(m, symmetric)
    _, weight, mean, z, is_near = state if symmetric else _while(state, goes_on, rooted)
    square = _product(z, z, symmetric=symmetric)
    # log((1 + z) / (1 - z)) = 2 atanh(z)
    series = _series(square, lambda k: 1 / (2 * k + 1), _CAYLEY_RADIUS**2, symmetric)
    near = _shifted(_product(z, series, symmetric=symmetric) * 2, log(mean))
    if not symmetric:
        near = _or_nan(is_near, near * weight)
    return near if smooth else _if((True ^ is_near) & has_spectrum, lambda: _spectral(m, log), near)


def _with_rule(function: Callable[..., _Mat], m: _Mat, symmetric: bool) -> _Mat:
    """Derivatives avoid the eigenvalues, which may repeat, and which read only one triangle."""
    return differentiated_as(lambda m: function(m, False, smooth=True), m, function(m, symmetric))


def _apply(function: Callable[[_Mat, bool], _Mat], user: str, m: Any) -> Any:
    full = in_full(m)
    square_size(full, user)
    need_floats(full, user)
    if isinstance(m, SymMat):
        return m.__assemble__(upper_triangle(function(full, True)).__parts__)
    return m.__assemble__(function(full, False).__parts__)


@overload
def expm(m: Mat[_N, _N, _F] | EmptySum) -> Mat[_N, _N, _F]: ...
@overload
def expm(m: SymMat[_N, _F] | EmptySum) -> SymMat[_N, _F]: ...
def expm(m: Any) -> Any:
    """The matrix exponential."""
    return _apply(_exponential, "expm", m)


@overload
def logm(m: Mat[_N, _N, _F] | EmptySum) -> Mat[_N, _N, _F]: ...
@overload
def logm(m: SymMat[_N, _F] | EmptySum) -> SymMat[_N, _F]: ...
def logm(m: Any) -> Any:
    """The principal matrix logarithm. It is NaN if an eigenvalue is zero or negative."""
    return _apply(functools.partial(_with_rule, _logarithm), "logm", m)


@overload
def sqrtm(m: Mat[_N, _N, _F] | EmptySum) -> Mat[_N, _N, _F]: ...
@overload
def sqrtm(m: SymMat[_N, _F] | EmptySum) -> SymMat[_N, _F]: ...
def sqrtm(m: Any) -> Any:
    """The principal matrix square root. It is NaN if an eigenvalue is negative."""
    return _apply(functools.partial(_with_rule, _square_root), "sqrtm", m)
