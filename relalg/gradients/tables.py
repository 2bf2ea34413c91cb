"""Saves and restores the tables whose rows change during a run: outputs, and sparse grids.

A hidden field of such a table would not outlast its rows, so the host keeps the saved values. To
save the rows is to save all their fields, other than shadows.
"""

from __future__ import annotations

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from relalg.backends.memory import BLOCK
from relalg.frontend.specialiser import parts_of
from relalg.gradients.rules import Adjoint, Data, Derivation, HostState, Rule, Target, Targets
from relalg.graphs.preflight import outputs_of
from relalg.runtime import steps
from relalg.runtime.specialise import tables_of
from relalg.runtime.steps import Deactivate, Launch, OnHost, Step, Swap
from relalg.spatial import history
from relalg.staging import ir
from relalg.staging.errors import KernelError, SchemaError
from relalg.staging.ir.dialects import ReadBack, Write
from relalg.staging.ir.sparse import SIZE
from relalg.staging.ir.types import NO_ROW, Column, Table
from relalg.staging.passes.activation import activated_grids
from relalg.staging.source import here
from relalg.staging.stage import Staged
from relalg.storage import renumber, transfer
from relalg.storage.atomic import complete
from relalg.storage.sparse import SparseRows
from relalg.storage.tables import ColumnData, whole_blocks
from relalg.typed.fields import column_of

_Restore = Callable[[], None]


class Rows(HostState):
    """The rows of one table. `columns` are those of its fields that the run names."""

    def __init__(self, derivation: Derivation, table: Table) -> None:
        self.name, self.table, self.columns = f"the rows of {table}", table, list[Column]()
        self._derivation, self._storage = derivation, derivation.context.storage

    def _fields(self, *, shadows: bool) -> dict[Column, ColumnData]:
        columns, is_shadow = self._storage.rows(self.table).columns, self._derivation.is_shadow
        return {x: data for x, data in columns.items() if is_shadow(x) == shadows}

    @override
    def size(self) -> int:
        fields = self._fields(shadows=False).values()
        return self._storage.rows(self.table).capacity * sum(data.size for data in fields)

    @override
    def in_place_of(self, target: Target, saved: Targets) -> Target | None:
        if not isinstance(target, Column) or target.table is not self.table:
            return target
        if self in saved:
            return None
        return self._derivation.once(("on host", target), lambda: _Field(self, target))

    def field_size(self, column: Column) -> int:
        data = self._storage.column(column)
        return data.rows.capacity * data.size

    @abstractmethod
    def save_field(self, column: Column) -> _Restore: ...

    @abstractmethod
    def begin(self) -> None:
        """Prepare for a run."""


class _Field(HostState):
    def __init__(self, rows: Rows, column: Column) -> None:
        self.name, self._rows, self._column = column.name, rows, column

    @override
    def save(self) -> _Restore:
        return self._rows.save_field(self._column)

    @override
    def size(self) -> int:
        return self._rows.field_size(self._column)


class _Aside(NamedTuple):
    age: int
    identities: NDArray[np.int64]
    shadows: dict[ColumnData, list[NDArray[Any]]]


class OutputRows(Rows):
    """The rows that a join or a kernel replaces. Their age is how often that has happened.

    To recompute from a checkpoint replaces the rows that the shadows belong to. So a restore sets
    the shadows aside, until the table has that age again.
    """

    def __init__(self, derivation: Derivation, table: Table) -> None:
        super().__init__(derivation, table)
        self._age, self._has_diverged, self._are_shadows_spent = 0, False, False
        self._aside: _Aside | None = None

    @override
    def begin(self) -> None:
        self._aside, self._has_diverged, self._are_shadows_spent = None, False, False
        renumber.make_output(self._storage, self._storage.rows(self.table))

    def replaced(self) -> None:
        self._age += 1
        self._take_back_shadows()

    def spend_shadows(self) -> None:
        """Note that the adjoint of the step that made these rows has read their shadows."""
        self._are_shadows_spent = True
        if self._has_diverged:
            raise KernelError(
                f"a gradient found other rows of {self.table} when it recomputed a step, since a "
                "test was decided by the order of a sum. Give it the memory to save every step"
            )

    def _set_shadows_aside(self) -> None:
        storage, self._aside = self._storage, None
        shadows = {} if self._are_shadows_spent else self._fields(shadows=True)
        ids = np.arange(storage.rows(self.table).count)
        if used := [x for x in shadows.values() if any(y.values().any() for y in x.places)]:
            values = {data: transfer.read_rows(storage, data, ids) for data in used}
            self._aside = _Aside(self._age, self._identities(), values)

    def _identities(self) -> NDArray[np.int64]:
        """A column for each row: its primary key, or else all its keys."""
        storage, relation = self._storage, self.table.relation
        primary = [column_of(vars(relation)[name]) for name in relation.__primary_key__]
        slots = ((x, slot) for x in primary or self.columns for slot in storage.column(x).key_slots)
        blank = np.zeros(storage.rows(self.table).count, np.int64)
        return np.array([storage.keys(*each) for each in slots] or [blank], np.int64)

    def _take_back_shadows(self) -> None:
        """A GPU's sums round differently each time, so a pair at the margin may come or go."""
        if self._aside is None or self._aside.age != self._age:
            return
        (_, then, values), self._aside, now = self._aside, None, self._identities()
        if np.array_equal(then, now):
            old = new = np.arange(now.shape[1])
        elif self.table.relation.__primary_key__:
            _, old, new = np.intersect1d(
                *(a << 32 | b for a, b in (then, now)), return_indices=True
            )
        else:
            self._has_diverged = True
            return
        for data, slots in values.items():
            transfer.load_rows(self._storage, data, new, [slot[old] for slot in slots])

    @override
    def save_field(self, column: Column) -> _Restore:
        age, put_back = self._age, transfer.saved(self._storage, self._storage.column(column))
        return lambda: put_back() if age == self._age else None  # or else its rows are restored

    @override
    def save(self) -> _Restore:
        rows = self._storage.rows(self.table)
        age, count, generation = self._age, rows.count, rows.generation
        fields = [transfer.saved(self._storage, x) for x in self._fields(shadows=False).values()]

        def restore() -> None:
            self._set_shadows_aside()
            self._age, self._are_shadows_spent = age, False
            blank = functools.partial(self._blank, count, is_new=generation != rows.generation)
            complete(blank, *fields, self._storage.flush)
            self._take_back_shadows()

        return restore

    def _blank(self, count: int, *, is_new: bool) -> None:
        rows = self._storage.rows(self.table)
        places = [place for data in rows.columns.values() for place in data.places]
        for buffer, stride in {x.buffer: x.packing.stride for x in places}.items():
            buffer.resize(whole_blocks(count) * stride)
            buffer.discard()
            buffer.data[:] = 0
        if is_new:
            rows.replace(count)
        for data in rows.columns.values():
            data.version += 1
            for slot in data.key_slots:
                data.places[slot].view()[...] = NO_ROW
                data.is_complete = False


