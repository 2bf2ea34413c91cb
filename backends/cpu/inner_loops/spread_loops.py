"""Lowers a `Spread`: an inner loop in which whatever its number indexes needs no gather.

As a rule the lanes hold numbers. Neighbouring rows with the same ranges form a group, which loads
each vector of numbers once, packed from the ranges so that it is full. Its rows then take turns on
that vector, and what they reduce into the numbers' rows is scattered once, after the last turn.

In a kernel each row has ranges of its own, so it takes all their vectors in one turn. If the loop
is ordered, that turn only lists the numbers that pass its test. The lanes then go back to their
rows, and each takes one of those at a time.

Where every row has the same range and nothing is to scatter, the lanes stay with their rows.
"""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence

from relalg.backends.cpu.access import Positions, Slot
from relalg.backends.cpu.arithmetic import from_memory, in_memory
from relalg.backends.cpu.cells import VectorCells
from relalg.backends.cpu.common import poll
from relalg.backends.cpu.flow import cost
from relalg.backends.cpu.inner_loops.compaction import Queue
from relalg.backends.cpu.inner_loops.lane_sums import LaneSums, Spills
from relalg.backends.cpu.inner_loops.spread_ranges import groups, vectors_of
from relalg.backends.cpu.inner_loops.spread_rows import Hits, RowVectors
from relalg.backends.cpu.llvm import I32, I64, LlvmValue, constant
from relalg.backends.cpu.spread_parts import SpreadParts, guards
from relalg.backends.cpu.uniform import UniformCode
from relalg.backends.memory import BLOCK
from relalg.staging import ir

# In operations. Among the neighbours that an index finds, no branch can be predicted.
_WORTH_SKIPPING, _AMONG_NEIGHBOURS = 24, 96
_MOST_COPIED = 128


