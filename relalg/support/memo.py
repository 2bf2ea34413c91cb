"""A cache of bounded size."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_T = TypeVar("_T")
_MOST_KEPT = 128


class Memo:
    """Keeps what is derived from staged code, so that each store does not compile it anew."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """Threads that make one thing at once all get the first."""
        found: _T | None = self._kept.get(key)
        if found is None:
            found = self._kept.setdefault(key, make())
            for old in list(self._kept)[:-_MOST_KEPT]:
                self._kept.pop(old, None)
        return found
