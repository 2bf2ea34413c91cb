"""Reads a checkpoint into a storage of its own, which the store takes over only if all is well."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.checkpoints import container, hints
from relalg.checkpoints.container import Reader
from relalg.checkpoints.contents import CheckpointContents, check_request, take_over
from relalg.checkpoints.saving import slots_by_id
from relalg.runtime.context import Context
from relalg.spatial import history
from relalg.staging.ir.types import Column, Table
from relalg.storage.storage import Storage


def load(context: Context, path: str | PathLike[str], relations: Sequence[Any]) -> None:
    storage = context.storage
    source = container.path_of(path)
    check_request(context, relations)
    with container.AsDataError(f"cannot load {source}: "), container.opened(source) as file:
        reader = Reader(file)
        contents = CheckpointContents(reader, storage, relations)
        builds = _read(reader, contents, storage)
    contents.warn(source)
    take_over(context, contents.new)
    for table, rows in storage.tables.items():
        history.restore(rows, builds.get(table, {}))


def _read(
    reader: Reader, contents: CheckpointContents, old: Storage
) -> dict[Table, dict[str, history.Build]]:
    new, builds = contents.new, {}
    table_hints = hints.usable(reader.manifest, new)
    for rows, hint in zip(contents.rows, table_hints, strict=False):
        hints.follow_order(new, rows, hint, reader)
        builds[rows.table] = hints.index_builds(rows, hint, reader)
    for rows in contents.rows:
        parts = contents.parts(rows)
        if (ids := parts.ids()) is not None:
            parts.check_each_once(ids, rows.count)
        for column, blocks in contents.fields(rows):
            _fill(contents, column, parts.slots(blocks, column), ids)
    reader.check_the_rest()
    for rows, hint in zip(contents.rows, table_hints, strict=False):
        hints.follow_fields(new, rows, hint, contents.listed(rows), reader)
    used = {column: data for rows in old.tables.values() for column, data in rows.columns.items()}
    for column in contents.survivors(list(used)):
        _fill(contents, column, slots_by_id(old, used[column]), None)
    return builds


def _fill(
    contents: CheckpointContents,
    column: Column,
    slots: Iterable[NDArray[Any]],
    ids: NDArray[Any] | None,
) -> None:
    data = contents.new.column(column)
    for slot, values in enumerate(slots):
        contents.check_keys(column, slot, values)
        stored = values
        if ids is not None:
            stored = np.empty_like(values)
            stored[ids] = values
        if slot in data.key_slots and (target := contents.new.target(data, slot)) is not None:
            stored = target.positions_of(stored)
        data.rows.put(data.places[slot].view(), stored.reshape(data.rows.shape))
