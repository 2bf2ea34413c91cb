"""Tracks which positions of a table hold rows during an edit phase, and renumbers them after it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.backends.memory import BLOCK, Buffer
from relalg.edits.metadata import EDITS, NEXT_STABLE_ID, PAGE, TOP, Metadata
from relalg.edits.ranking import Ranked, by_keys, sorted_by
from relalg.primitives.workspace import Workspace
from relalg.staging.ir.types import Column
from relalg.storage import resizing
from relalg.storage.deferred import Deferred, Labels
from relalg.storage.tables import TableData, whole_blocks
from relalg.typed.schemas import is_view


def slots(space: Workspace, column: Column) -> list[NDArray[Any]]:
    """Each slot of a scratch array, to read and write in place."""
    return [
        np.ndarray(
            p.buffer.size // p.packing.stride,
            p.dtype,
            p.buffer.data,
            p.packing.offset,
            p.packing.stride,
        )
        for p in space.places(column)
    ]


def extend(space: Workspace, column: Column, count: int, room: int, *blank: int) -> None:
    """Grow a scratch array to `count` items, keeping the old ones and setting the new ones to
    `blank`. If it must be reallocated, it gets space for `room` items."""
    buffer, stride = _records(space, column)
    if whole_blocks(count) * stride > (kept := buffer.size):
        buffer.adopt(buffer.extended(whole_blocks(count) * stride, room * stride))
        if blank:
            _fill(space, column, kept // stride, blank)


def renew(space: Workspace, column: Column, count: int, *blank: int) -> None:
    """Give a scratch array `count` items, all set to `blank`."""
    space.reserve(column, count)
    _fill(space, column, 0, blank)


def _records(space: Workspace, column: Column) -> tuple[Buffer, int]:
    place = space.places(column)[0]
    return place.buffer, place.packing.stride


def _fill(space: Workspace, column: Column, first: int, blank: Sequence[int]) -> None:
    """Set the items from `first` on to `blank`. It fills one block and copies that to the others,
    which takes one pass where each slot would take its own."""
    buffer, stride = _records(space, column)
    for slot, value in zip(slots(space, column), blank, strict=True):
        slot[first : first + BLOCK] = value
    blocks = buffer.data[first * stride :].reshape(-1, BLOCK * stride)
    blocks[1:] = blocks[0].copy()


class RowAllocator:
    """The host's side of one table's edit metadata: its free stack, row records and dirty flags.

    They stay valid between edit phases, until something else moves or replaces the table's rows.
    """

    def __init__(self, space: Workspace, metadata: Metadata, rows: TableData) -> None:
        self._space, self.rows, table = space, rows, rows.table
        self._records, self._counters = metadata.records(table), metadata.counters(table)
        self._free, self._changed = metadata.free(table), metadata.changed(table)
        self._built_for: tuple[object, ...] = ()
        self.version = 0  # advances when it is made anew
        self._positions: NDArray[np.int32] | Deferred = np.zeros(0, np.int32)
        self._counts: NDArray[Any] | None = np.zeros(0)  # a view's, by id, until marked anew

    @property
    def positions(self) -> NDArray[np.int32]:
        """The position of each row by id, as of the last flush."""
        held = self._positions
        return held.labels.positions if isinstance(held, Deferred) else held

    def _arrangement(self) -> tuple[object, ...]:
        return self.rows.generation, self.rows.orders, self.rows.capacity, self.rows.next_stable_id

    def open(self) -> None:
        """Get ready for an edit phase, rebuilding the arrays if the table has been rearranged."""
        rows, space = self.rows, self._space
        if isinstance(self._positions, Deferred):
            self._positions.detach()
        if self._built_for != self._arrangement():
            if self._counts is None and is_view(rows.table) and len(self.positions):
                self._counts = self.marks[self.positions]
            self.version += 1
            stable_ids = rows.pin_stable_ids()
            self._positions = rows.positions_of(np.arange(rows.count, dtype=np.int32))
            renew(space, self._records, rows.capacity, -1, 0, 0)
            by_position, marks, _ = slots(space, self._records)
            by_position[self.positions] = stable_ids
            if self._counts is not None and len(self._counts) == rows.count:
                marks[self.positions] = self._counts
            free = np.flatnonzero(by_position < 0)[::-1]
            space.reserve(self._free, rows.capacity)
            slots(space, self._free)[0][: len(free)] = free
            renew(space, self._counters, 1, len(free), rows.next_stable_id, 0)
            renew(space, self._changed, -(-rows.capacity // PAGE), 0)
            self._built_for = self._arrangement()
        self._map_arrays()
        self._counts = None

    def _map_arrays(self) -> None:
        self._stable_ids, self.marks, _ = slots(self._space, self._records)
        self._counter_slots = slots(self._space, self._counters)

    def forget(self) -> None:
        self._built_for = ()

    @property
    def count(self) -> int:
        return self.rows.capacity - int(self._counter_slots[TOP][0])

    def recount(self) -> None:
        self.rows.recount(self.count)

    def position(self, stable_id: int, hint: int) -> int | None:
        """Find a row by its stable id, or return None if it has been deleted. `hint` is where it
        was last seen, which is needed only for a row made in this edit phase."""
        row_id = self.rows.id_of(stable_id)
        at = hint if row_id is None else int(self.positions[row_id])
        return at if 0 <= at < len(self._stable_ids) and self._stable_ids[at] == stable_id else None

    def stable_ids_at(self, positions: Any) -> Any:
        return self._stable_ids[positions]

    def grow(self, capacity: int, room: int) -> None:
        space, old = self._space, self.rows.capacity
        try:
            extend(space, self._records, capacity, room, -1, 0, 0)
        finally:
            self._map_arrays()
        extend(space, self._free, capacity, room)
        extend(space, self._changed, -(-capacity // PAGE), room // PAGE, 0)
        top = int(self._counter_slots[TOP][0])

        fresh = np.arange(capacity - 1, old - 1, -1, dtype=np.int32)

        def supply() -> None:
            slots(space, self._free)[0][top : top + capacity - old] = fresh
            self._counter_slots[TOP][0] = top + capacity - old

        resizing.grow(self.rows, capacity, supply, room=room)

    def drop_uncounted(self) -> bool:
        """Free a view's rows that nothing emits. If there were any, its lists are stale."""
        gone = np.flatnonzero(self.is_alive() & (self.marks[: self.rows.capacity] == 0))
        top = int(self._counter_slots[TOP][0])
        slots(self._space, self._free)[0][top : top + len(gone)] = gone
        slots(self._space, self._changed)[0][gone // PAGE] = 1
        self._stable_ids[gone], self._counter_slots[TOP][0] = -1, top + len(gone)
        self._counter_slots[EDITS][0] += len(gone)
        return bool(len(gone))

    def _holes(self) -> NDArray[Any]:
        return slots(self._space, self._free)[0][: self._counter_slots[TOP][0]]

    def is_alive(self) -> NDArray[np.bool_]:
        """Say which positions hold rows. It goes by the free stack, since a transaction that
        stopped may have left a stable id in a hole."""
        alive = np.ones(self.rows.capacity, bool)
        alive[self._holes()] = False
        return alive

    def _by_stable_id(self) -> NDArray[np.int32]:
        """The rows that were there keep their order, so only the new ones need sorting."""
        is_alive = self.is_alive()
        is_new = is_alive & (self._stable_ids[: len(is_alive)] >= self.rows.next_stable_id)
        new = np.flatnonzero(is_new).astype(np.int32)
        if (np.diff(stable_ids := self._stable_ids[new]) < 0).any():
            new = sorted_by(new, [stable_ids])
        return np.concatenate([self.positions[(is_alive & ~is_new).take(self.positions)], new])

    def _by_keys(self, keys: Sequence[tuple[Column, int, RowAllocator]]) -> Deferred:
        """Order a view's rows lazily: sorting is most of the cost of a flush, and a view's ids may
        never be asked for."""
        storage, count, capacity = self._space.context.storage, self.count, self.rows.capacity
        targets = [(target.rows.capacity, target.positions) for _, _, target in keys]

        def find(by_position: NDArray[np.int64], *values: NDArray[np.int32]) -> Labels:
            ranked = [Ranked(x.ravel(), *target) for x, target in zip(values, targets, strict=True)]
            positions = by_keys(ranked, count)
            return resizing.labelled(positions, by_position.take(positions), capacity)

        values = (storage.places(column)[slot].values() for column, slot, _ in keys)
        return Deferred(find, self._stable_ids, *values)

    def flush(self, keys: Sequence[tuple[Column, int, RowAllocator]]) -> None:
        """Give the rows their ids again. A view's `keys` must lead to tables that have theirs."""
        storage, rows = self._space.context.storage, self.rows
        edits, next_stable_id = (int(self._counter_slots[i][0]) for i in (EDITS, NEXT_STABLE_ID))
        if keys:
            self._positions = order = self._by_keys(keys)
            resizing.relabel_later(storage, rows, order, self._holes(), next_stable_id, edits)
        else:
            self._positions = positions = self._by_stable_id()
            resizing.relabel(
                storage, rows, positions, self._stable_ids[positions], next_stable_id, edits
            )
        # As in a new allocator, so that rows lie where they would after a checkpoint.
        self._holes()[::-1].sort()
        self._counter_slots[EDITS][0], self._built_for = 0, self._arrangement()

    def take_changes(self) -> list[range]:
        """The positions that have been written since the last call."""
        (flags,) = slots(self._space, self._changed)
        edges = np.flatnonzero(np.diff(flags, prepend=0, append=0)) * PAGE
        flags[:] = 0
        return [range(a, min(b, self.rows.capacity)) for a, b in edges.reshape(-1, 2).tolist()]
