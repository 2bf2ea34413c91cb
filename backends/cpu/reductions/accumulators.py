"""The records that a part scatters into, and the step that folds them into the fields.

An accumulator has a record for each row, with all the slots that the kernel reduces alike. The
copies are folded in a fixed order, and are left cleared.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from relalg.backends.cpu.access import CHUNK, Slot
from relalg.backends.cpu.arithmetic import element, operate, reduce_at, to_memory
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I1, I8, I32, I64, PTR, LlvmValue, constant
from relalg.backends.memory import Packing
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.ir.operations import identity
from relalg.staging.ir.types import Column, Scalar, Table

DIRTY_ROWS = 64  # the positions that share a dirty flag
DIRTY_READ = 64  # the flags that are read at once, so there are this many to spare
SPARSE = 32  # flags are kept where there are this many records for each deposit
_TURN = 4  # slots that one turn of a loop folds
_MOST_UNROLLED = 8  # turns
NULL = LlvmValue(PTR, "null")


class ScatterWindow(IntEnum):
    """The words that describe the rows which one part, or one copy, has."""

    BASE = 0  # where the record of position 0 would be
    FIRST = 1
    STOP = 2
    IDLE = 3  # the position of a block of spare records, for lanes that have nothing to add
    DIRTY = 4  # where the dirty flag of position 0 is, a byte; or 0 if no flags are kept


@dataclass(frozen=True)
class Accumulator:
    """The slots of one table that a kernel reduces with one type and operator."""

    table: Table
    kind: Scalar
    reduction: ir.Reduction
    slots: tuple[tuple[Column, int], ...]
    deposits: int  # the records that one row updates, a loop's counting once
    in_lines: bool = False  # it has one slot, and its cells keep in step with the kernel's own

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

    @property
    def keeps_flags(self) -> bool:
        """Whether the code can flag the rows that it touches, so that only those are folded."""
        return bool(self.table.axes)

    def neutral(self, lanes: int) -> LlvmValue:
        return constant(element(self.kind).times(lanes), identity(self.reduction, self.kind))

    def reduce(self, lanes: Lanes, pointer: LlvmValue, value: LlvmValue) -> None:
        reduce_at(lanes.fn, self.reduction, self.kind, pointer, value)


class Window(NamedTuple):
    """The records that a part may update, as its code sees them."""

    base: LlvmValue
    bounds: tuple[LlvmValue, LlvmValue]  # the first position, and how many there are
    splats: tuple[LlvmValue, LlvmValue]  # of those
    idle: LlvmValue  # a spare position each, so that idle lanes do not wait for each other
    dirty: LlvmValue

    @classmethod
    def of(cls, lanes: Lanes, sums: Accumulator) -> Window:
        fn, table = lanes.fn, lanes.arguments.buffer(Word.WINDOWS, sums)
        with fn.inserting(lanes.invariants):
            base, first, stop, idle, dirty = _words(lanes, table, lanes.part)
            first, size = (fn.cast("trunc", x, I32) for x in (first, fn.binary("sub", stop, first)))
            splats = lanes.splat(first), lanes.splat(size)
            return cls(base, (first, size), splats, lanes.counting(idle), dirty)

    def has(self, lanes: Lanes, rows: LlvmValue) -> LlvmValue:
        """Whether it covers a position, or each of a vector."""
        fn, (first, size) = lanes.fn, self.splats if rows.type.lanes else self.bounds
        return fn.compare("ult", fn.binary("sub", rows, first), size)


def _words(lanes: Lanes, table: LlvmValue, number: LlvmValue) -> list[LlvmValue]:
    fn, addresses = lanes.fn, (ScatterWindow.BASE, ScatterWindow.DIRTY)
    record = fn.offset(table, number, 8 * len(ScatterWindow))
    return [
        fn.load(PTR if word in addresses else I64, fn.offset(record, 8 * word))
        for word in ScatterWindow
    ]


def merge(lanes: Lanes, sums: Accumulator) -> None:
    """Fold every copy into this part's share of the rows.

    The first window is a head: in place of a base it has the number of copies, and it spans them.
    """
    fn, table = lanes.fn, lanes.arguments.buffer(Word.FOLDS, sums)
    _, lowest, highest, _, _ = _words(lanes, table, constant(I64, 0))
    lowest = fn.binary("and", lowest, -DIRTY_ROWS)  # no two parts share a flag
    length = fn.binary("add", fn.binary("sub", highest, lowest), DIRTY_ROWS - 1)

    def border(part: LlvmValue) -> LlvmValue:
        share = fn.binary("udiv", fn.binary("mul", length, part), lanes.parts)
        return fn.binary("add", lowest, fn.binary("and", share, -DIRTY_ROWS))

    begin, end = border(lanes.part), border(fn.binary("add", lanes.part, 1))
    with fn.count(constant(I64, 1), fn.binary("add", fn.load(I64, table), 1)) as number:
        copy, first, stop, _, dirty = _words(lanes, table, number)
        first, stop = fn.intrinsic("smax", begin, first), fn.intrinsic("smin", end, stop)
        low, high = fn.variable(I64), fn.variable(I64)
        fn.store(first, high)
        fn.fall_into(head := fn.label())
        fn.store(cursor := fn.load(I64, high), low)
        fn.jump_unless(fn.compare("slt", cursor, stop), after := fn.label())
        fn.store(stop, high)
        if sums.keeps_flags:
            with fn.when(fn.compare("ne", dirty, NULL)):
                for value, place in zip(
                    _take_dirty(lanes, dirty, cursor, stop), (low, high), strict=True
                ):
                    fn.store(value, place)
        with fn.count(fn.load(I64, low), fn.load(I64, high), lanes.width) as position:
            _fold(lanes, sums, copy, position)
        fn.jump(head)
        fn.begin(after)


def _take_dirty(
    lanes: Lanes, dirty: LlvmValue, cursor: LlvmValue, stop: LlvmValue
) -> tuple[LlvmValue, LlvmValue]:
    """The next positions whose flag is set, which is cleared. If none is near, an empty range."""
    fn = lanes.fn
    at = fn.binary("udiv", cursor, DIRTY_ROWS)
    flags = fn.compare("ne", fn.load(I8.times(DIRTY_READ), fn.offset(dirty, at)), 0)
    clean = fn.intrinsic("cttz", fn.cast("bitcast", flags, I64), constant(I1, 0))
    at = fn.binary("add", at, clean)
    first = fn.intrinsic("smax", fn.binary("mul", at, DIRTY_ROWS), cursor)
    is_ours = fn.compare("slt", first, stop)
    is_found = fn.binary("and", fn.compare("ult", clean, DIRTY_READ), is_ours)
    with fn.when(is_found):
        fn.store(constant(I8, 0), fn.offset(dirty, at))
    last = fn.intrinsic("smin", fn.binary("mul", fn.binary("add", at, 1), DIRTY_ROWS), stop)
    return first, fn.select(is_found, last, first)


def _fold(lanes: Lanes, sums: Accumulator, copy: LlvmValue, position: LlvmValue) -> None:
    """Fold a vector of records, unless none was touched: a write takes a line from another core."""
    fn, neutral = lanes.fn, to_memory(lanes.fn, sums.neutral(lanes.width))
    first, step = fn.offset(copy, position, sums.stride), lanes.width * sums.kind.dtype.itemsize

    def vectors() -> Iterator[LlvmValue]:
        if sums.length > _TURN * _MOST_UNROLLED:
            with fn.count(constant(I64, 0), constant(I64, sums.length)) as i:
                yield fn.offset(first, i, step)
        else:
            yield from (fn.offset(first, k * step) for k in range(sums.length))

    differs, touched = "une" if sums.kind.is_float else "ne", fn.variable(lanes.bit)
    fn.store(lanes.no_lanes, touched)
    for vector in vectors():
        more = fn.compare(differs, fn.load(neutral.type, vector), neutral)
        fn.store(fn.binary("or", fn.load(lanes.bit, touched), more), touched)
    with fn.when(fn.any(fn.load(lanes.bit, touched))), lanes.memory.scope():
        _combine(lanes, sums, copy, position)
        for vector in vectors():
            fn.store(neutral, vector)


def _combine(lanes: Lanes, sums: Accumulator, copy: LlvmValue, position: LlvmValue) -> None:
    fn, size, rows = lanes.fn, sums.kind.dtype.itemsize, lanes.consecutive(position)

    def folded(i: int, moved: LlvmValue, slot: Slot) -> LlvmValue:
        part = Slot(moved, Packing(i * size, sums.stride, 1), element(sums.kind))
        share, old = (lanes.memory.load(x, rows, None) for x in (part, slot))
        if sums.reduction == "add" and sums.kind.is_float:  # an untouched -0.0 keeps its sign
            return fn.binary("fsub", old, fn.binary("fsub", constant(share.type, 0), share))
        return operate(fn, sums.reduction, sums.kind, old, share)

    rest: dict[int, tuple[Column, int]] = {}
    for column, group in itertools.groupby(enumerate(sums.slots), lambda item: item[1][0]):
        places = list(group)
        turns, gap = len(places) // _TURN, lanes.arguments.gap(column, [x for _, (_, x) in places])
        if turns > _MOST_UNROLLED and gap is not None:
            with fn.count(constant(I64, 0), constant(I64, turns * _TURN), _TURN) as done:
                moved, distance = fn.offset(copy, done, size), fn.binary("mul", done, gap)
                slots = {i: lanes.arguments.slot(*place) for i, place in places[:_TURN]}
                bases = {x.base: fn.offset(x.base, distance) for x in slots.values()}
                slots = {i: x._replace(base=bases[x.base]) for i, x in slots.items()}
                with lanes.memory.scope():
                    values = {slot: folded(i, moved, slot) for i, slot in slots.items()}
                    lanes.memory.store(values, rows, set())
            places = places[turns * _TURN :]
        rest.update(places)
    lanes.store({x: folded(i, copy, lanes.arguments.slot(*x)) for i, x in rest.items()}, rows)
