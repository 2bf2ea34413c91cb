"""Generates the code for `emit` and `merge`. A new row is held in variables until its pair ends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from relalg.joins.body import Output
from relalg.joins.pairs import PairCode, Phase
from relalg.primitives import scan
from relalg.primitives.arrays import Counter
from relalg.staging.ir.builder import Builder, Expr, Local
from relalg.staging.ir.dialects import Site
from relalg.staging.ir.types import NO_ROW, Column, Scalar, Table
from relalg.typed import kinds

_Slots = dict[tuple[Column, int], Local]


class MadeSlot(IntEnum):
    COUNT = 0
    HAS_UNSET_KEYS = 1


class NextRows(NamedTuple):
    """The scratch columns into which a table's next rows are written."""

    output: Output
    columns: Mapping[Column, Column]  # for each field in use
    counts: Column  # each pair's rows, and then where they start
    made: Counter  # how many there are, and how many of their keys were left unset


def _blank(c: Builder, column: Column, slot: int) -> Expr:
    kind = column.slots[slot]
    return c.value(NO_ROW if isinstance(kind, Table) else 0, kind)


def _variables(c: Builder, draft: NextRows, pair: Sequence[Expr] = ()) -> _Slots:
    """The slots of a new row, with the `pair` in its primary key."""
    primary = dict(zip(draft.output.primary, pair, strict=False))
    return {
        (column, slot): c.var(primary[column] if column in primary else _blank(c, column, slot))
        for column in draft.columns
        for slot in range(len(column.slots))
    }


def _count_unset(c: Builder, draft: NextRows, slots: _Slots) -> None:
    """Flag the output if a row leaves a key unset that may not be None."""
    for (column, slot), value in slots.items():
        if not getattr(kinds.leaves(column.kind)[slot], "nullable", True):
            c.total(draft.made, MadeSlot.HAS_UNSET_KEYS, "or", (value.get() < 0).pick(1, 0))


class OneRow:
    """The output of a pair that makes at most one row.

    The row is stored at the pair's index in the list, and gaps are compacted afterwards.
    """

    def __init__(self, pair: PairCode, draft: NextRows, old: Expr | None) -> None:
        """`old` is the row that a merge finds, or `NO_ROW`."""
        c, self._pair, self._draft, self._old = pair.code, pair, draft, old
        rows = [Expr(c, pair.values[row]) for row in pair.body.rows]
        self._slots, self.is_made = _variables(c, draft, rows), c.var(False, Scalar.BOOL)
        if old is not None:
            with c.when(old >= 0):
                for (column, slot), variable in self._slots.items():
                    variable.set(c.load(column, old, slot))

    def begin(self, site: Site) -> None:
        self.is_made.set(True)

    def slot(self, site: Site, column: Column, slot: int) -> Local:
        return self._slots[column, slot]

    def is_new(self) -> Expr:
        assert self._old is not None
        return self._old < 0

    def finish(self) -> None:
        c, draft = self._pair.code, self._draft
        for (column, slot), variable in self._slots.items():
            c.store(draft.columns[column], c.item, variable.get(), first=slot)
        count = self.is_made.get().pick(1, 0)
        c.store(draft.counts, c.item, count)
        c.total(draft.made, MadeSlot.COUNT, "add", count)
        with c.when(self.is_made.get()):
            _count_unset(c, draft, self._slots)


class ManyRows:
    """The output of a pair, or of a kernel's row, that may make several rows. One phase counts,
    and the last writes."""

    def __init__(
        self, c: Builder, draft: NextRows, sites: Mapping[Site, bool], phase: Expr, index: Expr
    ) -> None:
        """`sites` are as from `sites_of`. The counts start at zero, and its own is at `index`."""
        self._code, self._draft, self._phase, self._index = c, draft, phase, index
        self._is_looped = sites
        self._slots = {x: _variables(c, draft) for x in sites if x.table is draft.output.table}
        self._numbers = {site: c.var(-1) for site in self._slots}  # of the row that each has open
        self._count = c.var(0)

    def begin(self, site: Site) -> None:
        if self._is_looped[site]:
            self._close(site)
            for place, variable in self._slots[site].items():
                variable.set(_blank(self._code, *place))
        self._numbers[site].set(self._count.get())
        self._count.set(self._count.get().min(scan.MOST - 1) + 1)

    def slot(self, site: Site, column: Column, slot: int) -> Local:
        return self._slots[site][column, slot]

    def is_new(self) -> Expr:
        return self._code.value(True, Scalar.BOOL)

    def _close(self, site: Site) -> None:
        c, draft, number = self._code, self._draft, self._numbers[site].get()
        with c.when(self._phase.eq(Phase.FINAL) & (number >= 0)):
            start, stop = c.load(draft.counts, self._index), c.load(draft.counts, self._index + 1)
            with c.when(number < stop - start):
                for (column, slot), variable in self._slots[site].items():
                    c.store(draft.columns[column], start + number, variable.get(), first=slot)
            _count_unset(c, draft, self._slots[site])

    def finish(self) -> None:
        c = self._code
        with c.when(self._count.get() > 0):
            for site in self._slots:
                self._close(site)
            with c.when(self._phase.eq(Phase.COUNT)):
                # Not as the item's own, which would be loaded and stored in every phase.
                c.store(self._draft.counts, self._index + 0, self._count.get())
