"""A schema as text, for diagrams and notebook displays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from relalg.runtime.context import Context
from relalg.runtime.parts import count_of
from relalg.staging.ir.types import Column, Table
from relalg.storage.storage import Storage
from relalg.storage.tables import TableData
from relalg.typed.fields import added_columns, column_of, fields_of
from relalg.typed.queries import queries_of, query_name, query_source
from relalg.typed.relations import Relation


@dataclass(frozen=True)
class OutlineLine:
    """A field, with the relations that its keys lead to; or a query."""

    name: str
    kind: str
    targets: tuple[type[Relation], ...] = ()


@dataclass(frozen=True)
class TableOutline:
    relation: type[Relation]
    name: str
    size: str
    lines: tuple[OutlineLine, ...]


def outlines_of(context: Context) -> list[TableOutline]:
    with context.lock:
        found, storage = [], context.storage
        for table, rows in storage.tables.items():
            size = "?" if count_of(rows) is None else size_of(rows.shape)
            found.append(outline(table, size, fields_in_use(storage, rows)))
        return found


def fields_in_use(storage: Storage, rows: TableData) -> list[Column]:
    """A table's fields that are in use, without the library's own columns, such as an argmin's
    scratch, which no `Field` names."""
    relation = rows.table.relation
    named = [column_of(field, relation) for field in fields_of(relation)] + added_columns(relation)
    return list(filter(storage.uses, dict.fromkeys(named)))


def outline(table: Table, size: str = "", used: Iterable[Column] = ()) -> TableOutline:
    """Describe a table. `used` may hold fields that were added from outside the class."""
    declared = [column_of(field) for field in fields_of(table.relation)]
    prefix, lines = f"{table}.", []
    for column in dict.fromkeys([*declared, *used]):
        targets = dict.fromkeys(slot.relation for slot in column.slots if isinstance(slot, Table))
        lines.append(
            OutlineLine(column.name.removeprefix(prefix), _kind(column.kind), tuple(targets))
        )
    queries = queries_of(table.relation)
    lines += [
        OutlineLine(query_name(q).removeprefix(prefix), f"query of {query_source(q)}")
        for q in queries
    ]
    return TableOutline(table.relation, str(table), size, tuple(lines))


def size_of(shape: Sequence[int]) -> str:
    return " x ".join(f"{n:,}" for n in shape)


def _kind(kind: object) -> str:
    """A type's name. A tuple of like items is counted, since a tet's 16 edges would fill a page."""
    parts: Sequence[object] = getattr(kind, "parts", ())
    if getattr(kind, "cls", None) is tuple and len(parts) > 1 and len(set(parts)) == 1:
        return f"{len(parts)} x {_kind(parts[0])}"
    return str(kind)
