"""The host's reads, loads, swaps and copies, on a store that ranks share."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.distributed.alltoall import Errand, joined
from relalg.distributed.digests import digest_of, unbroadcast
from relalg.distributed.ids import Ids, merged
from relalg.distributed.local_tables import Slots
from relalg.distributed.rank_state import RankState
from relalg.runtime.executor import RowAddress
from relalg.staging.ir.types import Column, Inverse, Register, Table, stored_as
from relalg.storage import transfer
from relalg.typed import arrays


class HostAccess:
    """The part of `DistributedExecutor` that reads and changes fields."""

    def __init__(self, team: RankState) -> None:
        self._team, self._holdings, self._channel = team, team.holdings, team.channel

    def read(self, column: Column) -> NDArray[Any]:
        """All rows, on every rank."""
        holdings, shape = self._holdings, self._holdings.outline.rows(column.table).shape

        def room() -> NDArray[Any]:
            return np.zeros(shape, arrays.dtype_of(column.kind))

        with self._team.call(f"reading {column}", room, lambda _: holdings.name(column)) as result:
            owned = holdings.of(column.table).share.owned
            ids, *slots = joined(self._channel, [owned, *holdings.take(column)])
            flat, ids = result.reshape(len(ids), *result.shape[len(shape) :]), ids.astype(np.intp)
            for view, values in zip(arrays.slot_views(column.kind, flat, 1), slots, strict=True):
                view[ids] = values
        return result

    def read_owned(self, column: Column, ids: Ids) -> Slots:
        return self._holdings.take(column, ids)

    def read_row(self, column: Column, row: RowAddress) -> list[Any]:
        rows = self._holdings.outline.rows
        slots = self._team.read_slots(column, np.array([row.row_id]))
        return [
            rows(kind).positions_of(x)[0] if isinstance(kind, Table) and x >= 0 else x[0]
            for kind, x in zip(column.slots, slots, strict=True)
        ]

    def read_part(self, column: Column, check: Callable[[], Ids]) -> Slots:
        what, name = f"reading a part of {column}", self._holdings.name(column)
        with self._team.call(what, check, lambda _: name) as ids:
            return self._holdings.fetch(column, ids)

    def referrers(self, inverse: Inverse, row: RowAddress) -> Ids:
        holdings, what, row_id = self._holdings, f"querying {inverse.table}", row.row_id
        with self._team.call(what, lambda: None, lambda _: row_id):
            holdings.check_inverted([column for column, _ in inverse.keys])
            owned = holdings.of(inverse.table).share.owned
            ours = merged(owned[holdings.take(c, None, [i])[0] == row_id] for c, i in inverse.keys)
            ids = np.sort(joined(self._channel, [ours])[0])
        return holdings.outline.rows(inverse.table).positions_of(ids)

    def load(self, column: Column, check: Callable[[], Slots]) -> None:
        """`check` gives the slots of the whole table."""
        holdings = self._holdings

        def checked() -> tuple[Slots, int]:
            slots, digest = check(), holdings.name(column)
            transfer.check_keys(holdings.outline, column, slots)
            for slot, kind in zip(slots, column.slots, strict=True):
                digest = digest_of([unbroadcast(slot).astype(stored_as(kind).dtype)], digest)
            owned = holdings.of(column.table).share.owned
            where = np.unravel_index(owned, slots[0].shape) if len(owned) else None
            return [x.reshape(-1)[:0] if where is None else x[where] for x in slots], digest

        with self._team.call(f"loading {column}", checked, lambda x: x[1]) as (slots, _):
            holdings.state(column).is_complete = True
            self._put(column, None, slots)

    def load_part(self, column: Column, check: Callable[[], tuple[Ids, Slots]]) -> None:
        holdings, name = self._holdings, self._holdings.name(column)
        with self._team.call(f"loading a part of {column}", check, lambda _: name) as (ids, slots):
            dtypes = [stored_as(kind).dtype for kind in column.slots]
            typed = [slot.astype(dtype) for slot, dtype in zip(slots, dtypes, strict=True)]
            self._put(column, *self._sent_home(column.name, column.table, ids, typed))
            holdings.recount(column)

    def _sent_home(self, name: str, table: Table, ids: Ids, slots: Slots) -> tuple[Ids, Slots]:
        """In lockstep, take values to their rows' owners. Two for one row must be the same."""
        errand = Errand(self._channel, self._holdings.of(table).share.owners(ids))
        ids, *slots = errand.there(ids.astype(np.int32), *slots)
        self._channel.together(lambda: transfer.check_repeats(name, ids, slots))
        return ids, slots

    def _put(self, column: Column, ids: Ids | None, slots: Slots) -> None:
        holdings, team = self._holdings, self._team
        state, holding = holdings.state(column), holdings.of(column.table)
        if state.key_slots:  # their rows may not be held
            self._resolve_targets(column, slots)
            team.builder.shelve([holding], holdings.fields())
            holdings.keys_changed(column)
        holdings.put(column, ids, slots)
        state.fresh = set()
        team.note_load(holding.table)

    def _resolve_targets(self, column: Column, slots: Slots) -> None:
        """Checking a key settles which table it leads to, but not every rank has checked one."""
        keys = self._holdings.state(column).key_slots
        in_use = self._channel.any([slots[slot].max(initial=-1) >= 0 for slot in keys])
        for slot, is_used in zip(keys, in_use, strict=True):
            if is_used and isinstance(table := column.slots[slot], Table):
                self._holdings.outline.rows(table)

    def load_global(self, register: Register, check: Callable[[], Slots]) -> None:
        def checked() -> Slots:
            pairs = zip(check(), register.slots, strict=True)
            return [np.array([value], kind.dtype) for value, kind in pairs]

        with self._team.call(f"loading {register}", checked, digest_of) as slots:
            transfer.set_global(self._holdings.storage, register, slots)

    def copy(self, source: Column, target: Column) -> None:
        self._move("copy", source, target)

    def swap(self, a: Column, b: Column) -> None:
        self._team.context.check_not_lent(a, b)
        self._move("swap", a, b)

    def _move(self, verb: str, a: Column, b: Column) -> None:
        """A "swap", or a "copy" of `a` to `b`. It takes no message, since ghosts go along."""
        holdings = self._holdings
        first, second = holdings.state(a), holdings.state(b)
        self._team.record(zlib.crc32(f"{verb} {first.serial} {second.serial}".encode()))
        if holdings.of(a.table).held is not None:
            storage = holdings.storage
            move = transfer.swap if verb == "swap" else transfer.copy
            move(storage, storage.column(a), storage.column(b))
        moves = [(b, second, first.contents())] + [(a, first, second.contents())] * (verb == "swap")
        for column, state, contents in moves:
            if state.key_slots:
                holdings.keys_changed(column)
            state.shelf, state.fresh, state.is_complete, state.has_old_keys = contents
