"""The code of one transaction's bookkeeping: its logs, and the rows that it makes and deletes.

A new row is a free position that nothing leads to yet, so it is written in place. Counters are
variables until the commit. So a transaction that stops before it applies its logs leaves no trace.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from relalg.edits.lists import LinkedLists
from relalg.edits.metadata import (
    EDITS,
    MARK,
    PAGE,
    STABLE_ID,
    STATE,
    TOP,
    ControlWord,
    Metadata,
    StopReason,
)
from relalg.primitives.arrays import array
from relalg.staging import ir
from relalg.staging.errors import RelalgError
from relalg.staging.ir.builder import Builder, Expr, Local, Operand
from relalg.staging.ir.types import NO_ROW, Column, Scalar, Table
from relalg.staging.source import Position
from relalg.typed.schemas import is_view

_AHEAD = 24  # how far down the free stack a position is fetched


class Problem(NamedTuple):
    error: type[RelalgError]
    message: str
    position: Position


class WriteLog:
    def __init__(self, tx: Transaction, column: Column, length: Local) -> None:
        self._tx, self.array, self.length = tx, column, length

    def add(self, *item: Operand) -> None:
        c, at = self._tx.c, self.length.get()
        with c.when(at >= self._tx.room):
            self._tx.stop(StopReason.LOG_FULL)
        c.store(self.array, at, *item)
        self.length.set(at + 1)

    @contextlib.contextmanager
    def each(self, *, backwards: bool = False) -> Iterator[tuple[Expr, list[Expr]]]:
        c, length = self._tx.c, self.length.get()
        with c.range(0, length) as i:
            at = length - 1 - i if backwards else i
            yield at, c.loads(self.array, at)


class _Supply(NamedTuple):
    """A table's free stack and stable ids: as they were, and as they are."""

    first_top: Expr
    first_stable_id: Expr
    top: Local
    stable_id: Local


