"""Chooses where a loop takes checkpoints: multi-level checkpointing, by a model of memory traffic.

A schedule cuts the turns into spans, those into shorter ones, and so on. A checkpoint is taken at
the start of each. The shortest spans are run once more, saving what each turn's adjoint needs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

MOST_NESTED = 3  # levels that are written out, each of which doubles the steps
_WIDEST = 256  # checkpoints in a level, since each new one moves all the others along
_WIDEST_COUNTED = 32  # likewise, turns in the shortest span, where the device counts them
_CACHE = 16 << 20
_MISS = 3.0  # the cost of saving a byte beyond the cache and reading it back, in cached bytes
_LAUNCH = 4096  # and the cost of starting a turn


class Costs(NamedTuple):
    """What is known of a loop. Sizes are in bytes."""

    turns: int
    is_counted: bool  # `turns` is only a limit
    state: int  # a checkpoint
    frame: int  # what one turn saves
    traffic: int  # what one turn reads and writes
    longest: int  # the most turns whose frames may be kept at once, for the sake of set-up time
    has_cache: bool


class Schedule(NamedTuple):
    span: int  # the turns that are saved at once
    levels: int  # of checkpoints
    width: int  # the spans that make up one of the next level
    is_counted: bool  # the device counts the turns. It starts again from a checkpoint of its own

    def length(self, level: int) -> int:
        """The turns in a span of some level, where the shortest have level 0."""
        return int(self.span * self.width**level)


def choose(costs: Costs, memory: float) -> Schedule:
    """The fastest schedule that fits, or else the smallest."""
    every = list(_candidates(costs))
    fitting = [x for x in every if _memory(costs, x) <= memory]
    if fitting:
        return min(fitting, key=lambda x: (_time(costs, x), _memory(costs, x)))
    return min(every, key=lambda x: (_memory(costs, x), _time(costs, x)))


def _candidates(costs: Costs) -> Iterator[Schedule]:
    turns, longest = max(costs.turns, 1), costs.longest
    lengths = {round(2 ** (i / 4)) for i in range(4 * longest.bit_length())} | {turns}
    for span in sorted(x for x in lengths if x <= min(turns, longest)):
        spans = -(-turns // span)
        for levels in range(spans > 1, (spans - 1).bit_length() + 1):
            width = _root(spans, levels) if levels else 1
            is_counted = costs.is_counted or levels > MOST_NESTED
            widest = _WIDEST_COUNTED if is_counted else _WIDEST
            is_used = not levels or span * width ** (levels - 1) < turns
            if is_used and max(width, span * is_counted) <= widest:
                yield Schedule(span, levels, width, is_counted)


def _root(number: int, degree: int) -> int:
    """The least whole number whose power is at least `number`."""
    root = max(math.floor(number ** (1 / degree)) - 1, 1)
    while root**degree < number:
        root += 1
    return root


def _memory(costs: Costs, x: Schedule) -> int:
    return x.span * costs.frame + x.levels * (x.width - 1) * costs.state


def _time(costs: Costs, x: Schedule) -> float:
    """For each turn, beyond what every schedule takes."""
    again = x.is_counted + x.levels * (1 - 1 / x.width)
    copies = (2 + _MISS) * costs.state * sum(1 / x.length(i) for i in range(x.levels))
    misses = costs.has_cache and x.span * costs.frame + costs.traffic > _CACHE > costs.traffic
    return again * (costs.traffic + _LAUNCH) + copies + misses * _MISS * costs.frame
