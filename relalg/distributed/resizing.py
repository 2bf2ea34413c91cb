"""Appends and deletes rows on a store that ranks share. All ranks give the same arguments.

The table is first made owned-only, so that its fields are plain arrays and the keys that lead to it
are ids.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from relalg.distributed.channel import on_all_ranks
from relalg.distributed.digests import digest_of
from relalg.distributed.held_rows import LocalTable
from relalg.distributed.ids import Ids, find
from relalg.distributed.local_tables import Slots
from relalg.distributed.ownership import Basis
from relalg.distributed.rank_state import RankState
from relalg.edits import batches
from relalg.staging.ir.types import NO_ROW, Column, Table, stored_as
from relalg.storage import transfer
from relalg.storage.tables import TableData

_Rows = tuple[int, dict[Column, Slots]]
"""How many, and their data."""


def append(
    rank_state: RankState,
    rows: TableData,
    count: int,
    given: Callable[[], Mapping[Column, Any]],
) -> Ids:
    """Give the new rows' ids."""
    tables, local = rank_state.tables, rank_state.tables.of(rows.table)

    def check() -> _Rows:
        number, _, data = batches.checked_rows(rank_state.context, rows, count, given())
        for column, slots in data.items():
            transfer.check_new_keys(rank_state.whole, column, slots, rows.count + number)
            pairs = zip(slots, column.slots, strict=True)
            slots[:] = [values.astype(stored_as(kind).dtype) for values, kind in pairs]
        return number, data

    def digest(new: _Rows) -> int:
        names = new[0], [(column.name, tables.name(column)) for column in new[1]]
        every = [values for slots in new[1].values() for values in slots]
        return digest_of(every, zlib.crc32(ascii(names).encode()))

    with rank_state.call(f"appending to {rows.table}", check, digest) as (count, data):
        ids = np.arange(rows.count, rows.count + count, dtype=np.int64)
        if not count:
            return ids
        for column in data:
            tables.state(column)
        fields = tables.fields()
        is_ours = _ranks(rank_state, local, count, data) == rank_state.channel.rank
        rank_state.builder.make_owned_only([local], fields)
        ours, ownership = (
            [column for column in fields if column.table is rows.table],
            local.ownership,
        )
        for column in ours:
            state = tables.state(column)
            if column in data or state.owned_values is not None:
                blanks = (NO_ROW * isinstance(kind, Table) for kind in column.slots)
                state.owned_values = [
                    np.concatenate([old, np.broadcast_to(np.asarray(x, old.dtype), count)[is_ours]])
                    for old, x in zip(tables.take(column), data.get(column, blanks), strict=True)
                ]
            state.is_complete &= column in data or not state.required  # an outside field
        next_stable_id = rows.next_stable_id + count
        added = np.arange(rows.next_stable_id, next_stable_id)
        stable_ids = None if rows.stable_ids is None else np.concatenate([rows.stable_ids, added])
        rows.relabel(None, stable_ids, next_stable_id, count=rows.count + count)
        ownership.take(np.concatenate([ownership.owned, ids[is_ours].astype(np.int32)]))
        _changed(rank_state, local, ours)
    return ids


def _ranks(rank_state: RankState, local: LocalTable, count: int, data: dict[Column, Slots]) -> Ids:
    """The rank of each new row. In a mesh it is that of the first older row that it refers to.
    Other rows even out the ranks."""
    channel = rank_state.channel
    loads = channel.counts(len(local.ownership.owned))
    room = np.maximum(-(-(loads.sum() + count) // channel.size) - loads, 0)
    ranks = np.searchsorted(np.cumsum(room), np.arange(count), side="right")
    for column, slots in reversed(data.items()) if local.ownership.basis is Basis.LINKED else ():
        for slot in reversed(rank_state.tables.state(column).key_slots):
            target = rank_state.tables.target(column, slot)
            if target is not None and not target.table.is_grid:
                is_older = (slots[slot] >= 0) & (slots[slot] < target.ownership.whole.count)
                ranks[is_older] = target.ownership.owners(slots[slot][is_older])
    return ranks


def delete(rank_state: RankState, rows: TableData, chosen: Callable[[], Ids]) -> None:
    tables, local = rank_state.tables, rank_state.tables.of(rows.table)

    def check() -> Ids:
        batches.check_resizable(rank_state.context, rows)
        return chosen()

    with rank_state.call(
        f"deleting from {rows.table}", check, lambda ids: digest_of([ids])
    ) as gone:
        if not len(gone):
            return
        fields, order = tables.fields(), list(tables.by_table)
        keys = [
            (column, slot)
            for column in sorted(fields, key=lambda column: order.index(column.table))
            for slot in tables.state(column).key_slots
            if tables.target(column, slot) is local
        ]
        _check_no_referrers(rank_state, local, gone, keys)
        rank_state.builder.make_owned_only([local], fields)

        def closed_up(ids: Ids) -> Ids:
            return (ids - np.searchsorted(gone, ids)).astype(np.int32)

        stays, ours = (
            find(gone, local.ownership.owned) < 0,
            [c for c in fields if c.table is rows.table],
        )
        # A copy shares its source's arrays, so none is changed in place.
        for column in ours:
            if (owned_values := (state := tables.state(column)).owned_values) is not None:
                state.owned_values = [values[stays] for values in owned_values]
        for column, slot in keys:
            if (owned_values := (state := tables.state(column)).owned_values) is not None:
                state.owned_values = [
                    closed_up(x) if i == slot else x for i, x in enumerate(owned_values)
                ]
        stable_ids = np.delete(rows.pin_stable_ids(), gone)
        rows.relabel(None, stable_ids, rows.next_stable_id, count=len(stable_ids))
        local.ownership.take(closed_up(local.ownership.owned[stays]))
        _changed(rank_state, local, list(dict.fromkeys([*ours, *(column for column, _ in keys)])))


def _check_no_referrers(
    rank_state: RankState, local: LocalTable, gone: Ids, keys: Sequence[tuple[Column, int]]
) -> None:
    """Raise if a row that stays refers to one that goes. Every rank names the row that one process
    would."""
    found = []
    for number, (column, slot) in enumerate(keys):
        (targets,), referrer = (
            rank_state.tables.take(column, None, [slot]),
            rank_state.tables.of(column.table),
        )
        leads = find(gone, targets) >= 0
        if referrer is local:
            leads &= find(gone, referrer.ownership.owned) < 0
        if leads.any():
            found = [(number, int(referrer.ownership.owned[leads][0]), int(targets[leads][0]))]
            break
    if faults := [fault for theirs in rank_state.channel.comm.allgather(found) for fault in theirs]:
        number, row, target = min(faults)
        raise on_all_ranks(batches.undeletable(local.table, target, keys[number][0].name, row))


def _changed(rank_state: RankState, local: LocalTable, columns: Sequence[Column]) -> None:
    tables = rank_state.tables
    for column in columns:
        if tables.state(column).key_slots:
            tables.keys_changed(column)
            tables.recount(column)
    rank_state.note_load(local.table)
    tables.invalidate()
