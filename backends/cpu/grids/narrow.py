"""Stencils on narrow fields, such as a cellular automaton's bytes, take more lanes at a time.

Such a vector may cover several blocks, and reach past its run into blocks of other threads. So at
the end of a run, its blocks are stored one by one.
"""

from __future__ import annotations

from collections.abc import Container, Mapping

from relalg.backends.cpu.arithmetic import to_memory
from relalg.backends.cpu.grids.shifts import coordinate_plus
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import LlvmValue
from relalg.backends.layout import Layout
from relalg.backends.memory import BLOCK, PLANAR
from relalg.staging import ir
from relalg.staging.ir.types import Column, stored_as

_PLAIN = {
    *(ir.Op, ir.Read, ir.Assign, ir.Extent, ir.Coordinate, ir.Cell, ir.If, ir.Scope, ir.Leave),
    *(ir.LoadField, ir.StoreField, ir.LoadGlobal, ir.StoreGlobal),
}


def widening(program: ir.Program, layout: Layout, shifts: Container[ir.Value]) -> int:
    """How many times the processor's 32-bit lanes a program takes: 1, 2 or 4."""
    widest_field = 0
    for column, places in layout.slots:
        for kind, (_, packing, _) in zip(column.slots, places, strict=True):
            size = stored_as(kind).dtype.itemsize
            if size > 2 or not (packing.lanes == PLANAR or packing.stride == size):
                return 1
            widest_field = max(widest_field, size)
    widest, varying = widest_field, set[ir.Node]()
    for node in ir.walk(program.body):
        if not _is_plain(node, program.row, shifts):
            return 1
        if isinstance(node, ir.LoadField | ir.Read | ir.Coordinate) or varying.intersection(
            node.args
        ):
            varying.add(node)
            if isinstance(node, ir.Op | ir.Read) and not coordinate_plus(node):
                widest = max(widest, stored_as(node.type).dtype.itemsize)
    return {1: 4, 2: 2, 4: 2}.get(widest, 1) if widest_field else 1


def _is_plain(node: ir.Node, row: ir.Value, shifts: Container[ir.Value]) -> bool:
    match node:
        case ir.Cell():
            return node in shifts
        case ir.LoadField() | ir.Coordinate():
            return node.args[0] in shifts
        case ir.StoreField():
            return node.args[0] is row and not node.reduction
        case ir.LoadGlobal() | ir.StoreGlobal():
            return not node.axes
    return type(node) in _PLAIN


def store_by_blocks(
    lanes: Lanes, values: Mapping[tuple[Column, int], LlvmValue], start: LlvmValue, mask: LlvmValue
) -> None:
    """Write the lanes that are on, and touch no block in which none is."""
    fn, stored = lanes.fn, {place: to_memory(lanes.fn, x) for place, x in values.items()}
    for first in range(0, lanes.width, BLOCK):
        picks = range(first, first + BLOCK)
        chosen = fn.shuffle(mask, mask, picks)
        with fn.when(fn.any(chosen)):
            for place, value in stored.items():
                slot, new = lanes.arguments.slot(*place), fn.shuffle(value, value, picks)
                pointer = fn.offset(slot.base, fn.binary("add", start, first), slot.packing.stride)
                fn.store(fn.select(chosen, new, fn.load(new.type, pointer)), pointer)
