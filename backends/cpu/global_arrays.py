"""Finds and reads a global's slots at computed indices."""

from __future__ import annotations

import math

from relalg.backends.cpu.access import Positions, Slot
from relalg.backends.cpu.arithmetic import element
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I32, LlvmValue, constant
from relalg.backends.memory import Packing
from relalg.backends.needs import Word
from relalg.staging import ir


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
    """Load from a global that the program does not write."""
    unit = math.gcd(*(stride for _, stride in node.axes))
    base = lanes.arguments.buffer(Word.REGISTER, node.register)
    slot = Slot(base, Packing(8 * node.slot, 8 * unit, 1), element(node.type))
    return lanes.memory.load(slot, Positions(distance(lanes, node, args, unit)), mask)
