"""A table's rows, with the position that each has in storage, and the buffers of its fields."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Sequence
from enum import Enum, Flag
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from relalg.backends.grid import GridAddressing
from relalg.backends.memory import (
    BLOCK,
    PLANAR,
    Buffer,
    Mirror,
    Packing,
    Place,
    Selection,
    plane_length,
    zeros,
)
from relalg.staging.errors import DataError
from relalg.staging.ir.types import NO_ROW, Column, Table
from relalg.storage.deferred import Deferred
from relalg.storage.stacking import copy_rows, copy_slots
from relalg.typed import arrays, kinds

MAX_POSITIONS = 2**31 - 4 * BLOCK  # a key has 32 bits
_SMALL_RECORD = 32  # bytes
_MOST_PLANES = 48  # more streams are slower than blocks, for a field read only on its own row
_SLAB = 512  # blocks
_MOST_INVALIDATIONS = 2  # how often keys may change under an order that follows them


def whole_blocks(count: int) -> int:
    return max(-(-count // BLOCK), 1) * BLOCK


def slabs(length: int, scale: int = 1) -> Iterator[slice]:
    """Pieces of an array of blocks, or with `scale=BLOCK` of rows, to keep temporaries small."""
    return (slice(first, first + _SLAB * scale) for first in range(0, length, _SLAB * scale))


def inverted(order: NDArray[Any], size: int) -> NDArray[np.int32]:
    """Where each number below `size` is in `order`. One more entry makes `NO_ROW` map to itself."""
    result = zeros(size + 1, np.int32)
    for slab in slabs(len(order), BLOCK):
        result[order[slab]] = np.arange(*slab.indices(len(order)), dtype=np.int32)
    result[NO_ROW] = NO_ROW
    return result


class Dependent(Protocol):
    """Something that is bound to a table's present rows, such as a plan."""

    epoch: int  # the storage's, when it was bound


class PendingUpdates(Protocol):
    """What storage needs of the view maintainer, which is in a package above it."""

    def flush(self) -> None: ...
    def refresh(self, rows: TableData) -> None: ...


class EditedRows(Protocol):
    """What storage needs of a table's row allocator, during an edit phase."""

    def position(self, stable_id: int, hint: int) -> int | None: ...
    def stable_ids_at(self, positions: Any) -> Any: ...


