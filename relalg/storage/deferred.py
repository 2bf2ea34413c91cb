"""A table's order, computed lazily: only if something asks for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.backends.memory import Buffer


class Labels(NamedTuple):
    """The mapping between a table's row ids, positions and stable ids."""

    positions: NDArray[np.int32]  # by id
    stable_ids: NDArray[np.int64]  # by id
    row_ids: Buffer  # by position


class _Pending(NamedTuple):
    find: Callable[..., Labels]
    arrays: tuple[NDArray[Any], ...]
    are_own: bool


class Deferred:
    """`Labels` that `find` computes on first use. `find` reads nothing that can change but its
    `arrays`. Call `detach` before those do."""

    def __init__(self, find: Callable[..., Labels], *arrays: NDArray[Any]) -> None:
        self._state: Labels | _Pending = _Pending(find, arrays, are_own=False)

    def detach(self) -> None:
        """Take copies of the arrays, if the labels have not been computed yet."""
        state = self._state
        if isinstance(state, _Pending) and not state.are_own:
            self._state = _Pending(state.find, tuple(x.copy() for x in state.arrays), are_own=True)

    @property
    def labels(self) -> Labels:
        while isinstance(state := self._state, _Pending):
            found = state.find(*state.arrays)
            if self._state is state:  # or else another thread may have changed the arrays
                self._state = found
        return state
