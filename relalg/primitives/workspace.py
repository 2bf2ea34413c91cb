"""Scratch memory on a store's device, and the launches that use it beside the store's own data."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.backends.device import Device, Launch
from relalg.backends.memory import BLOCK, Buffer, Csr, Meter, Packing, Place, Selection, TableMemory
from relalg.primitives.arrays import Counter
from relalg.runtime.context import Context
from relalg.staging import ir
from relalg.staging.analysis.stencils import Path
from relalg.staging.ir.types import Column, Inverse, Register, Table, stored_as
from relalg.staging.ir.unit import ITEMS
from relalg.storage.atomic import complete
from relalg.storage.tables import whole_blocks

_MOST_LAUNCHES = 64


def _allocated(column: Column) -> list[Place]:
    dtypes = [stored_as(slot).dtype for slot in column.slots]
    if column.kind == "planes":
        return [Place(Buffer(), Packing(0, dtype.itemsize, 1), dtype, 1) for dtype in dtypes]
    record = np.dtype([(str(i), dtype) for i, dtype in enumerate(dtypes)], align=True)
    lanes = BLOCK if column.kind == "blocks" else 1
    unit = min(1 << (record.itemsize - 1).bit_length(), 16 // lanes)
    buffer, stride = Buffer(), -(-record.itemsize // unit) * unit
    offsets = [field[1] for field in (record.fields or {}).values()]
    return [
        Place(buffer, Packing(offset, stride, lanes), dtype, len(dtypes))
        for offset, dtype in zip(offsets, dtypes, strict=True)
    ]


class Workspace:
    """Owns scratch arrays, and runs the library's own programs on them and on the store's fields.

    It implements the devices' `Data` protocol. In a profile, the programs' time goes under `label`.
    """

    def __init__(self, context: Context, label: str, device: Device | None = None) -> None:
        self._device = device or context.device
        self.context, self._storage, self._label = context, context.storage, label
        self.epoch = -1
        self._places: dict[Column, list[Place]] = {}
        self._published: dict[Column, Column] = {}
        self._counters: dict[Register, Buffer] = {}
        self._launches: dict[ir.Program, Launch] = {}

    def run(self, program: ir.Program, count: int, *numbers: Any) -> None:
        """Run a program for the items below `count`."""
        if self.epoch != self._storage.epoch or len(self._launches) > _MOST_LAUNCHES:
            self._launches.clear()
            self.epoch = self._storage.epoch
        if count:
            if program not in self._launches:
                data = weakref.proxy(self)  # a cycle would hold the store's memory
                self._launches[program] = self._device.bind_range(program, data)
            self._launches[program](count, *numbers)

    def reserve(self, column: Column, count: int) -> None:
        """Make room for `count` items. Those that it had may be lost."""
        places, capacity = self.places(column), whole_blocks(count)
        for place in places if column.kind == "planes" else places[:1]:
            if place.buffer.size != capacity * place.packing.stride:
                place.buffer.resize(capacity * place.packing.stride)

    def share(self, column: Column, places: list[Place]) -> None:
        """Bind a scratch array to memory that is owned elsewhere."""
        if self._places.get(column) is not places:
            if column in self._places:
                self._launches.clear()
            self._places[column] = places

    def published(self, column: Column) -> Column:
        """The name of an array for kernels, which may use those of several workspaces."""
        if column not in self._published:
            name = self._published[column] = Column(column.name, ITEMS, column.slots, column.kind)
            self._storage.scratch[name] = self.places(column)
        return self._published[column]

    def names(self) -> list[Column]:
        """All that it has published."""
        return list(self._published.values())

    def stand_in_for(self, other: Workspace) -> None:
        """Answer, in this store, to the names that another workspace has published so far."""
        for column, name in other._published.items():
            self._published[column], self._storage.scratch[name] = name, self.places(column)

    def expose(self, *names: Column | Counter) -> None:
        """Have the kernels that are bound next find these under the same names as programs here."""
        for name in names:
            if isinstance(name, Column):
                self._storage.scratch[name] = self.places(name)
            else:
                self._counters[name] = self._storage.register(name)

    def exchange(self, a: Column, b: Column) -> None:
        pairs = zip(self.places(a), self.places(b), strict=True)
        buffers = {(ours.buffer, theirs.buffer) for ours, theirs in pairs}
        complete(*(partial(x.adopt, y.twin()) for pair in buffers for x, y in (pair, pair[::-1])))

    def write(self, column: Column, *slots: NDArray[Any]) -> None:
        """Load every slot of an array of records or of planes."""
        self.reserve(column, len(slots[0]))
        for place, values in zip(self.places(column), slots, strict=True):
            place.buffer.discard()
            place.view().reshape(-1)[: len(values)] = values

    def read(self, column: Column, count: int) -> list[NDArray[Any]]:
        """Copy the first `count` values of each slot to the host."""
        self.context.device.check()
        return [place.values().reshape(-1)[:count].copy() for place in self.places(column)]

    def reset(self, counter: Counter) -> None:
        buffer = self.register(counter)
        buffer.discard()
        buffer.data.data[:] = counter.blank

    def read_counter(self, counter: Counter) -> list[Any]:
        self.context.device.check()
        return list(counter.form.unpack(self.register(counter).read().data))

    def rows(self, table: Table) -> TableMemory:
        if table is ITEMS:
            return self._storage.rows(ITEMS)
        # Only a launch that asks this depends on a table's size: its buffers stay the same.
        self._storage.rows(table).dependents.add(self)
        return self._storage.rows(table)

    def places(self, column: Column) -> list[Place]:
        if column.table is not ITEMS:
            return self._storage.places(column)
        if column not in self._places:
            self._places[column] = _allocated(column)
        return self._places[column]

    def register(self, register: Register) -> Buffer:
        if not isinstance(register, Counter):
            return self._storage.register(register)
        if register not in self._counters:
            self._counters[register] = Buffer(8 * len(register.slots))
        return self._counters[register]

    def meter(self, name: str, traffic: int, launches: int = 1) -> Meter:
        is_labelled = self._label in ("", name.partition(": ")[0])
        return self._storage.meter(name if is_labelled else f"{self._label}: {name}", traffic)

    def reach(self, table: Table, path: Path, rows: Selection) -> None:
        return None

    def referrers(self, inverse: Inverse) -> None:
        return None

    def sliced_index(self, inverse: Inverse) -> None:
        return None

    def copies(self, inverse: Inverse, *, in_csr: bool) -> dict[tuple[Column, int], Buffer]:
        return {}

    def csr(self, inverse: Inverse) -> Csr:
        return self._storage.csr(inverse)

    def slices(self, inverse: Inverse) -> None:
        """Return None: scratch items are not rows of the store, so queries use CSR and not sliced
        ELL.
        """
        return
