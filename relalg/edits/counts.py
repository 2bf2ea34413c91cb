"""Generates code that maintains views incrementally, by the counting algorithm.

Each row of a view counts the emits that make it, and lives while there are any. A transaction logs
the emits that it loses and gains. Most cancel or repeat, so they are summed by their keys, in a
hash table, before any row is looked for.
"""

from __future__ import annotations

from collections.abc import Sequence

from relalg.constraints.schema import Schema
from relalg.edits.lists import LONGEST_WALK
from relalg.edits.metadata import MARK, Listing
from relalg.edits.transaction import Transaction, WriteLog
from relalg.primitives.arrays import integers
from relalg.staging.ir.builder import Expr, Local
from relalg.staging.ir.types import Inverse, Scalar, Table
from relalg.typed.schemas import is_view

BUCKETS = integers("buckets of emits")
SPREAD, MOST_SPREAD = 16, 1 << 24  # buckets for each of so many entries that a log has room for
_STEP, _BUCKET, _EARLIER, _KEYS = range(4)  # an entry; `_EARLIER` is the next in its bucket
_MIXER = 0x2C1B3C6D


def lookups(schema: Schema, view: Table) -> list[Inverse]:
    """Give the inverses through which a view's rows are found: that of its first key, and round a
    hub those of the others."""
    return [Inverse(((key.column, key.slot),)) for key in schema.views[view]]


def buckets(room: int) -> int:
    """Give the size of the hash table, for logs of `room` entries."""
    return min(room, MOST_SPREAD) * SPREAD


def bucket_of(tx: Transaction, keys: Sequence[Expr]) -> Expr:
    mixed = tx.c.value(0)
    for key in keys:
        mixed = (mixed + key) * _MIXER
    return (mixed ^ (mixed >> 15)) & (tx.room.min(MOST_SPREAD) * SPREAD - 1)


class Counts:
    """The changes that one transaction makes to the counts of its views' rows."""

    def __init__(self, tx: Transaction) -> None:
        self._tx, self._c = tx, tx.c
        self._keys = {view: tx.metadata.schema.views[view] for view in tx.columns if is_view(view)}

    def _find(self, view: Table, keys: Sequence[Expr]) -> Expr:
        c, tx, found, slots = self._c, self._tx, self._c.var(-1), self._keys[view]
        first, *others = map(tx.metadata.listing, lookups(tx.metadata.schema, view))

        def step(listing: Listing, cursor: Local) -> None:
            c.leave_if((row := cursor.get()) < 0, done)
            pairs = zip(slots, keys, strict=True)
            with c.when(c.every([c.load(k.column, row, k.slot).eq(key) for k, key in pairs])):
                found.set(row)
                c.leave(done)
            cursor.set(tx.lists.next(listing, row))

        are_old = [~tx.is_new(slot.target, key) for slot, key in zip(slots, keys, strict=True)]
        with c.when(c.every(are_old)), c.scope() as done:
            cursors = [c.var(tx.lists.first(first, keys[0]))]
            with c.range(0, LONGEST_WALK):
                step(first, cursors[0])
            # The row would be in every key's list, so the shortest of them bounds the search.
            tx.lists.list_twice(first, keys[0])
            cursors += (c.var(tx.lists.first(*pair)) for pair in zip(others, keys[1:], strict=True))
            with c.loop():
                for listing, cursor in zip((first, *others), cursors, strict=True):
                    step(listing, cursor)
        return found.get()

    def _emits(self, view: Table) -> WriteLog:
        return self._tx.log(("emits", view), *[Scalar.I32] * (_KEYS + len(self._keys[view])))

    def lose(self, view: Table, keys: Sequence[Expr]) -> None:
        """Log an emit that no longer happens. Rows are mostly gained beside those lost, so it also
        prefetches what a gain will touch."""
        metadata, target = self._tx.metadata, self._keys[view][0].target
        self._c.prefetch(metadata.records(target), keys[0])
        for listing in (x for x in metadata.listings if x.target is target and not x.stands_by):
            self._c.prefetch(metadata.ends(listing), keys[0])
        self._emits(view).add(-1, bucket_of(self._tx, keys), 0, *keys)

    def gain(self, view: Table, keys: Sequence[Expr]) -> None:
        self._emits(view).add(1, bucket_of(self._tx, keys), 0, *keys)

    def _add(self, view: Table, row: Expr, step: Expr) -> Expr:
        records = self._tx.metadata.records(view)
        count = self._c.load(records, row, MARK) + step
        self._c.store(records, row, count, first=MARK)
        return count

    def _sum(self, log: WriteLog) -> None:
        """Leave one entry for each distinct row.

        The buckets are never cleared: one is in use only if the entry that it names agrees.
        """
        c, kept = self._c, self._c.var(0)
        with log.each() as (_, (step, bucket, _, *keys)), c.scope() as summed:
            named, last = c.load(BUCKETS, bucket), c.var(-1)
            is_kept = named.to(Scalar.U32) < kept.get().to(Scalar.U32)
            with c.when(is_kept & c.load(log.array, is_kept.pick(named, 0), _BUCKET).eq(bucket)):
                last.set(named)
                at = c.var(named)
                with c.loop() as absent:
                    total, _, earlier, *theirs = c.loads(log.array, at.get())
                    with c.when(c.every(list(map(Expr.eq, keys, theirs)))):
                        c.store(log.array, at.get(), total + step, first=_STEP)
                        c.leave(summed)
                    c.leave_if(earlier < 0, absent)
                    at.set(earlier)
            c.store(log.array, kept.get(), step, bucket, last.get(), *keys)
            c.store(BUCKETS, bucket, kept.get())
            kept.set(kept.get() + 1)
        log.length.set(kept.get())

    def reserve(self) -> None:
        """Sum the logs, drop the entries that change no count, and check that there is room for the
        new rows. Call it once all emits are logged."""
        c = self._c
        for view in self._keys:
            log, kept, gains = self._emits(view), c.var(0), c.var(0)
            self._sum(log)
            with log.each() as (_, entry):
                c.store(log.array, kept.get(), *entry)
                kept.set(kept.get() + entry[_STEP].ne(0).pick(1, 0))
                gains.set(gains.get() + (entry[_STEP] > 0).pick(1, 0))
            log.length.set(kept.get())
            self._tx.need(view, gains.get())

    def apply(self) -> None:
        """Update the counts, creating and deleting rows of the views. Each entry's first key is
        replaced by its row, for `undo`."""
        c, tx = self._c, self._tx
        for view, slots in self._keys.items():
            with self._emits(view).each() as (at, (step, _, _, *keys)), c.scope() as done:
                row = self._find(view, keys)
                with c.when(row < 0):
                    new = tx.create(view)
                    for slot, key in zip(slots, keys, strict=True):
                        c.store(slot.column, new, key, first=slot.slot)
                    c.store(tx.metadata.records(view), new, step, first=MARK)
                    c.store(self._emits(view).array, at, new, first=_KEYS)
                    tx.link(view, new, is_fresh=True)
                    c.leave(done)
                c.store(self._emits(view).array, at, row, first=_KEYS)
                with c.when(self._add(view, row, step).eq(0)):
                    tx.deleted(view).add(row)  # there is room, since there was for the emits
                    tx.unlink(view, row)

    def undo(self) -> None:
        tx = self._tx
        for view in self._keys:
            with tx.deleted(view).each() as (_, (row,)):
                tx.link(view, row)
            with self._emits(view).each() as (_, (step, _, _, row, *_)):
                self._add(view, row, 0 - step)
            with tx.each_new(view) as row:
                tx.unlink(view, row)
