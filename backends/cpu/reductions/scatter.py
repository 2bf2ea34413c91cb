"""Emits scatters: reductions into other rows.

A part adds into an accumulator, which a second step folds into the fields. `scatter_strategy` sees
to it that no two threads are at one record.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from relalg.backends.cpu import shuffles, unchecked_stores
from relalg.backends.cpu.access import CHUNK, Positions, Slot
from relalg.backends.cpu.arithmetic import operate
from relalg.backends.cpu.footprints import Offsets, follows_line, neighbourhood
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I8, I32, I64, LlvmValue, constant
from relalg.backends.cpu.reductions.accumulators import DIRTY_ROWS, NULL, Accumulator, Window
from relalg.backends.cpu.reductions.bins import across
from relalg.backends.cpu.reductions.deferred import DeferredUpdates
from relalg.backends.cpu.reductions.scatter_lines import Shift, update_line
from relalg.backends.cpu.reductions.scatter_patches import Deposit, Patch
from relalg.backends.memory import Packing
from relalg.staging import ir
from relalg.staging.ir.types import Column, Scalar, Table, stored_as

_SMALLEST_PATCH = 4  # cells
_MOST_IN_LINES = 32  # slots, each with an accumulator of its own
_LIGHT = 32  # bytes for each row: so few gain nothing from a patch
_MOST_DEFERRED = 32  # records for each row: more keep the processor busy as it is


def accumulators(program: ir.Program) -> list[Accumulator]:
    groups: dict[tuple[Table, Scalar, ir.Reduction], dict[tuple[Column, int], None]] = {}
    nodes = [n for n in ir.walk(program.body) if isinstance(n, ir.StoreField | ir.StoreFieldAt)]
    for node in sorted(nodes, key=lambda node: isinstance(node, ir.StoreField)):
        if node.reduction:
            key = node.column.table, stored_as(node.args[-1].type), node.reduction
            slots = [node.slot] if isinstance(node, ir.StoreField) else _alike(node)
            groups.setdefault(key, {}).update({(node.column, slot): None for slot in slots})
    deposits = Counter(key.type for key in {node.args[0] for node in nodes if node.reduction})
    irregular = {
        node.column
        for node in nodes
        if isinstance(node, ir.StoreFieldAt) or not follows_line(node.args[0], program.row)
    }
    found: list[Accumulator] = []
    for key, places in groups.items():
        in_lines = len(places) <= _MOST_IN_LINES and irregular.isdisjoint(x for x, _ in places)
        records = [(place,) for place in places] if in_lines else [tuple(places)]
        found += (Accumulator(*key, record, deposits[key[0]], in_lines) for record in records)
    return found


def _alike(node: ir.StoreFieldAt) -> list[int]:
    """A field that is reduced at a computed index has all its slots of that type, in order."""
    kinds = node.column.slots
    return [slot for slot, kind in enumerate(kinds) if kind is kinds[node.slots[0]]]


def step_of(node: ir.StoreFieldAt) -> int | None:
    """How far apart in a record the slots are that an index chooses from, if they ascend evenly."""
    ranks = {slot: i for i, slot in enumerate(_alike(node))}
    step, *others = {ranks[b] - ranks[a] for a, b in itertools.pairwise(node.slots)} or {0}
    return None if others or step < 0 else step


def _is_light(sums: Accumulator) -> bool:
    """Whether a row makes so few updates that they are best made one record at a time."""
    return sums.deposits * sums.stride <= _LIGHT and sums.length == sums.group


def _is_deferred(sums: Accumulator) -> bool:
    """Whether the updates are deferred, for which a record must make one small vector."""
    is_small = sums.length == sums.group or (sums.group > 1 and sums.stride == 2 * CHUNK)
    return is_small and sums.deposits <= _MOST_DEFERRED


class _Target(NamedTuple):
    sums: Accumulator
    base: LlvmValue  # the window's, moved by any computed index; perhaps a pointer for each lane
    rows: LlvmValue
    mask: LlvmValue


class Scatter:
    """Collects the reductions of straight-line code, to update each row's record once."""

    def __init__(self, lanes: Lanes, every: list[Accumulator], row: ir.Input) -> None:
        self._lanes = lanes
        self._homes = {slot: (sums, i) for sums in every for i, slot in enumerate(sums.slots)}
        self._pending: dict[_Target, Deposit] = {}
        self._deferred = DeferredUpdates(lanes)
        # Neighbouring cells' patches overlap in part, and such a load waits long for a store.
        self._row, self._finds_patches = row, not ir.table_of(row).is_grid
        self._windows = {sums: Window.of(lanes, sums) for sums in every}

    def spacing(self, node: ir.StoreFieldAt) -> tuple[LlvmValue, int]:
        """The base for an index to move, and the elements by which one step moves it."""
        step = step_of(node)
        assert step is not None
        return self._windows[self._homes[node.column, node.slots[0]][0]].base, step

    def add(
        self,
        node: ir.StoreField | ir.StoreFieldAt,
        rows: Positions,
        value: LlvmValue,
        mask: LlvmValue,
        moved: tuple[LlvmValue, int] | None = None,
    ) -> None:
        """A computed slot lies at a `moved` base, and so many more elements on."""
        key, slot = node.args[0], node.slot if isinstance(node, ir.StoreField) else node.slots[0]
        if key is not self._row and follows_line(key, self._row):
            advice = "It is faster for each cell to read what its neighbours give it"
            self._lanes.slow(node, f"{node.column} is scattered into a copy, and merged. {advice}")
        sums, i = self._homes[node.column, slot]
        base, more = moved or (self._windows[sums].base, 0)
        target, i = _Target(sums, base, rows.vector, mask), i + more
        earlier = self._pending.pop(target, None)  # they stay in the order of their last values
        values = earlier.values if earlier else {}
        if i in values:
            value = operate(self._lanes.fn, sums.reduction, sums.kind, values[i], value)
        values[i] = value
        self._pending[target] = Deposit(key, rows, self._lanes.fn.spot(), values)

    def add_all(
        self, node: ir.StoreField, row: LlvmValue, values: LlvmValue, mask: LlvmValue
    ) -> None:
        """Reduce the lanes that are on into one row. One by one, each would wait for the last."""
        lanes, (sums, _) = self._lanes, self._homes[node.column, node.slot]
        values = lanes.fn.select(mask, values, sums.neutral(lanes.width))
        self.add_one(node, row, across(lanes, sums.reduction, sums.kind, values))

    def add_one(self, node: ir.StoreField, row: LlvmValue, value: LlvmValue) -> None:
        """Reduce a vector of one lane into one row, at once."""
        fn, (sums, i) = self._lanes.fn, self._homes[node.column, node.slot]
        window = self._windows[sums]
        row = fn.select(window.has(self._lanes, row), row, fn.extract(window.idle, 0))
        record = fn.offset(window.base, fn.cast("zext", row, I64), sums.stride)
        sums.reduce(self._lanes, fn.offset(record, i * sums.kind.dtype.itemsize), value)
        if sums.keeps_flags:
            with fn.when(fn.compare("ne", self._windows[sums].dirty, NULL), rarely=True):
                self._flag(sums, row)

    def flush(self) -> None:
        patches = self._patches()
        taken = {id(deposit) for *_, cells in patches for deposit in cells.values()}
        for target, deposit in self._pending.items():
            if id(deposit) not in taken and not target.sums.in_lines:
                self._update(target, deposit.values)
        for (mask, *_), shifts in self._lines().items():
            update_line(self._lanes, list(shifts.values()), mask, self._windows)
        for sums, mask, cells in patches:
            drain = Patch(self._lanes, sums, cells).emit(mask, self._windows[sums])
            self._deferred.drains.append(drain)
        for sums in {sums: None for sums, *_ in self._pending if sums.keeps_flags}:
            self._flag_pending(sums)
        self._pending.clear()

    def _lines(self) -> dict[tuple[LlvmValue, Hashable], dict[LlvmValue, Shift]]:
        found: dict[tuple[LlvmValue, Hashable], dict[LlvmValue, Shift]] = {}
        for (sums, _, rows, mask), deposit in self._pending.items():
            if sums.in_lines:
                origin, (*outer, offset) = neighbourhood(deposit.key)
                line = sums.table, origin, *outer, (2 * offset // self._lanes.width + 1) // 2
                shifts = found.setdefault((mask, line), {})
                shift = shifts.setdefault(rows, Shift(offset, deposit.rows, {}))
                shift.values[sums] = deposit.values[0]
        return found

    def _patches(self) -> list[tuple[Accumulator, LlvmValue, dict[Offsets, Deposit]]]:
        found: dict[tuple[Accumulator, LlvmValue, Hashable], dict[Offsets, Deposit]] = {}
        for (sums, base, _, mask), deposit in self._pending.items():
            is_plain = sums.kind.bits >= 32 and base == self._windows[sums].base
            if self._finds_patches and sums.table.is_grid and is_plain and not _is_light(sums):
                origin, offsets = neighbourhood(deposit.key)
                found.setdefault((sums, mask, origin), {}).setdefault(offsets, deposit)
        return [
            (sums, mask, cells)
            for (sums, mask, _), cells in found.items()
            if len(cells) >= _SMALLEST_PATCH
        ]

    def _ours(self, sums: Accumulator, rows: LlvmValue, mask: LlvmValue) -> LlvmValue:
        """The rows, with spare ones for the lanes that are off or outside the window."""
        fn, window = self._lanes.fn, self._windows[sums]
        return fn.select(fn.binary("and", mask, window.has(self._lanes, rows)), rows, window.idle)

    def _update(self, target: _Target, values: dict[int, LlvmValue]) -> None:
        lanes, fn, (sums, base, rows, mask) = self._lanes, self._lanes.fn, target
        rows, may_pad = self._ours(sums, rows, mask), base == self._windows[sums].base
        if may_pad and _is_deferred(sums):
            self._defer(sums, rows, values)
            return
        record = self._records(base, rows, sums.stride)
        for start, count in _pieces(list(values), sums.group, may_pad=may_pad):
            neutral = sums.neutral(lanes.width)
            vectors = [values.get(start + i, neutral) for i in range(count)]
            for lane, chunk in enumerate(self._by_lane(vectors)):
                sums.reduce(lanes, fn.offset(record(lane), start * sums.kind.dtype.itemsize), chunk)

    def _defer(self, sums: Accumulator, rows: LlvmValue, values: dict[int, LlvmValue]) -> None:
        lanes, fn, (base, _, _, idle, _) = self._lanes, self._lanes.fn, self._windows[sums]
        vectors = [values.get(i, sums.neutral(lanes.width)) for i in range(sums.length)]

        def update(_lane: int, row: LlvmValue, record: LlvmValue | None) -> None:
            assert record is not None
            sums.reduce(lanes, fn.offset(base, row, sums.stride), record)

        if sums.stride == CHUNK:  # a transpose is cheaper, and leaves the lanes in another order
            order = sorted(range(lanes.width), key=lambda lane: lane % sums.length)
            rows, records = fn.shuffle(rows, rows, order), shuffles.transpose(fn, vectors)
        else:
            records = shuffles.interleave(fn, vectors)
        self._deferred.add(update, rows, idle, shuffles.concatenate(fn, records))

    def finish(self) -> None:
        self._deferred.finish()

    def _flag_pending(self, sums: Accumulator) -> None:
        fn, width = self._lanes.fn, self._lanes.width
        pending = [(rows, mask) for each, _, rows, mask in self._pending if each is sums]
        with fn.when(fn.compare("ne", self._windows[sums].dirty, NULL), rarely=True):
            place = fn.variable(I32.times(width), len(pending))
            for i, (rows, mask) in enumerate(pending):
                fn.store(self._ours(sums, rows, mask), fn.offset(place, 4 * width * i))
            with fn.count(constant(I64, 0), constant(I64, width * len(pending))) as k:
                self._flag(sums, fn.load(I32, fn.offset(place, k, 4)))

    def _flag(self, sums: Accumulator, row: LlvmValue) -> None:
        fn = self._lanes.fn
        at = fn.binary("udiv", fn.cast("zext", row, I64), DIRTY_ROWS)
        fn.store(constant(I8, 1), fn.offset(self._windows[sums].dirty, at))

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
