"""Code that keeps views: each row counts the emits that make it, and lives while there are any."""

from __future__ import annotations

from collections.abc import Sequence

from relalg.bulk.code import X
from relalg.edits.books import MARK
from relalg.edits.schema import Schema, is_view
from relalg.edits.transaction import Log, Transaction
from relalg.staging.types import NO_ROW, Inverse, Scalar, Table

_FEW = 32  # losses, each of which is compared with every gain


def lookup(schema: Schema, view: Table) -> Inverse:
    """A view's row is found among those that share its first key."""
    first = schema.views[view][0]
    return Inverse(((first.column, first.slot),))


class Counts:
    def __init__(self, tx: Transaction) -> None:
        self._tx, self._c = tx, tx.c
        self._keys = {view: tx.books.schema.views[view] for view in tx.columns if is_view(view)}

    def _find(self, view: Table, keys: Sequence[X]) -> X:
        c, books, found = self._c, self._tx.books, self._c.var(-1)
        listing = books.listing(lookup(books.schema, view))
        # A row whose second key is new is new itself, and at the end of the list, sorted or not.
        is_recent = len(keys) > 1 and self._keys[view][1].target in self._tx.columns
        only_new = self._tx.is_new(self._keys[view][1].target, keys[1]) if is_recent else None
        with c.scope() as done, self._tx.lists.each(listing, keys[0], backwards=True) as row:
            if only_new is not None:
                with c.when(only_new):
                    c.leave_if(~self._tx.is_new(view, row), done)
            rest = zip(self._keys[view][1:], keys[1:], strict=True)
            with c.when(c.every([c.load(k.column, row, k.slot).eq(key) for k, key in rest])):
                found.set(row)
                c.leave(done)
        return found.get()

    def _lost(self, view: Table) -> Log:
        return self._tx.log(("lost", view), *[Scalar.I32] * len(self._keys[view]))

    def _gained(self, view: Table) -> Log:
        return self._tx.log(("gained", view), *[Scalar.I32] * len(self._keys[view]))

    def lose(self, view: Table, keys: Sequence[X]) -> None:
        self._lost(view).add(*keys)

    def gain(self, view: Table, keys: Sequence[X]) -> None:
        self._gained(view).add(*keys)

    def _add(self, view: Table, row: X, step: int) -> X:
        records = self._tx.books.records(view)
        count = self._c.load(records, row, MARK) + step
        self._c.store(records, row, count, first=MARK)
        return count

    def cancel(self) -> None:
        """Strike out the losses that gains make up for, which then need no search."""
        c = self._c
        for view in self._keys:
            lost, gained = self._lost(view), self._gained(view)
            with (
                c.when(lost.length.get() <= _FEW),
                lost.each() as (at, keys),
                c.scope() as done,
                gained.each() as (other, theirs),
                c.when(c.every(list(map(X.eq, keys, theirs)))),
            ):
                c.store(lost.array, at, NO_ROW)
                c.store(gained.array, other, NO_ROW)
                c.leave(done)

    def reserve(self) -> None:
        for view in self._keys:
            self._tx.need(view, self._gained(view).length.get())

    def apply(self) -> None:
        """Gains come first, so that a row which is both lost and gained stays the row it was.

        Each entry's first key is replaced by its row, for `undo`.
        """
        c, tx = self._c, self._tx
        for view, slots in self._keys.items():
            with self._gained(view).each() as (at, keys), c.when(keys[0] >= 0):
                found = c.var(self._find(view, keys))
                with c.when(found.get() < 0):
                    found.set(row := tx.create(view))
                    for slot, key in zip(slots, keys, strict=True):
                        c.store(slot.column, row, key, first=slot.slot)
                    tx.link(view, row)
                self._add(view, found.get(), 1)
                c.store(self._gained(view).array, at, found.get())
            with self._lost(view).each() as (at, keys), c.when(keys[0] >= 0):
                c.store(self._lost(view).array, at, row := self._find(view, keys))
                with c.when(self._add(view, row, -1).eq(0)):
                    tx.deleted(view).add(row)  # there is room, since there was for the losses
                    tx.unlink(view, row)

    def undo(self) -> None:
        tx = self._tx
        for view in self._keys:
            with tx.deleted(view).each() as (_, (row,)):
                tx.link(view, row)
            for log, step in (self._lost(view), 1), (self._gained(view), -1):
                with log.each() as (_, (row, *_)), self._c.when(row >= 0):
                    self._add(view, row, step)
            with tx.each_new(view) as row:
                tx.unlink(view, row)
