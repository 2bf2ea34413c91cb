"""Writes a store to a checkpoint. It only looks: no field comes into use, and no row moves."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from os import PathLike
from typing import Any

from numpy.typing import NDArray

from relalg.checkpoints import container, external_fields, hints, sparse_grids
from relalg.checkpoints.container import ContainerWriter
from relalg.checkpoints.external_fields import External
from relalg.checkpoints.spelling import declared, spelled
from relalg.runtime.context import Context
from relalg.staging.errors import DataError, SchemaError
from relalg.staging.ir.types import Column, Register, Table
from relalg.storage import transfer
from relalg.storage.sparse import SparseRows
from relalg.storage.storage import Storage
from relalg.storage.tables import ColumnData, TableData
from relalg.typed.fields import column_of


def save(context: Context, path: str | PathLike[str]) -> None:
    storage = context.storage
    target = container.path_of(path)
    for rows in storage.tables.values():
        # A view whose keys are not loaded yet is counted after the checkpoint is read.
        with contextlib.suppress(DataError, SchemaError):
            rows.refresh()
    with (
        container.AsDataError(f"cannot save {target}: "),
        container.replacing(target) as scratch,
        scratch.open("wb") as file,
    ):
        writer = ContainerWriter(file)
        writer.finish(Saving(storage, writer).write(external_fields.in_use(storage)))


class Saving:
    """Writes each table as one part."""

    def __init__(self, storage: Storage, writer: ContainerWriter) -> None:
        self._storage, self._writer = storage, writer

    def write(self, used: list[External]) -> dict[str, Any]:
        """Write the blocks, and give the manifest."""
        storage, tables, listed = self._storage, [], list[hints.Fields]()
        for table, rows in storage.tables.items():
            fields = [
                (column_of(f), {"name": name}) for name, f in declared(table.relation).items()
            ]
            fields += [
                (external.target, _naming(external))
                for external in used
                if isinstance(external.target, Column) and external.table is table
            ]
            is_edited = rows.generation and not (rows.is_output or table.is_sparse)
            tables.append(
                {
                    "name": table.name,
                    "class": f"{table.relation.__module__}.{table.relation.__qualname__}",
                    "shape": rows.shape,
                    "periodic": table.periodic,
                    **({"output": True} if rows.is_output else {}),
                    **({"edited": True} if is_edited else {}),
                    **(
                        sparse_grids.describe(rows, self._writer)
                        if isinstance(rows, SparseRows)
                        else {}
                    ),
                    "parts": self._parts(rows),
                    "fields": [naming | self._field(column) for column, naming in fields],
                }
            )
            listed.append([column if storage.uses(column) else None for column, _ in fields])
        globals_ = [
            _naming(external) | {"type": spelled(external.kind), "block": self._global(register)}
            for external in used
            if isinstance(register := external.target, Register)
        ]
        requires = [container.SPARSE_GRIDS] if storage.sparse_grids else []
        manifest: dict[str, Any] = {"requires": requires, "tables": tables, "globals": globals_}
        if storage.optimises:
            manifest["hints"] = hints.describe(storage, listed, self._writer)
        return manifest

    def _field(self, column: Column) -> dict[str, Any]:
        entry: dict[str, Any] = {"type": spelled(column.kind)}
        if self._storage.uses(column):
            numbers = {table: number for number, table in enumerate(self._storage.tables)}
            keys = (slot for slot in column.slots if isinstance(slot, Table))
            entry["targets"] = [numbers.get(self._storage.meant(key)) for key in keys]
            entry["blocks"] = self._blocks(column)
        return entry

    def _global(self, register: Register) -> int:
        data = self._storage.register(register).read()
        return self._writer.block([data[transfer.slot_bytes(register)]])

    def _parts(self, rows: TableData) -> list[dict[str, int]]:
        return [{"rows": rows.count}]

    def _blocks(self, column: Column) -> list[int]:
        data = self._storage.tables[column.table].columns[column]
        return [self._writer.block(slots_by_id(self._storage, data))]


def _naming(external: External) -> dict[str, Any]:
    return {"name": external.name, "modules": external.modules}


def slots_by_id(storage: Storage, column: ColumnData) -> Iterator[NDArray[Any]]:
    for slot, place in enumerate(column.places):
        values = column.rows.in_host_order(place.values())
        target = storage.target(column, slot) if slot in column.key_slots else None
        yield values if target is None else target.ids_at(values)
