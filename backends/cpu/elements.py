"""Lowers accesses at a computed index, to a local array or to the slots of a field.

A local array has a vector for each element. So a uniform index costs one vector access, as it does
in a field whose lanes lie side by side. Any other index costs one access for each lane.
"""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from collections.abc import Hashable

from relalg.backends.cpu import shuffles, unchecked_stores
from relalg.backends.cpu.access import CHUNK, Positions, Slot
from relalg.backends.cpu.arithmetic import element, from_memory, in_memory, to_memory
from relalg.backends.cpu.grids.streams import Streams
from relalg.backends.cpu.llvm import I32, I64, PTR, LlvmValue, constant
from relalg.backends.cpu.uniform import UniformCode
from relalg.backends.memory import BLOCK, Packing
from relalg.staging import ir
from relalg.staging.ir.types import Column, Table, stored_as

_IN_RECORDS = (
    "{} is read a lane at a time, since it is stored as records and also written at a computed "
    'index. Change a copy in a local name and assign that, or pin its layout to "blocks"'
)


def written_in_place(program: ir.Program) -> set[Column]:
    """The fields that a row writes as it goes, since it reaches them at a computed index."""
    nodes = list(ir.walk(program.body))
    stores = (n for n in nodes if isinstance(n, ir.StoreField | ir.StoreFieldAt))
    indexed = {n.column for n in nodes if isinstance(n, ir.LoadFieldAt | ir.StoreFieldAt)}
    return {n.column for n in stores if not n.reduction} & indexed


