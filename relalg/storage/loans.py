"""Lends a field to the host as an array."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.backends.device import Device
from relalg.backends.memory import PLANAR, Buffer, plane_length
from relalg.staging.errors import DataError
from relalg.storage import transfer
from relalg.storage.layouts import note_use, repack, sharers
from relalg.storage.renumber import restore
from relalg.storage.storage import Storage
from relalg.storage.tables import ColumnData, Style, Use
from relalg.typed import arrays


class Loan:
    """A view of storage where that can be had, and otherwise a copy that is kept in step."""

    def __init__(
        self, storage: Storage, device: Device, column: ColumnData, *, in_place: bool
    ) -> None:
        self._storage, self._device, self.column = storage, device, column
        rows, self._dtype = column.rows, arrays.dtype_of(column.kind)
        if in_place and not rows.pinned:
            # From now on storage order is the host's, so all such views agree with one another.
            rows.pinned = True
            if rows.order is not None:
                restore(storage, rows)
        self._is_view = rows.pinned and not column.key_slots
        self._was_pinned = column.is_pinned
        self._style, self._group = column.style, sharers(column)
        self._left = column.places[0].buffer
        if self._is_view:
            if rows.grid and column.style is Style.BLOCKS:
                note_use(storage, column, Use.LENT)
            lanes, is_structured = column.places[0].packing.lanes, self._dtype.base.names
            is_strided = len(column.buffers) == 1 and (lanes == 1 or lanes == PLANAR)
            if is_structured and rows.grid:
                column.uses |= Use.LENT
            # A buffer that holds keys is replaced when their target is renumbered.
            may_move = any(other.key_slots for other in self._group)
            if may_move or not is_strided or (is_structured and lanes == PLANAR):
                repack(storage, [column], Style.RECORDS)
            column.is_pinned = True
        self._was_moved = column.places[0].buffer is not self._left
        try:
            self._buffer, self._host = self._view() if self._is_view else self._copy()
            self.array = device.lend(self._buffer, self._host.view())
        except BaseException:
            self._unpin()
            raise
        self._allow_writes(not column.key_slots)

    def _allow_writes(self, allowed: bool) -> None:
        if isinstance(self.array, np.ndarray):  # a GPU's arrays have no such flag
            self.array.flags.writeable = allowed

    def _copy(self) -> tuple[Buffer, NDArray[Any]]:
        values = transfer.read(self._storage, self.column)
        buffer = Buffer().fill(values)
        return buffer, np.ndarray(values.shape, values.dtype, buffer.data)

    def _view(self) -> tuple[Buffer, NDArray[Any]]:
        rows, place = self.column.rows, self.column.places[0]
        strides = [place.resolved.stride]
        for size in rows.grid.padded_shape[:0:-1] if rows.grid else ():
            strides.insert(0, strides[0] * size)
        item, scale = self._dtype, plane_length(place.capacity) if place.capacity else 1
        strides += [scale * stride for stride in np.empty(item.shape, item.base).strides]
        data, shape = place.buffer.unfetched(), rows.shape + item.shape
        return place.buffer, np.ndarray(shape, item.base, data, place.packing.offset, strides)

    def put_back(self) -> None:
        """Make storage hold what the array does."""
        if self.column.key_slots:
            return
        self._device.reclaim(self._buffer)
        self.column.version += 1
        if not self._is_view:
            self._buffer.read()
            transfer.prepare_load(self._storage, self.column, self._host)()

    def refresh(self) -> None:
        """Make the array hold what storage does."""
        if not self._is_view:
            self._check_keys()
            self._buffer.discard()
            self._host[...] = transfer.read(self._storage, self.column)
        self._device.renew(self._buffer)

    def _check_keys(self) -> None:
        """Where an array cannot be made read-only, a write to it must still not pass in silence."""
        if self.column.key_slots and not isinstance(self.array, np.ndarray):
            before = self._buffer.read().copy()
            self._device.reclaim(self._buffer)
            if not np.array_equal(before, self._buffer.read()):
                raise DataError(
                    f"{self.column.name} holds keys, so it is lent read-only, and what was written "
                    "to the array is not kept. Load it with store[field] = ..."
                )

    def end(self) -> None:
        self.put_back()
        self._unpin()
        self._allow_writes(False)  # a late write would be lost, so it must fail
        self._check_keys()

    def _unpin(self) -> None:
        self.column.is_pinned = self._was_pinned
        if self._was_pinned and self._was_moved:
            stayed = [c for c in self._group if c is self.column or self._left in c.buffers]
            repack(self._storage, stayed, self._style)
