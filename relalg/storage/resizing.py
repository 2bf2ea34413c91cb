"""Tables that gain and lose rows. A row keeps its position, and holes are closed only when many."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.backends.memory import BLOCK, Buffer
from relalg.staging.errors import DataError
from relalg.staging.types import NO_ROW
from relalg.storage.atomic import complete
from relalg.storage.renumber import new_order, reorder, restore
from relalg.storage.storage import Storage
from relalg.storage.tables import MAX_POSITIONS, TableData, whole_blocks

_LEAST_GROWTH = 256  # positions
_HOLES = 0.15  # as a share of the rows: more than this among them slow kernels down


def larger(rows: TableData, most: int = MAX_POSITIONS, least: int = 0) -> int:
    """The next capacity for a table that is full."""
    wanted = max(rows.capacity + rows.capacity // 2 + _LEAST_GROWTH, least)
    capacity = min(whole_blocks(wanted), most // BLOCK * BLOCK)
    if capacity <= rows.capacity or capacity < least:
        raise DataError(f"{rows.table} is limited to {most:,} rows")
    return capacity


def grow(rows: TableData, capacity: int, *then: Callable[[], None]) -> None:
    """Add holes at the end. Nothing changes if memory runs out. The table must be `relabel`led."""
    moves: dict[Buffer, Buffer] = {}
    for column in rows.columns.values():
        for place in column.places:
            if place.buffer not in moves:
                moves[place.buffer] = Buffer(capacity * place.packing.stride)
                moves[place.buffer].data[: place.buffer.size] = place.buffer.read()
    steps = [functools.partial(old.adopt, new) for old, new in moves.items()]
    complete(*steps, functools.partial(setattr, rows, "capacity", capacity), *then)


def relabel(
    storage: Storage,
    rows: TableData,
    positions: NDArray[Any],
    births: NDArray[np.int64],
    next_birth: int,
    edits: int,
) -> None:
    """The rows are now those at `positions`, in that order, after `edits` came or went."""
    row_ids, order = new_order(rows.capacity)
    order[positions] = np.arange(len(positions), dtype=np.int32)
    holes = order.reshape(-1, BLOCK) < 0

    def change() -> None:
        for column in rows.columns.values():
            column.version += 1
            for slot in column.key_slots:
                np.copyto(column.places[slot].unfetched(), NO_ROW, where=holes)
            if column.key_slots:
                storage.keys_changed(column)
        rows.relabel(row_ids, births, next_birth, count=len(births), has_changed=edits > 0)
        storage.order_changed(rows)

    rows.edits += edits
    complete(change)


def tidy(storage: Storage, rows: TableData) -> None:
    """After a `relabel`, close holes where that pays, and let much changed rows be reordered."""
    order = rows.order
    assert order is not None
    used = np.flatnonzero(order >= 0)
    holes = (int(used[-1]) + 1 if len(used) else 0) - rows.count
    if rows.pinned:
        restore(storage, rows)
    elif holes > _HOLES * rows.count + _LEAST_GROWTH or rows.capacity > 4 * (
        rows.count + _LEAST_GROWTH
    ):
        reorder(storage, rows, used)
    if rows.edits > rows.count:
        rows.edits, rows.is_surveyed = 0, False
        for column in rows.columns.values():
            column.upsets = 0
