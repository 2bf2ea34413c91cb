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
    Int32,
    Int64,
    Mat,
    Relation,
    Row,
    SchemaError,
    Set,
    Store,
    Vec,
    det,
    dot,
    inv,
    isfinite,
    kernel,
    maximum,
    minimum,
    row_id,
    sqrt,
)

__all__ = ["PrecisionWarning", "Solver", "conjugate_gradients", "jacobi"]

_R = TypeVar("_R", bound=Relation)
_T = TypeVar("_T")
_Operator: TypeAlias = Callable[[Set[_R], Field[_R, _T], Field[_R, _T]], None]
_Values: TypeAlias = Field[Any, Any]

_TOLERANCES: dict[type[Any], float] = {Float32: 1e-5, Float64: 1e-10}
_SMALLEST_SQUARE = 1e-280  # below this, a residual's square may underflow and pass for convergence
_EPSILONS: dict[type[Any], float] = {Float32: 2.0**-23, Float64: 2.0**-52}
_NOWHERE = 2**31 - 1  # no row has this id


class PrecisionWarning(UserWarning):
    """Rounding keeps a solver's residual above its tolerance."""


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
    A run that ends above the tolerance raises `KernelError`, unless `strict` is false. If rounding
    is the cause, it gives a `PrecisionWarning` instead.
    """
    if not 0 < _number(weight) < math.inf:
        raise DataError(f"weight is a number above 0, not {weight!r}")
    solver = Solver(store)
    system = _System("jacobi", solver, store, rows, multiply, x, b, tolerance, limit)
    divide, faults = system.divider(diagonal), _Faults(system, diagonal)
    moves, sizes = _new_global(Float64), _new_global(Float64)  # the squares of a sweep, and of x

    @kernel
    def relax(r: Row[Any]) -> None:
        unknown: _Values = x
        unknown[r] += weight * divide(r, system.defect[r])
        system.product[r] = 0

    @kernel
    def weigh_sweep(r: Row[Any]) -> None:
        move = divide(r, system.defect[r])
        moves.value += _inner(move, move)
        sizes.value += _inner(x[r], x[r])

    def review() -> None:
        """A sweep that changes only the last bits of `x` can get no closer."""
        noise = (4 * _EPSILONS[system.real]) ** 2 * sizes.value
        system.is_rounded.value = 0 < moves.value <= noise < math.inf
        moves.value = sizes.value = Float64(0)

    def explain() -> None:
        faults.blame_input()
        if not system.residual.value <= 2 * system.first_residual.value:
            if faults.negative.value != _NOWHERE:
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
        solver.call(multiply, rows, x, system.product)
        solver.call(_subtract, rows, b, system.product, system.defect, system.squares)
        solver.scalar(system.count)
    if strict or system.tolerance:
        with solver.when(system.has_failed):
            solver.call(weigh_sweep, rows)
            solver.scalar(review)
    system.end(solver, faults, explain, strict)
    return solver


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
    `x`. A run that ends above the tolerance raises `KernelError`, unless `strict` is false. If
    rounding is the cause, it gives a `PrecisionWarning` instead.
    """
    if diagonal is not None and precondition is not None:
        raise SchemaError("give `diagonal` or `precondition`, not both")
    solver = Solver(store)
    system = _System("conjugate_gradients", solver, store, rows, multiply, x, b, tolerance, limit)
    defect, product, real = system.defect, system.product, system.real
    divide = None if diagonal is None else system.divider(diagonal)
    is_plain = divide is None and precondition is None
    direction = _like(x)
    smoothed = _like(x)
    alignment = _new_global(Float64)  # the defect's product with its smoothed self
    last_alignment = _new_global(Float64)
    curvature = _new_global(Float64)
    factor = _new_global(Float64)
    goal = _new_global(Float64)  # for the residual of the recurrence
    restarted_at = _new_global(Float64)  # the true residual then
    is_restart: Global[Bool] = _new_global(bool)
    faults, curvatures, alignments = _Faults(system, diagonal), _Signs(), _Signs()

    def reset() -> None:
        alignment.value, goal.value = Float64(0), Float64(system.tolerance)
        restarted_at.value, is_restart.value = Float64(math.inf), True
        curvatures.reset()
        alignments.reset()

    @kernel
    def smooth(r: Row[Any]) -> None:
        smoothed[r] = divide(r, defect[r]) if divide else 0

    def choose_turn() -> None:
        now = system.last_squares.value if is_plain else alignment.value
        factor.value = Float64(0) if is_restart.value else now / last_alignment.value
        last_alignment.value, is_restart.value = now, False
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
        curvatures.note(curvature.value)
        alignments.note(last_alignment.value)

    @kernel
    def descend(r: Row[Any]) -> None:
        unknown: _Values = x
        if factor.value != 0:  # a breakdown leaves the last good iterate
            unknown[r] += real(factor.value) * direction[r]
            defect[r] -= real(factor.value) * product[r]
        system.squares.value += _inner(defect[r], defect[r])

    def is_above_goal() -> Bool:
        return system.is_above(goal.value)

    def review() -> None:
        """The recurrence drifts from the true residual. Restart from that while it halves."""
        is_negligible = system.residual.value <= _EPSILONS[real] and alignments.are_finite.value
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
        if faults.negative.value != _NOWHERE and faults.positive.value != _NOWHERE:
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
    solver.call(store.__setitem__, direction, 0)
    with solver.loop_while(system.is_unfinished, limit):
        with solver.loop_while(is_above_goal, limit):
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
        system.find_defect(solver)
        solver.scalar(review)
    system.end(solver, faults, explain, strict)
    return solver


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
    """What the methods share: the checks, the first residual, and the rule for stopping.

    A solver's steps refer to this, so it keeps no solver: that cycle would hold on to the store.
    """

    def __init__(
        self,
        method: str,
        solver: Solver,
        store: Store,
        rows: Set[Any],
        multiply: _Operator[Any, Any],
        x: _Values,
        b: _Values,
        tolerance: float | None,
        limit: int,
    ) -> None:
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
        self.name, self.limit = f"{method} on {x!r}", limit
        self.iterations, self.residual = solver.iterations, solver.residual
        self.converged = solver.converged
        self.first_residual = _new_global(Float64)
        self.defect = _like(x)  # b - A x
        self.product = _like(x)
        self.squares = _new_global(Float64)  # of the defect, while they are being summed
        self.last_squares = _new_global(Float64)
        self.scale = _new_global(Float64)  # the squares of the right side
        self.is_loaded: Global[Bool] = _new_global(
            bool
        )  # whether any of the right side is not zero
        self.is_stuck: Global[Bool] = _new_global(bool)
        self.is_rounded: Global[Bool] = _new_global(bool)  # only rounding errors are left

    def divider(self, diagonal: _Values | float) -> Callable[[Any, Any], Any]:
        if not isinstance(diagonal, Field):
            if not 0 < abs(_number(diagonal)) < math.inf:
                raise DataError(f"diagonal is a field, or a number other than 0, not {diagonal!r}")
            return lambda r, value: value / diagonal

        def divide(r: Any, value: Any) -> Any:
            entry = diagonal[r]
            return inv(entry) @ value if isinstance(entry, Mat) else value / entry

        return divide

    def begin(self, solver: Solver) -> None:
        store, rows, x = self.store, self.rows, self.x
        defect, product = self.defect, self.product

        def reset() -> None:
            self.scale.value = self.squares.value = Float64(0)
            self.is_loaded.value = self.is_stuck.value = self.is_rounded.value = False
            self.iterations.value = 0

        def measure_first() -> None:
            self.measure()
            self.first_residual.value = self.residual.value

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
        self.find_defect(solver)
        solver.scalar(measure_first)

    def find_defect(self, solver: Solver) -> None:
        solver.call(self.store.__setitem__, self.product, 0)
        solver.call(self.multiply, self.rows, self.x, self.product)
        solver.call(_subtract, self.rows, self.b, self.product, self.defect, self.squares)

    def measure(self) -> None:
        """Take the residual from the defect's squares."""
        squares, scale = self.squares.value, self.scale.value
        if not self.is_loaded.value:
            self.residual.value = sqrt(squares)
        elif _SMALLEST_SQUARE < scale < math.inf:
            self.residual.value = sqrt(squares / scale)
        else:
            self.residual.value = math.nan
        self.converged.value = self.residual.value <= self.tolerance
        self.last_squares.value, self.squares.value = squares, Float64(0)

    def count(self) -> None:
        """Close an iteration."""
        self.measure()
        self.iterations.value += 1

    def is_unfinished(self) -> Bool:
        return self.is_above(Float64(self.tolerance))

    def is_above(self, goal: Float64) -> Bool:
        """Whether another iteration can and should be made."""
        is_over = self.is_stuck.value or self.iterations.value >= self.limit
        return not is_over and goal < self.residual.value < math.inf

    def has_failed(self) -> Bool:
        return not (self.converged.value or self.is_rounded.value)

    def fail(self, cause: str, row: Any = "", advice: str = "") -> None:
        if self.has_failed():  # a raise that no test guards would end the staging
            raise ArithmeticError(  # which a staged step turns into a KernelError
                f"{self.name} stopped after {self.iterations.value} iterations at a residual of "
                f"{self.residual.value}, and its tolerance is {self.tolerance}: "
                f"{cause}{row}{advice}"
            )

    def end(
        self, solver: Solver, faults: _Faults, explain: Callable[[], None], strict: bool
    ) -> None:
        """`explain` raises the error of a run that has failed."""
        reached = _new_global(Float64)  # it outlasts later runs in the same graph

        def is_short() -> Bool:
            found = self.is_rounded.value and not self.converged.value
            if found:
                reached.value = self.residual.value
            return found

        def message() -> str:  # with one digit, so that Python shows few of a long run's warnings
            remedy = ", or use Float64" if self.real is Float32 else ""
            return (
                f"{self.name} stopped at a residual of about {self.store[reached]:.0e}: rounding "
                f"in {self.real.__name__} keeps it from its tolerance of {self.tolerance}, unless "
                f"`multiply` is not linear. Raise the tolerance{remedy}"
            )

        if strict or self.tolerance:  # or else it was asked for a number of iterations
            solver.warn(is_short, message, PrecisionWarning)
        if strict:
            with solver.when(self.has_failed):
                faults.find(solver)
                solver.scalar(explain)
        del self.multiply  # the steps keep this object, and a method would keep the solver's owner


