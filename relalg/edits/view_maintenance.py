"""Keeps a store's views equal to their definitions, and knows whether its invariants hold.

Operations see to both incrementally. After a load or a kernel has written what they read, views are
recomputed and invariants checked here. Version numbers tell which of them are stale.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Hashable, Iterable

from relalg.backends.signals import held_back
from relalg.constraints import definitions
from relalg.constraints.orders import as_kernel
from relalg.constraints.schema import Schema, outside_keys, schema_of, yielded
from relalg.constraints.staged_operation import StagedOperation
from relalg.edits import needs, programs
from relalg.edits.edit_phase import EditPhase
from relalg.edits.edit_phase import programs as memo
from relalg.runtime.context import Context
from relalg.staging import messages
from relalg.staging.analysis.effects import effects_of
from relalg.staging.errors import DataError, KernelError, SchemaError
from relalg.staging.ir.types import Column, Table
from relalg.staging.stage import Staged
from relalg.storage import resizing
from relalg.storage.tables import TableData
from relalg.typed.schemas import is_view


def maintainer_of(context: Context) -> ViewMaintainer:
    """Give a store's maintainer, attaching it to every table. Call it again after adding one."""
    storage = context.storage
    found = (
        storage.maintainer
        if isinstance(storage.maintainer, ViewMaintainer)
        else ViewMaintainer(context)
    )
    storage.maintainer = found
    for rows in storage.tables.values():
        rows.maintainer = found
    return found


