"""Summarises a loop with any number of turns, from one symbolic run of its body.

The turn that leaves the loop, and the values carried between turns, are new symbols. Their axioms
are true of every run, but do not pin them down: they say nothing of the order of the turns.
"""

from __future__ import annotations

from collections.abc import Iterable

from relalg.proofs import flow, terms
from relalg.proofs.events import place_of
from relalg.proofs.flow import End, Ends, Locals
from relalg.proofs.terms import (
    BOOL,
    FALSE,
    INT,
    TRUE,
    Term,
    Uninterpreted,
    and_,
    at_most,
    eq,
    forall,
    implies,
    ite,
    not_,
    number,
    or_,
    substitute,
)
from relalg.staging import ir

_COUNTED = 3  # a counter tells this many turns apart
_Turn = dict[Term, Term]


class Summary:
    """The summary of one loop. Run the body on the variables `entry`, under the condition `runs`.
    Then `close` gives the loop's ends."""

    def __init__(
        self,
        node: ir.Loop | ir.ForEach,
        outer: tuple[Term, ...],
        own: tuple[Term, ...],
        visits: Term,
        values: Locals,
    ) -> None:
        self._outer, self._own, self._visits, self._initial = outer, own, visits, values
        self._is_query = isinstance(node, ir.ForEach)
        nodes = list(ir.walk(node.blocks[0]))
        changed: set[object] = {x.variable for x in nodes if isinstance(x, ir.Assign)}
        changed |= {place_of(x) for x in nodes if isinstance(x, ir.StoreField)}
        self._carried = {
            name: terms.unknown(value, *outer, *own)
            for name, value in values.items()
            if (name[1] if isinstance(name, tuple) else name) in changed
        }
        inner = {x.label for x in nodes if isinstance(x, ir.Scope)}
        may_leave = any(isinstance(x, ir.Leave) and x.label not in inner for x in nodes)
        self._reached = Uninterpreted(BOOL)(*outer, *own) if may_leave else TRUE
        self.entry, self.runs = values | self._carried, and_(visits, self._reached)
        self._latest: dict[Term, tuple[Term, _Turn, Term, _Turn]] = {}

    def close(self, body: Ends) -> Ends:
        exits = {label: end for label, end in body.items() if label is not None}
        leaves = or_(*(end.when for end in exits.values()))
        stops = terms.exists(self._own, and_(self._visits, leaves))
        last = self._some_turn(*self._outer)
        self._state(
            [self._reached, *last.values()],
            implies(stops, substitute(and_(self.runs, leaves), last)),
            implies(and_(self._visits, not_(stops)), self._reached),
            implies(and_(self.runs, leaves), self._is(last)),
        )
        ends: Ends = {}
        for label, (when, values) in exits.items():
            when = stops if len(exits) == 1 else and_(stops, substitute(when, last))
            flow.add_end(ends, label, when, {n: substitute(x, last) for n, x in values.items()})
        completes, after = body.get(None, End(FALSE, self.entry))
        final = {
            name: self._carry(self._initial[name], entry, after[name], and_(self.runs, completes))
            for name, entry in self._carried.items()
        }
        flow.add_end(ends, None, not_(stops), self._initial | final)
        return ends

    def _some_turn(self, *given: Term) -> _Turn:
        return {x: terms.unknown(x, *given) for x in self._own}

    def _is(self, turn: _Turn) -> Term:
        return and_(*(eq(x, value) for x, value in turn.items()))

    def _state(self, about: Iterable[Term], *facts: Term, detail: bool = False) -> None:
        """Attach facts about every turn, as axioms, to the symbols of the terms `about`."""
        axioms = [forall((*self._outer, *self._own), fact) for fact in facts]
        for term in about:
            if term.op == "apply":
                (term.data.details if detail else term.data.axioms).extend(axioms)

    def _carry(self, initial: Term, entry: Term, after: Term, completes: Term) -> Term:
        """Say what a variable holds as a turn starts, and give what it holds after the last."""
        if entry.op == "bundle":
            each = zip(initial.args, entry.args, after.args, strict=True)
            return terms.bundle(entry.sort, (self._carry(*part, completes) for part in each))
        assigns, value = _change(entry, after)
        assigns = and_(completes, assigns)
        if assigns is FALSE:
            self._state([entry], eq(entry, initial))
            return initial
        if self._is_query and _is_counter(initial, entry, value):
            return self._count(initial, entry, assigns)
        ever, last, earlier, previous = self._assignments(assigns)
        self._state(
            [entry],
            implies(self.runs, eq(entry, ite(earlier, substitute(value, previous), initial))),
        )
        return ite(ever, substitute(value, last), initial)

    def _assignments(self, assigns: Term) -> tuple[Term, _Turn, Term, _Turn]:
        """Whether any turn assigns, and the last that does. Then the same, before this turn."""
        if assigns not in self._latest:
            outer, every = self._outer, (*self._outer, *self._own)
            ever, last = Uninterpreted(BOOL)(*outer), self._some_turn(*outer)
            earlier, previous = Uninterpreted(BOOL)(*every), self._some_turn(*every)
            self._state([ever], implies(assigns, ever), implies(ever, substitute(assigns, last)))
            other = and_(ever, substitute(assigns, previous), not_(self._is(previous)))
            self._state([earlier], implies(earlier, other))
            self._latest[assigns] = ever, last, earlier, previous
        return self._latest[assigns]

    def _count(self, initial: Term, entry: Term, counts: Term) -> Term:
        """Give a counter's final value, with axioms that are exact up to `_COUNTED`."""
        total = Uninterpreted(INT)(*self._outer)
        turns = [self._some_turn(*self._outer) for _ in range(_COUNTED)]
        ever = terms.exists(self._own, counts)
        self._state(
            [entry, total],
            and_(at_most(initial, total), eq(ever, terms.less(initial, total))),
            implies(self.runs, and_(at_most(initial, entry), at_most(entry, total))),
        )
        facts, cases = [], []
        for i, turn in enumerate(turns):
            so_far = number(initial.data + i)
            happens = terms.less(so_far, total)
            facts.append(implies(happens, substitute(and_(counts, eq(entry, so_far)), turn)))
            cases.append(and_(happens, self._is(turn)))
        later = and_(at_most(number(initial.data + _COUNTED), entry), terms.less(entry, total))
        self._state([entry, total], *facts, implies(counts, or_(*cases, later)), detail=True)
        return total


def _change(entry: Term, after: Term) -> tuple[Term, Term]:
    """Give the condition under which `after` is not just `entry` handed on, and its value then."""
    if entry.sort == BOOL:
        return terms.ne(entry, after), after
    found: dict[Term, tuple[Term, Term]] = {}
    for term in terms.below([after], lambda term: term.op == "ite" and term.sort == entry.sort):
        if term.op == "ite" and term.sort == entry.sort:
            test, (a, x), (b, y) = term.args[0], found[term.args[1]], found[term.args[2]]
            found[term] = ite(test, a, b), y if a is FALSE else x if b is FALSE else ite(test, x, y)
        else:
            found[term] = terms.truth(term is not entry), term
    return found[after]


def _is_counter(initial: Term, entry: Term, value: Term) -> bool:
    """Whether it steps by one and cannot wrap, as a table has fewer than 2**31 rows."""
    is_step = value.op == "add" and set(value.args) == {entry, number(1)}
    return is_step and initial.op == "const" and initial.data + (1 << 31) - 1 <= value.data.highest
