"""Double-buffers the tables that a join fills: new rows are written aside, then swapped in."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from relalg.backends.memory import BLOCK, Buffer
from relalg.joins.body import Output
from relalg.joins.emit import NextRows
from relalg.primitives import scan
from relalg.primitives.arrays import integers, new_counter
from relalg.primitives.workspace import Workspace
from relalg.spatial import log
from relalg.staging import ir, messages
from relalg.staging.errors import DataError, SchemaError
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.dialects import ReadBack, Write
from relalg.staging.ir.types import NO_ROW, Column, Scalar, Table, stored_as
from relalg.staging.ir.unit import ITEMS
from relalg.staging.stage import Staged
from relalg.storage.atomic import complete
from relalg.storage.renumber import make_output
from relalg.storage.storage import Storage
from relalg.storage.tables import TableData, whole_blocks
from relalg.typed.fields import column_of, fields_of

_Names = Mapping[Column, Column]
_T = TypeVar("_T")


class Emitter(Protocol):
    """The staged body of a join or of a kernel."""

    @property
    def name(self) -> str: ...
    @property
    def parts(self) -> Sequence[Staged]: ...
    @property
    def outputs(self) -> Sequence[Output]: ...
    def once(self, key: Hashable, make: Callable[[], _T]) -> _T: ...


def aliases(columns: tuple[Column, ...]) -> _Names:
    """Make a scratch column for each field, through which programs write its next values."""
    return {c: Column(c.name, ITEMS, tuple(map(stored_as, c.slots)), "records") for c in columns}


def next_rows(output: Output, columns: tuple[Column, ...], number: int) -> NextRows:
    made = new_counter("the rows made", (Scalar.I32, 0), (Scalar.I32, 0))
    return NextRows(output, aliases(columns), integers(f"the counts of output {number}"), made)


class Shadow:
    """The back buffers of a table, which have the same layout as its own."""

    def __init__(self, space: Workspace, names: _Names) -> None:
        self.names, self._space = names, space
        self._buffers: dict[Buffer, tuple[Buffer, int]] = {}
        self._places = [space.context.storage.places(column) for column in names]
        for alias, places in zip(names.values(), self._places, strict=True):
            for place in places:
                self._buffers.setdefault(place.buffer, (Buffer(), place.packing.stride))
            twins = [dataclasses.replace(p, buffer=self._buffers[p.buffer][0]) for p in places]
            space.share(alias, twins)

    def fits(self, names: _Names) -> bool:
        """Whether these buffers still have the layout of the table's fields."""
        places = map(self._space.context.storage.places, names)
        return names is self.names and all(
            a is b for a, b in zip(places, self._places, strict=True)
        )

    def reserve(self, count: int) -> None:
        for buffer, stride in self._buffers.values():
            buffer.resize(whole_blocks(count) * stride)

    def exchange(self) -> list[Callable[[], None]]:
        """Return the steps that swap the back buffers with the table's."""
        pairs = [(real, buffer) for real, (buffer, _) in self._buffers.items()]
        return [functools.partial(a.adopt, b.twin()) for p in pairs for a, b in (p, p[::-1])]


