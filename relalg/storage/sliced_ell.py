"""Sliced ELL storage for query loops: the k-th referrers of a block's rows lie side by side.

The referrers' table is itself put in that order, with holes, so the loop's reads are plain vector
loads and nothing is stored twice.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from relalg.backends.cpu import routines
from relalg.backends.memory import BLOCK, Buffer, zeros
from relalg.staging.ir.types import Inverse
from relalg.storage.indices import by_id, by_position
from relalg.storage.renumber import new_order, renumber, reorder
from relalg.storage.storage import Slicing, Storage
from relalg.storage.tables import MAX_POSITIONS, TableData, slabs, whole_blocks

WINDOW = 256  # rows are sorted by degree only this far, to keep their locality
TOLERABLE_PADDING = 1.08


def try_slicing(storage: Storage, inverse: Inverse, *, padding: float, firm: bool) -> bool:
    """Put a key's table in sliced ELL order, unless that would take over `padding` times its rows.
    Say whether it is in that order. A `firm` slicing is never replaced by another key's."""
    index = storage.index(inverse)
    (column, _), target = index.keys[0], index.target
    source, current = column.rows, storage.slicings.get(column.rows)
    if current and current.inverse == inverse:
        storage.slicings[source] = current._replace(firm=firm or current.firm)
        return True
    if len(index.keys) > 1 or source.pinned or source is target or not column.is_steady:
        return False
    if (current and (current.firm or not firm)) or storage.is_target(source):
        return False

    degrees = routines.count(by_position(index.keys), target.capacity)
    held, better = int(degrees.sum()), None
    if routines.sliced_size(degrees) > TOLERABLE_PADDING * held and storage.is_free(target):
        better, degrees = _by_degree(target, degrees)
    slack = 4 * WINDOW * firm
    if routines.sliced_size(degrees) > min(padding * held + slack, MAX_POSITIONS - source.count):
        column.is_relied_on = True  # so that other keys get another look, as after a checkpoint
        return False
    if better is not None:
        reorder(storage, target, better)

    starts, cursors = routines.lay_out_slices(degrees), degrees
    end, keys = int(starts[-1]) * BLOCK, by_id(index.keys)
    row_ids, order = new_order(end + source.count - held)
    routines.distribute(keys, cursors, BLOCK, order)
    if held < source.count:
        order[end:][: source.count - held] = np.flatnonzero(keys[0].reshape(-1)[: source.count] < 0)
    del keys, cursors, degrees, better
    renumber(storage, source, row_ids)
    storage.slicings[source] = Slicing(inverse, target, Buffer().fill(starts), firm)
    column.is_relied_on = True
    return True


def _by_degree(rows: TableData, degrees: NDArray[np.int32]) -> tuple[NDArray[np.int32], ...]:
    """The positions, sorted by falling degree within windows, and the degrees in that order."""
    positions, ranked = rows.occupied(), zeros(whole_blocks(rows.count), np.int32)
    for slab in slabs(rows.count, BLOCK):
        part = positions[slab]
        part[:] = part[np.lexsort((-degrees[part], np.arange(len(part)) // WINDOW))]
        ranked[: rows.count][slab] = degrees[part]
    return positions, ranked
