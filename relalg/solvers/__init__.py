"""Iterative solvers for `A x = b`, as graphs, over any relation and any real scalars or vectors."""

from relalg.solvers._conjugate_gradients import conjugate_gradients
from relalg.solvers._jacobi import jacobi
from relalg.solvers._system import PrecisionWarning, Solver

__all__ = ["PrecisionWarning", "Solver", "conjugate_gradients", "jacobi"]
