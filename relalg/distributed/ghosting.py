"""Moves rows between ranks, and changes tables between their owned-only and ghosted forms.

`local_tables` describes the two forms. Everything here is collective, and `fields` is always the
result of `LocalTables.fields`.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from relalg.distributed.alltoall import AllToAll
from relalg.distributed.held_rows import LocalTable
from relalg.distributed.ids import Box, Ids, find, merged, projections
from relalg.distributed.local_tables import LocalTables
from relalg.staging.ir.types import Column, Table
from relalg.storage import layouts
from relalg.storage.tables import Style

_MOST_SLACK = 2  # a box is kept until it has this many times the cells that are needed


class GhostUser(Protocol):
    """A launch's schedule, which needs ghost rows and is bound to the local tables."""

    def ghosts_needed(self, local: LocalTable) -> Ids: ...
    def unbind(self) -> None: ...


class GhostBuilder:
    """Gives each local table the ghost rows that its `users` and its keys need."""

    def __init__(self, tables: LocalTables) -> None:
        self._tables, self._channel = tables, tables.channel
        self.users = weakref.WeakSet[GhostUser]()
        self._table_pins: dict[Table, Style] = {}
        self._field_pins: list[tuple[list[weakref.ref[Column]], Style]] = []
        self._targets = weakref.WeakKeyDictionary[Column, dict[int, tuple[object, Ids]]]()

    def _keys(self, fields: Sequence[Column]) -> list[tuple[LocalTable, Column, int, LocalTable]]:
        tables = self._tables
        return [
            (tables.of(column.table), column, slot, target)
            for column in fields
            for slot in tables.state(column).key_slots
            if (target := tables.target(column, slot))
        ]

    def make_owned_only(self, chosen: Iterable[LocalTable], fields: Sequence[Column]) -> None:
        """Drop the ghosts of these tables. Stored keys are positions, so the tables that refer to
        these lose theirs too."""
        tables, keys = self._tables, self._keys(fields)
        going = {local for local in chosen if local.held is not None}
        while more := {a for a, _, _, b in keys if b in going and a.held is not None} - going:
            going |= more
        if not going:
            return
        for user in list(self.users):
            user.unbind()
        for column in fields:
            local, state = tables.of(column.table), tables.state(column)
            columns = tables.storage.rows(column.table).columns
            if local in going:
                state.fresh = set()
                if column in columns:
                    state.owned_values = tables.take(column)
                    del columns[column]
        for local in going:
            local.held = None
            tables.storage.remake(local.table, (0,) * len(local.ownership.whole.shape))
        tables.invalidate()

    def move(self, local: LocalTable, ranks: Ids, fields: Sequence[Column]) -> None:
        """Send each owned row to a rank."""
        tables, ownership = self._tables, local.ownership
        if not self._channel.any([bool((ranks != self._channel.rank).any())])[0]:
            return
        self.make_owned_only([local], fields)
        stays = ranks == self._channel.rank
        exchange = AllToAll(self._channel, ranks[~stays])
        ids = np.concatenate([ownership.owned[stays], *exchange.send(ownership.owned[~stays])])
        order = np.argsort(ids, kind="stable")
        ours = [column for column in fields if column.table is local.table]
        in_use = self._channel.any(
            [tables.state(column).owned_values is not None for column in ours]
        )
        for column in itertools.compress(ours, in_use):
            owned_values = tables.state(column).owned_values = tables.take(column)
            for slot, new in enumerate(exchange.send(*(old[~stays] for old in owned_values))):
                owned_values[slot] = np.concatenate([owned_values[slot][stays], new])[order]
        ownership.take(ids[order])
        tables.invalidate()

    def arrange(self, fields: Sequence[Column]) -> None:
        """Rebuild with its ghosts each table that is owned-only, or lacks a ghost on some rank."""
        tables, keys = self._tables, self._keys(fields)
        users, every = list(self.users), list(tables.by_table.values())
        wanted = {local: [user.ghosts_needed(local) for user in users] for local in every}
        for referrer, column, slot, target in keys:
            wanted[target].append(self._far_targets(referrer, column, slot, target))
        referrers = {referrer for referrer, *_ in keys}
        ghosts = {local: merged(parts) for local, parts in wanted.items()}
        # A query goes by local ids, which ascend with the true ones only if no box passes an end.
        plans = {h: self._planned(h, ghosts[h], may_wrap=h not in referrers) for h in every}
        changes = self._channel.any([plans[local] is not local.held for local in every])
        self.make_owned_only(
            (h for h, changes in zip(every, changes, strict=True) if changes), fields
        )
        self._build({h: plan for h, plan in plans.items() if h.held is None}, fields)

    def _far_targets(
        self, referrer: LocalTable, column: Column, slot: int, target: LocalTable
    ) -> Ids:
        """The rows of other ranks to which the owned rows' keys lead."""
        known = self._targets.setdefault(column, {})
        premise = (
            self._tables.state(column).version,
            referrer.ownership.version,
            target.ownership.version,
        )
        if slot not in known or known[slot][0] != premise:
            (keys,) = self._tables.take(column, None, [slot])
            known[slot] = premise, merged([target.ownership.others(keys[keys >= 0])])
        return known[slot][1]

    def _planned(self, local: LocalTable, ghosts: Ids, *, may_wrap: bool) -> Ids | Box:
        """The rows or the box that a table should hold: what it holds now, if that will do."""
        ownership, held = local.ownership, local.held
        if not local.table.is_grid:
            if isinstance(held, np.ndarray) and (find(held, ghosts) >= 0).all():
                return held
            return merged([ownership.owned, ghosts]) if len(ghosts) else ownership.owned
        occupied = [
            a | b
            for a, b in zip(
                ownership.projections, projections(ghosts, ownership.whole.shape), strict=True
            )
        ]
        box = Box.around(occupied, [wraps and may_wrap for wraps in local.table.periodic])
        fits = isinstance(held, Box) and held.covers(occupied) and (may_wrap or not held.wraps)
        return (
            held
            if isinstance(held, Box) and fits and held.count <= _MOST_SLACK * box.count
            else box
        )

    def _build(self, plans: dict[LocalTable, Ids | Box], fields: Sequence[Column]) -> None:
        tables = self._tables
        for local, held in plans.items():
            shape = held.shape if isinstance(held, Box) else (len(held),)
            rows, local.held = tables.storage.remake(local.table, shape), held
            if local.table in self._table_pins:
                tables.storage.pins[rows] = self._table_pins[local.table]
            tables.invalidate()
        built = [column for column in fields if tables.of(column.table) in plans]
        for column in built:
            state = tables.state(column)
            owned_values, state.owned_values = state.owned_values, None
            if owned_values is not None:
                tables.put(column, None, owned_values)
        for column in built:
            state = tables.state(column)
            if state.key_slots:
                tables.refresh_keys(column)
                tables.note_completeness(column)
                if state.version > 2:
                    tables.storage.column(column).expect_changes()
        rebuilt = {local.table for local in plans}
        for references, style in self._field_pins:
            group = [x for ref in references if (x := ref()) and x.table in rebuilt]
            if group:
                layouts.pin(tables.storage, list(map(tables.storage.column, group)), style)

    def pin(self, group: Sequence[Column], style: Style, table: Table | None) -> None:
        """Keep a layout for a group of fields, and with `table` for all its others."""
        self._field_pins.append((list(map(weakref.ref, group)), style))
        if table is not None:
            self._table_pins[table] = style
