"""A copy of some fields, globals and rows, to restore if a run ends in a `DataError`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from functools import partial

from relalg.backends.memory import Buffer
from relalg.staging.errors import DataError, SchemaError
from relalg.staging.ir.types import NO_ROW, Column, Register, Table
from relalg.storage import transfer
from relalg.storage.atomic import complete
from relalg.storage.storage import Storage
from relalg.storage.tables import TableData

_Restore = Callable[[], None]


def back_up(
    storage: Storage, changed: Iterable[Column | Register], outputs: Iterable[Table]
) -> _Restore:
    """Copy some data, and give the function that restores it. `outputs` are the tables whose rows
    joins replace."""
    targets, steps = dict.fromkeys(changed), list[_Restore]()
    replaced = list(filter(None, map(storage.tables.get, outputs)))
    steps += (partial(rows.return_to, rows.origins, rows.active) for rows in storage.sparse_grids)
    for rows in replaced:
        steps.append(_rows(storage, rows))
        targets |= dict.fromkeys(rows.columns)
    for target in targets:
        if isinstance(target, Register):
            steps.append(_bytes(storage.register(target)))
        else:
            # A table that the store lacks, or a view that cannot be counted, has no values.
            with contextlib.suppress(DataError, SchemaError):
                steps.append(_field(storage, target, replaced))
    return lambda: complete(*steps)


def _bytes(buffer: Buffer) -> _Restore:
    data = buffer.read().copy()

    def restore() -> None:
        buffer.data[:] = data

    return restore


def _field(storage: Storage, column: Column, replaced: list[TableData]) -> _Restore:
    data = storage.column(column)
    put_back = transfer.saved(storage, data)
    ends = [data.rows, *filter(None, (storage.target(data, slot) for slot in data.key_slots))]
    generations = {
        rows: rows.generation for rows in ends if rows not in replaced and not rows.table.is_sparse
    }

    def restore() -> None:
        if all(rows.generation == x for rows, x in generations.items()):  # a view's may differ
            put_back()

    return restore


def _rows(storage: Storage, rows: TableData) -> _Restore:
    """The function that gives a join's output its present rows again, with blank fields."""
    stable_ids, first, following, count = (
        rows.stable_ids,
        rows.first_stable_id,
        rows.next_stable_id,
        rows.count,
    )
    generation = rows.generation

    def restore() -> None:
        if rows.generation == generation:
            return
        rows.relabel(None, stable_ids, following, count=count)
        rows.first_stable_id = first
        for column in rows.columns.values():
            for place in column.places:
                place.buffer.allocate(rows.capacity * place.packing.stride)
        for column in rows.columns.values():
            for slot in column.key_slots:
                column.places[slot].view()[...] = NO_ROW
                column.is_complete = False
        storage.order_changed(rows)

    return restore
