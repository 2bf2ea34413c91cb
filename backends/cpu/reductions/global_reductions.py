"""Global reductions: a partial result in each lane, then in each part, then in the global."""

from __future__ import annotations

from relalg.backends.cpu import arithmetic
from relalg.backends.cpu.arithmetic import element, operate, to_memory
from relalg.backends.cpu.global_arrays import address, load
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I64, LlvmValue, constant
from relalg.backends.cpu.reductions.bins import PartBins, across, carried_as
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.ir.operations import identity
from relalg.staging.ir.types import Register, Scalar


class GlobalReductions:
    """A part's partial results are a word for each fixed slot, and then the bins.

    The fixed slots of a global that has bins end up in those.
    """

    def __init__(self, program: ir.Program) -> None:
        stores = [n for n in ir.walk(program.body) if isinstance(n, ir.StoreGlobal)]
        self._reductions = {
            (node.register, node.slot): node.reduction
            for node in stores
            if node.reduction and not node.axes
        }
        self._running: dict[tuple[Register, int], LlvmValue] = {}
        self.size = 8 * len(self._reductions)  # bytes for each part
        self.bins = PartBins(program, -(-self.size // 64) * 64)
        self._binned = {(n.register, n.slot): x for n, x in self.bins.of.items() if not n.axes}
        if self.bins.every:  # parts are kept apart by more than a processor fetches at once
            self.size = self.bins.end + 128

    def _kind(self, register: Register, slot: int) -> Scalar:
        return carried_as(register.slots[slot], self._reductions[register, slot])

    def _widened(self, lanes: Lanes, value: LlvmValue, register: Register, slot: int) -> LlvmValue:
        return arithmetic.convert(lanes.fn, value, register.slots[slot], self._kind(register, slot))

    def start(self, lanes: Lanes) -> None:
        if self.bins.every:
            self.bins.start(lanes, self._partial(lanes, lanes.part, 0))

    def add(
        self, lanes: Lanes, node: ir.StoreGlobal, args: list[LlvmValue], mask: LlvmValue
    ) -> None:
        if node.axes:
            self.bins.add(node, args, mask)
            return
        fn, place = lanes.fn, (node.register, node.slot)
        kind, reduction = self._kind(*place), self._reductions[place]
        value = self._widened(lanes, args[0], *place)
        if place not in self._running:
            self._running[place] = lanes.variable(constant(value.type, identity(reduction, kind)))
        old = fn.load(value.type, self._running[place])
        fn.store(
            fn.select(mask, operate(fn, reduction, kind, old, value), old), self._running[place]
        )

    def _partial(self, lanes: Lanes, part: LlvmValue, i: int) -> LlvmValue:
        return lanes.fn.offset(
            lanes.fn.offset(lanes.arguments.buffer(Word.PARTIALS), part, self.size), 8 * i
        )

    def finish(self, lanes: Lanes) -> None:
        fn = lanes.fn
        if self.bins.every:
            self.bins.finish()
        for i, (place, reduction) in enumerate(self._reductions.items()):
            kind = self._kind(*place)
            total = fn.load(element(kind).times(lanes.width), self._running[place])
            if bins := self._binned.get(place):
                self.bins.add_total(bins, place[1], total)
            else:
                total = across(lanes, reduction, kind, total)
                fn.store(to_memory(fn, total), self._partial(lanes, lanes.part, i))

    def merge(self, lanes: Lanes) -> None:
        """Reduce the parts' partial results into the globals, always in the same order."""
        for bins in self.bins.every:
            bins.merge(lanes, self.size)
        with lanes.fn.when(lanes.fn.compare("eq", lanes.part, 0)):
            self._merge_fixed(lanes)

    def _merge_fixed(self, lanes: Lanes) -> None:
        fn = lanes.fn
        for i, ((register, slot), reduction) in enumerate(self._reductions.items()):
            if (register, slot) in self._binned:
                continue
            kind, stated = self._kind(register, slot), register.slots[slot]
            pointer = address(lanes, register, slot)
            earlier = self._widened(lanes, load(lanes, pointer, stated), register, slot)
            running = fn.variable(earlier.type)
            fn.store(earlier, running)
            with fn.count(constant(I64, 0), lanes.arguments.size(Word.PARTS)) as part:
                partial = load(lanes, self._partial(lanes, part, i), kind)
                fn.store(
                    operate(fn, reduction, kind, fn.load(earlier.type, running), partial), running
                )
            total = arithmetic.convert(fn, fn.load(earlier.type, running), kind, stated)
            fn.store(to_memory(fn, total), pointer)
