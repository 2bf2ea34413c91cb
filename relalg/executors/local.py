"""The executor of a store whose rows are all in this process."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from os import PathLike
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from relalg.backends.memory import BLOCK
from relalg.edits import batches
from relalg.edits.view_maintenance import maintainer_of
from relalg.executors.activating import ActivatingPlan
from relalg.joins.emitting_kernels import EmitPlan
from relalg.kernels.explain import explain
from relalg.runtime.auxiliaries import AuxiliaryPlan
from relalg.runtime.context import Context
from relalg.runtime.executor import Ids, RowAddress, Runnable, Slots
from relalg.runtime.launch import Plan
from relalg.staging.errors import DataError
from relalg.staging.ir.types import Column, Inverse, Register, Table
from relalg.staging.passes.activation import activated_grids
from relalg.staging.stage import Staged
from relalg.storage import layouts, transfer
from relalg.storage.backup import back_up
from relalg.storage.loans import Loan
from relalg.storage.tables import ColumnData, Style, TableData
from relalg.typed.schemas import is_view
from relalg.typed.words import Words

_T = TypeVar("_T")


class OneRank:
    """The `Communicator` of a process that works alone."""

    rank, size = 0, 1

    def lockstep(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def agree(self, what: str) -> bool:
        return False

    def together(self, attempt: Callable[[], _T]) -> _T:
        return attempt()

    def gather(self, ours: _T) -> list[_T]:
        return [ours]


class LocalExecutor:
    """See `Executor` for what each method does."""

    comm = None
    ranks = OneRank()

    def __init__(self, context: Context) -> None:
        self._owner, self._storage = weakref.ref(context), context.storage
        self.batches_launches = context.device.optimises

    @property
    def _context(self) -> Context:
        context = self._owner()
        assert context is not None
        return context

    def check_alone(self, what: str) -> None:
        return

    def add(self, table: Table, shape: Callable[[], tuple[int, ...]]) -> TableData:
        rows = self._storage.add(table, shape())
        if is_view(table):
            maintainer_of(self._context)
        return rows

    def append(self, rows: TableData, count: int, data: Callable[[], Mapping[Column, Any]]) -> Ids:
        return batches.append(self._context, rows, count, data())

    def delete(self, rows: TableData, ids: Callable[[], Ids]) -> None:
        batches.delete(self._context, rows, ids())

    def owned(self, rows: TableData) -> Ids:
        return np.arange(rows.count, dtype=np.int64)

    def partition(self, table: Table, check: Callable[[], tuple[Ids | None, Ids]]) -> None:
        check()

    def check_invariants(self) -> None:
        maintainer_of(self._context).check()

    def read(self, column: Column) -> NDArray[Any]:
        return transfer.read(self._storage, self._storage.column(column))

    def read_part(self, column: Column, check: Callable[[], Ids]) -> Slots:
        return transfer.read_rows(self._storage, self._storage.column(column), check())

    def read_owned(self, column: Column, ids: Ids) -> Slots:
        return self.read_part(column, lambda: ids)

    def read_row(self, column: Column, row: RowAddress) -> list[Any]:
        where = divmod(row.position, BLOCK)
        return [place.values()[where] for place in self._storage.places(column)]

    def referrers(self, inverse: Inverse, row: RowAddress) -> NDArray[Any]:
        self._storage.check_keys(inverse)
        starts, entries = (buffer.read().view(np.int32) for buffer in self._storage.csr(inverse))
        return entries[starts[row.position] : starts[row.position + 1]]

    def key_status(self, column: Column) -> ColumnData:
        storage = self._storage
        data = storage.rows(column.table).columns.get(column) or storage.column(column)
        data.check_complete()
        return data

    def load(self, column: Column, check: Callable[[], Slots]) -> None:
        transfer.prepare_slots(self._storage, self._storage.column(column), check())()

    def load_part(self, column: Column, check: Callable[[], tuple[Ids, Slots]]) -> None:
        transfer.load_rows(self._storage, self._storage.column(column), *check())

    def load_global(self, register: Register, check: Callable[[], Words]) -> None:
        transfer.set_global(self._storage, register, check())

    def copy(self, source: Column, target: Column) -> None:
        transfer.copy(self._storage, *map(self._storage.column, (source, target)))

    def swap(self, a: Column, b: Column) -> None:
        pair = self._storage.column(a), self._storage.column(b)
        self._context.check_not_lent(*pair)
        transfer.swap(self._storage, *pair)

    def forget(self, column: Column) -> None:
        self._storage.rows(column.table).columns.pop(column, None)

    def lend(self, column: Column, *, in_place: bool) -> Loan:
        if column.table.is_sparse:
            raise DataError(
                f"{column} cannot be borrowed, since the cells of a sparse grid lie in blocks. "
                "Read and load it with store[field]"
            )
        self._context.check_not_lent(data := self._storage.column(column))
        return Loan(self._storage, self._context.device, data, in_place=in_place)

    def pin(self, group: Sequence[Column], style: Style, rows: TableData | None) -> None:
        groups = [list(map(self._storage.column, group))]
        groups += [[x] for x in rows.columns.values() if x not in groups[0]] if rows else []
        self._context.check_not_lent(*(column for columns in groups for column in columns))
        for columns in filter(None, groups):
            layouts.pin(self._storage, columns, style)
        if rows is not None:
            self._storage.pins[rows] = style

    def backup(
        self, changed: Iterable[Column | Register], outputs: Iterable[Table]
    ) -> Callable[[], None]:
        return back_up(self._storage, changed, outputs)

    def plan(self, staged: Staged, ids: Ids | None, *, is_once: bool = False) -> Runnable:
        if staged.effects.resized:
            return EmitPlan(self._context, staged, ids)
        if self._storage.sparse_grids and activated_grids(staged.program):
            return ActivatingPlan(self._context, staged, ids)
        if staged.auxiliaries:
            return AuxiliaryPlan(self._context, staged, ids)
        return Plan(self._context, staged, ids, is_once=is_once)

    def explain(self, staged: Staged, ids: Ids | None, code: str | None) -> str:
        if staged.effects.resized:
            program = EmitPlan(self._context, staged, ids).prepare().program
            staged = dataclasses.replace(staged, program=program)
        return explain(self._context, staged, ids, code)

    def keeps_plan(self, *, is_cached: bool, is_reachable: bool) -> bool:
        return is_cached

    def save_checkpoint(self, path: str | PathLike[str]) -> None:
        from relalg import checkpoints  # only now, for the sake of start-up time

        checkpoints.save(self._context, path)

    def load_checkpoint(self, path: str | PathLike[str], relations: Sequence[Any]) -> None:
        from relalg import checkpoints

        checkpoints.load(self._context, path, relations)
