"""Divides a launch's rows among parts, as runs of consecutive blocks with one mask.

The division depends only on the rows and the number of threads, so results repeat bit for bit.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.backends.memory import BLOCK, Selection

LONGEST_RUN = 256  # blocks; a kernel looks for Ctrl-C between runs
RUNS_PER_PART = 16  # the least number of runs that each part gets in a round-robin schedule
BACKWARD_PIECES = 16  # of a part. Each still runs forwards, as the prefetches expect


class RunWord(IntEnum):
    """A run of blocks. The record of a part has its range of runs in the first two words."""

    FIRST = 0
    STOP = 1
    MASK = 2


RUN_BYTES = 4 * len(RunWord)


class Division(NamedTuple):
    """Part `p` has the blocks from `shares[p]` up to `shares[p + 1]`."""

    rows: Selection
    shares: NDArray[Any]

    @classmethod
    def even(cls, rows: Selection, parts: int) -> Division:
        return cls(rows, np.arange(parts + 1) * len(rows.blocks) // parts)

    @property
    def parts(self) -> int:
        return len(self.shares) - 1

    def backwards(self) -> Division:
        """The same parts, each in pieces that are taken from last to first."""
        pieces = (
            piece
            for first, stop in zip(self.shares, self.shares[1:], strict=False)
            for piece in reversed(np.array_split(np.arange(first, stop), BACKWARD_PIECES))
        )
        order = np.concatenate(list(pieces))
        return Division(Selection(self.rows.blocks[order], self.rows.masks[order]), self.shares)

    def runs(self) -> NDArray[np.uint32]:
        """Rows of three words: each part's first and last run, then each run's blocks and mask."""
        (blocks, masks), parts = self.rows, self.parts
        breaks = np.ones(len(blocks) + 1, bool)
        breaks[1:-1] = (np.diff(blocks) != 1) | (masks[1:] != masks[:-1])
        breaks[:-1] |= blocks % LONGEST_RUN == 0
        breaks[self.shares] = True
        edges = np.flatnonzero(breaks)
        firsts = np.searchsorted(edges, self.shares) + parts
        head = np.stack([firsts[:-1], firsts[1:], np.zeros(parts, int)], axis=1)
        begin = blocks[edges[:-1]]
        body = np.stack([begin, begin + np.diff(edges), masks[edges[:-1]]], axis=1)
        return np.concatenate([head, body]).astype(np.uint32)


def most_runs(parts: int) -> int:
    """A bound on the length of a `round_robin` schedule."""
    return 2**31 // (BLOCK * LONGEST_RUN) + parts * (2 * RUNS_PER_PART + 2) + 1


def round_robin(count: int, parts: int) -> NDArray[np.uint32]:
    """The runs of the positions below `count`, round-robin, since some ranges cost far more."""
    full, rest = divmod(count, BLOCK)
    length = min(max(full // (RUNS_PER_PART * parts), 1), LONGEST_RUN)
    turns = -(-full // (length * parts))
    runs = np.zeros((parts * (turns + 1) + 1, 3), np.uint32)
    runs[:parts, 0] = parts + turns * np.arange(parts)
    runs[:parts, 1] = runs[:parts, 0] + turns
    begins = np.arange(turns * parts).reshape(turns, parts).T.ravel() * length
    runs[parts:-1, 0], runs[parts:-1, 1] = np.minimum([begins, begins + length], full)
    runs[parts:-1, 2] = (1 << BLOCK) - 1
    runs[-1] = full, full + 1, (1 << rest) - 1
    runs[parts - 1, 1] += bool(rest)
    return runs
