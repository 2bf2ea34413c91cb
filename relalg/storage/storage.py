"""All the data of one store, and what must follow when some of it changes."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from relalg.backends.memory import (
    BLOCK,
    Buffer,
    Csr,
    Meter,
    Place,
    Reach,
    Selection,
    SlicedIndex,
    Slices,
)
from relalg.backends.tuning import USUAL, Tuning
from relalg.staging.analysis.stencils import Path
from relalg.staging.errors import DataError, SchemaError
from relalg.staging.ir.types import Column, Inverse, Register, Table
from relalg.staging.ir.unit import ITEMS, UNIT
from relalg.storage.indices import InverseIndex
from relalg.storage.reach import reach
from relalg.storage.sparse import SparseRows, check_keys_of
from relalg.storage.tables import ColumnData, PendingUpdates, Style, TableData, Use, grid_style


class Slicing(NamedTuple):
    """A table that is in sliced ELL order by one of its keys: see `sliced_ell`."""

    inverse: Inverse
    target: TableData
    slices: Slices
    firm: bool  # a query loop needs it, so no other key may take its place


class Follower(Protocol):
    """Something that keeps a global which depends on a table's rows."""

    rows: TableData

    def follow(self) -> None: ...


class Storage:
    """A store's tables, globals and inverse indices. Its `epoch` advances whenever something
    changes that a bound plan may depend on."""

    def __init__(self, *, optimises: bool, tuning: Tuning = USUAL) -> None:
        self.optimises, self.tuning = optimises, tuning
        self.counts_changes = True  # nothing writes to a field without its `version` showing it
        self.tables: dict[Table, TableData] = {}
        self.epoch = 0  # only `invalidate` changes it
        self.slicings: dict[TableData, Slicing] = {}
        self.meters: dict[tuple[str, int, int], Meter] = {}
        self.pins: dict[TableData, Style] = {}  # for the fields of a table that are not yet in use
        self.maintainer: PendingUpdates | None = None
        self.followers = weakref.WeakSet[Follower]()
        self._unit = TableData(UNIT, (1,))
        self._items = TableData(ITEMS, (0,))
        # The scratch arrays that kernels name. Their owners are workspaces.
        self.scratch = weakref.WeakKeyDictionary[Column, list[Place]]()
        self.meanings: dict[Table, Table] = {}  # the subclass that `resolve` chose for a base
        self._indices: dict[Inverse, InverseIndex] = {}
        self._registers = weakref.WeakKeyDictionary[Register, Buffer]()

    def invalidate(self) -> None:
        """Begin a new epoch, so that every plan is bound again before it next runs."""
        self.epoch += 1

    def check_new(self, table: Table) -> None:
        if table in self.tables:
            raise SchemaError(
                f"the store already has {table}. Get its rows with store.all({table})"
            )
        for other in self.tables:
            if issubclass(table.relation, other.relation) or issubclass(
                other.relation, table.relation
            ):
                raise SchemaError(
                    f"a store cannot hold both {other} and {table}, since one is a subclass of the "
                    "other. Give them a common base, and leave that out of the store"
                )

    def add(self, table: Table, shape: tuple[int, ...]) -> TableData:
        self.check_new(table)
        for rows in self.tables.values() if table.is_sparse else ():
            for column in rows.columns:
                check_keys_of(column, [table])
        self.tables[table] = (SparseRows if table.is_sparse else TableData)(table, shape)
        self.tables[table].maintainer = self.maintainer
        self.invalidate()
        return self.tables[table]

    def remake(self, table: Table, shape: tuple[int, ...]) -> TableData:
        """Put a table with no fields in another's place. No key may lead to the old one."""
        old, self.tables[table] = self.tables[table], TableData(table, shape)
        old.columns.clear()
        self.pins.pop(old, None)
        self._indices = {
            inverse: index
            for inverse, index in self._indices.items()
            if old not in (index.target, index.keys[0][0].rows)
        }
        self.order_changed(old)
        return self.tables[table]

    def release(self) -> None:
        """Free all data now. Tables, fields and the maintainer refer to each other, and staged
        code may refer to this, so the buffers would otherwise wait for the cycle collector."""
        for rows in self.tables.values():
            rows.columns.clear()
            rows.maintainer = rows.allocator = None
        self.tables, self.slicings, self.pins, self._indices = {}, {}, {}, {}
        self.maintainer = None
        self._registers.clear()
        self.scratch.clear()

    def tables_replaced(self) -> None:
        """Drop all that was derived from the former tables."""
        self.maintainer, self._indices = None, {}
        self.invalidate()

    def resolve(self, declared: Table) -> Table:
        """The table meant by a name in a schema: itself, or else its one subclass in the store."""
        if declared in self.tables:
            return declared
        if declared not in self.meanings:
            found = [
                table for table in self.tables if issubclass(table.relation, declared.relation)
            ]
            if len(found) > 1:
                names = " or ".join(map(str, found))
                raise SchemaError(f"{declared} may mean {names} in this store. Name one of them")
            if not found:
                return declared
            self.meanings[declared] = found[0]
        return self.meanings[declared]

    def rows(self, table: Table) -> TableData:
        if table is UNIT or table is ITEMS:
            return self._unit if table is UNIT else self._items
        if table.is_internal:
            return next(x.entries for x in self.sparse_grids if x.entries.table is table)
        found = self.tables.get(self.resolve(table))
        if found is None:
            raise SchemaError(f"the store has no {table}. Add it first: store.add({table}, size)")
        return found

    @property
    def sparse_grids(self) -> list[SparseRows]:
        return [rows for rows in self.tables.values() if isinstance(rows, SparseRows)]

    def column(self, column: Column) -> ColumnData:
        rows = self.rows(column.table)
        rows.refresh()
        if column not in rows.columns:
            check_keys_of(column, self.tables)
            style = self.pins.get(rows) or self._first_style(rows, column)
            data = rows.columns[column] = ColumnData(column, rows, style)
            data.is_pinned = rows in self.pins
        return rows.columns[column]

    def _first_style(self, rows: TableData, column: Column) -> Style:
        """A field is taken to be streamed, until a kernel shows otherwise."""
        if self.optimises and rows.grid:
            return grid_style(column, Use(0))
        streams = self.optimises and (rows.is_output or rows.table.is_sparse or not rows.pinned)
        return Style.BLOCKS if streams else Style.RECORDS

    def places(self, column: Column) -> list[Place]:
        if not column.table.is_internal:
            return self.column(column).places
        of_grids = (rows.array(column) for rows in self.sparse_grids)
        return self.scratch.get(column) or next(filter(None, of_grids))

    def register(self, register: Register) -> Buffer:
        if register not in self._registers:
            buffer = self._registers[register] = Buffer(8 * len(register.slots))
            buffer.data.data[:] = register.blank
        return self._registers[register]

    def uses(self, target: Column | Register) -> bool:
        if isinstance(target, Register):
            return target in self._registers
        return target.table in self.tables and target in self.tables[target.table].columns

    def target(self, column: ColumnData, slot: int) -> TableData | None:
        """The table that a key leads to. None before any key or kernel has needed it."""
        declared = column.slots[slot]
        assert isinstance(declared, Table)
        return self.tables.get(self.meant(declared))

    def meant(self, declared: Table) -> Table:
        """Like `resolve`, but it makes no new choice of a subclass."""
        return self.meanings.get(declared, declared)

    def keys(self, column: Column, slot: int, ids: NDArray[Any] | None = None) -> NDArray[Any]:
        """The ids that one slot holds, on these rows or on all."""
        data = self.column(column)
        positions = data.rows.in_host_order(data.places[slot].values()).reshape(-1)
        positions, target = positions if ids is None else positions[ids], self.target(data, slot)
        return positions if target is None else target.ids_at(positions)

    def index(self, inverse: Inverse) -> InverseIndex:
        if inverse not in self._indices:
            keys = [(self.column(column), slot) for column, slot in inverse.keys]
            declared = keys[0][0].slots[keys[0][1]]
            assert isinstance(declared, Table)
            self._indices[inverse] = InverseIndex(keys, self.rows(declared))
        return self._indices[inverse]

    def check_keys(self, inverse: Inverse) -> None:
        """Raise unless the keys are set on every row, as inverting them requires."""
        for column, _ in self.index(inverse).keys:
            if not column.check_complete():
                raise DataError(f"{column.name} is inverted, but was never loaded or written")

    def csr(self, inverse: Inverse) -> Csr:
        return self.index(inverse).csr()

    def slices(self, inverse: Inverse) -> Slices | None:
        slicing = self.slicings.get(self.rows(inverse.table))
        return slicing.slices if slicing and slicing.inverse == inverse else None

    def sliced_index(self, inverse: Inverse) -> SlicedIndex | None:
        index = self._indices.get(inverse)
        return index.sliced if index else None

    def copies(self, inverse: Inverse, *, in_csr: bool) -> dict[tuple[Column, int], Buffer]:
        index = self._indices.get(inverse)
        return {key: x.buffer for key, x in index.copied(in_csr=in_csr).items()} if index else {}

    def stop_copying(self, columns: Iterable[ColumnData]) -> None:
        """Have no inverse keep a copy of these fields' numbers."""
        for column in columns:
            column.is_volatile = True
            for index in self._indices.values():
                copies = index.copied(in_csr=False).values()
                if any(copy.column is column and not copy.is_key for copy in copies):
                    self.invalidate()  # first, in case of Ctrl-C
                    index.copies[False].clear()

    def referrers(self, inverse: Inverse) -> NDArray[np.int32] | None:
        apart = self.sliced_index(inverse)
        if slices := apart.slices if apart else self.slices(inverse):
            return np.diff(slices.starts()) * np.int32(BLOCK)
        index = self.index(inverse)
        if not all(column.is_steady for column, _ in index.keys):
            return None
        for column, _ in index.keys:
            column.is_relied_on = True
        return np.diff(index.csr().starts.read().view(np.int32)[::BLOCK])

    def reach(self, table: Table, path: Path, rows: Selection) -> Reach | None:
        return reach(self, self.rows(table), path, rows)

    def meter(self, name: str, traffic: int, launches: int = 1) -> Meter:
        return self.meters.setdefault((name, traffic, launches), Meter())

    def is_target(self, rows: TableData) -> bool:
        """Whether another table is sliced by a key into this one."""
        return any(slicing.target is rows for slicing in self.slicings.values())

    def is_free(self, rows: TableData, but: TableData | None = None) -> bool:
        """Whether nothing depends on a table's order, `but` perhaps the slices of one other."""
        is_target = any(s.target is rows for t, s in self.slicings.items() if t is not but)
        return not (rows.pinned or rows.colour_sorts or rows in self.slicings or is_target)

    def watch(self, column: ColumnData) -> None:
        """Have every change to a field counted in its `version`."""
        if not column.is_watched:
            self.invalidate()
        column.is_watched = True

    def flush(self) -> None:
        """End the edit phase, if one is open, and bring what follows the tables up to date."""
        if self.maintainer is not None:
            self.maintainer.flush()
        for follower in self.followers or ():
            follower.follow()

    def keys_changed(self, column: ColumnData) -> None:
        if column.is_coloured_by:
            column.key_changes += 1
            column.rows.unbind()
        if column.feeds_view:
            self.invalidate()
        self.invalidate_order(column)

    def expect_changes(self, columns: Iterable[Column]) -> None:
        """Have no layout follow the keys among these, and no copy their numbers."""
        for column in map(self.column, columns):
            self.stop_copying([column])
            if column.key_slots and column.is_steady:
                column.expect_changes()
                self.keys_changed(column)

    def invalidate_order(self, column: ColumnData) -> None:
        """Drop any order, index or copy that follows a key, and restart the count until the key is
        steady. None may be left, since the key's next change will begin no epoch."""
        for index in self._indices.values():
            index.note_change(column)
        column.steady_after = self.reorder_cost(column.rows, self.tuning.key_sweeps)
        if column.is_relied_on:
            column.is_relied_on, column.invalidations = False, column.invalidations + 1
            slicing = self.slicings.get(column.rows)
            # Not through `self.column`, which would count a view again in the middle of a change.
            if slicing and column.rows.columns.get(slicing.inverse.keys[0][0]) is column:
                del self.slicings[column.rows]
            self.review(column)

    def reorder_cost(self, rows: TableData, sweeps: int) -> int:
        """The cost of reordering a table, as the rows that launches visit in losing that time."""
        return 1 + sweeps * (rows.count + self.tuning.rebind_rows)

    def review(self, column: ColumnData) -> None:
        """Have the next launches check the orders at both ends of a key again."""
        for rows in (column.rows, *(self.target(column, slot) for slot in column.key_slots)):
            if rows is not None:
                rows.is_order_checked, rows.colour_sorts = False, 0
        self.invalidate()

    def order_changed(self, rows: TableData) -> None:
        for index in self._indices.values():
            index.note_change(rows)
        self.slicings = {t: s for t, s in self.slicings.items() if rows not in (t, s.target)}
        self.invalidate()
