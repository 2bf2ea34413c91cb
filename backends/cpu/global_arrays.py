"""Finds and reads a global's slots, which may be at computed indices."""

from __future__ import annotations

import math

from relalg.backends.cpu.access import Positions, Slot
from relalg.backends.cpu.arithmetic import element, from_memory, in_memory
from relalg.backends.cpu.footprints import guess
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I32, I64, LlvmValue, constant
from relalg.backends.memory import Packing
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.ir.types import Register, Scalar

_NEAREST = 8  # slots


def distance(
    lanes: Lanes, node: ir.LoadGlobal | ir.StoreGlobal, args: list[LlvmValue], unit: int = 1
) -> LlvmValue:
    """How far each lane's slot is from `node.slot`, in steps of `unit` slots."""
    fn, total = lanes.fn, constant(I32.times(lanes.width), 0)
    for i, ((_, stride), index) in enumerate(zip(node.axes, args, strict=False)):
        term = index if stride == unit else fn.binary("mul", index, stride // unit)
        total = fn.binary("add", total, term) if i else term
    return total


def load(lanes: Lanes, pointer: LlvmValue, kind: Scalar) -> LlvmValue:
    """One scalar, in a vector of one lane."""
    stored = lanes.fn.load(in_memory(element(kind)).times(1), pointer)
    return from_memory(lanes.fn, stored, element(kind))


def address(lanes: Lanes, register: Register, slot: int) -> LlvmValue:
    return lanes.fn.offset(lanes.arguments.buffer(Word.REGISTER, register), 8 * slot)


def first_address(
    lanes: Lanes, node: ir.LoadGlobal | ir.StoreGlobal, args: list[LlvmValue], mask: LlvmValue
) -> LlvmValue:
    """The address of the slot that the first lane touches."""
    fn, pointer = lanes.fn, address(lanes, node.register, node.slot)
    if not node.axes:
        return pointer
    slots = fn.extract(fn.select(mask, distance(lanes, node, args), 0), 0)
    return fn.offset(pointer, fn.cast("zext", slots, I64), 8)


def kept_in_memory(program: ir.Program) -> set[Register]:
    """The globals that a scalar step reads back from memory, having written them there."""
    nodes = [n for n in ir.walk(program.body) if isinstance(n, ir.LoadGlobal | ir.StoreGlobal)]
    written = {n.register for n in nodes if isinstance(n, ir.StoreGlobal) and not n.reduction}
    return written & {node.register for node in nodes if node.axes}


def gather(lanes: Lanes, node: ir.LoadGlobal, args: list[LlvmValue], mask: LlvmValue) -> LlvmValue:
    """Load from a global that the program does not write.

    Interpolation reads `table[i]` and `table[i + 1]`, which one gather brings. Whether the second
    index does follow the first, unclamped, is tested at run time.
    """
    fn, memory, unit = lanes.fn, lanes.memory, math.gcd(*(stride for _, stride in node.axes))
    base = lanes.arguments.buffer(Word.REGISTER, node.register)
    # The slots of one item share their positions, and so their loads.
    own = memory.once((node.axes, *args), lambda: distance(lanes, node, args, unit))

    def load(slot: int, rows: LlvmValue) -> LlvmValue:
        place = Slot(base, Packing(8 * slot, 8 * unit, 1), element(node.type))
        return memory.load(place, Positions(rows), mask)

    origin, offset = guess(node.args[-1])
    key = node.register, node.axes, node.args[:-1], origin
    first, rows = memory.once(key, lambda: (offset, own))
    step = (offset - first) * node.axes[-1][1] // unit
    if not 0 < step * unit <= _NEAREST:
        return load(node.slot, own)
    result = fn.variable(element(node.type).times(lanes.width))
    fn.store(load(node.slot + step * unit, rows), result)
    astray = fn.compare("ne", own, fn.binary("add", rows, step))
    with fn.when(fn.any(fn.binary("and", mask, astray)), rarely=True), memory.scope():
        fn.store(load(node.slot, own), result)
    return fn.load(element(node.type).times(lanes.width), result)
