"""Shelves tables, moves their rows between ranks, and builds them with the ghosts that are wanted.

All of it is collective, and `fields` are those of `Holdings.fields`.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from relalg.distributed.alltoall import Errand
from relalg.distributed.held_rows import LocalTable
from relalg.distributed.ids import Box, Ids, find, merged, shadows
from relalg.distributed.local_tables import LocalTables
from relalg.staging.ir.types import Column, Table
from relalg.storage import layouts
from relalg.storage.tables import Style

_ROOMY = 2  # a box is kept until it has this many times the cells that are needed


class Tenant(Protocol):
    """A launch, which needs ghosts and is bound to the local tables."""

    def wants(self, holding: LocalTable) -> Ids: ...
    def unbind(self) -> None: ...


class Builder:
    def __init__(self, holdings: LocalTables) -> None:
        self._holdings, self._channel = holdings, holdings.channel
        self.tenants = weakref.WeakSet[Tenant]()
        self._table_pins: dict[Table, Style] = {}
        self._field_pins: list[tuple[list[weakref.ref[Column]], Style]] = []
        self._targets = weakref.WeakKeyDictionary[Column, dict[int, tuple[object, Ids]]]()

    def _keys(self, fields: Sequence[Column]) -> list[tuple[LocalTable, Column, int, LocalTable]]:
        holdings = self._holdings
        return [
            (holdings.of(column.table), column, slot, target)
            for column in fields
            for slot in holdings.state(column).key_slots
            if (target := holdings.target(column, slot))
        ]

    def shelve(self, chosen: Iterable[LocalTable], fields: Sequence[Column]) -> None:
        """Keys are positions, so the tables that lead to these go with them."""
        holdings, keys = self._holdings, self._keys(fields)
        going = {holding for holding in chosen if holding.held is not None}
        while more := {a for a, _, _, b in keys if b in going and a.held is not None} - going:
            going |= more
        if not going:
            return
        for tenant in list(self.tenants):
            tenant.unbind()
        for column in fields:
            holding, state = holdings.of(column.table), holdings.state(column)
            columns = holdings.storage.rows(column.table).columns
            if holding in going:
                state.fresh = set()
                if column in columns:
                    state.shelf = holdings.take(column)
                    del columns[column]
        for holding in going:
            holding.held = None
            holdings.storage.remake(holding.table, (0,) * len(holding.share.whole.shape))
        holdings.invalidate()

    def move(self, holding: LocalTable, ranks: Ids, fields: Sequence[Column]) -> None:
        """Send each owned row to a rank."""
        holdings, share = self._holdings, holding.share
        if not self._channel.any([bool((ranks != self._channel.rank).any())])[0]:
            return
        self.shelve([holding], fields)
        stays = ranks == self._channel.rank
        errand = Errand(self._channel, ranks[~stays])
        ids = np.concatenate([share.owned[stays], *errand.there(share.owned[~stays])])
        order = np.argsort(ids, kind="stable")
        ours = [column for column in fields if column.table is holding.table]
        in_use = self._channel.any([holdings.state(column).shelf is not None for column in ours])
        for column in itertools.compress(ours, in_use):
            shelf = holdings.state(column).shelf = holdings.take(column)
            for slot, new in enumerate(errand.there(*(old[~stays] for old in shelf))):
                shelf[slot] = np.concatenate([shelf[slot][stays], new])[order]
        share.take(ids[order])
        holdings.invalidate()

    def arrange(self, fields: Sequence[Column]) -> None:
        """Build every table that is shelved, or that lacks a ghost on some rank."""
        holdings, keys = self._holdings, self._keys(fields)
        tenants, tables = list(self.tenants), list(holdings.tables.values())
        wanted = {holding: [tenant.wants(holding) for tenant in tenants] for holding in tables}
        for referrer, column, slot, target in keys:
            wanted[target].append(self._far_targets(referrer, column, slot, target))
        referrers = {referrer for referrer, *_ in keys}
        ghosts = {holding: merged(parts) for holding, parts in wanted.items()}
        # A query goes by local ids, which ascend with the true ones only if no box passes an end.
        plans = {h: self._planned(h, ghosts[h], may_wrap=h not in referrers) for h in tables}
        changes = self._channel.any([plans[holding] is not holding.held for holding in tables])
        self.shelve((h for h, changes in zip(tables, changes, strict=True) if changes), fields)
        self._build({h: plan for h, plan in plans.items() if h.held is None}, fields)

    def _far_targets(
        self, referrer: LocalTable, column: Column, slot: int, target: LocalTable
    ) -> Ids:
        known = self._targets.setdefault(column, {})
        premise = self._holdings.state(column).version, referrer.share.version, target.share.version
        if slot not in known or known[slot][0] != premise:
            (keys,) = self._holdings.take(column, None, [slot])
            known[slot] = premise, merged([target.share.others(keys[keys >= 0])])
        return known[slot][1]

    def _planned(self, holding: LocalTable, ghosts: Ids, *, may_wrap: bool) -> Ids | Box:
        """What it holds now, if that will do."""
        share, held = holding.share, holding.held
        if not holding.table.is_grid:
            if isinstance(held, np.ndarray) and (find(held, ghosts) >= 0).all():
                return held
            return merged([share.owned, ghosts]) if len(ghosts) else share.owned
        cast = [
            a | b for a, b in zip(share.shadows, shadows(ghosts, share.whole.shape), strict=True)
        ]
        box = Box.around(cast, [wraps and may_wrap for wraps in holding.table.periodic])
        fits = isinstance(held, Box) and held.covers(cast) and (may_wrap or not held.wraps)
        return held if isinstance(held, Box) and fits and held.count <= _ROOMY * box.count else box

    def _build(self, plans: dict[LocalTable, Ids | Box], fields: Sequence[Column]) -> None:
        holdings = self._holdings
        for holding, held in plans.items():
            shape = held.shape if isinstance(held, Box) else (len(held),)
            rows, holding.held = holdings.storage.remake(holding.table, shape), held
            if holding.table in self._table_pins:
                holdings.storage.pins[rows] = self._table_pins[holding.table]
            holdings.invalidate()
        built = [column for column in fields if holdings.of(column.table) in plans]
        for column in built:
            state = holdings.state(column)
            shelf, state.shelf = state.shelf, None
            if shelf is not None:
                holdings.put(column, None, shelf)
        for column in built:
            state = holdings.state(column)
            if state.key_slots:
                holdings.refresh_keys(column)
                holdings.note_completeness(column)
                if state.version > 2:
                    holdings.storage.column(column).expect_changes()
        tables = {holding.table for holding in plans}
        for references, style in self._field_pins:
            group = [x for ref in references if (x := ref()) and x.table in tables]
            if group:
                layouts.pin(holdings.storage, list(map(holdings.storage.column, group)), style)

    def pin(self, group: Sequence[Column], style: Style, table: Table | None) -> None:
        """Keep a layout for a group of fields, and with `table` for all its others."""
        self._field_pins.append((list(map(weakref.ref, group)), style))
        if table is not None:
            self._table_pins[table] = style
