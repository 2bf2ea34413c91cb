"""Ghosts for the rows that a kernel reaches without a key: by a loop over a set, or by a search.

A kernel is staged for the whole store. On a rank, each set and each `Neighbours` that it uses is
replaced by a twin: the same structure, built over the rank's own rows and ghosts.
"""

from __future__ import annotations

import dataclasses
import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np
from typing_extensions import override

from relalg.algebra.set_loops import SetRows
from relalg.distributed.alltoall import AllToAll, joined
from relalg.distributed.channel import on_all_ranks
from relalg.distributed.ghosting import GhostBuilder
from relalg.distributed.ids import NONE, Ids, merged
from relalg.distributed.local_tables import LocalTables
from relalg.distributed.ownership import Basis
from relalg.distributed.regions import Points, PointWindow, Regions
from relalg.runtime.auxiliaries import Auxiliary
from relalg.runtime.executor import Runnable
from relalg.spatial import cell_lists
from relalg.spatial.cell_lists import CellList
from relalg.spatial.cell_search import Search
from relalg.spatial.cell_walks import wrapped
from relalg.spatial.sides import Members
from relalg.staging import ir
from relalg.staging.analysis.effects import effects_of
from relalg.staging.errors import DataError
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.dialects import Result
from relalg.staging.ir.types import Column, Register, Scalar, Table
from relalg.staging.passes.rebuild import rebuild
from relalg.staging.stage import Staged
from relalg.staging.tracing.guards import Guards
from relalg.staging.tracing.symbols import typed
from relalg.staging.tracing.trace import emit
from relalg.storage.tables import TableData
from relalg.storage.versions import Snapshot, TableVersion
from relalg.typed import kinds

_SKIN = 0.25  # radii: how far a row, or a point searched round, may drift before a new halo
_SPARE = 0.02  # radii, for rounding
_GROWTH = 1.05  # of a radius that is a global, before a new halo
_SAMPLE = 1024  # points for each rank, at least


class Ranks(Protocol):
    """What searches need of a `RankState`."""

    tables: LocalTables
    builder: GhostBuilder
    regions: dict[int, tuple[Table, Regions]]
    searched: set[Table]

    def is_free(self, table: Table) -> bool: ...
    def locates(self, table: Table) -> bool: ...


class FoundRows(ABC):
    """A set or a `Neighbours` on one rank. `update`, `ids` and `bind` are collective."""

    def __init__(self, tables: LocalTables, rows: TableData, subset: Snapshot | None) -> None:
        self._tables, self._rows, self._subset = tables, rows, subset
        self.table, self._local = rows.table, tables.of(rows.table)
        self._bound: Hashable = None

    @property
    def version(self) -> Hashable:
        """It changes when `ids` may, with the same owners."""
        return self._rows.generation

    def _members(self) -> Ids | None:
        try:
            return None if self._subset is None else self._subset.ids()
        except DataError as error:
            raise on_all_ranks(error) from None

    def digest(self) -> int:
        ids = self._members()
        return 0 if ids is None else zlib.crc32(ids.tobytes())

    def is_visited_by(self, program: ir.Program) -> bool:
        """Whether a program comes to these rows, which must then be ghosts."""
        return True

    def update(self, plan: Callable[[Staged, Ids | None], Runnable]) -> None:
        """Follow what has changed since the last launch."""
        self._members()

    def bind(self) -> None:
        """Point the twin at the local table, once that has its ghosts."""
        rows = self._tables.storage.rows(self.table)
        if self._bound != (rows, self.version):
            self._bind(rows)
            self._bound = rows, self.version

    @abstractmethod
    def _bind(self, rows: TableData) -> None: ...

    @abstractmethod
    def ids(self) -> Ids:
        """All that this rank's rows may find."""

    @abstractmethod
    def twin(self) -> Auxiliary: ...


class WholeSet(FoundRows):
    """A set that a kernel loops over, counts or tests. Only a loop needs its rows as ghosts."""

    def __init__(self, tables: LocalTables, rows: SetRows) -> None:
        super().__init__(tables, rows.rows, rows.subset)
        self._theirs = weakref.proxy(rows)
        self._twin = SetRows(self._tables.context, rows.rows, None)

    @override
    def is_visited_by(self, program: ir.Program) -> bool:
        return bool(self._theirs.is_looped_over_in(program))

    @override
    def ids(self) -> Ids:
        ids = self._members()
        return np.arange(self._rows.count, dtype=np.int32) if ids is None else ids.astype(np.int32)

    @override
    def _bind(self, rows: TableData) -> None:
        self._twin.rows = rows
        self._twin.subset = Snapshot(TableVersion(rows), self._local.local_ids(self.ids()))

    @override
    def twin(self) -> Auxiliary:
        self._twin.stand_in_for(self._theirs)
        return self._twin


