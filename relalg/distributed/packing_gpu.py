"""Packs messages with programs on a GPU, so that only a border's values leave it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from relalg.distributed.local_tables import LocalTables
from relalg.distributed.packing import Batch, neutral
from relalg.primitives.arrays import array, integers
from relalg.primitives.workspace import Workspace
from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import stored_as

_POSITIONS = integers("the rows of a message")
_Verb = Literal["pack", "unpack", "clear"]


class GpuPacker:
    def __init__(
        self, tables: LocalTables, batches: Sequence[Batch], data: NDArray[np.uint8]
    ) -> None:
        self._batches, self._data = [_DeviceBatch(tables, batch) for batch in batches], data

    def pack(self) -> None:
        for each in self._batches:
            each.run("pack")
        for each in self._batches:
            for place, packed in zip(each.places, each.batch.places.values(), strict=True):
                self._data.view(place.dtype)[packed] = place.values().reshape(-1)[: len(packed)]

    def unpack(self) -> None:
        for each in self._batches:
            each.places[0].buffer.discard()
            for place, packed in zip(each.places, each.batch.places.values(), strict=True):
                place.view().flat[: len(packed)] = self._data.view(place.dtype)[packed]
            each.run("unpack")

    def clear(self) -> None:
        for each in self._batches:
            each.run("clear")


class _DeviceBatch:
    """One batch, with a record for each of its rows on the device."""

    def __init__(self, tables: LocalTables, batch: Batch) -> None:
        self._tables, self.batch, self._epoch = tables, batch, -1
        self._space = Workspace(tables.context, "ghosts")
        self._kinds = [stored_as(batch.column.slots[slot]) for slot in batch.places]
        self._records = array("a message", *self._kinds)
        self._space.reserve(self._records, len(batch.ids))
        self.places = self._space.places(self._records)
        self._programs: dict[_Verb, ir.Program] = {}

    def run(self, verb: _Verb) -> None:
        tables, (column, ids, _, _) = self._tables, self.batch
        if self._epoch != tables.storage.epoch:
            self._space.write(_POSITIONS, tables.positions(tables.of(column.table), ids))
            self._epoch = tables.storage.epoch
        if verb not in self._programs:
            self._programs[verb] = self._program(verb)
        self._space.run(self._programs[verb], len(ids))

    def _program(self, verb: _Verb) -> ir.Program:
        code, (column, _, slots, reduction) = Builder(), self.batch
        row = code.load(_POSITIONS, code.item)
        for i, (slot, kind) in enumerate(zip(slots, self._kinds, strict=True)):
            if verb == "pack":
                code.store(self._records, code.item, code.load(column, row, slot), first=i)
            elif reduction is None:
                code.store(column, row, code.load(self._records, code.item, i), first=slot)
            elif verb == "unpack":
                code.reduce(column, slot, reduction, row, code.load(self._records, code.item, i))
            else:
                code.store(
                    column, row, Expr(code, ir.Const(kind, neutral(reduction, kind))), first=slot
                )
        return code.program(verb)
