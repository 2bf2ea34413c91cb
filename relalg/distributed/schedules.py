"""What one launch's rows need of other ranks, kept until an owner, a key or a window changes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from relalg.distributed.ghosts import Ghosts, find_ghosts
from relalg.distributed.halo_exchange import HaloExchange, Parcel
from relalg.distributed.halo_pattern import Routes
from relalg.distributed.held_rows import LocalTable
from relalg.distributed.ids import NONE, Ids, merged
from relalg.distributed.inspector import CellWindow
from relalg.distributed.local_tables import LocalTables
from relalg.distributed.localising import Localiser
from relalg.distributed.needs import HaloNeeds
from relalg.distributed.shortcuts import rim
from relalg.runtime.host import Handle
from relalg.runtime.launch import Plan
from relalg.runtime.specialise import specialise
from relalg.staging.analysis.stencils import Follow
from relalg.staging.ir.types import NO_ROW, Column, Table
from relalg.staging.stage import Staged

Part = Literal["all", "inside", "border"]
_MOST_GIVEN = 64  # rows that have been arguments, and whose ghosts are kept
_AHEAD = 8  # the inside has one row in so many, or so many for each on the border


class Schedule:
    def __init__(
        self,
        holdings: LocalTables,
        needs: HaloNeeds,
        ids: NDArray[np.int64] | None,
        windows: dict[Table, CellWindow],
    ) -> None:
        self._holdings, self._needs, self._ids, self._windows = holdings, needs, ids, windows
        self._holding = holdings.of(needs.own.table)
        spots = [spot for root in needs.roots for spot in root.every()]
        steps = (step for spot in spots for step in spot.steps if isinstance(step, Follow))
        self._keys = list({step.column: None for step in steps} | needs.inverted)
        self._tables = list({holdings.of(spot.table): None for spot in spots})
        self._given = dict.fromkeys(needs.given, NONE)
        self._premises: Hashable = None
        self._versions: dict[LocalTable, int] = {}
        self.ghosts = Ghosts()
        self.inbound: list[Parcel] = []
        self.homebound: list[Parcel] = []
        self._far_keys: list[Column] = []  # those that it uses on ghosts
        self._mails: dict[tuple[Parcel, ...], HaloExchange] = {}
        self._plans: dict[tuple[Localiser, Part], tuple[Plan, Ids | None, list[int]]] = {}
        self._split: dict[Part, Ids] = {}
        self.is_bound = False

    def _premises_now(self) -> Hashable:
        return (
            *(holding.share.version for holding in self._tables),
            *(self._holdings.state(column).version for column in self._keys),
            *(window.version for window in self._windows.values()),
        )

    def admit(self, numbers: Sequence[Any]) -> bool:
        """Take note of the rows among a launch's arguments, and say whether any is new."""
        is_new = False
        for i, known in self._given.items():
            if numbers[i] != NO_ROW and numbers[i] not in known:
                kept = known if len(known) < _MOST_GIVEN else NONE
                self._given[i], is_new = merged([kept, np.array([numbers[i]])]), True
                self._premises = None
        return is_new

    @property
    def is_ready(self) -> bool:
        """It is the same on all ranks."""
        if not self.is_bound or self._premises != self._premises_now():
            return False
        return not any(self._holdings.state(column).has_old_keys for column in self._far_keys)

    def rows(self) -> Ids:
        """This rank's."""
        share = self._holding.share
        return (
            share.owned if self._ids is None else self._ids[share.owns(self._ids)].astype(np.int32)
        )

    def walk(self, routes: Routes) -> None:
        """Find the ghosts and their routes, unless they still hold. It is collective."""
        if self._premises == self._premises_now():
            return
        holdings, needs = self._holdings, self._needs
        starts = {needs.own: self.rows()} | {needs.given[i]: x for i, x in self._given.items()}
        starts |= {needs.windows[grid]: window.ids() for grid, window in self._windows.items()}
        self.unbind()
        for root in needs.roots[1:] or needs.roots:  # with other roots, all rows are the border
            starts[root] = rim(holdings, root, starts[root])
        self.ghosts = ghosts = find_ghosts(holdings, needs, starts)
        self.inbound, self.homebound, self._far_keys = [], [], list(needs.inverted)
        for column, ids in ghosts.read.items():
            slots = tuple(i for i, kind in enumerate(column.slots) if not isinstance(kind, Table))
            if route := routes.to(holdings.of(column.table), ids):
                self._far_keys += [column] if len(slots) < len(column.slots) else []
                self.inbound += [Parcel(column, slots, route)] if slots else []
        for column, ids in ghosts.reduced.items():
            reduction, reduced = needs.reductions[column]
            if route := routes.to(holdings.of(column.table), ids):
                self.homebound.append(Parcel(column, tuple(reduced), route, reduction))
        self._premises = self._premises_now()
        self._versions = {holding: holding.share.version for holding in self._tables}

    def settle(self) -> None:
        """After the tables are built. It is collective."""
        for column in self._far_keys:
            if self._holdings.state(column).has_old_keys:
                self._holdings.refresh_keys(column)

    def wants(self, holding: LocalTable) -> Ids:
        is_current = self._versions.get(holding) == holding.share.version
        return self.ghosts.held.get(holding.table, NONE) if is_current else NONE

    def unbind(self) -> None:
        self._plans, self._mails, self._split, self.is_bound = {}, {}, {}, False

    def describe(self) -> list[str]:
        channel, count = self._holdings.channel, len(self.ghosts.border)
        ghosts = [
            f"{column}: {len(route.ghosts):,} rows {way} ranks {list(route.borrowed)}"
            for way, parcels in (("from", self.inbound), ("to", self.homebound))
            for column, _, route, _ in parcels
        ]
        return [
            f"  {'rank':14}{channel.rank} of {channel.size}, with {count:,} rows on its border",
            *(f"  {'' if i else 'ghosts':14}{line}" for i, line in enumerate(ghosts or ["none"])),
        ]

    def mail(self, parcels: Sequence[Parcel]) -> HaloExchange:
        key = tuple(parcels)
        if key not in self._mails:
            self._mails[key] = HaloExchange(self._holdings, parcels)
        return self._mails[key]

    @property
    def overlaps(self) -> bool:
        """Whether it pays to run the inside apart from the border. Ranks may differ in this."""
        count = len(self._holding.share.owned) if self._ids is None else len(self.rows())
        fewest = self._holdings.storage.tuning.overlap_rows
        return len(self.ghosts.border) > 0 and count - len(self.ghosts.border) >= fewest

    def local_ids(self) -> Ids | None:
        """None for the whole local table."""
        ids, count = self.rows(), self._holdings.storage.rows(self._holding.table).count
        return None if len(ids) == count else np.sort(self._holding.local(ids))

    def _halves(self, staged: Staged) -> dict[Part, Ids]:
        """Each block goes whole into one half, or its vectors would be run twice. Where a scatter
        is gathered by a key, those are the blocks of the key's target."""
        holdings, ids = self._holdings, self.local_ids()
        task = specialise(holdings.local, staged, ids)
        rows = holdings.storage.rows(task.program.table)
        if task.program.table is staged.program.table:
            leaders = np.arange(rows.count, dtype=np.int32)
        else:
            leaders = holdings.storage.keys(*task.effects.own_inverses[0].keys[0])
        size = holdings.storage.tuning.border_unit
        blocks = rows.positions_of(leaders) // size
        is_border = np.zeros(rows.capacity // size + 1, bool)
        is_border[-1] = True  # for None
        is_border[blocks[self._holding.local(self.ghosts.border)]] = True
        ids = np.arange(len(blocks), dtype=np.int32) if ids is None else ids
        # Ranks meet after it, and two passes share a cache badly, so the inside is only as large
        # as hides a message. The rest goes with the border.
        inside = np.bincount(blocks[ids][~is_border[blocks[ids]]], minlength=len(is_border))
        enough = max(len(ids) // _AHEAD, _AHEAD * len(self.ghosts.border))
        is_border |= np.cumsum(inside) - inside >= enough
        return {"border": ids[is_border[blocks[ids]]], "inside": ids[~is_border[blocks[ids]]]}

    def run(self, code: Localiser, part: Part, numbers: Sequence[Any]) -> None:
        holdings, key = self._holdings, (code, part)
        bound = self._plans.get(key)
        if bound is None or not bound[0].renew(bound[1]):
            staged, further = code.fit(holdings)
            if part != "all" and not self._split:
                self._split = self._halves(staged)
            ids = self.local_ids() if part == "all" else self._split[part]
            bound = self._plans[key] = Plan(holdings.local, staged, ids), ids, further
        if self._given:
            numbers = [self._row(i, x) if i in self._given else x for i, x in enumerate(numbers)]
        bound[0].run(*numbers, *bound[2])

    def _row(self, parameter: int, row_id: int) -> Handle | int:
        if row_id == NO_ROW:
            return NO_ROW
        holdings, table = self._holdings, self._needs.given[parameter].table
        (local,) = holdings.of(table).local(np.array([row_id]))
        return Handle.of(holdings.local, holdings.storage.rows(table), int(local))
