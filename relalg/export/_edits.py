"""Prepares a module's operations and views: proves them, and works out the metadata they need."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from relalg.edits import needs
from relalg.edits.edit_phase import widened
from relalg.edits.metadata import Metadata
from relalg.edits.view_maintenance import checking_kernel, maintainer_of
from relalg.export._entries import Edit, Entry, allocate_table, check_silent
from relalg.runtime.context import Context
from relalg.runtime.moves import launch_of
from relalg.staging.stage import Staged
from relalg.typed.schemas import is_view


class Edits:
    """A module's operations, views and invariants. Their programs all share one `Metadata`."""

    def __init__(self, context: Context, edits: Sequence[Edit]) -> None:
        self.context, storage, maintainer = context, context.storage, maintainer_of(context)
        for edit in edits:
            maintainer.schema_for(edit.variant)
        self.schema = schema = maintainer.schema()
        self.is_checked = {x: not x.operation.is_proved(x.variant, schema) for x in edits}
        self.operations = {
            edit: needs.for_operation(edit.variant, schema, is_checked=self.is_checked[edit])
            for edit in edits
        }
        self.views = {view: needs.for_view(view, schema) for view in schema.views}
        self.invariants = schema.invariants if edits else ()
        self.checks = list(map(_check, self.invariants))
        self.metadata = Metadata(schema, (), ())
        every = [*self.operations.values(), *self.views.values()]
        self.parts = list({part: None for wanted in every for part in wanted.parts})
        self.resized = {table: None for wanted in every for table in wanted.resized}
        for wanted in every:
            self.metadata = widened(storage, self.metadata, schema, wanted)
            for column in wanted.columns:
                storage.column(column)
            storage.expect_changes(wanted.written)
        for table in self.resized:
            allocate_table(storage, table)
        for part in (*self.parts, *self.invariants):
            check_silent(part)


def _check(invariant: Staged) -> Entry:
    staged = checking_kernel(invariant)
    return Entry(staged.program.name, "", [launch_of(staged)], ())


def edits_of(context: Context, entries: Iterable[Entry]) -> Edits | None:
    edits = [entry.edit for entry in entries if entry.edit]
    return Edits(context, edits) if edits or any(map(is_view, context.storage.tables)) else None
