"""Reductions into a global at a computed index.

Each part reduces into private bins, a lane at a time. A second step combines the parts' bins with
the global, always in the same order.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from relalg.backends.cpu import arithmetic, shuffles
from relalg.backends.cpu.arithmetic import element, from_memory, in_memory, operate, to_memory
from relalg.backends.cpu.global_arrays import distance
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I32, I64, Function, LlvmValue, constant, constants
from relalg.backends.cpu.reductions.deferred import DeferredUpdates
from relalg.backends.memory import BLOCK
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.analysis.bins import BinnedSlots, binned_slots
from relalg.staging.ir.operations import identity
from relalg.staging.ir.types import Register, Scalar

_COPIES = 4
_WIDEST = 32  # bytes, of adjacent bins that a lane updates at once
_MOST_BY_LANE = 512  # slots that may have a bin for each lane


def carried_as(kind: Scalar, reduction: ir.Reduction) -> Scalar:
    """The type of partial results. Float32 is summed in double, to keep long sums accurate."""
    return Scalar.F64 if kind is Scalar.F32 and reduction == "add" else kind


def across(lanes: Lanes, reduction: ir.Reduction, kind: Scalar, vector: LlvmValue) -> LlvmValue:
    """All of a vector's lanes, reduced into a vector of one."""
    while (half := vector.type.lanes // 2) > 0:
        halves = (lanes.fn.shuffle(vector, vector, range(k, k + half)) for k in (0, half))
        vector = operate(lanes.fn, reduction, kind, *halves)
    return vector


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
    def is_ranked(self) -> bool:
        """Whether floats are held as integers in the same order, whose extremes cost far less."""
        return self.stated.is_float and self.reduction in ("minimum", "maximum")

    @property
    def kind(self) -> Scalar:
        if self.is_ranked:
            return Scalar.I32 if self.stated.bits == 32 else Scalar.I64
        return carried_as(self.stated, self.reduction)

    def _flipped(self, fn: Function, bits: LlvmValue) -> LlvmValue:
        """From a float's bits to its rank, or back."""
        sign = fn.binary("ashr", bits, self.kind.bits - 1)
        return fn.binary("xor", bits, fn.binary("lshr", sign, 1))

    def held(self, fn: Function, value: LlvmValue) -> LlvmValue:
        """A vector of the stated type, as bins hold it."""
        if not self.is_ranked:
            return arithmetic.convert(fn, value, self.stated, self.kind)
        bits = fn.cast("bitcast", value, element(self.kind).times(value.type.lanes))
        nan = self.kind.highest if self.reduction == "maximum" else self.kind.lowest
        return fn.select(fn.compare("ord", value, value), self._flipped(fn, bits), nan)

    @property
    def pitch(self) -> int:
        """The bytes from one copy to the next: odd cache lines, so that copies do not alias."""
        return (len(self.slots) + BLOCK) * self.kind.dtype.itemsize | 64

    @property
    def size(self) -> int:
        return _COPIES * self.pitch

    def neutral(self, lanes: Lanes) -> LlvmValue:
        return constant(element(self.kind).times(lanes.width), identity(self.reduction, self.kind))

    def clear(self, lanes: Lanes, partials: LlvmValue) -> None:
        fn = lanes.fn
        neutral = to_memory(fn, self.neutral(lanes))
        first, stop = (constant(I64, self.offset + k) for k in (0, self.size))
        with fn.count(first, stop, lanes.width * self.kind.dtype.itemsize) as at:
            fn.store(neutral, fn.offset(partials, at))

    def update(self, lanes: Lanes, pointer: LlvmValue, value: LlvmValue) -> None:
        arithmetic.reduce_at(lanes.fn, self.reduction, self.kind, pointer, value)

    def merge(self, lanes: Lanes, part_size: int) -> None:
        """Combine all the parts' bins with this part's share of the global.

        All the bins of a global share it out alike, since whole vectors are written back.
        """
        fn, kind, neutral = lanes.fn, self.kind, self.neutral(lanes)
        blocks = constant(I64, -(-len(self.register.slots) // BLOCK))
        begin, end = (
            fn.binary("mul", fn.binary("udiv", fn.binary("mul", blocks, k), lanes.parts), BLOCK)
            for k in (lanes.part, fn.binary("add", lanes.part, 1))
        )
        begin = fn.intrinsic("smax", begin, constant(I64, self.slots.start))
        end = fn.intrinsic("smin", end, constant(I64, self.slots.stop))
        before = self.slots.start * kind.dtype.itemsize
        origin = fn.offset(lanes.arguments.buffer(Word.PARTIALS), self.offset - before)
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
        old = self.held(fn, from_memory(fn, old, stated))
        new = operate(fn, self.reduction, self.kind, old, total)
        if self.is_ranked:
            new = self._flipped(fn, new)
        else:
            new = to_memory(fn, arithmetic.convert(fn, new, self.kind, self.stated))
        new = fn.cast("zext", fn.cast("bitcast", new, bits), words.type)
        is_touched = fn.compare("une" if self.kind.is_float else "ne", total, self.neutral(lanes))
        fn.store(fn.select(is_touched, new, words), pointer)


class PartBins:
    """Emits a part's updates of all its bins, which start `offset` bytes into its results."""

    def __init__(self, program: ir.Program, offset: int) -> None:
        spans, found = binned_slots(program), dict[BinnedSlots, Bins]()
        for span in dict.fromkeys(spans.values()):
            slots = range(span.slots.start // BLOCK * BLOCK, -(-span.slots.stop // BLOCK) * BLOCK)
            found[span] = Bins(span.register, span.type, span.reduction, slots, offset)
            offset += -(-found[span].size // 64) * 64
        self.every, self.end = list(found.values()), offset
        self.of = {node: found[span] for node, span in spans.items()}
        self._runs = {node: run for run in self._adjacent(program) for node in run}
        self._given: dict[ir.StoreGlobal, LlvmValue] = {}
        self._by_lane: dict[Bins, LlvmValue] = {}

    def _adjacent(self, program: ir.Program) -> Iterator[list[ir.StoreGlobal]]:
        """Runs of reductions into consecutive slots, with the same indices and the same lanes."""
        for block in (program.body, *(x for node in ir.walk(program.body) for x in node.blocks)):
            runs: list[list[ir.StoreGlobal]] = [[]]
            for node in block:
                if node.blocks or isinstance(node, ir.Leave):
                    runs.append([])
                elif isinstance(node, ir.StoreGlobal) and node.axes and node in self.of:
                    if not runs[-1] or not self._follows(runs[-1][-1], node):
                        runs.append([])
                    runs[-1].append(node)
            for run in runs:
                while run:
                    most = _WIDEST * 8 // bits if (bits := self.of[run[0]].kind.bits) >= 32 else 1
                    count = min(most, 1 << len(run).bit_length() - 1)
                    yield run[:count]
                    del run[:count]

    def _follows(self, a: ir.StoreGlobal, b: ir.StoreGlobal) -> bool:
        is_alike = (self.of[a], a.axes, a.args[:-1]) == (self.of[b], b.axes, b.args[:-1])
        return is_alike and b.slot == a.slot + 1

    def start(self, lanes: Lanes, partials: LlvmValue) -> None:
        self._lanes, self._partials, self._deferred = lanes, partials, DeferredUpdates(lanes)
        for bins in self.every:
            bins.clear(lanes, partials)
        self._before = lanes.fn.spot()

    def add(self, node: ir.StoreGlobal, args: list[LlvmValue], mask: LlvmValue) -> None:
        lanes, fn, bins, run = self._lanes, self._lanes.fn, self.of[node], self._runs[node]
        self._given[node] = args[-1]
        if node is not run[-1]:
            return
        index = fn.binary("add", distance(lanes, node, args), run[0].slot - bins.slots.start)
        spare = constants(I32, [len(bins.slots) + k * len(run) % BLOCK for k in range(lanes.width)])
        given, fixed, values = node.args[-1], None, None
        if isinstance(given, ir.Const) and len(run) == 1 and not bins.is_ranked:
            fixed = constant(element(bins.kind), given.value)
        else:
            vectors = [bins.held(fn, self._given[each]) for each in run]
            values = shuffles.concatenate(fn, shuffles.interleave(fn, vectors))

        def update(lane: int, at: LlvmValue, value: LlvmValue | None) -> None:
            copy = fn.offset(self._partials, bins.offset + lane % _COPIES * bins.pitch)
            value = value or fixed
            assert value is not None
            bins.update(lanes, fn.offset(copy, at, bins.kind.dtype.itemsize), value)

        self._deferred.add(update, fn.select(mask, index, spare), spare, values)

    def add_to_one(
        self, node: ir.StoreGlobal, indices: list[LlvmValue], value: LlvmValue, mask: LlvmValue
    ) -> None:
        """Reduce at scalar indices, as a loop over the slots does."""
        lanes, fn, bins = self._lanes, self._lanes.fn, self.of[node]
        at = constant(I64, node.slot - bins.slots.start)
        for (_, stride), index in zip(node.axes, indices, strict=True):
            at = fn.binary("add", at, fn.binary("mul", index, stride))
        value = fn.select(mask, bins.held(fn, value), bins.neutral(lanes))
        if len(bins.slots) > _MOST_BY_LANE:
            self._add_across(bins, at, value)
            return
        if bins not in self._by_lane:
            self._by_lane[bins] = fn.variable(in_memory(value.type), len(bins.slots))
            with fn.inserting(self._before), self._slots(bins) as slot:
                fn.store(to_memory(fn, bins.neutral(lanes)), self._lanes_of(bins, slot))
        bins.update(lanes, self._lanes_of(bins, at), value)

    def _slots(self, bins: Bins) -> AbstractContextManager[LlvmValue]:
        return self._lanes.fn.count(constant(I64, 0), constant(I64, len(bins.slots)))

    def _lanes_of(self, bins: Bins, at: LlvmValue) -> LlvmValue:
        size = self._lanes.width * bins.kind.dtype.itemsize
        return self._lanes.fn.offset(self._by_lane[bins], at, size)

    def _add_across(self, bins: Bins, at: LlvmValue, vector: LlvmValue) -> None:
        lanes, fn = self._lanes, self._lanes.fn
        pointer = fn.offset(fn.offset(self._partials, bins.offset), at, bins.kind.dtype.itemsize)
        bins.update(lanes, pointer, across(lanes, bins.reduction, bins.kind, vector))

    def add_total(self, bins: Bins, slot: int, total: LlvmValue) -> None:
        """Add the lanes' partial results for a fixed slot."""
        total = bins.held(self._lanes.fn, total) if bins.is_ranked else total
        self._add_across(bins, constant(I64, slot - bins.slots.start), total)

    def finish(self) -> None:
        lanes, fn = self._lanes, self._lanes.fn
        self._deferred.finish()
        for bins in self._by_lane:
            kind = bins.neutral(lanes).type
            with self._slots(bins) as at:
                vector = fn.load(in_memory(kind), self._lanes_of(bins, at))
                self._add_across(bins, at, from_memory(fn, vector, kind))
