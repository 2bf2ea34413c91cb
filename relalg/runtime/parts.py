"""Reads, loads and partitions some of a table's rows, by id. With MPI, each rank names its own."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.runtime.context import Context, on_host
from relalg.staging.errors import DataError, SchemaError
from relalg.staging.ir.types import Column
from relalg.storage import transfer
from relalg.storage.tables import TableData
from relalg.typed import arrays


def checked_numbers(what: str, given: Any, bound: int, whose: str) -> NDArray[np.int64]:
    """The user's numbers as an array. They must be whole, and from 0 to below `bound`."""
    try:
        numbers = np.asarray(given)
    except (TypeError, ValueError) as error:
        raise DataError(f"{what} are no array: {error}") from None
    if numbers.size and numbers.dtype.kind not in "iu":
        raise DataError(f"{what} are whole numbers, not {numbers.dtype}")
    if numbers.size and not (numbers.min() >= 0 and numbers.max() < bound):
        bad = numbers.min() if numbers.min() < 0 else numbers.max()
        raise DataError(f"{what} include {bad}, but {whose}, counted from 0")
    return numbers.astype(np.int64)


def checked_ids(rows: TableData, ids: Any) -> NDArray[np.int64]:
    rows.flush()
    found = checked_numbers("the ids", ids, rows.count, f"{rows.table} has {rows.count} rows")
    if found.ndim != 1:
        raise DataError(f"the ids are a list of row ids, and cannot have the shape {found.shape}")
    return found


def count_of(rows: TableData) -> int | None:
    """A table's number of rows. None for a view whose keys are not loaded yet."""
    on_host("a set's length")
    try:
        rows.refresh()
    except (DataError, SchemaError):
        return None
    return rows.count


def read(context: Context, column: Column, ids: Any) -> NDArray[Any]:
    rows = context.storage.rows(column.table)
    slots = context.executor.read_part(column, lambda: checked_ids(rows, ids))
    result = np.zeros(len(slots[0]), arrays.dtype_of(column.kind))
    for view, values in zip(arrays.slot_views(column.kind, result, 1), slots, strict=True):
        view[...] = values
    return result


def load(context: Context, column: Column, ids: Any, data: Any) -> None:
    storage = context.storage

    def check() -> tuple[NDArray[np.int64], list[NDArray[Any]]]:
        chosen = checked_ids(storage.rows(column.table), ids)
        slots = arrays.checked_slots(column.kind, data, chosen.shape, f"this part of {column}")
        transfer.check_keys(storage, column, slots, chosen)
        return chosen, slots

    context.executor.load_part(column, check)


def partition(context: Context, rows: TableData, ranks: Any, ids: Any) -> None:
    size = context.executor.ranks.size

    def check() -> tuple[NDArray[np.int64] | None, NDArray[np.int64]]:
        chosen = None if ids is None else checked_ids(rows, ids)
        whose = f"the store has {size} rank{'s' * (size > 1)}"
        owners = checked_numbers(f"the ranks for {rows.table}", ranks, size, whose)
        shapes = [rows.shape, (rows.count,)] if chosen is None else [chosen.shape]
        if owners.shape not in shapes and (owners.ndim or chosen is None):
            raise DataError(
                f"the ranks for {rows.table} need the shape {shapes[0]}, not {owners.shape}"
            )
        return chosen, np.broadcast_to(owners.reshape(-1), shapes[-1])

    context.executor.partition(rows.table, check)
