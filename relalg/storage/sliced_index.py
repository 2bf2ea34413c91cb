"""Sliced ELL for an inverse whose referrers cannot be put in that order themselves.

That is so for a second query over one table, one on several keys, and one whose table must keep its
order. The slices then hold the referrers' positions, and `copies` adds some of their fields.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from relalg.backends.cpu.runtime import routines
from relalg.backends.memory import Buffer, SlicedIndex
from relalg.staging.analysis.effects import Effects
from relalg.staging.ir.types import Inverse
from relalg.staging.source import Position
from relalg.storage.indices import by_position
from relalg.storage.sliced_ell import lay_out, unsorted_form
from relalg.storage.storage import Storage
from relalg.storage.tables import MAX_POSITIONS, slabs

_FEWEST = 1 << 12  # referrers
_PADDING = 4.0  # slices are never slower than CSR, so this only bounds their memory


def is_worth_indexing(storage: Storage, inverse: Inverse) -> bool:
    index = storage.index(inverse)
    is_steady = all(column.is_steady for column, _ in index.keys)
    return is_steady and not (_is_small(storage, inverse) or index.keys[0][0].rows.is_output)


def try_indexing(storage: Storage, inverse: Inverse) -> bool:
    """Give an inverse a sliced index, if its keys are steady, and say whether it has one. No row
    moves."""
    index = storage.index(inverse)
    source = index.keys[0][0].rows
    if not is_worth_indexing(storage, inverse):
        return False
    if index.sliced is None:
        for column, _ in index.keys:
            column.is_relied_on = True
        degrees = routines.count(by_position(index.keys), index.target.capacity)
        cost, form = unsorted_form(degrees)
        if cost > min(_PADDING * int(degrees.sum(dtype=np.int64)), MAX_POSITIONS - source.count):
            return False
        slices, entries = lay_out(index, degrees, form, loose=0)
        order = entries.data.view(np.int32)
        for slab in slabs(len(order), 64):
            order[slab] = source.positions_of(order[slab])
        source.forget_positions()
        masks = Buffer().fill(np.packbits(order >= 0, bitorder="little"))
        index.sliced = SlicedIndex(slices, masks, entries)
    return True


def slow_queries(storage: Storage, effects: Effects) -> Iterator[tuple[Position, str]]:
    """Say why a query of the own row goes through CSR, where its table is large enough to tell."""
    places = {
        access.target: access.position for access in effects.accesses if access.mode == "invert"
    }
    for inverse in effects.own_inverses if storage.optimises else ():
        is_sliced = storage.slices(inverse) or storage.sliced_index(inverse)
        for column, _ in () if is_sliced or _is_small(storage, inverse) else inverse.keys:
            if not storage.column(column).is_steady:
                yield places[column], _CHANGING.format(column)


def _is_small(storage: Storage, inverse: Inverse) -> bool:
    return storage.rows(inverse.table).count < min(_FEWEST, storage.tuning.large_table)


_CHANGING = (
    "{} keeps changing, so the query is built again after each change, and gathers its rows one "
    "by one. If the loop only reduces, a kernel over those rows can scatter instead"
)
