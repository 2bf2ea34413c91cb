"""Reads a checkpoint into a storage of its own, which the store takes over only if all is well."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from relalg.checkpoints import container, fitting, hints, outsiders
from relalg.checkpoints.container import Reader
from relalg.checkpoints.manifest import Record, damaged, pick
from relalg.checkpoints.saving import slots_by_id
from relalg.checkpoints.spelling import declared
from relalg.edits.schema import is_view
from relalg.edits.upkeep import upkeep_of
from relalg.sets import Set
from relalg.staging.errors import DataError
from relalg.staging.source import user_depth
from relalg.staging.types import NO_ROW, Column, Register, Table, stored_as
from relalg.storage.atomic import complete
from relalg.storage.storage import Storage
from relalg.storage.tables import TableData
from relalg.typed.fields import Field
from relalg.typed.globals import Global
from relalg.typed.relations import table_of

if TYPE_CHECKING:
    from relalg.store import Store


def load(store: Store, path: str | PathLike[str], relations: Sequence[Any]) -> None:
    """Among `relations` may be outside fields and globals, which settle who has a saved name."""
    source, context = container.path_of(path), store._context
    given = [thing for thing in relations if isinstance(thing, Field | Global)]
    named = [table_of(thing) for thing in relations if not isinstance(thing, Field | Global)]
    with context.access("loading a checkpoint") as storage:
        context.check_not_lent(*(loan.column for loan in context.loans))
        offered = list(dict.fromkeys([*map(storage.resolve, named), *storage.tables]))
        try:
            with container.opened(source) as file:
                reading = _Reading(Reader(file), storage, offered, given)
        except OSError as error:
            raise DataError(f"cannot load {source}: {error.strerror or error}") from error
        except DataError as error:
            raise DataError(f"cannot load {source}: {error}") from None
        if reading.lost:  # before anything changes, in case warnings are errors
            warnings.warn(
                f"{source} holds {', '.join(reading.lost[:10])}, which this program has not made, "
                "so load() leaves that out. Make outside fields and globals before loading",
                stacklevel=user_depth(),
            )
        _take_over(store, reading.new)


class _Reading:
    def __init__(
        self, reader: Reader, old: Storage, offered: list[Table], given: list[Any]
    ) -> None:
        self._reader, self._old, manifest = reader, old, reader.manifest
        self.new = new = Storage(optimises=old.optimises, is_eager=old.is_eager)
        new._meanings = dict(old._meanings)
        self._replaced: set[TableData] = set()  # of the store's tables, those that get other rows
        entries = manifest.records("tables")
        tables = fitting.tables_for(entries, offered)
        self._rows = [self._add(*pair) for pair in zip(entries, tables, strict=True)]
        fields = [entry.records("fields") for entry in entries]

        columns: dict[Record, Column] = {}
        outside: list[tuple[Table | None, Record]] = []
        for table, listed in zip(tables, fields, strict=True):
            columns |= fitting.declared_columns([f for f in listed if not f.has("modules")], table)
            outside += [(table, field) for field in listed if field.has("modules")]
        outside += [(None, entry) for entry in manifest.records("globals")]
        places, self.lost = outsiders.match(outside, tables, given, old)
        for entry, outsider in places.items():
            if isinstance(outsider.target, Column):
                columns[entry] = outsider.target
            else:
                self._read_global(entry, outsider.target)
        # A grid with no cells may still claim many lines, each of which would take memory.
        hollow = {rows.table for rows in self._rows if not rows.count and rows.capacity > 1 << 12}
        columns = {e: c for e, c in columns.items() if e.has("blocks") and c.table not in hollow}

        advice = hints.usable(manifest, new)
        for rows, hint in zip(self._rows, advice, strict=False):
            hints.follow_order(new, rows, hint, reader)
        for rows, entry, listed in zip(self._rows, entries, fields, strict=True):
            parts = _Parts(reader, entry.records("parts"), rows)
            for field in filter(columns.__contains__, listed):
                self._read_field(field, columns[field], parts)
        reader.check_the_rest()
        for rows, hint, listed in zip(self._rows, advice, fields, strict=False):
            hints.follow_fields(new, rows, hint, [columns.get(f) for f in listed], reader)
        self._keep_recorded_data()

    def _add(self, entry: Record, table: Table) -> TableData:
        shape, present = fitting.shape_of(entry, table), self._old.tables.get(table)
        is_output = entry.has("output") and entry.get("output", bool)
        if is_output and table.periodic:
            raise damaged(f"{table} is a grid, and so no join's output")
        is_edited = is_view(table) or (entry.has("edited") and entry.get("edited", bool))
        if is_edited and table.periodic:
            raise damaged(f"{table} is a grid, and so was never edited")
        if present is not None and (
            is_output or is_edited or present.is_output or present.generation
        ):
            self._replaced.add(present)
        elif present is not None and present.shape != shape:
            raise DataError(
                f"{table} has the shape {present.shape} in the store, but {shape} in the "
                "checkpoint. Load into a store that lacks the table"
            )
        rows = self.new.add(table, shape)
        rows.is_output = is_output
        rows.pinned |= is_output
        rows.generation = int(is_edited)
        if present is not None and present in self._replaced:
            rows.generation, rows.first_birth = present.generation + 1, present.next_birth
            rows.next_birth = present.next_birth + rows.count
        return rows

    def _read_global(self, entry: Record, register: Register) -> None:
        dtypes, data = [slot.dtype for slot in register.slots], self.new.register(register).data
        values = self._reader.arrays(entry.get("block", int), dtypes, 1, register.name)
        for slot, value in enumerate(values):
            data[8 * slot :].view(value.dtype)[:1] = value

    def _read_field(self, entry: Record, column: Column, parts: _Parts) -> None:
        keys, targets = (
            [s for s in column.slots if isinstance(s, Table)],
            entry.get("targets", list),
        )
        if len(targets) != len(keys):
            raise damaged(f"{column} has the wrong number of keys")
        for key, number in zip(keys, targets, strict=True):
            if number is not None:
                table = pick(self._rows, number, "targets").table
                is_meant = key is table or self.new._meanings.setdefault(key, table) is table
                if not (is_meant and issubclass(table.relation, key.relation)):
                    raise DataError(f"{column} leads to {key} in the schema, but to another table")
        self._fill(column, parts.slots(entry.items("blocks", int), column))

    def _fill(self, column: Column, slots: Iterable[NDArray[Any]]) -> None:
        data = self.new.column(column)
        for slot, values in enumerate(slots):
            stored = values
            if slot in data.key_slots:
                target = self.new.target(data, slot)
                count = 0 if target is None else target.count
                if values.min(initial=0) < NO_ROW or values.max(initial=NO_ROW) >= count:
                    raise damaged(f"{column} has a key that leads to no row")
                stored = values if target is None else target.positions_of(values)
            data.rows.put(data.places[slot].view(), stored.reshape(data.rows.shape))

    def _keep_recorded_data(self) -> None:
        """Scratch fields, and those in which a graph keeps the arrays that it loads."""
        outside = {outsider.target for outsider in outsiders.existing(self._old.tables)}
        for table, rows in self._old.tables.items():
            if rows in self._replaced:
                continue
            known: set[object] = {field._column for field in declared(table.relation).values()}
            for column, data in list(rows.columns.items()):
                targets = (self._old.target(data, slot) for slot in data.key_slots)
                is_ours = column not in known and column not in outside
                if is_ours and self._replaced.isdisjoint(targets):
                    self._fill(column, slots_by_id(self._old, data))


class _Parts:
    """The shares of a table's rows that were written apart, as by several ranks."""

    def __init__(self, reader: Reader, entries: list[Record], rows: TableData) -> None:
        self._reader, self._ids, what = reader, None, f"the list of rows of {rows.table}"
        self._counts = [entry.get("rows", int) for entry in entries]
        if not entries or sum(self._counts) != rows.count:
            raise damaged(f"the parts of {rows.table} do not add up to it")
        if any(entry.has("ids") for entry in entries):
            blocks = [entry.get("ids", int) for entry in entries]
            (self._ids,) = self._joined(blocks, [np.dtype(np.int32)], what)
            if not hints.is_permutation(self._ids, rows.count):
                raise damaged(f"{what} loses a row")

    def _joined(
        self, blocks: list[int], dtypes: list[np.dtype[Any]], what: str
    ) -> Iterator[NDArray[Any]]:
        if len(blocks) != len(self._counts):
            raise damaged(f"{what} has the wrong number of parts")
        pairs = zip(blocks, self._counts, strict=True)
        streams = [self._reader.arrays(block, dtypes, count, what) for block, count in pairs]
        # Being strict, zip takes each stream to its end, where its checksum is tested.
        return (p[0] if len(p) == 1 else np.concatenate(p) for p in zip(*streams, strict=True))

    def slots(self, blocks: list[int], column: Column) -> Iterator[NDArray[Any]]:
        """Sizes are checked at the call, so before the field takes any memory."""
        dtypes = [stored_as(slot).dtype for slot in column.slots]
        return map(self._by_id, self._joined(blocks, dtypes, column.name))

    def _by_id(self, values: NDArray[Any]) -> NDArray[Any]:
        if self._ids is None:
            return values
        result = np.empty_like(values)
        result[self._ids] = values
        return result


