"""Looks for a real counter-example by bounded model checking: in ever larger tables, with every
loop unrolled."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from relalg.constraints.schema import Schema
from relalg.constraints.staged_operation import StagedOperation
from relalg.proofs import numbers, terms
from relalg.proofs.claims import Claims, Fault
from relalg.proofs.events import UndecidedError
from relalg.proofs.solver import Z3Solver, with_axioms
from relalg.proofs.symmetry import break_symmetry
from relalg.proofs.terms import FALSE, TRUE, Term, and_, eq, not_, or_
from relalg.staging.ir.types import Scalar, Table

_LARGEST = 8  # rows in a table
_STEPS = 70_000  # of programs and of trying data, over all sizes
_EFFORT = 3_500_000
_EFFORT_ANY_ORDER = 300_000  # without symmetry breaking
_SHAPES = 3  # tried at each size for a fault, if no data can be found to bring it about
_GUESSES = 60  # at data, for each of those
_Guess = Callable[[Term, Scalar], Term]


@dataclass(frozen=True)
class Example:
    """A counter-example: a fault, and a concrete state in which it happens."""

    claims: Claims
    fault: Fault
    shape: dict[Term, Term]  # which rows there are, their keys, and the rows among the arguments
    data: dict[Term, Term]  # the numbers that matter

    def value(self, term: Term) -> Term:
        known = self.shape | self.data
        return terms.evaluate([term], lambda atom: known.get(atom, atom))[0]


def examples(variant: StagedOperation, schema: Schema) -> Iterator[Example | None]:
    """For each size of the largest table in turn, the example with the fewest rows, if any."""
    steps, effort = _STEPS, _EFFORT
    for size in range(1, _LARGEST + 1):
        try:
            claims = Claims(variant, schema, size, steps)
        except UndecidedError:
            break
        search = _Search(claims, Z3Solver(effort))
        yield search.smallest()
        steps, effort = claims.world.steps, search.solver.effort
        if effort <= 0:
            break


class _Search:
    """The search at one size. The solver proposes a shape, which is the rows and their keys, and
    `_confirm` looks for numbers to go with it."""

    def __init__(self, claims: Claims, solver: Z3Solver) -> None:
        self.claims, self.solver, self._world = claims, solver, claims.world
        self._rows = [row for table in claims.tables for row in self._world.old_rows(table)]
        self._lives = [claims.before.live(row) for row in self._rows]
        self._faults = list(claims.faults)
        self._tried: list[Term] = []
        self._canonical = list(break_symmetry(claims))

    def smallest(self) -> Example | None:
        best, limit = None, TRUE
        with suppress(UndecidedError):
            while (found := self._find(limit)) is not None:
                count = sum(found.shape[live] is TRUE for live in self._lives)
                best, limit = found, not_(_at_least(count, self._lives))
        return best

    def _find(self, limit: Term) -> Example | None:
        misses = 0
        while self._faults:
            goal = or_(*(fault.when for fault in self._faults))
            formulas = with_axioms([*self.claims.givens, *self._tried, limit, goal], details=True)
            answer = self.solver.check([*formulas, *self._canonical], _EFFORT)
            if answer == "unsat":  # a fault may depend on the order of the rows
                answer = self.solver.check(formulas, _EFFORT_ANY_ORDER)
            if answer != "sat":
                return None
            shape = self._shape()
            if (found := self._confirm(shape)) is not None:
                return found
            misses += 1
            met = next(f for f in self._faults if self.solver.value(f.when) is TRUE)
            alike = [f for f in self._faults if (f.kind, f.subject) == (met.kind, met.subject)]
            if misses % _SHAPES:
                is_same = and_(*itertools.starmap(eq, shape.items()))
                self._tried.append(not_(and_(is_same, or_(*(fault.when for fault in alike)))))
            else:  # it must not hide the others
                self._faults = [fault for fault in self._faults if fault not in alike]
        return None

    def _shape(self) -> dict[Term, Term]:
        shape = {live: self.solver.value(live) for live in self._lives}
        others = [creation.event.args[0] for creation in self.claims.events.creations]
        for row in (*others, *map(terms.none, self.claims.tables)):
            shape[self._world.liveness(row.sort)(row)] = FALSE
        keys = [
            part for argument in self.claims.arguments.values() for part in terms.parts(argument)
        ]
        for row, live in zip(self._rows, self._lives, strict=True):
            places = (p for p in self._world.keys if p[0].table is row.sort and shape[live] is TRUE)
            keys += [self.claims.before.load(place, row) for place in places]
        for key in keys:
            if isinstance(key.sort, Table):
                rows = self._world.old_rows(key.sort)
                held = (row for row in rows if self.solver.value(eq(key, row)) is TRUE)
                shape[key] = next(held, terms.none(key.sort))
        return shape

    def _confirm(self, shape: dict[Term, Term]) -> Example | None:
        """Find data on which the fault happens with true arithmetic, which the solver lacks."""
        roots = [and_(*self.claims.givens), *(fault.when for fault in self.claims.faults)]
        roots = terms.evaluate(roots, lambda atom: shape.get(atom, atom))
        length = sum(1 for _ in terms.below(roots))
        for guess in itertools.islice(self._guesses(), _GUESSES):
            self._world.spend(length // 2)
            data: dict[Term, Term] = {}
            given, *faults = terms.evaluate(roots, functools.partial(self._datum, data, guess))
            first = next((i for i, when in enumerate(faults) if when is not FALSE), None)
            if given is TRUE and first is not None and faults[first] is TRUE:
                used = {term.data for term in terms.below([roots[0], roots[first + 1]])}
                data = {atom: value for atom, value in data.items() if atom.data in used}
                return Example(self.claims, self.claims.faults[first], shape, data)
            if not data:
                break
        return None

    def _datum(self, data: dict[Term, Term], guess: _Guess, atom: Term) -> Term:
        if atom.data not in self._world.data or any(arg.op != "const" for arg in atom.args):
            return atom
        if atom not in data:
            kind = self._world.data[atom.data][1]
            data[atom] = numbers.encode(numbers.decode(guess(atom, kind), kind), kind)
        return data[atom]

    def _guesses(self) -> Iterator[_Guess]:
        """Yield ways to choose data. Plain numbers come first, since they are easier to read, and
        then the solver's, and mixtures."""
        dice = random.Random(0)

        def mixture(pool: list[float], trust: float, *, integers: bool = False) -> _Guess:
            def guess(atom: Term, kind: Scalar) -> Term:
                is_guessed = kind.is_float or (integers and kind.is_integer)
                if not is_guessed or dice.random() < trust:
                    return self.solver.value(atom)
                return numbers.encode(dice.choice(pool), kind)

            return guess

        if any(kind.is_integer for _, kind in self._world.data.values()):
            for pool in ([0.0], [1.0], [2.0], *[[-1.0, 0.0, 1.0, 2.0, 3.0]] * 3):
                yield mixture(pool, 0, integers=True)
        for pool in ([0.0], [1.0], *[[0.0, 1.0]] * 4, *[[-1.0, 0.0, 1.0, 2.0]] * 6):
            yield mixture(pool, 0)
        yield mixture([], 1)
        for scale in itertools.cycle([10.0, 0.1, 1e3, 1e-3, 1.0, 1e6]):
            for trust, lowest in ((0.0, -4), (0.0, 1), (0.5, -4)):
                yield mixture([scale * i for i in range(lowest, 5)], trust)


def _at_least(count: int, tests: list[Term]) -> Term:
    reached = [TRUE] + [FALSE] * count
    for test in tests:
        reached[1:] = [or_(now, and_(fewer, test)) for fewer, now in itertools.pairwise(reached)]
    return reached[count]
