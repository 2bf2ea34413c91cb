"""Emits stores, counters and appends at other rows, with no race check: for sorts and searches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from relalg.backends.cpu.access import Slot
from relalg.backends.cpu.arithmetic import from_memory, in_memory, to_memory
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I8, I32, I64, LlvmValue, constant
from relalg.backends.memory import BLOCK
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.ir.types import NO_ROW, Column

_CHUNK = ir.LEAST_ROOM


def _each(lanes: Lanes, vector: LlvmValue) -> Iterator[LlvmValue]:
    """A vector's elements. Going through the stack is cheaper than extracting them."""
    fn, kind = lanes.fn, vector.type.times(0)
    place, size = fn.variable(vector.type), kind.bits // 8
    fn.do(f"store volatile {vector}, {place}, align 64")
    for lane in range(lanes.width):
        yield fn.let(kind, f"load volatile {kind}, {fn.offset(place, lane * size)}, align {size}")


def addresses(
    lanes: Lanes, slot: Slot, rows: LlvmValue, mask: LlvmValue | None
) -> Iterator[LlvmValue]:
    """The address of each lane's element. Masked-off lanes point to a dummy chunk."""
    fn, (offset, stride, width) = lanes.fn, slot.packing
    wide = fn.cast("zext", rows, I64.times(lanes.width))
    distance = fn.binary("mul", fn.binary("and", wide, -BLOCK) if width > 1 else wide, stride)
    if width > 1:
        lane = fn.binary("mul", fn.binary("and", wide, BLOCK - 1), in_memory(slot.type).bits // 8)
        distance = fn.binary("add", distance, lane)
    pointers = fn.offset(fn.offset(slot.base, offset * width), distance)
    if mask is not None:
        pointers = fn.select(mask, pointers, lanes.splat(fn.variable(I64, 2)))
    return _each(lanes, pointers)


def load(lanes: Lanes, slot: Slot, rows: LlvmValue, mask: LlvmValue | None) -> LlvmValue:
    """Load a lane at a time. The slot's base may have a pointer for each."""
    fn, kind = lanes.fn, in_memory(slot.type)
    found = LlvmValue(kind.times(lanes.width), "zeroinitializer")
    for lane, pointer in enumerate(addresses(lanes, slot, rows, mask)):
        found = fn.insert(found, fn.load(kind, pointer), lane)
    return from_memory(fn, found, slot.type)


def store(lanes: Lanes, slot: Slot, *args: LlvmValue, mask: LlvmValue) -> None:
    rows, values = args
    stored = to_memory(lanes.fn, values)
    # A load from the stack would wait for the address of every store before it, so all come first.
    for lane, pointer in enumerate(list(addresses(lanes, slot, rows, mask))):
        lanes.fn.store(lanes.fn.extract(stored, lane), pointer)


def claim(lanes: Lanes, slot: Slot, rows: LlvmValue, mask: LlvmValue) -> LlvmValue:
    """Fetch and increment a counter for each lane in turn. Only one thread runs such a program."""
    fn, found = lanes.fn, constant(I32.times(lanes.width), 0)
    for lane, pointer in enumerate(addresses(lanes, slot, rows, mask)):
        old = fn.load(I32, pointer)
        fn.store(fn.binary("add", old, 1), pointer)
        found = fn.insert(found, old, lane)
    return found


def compressor(lanes: Lanes, mask: LlvmValue, bits: LlvmValue) -> Callable[[LlvmValue], LlvmValue]:
    """A function that moves the lanes that are on to the front of a vector of 32-bit integers."""
    fn, width, kind = lanes.fn, lanes.width, I32.times(lanes.width)
    if width == BLOCK:  # processors this wide have an instruction for it
        name = f"llvm.experimental.vector.compress.{kind.suffix}"
        return lambda vector: fn.call(name, kind, vector, mask, constant(kind, 0))
    orders = (sorted(range(width), key=lambda i: not on >> i & 1) for on in range(1 << width))
    table = fn.module.table(I8, [lane for order in orders for lane in order])
    picks = fn.cast("zext", fn.load(I8.times(width), fn.offset(table, bits, width)), kind)

    def compress(vector: LlvmValue) -> LlvmValue:  # LLVM makes one permutation of this
        packed = constant(kind, 0)
        for lane in range(width):
            packed = fn.insert(packed, fn.extract(vector, fn.extract(picks, lane)), lane)
        return packed

    return compress


class Logs:
    """The append-only arrays that one program's `Append` nodes write to."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes, self._start = lanes, lanes.fn.spot()
        self._logs: dict[Column, _Log] = {}

    def append(self, node: ir.Append, args: Sequence[LlvmValue], mask: LlvmValue) -> None:
        if node.column not in self._logs:
            with self._lanes.fn.inserting(self._start):
                self._logs[node.column] = _Log(self._lanes, node, args[:2])
        self._logs[node.column].append(args[2:], mask)

    def finish(self) -> None:
        for log in self._logs.values():
            log.pad()


class _Log:
    """One append-only array.

    Each part reserves a chunk at a time, and fills its unused end with `NO_ROW`.
    """

    def __init__(self, lanes: Lanes, node: ir.Append, bounds: Sequence[LlvmValue]) -> None:
        self._lanes, self._fn, self._node, fn = lanes, lanes.fn, node, lanes.fn
        self._room, self._limit = (fn.cast("zext", fn.extract(x, 0), I64) for x in bounds)
        # `_last` is the highest cursor at which a whole vector still fits.
        self._cursor, self._last = fn.variable(I64), fn.variable(I64)
        self._take()

    def append(self, item: Sequence[LlvmValue], mask: LlvmValue) -> None:
        fn, bits = self._fn, self._lanes.bits(mask)
        at, compress = fn.load(I64, self._cursor), compressor(self._lanes, mask, bits)
        for slot, vector in enumerate(item):
            fn.store(compress(vector), fn.offset(self._plane(slot), at, 4))
        fn.store(at := fn.binary("add", at, fn.intrinsic("ctpop", bits)), self._cursor)
        with fn.when(fn.compare("sgt", at, fn.load(I64, self._last)), rarely=True):
            self.pad()
            self._take()

    def _plane(self, slot: int) -> LlvmValue:
        return self._lanes.arguments.slot(self._node.column, slot).base

    def _take(self) -> None:
        fn, counter = self._fn, self._lanes.arguments.buffer(Word.REGISTER, self._node.counter)
        start = fn.cast(
            "zext", fn.let(I32, f"atomicrmw add {counter}, i32 {_CHUNK} monotonic"), I64
        )
        with fn.when(fn.compare("sgt", start, self._limit), rarely=True):
            fn.do("ret i32 0")
            fn.begin(fn.label())
        # On overflow the output is discarded, so writing over the first chunk is harmless.
        start = fn.select(fn.compare("sle", fn.binary("add", start, _CHUNK), self._room), start, 0)
        fn.store(start, self._cursor)
        fn.store(fn.binary("add", start, _CHUNK - self._lanes.width), self._last)

    def pad(self) -> None:
        fn = self._fn
        end = fn.binary("add", fn.load(I64, self._last), self._lanes.width)
        with fn.count(fn.load(I64, self._cursor), end) as at:
            fn.store(constant(I32, NO_ROW), fn.offset(self._plane(0), at, 4))
