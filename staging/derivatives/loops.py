"""The forward sweep of a block, and how the adjoint gets back to each turn of its loops.

A loop whose turns are tied only by sums runs again in its own order. Any other keeps what it
carries on a stack of fixed size. If it has more turns than fit, the stack holds checkpoints that
bisect the turns still to reverse, which takes about n log n turns in all.

Everything that an adjoint might need is saved. What it does not load is dead code.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from relalg.staging import ir
from relalg.staging.derivatives.activity import Activity
from relalg.staging.derivatives.drafts import Draft
from relalg.staging.derivatives.primal import Copy, new_array
from relalg.staging.derivatives.structured import Branch, Repeat, with_item
from relalg.staging.ir.types import Scalar, stored_as

_MOST_TURNS = 128  # that all get a place on the stack, if their number has a known bound
_CHECKPOINTS = 32  # enough to bisect any count
_FEWEST_CHECKPOINTS = 12  # of large arrays. Past 2,048 turns the work then grows faster
_ROOM = 4096  # elements, for the stack of the arrays that a loop changes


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
            self.records[loop] = _Stack(self, loop)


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
    """Copy elements. Each array is whole, or is a stack with the number of a place on it."""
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


class _Stack(Record):
    """Runs a loop, and saves the starts of its turns."""

    def __init__(self, sweep: Sweep, loop: Repeat) -> None:
        super().__init__(sweep, loop)
        self._tapes = self._short_tapes(sweep)
        arrays = [*{x.array: None for x in self._loads if x.array in self._stored}]
        arrays = [] if self._tapes else arrays
        most = self._activity.most_turns(loop)
        size = self._size = _stack_size(most, sum(array.length for array in arrays))
        self._fits = most is not None and most <= size
        self._values = [new_array(x.start.type, size, sweep.early) for x in loop.carried]
        self._arrays = {x: new_array(x.type, x.length * size, sweep.early) for x in arrays}
        self._numbers, self._rows = ir.LocalArray(Scalar.I32, size), None
        if isinstance(loop.head, ir.ForEach):
            self._rows = new_array(loop.head.row.type, size, sweep.early)
        self._count = sweep.early.variable(sweep.code.const(0))

        turn = Copy(self._activity, code := Draft(sweep.code), sweep)
        turn.tapes = {**turn.tapes, **self._tapes}
        state = sweep.open_loop(loop, turn)
        number = turn.turn_number(loop) if isinstance(loop.head, ir.For) else code.read(self._count)
        code.assign(self._count, code.op("add", number, 1))
        self._push(code, turn, number if self._fits else code.op("min", number, size - 1), number)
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
            room = max(_ROOM, _FEWEST_CHECKPOINTS * load.array.length)
            if len(nests[load]) < len(loops) or math.prod(n for _, n in nests[load]) > room:
                return {}
        return {
            load: _Tape(new_array(load.type, math.prod(n for _, n in nest), sweep.early), nest)
            for load, nest in nests.items()
        }

    def _push(self, code: Draft, turn: Copy, place: ir.Value, number: ir.Value) -> None:
        code.set_element(self._numbers, place, number)
        if self._rows and self._loop.item:
            code.set_element(self._rows, place, turn.get(self._loop.item))
        for stack, carried in zip(self._values, self._loop.carried, strict=True):
            code.set_element(stack, place, turn.get(carried.start))
        for array, stack in self._arrays.items():
            _move(code, array.length, (turn.array(array, filled=True), None), (stack, place))

    def _restore(self, code: Draft, again: Copy, place: ir.Value) -> list[ir.Value]:
        for array, stack in self._arrays.items():
            _move(code, array.length, (stack, place), (again.array(array), None))
        return [code.element(stack, place) for stack in self._values]

    def _item(self, turn: Copy, number: ir.Value) -> ir.Value | None:
        """The number of a counted loop in some turn."""
        head, code = self._loop.head, turn.code
        if not isinstance(head, ir.For):
            return None
        distance = code.op("mul", code.cast(number, stored_as(head.number.type)), head.step)
        return code.op("add", turn.get(head.args[0]), distance)

    @contextlib.contextmanager
    def turns(self, outer: Copy) -> Iterator[Sweep]:
        loop, again, code = self._loop, self._again(outer), outer.code
        tapes = {load: replace(tape, is_filled=True) for load, tape in self._tapes.items()}
        again.tapes = {**again.tapes, **tapes}
        last: ir.Value = code.const((loop.count or 0) - 1)
        if loop.count is None:
            last = code.op("sub", code.read(self._count), 1)
        top = code.variable(code.op("select", code.op("lt", last, self._size), last, 0))
        with code.each(last, -1, -1) as (inner, number):
            place = number
            if not self._fits:
                reached = inner.element(self._numbers, inner.read(top))
                with inner.only_if(inner.op("ne", reached, number)) as behind:
                    self._advance(behind, again, top, reached, number)
                inner.assign(top, inner.op("sub", place := inner.read(top), 1))
            starts = self._restore(inner, again, place)
            turn = Sweep(self._activity, inner, again, loop)
            row = self._rows and inner.element(self._rows, place)
            turn.bind(loop, row or self._item(turn, number), starts)
            turn.write(loop.blocks[0], (loop, 0))
            yield turn

    def _advance(
        self, code: Draft, again: Copy, top: ir.Variable, first: ir.Value, last: ir.Value
    ) -> None:
        """Run on from the checkpoint at the top, and push some more, ending with that of `last`."""
        loop, place, label = self._loop, code.read(top), ir.Label()
        state = [code.variable(x) for x in self._restore(code, again, place)]
        code.assign(top, code.op("sub", place, 1))
        due, scope = code.variable(first), Draft(code)
        with self._turns_between(scope, again, first, last) as (inner, number, row):
            turn = Copy(self._activity, inner, again)
            turn.bind(loop, row or self._item(turn, number), [inner.read(x) for x in state])
            with inner.only_if(inner.op("eq", number, inner.read(due))) as push:
                push.assign(top, place := push.op("add", push.read(top), 1))
                self._push(push, turn, place, number)
                left, free = push.op("sub", last, number), push.op("sub", self._size - 1, place)
                far = push.op("select", push.op("eq", free, 1), left, push.op("shr", left, 1))
                step = push.op("select", push.op("le", left, free), push.const(1), far)
                push.assign(due, push.op("add", number, step))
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


def _stack_size(most_turns: int | None, elements: int) -> int:
    """How many turns to keep, each of which has arrays of so many `elements`."""
    fitting = max(_ROOM // max(elements, 1), _FEWEST_CHECKPOINTS)
    if most_turns is not None and most_turns <= min(fitting, _MOST_TURNS):
        return max(most_turns, 1)
    return min(fitting, _CHECKPOINTS)
