"""Warns of code that is staged again and again."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable

from relalg.staging.errors import RestagingWarning
from relalg.staging.source import user_depth
from relalg.staging.stage import Staged

_WARN_AFTER = 5  # restagings for one changing name
_MANY_OBJECTS = 32  # variants for one set, which differ in an object that is an argument


class Restagings:
    """Counts why one function was staged again, and warns once a cause has recurred too often."""

    def __init__(self, owner: str) -> None:
        self._owner, self._counts = owner, Counter[str]()

    def note(self, replaced: Iterable[Staged]) -> None:
        """Count one restaging against each name whose change made some of these stale."""
        for name in filter(None, {part.guards.broken() for part in replaced}):
            self._counts[name] += 1
            if self._counts[name] == _WARN_AFTER:
                message = (
                    f"{self._owner} is compiled again each time that {name} changes. Pass it as a "
                    "parameter, or keep it in a Global"
                )
                warnings.warn(message, RestagingWarning, stacklevel=user_depth())

    def note_objects(self, kind: type[object], count: int) -> None:
        if count == _MANY_OBJECTS:
            message = (
                f"{self._owner} is compiled again for each new {kind.__name__} that it is given. "
                "Make that once, outside the loop, and pass numbers that change as parameters, "
                "in a tuple or in a Struct"
            )
            warnings.warn(message, RestagingWarning, stacklevel=user_depth())
