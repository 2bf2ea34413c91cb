"""Sorts distinct tuples of a few integers, the first of which is a small number.

Items are grouped by their first integers. Within a segment, each finds its rank among a tile of
others, and tiles are merged for as long as the longest segment needs.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from relalg.primitives.arrays import integers
from relalg.primitives.grouping import MARGIN, group, grouped
from relalg.primitives.scan import COUNTS
from relalg.primitives.workspace import Workspace
from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Column

TILE = 64


def in_order(width: int) -> Column:
    """The array that holds the sorted items."""
    return integers("sorted", width, "planes")


def sort(space: Workspace, width: int, length: int, bins: int) -> int:
    """Sort `length` of the `ungrouped` items, whose first integers are below `bins`; count them."""
    count, longest = group(space, width, length, bins)
    sort_segments(space, width, count, longest)
    return count


def sort_segments(space: Workspace, width: int, count: int, longest: int) -> None:
    """Finish the sort of items that are `grouped`."""
    space.reserve(in_order(width), count)
    space.run(rank(width), count)
    run = TILE
    while run < longest:
        space.exchange(in_order(width), grouped(width))
        space.run(merge(width), count, run)
        run *= 2


def _precedes(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    rest = a[0].eq(b[0]) & _precedes(a[1:], b[1:]) if len(a) > 1 else None
    return a[0] < b[0] if rest is None else (a[0] < b[0]) | rest


def _segment(c: Builder, item: Sequence[Expr]) -> tuple[Expr, Expr]:
    return c.load(COUNTS, item[0]), c.load(COUNTS, item[0] + 1)


@functools.cache
def rank(width: int) -> ir.Program:
    """Build the program that sorts each tile, by counting the items that precede each item.

    Most segments are so short that an item need only look at its neighbours.
    """
    c = Builder()
    window = [c.loads(grouped(width), c.item + i) for i in range(2 * MARGIN + 1)]
    item, moved = window[MARGIN], c.item + 0
    for before, after in zip(window[:MARGIN], window[MARGIN + 1 :], strict=True):
        moved += (before[0].eq(item[0]) & _precedes(item[1:], before[1:])).pick(-1, 0)
        moved -= (after[0].eq(item[0]) & _precedes(after[1:], item[1:])).pick(-1, 0)
    place = c.var(moved)
    with c.when(window[0][0].eq(item[0]) | window[-1][0].eq(item[0])):
        start, stop = _segment(c, item)
        first = start + ((c.item - start) & -TILE)
        ranked = c.var(first)
        c.sums[ranked.variable] = "add"
        with c.spread(first + MARGIN, first + MARGIN + (stop - first).min(TILE)) as i:
            other = c.loads(grouped(width), i)
            ranked.set(ranked.get() + _precedes(other[1:], item[1:]).pick(1, 0))
        place.set(ranked.get())
    c.store(in_order(width), c.item, item[0])
    c.store(in_order(width), place.get(), *item[1:], first=1)
    return c.program("sort")


@functools.cache
def merge(width: int) -> ir.Program:
    """Build one round of merging: each item finds its rank in the other run by binary search."""
    c = Builder()
    run, item = c.parameter(name="run"), c.loads(grouped(width), c.item)
    start, stop = _segment(c, item)
    offset, length = c.item - start, stop - start
    own = offset & (0 - run)
    other = (own ^ run).min(length)
    low, high = c.var(other), c.var(other + (length - other).min(run))
    with c.loop() as found:
        c.leave_if(low.get() >= high.get(), found)
        middle = low.get() + ((high.get() - low.get()) >> 1)
        is_before = _precedes(c.loads(grouped(width), start + middle)[1:], item[1:])
        low.set(is_before.pick(middle + 1, low.get()))
        high.set(is_before.pick(high.get(), middle))
    place = start + (own & ~run) + (offset - own) + (low.get() - other)
    c.store(in_order(width), place, *item)
    return c.program("sort")
