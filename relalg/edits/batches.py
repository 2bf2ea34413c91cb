"""Appends and deletes many rows at once, with NumPy. All is checked before anything changes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.backends.memory import BLOCK, send_rows
from relalg.backends.signals import held_back
from relalg.edits.metadata import PAGE
from relalg.runtime.context import Context
from relalg.staging.errors import DataError, SchemaError
from relalg.staging.ir.types import NO_ROW, Column, Table
from relalg.staging.tracing.symbols import describe
from relalg.storage import resizing, transfer
from relalg.storage.atomic import complete
from relalg.storage.storage import Storage
from relalg.storage.tables import ColumnData, TableData
from relalg.typed import arrays, kinds
from relalg.typed.fields import column_of, fields_of
from relalg.typed.schemas import is_view

_MOST_SENDS = 64  # past this, one upload of a whole field is quicker


def checked_rows(
    context: Context, rows: TableData, count: int, given: Mapping[Column, Any]
) -> tuple[int, int, dict[Column, list[NDArray[Any]]]]:
    """Check the arguments of an append, except for the range of keys. Return the number of new
    rows, the capacity that the table needs, and the values of each field's slots."""
    count = _count(count)
    check_resizable(context, rows)
    for column in given:
        if column.table is not rows.table:
            raise SchemaError(f"{column} is no field of {rows.table}, to which these rows go")
    for column in (column_of(field) for field in fields_of(rows.table.relation)):
        if count and column not in given and _needs_keys(column):
            raise DataError(f"{column} may not be None, so append needs its keys for the new rows")
    total, capacity = rows.count + count, rows.capacity
    if total > capacity:
        capacity = resizing.larger(rows, least=total)
    data = {c: arrays.checked_slots(c.kind, x, (count,), c.name) for c, x in given.items()}
    return count, capacity, data


def append(
    context: Context, rows: TableData, count: int, given: Mapping[Column, Any]
) -> NDArray[np.int64]:
    """Append rows in free positions, growing the table if need be, and return their ids."""
    count, capacity, data = checked_rows(context, rows, count, given)
    storage, total = context.storage, rows.count + count
    kept, is_free = _positions(rows), np.ones(capacity, bool)
    is_free[kept] = False
    new = np.flatnonzero(is_free)[:count].astype(np.int32)
    positions = np.concatenate([kept, new])
    for column, slots in data.items():
        for slot, leaf in enumerate(kinds.leaves(column.kind)):
            if isinstance(leaf, kinds.KeyKind):
                own = positions if storage.resolve(leaf.type) is rows.table else None
                name = f"the new {column}"
                slots[slot] = transfer.key_positions(storage, name, leaf, slots[slot], own)
    ids = np.arange(rows.count, total, dtype=np.int64)
    if not count:
        return ids
    for column in given:
        storage.column(column)
    next_stable_id = rows.next_stable_id + count
    stable_ids = np.concatenate(
        [rows.pin_stable_ids(), np.arange(rows.next_stable_id, next_stable_id)]
    )

    def write() -> None:
        for column, held in list(rows.columns.items()):
            blank = [NO_ROW if slot in held.key_slots else 0 for slot in range(len(held.slots))]
            _write(held, new, dict(enumerate(data.get(column, blank))))
            held.is_complete &= column in data or not _needs_keys(column)  # an outside field

    steps = (
        write,
        lambda: resizing.relabel(storage, rows, positions, stable_ids, next_stable_id, count),
    )
    with held_back():
        if capacity > rows.capacity:
            resizing.grow(rows, capacity, *steps)
        else:
            complete(*steps)
        resizing.compact_if_sparse(storage, rows)
    return ids


