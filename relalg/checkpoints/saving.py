"""Writes a store to a checkpoint. It only looks: no field comes into use, and no row moves."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from os import PathLike
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from relalg.checkpoints import container, hints, outsiders
from relalg.checkpoints.container import Writer
from relalg.checkpoints.outsiders import Outsider
from relalg.checkpoints.spelling import declared, spelled
from relalg.staging.errors import DataError, SchemaError
from relalg.staging.types import Column, Register
from relalg.storage import transfer
from relalg.storage.columns import ColumnData
from relalg.storage.storage import Storage
from relalg.storage.tables import TableData

if TYPE_CHECKING:
    from relalg.store import Store


def save(store: Store, path: str | PathLike[str]) -> None:
    target = container.path_of(path)
    with store._context.access("saving") as storage:
        for rows in storage.tables.values():
            # A view whose keys are not loaded yet is counted after the checkpoint is read.
            with contextlib.suppress(DataError, SchemaError):
                rows.refresh()
        try:
            with container.replacing(target) as file:
                _write(storage, Writer(file))
        except OSError as error:
            raise DataError(f"cannot save {target}: {error.strerror or error}") from error
        except DataError as error:
            raise DataError(f"cannot save {target}: {error}") from None


def _write(storage: Storage, writer: Writer) -> None:
    used, tables, listed = outsiders.in_use(storage), [], list[hints.Fields]()
    for table, rows in storage.tables.items():
        fields = [(f._column, {"name": name}) for name, f in declared(table.relation).items()]
        fields += [
            (outsider.target, _naming(outsider))
            for outsider in used
            if isinstance(outsider.target, Column) and outsider.table is table
        ]
        tables.append(
            {
                "name": table.name,
                "class": f"{table.relation.__module__}.{table.relation.__qualname__}",
                "shape": rows.shape,
                "periodic": table.periodic,
                **({"output": True} if rows.is_output else {}),
                **({"edited": True} if rows.generation and not rows.is_output else {}),
                "parts": [{"rows": rows.count}],
                "fields": [naming | _field(storage, rows, c, writer) for c, naming in fields],
            }
        )
        listed.append([column if column in rows.columns else None for column, _ in fields])
    globals_ = [
        _naming(outsider)
        | {
            "type": spelled(outsider.kind),
            "block": writer.block(
                transfer.register_slots(storage.register(outsider.target).read(), outsider.target)
            ),
        }
        for outsider in used
        if isinstance(outsider.target, Register)
    ]
    manifest: dict[str, Any] = {"requires": [], "tables": tables, "globals": globals_}
    if storage.optimises:
        manifest["hints"] = hints.describe(storage, listed, writer)
    writer.finish(manifest)


def _naming(outsider: Outsider) -> dict[str, Any]:
    return {"name": outsider.name, "modules": outsider.modules}


def _field(storage: Storage, rows: TableData, column: Column, writer: Writer) -> dict[str, Any]:
    entry: dict[str, Any] = {"type": spelled(column.kind)}
    if (data := rows.columns.get(column)) is not None:
        tables = list(storage.tables.values())
        targets = (storage.target(data, slot) for slot in data.key_slots)
        entry["targets"] = [None if target is None else tables.index(target) for target in targets]
        entry["blocks"] = [writer.block(slots_by_id(storage, data))]
    return entry


def slots_by_id(storage: Storage, column: ColumnData) -> Iterator[NDArray[Any]]:
    for slot, place in enumerate(column.places):
        values = column.rows.in_host_order(place.values())
        target = storage.target(column, slot) if slot in column.key_slots else None
        yield values if target is None else target.ids_at(values)
