"""Lowers the loop over a query's rows, for one vector of the rows that they refer to.

across    Each lane takes its own row's referrers, one a turn. That suits rows of like degree.
along     The lanes share one row's referrers. That suits long rows, and needs a body that only
          reduces.
one lane  Scalar code, for the long rows of any other body.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from abc import abstractmethod
from collections import Counter
from collections.abc import Container, Iterator
from typing import NamedTuple

from relalg.backends.cpu import one_lane
from relalg.backends.cpu.access import Positions, Slot
from relalg.backends.cpu.arithmetic import element
from relalg.backends.cpu.cells import VectorCells
from relalg.backends.cpu.common import poll
from relalg.backends.cpu.flow import cost, leaves
from relalg.backends.cpu.hubs import Pieces, split_of
from relalg.backends.cpu.inner_vectorise import spread
from relalg.backends.cpu.llvm import I1, I16, I32, I64, LlvmValue, constant, constants
from relalg.backends.cpu.spread_loops import SpreadLoops
from relalg.backends.memory import BLOCK, SHORT_ROW, TAILED_WORDS, IndexArray, SliceForm
from relalg.backends.needs import Need, Word
from relalg.staging import ir
from relalg.staging.analysis.accumulation import Sums, carried, reads_in, sums_of
from relalg.staging.ir.types import Column, stored_as

_LIGHT = 64  # in operations: a turn of a cheaper body is mostly gathers, which go lane by lane


class Ranges(NamedTuple):
    """Each lane's referrers, as positions or as items of `entries`. A lane that is off has none."""

    first: LlvmValue
    stop: LlvmValue
    entries: Need | None


