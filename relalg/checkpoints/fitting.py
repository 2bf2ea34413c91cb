"""Pairs a checkpoint's tables and fields with a schema's, and says where they differ."""

from __future__ import annotations

from collections.abc import Sequence

from relalg.checkpoints.external_fields import check_type
from relalg.checkpoints.manifest import Record, damaged
from relalg.checkpoints.spelling import declared
from relalg.staging.errors import DataError
from relalg.staging.ir.types import Column, Table
from relalg.typed.fields import column_of
from relalg.typed.grids import MAX_EXTENT


def tables_for(entries: Sequence[Record], offered: Sequence[Table]) -> list[Table]:
    """Find each saved table's relation: by name, among namesakes by module too, and failing that in
    order."""
    free, found = list(offered), []
    for entry in entries:
        name, full = entry.get("name", str), entry.get("class", str)
        namesakes = [table for table in free if table.name == name]
        if not namesakes:
            raise DataError(f"it has the table {name!r:.200}. Pass that relation to load()")
        exact = (
            t for t in namesakes if f"{t.relation.__module__}.{t.relation.__qualname__}" == full
        )
        found.append(next(exact, namesakes[0]))
        free.remove(found[-1])
    if free:
        raise DataError(f"it has no table for {free[0]}")
    return found


def shape_of(entry: Record, table: Table) -> tuple[int, ...]:
    shape, periodic = tuple(entry.items("shape", int)), tuple(entry.items("periodic", bool))
    if periodic != table.periodic:
        raise DataError(
            f"{table} is {_form(table.periodic)} in the schema, but {_form(periodic)} in the "
            "checkpoint"
        )
    if entry.has("sparse") != table.is_sparse:
        there = "schema, but not in the checkpoint" if table.is_sparse else "checkpoint only"
        raise DataError(f"{table} is a sparse grid in the {there}")
    if len(shape) != (len(periodic) or 1) or (periodic and max(shape) > MAX_EXTENT):
        raise damaged(f"{table} has an impossible shape")
    return shape


def _form(periodic: tuple[bool, ...]) -> str:
    return f"a grid with periodic={periodic[:4]}" if periodic else "no grid"


def declared_columns(entries: Sequence[Record], table: Table) -> dict[Record, Column]:
    free, found, faults = declared(table.relation), {}, []
    for entry in entries:
        name = entry.get("name", str)
        if name not in free:
            faults.append(f"{table}.{name:.200} is in the checkpoint, but not in the schema")
            continue
        found[entry] = column_of(free.pop(name))
        try:
            check_type(f"{table}.{name}", entry, found[entry].kind)
        except DataError as error:
            faults.append(str(error))
    faults += [f"{table}.{name} is in the schema, but not in the checkpoint" for name in free]
    if faults:
        raise DataError("; ".join(faults[:10]))
    return found
