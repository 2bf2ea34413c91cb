"""Derives `coefficients.py`: run this file and redirect its output there.

Each polynomial is a weighted minimax fit to a Taylor series, found by Remez's exchange on a grid
in 60-digit arithmetic. The weight turns the polynomial's error into the relative error of the
function that it serves.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal, localcontext
from itertools import groupby
from math import comb, cos, factorial, log2, pi, prod
from typing import NamedTuple

_GRID, _SERIES_TERMS, _EXCHANGES = 1000, 120, 8


class Fit(NamedTuple):
    name: str
    formula: str
    term: Callable[[int], Decimal]  # The Taylor coefficients of P.
    weight: Callable[[float], float]
    interval: tuple[float, float]
    lengths: dict[str, int]


def _fits() -> Iterator[Fit]:
    # Intervals are a little wider than the reductions promise, since those round.
    one, ln2 = Decimal(1), Decimal(2).ln()
    yield Fit(
        "EXP",
        "exp(r) = 1 + r + r^2 P(r)",
        lambda i: one / factorial(i + 2),
        lambda r: r * r,
        (-0.3467, 0.3467),
        {"float": 5, "wide": 6, "double": 10},
    )
    yield Fit(
        "EXP2",
        "2^r = 1 + r P(r)",
        lambda i: ln2 ** (i + 1) / factorial(i + 1),
        lambda r: abs(r) / 2**r,
        (-0.5, 0.5),
        {"float": 6, "double": 11},
    )
    yield Fit(
        "EXPM1",
        "expm1(r) = r + r^2 P(r)",
        lambda i: one / factorial(i + 2),
        abs,
        (-0.3467, 0.3467),
        {"float": 6, "double": 11},
    )
    yield Fit(
        "LOG",
        "log(1 + f) = f + f^2 P(f)",
        lambda i: -((-one) ** i) / (i + 2),
        abs,
        (-0.293, 0.4143),
        {"float": 8},
    )
    yield Fit(
        "ATANH",
        "2 atanh(s) = 2 s + s^3 P(s^2)",
        lambda i: 2 * one / (2 * i + 3),
        lambda z: z / 2,
        (0, 0.02944),
        {"wide": 4, "double": 7},
    )
    yield Fit(
        "ATANH_TAIL",
        "2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2)",
        lambda i: 2 * one / (2 * i + 5),
        lambda z: z * z / 2,
        (0, 0.02944),
        {"float": 3, "double": 7},
    )
    yield Fit(
        "SIN",
        "sin(r) = r + r^3 P(r^2)",
        lambda i: -((-one) ** i) / factorial(2 * i + 3),
        lambda z: z,
        (0, 0.617),
        {"float": 3, "double": 6},
    )
    yield Fit(
        "COS",
        "cos(r) = 1 + r^2 P(r^2)",
        lambda i: -((-one) ** i) / factorial(2 * i + 2),
        lambda z: z,
        (0, 0.617),
        {"float": 4, "double": 7},
    )
    yield Fit(
        "ASIN",
        "asin(s) = s + s^3 P(s^2)",
        lambda i: one * comb(2 * i + 2, i + 1) / (4 ** (i + 1) * (2 * i + 3)),
        lambda z: z,
        (0, 0.25),
        {"float": 5, "double": 12},
    )
    yield Fit(
        "ATAN",
        "atan(t) = t + t^3 P(t^2)",
        lambda i: -((-one) ** i) / (2 * i + 3),
        lambda z: z,
        (0, 0.25),
        {"float": 5, "double": 12},
    )
    yield Fit(
        "CBRT",
        "cbrt(1 + f) = P(f), as a first guess",
        lambda i: prod(((one / 3 - j) / (j + 1) for j in range(i)), start=one),
        lambda f: 1,
        (-0.293, 0.4143),
        {"float": 3, "double": 5},
    )


def _evaluate(coefficients: Sequence[Decimal], x: Decimal) -> Decimal:
    total = Decimal(0)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def _solve(rows: list[list[Decimal]]) -> list[Decimal]:
    """Gauss-Jordan elimination of an augmented matrix."""
    for i in range(len(rows)):
        _, best = max((abs(rows[j][i]), j) for j in range(i, len(rows)))
        rows[i], rows[best] = rows[best], rows[i]
        pivot = [entry / rows[i][i] for entry in rows[i]]
        rows = [[a - row[i] * b for a, b in zip(row, pivot, strict=True)] for row in rows]
        rows[i] = pivot
    return [row[-1] for row in rows]


def _minimax(fit: Fit, length: int) -> tuple[list[Decimal], Decimal]:
    """The coefficients, and their largest weighted error."""
    low, high = fit.interval
    grid = [low + (high - low) * (1 - cos(pi * (i + 0.5) / _GRID)) / 2 for i in range(_GRID)]
    xs, weights = [Decimal(x) for x in grid], [Decimal(fit.weight(x)) for x in grid]
    series = [fit.term(i) for i in range(_SERIES_TERMS)]
    ys = [_evaluate(series, x) for x in xs]
    nodes = [(2 * j + 1) * _GRID // (2 * length + 2) for j in range(length + 1)]
    for _ in range(_EXCHANGES):
        *coefficients, _level = _solve(
            [
                [*(xs[i] ** p for p in range(length)), (-1) ** j / weights[i], ys[i]]
                for j, i in enumerate(nodes)
            ]
        )
        errors = [(_evaluate(coefficients, xs[i]) - ys[i]) * weights[i] for i in range(_GRID)]
        runs = groupby(enumerate(errors), key=lambda point: point[1] > 0)
        nodes = [max(run, key=lambda point: abs(point[1]))[0] for _, run in runs]
    return coefficients, max(map(abs, errors))


def _spell(number: Decimal, precision: str) -> str:
    if precision == "float":
        return f"{struct.unpack('f', struct.pack('f', float(number)))[0]:.9g}"
    return repr(float(number))


def main() -> None:
    print('"""Minimax polynomials, constant term first. Written by `fit.py`: do not edit.\n')
    print('A "wide" one is evaluated in double, for a float result. Each comment gives the fit\'s')
    print('relative error before its coefficients were rounded.\n"""')
    with localcontext() as context:
        context.prec = 60
        for fit in _fits():
            print(f"\n# {fit.formula}\n{fit.name} = {{")
            for precision, length in fit.lengths.items():
                coefficients, error = _minimax(fit, length)
                print(f'    "{precision}": [  # 2^{log2(error):.1f}')
                for coefficient in coefficients:
                    print(f"        {_spell(coefficient, precision)},")
                print("    ],")
            print("}")


if __name__ == "__main__":
    main()
