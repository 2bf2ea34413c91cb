"""Jacobi's method."""

from __future__ import annotations

import functools
import math
from typing import TypeVar

from relalg import (
    DataError,
    Field,
    Float64,
    Linear,
    Relation,
    Row,
    Set,
    Store,
    kernel,
)
from relalg.solvers._adjoint import record
from relalg.solvers._diagonal import Diagonal, divider
from relalg.solvers._faults import NOWHERE, Faults
from relalg.solvers._system import Operator, Solvable, Solver, System
from relalg.solvers._values import (
    EPSILONS,
    as_number,
    inner,
    new_global,
    subtract,
)

_R = TypeVar("_R", bound=Relation)
_X = TypeVar("_X", bound=Solvable)


def jacobi(
    store: Store,
    rows: Set[_R],
    multiply: Operator[_R, _X],
    x: Field[_R, _X],
    b: Field[_R, _X],
    *,
    diagonal: Diagonal[_R] | float,
    weight: float = 1.0,
    tolerance: float | None = None,
    limit: int = 1000,
    strict: bool = True,
) -> Solver:
    """Repeat `x += weight * (b - A x) / diagonal`. It suits a diagonally dominant `A`.

    `multiply(rows, u, v)` sets `v` to `A u`, diagonal included. Rows outside `rows` keep their `x`.
    A run that ends above the tolerance raises `KernelError`, unless `strict` is false. If rounding
    is the cause, it gives a `PrecisionWarning` instead.
    """
    if not 0 < as_number(weight) < math.inf:
        raise DataError(f"weight is a number above 0, not {weight!r}")
    solver = Solver(store)
    system = System[_R, Linear]("jacobi", solver, store, rows, multiply, x, b, tolerance, limit)
    method, transposed = (functools.partial(_sweep, diagonal, weight, t) for t in (False, True))
    record(solver, system, method, transposed, strict)
    return solver


def _sweep(
    diagonal: Diagonal[_R] | float,
    weight: float,
    is_transposed: bool,
    solver: Solver,
    system: System[_R, Linear],
    strict: bool,
) -> None:
    rows, x, b, limit = system.rows, system.x, system.b, system.limit
    divide, faults = divider(x, diagonal, is_transposed), Faults(system, diagonal)
    moves, sizes = new_global(Float64), new_global(Float64)  # the squares of a sweep, and of x

    @kernel
    def relax(r: Row[_R]) -> None:
        system.x[r] += weight * divide(r, system.defect[r])
        system.product[r] = 0

    @kernel
    def weigh_sweep(r: Row[_R]) -> None:
        move = divide(r, system.defect[r])
        moves.value += inner(move, move)
        sizes.value += inner(system.x[r], system.x[r])

    def review() -> None:
        """A sweep that changes only the last bits of `x` can get no closer."""
        noise = (4 * EPSILONS[system.real]) ** 2 * sizes.value
        system.is_rounded.value = 0 < moves.value <= noise < math.inf
        moves.value = sizes.value = Float64(0)

    def explain() -> None:
        faults.blame_input()
        if not system.residual.value <= 2 * system.first_residual.value:
            if faults.negative.value != NOWHERE:
                system.fail(
                    "it diverges, and the diagonal is negative on row ",
                    faults.negative.value,
                    ". Check that it has the sign of the matrix's own, which must be dominant",
                )
            system.fail(
                "it diverges. Check that the matrix is diagonally dominant and that `diagonal` is "
                "its own, or lower the weight"
            )
        system.fail("it is at its limit. Raise the limit or tolerance, or pass strict=False")

    system.begin(solver)
    with solver.loop_while(system.is_unfinished, limit):
        solver.call(relax, rows)
        solver.call(system.multiply, rows, x, system.product)
        solver.call(subtract, rows, b, system.product, system.defect, system.squares)
        solver.scalar(system.count)
    if strict or system.tolerance:
        with solver.when(system.has_failed):
            solver.call(weigh_sweep, rows)
            solver.scalar(review)
    system.end(solver, faults.find, explain, strict)
