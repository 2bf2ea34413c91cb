"""Prefetches the streams of a sweep over a grid.

A stencil reads each field at many lines, and the processor's own prefetcher loses track of so many.
Only the foremost of them comes from memory; the others have been that one not long before.
"""

from __future__ import annotations

import functools

from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I64, LlvmValue, constant
from relalg.backends.memory import ALIGNMENT
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.analysis.stencils import as_affine
from relalg.staging.ir.types import Column

_AHEAD = 768  # bytes
_FEW = 4  # lines of slots: the processor follows so many by itself
_FARTHEST = 1 << 10  # cells: a longer offset is probably clamped or wrapped

Leads = dict[ir.Node, tuple[int, ...]]


def _offset(cell: ir.Value, row: ir.Value) -> tuple[int, ...] | None:
    """Where a cell lies from the kernel's own, if that is fixed."""
    axes = range(ir.table_of(row).axes)
    if cell is row:
        return tuple(0 for _ in axes)
    if not isinstance(cell, ir.Cell) or cell.type is not row.type or not (found := as_affine(cell)):
        return None
    source, step = found
    is_shift = step.matrix == tuple(tuple(int(i == j) for j in axes) for i in axes)
    if not is_shift or (start := _offset(source, row)) is None:
        return None
    offset = tuple(map(sum, zip(start, step.offset, strict=True)))
    return offset if max(map(abs, offset)) <= _FARTHEST else None


def leading_accesses(program: ir.Program) -> Leads:
    """For each slot of the program's grid, the access that lies furthest on, and its offset."""
    if not program.table.is_grid:
        return {}
    offset_of = functools.cache(functools.partial(_offset, row=program.row))
    found: dict[tuple[Column, int], dict[tuple[int, ...], ir.Node]] = {}
    for node in ir.walk(program.body):
        if isinstance(node, ir.LoadField | ir.StoreField) and (at := offset_of(node.args[0])):
            found.setdefault((node.column, node.slot), {}).setdefault(at[:-1], node)
    if sum(map(len, found.values())) <= _FEW:
        return {}
    return {accesses[max(accesses)]: max(accesses) for accesses in found.values()}


def prefetch(
    lanes: Lanes, node: ir.LoadField | ir.StoreField, lines: tuple[int, ...], start: LlvmValue
) -> None:
    """Prefetch for an access that lies so many lines on, along each axis, from position `start`."""
    fn, size, table = lanes.fn, lanes.arguments.size, node.column.table
    base, (_, stride, blocked), _ = lanes.arguments.slot(node.column, node.slot)
    if blocked > 1:
        return

    def emit() -> None:
        first = base
        if any(lines):
            with fn.inserting(lanes.invariants):
                count = constant(I64, lines[-1])
                if len(lines) > 1:
                    count = fn.binary(
                        "add", fn.binary("mul", size(Word.EXTENT, table, 1), lines[0]), count
                    )
                first = fn.offset(base, fn.binary("mul", count, size(Word.PITCH, table)), stride)
        here = fn.offset(first, start, stride)
        for byte in range(0, lanes.width * stride, ALIGNMENT):
            fn.prefetch(fn.offset(here, _AHEAD + byte))

    lanes.memory.once(("prefetched", base, lines), emit)
