"""Hidden renumbering of a table to a spatial hash's order, so that near rows share cache lines.

A table that has never been renumbered follows at once, if its rows are far out of order. After that
there is hysteresis: it follows again once searches have lost about as much time as moving it takes.
That loss is counted in calls and kept in the `history`, so a reopened checkpoint moves the same
rows at the same call.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from relalg.spatial import history
from relalg.spatial.cell_lists import CellList
from relalg.spatial.grids import HashGrid
from relalg.storage.locality import review_referrers
from relalg.storage.renumber import reorder

_Grid = HashGrid | CellList
_TOLERABLE, _SHUFFLED = 0.2, 0.6  # shares of the rows that lie far from the one before them


def _obstacle(grid: _Grid) -> str | None:
    """What keeps a grid's table in the order that it has."""
    rows = grid.members.rows
    if rows.pinned:
        return "it is a grid or a join's output, or has been borrowed in storage order"
    if rows.is_order_checked or not grid.space.context.storage.is_free(rows):
        return "its keys, or those into it, have chosen its order"
    return None if grid.members.subset is None else "only a subset of it is searched"


def slow_paths(grid: _Grid) -> Iterator[str]:
    if grid.disorder > _SHUFFLED and (obstacle := _obstacle(grid)):
        yield (
            f"rows that are near in {grid.staged.name} lie far apart in {grid.members.rows.table}, "
            f"which cannot be renumbered since {obstacle}"
        )


def _wear(grid: _Grid) -> float:
    build = grid.last_build()
    return build.wear if build else 0.0


def _suffers(grid: _Grid) -> bool:
    return grid.disorder > _TOLERABLE and not _obstacle(grid)


def count_search(grid: _Grid) -> None:
    if _suffers(grid):
        grid.record(history.Build(wear=_wear(grid) + grid.disorder))


def follow(grid: _Grid) -> bool:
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
