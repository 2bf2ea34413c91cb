"""Moves values between storage and the host's arrays, and between fields."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.backends.memory import BLOCK, Buffer
from relalg.staging import messages
from relalg.staging.errors import DataError
from relalg.staging.ir.types import NO_ROW, Column, Register
from relalg.storage.atomic import complete
from relalg.storage.layouts import make_alike
from relalg.storage.stacking import copy_slots, stacked
from relalg.storage.storage import Storage
from relalg.storage.tables import ColumnData
from relalg.typed import arrays, kinds
from relalg.typed.kinds import KeyKind, Kind
from relalg.typed.words import Words, value_of


def read(storage: Storage, column: ColumnData) -> NDArray[Any]:
    rows = column.rows
    result = np.zeros(rows.shape, arrays.dtype_of(column.kind))
    views = list(arrays.slot_views(column.kind, result, len(rows.shape)))
    for view, stored in stacked(views, [place.values() for place in column.places]):
        view[...] = rows.in_host_order(stored)
    for slot in column.key_slots:
        if target := storage.target(column, slot):
            views[slot][...] = target.ids_at(views[slot])
    return result


def prepare_load(storage: Storage, column: ColumnData, data: Any) -> Callable[[], None]:
    """Check data, and return a function that loads it and cannot fail."""
    slots = arrays.checked_slots(column.kind, data, column.rows.shape, column.name)
    return prepare_slots(storage, column, slots)


def prepare_slots(
    storage: Storage, column: ColumnData, slots: list[NDArray[Any]]
) -> Callable[[], None]:
    """Like `prepare_load`, given an array of the table's shape for each slot. Only keys are
    checked."""
    for slot in column.key_slots:
        leaf = kinds.leaves(column.kind)[slot]
        assert isinstance(leaf, KeyKind)
        slots[slot] = key_positions(storage, column.name, leaf, slots[slot])
    own = [buffer.unfetched() for buffer in column.buffers]
    # A view of a borrowed array would be overwritten while it is read.
    slots = [x.copy() if any(np.may_share_memory(x, y) for y in own) else x for x in slots]

    def load() -> None:
        column.version += 1
        is_uniform = column.rows.count and not any(any(slot.strides) for slot in slots)
        has_zeros = column.rows.table.is_sparse  # in its holes
        if column.mirror and is_uniform and not (column.key_slots or has_zeros):
            column.mirror.fill(column.places, [slot.flat[0] for slot in slots])
            return
        if column.places[0].neighbours <= len(column.places):
            for buffer in column.buffers:
                buffer.discard()
        for slot in column.key_slots:  # the host may never have seen the holes after a join's rows
            column.places[slot].view()[-1] = NO_ROW
        for stored, values in stacked([place.view() for place in column.places], slots):
            column.rows.put(stored, values)
        if column.key_slots:
            column.is_complete = True
            storage.keys_changed(column)

    return lambda: complete(load)


def key_positions(
    storage: Storage, name: str, kind: KeyKind, ids: NDArray[Any], by_id: NDArray[Any] | None = None
) -> NDArray[Any]:
    """Check keys, and give what storage holds for them. A target about to grow gives `by_id`."""
    ids = ids if ids.dtype.kind == "i" else ids.astype(np.int32)
    if not _check_range(storage, name, kind, ids, None if by_id is None else len(by_id)):
        return ids
    if by_id is None:
        return storage.rows(kind.type).positions_of(ids)
    return np.where(ids < 0, NO_ROW, by_id[ids])


def _check_range(
    storage: Storage,
    name: str,
    kind: KeyKind,
    keys: NDArray[Any],
    count: int | None = None,
    rows: NDArray[Any] | None = None,
) -> bool:
    """Say whether any key leads to a row. `rows` has the id of each one's referrer."""
    lowest = NO_ROW if kind.nullable else 0
    if not keys.size or keys.max() == NO_ROW == lowest == keys.min():
        return False
    target = storage.rows(kind.type)
    count = target.count if count is None else count
    if keys.min() < lowest or keys.max() >= count:
        at = int(np.flatnonzero((keys < lowest) | (keys >= count))[0])
        message = messages.BAD_NULLABLE_KEY if kind.nullable else messages.BAD_KEY
        row, key = at if rows is None else rows[at], int(keys.flat[at])
        raise DataError(
            message.format(row=row, field=name, key=key, table=target.table, count=count)
        )
    return True


def check_keys(
    storage: Storage, column: Column, slots: list[NDArray[Any]], rows: NDArray[Any] | None = None
) -> None:
    """Check the range of the keys in the slots of a whole table, or of the rows with these ids."""
    for leaf, keys in zip(kinds.leaves(column.kind), slots, strict=True):
        if isinstance(leaf, KeyKind):
            _check_range(storage, column.name, leaf, keys, rows=rows)


def check_new_keys(storage: Storage, column: Column, slots: list[NDArray[Any]], total: int) -> None:
    """Check the range of the keys in the slots of rows that bring their table to a `total`."""
    for leaf, keys in zip(kinds.leaves(column.kind), slots, strict=True):
        if isinstance(leaf, KeyKind):
            count = total if storage.resolve(leaf.type) is column.table else None
            _check_range(storage, f"the new {column}", leaf, keys, count)


