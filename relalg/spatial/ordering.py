"""Hidden renumbering of a table to a spatial hash's order, so that near rows share cache lines.

A table that has never been renumbered follows at once, if its rows are far out of order. After that
there is hysteresis: it follows again once searches have lost about as much time as moving it takes.
That loss is counted in calls and kept in the `history`, so a reopened checkpoint moves the same
rows at the same call.
"""

from __future__ import annotations

import numpy as np

from relalg.spatial import history
from relalg.spatial.grids import HashGrid
from relalg.storage.renumber import reorder

_TOLERABLE, _SHUFFLED = 0.2, 0.6  # shares of the rows that lie far from the one before them


def follow(grid: HashGrid) -> bool:
    """Count one search of a grid, renumber its table if that is due, and say whether it was."""
    context, rows, build = grid.space.context, grid.members.rows, grid.last_build()
    storage, tuning, disorder = context.storage, context.device.tuning, grid.disorder
    is_claimed = rows.is_order_checked or not storage.is_free(rows)  # by its keys, or by a loan
    if disorder <= _TOLERABLE or is_claimed or grid.members.subset is not None:
        return False
    wear = disorder + (build.wear if build else 0)
    is_due = wear >= tuning.hash_searches or (rows.row_ids is None and disorder > _SHUFFLED)
    grid.record(history.Build(wear=0.0 if is_due else wear))
    if is_due:
        reorder(storage, rows, np.concatenate(grid.positions()))
    return is_due
