"""What a checkpoint holds, paired with a store's tables, fields and globals."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from relalg.checkpoints import external_fields, fitting, sparse_grids
from relalg.checkpoints.container import Reader
from relalg.checkpoints.manifest import Record, damaged, pick
from relalg.checkpoints.parts import TableParts
from relalg.checkpoints.spelling import declared
from relalg.edits.view_maintenance import maintainer_of
from relalg.runtime.context import Context
from relalg.staging.errors import DataError
from relalg.staging.ir.types import NO_ROW, Column, Register, Table
from relalg.staging.source import user_depth
from relalg.storage.atomic import complete
from relalg.storage.sparse import SparseRows
from relalg.storage.storage import Storage
from relalg.storage.tables import TableData
from relalg.typed.fields import Field, column_of
from relalg.typed.globals import Global
from relalg.typed.relations import table_of
from relalg.typed.schemas import is_view


def check_request(context: Context, relations: Sequence[Any]) -> None:
    """Raise the errors of a load that do not depend on the file."""
    for thing in relations:
        if not isinstance(thing, Field | Global):
            table = context.storage.resolve(table_of(thing))
            if is_view(table) or table.is_sparse:
                context.executor.check_alone(
                    f"the {'sparse grid' if table.is_sparse else 'view'} {table}"
                )
    context.check_not_lent(*(loan.column for loan in context.loans))


class CheckpointContents:
    """Matches a manifest with a store. `new` is a storage with the saved tables and globals, and as
    yet no fields.

    Among `relations` may be outside fields and globals, which decide who gets a saved name.
    """

    def __init__(self, reader: Reader, old: Storage, relations: Sequence[Any]) -> None:
        self._reader, self._old, manifest = reader, old, reader.manifest
        given = [thing for thing in relations if isinstance(thing, Field | Global)]
        named = [table_of(thing) for thing in relations if not isinstance(thing, Field | Global)]
        offered = list(dict.fromkeys([*map(old.resolve, named), *old.tables]))
        self.new = Storage(optimises=old.optimises, tuning=old.tuning)
        weakref.finalize(self, self.new.release).atexit = False  # whatever no store takes over
        self.new.meanings = dict(old.meanings)
        self.replaced: set[TableData] = set()  # of the store's tables, those that get other rows
        entries = manifest.records("tables")
        tables = fitting.tables_for(entries, offered)
        self.rows = [self._add(*pair) for pair in zip(entries, tables, strict=True)]
        self._entries = dict(zip(self.rows, entries, strict=True))
        self._fields = {rows: entry.records("fields") for rows, entry in self._entries.items()}

        columns: dict[Record, Column] = {}
        outside: list[tuple[Table | None, Record]] = []
        for table, listed in zip(tables, self._fields.values(), strict=True):
            columns |= fitting.declared_columns([f for f in listed if not f.has("modules")], table)
            outside += [(table, field) for field in listed if field.has("modules")]
        outside += [(None, entry) for entry in manifest.records("globals")]
        places, self.lost = external_fields.match(outside, tables, given, old)
        for entry, external in places.items():
            if isinstance(external.target, Column):
                columns[entry] = external.target
            else:
                self._read_global(entry, external.target)
        # A grid with no cells may still claim many lines, each of which would take memory.
        hollow = {rows.table for rows in self.rows if not rows.count and rows.capacity > 1 << 12}
        self._columns = {
            e: c for e, c in columns.items() if e.has("blocks") and c.table not in hollow
        }

    def _add(self, entry: Record, table: Table) -> TableData:
        shape, present = fitting.shape_of(entry, table), self._old.tables.get(table)
        is_output = entry.has("output") and entry.get("output", bool)
        if is_output and table.axes:
            raise damaged(f"{table} is a grid, and so no join's output")
        is_edited = is_view(table) or (entry.has("edited") and entry.get("edited", bool))
        if is_edited and table.axes:
            raise damaged(f"{table} is a grid, and so was never edited")
        if present is not None and (
            is_output or is_edited or present.is_output or present.generation or table.is_sparse
        ):
            self.replaced.add(present)
        if (
            present is not None
            and present.extent != shape
            and (table.axes or present not in self.replaced)
        ):
            raise DataError(
                f"{table} has the shape {present.extent} in the store, but {shape} in the "
                "checkpoint. Load into a store that lacks the table"
            )
        rows = self.new.add(table, shape)
        if isinstance(rows, SparseRows):
            sparse_grids.restore(rows, entry.record("sparse"), self._reader)
        rows.is_output = is_output
        rows.pinned |= is_output
        rows.generation = int(is_edited)
        if present is not None and present in self.replaced:
            rows.generation, rows.first_stable_id = present.generation + 1, present.next_stable_id
            rows.next_stable_id = 0 if table.is_sparse else present.next_stable_id + rows.count
        return rows

    def _read_global(self, entry: Record, register: Register) -> None:
        dtypes, data = [slot.dtype for slot in register.slots], self.new.register(register).data
        values = self._reader.arrays(entry.get("block", int), dtypes, 1, register.name)
        for slot, value in enumerate(values):
            data[8 * slot :].view(value.dtype)[:1] = value

    def parts(self, rows: TableData) -> TableParts:
        return TableParts(self._reader, self._entries[rows].records("parts"), rows)

    def listed(self, rows: TableData) -> list[Column | None]:
        """A table's fields in the manifest's order, with None for those that are not loaded."""
        return [self._columns.get(entry) for entry in self._fields[rows]]

    def fields(self, rows: TableData) -> Iterator[tuple[Column, list[int]]]:
        """A table's fields that are loaded, with their blocks."""
        for entry in filter(self._columns.__contains__, self._fields[rows]):
            self._follow_targets(entry, self._columns[entry])
            yield self._columns[entry], entry.items("blocks", int)

    def _follow_targets(self, entry: Record, column: Column) -> None:
        keys = [slot for slot in column.slots if isinstance(slot, Table)]
        if len(targets := entry.get("targets", list)) != len(keys):
            raise damaged(f"{column} has the wrong number of keys")
        for key, number in zip(keys, targets, strict=True):
            if number is not None:
                table = pick(self.rows, number, "targets").table
                is_meant = key is table or self.new.meanings.setdefault(key, table) is table
                if not (is_meant and issubclass(table.relation, key.relation)):
                    raise DataError(f"{column} leads to {key} in the schema, but to another table")

    def check_keys(self, column: Column, slot: int, values: NDArray[Any]) -> None:
        if isinstance(kind := column.slots[slot], Table):
            target = self.new.tables.get(self.new.meant(kind))
            count = 0 if target is None else target.count
            if values.min(initial=0) < NO_ROW or values.max(initial=NO_ROW) >= count:
                raise damaged(f"{column} has a key that leads to no row")

    def survivors(self, used: Sequence[Column]) -> list[Column]:
        """The fields that a load leaves alone: scratch fields, and those in which a graph keeps the
        arrays that it loads."""
        old = self._old
        known = {
            found.target for found in external_fields.existing(old.tables, set(used).__contains__)
        }
        known |= {column_of(f) for table in old.tables for f in declared(table.relation).values()}

        def lasts(column: Column) -> bool:
            ends = (old.meant(x) for x in (column.table, *column.slots) if isinstance(x, Table))
            return self.replaced.isdisjoint(map(old.tables.get, ends))

        return [column for column in used if column not in known and lasts(column)]

    def warn(self, source: Path) -> None:
        """Warn of saved values that have no place. Call it before anything changes, in case
        warnings are errors."""
        if self.lost:
            warnings.warn(
                f"{source} holds {', '.join(self.lost[:10])}, which this program has not made, "
                "so load() leaves that out. Make outside fields and globals before loading",
                stacklevel=user_depth(),
            )


def take_over(context: Context, new: Storage) -> None:
    """Move a loaded storage's data into the store. Sets and rows refer to a table's object, and
    graphs to a global's buffer, so those stay."""
    old = context.storage
    kept = {rows: old.tables.get(table, rows) for table, rows in new.tables.items()}
    tables = {table: kept[rows] for table, rows in new.tables.items()}
    slicings = {kept[t]: s._replace(target=kept[s.target]) for t, s in new.slicings.items()}
    pins = old.pins | {kept[rows]: style for rows, style in new.pins.items()}
    registers = [
        (old.register(external.target), new.register(external.target))
        for external in external_fields.existing(
            (), lambda target: old.uses(target) or new.uses(target)
        )
        if isinstance(external.target, Register)
    ]

    def exchange() -> None:
        for rows, stays in kept.items():
            vars(stays).update(vars(rows))
            for column in stays.columns.values():
                column.rows = stays
        for buffer, saved in registers:
            buffer.data[:] = saved.data
        old.tables, new.tables, old.slicings, old.pins = tables, {}, slicings, pins
        old.meanings.update(new.meanings)  # in place, since a rank's local storage shares it
        old.tables_replaced()
        if any(map(is_view, tables)):
            maintainer_of(context)

    complete(exchange)