class Elements(UniformCode):
    """The part of the vector lowering that handles computed indices."""

    _program: ir.Program
    _runs: dict[ir.Value, Positions]
    _in_place: set[Column]
    _streams: Streams
    _arrays: dict[Hashable, LlvmValue]  # the addresses of local arrays
    _moved: dict[Hashable, LlvmValue]  # the pointers that the open blocks have computed
    _waiting: dict[Slot, LlvmValue]  # stores into the own row's record, from one base

    @abstractmethod
    def _rows(self, key: ir.Value) -> Positions:
        """The rows that a key has in each lane."""

    def _safe_index(self, index: ir.Value) -> LlvmValue:
        """An index that varies, as 64 bits. It is in range in the lanes that are off, too."""
        fn = self._fn
        return fn.cast(
            "zext", fn.select(self._mask, self._get(index), 0), I64.times(self._lanes.width)
        )

    def _moved_by(
        self, base: LlvmValue, index: ir.Value, count: int, unit: LlvmValue
    ) -> tuple[LlvmValue, int]:
        """Split an index into a pointer, or one for each lane, and a constant number of units.

        Indices that are a constant apart share the pointer, so each access is one instruction.
        """
        fn, form = self._fn, self._indices.form(index)
        if not self._uniformity.is_uniform(index):
            distance = fn.binary("mul", self._safe_index(index), self._lanes.splat(unit))
            return fn.offset(base, distance), 0
        if not self._indices.is_below(index, count):
            return fn.offset(base, fn.binary("mul", self._index(index, count), unit)), 0
        least, key = self._indices.span(form)[0], (base, unit, form.varying)
        if key not in self._moved:
            pointer = base
            for value, size in form.terms.items():
                widen = "sext" if stored_as(value.type).is_signed else "zext"
                steps = fn.binary("mul", fn.cast(widen, self._scalar(value), I64), size)
                pointer = fn.offset(pointer, fn.binary("mul", steps, unit))
            if form.constant != least:
                pointer = fn.offset(pointer, fn.binary("mul", unit, form.constant - least))
            self._moved[key] = pointer
        return self._moved[key], least

    # Local arrays

    def _element(self, node: ir.LoadElement | ir.StoreElement) -> LlvmValue:
        """The address of an element's vector, or a vector of such addresses."""
        fn, array = self._fn, node.array
        kind = in_memory(element(array.type)).times(self._lanes.width)
        if array not in self._arrays:
            self._arrays[array] = fn.variable(kind, array.length)
        size = kind.lanes * kind.bits // 8
        unit = constant(I64, size)
        pointer, more = self._moved_by(self._arrays[array], node.args[0], array.length, unit)
        return fn.offset(pointer, more * size)

    def _in_lanes(
        self, node: ir.LoadElement | ir.StoreElement, at: LlvmValue
    ) -> tuple[Slot, LlvmValue]:
        size = stored_as(node.array.type).dtype.itemsize
        slot = Slot(at, Packing(0, size, 1), element(node.array.type))
        return slot, self._lanes.counting(constant(I32, 0))

    def _load_element(self, node: ir.LoadElement) -> LlvmValue:
        fn, lanes, kind, at = self._fn, self._lanes, element(node.type), self._element(node)
        if at.type.lanes:
            return unchecked_stores.load(lanes, *self._in_lanes(node, at), self._mask)
        return from_memory(fn, fn.load(in_memory(kind).times(lanes.width), at), kind)

    def _store_element(self, node: ir.StoreElement) -> None:
        at, value = self._element(node), self._get(node.args[1])
        if at.type.lanes:
            unchecked_stores.store(self._lanes, *self._in_lanes(node, at), value, mask=self._mask)
        elif self._uniformity.needs_mask(node):
            self._store_masked(value, at)
        else:
            self._fn.store(to_memory(self._fn, value), at)

    def _store_masked(self, value: LlvmValue, at: LlvmValue) -> None:
        fn, stored = self._fn, to_memory(self._fn, value)
        # LLVM would otherwise use AVX's masked store, which takes tens of cycles on AMD's chips.
        old = fn.load(stored.type, at, volatile=self._lanes.width < BLOCK)
        fn.store(fn.select(self._mask, stored, old), at)

    # Fields

    def _slot_at(self, node: ir.LoadFieldAt | ir.StoreFieldAt) -> Slot:
        """The slot that an index chooses. Where that varies, its base has a pointer a lane."""
        fn, arguments, column, slots = self._fn, self._lanes.arguments, node.column, node.slots
        first, gap = arguments.slot(column, slots[0]), arguments.gap(column, slots)
        if gap is None:
            return self._from_table(node, first)
        unit = constant(I64, gap) if isinstance(gap, int) else gap
        base, more = self._moved_by(first.base, node.args[1], len(slots), unit)
        offset, stride, lanes = first.packing
        if isinstance(gap, int):
            return Slot(base, Packing(offset + more * gap // lanes, stride, lanes), first.type)
        return first._replace(base=fn.offset(base, fn.binary("mul", unit, more)))

    def _from_table(self, node: ir.LoadFieldAt | ir.StoreFieldAt, first: Slot) -> Slot:
        fn, table = self._fn, self._lanes.arguments.addresses(node.column, node.slots)
        pointer, more = self._moved_by(table, node.args[1], len(node.slots), constant(I64, 8))
        if pointer.type.lanes:
            entries = Slot(pointer, Packing(0, 8, 1), PTR)
            zeros = constant(I32.times(self._lanes.width), 0)
            base = unchecked_stores.load(self._lanes, entries, zeros, None)
        else:
            base = fn.load(PTR, fn.offset(pointer, 8 * more))
        return Slot(base, first.packing._replace(offset=0), first.type)

    def _slot_of(
        self, node: ir.LoadField | ir.LoadFieldAt | ir.StoreField | ir.StoreFieldAt
    ) -> Slot:
        if isinstance(node, ir.LoadField | ir.StoreField):
            return self._lanes.arguments.slot(node.column, node.slot)
        slot = self._slot_at(node)
        if node.args[0] is self._program.row:
            self._streams.prefetch_plane(node, slot)
        return slot

    def _load_slot(self, node: ir.LoadField | ir.LoadFieldAt) -> LlvmValue:
        """Load a slot at a computed index, or any slot of a field that is written in place."""
        lanes, slot, rows = self._lanes, self._slot_of(node), self._rows(node.args[0])
        if node.column in self._in_place:
            self._store_records()
        if self._uniformity.is_uniform(node):
            return lanes.splat(self._from_one_row(node, slot))
        home = None if slot.base.type.lanes else lanes.memory.side_by_side(slot, rows)
        if slot.base.type.lanes or (home is None and node.column in self._in_place):
            if not slot.base.type.lanes:
                lanes.slow(node, _IN_RECORDS.format(node.column))
            return unchecked_stores.load(lanes, slot, rows.vector, self._mask)
        if node.column in self._prefetcher.columns:
            rows = dataclasses.replace(rows, streams=False)
        value = lanes.memory.load(slot, rows, self._mask)
        if isinstance(node.type, Table):
            self._runs[node] = Positions(
                value, home=None if node.column in self._in_place else home
            )
        return value

    def _store_slot(self, node: ir.StoreField | ir.StoreFieldAt) -> None:
        lanes, slot, rows = self._lanes, self._slot_of(node), self._rows(node.args[0])
        value = self._get(node.args[-1])
        home = None if slot.base.type.lanes else lanes.memory.side_by_side(slot, rows)
        if home is not None and rows.aligned:
            if node.column not in self._prefetcher.columns:
                lanes.memory.prefetch(slot, rows, home)
            self._store_masked(value, home)
            return
        if any(other.base != slot.base for other in self._waiting):
            self._store_records()
        if slot.base.type.lanes or node.args[0] is not self._program.row or slot.type.bits < 32:
            self._store_records()
            unchecked_stores.store(lanes, slot, rows.vector, value, mask=self._mask)
        else:
            self._waiting[slot] = value

    def _store_records(self) -> None:
        """Write the waiting slots. Neighbours that fill a chunk take one store a lane."""
        fn, lanes, waiting, self._waiting = self._fn, self._lanes, self._waiting, {}
        for first in sorted(waiting, key=lambda slot: slot.packing.offset):
            if first not in waiting:
                continue
            rows, (offset, stride, _) = self._get(self._program.row), first.packing
            offsets = range(offset, offset + CHUNK, first.type.bits // 8)
            chunk = [first._replace(packing=Packing(x, stride, 1)) for x in offsets]
            if all(slot in waiting for slot in chunk):
                pointers = list(unchecked_stores.addresses(lanes, first, rows, self._mask))
                pieces = shuffles.to_chunks(fn, [waiting.pop(slot) for slot in chunk])
                for piece, pointer in zip(pieces, pointers, strict=True):
                    fn.store(piece, pointer)
            else:
                unchecked_stores.store(lanes, first, rows, waiting.pop(first), mask=self._mask)

    def _flush(self) -> None:
        """Finish what straight-line code has left waiting, before the mask changes."""
        self._store_records()
        self._services.scatter.flush()

    def _reduce_slot(self, node: ir.StoreFieldAt) -> None:
        """The slots that an index chooses from are neighbours in the accumulator."""
        rows, value = self._rows(node.args[0]), self._get(node.args[2])
        scatter, size = self._services.scatter, stored_as(node.args[2].type).dtype.itemsize
        base, step = scatter.spacing(node)
        base, more = self._moved_by(base, node.args[1], len(node.slots), constant(I64, step * size))
        scatter.add(node, rows, value, self._mask, (base, more * step))
