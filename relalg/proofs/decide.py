"""Tries by turns for a proof that holds at every size, and for a counter-example."""

from __future__ import annotations

import itertools

from relalg.constraints.schema import Schema
from relalg.constraints.staged_operation import StagedOperation
from relalg.proofs.attempts import Attempts
from relalg.proofs.claims import Claims
from relalg.proofs.counterexample import Line, explain, risk
from relalg.proofs.events import UndecidedError
from relalg.proofs.search import examples

_STEPS = 100_000
_EFFORT = 8_000_000
# The effort for each fault, and how many more sizes to search if that is not enough. A solver may
# spend all that it is given on a false claim, while most of those fail on a few rows.
_ROUNDS = (150_000, 3), (500_000, None)


def decide(variant: StagedOperation, schema: Schema) -> str | list[Line] | None:
    """Return None for a proof, lines for a refutation, and otherwise the reason for neither."""
    search = examples(variant, schema)
    try:
        claims = Claims(variant, schema, None, _STEPS)
    except UndecidedError as error:
        return next(map(explain, filter(None, search)), str(error))
    open_, attempts = list(claims.faults), Attempts(claims, _EFFORT)
    for effort, sizes in _ROUNDS:
        while open_ and attempts.rules_out(open_[0], effort, insists=sizes is None):
            del open_[0]
        if not open_:
            return None
        for example in filter(None, itertools.islice(search, sizes)):
            return explain(example)
    return f"the prover could not tell whether it can {risk(open_[0])}"
