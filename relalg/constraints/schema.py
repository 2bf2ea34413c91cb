"""Collects the constraints that an operation must preserve: keys, views and invariants."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from relalg.constraints.definitions import defining_relations, definitions_of, view_slots
from relalg.frontend.specialiser import Resolve
from relalg.staging import ir
from relalg.staging.errors import RelalgError, SchemaError
from relalg.staging.ir.dialects import Create, Yield
from relalg.staging.ir.types import Column, Table
from relalg.staging.stage import Staged
from relalg.typed import kinds
from relalg.typed.fields import added_columns, column_of, fields_of
from relalg.typed.relations import table_of
from relalg.typed.schemas import is_view


class KeySlot(NamedTuple):
    column: Column
    slot: int
    target: Table
    nullable: bool


@dataclass(frozen=True)
class Schema:
    """Some tables, with their keys, viewdefs and invariants.

    A view's rows are the distinct `Yield`s of the viewdefs, each run for every row of its table.

    An invariant holds if it reaches no `Fail` on any row. No key leads to a view, and no viewdef
    touches one except by `Yield`. A `Yield` may be of a view that is not among the tables.
    """

    tables: tuple[Table, ...]
    keys: tuple[KeySlot, ...]
    viewdefs: tuple[Staged, ...]
    invariants: tuple[Staged, ...]

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.tables, self.keys, self.viewdefs, self.invariants))

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def views(self) -> dict[Table, list[KeySlot]]:
        """Each view's keys, in the order of a `Yield`'s arguments."""
        keys = {(key.column, key.slot): key for key in self.keys}
        return {t: [keys[place] for place in view_slots(t)] for t in self.tables if is_view(t)}


def yielded(staged: Staged) -> set[Table]:
    """Give the views into which a viewdef emits."""
    return {node.view for node in ir.walk(staged.program.body) if isinstance(node, Yield)}


def _keys(columns: Iterable[Column], resolve: Resolve) -> Iterator[KeySlot]:
    for column in columns:
        for slot, leaf in enumerate(kinds.leaves(column.kind)):
            if isinstance(leaf, kinds.KeyKind):
                yield KeySlot(column, slot, resolve(leaf.type), leaf.nullable)


def _declared(table: Table) -> list[Column]:
    return [column_of(field) for field in fields_of(table.relation)]


def check_viewdef(staged: Staged) -> None:
    for table in filter(is_view, staged.effects.tables):
        raise SchemaError(
            f"the viewdef {staged.program.name} reads the view {table}. Define it from the "
            "tables that that is made of"
        )


def outside_keys(table: Table, used: Iterable[Column]) -> list[Column]:
    """Pick the key fields among `used` that the user declared outside the table's class.

    That leaves out the library's own, such as a graph's copy of an array, which no `Field` names.
    """
    if not (keys := [c for c in used if any(isinstance(slot, Table) for slot in c.slots)]):
        return []
    named = set(added_columns(table.relation))
    return [column for column in keys if column in named]


def schema_of(tables: Iterable[Table], outside: Iterable[Column], resolve: Resolve) -> Schema:
    """The schema of just these tables. A key's target may be missing from them."""
    tables = tuple(tables)
    columns = dict.fromkeys([*(c for table in tables for c in _declared(table)), *outside])
    keys = tuple(_keys(columns, resolve))
    found = [(d.role, d.staged(t, resolve)) for t in tables for d in definitions_of(t)]
    viewdefs = [s for role, s in found if role == "viewdef" and not yielded(s).isdisjoint(tables)]
    for key in keys:
        if is_view(key.target):
            raise SchemaError(
                f"the rows of the view {key.target} come and go, so no key may lead there, but "
                f"{key.column} does. Find them by a query"
            )
        if is_view(key.column.table) and key.column not in _declared(key.column.table):
            raise SchemaError(f"{key.column} is a key on a view, which its viewdef cannot set")
    for staged in viewdefs:
        check_viewdef(staged)
    invariants = tuple(staged for role, staged in found if role == "invariant")
    return Schema(tables, keys, tuple(viewdefs), invariants)


def schema_named_by(staged: Staged, resolve: Resolve = lambda table: table) -> Schema:
    """Give the schema to use without a store: the relations that a program names, and all
    that those lead to or define."""

    def named(each: Staged) -> list[Table]:
        made = [node.table for node in ir.walk(each.program.body) if isinstance(node, Create)]
        given = [x.type for x in each.program.parameters if isinstance(x.type, Table)]
        return [*each.effects.tables, *made, *given, *sorted(yielded(each), key=str)]

    tables: dict[Table, None] = {}
    outside, pending = list(staged.effects.columns), named(staged)
    while pending:
        if (table := pending.pop(0)) not in tables:
            tables[table] = None
            columns = [*_declared(table), *(c for c in outside if c.table is table)]
            pending += [key.target for key in _keys(columns, resolve)]
            for definition in definitions_of(table):
                each = definition.staged(table, resolve)
                outside += each.effects.columns
                pending += named(each)
            pending += _makers(table, resolve) if is_view(table) else ()
    return schema_of(tables, outside, resolve)


def _makers(view: Table, resolve: Resolve) -> Iterator[Table]:
    """Yield the tables that have a viewdef which emits into this view."""
    for table in map(resolve, map(table_of, defining_relations())):
        for definition in (d for d in definitions_of(table) if d.role == "viewdef"):
            try:
                if view in yielded(definition.staged(table, resolve)):
                    yield table
            except RelalgError:  # it may have nothing to do with this view
                continue
