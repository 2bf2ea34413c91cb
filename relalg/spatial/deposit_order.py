"""Hidden renumbering of the rows that deposit on a sparse grid, into the order of its blocks.

They then miss the caches less, and each thread touches only its share of its accumulator. The
inspector notes a cell for each row. The hysteresis is that of `ordering`.
"""

from __future__ import annotations

import numpy as np

from relalg.runtime.context import Context
from relalg.spatial import history
from relalg.staging.ir.sparse import ACTIVATE, IS_ACTIVE, Geometry
from relalg.staging.ir.types import Column
from relalg.staging.stage import Staged
from relalg.storage.locality import review_referrers
from relalg.storage.renumber import reorder
from relalg.storage.storage import Storage
from relalg.typed.schemas import is_view

_SAMPLES = 64  # runs of consecutive rows
_NEAR = 2  # blocks
_TOLERABLE, _SHUFFLED = 0.2, 0.6  # see `_disorder`


def may_follow(context: Context, staged: Staged) -> bool:
    """Whether a kernel's table is large, and neither keys nor a search choose its order."""
    storage = context.storage
    rows = storage.rows(staged.program.table)
    has_lists = any(x.target not in (ACTIVATE, IS_ACTIVE) for x in staged.effects.scratch)
    return (
        context.device.optimises
        and not (context.device.has_own_memory or staged.auxiliaries or has_lists)
        and rows.count >= storage.tuning.large_table
        and storage.is_free(rows)
        and not (rows.is_order_checked or is_view(rows.table))
    )


def _disorder(storage: Storage, cells: Column, geometry: Geometry) -> float:
    """Twice the share of rows that lie far back from the one before them, so 1 if shuffled."""
    masks = storage.rows(cells.table).masks.read().view(np.uint16)
    sample = slice(None, None, max(len(masks) // _SAMPLES, 1))
    # A hole holds what a deleted row noted, which a checkpoint does not keep.
    is_row = np.unpackbits(masks[sample].copy().view(np.uint8), bitorder="little").view(bool)
    noted = np.array([place.values()[sample].reshape(-1) for place in storage.places(cells)])
    blocks = noted[:, is_row] >> geometry.bits
    is_back = np.diff(np.ravel_multi_index(tuple(blocks), geometry.shape)) < 0
    is_far = np.abs(np.diff(blocks)).max(axis=0) > _NEAR
    return 2 * int(np.count_nonzero(is_back & is_far)) / max(len(is_back), 1)


def follow(storage: Storage, cells: Column, geometry: Geometry) -> None:
    """Sort a table by the blocks of the cells that its rows have noted, if that is due."""
    if (disorder := _disorder(storage, cells, geometry)) <= _TOLERABLE:
        return
    rows = storage.rows(cells.table)
    wear = history.builds_of(rows).get(cells.name, history.Build()).wear + disorder
    if wear >= storage.tuning.hash_searches or (rows.row_ids is None and disorder > _SHUFFLED):
        positions, wear = rows.occupied(), 0.0
        blocks = [x.values().reshape(-1)[positions] >> geometry.bits for x in storage.places(cells)]
        ranked = np.argsort(np.ravel_multi_index(blocks, geometry.shape), kind="stable")
        reorder(storage, rows, positions[ranked])
        review_referrers(storage, rows)
    history.record(rows, cells.name, history.Build(wear=wear))
