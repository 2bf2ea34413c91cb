"""A table's books: which positions hold rows while it is edited, and its order afterwards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.backends.memory import BLOCK, Buffer
from relalg.bulk.workspace import Workspace
from relalg.edits.books import EDITS, NEXT_BIRTH, PAGE, TOP, Books
from relalg.edits.schema import is_view
from relalg.staging.types import Column
from relalg.storage import resizing
from relalg.storage.tables import TableData, whole_blocks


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


def extend(space: Workspace, column: Column, count: int, *blank: int) -> None:
    """Make room for more items, keeping those that are there."""
    buffer, stride = _records(space, column)
    kept = buffer.data
    if whole_blocks(count) * stride > len(kept):
        buffer.allocate(whole_blocks(count) * stride)
        buffer.data[: len(kept)] = kept
        _fill(space, column, len(kept) // stride, blank)


def renew(space: Workspace, column: Column, count: int, *blank: int) -> None:
    space.reserve(column, count)
    _fill(space, column, 0, blank)


def _records(space: Workspace, column: Column) -> tuple[Buffer, int]:
    place = space.places(column)[0]
    return place.buffer, place.packing.stride


def _fill(space: Workspace, column: Column, first: int, blank: Sequence[int]) -> None:
    """Copy the first block to the others, which is one pass where each slot would take its own."""
    buffer, stride = _records(space, column)
    for slot, value in zip(slots(space, column), blank, strict=True):
        slot[first : first + BLOCK] = value
    blocks = buffer.data[first * stride :].reshape(-1, BLOCK * stride)
    blocks[1:] = blocks[0].copy()


class Ledger:
    """It outlasts a spell of edits, until something else moves or replaces the table's rows."""

    def __init__(self, space: Workspace, books: Books, rows: TableData) -> None:
        self._space, self.rows, table = space, rows, rows.table
        self._records, self._counters = books.records(table), books.counters(table)
        self._free, self._changed = books.free(table), books.changed(table)
        self._stamp: tuple[object, ...] = ()
        self.version = 0  # advances when it is made anew
        self.counts: NDArray[Any] | None = None  # for a view, by id
        self.positions = np.zeros(0, np.int32)  # by id, as of the last settling

    def _arrangement(self) -> tuple[object, ...]:
        return self.rows.generation, self.rows.row_ids, self.rows.capacity, self.rows.next_birth

    def open(self) -> None:
        rows, space = self.rows, self._space
        births = rows.pin_births()
        if self._stamp != self._arrangement():
            self.version += 1
            self.positions = rows.positions_of(np.arange(rows.count, dtype=np.int32))
            renew(space, self._records, rows.capacity, -1, 0, 0)
            born, marks, _ = slots(space, self._records)
            born[self.positions] = births
            if self.counts is not None and len(self.counts) == rows.count:
                marks[self.positions] = self.counts
            free = np.flatnonzero(born < 0)[::-1]
            space.reserve(self._free, rows.capacity)
            slots(space, self._free)[0][: len(free)] = free
            renew(space, self._counters, 1, len(free), rows.next_birth, 0)
            renew(space, self._changed, -(-rows.capacity // PAGE), 0)
            self._stamp = self._arrangement()
        self._look()

    def _look(self) -> None:
        self._born, self.marks, _ = slots(self._space, self._records)
        self._tally = slots(self._space, self._counters)

    def forget(self) -> None:
        self._stamp = ()

    @property
    def count(self) -> int:
        return self.rows.capacity - int(self._tally[TOP][0])

    def recount(self) -> None:
        self.rows.recount(self.count)

    def position(self, birth: int, hint: int) -> int | None:
        """`hint` is where the row was seen, which is needed only for one made in this spell."""
        row_id = self.rows.id_of(birth)
        at = hint if row_id is None else int(self.positions[row_id])
        return at if 0 <= at < len(self._born) and self._born[at] == birth else None

    def births_at(self, positions: Any) -> Any:
        return self._born[positions]

    def grow(self, capacity: int) -> None:
        space, old = self._space, self.rows.capacity
        try:
            extend(space, self._records, capacity, -1, 0, 0)
        finally:
            self._look()
        extend(space, self._free, capacity, 0)
        extend(space, self._changed, -(-capacity // PAGE), 0)
        top = int(self._tally[TOP][0])

        def supply() -> None:
            slots(space, self._free)[0][top : top + capacity - old] = np.arange(old, capacity)[::-1]
            self._tally[TOP][0] = top + capacity - old

        resizing.grow(self.rows, capacity, supply)

    def drop_uncounted(self) -> bool:
        """Free a view's rows that nothing emits. If there were any, its lists are stale."""
        alive = self._alive()
        gone, top = alive[self.marks[alive] == 0], int(self._tally[TOP][0])
        slots(self._space, self._free)[0][top : top + len(gone)] = gone
        slots(self._space, self._changed)[0][gone // PAGE] = 1
        self._born[gone], self._tally[TOP][0] = -1, top + len(gone)
        self._tally[EDITS][0] += len(gone)
        return bool(len(gone))

    def _alive(self) -> NDArray[np.intp]:
        alive = np.ones(self.rows.capacity, bool)
        alive[slots(self._space, self._free)[0][: self._tally[TOP][0]]] = False
        return np.flatnonzero(alive)

    def settle(self, keys: Sequence[tuple[Column, int]]) -> None:
        """Give the rows their ids again. A view's `keys` must lead to tables that have theirs."""
        storage, rows, alive = self._space.context.storage, self.rows, self._alive()
        ranks = []
        for column, slot in keys:
            held = storage.places(column)[slot].values().reshape(-1).take(alive)
            target = storage.target(storage.column(column), slot)
            assert target is not None
            ranks.append(target.ids_at(held) if target.order is None else target.order.take(held))
        self.positions = _sorted_by(alive, ranks or [self._born.take(alive)])
        edits, next_birth = (int(self._tally[i][0]) for i in (EDITS, NEXT_BIRTH))
        self.counts = self.marks[self.positions] if is_view(rows.table) else None
        resizing.relabel(
            storage, rows, self.positions, self._born[self.positions], next_birth, edits
        )
        # As in a new ledger, so that rows lie where they would after a checkpoint.
        slots(self._space, self._free)[0][: self._tally[TOP][0]][::-1].sort()
        self._tally[EDITS][0], self._stamp = 0, self._arrangement()

    def take_changes(self) -> list[range]:
        """The positions that have been written since the last call."""
        (flags,) = slots(self._space, self._changed)
        edges = np.flatnonzero(np.diff(flags, prepend=0, append=0)) * PAGE
        flags[:] = 0
        return [range(a, min(b, self.rows.capacity)) for a, b in edges.reshape(-1, 2).tolist()]


def _sorted_by(positions: NDArray[Any], keys: Sequence[NDArray[Any]]) -> NDArray[np.int32]:
    """Sorting one array of packed words is many times faster than an indirect sort."""
    if not len(positions):
        return np.zeros(0, np.int32)
    lows = [*(int(key.min()) for key in keys), 0]
    parts = [*keys, positions]
    widths = [(int(part.max()) - low).bit_length() for part, low in zip(parts, lows, strict=True)]
    if sum(widths) > 63:
        return np.asarray(positions[np.lexsort(keys[::-1])], np.int32)
    words = np.zeros(len(positions), np.int64)
    for part, low, width in zip(parts, lows, widths, strict=True):
        words <<= width
        words += part
        words -= low
    words.sort()
    return words.astype(np.int32) & np.int32((1 << widths[-1]) - 1)