def check_repeats(name: str, ids: NDArray[Any], slots: list[NDArray[Any]]) -> None:
    """Raise if a row is given twice with different values."""
    if (ids[1:] > ids[:-1]).all():
        return
    order = np.argsort(ids, kind="stable")
    again = np.flatnonzero(ids[order[1:]] == ids[order[:-1]])
    for slot in slots:
        a, b = slot[order[again]], slot[order[again + 1]]
        if (differs := (a != b) & ((a == a) | (b == b))).any():
            row = ids[order[again[differs.argmax()]]]
            raise DataError(f"row {row} of {name} is given two different values. Give it one")


def read_rows(storage: Storage, column: ColumnData, ids: NDArray[Any]) -> list[NDArray[Any]]:
    """Each slot's values on a few rows, without a copy of the rest."""
    where, found = np.divmod(column.rows.positions_of(ids), BLOCK), []
    for slot, place in enumerate(column.places):
        values = place.values()[where]
        is_set_key = slot in column.key_slots and (values != NO_ROW).any()
        target = storage.target(column, slot) if is_set_key else None
        found.append(values if target is None else target.ids_at(values))
    return found


def load_rows(
    storage: Storage, column: ColumnData, ids: NDArray[Any], slots: list[NDArray[Any]]
) -> None:
    slots = [x.astype(place.dtype) for x, place in zip(slots, column.places, strict=True)]
    check_repeats(column.name, ids, slots)
    for slot, leaf in enumerate(kinds.leaves(column.kind)):
        if isinstance(leaf, KeyKind):
            slots[slot] = key_positions(storage, column.name, leaf, slots[slot])
    where = np.divmod(column.rows.positions_of(ids), BLOCK)

    def load() -> None:
        for place, values in zip(column.places, slots, strict=True):
            place.view()[where] = values
        _changed(storage, column, is_complete=column.check_complete())

    complete(load)


def saved(storage: Storage, column: ColumnData) -> Callable[[], None]:
    """A function that gives a field its present values again, unset keys included.

    Rows may move meanwhile, but none may come or go.
    """
    rows, is_complete = column.rows, column.check_complete()
    slots = [rows.in_host_order(place.values()).copy() for place in column.places]
    targets = {slot: found for slot in column.key_slots if (found := storage.target(column, slot))}
    for slot, target in targets.items():
        slots[slot] = target.ids_at(slots[slot])

    def put_back() -> None:
        for slot, (place, values) in enumerate(zip(column.places, slots, strict=True)):
            rows.put(
                place.view(), targets[slot].positions_of(values) if slot in targets else values
            )
        _changed(storage, column, is_complete=is_complete)

    return put_back


def slot_bytes(register: Register) -> NDArray[np.bool_]:
    """Which bytes of a global's buffer hold its slots."""
    sizes = np.array([kind.bits // 8 for kind in register.slots])
    return (np.arange(8) < sizes[:, None]).ravel()


def read_global(storage: Storage, register: Register, kind: Kind) -> NDArray[Any]:
    return value_of(kind, storage.register(register).read().view(np.uint64))


def set_global(storage: Storage, register: Register, words: Words) -> None:
    buffer = storage.register(register)
    buffer.discard()
    buffer.data.view(np.uint64)[:] = words


def copy(storage: Storage, source: ColumnData, target: ColumnData) -> None:
    def overwrite() -> None:
        if mirror := source.mirror or target.mirror:
            mirror.copy(source.places, target.places)
        else:
            copy_slots([x.view() for x in target.places], [x.values() for x in source.places])
        _changed(storage, target, is_complete=source.is_complete)

    complete(overwrite)


def swap(storage: Storage, a: ColumnData, b: ColumnData) -> None:
    """Exchange buffers. The two are packed alike first, so that no kernel is compiled again."""
    if not make_alike(storage, a, b):
        _swap_values(storage, a, b)
        return
    ours, theirs = a.buffers, b.buffers
    pairs = [*zip(ours + theirs, map(Buffer.twin, theirs + ours), strict=True)]
    was_complete = a.is_complete, b.is_complete

    def exchange() -> None:
        for buffer, other in pairs:
            buffer.adopt(other)
        _changed(storage, a, is_complete=was_complete[1])
        _changed(storage, b, is_complete=was_complete[0])

    complete(exchange)


def _swap_values(storage: Storage, a: ColumnData, b: ColumnData) -> None:
    steps: list[Callable[[], None]] = []
    for ours, theirs in ((a, b), (b, a)):
        places = zip(ours.places, theirs.places, strict=True)
        steps += [partial(np.copyto, to.view(), old.values().copy()) for to, old in places]
        steps.append(partial(_changed, storage, ours, is_complete=theirs.is_complete))
    complete(*steps)


def _changed(storage: Storage, column: ColumnData, *, is_complete: bool) -> None:
    column.is_complete, column.version = is_complete, column.version + 1
    if column.key_slots:
        storage.keys_changed(column)
        if not column.is_complete:  # launches took it to be set for good
            storage.invalidate()
