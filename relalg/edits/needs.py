"""Works out what an edit program will touch, and so which edit metadata must be kept for it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from relalg.constraints.schema import Schema, yielded
from relalg.constraints.staged_operation import StagedOperation
from relalg.edits import affected_rows
from relalg.edits.counts import lookups
from relalg.staging import ir
from relalg.staging.ir.dialects import Before
from relalg.staging.ir.types import Column, Inverse, Table
from relalg.staging.stage import Staged
from relalg.typed.schemas import is_view


@dataclass(frozen=True, eq=False)
class EditNeeds:
    """The tables, fields, inverses and definitions that one edit program involves."""

    resized: tuple[Table, ...]  # views included
    written: tuple[Column, ...]
    viewdefs: tuple[Staged, ...]  # those that it may affect
    invariants: tuple[Staged, ...]  # those that it may affect, if it runs with checks
    tables: tuple[Table, ...]
    inverses: tuple[tuple[Inverse, bool], ...]  # with whether the order of each matters
    parts: tuple[Staged, ...]

    @functools.cached_property
    def columns(self) -> set[Column]:
        return {column for part in self.parts for column in part.effects.columns}


def keys_into(schema: Schema, table: Table) -> list[Inverse]:
    """List the inverse of each key field that leads to a table, except those of views."""
    found: dict[Column, list[tuple[Column, int]]] = {}
    for key in schema.keys:
        if key.target is table and not is_view(key.column.table):
            found.setdefault(key.column, []).append((key.column, key.slot))
    return [Inverse(tuple(keys)) for keys in found.values()]


def for_operation(variant: StagedOperation, schema: Schema, *, is_checked: bool) -> EditNeeds:
    resized, written = variant.resized, variant.staged.effects.changed
    viewdefs = [
        each for each in schema.viewdefs if affected_rows.is_affected(each, resized, written)
    ]
    unordered = [x for table in resized for x in keys_into(schema, table)] if is_checked else []
    resized += [view for view in schema.views if any(view in yielded(each) for each in viewdefs)]
    invariants = [
        each for each in schema.invariants if affected_rows.is_affected(each, resized, written)
    ]
    return _needs(
        schema, resized, written, viewdefs, invariants * is_checked, unordered, variant.staged
    )


def for_view(view: Table, schema: Schema) -> EditNeeds:
    """Give the needs of the program that counts a view's rows from scratch."""
    return _needs(
        schema, [view], [], [each for each in schema.viewdefs if view in yielded(each)], [], []
    )


def _needs(
    schema: Schema,
    resized: Sequence[Table],
    written: Sequence[Column],
    viewdefs: Sequence[Staged],
    invariants: Sequence[Staged],
    unordered: Sequence[Inverse],
    *operations: Staged,
) -> EditNeeds:
    parts, views = (*operations, *viewdefs, *invariants), list(filter(is_view, resized))
    inverses = dict.fromkeys([*unordered, *(lookups(schema, view)[0] for view in views)], False)
    inverses |= {
        x: False for each in (*viewdefs, *invariants) for x in affected_rows.inverses(each)
    }
    inverses |= {x: True for each in parts for x in each.effects.inverses}
    tables = [*resized, *(column.table for column in written), *(x.table for x in inverses)]
    for program in (each.program for each in parts):
        compared = [n.args[0] for n in ir.walk(program.body) if isinstance(n, Before)]
        rows = (program.row, *program.parameters, *compared)
        tables += [x.type for x in rows if isinstance(x.type, Table)]
    tables += [key.target for view in filter(is_view, list(tables)) for key in schema.views[view]]
    return EditNeeds(
        tuple(resized),
        tuple(written),
        tuple(viewdefs),
        tuple(invariants),
        tuple(dict.fromkeys(tables)),
        tuple(inverses.items()),
        parts,
    )
