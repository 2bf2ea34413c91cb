"""The executor of a store whose rows are shared among MPI ranks."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np

from relalg.distributed import loading, resizing, saving
from relalg.distributed.channel import Channel
from relalg.distributed.digests import digest_of
from relalg.distributed.host_access import HostAccess
from relalg.distributed.ids import Ids, find
from relalg.distributed.launches import DistributedPlan, ScalarPlan
from relalg.distributed.loans import SharedLoan
from relalg.distributed.local_tables import FieldState
from relalg.distributed.rank_state import RankState, one_rank_only
from relalg.edits.view_maintenance import check_shared
from relalg.runtime.context import Context
from relalg.runtime.executor import Runnable
from relalg.staging.ir.types import Column, Register, Table
from relalg.staging.stage import Staged
from relalg.storage.backup import back_up
from relalg.storage.tables import Style, TableData
from relalg.typed.schemas import is_view


class DistributedExecutor(HostAccess):
    """See `Executor` for what each method does. All ranks must make the same calls."""

    batches_launches = False  # halo exchanges come between them

    def __init__(self, comm: object, channel: Channel, context: Context) -> None:
        super().__init__(RankState(channel, context))
        self.comm, self.ranks = comm, channel

    def check_alone(self, what: str) -> None:
        raise one_rank_only(what)

    def add(self, table: Table, shape: Callable[[], tuple[int, ...]]) -> TableData:
        if is_view(table):
            raise one_rank_only(f"the view {table}")
        if table.is_sparse:
            raise one_rank_only(f"the sparse grid {table}")
        rank_state = self._rank_state

        def check() -> tuple[int, ...]:
            rank_state.whole.check_new(table)
            return TableData(table, shape()).shape

        with rank_state.call(
            f"adding {table}", check, lambda x: zlib.crc32(repr(x).encode())
        ) as agreed:
            rows = rank_state.whole.add(table, agreed)
            rank_state.partitioner.start(self._tables.add(rows))
        return rows

    def append(self, rows: TableData, count: int, data: Callable[[], Mapping[Column, Any]]) -> Ids:
        return resizing.append(self._rank_state, rows, count, data)

    def delete(self, rows: TableData, ids: Callable[[], Ids]) -> None:
        resizing.delete(self._rank_state, rows, ids)

    def owned(self, rows: TableData) -> Ids:
        return self._tables.of(rows.table).ownership.owned.astype(np.int64)

    def partition(self, table: Table, check: Callable[[], tuple[Ids | None, Ids]]) -> None:
        def digest(given: tuple[Ids | None, Ids]) -> int:
            return digest_of([given[1]], 1) if given[0] is None else 0

        with self._rank_state.call(f"partitioning {table}", check, digest) as (ids, ranks):
            local = self._tables.of(table)
            if ids is None:
                ours = ranks[local.ownership.owned]
            else:
                ids, (ranks,) = self._sent_to_owners(
                    f"the partition of {table}", table, ids, [ranks]
                )
                ours = np.full(len(local.ownership.owned), self.ranks.rank)
                ours[find(local.ownership.owned, ids)] = ranks
            self._rank_state.partitioner.give(local, ours, self._tables.fields())

    def check_invariants(self) -> None:
        check_shared(self._rank_state.context)

    def key_status(self, column: Column) -> FieldState:
        return self._tables.state(column)

    def forget(self, column: Column) -> None:
        self._tables.forget(column)

    def lend(self, column: Column, *, in_place: bool) -> SharedLoan:
        self._rank_state.context.check_not_lent(column)
        return SharedLoan(self._rank_state, self, column)

    def pin(self, group: Sequence[Column], style: Style, rows: TableData | None) -> None:
        """It takes effect when the table next gets its ghosts."""
        rank_state, tables, table = self._rank_state, self._tables, rows.table if rows else None
        what = table or ", ".join(map(str, group))
        with rank_state.call(f"pinning the layout of {what} to {style.value}", lambda: None):
            rank_state.builder.pin(group, style, table)
            chosen = {table, *(column.table for column in group)}
            rank_state.builder.make_owned_only(
                map(tables.of, filter(None, chosen)), tables.fields()
            )

    def backup(
        self, changed: Iterable[Column | Register], outputs: Iterable[Table]
    ) -> Callable[[], None]:
        targets, whole = dict.fromkeys(changed), self._rank_state.whole
        steps = [back_up(whole, [x for x in targets if isinstance(x, Register)], outputs)]
        columns = (x for x in targets if isinstance(x, Column) and x.table in whole.tables)
        steps += map(self._back_up_owned, columns)

        def restore() -> None:
            for step in steps:  # they are collective, so none may be run twice
                step()

        return restore

    def _back_up_owned(self, column: Column) -> Callable[[], None]:
        """Copy a field's owned rows by id, since they may move to other ranks before they are
        restored."""
        tables = self._tables
        ids = tables.of(column.table).ownership.owned
        slots = [values.copy() for values in tables.take(column)]
        is_complete = tables.state(column).is_complete

        def restore() -> None:
            tables.state(column).is_complete = is_complete
            self.load_part(column, lambda: (ids, slots))

        return restore

    def plan(self, staged: Staged, ids: Ids | None, *, is_once: bool = False) -> Runnable:
        if staged.program.kind == "scalar":
            return ScalarPlan(self._rank_state, staged)
        return self._plan(staged, ids)

    def explain(self, staged: Staged, ids: Ids | None, code: str | None) -> str:
        return self._plan(staged, ids).explain(code)

    def _plan(self, staged: Staged, ids: Ids | None) -> DistributedPlan:
        if staged.effects.resized:
            self.check_alone(f"the emit in {staged.program.name}")
        if staged.program.is_sweep:
            self.check_alone(f"the sweep {staged.program.name}")
        return DistributedPlan(self._rank_state, staged, ids)

    def keeps_plan(self, *, is_cached: bool, is_reachable: bool) -> bool:
        """All ranks must keep the same plans, but what each still caches depends on when it
        collects its garbage."""
        return is_reachable

    def save_checkpoint(self, path: str | PathLike[str]) -> None:
        saving.save(self._rank_state, path)

    def load_checkpoint(self, path: str | PathLike[str], relations: Sequence[Any]) -> None:
        loading.load(self._rank_state, path, relations)