class Transaction:
    escape: ir.Label  # leaving it undoes all that has been done so far

    def __init__(
        self, c: Builder, metadata: Metadata, room: Expr, columns: Mapping[Table, Sequence[Column]]
    ) -> None:
        """`columns` has the fields in use, for each table that may gain or lose rows."""
        self.c, self.metadata, self.room, self.columns = c, metadata, room, columns
        self.lists = LinkedLists(c, metadata)
        self.number = c.load(STATE, 0, ControlWord.TRANSACTION) + 2  # it makes up to two searches
        c.store(STATE, 0, self.number, first=ControlWord.TRANSACTION)
        self._supplies: dict[Table, _Supply] = {}
        for table in columns:
            top, stable_id, _ = c.loads(metadata.counters(table), 0)
            self._supplies[table] = _Supply(top, stable_id, c.var(top), c.var(stable_id))
        self._at_start = c.spot()
        self.logs: dict[Hashable, WriteLog] = {}
        self.problems: list[Problem] = []

    def log(self, key: Hashable, *slots: Scalar) -> WriteLog:
        if key not in self.logs:
            length = ir.Variable(Scalar.I32)
            self._at_start(ir.Assign(length, args=(self.c.value(0).node,)))
            column = array(f"log {len(self.logs)}", *slots or [Scalar.I32])
            self.logs[key] = WriteLog(self, column, Local(self.c, length))
        return self.logs[key]

    def stop(self, status: StopReason, detail: int = 0) -> None:
        self.c.store(STATE, 0, status, detail, first=ControlWord.STATUS)
        self.c.leave(self.escape)

    def refuse(self, error: type[RelalgError], message: str, position: Position) -> None:
        self.problems.append(Problem(error, message, position))
        self.stop(StopReason.PROBLEM, len(self.problems) - 1)

    @contextlib.contextmanager
    def undoable(self) -> Iterator[None]:
        """A block after which stands the code that undoes what came just before it."""
        outer = self.escape
        with self.c.scope() as self.escape:
            yield
        self.escape = outer

    def need(self, table: Table, count: Operand) -> None:
        with self.c.when(self._supplies[table].top.get() < count):
            self.stop(StopReason.TABLE_FULL, self.metadata.tables.index(table))

    def create(self, table: Table, source: Expr | None = None) -> Expr:
        """There must be room: see `need`."""
        c, (_, _, top, stable_id) = self.c, self._supplies[table]
        top.set(top.get() - 1)
        row = c.load(self.metadata.free(table), top.get())
        self._warm(table, c.load(self.metadata.free(table), (top.get() - _AHEAD).max(0)))
        c.store(self.metadata.records(table), row, stable_id.get(), 0, 0)
        stable_id.set(stable_id.get() + 1)
        for column in self.columns[table]:
            blank = [NO_ROW if isinstance(kind, Table) else 0 for kind in column.slots]
            c.store(column, row, *(blank if source is None else c.loads(column, source)))
        return row

    def _warm(self, table: Table, row: Expr) -> None:
        """Stores land in order, so one that misses the cache would hold up all after it."""
        for column in (self.metadata.records(table), *self.columns[table]):
            self.c.prefetch(column, row)
        for listing in self.metadata.held_by(table):
            self.c.prefetch(self.metadata.links(listing), row << listing.shift)

    def delete(self, table: Table, row: Expr) -> None:
        with self.c.when(~self.is_gone(table, row)):
            self.deleted(table).add(row)
            self.c.store(self.metadata.records(table), row, self.number, first=MARK)

    def deleted(self, table: Table) -> WriteLog:
        return self.log(("deleted", table))

    def is_new(self, table: Table, row: Expr) -> Expr:
        if table not in self._supplies:
            return self.c.value(False, Scalar.BOOL)
        return self.lists.stable_id(table, row) >= self._supplies[table].first_stable_id

    def is_gone(self, table: Table, row: Expr) -> Expr:
        if table not in self._supplies:
            return self.c.value(False, Scalar.BOOL)
        return self.c.load(self.metadata.records(table), row, MARK).eq(
            0 if is_view(table) else self.number
        )

    @contextlib.contextmanager
    def each_new(self, table: Table) -> Iterator[Expr]:
        """In the order of their making, those that are gone again included."""
        c, supply = self.c, self._supplies[table]
        with c.range(0, supply.first_top - supply.top.get()) as i:
            yield c.load(self.metadata.free(table), supply.first_top - 1 - i)

    def link(self, table: Table, row: Expr, *, is_fresh: bool = False) -> None:
        for listing in self.metadata.held_by(table):
            self.lists.link(
                listing, row, is_fresh=is_fresh, is_last=is_fresh and not is_view(table)
            )

    def unlink(self, table: Table, row: Expr) -> None:
        for listing in self.metadata.held_by(table):
            self.lists.unlink(listing, row)

    def note_change(self, table: Table, row: Expr) -> None:
        self.c.store(self.metadata.changed(table), row >> (PAGE.bit_length() - 1), 1)

    def commit(self) -> None:
        c, metadata = self.c, self.metadata
        c.store(STATE, 0, c.load(STATE, 0, ControlWord.APPLIED) + 1, first=ControlWord.APPLIED)
        for table, supply in self._supplies.items():
            with self.each_new(table) as row:
                self.note_change(table, row)
            edits = supply.first_top - supply.top.get() + self.deleted(table).length.get()
            with self.deleted(table).each() as (_, (row,)):
                self.note_change(table, row)
                c.store(metadata.records(table), row, -1, first=STABLE_ID)
                c.store(metadata.free(table), supply.top.get(), row)
                supply.top.set(supply.top.get() + 1)
            edits = c.load(metadata.counters(table), 0, EDITS) + edits.to(Scalar.I64)
            c.store(
                metadata.counters(table),
                0,
                supply.top.get(),
                supply.stable_id.get(),
                edits,
                first=TOP,
            )
