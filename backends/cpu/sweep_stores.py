"""Emits a sweep's stores to the fields that other rows, or other paths, reach too.

They go to memory in program order, and touch no lane that is off, whose row another thread may be
writing. Stores to one row wait for each other, so that a record takes one store a lane.
"""

from __future__ import annotations

from relalg.backends.cpu import shuffles, unchecked_stores
from relalg.backends.cpu.access import CHUNK, Positions, Slot
from relalg.backends.cpu.arithmetic import to_memory
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import DOUBLE, FLOAT, I32, VOID, LlvmValue, constant
from relalg.staging import ir
from relalg.staging.analysis.conflicts import LOOPS, STORES, aliased
from relalg.staging.ir.types import Column


class SweepStores:
    """`columns` are the fields that it stores. There are none outside a sweep."""

    def __init__(self, lanes: Lanes, program: ir.Program) -> None:
        self._lanes, self.columns = lanes, aliased(program)
        stores = [x for x in ir.walk(program.body) if program.is_sweep and isinstance(x, STORES)]
        stores = [store for store in stores if not store.reduction]
        own = [store for store in stores if store.column.table is program.table]
        if any(store.args[0] is not program.row for store in own):
            # The usual store writes a whole block back, over what another thread puts in its rows.
            self.columns |= {store.column for store in own}
        self._stored = {
            (store.column, slot): None
            for store in stores
            for slot in ([store.slot] if isinstance(store, ir.StoreField) else store.slots)
        }
        self._waiting: dict[Slot, LlvmValue] = {}
        self._where: tuple[Positions, LlvmValue] | None = None  # their rows and mask
        self._stale: dict[Column, None] = {}  # what has been loaded from these may have changed

    def before_load(self, column: Column) -> None:
        if column in self._stale:
            self.flush()
            for stale in self._stale:
                self._lanes.arguments.renew(stale)
            self._stale = {}

    def before_compound(self, outer: ir.Node) -> None:
        """A loop's turn may load what the turn before has stored."""
        for node in ir.walk(outer.blocks[0]) if self.columns and isinstance(outer, LOOPS) else ():
            if isinstance(node, STORES) and node.column in self.columns:
                self._stale[node.column] = None

    def add(
        self, column: Column, slot: Slot, rows: Positions, value: LlvmValue, mask: LlvmValue
    ) -> None:
        if self._where != (rows, mask):
            self.flush()
        self._waiting[slot], self._where, self._stale[column] = value, (rows, mask), None

    def store_now(
        self, column: Column, slot: Slot, rows: Positions, value: LlvmValue, mask: LlvmValue
    ) -> None:
        """Store a slot that an index has chosen, which may be any of those that wait."""
        self.flush()
        self._store(slot, rows, value, mask)
        self._stale[column] = None

    def flush(self) -> None:
        while self._waiting:
            assert self._where is not None
            slot, (rows, mask) = next(iter(self._waiting)), self._where
            if chunk := self._chunk_of(slot):
                self._store_chunk(chunk, rows, mask)
            else:
                self._store(slot, rows, self._waiting.pop(slot), mask)

    def _store(self, slot: Slot, rows: Positions, value: LlvmValue, mask: LlvmValue) -> None:
        fn, lanes = self._lanes.fn, self._lanes
        run = rows if rows.leader is None else Positions(rows.vector, rows.leader)
        home = None if slot.base.type.lanes else lanes.memory.side_by_side(slot, run)
        if home is None:
            unchecked_stores.store(lanes, slot, rows.vector, value, mask=mask)
        else:
            stored = to_memory(fn, value)
            name = f"llvm.masked.store.{stored.type.suffix}.p0"
            fn.call(name, VOID, stored, home, constant(I32, 1), mask)

    def _chunk_of(self, slot: Slot) -> list[Slot] | None:
        """The words of a slot's chunk of a record, if several are waiting and the sweep never
        writes the others, which may therefore be written back."""
        (offset, stride, lanes), size = slot.packing, slot.type.bits // 8
        if lanes > 1 or stride % CHUNK or size < 4:
            return None

        def in_chunk(other: Slot) -> bool:
            return other.base == slot.base and other.packing.offset // CHUNK == offset // CHUNK

        stored = {x for place in self._stored if in_chunk(x := self._lanes.arguments.slot(*place))}
        fit = all(x in self._waiting and x.type.bits == slot.type.bits for x in stored)
        if not fit or len(stored) * size < CHUNK // 2 or slot not in stored:
            return None
        by_offset, first = {x.packing.offset: x for x in stored}, offset // CHUNK * CHUNK
        word = slot._replace(type=FLOAT if size == 4 else DOUBLE)
        return [
            by_offset.get(at) or word._replace(packing=slot.packing._replace(offset=at))
            for at in range(first, first + CHUNK, size)
        ]

    def _store_chunk(self, chunk: list[Slot], rows: Positions, mask: LlvmValue) -> None:
        fn, lanes = self._lanes.fn, self._lanes
        values = [
            self._waiting.pop(x) if x in self._waiting else lanes.memory.load(x, rows, mask)
            for x in chunk
        ]
        words = [fn.cast("bitcast", value, values[0].type) for value in values]
        pointers = list(unchecked_stores.addresses(lanes, chunk[0], rows.vector, mask))
        for piece, pointer in zip(shuffles.to_chunks(fn, words), pointers, strict=True):
            fn.store(piece, pointer)
