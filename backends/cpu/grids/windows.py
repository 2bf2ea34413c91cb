"""Loads cells that lie at regular distances, by plain vector loads and shuffles.

Such a window may run over either end of a line, or of the buffer. The caller drops those lanes.
"""

from __future__ import annotations

from relalg.backends.cpu import shuffles
from relalg.backends.cpu.access import Positions, Slot
from relalg.backends.cpu.grids.streams import FAR_AHEAD
from relalg.backends.cpu.hoisting import Hoister, Level, Number, llvm
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I32, LlvmValue, constant, constants
from relalg.backends.memory import ALIGNMENT, LEAD


def may_overrun(slot: Slot, positions: int) -> bool:
    """Whether a slot can be read so many positions before the first row, and after the last."""
    return slot.packing.lanes == 1 and positions * slot.packing.stride <= LEAD


class Windows:
    """Each load is at `first + along`, and the address of `first` is hoisted out of the loop."""

    def __init__(self, lanes: Lanes, hoister: Hoister) -> None:
        self._lanes, self._fn, self._hoister = lanes, lanes.fn, hoister

    def _from(self, slot: Slot, first: Number) -> Slot:
        if first == 0:
            return slot
        level = Level.LAUNCH if self._lanes.arguments.is_loaded(slot.base) else Level.VECTOR
        stride, base = slot.packing.stride, self._hoister.given(slot.base, level)

        def address(start: LlvmValue, position: LlvmValue) -> LlvmValue:
            # Unless it is opaque, strength reduction computes it again for each loop that uses it.
            return self._fn.let(start.type, f"freeze {self._fn.offset(start, position, stride)}")

        return slot._replace(
            base=self._hoister.emit(("address", stride), address, base, first).value
        )

    def consecutive(self, slot: Slot, first: Number, along: Number) -> LlvmValue:
        memory, slot = self._lanes.memory, self._from(slot, first)
        rows = Positions(constant(I32.times(self._lanes.width), 0), llvm(along))
        return memory.once((slot, along), lambda: memory.load(slot, rows, None))

    def strided(self, slot: Slot, first: Number, along: Number, picks: range) -> LlvmValue:
        """For each lane, the cell that lies so many positions on."""
        width = self._lanes.width
        if picks == range(width):
            return self.consecutive(slot, first, along)
        count = max(picks) // width + 1
        pieces = [self.consecutive(slot, first, along + i * width) for i in range(count)]
        pieces += pieces[-1:] * ((1 << (count - 1).bit_length()) - count)
        whole = shuffles.concatenate(self._fn, pieces)
        return self._fn.shuffle(whole, whole, picks)

    def repeated(
        self, slot: Slot, first: Number, along: Number, phase: Number, times: int
    ) -> LlvmValue:
        """For each lane, the cell that lies `(phase + lane) // times` positions on."""
        fn, lanes = self._fn, range(self._lanes.width)
        cells = self.consecutive(slot, first, along)
        early, late = (
            fn.shuffle(cells, cells, [lane // times + k for lane in lanes]) for k in (0, 1)
        )
        room = constants(I32, [times - lane % times for lane in lanes])
        return fn.select(fn.compare("slt", self._hoister.splat(phase), room), early, late)

    def prefetch(self, slot: Slot, first: Number, along: Number, vectors: int) -> None:
        """Prefetch far ahead in a line, of which each turn reads so many vectors."""
        fn, stride, line = self._fn, slot.packing.stride, self._from(slot, first).base

        def emit() -> None:
            here = fn.offset(line, llvm(along), stride)
            for byte in range(0, vectors * self._lanes.width * stride, ALIGNMENT):
                fn.prefetch(fn.offset(here, FAR_AHEAD + byte), locality=2)

        self._lanes.memory.once(("prefetched", line), emit)

    def single(self, slot: Slot, position: Number) -> LlvmValue:
        """One cell, in every lane."""
        fn, lanes, place = self._fn, self._lanes, self._from(slot, position)
        return lanes.memory.once(
            place,
            lambda: lanes.splat(fn.load(slot.type, fn.offset(place.base, slot.packing.offset))),
        )
