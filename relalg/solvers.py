"""Iterative solvers for `A x = b`, as graphs, over any relation and any real scalars or vectors."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from relalg import (
    Bool,
    DataError,
    Field,
    Float32,
    Float64,
    Global,
    Graph,
    Int64,
    Mat,
    Relation,
    Row,
    SchemaError,
    Set,
    Store,
    Vec,
    dot,
    inv,
    isfinite,
    kernel,
    sqrt,
)

__all__ = ["Solver", "conjugate_gradients", "jacobi"]

_R = TypeVar("_R", bound=Relation)
_T = TypeVar("_T")
_Operator: TypeAlias = Callable[[Set[_R], Field[_R, _T], Field[_R, _T]], None]
_Values: TypeAlias = Field[Any, Any]

_TOLERANCES: dict[type[Any], float] = {Float32: 1e-5, Float64: 1e-10}
_SMALLEST_SQUARE = 1e-280  # below this, a residual's square may underflow and pass for convergence


class Solver(Graph):
    """A graph that improves `x`, starting from the values that it has.

    After a run, three globals hold the `iterations`, the `residual` as `|b - A x| / |b|`, and
    whether that `converged` to the tolerance.
    """

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.iterations = _new_global(Int64)
        self.residual = _new_global(Float64)
        self.converged: Global[Bool] = _new_global(bool)


def jacobi(
    store: Store,
    rows: Set[_R],
    multiply: _Operator[_R, _T],
    x: Field[_R, _T],
    b: Field[_R, _T],
    *,
    diagonal: Field[_R, Any] | float,
    weight: float = 1.0,
    tolerance: float | None = None,
    limit: int = 1000,
    strict: bool = True,
) -> Solver:
    """Repeat `x += weight * (b - A x) / diagonal`. It suits a diagonally dominant `A`.

    `multiply(rows, u, v)` sets `v` to `A u`, diagonal included. Rows outside `rows` keep their `x`.
    A run that ends above the tolerance raises `KernelError`, unless `strict` is false.
    """
    if not 0 < _number(weight) < math.inf:
        raise DataError(f"weight is a number above 0, not {weight!r}")
    system = _System(store, rows, multiply, x, b, tolerance, limit)
    divide, solver = system.divider(diagonal), system.solver

    @kernel
    def relax(r: Row[Any]) -> None:
        unknown: _Values = x
        unknown[r] += weight * divide(r, system.defect[r])
        system.product[r] = 0

    system.begin()
    with solver.loop_while(system.is_unfinished, limit):
        solver.call(relax, rows)
        solver.call(multiply, rows, x, system.product)
        solver.call(_subtract, rows, b, system.product, system.defect, system.squares)
        solver.scalar(system.count)
    return system.end("jacobi", strict)


def conjugate_gradients(
    store: Store,
    rows: Set[_R],
    multiply: _Operator[_R, _T],
    x: Field[_R, _T],
    b: Field[_R, _T],
    *,
    diagonal: Field[_R, Any] | None = None,
    precondition: _Operator[_R, _T] | None = None,
    tolerance: float | None = None,
    limit: int = 1000,
    strict: bool = True,
) -> Solver:
    """Conjugate gradients, for a symmetric positive definite `A`.

    `multiply(rows, u, v)` sets `v` to `A u`. To precondition, give `A`'s `diagonal`, or else a
    `precondition(rows, u, v)` that sets `v` to about `inverse(A) u`. Rows outside `rows` keep their
    `x`. A run that ends above the tolerance raises `KernelError`, unless `strict` is false.
    """
    if diagonal is not None and precondition is not None:
        raise SchemaError("give `diagonal` or `precondition`, not both")
    system = _System(store, rows, multiply, x, b, tolerance, limit)
    solver, defect, product, real = system.solver, system.defect, system.product, system.real
    divide = None if diagonal is None else system.divider(diagonal)
    is_plain = divide is None and precondition is None
    direction = _like(x)
    smoothed = _like(x)
    alignment = _new_global(Float64)  # the defect's product with its smoothed self
    last_alignment = _new_global(Float64)
    curvature = _new_global(Float64)
    factor = _new_global(Float64)

    @kernel
    def smooth(r: Row[Any]) -> None:
        smoothed[r] = divide(r, defect[r]) if divide else 0

    def choose_turn() -> None:
        now = system.last_squares.value if is_plain else alignment.value
        factor.value = now / last_alignment.value if solver.iterations.value > 0 else Float64(0)
        last_alignment.value = now
        alignment.value = curvature.value = Float64(0)

    @kernel
    def turn(r: Row[Any]) -> None:
        steepest = (defect if is_plain else smoothed)[r]
        direction[r] = steepest + real(factor.value) * direction[r]
        product[r] = 0

    def choose_step() -> None:
        step = last_alignment.value / curvature.value
        system.is_stuck.value = not isfinite(step) or step == 0
        factor.value = Float64(0) if system.is_stuck.value else step

    @kernel
    def descend(r: Row[Any]) -> None:
        unknown: _Values = x
        if factor.value != 0:  # a breakdown leaves the last good iterate
            unknown[r] += real(factor.value) * direction[r]
            defect[r] -= real(factor.value) * product[r]
        system.squares.value += _inner(defect[r], defect[r])

    system.begin()
    solver.call(store.__setitem__, direction, 0)
    solver.call(store.__setitem__, alignment, 0)
    with solver.loop_while(system.is_unfinished, limit):
        if not is_plain:
            solver.call(smooth, rows)
            if precondition is not None:
                solver.call(precondition, rows, defect, smoothed)
            solver.call(_add_inner, rows, defect, smoothed, alignment)
        solver.scalar(choose_turn)
        solver.call(turn, rows)
        solver.call(multiply, rows, direction, product)
        solver.call(_add_inner, rows, direction, product, curvature)
        solver.scalar(choose_step)
        solver.call(descend, rows)
        solver.scalar(system.count)
    return system.end("conjugate_gradients", strict)


def _like(x: _Values) -> _Values:
    scratch: _Values = Field(x.relation, x.kind)  # checkpoints leave out what has this name
    return scratch


def _new_global(kind: type[_T]) -> Global[_T]:
    scratch: Global[_T] = Global(kind)
    return scratch


def _inner(a: Any, b: Any) -> Float64:
    """In double precision, where the square of no Float32 overflows or underflows."""
    if isinstance(a, Vec):
        return dot(a.astype(Float64), b.astype(Float64))
    return Float64(a) * Float64(b)


@kernel
def _add_inner(r: Row[Any], a: _Values, b: _Values, total: Global[Float64]) -> None:
    total.value += _inner(a[r], b[r])


@kernel
def _subtract(r: Row[Any], a: _Values, b: _Values, out: _Values, squares: Global[Float64]) -> None:
    out[r] = a[r] - b[r]
    squares.value += _inner(out[r], out[r])


@kernel
def _clear(r: Row[Any], values: _Values) -> None:
    values[r] = 0


def _number(value: Any, kind: type[Any] = numbers.Real) -> Any:
    """NaN, which is in no range, for anything but such a number."""
    return value if isinstance(value, kind) else math.nan


def _real_type(values: _Values) -> type[Any]:
    kind: Any = values.kind
    if isinstance(kind, type) and issubclass(kind, Vec):
        kind = type(kind(0)[0])
    if kind not in _TOLERANCES:
        raise SchemaError(f"a solver needs Float32, Float64 or vectors of them in {values!r}")
    real: type[Any] = kind
    return real


class _System:
    """What the methods share: the checks, the first residual, and the rule for stopping."""

    def __init__(
        self,
        store: Store,
        rows: Set[Any],
        multiply: _Operator[Any, Any],
        x: _Values,
        b: _Values,
        tolerance: float | None,
        limit: int,
    ) -> None:
        self.solver = Solver(store)
        if not (isinstance(rows, Set) and isinstance(x, Field) and isinstance(b, Field)):
            raise SchemaError("a solver takes a store, a set, a function, and the fields x and b")
        self.real = _real_type(x)
        if b.kind != x.kind or x is b:
            raise SchemaError(f"x and b are two fields of one type, unlike {x!r} and {b!r}")
        self.tolerance = _TOLERANCES[self.real] if tolerance is None else tolerance
        if not 0 <= _number(self.tolerance) < 1:
            raise DataError(f"tolerance is a number from 0 up to 1, not {tolerance!r}")
        if not 0 <= _number(limit, numbers.Integral) < 2**63:
            raise DataError(f"limit is a whole number from 0 up to 2**63, not {limit!r}")
        self.store, self.rows, self.multiply, self.x, self.b = store, rows, multiply, x, b
        self.limit = limit
        self.defect = _like(x)  # b - A x
        self.product = _like(x)
        self.squares = _new_global(Float64)  # of the defect, while they are being summed
        self.last_squares = _new_global(Float64)
        self.scale = _new_global(Float64)  # the squares of the right side
        self.is_loaded: Global[Bool] = _new_global(
            bool
        )  # whether any of the right side is not zero
        self.is_stuck: Global[Bool] = _new_global(bool)

    def divider(self, diagonal: _Values | float) -> Callable[[Any, Any], Any]:
        if not isinstance(diagonal, Field):
            if not 0 < abs(_number(diagonal)) < math.inf:
                raise DataError(f"diagonal is a field, or a number other than 0, not {diagonal!r}")
            return lambda r, value: value / diagonal

        def divide(r: Any, value: Any) -> Any:
            entry = diagonal[r]
            return inv(entry) @ value if isinstance(entry, Mat) else value / entry

        return divide

    def begin(self) -> None:
        store, solver, rows, x = self.store, self.solver, self.rows, self.x
        defect, product = self.defect, self.product

        def reset() -> None:
            self.scale.value = self.squares.value = Float64(0)
            self.is_loaded.value = self.is_stuck.value = False
            solver.iterations.value = -1

        @kernel
        def weigh(r: Row[Any]) -> None:
            load = self.b[r] - product[r]
            self.scale.value += _inner(load, load)
            self.is_loaded.value |= load != x.kind(0)

        @kernel
        def start(r: Row[Any]) -> None:
            if not self.is_loaded.value:  # zero is the answer, and no other is within a ratio of it
                x[r] = 0

        solver.scalar(reset)
        solver.call(store.__setitem__, product, 0)
        if len(rows) < len(store.all(x.relation)):  # the fixed rows' pull counts as right side
            solver.call(store.copy, x, defect)
            solver.call(_clear, rows, defect)
            solver.call(self.multiply, rows, defect, product)
        solver.call(weigh, rows)
        solver.call(start, rows)
        solver.call(store.__setitem__, defect, 0)
        solver.call(store.__setitem__, product, 0)
        solver.call(self.multiply, rows, x, product)
        solver.call(_subtract, rows, self.b, product, defect, self.squares)
        solver.scalar(self.count)

    def count(self) -> None:
        """Close an iteration."""
        solver, squares, scale = self.solver, self.squares.value, self.scale.value
        if not self.is_loaded.value:
            solver.residual.value = sqrt(squares)
        elif _SMALLEST_SQUARE < scale < math.inf:
            solver.residual.value = sqrt(squares / scale)
        else:
            solver.residual.value = math.nan
        solver.converged.value = solver.residual.value <= self.tolerance
        solver.iterations.value += 1
        self.last_squares.value, self.squares.value = squares, Float64(0)

    def is_unfinished(self) -> Bool:
        solver = self.solver
        is_over = solver.converged.value or self.is_stuck.value
        return (
            not is_over and isfinite(solver.residual.value) and solver.iterations.value < self.limit
        )

    def end(self, method: str, strict: bool) -> Solver:
        solver, what, tolerance = self.solver, f"{method} on {self.x!r}", self.tolerance

        def check() -> None:
            if not solver.converged.value:
                raise ArithmeticError(  # which a staged step turns into a KernelError
                    f"{what} stopped after {solver.iterations.value} iterations at a residual of "
                    f"{solver.residual.value}, and its tolerance is {tolerance}. Check that the "
                    "matrix suits the method, raise the limit or tolerance, or pass strict=False"
                )

        if strict:
            solver.scalar(check)
        return solver
