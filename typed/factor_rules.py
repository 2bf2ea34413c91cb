"""The derivatives of `svd`, `eigh` and `polar`.

The first two leave out the turning of the vectors of repeated values. They offer the probes with
which `staging/derivatives/repeated_values.py` adds its limit.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from relalg.staging.ir.markers import Rule
from relalg.staging.tracing.indexing import choose
from relalg.staging.tracing.symbols import is_symbolic
from relalg.typed.derivative_rules import MatrixRule, ruled
from relalg.typed.linalg import diag, inv
from relalg.typed.maths import maximum
from relalg.typed.packed import epsilon
from relalg.typed.tensors import each, folded, scalar_type, shape_of
from relalg.typed.vector_algebra import outer, trace

_SLACK = 8  # how far an error may pass its first-order bound


def _constant(like: Any, entry: Callable[[int, int], float]) -> Any:
    every = range(shape_of(like)[0])
    return like.__assemble__([scalar_type(like)(entry(i, j)) for i in every for j in every])


def _across(values: Any) -> Any:
    """The matrix with these values in each row."""
    return outer(type(values)(1), values)


class _Spectrum:
    """`u diag(values) vh`, as one marker holds it. For `eigh`, the marker has no `vh`.

    It also has `angles`, which are 0, and `one`, which has no derivative where values repeat.
    """

    def __init__(self, one: Any, angles: Any, values: Any, u: Any, vh: Any = None) -> None:
        self.one, self.angles, self.values, self.u = one, angles, values, u
        self.is_symmetric, self.vh = vh is None, u.T if vh is None else vh
        self.zero, self.off_diagonal = type(u)(0), _constant(u, operator.ne)
        self.size, self.noise = folded(maximum, abs, values), epsilon(scalar_type(u))
        # Within these, the rounding of a difference quotient is worse than taking its limit.
        widths = _across(abs(values) * self.noise**0.5 + self.size * self.noise**0.75)
        row = _across(values)
        self.gaps, self.sums = row - row.T, row + row.T
        self.close = each(
            lambda g, w: choose(abs(g) <= w, type(one)(1), 0), self.gaps, widths + widths.T
        )
        self.rates = type(values)(*(k - (len(values) - 1) / 2 for k in range(len(values))))

    def tangents(
        self, values: Any = None, left: Any = None, right: Any = None, angles: Any = None
    ) -> list[Any]:
        """For changes of the values and the angles, and turns of both sides."""
        du = self.zero if left is None else self.u @ left
        dvh = self.zero if right is None else -(right @ self.vh)
        values = type(self.values)(0) if values is None else values
        found = [type(self.one)(0), self.zero if angles is None else angles, values, du, dvh]
        return found[:-1] if self.is_symmetric else found

    def among_close(self, turn: Any) -> Any:
        return each(lambda close, x: choose(close > 0, x, 0), self.close, turn)


def _change(m: Any, dm: Any, *parts: Any) -> list[Any]:
    f = _Spectrum(*parts)
    if f.is_symmetric:
        lower = each(lambda a, b, k: choose(k > 0, a, b), dm, dm.T, _constant(m, operator.ge))
        p = f.vh @ lower @ f.u
    else:
        p = f.u.T @ dm @ f.vh.T
    even = (p + p.T) * 0.5

    def over_gap(x: Any, close: Any, gap: Any) -> Any:
        return x * choose(close > 0, 0, 1 / choose(close > 0, 1, gap))  # which passes NaN on

    def over_sum(x: Any, off_diagonal: Any, total: Any) -> Any:
        usable = choose(total > f.size * f.noise**0.75, total, math.nan)
        return choose(off_diagonal > 0, x / choose(off_diagonal > 0, usable, 1), 0)

    left = right = each(over_gap, even, f.close, f.gaps)
    if not f.is_symmetric:
        spin = each(over_sum, (p - p.T) * 0.5, f.off_diagonal, f.sums)
        left, right = left + spin, right - spin
    over_rates = _constant(m, lambda i, j: 1 / (j - i) if i != j else 0)
    angles = f.among_close(each(operator.mul, even, over_rates)) * f.one
    repeats = folded(operator.add, operator.mul, f.close, f.off_diagonal) > 0
    total = folded(operator.add, lambda x: x, dm) * choose(repeats, type(f.one)(math.nan), 0)
    return [choose(repeats, total, 0), *f.tangents(diag(p), left, right, angles)[1:]]


def _probe(how: str, m: Any, _: Any, *parts: Any) -> list[Any]:
    f = _Spectrum(*parts)
    if how == "gap":
        return f.tangents(f.rates)
    if how == "error":
        rounding, ones = _SLACK * f.noise**0.75, type(f.values)(1)
        apart = f.among_close(abs(f.gaps)) @ ones * (_SLACK / 2) + f.size * rounding
        return [*f.tangents(apart)[:3], *[type(m)(rounding)] * (len(parts) - 3)]
    # No two pairs turn alike, so that their effects cannot cancel.
    unlike = _constant(m, lambda i, j: math.sin(i + 1.7 * j * j) - math.sin(j + 1.7 * i * i))
    turn = f.among_close(unlike) if how == "turn" else f.angles
    return f.tangents(None, turn, turn)


class _SpectralRule(MatrixRule):
    def probe(self, how: str) -> Rule:
        return MatrixRule(functools.partial(_probe, how), self.classes)


def spectrum(m: Any, values: Any, *sides: Any) -> Sequence[Any]:
    """The values and the sides of a factorisation of a matrix, with their derivatives."""
    if not is_symbolic(m):
        return values, *sides
    constants = scalar_type(m)(1), type(m)(0)
    return ruled(_change, m, *constants, values, *sides, rule=_SpectralRule, private=2)


def polar_change(eigh: Callable[[Any], Any], m: Any, dm: Any, r: Any, s: Any) -> list[Any]:
    """`dR = R X`, where the skew matrix `X` solves `S X + X S = R.T dm - dm.T R`."""
    p = r.T @ dm
    skew, n = p - p.T, shape_of(m)[0]
    if n <= 2:
        x = skew / trace(s) if n == 2 else type(m)(0)
    elif n == 3:
        scale = 1 / trace(s)
        axis = type(s.row(0))(skew[2, 1], skew[0, 2], skew[1, 0])
        a, b, c = (inv(type(m).identity() - s * scale) * scale) @ axis
        x = m.__assemble__([*map(scalar_type(m), (0, -c, b, c, 0, -a, -b, a, 0))])
    else:
        values, q = eigh(s)
        sums = _across(values) + _across(values).T
        safe = each(lambda k, x: choose(k > 0, x, 1), _constant(m, operator.ne), sums)
        x = q @ each(operator.truediv, q.T @ skew @ q, safe) @ q.T
    ds = p - x @ s
    return [r @ x, (ds + ds.T) * 0.5]
