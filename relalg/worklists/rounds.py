"""A worklist's present round and its next one, as marks on the rows and as lists of positions.

The marks are fields, so they follow renumbering, edits and checkpoints as any field does. A row's
mark is zero, or one more than its place in the list. So the lists can be made again from the marks,
in the order that they had, on which the rounding of a sum depends. Vector code keeps no list: it
sets the bit `UNLISTED` in a mark, and the next advance looks for those rows.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.backends.cpu.device import CpuDevice
from relalg.backends.memory import Selection
from relalg.primitives.workspace import Workspace
from relalg.runtime.auxiliaries import Auxiliary
from relalg.runtime.context import Context
from relalg.runtime.executor import Ids
from relalg.staging.ir.types import Column, Register, Scalar
from relalg.staging.ir.unit import ITEMS
from relalg.storage.tables import TableData
from relalg.typed.fields import column_of, named_field
from relalg.typed.globals import Global, register_of
from relalg.typed.scalars import Int32, Int64

UNLISTED = Scalar.I32.lowest
MOST_WAITING = 1024  # rows that a sequential launch has added, and not yet marked
_MOST_THREADS = 8  # with more, a pass over the marks is bound by memory
_GPU_THREADS = 1 << 6, 1 << 9, 1 << 12, 1 << 15  # few sizes, since each is compiled


class Rounds(Auxiliary):
    """On the CPU, a round of more than `longest` rows has marks but need have no list."""

    needs_host = False

    def __init__(self, context: Context, name: str, rows: TableData) -> None:
        super().__init__(context, name if name.startswith("the ") else f"the worklist {name}")
        self.rows, self._storage, device = rows, context.storage, context.device
        self.size = Global(Int64)
        register_of(self.size).name, register_of(self.size).is_read_only = f"{name}.size", True
        relation = rows.table.relation
        self._fields = [named_field(relation, Int32, f"{name}.{x}") for x in ("round", "next")]
        self.marks, self.next_marks = map(column_of, self._fields)
        self.list, self.next_list, self.next_count, self.waiting = (
            Column(f"{name}: {x}", ITEMS, (Scalar.I32,), "records")
            for x in ("the list", "the next list", "its length", "the rows added")
        )
        self.count, self.longest, self.capacity, self.found = (
            Register.zeros(f"{name}: {x}", Scalar.I32)
            for x in ("its rows", "the longest list", "its table's positions", "the rows found")
        )
        self.has_unlisted = Register.zeros(f"{name}: some rows are not listed", Scalar.BOOL)
        # All the fields and globals that describe each round.
        self.now: tuple[Column | Register, ...] = self.marks, self.count, register_of(self.size)
        self.next: tuple[Column | Register, ...] = self.next_marks, self.has_unlisted
        # The CPU goes through a list on one thread, and a GPU with as many as suit the table.
        self.is_sequential = isinstance(device, CpuDevice)
        cores = min(device.threads, _MOST_THREADS) if isinstance(device, CpuDevice) else 0
        self.share = max(cores * device.tuning.list_share, 1)  # one row in so many may be listed
        self.threads = 1
        self._space = Workspace(context, self.name)
        self._listed: tuple[Any, ...] = ()  # what the lists were made from

    def start(self, ids: Ids) -> None:
        marks = self._storage.column(self.marks).places[0].view().reshape(-1)
        marks[np.sort(self.rows.positions_of(ids))] = np.arange(1, len(ids) + 1)
        self.prepare()
        self._storage.followers.add(self)

    def restore(self, column: Column, ids: Ids, values: NDArray[np.int32]) -> None:
        """Give one of the rounds the marks that it had on some rows, and no others."""
        self.prepare()
        state, self._listed, positions = self._listed, (), self.rows.positions_of(ids)
        marks = self._storage.column(column).places[0].view().reshape(-1)
        marks[:] = 0
        marks[positions] = values
        self._relist(column, marks, positions)
        self._listed = state

    def summary(self) -> str:
        if not self.is_sequential:
            return "a list of rows, and a mark on each"
        return f"{self.length():,} rows, listed while at most {self._read(self.longest):,}"

    def follow(self) -> None:
        """Keep `size` true while rows come and go."""
        if self._listed[:1] != (self.rows.generation,):
            self.prepare()

    def abandon(self) -> None:
        self._listed = ()

    def prepare(self) -> None:
        """Make the lists and counts again, if anything but a launch has changed the marks."""
        rows, storage = self.rows, self._storage
        now, later = storage.column(self.marks), storage.column(self.next_marks)
        state = rows.generation, rows.orders, now, now.version, later.version
        if state == self._listed:
            return
        self._listed, now.is_pinned, later.is_pinned = (), True, True
        threads = next((x for x in _GPU_THREADS if x >= rows.count), _GPU_THREADS[-1])
        if self.context.device.has_own_memory and threads > self.threads:
            self.threads = threads
            storage.invalidate()
        is_row = np.zeros(rows.capacity, bool)
        masks = rows.masks.read().view(np.uint16)
        is_row[Selection(np.arange(len(masks), dtype=np.int32), masks).positions()] = True
        for column, data in (self.marks, now), (self.next_marks, later):
            marks = data.places[0].view().reshape(-1)
            marks[~is_row] = 0
            self._relist(column, marks, np.flatnonzero(marks))
        self._space.reserve(self.waiting, MOST_WAITING)
        self._space.expose(self.list, self.next_list, self.next_count, self.waiting)
        self._write(self.longest, rows.count // self.share)
        self._write(self.capacity, rows.capacity)
        self._write(self.found, 0)
        self._listed = state

    def _relist(self, column: Column, marks: NDArray[np.int32], marked: NDArray[Any]) -> None:
        """Make a round's list from its marks. Edits may have left gaps and repeats among those."""
        array, places = (
            self.list if column is self.marks else self.next_list,
            marks[marked] & ~UNLISTED,
        )
        positions = marked[places > 0][np.argsort(places[places > 0], kind="stable")]
        marks[positions] = marks[positions] & UNLISTED | np.arange(1, len(positions) + 1)
        self._space.reserve(array, len(marks) + 1)  # an add writes before it knows if it is new
        (place,) = self._space.places(array)
        place.buffer.discard()
        place.view().reshape(-1)[: len(positions)] = positions
        if column is self.marks:
            self._write(self.count, len(positions))
            self._write(register_of(self.size), len(positions))
        else:
            self._space.write(self.next_count, np.array([len(positions)]))
            self._write(self.has_unlisted, bool((marks[marked] < 0).any()))

    def _write(self, register: Register, value: int) -> None:
        self._storage.register(register).data.view(np.int64)[0] = value

    def _read(self, register: Register) -> int:
        return int(self._storage.register(register).read().view(np.int32)[0])

    def length(self) -> int:
        self.prepare()
        return self._read(self.count)

    def is_listed(self, weight: int = 1) -> bool:
        return self.length() <= self._read(self.longest) // weight

    def ids(self) -> Ids:
        if self.is_listed():
            (positions,) = self._space.read(self.list, self.length())
        else:
            positions = np.flatnonzero(self._storage.places(self.marks)[0].values())
        return np.sort(self.rows.ids_at(positions)).astype(np.int64)
