"""The log into which a search puts what it finds. It grows until all of that fits."""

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
_LONGEST = 2**31 - 2**21  # threads overshoot a limit by a little
_LEAST_ROOM = 8 * ir.LEAST_ROOM


@functools.cache
def memory() -> int:
    """The bytes that one join may take: half of the machine's."""
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    except (AttributeError, ValueError, OSError):
        return 8 << 30


def most_items(size: int) -> int:
    return min(memory() // size, _LONGEST)


def appender(c: Builder, width: int) -> Callable[..., None]:
    """A function that adds an item. The program takes the two numbers that `Log.fill` gives."""
    bounds = c.parameters(2)

    def append(*item: Operand) -> None:
        args = tuple(c.value(x).node for x in (*bounds, *item))
        c.writer.emit(ir.Append(ungrouped(width), LENGTH, args=args))

    return append


class PairLog:
    def __init__(self, space: Workspace, width: int) -> None:
        self._space, self._width, self._room = space, width, 0

    def fill(self, search: Callable[[int, int], None], guess: int, limit: int) -> int | None:
        """Run a search, which has no other effect. Give the length, or None past `limit`."""
        limit = max(limit, _LEAST_ROOM)
        self._room = self._room or guess
        while True:
            room = min(self._room + _LEAST_ROOM, limit)
            self._space.reserve(ungrouped(self._width), room)
            self._space.reset(LENGTH)
            search(room, limit)
            (length,) = self._space.tallied(LENGTH)
            if length > limit:
                return None
            if not length <= room <= 8 * (length + _LEAST_ROOM):
                self._room = length + length // 4
            if length <= room:
                return int(length)
