"""Emits scatters: reductions into other rows.

A part adds into an accumulator: a record for each row, with all the slots that the kernel reduces
alike. `scatter_strategy` sees to it that no two threads are at one record. A second step folds the
accumulators into the fields, in a fixed order, and leaves them cleared.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

from relalg.backends.cpu import shuffles
from relalg.backends.cpu.access import CHUNK, Slot
from relalg.backends.cpu.arithmetic import element, from_memory, in_memory, operate, to_memory
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I32, I64, PTR, LlvmValue, constant
from relalg.backends.memory import BLOCK, Packing
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.ir.operations import identity
from relalg.staging.ir.types import Column, Scalar, Table, stored_as


class ScatterWindow(IntEnum):
    """The words that describe the rows which one part, or one copy, has."""

    BASE = 0  # where the record of position 0 would be
    FIRST = 1
    STOP = 2
    IDLE = 3  # the position of a block of spare records, for lanes that have nothing to add


@dataclass(frozen=True)
class Accumulator:
    """The slots of one table that a kernel reduces with one type and operator."""

    table: Table
    kind: Scalar
    reduction: ir.Reduction
    slots: tuple[tuple[Column, int], ...]

    @property
    def group(self) -> int:
        """How many slots one lane updates at a time."""
        most = CHUNK * 8 // self.kind.bits if self.kind.bits >= 32 else 1
        return min(most, 1 << (len(self.slots) - 1).bit_length())

    @property
    def length(self) -> int:
        """The elements in a record, padding included."""
        return -(-len(self.slots) // self.group) * self.group

    @property
    def stride(self) -> int:
        return self.length * self.kind.dtype.itemsize

    def neutral(self, lanes: int) -> LlvmValue:
        return constant(element(self.kind).times(lanes), identity(self.reduction, self.kind))


def accumulators(program: ir.Program) -> list[Accumulator]:
    groups: dict[tuple[Table, Scalar, ir.Reduction], dict[tuple[Column, int], None]] = {}
    for node in ir.walk(program.body):
        if isinstance(node, ir.StoreField) and node.reduction:
            key = node.column.table, stored_as(node.args[1].type), node.reduction
            groups.setdefault(key, {})[node.column, node.slot] = None
    return [Accumulator(*key, tuple(slots)) for key, slots in groups.items()]


def _window(lanes: Lanes, table: LlvmValue, number: LlvmValue) -> list[LlvmValue]:
    fn = lanes.fn
    record = fn.offset(table, number, 8 * len(ScatterWindow))
    return [fn.load(I64 if word else PTR, fn.offset(record, 8 * word)) for word in ScatterWindow]


class Scatter:
    """Collects the reductions of straight-line code, to update each row's record once."""

    def __init__(self, lanes: Lanes, every: list[Accumulator]) -> None:
        self._lanes, fn = lanes, lanes.fn
        self._homes = {slot: (sums, i) for sums in every for i, slot in enumerate(sums.slots)}
        self._pending: dict[tuple[Accumulator, LlvmValue, LlvmValue], dict[int, LlvmValue]] = {}
        self._windows: dict[Accumulator, list[LlvmValue]] = {}
        for sums in every:
            with fn.inserting(lanes.invariants):
                table = lanes.arguments.buffer(Word.WINDOWS, sums)
                base, first, stop, idle = _window(lanes, table, lanes.part)
                bounds = first, fn.binary("sub", stop, first)
                self._windows[sums] = [
                    base,
                    *(lanes.splat(fn.cast("trunc", x, I32)) for x in bounds),
                    lanes.counting(idle),  # one each, so that idle lanes do not wait for each other
                ]

    def add(self, node: ir.StoreField, rows: LlvmValue, value: LlvmValue, mask: LlvmValue) -> None:
        sums, i = self._homes[node.column, node.slot]
        values = self._pending.setdefault((sums, rows, mask), {})
        if i in values:
            value = operate(self._lanes.fn, sums.reduction, sums.kind, values[i], value)
        values[i] = value

    def add_one(self, node: ir.StoreField, row: LlvmValue, value: LlvmValue) -> None:
        """Reduce a vector of one lane into one row, at once."""
        fn, (sums, i) = self._lanes.fn, self._homes[node.column, node.slot]
        base, *bounds = self._windows[sums]
        first, size, idle = (fn.extract(bound, 0) for bound in bounds)
        row = fn.select(fn.compare("ult", fn.binary("sub", row, first), size), row, idle)
        record = fn.offset(base, fn.cast("zext", row, I64), sums.stride)
        self._reduce(sums, fn.offset(record, i * sums.kind.dtype.itemsize), value)

    def _reduce(self, sums: Accumulator, pointer: LlvmValue, chunk: LlvmValue) -> None:
        fn = self._lanes.fn
        old = from_memory(fn, fn.load(in_memory(chunk.type), pointer), chunk.type)
        fn.store(to_memory(fn, operate(fn, sums.reduction, sums.kind, old, chunk)), pointer)

    def flush(self) -> None:
        lanes, fn = self._lanes, self._lanes.fn
        for (sums, rows, mask), values in self._pending.items():
            base, first, size, idle = self._windows[sums]
            ours = fn.binary("and", mask, fn.compare("ult", fn.binary("sub", rows, first), size))
            record = lanes.memory.addresses(base, fn.select(ours, rows, idle), sums.stride)
            for start in sorted({i // sums.group * sums.group for i in values}):
                neutral = sums.neutral(lanes.width)
                vectors = [values.get(start + i, neutral) for i in range(sums.group)]
                for lane, chunk in enumerate(self._by_lane(vectors)):
                    pointer = fn.offset(record(lane), start * sums.kind.dtype.itemsize)
                    self._reduce(sums, pointer, chunk)
        self._pending.clear()

    def _by_lane(self, vectors: list[LlvmValue]) -> Iterable[LlvmValue]:
        fn, kind, count = self._lanes.fn, vectors[0].type, len(vectors)
        if count * kind.bits == 8 * CHUNK:
            return shuffles.to_chunks(fn, vectors)
        if kind.bits == 1:
            return [fn.extract(vectors[0], lane) for lane in range(kind.lanes)]
        # Small pieces go through the stack, from where each is one load.
        place, size = fn.variable(kind, count), kind.bits // 8
        for i, vector in enumerate(shuffles.interleave(fn, vectors)):
            fn.do(
                f"store volatile {vector}, {fn.offset(place, i * size * kind.lanes)}, align {size}"
            )
        piece = kind.times(count if count > 1 else 0)
        spots = (fn.offset(place, lane * count * size) for lane in range(kind.lanes))
        return (fn.let(piece, f"load volatile {piece}, {spot}, align {size}") for spot in spots)


def merge(lanes: Lanes, sums: Accumulator) -> None:
    """Fold every copy into this part's share of the rows.

    The first window is a head: in place of a base it has the number of copies, and it spans them.
    """
    fn, table = lanes.fn, lanes.arguments.buffer(Word.FOLDS, sums)
    _, lowest, highest, _ = _window(lanes, table, constant(I64, 0))
    blocks = fn.binary("udiv", fn.binary("sub", highest, lowest), BLOCK)
    begin, end = (
        fn.binary(
            "add",
            lowest,
            fn.binary("mul", fn.binary("udiv", fn.binary("mul", blocks, part), lanes.parts), BLOCK),
        )
        for part in (lanes.part, fn.binary("add", lanes.part, 1))
    )
    with fn.count(constant(I64, 1), fn.binary("add", fn.load(I64, table), 1)) as number:
        copy, first, stop, _ = _window(lanes, table, number)
        first, stop = fn.intrinsic("smax", begin, first), fn.intrinsic("smin", end, stop)
        with fn.count(first, stop, lanes.width) as position, lanes.memory.scope():
            _fold(lanes, sums, copy, position)


def _fold(lanes: Lanes, sums: Accumulator, copy: LlvmValue, position: LlvmValue) -> None:
    fn, memory, rows, merged = lanes.fn, lanes.memory, lanes.consecutive(position), {}
    for i, place in enumerate(sums.slots):
        packing = Packing(i * sums.kind.dtype.itemsize, sums.stride, 1)
        share = memory.load(Slot(copy, packing, element(sums.kind)), rows, None)
        old = memory.load(lanes.arguments.slot(*place), rows, None)
        merged[place] = operate(fn, sums.reduction, sums.kind, old, share)
        if sums.reduction == "add" and sums.kind.is_float:  # an untouched -0.0 keeps its sign
            merged[place] = fn.select(fn.compare("oeq", share, 0.0), old, merged[place])
    lanes.store(merged, rows)
    neutral = to_memory(fn, sums.neutral(lanes.width))
    first = fn.offset(copy, position, sums.stride)
    for i in range(sums.length):
        fn.store(neutral, fn.offset(first, i * lanes.width * sums.kind.dtype.itemsize))
