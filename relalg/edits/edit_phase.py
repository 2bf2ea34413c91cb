"""Holds the state of an edit phase, and runs edit programs in it.

An edit phase is a run of operations with no other use of the store between them. Its metadata (row
allocators, linked inverses and view counts) is kept from one operation to the next. Any other use
of the store flushes the phase, which gives the rows their ids again.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from numpy.typing import NDArray

from relalg.backends.cpu.device import CpuDevice
from relalg.backends.memory import BLOCK, send_rows
from relalg.backends.signals import held_back
from relalg.constraints.schema import Schema
from relalg.edits import lists
from relalg.edits.counts import BUCKETS, buckets, lookups
from relalg.edits.metadata import (
    STATE,
    UNLINKED,
    WORK,
    WORK_STABLE_ID,
    ControlWord,
    Listing,
    Metadata,
    StopReason,
)
from relalg.edits.needs import EditNeeds
from relalg.edits.prefetch import QUEUE, QUEUE_LENGTH
from relalg.edits.programs import Columns, Routine
from relalg.edits.row_allocator import RowAllocator, extend, renew, slots
from relalg.primitives.arrays import array
from relalg.primitives.workspace import Workspace
from relalg.runtime.context import Context
from relalg.staging import messages
from relalg.staging.errors import DataError, DeviceError
from relalg.staging.ir.types import Column, Inverse, Table, stored_as
from relalg.storage import resizing
from relalg.storage.atomic import complete
from relalg.storage.storage import Storage
from relalg.storage.tables import MAX_POSITIONS
from relalg.support.memo import Memo
from relalg.typed.schemas import is_view

_MOST_TRANSACTIONS = 1 << 30
FIRST_ROOM, MOST_ROOM = 64, 1 << 28  # entries in each log of a transaction
ROOM_GROWTH = 4  # times, when a log is full
_MOST_GROWTH = 16  # times, at one step
programs = Memo()  # edit programs, shared by stores that have the same metadata


def widened(storage: Storage, metadata: Metadata, schema: Schema, needs: EditNeeds) -> Metadata:
    """Add what a program needs to the metadata. Every program must keep all the linked lists right,
    so none is ever dropped."""
    listings = {listing.inverse: listing for listing in metadata.listings}
    for inverse, is_sorted in needs.inverses:
        if inverse not in listings or is_sorted or listings[inverse].stands_by:
            listings[inverse] = Listing(inverse, storage.index(inverse).target.table, is_sorted)
    for view in filter(is_view, needs.resized):
        first, *others = lookups(schema, view)
        for inverse in others:
            target = storage.index(inverse).target.table
            listings.setdefault(inverse, Listing(inverse, target, is_sorted=False, stands_by=first))
    tables = tuple(dict.fromkeys((*metadata.tables, *needs.tables)))
    return Metadata(schema, tables, tuple(listings.values()))


class EditPhase:
    """A store's edit metadata, which outlasts each phase, and the programs of the open phase."""

    def __init__(self, context: Context) -> None:
        self._context, self._storage = context, context.storage
        is_remote = context.device.name not in ("cpu", "python")
        self._space = Workspace(context, "", CpuDevice(1) if is_remote else None)
        self.metadata = Metadata(Schema((), (), (), ()), (), ())
        self.allocators: dict[Table, RowAllocator] = {}
        self._listed: dict[Inverse, Hashable] = {}  # what each list was right for
        # What each program of this phase resizes and writes. Its code may refer to the store.
        self._ready: dict[weakref.ref[EditNeeds], tuple[Sequence[Table], Sequence[Column]]] = {}
        self._renamed: dict[Column, Column] = {}  # aliases, which must last for this phase
        self._room = FIRST_ROOM
        renew(self._space, STATE, 1, *[0] * len(ControlWord))
        self._space.reserve(QUEUE, QUEUE_LENGTH)
        self._state = slots(self._space, STATE)

    @property
    def is_open(self) -> bool:
        return bool(self._ready)

    def covers(self, needs: EditNeeds) -> bool:
        """Whether the open phase is ready for this program already."""
        is_ready = weakref.ref(needs) in self._ready
        return is_ready and self._state[ControlWord.TRANSACTION][0] < _MOST_TRANSACTIONS

    def can_join(self, schema: Schema, needs: EditNeeds) -> bool:
        """Whether the open phase can take this program too, without a flush."""
        is_exhausted = self._state[ControlWord.TRANSACTION][0] >= _MOST_TRANSACTIONS
        return (
            not is_exhausted
            and widened(self._storage, self.metadata, schema, needs) == self.metadata
        )

    def open(self, schema: Schema, needs: EditNeeds) -> None:
        """Begin an edit phase, or add a program that `can_join` the open one."""
        with held_back():
            if not self.is_open:
                self._open(widened(self._storage, self.metadata, schema, needs))
            self._admit(needs)

    def _admit(self, needs: EditNeeds) -> None:
        storage = self._storage
        for column in needs.columns:
            self._fetch(column)
        for table in needs.resized:
            for column in list(storage.rows(table).columns):
                self._fetch(column)
        if not self._ready:
            storage.invalidate()  # so that no launch finds its plan good
        self._ready[weakref.ref(needs)] = needs.resized, needs.written
        for allocator in self.allocators.values():
            allocator.rows.allocator = allocator

    def _fetch(self, column: Column) -> None:
        for buffer in self._storage.column(column).buffers:
            buffer.read()
            buffer.is_blank = False

    def _open(self, metadata: Metadata) -> None:
        storage, space = self._storage, self._space
        is_exhausted = self._state[ControlWord.TRANSACTION][0] >= _MOST_TRANSACTIONS
        for table in metadata.tables:
            if table not in self.allocators:
                self.allocators[table] = RowAllocator(space, metadata, storage.rows(table))
            if is_exhausted:
                self.allocators[table].forget()
            self.allocators[table].open()
        self._state[ControlWord.TRANSACTION][0] *= not is_exhausted
        self.metadata = metadata
        for listing in metadata.listings:
            table = listing.inverse.table
            keys = metadata.schema.views[table] if is_view(table) else listing.inverse.keys
            for column, *_ in keys:
                self._fetch(column)
            if self._listed.pop(listing.inverse, None) != (version := self._version(listing)):
                allocator, most = self.allocators[table], MAX_POSITIONS >> listing.shift
                if allocator.rows.capacity > most:
                    raise DataError(messages.TOO_MANY_EDITED_ROWS.format(table=table, most=most))
                renew(space, metadata.ends(listing), storage.rows(listing.target).capacity, -1, -1)
                renew(
                    space,
                    metadata.links(listing),
                    allocator.rows.capacity << listing.shift,
                    -1,
                    UNLINKED,
                )
                self._load_work(allocator.positions)
                build = programs.once(
                    (metadata, listing), functools.partial(lists.build, metadata, listing)
                )
                space.run(build, 1, allocator.rows.count)
            self._listed[listing.inverse] = version

    def _version(self, listing: Listing) -> Hashable:
        """Give a value that changes whenever a linked inverse may have become stale."""
        columns = [self._storage.column(column) for column, _ in listing.inverse.keys]
        for column in columns:
            self._storage.watch(column)
        ends = (self._storage.rows(table) for table in (listing.inverse.table, listing.target))
        orders = [(rows.generation, rows.orders) for rows in ends]
        main = listing.stands_by and self._version(self.metadata.listing(listing.stands_by))
        return listing, main, *orders, *((column, column.version) for column in columns)

    def _load_work(
        self, positions: NDArray[Any] | Sequence[int], *stable_ids: NDArray[Any]
    ) -> None:
        self._space.reserve(WORK, len(positions))
        for slot, values in zip(slots(self._space, WORK), (positions, *stable_ids), strict=False):
            slot[: len(positions)] = values

    def columns(self, needs: EditNeeds) -> Columns:
        """List the fields of each table that may gain rows, which a program must fill in.

        Those that it does not otherwise touch get aliases, so that the cached program keeps none
        alive.
        """
        found: dict[Table, tuple[Column, ...]] = {}
        for table in needs.resized:
            names = []
            for i, (column, data) in enumerate(list(self._storage.rows(table).columns.items())):
                if data.key_slots or column in needs.columns:
                    names.append(column)
                else:
                    kinds = map(stored_as, column.slots)
                    names.append(array(f"field {i} of {self.metadata.tables.index(table)}", *kinds))
                    self._space.share(names[-1], data.places)
                    self._renamed[column] = names[-1]
            found[table] = tuple(names)
        return found

    def run(
        self,
        needs: EditNeeds,
        routine: Routine,
        table: Table,
        positions: NDArray[Any] | Sequence[int],
        *numbers: Any,
    ) -> int:
        """Run a routine for some rows, making room as it asks. Count the transactions applied."""
        assert weakref.ref(needs) in self._ready
        space, state = self._space, self._state
        self._load_work(positions, self.allocators[table].stable_ids_at(positions))
        for word in (ControlWord.CURSOR, ControlWord.APPLIED, ControlWord.PRINTED):
            state[word][0] = 0
        before = {each: self.allocators[each].count for each in needs.resized}
        recounts = [self.allocators[resized].recount for resized in needs.resized]
        while True:
            for log in routine.logs:
                space.reserve(log, self._room)
            space.reserve(BUCKETS, buckets(self._room))
            state[ControlWord.STATUS][0] = StopReason.DONE
            try:
                space.run(routine.program, 1, len(positions), self._room, *numbers)
                complete(*recounts)
            except BaseException:  # not `finally`, at whose start Ctrl-C could come
                complete(*recounts)
                raise
            status, detail = (int(state[i][0]) for i in (ControlWord.STATUS, ControlWord.DETAIL))
            if status == StopReason.DONE:
                return int(state[ControlWord.APPLIED][0])
            if status == StopReason.PROBLEM:
                error, message, position = routine.problems[detail]
                message = f"{message}\n{position.quote()}"
                raise error(messages.FAILURE.format(name=routine.program.name, message=message))
            if status == StopReason.TABLE_FULL:
                full, done = self.metadata.tables[detail], int(state[ControlWord.CURSOR][0])
                gained = self.allocators[full].count - before[full]
                with held_back():
                    self._grow(full, before[full] + gained * len(positions) // max(done, 1))
            else:
                self._lengthen_logs(routine)

    def _lengthen_logs(self, routine: Routine) -> None:
        if self._room >= MOST_ROOM:
            raise DeviceError(messages.TOO_MANY_CHANGES.format(name=routine.program.name))
        self._room *= ROOM_GROWTH

    def last_row(self) -> int:
        """The stable id of the row at which the last run stopped."""
        return int(slots(self._space, WORK)[WORK_STABLE_ID][self._state[ControlWord.CURSOR][0]])

    def _grow(self, table: Table, expected: int) -> None:
        """Grow a full table. Reserve address space for the `expected` rows, and make some of it
        into free positions.

        The first rows of the work list overstate the growth, since later ones find their rows made
        or gone. Reserved space is free, but a free position costs memory, and time at every flush.
        """
        metadata, allocator = self.metadata, self.allocators[table]
        shift = max((listing.shift for listing in metadata.held_by(table)), default=0)
        most, now = (MAX_POSITIONS >> shift) // BLOCK * BLOCK, allocator.rows.capacity
        expected = min(expected, _MOST_GROWTH * now, most)
        capacity = resizing.larger(allocator.rows, most, now + (expected - now) // 4, share=8)
        room = min(max(expected, 2 * capacity), most)
        for listing in metadata.listings:
            if listing.target is table:
                extend(self._space, metadata.ends(listing), capacity, room, -1, -1)
            if listing.inverse.table is table:
                sizes = capacity << listing.shift, room << listing.shift
                extend(self._space, metadata.links(listing), *sizes, -1, UNLINKED)
        allocator.grow(capacity, room)

    def unlist(self, table: Table) -> None:
        """Have the linked lists of a table's rows rebuilt in the next edit phase."""
        for listing in self.metadata.held_by(table):
            self._listed.pop(listing.inverse, None)

    def flush(self) -> list[RowAllocator]:
        """End the edit phase. Return the allocators of the resized tables, which may now have their
        holes closed."""
        if not self._ready:
            return []
        resized = {table: None for tables, _ in self._ready.values() for table in tables}
        written = {column: None for _, columns in self._ready.values() for column in columns}
        steps = [functools.partial(self._flush, table) for table in sorted(resized, key=is_view)]
        complete(*steps, functools.partial(self._close, resized, written))
        return [self.allocators[table] for table in resized]

    def _flush(self, table: Table) -> None:
        keys = self.metadata.schema.views[table] if is_view(table) else []
        self.allocators[table].flush([(x.column, x.slot, self.allocators[x.target]) for x in keys])

    def _close(self, resized: dict[Table, None], written: dict[Column, None]) -> None:
        storage = self._storage
        for column in map(storage.column, written):
            column.version += 1
            if column.key_slots:
                storage.keys_changed(column)
        for table, allocator in self.allocators.items():
            ours = [storage.column(column) for column in written if column.table is table]
            columns = allocator.rows.columns.values() if table in resized else ours
            changed = [(part.start, part.stop) for part in allocator.take_changes()]
            send_rows((place for column in columns for place in column.places), changed)
            allocator.rows.allocator = None
        for listing in self.metadata.listings:
            if listing.inverse in self._listed:
                self._listed[listing.inverse] = self._version(listing)
        for name in self._renamed.values():
            self._space.share(name, [])
        self._renamed.clear()
        self._ready.clear()
