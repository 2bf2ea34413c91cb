"""The steps that a graph records for a load or a copy."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.runtime import moves
from relalg.runtime.context import Context
from relalg.runtime.steps import Launch, OnHost, Step
from relalg.staging.errors import DataError
from relalg.staging.ir.types import NO_ROW, Column, Table
from relalg.storage import transfer
from relalg.storage.storage import Storage
from relalg.storage.versions import Snapshot, TableVersion
from relalg.typed.arrays import checked_slots


def _has_keys(column: Column) -> bool:
    return any(isinstance(kind, Table) for kind in column.slots)


def copy(context: Context, source: Column, target: Column) -> Launch | OnHost:
    name = f"copy {source} to {target}"
    if _has_keys(source):
        return OnHost(name, lambda: context.executor.copy(source, target), target, source)
    return moves.copy(name, (source, target))


def load(context: Context, column: Column, data: Any) -> list[Step]:
    """The steps for a load. One value fills whatever rows the table has at each run. An array is
    for its present ones."""
    rows = context.storage.rows(column.table)
    rows.refresh()
    slots = checked_slots(column.kind, data, rows.shape, column.name)
    if rows.is_empty_grid:
        return []
    whole = slots
    if rows.count < 2 and not rows.grid:  # only more rows show whether it is one value
        try:
            slots = checked_slots(column.kind, data, (2,), column.name)
        except DataError:
            return [_array(context, column, whole)]
    if any(any(slot.strides) for slot in slots):
        return [_array(context, column, whole)]
    if _has_keys(column):
        return [_fill_keys(context, column, [slot.flat[0] for slot in slots])]
    return [moves.fill(column, slots)]


def _array(context: Context, column: Column, slots: list[NDArray[Any]]) -> Step:
    frozen, storage = dataclasses.replace(column, name=f"the data for {column}"), context.storage
    context.executor.load(frozen, lambda: slots)
    step = copy(context, frozen, column)
    step.versions = (TableVersion(storage.rows(column.table)), *_targets(storage, column))
    return step


def _fill_keys(context: Context, column: Column, values: list[Any]) -> Step:
    storage = context.storage

    def slots() -> list[NDArray[Any]]:
        return [np.broadcast_to(value, storage.rows(column.table).shape) for value in values]

    transfer.check_keys(storage, column, slots())  # a bad key should show now
    named = [
        Snapshot(TableVersion(storage.rows(kind)), np.array([value], np.int64))
        if isinstance(kind, Table) and value != NO_ROW
        else None
        for kind, value in zip(column.slots, values, strict=True)
    ]

    def fill() -> None:
        values[:] = [x.ids()[0] if x else old for x, old in zip(named, values, strict=True)]
        context.executor.load(column, slots)

    return OnHost(f"fill {column}", fill, column, versions=tuple(filter(None, named)))


def _targets(storage: Storage, column: Column) -> list[TableVersion]:
    tables = {storage.resolve(kind): None for kind in column.slots if isinstance(kind, Table)}
    return [TableVersion(storage.rows(table)) for table in tables if table in storage.tables]
