"""The forward sweep of a block, and how the adjoint gets back to each turn of its loops.

A loop whose turns are tied only by sums runs again in its own order. Any other keeps what it
carries, for a span of turns. If it makes more, each earlier span is run again from a stack of
checkpoints that bisect the turns still to reverse. That takes about n log n turns in all.

Everything that an adjoint might need is saved. What it does not load is dead code.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from relalg.staging import ir
from relalg.staging.derivatives.activity import Activity
from relalg.staging.derivatives.drafts import Draft
from relalg.staging.derivatives.primal import Copy, new_array
from relalg.staging.derivatives.structured import with_item
from relalg.staging.ir.regions import Branch, Repeat
from relalg.staging.ir.types import Scalar, stored_as

_ROOM = 4096  # elements, for what the turns of one loop start from
_FEWEST_KEPT = 12  # turns, however large those are
_SPAN = 32  # turns, unless all are known to fit. It is a power of two
_CHECKPOINTS = 24  # enough to bisect some 2**29 turns. Past that the work grows faster


class Sweep(Copy):
    """A copy of the block of `region` that its adjoint will follow.

    What the sweep saves is first set at `early`, which both can see.
    """

    def __init__(
        self,
        activity: Activity,
        code: Draft,
        outer: Copy | None = None,
        region: ir.Node | None = None,
        early: Draft | None = None,
    ) -> None:
        super().__init__(activity, code, outer)
        self.region, self.early = region, early or self.start
        self.sides: dict[tuple[Branch, int], Sweep] = {}
        self.records: dict[Repeat, Record] = {}

    def side(self, branch: Branch, k: int) -> Copy:
        if branch not in self.activity.active or self.activity.is_recomputed(branch, self.region):
            return super().side(branch, k)
        side = Sweep(self.activity, Draft(self.code), self, self.region, self.early)
        self.sides[branch, k] = side
        return side

    def repeat(self, loop: Repeat) -> None:
        if loop not in self.activity.active:
            super().repeat(loop)
        elif self.activity.is_unordered(loop):
            self.records[loop] = Record(self, loop)
            super().repeat(loop)
        else:
            self.records[loop] = _Spans(self, loop)


class Record:
    """Snapshots of the arrays that a loop starts from, so that it can run again."""

    def __init__(self, sweep: Sweep, loop: Repeat) -> None:
        self._loop, self._activity, flow = loop, sweep.activity, sweep.activity.flow
        accesses = sweep.activity.outer_accesses(loop)
        self._stored = [*{x.array: None for x in accesses if isinstance(x, ir.StoreElement)}]
        self._loads = [
            x for x in accesses if isinstance(x, ir.LoadElement) and x not in sweep.tapes
        ]
        self._snapshots: dict[ir.LocalArray, ir.LocalArray] = {}
        later = range(flow.spans[loop].start, flow.spans[sweep.region].stop)
        for array in dict.fromkeys(x.array for x in self._loads):
            if any(place in later for place in flow.stores[array]):
                self._snapshots[array] = new_array(array.type, array.length, sweep.early)
                source = sweep.array(array, filled=True)
                _move(sweep.code, array.length, (source, None), (self._snapshots[array], None))

    def _again(self, outer: Copy) -> Copy:
        """Where the loop runs again. It changes no array of the forward sweep."""
        again = Copy(self._activity, outer.code, outer)
        again.reports = False
        again.declare([array for array in self._stored if array not in self._snapshots])
        again.arrays |= self._snapshots
        return again

    @contextlib.contextmanager
    def turns(self, outer: Copy) -> Iterator[Sweep]:
        """The forward sweep of each turn, in an order that suits the adjoint."""
        loop, again = self._loop, self._again(outer)
        turn = Sweep(self._activity, Draft(again.code), again, loop)
        state = again.open_loop(loop, turn)
        turn.write(loop.blocks[0], (loop, 0))
        yield turn
        again.close_loop(loop, turn, state)


def _move(
    code: Draft,
    length: int,
    source: tuple[ir.LocalArray, ir.Value | None],
    target: tuple[ir.LocalArray, ir.Value | None],
) -> None:
    """Copy elements. Each array is whole, or has many copies and the place of one."""
    starts = [code.op("mul", x, length) if x else code.const(0) for _, x in (source, target)]
    with code.each(0, length) as (inner, index):
        old, new = (inner.op("add", start, index) for start in starts)
        inner.set_element(target[0], new, inner.element(source[0], old))


@dataclass(frozen=True)
class _Tape:
    """An element for each turn of the counted `loops` round a load, with their most turns."""

    array: ir.LocalArray
    loops: Sequence[tuple[Repeat, int]]
    is_filled: bool = False

    def load(self, copy: Copy, node: ir.LoadElement) -> ir.Value:
        code = copy.code
        index = copy.turn_number(self.loops[0][0])
        for loop, turns in self.loops[1:]:
            index = code.op("add", code.op("mul", index, turns), copy.turn_number(loop))
        if self.is_filled:
            return code.element(self.array, index)
        code.set_element(self.array, index, value := copy.copy(node))
        return value


class _States:
    """Room for what `size` turns of a loop start from, with these of the arrays that it changes."""

    def __init__(
        self, loop: Repeat, arrays: Sequence[ir.LocalArray], size: int, early: Draft
    ) -> None:
        self.size = size
        self._values = [new_array(x.start.type, size, early) for x in loop.carried]
        self._arrays = {x: new_array(x.type, x.length * size, early) for x in arrays}

    def save(self, code: Draft, place: ir.Value, copy: Copy, values: Iterable[ir.Value]) -> None:
        for saved, value in zip(self._values, values, strict=True):
            code.set_element(saved, place, copy.get(value))
        for array, saved in self._arrays.items():
            _move(code, array.length, (copy.array(array, filled=True), None), (saved, place))

    def restore(self, code: Draft, place: ir.Value, copy: Copy) -> list[ir.Value]:
        for array, saved in self._arrays.items():
            _move(code, array.length, (saved, place), (copy.array(array), None))
        return [code.element(saved, place) for saved in self._values]


class _Spans(Record):
    """Runs a loop, and keeps the starts of the turns in its last span."""

    def __init__(self, sweep: Sweep, loop: Repeat) -> None:
        super().__init__(sweep, loop)
        self._tapes, early = self._short_tapes(sweep), sweep.early
        arrays = [*{x.array: None for x in self._loads if x.array in self._stored}]
        arrays = [] if self._tapes else arrays
        used = {x for node in ir.walk((loop,)) for x in node.args}
        elements = sum(x.length for x in arrays) + sum(x.start in used for x in loop.carried)
        fitting = max(_ROOM // max(elements, 1), _FEWEST_KEPT)
        most = self._activity.most_turns(loop)
        if most is not None and most <= fitting:
            size, self._checkpoints = max(most, 1), None
        else:
            size = min(1 << (fitting.bit_length() - 1), _SPAN)
            self._checkpoints = _States(loop, arrays, min(fitting, _CHECKPOINTS), early)
        self._span, self._rows = _States(loop, arrays, size, early), None
        if isinstance(loop.head, ir.ForEach):
            self._rows = new_array(loop.head.row.type, size, early)
        self._count = early.variable(sweep.code.const(0))

        if self._checkpoints:
            initial = (x.initial for x in loop.carried)
            self._checkpoints.save(sweep.code, sweep.code.const(0), sweep, initial)
        turn = Copy(self._activity, code := Draft(sweep.code), sweep)
        turn.tapes = {**turn.tapes, **self._tapes}
        state = sweep.open_loop(loop, turn)
        number = turn.turn_number(loop) if isinstance(loop.head, ir.For) else code.read(self._count)
        code.assign(self._count, code.op("add", number, 1))
        self._keep(code, turn, number)
        turn.write(loop.blocks[0], (loop, 0))
        sweep.close_loop(loop, turn, state)

    def _short_tapes(self, sweep: Sweep) -> dict[ir.Node, _Tape]:
        """Tapes of all that the loop loads from the arrays that it changes, if they are small.

        A turn seldom changes much of an array, so that is less work than saving the whole.
        """
        flow, nests = self._activity.flow, dict[ir.LoadElement, list[tuple[Repeat, int]]]()
        for load in (x for x in self._loads if x.array in self._stored):
            inside = (x for x, _ in flow.sides[load][flow.depth(self._loop) :])
            loops = [(x, self._activity.most_turns(x)) for x in inside if isinstance(x, Repeat)]
            nests[load] = [(x, max(turns, 1)) for x, turns in loops if turns is not None]
            room = max(_ROOM, _FEWEST_KEPT * load.array.length)
            if len(nests[load]) < len(loops) or math.prod(n for _, n in nests[load]) > room:
                return {}
        return {
            load: _Tape(new_array(load.type, math.prod(n for _, n in nest), sweep.early), nest)
            for load, nest in nests.items()
        }

    def _keep(self, code: Draft, turn: Copy, number: ir.Value) -> None:
        place = code.op("and", number, self._span.size - 1) if self._checkpoints else number
        self._span.save(code, place, turn, (x.start for x in self._loop.carried))
        if self._rows and self._loop.item:
            code.set_element(self._rows, place, turn.get(self._loop.item))

    def _item(self, turn: Copy, number: ir.Value) -> ir.Value | None:
        """The number of a counted loop in some turn."""
        head, code = self._loop.head, turn.code
        if not isinstance(head, ir.For):
            return None
        distance = code.op("mul", code.cast(number, stored_as(head.number.type)), head.step)
        return code.op("add", turn.get(head.args[0]), distance)

    @contextlib.contextmanager
    def turns(self, outer: Copy) -> Iterator[Sweep]:
        loop, again, code, size = self._loop, self._again(outer), outer.code, self._span.size
        tapes = {load: replace(tape, is_filled=True) for load, tape in self._tapes.items()}
        again.tapes = {**again.tapes, **tapes}
        last: ir.Value = code.const((loop.count or 0) - 1)
        if loop.count is None:
            last = code.op("sub", code.read(self._count), 1)
        with contextlib.ExitStack() as blocks:
            first: ir.Value = code.const(0)
            if self._checkpoints:
                code, first = blocks.enter_context(self._spans(code, again, last))
            if size > _SPAN or (loop.count is not None and not self._checkpoints):
                code, place = blocks.enter_context(code.each(last, -1, -1))
            else:  # rows that run side by side then load from one place, which is quicker
                code, place = blocks.enter_context(code.each(size - 1, -1, -1))
                has_run = code.op("le", code.op("add", first, place), last)
                code = blocks.enter_context(code.only_if(has_run))
            starts = self._span.restore(code, place, again)
            turn = Sweep(self._activity, code, again, loop)
            row = self._rows and code.element(self._rows, place)
            turn.bind(loop, row or self._item(turn, code.op("add", first, place)), starts)
            turn.write(loop.blocks[0], (loop, 0))
            yield turn

    @contextlib.contextmanager
    def _spans(self, code: Draft, again: Copy, last: ir.Value) -> Iterator[tuple[Draft, ir.Value]]:
        """Have each span kept in turn, from the last, and give the number of its first turn."""
        assert self._checkpoints
        size, numbers = self._span.size, ir.LocalArray(Scalar.I32, self._checkpoints.size)
        code.set_element(numbers, code.const(0), code.const(0))
        top, final = code.variable(code.const(0)), code.op("and", last, -size)
        with code.each(final, -1, -size) as (inner, first):
            with inner.only_if(inner.op("ne", first, final)) as earlier:
                self._advance(earlier, again, numbers, top, first)
            yield inner, first

    def _advance(
        self, code: Draft, again: Copy, numbers: ir.LocalArray, top: ir.Variable, goal: ir.Value
    ) -> None:
        """Pop a checkpoint, and run on from it to keep the span that starts at `goal`.

        Each checkpoint on the way halves what is left, or is at the next span if all those fit.
        """
        loop, checkpoints, size = self._loop, self._checkpoints, self._span.size
        assert checkpoints
        place, label, shift = code.read(top), ir.Label(), size.bit_length() - 1
        state = [code.variable(x) for x in checkpoints.restore(code, place, again)]
        first, last = code.element(numbers, place), code.op("add", goal, size - 1)
        code.assign(top, code.op("sub", place, 1))
        due, scope = code.variable(first), Draft(code)
        with self._turns_between(scope, again, first, last) as (inner, number, row):
            turn = Copy(self._activity, inner, again)
            turn.bind(loop, row or self._item(turn, number), [inner.read(x) for x in state])
            is_due = inner.op("eq", number, inner.read(due))
            with inner.only_if(inner.op("and", is_due, inner.op("lt", number, goal))) as push:
                push.assign(top, place := push.op("add", push.read(top), 1))
                push.set_element(numbers, place, number)
                checkpoints.save(push, place, turn, (x.start for x in loop.carried))
                left = push.op("shr", push.op("sub", goal, number), shift)
                free = push.op("sub", checkpoints.size - 1, place)
                far = push.op("select", push.op("eq", free, 0), left, push.op("shr", left, 1))
                step = push.op("select", push.op("le", left, push.op("add", free, 1)), 1, far)
                push.assign(due, push.op("add", number, push.op("mul", step, size)))
            with inner.only_if(inner.op("le", goal, number)) as kept:
                self._keep(kept, turn, number)
            with inner.only_if(inner.op("eq", number, last)) as done:
                done.leave(label)
            turn.write(loop.blocks[0], (loop, 0))
            turn.assign(state, [x.end for x in loop.carried])
        code.enclose(ir.Scope(label), scope)

    @contextlib.contextmanager
    def _turns_between(
        self, code: Draft, again: Copy, first: ir.Value, last: ir.Value
    ) -> Iterator[tuple[Draft, ir.Value, ir.Value | None]]:
        """A query has no way into its middle, so it skips the rows before `first`."""
        head = self._loop.head
        if not isinstance(head, ir.ForEach):
            with code.each(first, code.op("add", last, 1)) as (inner, number):
                yield inner, number, None
            return
        counter, body, row = code.variable(code.const(0)), Draft(code), ir.Input(head.row.type)
        body.assign(counter, body.op("add", number := body.read(counter), 1))
        with body.only_if(body.op("le", first, number)) as inner:
            yield inner, number, row
        code.enclose(with_item(head, row, again.args(head)), body)