def _take_over(store: Store, new: Storage) -> None:
    """Sets and rows refer to a table's object, and graphs to a global's buffer, so those stay."""
    context, old = store._context, store._context.storage
    kept = {rows: old.tables.get(table, rows) for table, rows in new.tables.items()}
    tables = {table: kept[rows] for table, rows in new.tables.items()}
    sets = {t: Set[Any]._of(context, rows, None) for t, rows in tables.items()} | store._sets
    slicings = {kept[t]: s._replace(target=kept[s.target]) for t, s in new.slicings.items()}
    pins = old.pins | {kept[rows]: style for rows, style in new.pins.items()}
    registers = [
        (old.register(outsider.target), new.register(outsider.target))
        for outsider in outsiders.existing(())
        if isinstance(outsider.target, Register) and any(map(outsider.is_used, (old, new)))
    ]

    def exchange() -> None:
        for rows, stays in kept.items():
            vars(stays).update(vars(rows))
            for column in stays.columns.values():
                column.rows = stays
        for buffer, saved in registers:
            buffer.data[:] = saved.data
        old.tables, old.slicings, old.pins = tables, slicings, pins
        old._meanings, old._indices = new._meanings, {}
        old.epoch, old.upkeep = old.epoch + 1, None
        if any(map(is_view, tables)):
            upkeep_of(context)
        store._sets = {table: sets[table] for table in tables}

    complete(exchange)
