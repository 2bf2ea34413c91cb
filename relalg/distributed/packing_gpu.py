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
        self, holdings: LocalTables, batches: Sequence[Batch], data: NDArray[np.uint8]
    ) -> None:
        self._loads, self._data = [_Load(holdings, batch) for batch in batches], data

    def pack(self) -> None:
        for load in self._loads:
            load.run("pack")
        for load in self._loads:
            for place, packed in zip(load.places, load.batch.places.values(), strict=True):
                self._data.view(place.dtype)[packed] = place.values().reshape(-1)[: len(packed)]

    def unpack(self) -> None:
        for load in self._loads:
            load.places[0].buffer.discard()
            for place, packed in zip(load.places, load.batch.places.values(), strict=True):
                place.view().flat[: len(packed)] = self._data.view(place.dtype)[packed]
            load.run("unpack")

    def clear(self) -> None:
        for load in self._loads:
            load.run("clear")


class _Load:
    """One batch, with a record for each of its rows on the device."""

    def __init__(self, holdings: LocalTables, batch: Batch) -> None:
        self._holdings, self.batch, self._epoch = holdings, batch, -1
        self._space = Workspace(holdings.local, "ghosts")
        self._kinds = [stored_as(batch.column.slots[slot]) for slot in batch.places]
        self._records = array("a message", *self._kinds)
        self._space.reserve(self._records, len(batch.ids))
        self.places = self._space.places(self._records)
        self._programs: dict[_Verb, ir.Program] = {}

    def run(self, verb: _Verb) -> None:
        holdings, (column, ids, _, _) = self._holdings, self.batch
        if self._epoch != holdings.storage.epoch:
            self._space.write(_POSITIONS, holdings.positions(holdings.of(column.table), ids))
            self._epoch = holdings.storage.epoch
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
