"""Prefetches the streams of a sweep over a grid, and writes those of a large one past the caches.

A stencil reads each field at many lines, and the processor's own prefetcher loses track of so many.
Only the foremost of them comes from memory; the others have been that one not long before.
They go to the first level, which on Zen 5 is a tenth to a third faster than to the second.

An ordinary store first reads its line from memory. A non-temporal one does not.
"""

from __future__ import annotations

from relalg.backends.cpu.access import Positions, Slot
from relalg.backends.cpu.grids.shifts import shifts
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I64, LlvmValue, constant
from relalg.backends.memory import ALIGNMENT, BLOCK, PLANAR
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.ir.types import Column, Table, stored_as

_AHEAD = 1536  # bytes
FAR_AHEAD, _LONGEST_LINE = 4096, 1 << 16  # bytes, in a launch that is large
_FEW = 4  # lines of slots: the processor follows so many by itself
_FARTHEST = 1 << 10  # cells: a longer offset is probably clamped or wrapped

Lines = tuple[int, ...]  # an offset along each axis but the last


def leading_accesses(program: ir.Program, few: int = _FEW) -> dict[ir.Node, Lines]:
    """For each slot of the program's grid, the access that lies furthest on, and its offset."""
    if not program.table.is_grid:
        return {}
    offsets = shifts(program, _FARTHEST)
    found: dict[tuple[Column, int], dict[Lines, ir.Node]] = {}
    for node in ir.walk(program.body):
        if isinstance(node, ir.LoadField | ir.StoreField) and (at := offsets.get(node.args[0])):
            found.setdefault((node.column, node.slot), {}).setdefault(at[:-1], node)
    if sum(map(len, found.values())) <= few:
        return {}
    return {accesses[max(accesses)]: max(accesses) for accesses in found.values()}


def written_only(program: ir.Program) -> set[Column]:
    """The fields that a program overwrites on its own row, and does not otherwise touch."""
    found: set[Column] = set()
    touched: set[Column] = set()
    for node in ir.walk(program.body):
        if isinstance(node, ir.StoreField) and node.args[0] is program.row and not node.reduction:
            found.add(node.column)
        elif column := getattr(node, "column", None):
            touched.add(column)
    return found - touched


class Streams:
    """The streams of one vector of rows, which starts at position `start`."""

    def __init__(self, lanes: Lanes, program: ir.Program, start: LlvmValue) -> None:
        self._lanes, self._start = lanes, start
        # A widened kernel does so little for each byte that it waits even for the last level.
        self._is_far = lanes.layout.is_large or lanes.is_widened
        self._leads = leading_accesses(program, 0 if self._is_far else _FEW)
        self._unread = written_only(program) if lanes.layout.outgrows_caches else set()

    def _bypasses(self, column: Column, slot: int) -> bool:
        """Only whole lines of the cache are written past it, since it cannot merge many parts."""
        if column not in self._unread or self._lanes.width > BLOCK:  # that may not be aligned
            return False
        size = stored_as(column.slots[slot]).dtype.itemsize
        is_plain = self._lanes.arguments.slot(column, slot).packing.stride == size
        return is_plain and size * self._lanes.width >= ALIGNMENT

    def store(self, values: dict[tuple[Column, int], LlvmValue], rows: Positions) -> None:
        """Write the own rows' slots."""
        lanes, fn, cached = self._lanes, self._lanes.fn, dict(values)
        for place in (place for place in values if self._bypasses(*place)):
            slot = lanes.arguments.slot(*place)
            pointer = fn.offset(slot.base, self._start, slot.packing.stride)
            fn.do(f"store {cached.pop(place)}, {pointer}, align 64, !nontemporal !{{i32 1}}")
        lanes.store(cached, rows)

    def prefetch(self, node: ir.Node) -> None:
        """Prefetch ahead of a node, if it is the foremost access to its slot."""
        if not isinstance(node, ir.LoadField | ir.StoreField) or node not in self._leads:
            return
        lanes, lines = self._lanes, self._leads[node]
        base, (_, stride, blocked), _ = lanes.arguments.slot(node.column, node.slot)

        def emit() -> None:
            table = node.column.table
            first = self._moved(base, stride, table, lines)
            if self._is_far:
                self._ahead(self._lines_on(first, stride, table), stride, 0)
            else:
                self._ahead(first, stride)

        if blocked == 1 and not self._bypasses(node.column, node.slot):
            lanes.memory.once(("prefetched", base, lines), emit)

    def prefetch_plane(self, node: ir.LoadFieldAt | ir.StoreFieldAt, slot: Slot) -> None:
        """Prefetch ahead of the own rows, in a plane that an index has chosen."""
        _, packing, _ = dict(self._lanes.layout.slots)[node.column][0]
        if packing.lanes == PLANAR and not slot.base.type.lanes:
            self._ahead(slot.base, slot.packing.stride)

    def _ahead(self, base: LlvmValue, stride: int, distance: int = _AHEAD) -> None:
        fn = self._lanes.fn
        here = fn.offset(base, self._start, stride)
        for byte in range(0, self._lanes.width * stride, ALIGNMENT):
            fn.prefetch(fn.offset(here, distance + byte))

    def _lines_on(self, base: LlvmValue, stride: int, table: Table) -> LlvmValue:
        """Far ahead, by whole lines of the grid: a subset mostly has the same cells of the next."""
        fn, pitch = self._lanes.fn, self._lanes.arguments.size(Word.PITCH, table)
        with fn.inserting(self._lanes.invariants):
            line = fn.binary("mul", pitch, stride)
            count = fn.binary("udiv", fn.binary("add", line, FAR_AHEAD - 1), line)
            is_short = fn.compare("ule", line, _LONGEST_LINE)
            return fn.offset(base, fn.select(is_short, fn.binary("mul", count, line), FAR_AHEAD))

    def _moved(self, base: LlvmValue, stride: int, table: Table, lines: Lines) -> LlvmValue:
        if not any(lines):
            return base
        fn, size = self._lanes.fn, self._lanes.arguments.size
        with fn.inserting(self._lanes.invariants):
            count = constant(I64, lines[-1])
            if len(lines) > 1:
                planes = fn.binary("mul", size(Word.EXTENT, table, 1), lines[0])
                count = fn.binary("add", planes, count)
            return fn.offset(base, fn.binary("mul", count, size(Word.PITCH, table)), stride)
