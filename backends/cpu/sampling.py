"""Reads the cells round a computed one, as interpolation does, with one gather for each line.

A gather loads 16 bytes for each lane, so it also holds the next few cells of a small field. The
first cell that a kernel finds in a line is the anchor of those that seem to lie a few cells away.
That is only a guess: the lanes in which it fails, at a wall or a wrap, are mended at run time.

Where all lanes read one line, as in resampling, their cells often lie within one vector's length.
That too is tested at run time, and a plain load and a permutation then replace the gather.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

from relalg.backends.cpu import shuffles
from relalg.backends.cpu.access import CHUNK, Positions, Slot, gathered_bytes
from relalg.backends.cpu.footprints import FARTHEST, guess
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I32, I64, LlvmValue, constant, constants
from relalg.staging import ir

_MOST_SELECTS = 3
_PERMUTED = 8, 16  # lanes, for which one instruction permutes by a vector


def stepped(lanes: Lanes, x: LlvmValue, inside: LlvmValue, step: int, size: LlvmValue) -> LlvmValue:
    """`(x + step) % size` with no branch, given `x % size`. The sum may overflow, as 32 bits do."""
    fn, step = lanes.fn, (step + 2**31) % 2**32 - 2**31

    def moves() -> list[LlvmValue]:
        with fn.inserting(lanes.invariants):
            period = fn.intrinsic("smax", size, constant(I64, 1))
            totals = constant(I64, step), constant(I64, step - 2**32 if step > 0 else step + 2**32)
            rests = (fn.binary("add", fn.binary("srem", k, period), period) for k in totals)
            numbers = [*(fn.binary("urem", rest, period) for rest in rests), period]
            return [lanes.splat(fn.cast("trunc", number, I32)) for number in numbers]

    usual, overflowed, period = lanes.memory.once(("moves", size, step), moves)
    limit = ("sgt", 2**31 - 1 - step) if step > 0 else ("slt", -(2**31) - step)
    total = fn.binary(
        "add", inside, fn.select(fn.compare(limit[0], x, limit[1]), overflowed, usual)
    )
    return fn.intrinsic("umin", total, fn.binary("sub", total, period))


class _Anchor(NamedTuple):
    rows: Positions
    along: LlvmValue  # its last coordinate
    offset: int
    may_cluster: bool  # its lanes' cells may well lie in one vector's length


def in_line(lanes: Lanes, node: ir.Cell, line: LlvmValue, along: LlvmValue) -> Positions:
    """The positions of a computed cell, from its line's and from its last coordinate."""
    fn, (root, offset) = lanes.fn, guess(node.args[-1])
    rows = Positions(fn.binary("add", line, along), has_neighbours=node in lanes.footprints.shared)
    may_cluster = node in lanes.footprints.clustered and lanes.width in _PERMUTED
    first = _Anchor(rows, along, offset, may_cluster)
    anchor = lanes.memory.once(("anchor", node.type, line, root), lambda: first)
    step, wraps = offset - anchor.offset, ir.table_of(node).periodic[-1]
    load = functools.partial(_load, lanes, rows, anchor, along, step, wraps)
    return Positions(rows.vector, load=load)


