"""Writes the C data for operations, views and invariants, as runtime/edits.h declares it."""

from __future__ import annotations

from relalg.edits import counts, lists, prefetch, programs
from relalg.edits.metadata import STATE, WORK, Listing
from relalg.edits.needs import EditNeeds
from relalg.edits.programs import Columns, Routine
from relalg.export._contents import LibraryContents, needed_keys
from relalg.export._edits import Edits
from relalg.export._entries import Edit
from relalg.export._initialisers import indices, listed, named, pointer
from relalg.export._spelling import literal
from relalg.export._statuses import status_of
from relalg.export._tasks import Tasks
from relalg.primitives.workspace import Workspace
from relalg.staging.ir.types import Column, Table
from relalg.staging.stage import Staged
from relalg.typed.schemas import is_view


class EditDescription:
    """Writes a module's `edits_info`, adding its edit programs to `tasks` as it goes."""

    def __init__(self, contents: LibraryContents, tasks: Tasks, edits: Edits) -> None:
        self._c, self._tasks, self._edits, self._metadata = contents, tasks, edits, edits.metadata
        self._space = Workspace(edits.context, "")

    def record(self) -> str:
        edits, tasks = self._edits, self._tasks
        checks = zip(self._c.checks, edits.invariants, strict=True)
        return pointer(
            "edits_info",
            state=self._buffer(STATE),
            work=self._buffer(WORK),
            buckets=self._buffer(counts.BUCKETS),
            spread=counts.SPREAD,
            most_spread=counts.MOST_SPREAD,
            queue=self._buffer(prefetch.QUEUE),
            queue_length=prefetch.QUEUE_LENGTH,
            allocators=listed("allocator_info", map(self._allocator, self._metadata.tables)),
            listings=listed("listing_info", map(self._listing, self._metadata.listings)),
            views=listed("view_info", (self._view(*item) for item in edits.views.items())),
            invariants=listed(
                "invariant_info",
                (named(task=tasks.kernels[t], watch=self._watch(x)) for t, x in checks),
            ),
            operations=listed("operation_info", map(self._operation, edits.operations)),
        )

    def _buffer(self, column: Column) -> int:
        return self._tasks.buffer(self._space.places(column)[0])

    def _watch(self, *parts: Staged) -> str:
        columns = (column for part in parts for column in part.effects.columns)
        return self._tasks.watch(columns, (t for part in parts for t in part.effects.tables))

    def _allocator(self, table: Table) -> str:
        metadata, number = self._metadata, self._c.tables[table]
        arrays = {
            "records": metadata.records,
            "counters": metadata.counters,
            "free": metadata.free,
            "changed": metadata.changed,
        }
        buffers = {name: self._buffer(array(table)) for name, array in arrays.items()}
        if is_view(table):  # its records count the emits that make each row
            stride = self._space.places(metadata.records(table))[0].packing.stride
            self._tasks.buffer_records[buffers["records"]] = named(
                table=number, stride=stride, lanes=1, is_edit_metadata=True
            )
        return named(table=number, **buffers)

    def _listing(self, listing: Listing) -> str:
        metadata, tables = self._metadata, [listing.inverse.table, listing.target]
        keys = listing.inverse.keys
        if listing.stands_by:  # the two are built together
            keys += listing.stands_by.keys
            tables.append(metadata.listing(listing.stands_by).target)
        return named(
            source=self._c.tables[listing.inverse.table],
            target=self._c.tables[listing.target],
            shift=listing.shift,
            ends=self._buffer(metadata.ends(listing)),
            links=self._buffer(metadata.links(listing)),
            build=self._tasks.routine(self._space, lists.build(metadata, listing)),
            watch=self._tasks.watch((column for column, _ in keys), tables),
        )

    def _columns(self, needs: EditNeeds) -> Columns:
        return {table: tuple(self._c.storage.rows(table).columns) for table in needs.resized}

    def _routine(self, routine: Routine, table: Table) -> str:
        problems = (
            named(status=status_of(error).name, text=literal(f"{message}\n{position.quote()}"))
            for error, message, position in routine.problems
        )
        return named(
            task=self._tasks.routine(self._space, routine.program),
            table=self._c.tables[table],
            logs=indices(map(self._buffer, routine.logs)),
            problems=listed("problem_info", problems),
        )

    def _view(self, view: Table, needs: EditNeeds) -> str:
        c, columns = self._c, self._columns(needs)
        counters = (
            self._routine(programs.count_view(self._metadata, x, needs, columns), x.program.table)
            for x in needs.viewdefs
        )
        keys = (
            named(field=c.fields[x.column], slot=x.slot) for x in self._edits.schema.views[view]
        )
        return named(
            table=c.tables[view],
            watch=self._watch(*needs.viewdefs),
            use=self._tasks.use([viewdef.effects for viewdef in needs.viewdefs]),
            counters=listed("routine_info", counters),
            keys=listed("key_info", keys),
        )

    def _operation(self, edit: Edit) -> str:
        c, needs, program = self._c, self._edits.operations[edit], edit.variant.program
        routine = programs.operate(
            self._metadata, edit.variant, needs, self._columns(needs), self._edits.is_checked[edit]
        )
        rows = (
            named(parameter=i, table=c.target_of(parameter.type))
            for i, parameter in enumerate(program.parameters)
            if isinstance(parameter.type, Table)
        )
        keys = needed_keys([part.effects for part in needs.parts])
        return named(
            routine=self._routine(routine, program.table),
            use=self._tasks.use([edit.variant.staged.effects], keys),
            set=c.set_of(edit.subset),
            parameters=len(program.parameters),
            is_for_one=edit.is_for_one,
            resized=indices(c.tables[table] for table in sorted(needs.resized, key=is_view)),
            rows=listed("row_info", rows),
        )