def delete(context: Context, rows: TableData, ids: NDArray[np.int64]) -> None:
    """Delete rows, unless a key of a row that stays leads to one of them.

    A view loses its rows that lead to these at once, and any others when it is next used.
    """
    storage = context.storage
    check_resizable(context, rows)
    if not len(ids):
        return
    going = {rows: np.zeros(rows.count, bool)}  # by id
    going[rows][ids] = True
    is_going = np.zeros(rows.capacity + 1, bool)  # by position, and the last for NO_ROW
    is_going[rows.positions_of(ids)] = True
    for column, keys in _keys_into(storage, rows):
        referrers, leads = column.rows, is_going[keys]
        stays = leads & ~going[rows] if referrers is rows else leads
        if not stays.any():
            continue
        if not is_view(referrers.table):
            first = int(stays.argmax())
            target = rows.ids_at(keys[first : first + 1])[0]
            raise undeletable(rows.table, target, column.name, first)
        context.check_not_lent(*referrers.columns.values())
        going[referrers] = going.get(referrers, False) | leads
    steps = []
    for table, mask in going.items():
        positions = _positions(table)
        kept, stable_ids = positions[~mask], table.pin_stable_ids()[~mask]
        steps.append(functools.partial(_remove, storage, table, positions[mask], kept, stable_ids))
    with held_back():
        complete(*steps)
        for table in going:
            resizing.compact_if_sparse(storage, table)


def undeletable(table: Table, row: int, key: str, referrer: int) -> DataError:
    return DataError(
        f"row {row} of {table} cannot be deleted, since {key} leads to it from row {referrer}. "
        "Delete that row first, or change its key"
    )


def _remove(
    storage: Storage,
    rows: TableData,
    gone: NDArray[Any],
    kept: NDArray[Any],
    stable_ids: NDArray[np.int64],
) -> None:
    for column in rows.columns.values():
        _write(column, gone, dict.fromkeys(column.key_slots, NO_ROW))
    resizing.relabel(storage, rows, kept, stable_ids, rows.next_stable_id, len(gone))


def _count(count: Any) -> int:
    if isinstance(count, bool) or not hasattr(count, "__index__") or np.ndim(count):
        raise DataError(f"append needs a whole number of rows, not {describe(count)}")
    if operator.index(count) < 0:
        raise DataError(f"append needs a number of rows from 0 up, not {count}")
    return operator.index(count)


def check_resizable(context: Context, rows: TableData) -> None:
    if rows.table.is_sparse:
        raise SchemaError(f"{rows.table} is a sparse grid. Give it cells with store.activate")
    if rows.grid:
        raise SchemaError(f"{rows.table} is a grid, so its cells cannot be added or deleted")
    if is_view(rows.table):
        raise SchemaError(
            f"the rows of the view {rows.table} come from its viewdef. Edit the tables that it is "
            "made of"
        )
    lent = (loan.column for loan in context.loans if isinstance(loan.column, Column))  # by ranks
    context.check_not_lent(*rows.columns.values(), *(c for c in lent if c.table is rows.table))


def _needs_keys(column: Column) -> bool:
    return not all(getattr(leaf, "nullable", True) for leaf in kinds.leaves(column.kind))


def _positions(rows: TableData) -> NDArray[Any]:
    return rows.positions_of(np.arange(rows.count, dtype=np.int32))


def _keys_into(storage: Storage, target: TableData) -> Iterator[tuple[ColumnData, NDArray[Any]]]:
    """Yield each key slot that leads to `target`, as its field and its values in id order."""
    for rows in storage.tables.values():
        for column in list(rows.columns.values()):
            for slot in column.key_slots:
                if storage.target(column, slot) is target:
                    yield column, rows.in_host_order(column.places[slot].values()).reshape(-1)


def _write(column: ColumnData, positions: NDArray[Any], values: Mapping[int, Any]) -> None:
    """Set some slots at some positions, and send a GPU only the pages that hold those."""
    if not values:
        return
    where, capacity = np.divmod(positions, BLOCK), column.rows.capacity
    for slot, value in values.items():
        column.places[slot].buffer.read()
        column.places[slot].unfetched()[where] = value
    is_changed = np.zeros(-(-capacity // PAGE), np.int8)
    is_changed[positions // PAGE] = 1
    edges = np.flatnonzero(np.diff(is_changed, prepend=0, append=0)) * PAGE
    runs = np.minimum(edges, capacity).reshape(-1, 2)
    runs = runs if len(runs) <= _MOST_SENDS else np.array([[runs[0, 0], runs[-1, 1]]])
    send_rows((column.places[slot] for slot in values), runs.tolist())
