"""Reads a compiled kernel's one argument: an array of 64-bit words, its parameters first.

For a buffer, the word is the address of its cell.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence

from relalg.backends.cpu.access import Slot
from relalg.backends.cpu.arithmetic import element
from relalg.backends.cpu.llvm import I32, I64, PTR, Function, LlvmValue, Type, constant
from relalg.backends.layout import Layout
from relalg.backends.memory import PLANAR, Packing
from relalg.backends.needs import Need, Word
from relalg.staging.ir.types import Column, stored_as

__all__ = ["Arguments", "Need", "Word"]


class Arguments:
    """Reads words at the start of one function. The functions of a module share `needs`."""

    def __init__(self, fn: Function, layout: Layout, needs: dict[Need, int]) -> None:
        self._fn, self._needs = fn, needs
        self._loaded: dict[Need, LlvmValue] = {}
        self._slots = dict(layout.slots)
        self._owners: dict[int, tuple[Column, int]] = {}
        for column, slots in layout.slots:
            for i, (buffer, _, _) in enumerate(slots):
                self._owners.setdefault(buffer, (column, i))

    def word(self, kind: Type, *need: Hashable) -> LlvmValue:
        if need not in self._loaded:
            fn, index = self._fn, self._needs.setdefault(need, len(self._needs))
            with fn.at_entry():
                value = fn.load(kind, fn.offset(fn.parameters[0], 8 * index))
                self._loaded[need] = fn.load(PTR, value) if kind == PTR else value
        return self._loaded[need]

    def is_loaded(self, value: LlvmValue) -> bool:
        """Whether a value is one of those that the function starts with."""
        return value in self._loaded.values()

    def buffer(self, *need: Hashable) -> LlvmValue:
        return self.word(PTR, *need)

    def size(self, *need: Hashable) -> LlvmValue:
        return self.word(I64, *need)

    def array(self, *need: Hashable) -> Slot:
        """A plain array of 32-bit integers."""
        return Slot(self.buffer(*need), Packing(0, 4, 1), I32)

    def slot(self, column: Column, slot: int) -> Slot:
        buffer, packing, _ = self._slots[column][slot]
        base = self.buffer(Word.COLUMN, *self._owners[buffer])
        if packing.lanes == PLANAR:
            base = self._plane(base, column, packing.offset)
            packing = Packing(0, stored_as(column.slots[slot]).dtype.itemsize, 1)
        return Slot(base, packing, element(column.slots[slot]))

    def renew(self, column: Column) -> None:
        """Give a field's buffers new names, so that nothing that was loaded from them is reused."""
        for buffer in dict.fromkeys(buffer for buffer, _, _ in self._slots[column]):
            base = self.buffer(*(need := (Word.COLUMN, *self._owners[buffer])))
            with self._fn.at_entry():
                self._loaded[need] = self._fn.offset(base, constant(I64, 0))

    def _plane(self, base: LlvmValue, column: Column, offset: int) -> LlvmValue:
        if (base, offset) not in self._loaded:
            fn, length = self._fn, self.size(Word.PLANE, column.table)
            with fn.at_entry():
                self._loaded[base, offset] = fn.offset(base, fn.binary("mul", length, offset))
        return self._loaded[base, offset]

    def gap(self, column: Column, slots: Sequence[int]) -> int | LlvmValue | None:
        """The bytes from each of some slots to the next, if they ascend evenly in one buffer."""
        places = [self._slots[column][slot] for slot in slots]
        steps = {(b[0] - a[0], b[1].offset - a[1].offset) for a, b in itertools.pairwise(places)}
        (buffers, step), *others = steps or {(0, 0)}
        if buffers or others or step < 0:
            return None
        if places[0][1].lanes != PLANAR:
            return step * places[0][1].lanes
        if (column.table, step) not in self._loaded:
            length = self.size(Word.PLANE, column.table)
            with self._fn.at_entry():
                self._loaded[column.table, step] = self._fn.binary("mul", length, step)
        return self._loaded[column.table, step]

    def addresses(self, column: Column, slots: Sequence[int]) -> LlvmValue:
        """A table of where each of some slots starts, which is filled as the function does."""
        if (column, slots) not in self._loaded:
            fn = self._fn
            table = self._loaded[column, slots] = fn.variable(PTR, len(slots))
            for i, number in enumerate(slots):
                base, (offset, _, lanes), _ = self.slot(column, number)
                with fn.at_entry():
                    fn.store(fn.offset(base, offset * lanes), fn.offset(table, i, 8))
        return self._loaded[column, slots]

    def filled(self, slots: list[tuple[Column, int]]) -> set[LlvmValue]:
        """The buffers that hold no slots but these."""
        entries = [self._slots[column][slot] for column, slot in slots]
        counts = Counter(buffer for buffer, _, _ in entries)
        return {
            self.slot(*place).base
            for place, (buffer, _, count) in zip(slots, entries, strict=True)
            if count == counts[buffer]
        }
