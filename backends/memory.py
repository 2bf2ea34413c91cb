"""How a store's data lies in memory, as the storage layer describes it to devices.

Rows are addressed by position, which only storage can turn into a `row_id`. Positions come in
blocks of `BLOCK`, and some may be holes. A key holds the position of its row.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import mmap
import tracemalloc
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from relalg.backends.grid import GridAddressing
from relalg.staging.analysis.stencils import Path
from relalg.staging.errors import DeviceError
from relalg.staging.ir.types import Column, Inverse, Register, Table

BLOCK = 16
SHORT_ROW = 32  # referrers: a query loop sums the floats of no more than these in order
TAILED_WORDS = BLOCK + 2
MOST_COPIES = 8  # of slots, in one order of an inverse
LEAD = 2560  # readable bytes before a buffer, for row -1, and for lanes that lie outside a grid
TRAIL = LEAD  # and after it, for the other lanes of a vector that starts at its last item
ALIGNMENT = 64
PAGE = 4096
MAPPED = 1 << 19  # bytes
HEADROOM = 4  # a resized buffer has one part in this many to spare
# Large arrays that start at the same place in a page make loads wait for unrelated stores.
STAGGERED_ABOVE, STAGGER = 16 * PAGE, 21 * ALIGNMENT
_staggers = itertools.cycle(range(0, 64 * STAGGER, STAGGER))
PLANAR = 0  # in place of a `Packing`'s lanes
PLANE_STAGGER = 25 * BLOCK  # positions: an odd number of cache lines, so planes share no cache set


def plane_length(capacity: int) -> int:
    """The positions from the start of one plane to the next. It staggers them as buffers are."""
    period = PAGE // 4 if 4 * capacity >= STAGGERED_ABOVE else 2 * BLOCK
    return capacity + (PLANE_STAGGER - capacity) % period


def zeros(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """Like `np.zeros`, but large arrays take no memory until touched, and give it back at once."""
    size = count * np.dtype(dtype).itemsize
    try:
        if size < MAPPED or not hasattr(mmap, "MAP_PRIVATE"):
            return np.zeros(count, dtype)
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (MemoryError, OSError, OverflowError):
        raise DeviceError(f"there is no memory for another {size / 2**30:.1f} GiB") from None
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(pages, dtype)
    if tracemalloc.is_tracing():  # so that memory profilers see it, as they see NumPy's own
        block = ctypes.c_uint(np.lib.tracemalloc_domain), ctypes.c_size_t(array.ctypes.data)
        ctypes.pythonapi.PyTraceMalloc_Track(*block, ctypes.c_size_t(size))
        weakref.finalize(array, ctypes.pythonapi.PyTraceMalloc_Untrack, *block).atexit = False
    return array


class Mirror(ABC):
    """A buffer's bytes on a device with memory of its own. They move only when they are needed."""

    is_ahead = False  # the device has changed them
    is_behind = False  # the host has

    @abstractmethod
    def download(self, into: NDArray[np.uint8]) -> None: ...

    @abstractmethod
    def upload(self, data: NDArray[np.uint8], offset: int) -> None: ...

    @abstractmethod
    def fill(self, places: Sequence[Place], values: Sequence[Any]) -> None:
        """Give each of a table's slots one value at every position, on this device."""

    @abstractmethod
    def copy(self, sources: Sequence[Place], targets: Sequence[Place]) -> None:
        """Copy some of a table's slots to others, on this device."""


