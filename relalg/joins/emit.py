"""Generates the code for `emit` and `merge`. A new row is held in variables until its pair ends."""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from relalg.joins.body import Output
from relalg.joins.pairs import PairCode, Phase
from relalg.primitives import scan
from relalg.primitives.arrays import Counter
from relalg.staging.ir.builder import Expr, Local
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


def _start(pair: PairCode, draft: NextRows, column: Column, slot: int) -> Expr:
    """The initial value of one slot of a new row."""
    kind = column.slots[slot]
    if column in draft.output.primary:
        return Expr(pair.code, pair.values[pair.body.rows[draft.output.primary.index(column)]])
    return pair.code.value(NO_ROW if isinstance(kind, Table) else 0, kind)


def _variables(pair: PairCode, draft: NextRows) -> _Slots:
    return {
        (column, slot): pair.code.var(_start(pair, draft, column, slot))
        for column in draft.columns
        for slot in range(len(column.slots))
    }


def _count_unset(pair: PairCode, draft: NextRows, slots: _Slots) -> None:
    """Flag the output if a row leaves a key unset that may not be None."""
    for (column, slot), value in slots.items():
        if not getattr(kinds.leaves(column.kind)[slot], "nullable", True):
            pair.code.total(draft.made, MadeSlot.HAS_UNSET_KEYS, "or", (value.get() < 0).pick(1, 0))


class OneRow:
    """The output of a pair that makes at most one row.

    The row is stored at the pair's index in the list, and gaps are compacted afterwards.
    """

    def __init__(self, pair: PairCode, draft: NextRows, old: Expr | None) -> None:
        """`old` is the row that a merge finds, or `NO_ROW`."""
        c, self._pair, self._draft, self._old = pair.code, pair, draft, old
        self._slots, self.is_made = _variables(pair, draft), c.var(False, Scalar.BOOL)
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
            _count_unset(self._pair, draft, self._slots)


class ManyRows:
    """The output of a pair that may make several rows. One phase counts, and the last writes."""

    def __init__(self, pair: PairCode, draft: NextRows, phase: Expr) -> None:
        c, self._pair, self._draft, self._phase = pair.code, pair, draft, phase
        sites = [site for site in pair.body.sites if site.table is draft.output.table]
        self._slots = {site: _variables(pair, draft) for site in sites}
        self._numbers = {site: c.var(-1) for site in sites}  # of the row that each has open
        self._count = c.var(0)

    def begin(self, site: Site) -> None:
        if site in self._pair.body.looped:
            self._close(site)
            for place, variable in self._slots[site].items():
                variable.set(_start(self._pair, self._draft, *place))
        self._numbers[site].set(self._count.get())
        self._count.set(self._count.get().min(scan.MOST - 1) + 1)

    def slot(self, site: Site, column: Column, slot: int) -> Local:
        return self._slots[site][column, slot]

    def is_new(self) -> Expr:
        return self._pair.code.value(True, Scalar.BOOL)

    def _close(self, site: Site) -> None:
        c, draft, number = self._pair.code, self._draft, self._numbers[site].get()
        with c.when(self._phase.eq(Phase.FINAL) & (number >= 0)):
            start, stop = c.load(draft.counts, c.item), c.load(draft.counts, c.item + 1)
            with c.when(number < stop - start):
                for (column, slot), variable in self._slots[site].items():
                    c.store(draft.columns[column], start + number, variable.get(), first=slot)
            _count_unset(self._pair, draft, self._slots[site])

    def finish(self) -> None:
        c = self._pair.code
        for site in self._slots:
            self._close(site)
        with c.when(self._phase.eq(Phase.COUNT)):
            # Not as the item's own, which would be loaded and stored in every phase.
            c.store(self._draft.counts, c.item + 0, self._count.get())
