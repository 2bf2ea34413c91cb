"""Copies of the referrers' fields in the order of an inverse, so that its loops read them side by
side, and not all over their table.

They never change a result. A copy of a key lasts while that key is steady. A copy of a number is
made again after the field has changed, unless that keeps happening.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from relalg.backends.memory import BLOCK, MOST_COPIES, Buffer
from relalg.staging.analysis.effects import Effects
from relalg.staging.ir.types import NO_ROW, Column, Inverse
from relalg.storage.indices import Copy, InverseIndex
from relalg.storage.storage import Storage
from relalg.storage.tables import slabs

_LEAST_USES = 4  # launches that pay for making a copy
_MOST_WASTED = 2  # copies of a field that did not pay


def make_copies(
    storage: Storage, inverse: Inverse, slots: Sequence[tuple[Column, int]], *, in_csr: bool
) -> None:
    """Copy the slots that can be, into the order of an inverse's CSR or of its sliced index."""
    index = storage.index(inverse)
    for declared, slot in slots:
        copies = index.copied(in_csr=in_csr)
        column, is_key = storage.column(declared), slot in storage.column(declared).key_slots
        lasts = column.is_steady if is_key else storage.counts_changes and not column.is_volatile
        if lasts and (declared, slot) not in copies and len(copies) < MOST_COPIES:
            for key, _ in [*index.keys, (column, slot)]:
                key.is_relied_on |= bool(key.key_slots)
            if not is_key:
                storage.watch(column)
            copy = Copy(column, slot, storage.target(column, slot) if is_key else None, Buffer())
            _fill(index, copy, in_csr=in_csr)
            index.copies[in_csr].setdefault(declared, []).append(copy)


def _fill(index: InverseIndex, copy: Copy, *, in_csr: bool) -> None:
    entries = index.csr().entries if in_csr or index.sliced is None else index.sliced.entries
    rows, values = entries.read().view(np.int32), copy.column.places[copy.slot].values()
    if copy.buffer.size != len(rows) * values.itemsize:
        copy.buffer.allocate(len(rows) * values.itemsize)
    copy.buffer.discard()
    found = copy.buffer.data.view(values.dtype)
    for slab in slabs(len(rows), 64):
        at = rows[slab]  # `take` would copy all of a strided array
        found[slab] = values.take(at) if values.flags.contiguous else values[divmod(at, BLOCK)]
        if copy.is_key:
            found[slab][at < 0] = NO_ROW
    copy.version, copy.uses = copy.column.version, 0


def numbers_read(storage: Storage, every: Iterable[Effects]) -> list[tuple[InverseIndex, Copy]]:
    """The copies of numbers that tasks with these effects may read."""
    found = {
        (inverse, field, slot): (storage.index(inverse), copy)
        for effects in every
        for inverse in effects.own_inverses
        for (field, slot), copy in storage.index(inverse).copied(in_csr=False).items()
        if not copy.is_key and field in effects.columns
    }
    return list(found.values())


def refresh(storage: Storage, copies: Iterable[tuple[InverseIndex, Copy]]) -> None:
    """Bring copies of numbers up to date for one launch, which may be their last."""
    stale = []
    for index, copy in copies:
        if copy.version != copy.column.version:
            copy.column.wasted_copies += copy.uses < _LEAST_USES
            _fill(index, copy, in_csr=False)
            stale.append(copy.column)
        copy.uses += 1
    storage.stop_copying(column for column in stale if column.wasted_copies >= _MOST_WASTED)