class ActiveCells(Rows):
    """The rows of a sparse grid.

    No block is given back during a run, and a restore leaves the shadows alone. So the adjoint of
    a launch can read those of the cells that it activated, with the cells as they were before it.
    """

    @property
    def _rows(self) -> SparseRows:
        rows = self._storage.rows(self.table)
        assert isinstance(rows, SparseRows)
        return rows

    @override
    def begin(self) -> None:
        self._rows.keep_only(self._rows.active)

    def deactivate(self) -> None:
        rows = self._rows
        blanks = (functools.partial(_zero, x) for x in self._fields(shadows=False).values())
        complete(*blanks, lambda: rows.take_cells(rows.origins, np.zeros_like(rows.active)))

    def clear_inactive(self, shadow: Column) -> None:
        is_hole = ~np.unpackbits(self._rows.active.view(np.uint8), bitorder="little").view(bool)
        for place in self._storage.places(shadow):
            place.view()[: len(is_hole) // BLOCK][is_hole.reshape(-1, BLOCK)] = 0

    @override
    def save_field(self, column: Column) -> _Restore:
        rows, data = self._rows, self._storage.column(column)
        origins, each = rows.origins, SIZE // BLOCK
        slots = [place.values()[: each * origins.shape[1]].copy() for place in data.places]

        def restore() -> None:
            blocks = rows.blocks_at(origins)
            is_in_place = np.array_equal(blocks, np.arange(len(blocks)))
            at = np.add.outer(each * blocks, np.arange(each)).ravel()
            _zero(data, first=len(at) * is_in_place)
            for place, values in zip(data.places, slots, strict=True):
                place.view()[slice(len(at)) if is_in_place else at] = values

        return restore

    @override
    def save(self) -> _Restore:
        rows, fields = self._rows, {x: self.save_field(x) for x in self._fields(shadows=False)}
        take_cells = functools.partial(rows.take_cells, rows.origins, rows.active)

        def restore() -> None:
            now = self._fields(shadows=False).items()
            complete(take_cells, *(fields.get(x) or functools.partial(_zero, y) for x, y in now))

        return restore


def _zero(data: ColumnData, first: int = 0) -> None:
    data.version += 1
    for place in data.places:
        place.view()[first:] = 0


class _Order(HostState):
    """A table's hidden order and what its indexes remember, which decide the order of sums."""

    def __init__(self, derivation: Derivation, table: Table) -> None:
        self.name, self._storage = f"the order of {table}", derivation.context.storage
        self._table = table

    @override
    def save(self) -> _Restore:
        storage, rows = self._storage, self._storage.rows(self._table)
        generation, builds = rows.generation, dict(history.builds_of(rows))
        row_ids = None if rows.pinned else rows.row_ids

        def restore() -> None:
            if rows.generation != generation:
                return
            if rows.row_ids is not row_ids and storage.is_free(rows) and not rows.is_order_checked:
                if row_ids is None:
                    renumber.restore(storage, rows)
                else:
                    renumber.renumber(storage, rows, row_ids)
            history.restore(rows, dict(builds))

        return restore

    @override
    def size(self) -> int:
        return 0  # it copies no array


def order_of(derivation: Derivation, table: Table) -> HostState:
    """A step that may renumber a table reads and changes this, so that checkpoints hold it."""
    return derivation.once(("order", table), lambda: _Order(derivation, table))


def rows_of(derivation: Derivation, table: Table) -> Rows:
    kind = ActiveCells if table.is_sparse else OutputRows
    return derivation.once(("rows", table), lambda: kind(derivation, table))


def _parts(body: list[Step]) -> Iterator[Staged]:
    for step in steps.staged(body):
        yield from parts_of(step.stage())


def _columns(body: list[Step]) -> Iterator[Column]:
    for part in _parts(body):
        yield from part.effects.columns
        nodes = ir.walk(part.program.body)
        yield from (x.column for x in nodes if isinstance(x, ReadBack | Write))
    for step in steps.leaves(body):
        if isinstance(step, Swap):
            yield from (step.a, step.b)
        elif isinstance(step, OnHost):
            yield from filter(None, (step.target, step.source))


def _changed_grids(body: list[Step]) -> Iterator[Table]:
    for step in steps.leaves(body):
        if isinstance(step, Launch):
            yield from activated_grids(step.stage().program)
        elif isinstance(step, Deactivate):
            yield step.table


def survey(
    derivation: Derivation, body: list[Step], inputs: Sequence[Data], outputs: Sequence[Data]
) -> list[Rule]:
    """Set `derivation.changing` for some steps, and give the rules that must come before them."""
    tables = sorted({*outputs_of(body), *_changed_grids(body)}, key=lambda x: x.name)
    changing = [rows_of(derivation, table) for table in tables]
    derivation.changing = dict(zip(tables, changing, strict=True))
    if not changing:
        return []
    named = dict.fromkeys(x for x in (*_columns(body), *inputs, *outputs) if isinstance(x, Column))
    for rows in changing:
        rows.columns = [column for column in named if column.table is rows.table]
        if any(x.rows.table is rows.table for x in derivation.context.storage.followers):
            raise SchemaError(
                f"a gradient cannot replace the rows of {rows.table}, which has a worklist\n"
                + here().quote()
            )
    fields = [x for x in inputs if isinstance(x, Column) and x.table in tables]
    for column in (x for x in fields if not x.table.is_sparse):
        raise SchemaError(
            f"the run replaces the rows of {column.table}, so there would be none to hold the "
            f"derivative by {column}\n{here().quote()}\nKeep those starting values in another "
            "table, and copy them in with a kernel"
        )
    return [_Begin(derivation, changing, fields)]


def follow_rows(derivation: Derivation, step: Step, rule: Rule) -> Rule:
    """Complete any rule with the changing rows that its step uses, and the cells that it adds."""
    if changing := derivation.changing:
        used = {table for part in _parts([step]) for table in tables_of(part)}
        used |= {x.table for x in rule.reads | rule.changes if isinstance(x, Column)}
        rule.rows = frozenset(changing[table] for table in used if table in changing)
        changed = {changing[table] for table in _changed_grids([step])}
        if changed and isinstance(step, Launch):
            changed.add(order_of(derivation, step.stage().program.table))
        rule.reads, rule.changes = rule.reads | rule.rows | changed, rule.changes | changed
    return rule


class _Begin(Rule):
    """Backwards, it zeroes the derivatives by the cells that were not active at the start."""

    def __init__(self, derivation: Derivation, tables: list[Rows], inputs: list[Column]) -> None:
        self.name, self._derivation, self._tables = "the start", derivation, tables
        self.reads, self.changes = frozenset(), frozenset(inputs)
        self.sources = {x: frozenset([x]) for x in inputs}

    @override
    def forward(self, *, again: bool) -> list[Step]:
        return [OnHost(f"prepare {rows.name}", rows.begin) for rows in self._tables]

    @override
    def adjoint(self, wanted: Targets, useful: Targets, fresh: Targets) -> Adjoint:
        shadows = map(self._derivation.shadow, self._derivation.ordered(wanted))
        pairs = [
            (rows, x)
            for x in shadows
            for rows in self._tables
            if isinstance(rows, ActiveCells) and isinstance(x, Column) and x.table is rows.table
        ]
        clears: list[Step] = [
            OnHost(f"clear {x} in new cells", functools.partial(rows.clear_inactive, x))
            for rows, x in pairs
        ]
        return Adjoint(clears, frozenset(rows for rows, _ in pairs))


class DeactivateRule(Rule):
    """`store.delete` of all of a sparse grid's cells. Nothing depends on their old values."""

    def __init__(self, derivation: Derivation, step: Deactivate) -> None:
        rows = rows_of(derivation, step.table)
        assert isinstance(rows, ActiveCells)
        self.name, self._step = step.name, dataclasses.replace(step, run=rows.deactivate)
        self.reads, self.changes, self.sources = frozenset(), frozenset(rows.columns), {}
        self.overwrites = self.changes

    @override
    def forward(self, *, again: bool) -> list[Step]:
        return [self._step]

    @override
    def adjoint(self, wanted: Targets, useful: Targets, fresh: Targets) -> Adjoint:
        return Adjoint()
