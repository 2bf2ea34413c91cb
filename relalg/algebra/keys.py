"""Reads a store's keys as pairs of row ids."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from relalg.algebra import pairs
from relalg.algebra.pairs import Ids, Pairs
from relalg.staging import messages
from relalg.staging.errors import DataError, SchemaError
from relalg.staging.ir.types import Column, Table
from relalg.staging.tracing.symbols import describe
from relalg.storage.storage import Storage
from relalg.storage.tables import TableData
from relalg.typed import kinds
from relalg.typed.fields import Field, column_of
from relalg.typed.queries import Query, inverse_of, query_name, query_relation
from relalg.typed.relations import table_of

Slots = Sequence[tuple[Column, int]]


def declared(storage: Storage, field: object) -> Column:
    """A field as the store's own table has it, which may be a subclass's."""
    if not isinstance(field, Field):
        raise SchemaError(f"this needs a field, such as Vertices.pos, not {describe(field)}")
    return column_of(field, storage.rows(table_of(field.relation)).table.relation)


def slots_of(column: Column) -> Slots:
    found = [(column, i) for i, slot in enumerate(column.slots) if isinstance(slot, Table)]
    if not found:
        raise SchemaError(f"{column} holds {column.kind}, which is no key, so it makes no map")
    return found


def slots_of_query(storage: Storage, query: Query[Any, Any]) -> Slots:
    """The keys that a query inverts, as the store's own table has it, which may be a subclass's."""
    if query_relation(query) is None:
        raise SchemaError("a Query must be declared in the body of its relation")
    relation = storage.rows(table_of(query_relation(query))).table.relation
    own: Query[Any, Any] = getattr(relation, query_name(query).rpartition(".")[2])
    return inverse_of(own, storage.resolve).keys


def target_of(storage: Storage, slots: Slots) -> TableData:
    tables = (column.slots[slot] for column, slot in slots)
    first, *others = {storage.rows(table): 0 for table in tables if isinstance(table, Table)}
    if others:
        raise SchemaError(
            f"{slots[0][0]} leads to both {first.table} and {others[0].table}, and a map has one "
            "range. Keep them in two fields"
        )
    return first


def read_slot(storage: Storage, column: Column, slot: int, ids: Ids | None = None) -> Ids:
    """The ids that one slot holds, on these rows or on all. None is negative."""
    found, leaf = storage.keys(column, slot, ids), kinds.leaves(column.kind)[slot]
    assert isinstance(leaf, kinds.KeyKind)
    if not leaf.nullable and found.min(initial=0) < 0:
        row = found.argmin() if ids is None else ids[found.argmin()]
        raise DataError(messages.UNSET_KEY.format(field=column, row=row))
    storage.rows(leaf.type)  # which refuses a table that the store lacks
    return found.astype(np.int64)


def read_pairs(storage: Storage, slots: Slots) -> Pairs:
    held = np.stack([read_slot(storage, column, slot) for column, slot in slots], axis=1)
    present = held >= 0
    return pairs.normal(np.nonzero(present)[0], held[present])