class TableData:
    """A table's size, its fields, and the mapping between its rows' three numbers.

    An id is the user's number for a row, from 0 to `count`. A position is its place in storage. A
    stable id outlasts deletions, and no other row of the table will ever have it.
    """

    def __init__(self, table: Table, shape: tuple[int, ...]) -> None:
        self.table, self.shape, self.count = table, shape, math.prod(shape)
        self.grid = GridAddressing(shape, table.periodic, BLOCK) if table.is_grid else None
        self.capacity = whole_blocks(self.grid.capacity if self.grid else self.count)
        if self.capacity > MAX_POSITIONS:
            raise DataError(
                f"{table} would have {self.count:,} rows, and a table is limited to "
                f"{MAX_POSITIONS:,}, counting a grid's long lines up to multiples of {BLOCK}"
            )
        self.columns = weakref.WeakKeyDictionary[Column, ColumnData]()
        self._row_ids: Buffer | Deferred | None = None
        self._is_plain = True  # positions are ids, as in a table that has only gained rows
        self.orders = 0  # how often it has been given an order
        self.compact_after: int | None = None  # rows to visit before holes are closed
        self.pinned = self.grid is not None  # its order must stay the host's
        self.is_order_checked = False  # whether `locality` has checked its order
        self.colour_sorts = 0  # how many sweeps have sorted it, and rely on its order
        self.is_output = False  # joins replace its rows
        self.generation = 0  # how often rows have come or gone
        self.edits = 0  # how many have, since its order was last checked
        self._stable_ids: NDArray[np.int64] | Deferred | None = None
        self._by_stable_id: NDArray[np.intp] | None = None
        self.next_stable_id = self.count
        self.first_stable_id = 0  # earlier rows were all replaced at once
        self.maintainer: PendingUpdates | None = None  # if the store has views, or has been edited
        self.allocator: EditedRows | None = None  # while it is being edited, and ids mean nothing
        self.dependents = weakref.WeakSet[Dependent]()  # what is bound to its present rows
        self._masks: Buffer | None = None
        self._positions: NDArray[np.int32] | None = None

    @property
    def extent(self) -> tuple[int, ...]:
        """The size that it was added with. A sparse grid's `shape` counts its active cells."""
        return self.shape

    @property
    def is_empty_grid(self) -> bool:
        """No coordinates can be clamped or wrapped into such a grid."""
        return self.grid is not None and not self.count

    @property
    def _is_padded(self) -> bool:
        """Whether it is a grid whose lines are whole blocks."""
        return self.grid is not None and self.grid.pitch % BLOCK == 0

    @property
    def row_ids(self) -> Buffer | None:
        held = self._row_ids
        return held.labels.row_ids if isinstance(held, Deferred) else held

    @property
    def order(self) -> NDArray[np.int32] | None:
        """The row id at each position, `NO_ROW` in a hole; None if the rows were never moved."""
        return None if self.row_ids is None else self.row_ids.read().view(np.int32)

    def replace(self, count: int) -> None:
        """Replace all rows by `count` others, in the host's order. The caller has seen to the
        fields."""
        self.first_stable_id = self.next_stable_id
        self.relabel(None, None, self.next_stable_id + count, count=count)

    def relabel(
        self,
        row_ids: Buffer | Deferred | None,
        stable_ids: NDArray[np.int64] | Deferred | None,
        next_stable_id: int,
        *,
        count: int,
        has_changed: bool = True,
    ) -> None:
        """Take a new order and new stable ids, and unbind all `dependents`."""
        self.recount(count)
        self._stable_ids, self._by_stable_id, self.next_stable_id = stable_ids, None, next_stable_id
        self.generation += has_changed
        self.set_order(row_ids)
        self.unbind()

    def unbind(self) -> None:
        for dependent in self.dependents:
            dependent.epoch = -1
        self.dependents.clear()

    def recount(self, count: int) -> None:
        self.shape, self.count = (count,), count

    def refresh(self) -> None:
        """Bring it up to date, if it is a view."""
        if self.maintainer is not None:
            self.maintainer.refresh(self)

    def flush(self) -> None:
        """End any edit phase, so that row ids are valid, and then `refresh`."""
        if self.maintainer is not None:
            self.maintainer.flush()
            self.maintainer.refresh(self)

    @property
    def stable_ids(self) -> NDArray[np.int64] | None:
        """Each row's stable id, never changed in place. None if they are the last `count`, in
        order."""
        held = self._stable_ids
        return held.labels.stable_ids if isinstance(held, Deferred) else held

    def stable_ids_of(self, ids: Any) -> Any:
        return (
            ids + (self.next_stable_id - self.count)
            if self.stable_ids is None
            else self.stable_ids[ids]
        )

    def pin_stable_ids(self) -> NDArray[np.int64]:
        """Store the stable ids as an array, which `id_of` will go by while the count changes."""
        if (stable_ids := self.stable_ids) is None:
            stable_ids = np.arange(
                self.next_stable_id - self.count, self.next_stable_id, dtype=np.int64
            )
            self._stable_ids = stable_ids
        return stable_ids

    def ids_of(self, stable_ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """Row ids for stable ids, with `NO_ROW` for a row that has gone."""
        if (ours := self.stable_ids) is None or not len(ours):
            ids = stable_ids - (self.next_stable_id - self.count)
            return np.where((ids >= 0) & (ours is None), ids, NO_ROW)
        if self._by_stable_id is None:
            self._by_stable_id = np.argsort(ours, kind="stable")
        at = np.searchsorted(ours, stable_ids, sorter=self._by_stable_id)
        ids = self._by_stable_id[np.minimum(at, len(ours) - 1)]
        return np.where(ours[ids] == stable_ids, ids, NO_ROW)

    def id_of(self, stable_id: int) -> int | None:
        if self._stable_ids is None:
            found = stable_id - (self.next_stable_id - self.count)
            return found if found >= 0 else None
        found = int(self.ids_of(np.array([stable_id]))[0])
        return None if found == NO_ROW else found

    def set_order(self, row_ids: Buffer | Deferred | None) -> None:
        self._row_ids, self._masks, self._positions = row_ids, None, None
        self.orders, self.compact_after, self.colour_sorts = self.orders + 1, None, 0
        self._is_plain = row_ids is None or (
            isinstance(row_ids, Buffer) and _counts_up(row_ids, self.count)
        )
        if not isinstance(row_ids, Deferred):
            self.capacity = whole_blocks(self.count) if self.order is None else len(self.order)

    def ids_at(self, positions: NDArray[Any]) -> NDArray[Any]:
        """Row ids for positions. `NO_ROW` stays."""
        if self.grid:
            return self.grid.ids_at(positions)
        if self._is_plain or self.order is None:
            return positions
        ids = self.order[positions]
        return np.where(positions < 0, NO_ROW, ids) if positions.min(initial=0) < 0 else ids

    def positions_of(self, ids: NDArray[Any]) -> NDArray[Any]:
        """Positions for row ids. `NO_ROW` stays."""
        if self.grid:
            return self.grid.positions_of(ids)
        if self._is_plain or self.order is None:
            return ids
        if self._positions is None:
            self._positions = inverted(self.order, self.count)
        if ids.ndim > 1:
            return np.asarray(self._positions[ids])
        found = zeros(len(ids), np.int32)
        for slab in slabs(len(ids), BLOCK):
            found[slab] = self._positions[ids[slab]]
        return found

    def forget_positions(self) -> None:
        """Free the table that `positions_of` keeps, which is as large as a field."""
        self._positions = None

    def coordinates(self, ids: NDArray[Any]) -> NDArray[np.int32]:
        """Those of a grid's cells, with a row for each axis."""
        if not len(ids):
            return np.zeros((self.table.axes, 0), np.int32)
        return np.array(np.unravel_index(self.stable_ids_of(ids), self.extent), np.int32)

    def in_host_order(self, stored: NDArray[Any]) -> NDArray[Any]:
        """An array by position, shaped (..., blocks, BLOCK), as the host sees it. It may be a
        view."""
        slots = stored.shape[:-2]
        if self.grid and self.count:
            return self.grid.without_padding(stored)
        if self._is_plain or self.order is None:
            return stored.reshape(*slots, -1)[..., : self.count].reshape(*slots, *self.shape)
        result, by_row = np.empty((self.count + 1, *slots), stored.dtype), _slots_last(stored)
        result[self.order.reshape(-1, BLOCK)] = by_row  # the holes land on the spare last row
        return result[:-1].T

    def put(self, stored: NDArray[Any], values: NDArray[Any]) -> None:
        """Fill an array by position, shaped (..., blocks, BLOCK), from one in the host's order."""
        if not self.count:
            return
        slots = stored.shape[:-2]
        if self.order is not None:
            order, stored = self.order.reshape(-1, BLOCK, *(1 for _ in slots)), _slots_last(stored)
            for slab in slabs(len(order)):
                found = values.T[order[slab].reshape(-1, BLOCK)]
                np.copyto(stored[slab], found, "unsafe", order[slab] >= 0)
        elif self._is_padded:
            lines = stored.reshape(*slots, *self.shape[:-1], -1, BLOCK)
            _put_lines(lines, values, self.shape[-1], len(slots))
        else:
            _put_lines(stored, values.reshape(*slots, self.count), self.count, len(slots))

    @property
    def masks(self) -> Buffer:
        """For each block, a bit for each position that is no hole."""
        if self._masks is None:
            if self.order is not None:
                masks = np.packbits(self.order >= 0, bitorder="little").view(np.uint16)
            else:
                span, length = self.capacity, self.count
                if self._is_padded:
                    span, length = whole_blocks(self.shape[-1]), self.shape[-1]
                filled = np.clip(length - np.arange(0, span, BLOCK), 0, BLOCK if self.count else 0)
                masks = np.tile(
                    ((1 << filled) - 1).astype(np.uint16), max(self.capacity // span, 1)
                )
            self._masks = Buffer().fill(masks)
        return self._masks

    def occupied(self) -> NDArray[np.int32]:
        """The positions that are no holes, of a table that is no grid."""
        found, count = zeros(self.count, np.int32), 0
        for slab in slabs(self.capacity, BLOCK):
            part = np.arange(*slab.indices(self.capacity))
            part = part[part < self.count if self.order is None else self.order[slab] >= 0]
            found[count : count + len(part)] = part
            count += len(part)
        return found

    def selection(self, ids: NDArray[Any] | None) -> Selection:
        """The blocks of the rows with these ids, or of all rows."""
        if ids is None:
            return Selection.of_masks(self.masks.read().view(np.uint16))
        chosen = np.zeros(self.capacity, bool)
        chosen[self.positions_of(ids)] = True
        return Selection.where(chosen)


def _counts_up(row_ids: Buffer, count: int) -> bool:
    order = row_ids.read().view(np.int32)[:count]
    return bool(count and order[0] == 0 and (order[1:] > order[:-1]).all())


def _slots_last(stored: NDArray[Any]) -> NDArray[Any]:
    return stored.transpose(1, 2, 0) if stored.ndim == 3 else stored


def _put_lines(blocks: NDArray[Any], values: NDArray[Any], length: int, axis: int) -> None:
    full, rest = divmod(length, BLOCK)
    whole = values[..., : full * BLOCK].reshape(*values.shape[:-1], full, BLOCK)
    copy_rows(blocks[..., :full, :], whole, axis)
    if rest:
        blocks[..., full, :rest] = values[..., full * BLOCK :]


class Style(Enum):
    BLOCKS = "blocks"  # for a field that is streamed
    RECORDS = "aos"  # for one that is reached through keys, or at computed cells
    PLANES = "soa"  # for one of a grid, whose neighbours do not lie in whole blocks


class Use(Flag):
    """What has been done with a field of a grid. Its layout follows from this, and since no use is
    ever forgotten, it soon settles."""

    OFFSETS = 1  # read at fixed offsets
    GATHERED = 2  # reached at many computed cells
    LENT = 4  # as a strided array, which blocks cannot be, nor a struct's planes
    MATCHED = 8  # swapped with a field that is pinned


class ColumnData:
    """A field's buffers and layout. It does not refer to its `Column`, so a field that is dropped
    frees its memory.

    A key's slot holds `NO_ROW` in every hole.
    """

    def __init__(self, column: Column, rows: TableData, style: Style) -> None:
        self.name, self.kind, self.slots, self.rows = column.name, column.kind, column.slots, rows
        self.key_slots = [i for i, kind in enumerate(self.slots) if isinstance(kind, Table)]
        # Whether every key that may not be None has been set. No kernel can unset one again.
        self.is_complete = not any(self._is_required(slot) for slot in self.key_slots)
        self.is_relied_on = False  # an order or a schedule holds only while its keys stay
        self.is_coloured_by, self.key_changes = False, 0  # counted once a sweep follows its keys
        self.invalidations = 0  # how often they have changed even so
        self.steady_after = 1  # in rows: what launches must lose before they count as steady again
        self.is_pinned = False  # its packing is the user's choice
        self.is_swapped = False  # so it needs buffers of its own
        self.uses = Use(0)
        self.version = 0  # counts its changes, those by launches only if it `is_watched`
        self.is_watched = False
        self.is_volatile, self.wasted_copies = False, 0  # see `copies`
        self.feeds_view = False
        self.places: list[Place] = []
        self.style = style
        self.group: tuple[str, ...] = ()  # the names of the fields that share its buffer
        pack([self], style)
        for slot in self.key_slots:
            self.places[slot].view()[...] = NO_ROW

    def _is_required(self, slot: int) -> bool:
        return not getattr(kinds.leaves(self.kind)[slot], "nullable", True)

    def check_complete(self) -> bool:
        if not self.is_complete:
            views = (self.places[i].values() for i in self.key_slots if self._is_required(i))
            self.is_complete = all(np.count_nonzero(view >= 0) == self.rows.count for view in views)
        return self.is_complete

    @property
    def is_steady(self) -> bool:
        """Whether its keys change so seldom that an order may follow them."""
        return self.invalidations < _MOST_INVALIDATIONS or not self.steady_after

    def expect_changes(self) -> None:
        self.invalidations, self.steady_after = _MOST_INVALIDATIONS, max(self.steady_after, 1)

    @property
    def size(self) -> int:
        """The bytes of one value."""
        return arrays.dtype_of(self.kind).itemsize

    @property
    def buffers(self) -> list[Buffer]:
        return list({place.buffer: None for place in self.places})

    @property
    def mirror(self) -> Mirror | None:
        """Not None once a GPU has used the field."""
        return next(filter(None, (place.buffer.mirror for place in self.places)), None)


def grid_style(field: Column | ColumnData, uses: Use) -> Style:
    """The layout for a field of a grid.

    One that is used both ways gets records if they are small: a stencil takes those apart with a
    few shuffles, while a gather from planes costs as much again for each slot.
    """
    if len(field.slots) == 1 or any(isinstance(slot, Table) for slot in field.slots):
        return Style.RECORDS
    dtype = arrays.dtype_of(field.kind)
    if Use.GATHERED in uses and (dtype.itemsize <= _SMALL_RECORD or Use.OFFSETS not in uses):
        return Style.RECORDS
    if Use.LENT in uses:
        return Style.RECORDS if dtype.base.names else Style.PLANES
    is_large = len(field.slots) > _MOST_PLANES and Use.OFFSETS not in uses
    return Style.BLOCKS if is_large else Style.PLANES


def pack(columns: Sequence[ColumnData], style: Style) -> None:
    """Move some fields of one table into one new buffer, or each of their slots into a plane."""
    if style is Style.PLANES:
        for column in columns:
            _move(column, _planes(column), style, (column.name,))
        return
    starts, size, alignment = [], 0, 1
    for column in columns:
        dtype = arrays.dtype_of(column.kind)
        alignment = max(alignment, dtype.alignment)
        starts.append(-(-size // dtype.alignment) * dtype.alignment)
        size = starts[-1] + dtype.itemsize
    count, capacity = sum(len(column.slots) for column in columns), columns[0].rows.capacity
    if style is Style.RECORDS:  # so that no 16 bytes of a record straddle a cache line
        alignment = min(1 << (size - 1).bit_length(), 16)
    stride = -(-size // alignment) * alignment
    lanes = BLOCK if style is Style.BLOCKS and count > 1 else 1
    shared, group = Buffer(capacity * stride), tuple(column.name for column in columns)
    for column, start in zip(columns, starts, strict=True):
        places = [
            Place(shared, Packing(start + offset, stride, lanes), dtype, count)
            for offset, dtype in _slots(column)
        ]
        _move(column, places, style, group)


def _slots(column: ColumnData) -> list[tuple[int, np.dtype[Any]]]:
    dtypes = map(arrays.dtype_of, kinds.leaves(column.kind))
    return list(zip(arrays.slot_offsets(column.kind), dtypes, strict=True))


def _planes(column: ColumnData) -> list[Place]:
    """A grid's share one buffer, so that they can be lent as one array. Other tables may grow, and
    a buffer that holds keys is replaced when their target is renumbered."""
    slots, capacity, size = _slots(column), column.rows.capacity, column.size
    if column.rows.grid is None or column.key_slots or len(slots) == 1:
        return [
            Place(Buffer(capacity * dtype.itemsize), Packing(0, dtype.itemsize, 1), dtype, 1)
            for _, dtype in slots
        ]
    shared = Buffer(plane_length(capacity) * size)
    return [
        Place(shared, Packing(offset, size, PLANAR), dtype, len(slots), capacity)
        for offset, dtype in slots
    ]


def _move(column: ColumnData, places: list[Place], style: Style, group: tuple[str, ...]) -> None:
    if column.places:
        copy_slots([new.view() for new in places], [old.values() for old in column.places])
    column.places, column.style, column.group = places, style, group
