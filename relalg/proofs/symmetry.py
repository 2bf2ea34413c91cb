"""Symmetry breaking: allows few of the ways to number a state's rows, to spare the solver."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from relalg.proofs import terms
from relalg.proofs.claims import Claims
from relalg.proofs.terms import FALSE, TRUE, Term, and_, eq, implies, or_


def break_symmetry(claims: Claims) -> Iterator[Term]:
    """Yield constraints that number rows as the arguments and keys first name them, or else sort
    them by their keys."""
    world, before = claims.world, claims.before
    keys = {
        row: [before.load(place, row) for place in world.keys if place[0].table is table]
        for table in claims.tables
        for row in world.old_rows(table)
    }
    mentions = [(TRUE, key) for given in claims.arguments.values() for key in terms.parts(given)]
    mentions += [(before.live(row), key) for row in keys for key in keys[row]]
    for table in claims.tables:
        own = [(counts, key) for counts, key in mentions if key.sort is table]
        for first, second in itertools.pairwise(world.old_rows(table)):
            is_named = FALSE
            for counts, key in own:
                yield implies(and_(counts, eq(key, second)), is_named)
                is_named = or_(is_named, and_(counts, eq(key, first)))
            if not own:
                yield implies(before.live(second), _in_order(claims, keys[first], keys[second]))


def _in_order(claims: Claims, first: list[Term], second: list[Term]) -> Term:
    ordered = TRUE
    for a, b in zip(first[::-1], second[::-1], strict=True):
        pairs = itertools.combinations([terms.none(a.sort), *claims.world.old_rows(a.sort)], 2)
        is_less = or_(*(and_(eq(a, x), eq(b, y)) for x, y in pairs))
        ordered = or_(is_less, and_(eq(a, b), ordered))
    return ordered
