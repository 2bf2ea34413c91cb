"""Global reductions: a partial result in each lane, then in each part, then in the global."""

from __future__ import annotations

from relalg.backends.cpu import arithmetic
from relalg.backends.cpu.arithmetic import element, from_memory, in_memory, operate, to_memory
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I64, LlvmValue, constant
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.ir.operations import identity
from relalg.staging.ir.types import Register, Scalar


def load(lanes: Lanes, pointer: LlvmValue, kind: Scalar) -> LlvmValue:
    """One scalar, in a vector of one lane."""
    stored = lanes.fn.load(in_memory(element(kind)).times(1), pointer)
    return from_memory(lanes.fn, stored, element(kind))


def across(lanes: Lanes, reduction: ir.Reduction, kind: Scalar, vector: LlvmValue) -> LlvmValue:
    """All of a vector's lanes, reduced into a vector of one."""
    while (half := vector.type.lanes // 2) > 0:
        halves = (lanes.fn.shuffle(vector, vector, range(k, k + half)) for k in (0, half))
        vector = operate(lanes.fn, reduction, kind, *halves)
    return vector


def address(lanes: Lanes, register: Register, slot: int) -> LlvmValue:
    return lanes.fn.offset(lanes.arguments.buffer(Word.REGISTER, register), 8 * slot)


class GlobalReductions:
    def __init__(self, program: ir.Program) -> None:
        self._reductions = {
            (node.register, node.slot): node.reduction
            for node in ir.walk(program.body)
            if isinstance(node, ir.StoreGlobal) and node.reduction
        }
        self._running: dict[tuple[Register, int], LlvmValue] = {}
        self.size = 8 * len(self._reductions)  # bytes for each part

    def _kind(self, register: Register, slot: int) -> Scalar:
        """The type of the partial results.

        Float32 is summed in double, to keep long sums accurate.
        """
        kind = register.slots[slot]
        return (
            Scalar.F64 if kind is Scalar.F32 and self._reductions[register, slot] == "add" else kind
        )

    def _widened(self, lanes: Lanes, value: LlvmValue, register: Register, slot: int) -> LlvmValue:
        return arithmetic.convert(lanes.fn, value, register.slots[slot], self._kind(register, slot))

    def add(self, lanes: Lanes, node: ir.StoreGlobal, value: LlvmValue, mask: LlvmValue) -> None:
        fn, place = lanes.fn, (node.register, node.slot)
        kind, reduction = self._kind(*place), self._reductions[place]
        value = self._widened(lanes, value, *place)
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
        for i, (place, reduction) in enumerate(self._reductions.items()):
            kind = self._kind(*place)
            total = fn.load(element(kind).times(lanes.width), self._running[place])
            total = across(lanes, reduction, kind, total)
            fn.store(to_memory(fn, total), self._partial(lanes, lanes.part, i))

    def merge(self, lanes: Lanes) -> None:
        """Reduce the parts' partial results into the globals, always in the same order."""
        fn = lanes.fn
        for i, ((register, slot), reduction) in enumerate(self._reductions.items()):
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
