"""Reads a global at a computed index, and reduces into one there.

Each part reduces into private bins, a lane at a time. A second step combines the parts' bins with
the global, always in the same order.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from relalg.backends.cpu import arithmetic
from relalg.backends.cpu.access import Positions, Slot
from relalg.backends.cpu.arithmetic import element, from_memory, in_memory, operate, to_memory
from relalg.backends.cpu.deferred import DeferredUpdates
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I32, I64, LlvmValue, constant, constants
from relalg.backends.memory import BLOCK, Packing
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.analysis.bins import binned_slots
from relalg.staging.ir.operations import identity
from relalg.staging.ir.types import Register, Scalar

_COPIES = 4


def carried_as(kind: Scalar, reduction: ir.Reduction) -> Scalar:
    """The type of partial results. Float32 is summed in double, to keep long sums accurate."""
    return Scalar.F64 if kind is Scalar.F32 and reduction == "add" else kind


def distance(
    lanes: Lanes, node: ir.LoadGlobal | ir.StoreGlobal, args: list[LlvmValue], unit: int = 1
) -> LlvmValue:
    """How far each lane's slot is from `node.slot`, in steps of `unit` slots."""
    fn, total = lanes.fn, constant(I32.times(lanes.width), 0)
    for i, ((_, stride), index) in enumerate(zip(node.axes, args, strict=False)):
        term = index if stride == unit else fn.binary("mul", index, stride // unit)
        total = fn.binary("add", total, term) if i else term
    return total


def gather(lanes: Lanes, node: ir.LoadGlobal, args: list[LlvmValue], mask: LlvmValue) -> LlvmValue:
    """Load from a global that the program does not write."""
    unit = math.gcd(*(stride for _, stride in node.axes))
    base = lanes.arguments.buffer(Word.REGISTER, node.register)
    slot = Slot(base, Packing(8 * node.slot, 8 * unit, 1), element(node.type))
    return lanes.memory.load(slot, Positions(distance(lanes, node, args, unit)), mask)


@dataclass(frozen=True)
class Bins:
    """A part's partial results for the slots of a global that are reduced with one type and
    operator. Other slots between them have bins too, which are never touched.

    Neighbouring lanes use different copies, so that an update of a popular bin need not wait for
    the last. Each copy ends with a spare bin for each lane that is off.
    """

    register: Register
    stated: Scalar
    reduction: ir.Reduction
    slots: range  # of whole blocks
    offset: int  # in bytes, among the part's partial results

    @property
    def kind(self) -> Scalar:
        return carried_as(self.stated, self.reduction)

    @property
    def pitch(self) -> int:
        """The bytes from one copy to the next."""
        return (len(self.slots) + BLOCK) * self.kind.dtype.itemsize

    @property
    def size(self) -> int:
        return _COPIES * self.pitch

    def _neutral(self, lanes: Lanes) -> LlvmValue:
        return constant(element(self.kind).times(lanes.width), identity(self.reduction, self.kind))

    def clear(self, lanes: Lanes, partials: LlvmValue) -> None:
        fn = lanes.fn
        neutral = to_memory(fn, self._neutral(lanes))
        first, stop = (constant(I64, self.offset + k) for k in (0, self.size))
        with fn.count(first, stop, lanes.width * self.kind.dtype.itemsize) as at:
            fn.store(neutral, fn.offset(partials, at))

    def update(self, lanes: Lanes, pointer: LlvmValue, value: LlvmValue) -> None:
        fn = lanes.fn
        old = from_memory(fn, fn.load(in_memory(value.type), pointer), value.type)
        fn.store(to_memory(fn, operate(fn, self.reduction, self.kind, old, value)), pointer)

    def place(self, lanes: Lanes, partials: LlvmValue, slot: int) -> LlvmValue:
        """The address of a slot's bin in the first copy."""
        within = (slot - self.slots.start) * self.kind.dtype.itemsize
        return lanes.fn.offset(partials, self.offset + within)

    def add(
        self,
        lanes: Lanes,
        deferred: DeferredUpdates,
        partials: LlvmValue,
        node: ir.StoreGlobal,
        args: list[LlvmValue],
        mask: LlvmValue,
    ) -> None:
        fn, size, given = lanes.fn, self.kind.dtype.itemsize, node.args[-1]
        index = fn.binary("add", distance(lanes, node, args), node.slot - self.slots.start)
        spare = constants(I32, range(len(self.slots), len(self.slots) + lanes.width))
        fixed = constant(element(self.kind), given.value) if isinstance(given, ir.Const) else None

        def update(lane: int, at: LlvmValue, value: LlvmValue | None) -> None:
            copy = fn.offset(partials, self.offset + lane % _COPIES * self.pitch)
            value = value or fixed
            assert value is not None
            self.update(lanes, fn.offset(copy, at, size), value)

        values = None if fixed else arithmetic.convert(fn, args[-1], self.stated, self.kind)
        deferred.add(update, fn.select(mask, index, spare), spare, values)

    def merge(self, lanes: Lanes, part_size: int) -> None:
        """Combine all the parts' bins with this part's share of the global.

        All the bins of a global share it out alike, since whole vectors are written back.
        """
        fn, kind, neutral = lanes.fn, self.kind, self._neutral(lanes)
        blocks = constant(I64, -(-len(self.register.slots) // BLOCK))
        begin, end = (
            fn.binary("mul", fn.binary("udiv", fn.binary("mul", blocks, k), lanes.parts), BLOCK)
            for k in (lanes.part, fn.binary("add", lanes.part, 1))
        )
        begin = fn.intrinsic("smax", begin, constant(I64, self.slots.start))
        end = fn.intrinsic("smin", end, constant(I64, self.slots.stop))
        origin = self.place(lanes, lanes.arguments.buffer(Word.PARTIALS), 0)
        running = fn.variable(neutral.type)
        with fn.count(begin, end, lanes.width) as slot:
            fn.store(neutral, running)
            with fn.count(constant(I64, 0), lanes.arguments.size(Word.PARTS)) as part:
                first = fn.offset(fn.offset(origin, part, part_size), slot, kind.dtype.itemsize)
                total = fn.load(neutral.type, running)
                for copy in range(_COPIES):
                    share = fn.load(in_memory(neutral.type), fn.offset(first, copy * self.pitch))
                    share = from_memory(fn, share, neutral.type)
                    total = operate(fn, self.reduction, kind, total, share)
                fn.store(total, running)
            self._fold(lanes, slot, fn.load(neutral.type, running))

    def _fold(self, lanes: Lanes, slot: LlvmValue, total: LlvmValue) -> None:
        """Combine totals with the slots from `slot` on. Untouched ones may be of another type."""
        fn, stated = lanes.fn, element(self.stated).times(lanes.width)
        pointer = fn.offset(lanes.arguments.buffer(Word.REGISTER, self.register), slot, 8)
        words = fn.load(I64.times(lanes.width), pointer)
        bits = stated.of(f"i{self.stated.bits}")
        old = fn.cast("bitcast", fn.cast("trunc", words, bits), in_memory(stated))
        old = arithmetic.convert(fn, from_memory(fn, old, stated), self.stated, self.kind)
        new = operate(fn, self.reduction, self.kind, old, total)
        new = to_memory(fn, arithmetic.convert(fn, new, self.kind, self.stated))
        new = fn.cast("zext", fn.cast("bitcast", new, bits), words.type)
        is_touched = fn.compare("une" if self.kind.is_float else "ne", total, self._neutral(lanes))
        fn.store(fn.select(is_touched, new, words), pointer)


def bins_of(program: ir.Program, offset: int) -> dict[ir.StoreGlobal, Bins]:
    """The bins of each reduction that has any. They start at `offset`."""
    spans, found = binned_slots(program), {}
    for span in dict.fromkeys(spans.values()):
        slots = range(span.slots.start // BLOCK * BLOCK, -(-span.slots.stop // BLOCK) * BLOCK)
        found[span] = Bins(span.register, span.type, span.reduction, slots, offset)
        offset += -(-found[span].size // 64) * 64
    return {node: found[span] for node, span in spans.items()}
