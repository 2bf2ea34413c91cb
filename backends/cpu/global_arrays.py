"""Finds and reads a global's slots at computed indices."""

from __future__ import annotations

import math

from relalg.backends.cpu.access import Positions, Slot
from relalg.backends.cpu.arithmetic import element
from relalg.backends.cpu.footprints import guess
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I32, LlvmValue, constant
from relalg.backends.memory import Packing
from relalg.backends.needs import Word
from relalg.staging import ir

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
