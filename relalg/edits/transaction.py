"""Generates the code for one transaction's state: its logs, and the rows it makes and deletes.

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
    """An error that an edit program may report, by its index in `Transaction.problems`."""

    error: type[RelalgError]
    message: str
    position: Position


class WriteLog:
    """An array to which a transaction appends entries. If it is full, the program stops."""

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


class _Allocation(NamedTuple):
    """A table's free stack height and next stable id: when the transaction began, and now."""

    first_top: Expr
    first_stable_id: Expr
    top: Local
    stable_id: Local


class Transaction:
    """Emits the steps of one transaction into a `Builder`."""

    escape: ir.Label  # leaving it undoes all that has been done so far

    def __init__(
        self, c: Builder, metadata: Metadata, room: Expr, columns: Mapping[Table, Sequence[Column]]
    ) -> None:
        """`columns` has the fields in use, for each table that may gain or lose rows."""
        self.c, self.metadata, self.room, self.columns = c, metadata, room, columns
        self.lists = LinkedLists(c, metadata)
        self.number = c.load(STATE, 0, ControlWord.TRANSACTION) + 2  # it makes up to two searches
        c.store(STATE, 0, self.number, first=ControlWord.TRANSACTION)
        self._allocations: dict[Table, _Allocation] = {}
        for table in columns:
            top, stable_id, _ = c.loads(metadata.counters(table), 0)
            self._allocations[table] = _Allocation(top, stable_id, c.var(top), c.var(stable_id))
        self._at_start = c.spot()
        self.logs: dict[Hashable, WriteLog] = {}
        self.problems: list[Problem] = []

    def log(self, key: Hashable, *slots: Scalar) -> WriteLog:
        """Give the log that `key` names, declaring it at its first use."""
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
        """Undo the transaction, and have the caller raise an error."""
        self.problems.append(Problem(error, message, position))
        self.stop(StopReason.PROBLEM, len(self.problems) - 1)

    @contextlib.contextmanager
    def undoable(self) -> Iterator[None]:
        """Open a block that a failure leaves. The code after the block must undo what came just
        before it."""
        outer = self.escape
        with self.c.scope() as self.escape:
            yield
        self.escape = outer

    def need(self, table: Table, count: Operand) -> None:
        """Stop the program unless a table has `count` free positions."""
        with self.c.when(self._allocations[table].top.get() < count):
            self.stop(StopReason.TABLE_FULL, self.metadata.tables.index(table))

    def create(self, table: Table, source: Expr | None = None) -> Expr:
        """Make a blank row, or a copy of `source`. There must be room: see `need`."""
        c, (_, _, top, stable_id) = self.c, self._allocations[table]
        top.set(top.get() - 1)
        row = c.load(self.metadata.free(table), top.get())
        self._prefetch(table, c.load(self.metadata.free(table), (top.get() - _AHEAD).max(0)))
        c.store(self.metadata.records(table), row, stable_id.get(), 0, 0)
        stable_id.set(stable_id.get() + 1)
        for column in self.columns[table]:
            blank = [NO_ROW if isinstance(kind, Table) else 0 for kind in column.slots]
            c.store(column, row, *(blank if source is None else c.loads(column, source)))
        return row

    def _prefetch(self, table: Table, row: Expr) -> None:
        """Prefetch a free position. Stores land in order, so one that misses the cache would hold
        up all after it."""
        for column in (self.metadata.records(table), *self.columns[table]):
            self.c.prefetch(column, row)
        for listing in self.metadata.held_by(table):
            if not listing.stands_by:
                self.c.prefetch(self.metadata.links(listing), row << listing.shift)

    def delete(self, table: Table, row: Expr) -> None:
        with self.c.when(~self.is_gone(table, row)):
            self.deleted(table).add(row)
            self.c.store(self.metadata.records(table), row, self.number, first=MARK)

    def deleted(self, table: Table) -> WriteLog:
        return self.log(("deleted", table))

    def is_new(self, table: Table, row: Expr) -> Expr:
        if table not in self._allocations:
            return self.c.value(False, Scalar.BOOL)
        return self.lists.stable_id(table, row) >= self._allocations[table].first_stable_id

    def is_gone(self, table: Table, row: Expr) -> Expr:
        if table not in self._allocations:
            return self.c.value(False, Scalar.BOOL)
        return self.c.load(self.metadata.records(table), row, MARK).eq(
            0 if is_view(table) else self.number
        )

    @contextlib.contextmanager
    def each_new(self, table: Table) -> Iterator[Expr]:
        """Loop over the new rows in the order of their making, including those deleted since."""
        c, allocation = self.c, self._allocations[table]
        with c.range(0, allocation.first_top - allocation.top.get()) as i:
            yield c.load(self.metadata.free(table), allocation.first_top - 1 - i)

    def link(self, table: Table, row: Expr, *, is_fresh: bool = False) -> None:
        for listing in self.metadata.held_by(table):
            self.lists.link(
                listing, row, is_fresh=is_fresh, is_last=is_fresh and not is_view(table)
            )

    def unlink(self, table: Table, row: Expr) -> None:
        for listing in reversed(self.metadata.held_by(table)):
            self.lists.unlink(listing, row)

    def note_change(self, table: Table, row: Expr) -> None:
        self.c.store(self.metadata.changed(table), row >> (PAGE.bit_length() - 1), 1)

    def commit(self) -> None:
        c, metadata = self.c, self.metadata
        c.store(STATE, 0, c.load(STATE, 0, ControlWord.APPLIED) + 1, first=ControlWord.APPLIED)
        for table, allocation in self._allocations.items():
            with self.each_new(table) as row:
                self.note_change(table, row)
            edits = allocation.first_top - allocation.top.get() + self.deleted(table).length.get()
            with self.deleted(table).each() as (_, (row,)):
                self.note_change(table, row)
                c.store(metadata.records(table), row, -1, first=STABLE_ID)
                c.store(metadata.free(table), allocation.top.get(), row)
                allocation.top.set(allocation.top.get() + 1)
            edits = c.load(metadata.counters(table), 0, EDITS) + edits.to(Scalar.I64)
            c.store(
                metadata.counters(table),
                0,
                allocation.top.get(),
                allocation.stable_id.get(),
                edits,
                first=TOP,
            )
