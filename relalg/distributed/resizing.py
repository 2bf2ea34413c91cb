"""Appends and deletes rows on a store that ranks share. All ranks give the same arguments.

The table is shelved, so that its fields are plain arrays and the keys that lead to it are ids.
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
    team: RankState,
    rows: TableData,
    count: int,
    given: Callable[[], Mapping[Column, Any]],
) -> Ids:
    """Give the new rows' ids."""
    holdings, holding = team.holdings, team.holdings.of(rows.table)

    def check() -> _Rows:
        number, _, data = batches.checked_rows(team.context, rows, count, given())
        for column, slots in data.items():
            transfer.check_new_keys(team.outline, column, slots, rows.count + number)
            pairs = zip(slots, column.slots, strict=True)
            slots[:] = [values.astype(stored_as(kind).dtype) for values, kind in pairs]
        return number, data

    def digest(new: _Rows) -> int:
        names = new[0], [(column.name, holdings.name(column)) for column in new[1]]
        every = [values for slots in new[1].values() for values in slots]
        return digest_of(every, zlib.crc32(ascii(names).encode()))

    with team.call(f"appending to {rows.table}", check, digest) as (count, data):
        ids = np.arange(rows.count, rows.count + count, dtype=np.int64)
        if not count:
            return ids
        for column in data:
            holdings.state(column)
        fields = holdings.fields()
        is_ours = _ranks(team, holding, count, data) == team.channel.rank
        team.builder.shelve([holding], fields)
        ours, share = [column for column in fields if column.table is rows.table], holding.share
        for column in ours:
            state = holdings.state(column)
            if column in data or state.shelf is not None:
                blanks = (NO_ROW * isinstance(kind, Table) for kind in column.slots)
                state.shelf = [
                    np.concatenate([old, np.broadcast_to(np.asarray(x, old.dtype), count)[is_ours]])
                    for old, x in zip(holdings.take(column), data.get(column, blanks), strict=True)
                ]
            state.is_complete &= column in data or not state.required  # an outside field
        next_stable_id = rows.next_stable_id + count
        added = np.arange(rows.next_stable_id, next_stable_id)
        stable_ids = None if rows.stable_ids is None else np.concatenate([rows.stable_ids, added])
        rows.relabel(None, stable_ids, next_stable_id, count=rows.count + count)
        share.take(np.concatenate([share.owned, ids[is_ours].astype(np.int32)]))
        _changed(team, holding, ours)
    return ids


def _ranks(team: RankState, holding: LocalTable, count: int, data: dict[Column, Slots]) -> Ids:
    """A mesh's new row goes with the first older row that it holds. Others even out the ranks."""
    channel = team.channel
    loads = channel.counts(len(holding.share.owned))
    room = np.maximum(-(-(loads.sum() + count) // channel.size) - loads, 0)
    ranks = np.searchsorted(np.cumsum(room), np.arange(count), side="right")
    for column, slots in reversed(data.items()) if holding.share.basis is Basis.LINKED else ():
        for slot in reversed(team.holdings.state(column).key_slots):
            target = team.holdings.target(column, slot)
            if target is not None and not target.table.is_grid:
                is_older = (slots[slot] >= 0) & (slots[slot] < target.share.whole.count)
                ranks[is_older] = target.share.owners(slots[slot][is_older])
    return ranks


def delete(team: RankState, rows: TableData, chosen: Callable[[], Ids]) -> None:
    holdings, holding = team.holdings, team.holdings.of(rows.table)

    def check() -> Ids:
        batches.check_resizable(team.context, rows)
        return chosen()

    with team.call(f"deleting from {rows.table}", check, lambda ids: digest_of([ids])) as gone:
        if not len(gone):
            return
        fields, order = holdings.fields(), list(holdings.tables)
        keys = [
            (column, slot)
            for column in sorted(fields, key=lambda column: order.index(column.table))
            for slot in holdings.state(column).key_slots
            if holdings.target(column, slot) is holding
        ]
        _check_unheld(team, holding, gone, keys)
        team.builder.shelve([holding], fields)

        def closed_up(ids: Ids) -> Ids:
            return (ids - np.searchsorted(gone, ids)).astype(np.int32)

        stays, ours = (
            find(gone, holding.share.owned) < 0,
            [c for c in fields if c.table is rows.table],
        )
        # A copy shares its source's shelf, so none is changed in place.
        for column in ours:
            if (shelf := (state := holdings.state(column)).shelf) is not None:
                state.shelf = [values[stays] for values in shelf]
        for column, slot in keys:
            if (shelf := (state := holdings.state(column)).shelf) is not None:
                state.shelf = [closed_up(x) if i == slot else x for i, x in enumerate(shelf)]
        stable_ids = np.delete(rows.pin_stable_ids(), gone)
        rows.relabel(None, stable_ids, rows.next_stable_id, count=len(stable_ids))
        holding.share.take(closed_up(holding.share.owned[stays]))
        _changed(team, holding, list(dict.fromkeys([*ours, *(column for column, _ in keys)])))


def _check_unheld(
    team: RankState, holding: LocalTable, gone: Ids, keys: Sequence[tuple[Column, int]]
) -> None:
    """Every rank names the row that one process would."""
    found = []
    for number, (column, slot) in enumerate(keys):
        (targets,), referrer = (
            team.holdings.take(column, None, [slot]),
            team.holdings.of(column.table),
        )
        leads = find(gone, targets) >= 0
        if referrer is holding:
            leads &= find(gone, referrer.share.owned) < 0
        if leads.any():
            found = [(number, int(referrer.share.owned[leads][0]), int(targets[leads][0]))]
            break
    if faults := [fault for theirs in team.channel.comm.allgather(found) for fault in theirs]:
        number, row, target = min(faults)
        raise on_all_ranks(batches.undeletable(holding.table, target, keys[number][0].name, row))


def _changed(team: RankState, holding: LocalTable, columns: Sequence[Column]) -> None:
    holdings = team.holdings
    for column in columns:
        if holdings.state(column).key_slots:
            holdings.keys_changed(column)
            holdings.recount(column)
    team.note_load(holding.table)
    holdings.invalidate()
