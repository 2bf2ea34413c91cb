"""Preconditioned conjugate gradients, with restarts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TypeVar, cast

from relalg import (
    Bool,
    Field,
    Float64,
    Global,
    Graph,
    Linear,
    Relation,
    Row,
    SchemaError,
    Set,
    Store,
    isfinite,
    kernel,
    maximum,
    minimum,
    scaled,
)
from relalg.solvers._adjoint import record
from relalg.solvers._diagonal import Diagonal, divider
from relalg.solvers._faults import NOWHERE, Faults
from relalg.solvers._system import Operator, Solvable, Solver, System
from relalg.solvers._values import (
    EPSILONS,
    add_inner,
    inner,
    like,
    new_global,
)

_R = TypeVar("_R", bound=Relation)
_X = TypeVar("_X", bound=Solvable)


def conjugate_gradients(
    store: Store,
    rows: Set[_R],
    multiply: Operator[_R, _X],
    x: Field[_R, _X],
    b: Field[_R, _X],
    *,
    diagonal: Diagonal[_R] | None = None,
    precondition: Operator[_R, _X] | None = None,
    tolerance: float | None = None,
    limit: int = 1000,
    strict: bool = True,
) -> Solver:
    """Conjugate gradients, for a symmetric positive definite `A`.

    `multiply(rows, u, v)` sets `v` to `A u`. To precondition, give `A`'s `diagonal`, or else a
    `precondition(rows, u, v)` that sets `v` to about `inverse(A) u`. Rows outside `rows` keep their
    `x`. A run that ends above the tolerance raises `KernelError`, unless `strict` is false. If
    rounding is the cause, it gives a `PrecisionWarning` instead.
    """
    if diagonal is not None and precondition is not None:
        raise SchemaError("give `diagonal` or `precondition`, not both")
    solver = Solver(store)
    system = System[_R, Linear](
        "conjugate_gradients", solver, store, rows, multiply, x, b, tolerance, limit
    )
    smoothed, smooth = like(system.x), Graph(store)
    is_given = precondition is not None
    if precondition is not None:  # recorded now, so that an adjoint solve has the same steps
        smooth.call(cast("Operator[_R, Linear]", precondition), rows, system.defect, smoothed)

    def smoother(other: System[_R, Linear]) -> None:
        if other is not system:
            store.copy(other.defect, system.defect)
        smooth.run()

    method = functools.partial(_iterate, diagonal, smoother if is_given else None, smoothed)
    record(solver, system, method, method, strict)
    return solver


def _iterate(
    diagonal: Diagonal[_R] | None,
    precondition: Callable[[System[_R, Linear]], None] | None,
    smoothed: Field[_R, Linear],
    solver: Solver,
    system: System[_R, Linear],
    strict: bool,
) -> None:
    store, rows, x, limit = system.store, system.rows, system.x, system.limit
    defect, product, real = system.defect, system.product, system.real
    divide = None if diagonal is None else divider(system.x, diagonal)
    is_plain = divide is None and precondition is None
    direction = like(x)
    alignment = new_global(Float64)  # the defect's product with its smoothed self
    last_alignment = new_global(Float64)
    curvature = new_global(Float64)
    factor = new_global(Float64)
    goal = new_global(Float64)  # for the residual of the recurrence
    restarted_at = new_global(Float64)  # the true residual then
    is_restart: Global[Bool] = new_global(bool)
    faults, curvatures, alignments = Faults(system, diagonal), _Signs(), _Signs()

    def reset() -> None:
        alignment.value = last_alignment.value = Float64(0)
        goal.value = Float64(system.tolerance)
        restarted_at.value, is_restart.value = Float64(math.inf), True
        curvatures.reset()
        alignments.reset()

    @kernel
    def smooth(r: Row[_R]) -> None:
        smoothed[r] = divide(r, defect[r]) if divide else 0

    def choose_turn() -> None:
        now = system.last_squares.value if is_plain else alignment.value
        factor.value = Float64(0) if is_restart.value else now / last_alignment.value
        last_alignment.value, is_restart.value = now, False
        alignment.value = curvature.value = Float64(0)

    @kernel
    def turn(r: Row[_R]) -> None:
        steepest = (defect if is_plain else smoothed)[r]
        direction[r] = steepest + scaled(direction[r], factor.value)
        product[r] = 0

    def choose_step() -> None:
        step = last_alignment.value / curvature.value
        system.is_stuck.value = not isfinite(step) or step == 0
        factor.value = Float64(0) if system.is_stuck.value else step
        curvatures.note(curvature.value)
        alignments.note(last_alignment.value)

    @kernel
    def descend(r: Row[_R]) -> None:
        if factor.value != 0:  # a breakdown leaves the last good iterate
            system.x[r] += scaled(direction[r], factor.value)
            defect[r] -= scaled(product[r], factor.value)
        system.squares.value += inner(defect[r], defect[r])

    def is_above_goal() -> Bool:
        return system.is_above(goal.value)

    def review() -> None:
        """The recurrence drifts from the true residual. Restart from that while it halves."""
        is_negligible = system.residual.value <= EPSILONS[real] and alignments.are_finite.value
        has_arrived = system.residual.value <= goal.value or is_negligible
        system.measure()
        residual = system.residual.value
        system.is_rounded.value = (system.is_rounded.value or has_arrived) and isfinite(residual)
        if not (has_arrived and residual < restarted_at.value / 2):
            system.is_stuck.value = True
        goal.value = maximum(residual / 10, system.tolerance / 2)
        restarted_at.value, is_restart.value = residual, True

    def explain() -> None:
        faults.blame_input()
        if faults.negative.value != NOWHERE and faults.positive.value != NOWHERE:
            system.fail(
                "the diagonal is negative on row ",
                faults.negative.value,
                ", which that of a positive definite matrix never is. Check how it is assembled",
            )
        if precondition is not None and not alignments.are_finite.value:
            system.fail("`precondition` gives values that are not finite. Check what it divides by")
        if precondition is not None and alignments.are_indefinite():
            system.fail("the preconditioner is not positive definite. Check `precondition`")
        if curvatures.are_indefinite():
            system.fail(
                "the matrix is singular or not positive definite. Check the signs in `multiply`, "
                "and that enough rows are fixed"
            )
        if not (curvatures.are_finite.value and isfinite(system.residual.value)):
            system.fail(
                f"its values overflow {real.__name__}, or `multiply` gives NaN. Scale the system, "
                "and check that the matrix is symmetric and not singular"
            )
        if system.residual.value > 1000 * system.first_residual.value:
            system.fail("it diverges. Check that the matrix is symmetric and not singular")
        system.fail(
            "it is at its limit. Check that the matrix is symmetric and not singular, raise the "
            "limit or tolerance, or pass strict=False"
        )

    system.begin(solver)
    solver.scalar(reset)
    for field in [direction] if is_plain else [direction, smoothed]:
        solver.call(store.__setitem__, field, 0)
    with solver.loop_while(system.is_unfinished, limit):
        with solver.loop_while(is_above_goal, limit):
            if not is_plain:
                solver.call(smooth, rows)
                if precondition is not None:
                    solver.call(precondition, system)
                solver.call(add_inner, rows, defect, smoothed, alignment)
            solver.scalar(choose_turn)
            solver.call(turn, rows)
            solver.call(system.multiply, rows, direction, product)
            solver.call(add_inner, rows, direction, product, curvature)
            solver.scalar(choose_step)
            solver.call(descend, rows)
            solver.scalar(system.count)
        solver.call(system.find_defect)
        solver.scalar(review)
    system.end(solver, faults.find, explain, strict)


class _Signs:
    """The range of the values that a quadratic form has taken in a run."""

    def __init__(self) -> None:
        self.lowest, self.highest = new_global(Float64), new_global(Float64)
        self.are_finite: Global[Bool] = new_global(bool)

    def reset(self) -> None:
        self.lowest.value, self.highest.value = Float64(math.inf), Float64(-math.inf)
        self.are_finite.value = True

    def note(self, value: Float64) -> None:
        if isfinite(value):
            self.lowest.value = minimum(self.lowest.value, value)
            self.highest.value = maximum(self.highest.value, value)
        else:
            self.are_finite.value = False

    def are_indefinite(self) -> Bool:
        """A form that is negative throughout serves as well as a positive one."""
        return self.lowest.value <= 0 <= self.highest.value
