"""Reads the cells round a computed one, as interpolation does, with one gather for each line.

A gather loads 16 bytes for each lane, so it also holds the next few cells of a small field. The
first cell that a kernel finds in a line is the anchor of those that seem to lie a few cells away.
That is only a guess: the lanes in which it fails, at a wall or a wrap, are mended at run time.

Where all lanes read one line, as in resampling, their cells often lie within one vector's length.
That too is tested at run time, and a plain load and a permutation then replace the gather.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from relalg.backends.cpu import shuffles
from relalg.backends.cpu.access import CHUNK, Positions, Slot
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I1, I32, I64, LlvmValue, constant, constants
from relalg.staging import ir
from relalg.staging.ir.types import Scalar

_FARTHEST = 7  # cells from an anchor
_MOST_SELECTS = 3
_PERMUTED = 8, 16  # lanes, for which one instruction permutes by a vector
_DEPTH = 6  # of the expression for a coordinate


def displaced(value: ir.Value) -> tuple[ir.Value, int] | None:
    """`value` as another one plus a constant, which may overflow."""
    match value:
        case ir.Op(name="add", args=(x, ir.Const(value=k)) | (ir.Const(value=k), x)):
            return x, int(k)
        case ir.Op(name="sub", args=(x, ir.Const(value=k))):
            return x, -int(k)
    return None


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


def _guess(value: ir.Value, depth: int = _DEPTH) -> tuple[ir.Value, int]:
    """A value, and how far from it this coordinate lies wherever nothing clamps or wraps it."""
    inner, step = displaced(value) or (None, 0)
    match value:
        case ir.Coordinate(args=(ir.Cell(args=coordinates),)):
            inner = coordinates[value.axis]
        case ir.Op(name="cast", args=(x,)) if x.type in (Scalar.I32, Scalar.I64):
            inner = x
        case ir.Op(name="mod", args=(x, _)):
            inner = x
        case ir.Op(name="min" | "max" | "minimum" | "maximum" | "and", args=choices):
            inner = next((x for x in choices if not _is_bound(x)), None)
        case ir.Op(name="select", args=(_, *choices)):
            inner = next((x for x in choices if not _is_bound(x)), None)
    if inner is None or not depth:
        return value, 0
    root, offset = _guess(inner, depth - 1)
    return root, offset + step


def _is_bound(value: ir.Value, depth: int = 2) -> bool:
    if isinstance(value, ir.Op):
        return depth > 0 and all(_is_bound(arg, depth - 1) for arg in value.args)
    return isinstance(value, ir.Const | ir.Extent | ir.Input | ir.LoadGlobal)


class _Anchor(NamedTuple):
    rows: Positions
    along: LlvmValue  # its last coordinate
    offset: int
    may_cluster: bool  # its lanes' cells may well lie in one vector's length


def clustered(program: ir.Program) -> frozenset[ir.Node]:
    """The cells that seem to lie in one line for all the lanes of a grid's kernel."""
    if not program.table.is_grid:
        return frozenset()
    nodes, last = list(ir.walk(program.body)), program.table.axes - 1
    varying: set[object] = {program.row}
    known = 0
    while known < len(varying):  # a variable may carry a value back round a loop
        known = len(varying)
        for node in nodes:
            is_outer = isinstance(node, ir.Coordinate) and node.axis < last
            place = getattr(node, "variable", None) or getattr(node, "array", None)
            if is_outer and node.args[0] is program.row:
                continue
            if place in varying or not varying.isdisjoint(node.args):
                varying |= {node, place or node}
    cells = (node for node in nodes if isinstance(node, ir.Cell))
    return frozenset(cell for cell in cells if varying.isdisjoint(cell.args[:-1]))


def in_line(lanes: Lanes, node: ir.Cell, line: LlvmValue, along: LlvmValue) -> Positions:
    """The positions of a computed cell, from its line's and from its last coordinate."""
    fn, (root, offset) = lanes.fn, _guess(node.args[-1])
    rows = Positions(fn.binary("add", line, along))
    first = _Anchor(rows, along, offset, node in lanes.clustered and lanes.width in _PERMUTED)
    anchor = lanes.memory.once(("anchor", line, root), lambda: first)
    step, wraps = offset - anchor.offset, ir.table_of(node).periodic[-1]
    distance = fn.binary("sub", along, anchor.along)
    load = functools.partial(_load, lanes, rows, anchor, distance, step, wraps)
    return Positions(rows.vector, load=load)


