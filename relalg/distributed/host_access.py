"""The host's reads, loads, swaps and copies, on a store that ranks share."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.distributed.alltoall import AllToAll, joined
from relalg.distributed.digests import digest_of, unbroadcast
from relalg.distributed.ids import Ids, merged
from relalg.distributed.local_tables import Slots
from relalg.distributed.rank_state import RankState
from relalg.runtime.executor import RowAddress
from relalg.staging.ir.types import Column, Inverse, Register, Table, stored_as
from relalg.storage import transfer
from relalg.typed import arrays
from relalg.typed.words import Words


class HostAccess:
    """The part of `DistributedExecutor` that reads and changes fields."""

    def __init__(self, rank_state: RankState) -> None:
        self._rank_state, self._tables, self._channel = (
            rank_state,
            rank_state.tables,
            rank_state.channel,
        )

    def read(self, column: Column) -> NDArray[Any]:
        """Gather all rows on every rank."""
        tables, shape = self._tables, self._tables.whole.rows(column.table).shape

        def room() -> NDArray[Any]:
            return np.zeros(shape, arrays.dtype_of(column.kind))

        with self._rank_state.call(
            f"reading {column}", room, lambda _: tables.name(column)
        ) as result:
            owned = tables.of(column.table).ownership.owned
            ids, *slots = joined(self._channel, [owned, *tables.take(column)])
            flat, ids = result.reshape(len(ids), *result.shape[len(shape) :]), ids.astype(np.intp)
            for view, values in zip(arrays.slot_views(column.kind, flat, 1), slots, strict=True):
                view[ids] = values
        return result

    def read_owned(self, column: Column, ids: Ids) -> Slots:
        return self._tables.take(column, ids)

    def read_row(self, column: Column, row: RowAddress) -> list[Any]:
        rows = self._tables.whole.rows
        slots = self._rank_state.read_slots(column, np.array([row.row_id]))
        return [
            rows(kind).positions_of(x)[0] if isinstance(kind, Table) and x >= 0 else x[0]
            for kind, x in zip(column.slots, slots, strict=True)
        ]

    def read_part(self, column: Column, check: Callable[[], Ids]) -> Slots:
        what, name = f"reading a part of {column}", self._tables.name(column)
        with self._rank_state.call(what, check, lambda _: name) as ids:
            return self._tables.fetch(column, ids)

    def referrers(self, inverse: Inverse, row: RowAddress) -> Ids:
        tables, what, row_id = self._tables, f"querying {inverse.table}", row.row_id
        with self._rank_state.call(what, lambda: None, lambda _: row_id):
            tables.check_inverted([column for column, _ in inverse.keys])
            owned = tables.of(inverse.table).ownership.owned
            ours = merged(owned[tables.take(c, None, [i])[0] == row_id] for c, i in inverse.keys)
            ids = np.sort(joined(self._channel, [ours])[0])
        return tables.whole.rows(inverse.table).positions_of(ids)

    def load(self, column: Column, check: Callable[[], Slots]) -> None:
        """`check` gives the slots of the whole table."""
        tables = self._tables

        def checked() -> tuple[Slots, int]:
            slots, digest = check(), tables.name(column)
            transfer.check_keys(tables.whole, column, slots)
            for slot, kind in zip(slots, column.slots, strict=True):
                digest = digest_of([unbroadcast(slot).astype(stored_as(kind).dtype)], digest)
            owned = tables.of(column.table).ownership.owned
            where = np.unravel_index(owned, slots[0].shape) if len(owned) else None
            return [x.reshape(-1)[:0] if where is None else x[where] for x in slots], digest

        with self._rank_state.call(f"loading {column}", checked, lambda x: x[1]) as (slots, _):
            tables.state(column).is_complete = True
            self._put(column, None, slots)

    def load_part(self, column: Column, check: Callable[[], tuple[Ids, Slots]]) -> None:
        tables, name = self._tables, self._tables.name(column)
        with self._rank_state.call(f"loading a part of {column}", check, lambda _: name) as (
            ids,
            slots,
        ):
            dtypes = [stored_as(kind).dtype for kind in column.slots]
            typed = [slot.astype(dtype) for slot, dtype in zip(slots, dtypes, strict=True)]
            self._put(column, *self._sent_to_owners(column.name, column.table, ids, typed))
            tables.recount(column)

    def _sent_to_owners(self, name: str, table: Table, ids: Ids, slots: Slots) -> tuple[Ids, Slots]:
        """In lockstep, take values to their rows' owners. Two for one row must be the same."""
        exchange = AllToAll(self._channel, self._tables.of(table).ownership.owners(ids))
        ids, *slots = exchange.send(ids.astype(np.int32), *slots)
        self._channel.together(lambda: transfer.check_repeats(name, ids, slots))
        return ids, slots

    def _put(self, column: Column, ids: Ids | None, slots: Slots) -> None:
        tables, rank_state = self._tables, self._rank_state
        state, local = tables.state(column), tables.of(column.table)
        if state.key_slots:  # their rows may not be held
            self._resolve_targets(column, slots)
            rank_state.builder.make_owned_only([local], tables.fields())
            tables.keys_changed(column)
        tables.put(column, ids, slots)
        state.fresh = set()
        rank_state.note_load(local.table)

    def _resolve_targets(self, column: Column, slots: Slots) -> None:
        """Resolve on all ranks which table each key leads to. Checking a key does that, but not
        every rank has had one to check."""
        keys = self._tables.state(column).key_slots
        in_use = self._channel.any([slots[slot].max(initial=-1) >= 0 for slot in keys])
        for slot, is_used in zip(keys, in_use, strict=True):
            if is_used and isinstance(table := column.slots[slot], Table):
                self._tables.whole.rows(table)

    def load_global(self, register: Register, check: Callable[[], Words]) -> None:
        with self._rank_state.call(f"loading {register}", lambda: [check()], digest_of) as given:
            transfer.set_global(self._tables.storage, register, given[0])

    def copy(self, source: Column, target: Column) -> None:
        self._move("copy", source, target)

    def swap(self, a: Column, b: Column) -> None:
        self._rank_state.context.check_not_lent(a, b)
        self._move("swap", a, b)

    def _move(self, verb: str, a: Column, b: Column) -> None:
        """Do a "swap", or a "copy" of `a` to `b`. It sends no message, since the ghosts' values go
        along."""
        tables = self._tables
        first, second = tables.state(a), tables.state(b)
        self._rank_state.record(zlib.crc32(f"{verb} {first.serial} {second.serial}".encode()))
        if tables.of(a.table).held is not None:
            storage = tables.storage
            move = transfer.swap if verb == "swap" else transfer.copy
            move(storage, storage.column(a), storage.column(b))
        moves = [(b, second, first.contents())] + [(a, first, second.contents())] * (verb == "swap")
        for column, state, contents in moves:
            if state.key_slots:
                tables.keys_changed(column)
            state.owned_values, state.fresh, state.is_complete, state.has_old_keys = contents
