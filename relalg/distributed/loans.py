"""Lends a field that ranks share. Each gets a copy of all of it, and all must change it alike."""

from __future__ import annotations

import numpy as np

from relalg.backends.memory import Buffer
from relalg.distributed.host_access import HostAccess
from relalg.distributed.rank_state import RankState
from relalg.staging.errors import DataError
from relalg.staging.ir.types import Column, Table
from relalg.typed.arrays import checked_slots


class SharedLoan:
    def __init__(self, rank_state: RankState, access: HostAccess, column: Column) -> None:
        self._access = access
        self._rank_state, self._device, self.column = (
            rank_state,
            rank_state.tables.context.device,
            column,
        )
        self._has_keys = any(isinstance(kind, Table) for kind in column.slots)
        values = access.read(column)
        self._buffer = Buffer().fill(values)
        self._host = np.ndarray(values.shape, values.dtype, self._buffer.data)
        self._lent = self._buffer.read().copy() if self._has_keys else None
        self.array = self._device.lend(self._buffer, self._host.view())
        self._allow_writes(not self._has_keys)

    def _allow_writes(self, allowed: bool) -> None:
        if isinstance(self.array, np.ndarray):
            self.array.flags.writeable = allowed

    def put_back(self) -> None:
        self._device.reclaim(self._buffer)
        column, data = self.column, self._buffer.read()
        if self._lent is None:
            shape = self._rank_state.whole.rows(column.table).shape
            self._access.load(
                column, lambda: checked_slots(column.kind, self._host, shape, column.name)
            )
        elif not np.array_equal(data, self._lent):
            raise DataError(f"{column} holds keys, so it is lent read-only. Load it instead")

    def refresh(self) -> None:
        values = self._access.read(self.column)
        self._buffer.discard()
        self._host[...] = values
        self._lent = self._buffer.read().copy() if self._has_keys else None
        self._device.renew(self._buffer)

    def end(self) -> None:
        try:
            self.put_back()
        finally:
            self._allow_writes(False)
