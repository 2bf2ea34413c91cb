"""The steps that a graph records for a load or a copy."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from relalg.graphs import moves
from relalg.graphs.steps import Launch, OnHost, Step
from relalg.staging.errors import DataError
from relalg.staging.types import NO_ROW, Column, Table
from relalg.storage import transfer
from relalg.storage.stamps import Snapshot, Stamp
from relalg.storage.storage import Storage
from relalg.typed.arrays import checked_slots


def copy(storage: Storage, source: Column, target: Column) -> Launch | OnHost:
    name, column = f"copy {source} to {target}", storage.column
    if column(source).key_slots:
        return OnHost(name, lambda: transfer.copy(storage, column(source), column(target)))
    return moves.copy(name, (source, target))


def load(storage: Storage, column: Column, data: Any) -> list[Step]:
    """One value fills whatever rows the table has at each run. An array is for its present ones."""
    rows = storage.rows(column.table)
    rows.refresh()
    slots = checked_slots(column.kind, data, rows.shape, column.name)
    if rows.pitch and not rows.count:
        return []
    if rows.count < 2 and not rows.pitch:  # only more rows show whether it is one value
        try:
            slots = checked_slots(column.kind, data, (2,), column.name)
        except DataError:
            return [_array(storage, column, data)]
    if any(any(slot.strides) for slot in slots):
        return [_array(storage, column, data)]
    if storage.column(column).key_slots:
        return [_fill_keys(storage, column, [slot.flat[0] for slot in slots])]
    return [moves.fill(column, slots)]


def _array(storage: Storage, column: Column, data: Any) -> Step:
    frozen = dataclasses.replace(column, name=f"the data for {column}")
    transfer.prepare_load(storage, storage.column(frozen), data)()
    step = copy(storage, frozen, column)
    step.stamps = (Stamp(storage.rows(column.table)), *_targets(storage, column))
    return step


def _fill_keys(storage: Storage, column: Column, values: list[Any]) -> Step:
    def prepared() -> Callable[[], None]:
        data = storage.column(column)
        slots = [np.broadcast_to(value, data.rows.shape) for value in values]
        return transfer.prepare_slots(storage, data, slots)

    prepared()  # a bad key should show now
    named = [
        Snapshot(Stamp(storage.rows(kind)), np.array([value], np.int64))
        if isinstance(kind, Table) and value != NO_ROW
        else None
        for kind, value in zip(column.slots, values, strict=True)
    ]

    def fill() -> None:
        values[:] = [x.ids()[0] if x else old for x, old in zip(named, values, strict=True)]
        prepared()()

    return OnHost(f"fill {column}", fill, tuple(filter(None, named)))


def _targets(storage: Storage, column: Column) -> list[Stamp]:
    tables = {storage.resolve(kind): None for kind in column.slots if isinstance(kind, Table)}
    return [Stamp(storage.rows(table)) for table in tables if table in storage.tables]
