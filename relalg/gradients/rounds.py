"""Saves and restores a worklist's rounds. Its lists and counts follow from its marks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from relalg.gradients.rules import Derivation, HostState, Target, Targets
from relalg.staging.ir.types import Column
from relalg.worklists.rounds import Rounds


class Round(HostState):
    """The present round or the next. A copy has only the rows that are in it."""

    def __init__(self, rounds: Rounds, marks: Column) -> None:
        self.name, self._rounds, self._marks = marks.name, rounds, marks

    def rows(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The ids of its rows, and their marks."""
        rounds, marks = self._rounds, self._marks
        rounds.context.device.check()
        values = rounds.context.storage.places(marks)[0].values().reshape(-1)
        positions = np.flatnonzero(values != 0)  # which is several times faster for booleans
        return rounds.rows.ids_at(positions), values[positions]

    @override
    def save(self) -> Callable[[], None]:
        return functools.partial(self._rounds.restore, self._marks, *self.rows())

    @override
    def size(self) -> int:
        return 8 * self._rounds.rows.count


def held(derivation: Derivation, targets: Iterable[Target]) -> Targets:
    """The targets, with a round in place of each field or global that describes it."""
    states: dict[Target, Target] = {}
    followers = derivation.context.storage.followers or ()
    for rounds in (x for x in followers if isinstance(x, Rounds)):
        for parts, marks in (rounds.now, rounds.marks), (rounds.next, rounds.next_marks):
            state = derivation.once(("round", marks), functools.partial(Round, rounds, marks))
            states |= dict.fromkeys(parts, state)
    return frozenset(states.get(x, x) for x in targets)