class ViewMaintainer:
    """Owns a store's `EditPhase`, its current `Schema`, and the version of each definition."""

    def __init__(self, context: Context) -> None:
        context = weakref.proxy(context)  # which owns this, through its storage
        self._context, self._storage, self.phase = context, context.storage, EditPhase(context)
        self._schema = Schema((), (), (), ())
        self._versions: dict[Table | Staged, Hashable] = {}  # what each was last right for
        self._seen: dict[Table, tuple[int, int]] = {}  # when each view was last looked at
        self._is_busy = False
        self._premises: Hashable = None  # what the schema was derived from

    def schema_for(self, variant: StagedOperation) -> Schema:
        """Give the schema to prove an operation against. A key declared outside its class is part
        of the schema from its first use, which may be this one."""
        for table in variant.tables:
            self._storage.rows(table)  # which refuses one that the store lacks
        self._allocate(variant.keys)
        return self.schema()

    def schema(self) -> Schema:
        while not self._is_schema_current():
            self._premises = None
            premises, tables = self._premises_now(), self._storage.tables
            keys = [c for t, rows in tables.items() for c in outside_keys(t, rows.columns)]
            found = schema_of(tables, keys, self._storage.resolve)
            if found != self._schema:
                self.flush()
                self._schema = found
                self._seen.clear()
            self._premises = premises
            for part in (*found.viewdefs, *found.invariants):
                self._allocate(part.effects.columns)
            if self._premises_now() == premises:
                break
        return self._schema

    def _allocate(self, columns: Iterable[Column]) -> None:
        """Allocate these fields, so that the schema includes the keys among them."""
        for column in columns:
            if not is_view(column.table) and column.table in self._storage.tables:
                self._storage.column(column)

    def _premises_now(self) -> Hashable:
        return definitions.version(), *[len(x.columns) for x in self._storage.tables.values()]

    def _is_schema_current(self) -> bool:
        parts = (*self._schema.viewdefs, *self._schema.invariants)
        return (
            self.phase.is_open
            and self._premises == self._premises_now()
            and not any(part.guards.broken() for part in parts)
        )

    def _parts(self, subject: Table | Staged) -> list[Staged]:
        if isinstance(subject, Staged):
            return [subject]
        return [each for each in self._schema.viewdefs if subject in yielded(each)]

    def _version(self, subject: Table | Staged) -> Hashable:
        """Give a value that changes whenever a view or an invariant may have become stale."""
        storage, parts = self._storage, self._parts(subject)
        columns = [storage.column(column) for part in parts for column in part.effects.columns]
        for column in columns:
            storage.watch(column)
            column.feeds_view |= isinstance(subject, Table)
        tables = [table for part in parts for table in part.effects.tables]
        tables += [subject] if isinstance(subject, Table) else []
        sizes = [(rows.generation, rows.next_stable_id) for rows in map(storage.rows, tables)]
        return *parts, *sizes, *((column, column.version) for column in columns)

    def flush(self) -> None:
        """End any edit phase, so that rows have their ids."""
        if not self.phase.is_open:
            return
        with self._context.lock, held_back():
            was_busy, self._is_busy = self._is_busy, True
            try:
                # An edit phase keeps right whatever was right when it began.
                right = [
                    each
                    for each, version in self._versions.items()
                    if version == self._version(each)
                ]
                edited = self.phase.flush()
                self._versions = {each: self._version(each) for each in right}
                for allocator in edited:
                    resizing.compact_if_sparse(self._storage, allocator.rows, allocator.is_alive())
            finally:
                self._is_busy = was_busy

    def refresh(self, rows: TableData) -> None:
        """Recompute a table if it is a stale view. It is called before any use of a table."""
        table, now = rows.table, (self._storage.epoch, definitions.version())
        if not is_view(table) or self._seen.get(table) == now:
            return
        with self._context.lock:
            if self._is_busy:
                return
            self._is_busy = True
            try:
                self.schema()
                if self._versions.get(table) != self._version(table):
                    self._recount(rows)
                self._seen[table] = self._storage.epoch, definitions.version()
            finally:
                self._is_busy = False

    def _recount(self, rows: TableData) -> None:
        """Count a view's emits from scratch. Rows that stay in the view keep their other fields."""
        self._context.check_not_lent(*rows.columns.values())
        self.flush()
        view, phase, schema = rows.table, self.phase, self.schema()
        for subject in list(self._versions):
            if subject is view or (isinstance(subject, Staged) and view in subject.effects.tables):
                del self._versions[subject]
        self._context.check_not_lent(*rows.columns.values())
        self._context.device.check()
        wanted = memo.once((view, schema), lambda: needs.for_view(view, schema))
        if not wanted.viewdefs:
            raise SchemaError(
                f"no @viewdef in this store emits {view}. Add the table that it comes from"
            )
        self._check_keys(wanted.viewdefs)
        keys = [self._storage.column(key.column) for key in schema.views[view]]
        try:
            phase.open(schema, wanted)
            allocator, columns = phase.allocators[view], phase.columns(wanted)
            allocator.marks[:] = 0
            for each in wanted.viewdefs:
                make = functools.partial(programs.count_view, phase.metadata, each, wanted, columns)
                routine = memo.once((phase.metadata, each, *columns.items()), make)
                phase.run(
                    wanted,
                    routine,
                    each.program.table,
                    phase.allocators[each.program.table].positions,
                )
            with held_back():
                if allocator.drop_uncounted():
                    phase.unlist(view)
        finally:
            for column in keys:
                column.is_complete = True
            self.flush()
        self._versions[view] = self._version(view)

    def open(self, wanted: needs.EditNeeds) -> None:
        """Check the data that an operation's proof assumes, and open an edit phase for it."""
        if self.phase.covers(wanted):
            return
        for loan in self._context.loans:
            raise DataError(
                f"{loan.column.name} is borrowed. Leave that `with` block before editing"
            )
        if self.phase.is_open and not self.phase.can_join(self._schema, wanted):
            self.flush()
        self.check()
        self._check_keys(wanted.parts)
        self.phase.open(self._schema, wanted)

    def _check_keys(self, parts: Iterable[Staged]) -> None:
        for part in parts:
            effects = part.effects
            for column in (*effects.required, *(c for x in effects.inverses for c, _ in x.keys)):
                if not self._storage.column(column).is_complete:
                    self.flush()
                if not self._storage.column(column).check_complete():
                    raise DataError(
                        f"{part.program.name} uses {column}, which was never loaded or written"
                    )

    def check(self) -> None:
        """Bring every view up to date, and raise if a row breaks an invariant."""
        schema = self.schema()
        for view in schema.views:
            self.refresh(self._storage.rows(view))
        for invariant in schema.invariants:
            if self._versions.get(invariant) != self._version(invariant):
                self.flush()
                _check(self._context, invariant)
                self._versions[invariant] = self._version(invariant)


def check_shared(context: Context) -> None:
    """Check the invariants of a distributed store, which has no views and so no maintainer."""
    storage = context.storage
    for invariant in schema_of(storage.tables, (), storage.resolve).invariants:
        _check(context, invariant)


def _check(context: Context, invariant: Staged) -> None:
    staged = memo.once(invariant, functools.partial(checking_kernel, invariant))
    try:
        context.executor.plan(staged, None, is_once=True).run()
        context.device.check()
    except KernelError as error:
        raise DataError(messages.BROKEN_INVARIANT.format(message=error)) from None


def checking_kernel(invariant: Staged) -> Staged:
    program = as_kernel(invariant.program)
    return dataclasses.replace(invariant, program=program, effects=effects_of(program))
