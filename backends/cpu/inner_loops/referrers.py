"""Finds the rows of a query in vector code, in slices or in CSR, and lowers a turn of its loop."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

from relalg.backends.cpu.access import Positions, Slot
from relalg.backends.cpu.arithmetic import element
from relalg.backends.cpu.cells import VectorCells
from relalg.backends.cpu.common import poll
from relalg.backends.cpu.inner_loops.hubs import has_query
from relalg.backends.cpu.inner_loops.spread_loops import SpreadLoops
from relalg.backends.cpu.llvm import I32, I64, LlvmValue, constant
from relalg.backends.memory import BLOCK, TAILED_WORDS, IndexArray, Packing, SliceForm
from relalg.backends.needs import Need, Word
from relalg.staging import ir
from relalg.staging.ir.types import Column, stored_as

_Copies = dict[tuple[ir.Value, Column, int], tuple[Need, Positions]]


class Ranges(NamedTuple):
    """Each lane's referrers, as positions or as items of `entries`. A lane that is off has none."""

    first: LlvmValue
    stop: LlvmValue
    entries: Need | None


class Referrers(SpreadLoops):
    """What the ways through a query loop have in common."""

    _is_along = False  # the lanes no longer stand for the kernel's own rows

    def _words(self, node: ir.ForEach) -> LlvmValue:
        need = self._in_index(node, IndexArray.WORDS) or (Word.SLICES, node.inverse)
        return self._lanes.arguments.buffer(*need)

    def _in_index(self, node: ir.ForEach, array: int) -> Need | None:
        """One of the arrays of a query's sliced index, if its slices are one."""
        is_index = node.inverse in self._lanes.layout.indexed
        return (Word.INDEX, node.inverse, int(array)) if is_index else None

    @functools.cached_property
    def _copies(self) -> _Copies:
        """Where the loops that are being lowered can read copies of their rows' slots."""
        return {}

    def _copy_of(self, load: ir.LoadField) -> tuple[Slot, Positions] | None:
        found = self._copies.get((load.args[0], load.column, load.slot))
        if found is None:
            return None
        packing = Packing(0, stored_as(load.type).dtype.itemsize, 1)
        return Slot(self._lanes.arguments.buffer(*found[0]), packing, element(load.type)), found[1]

    def _word(self, record: LlvmValue, i: int) -> LlvmValue:
        return self._fn.cast("zext", self._fn.load(I32, self._fn.offset(record, 4 * i)), I64)

    def _record(self, node: ir.ForEach) -> LlvmValue:
        block = self._fn.binary("udiv", self._start, BLOCK)
        return self._fn.offset(self._words(node), block, 4 * TAILED_WORDS)

    def _first_lane(self) -> LlvmValue:
        if self._lanes.width == BLOCK:
            return constant(I64, 0)
        return self._fn.binary("and", self._start, BLOCK - 1)

    def _tails(self, node: ir.ForEach, going: LlvmValue) -> Ranges:
        fn, lanes = self._fn, self._lanes
        own = fn.offset(self._record(node), self._first_lane(), 4)
        first, stop = (fn.load(I32.times(lanes.width), fn.offset(own, k)) for k in (4, 8))
        return Ranges(
            first,
            fn.select(fn.load(lanes.bit, going), stop, first),
            self._in_index(node, IndexArray.ENTRIES),
        )

    def _csr(self, node: ir.ForEach) -> Ranges:
        fn, lanes, target = self._fn, self._lanes, self._get(node.args[0])
        starts, bounds = lanes.arguments.array(Word.STARTS, node.inverse), target.type
        pairs = lanes.memory.load(starts._replace(type=I64), Positions(target), self._mask)
        first, stop = (fn.cast("trunc", x, bounds) for x in (pairs, fn.binary("lshr", pairs, 32)))
        return Ranges(first, fn.select(self._mask, stop, first), (Word.ENTRIES, node.inverse))

    def _visit(
        self, node: ir.ForEach, entries: Need | None, index: Positions, mask: LlvmValue
    ) -> None:
        """Lower a loop's body for the referrers at these positions, or items of `entries`."""
        lanes, rows, copies = self._lanes, index, _Copies()
        if entries is not None:
            for slot, need in lanes.layout.copies_for(node.inverse, entries).items():
                copies[node.row, *slot] = need, index
            array, at = lanes.arguments.array(*entries), index
            if not _reads_more(node, copies):  # the load is then dead, but a prefetch would stay
                at = dataclasses.replace(index, streams=False)
            value = lanes.memory.load(array, at, mask)
            rows = Positions(value, home=lanes.memory.side_by_side(array, index))
        self._values[node.row], self._runs[node.row], self._mask = rows.vector, rows, mask
        self._copies.update(copies)
        self._block(node.blocks[0])
        for load in copies:
            del self._copies[load]

    def _given(self, node: ir.ForEach) -> list[ir.Value]:
        """The values from outside a loop that its body uses."""
        inside = list(ir.walk(node.blocks[0]))
        own = {*inside, *(x.row for x in (node, *inside) if isinstance(x, ir.ForEach))}
        own |= {x.number for x in inside if isinstance(x, ir.For)}
        used = (arg for each in inside for arg in each.args if not isinstance(arg, ir.Const))
        return list({arg: None for arg in used if arg not in own})

    def _varying(self, node: ir.ForEach) -> list[ir.Value]:
        return [value for value in self._given(node) if value not in self._invariant]

    def _needs_alignment(self, node: ir.ForEach, ranges: Ranges) -> bool:
        """Whether a loop reads a field in lane blocks, which is loaded a whole vector at a time."""
        return ranges.entries is None and any(
            self._lanes.arguments.slot(load.column, 0).packing.lanes > 1
            for load in ir.walk(node.blocks[0])
            if isinstance(load, ir.LoadField | ir.LoadFieldAt) and load.args[0] is node.row
        )

    def _visit_along(
        self,
        node: ir.ForEach,
        ranges: Ranges,
        index: Positions,
        mask: LlvmValue,
        given: Mapping[ir.Value, LlvmValue],
    ) -> None:
        """Lower a turn in which the lanes share one row, whose values are `given` in all."""
        outer = self._values, self._runs, self._cells, self._is_along, self._copies
        form = self._lanes.layout.form_of(node.inverse)  # of a grouped table, most may be skipped
        streams = node.args[0] is self._program.row and form is not SliceForm.GROUPED
        self._values, self._runs = {**self._values, **given}, {}
        self._cells, self._is_along, self._copies = VectorCells(self._lanes), True, {}
        with self._lanes.memory.scope(afresh=True):
            self._visit(node, ranges.entries, dataclasses.replace(index, streams=streams), mask)
        self._values, self._runs, self._cells, self._is_along, self._copies = outer
        self._count_turn(node)

    def _count_turn(self, loop: ir.ForEach) -> None:
        """An innermost loop leaves the poll to the code round it. It has at most a table's turns,
        and sums that outlive a call are kept in memory."""
        fn, budget = self._fn, self._services.budget
        if any(map(has_query, loop.blocks[0])):
            poll(self._lanes, budget)
        else:
            fn.store(fn.binary("sub", fn.load(I64, budget), 1), budget)


def _reads_more(loop: ir.ForEach, copies: _Copies) -> bool:
    """Whether a loop needs its rows for more than these copies of their slots."""
    return any(
        not isinstance(node, ir.LoadField) or (loop.row, node.column, node.slot) not in copies
        for node in ir.walk(loop.blocks[0])
        if loop.row in node.args
    )
