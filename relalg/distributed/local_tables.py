"""What this rank holds of each table: its own rows, and ghost rows of other ranks.

A table has one of two forms. Owned-only, its fields are plain arrays over the owned rows, with keys
as row ids. Ghosted, it is a table of an ordinary local store, with its rows in the order of their
ids, or for a grid in a box. Every key of an owned row then leads to a row that is held. A ghost's
key is right if its target is held, and otherwise `NO_ROW`, which no stencil gets to see.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.backends.memory import BLOCK
from relalg.distributed.alltoall import AllToAll
from relalg.distributed.channel import Channel, on_all_ranks
from relalg.distributed.held_rows import LocalTable
from relalg.distributed.ids import NONE, Ids, find
from relalg.distributed.ownership import Ownership
from relalg.runtime.context import Context
from relalg.staging.errors import DataError
from relalg.staging.ir.types import NO_ROW, Column, Table, stored_as
from relalg.storage import transfer
from relalg.storage.storage import Storage
from relalg.storage.tables import TableData
from relalg.typed import kinds

Slots = list[NDArray[Any]]


class FieldState:
    """A field's state, which is the same on all ranks except for `owned_values`. It does not refer
    to its `Column`."""

    def __init__(self, column: Column, serial: int) -> None:
        self.serial = serial
        self.key_slots = [i for i, kind in enumerate(column.slots) if isinstance(kind, Table)]
        leaves = kinds.leaves(column.kind)
        self.required = [i for i in self.key_slots if not getattr(leaves[i], "nullable", True)]
        self.is_complete = not self.required  # on every rank
        self.version = 0  # of its keys
        self.owned_values: Slots | None = None  # while its table is owned-only
        self.fresh: set[Hashable] = set()  # the halos, and the searches, that have its values
        self.has_old_keys = False  # on its ghosts

    def contents(self) -> tuple[Slots | None, set[Hashable], bool, bool]:
        """What goes with its values, in a swap or a copy."""
        return self.owned_values, set(self.fresh), self.is_complete, self.has_old_keys


class LocalTables:
    """This rank's tables and fields. `whole` has the tables at their full size, with no values, and
    `context` is the local store that holds the ghosted ones."""

    def __init__(self, channel: Channel, whole: Storage, context: Context) -> None:
        self.channel, self.whole, self.context = channel, whole, context
        self.storage = context.storage
        self.by_table: dict[Table, LocalTable] = {}
        self.epoch = 0  # only `invalidate` changes it
        self._fields = weakref.WeakKeyDictionary[Column, FieldState]()
        self.uses = 0  # how many fields have come into use

    def invalidate(self) -> None:
        """Owners, held rows or keys have changed, so every launch must check its halos again."""
        self.epoch += 1

    def add(self, whole: TableData) -> LocalTable:
        self.storage.add(whole.table, (0,) * len(whole.shape))
        local = self.by_table[whole.table] = LocalTable(Ownership(self.channel, whole))
        return local

    def of(self, table: Table) -> LocalTable:
        return self.by_table[self.whole.rows(table).table]

    def target(self, column: Column, slot: int) -> LocalTable | None:
        """The table that a key leads to. None before any key or kernel has needed it."""
        declared = column.slots[slot]
        assert isinstance(declared, Table)
        return self.by_table.get(self.whole.meant(declared))

    def state(self, column: Column) -> FieldState:
        """A field's state, which is made at its first use. Ranks must first use their fields in the
        same order."""
        found = self._fields.get(column)
        if found is None:
            found = self._fields[column] = FieldState(column, self.uses)
            self.uses += 1
        return found

    def is_used(self, column: Column) -> bool:
        return column in self._fields

    def name(self, column: Column) -> int:
        """A number that tells fields of one name apart. Asking does not bring a field into use."""
        return self._fields[column].serial + 1 if column in self._fields else 0

    def forget(self, column: Column) -> None:
        self._fields.pop(column, None)
        self.storage.rows(column.table).columns.pop(column, None)

    def fields(self) -> list[Column]:
        """The fields that are in use on all ranks. It is collective, since ranks collect their
        garbage at different times."""
        ours = {state.serial: column for column, state in self._fields.items()}
        common = set(ours).intersection(*self.channel.comm.allgather(list(ours)))
        for serial in ours.keys() - common:
            self.forget(ours[serial])
        return [ours[serial] for serial in sorted(common)]

    def keys_changed(self, column: Column) -> None:
        state = self.state(column)
        state.version, state.has_old_keys = state.version + 1, True
        self.invalidate()

    def take(
        self, column: Column, ids: Ids | None = None, slots: Iterable[int] | None = None
    ) -> Slots:
        """The values of some owned rows, or of all. Keys are row ids. They must not be changed."""
        local, state = self.of(column.table), self.state(column)
        slots, owned = range(len(column.slots)) if slots is None else slots, local.ownership.owned
        if local.held is None:
            owned_values, at = (
                self._owned_values(column),
                slice(None) if ids is None else find(owned, ids),
            )
            return [owned_values[slot][at] for slot in slots]
        data = self.storage.column(column)
        if ids is None and local.held is owned:
            found = [(i, data.rows.in_host_order(data.places[i].values()).copy()) for i in slots]
        else:
            where = self._where(local, owned if ids is None else ids)
            found = [(slot, data.places[slot].values()[where]) for slot in slots]
        return [self._as_ids(column, i, x) if i in state.key_slots else x for i, x in found]

    def _as_ids(self, column: Column, slot: int, positions: Ids) -> Ids:
        target = self.target(column, slot)
        if target is None or positions.max(initial=NO_ROW) == NO_ROW:
            return positions
        local_ids = self.storage.rows(target.table).ids_at(positions)
        return np.append(target.ids(), np.int32(NO_ROW)).take(local_ids)

    def _where(self, local: LocalTable, ids: Ids) -> tuple[Ids, Ids]:
        positions = self.positions(local, ids)
        return positions // BLOCK, positions % BLOCK

    def positions(self, local: LocalTable, ids: Ids) -> Ids:
        return self.storage.rows(local.table).positions_of(local.local_ids(ids))

    def _owned_values(self, column: Column) -> Slots:
        state, count = self.state(column), len(self.of(column.table).ownership.owned)
        if state.owned_values is not None:
            return state.owned_values
        blanks = (np.array(NO_ROW * isinstance(k, Table), stored_as(k).dtype) for k in column.slots)
        return [np.broadcast_to(blank, count) for blank in blanks]

    def put(self, column: Column, ids: Ids | None, values: Sequence[NDArray[Any]]) -> None:
        """Set some held rows, or all that are owned. Keys to rows that are not held are lost."""
        local, state = self.of(column.table), self.state(column)
        owned, dtypes = local.ownership.owned, [stored_as(kind).dtype for kind in column.slots]
        if local.held is None and ids is None:
            state.owned_values = [
                x.astype(t, copy=False) for x, t in zip(values, dtypes, strict=True)
            ]
        elif local.held is None:
            assert ids is not None
            at, state.owned_values = (
                find(owned, ids),
                [np.array(x) for x in self._owned_values(column)],
            )
            for old, new in zip(state.owned_values, values, strict=True):
                old[at] = new
        else:
            data, is_all = self.storage.column(column), ids is None and local.held is owned
            where = None if is_all else self._where(local, owned if ids is None else ids)
            for slot, (place, new) in enumerate(zip(data.places, values, strict=True)):
                stored = self._as_positions(column, slot, new) if slot in state.key_slots else new
                if where is None:
                    data.rows.put(place.view(), stored)
                else:
                    place.view()[where] = stored
            data.version += 1
            if state.key_slots:
                self.storage.keys_changed(data)
                self.note_completeness(column)

    def _as_positions(self, column: Column, slot: int, ids: Ids) -> Ids:
        target = self.target(column, slot)
        if target is None or ids.max(initial=NO_ROW) == NO_ROW:
            return ids
        return self.positions(target, ids)

    def note_completeness(self, column: Column) -> None:
        """Tell the local store whether all required keys are set. It cannot tell for itself, since
        it takes ghosts' keys for unset ones."""
        if self.of(column.table).held is not None:
            data, is_complete = self.storage.column(column), self.state(column).is_complete
            if data.is_complete != is_complete:
                self.storage.invalidate()
            data.is_complete = is_complete

    def recount(self, column: Column) -> None:
        """Find out whether every key that may not be None is set. It is collective."""
        state = self.state(column)
        if not state.is_complete:
            unset = any((keys < 0).any() for keys in self.take(column, None, state.required))
            state.is_complete = not self.channel.any([unset])[0]
            self.note_completeness(column)

    def check_inverted(self, columns: Iterable[Column]) -> None:
        """In lockstep, raise unless these keys are set on every row, as inverting them requires."""
        for column in columns:
            self.recount(column)
            if not self.state(column).is_complete:
                raise on_all_ranks(
                    DataError(f"{column} is inverted, but was never loaded or written")
                )

    def fetch(self, column: Column, ids: Ids, slots: Sequence[int] | None = None) -> Slots:
        """The values of any rows. It is collective."""
        ownership = self.of(column.table).ownership
        is_ours = ownership.owns(ids)
        theirs = ids[~is_ours].astype(np.int32)
        exchange = AllToAll(self.channel, ownership.owners(theirs))
        answers = iter(exchange.reply(*self.take(column, exchange.send(theirs)[0], slots)))
        is_all = len(ids) - len(theirs) == len(ownership.owned) and np.array_equal(
            ids[is_ours], ownership.owned
        )
        found = []
        for own in self.take(column, None if is_all else ids[is_ours], slots):
            found.append(np.empty(len(ids), own.dtype))
            found[-1][is_ours], found[-1][~is_ours] = own, next(answers)
        return found

    def refresh_keys(self, column: Column) -> None:
        """Give every ghost its keys, and any values in the same field. It is collective."""
        local, state = self.of(column.table), self.state(column)
        ghosts = (
            NONE if local.held is local.ownership.owned else local.ownership.others(local.ids())
        )
        values = self.fetch(column, ghosts)
        if len(ghosts):
            self.put(column, ghosts, values)
        state.has_old_keys = False

    def number(self, local: LocalTable) -> None:
        """Fill `row_ids`, if that has not been done since the table was ghosted."""
        rows = self.storage.rows(local.table)
        if local.row_ids not in rows.columns:
            ids = local.ids().reshape(rows.shape)
            transfer.prepare_slots(self.storage, self.storage.column(local.row_ids), [ids])()
