"""The adjoint solve, by which a gradient goes back through a solver."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias, TypeVar, cast

from relalg import (
    Field,
    Float64,
    Global,
    Graph,
    Linear,
    Real,
    Relation,
    Row,
    StagingError,
    Vec,
    kernel,
    maximum,
    scaled,
    sqrt,
)
from relalg.solvers._system import Operator, Solver, System
from relalg.solvers._values import new_global

_R = TypeVar("_R", bound=Relation)
_X = TypeVar("_X", bound=Linear)
Method: TypeAlias = Callable[[Solver, System[_R, _X], bool], None]
"""Records a method's steps for a system, given whether it is strict."""
_LEAST_LIMIT = 1000  # a good first guess may have let the solver itself do with few iterations


def record(
    solver: Solver,
    system: System[_R, _X],
    method: Method[_R, _X],
    transposed_method: Method[_R, _X],
    strict: bool,
) -> None:
    """Record a method as a block whose derivative comes from the transposed system."""
    store, rows, name = system.store, system.rows, system.name

    def check() -> None:
        if system.has_failed():
            raise ArithmeticError(
                f"{name} stopped at a residual of {system.residual.value}, above its tolerance of "
                f"{system.tolerance}, and only a solve that converges has a derivative. Raise the "
                "limit or the tolerance"
            )

    def adjoint(multiply: Operator[_R, _X], y: Field[_R, _X], load: Field[_R, _X]) -> None:
        if not (strict or system.tolerance):
            raise StagingError(
                f"{name} makes a fixed number of iterations, and only a solve that converges has a "
                "derivative. Give it a tolerance, or write the sweep as a kernel in graph.repeat"
            )
        solve, size = Solver(store), new_global(Float64)
        limit = max(system.limit, _LEAST_LIMIT)
        other = System[_R, _X]("", solve, store, rows, multiply, y, load, system.tolerance, limit)
        other.name, other.has_fixed_rows = f"the adjoint solve of {name}", False
        transposed_method(solve, other, True)
        whole = Graph(store)
        if not strict:
            whole.scalar(check)
        whole.call(store.__setitem__, size, 0)
        whole.call(_find_largest, rows, load, size)
        whole.call(_rescale, rows, load, size, True)  # so that no product underflows
        whole.call(solve)
        whole.call(_rescale, rows, y, size, False)
        whole.run()

    with solver.implicit(
        rows, system.x, system.defect, system.find_defect, adjoint, tolerance=system.tolerance
    ):
        method(solver, system, strict)
    # The steps keep the system, and a method would keep the solver's owner.
    del system.multiply, system.find_defect


@kernel
def _find_largest(r: Row[_R], values: Field[_R, _X], size: Global[Float64]) -> None:
    value: object = values[r]
    for part in list(value) if isinstance(value, Vec) else [cast(Real, value)]:
        size.value = maximum(size.value, Float64(abs(part)))


@kernel
def _rescale(r: Row[_R], values: Field[_R, _X], size: Global[Float64], divides: bool) -> None:
    if size.value > 0:  # in two steps, since the whole factor may not fit in a Float32
        factor = 1 / sqrt(size.value) if divides else sqrt(size.value)
        values[r] = scaled(scaled(values[r], factor), factor)
