"""Hidden renumbering of a table to an index's order, so that near rows share cache lines.

A table that has never been renumbered follows at once, if its rows are far out of order. After that
there is hysteresis: it follows again once searches have lost about as much time as moving it takes.
That loss is counted in calls and kept in the `history`, so a reopened checkpoint moves the same
rows at the same call.
"""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.primitives.arrays import new_counter
from relalg.spatial import history
from relalg.spatial.index_state import RowIndex
from relalg.staging import ir
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.types import Column, Scalar
from relalg.storage.locality import review_referrers
from relalg.storage.renumber import reorder

_TOLERABLE, _SHUFFLED = 0.2, 0.6  # shares of the rows that lie far from the one before them
_JUMP_POWER = 2 / 3  # of the rows: about a layer of them, which stays in the caches
_JUMPS = new_counter("the entries whose rows lie far from the one before", (Scalar.I32, 0))


class BinnedRows(RowIndex):
    """An index that sorts rows into bins, in an order that their table may follow."""

    by_position = True
    disorder = 0.0  # in a large one on the CPU, the share of entries stored far from the last

    @abstractmethod
    def positions(self) -> list[NDArray[Any]]:
        """The positions of the entries' rows, and then those of the rows that are in no bin."""

    def _measure_disorder(self, entries: Column, slot: int, count: int) -> None:
        """Set `disorder`, from an array that has each entry's position in this slot."""
        space, device, self.disorder = self.space, self.space.context.device, 0.0
        if device.spreads and count >= device.tuning.large_table:
            space.reset(_JUMPS)
            space.run(_count_jumps(entries, slot), count - 1, int(count**_JUMP_POWER))
            self.disorder = space.read_counter(_JUMPS)[0] / count


@functools.cache
def _count_jumps(entries: Column, slot: int) -> ir.Program:
    c = Builder()
    own, following = (c.load(entries, at, slot) for at in (c.item, c.item + 1))
    is_far = c.apply("abs", following - own) > c.parameter(name="step")
    c.total(_JUMPS, 0, "add", is_far.pick(1, 0))
    return c.program("build")


def _obstacle(grid: BinnedRows) -> str | None:
    """What keeps a grid's table in the order that it has."""
    rows = grid.members.rows
    if rows.pinned:
        return "it is a grid or an output of emit, or has been borrowed in storage order"
    if rows.is_order_checked or not grid.space.context.storage.is_free(rows):
        return "its keys, or those into it, have chosen its order"
    return None if grid.members.subset is None else "only a subset of it is searched"


def slow_paths(grid: BinnedRows) -> Iterator[str]:
    if grid.disorder > _SHUFFLED and (obstacle := _obstacle(grid)):
        yield (
            f"rows that are near in {grid.staged.name} lie far apart in {grid.members.rows.table}, "
            f"which cannot be renumbered since {obstacle}"
        )


def _wear(grid: BinnedRows) -> float:
    build = grid.last_build()
    return build.wear if build else 0.0


def _suffers(grid: BinnedRows) -> bool:
    return grid.disorder > _TOLERABLE and not _obstacle(grid)


def count_search(grid: BinnedRows) -> None:
    if _suffers(grid):
        grid.record(history.Build(wear=_wear(grid) + grid.disorder))


def follow(grid: BinnedRows) -> bool:
    """Renumber a grid's table if that is due, and say whether it was."""
    context, rows = grid.space.context, grid.members.rows
    is_due = _suffers(grid) and (
        _wear(grid) >= context.device.tuning.hash_searches
        or (rows.row_ids is None and grid.disorder > _SHUFFLED)
    )
    if is_due:
        grid.record(history.Build())
        reorder(context.storage, rows, np.concatenate(grid.positions()))
        review_referrers(context.storage, rows)  # they may be sorted by the positions that it had
    return is_due