class SpreadLoops(UniformCode):
    """The part of the vector lowering that handles `Spread`."""

    _program: ir.Program
    _runs: dict[ir.Value, Positions]
    _invariant: set[ir.Value]

    @abstractmethod
    def _block(self, block: ir.Block) -> None:
        """Lower a block for the lanes that are on."""

    def _spread(self, node: ir.Spread) -> None:
        parts = self._services.spreads[node]
        if node.is_ordered:
            self._hit_by_hit(parts)
            return
        lanes, outer = self._lanes, (self._values, self._runs, self._cells)
        ranges, is_common = list(map(self._get, node.args)), self._is_common(node)
        self._values, self._runs = dict(self._values), dict(self._runs)
        with lanes.memory.scope(afresh=True), self._fn.when(self._fn.any(self._mask)):
            queue = Queue(lanes, [x.type for x in parts.queued]) if parts.queued else None
            if self._program.kind == "rows":
                self._row_by_row(parts, queue)
            elif is_common and not parts.end:
                self._number_by_number(parts, ranges, queue)
            else:
                self._group_by_group(parts, ranges, queue)
            if queue:
                self._run_queued(parts, queue.drain())
        self._values, self._runs, self._cells = outer

    def _is_common(self, node: ir.Spread) -> bool:
        """Whether all rows have one and the same range."""
        return len(node.args) == 2 and all(map(self._uniformity.is_uniform, node.args))

    def _slots(self, parts: SpreadParts) -> dict[ir.Value, Slot]:
        return {x: self._lanes.arguments.slot(x.column, x.slot) for x in parts.loads}

    def _number_by_number(
        self, parts: SpreadParts, ranges: Sequence[LlvmValue], queue: Queue | None
    ) -> None:
        fn, lanes = self._fn, self._lanes
        first, stop = (fn.cast("sext", fn.extract(x, 0), I64) for x in ranges)
        with fn.count(first, stop) as number, lanes.memory.scope():
            self._values[parts.spread.number] = lanes.splat(fn.cast("trunc", number, I32))
            for load, slot in self._slots(parts).items():
                address = fn.offset(slot.base, number, slot.packing.stride)
                value = fn.load(in_memory(slot.type), fn.offset(address, slot.packing.offset))
                self._values[load] = lanes.splat(from_memory(fn, value, slot.type))
            self._block(parts.start)
            self._spread_body(parts, parts.body, queue)
        poll(lanes, self._services.budget, fn.binary("sub", stop, first))

    def _hand_over(
        self, parts: SpreadParts, block: ir.Block
    ) -> tuple[dict[ir.Value, LlvmValue], Spills, LaneSums]:
        """Put on the stack what the rows bring to their turns, so the lanes can hold numbers."""
        lanes = self._lanes
        inside = set(ir.walk(parts.spread.blocks[0]))
        used = {arg: None for each in ir.walk(block) for arg in each.args if arg not in inside}
        given = {x: self._values[x] for x in used if x in self._values and x not in self._invariant}
        spilled = Spills(lanes, given.values())
        reduced = [*dict(parts.spread.sums), *(x for pair in parts.spread.argmins for x in pair)]
        sums = LaneSums(lanes, parts.spread, {x: self._place(x) for x in reduced})
        self._runs, self._cells = {}, VectorCells(lanes)
        return given, spilled, sums

    def _scatter_sums(self, parts: SpreadParts) -> None:
        self._block(parts.end[:-1])
        for guard in guards(parts.end):
            with self._fn.when(self._fn.any(self._get(guard.args[0]))), self._lanes.memory.scope():
                self._block(guard.blocks[0])

    def _row_vectors(self, parts: SpreadParts) -> RowVectors:
        offsets = self._lanes.arguments.slot(parts.offsets, 0) if parts.offsets else None
        return RowVectors(self._lanes, [*map(self._get, parts.spread.args)], offsets, self._mask)

    def _begin_vector(self, parts: SpreadParts, at: LlvmValue, on: LlvmValue) -> None:
        rows, self._mask = self._lanes.consecutive(at, aligned=False), on
        self._values[parts.spread.number] = rows.vector
        for load, slot in self._slots(parts).items():
            self._values[load] = self._lanes.memory.load(slot, rows, None)
        self._block(parts.start)

    def _row_by_row(self, parts: SpreadParts, queue: Queue | None) -> None:
        lanes, vectors = self._lanes, self._row_vectors(parts)
        given, spilled, sums = self._hand_over(parts, parts.body)
        with vectors.rounds(), vectors.rows() as lane:
            splats = spilled.splats(lane)
            self._values |= {x: splats[vector] for x, vector in given.items()}
            sums.begin_turn(lane)
            with vectors.of(lane) as (at, on), lanes.memory.scope():
                self._begin_vector(parts, at, on)
                self._spread_body(parts, parts.body, queue)
                self._scatter_sums(parts)
            sums.end_turn(lane)
            poll(lanes, self._services.budget)
        sums.finish()

    def _hit_by_hit(self, parts: SpreadParts) -> None:
        fn, lanes, (guard,) = self._fn, self._lanes, parts.body
        going, outer = fn.variable(lanes.bit), (self._values, self._runs, self._cells)
        fn.store(self._mask, going)
        with fn.when(fn.any(self._mask)), (vectors := self._row_vectors(parts)).rounds(going):
            hits, self._values = Hits(lanes), dict(self._values)
            given, spilled, _ = self._hand_over(parts, parts.start)
            with vectors.rows() as lane, hits.listing(lane), lanes.memory.scope(afresh=True):
                splats = spilled.splats(lane)
                self._values |= {x: splats[vector] for x, vector in given.items()}
                with vectors.of(lane) as (at, on):
                    self._begin_vector(parts, at, on)
                    passed = fn.binary("and", on, self._get(guard.args[0]))
                    hits.add(lane, self._values[parts.spread.number], passed)
            self._values, self._runs, self._cells = outer
            with hits.turns(going) as (numbers, on), lanes.memory.scope():
                self._values[parts.spread.number], self._mask = numbers, on
                self._block(guard.blocks[0])
                left = fn.binary("xor", on, self._mask)
                fn.store(fn.binary("xor", fn.load(lanes.bit, going), left), going)
            poll(lanes, self._services.budget, lanes.width)
        self._mask = fn.load(lanes.bit, going)

    def _group_by_group(
        self, parts: SpreadParts, ranges: Sequence[LlvmValue], queue: Queue | None
    ) -> None:
        fn, lanes, (given, spilled, sums) = (
            self._fn,
            self._lanes,
            self._hand_over(parts, parts.body),
        )
        with (
            groups(lanes, ranges, self._mask) as (low, high, bounds),
            vectors_of(lanes, bounds, len(ranges) // 2, self._slots(parts)) as (
                numbers,
                on,
                loaded,
            ),
        ):
            self._values |= {parts.spread.number: numbers, **loaded}
            # A mask that has a register is kept across the turns. Others are cheaper to compute.
            self._mask = on = fn.let(on.type, f"freeze {on}") if lanes.width == BLOCK else on
            self._block(parts.start)
            for mask, body in self._versions(parts, numbers, on):
                self._mask = mask
                with fn.count(low, high) as lane, lanes.memory.scope():
                    splats, outer = spilled.splats(lane), self._values
                    self._values = outer | {x: splats[vector] for x, vector in given.items()}
                    sums.begin_turn(lane)
                    self._spread_body(parts, body, queue)
                    sums.end_turn(lane)
                    self._values = outer
            self._mask = on
            self._scatter_sums(parts)
        sums.finish()
        length = fn.cast("sext", fn.extract(fn.binary("sub", ranges[1], ranges[0]), 0), I64)
        poll(lanes, self._services.budget, fn.intrinsic("smax", length, constant(I64, 1)))

    def _versions(
        self, parts: SpreadParts, numbers: LlvmValue, on: LlvmValue
    ) -> Iterator[tuple[LlvmValue, ir.Block]]:
        """Yield the mask and the body, once for each branch that is to run them.

        In a long range nearly every vector is full, and past any bound that the body sets on its
        number. If nothing else would need a mask, those get a version with none.
        """
        fn, lanes, body, bound = self._fn, self._lanes, parts.body, None
        match body:
            case (ir.Op(name="le", args=(x, y)) as test, ir.If(blocks=(then, ())) as guard) if (
                y is parts.spread.number and guard.args == (test,) and x is self._program.row
            ):
                body, bound = then, self._get(x)
        if len(parts.spread.args) > 2 or any(x.blocks for x in body) or cost(body) > _MOST_COPIED:
            yield on, parts.body
            return
        fails = fn.binary("xor", on, 1)
        if bound is not None:
            is_early = fn.compare("sgt", bound, lanes.splat(fn.extract(numbers, 0)))
            fails = fn.binary("or", fails, is_early)
        masked, after = fn.label(), fn.label()
        fn.jump_unless(fn.binary("xor", fn.any(fails), 1), masked)
        yield constant(lanes.bit, 1), body
        fn.jump(after)
        fn.begin(masked)
        yield on, parts.body
        fn.fall_into(after)

    def _spread_body(self, parts: SpreadParts, body: ir.Block, queue: Queue | None) -> None:
        """Lower the body. The guards that it ends in narrow the mask, and mostly need no branch."""
        fn, block, entering = self._fn, body, self._mask
        least = _WORTH_SKIPPING if len(parts.spread.args) == 2 else _AMONG_NEIGHBOURS
        with contextlib.ExitStack() as stack:
            for guard in guards(body):
                self._block(block[:-1])
                (test,), block = guard.args, guard.blocks[0]
                self._mask = fn.binary("and", self._mask, self._get(test))
                if queue and guard is parts.compacted:
                    with queue.push(list(map(self._get, parts.queued)), self._mask) as full:
                        self._run_queued(parts, full)
                    break
                if cost(block) > least and not (queue or parts.spread.number in test.args):
                    stack.enter_context(fn.when(fn.any(self._mask)))
                    stack.enter_context(self._lanes.memory.scope())
            else:
                self._block(block)
        self._mask = entering

    def _run_queued(
        self,
        parts: SpreadParts,
        loop: contextlib.AbstractContextManager[tuple[list[LlvmValue], LlvmValue]],
    ) -> None:
        assert parts.compacted is not None
        lanes, outer = self._lanes, (self._values, self._runs, self._scalars, self._cells)
        with loop as (values, self._mask), lanes.memory.scope(afresh=True):
            self._values = self._values | dict(zip(parts.queued, values, strict=True))
            self._scalars = {x: y for x, y in self._scalars.items() if x not in parts.queued}
            self._runs, self._cells = {}, VectorCells(lanes)
            self._block(parts.compacted.blocks[0])
        self._values, self._runs, self._scalars, self._cells = outer
