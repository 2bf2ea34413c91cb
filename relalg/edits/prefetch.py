"""Generates code that prefetches what the next transactions are likely to touch.

A transaction follows its lists one node at a time, and so waits for memory at each. Here the lists
round a batch of rows are followed side by side, and the waits overlap. Nothing is changed.
"""

from __future__ import annotations

from relalg.edits.lists import NEXT
from relalg.edits.metadata import STABLE_ID, STATE, WORK, ControlWord, Listing, Metadata
from relalg.edits.needs import EditNeeds
from relalg.primitives.arrays import integers
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Table

QUEUE = integers("prefetched nodes")
QUEUE_LENGTH = 1024  # which also bounds the time that long lists take
_BATCH = 32  # rows of the work
_MOST_SLOTS = 4  # of a field: a wider one is not worth its instructions
_LEAST_WORK = 256  # rows
_LEAST_APPLIED = 4  # in a batch: a transaction that aborts has seldom touched much


class Prefetcher:
    """Prefetches for a batch of rows at a time. Make it before the loop over the work list."""

    def __init__(self, c: Builder, metadata: Metadata, needs: EditNeeds, table: Table) -> None:
        self._c, self._metadata, self._table = c, metadata, table
        # Lists that no query uses are seldom walked to their ends.
        self._listings = [metadata.listing(x) for x, is_queried in needs.inverses if is_queried]
        used = [column for part in needs.parts for column in part.effects.columns]
        listed = [column for each in self._listings for column, _ in each.inverse.keys]
        self._columns = list(dict.fromkeys([*used, *listed]))
        self._keys = [
            key
            for key in metadata.schema.keys
            if key.column.table is table and key.column in self._columns
        ]
        self._applied = c.var(c.load(STATE, 0, ControlWord.APPLIED))

    def look_ahead(self, cursor: Expr, count: Expr) -> None:
        c = self._c
        with c.when((cursor & (_BATCH - 1)).eq(0) & (count >= _LEAST_WORK)):
            applied, stop = (
                c.load(STATE, 0, ControlWord.APPLIED),
                (count - cursor).min(_BATCH) + cursor,
            )
            with c.range(stop, (count - stop).min(_BATCH) + stop) as i:
                self._fetch(self._table, c.load(WORK, i))
            with c.when(applied - self._applied.get() >= _LEAST_APPLIED):
                for listing in self._listings:
                    self._follow(listing, cursor, stop)
            self._applied.set(applied)

    def _fetch(self, table: Table, row: Expr) -> None:
        if table in self._metadata.tables:
            self._c.prefetch(self._metadata.records(table), row)
        for column in (each for each in self._columns if each.table is table):
            for slot in range(min(len(column.slots), _MOST_SLOTS)):
                self._c.prefetch(column, row, slot)

    def _follow(self, listing: Listing, first: Expr, stop: Expr) -> None:
        """Walk, breadth first, the lists of a batch's rows and of the rows that their keys lead
        to."""
        c, metadata, target = self._c, self._metadata, listing.target
        keys = [key for key in self._keys if key.target is target][: QUEUE_LENGTH // _BATCH - 2]
        if not keys and target is not self._table:
            return
        length = c.var(0)

        def add(value: Expr, is_wanted: Expr) -> None:
            c.store(QUEUE, length.get(), value)
            length.set(length.get() + is_wanted.pick(1, 0))

        def reach(node: Expr) -> None:
            c.prefetch(metadata.links(listing), node.max(0))
            add(node, node >= 0)

        latest = [c.var(-1) for _ in keys]
        with c.range(first, stop) as i:
            row, stable_id = c.loads(WORK, i)
            is_there = c.load(metadata.records(self._table), row, STABLE_ID).eq(stable_id)
            if target is self._table:
                add(row, is_there)
            for key, before in zip(keys, latest, strict=True):
                value = is_there.pick(c.load(key.column, row, key.slot), before.get())
                c.prefetch(metadata.ends(listing), value.max(0))
                add(value, (value >= 0) & value.ne(before.get()))
                before.set(value)
        targets = length.get()
        length.set(0)
        with c.range(0, targets) as i:
            self._fetch(target, row := c.load(QUEUE, i))
            reach(c.load(metadata.ends(listing), row, NEXT))
        at = c.var(0)
        with c.loop() as done:
            c.leave_if((at.get() >= length.get()) | (length.get() >= QUEUE_LENGTH), done)
            node = c.load(QUEUE, at.get())
            self._fetch(listing.inverse.table, node >> listing.shift)
            reach(c.load(metadata.links(listing), node, NEXT))
            at.set(at.get() + 1)
