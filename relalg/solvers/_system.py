"""What all solvers share: their checks, their results, and the rule for stopping."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Generic, Protocol, TypeAlias, TypeVar, cast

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
    Linear,
    Relation,
    Row,
    SchemaError,
    Set,
    Store,
    kernel,
    sqrt,
    zero,
)
from relalg.solvers._values import (
    TOLERANCES,
    as_number,
    clear,
    inner,
    like,
    new_global,
    real_type,
    subtract,
)


class _Unbounded(Protocol):
    """An unbounded type variable fits this. Numbers, vectors and keys narrow `==`, and do not."""

    def __eq__(self, other: object, /) -> bool: ...


Solvable: TypeAlias = Linear | _Unbounded
_R = TypeVar("_R", bound=Relation)
_X = TypeVar("_X", bound=Linear)
_T = TypeVar("_T")
Operator: TypeAlias = Callable[[Set[_R], Field[_R, _T], Field[_R, _T]], None]

SMALLEST_SQUARE = 1e-280  # below this, a residual's square may underflow and pass for convergence


class PrecisionWarning(UserWarning):
    """Rounding keeps a solver's residual above its tolerance."""


class Solver(Graph):
    """A graph that improves `x`, starting from the values that it has.

    After a run, three globals hold the `iterations`, the `residual` as `|b - A x| / |b|`, and
    whether that `converged` to the tolerance.
    """

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.iterations = new_global(Int64)
        self.residual = new_global(Float64)
        self.converged: Global[Bool] = new_global(bool)


class System(Generic[_R, _X]):
    """What the methods share: the checks, the first residual, and the rule for stopping.

    A solver's steps refer to this, so it keeps no solver: that cycle would hold on to the store.
    """

    def __init__(
        self,
        method: str,
        solver: Solver,
        store: Store,
        rows: Set[_R],
        multiply: Operator[_R, _T],
        x: Field[_R, _T],
        b: Field[_R, _T],
        tolerance: float | None,
        limit: int,
    ) -> None:
        if not (isinstance(rows, Set) and isinstance(x, Field) and isinstance(b, Field)):
            raise SchemaError("a solver takes a store, a set, a function, and the fields x and b")
        self.x, self.b = cast("Field[_R, _X]", x), cast("Field[_R, _X]", b)
        self.real = real_type(self.x)
        if b.kind != x.kind or x is b:
            raise SchemaError(f"x and b are two fields of one type, unlike {x!r} and {b!r}")
        self.tolerance = TOLERANCES[self.real] if tolerance is None else tolerance
        if not 0 <= as_number(self.tolerance) < 1:
            raise DataError(f"tolerance is a number from 0 up to 1, not {tolerance!r}")
        if not 0 <= as_number(limit, numbers.Integral) < 2**63:
            raise DataError(f"limit is a whole number from 0 up to 2**63, not {limit!r}")
        self.store, self.rows, self.multiply = store, rows, cast("Operator[_R, _X]", multiply)
        self.name, self.limit = f"{method} on {x!r}", limit
        self.iterations, self.residual = solver.iterations, solver.residual
        self.converged = solver.converged
        self.has_fixed_rows = len(rows) < len(store.all(x.relation))
        self.first_residual = new_global(Float64)
        self.defect = like(self.x)  # b - A x
        self.product = like(self.x)
        self.squares = new_global(Float64)  # of the defect, while they are being summed
        self.last_squares = new_global(Float64)
        self.scale = new_global(Float64)  # the squares of the right side
        self.is_loaded: Global[Bool] = new_global(bool)  # the right side is not all zero
        self.is_stuck: Global[Bool] = new_global(bool)
        self.is_rounded: Global[Bool] = new_global(bool)  # only rounding errors are left
        self.find_defect = Graph(store)
        self.find_defect.call(store.__setitem__, self.product, 0)
        self.find_defect.call(self.multiply, rows, self.x, self.product)
        self.find_defect.call(subtract, rows, self.b, self.product, self.defect, self.squares)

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
        def weigh(r: Row[_R]) -> None:
            load = self.b[r] - product[r]
            self.scale.value += inner(load, load)
            self.is_loaded.value |= load != zero(x.kind)

        @kernel
        def start(r: Row[_R]) -> None:
            if not self.is_loaded.value:  # zero is the answer, and no other is within a ratio of it
                x[r] = 0

        solver.scalar(reset)
        solver.call(store.__setitem__, product, 0)
        if self.has_fixed_rows:  # the fixed rows' pull counts as right side
            solver.call(store.copy, x, defect)
            solver.call(clear, rows, defect)
            solver.call(self.multiply, rows, defect, product)
        solver.call(weigh, rows)
        solver.call(start, rows)
        solver.call(store.__setitem__, defect, 0)
        solver.call(self.find_defect)
        solver.scalar(measure_first)

    def measure(self) -> None:
        """Take the residual from the defect's squares."""
        squares, scale = self.squares.value, self.scale.value
        if not self.is_loaded.value:
            self.residual.value = sqrt(squares)
        elif SMALLEST_SQUARE < scale < math.inf:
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

    def fail(self, cause: str, row: Int32 | str = "", advice: str = "") -> None:
        if self.has_failed():  # a raise that no test guards would end the staging
            raise ArithmeticError(  # which a staged step turns into a KernelError
                f"{self.name} stopped after {self.iterations.value} iterations at a residual of "
                f"{self.residual.value}, and its tolerance is {self.tolerance}: "
                f"{cause}{row}{advice}"
            )

    def end(
        self,
        solver: Solver,
        find_faults: Callable[[Solver], None],
        explain: Callable[[], None],
        strict: bool,
    ) -> None:
        """After a run that has failed, `find_faults` adds steps and `explain` raises the error."""
        reached = new_global(Float64)  # it outlasts later runs in the same graph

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
                find_faults(solver)
                solver.scalar(explain)
