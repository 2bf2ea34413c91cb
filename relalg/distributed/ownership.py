"""Records which rank owns each row of a table. No rank has the whole directory."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from relalg.distributed.alltoall import AllToAll
from relalg.distributed.channel import Channel
from relalg.distributed.ids import Ids, find, projections
from relalg.storage.tables import TableData


class Basis(Enum):
    """Why a table's rows are where they are."""

    NONE = auto()  # it has not been partitioned
    ARBITRARY = auto()  # no key gave a reason, so new keys may
    LINKED = auto()  # it was cut, or follows a table that was
    MIGRATING = auto()  # its rows go to the cells that they are in
    GIVEN = auto()  # by the user


class Ownership:
    """This rank's rows of a table. The owner of any other row is found by a rule, or else in the
    directory, of which each rank keeps the entries for one contiguous run of ids."""

    def __init__(self, channel: Channel, whole: TableData) -> None:
        self._channel, self.whole, self.table = channel, whole, whole.table
        self.basis = Basis.NONE
        self.version = 0
        self._directory: Ids | None = None
        self._projections: tuple[int, list[NDArray[np.bool_]]] = -1, []
        self._rule: Callable[[Ids], Ids] = self.in_runs
        self.owned = np.arange(*self._run(), dtype=np.int32)

    def _run(self) -> tuple[int, int]:
        count, rank, size = self.whole.count, self._channel.rank, self._channel.size
        return -(-rank * count // size), -(-(rank + 1) * count // size)

    def in_runs(self, ids: Ids) -> Ids:
        """The owners, were each rank to have a run of ids."""
        return ids.astype(np.int64) * self._channel.size // max(self.whole.count, 1)

    @property
    def projections(self) -> list[NDArray[np.bool_]]:
        """For each axis of a grid, which coordinates occur among the owned cells."""
        if self._projections[0] != self.version:
            self._projections = self.version, projections(self.owned, self.whole.shape)
        return self._projections[1]

    def owns(self, ids: Ids) -> NDArray[np.bool_]:
        return find(self.owned, ids) >= 0

    def others(self, ids: Ids) -> Ids:
        return ids[~self.owns(ids)]

    def owners(self, ids: Ids) -> Ids:
        """The rank that owns each row. It is collective."""
        if self._directory is None:
            return self._rule(ids)
        exchange = AllToAll(self._channel, self.in_runs(ids))
        (asked,) = exchange.send(ids.astype(np.int32))
        return exchange.reply(self._directory[asked - self._run()[0]])[0]

    def follow_rule(self, owned: Ids, rule: Callable[[Ids], Ids]) -> None:
        """Own these rows, where a function gives the owner of any row."""
        self.owned, self._rule, self._directory = owned, rule, None
        self.version += 1

    def take(self, owned: Ids) -> None:
        """Own these rows. It is collective, and the ranks have every row once between them."""
        exchange, (first, stop) = AllToAll(self._channel, self.in_runs(owned)), self._run()
        directory = np.empty(stop - first, np.min_scalar_type(self._channel.size))
        directory[exchange.send(owned)[0] - first] = exchange.senders()
        self.owned, self._directory = owned, directory
        self.version += 1
