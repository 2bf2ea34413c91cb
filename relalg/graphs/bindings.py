"""Decides which value a recorded step sees when a Python name that it reads is rebound.

A name that is rebound between runs restages the steps that read it, as it would a launch. One that
is rebound between two steps, such as a loop's variable, has a value for each of them. The graph is
then frozen: every step keeps the code that it was recorded with.

What a recorded function itself read, such as a number that it passed to a kernel, is always frozen.
A run warns if something frozen has changed, unless it changed between two steps.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from relalg.graphs.recorded_reads import RecordedGuards, RecordedReads
from relalg.runtime.steps import JoinCode, JoinStep, Launch, Step, copied, staged
from relalg.staging.errors import StaleValueWarning
from relalg.staging.ir.types import Table
from relalg.staging.source import user_depth
from relalg.staging.stage import Staged
from relalg.staging.tracing.guards import Guards


class Bindings:
    """The guards of a graph's steps and of its recorded functions."""

    def __init__(self) -> None:
        self._readers: dict[Staged | JoinCode, list[Launch | JoinStep]] = {}
        self._guards: dict[Guards, None] = {}
        self._is_frozen = False
        self.is_followed = True  # an outer graph restages these steps, and need not warn of them
        self._of_frozen_steps, self._of_functions = Guards(), RecordedGuards()
        self._of_inner_graphs: dict[Guards, None] = {}

    def calling(
        self, function: object, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> AbstractContextManager[None]:
        """Track what a function reads from Python, while it is called to record its steps."""
        self._of_functions.give_up_broken()
        return RecordedReads(self._of_functions).around(function, args, kwargs)

    def include(self, inner: Bindings) -> None:
        self._of_inner_graphs |= dict.fromkeys(inner._of_frozen_values())
        self._of_inner_graphs |= {} if inner.is_followed else inner._guards

    def _of_frozen_values(self) -> tuple[Guards, ...]:
        return self._of_functions, self._of_frozen_steps, *self._of_inner_graphs

    def warn_of_changes(self) -> None:
        for guards in self._of_frozen_values():
            if name := guards.broken():
                message = (
                    f"{name} has changed since this graph or solver was recorded, and it still "
                    "uses the old value. Keep what changes in a Global, or record it again. If the "
                    "old value is wanted, pass it to graph.call or functools.partial as an argument"
                )
                warnings.warn(message, StaleValueWarning, stacklevel=user_depth())
                return

    def add(self, steps: Iterable[Launch | JoinStep] = ()) -> None:
        """Note what new steps see, and whether the earlier ones still see the same."""
        for step in steps:
            self._readers.setdefault(step.stage(), []).append(step)
        self._guards = {part.guards: None for code in self._readers for part in _parts(code)}
        if self._is_frozen or self.is_stale():
            self._is_frozen = True
            for code, readers in self._readers.items():
                _freeze(readers, code)
            for guards in self._guards:
                self._of_frozen_steps.adopt(guards)
            self._of_frozen_steps.give_up_broken()
            self._readers.clear()
            self._guards.clear()

    def is_stale(self) -> bool:
        """Whether a name that a step follows was rebound."""
        return any(guards.broken() for guards in self._guards)

    def renew(self, steps: Iterable[Launch | JoinStep]) -> None:
        """Before a run, let the graph's steps see the names as they are now."""
        self._readers.clear()
        if not self._is_frozen:
            self.add(steps)


@dataclasses.dataclass(eq=False)
class _Frozen:
    """A `JoinCode` that has no guards."""

    parts: Sequence[Staged]
    outputs: Sequence[tuple[str, Table]]
    run: Callable[[Sequence[Any]], None]
    original: JoinCode


def unfrozen(code: JoinCode) -> JoinCode:
    return code.original if isinstance(code, _Frozen) else code


def _parts(code: Staged | JoinCode) -> Sequence[Staged]:
    return [code] if isinstance(code, Staged) else code.parts


def frozen(body: list[Step]) -> list[Step]:
    """A copy of some steps, which keeps the code that they have now."""
    copies, readers = copied(body), dict[Staged | JoinCode, list[Launch | JoinStep]]()
    for step in staged(copies):
        readers.setdefault(step.stage(), []).append(step)
    for code, each in readers.items():
        _freeze(each, code)
    return copies


def _freeze(steps: list[Launch | JoinStep], code: Staged | JoinCode) -> None:
    """Pin steps to the code that they have now, without its guards."""
    parts = tuple(part.unguarded() for part in _parts(code))
    pinned: Any = parts[0]
    if not isinstance(code, Staged):
        pinned = _Frozen(parts, code.outputs, code.run, unfrozen(code))
    for step in steps:
        step.stage = lambda: pinned
