"""Finds the bad input that made a solver fail."""

from __future__ import annotations

import math
from typing import Generic, TypeVar

from relalg import (
    Bool,
    Field,
    Global,
    Int32,
    Linear,
    Mat,
    Relation,
    Row,
    det,
    isfinite,
    kernel,
    minimum,
    row_id,
)
from relalg.solvers._diagonal import Diagonal, on_diagonal
from relalg.solvers._system import SMALLEST_SQUARE, Solver, System
from relalg.solvers._values import (
    as_number,
    is_finite,
    new_global,
)

_R = TypeVar("_R", bound=Relation)
_X = TypeVar("_X", bound=Linear)
NOWHERE = 2**31 - 1  # no row has this id


class Faults(Generic[_R, _X]):
    """The first row with each kind of bad input. Only a run that has failed looks for them."""

    def __init__(self, system: System[_R, _X], diagonal: Diagonal[_R] | float | None) -> None:
        self._system, self._diagonal = system, diagonal
        self._all = [new_global(Int32) for _ in range(6)]
        self.bad_b, self.bad_x, self.bad_diagonal, self.zero = self._all[:4]
        self.negative, self.positive = self._all[4:]

    def find(self, solver: Solver) -> None:
        system, diagonal = self._system, self._diagonal

        def reset() -> None:
            for first in self._all:
                first.value = NOWHERE

        def note(r: Row[_R], first: Global[Int32], holds: Bool) -> None:
            if holds:
                first.value = minimum(first.value, Int32(row_id(r)))

        @kernel
        def find_faults(r: Row[_R]) -> None:
            note(r, self.bad_b, not is_finite(system.b[r]))
            note(r, self.bad_x, not is_finite(system.x[r]))
            if diagonal is not None:
                entry = (
                    diagonal[r] if isinstance(diagonal, Field) else system.real(as_number(diagonal))
                )
                note(r, self.bad_diagonal, not is_finite(entry))
                if isinstance(entry, Mat):
                    note(r, self.zero, det(entry) == 0)
                for value in on_diagonal(entry):
                    note(r, self.zero, not isinstance(entry, Mat) and value == 0)
                    note(r, self.negative, value < 0)
                    note(r, self.positive, value > 0)

        solver.scalar(reset)
        solver.call(find_faults, system.rows)

    def blame_input(self) -> None:
        system = self._system
        if self.bad_b.value != NOWHERE:
            system.fail(f"the right side {system.b!r} is not finite on row ", self.bad_b.value)
        if system.iterations.value == 0 and self.bad_x.value != NOWHERE:
            system.fail("the first guess is not finite on row ", self.bad_x.value, ". Load another")
        if self.bad_diagonal.value != NOWHERE:
            advice = ". Check how it is assembled"
            system.fail("the diagonal is not finite on row ", self.bad_diagonal.value, advice)
        if not isfinite(system.first_residual.value):
            scale = system.scale.value
            if system.is_loaded.value and (scale <= SMALLEST_SQUARE or scale == math.inf):
                system.fail("the right side's norm is outside 1e-140 to 1e154. Scale the system")
            system.fail(
                "`multiply` gives values that are not finite. Check the matrix, and x on any rows "
                "that are fixed"
            )
        if self.zero.value != NOWHERE:
            advice = ". Assemble it before the run, and leave out rows that have no equation"
            system.fail("the diagonal is zero or singular on row ", self.zero.value, advice)
