"""The append buffer, or log, for the pairs that a search finds. On overflow it grows and
retries."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

from relalg.primitives.arrays import new_counter
from relalg.primitives.grouping import ungrouped
from relalg.primitives.workspace import Workspace
from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Operand
from relalg.staging.ir.types import Scalar

LENGTH = new_counter("the log's length", (Scalar.U32, 0))
LONGEST = 2**31 - 2**21  # threads overshoot a limit by a little
LEAST_ROOM = 8 * ir.LEAST_ROOM
MOST_SLACK = 8  # a log shrinks once it has this many times the room that it needs
HEADROOM = 4  # a resized log has one part in this many to spare
MEMORY_SHARE = 2  # a join may take one part in this many of the machine's memory
DEFAULT_MEMORY = 8 << 30  # what it may take where the system does not tell


@functools.cache
def memory() -> int:
    """The bytes that one join may take: half of the machine's."""
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // MEMORY_SHARE
    except (AttributeError, ValueError, OSError):
        return DEFAULT_MEMORY


def most_items(size: int) -> int:
    """The most items of `size` bytes that a join may hold."""
    return min(memory() // size, LONGEST)


def appender(c: Builder, width: int) -> Callable[..., None]:
    """Return a function that emits an append. The program gains `PairLog.fill`'s two arguments."""
    bounds = c.named_parameters("room", "limit")

    def append(*item: Operand) -> None:
        args = tuple(c.value(x).node for x in (*bounds, *item))
        c.emit(ir.Append(ungrouped(width), LENGTH, args=args))

    return append


class PairLog:
    """Sizes a log, from the length that the last search needed."""

    def __init__(self, space: Workspace, width: int) -> None:
        self._space, self._width, self._room = space, width, 0

    def fill(self, search: Callable[[int, int], None], guess: int, limit: int) -> int | None:
        """Run `search(room, limit)` until its items fit, and return the length, or None past
        `limit`.

        The search may be repeated, so it must have no other effect.
        """
        limit = max(limit, LEAST_ROOM)
        self._room = self._room or guess
        while True:
            room = min(self._room + LEAST_ROOM, limit)
            self._space.reserve(ungrouped(self._width), room)
            self._space.reset(LENGTH)
            search(room, limit)
            (length,) = self._space.read_counter(LENGTH)
            if length > limit:
                return None
            if not length <= room <= MOST_SLACK * (length + LEAST_ROOM):
                self._room = length + length // HEADROOM
            if length <= room:
                return int(length)
