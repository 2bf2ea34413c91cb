"""Tables that gain and lose rows. A row keeps its position, and holes are closed only when many."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.backends.memory import BLOCK, Buffer
from relalg.staging import messages
from relalg.staging.errors import DataError
from relalg.staging.ir.types import NO_ROW
from relalg.storage.atomic import complete
from relalg.storage.deferred import Deferred, Labels
from relalg.storage.renumber import new_order, reorder, restore
from relalg.storage.storage import Storage
from relalg.storage.tables import MAX_POSITIONS, TableData, whole_blocks

LEAST_GROWTH = 256  # positions
HOLES = 0.15  # as a share of the rows: more than this among them slow kernels down
MOST_SLACK = 4  # a table shrinks once it has this many times the positions that it needs
_FEW_HOLES = 0.005  # more than this leave enough blocks ragged to be worth closing, in time


def larger(rows: TableData, most: int = MAX_POSITIONS, least: int = 0, *, share: int = 2) -> int:
    """The next capacity for a table that is full: by one part in `share`, if that is enough."""
    wanted = max(rows.capacity + rows.capacity // share + LEAST_GROWTH, least)
    capacity = min(whole_blocks(wanted), most // BLOCK * BLOCK)
    if capacity <= rows.capacity or capacity < least:
        raise DataError(messages.TOO_MANY_ROWS.format(table=rows.table, most=most))
    return capacity


def grow(rows: TableData, capacity: int, *then: Callable[[], None], room: int = 0) -> None:
    """Add holes at the end. Nothing changes if memory runs out. The table must be `relabel`led.

    A field that has to move gets `room` for so many positions, which takes no memory until used.
    """
    moves: dict[Buffer, Buffer] = {}
    for column in rows.columns.values():
        for place in column.places:
            if place.buffer not in moves:
                stride = place.packing.stride
                moves[place.buffer] = place.buffer.extended(capacity * stride, room * stride)
                moves[place.buffer].data[place.buffer.size :] = 0
    steps = [functools.partial(old.adopt, new) for old, new in moves.items()]
    complete(*steps, functools.partial(setattr, rows, "capacity", capacity), *then)


def relabel(
    storage: Storage,
    rows: TableData,
    positions: NDArray[Any],
    stable_ids: NDArray[np.int64],
    next_stable_id: int,
    edits: int,
) -> None:
    """The rows are now those at `positions`, in that order, after `edits` came or went."""
    row_ids = labelled(positions, stable_ids, rows.capacity).row_ids
    holes = np.flatnonzero(row_ids.read().view(np.int32) < 0)
    _relabel(storage, rows, row_ids, stable_ids, holes, next_stable_id, edits)


def relabel_later(
    storage: Storage,
    rows: TableData,
    order: Deferred,
    holes: NDArray[Any],
    next_stable_id: int,
    edits: int,
) -> None:
    """Like `relabel`, with a lazy order, for the rows at all other positions than `holes`."""
    _relabel(storage, rows, order, order, holes, next_stable_id, edits)


def labelled(positions: NDArray[Any], stable_ids: NDArray[np.int64], capacity: int) -> Labels:
    row_ids, order = new_order(capacity)
    order[positions] = np.arange(len(positions), dtype=np.int32)
    return Labels(positions, stable_ids, row_ids)


def _relabel(
    storage: Storage,
    rows: TableData,
    row_ids: Buffer | Deferred,
    stable_ids: NDArray[np.int64] | Deferred,
    holes: NDArray[Any],
    next_stable_id: int,
    edits: int,
) -> None:
    count, where = rows.capacity - len(holes), np.divmod(holes, BLOCK)

    def change() -> None:
        rows.recount(count)
        for column in rows.columns.values():
            column.version += 1
            for slot in column.key_slots:
                column.places[slot].unfetched()[where] = NO_ROW
            if column.key_slots:
                storage.keys_changed(column)
        for source, slicing in list(storage.slicings.items()):
            if slicing.target is rows:
                storage.invalidate_order(source.columns[slicing.inverse.keys[0][0]])
        rows.relabel(row_ids, stable_ids, next_stable_id, count=count, has_changed=edits > 0)
        storage.order_changed(rows)

    rows.edits += edits
    complete(change)


def compact_if_sparse(
    storage: Storage, rows: TableData, is_used: NDArray[np.bool_] | None = None
) -> None:
    """After a `relabel`, close holes where that pays, and let much changed rows be reordered."""
    if is_used is None:
        assert rows.order is not None
        is_used = rows.order >= 0
    holes = (len(is_used) - int(is_used[::-1].argmax()) if rows.count else 0) - rows.count
    if rows.pinned:
        restore(storage, rows)
    elif holes > HOLES * rows.count + LEAST_GROWTH or rows.capacity > MOST_SLACK * (
        rows.count + LEAST_GROWTH
    ):
        reorder(storage, rows, np.flatnonzero(is_used))
    elif holes > _FEW_HOLES * rows.count and storage.optimises:
        rows.compact_after = storage.reorder_cost(rows, storage.tuning.hole_sweeps)
    if rows.edits > rows.count:
        rows.edits, rows.is_order_checked = 0, False
        for column in rows.columns.values():
            column.invalidations = 0


def close_holes(storage: Storage, rows: TableData) -> None:
    """Close the holes that `compact_if_sparse` left, once launches have lost enough to them."""
    if rows.compact_after == 0:
        if storage.is_free(rows):
            reorder(storage, rows, rows.occupied())
        rows.compact_after = None
