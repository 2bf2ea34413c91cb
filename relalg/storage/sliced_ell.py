"""Sliced ELL storage for query loops: the k-th referrers of a block's rows lie side by side.

The referrers' table is itself put in that order, with holes, so the loop's reads are plain vector
loads and nothing is stored twice. A row that is much longer than its block's others keeps the rest
of its referrers one after another, as a tail.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.backends.cpu.runtime import routines
from relalg.backends.memory import BLOCK, Buffer, SliceForm, Slices, zeros
from relalg.staging.ir.types import Inverse
from relalg.storage.indices import InverseIndex, by_id, by_position
from relalg.storage.renumber import new_order, renumber, reorder
from relalg.storage.storage import Slicing, Storage
from relalg.storage.tables import MAX_POSITIONS, TableData, whole_blocks

# Rows are sorted by degree only within windows, to keep their locality.
WINDOW, WIDE_WINDOW = 256, 8192
TOLERABLE_PADDING, WIDENING_PADDING = 1.08, 1.15  # beyond these, each window is tried
TAILS_PAY = 0.9  # of the cost without them
_DEEPEST_PLAIN = 1024  # threads can share a block only in the other forms
_LOOSEST = 3 * BLOCK  # the most that one position can cost: as a tail of its own
_FEWEST_TO_GROUP = 8  # referrers, on average


class _Candidate(NamedTuple):
    cost: int
    form: SliceForm
    degrees: NDArray[np.int32]
    positions: NDArray[np.int32] | None  # the target's new order


def try_slicing(
    storage: Storage,
    inverse: Inverse,
    *,
    padding: float,
    firm: bool,
    is_sparse: bool = False,
    is_frontier: bool = False,
) -> bool:
    """Put a key's table in sliced ELL order, unless that would cost over `padding` times its rows.
    Say whether it is in that order. A `firm` slicing is never replaced by another key's.

    A loop that `is_sparse` may run for few of a block's rows, and is best served by tails alone.
    So is one that `is_frontier`, however short: sorting by degree would part neighbouring rows.
    """
    index = storage.index(inverse)
    (column, _), target = index.keys[0], index.target
    source, current = column.rows, storage.slicings.get(column.rows)
    is_sliced = current is not None and current.inverse == inverse
    if current and is_sliced:
        storage.slicings[source] = current._replace(firm=firm or current.firm)
        if current.slices.form is not SliceForm.GROUPED or is_sparse or is_frontier or not firm:
            return True
    elif (
        (len(index.keys) > 1 or source.pinned or source is target or not column.is_steady)
        or (current and (current.firm or not firm))
        or storage.is_target(source)
        or source.colour_sorts
    ):
        return False

    degrees = routines.count(by_position(index.keys), target.capacity)
    held = int(degrees.sum())
    if is_frontier or (is_sparse and held >= _FEWEST_TO_GROUP * target.count):
        best = _Candidate(held + target.capacity, SliceForm.GROUPED, degrees, None)
    else:
        best = _cheapest(target, degrees, held, may_sort=storage.is_free(target, but=source))
    del degrees
    slack = 4 * WINDOW * firm
    if best.cost > min(padding * held + slack, MAX_POSITIONS - source.count - BLOCK):
        column.is_relied_on = True  # so that other keys get another look, as after a checkpoint
        return is_sliced
    if best.positions is not None:
        reorder(storage, target, best.positions)
    slices, row_ids = lay_out(index, best.degrees, best.form, source.count - held)
    del best
    renumber(storage, source, row_ids)
    storage.slicings[source] = Slicing(inverse, target, slices, firm)
    column.is_relied_on = True
    return True


def restore_slicing(storage: Storage, inverse: Inverse, form: SliceForm, *, firm: bool) -> None:
    """Take a table to be sliced, but only if its order is just what slicing would make it."""
    index = storage.index(inverse)
    column, order = index.keys[0][0], index.keys[0][0].rows.order
    degrees = routines.count(by_position(index.keys), index.target.capacity)
    if order is None or routines.sliced_cost(degrees, form) > _LOOSEST * len(order):
        return
    slices, row_ids = lay_out(index, degrees, form, loose=0)
    end = _end(slices)
    if np.array_equal(order[:end], row_ids.read().view(np.int32)[:end]):
        storage.slicings[column.rows] = Slicing(inverse, index.target, slices, firm)
        column.is_relied_on = True


def _end(slices: Slices) -> int:
    """The position at which the rows with no key start."""
    return (int(slices.starts()[-1]) + (slices.form is not SliceForm.PLAIN)) * BLOCK


def lay_out(
    index: InverseIndex, degrees: NDArray[np.int32], form: SliceForm, loose: int
) -> tuple[Slices, Buffer]:
    """The slices, and the id of the row at each position. It uses up `degrees`.

    `loose` is the number of rows that have no key, if they are to follow the slices.
    """
    count = index.keys[0][0].rows.count
    words = routines.lay_out_slices(degrees, form)
    slices, keys = Slices(Buffer().fill(words), form), by_id(index.keys)
    row_ids, order = new_order((end := _end(slices)) + loose)
    routines.distribute(keys, degrees, BLOCK, order, 0 if form is SliceForm.PLAIN else words)
    if loose:
        order[end:][:loose] = np.flatnonzero(keys[0].reshape(-1)[:count] < 0)
    return slices, row_ids


def _cheapest(
    target: TableData, degrees: NDArray[np.int32], held: int, *, may_sort: bool
) -> _Candidate:
    """Sort the target no more widely than it takes to make the padding small."""
    best = _candidate(degrees, None)
    for window, tolerable in (WINDOW, TOLERABLE_PADDING), (WIDE_WINDOW, WIDENING_PADDING):
        if may_sort and best.cost > tolerable * held:
            best = _candidate(*_by_degree(target, degrees, window))
    return best


def _candidate(degrees: NDArray[np.int32], positions: NDArray[np.int32] | None) -> _Candidate:
    return _Candidate(*unsorted_form(degrees), degrees, positions)


def unsorted_form(degrees: NDArray[np.int32]) -> tuple[int, SliceForm]:
    """The cost of the better form for these degrees as they stand, and that form."""
    plain, tailed = (routines.sliced_cost(degrees, x) for x in (SliceForm.PLAIN, SliceForm.TAILED))
    if tailed < TAILS_PAY * plain or degrees.max() > _DEEPEST_PLAIN:
        return tailed, SliceForm.TAILED
    return plain, SliceForm.PLAIN


def _by_degree(
    rows: TableData, degrees: NDArray[np.int32], window: int
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The degrees, falling within each window, and the positions in that order."""
    positions, ranked = rows.occupied(), zeros(whole_blocks(rows.count), np.int32)
    for first in range(0, rows.count, WIDE_WINDOW):
        part = positions[first : first + WIDE_WINDOW]
        part[:] = part[np.lexsort((-degrees[part], np.arange(len(part)) // window))]
        ranked[first : first + len(part)] = degrees[part]
    return ranked, positions
