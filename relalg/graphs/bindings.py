"""Which value a recorded step sees, of a Python name that is rebound.

A name that is rebound between runs restages the steps that read it, as it would a launch. One that
is rebound between two steps, such as a loop's variable, has a value for each of them. The graph is
then frozen: every step keeps the code that it was recorded with.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from relalg.graphs.steps import Launch, Pairing, Search
from relalg.staging.guards import Guards
from relalg.staging.stage import Staged
from relalg.staging.types import Table


class Bindings:
    def __init__(self) -> None:
        self._readers: dict[Staged | Search, list[Launch | Pairing]] = {}
        self._guards: dict[Guards, None] = {}
        self._is_frozen = False

    def add(self, steps: Iterable[Launch | Pairing] = ()) -> None:
        """Note what new steps see, and whether the earlier ones still see the same."""
        for step in steps:
            self._readers.setdefault(step.stage(), []).append(step)
        self._guards = {part.guards: None for code in self._readers for part in _parts(code)}
        if self._is_frozen or self.is_stale():
            self._is_frozen = True
            for code, readers in self._readers.items():
                _freeze(readers, code)
            self._readers.clear()
            self._guards.clear()

    def is_stale(self) -> bool:
        """Whether a name that a step follows was rebound."""
        return any(guards.broken() for guards in self._guards)

    def renew(self, steps: Iterable[Launch | Pairing]) -> None:
        """Before a run, let the graph's steps see the names as they are now."""
        self._readers.clear()
        if not self._is_frozen:
            self.add(steps)


@dataclasses.dataclass(eq=False)
class _Frozen:
    """A `Search` that has no guards."""

    parts: Sequence[Staged]
    outputs: Sequence[tuple[str, Table]]
    run: Callable[[Sequence[Any]], None]


def _parts(code: Staged | Search) -> Sequence[Staged]:
    return [code] if isinstance(code, Staged) else code.parts


def _freeze(steps: list[Launch | Pairing], code: Staged | Search) -> None:
    parts = tuple(dataclasses.replace(part, guards=Guards()) for part in _parts(code))
    frozen: Any = parts[0] if isinstance(code, Staged) else _Frozen(parts, code.outputs, code.run)
    for step in steps:
        step.stage = lambda: frozen