class _Signs:
    """The range of the values that a quadratic form has taken in a run."""

    def __init__(self) -> None:
        self.lowest, self.highest = _new_global(Float64), _new_global(Float64)
        self.are_finite: Global[Bool] = _new_global(bool)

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


class _Faults:
    """The first row with each kind of bad input. Only a run that has failed looks for them."""

    def __init__(self, system: _System, diagonal: _Values | float | None) -> None:
        self._system, self._diagonal = system, diagonal
        self._all = [_new_global(Int32) for _ in range(6)]
        self.bad_b, self.bad_x, self.bad_diagonal, self.zero = self._all[:4]
        self.negative, self.positive = self._all[4:]

    def find(self, solver: Solver) -> None:
        system, diagonal = self._system, self._diagonal

        def reset() -> None:
            for first in self._all:
                first.value = _NOWHERE

        def note(r: Any, first: Global[Int32], holds: Any) -> None:
            if holds:
                first.value = minimum(first.value, Int32(row_id(r)))

        @kernel
        def find_faults(r: Row[Any]) -> None:
            note(r, self.bad_b, not isfinite(system.b[r]))
            note(r, self.bad_x, not isfinite(system.x[r]))
            if diagonal is not None:
                entry = diagonal[r] if isinstance(diagonal, Field) else system.real(diagonal)
                note(r, self.bad_diagonal, not isfinite(entry))
                if isinstance(entry, Mat):
                    note(r, self.zero, det(entry) == 0)
                for value in _on_diagonal(entry):
                    note(r, self.zero, not isinstance(entry, Mat) and value == 0)
                    note(r, self.negative, value < 0)
                    note(r, self.positive, value > 0)

        solver.scalar(reset)
        solver.call(find_faults, system.rows)

    def blame_input(self) -> None:
        system = self._system
        if self.bad_b.value != _NOWHERE:
            system.fail(f"the right side {system.b!r} is not finite on row ", self.bad_b.value)
        if system.iterations.value == 0 and self.bad_x.value != _NOWHERE:
            system.fail("the first guess is not finite on row ", self.bad_x.value, ". Load another")
        if self.bad_diagonal.value != _NOWHERE:
            advice = ". Check how it is assembled"
            system.fail("the diagonal is not finite on row ", self.bad_diagonal.value, advice)
        if not isfinite(system.first_residual.value):
            scale = system.scale.value
            if system.is_loaded.value and (scale <= _SMALLEST_SQUARE or scale == math.inf):
                system.fail("the right side's norm is outside 1e-140 to 1e154. Scale the system")
            system.fail(
                "`multiply` gives values that are not finite. Check the matrix, and x on any rows "
                "that are fixed"
            )
        if self.zero.value != _NOWHERE:
            advice = ". Assemble it before the run, and leave out rows that have no equation"
            system.fail("the diagonal is zero or singular on row ", self.zero.value, advice)


def _on_diagonal(entry: Any) -> list[Any]:
    if isinstance(entry, Mat):
        return [entry[i, i] for i in range(len(entry.row(0)))]
    return list(entry) if isinstance(entry, Vec) else [entry]
