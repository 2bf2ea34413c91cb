"""Emits scatters: reductions into other rows.

A part adds into an accumulator: a record for each row, with all the slots that the kernel reduces
alike. `scatter_strategy` sees to it that no two threads are at one record. A second step folds the
accumulators into the fields, in a fixed order, and leaves them cleared.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from relalg.backends.cpu import shuffles, unchecked_stores
from relalg.backends.cpu.access import CHUNK, Slot
from relalg.backends.cpu.arithmetic import element, from_memory, in_memory, operate, to_memory
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I32, I64, PTR, LlvmValue, constant
from relalg.backends.memory import BLOCK, Packing
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.ir.operations import identity
from relalg.staging.ir.types import Column, Scalar, Table, stored_as

_TURN = 4  # slots that one turn of a loop folds
_MOST_UNROLLED = 8  # turns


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
    nodes = [n for n in ir.walk(program.body) if isinstance(n, ir.StoreField | ir.StoreFieldAt)]
    for node in sorted(nodes, key=lambda node: isinstance(node, ir.StoreField)):
        if node.reduction:
            key = node.column.table, stored_as(node.args[-1].type), node.reduction
            slots = [node.slot] if isinstance(node, ir.StoreField) else _alike(node)
            groups.setdefault(key, {}).update({(node.column, slot): None for slot in slots})
    return [Accumulator(*key, tuple(slots)) for key, slots in groups.items()]


def _alike(node: ir.StoreFieldAt) -> list[int]:
    """A field that is reduced at a computed index has all its slots of that type, in order."""
    kinds = node.column.slots
    return [slot for slot, kind in enumerate(kinds) if kind is kinds[node.slots[0]]]


def step_of(node: ir.StoreFieldAt) -> int | None:
    """How far apart in a record the slots are that an index chooses from, if they ascend evenly."""
    ranks = {slot: i for i, slot in enumerate(_alike(node))}
    step, *others = {ranks[b] - ranks[a] for a, b in itertools.pairwise(node.slots)} or {0}
    return None if others or step < 0 else step


def _window(lanes: Lanes, table: LlvmValue, number: LlvmValue) -> list[LlvmValue]:
    fn = lanes.fn
    record = fn.offset(table, number, 8 * len(ScatterWindow))
    return [fn.load(I64 if word else PTR, fn.offset(record, 8 * word)) for word in ScatterWindow]


class _Target(NamedTuple):
    sums: Accumulator
    base: LlvmValue  # the window's, moved by any computed index; perhaps a pointer for each lane
    rows: LlvmValue
    mask: LlvmValue


class Scatter:
    """Collects the reductions of straight-line code, to update each row's record once."""

    def __init__(self, lanes: Lanes, every: list[Accumulator]) -> None:
        self._lanes, fn = lanes, lanes.fn
        self._homes = {slot: (sums, i) for sums in every for i, slot in enumerate(sums.slots)}
        self._pending: dict[_Target, dict[int, LlvmValue]] = {}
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
        self._collect(_Target(sums, self._windows[sums][0], rows, mask), i, value)

    def spacing(self, node: ir.StoreFieldAt) -> tuple[LlvmValue, int]:
        """The base for an index to move, and the elements by which one step moves it."""
        step = step_of(node)
        assert step is not None
        return self._windows[self._homes[node.column, node.slots[0]][0]][0], step

    def add_at(self, node: ir.StoreFieldAt, base: LlvmValue, more: int, *args: LlvmValue) -> None:
        """Reduce at a moved base, and `more` elements on. `args` are as for `add`."""
        (sums, i), (rows, value, mask) = self._homes[node.column, node.slots[0]], args
        self._collect(_Target(sums, base, rows, mask), i + more, value)

    def _collect(self, target: _Target, i: int, value: LlvmValue) -> None:
        sums, values = target.sums, self._pending.setdefault(target, {})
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
        for (sums, base, rows, mask), values in self._pending.items():
            unmoved, first, size, idle = self._windows[sums]
            ours = fn.binary("and", mask, fn.compare("ult", fn.binary("sub", rows, first), size))
            record = self._records(base, fn.select(ours, rows, idle), sums.stride)
            for start, count in _pieces(list(values), sums.group, may_pad=base == unmoved):
                neutral = sums.neutral(lanes.width)
                vectors = [values.get(start + i, neutral) for i in range(count)]
                for lane, chunk in enumerate(self._by_lane(vectors)):
                    pointer = fn.offset(record(lane), start * sums.kind.dtype.itemsize)
                    self._reduce(sums, pointer, chunk)
        self._pending.clear()

    def _records(self, base: LlvmValue, rows: LlvmValue, stride: int) -> Callable[[int], LlvmValue]:
        if not base.type.lanes:
            return self._lanes.memory.addresses(base, rows, stride)
        slot = Slot(base, Packing(0, stride, 1), I32)
        return list(unchecked_stores.addresses(self._lanes, slot, rows, None)).__getitem__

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


def _pieces(elements: list[int], group: int, *, may_pad: bool) -> list[tuple[int, int]]:
    """The first and the count of each run of elements that a lane updates at once.

    From a moved base, padding could reach into the next record, which may be another thread's.
    """
    if may_pad:
        return [(start, group) for start in sorted({i // group * group for i in elements})]
    pieces, left = [], set(elements)
    while left:
        start, count = min(left), group
        while not left.issuperset(range(start, start + count)):
            count //= 2
        pieces.append((start, count))
        left.difference_update(range(start, start + count))
    return pieces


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
    fn, size, rows = lanes.fn, sums.kind.dtype.itemsize, lanes.consecutive(position)

    def folded(i: int, moved: LlvmValue, slot: Slot) -> LlvmValue:
        part = Slot(moved, Packing(i * size, sums.stride, 1), element(sums.kind))
        share, old = (lanes.memory.load(x, rows, None) for x in (part, slot))
        new = operate(fn, sums.reduction, sums.kind, old, share)
        if sums.reduction == "add" and sums.kind.is_float:  # an untouched -0.0 keeps its sign
            return fn.select(fn.compare("oeq", share, 0.0), old, new)
        return new

    rest = {}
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
    neutral, first = (
        to_memory(fn, sums.neutral(lanes.width)),
        fn.offset(copy, position, sums.stride),
    )
    if sums.length > _TURN * _MOST_UNROLLED:
        with fn.count(constant(I64, 0), constant(I64, sums.length)) as i:
            fn.store(neutral, fn.offset(first, i, lanes.width * size))
    else:
        for k in range(sums.length):
            fn.store(neutral, fn.offset(first, k * lanes.width * size))
