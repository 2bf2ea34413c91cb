"""A copy of all that a run of a graph may change, to put back if it ends in a `DataError`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from relalg.backends.memory import Buffer
from relalg.runtime.context import Context
from relalg.staging.errors import DataError, SchemaError
from relalg.staging.ir.types import NO_ROW, Column, Register, Table
from relalg.storage import transfer
from relalg.storage.atomic import complete
from relalg.storage.storage import Storage
from relalg.storage.tables import TableData

if TYPE_CHECKING:
    from relalg.distributed.executor import DistributedExecutor

_Restore = Callable[[], None]


class Backup:
    """`outputs` are the tables whose rows joins replace."""

    def __init__(
        self, context: Context, changed: Iterable[Column | Register], outputs: Iterable[Table]
    ) -> None:
        context.device.check()
        storage, team, targets = context.storage, context.team, dict.fromkeys(changed)
        self._steps: list[_Restore] = []
        self._shared: list[_Restore] = []  # collective, so none may be run twice
        replaced = list(filter(None, map(storage.tables.get, outputs)))
        for rows in replaced:
            self._steps.append(_rows(storage, rows))
            targets |= dict.fromkeys(rows.columns)
        for target in targets:
            if isinstance(target, Register):
                self._steps.append(_bytes(storage.register(target)))
            elif team is not None and target.table in storage.tables:
                self._shared.append(_owned(team, target))
            else:
                # A table that the store lacks, or a view that cannot be counted, has no values.
                with contextlib.suppress(DataError, SchemaError):
                    self._steps.append(_field(storage, target, replaced))

    def restore(self) -> None:
        complete(*self._steps)
        for step in self._shared:
            step()


def _bytes(buffer: Buffer) -> _Restore:
    data = buffer.read().copy()

    def restore() -> None:
        buffer.data[:] = data

    return restore


def _field(storage: Storage, column: Column, replaced: list[TableData]) -> _Restore:
    data = storage.column(column)
    put_back = transfer.saved(storage, data)
    ends = [data.rows, *filter(None, (storage.target(data, slot) for slot in data.key_slots))]
    generations = {rows: rows.generation for rows in ends if rows not in replaced}

    def restore() -> None:
        if all(rows.generation == x for rows, x in generations.items()):  # a view's may differ
            put_back()

    return restore


def _rows(storage: Storage, rows: TableData) -> _Restore:
    """Give a join's output its present rows again, with blank fields."""
    births, first, following, count = rows.births, rows.first_birth, rows.next_birth, rows.count
    generation = rows.generation

    def restore() -> None:
        if rows.generation == generation:
            return
        rows.relabel(None, births, following, count=count)
        rows.first_birth = first
        for column in rows.columns.values():
            for place in column.places:
                place.buffer.allocate(rows.capacity * place.packing.stride)
        for column in rows.columns.values():
            for slot in column.key_slots:
                column.places[slot].view()[...] = NO_ROW
                column.is_complete = False
        storage.order_changed(rows)

    return restore


def _owned(team: DistributedExecutor, column: Column) -> _Restore:
    """Rows may go to other ranks meanwhile."""
    holdings = team.holdings
    ids, slots = holdings.of(column.table).share.owned, [x.copy() for x in holdings.take(column)]
    is_complete = holdings.state(column).is_complete

    def restore() -> None:
        holdings.state(column).is_complete = is_complete
        team.data.load_part(column, lambda: (ids, slots))

    return restore