def _load(
    lanes: Lanes,
    rows: Positions,
    anchor: _Anchor,
    along: LlvmValue,
    step: int,
    wraps: bool,
    slot: Slot,
    gather: Callable[[], LlvmValue],
) -> LlvmValue:
    fn, (offset, stride, blocked) = lanes.fn, slot.packing
    if blocked > 1:
        return gather()
    if stride >= CHUNK or abs(step) > FARTHEST:
        return lanes.memory.load(slot, rows, None)  # every lane has a cell, even if it is off

    def beside(cells: int) -> LlvmValue:
        moved = _at(slot, offset + cells * stride)
        if anchor.may_cluster:
            return _from_window(lanes, moved, anchor.rows)
        return lanes.memory.load(moved, anchor.rows, None)

    if rows is anchor.rows:
        return beside(0)
    value, missed = beside(step), fn.compare("ne", along, fn.binary("add", anchor.along, step))
    if wraps or abs(step) > _MOST_SELECTS:
        return _mended(lanes, value, missed, slot, rows)
    between = {cells: beside(cells) for cells in range(0, step, -1 if step < 0 else 1)}
    result = fn.variable(value.type)
    fn.store(value, result)
    # Lanes that cluster meet a wall together, so a branch is predicted well.
    with fn.when(fn.any(missed), rarely=True) if anchor.may_cluster else contextlib.nullcontext():
        distance = fn.binary("sub", along, anchor.along)
        for cells, clamped in between.items():
            value = fn.select(fn.compare("eq", distance, cells), clamped, value)
        beyond = fn.compare("ugt", fn.binary("sub", distance, min(step, 0)), abs(step))
        fn.store(_mended(lanes, value, beyond, slot, rows), result)
    return fn.load(value.type, result)


def _at(slot: Slot, offset: int) -> Slot:
    return slot._replace(packing=slot.packing._replace(offset=offset))


def _from_window(lanes: Lanes, slot: Slot, rows: Positions) -> LlvmValue:
    """Load a slot by a plain load and a permutation if the rows cluster, or else by a gather."""
    fn, memory, (offset, stride, _) = lanes.fn, lanes.memory, slot.packing
    span, kind = gathered_bytes(slot, rows), slot.type.times(lanes.width)
    start = offset // span * span

    def window() -> tuple[LlvmValue, LlvmValue, LlvmValue]:
        ends = (fn.shuffle(rows.vector, rows.vector, [k] * kind.lanes) for k in (0, kind.lanes - 1))
        lowest = fn.intrinsic("umin", *ends)
        picks = fn.binary("sub", rows.vector, lowest)
        is_spread = fn.any(fn.compare("uge", picks, lanes.width))
        return fn.cast("zext", fn.extract(lowest, 0), I64), picks, is_spread

    def chunk() -> dict[int, LlvmValue]:
        """All that one gather gives, so that it is still shared. What is not used is dropped."""
        first, picks, is_spread = memory.once(("window", rows), window)
        places = {byte: fn.variable(kind) for byte in range(start, start + span, kind.bits // 8)}
        steps = dict.fromkeys(byte // stride for byte in places)
        windows = {k: lanes.consecutive(fn.binary("add", first, k), aligned=False) for k in steps}
        spread, close, after = fn.label(), fn.label(), fn.label()
        fn.do(f"br {is_spread}, label %{spread}, label %{close}")
        for label in close, spread:
            fn.begin(label)
            with memory.scope():
                for byte, place in places.items():
                    if label == spread:
                        fn.store(memory.load(_at(slot, byte), rows, None), place)
                    else:
                        cells = memory.load(_at(slot, byte % stride), windows[byte // stride], None)
                        fn.store(shuffles.permute(fn, cells, picks), place)
            fn.jump(after)
        fn.begin(after)
        return {byte: fn.load(kind, place) for byte, place in places.items()}

    return memory.once((_at(slot, start), rows, "chunk"), chunk)[offset]


def _mended(
    lanes: Lanes, value: LlvmValue, missed: LlvmValue, slot: Slot, rows: Positions
) -> LlvmValue:
    """`value`, with the lanes that were `missed` loaded one by one."""
    fn, (offset, stride, _) = lanes.fn, slot.packing
    fn.store(value, result := fn.variable(value.type))
    with fn.when(fn.any(missed), rarely=True), lanes.each(lanes.bits(missed)) as lane:
        record = fn.offset(slot.base, fn.cast("zext", fn.extract(rows.vector, lane), I64), stride)
        element = lanes.splat(fn.load(slot.type, fn.offset(record, offset)))
        number = lanes.splat(fn.cast("trunc", lane, I32))
        is_lane = fn.compare("eq", number, constants(I32, range(lanes.width)))
        fn.store(fn.select(is_lane, element, fn.load(value.type, result)), result)
    return fn.load(value.type, result)
