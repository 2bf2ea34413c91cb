"""Generates code that walks and changes inverses in the form that they have during edits.

That is a doubly linked list of referrers for each target, since CSR cannot be changed in place. A
node is one key slot of one row: its number is the row's position, shifted, plus the slot's index.

No step walks far along a list, so that edits round a hub take linear time. A row whose place is far
from the end goes at the end, and the list is sorted when a query next needs its order.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager

from relalg.edits.metadata import STABLE_ID, UNLINKED, WORK, Listing, Metadata
from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Table
from relalg.typed.schemas import is_view

_FIRST = NEXT = 0
_LAST = _PREVIOUS = 1
LONGEST_WALK = 32  # nodes
# A first node's previous is -1 less these flags, which pass from each first node to the next.
_UNSORTED, _LISTED_TWICE = 2, 4


class LinkedLists:
    def __init__(self, code: Builder, metadata: Metadata) -> None:
        self._c, self._metadata = code, metadata

    def first(self, listing: Listing, target: Expr) -> Expr:
        return self._c.load(self._metadata.ends(listing), target, _FIRST)

    def next(self, listing: Listing, node: Expr) -> Expr:
        return self._c.load(self._metadata.links(listing), node, NEXT)

    @contextlib.contextmanager
    def each(self, listing: Listing, target: Expr, *, in_order: bool = False) -> Iterator[Expr]:
        """Loop over the rows that refer to `target`."""
        c = self._c
        if in_order:
            with self._if_flagged(listing, target, _UNSORTED):
                self._sort(listing, target)
        cursor = c.var(self.first(listing, target))
        with c.loop() as done:
            node = cursor.get()
            c.leave_if(node < 0, done)
            cursor.set(self.next(listing, node))
            yield node >> listing.shift

    def _flags(self, listing: Listing, first: Expr) -> Expr:
        return -1 - self._c.load(self._metadata.links(listing), first, _PREVIOUS)

    @contextlib.contextmanager
    def _if_flagged(self, listing: Listing, target: Expr, flag: int) -> Iterator[None]:
        first = self.first(listing, target)
        with self._c.when(first >= 0), self._c.when((self._flags(listing, first) & flag).ne(0)):
            yield

    def _flag(self, listing: Listing, target: Expr, flag: int) -> None:
        first, links = self.first(listing, target), self._metadata.links(listing)
        self._c.store(links, first, -1 - (self._flags(listing, first) | flag), first=_PREVIOUS)

    def _sort(self, listing: Listing, target: Expr) -> None:
        """Emit a natural merge sort, which takes few passes if few rows are out of place."""
        c, table = self._c, listing.inverse.table
        start = -1 - (self._flags(listing, self.first(listing, target)) & ~_UNSORTED)

        def precedes(a: Expr, b: Expr) -> Expr:
            return self.precedes(table, a >> listing.shift, b >> listing.shift)

        with c.loop() as is_sorted:
            stop, last, merges = c.var(self.first(listing, target)), c.var(start), c.var(0)
            with c.loop() as passed:
                c.leave_if(stop.get() < 0, passed)
                left, middle = c.var(stop.get()), c.var(-1)
                with c.range(0, 2):  # the next two runs: from `left` to `middle`, and on to `stop`
                    middle.set(stop.get())
                    with c.loop() as ended:
                        c.leave_if((node := stop.get()) < 0, ended)
                        stop.set(after := self.next(listing, node))
                        c.leave_if(after < 0, ended)
                        c.leave_if(precedes(after, node), ended)
                right = c.var(middle.get())
                with c.loop() as merged:
                    a, b = left.get(), right.get()
                    has_a, has_b = a.ne(middle.get()), b.ne(stop.get())
                    c.leave_if(~(has_a | has_b), merged)
                    takes_b = c.var(has_b)
                    with c.when(has_a & has_b):
                        takes_b.set(precedes(b, a))
                    after = self.next(listing, node := takes_b.get().pick(b, a))
                    left.set(takes_b.get().pick(a, after))
                    right.set(takes_b.get().pick(after, b))
                    self._join(listing, target, last.get(), node, node, last.get())
                    last.set(node)
                merges.set(merges.get() + 1)
            self._join(listing, target, last.get(), none := c.value(-1), none, last.get())
            c.leave_if(merges.get().eq(1), is_sorted)

    def list_twice(self, listing: Listing, target: Expr) -> None:
        """From now on, have a list's rows in the listings that stand by for it too."""
        c, first = self._c, self.first(listing, target)
        others = [x for x in self._metadata.listings if x.stands_by == listing.inverse]
        if others:
            with c.when((self._flags(listing, first) & _LISTED_TWICE).eq(0)):
                self._flag(listing, target, _LISTED_TWICE)
                with self.each(listing, target) as row:
                    for other in others:
                        self._link(other, row)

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
        with self._if_it_belongs(listing, row):
            self._link(listing, row, is_fresh=is_fresh, is_last=is_last)

    def _if_it_belongs(self, listing: Listing, row: Expr) -> AbstractContextManager[None]:
        """The row must be in the list that this listing stands by for, if there is one."""
        if listing.stands_by is None:
            return contextlib.nullcontext()
        main = self._metadata.listing(listing.stands_by)
        return self._if_flagged(main, self._nodes(main, row)[0][1], _LISTED_TWICE)

    def _link(
        self, listing: Listing, row: Expr, *, is_fresh: bool = False, is_last: bool = False
    ) -> None:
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
                    steps = c.var(0)
                    with c.loop() as found:
                        other = before.get()
                        c.leave_if(other < 0, found)
                        table = listing.inverse.table
                        c.leave_if(self.precedes(table, other >> listing.shift, row), found)
                        steps.set(steps.get() + 1)
                        with c.when(steps.get() > LONGEST_WALK):
                            self._flag(listing, key, _UNSORTED)
                            before.set(c.load(ends, key, _LAST))
                            after.set(-1)
                            c.leave(found)
                        after.set(other)
                        before.set(c.load(links, other, _PREVIOUS))
                c.store(links, node, after.get(), before.get())
                self._join(listing, key, before.get(), after.get(), node, node)

    def unlink(self, listing: Listing, row: Expr, only: int | None = None) -> None:
        """Take out a row, or `only` one slot. Its keys must be those with which it went in."""
        c, links = self._c, self._metadata.links(listing)
        with self._if_it_belongs(listing, row):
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