class Buffer:
    """Bytes that may move. Compiled code finds them through `cell`, which never does."""

    __slots__ = ("__weakref__", "_bytes", "_room", "cell", "is_blank", "mirror", "size", "start")

    def __init__(self, size: int = 0) -> None:
        self.cell = np.zeros(1, np.uint64)
        self.allocate(size)

    def allocate(self, size: int) -> None:
        """Move to `size` zero bytes. A vector load may run over the end, into spare ones."""
        period = PAGE if size > STAGGERED_ABOVE else ALIGNMENT
        raw = zeros(LEAD + size + period + TRAIL, np.uint8)
        address = raw.ctypes.data  # Ctrl-C may come in any call, so none follows the first change
        start = LEAD + (next(_staggers) - address) % period
        self._bytes = self._room = raw[start : start + size]
        self.size = size
        self.mirror: Mirror | None = None
        self.is_blank = True  # the host has written nothing, so a new mirror needs no upload
        self.cell[0] = self.start = address + start

    def resize(self, size: int) -> None:
        """Have `size` bytes, of any value. Room is kept to spare, so that it seldom moves."""
        if not size <= len(self._room) <= 4 * size + MAPPED:
            self.allocate(size + size // HEADROOM // ALIGNMENT * ALIGNMENT)
        self._bytes, self.size = self._room[:size], size
        if self.mirror is not None:
            self.mirror.is_behind = False

    def extended(self, size: int, room: int) -> Buffer:
        """These bytes and more, to `adopt`. They move only if they must, and then get `room`."""
        kept = self.read()
        if size <= len(self._room):
            longer = self.twin()
        else:
            longer = Buffer(max(size, room))
            longer._room[: self.size] = kept
        longer._bytes, longer.size = longer._room[:size], size
        longer.mirror, longer.is_blank = None, False
        return longer

    @property
    def room(self) -> int:
        return len(self._room)

    def read(self) -> NDArray[np.uint8]:
        """The bytes, to look at."""
        if self.mirror is not None and self.mirror.is_ahead:
            self.mirror.download(self._bytes)
            self.mirror.is_ahead = False
        view = self._bytes.view()
        view.flags.writeable = False
        return view

    @property
    def data(self) -> NDArray[np.uint8]:
        """The bytes, to change before the next launch."""
        if self.mirror is not None:
            self.read()
            self.mirror.is_behind = True
        self.is_blank = False
        return self._bytes

    def unfetched(self) -> NDArray[np.uint8]:
        """The host's bytes as they are, which a mirror may be ahead of."""
        return self._bytes

    def send(self, parts: Sequence[range]) -> None:
        """These of the `unfetched` bytes have been changed, since a `read`."""
        self.is_blank = False
        if self.mirror is not None and not self.mirror.is_behind:
            for part in parts:
                self.mirror.upload(self._bytes[part.start : part.stop], part.start)

    def discard(self) -> None:
        """All that matters is about to be overwritten, so nothing need come back from a device."""
        if self.mirror is not None:
            self.mirror.is_behind, self.mirror.is_ahead = True, False

    def fill(self, array: NDArray[Any]) -> Buffer:
        if self.mirror is None or array.nbytes != self.size:
            self.allocate(array.nbytes)
        self.discard()
        self.data.view(array.dtype)[:] = array.ravel()
        return self

    def adopt(self, other: Buffer) -> None:
        self._take(other)
        self.cell[0] = other.start

    def twin(self) -> Buffer:
        """Holds this buffer's present bytes, for another to adopt."""
        twin = object.__new__(Buffer)
        twin._take(self)
        return twin

    def _take(self, other: Buffer) -> None:
        self._bytes, self.start, self.size = other._bytes, other.start, other.size
        self._room = other._room
        self.mirror, self.is_blank = other.mirror, other.is_blank

    @property
    def address(self) -> int:
        """The address of the cell."""
        return self.cell.ctypes.data


class Packing(NamedTuple):
    """Where a slot lies among the others of its buffer.

    Each row has `stride` bytes. With one lane they are a record, and the slot is at `offset` in it.
    With `BLOCK` lanes, a block's values of each slot lie side by side, at `offset * BLOCK`.
    If it is `PLANAR`, all the table's values of each slot do, at `offset * plane_length(capacity)`.
    """

    offset: int
    stride: int
    lanes: int


@dataclass(frozen=True, eq=False)
class Place:
    """Where one slot of a column is stored."""

    buffer: Buffer
    packing: Packing
    dtype: np.dtype[Any]
    neighbours: int  # how many slots share the buffer, this one included
    capacity: int = 0  # the table's, if the packing is planar. Only grids have it, which never grow

    @property
    def positions(self) -> int:
        return self.capacity or self.buffer.size // self.packing.stride

    @property
    def start(self) -> int:
        """The byte at which its plane starts, or else its buffer's records or blocks."""
        return self.packing.offset * plane_length(self.capacity) if self.capacity else 0

    @property
    def resolved(self) -> Packing:
        """The packing, with a plane as a plain array that starts `offset` bytes into the buffer."""
        if self.packing.lanes != PLANAR:
            return self.packing
        return Packing(self.start, self.dtype.itemsize, 1)

    def view(self) -> NDArray[Any]:
        """The slot's values by position, shaped (blocks, BLOCK), to change."""
        return self._over(self.buffer.data)

    def values(self) -> NDArray[Any]:
        """The same, to look at."""
        return self._over(self.buffer.read())

    def unfetched(self) -> NDArray[Any]:
        return self._over(self.buffer.unfetched())

    def _over(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        offset, stride, lanes = self.resolved
        strides = (BLOCK * stride, stride if lanes == 1 else self.dtype.itemsize)
        shape = (self.positions // BLOCK, BLOCK)
        return np.ndarray(shape, self.dtype, data, offset * lanes, strides)


def send_rows(places: Iterable[Place], changed: Sequence[Sequence[int]]) -> None:
    """Have mirrors follow the `unfetched` slots, at the positions from each start to its stop."""
    arrays = {(place.buffer, place.start, place.resolved.stride): None for place in places}
    for buffer, first, stride in arrays:
        buffer.send([range(first + stride * a, first + stride * b) for a, b in changed])


class TableMemory(Protocol):
    """A table's rows."""

    shape: tuple[int, ...]
    grid: GridAddressing | None
    capacity: int  # positions, holes included

    @property
    def row_ids(self) -> Buffer | None:
        """An int32 for each position; None in a grid, and where positions are row ids."""

    @property
    def masks(self) -> Buffer:
        """A uint16 for each block, with a bit for each row in it."""

    def ids_at(self, positions: NDArray[Any]) -> NDArray[Any]: ...


class Csr(NamedTuple):
    """An inverse in CSR form: the referrers of `p` are `entries[starts[p] : starts[p + 1]]`."""

    starts: Buffer
    entries: Buffer


class SliceForm(IntEnum):
    """Which of a row's referrers are in its block's slice. The rest follow that, as its tail."""

    PLAIN = 0  # all
    TAILED = 1  # all of a short row's, and as many of a long row's as pays
    GROUPED = 2  # none


class Slices(NamedTuple):
    """An inverse whose referrers are in sliced ELL order: the k-th referrers of a block's rows make
    up the k-th block of its slice.

    In the plain form, `words` has the block at which each slice starts, and one more. In the
    others, each block of the target has `TAILED_WORDS` positions: where its slice starts, where the
    tail of each row does, and where the last tail stops. One more is the end, and a block of holes
    follows that.
    """

    words: Buffer
    form: SliceForm

    def starts(self) -> NDArray[np.int32]:
        """The block at which the referrers of each block of the target start, and one more."""
        words = self.words.read().view(np.int32)
        return words if self.form is SliceForm.PLAIN else words[::TAILED_WORDS] // BLOCK


class SlicedIndex(NamedTuple):
    """Slices that stand apart from the referrers' table, in arrays with an item for each place."""

    slices: Slices
    masks: Buffer  # as a table's
    entries: Buffer  # each referrer's position, or `NO_ROW`

    def arrays(self) -> list[Buffer]:
        """By `IndexArray`."""
        return [self.slices.words, self.masks, self.entries]


class IndexArray(IntEnum):
    WORDS = 0
    MASKS = 1
    ENTRIES = 2


class Reach(NamedTuple):
    """For each block of a launch, the blocks from `first` up to `stop` hold all that it reaches."""

    first: NDArray[np.int32]
    stop: NDArray[np.int32]


class Meter:
    """Counts the time that launches with one name and size take."""

    def __init__(self) -> None:
        self.words = np.zeros((2, 2), np.int64)  # nanoseconds and runs: of first and later steps

    def address(self, *, counts: bool) -> int:
        return self.words.ctypes.data + (0 if counts else self.words.strides[0])


class Data(Protocol):
    """A store, as a device sees it."""

    def rows(self, table: Table) -> TableMemory: ...
    def places(self, column: Column) -> list[Place]: ...
    def register(self, register: Register) -> Buffer:
        """The buffer of a global, with eight bytes for each slot."""

    def meter(self, name: str, traffic: int, launches: int = 1) -> Meter: ...
    def reach(self, table: Table, path: Path, rows: Selection) -> Reach | None:
        """Where a path from some rows leads, if that is known and will hold."""

    def referrers(self, inverse: Inverse) -> NDArray[np.int32] | None:
        """How many each block of the target has, holes included, if that will hold."""

    def csr(self, inverse: Inverse) -> Csr: ...
    def sliced_index(self, inverse: Inverse) -> SlicedIndex | None: ...
    def copies(self, inverse: Inverse, *, in_csr: bool) -> dict[tuple[Column, int], Buffer]:
        """Some slots of the referrers, for each of the entries of the CSR or the sliced index."""

    def slices(self, inverse: Inverse) -> Slices | None:
        """Where an inverse's referrers are, if their table is in sliced ELL order by it."""


class Selection(NamedTuple):
    """The rows of a launch: ascending blocks, each with a bit for each row."""

    blocks: NDArray[np.int32]
    masks: NDArray[np.uint16]

    @classmethod
    def first(cls, count: int) -> Selection:
        """The positions below `count`."""
        masks = np.full(-(-count // BLOCK), (1 << BLOCK) - 1, np.uint16)
        masks[-1:] >>= -count % BLOCK
        return cls(np.arange(len(masks), dtype=np.int32), masks)

    @classmethod
    def where(cls, chosen: NDArray[np.bool_]) -> Selection:
        """The positions at which an array of whole blocks is true."""
        return cls.of_masks(np.packbits(chosen, bitorder="little").view(np.uint16))

    @classmethod
    def of_masks(cls, masks: NDArray[np.uint16]) -> Selection:
        blocks = np.flatnonzero(masks).astype(np.int32)
        return cls(blocks, masks[blocks])

    def equals(self, other: Selection) -> bool:
        return np.array_equal(self.blocks, other.blocks) and np.array_equal(self.masks, other.masks)

    def positions(self) -> NDArray[np.int64]:
        block, lane = np.nonzero(self.masks[:, None] >> np.arange(BLOCK, dtype=np.uint16) & 1)
        return self.blocks[block].astype(np.int64) * BLOCK + lane
