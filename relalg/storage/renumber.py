"""Moves a table's rows to other positions. Nothing outside storage can tell."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.backends.memory import BLOCK, Buffer, Place
from relalg.staging.ir.types import NO_ROW
from relalg.storage.atomic import finish
from relalg.storage.storage import Storage
from relalg.storage.tables import TableData, inverted, slabs, whole_blocks


def new_order(length: int) -> tuple[Buffer, NDArray[np.int32]]:
    """Room for the row id at each of `length` positions, with holes everywhere."""
    buffer = Buffer(4 * whole_blocks(length))
    order = buffer.data.view(np.int32)
    order[:] = NO_ROW
    return buffer, order


def reorder(storage: Storage, rows: TableData, positions: NDArray[Any]) -> None:
    """Put the rows that are now at `positions` one after another."""
    buffer, order = new_order(len(positions))
    for slab in slabs(len(positions), BLOCK):
        order[: len(positions)][slab] = rows.ids_at(positions[slab])
    renumber(storage, rows, buffer)


def restore(storage: Storage, rows: TableData) -> None:
    """Go back to the host's order."""
    reorder(storage, rows, rows.positions_of(np.arange(rows.count, dtype=np.int32)))
    rows.set_order(None)


def make_output(storage: Storage, rows: TableData) -> None:
    """Keep a table in the host's order from now on, as joins need to replace its rows."""
    if not rows.is_output:
        if rows.order is not None:
            restore(storage, rows)
        rows.is_output = rows.pinned = True


def renumber(storage: Storage, rows: TableData, row_ids: Buffer) -> None:
    """Give each position the row whose id `row_ids` has there.

    All new buffers are reserved first, so a lack of memory changes nothing. Their pages are touched
    only as each takes an old one's place, so the table is never in memory twice.
    """
    sources = rows.positions_of(row_ids.data.view(np.int32)).reshape(-1, BLOCK)
    moves: dict[Buffer, _Move] = {}
    for column in rows.columns.values():
        for slot, place in enumerate(column.places):
            if place.buffer not in moves:
                moves[place.buffer] = _Move(
                    place.buffer, sources.size * place.packing.stride, sources
                )
            moves[place.buffer].slots.append((place, slot in column.key_slots))
    keys = list(_keys_into(storage, rows))
    if keys:
        moved = inverted(sources.reshape(-1), rows.capacity)
        for place in keys:
            if place.buffer not in moves:
                moves[place.buffer] = _Move(place.buffer, place.buffer.size, None)
            moves[place.buffer].keys.append((place, moved))
    steps: deque[Callable[[], None]] = deque(moves.values())
    steps += lambda: rows.set_order(row_ids), lambda: storage.order_changed(rows)
    del moves
    finish(steps)


class _Move:
    """Fills a buffer's successor, and puts that in its place."""

    def __init__(self, buffer: Buffer, size: int, sources: NDArray[Any] | None) -> None:
        self._buffer, self._old, self._new, self._sources = (
            buffer,
            buffer.read(),
            Buffer(size),
            sources,
        )
        self.slots: list[tuple[Place, bool]] = []  # to move, and whether each is a key
        self.keys: list[tuple[Place, NDArray[Any]]] = []  # to translate, each by its table

    def _view(self, place: Place) -> NDArray[Any]:
        return dataclasses.replace(place, buffer=self._new).view()

    def __call__(self) -> None:
        if self._sources is None:
            self._new.data[:] = self._old
        else:
            for slab in slabs(len(self._sources)):
                self._take(slab, self._sources[slab])
        for place, moved in self.keys:
            view = self._view(place)
            for slab in slabs(len(view)):
                view[slab] = moved.take(view[slab])
        self._buffer.adopt(self._new)

    def _take(self, slab: slice, sources: NDArray[Any]) -> None:
        (_, stride, lanes), wanted = self.slots[0][0].packing, np.maximum(sources, 0, dtype=np.intp)
        indices: dict[int, NDArray[Any]] = {}
        for place, is_key in self.slots:
            size = place.dtype.itemsize
            if size not in indices:
                lane = wanted & (lanes - 1)
                indices[size] = (
                    wanted if stride == size else (wanted - lane) * (stride // size) + lane
                )
            values = self._old[place.packing.offset * lanes :].view(place.dtype).take(indices[size])
            self._view(place)[slab] = np.where(sources < 0, NO_ROW, values) if is_key else values


def _keys_into(storage: Storage, target: TableData) -> Iterator[Place]:
    for rows in storage.tables.values():
        for column in rows.columns.values():
            for slot in column.key_slots:
                if storage.target(column, slot) is target:
                    yield column.places[slot]