class NearRows(FoundRows):
    """A `Neighbours`, whose ghosts are the rows near the points that this rank searches round.

    A launch first puts each member's position in the field `where`, whose halo is exchanged like
    any other. On a row outside the set or the halo it is NaN, so that no search finds that row.

    The halo is chosen by each row's `_anchor`, which is its position when the halo was made, and is
    wider than the radius by a skin. It lasts until some row has drifted through the skin.
    """

    def __init__(self, ranks: Ranks, cells: CellList) -> None:
        super().__init__(ranks.tables, cells.members.rows, cells.members.subset)
        self._ranks, staged, storage = ranks, cells.staged, self._tables.storage
        self._theirs, self._points, self.name = weakref.proxy(cells), staged, staged.name
        self.where, self._anchor = (self.new_column(self.table) for _ in range(2))
        self.window = PointWindow(storage, staged.real, staged.periods)
        self._has_drifted = Register("whether a row has drifted", (Scalar.I32,), (np.int32(0),))
        self._placing, self._plan = self._placing_kernel(), list[Runnable]()
        self._read = list({a.target: None for a in staged.parts[0].effects.accesses})
        self._radius, self._stamp = 0.0, object()
        self._halo: tuple[Hashable, Ids] = None, NONE
        self._placed_for: Hashable = None
        self._anchored_for: Hashable = None
        self._opened_for: Hashable = None
        ours = cell_lists.Points(
            self.name, self.table, storage.resolve, _reader(self.where), staged.reach
        )
        ours.settings = staged.settings
        self._cells = CellList(self._tables.context, ours, storage.rows(self.table), None)

    def new_column(self, table: Table) -> Column:
        """Make a field of the library's own that holds a point."""
        points = self._points
        return Column(
            f"the points of {self.name}", table, (points.real,) * points.axes, points.kind
        )

    def _placing_kernel(self) -> Staged:
        """The kernel that fills `where`. It takes the skin, and sets `_has_drifted` if a row with a
        finite position is further than that from its anchor."""
        points, source = self._points, self._points.parts[0].program
        row, skin = source.parameters[0], ir.Input(points.real)

        def replace(_: ir.Node, node: ir.Node) -> ir.Block:
            if not isinstance(node, Result):
                return (node,)
            own = Expr(c := Builder(), row)
            point, near = wrapped(c, [Expr(c, x) for x in node.args], points.periods), []
            c.store(self.where, own, *point)
            for x, old, period in zip(
                point, c.loads(self._anchor, own), points.periods, strict=True
            ):
                way = c.apply("abs", x - old)
                near.append((way.min(period - way) if period else way) <= Expr(c, skin))
            has_drifted = c.every([(x - x).eq(0) for x in point]) & ~c.every(near)
            c.total(self._has_drifted, 0, "or", has_drifted.pick(1, 0))
            return c.body

        program = rebuild(source, replace)
        program = dataclasses.replace(program, row=row, parameters=(skin,), kind="rows")
        return Staged(program, effects_of(program), Guards(), {})

    @property
    @override
    def version(self) -> Hashable:
        return self.window.version

    @override
    def update(self, plan: Callable[[Staged, Ids | None], Runnable]) -> None:
        try:
            radius = self._theirs.radius()
        except DataError as error:
            raise on_all_ranks(error) from None
        premises = self._tables.whole.epoch, self._rows.generation
        is_due = premises != self._anchored_for or not self._radius / 2 < radius <= self._radius
        if self._place(plan, premises) or is_due:
            self._radius, self._anchored_for, self._opened_for = _GROWTH * radius, premises, None
            self._tables.put(self._anchor, None, self._tables.take(self.where))
            self._migrate()
        owners = self._local.ownership.version, self._ranks.regions.get(self._points.axes)
        if self._opened_for != owners:
            self._opened_for = owners
            self.window.close()
            self._tables.invalidate()

    def _place(self, plan: Callable[[Staged, Ids | None], Runnable], premises: Hashable) -> bool:
        """Fill `where` unless it is current, and say whether some row has drifted too far.

        A stamp is left on each field that the position reads. Any change to the field removes it.
        """
        tables, ids = self._tables, self._members()
        registers = [tables.storage.register(x) for x in self._read if isinstance(x, Register)]
        states = [tables.state(x) for x in self._read if isinstance(x, Column)]
        premises = premises, *(buffer.read().tobytes() for buffer in registers)
        if self._placed_for == premises and all(
            (self._stamp, i) in x.fresh for i, x in enumerate(states)
        ):
            return False
        if not (self._plan and self._plan[0].renew(ids)):
            self._plan = [plan(self._placing, ids)]
        flag, self._placed_for = tables.storage.register(self._has_drifted), None
        flag.data[:] = 0
        self._plan[0].run(_SKIN * self._radius)
        self._placed_for, old, self._stamp = premises, self._stamp, object()
        for i, state in enumerate(states):  # a stamp goes with the values, in a swap or a copy
            state.fresh = state.fresh - {(old, i)} | {(self._stamp, i)}
        return bool(flag.read()[0])

    def _owned(self) -> Ids:
        ids, ownership = self._members(), self._local.ownership
        return ownership.owned if ids is None else ids[ownership.owns(ids)].astype(np.int32)

    def _migrate(self) -> None:
        """Send the rows to their regions. The largest searched table first cuts those anew."""
        ranks, channel, axes = self._ranks, self._tables.channel, self._points.axes
        if not ranks.is_free(self.table) or ranks.locates(self.table):
            return
        points = np.array(self._tables.take(self._anchor), np.float64)
        if self._subset is not None:
            points[:, ~np.isin(self._local.ownership.owned, self._owned())] = np.nan
        leader = ranks.regions[axes][0] if axes in ranks.regions else self.table
        if self._rows.count >= self._tables.whole.rows(leader).count:
            count = self._rows.count if self._subset is None else self._subset.count
            sample = points[:, np.isfinite(points).all(axis=0)]
            sample = sample[:, :: max(count // (_SAMPLE * channel.size), 1)]
            every = np.array(joined(channel, list(sample)))
            ranks.regions[axes] = self.table, Regions(every, range(channel.size))
        ranks.searched.add(self.table)
        self.move(self.table, points)

    def leads(self, table: Table) -> bool:
        """Whether a table's rows should go to the points that they search round. A table that is
        itself searched is placed by its positions instead."""
        return self._points.axes in self._ranks.regions and table not in self._ranks.searched

    def move(self, table: Table, points: Points) -> None:
        """Send a table's rows to the owners of some points. A row with none stays."""
        tables, local = self._tables, self._tables.of(table)
        is_placed = np.isfinite(points).all(axis=0)
        points, owners = points[:, is_placed], np.full(points.shape[1], tables.channel.rank)
        for x, period in zip(points, self._points.periods, strict=True):
            x -= period * np.rint(x / period) if period else 0
        owners[is_placed] = self._ranks.regions[self._points.axes][1].owners(points)
        self._ranks.builder.move(local, owners, tables.fields())
        local.ownership.basis = Basis.MIGRATING

    def widen(self, factor: float) -> None:
        self.window.widen(factor * _SKIN * self._radius, _SPARE * self._radius)

    @override
    def ids(self) -> Ids:
        """Each owner tells the other ranks which of its rows may come near their windows."""
        version = self.version, self._local.ownership.version
        if self._halo[0] != version:
            channel, owned = self._tables.channel, self._owned()
            windows = channel.gather(self.window.numbers())
            windows[channel.rank] = None
            ids = owned if any(windows) else NONE
            points = np.array(self._tables.take(self._anchor, ids), np.float64)
            reach = (1 + _SKIN + _SPARE) * self._radius
            parts = [ids[self.window.near(x, points, reach)] if x else NONE for x in windows]
            exchange = AllToAll(channel, np.repeat(np.arange(channel.size), [*map(len, parts)]))
            self._halo = version, merged([owned, *exchange.send(np.concatenate(parts))])
        return self._halo[1]

    @override
    def _bind(self, rows: TableData) -> None:
        tables, is_other = self._tables, np.ones(rows.count, bool)
        is_other[self._local.local_ids(self._owned())] = False
        others = self._local.ids()[is_other]
        tables.put(self.where, others, [np.full(len(others), np.nan)] * self._points.axes)
        tables.state(self.where).fresh = set()
        self._cells.members = Members(self._cells.space, 0, rows, None)

    @override
    def twin(self) -> Search:
        self._cells.space.stand_in_for(self._theirs.space)
        return Search(self._cells)


def _reader(column: Column) -> Callable[[Any], Any]:
    """A function of a row that gives a field's value."""

    def position(row: Any) -> Any:
        slots = enumerate(column.slots)
        loads = (emit(ir.LoadField(x, column, i, args=(row.__row__.node,))) for i, x in slots)
        return kinds.assemble(column.kind, map(typed, loads))

    return position
