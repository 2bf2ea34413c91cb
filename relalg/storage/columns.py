"""A field's values: which buffers hold them, and how they are packed there."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum

import numpy as np

from relalg.backends.memory import BLOCK, Buffer, Mirror, Packing, Place
from relalg.staging.ir.types import NO_ROW, Column, Table
from relalg.storage.tables import TableData
from relalg.typed import arrays, kinds

_CHANCES = 2  # how often keys may change under an order that follows them


class Style(Enum):
    BLOCKS = "blocks"  # for a field that is streamed
    RECORDS = "aos"  # for one that is reached through keys, or lent as an array
    PLANES = "soa"


class ColumnData:
    """It does not refer to its `Column`, so a field that is dropped frees its memory.

    A key's slot holds `NO_ROW` in every hole.
    """

    def __init__(self, column: Column, rows: TableData, style: Style) -> None:
        self.name, self.kind, self.slots, self.rows = column.name, column.kind, column.slots, rows
        self.key_slots = [i for i, kind in enumerate(self.slots) if isinstance(kind, Table)]
        # Whether every key that may not be None has been set. No kernel can unset one again.
        self.is_complete = not any(self._is_required(slot) for slot in self.key_slots)
        self.is_relied_on = False  # an order or a schedule holds only while its keys stay
        self.upsets = 0  # how often they have changed even so
        self.patience = 1  # in rows: what launches must lose before they count as steady again
        self.is_pinned = False  # its packing is the user's choice
        self.is_swapped = False  # so it needs buffers of its own
        self.version = 0  # counts its changes, those by launches only if it `is_watched`
        self.is_watched = False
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
        return self.upsets < _CHANCES or not self.patience

    def expect_changes(self) -> None:
        self.upsets, self.patience = _CHANCES, max(self.patience, 1)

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


def pack(columns: Sequence[ColumnData], style: Style) -> None:
    """Move some fields of one table into one new buffer, or each of their slots into its own."""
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
    shared = None if style is Style.PLANES else Buffer(capacity * stride)
    for column, start in zip(columns, starts, strict=True):
        dtypes = map(arrays.dtype_of, kinds.leaves(column.kind))
        places = [
            Place(shared, Packing(start + offset, stride, lanes), dtype, count)
            if shared
            else Place(Buffer(capacity * dtype.itemsize), Packing(0, dtype.itemsize, 1), dtype, 1)
            for offset, dtype in zip(arrays.slot_offsets(column.kind), dtypes, strict=True)
        ]
        for new, old in zip(places, column.places, strict=False):
            np.copyto(new.view(), old.values())
        group = tuple(member.name for member in (columns if shared else [column]))
        column.places, column.style, column.group = places, style, group