class QueryLoops(SpreadLoops):
    """The part of the vector lowering that handles `ForEach`."""

    _is_along = False  # the lanes no longer stand for the kernel's own rows
    _pieces: Pieces | None = None

    @abstractmethod
    def _place(self, owner: ir.Variable | ir.Label) -> LlvmValue:
        """The address of a variable, or of the mask of the lanes that have left a scope."""

    @functools.cached_property
    def _reads(self) -> Counter[ir.Variable]:
        return reads_in(self._program.body)

    @contextlib.contextmanager
    def _after_hubs(self) -> Iterator[ir.Block]:
        """Lower the start of the body, if threads may share its loops. Yield the rest, which is
        skipped for a piece of a hub."""
        body, split = self._program.body, split_of(self._program, self._lanes.layout)
        if split is None:
            yield body
            return
        self._pieces = Pieces(self._lanes, split)
        self._block(body[: split.length])
        with self._fn.when(self._fn.binary("xor", self._pieces.is_piece, 1)):
            yield body[split.length :]

    def _pieces_of(self, node: ir.ForEach) -> Pieces | None:
        return self._pieces if self._pieces and node in self._pieces.split.loops else None

    def _for_each(self, node: ir.ForEach) -> None:
        if pieces := self._pieces_of(node):
            places = {variable: self._place(variable) for variable in pieces.split.loops[node]}
            with pieces.around(node, places, self._mask):
                self._query(node)
        else:
            self._query(node)

    def _query(self, node: ir.ForEach) -> None:
        fn, lanes = self._fn, self._lanes
        is_own = node.args[0] is self._program.row and not self._is_along
        form = lanes.layout.form_of(node.inverse) if is_own else None
        going = fn.variable(self._mask.type)
        fn.store(self._mask, going)
        if form is None:
            self._any_rows(node, going, self._csr(node))
        elif form is SliceForm.GROUPED:
            self._any_rows(node, going, self._tails(node, going))
        elif form is SliceForm.PLAIN:
            bounds = fn.offset(self._words(node), fn.binary("udiv", self._start, BLOCK), 4)
            self._slice(node, going, self._word(bounds, 0), self._word(bounds, 1))
        else:
            record = self._record(node)
            first, middle, stop = (self._word(record, i) for i in (0, 1, TAILED_WORDS - 1))
            self._slice(node, going, *(fn.binary("udiv", x, BLOCK) for x in (first, middle)))
            with fn.when(fn.compare("ne", middle, stop)), lanes.memory.scope():
                self._long_rows(node, going, self._tails(node, going))
        self._mask = fn.load(lanes.bit, going)

    # Where the referrers are

    def _words(self, node: ir.ForEach) -> LlvmValue:
        need = self._in_index(node, IndexArray.WORDS) or (Word.SLICES, node.inverse)
        return self._lanes.arguments.buffer(*need)

    def _in_index(self, node: ir.ForEach, array: int) -> Need | None:
        """One of the arrays of a query's sliced index, if its slices are one."""
        is_index = self._lanes.layout.copies_in(node.inverse) is not None
        return (Word.INDEX, node.inverse, int(array)) if is_index else None

    @functools.cached_property
    def _copies(self) -> dict[tuple[ir.Value, Column, int], tuple[Need, Positions]]:
        """Where the loops that are being lowered can read their rows' keys side by side."""
        return {}

    def _copy_of(self, load: ir.LoadField) -> tuple[Slot, Positions] | None:
        found = self._copies.get((load.args[0], load.column, load.slot))
        return found and (self._lanes.arguments.array(*found[0]), found[1])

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
        lanes, rows, copies = self._lanes, index, {}
        if entries is not None:
            if entries[0] is Word.INDEX:
                for i, key in enumerate(lanes.layout.copies_in(node.inverse) or ()):
                    copies[node.row, *key] = (*entries[:2], int(IndexArray.COPIES) + i), index
            array, at = lanes.arguments.array(*entries), index
            if not _reads_more(node, copies):  # the load is then dead, but a prefetch would stay
                at = dataclasses.replace(index, streams=False)
            value = lanes.memory.load(array, at, mask)
            rows = Positions(value, home=lanes.memory.side_by_side(array, index))
        self._values[node.row], self._runs[node.row], self._mask = rows.vector, rows, mask
        self._copies.update(copies)
        self._block(node.blocks[0])
        for key in copies:
            del self._copies[key]

    # Which way each row goes

    def _long_rows(self, node: ir.ForEach, going: LlvmValue, ranges: Ranges) -> None:
        if (sums := sums_of(node, self._reads)) is not None:
            self._along(node, ranges, sums)
        elif one_lane.can_run(node.blocks[0]):
            self._lanes.slow(node, _IN_ORDER)
            self._lane_by_lane(node, going, ranges)
        else:
            self._lanes.slow(node, _IN_STEP)
            self._across(node, going, ranges)

    def _any_rows(self, node: ir.ForEach, going: LlvmValue, ranges: Ranges) -> None:
        fn, lanes, (first, stop, entries) = self._fn, self._lanes, ranges
        if (sums := sums_of(node, self._reads)) is not None:
            is_long = self._are_long(fn.binary("sub", stop, first), sums)
            middle = fn.select(is_long, first, stop)
            pieces = self._pieces_of(node)
            end = fn.select(pieces.is_piece, first, middle) if pieces else middle
            self._across(node, going, Ranges(first, end, entries))
            with fn.when(fn.any(is_long)), lanes.memory.scope():
                self._along(node, Ranges(middle, stop, entries), sums)
        elif one_lane.can_run(node.blocks[0]):
            few = max(lanes.width // (4 if cost(node.blocks[0]) <= _LIGHT else 8), 1)
            middle = self._across(node, going, ranges, few)
            stop = fn.select(fn.load(lanes.bit, going), stop, middle)
            self._lane_by_lane(node, going, Ranges(middle, stop, entries))
        else:
            self._across(node, going, ranges)

    def _are_long(self, degrees: LlvmValue, sums: Sums) -> LlvmValue:
        """Which rows to go along. A short row's floats are always summed in order."""
        fn, width = self._fn, self._lanes.width
        is_long = fn.compare("sgt", degrees, SHORT_ROW)
        if any(stored_as(variable.type).is_float for variable in sums):
            return is_long
        short, suffix = fn.select(is_long, constant(degrees.type, 0), degrees), degrees.type.suffix
        is_held = fn.compare("sgt", degrees, 0)
        turns = fn.binary("udiv", fn.binary("add", short, (2 if sums else 1) * width - 1), width)
        along = fn.call(f"llvm.vector.reduce.add.{suffix}", I32, fn.select(is_held, turns, 0))
        across = fn.call(f"llvm.vector.reduce.smax.{suffix}", I32, short)
        # A turn across has one more gather.
        pays = fn.compare("slt", fn.binary("mul", along, 2), fn.binary("mul", across, 3))
        return fn.select(pays, is_held, is_long)

    # The ways

    def _turn(
        self,
        node: ir.ForEach,
        going: LlvmValue,
        entries: Need | None,
        index: Positions,
        present: LlvmValue,
    ) -> None:
        fn = self._fn
        self._visit(node, entries, index, present)
        if leaves(node.blocks[0]):
            left = fn.binary("xor", present, self._mask)
            fn.store(fn.binary("xor", fn.load(left.type, going), left), going)

    def _slice(self, node: ir.ForEach, going: LlvmValue, first: LlvmValue, stop: LlvmValue) -> None:
        """Go across the blocks of a slice."""
        fn, lanes, lane, after = self._fn, self._lanes, self._first_lane(), self._fn.label()
        need = self._in_index(node, IndexArray.MASKS) or (Word.MASKS, node.inverse.table)
        masks, entries = lanes.arguments.buffer(*need), self._in_index(node, IndexArray.ENTRIES)
        if pieces := self._pieces_of(node):
            first, stop = pieces.turns(first, stop, SHORT_ROW)
        with fn.count(first, stop) as block, lanes.memory.scope():
            bits = fn.load(I16, fn.offset(masks, block, 2))
            present = fn.binary("and", fn.load(lanes.bit, going), lanes.mask(bits, self._start))
            if leaves(node.blocks[0]):
                fn.jump_unless(fn.any(present), after)
            start = fn.binary("add", fn.binary("mul", block, BLOCK), lane)
            self._turn(node, going, entries, lanes.consecutive(start, streams=True), present)
        fn.fall_into(after)
        poll(lanes, self._services.budget, fn.binary("sub", stop, first))

    def _across(
        self, node: ir.ForEach, going: LlvmValue, ranges: Ranges, few: int = 0
    ) -> LlvmValue:
        """Go across while more than a `few` lanes have referrers left. Return how far each got."""
        fn, lanes = self._fn, self._lanes
        cursor, head, after = fn.variable(ranges.first.type), fn.label(), fn.label()
        fn.store(ranges.first, cursor)
        fn.fall_into(head)
        index = fn.load(ranges.first.type, cursor)
        present = fn.binary("and", fn.load(lanes.bit, going), fn.compare("slt", index, ranges.stop))
        many = fn.compare("sgt", fn.intrinsic("ctpop", lanes.bits(present)), few) if few else None
        fn.jump_unless(many or fn.any(present), after)
        with lanes.memory.scope():
            self._turn(node, going, ranges.entries, Positions(index), present)
        fn.store(fn.select(present, fn.binary("add", index, 1), index), cursor)
        poll(lanes, self._services.budget)
        fn.jump(head)
        fn.begin(after)
        return index

    def _given(self, node: ir.ForEach) -> list[ir.Value]:
        """The values from outside a loop that its body uses."""
        inside = list(ir.walk(node.blocks[0]))
        own = {*inside, *(x.row for x in (node, *inside) if isinstance(x, ir.ForEach))}
        own |= {x.number for x in inside if isinstance(x, ir.For)}
        used = (arg for each in inside for arg in each.args if not isinstance(arg, ir.Const))
        return list({arg: None for arg in used if arg not in own})

    def _along(self, node: ir.ForEach, ranges: Ranges, sums: Sums) -> None:
        fn, lanes = self._fn, self._lanes
        outer = self._values, self._runs, self._cells, self._is_along, self._copies
        if pieces := self._pieces_of(node):
            ranges = Ranges(*pieces.share(ranges.first, ranges.stop), ranges.entries)
        varying = [x for x in self._given(node) if x not in self._invariant]
        places = [(self._place(x), stored_as(x.type), how) for x, how in sums.items()]
        # A field in lane blocks can only be loaded a whole vector at a time.
        aligned = ranges.entries is None and any(
            lanes.arguments.slot(load.column, load.slot).packing.lanes > 1
            for load in ir.walk(node.blocks[0])
            if isinstance(load, ir.LoadField) and load.args[0] is node.row
        )
        form = lanes.layout.form_of(node.inverse)  # in a grouped table, most rows may be skipped
        streams = node.args[0] is self._program.row and form is not SliceForm.GROUPED
        begin = fn.binary("and", ranges.first, -lanes.width) if aligned else ranges.first
        given = [*map(self._get, varying), ranges.first]
        is_held = fn.compare("slt", ranges.first, ranges.stop)
        with spread(lanes, is_held, [begin, ranges.stop], given, places) as (index, mask, splats):
            if aligned:
                mask = fn.binary("and", mask, fn.compare("sge", index.vector, splats[-1]))
            index = Positions(index.vector, index.start, aligned, streams)
            self._values = self._values | dict(zip(varying, splats, strict=False))
            self._runs = {}
            self._cells = VectorCells(lanes)
            self._is_along, self._copies = True, {}
            self._visit(node, ranges.entries, index, mask)
            poll(lanes, self._services.budget)
        self._values, self._runs, self._cells, self._is_along, self._copies = outer

    def _lane_by_lane(self, node: ir.ForEach, going: LlvmValue, ranges: Ranges) -> None:
        fn, lanes, body = self._fn, self._lanes, node.blocks[0]
        waiting, head, done, after = fn.variable(I64), fn.label(), fn.label(), fn.label()
        fn.store(lanes.bits(fn.compare("slt", ranges.first, ranges.stop)), waiting)
        fn.fall_into(head)
        bits = fn.load(I64, waiting)
        fn.jump_unless(fn.compare("ne", bits, 0), after)
        fn.store(fn.binary("and", bits, fn.binary("sub", bits, 1)), waiting)
        lane = fn.intrinsic("cttz", bits, constant(I1, 1))
        number = lanes.splat(fn.cast("trunc", lane, I32))
        self._mask = only = fn.compare("eq", number, constants(I32, range(lanes.width)))

        def in_vector(statement: ir.Node, args: list[LlvmValue]) -> None:
            if isinstance(statement, ir.Require):
                self._services.diagnostics.fail(lanes, statement, only, self._start, ())
            else:
                self._common_statement(statement, args)

        def blend(value: LlvmValue, place: LlvmValue) -> None:
            fn.store(fn.select(only, value, fn.load(value.type, place)), place)

        code = one_lane.OneLane(lanes, self._services, self._program, self._start, lane, in_vector)
        for value in self._given(node):
            code.give(value, self._get(value))
        variables = carried(body, self._reads)
        for variable in variables:
            kind = element(variable.type).times(lanes.width)
            code.assign(variable, fn.load(kind, self._place(variable)))
        inner = {x.label for x in ir.walk(body) if isinstance(x, ir.Scope)}
        left = (x.label for x in ir.walk(body) if isinstance(x, ir.Leave) and x.label not in inner)
        exits = {label: code.exit_for(label) for label in left}
        code.loop(
            node, fn.extract(ranges.first, lane), fn.extract(ranges.stop, lane), ranges.entries
        )
        for label, target in exits.items():
            fn.jump(done)
            fn.begin(target)
            blend(constant(lanes.bit, 1), self._place(label))
            blend(lanes.no_lanes, going)
        fn.fall_into(done)
        for variable in variables:
            blend(code.result(variable), self._place(variable))
        fn.jump(head)
        fn.begin(after)


def _reads_more(loop: ir.ForEach, copies: Container[tuple[ir.Value, Column, int]]) -> bool:
    """Whether a loop needs its rows for more than these copies of their keys."""
    return any(
        not isinstance(node, ir.LoadField) or (loop.row, node.column, node.slot) not in copies
        for node in ir.walk(loop.blocks[0])
        if loop.row in node.args
    )


_IN_ORDER = (
    "the loop takes a long row's referrers one at a time, since their order matters to it or it "
    "can fail. One that only adds, or takes a minimum or maximum, takes a vector of them at a time"
)
_IN_STEP = "the loop runs a whole vector for each referrer of a long row"
