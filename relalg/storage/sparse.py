"""The rows of a sparse grid, which are its active cells, and the blocks that hold them.

An inactive cell is a hole whose fields hold zeros. A cell's stable id is its index in the whole
grid, so ids ascend with the coordinates. They are worked out only if something asks for them.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.backends.memory import BLOCK, Buffer, Packing, Place, Selection
from relalg.staging.errors import DataError, DeviceError, KernelError, SchemaError
from relalg.staging.ir.sparse import BITS, SIZE, Geometry, arrays_of
from relalg.staging.ir.types import NO_ROW, Column, Table
from relalg.storage.atomic import complete
from relalg.storage.deferred import Deferred, Labels
from relalg.storage.page_table import Coordinates, PageTable
from relalg.storage.tables import MAX_POSITIONS, TableData, whole_blocks
from relalg.support.free_memory import free_memory
from relalg.typed import arrays
from relalg.typed.fields import column_of, fields_of

MOST_CELLS = 2**62
_SURELY_FREE = 16 << 20  # bytes, for which the system is not asked
_COPIES = 3  # of a field: a scatter has about two accumulators beside it
_ENTRY_BYTES = 40  # with its marks and their accumulators, on the host and for the device
_INT = np.dtype(np.int32)


def check_keys_of(column: Column, tables: Iterable[Table] = ()) -> None:
    """Refuse a key that a sparse grid holds, or that leads to one, perhaps among `tables`."""
    for target in (slot for slot in column.slots if isinstance(slot, Table)):
        meant = (x for x in tables if issubclass(x.relation, target.relation))
        if grid := next((x for x in (target, *meant) if x.is_sparse), None):
            raise SchemaError(
                f"{column} holds a key to the sparse grid {grid}, whose cells come and go. Store "
                "index(cell), and find the cell with locate"
            )
        if column.table.is_sparse:
            raise SchemaError(
                f"{column} holds a key, but the fields of the sparse grid {column.table} read as "
                "zero where it is not active. Store a row_id"
            )


def _rounded_up(count: int) -> int:
    """The next of eight sizes to each doubling, so that launches are seldom bound again."""
    step = 1 << max(count.bit_length() - 4, 2)
    return -(-count // step) * step


def _places(count: int) -> list[Place]:
    buffer, stride = Buffer(), 4 << (count - 1).bit_length()
    return [Place(buffer, Packing(4 * i, stride, 1), _INT, count) for i in range(count)]


def _load(places: Sequence[Place], values: Any, capacity: int, spare: Any = 0) -> None:
    """Give an array of the device's a row of `values` for each slot."""
    records = np.zeros((whole_blocks(capacity), places[0].packing.stride // 4), np.int32)
    used, rest = np.split(records[:, : len(places)], [len(values[0])])
    used[:], rest[:] = np.transpose(values), spare
    places[0].buffer.fill(records)


def _bits(masks: NDArray[np.uint64]) -> NDArray[np.bool_]:
    return np.unpackbits(masks.view(np.uint8), bitorder="little").view(bool)


def _labels(geometry: Geometry, capacity: int, origins: Coordinates, masks: Any) -> Labels:
    """Only the blocks' lines along the last axis are sorted, in pieces of up to 8 cells."""
    shape, bits = geometry.shape, min(geometry.bits, 3)
    side = 1 << bits
    steps = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    by_line = _bits(masks).view(f"u{side}")
    lines = np.flatnonzero(by_line != 0)
    within = steps @ geometry.digits(np.arange(0, SIZE, side))
    firsts = np.add.outer(steps @ origins, within).take(lines)
    ranked = np.argsort(firsts)
    lines = lines[ranked].astype(np.int32)
    cells = by_line.take(lines)
    counts, along = np.bitwise_count(cells), np.flatnonzero(cells.view(bool)).astype(np.uint8)
    along &= side - 1
    positions, stable_ids = (np.repeat(x, counts) for x in (lines << bits, firsts[ranked]))
    positions |= along
    stable_ids += along
    row_ids = Buffer(4 * capacity)
    order = row_ids.data.view(np.int32)
    order[:] = NO_ROW
    order[positions] = np.arange(len(positions), dtype=np.int32)
    return Labels(positions, stable_ids, row_ids)


class SparseRows(TableData):
    """Blocks lie in the order of their making. Those that came together are in C order."""

    def __init__(self, table: Table, shape: tuple[int, ...]) -> None:
        if math.prod(shape) > MOST_CELLS:
            raise DataError(f"{table} would span more than 2**62 cells, which is the limit")
        super().__init__(table, (0,))
        self.pinned, self.geometry, self.names = True, Geometry(shape), arrays_of(table)
        self.entries = TableData(self.names.entries, (0,))
        self._marks = _places(2)
        self._arrays = {self.names.pages: _places(1), self.names.masks: _places(1)}
        self._arrays[self.names.origins] = _places(table.axes)
        self._links: dict[tuple[int, ...], list[Place]] = {}
        self.pages = PageTable.empty(self.geometry)
        self.origins: Coordinates = np.zeros((table.axes, 1), np.int32)  # by block
        self.active = np.zeros(1, np.uint64)  # a mask for each block
        self.capacity = _rounded_up(1) * SIZE
        self._set_pages(self.pages)
        self._set_blocks(self.origins, self.active)

    @property
    def extent(self) -> tuple[int, ...]:
        return self.geometry.shape

    @property
    def is_empty_grid(self) -> bool:
        return not math.prod(self.extent)

    @property
    def masks(self) -> Buffer:
        return self._arrays[self.names.masks][0].buffer

    def positions_of(self, ids: NDArray[Any]) -> NDArray[Any]:
        assert isinstance(self._row_ids, Deferred)
        return np.asarray(self._row_ids.labels.positions[ids])

    def put(self, stored: NDArray[Any], values: NDArray[Any]) -> None:
        if self.count and not values.strides[-1]:  # a fill needs no ids
            is_active = _bits(self.active).reshape(-1, BLOCK)
            np.copyto(stored[..., : len(is_active), :], values[..., :1, None], "unsafe", is_active)
        else:
            super().put(stored, values)

    def summary(self) -> str:
        blocks = len(self.active) - 1
        return f"{self._blocks(blocks)}, {self.count / max(SIZE * blocks, 1):.0%} active"

    def _blocks(self, count: int) -> str:
        return (
            f"{count:,} blocks of {' x '.join([str(self.geometry.side)] * self.table.axes)} cells"
        )

    def whole_blocks(self) -> Selection:
        """All its positions, active or not, so that a launch serves until the capacity changes."""
        blocks, masks = Selection.first(self.capacity)
        return Selection(blocks[SIZE // BLOCK :], masks[SIZE // BLOCK :])

    def is_within(self, bounds: Mapping[int, tuple[int, int]]) -> bool:
        """Whether the blocks' origins lie between a least and a greatest one, on some axes."""
        least, most = self._bounds
        return all(
            low <= least[axis] and most[axis] <= high for axis, (low, high) in bounds.items()
        )

    def array(self, column: Column) -> list[Place] | None:
        """The memory of one of `names`. Links are kept from their first use on."""
        if column is self.names.marks:
            return self._marks
        if column not in self._arrays and (step := self.names.step_of(column)) is not None:
            self._link({step: (places := _places(1))})
            self._arrays[column], self._links[step] = places, places
        return self._arrays.get(column)

    def _link(self, links: Mapping[tuple[int, ...], list[Place]]) -> None:
        for places, blocks in zip(
            links.values(), self.pages.neighbours(self.origins, links), strict=True
        ):
            _load(places, [blocks], self.capacity // SIZE)

    def _set_pages(self, pages: PageTable) -> None:
        self.pages, capacity = pages, _rounded_up(len(pages.levels)) * SIZE
        _load(self._arrays[self.names.pages], [pages.entries], capacity)
        if capacity != self.entries.capacity:
            self._marks[0].buffer.allocate(8 * capacity)
            self.entries.capacity = capacity
            self.unbind()

    def _set_blocks(self, origins: Coordinates, active: NDArray[np.uint64]) -> None:
        self.origins, used = origins, origins[:, 1:]
        self._bounds = used.min(axis=1, initial=2**31 - 1), used.max(axis=1, initial=-(2**31))
        # A spare block takes the way of some real one, since that at a wall is slow.
        _load(self._arrays[self.names.origins], origins, self.capacity // SIZE, origins[:, -1])
        self._link(self._links)
        self._set_active(active)

    def _set_active(self, active: NDArray[np.uint64]) -> None:
        self.active, capacity = active, self.capacity
        _load(self._arrays[self.names.masks], [active.view(np.int32)], capacity // 32)
        labels = Deferred(functools.partial(_labels, self.geometry, capacity), self.origins, active)
        count = int(np.bitwise_count(active).sum())
        for column in self.columns.values():
            column.version += 1
        self.relabel(labels, labels, 0, count=count, has_changed=count != self.count)

    @contextlib.contextmanager
    def _room_for(self, blocks: int, pages: int) -> Iterator[None]:
        """Refuse to grow past the memory that is free, which the system would promise anyway."""
        declared = {column_of(field) for field in fields_of(self.table.relation)}
        cell = sum(arrays.dtype_of(column.kind).itemsize for column in {*declared, *self.columns})
        size = SIZE * (_COPIES * cell * blocks + _ENTRY_BYTES * pages)
        held = (_COPIES - 1) * cell * len(self.active) + _ENTRY_BYTES * len(self.pages.levels)
        more = size - SIZE * held  # the fields move, so the old ones do not count

        def refusal(why: str) -> DataError:
            return DataError(
                f"the sparse grid {self.table} would grow to {self._blocks(blocks - 1)} or "
                f"more, and need about {size / 2**30:.1f} GiB, but {why}. Nothing has "
                "changed. Delete the cells that are no longer needed, or look for stray positions"
            )

        if SIZE * _rounded_up(max(blocks, pages)) > MAX_POSITIONS:
            raise refusal(f"a table is limited to {MAX_POSITIONS:,} cells")
        if more > _SURELY_FREE and more > (free := free_memory()):
            raise refusal(f"only {free / 2**30:.1f} GiB are free")
        try:
            yield
        except (MemoryError, DeviceError):
            raise refusal("the system has refused that") from None

    def _with_pages(self, pages: PageTable, entries: NDArray[Any]) -> PageTable:
        blocks = len(self.active) + len(entries)  # each page will have one at least
        with self._room_for(blocks, len(pages.levels) + len(entries)):
            return pages.with_pages(entries)

    def _in_order(self, origins: Coordinates) -> NDArray[np.intp]:
        return np.argsort(np.ravel_multi_index(tuple(origins), np.maximum(self.extent, 1)))

    def _add_blocks(self, pages: PageTable, entries: NDArray[Any], *, sort: bool = True) -> None:
        """Take a new page table, and put an empty block under each of some entries of it."""
        first, corners = len(self.active), pages.corners_of(entries)
        order = self._in_order(corners) if sort else np.arange(len(entries))
        capacity = _rounded_up(first + len(entries)) * SIZE
        with self._room_for(first + len(entries), len(pages.levels)):
            pages = pages.leading(entries[order], first + np.arange(len(entries)))
            origins = np.concatenate([self.origins, corners.take(order, 1)], axis=1)
            active = np.concatenate([self.active, np.zeros(len(entries), np.uint64)])
            moved = self._moved(capacity, np.arange(first)) if capacity > self.capacity else {}
        self._take(moved, capacity, pages, origins, active)

    def _moved(self, capacity: int, blocks: NDArray[Any]) -> dict[Buffer, Buffer]:
        """New buffers for the fields, which begin with these blocks."""
        moved, places = {}, (place for column in self.columns.values() for place in column.places)
        for buffer, stride in {place.buffer: place.packing.stride for place in places}.items():
            moved[buffer] = new = Buffer(capacity * stride)
            if len(blocks) > 1:  # or else a device need send nothing
                old, kept = (x.reshape(-1, SIZE * stride) for x in (buffer.read(), new.data))
                old.take(blocks, axis=0, out=kept[: len(blocks)], mode="clip")
        return moved

    def _take(
        self,
        moved: dict[Buffer, Buffer],
        capacity: int,
        pages: PageTable,
        origins: Coordinates,
        active: NDArray[np.uint64],
    ) -> None:
        complete(
            *(functools.partial(old.adopt, new) for old, new in moved.items()),
            functools.partial(setattr, self, "capacity", capacity),
            functools.partial(self._set_pages, pages),
            functools.partial(self._set_blocks, origins, active),
        )

    def activate(self, cells: Coordinates) -> None:
        pages = self.pages.reaching(cells, self._with_pages)
        if len(absent := pages.absent(cells, 1)):
            self._add_blocks(pages, absent)
        positions = self.pages.blocks_of(cells) << BITS | self.geometry.place(cells, 0)
        self._add_cells(self.active | self._as_masks(positions))

    def restore(self, origins: Coordinates, active: NDArray[np.uint64]) -> None:
        """Give a grid with no blocks these ones, in this order."""
        pages = self.pages.reaching(origins, self._with_pages)
        self._add_blocks(pages, pages.entries_of(origins), sort=False)
        self._add_cells(np.concatenate([self.active[:1], active]))

    def blocks_at(self, origins: Coordinates) -> NDArray[Any]:
        """The numbers of the blocks that had these `origins`. Any that has gone is made again."""
        count = origins.shape[1]
        if np.array_equal(origins, self.origins[:, :count]):
            return np.arange(count)
        pages = self.pages.reaching(origins[:, 1:], self._with_pages)
        if len(absent := pages.absent(origins[:, 1:], 1)):
            self._add_blocks(pages, absent)
        return np.append(0, self.pages.blocks_of(origins[:, 1:]))

    def take_cells(self, origins: Coordinates, active: NDArray[np.uint64]) -> None:
        """Have these `origins` and masks again. The caller sees to the fields of other cells."""
        self._add_cells(self._masks_at(origins, active))

    def return_to(self, origins: Coordinates, active: NDArray[np.uint64]) -> None:
        """Like `take_cells`, but it clears the other cells, and gives their blocks back."""
        self._add_cells(self._masks_at(origins, active) | self.active)
        self.keep_only(self._masks_at(origins, active))

    def _masks_at(self, origins: Coordinates, active: NDArray[np.uint64]) -> NDArray[np.uint64]:
        blocks = self.blocks_at(origins)
        masks = np.zeros_like(self.active)
        masks[blocks] = active
        return masks

    def _as_masks(self, positions: NDArray[Any]) -> NDArray[np.uint64]:
        is_given = np.zeros(SIZE * len(self.active), bool)
        is_given[positions] = True
        return np.packbits(is_given, bitorder="little").view(np.uint64)

    def _add_cells(self, active: NDArray[np.uint64]) -> None:
        if not np.array_equal(active, self.active):
            complete(functools.partial(self._set_active, active))

    def deactivate(self, ids: NDArray[Any] | None) -> None:
        if ids is not None and len(ids) < self.count:
            self.keep_only(self.active & ~self._as_masks(self.positions_of(ids)))
        elif len(self.active) > 1:
            self._drop_empty_blocks(np.zeros_like(self.active))

    def keep_only(self, masks: NDArray[np.uint64]) -> None:
        """Deactivate all cells but these, which are in the first blocks."""
        active = np.pad(masks, (0, len(self.active) - len(masks)))
        positions = np.flatnonzero(_bits(self.active & ~active))
        if len(positions):
            complete(lambda: self._clear(positions), lambda: self._set_active(active))
        if not active[1:].all():
            self._drop_empty_blocks(active)

    def _drop_empty_blocks(self, active: NDArray[np.uint64]) -> None:
        kept = np.flatnonzero(active)
        blocks = np.concatenate([[0], kept[self._in_order(self.origins.take(kept, 1))]])
        capacity, origins = _rounded_up(len(blocks)) * SIZE, self.origins.take(blocks, 1)
        # The pages that were in use stay until the next time, since cells often come back.
        pages = self.pages.rebuilt(origins[:, 1:])
        self._take(self._moved(capacity, blocks), capacity, pages, origins, active[blocks])

    def _clear(self, positions: NDArray[Any]) -> None:
        where = np.divmod(positions, BLOCK)
        for column in self.columns.values():
            for place in column.places:
                place.view()[where] = 0

    def _marked(self) -> tuple[NDArray[np.intp], NDArray[np.uint64]]:
        marks = self._marks[0].buffer.read().view(np.uint64)
        entries = np.flatnonzero(marks != 0)
        return entries, marks[entries]

    def clear_marks(self) -> None:
        self._marks[0].buffer.discard()
        self._marks[0].buffer.data[:] = 0

    def allocate_marked(self) -> bool:
        """Make the marked blocks. If pages were absent, make only those, and return False."""
        entries, _ = self._marked()
        absent = entries[self.pages.entries[entries] == 0]
        try:
            if len(upper := absent[self.pages.levels[absent >> BITS] > 1]):
                complete(functools.partial(self._set_pages, self._with_pages(self.pages, upper)))
            elif len(absent):
                self._add_blocks(self.pages, absent)
        except DataError:  # give back the pages of earlier rounds
            complete(functools.partial(self._set_pages, self.pages.rebuilt(self.origins[:, 1:])))
            raise
        return not len(upper)

    def activate_marked(self) -> None:
        (entries, marks), active = self._marked(), self.active.copy()
        active[self.pages.entries[entries]] |= marks
        is_lost, active[0] = bool(active[0]), 0
        self._add_cells(active)
        if is_lost:
            self._clear(np.arange(SIZE))
            raise KernelError(
                f"a reduction into {self.table} was lost, since the coordinates of its cell were "
                "rounded in two ways. Compute them in an earlier kernel, and keep them in a field"
            )
