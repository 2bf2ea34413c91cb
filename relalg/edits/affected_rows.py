"""Generates code that finds the rows for which an edit may change a viewdef's or an invariant's
result. Those rows are called the definition's roots.

If the result differs between two states, then some read is the first to differ, and the same path
leads to that read in both. So it is enough to walk each of the definition's paths backwards, in
either state, from each value that was written and from each list that gained or lost a row.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from relalg.edits.metadata import ROOTED
from relalg.edits.transaction import Transaction, WriteLog
from relalg.edits.writes import Writes
from relalg.staging import ir
from relalg.staging.analysis.stencils import Follow, Path, Stencils
from relalg.staging.ir.builder import Expr
from relalg.staging.ir.types import Column, Inverse, Table
from relalg.staging.stage import Staged


def reads(definition: Staged) -> list[tuple[Column | Inverse, Path]]:
    """List each field that a definition loads and each inverse that it queries, with the path from
    its own row to the row concerned."""
    stencils, found = Stencils(definition.program), dict[tuple[Column | Inverse, Path], None]()
    for node in ir.walk(definition.program.body):
        if isinstance(node, ir.LoadField | ir.ForEach):
            what = node.column if isinstance(node, ir.LoadField) else node.inverse
            found |= dict.fromkeys(
                (what, path) for path in sorted(stencils.of(node.args[0]) or (), key=str)
            )
    return list(found)


def is_affected(definition: Staged, resized: Iterable[Table], written: Iterable[Column]) -> bool:
    tables, columns = set(resized), set(written)
    changes = (
        what in columns
        if isinstance(what, Column)
        else what.table in tables or not columns.isdisjoint(dict(what.keys))
        for what, _ in reads(definition)
    )
    return definition.program.table in tables or any(changes)


def inverses(definition: Staged) -> list[Inverse]:
    """List the inverses needed to run a definition, and to walk its paths backwards."""
    steps = (step for _, path in reads(definition) for step in path if isinstance(step, Follow))
    return [*definition.effects.inverses, *(Inverse(((s.column, s.slot),)) for s in steps)]


class Roots:
    """One search for affected rows. It lists each once, in a log for its table, new rows
    included."""

    def __init__(self, tx: Transaction, writes: Writes, search: int) -> None:
        self._tx, self._writes, self._search = tx, writes, search

    def log(self, table: Table) -> WriteLog:
        return self._tx.log(("roots", self._search, table))

    def find(self, definitions: Sequence[Staged]) -> None:
        for table in {each.program.table: None for each in definitions}:
            for row in self._new_or_deleted(table):
                self._list(table, row)
            ours = (each for each in definitions if each.program.table is table)
            for what, path in {read: None for each in ours for read in reads(each)}:
                for row in (
                    self._written(what) if isinstance(what, Column) else self._relisted(what)
                ):
                    self._walk_back(table, path, row)

    def _new_or_deleted(self, table: Table) -> Iterator[Expr]:
        """Yield each new or deleted row. Like the next two methods, it yields inside each loop that
        it generates, so that the caller's code becomes the loop's body."""
        if table in self._tx.columns:
            with self._tx.each_new(table) as row:
                yield row
            with self._tx.deleted(table).each() as (_, (row,)):
                yield row

    def _written(self, column: Column) -> Iterator[Expr]:
        for target in self._writes.made:
            if target.owner is column:
                with self._writes.log(target).each() as (_, (row, _, _)):
                    yield row

    def _relisted(self, inverse: Inverse) -> Iterator[Expr]:
        """Yield each target whose list of referrers may have changed."""
        c = self._tx.c
        for row in self._new_or_deleted(inverse.table):
            yield from self._keys(inverse, row)
        for target in self._writes.made:
            if target.holds_keys and target.owner in dict(inverse.keys):
                with self._writes.log(target).each() as (_, (row, site, other)):
                    yield from self._keys(inverse, row)
                    ours = [
                        int((target.owner, w.slot) in inverse.keys)
                        for w in self._writes.made[target]
                    ]
                    with c.when((other >= 0) & self._writes.about(site, ours).ne(0)):
                        yield other

    def _keys(self, inverse: Inverse, row: Expr) -> Iterator[Expr]:
        c = self._tx.c
        with (
            c.range(0, len(inverse.keys))
            if len(inverse.keys) > 1
            else contextlib.nullcontext() as i
        ):
            key, *others = (c.load(column, row, slot) for column, slot in inverse.keys)
            for number, other in enumerate(others, 1):
                assert i is not None
                key = i.eq(number).pick(other, key)
            with c.when(key >= 0):
                yield key

    def _walk_back(self, table: Table, path: Path, row: Expr) -> None:
        if not path:
            self._list(table, row)
        elif isinstance(step := path[-1], Follow):
            listing = self._tx.metadata.listing(Inverse(((step.column, step.slot),)))
            with self._tx.lists.each(listing, row) as referrer:
                self._walk_back(table, path[:-1], referrer)
        else:
            assert isinstance(step, Inverse)
            for key in self._keys(step, row):
                self._walk_back(table, path[:-1], key)

    def _list(self, table: Table, row: Expr) -> None:
        c, records, number = (
            self._tx.c,
            self._tx.metadata.records(table),
            self._tx.number + self._search,
        )
        with c.when(c.load(records, row, ROOTED).ne(number)):
            self.log(table).add(row)
            c.store(records, row, number, first=ROOTED)
