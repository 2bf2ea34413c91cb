"""Tests that assign with `:=`, where what a name holds depends on how the test came out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from relalg.staging.capture.state import LocalNames
from relalg.staging.tracing.arithmetic import negate
from relalg.staging.tracing.symbols import Truth, node_of


class AssigningTest(Truth):
    """A symbolic test, with the names' values on the paths that pass it and on those that fail.

    It goes straight to the statement that tests it, so no assignment can make the values stale.
    """

    __slots__ = ("failed", "passed", "state")

    def __init__(
        self, test: Truth, state: LocalNames, passed: Sequence[Any], failed: Sequence[Any]
    ) -> None:
        super().__init__(node_of(test), test.if_true, test.if_false)
        self.state, self.passed, self.failed = state, passed, failed


def assume(test: Truth | bool, outcome: bool) -> None:
    """Give the names what they hold where `test` has this outcome."""
    if isinstance(test, AssigningTest):
        test.state.write(test.passed if outcome else test.failed)


def opposite(test: Truth | bool) -> Truth | bool:
    negated = negate(test)
    if isinstance(test, AssigningTest) and isinstance(negated, Truth):
        return AssigningTest(negated, test.state, test.failed, test.passed)
    return negated
