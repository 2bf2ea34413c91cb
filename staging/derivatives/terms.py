"""The terms that add up to an adjoint, each with what is known of when it is absent.

A value that a run did not use must add nothing, even where its slope is infinite or NaN. So a term
carries the condition under which it counts. That costs nothing until unlike terms are added.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from relalg.staging import ir
from relalg.staging.derivatives.drafts import Draft
from relalg.staging.derivatives.structured import FALSE, TRUE, zero

Guard: TypeAlias = tuple[tuple[ir.Value, bool], ...]
"""Tests, of which at least one must have the outcome beside it. With none, it always holds."""

_MOST_TESTS = 4


class Term(NamedTuple):
    """`value` if the `guard` holds, and otherwise zero.

    Arrays keep no tests. An adjoint that comes from one is the `origin` of the terms that
    are multiples of it. Those are zero if that is, whatever it was multiplied by.
    """

    value: ir.Value
    guard: Guard = ()
    is_masked: bool = True  # the value is zero already where the guard fails
    origin: ir.Value | None = None

    @classmethod
    def stored(cls, value: ir.Value) -> Term:
        return cls(value, origin=value)

    @property
    def is_certain(self) -> bool:
        return not self.guard and self.origin is None

    def scaled(self, value: ir.Value, *, keeps_zero: bool) -> Term:
        """The term for a multiple of this one's value."""
        origin = value if keeps_zero and self.origin is self.value else self.origin
        return Term(value, self.guard, not self.guard or (self.is_masked and keeps_zero), origin)

    def where(self, code: Draft, test: ir.Value, *, outcome: bool) -> Term:
        guard: Guard = ((test, outcome),)
        if self.guard:
            guard = ((code.op("and", holds(code, self.guard), holds(code, guard)), True),)
        return self._replace(guard=guard, is_masked=False)


def holds(code: Draft, guard: Guard) -> ir.Value:
    tests = (test if outcome else code.op("not", test) for test, outcome in guard)
    return functools.reduce(functools.partial(code.op, "or"), tests)


def counts(code: Draft, term: Term | None) -> ir.Value:
    return FALSE if term is None else holds(code, term.guard) if term.guard else TRUE


def either(code: Draft, guards: Sequence[Guard]) -> Guard:
    tests = {test: None for guard in guards for test in guard}
    if not all(guards) or any((test, not outcome) in tests for test, outcome in tests):
        return ()
    return (*tests,) if len(tests) <= _MOST_TESTS else ((holds(code, (*tests,)), True),)


def exact(code: Draft, term: Term) -> ir.Value:
    """What a term comes to, as one value."""
    value, nothing = term.value, zero(term.value.type)
    if term.origin is not None and term.origin is not value:
        # A zero may have a derivative of its own, so only a NaN is replaced.
        is_absent = code.op("and", code.op("eq", term.origin, 0), code.op("ne", value, value))
        value = code.op("select", is_absent, nothing, value)
    if term.guard and not term.is_masked:
        value = code.op("select", holds(code, term.guard), value, nothing)
    return value


def total(code: Draft, terms: Sequence[Term]) -> Term:
    if len(terms) == 1:
        return terms[0]
    groups: dict[tuple[Guard, ir.Value | bool | None], Term] = {}
    for term in terms:
        is_origin = term.origin is term.value
        if earlier := groups.get(key := (term.guard, is_origin or term.origin)):
            value = code.op("add", earlier.value, term.value)
            is_masked = earlier.is_masked and term.is_masked
            groups[key] = Term(value, term.guard, is_masked, value if is_origin else term.origin)
        else:
            groups[key] = term
    parts = list(groups.values())
    if len(parts) == 1:
        return parts[0]
    guard = either(code, [x.guard for x in parts])
    first, second = parts[:2]
    are_sides = len(parts) == 2 and not guard and len(first.guard) == len(second.guard) == 1
    if are_sides and first._replace(guard=second.guard) == second:  # of one select
        return Term(first.value, origin=first.origin)
    value = functools.reduce(functools.partial(code.op, "add"), (exact(code, x) for x in parts))
    has_origin = any(x.origin for x in parts) and not any(x.is_certain for x in parts)
    return Term(value, guard, origin=value if has_origin else None)
