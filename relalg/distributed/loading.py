"""Loads a checkpoint into a store that ranks share, however many wrote it.

Each rank reads an equal stretch of every table, and tests the checksums of a share of the blocks.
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
from relalg.distributed.alltoall import Errand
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


def load(team: RankState, path: str | PathLike[str], relations: Sequence[Any]) -> None:
    channel = team.channel

    def check() -> Path:
        source = container.path_of(path)
        check_request(team.context, relations)
        return source

    with (
        team.call("loading a checkpoint", check, digest_of_path) as source,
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
        if not all(outsider.modules for outsider in external_fields.existing(team.outline.tables)):
            gc.collect()  # or some ranks would find a home for a saved field, and others not
        contents = step(lambda: CheckpointContents(reader, team.outline, relations))
        names = [[c and team.holdings.name(c) for c in contents.listed(r)] for r in contents.rows]
        compare((names, contents.lost), "the ranks have made different outside fields or globals")
        stretches = step(lambda: [_Stretch(channel, contents, rows) for rows in contents.rows])
        step(lambda: reader.check_the_rest(channel.rank, channel.size))
        for stretch in stretches:
            step(stretch.meet_ids())
    contents.warn(source)
    with team.call("loading a checkpoint's rows", lambda: None):
        _install(team, contents, stretches)


class _Stretch:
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

    def meet_ids(self) -> Callable[[], None]:
        """Bring each run of ids to one rank, and give the check that it has all of them once."""
        if self._ids is None:
            return lambda: None
        ranks = self._ids.astype(np.int64) * self._channel.size // max(self._count, 1)
        (ids,) = Errand(self._channel, ranks).there(self._ids)
        return functools.partial(self._parts.check_each_once, ids - self._run.start, len(self._run))

    def send_home(self, holdings: LocalTables) -> None:
        if not self.fields:
            return
        share, run = holdings.of(self.table).share, self._run
        ids = np.arange(run.start, run.stop, dtype=np.int32) if self._ids is None else self._ids
        errand = Errand(self._channel, share.owners(ids))
        at = find(share.owned, errand.there(ids)[0])
        for column in list(self.fields):
            slots = self.fields.pop(column)
            for slot, values in enumerate(slots):
                slots[slot] = np.empty(len(at), values.dtype)
                slots[slot][at] = errand.there(values)[0]
            holdings.put(column, None, slots)
            if holdings.state(column).key_slots:
                holdings.keys_changed(column)
                holdings.recount(column)


def _run(channel: Channel, count: int) -> range:
    return range(*(-(-rank * count // channel.size) for rank in (channel.rank, channel.rank + 1)))


def _install(team: RankState, contents: CheckpointContents, stretches: list[_Stretch]) -> None:
    holdings, fields = team.holdings, team.holdings.fields()
    survivors = set(contents.survivors(fields))
    goes = team.channel.any([column not in survivors for column in fields])
    going = [column for column, flag in zip(fields, goes, strict=True) if flag]
    for column in going:  # so that shelving does not copy it
        holdings.storage.rows(column.table).columns.pop(column, None)
    team.builder.shelve(holdings.tables.values(), fields)
    saved = {column for stretch in stretches for column in stretch.fields}
    for column in going:  # it is not forgotten, since plans refer to its state
        state = holdings.state(column)
        state.shelf, state.fresh, state.is_complete = None, set(), not state.required
        if state.key_slots and state.version and column not in saved:
            holdings.keys_changed(column)
    counts = {table: rows.count for table, rows in team.outline.tables.items()}
    take_over(team.context, contents.new)
    for table, rows in team.outline.tables.items():
        if table not in holdings.tables:
            team.placer.start(holdings.add(rows))
        elif rows in contents.replaced:
            _share_anew(team.channel, holdings.of(table), counts[table])
        team.note_load(table)
    for stretch in stretches:
        stretch.send_home(holdings)
    holdings.invalidate()


def _share_anew(channel: Channel, holding: LocalTable, earlier: int) -> None:
    """For a table with other rows. Those with ids that the user has given to a rank go there."""
    share, count = holding.share, holding.share.whole.count
    if share.basis is not Basis.GIVEN:
        share.basis, earlier = Basis.NONE, 0
    first = min(earlier, count)
    run = _run(channel, count - first)
    further = np.arange(first + run.start, first + run.stop, dtype=np.int32)
    share.take(np.concatenate([share.owned[share.owned < first], further]))
