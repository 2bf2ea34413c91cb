"""A launch's communication schedule: its ghosts, halo exchanges and local plans. It is kept until
an owner, a key or a window changes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from relalg.distributed.ghosts import Ghosts, find_ghosts
from relalg.distributed.halo_exchange import FieldHalo, HaloExchange
from relalg.distributed.halo_pattern import HaloPatterns
from relalg.distributed.held_rows import LocalTable
from relalg.distributed.ids import NONE, Ids, merged
from relalg.distributed.inspector import CellWindow
from relalg.distributed.local_tables import LocalTables
from relalg.distributed.localising import Localiser
from relalg.distributed.needs import HaloNeeds
from relalg.distributed.searches import FoundRows
from relalg.distributed.shortcuts import near_boundary
from relalg.runtime.auxiliaries import AuxiliaryPlan
from relalg.runtime.executor import Runnable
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
    """The schedule of one program over some rows. `read_halos` are exchanged before the launch, and
    `reduced_halos` in reverse after it."""

    def __init__(
        self,
        tables: LocalTables,
        needs: HaloNeeds,
        ids: NDArray[np.int64] | None,
        windows: dict[Table, CellWindow],
        found: Sequence[FoundRows],
    ) -> None:
        self._found = found
        self._tables, self._needs, self._ids, self._windows = tables, needs, ids, windows
        self._local = tables.of(needs.own.table)
        ends = [end for root in needs.roots for end in root.every()]
        steps = (step for end in ends for step in end.steps if isinstance(step, Follow))
        self._keys = list({step.column: None for step in steps} | needs.inverted)
        self._reached = list({tables.of(end.table): None for end in ends})
        self._given = dict.fromkeys(needs.given, NONE)
        self._premises: Hashable = None
        self._versions: dict[LocalTable, int] = {}
        self.ghosts = Ghosts()
        self.read_halos: list[FieldHalo] = []
        self.reduced_halos: list[FieldHalo] = []
        self._far_keys: list[Column] = []  # those that it uses on ghosts
        self._exchanges: dict[tuple[FieldHalo, ...], HaloExchange] = {}
        self._plans: dict[tuple[Localiser, Part], tuple[Runnable, Ids | None, list[int]]] = {}
        self._split: dict[Part, Ids] = {}
        self.is_bound = False

    def _premises_now(self) -> Hashable:
        return (
            *(local.ownership.version for local in self._reached),
            *(self._tables.state(column).version for column in self._keys),
            *(window.version for window in self._windows.values()),
            *(rows.version for rows in self._found),
        )

    def note_arguments(self, numbers: Sequence[Any]) -> bool:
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
        """Whether the ghosts and the local tables are up to date. It is the same on all ranks."""
        if not self.is_bound or self._premises != self._premises_now():
            return False
        return not any(self._tables.state(column).has_old_keys for column in self._far_keys)

    def rows(self) -> Ids:
        """The launch's rows that this rank owns."""
        ownership = self._local.ownership
        return (
            ownership.owned
            if self._ids is None
            else self._ids[ownership.owns(self._ids)].astype(np.int32)
        )

    def find_halos(self, patterns: HaloPatterns) -> None:
        """Find the ghosts and their patterns, unless they still hold. It is collective."""
        if self._premises == self._premises_now():
            return
        tables, needs = self._tables, self._needs
        starts = {needs.own: self.rows()} | {needs.given[i]: x for i, x in self._given.items()}
        starts |= {needs.windows[grid]: window.ids() for grid, window in self._windows.items()}
        for table, root in needs.found.items():
            starts[root] = merged([rows.ids() for rows in self._found if rows.table is table])
        self.unbind()
        for root in needs.roots[1:] or needs.roots:  # with other roots, all rows are the border
            starts[root] = near_boundary(tables, root, starts[root])
        self.ghosts = ghosts = find_ghosts(tables, needs, starts)
        self.read_halos, self.reduced_halos, self._far_keys = [], [], list(needs.inverted)
        for column, ids in ghosts.read.items():
            slots = tuple(i for i, kind in enumerate(column.slots) if not isinstance(kind, Table))
            if pattern := patterns.to(tables.of(column.table), ids):
                self._far_keys += [column] if len(slots) < len(column.slots) else []
                self.read_halos += [FieldHalo(column, slots, pattern)] if slots else []
        for column, ids in ghosts.reduced.items():
            reduction, reduced = needs.reductions[column]
            if pattern := patterns.to(tables.of(column.table), ids):
                self.reduced_halos.append(FieldHalo(column, tuple(reduced), pattern, reduction))
        self._premises = self._premises_now()
        self._versions = {local: local.ownership.version for local in self._reached}

    def refresh_ghost_keys(self) -> None:
        """Fetch the stale keys that are used on ghosts, once the tables are ghosted. It is
        collective."""
        for column in self._far_keys:
            if self._tables.state(column).has_old_keys:
                self._tables.refresh_keys(column)

    def ghosts_needed(self, local: LocalTable) -> Ids:
        is_current = self._versions.get(local) == local.ownership.version
        return self.ghosts.held.get(local.table, NONE) if is_current else NONE

    def unbind(self) -> None:
        self._plans, self._exchanges, self._split, self.is_bound = {}, {}, {}, False

    def describe(self) -> list[str]:
        channel, count = self._tables.channel, len(self.ghosts.border)
        ghosts = [
            f"{column}: {len(pattern.ghosts):,} rows {way} ranks {list(pattern.ghosts_by_rank)}"
            for way, halos in (("from", self.read_halos), ("to", self.reduced_halos))
            for column, _, pattern, _ in halos
        ]
        return [
            f"  {'rank':14}{channel.rank} of {channel.size}, with {count:,} rows on its border",
            *(f"  {'' if i else 'ghosts':14}{line}" for i, line in enumerate(ghosts or ["none"])),
        ]

    def exchange(self, halos: Sequence[FieldHalo]) -> HaloExchange:
        key = tuple(halos)
        if key not in self._exchanges:
            self._exchanges[key] = HaloExchange(self._tables, halos)
        return self._exchanges[key]

    @property
    def overlaps(self) -> bool:
        """Whether it pays to run the inside apart from the border. Ranks may differ in this."""
        count = len(self._local.ownership.owned) if self._ids is None else len(self.rows())
        fewest = self._tables.storage.tuning.overlap_rows
        return len(self.ghosts.border) > 0 and count - len(self.ghosts.border) >= fewest

    def local_ids(self) -> Ids | None:
        """The ids of `rows` in the local table, or None if they are all of it."""
        ids, count = self.rows(), self._tables.storage.rows(self._local.table).count
        return None if len(ids) == count else np.sort(self._local.local_ids(ids))

    def _interior_and_border(self, staged: Staged) -> dict[Part, Ids]:
        """Split the rows into those that can run during an exchange, and the rest.

        Each block goes whole into one half, or its vectors would be run twice. Where a scatter is
        gathered by a key, those are the blocks of the key's target.
        """
        tables, ids = self._tables, self.local_ids()
        task = specialise(tables.context, staged, ids)
        rows = tables.storage.rows(task.program.table)
        if task.program.table is staged.program.table:
            leaders = np.arange(rows.count, dtype=np.int32)
        else:
            leaders = tables.storage.keys(*task.effects.own_inverses[0].keys[0])
        size = tables.storage.tuning.border_unit
        blocks = rows.positions_of(leaders) // size
        is_border = np.zeros(rows.capacity // size + 1, bool)
        is_border[-1] = True  # for None
        is_border[blocks[self._local.local_ids(self.ghosts.border)]] = True
        ids = np.arange(len(blocks), dtype=np.int32) if ids is None else ids
        # Ranks meet after it, and two passes share a cache badly, so the inside is only as large
        # as hides a message. The rest goes with the border.
        inside = np.bincount(blocks[ids][~is_border[blocks[ids]]], minlength=len(is_border))
        enough = max(len(ids) // _AHEAD, _AHEAD * len(self.ghosts.border))
        is_border |= np.cumsum(inside) - inside >= enough
        return {"border": ids[is_border[blocks[ids]]], "inside": ids[~is_border[blocks[ids]]]}

    def run(self, code: Localiser, part: Part, numbers: Sequence[Any]) -> None:
        tables, key = self._tables, (code, part)
        bound = self._plans.get(key)
        if bound is None or not bound[0].renew(bound[1]):
            staged, further = code.fit(tables)
            if part != "all" and not self._split:
                self._split = self._interior_and_border(staged)
            ids = self.local_ids() if part == "all" else self._split[part]
            plan = (AuxiliaryPlan if staged.auxiliaries else Plan)(tables.context, staged, ids)
            bound = self._plans[key] = plan, ids, further
        if self._given:
            numbers = [self._row(i, x) if i in self._given else x for i, x in enumerate(numbers)]
        bound[0].run(*numbers, *bound[2])

    def _row(self, parameter: int, row_id: int) -> Handle | int:
        if row_id == NO_ROW:
            return NO_ROW
        tables, table = self._tables, self._needs.given[parameter].table
        (local_id,) = tables.of(table).local_ids(np.array([row_id]))
        return Handle.of(tables.context, tables.storage.rows(table), int(local_id))
