"""Merges control flow in symbolic execution: the ways in which a piece of code may end, and what
its variables then hold."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from relalg.proofs.events import Creation, Place
from relalg.proofs.terms import FALSE, TRUE, Term, and_, ite, not_, or_
from relalg.staging import ir

Locals: TypeAlias = dict[ir.Variable | tuple[Creation, Place], Term]
"""Each variable's value, new rows' slots included. It is never changed once it is handed on."""


class End(NamedTuple):
    """One way for code to end: its condition, and the values of the variables there."""

    when: Term
    values: Locals


Ends: TypeAlias = dict[ir.Label | None, End]
"""A block's ends, by the label that is left, or None for running to the end. Only one happens.

Nothing after an abort or a failure matters, so such a run may be counted with any end, or none.
"""


def choose(test: Term, a: Locals, b: Locals) -> Locals:
    if a is b:
        return a
    return b | {name: ite(test, value, b.get(name, value)) for name, value in a.items()}


def add_end(ends: Ends, label: ir.Label | None, when: Term, values: Locals) -> None:
    if when is FALSE:
        return
    if (known := ends.get(label)) is not None:
        when, values = or_(known.when, when), choose(known.when, known.values, values)
    ends[label] = End(when, values)


def normalised(ends: Ends) -> Ends:
    """If there is only one end, drop its condition, since it must happen."""
    return {label: End(TRUE, end.values) for label, end in ends.items()} if len(ends) == 1 else ends


def branched(test: Term, then: Ends, otherwise: Ends) -> Ends:
    """Merge the ends of the two branches of an `if`."""
    if not (then and otherwise):
        return then or otherwise
    ends = {label: End(and_(test, end.when), end.values) for label, end in then.items()}
    for label, end in otherwise.items():
        if label in then:
            when = ite(test, then[label].when, end.when)
            ends[label] = End(when, choose(test, then[label].values, end.values))
        else:
            ends[label] = End(and_(not_(test), end.when), end.values)
    return normalised(ends)


class Sequence:
    """Accumulates the ends of pieces of code that run one after another."""

    def __init__(self, values: Locals) -> None:
        self.when, self.values = TRUE, values
        self._left: Ends = {}

    def then(self, ends: Ends) -> None:
        for label, end in ends.items():
            if label is not None:
                add_end(self._left, label, and_(self.when, end.when), end.values)
        when, self.values = ends.get(None, (FALSE, self.values))
        self.when = and_(self.when, when)

    def ends(self) -> Ends:
        ends = dict(self._left)
        add_end(ends, None, self.when, self.values)
        return normalised(ends)
