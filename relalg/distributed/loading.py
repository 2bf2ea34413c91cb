"""Loads a checkpoint into a store that ranks share, however many wrote it.

Each rank reads an equal range of every table, and tests the checksums of a share of the blocks.
Only when all have found the file sound does the store change, and the rows go to their owners.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import zlib
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from relalg.checkpoints import container, external_fields
from relalg.checkpoints.container import Reader
from relalg.checkpoints.contents import CheckpointContents, check_request, take_over
from relalg.distributed.alltoall import AllToAll
from relalg.distributed.channel import Channel, on_all_ranks
from relalg.distributed.held_rows import LocalTable
from relalg.distributed.ids import find
from relalg.distributed.local_tables import LocalTables, Slots
from relalg.distributed.ownership import Basis
from relalg.distributed.rank_state import RankState
from relalg.distributed.saving import digest_of_path, together
from relalg.staging.errors import DataError
from relalg.staging.ir.types import Column
from relalg.storage.tables import TableData

_T = TypeVar("_T")


def load(rank_state: RankState, path: str | PathLike[str], relations: Sequence[Any]) -> None:
    channel = rank_state.channel

    def check() -> Path:
        source = container.path_of(path)
        check_request(rank_state.context, relations)
        return source

    with (
        rank_state.call("loading a checkpoint", check, digest_of_path) as source,
        contextlib.ExitStack() as stack,
    ):
        preface = f"cannot load {source}: "

        def step(attempt: Callable[[], _T]) -> _T:
            return together(channel, preface, attempt)

        def compare(ours: object, fault: str) -> None:
            if len(set(channel.comm.allgather(zlib.crc32(ascii(ours).encode())))) > 1:
                raise on_all_ranks(DataError(preface + fault))

        reader = step(lambda: Reader(stack.enter_context(container.opened(source))))
        compare(reader.fingerprint, "the ranks find different files there")
        if not all(
            external.modules for external in external_fields.existing(rank_state.whole.tables)
        ):
            gc.collect()  # or some ranks would find a match for a saved field, and others not
        contents = step(lambda: CheckpointContents(reader, rank_state.whole, relations))
        names = [
            [c and rank_state.tables.name(c) for c in contents.listed(r)] for r in contents.rows
        ]
        compare((names, contents.lost), "the ranks have made different outside fields or globals")
        row_ranges = step(lambda: [_RowRange(channel, contents, rows) for rows in contents.rows])
        step(lambda: reader.check_the_rest(channel.rank, channel.size))
        for row_range in row_ranges:
            step(row_range.collect_ids())
    contents.warn(source)
    with rank_state.call("loading a checkpoint's rows", lambda: None):
        _install(rank_state, contents, row_ranges)


class _RowRange:
    """The rows of a table that this rank reads."""

    def __init__(self, channel: Channel, contents: CheckpointContents, rows: TableData) -> None:
        self._channel, self._count, self.table = channel, rows.count, rows.table
        self._parts, self._run = contents.parts(rows), _run(channel, rows.count)
        self._ids = self._parts.ids(self._run)
        self.fields: dict[Column, Slots] = {}
        for column, blocks in contents.fields(rows):
            self.fields[column] = list(self._parts.slots(blocks, column, self._run))
            for slot, values in enumerate(self.fields[column]):
                contents.check_keys(column, slot, values)

    def collect_ids(self) -> Callable[[], None]:
        """Bring each run of ids to one rank, and give the check that it has all of them once."""
        if self._ids is None:
            return lambda: None
        ranks = self._ids.astype(np.int64) * self._channel.size // max(self._count, 1)
        (ids,) = AllToAll(self._channel, ranks).send(self._ids)
        return functools.partial(self._parts.check_each_once, ids - self._run.start, len(self._run))

    def send_to_owners(self, tables: LocalTables) -> None:
        if not self.fields:
            return
        ownership, run = tables.of(self.table).ownership, self._run
        ids = np.arange(run.start, run.stop, dtype=np.int32) if self._ids is None else self._ids
        exchange = AllToAll(self._channel, ownership.owners(ids))
        at = find(ownership.owned, exchange.send(ids)[0])
        for column in list(self.fields):
            slots = self.fields.pop(column)
            for slot, values in enumerate(slots):
                slots[slot] = np.empty(len(at), values.dtype)
                slots[slot][at] = exchange.send(values)[0]
            tables.put(column, None, slots)
            if tables.state(column).key_slots:
                tables.keys_changed(column)
                tables.recount(column)


def _run(channel: Channel, count: int) -> range:
    return range(*(-(-rank * count // channel.size) for rank in (channel.rank, channel.rank + 1)))


def _install(
    rank_state: RankState, contents: CheckpointContents, row_ranges: list[_RowRange]
) -> None:
    tables, fields = rank_state.tables, rank_state.tables.fields()
    survivors = set(contents.survivors(fields))
    goes = rank_state.channel.any([column not in survivors for column in fields])
    going = [column for column, flag in zip(fields, goes, strict=True) if flag]
    for column in going:  # so that `make_owned_only` does not copy it
        tables.storage.rows(column.table).columns.pop(column, None)
    rank_state.builder.make_owned_only(tables.by_table.values(), fields)
    saved = {column for row_range in row_ranges for column in row_range.fields}
    for column in going:  # it is not forgotten, since plans refer to its state
        state = tables.state(column)
        state.owned_values, state.fresh, state.is_complete = None, set(), not state.required
        if state.key_slots and state.version and column not in saved:
            tables.keys_changed(column)
    counts = {table: rows.count for table, rows in rank_state.whole.tables.items()}
    take_over(rank_state.context, contents.new)
    for table, rows in rank_state.whole.tables.items():
        if table not in tables.by_table:
            rank_state.partitioner.start(tables.add(rows))
        elif rows in contents.replaced:
            _assign_owners(rank_state.channel, tables.of(table), counts[table])
        rank_state.note_load(table)
    for row_range in row_ranges:
        row_range.send_to_owners(tables)
    tables.invalidate()


def _assign_owners(channel: Channel, local: LocalTable, earlier: int) -> None:
    """Divide a table whose rows were replaced among the ranks. Ids that the user has given to a
    rank stay there."""
    ownership, count = local.ownership, local.ownership.whole.count
    if ownership.basis is not Basis.GIVEN:
        ownership.basis, earlier = Basis.NONE, 0
    first = min(earlier, count)
    run = _run(channel, count - first)
    further = np.arange(first + run.start, first + run.stop, dtype=np.int32)
    ownership.take(np.concatenate([ownership.owned[ownership.owned < first], further]))
