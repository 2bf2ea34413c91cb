"""Generates code that logs an operation's writes to old rows and globals, applies them, and may
undo them.

Applying a write swaps the logged value with the stored one, so the redo log becomes an undo log.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from relalg.edits.transaction import Transaction, WriteLog
from relalg.staging import ir
from relalg.staging.ir.builder import Expr
from relalg.staging.ir.types import NO_ROW, Column, Register, Scalar, Table, stored_as

Write = ir.StoreField | ir.StoreGlobal
_VALUE = 2  # an entry is a row, the number of the write that made it, and a value


class LoggedSlots(NamedTuple):
    """The slots that share a log: a field's keys, or its numbers of one type."""

    owner: Column | Register
    type: Scalar
    holds_keys: bool


def _target(write: Write) -> LoggedSlots:
    owner = write.column if isinstance(write, ir.StoreField) else write.register
    kind = owner.slots[write.slot]
    return LoggedSlots(owner, stored_as(kind), isinstance(kind, Table))


class Writes:
    """One transaction's write logs. `made` has the IR's stores for each log, by their numbers."""

    def __init__(self, tx: Transaction, *, is_checked: bool) -> None:
        self._tx, self._c, self._is_checked = tx, tx.c, is_checked
        self._turns, self._turn = tx.c.var(0), tx.c.value(0)
        self.made: dict[LoggedSlots, list[Write]] = {}

    def log(self, target: LoggedSlots) -> WriteLog:
        return self._tx.log(target, Scalar.I32, Scalar.I32, target.type)

    def turns(self, target: LoggedSlots) -> WriteLog:
        """For each entry of a checked log, the turn of the innermost loop that made it."""
        return self._tx.log(("turns", target))

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        outer, self._turn = self._turn, self._turns.get() + 1
        self._turns.set(self._turn)
        yield
        self._turn = outer

    def add(self, write: Write, row: Expr, value: Expr) -> None:
        sites = self.made.setdefault(_target(write), [])
        self.log(_target(write)).add(row, len(sites), value)
        if self._is_checked:
            self.turns(_target(write)).add(self._turn)
        sites.append(write)

    def about(self, site: Expr, values: list[int]) -> Expr:
        """Look up `values[site]` at run time, where `site` is the number of a write."""
        if len(set(values)) == 1:
            return self._c.value(values[0])
        numbers = tuple(map(Scalar.I32.dtype.type, values))
        return self._c.compute(ir.Lookup(Scalar.I32, numbers, args=(site.node,)))

    @contextlib.contextmanager
    def landing(
        self, target: LoggedSlots, *, backwards: bool = False
    ) -> Iterator[tuple[Expr, list[Expr]]]:
        """Loop over a log's entries, except those for rows that the transaction deletes."""
        with self.log(target).each(backwards=backwards) as (at, entry):
            if isinstance(target.owner, Register):
                yield at, entry
            else:
                with self._c.when(~self._tx.is_gone(target.owner.table, entry[0])):
                    yield at, entry

    def exchange(self, *, backwards: bool) -> None:
        """Swap each entry's value with the one in its place, keeping the lists right."""
        c = self._c
        for target, sites in self.made.items():
            slots = [write.slot for write in sites]
            with self.landing(target, backwards=backwards) as (at, (row, site, value)):
                for slot in sorted(set(slots)):
                    with c.when(self.about(site, slots).eq(slot)):
                        old = self._replace(target, slot, row, value)
                        c.store(self.log(target).array, at, old, first=_VALUE)
        self._relink()

    def _relink(self) -> None:
        for target in self.made:
            listings = [
                x for x in self._tx.metadata.listings if target.owner in dict(x.inverse.keys)
            ]
            if target.holds_keys and listings:
                latest = self._c.var(NO_ROW)  # a field's slots are mostly written together
                with self.landing(target) as (_, (row, _, _)), self._c.when(row.ne(latest.get())):
                    latest.set(row)
                    for listing in listings:
                        self._tx.lists.link(listing, row)

    def _replace(self, target: LoggedSlots, slot: int, row: Expr, value: Expr) -> Expr:
        c, owner = self._c, target.owner
        if isinstance(owner, Register):
            old = c.compute(ir.LoadGlobal(target.type, owner, slot))
            c.emit(ir.StoreGlobal(owner, slot, args=(value.node,)))
        else:
            old = c.load(owner, row, slot)
            for listing in self._tx.metadata.listings:
                if (owner, slot) in (keys := listing.inverse.keys):
                    with c.when(old.ne(value)):
                        self._tx.lists.unlink(listing, row, keys.index((owner, slot)))
            c.store(owner, row, value, first=slot)
            self._tx.note_change(owner.table, row)
        return old
