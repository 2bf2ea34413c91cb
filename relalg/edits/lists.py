"""Generates code that walks and changes inverses in the form that they have during edits.

That is a doubly linked list of referrers for each target, since CSR cannot be changed in place. A
node is one key slot of one row: its number is the row's position, shifted, plus the slot's index.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from relalg.edits.metadata import STABLE_ID, UNLINKED, WORK, Listing, Metadata
from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Table
from relalg.typed.schemas import is_view

_FIRST = NEXT = 0
_LAST = _PREVIOUS = 1


class LinkedLists:
    def __init__(self, code: Builder, metadata: Metadata) -> None:
        self._c, self._metadata = code, metadata

    @contextlib.contextmanager
    def each(self, listing: Listing, target: Expr) -> Iterator[Expr]:
        """Loop over the rows that refer to `target`."""
        c = self._c
        cursor = c.var(c.load(self._metadata.ends(listing), target, _FIRST))
        with c.loop() as done:
            node = cursor.get()
            c.leave_if(node < 0, done)
            cursor.set(c.load(self._metadata.links(listing), node, NEXT))
            yield node >> listing.shift

    def stable_id(self, table: Table, row: Expr) -> Expr:
        return self._c.load(self._metadata.records(table), row, STABLE_ID)

    def precedes(self, table: Table, a: Expr, b: Expr) -> Expr:
        """Test whether row `a` comes before row `b` in id order. A view's rows compare by keys."""
        if not is_view(table):
            return self.stable_id(table, a) < self.stable_id(table, b)
        found: Expr | None = None
        for column, slot, target, _ in reversed(self._metadata.schema.views[table]):
            x, y = (self.stable_id(target, self._c.load(column, row, slot)) for row in (a, b))
            found = x < y if found is None else (x < y) | (x.eq(y) & found)
        assert found is not None
        return found

    def _nodes(self, listing: Listing, row: Expr) -> list[tuple[Expr, Expr]]:
        """Give the list node and the key of each of a row's slots."""
        keys = [self._c.load(column, row, slot) for column, slot in listing.inverse.keys]
        return [((row << listing.shift) + i, key) for i, key in enumerate(keys)]

    def link(
        self, listing: Listing, row: Expr, *, is_fresh: bool = False, is_last: bool = False
    ) -> None:
        """Enter a row in the list of each of its keys, unless one of its slots has it there.

        One that `is_fresh` is in no list yet.
        """
        c, ends, links = self._c, self._metadata.ends(listing), self._metadata.links(listing)
        nodes = self._nodes(listing, row)
        for i, (node, key) in enumerate(nodes):
            if is_fresh:
                absent = [k.ne(key) for _, k in nodes[:i]]
            else:
                absent = [k.ne(key) | c.load(links, n, _PREVIOUS).eq(UNLINKED) for n, k in nodes]
            with c.when(c.every([key >= 0, *absent])):
                before, after = c.var(c.load(ends, key, _LAST)), c.var(-1)
                if listing.is_sorted and not is_last:
                    with c.loop() as found:
                        other = before.get()
                        c.leave_if(other < 0, found)
                        table = listing.inverse.table
                        c.leave_if(self.precedes(table, other >> listing.shift, row), found)
                        after.set(other)
                        before.set(c.load(links, other, _PREVIOUS))
                c.store(links, node, after.get(), before.get())
                self._join(listing, key, before.get(), after.get(), node, node)

    def unlink(self, listing: Listing, row: Expr, only: int | None = None) -> None:
        """Take out a row, or `only` one slot. Its keys must be those with which it went in."""
        c, links = self._c, self._metadata.links(listing)
        nodes = self._nodes(listing, row)
        for node, key in nodes if only is None else [nodes[only]]:
            after, before = c.loads(links, node)
            with c.when(before.ne(UNLINKED)):
                c.store(links, node, UNLINKED, first=_PREVIOUS)
                self._join(listing, key, before, after, after, before)

    def _join(
        self, listing: Listing, key: Expr, before: Expr, after: Expr, onward: Expr, back: Expr
    ) -> None:
        """Point the node `before` to `onward`, and the node `after` to `back`."""
        c, ends, links = self._c, self._metadata.ends(listing), self._metadata.links(listing)
        for node, slot, value in (before, NEXT, onward), (after, _PREVIOUS, back):
            with c.when(node < 0):
                c.store(ends, key, value, first=slot)
            with c.when(node >= 0):
                c.store(links, node, value, first=slot)


def build(metadata: Metadata, listing: Listing) -> ir.Program:
    """Make the program that fills empty lists from `WORK`, whose rows must be in id order."""
    c = Builder("task")
    with c.range(0, c.parameter(name="count")) as i:
        LinkedLists(c, metadata).link(listing, c.load(WORK, i), is_fresh=True, is_last=True)
    return c.program("lists")