class OutputTable:
    """The host's side of one output: it checks the table, sizes its buffers, and swaps them."""

    def __init__(self, space: Workspace, body: Emitter, output: Output) -> None:
        self._space, self._body, self.output = space, body, output
        self._storage = space.context.storage
        self._sums = Workspace(space.context, body.name)
        self._shadows: dict[str, Shadow] = {}
        self._checked = -1
        self.columns: tuple[Column, ...] | None = None
        nodes = (node for part in body.parts for node in ir.walk(part.program.body))
        touched = [node.column for node in nodes if isinstance(node, ReadBack | Write)]
        self._touched = {c: None for c in (*output.primary, *touched) if c.table is output.table}

    def prepare(self) -> None:
        """Check the table, and name its fields for the join's programs."""
        storage, body, table = self._storage, self._body, self.output.table
        if table not in storage.tables:
            raise SchemaError(
                f"{body.name} fills {table}, which the store lacks. Add it first: "
                f"store.add({table})"
            )
        self.rows = rows = storage.rows(table)
        self._check_unreferenced(rows)
        for column in self._touched:
            storage.column(column)
        self._space.context.check_not_lent(*rows.columns.values())
        make_output(storage, rows)
        if self.columns != (columns := tuple(rows.columns)):
            make = functools.partial(
                next_rows, self.output, columns, body.outputs.index(self.output)
            )
            self.draft = body.once((self.output, columns), make)
            self._space.share(self.draft.counts, self._sums.places(scan.COUNTS))
            self._size = sum(column.size for column in rows.columns.values())
            self.columns = columns

    def _check_unreferenced(self, rows: TableData) -> None:
        storage, is_new = self._storage, self._checked != self._storage.epoch
        for table, data in storage.tables.items():
            declared = [column_of(field) for field in fields_of(table.relation)] if is_new else []
            for column in (*declared, *data.columns):
                if _leads_to(storage, column, rows.table):
                    raise SchemaError(
                        f"{self._body.name} replaces the rows of {rows.table}, so no key may lead "
                        f"there, but {column} does. Find those rows by a Query"
                    )
        self._checked = storage.epoch

    def _shadow(self, name: str, names: _Names, count: int) -> Shadow:
        if name not in self._shadows or not self._shadows[name].fits(names):
            self._shadows[name] = Shadow(self._space, names)
        self._shadows[name].reserve(count)
        return self._shadows[name]

    @property
    def bytes_per_pair(self) -> int:
        return 2 * self._size + 4

    def begin(self, pairs: int) -> None:
        """Make room for what the first phase writes."""
        self._pairs = pairs
        self._count = pairs if self.output.is_single else 0
        if self.output.is_single:
            self._space.reserve(self.draft.counts, pairs)
        else:
            scan.clear(self._sums, pairs + 1)
        self._new = self._shadow("draft", self.draft.columns, self._count)

    def make_room(self) -> None:
        """Make room for what the final phase writes."""
        self._space.reset(self.draft.made)
        if not self.output.is_single:
            scan.accumulate(self._sums, self._pairs + 1)
            self._count = scan.accumulated(self._sums)[0]
            self.check_count(self._count)
            self._new.reserve(self._count)

    def check_count(self, count: int) -> None:
        if count > (most := log.most_items(self.bytes_per_pair)):
            name, table = self._body.name, self.output.table
            raise DataError(messages.TOO_MANY_EMITS.format(join=name, most=most, table=table))

    def finish(self) -> list[Callable[[], None]]:
        """Compact the new rows, and return the steps that swap them in, which cannot fail."""
        space, body, draft = self._space, self._body, self.draft
        made, unset = space.read_counter(draft.made)
        if self.output.is_single and made < self._pairs:
            names = body.once(("packed", draft.made), lambda: aliases(tuple(draft.columns)))
            self._count, self._new = made, self._shadow("packed", names, made)
            scan.accumulate(self._sums, self._pairs)
            program = body.once(("pack", *names.values()), lambda: pack(draft, names))
            space.run(program, self._pairs, self._pairs, made)
        names, count = self._new.names, self._count
        seal = body.once(("seal", *names.values()), lambda: _seal(names))
        space.run(seal, -count % BLOCK if count else BLOCK, count)
        return [
            *self._new.exchange(),
            functools.partial(self.replaced, count, is_complete=not unset),
        ]

    def starts(self) -> NDArray[np.int32]:
        """After a commit, the first row of each pair, and then the number of rows."""
        if not self._pairs or (self.output.is_single and self._count == self._pairs):
            return np.arange(self._pairs + 1, dtype=np.int32)
        (starts,) = self._space.read(self.draft.counts, self._pairs)
        return np.append(starts, np.int32(self._count))

    def notify(self) -> None:
        """Have a worklist of the old rows empty itself now, since any launch may read its size."""
        self._storage.flush()

    def replaced(self, count: int, *, is_complete: bool) -> None:
        """Note that the table's buffers hold this many new rows."""
        self.rows.replace(count)
        for column in self.rows.columns.values():
            column.version += 1
            if column.key_slots:
                column.is_complete = is_complete
                column.expect_changes()
                self._storage.keys_changed(column)


def bytes_per_pair(width: int, outputs: list[OutputTable]) -> int:
    """The memory that one pair takes: in the list, during the sort, and in its output rows."""
    return 20 * width + sum(output.bytes_per_pair for output in outputs)


def commit(outputs: list[OutputTable]) -> None:
    """Replace the rows of all the outputs, atomically."""
    complete(*(step for steps in [output.finish() for output in outputs] for step in steps))
    for output in outputs:
        output.notify()


def _leads_to(storage: Storage, column: Column, table: Table) -> bool:
    keys = (kind for kind in column.slots if isinstance(kind, Table))
    return any(issubclass(table.relation, k.relation) and storage.resolve(k) is table for k in keys)


def pack(draft: NextRows, names: _Names) -> ir.Program:
    """Build the stream compaction that closes the gaps left by pairs that made no row."""
    c = Builder()
    pairs, made = c.named_parameters("pairs", "made")
    start = c.load(draft.counts, c.item)
    stop = (c.item + 1 < pairs).pick(c.load(draft.counts, (c.item + 1).min(pairs - 1)), made)
    with c.when(start < stop):
        for column, source in draft.columns.items():
            c.store(names[column], start, *c.loads(source, c.item))
    return c.program("output")


def _seal(names: _Names) -> ir.Program:
    """Build the program that clears the keys in the holes after the last row."""
    c = Builder()
    clear_keys(c, names, c.parameter() + c.item)
    return c.program("output")


def clear_keys(c: Builder, names: _Names, hole: Expr) -> None:
    for column, alias in names.items():
        for slot, kind in enumerate(column.slots):
            if isinstance(kind, Table):
                c.store(alias, hole, NO_ROW, first=slot)
