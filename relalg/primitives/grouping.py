"""A counting sort, which groups tuples of integers into a segment for each first integer.

The first integer is a small number. A GPU claims each item's place with an atomic. On the CPU that
would be one thread missing its cache at every item, so long lists are first partitioned
into buckets by their high bits, as in a radix sort, and threads then finish one bucket each.
"""

from __future__ import annotations

import functools
from enum import IntEnum

from relalg.primitives import scan
from relalg.primitives.arrays import integers, new_counter
from relalg.primitives.scan import COUNTS
from relalg.primitives.workspace import Workspace
from relalg.staging import ir
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.types import Column, Scalar

MARGIN = 8  # the holes before the first grouped item, and after the last
BUCKETS = 128
MOST_CHUNKS = 64
RANKS = integers("ranks")
STARTS = integers("buckets")  # for each chunk, one for holes and one for each bucket
_LINE = 16  # integers in a cache line
ROW = BUCKETS + _LINE
FOUND = new_counter("the count and the longest segment", (Scalar.I32, 0), (Scalar.I32, 0))


class FoundSlot(IntEnum):
    COUNT = 0
    LONGEST = 1


def ungrouped(width: int) -> Column:
    """The input array. An item whose first integer is -1 is a hole."""
    return integers("log", width, "planes")


def grouped(width: int) -> Column:
    return integers("grouped", width, "planes")


def partitioned(width: int) -> Column:
    return integers("partitioned", width)


def group(space: Workspace, width: int, length: int, bins: int) -> tuple[int, int]:
    """Group the first `length` items, and give their count and the longest segment's.

    Segment `i` then lies from `COUNTS[i]` up to `COUNTS[i + 1]`, after the `MARGIN`.
    """
    device = space.context.device
    chunks = min(length // device.tuning.grouping_chunk, MOST_CHUNKS)
    space.reserve(grouped(width), length + 2 * MARGIN)
    if device.spreads and chunks > 1:
        count, longest = _by_buckets(space, width, length, bins, chunks)
    else:
        scan.clear(space, bins + 1)
        space.run(_count(width), length)
        scan.accumulate(space, bins + 1)
        space.run(_place(width), length)
        count, longest = scan.accumulated(space)
    space.run(_fence(width), 2 * MARGIN, count)
    return count, longest


@functools.cache
def _count(width: int) -> ir.Program:
    c = Builder()
    first = c.load(ungrouped(width), c.item)
    with c.when(first >= 0):
        c.claim(COUNTS, first + 1)
    return c.program("sort")


@functools.cache
def _place(width: int) -> ir.Program:
    """Scatter the items. Segment `i`'s cursor is `COUNTS[i + 1]`, which ends as the
    next's start."""
    c = Builder()
    item = c.loads(ungrouped(width), c.item)
    with c.when(item[0] >= 0):
        c.store(grouped(width), c.claim(COUNTS, item[0] + 1) + MARGIN, *item)
    return c.program("sort")


@functools.cache
def _fence(width: int) -> ir.Program:
    """Write the holes on both sides of the grouped items."""
    c = Builder()
    c.store(grouped(width), (c.item < MARGIN).pick(c.item, c.item + c.parameter()), -1)
    return c.program("sort")


def _by_buckets(
    space: Workspace, width: int, length: int, bins: int, chunks: int
) -> tuple[int, int]:
    """Group on the CPU, in two levels.

    Each item's rank is stored as it is counted, since a loop that both counted and placed would
    stall at each count on the store before it.
    """
    shift = max((bins - 1).bit_length() - (BUCKETS - 1).bit_length(), 0)
    numbers = -(-length // chunks), length, shift
    space.reserve(STARTS, (chunks + 1) * ROW)
    space.reserve(RANKS, length)
    space.reserve(partitioned(width), length)
    space.reserve(COUNTS, bins + 1)
    space.reset(FOUND)
    space.run(partition(width, places=False), chunks, *numbers)
    space.run(sum_chunks(), 1, chunks)
    space.run(partition(width, places=True), chunks, *numbers)
    space.run(finish(width), ((bins - 1) >> shift) + 1, chunks * ROW, bins, shift)
    count, longest = space.read_counter(FOUND)
    return count, longest


@functools.cache
def partition(width: int, *, places: bool) -> ir.Program:
    """Count a chunk's items by bucket; or else, once those are summed, place them."""
    c = Builder("task")
    size, length, shift = c.named_parameters("size", "length", "shift")
    row, first = c.item * ROW, c.item * size
    if not places:
        with c.range(0, ROW) as i:
            c.store(STARTS, row + i, 0)
    with c.range(first, first + (length - first).min(size)) as i:
        item = c.loads(ungrouped(width), i)
        bucket = (row + 1) + (item[0] >> (shift & 31))
        if places:
            place = c.load(STARTS, bucket) + c.load(RANKS, i)
            c.prefetch(partitioned(width), place + _LINE)  # no hardware follows so many streams
            c.store(partitioned(width), place, *item)
        else:
            c.store(RANKS, i, c.claim(STARTS, bucket))
    return c.program("sort")


@functools.cache
def sum_chunks() -> ir.Program:
    """Take the prefix sum of the chunks' counts. One extra row receives where each bucket ends."""
    c = Builder("task")
    chunks, total = c.parameter(name="chunks"), c.var(0)
    with c.range(0, BUCKETS + 1) as bucket:
        with c.range(0, chunks) as chunk:
            count = c.load(STARTS, chunk * ROW + bucket)
            c.store(STARTS, chunk * ROW + bucket, total.get())
            total.set(total.get() + count)
        c.store(STARTS, chunks * ROW + bucket, total.get())
    c.store(COUNTS, 0, 0)
    return c.program("sort")


@functools.cache
def finish(width: int) -> ir.Program:
    """Group one bucket. It writes where each segment ends, and places items back from there."""
    c = Builder("task")
    ends, bins, shift = c.named_parameters("ends", "bins", "shift")
    holes, first, stop = (c.load(STARTS, at) for at in (ends, ends + c.item, ends + c.item + 1))
    low = c.item << shift
    own = low + 1, (low + (bins - low).min(1 << shift)) + 1
    with c.range(*own) as i:
        c.store(COUNTS, i, 0)
    with c.range(0, (stop - first + _LINE) >> 4) as line:  # they will be written in no order
        for slot in range(width):
            c.prefetch(grouped(width), (first - holes + MARGIN) + line * _LINE, slot)
    with c.range(first, stop) as i:
        c.store(RANKS, i, c.claim(COUNTS, c.load(partitioned(width), i) + 1))
    total, longest = c.var(first - holes), c.var(0)
    with c.range(*own) as i:
        count = c.load(COUNTS, i)
        total.set(total.get() + count)
        c.store(COUNTS, i, total.get())
        longest.set(longest.get().max(count))
    with c.range(first, stop) as i:
        item = c.loads(partitioned(width), i)
        place = c.load(COUNTS, item[0] + 1) - c.load(RANKS, i)
        c.store(grouped(width), place + (MARGIN - 1), *item)
    c.total(FOUND, FoundSlot.COUNT, "add", stop - first)
    c.total(FOUND, FoundSlot.LONGEST, "maximum", longest.get())
    return c.program("sort")