def _load(
    lanes: Lanes,
    rows: Positions,
    anchor: _Anchor,
    distance: LlvmValue,
    step: int,
    wraps: bool,
    slot: Slot,
    gather: Callable[[], LlvmValue],
) -> LlvmValue:
    fn, (offset, stride, blocked) = lanes.fn, slot.packing
    if blocked > 1:
        return gather()
    if stride >= CHUNK or abs(step) > _FARTHEST:
        return lanes.memory.load(slot, rows, None)  # every lane has a cell, even if it is off

    def beside(cells: int) -> LlvmValue:
        moved = _at(slot, offset + cells * stride)
        if anchor.may_cluster:
            return _from_window(lanes, moved, anchor.rows)
        return lanes.memory.load(moved, anchor.rows, None)

    if rows is anchor.rows:
        return beside(0)
    value, missed = beside(step), fn.compare("ne", distance, step)
    if not wraps and abs(step) <= _MOST_SELECTS:  # a clamped cell lies between the two
        for cells in range(0, step, -1 if step < 0 else 1):
            value = fn.select(fn.compare("eq", distance, cells), beside(cells), value)
        missed = fn.compare("ugt", fn.binary("sub", distance, min(step, 0)), abs(step))
    return _mended(lanes, value, missed, slot, rows)


def _at(slot: Slot, offset: int) -> Slot:
    return slot._replace(packing=slot.packing._replace(offset=offset))


def _from_window(lanes: Lanes, slot: Slot, rows: Positions) -> LlvmValue:
    """Load a slot by a plain load and a permutation if the rows cluster, or else by a gather."""
    fn, memory, (offset, stride, _) = lanes.fn, lanes.memory, slot.packing
    start, kind = offset // CHUNK * CHUNK, slot.type.times(lanes.width)

    def window() -> tuple[LlvmValue, LlvmValue, LlvmValue]:
        ends = (fn.shuffle(rows.vector, rows.vector, [k] * kind.lanes) for k in (0, kind.lanes - 1))
        lowest = fn.intrinsic("umin", *ends)
        picks = fn.binary("sub", rows.vector, lowest)
        is_spread = fn.any(fn.compare("uge", picks, lanes.width))
        return fn.cast("zext", fn.extract(lowest, 0), I64), picks, is_spread

    def chunk() -> dict[int, LlvmValue]:
        """All that one gather gives, so that it is still shared. What is not used is dropped."""
        first, picks, is_spread = memory.once(("window", rows), window)
        places = {byte: fn.variable(kind) for byte in range(start, start + CHUNK, kind.bits // 8)}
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
    result, left, again = fn.variable(value.type), fn.variable(I64), fn.label()
    fn.store(value, result)
    with fn.when(fn.any(missed), rarely=True):
        positions = fn.variable(rows.vector.type)
        fn.store(rows.vector, positions)
        fn.store(lanes.bits(missed), left)
        fn.fall_into(again)
        bits = fn.load(I64, left)
        lane = fn.intrinsic("cttz", bits, constant(I1, 1))
        row = fn.load(rows.vector.type.times(0), fn.offset(positions, lane, 4))
        record = fn.offset(slot.base, fn.cast("zext", row, I64), stride)
        element = lanes.splat(fn.load(slot.type, fn.offset(record, offset)))
        numbers = constants(row.type, range(lanes.width))
        is_lane = fn.compare("eq", lanes.splat(fn.cast("trunc", lane, row.type)), numbers)
        fn.store(fn.select(is_lane, element, fn.load(value.type, result)), result)
        fn.store(bits := fn.binary("and", bits, fn.binary("sub", bits, 1)), left)
        fn.jump_unless(fn.compare("eq", bits, 0), again)
    return fn.load(value.type, result)
