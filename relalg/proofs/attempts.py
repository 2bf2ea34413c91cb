"""Proves faults impossible for tables of any size, from as few of the assumptions as will do.

Most of an operation's tests have nothing to do with a given fault, and can drown the solver. So
each assumption is graded by the reasoning that it needs, and the easy grades are tried first.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from relalg.proofs import terms
from relalg.proofs.claims import Claims, Fault
from relalg.proofs.solver import Z3Solver, with_axioms
from relalg.proofs.terms import INT, Term, not_

_PLAIN, _LOOPS, _COUNTS, _DATA = range(4)


class Attempts:
    def __init__(self, claims: Claims, effort: int) -> None:
        self._claims, self._solver = claims, Z3Solver(effort)
        self._grades = {given: self._grade(given) for given in _pieces(claims.givens)}
        # Each is the highest grade of given to use, and whether to use the axioms' details.
        self._ways = [(_PLAIN, False), (_DATA, False), (_LOOPS, False), (_COUNTS, False)]
        self._ways += [(_COUNTS, True), (_DATA, True)]
        self._satisfiable: set[frozenset[Term]] = set()

    def _grade(self, given: Term) -> int:
        world = self._claims.world
        inside = list(terms.below(with_axioms([given], details=False)))
        symbols = {term.data for term in inside if term.op == "apply"}
        if any(symbol.sort == INT and symbol in world.data for symbol in symbols):
            return _DATA
        if any(term.sort == INT for term in inside):
            return _COUNTS
        symbols -= {world.liveness(table) for table in self._claims.tables}
        return _LOOPS if any(symbol.axioms for symbol in symbols) else _PLAIN

    def _formulas(self, goal: Term, grade: int, details: bool) -> list[Term]:
        givens = [given for given, own in self._grades.items() if own <= grade]
        return with_axioms([*givens, goal], details=details)

    def rules_out(self, fault: Fault, effort: int, *, insists: bool) -> bool:
        """Try to prove a fault impossible. With `insists`, end with a try without E-matching."""
        goal, tried = terms.exists(fault.variables, fault.when), set[frozenset[Term]]()
        for way in self._ways:
            formulas = self._formulas(goal, *way)
            problem = frozenset(formulas)
            if problem in tried or any(problem <= other for other in self._satisfiable):
                continue
            tried.add(problem)
            answer = self._solver.check(formulas, effort)
            if answer == "unsat":
                self._ways.sort(key=lambda other: other != way)  # the next fault is often alike
                return True
            if answer == "sat":
                self._satisfiable.add(problem)
        formulas = self._formulas(goal, _DATA, True)
        if not insists or frozenset(formulas) in self._satisfiable:
            return False
        # Matching may name new rows without end, which a search for models alone does not.
        return self._solver.check(formulas, 2 * effort, ematching=False) == "unsat"


def _pieces(formulas: Iterable[Term]) -> Iterator[Term]:
    """Split formulas into their conjuncts, so that `if a or b: abort()` gives two."""
    pending = list(formulas)[::-1]
    while pending:
        term = pending.pop()
        denied = not_(term)
        if term.op == "and":
            pending += term.args[::-1]
        elif denied.op == "or":
            pending += map(not_, denied.args[::-1])
        else:
            yield term
