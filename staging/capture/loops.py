"""Stages `for` and `while`: unrolled over Python values, and as real loops over symbolic ones.

Each method that drives a loop is a generator, and the user's body runs at each of its yields. A
real loop's body is staged again until the forms of its loop-carried names reach a fixed point.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import GeneratorType
from typing import Any

from relalg.staging import ir
from relalg.staging.capture.assigning_tests import opposite
from relalg.staging.capture.calls import special
from relalg.staging.capture.frame import Consumer, Frame, Names, revive
from relalg.staging.capture.ranges import Range
from relalg.staging.errors import StagingError
from relalg.staging.ir.types import Scalar
from relalg.staging.source import here
from relalg.staging.tracing import forms
from relalg.staging.tracing.bounds import is_exact
from relalg.staging.tracing.merge_points import Carrier, MergePoint
from relalg.staging.tracing.rows import QueryRows, visiting
from relalg.staging.tracing.symbols import Truth, Weak, node_of
from relalg.staging.tracing.trace import MustUnrollError, Trace, const, op

LONG_RANGE = 16  # more turns than this are tried as a real loop
_MANY_COPIES = 256  # and so are fewer, where nested ranges would make more copies than this
_MOST_TURNS = 2**44  # no run takes more, so `range(sys.maxsize)` stays far from overflow
_MAX_ROUNDS = 50
_ONLY_INSIDE = forms.Unset("is set only inside a loop, which may not have run. Set it first")


def _length(span: range) -> int:
    """The length of a range. `len` refuses to go beyond 64 bits."""
    return max(-((span.start - span.stop) // span.step), 0)


@contextlib.contextmanager
def _forever(trace: Trace) -> Iterator[None]:
    position = here()
    trace.open(repeats=True)
    yield
    trace.emit(ir.Loop(position=position), trace.close())
    trace.alive = False


class LoopStatement:
    """One execution of a `for` or `while` statement in rewritten code."""

    def __init__(self, frame: Frame, rebound: Names, partly: Names) -> None:
        self._frame, self._trace = frame, frame.trace
        self._state = frame.state([*rebound, *frame.values_among(partly)])
        self._exit = self._next = self._open()

    def _open(self) -> MergePoint:
        self._frame.merge_points.append(MergePoint(self._trace))
        return self._frame.merge_points[-1]

    def _merge(self, point: MergePoint) -> None:
        self._frame.merge_points.remove(point)
        if not point.edges:  # no jump was made
            return
        point.arrive(self._state.read())
        trivial, merged = point.is_trivial, point.close()
        if merged is not None and not trivial:
            self._state.write(merged)

    def break_(self) -> None:
        self._exit.arrive(self._state.read(), jump=True)

    def continue_(self) -> None:
        self._next.arrive(self._state.read(), jump=True)

    def close(self) -> None:
        self._merge(self._exit)
        revive(self._trace, self._exit.born)

    def _turn(self, item: Any) -> Iterator[Any]:
        self._next = self._open()
        yield item
        self._merge(self._next)

    def over(self, items: Iterable[Any] | QueryRows) -> Iterator[Any]:
        if isinstance(items, QueryRows):
            return self._query(items)
        if isinstance(items, Range):
            return self._counted(items)
        if isinstance(items, range) and self._worth_rolling(items):
            return self._rolled(items)
        return self._unrolled(items)

    def _unrolled(self, items: Any) -> Iterator[Any]:
        trace, method = self._trace, special(items, "__iter__")
        iterator = method() if method else iter(items)
        trace.reads.iterated(iterator if method else items)
        if isinstance(iterator, QueryRows | Range):
            yield from self.over(iterator)
            return
        if iterator is items or method:
            trace.objects.change(iterator)
        frame = iterator.gi_frame if isinstance(iterator, GeneratorType) else None
        consumer, outer = Consumer(frame, self._state.cells), trace.copies
        del frame  # from Python 3.12 on it comes to refer to this one, which would make a cycle
        copies = outer * max(_length(items) if isinstance(items, range) else 1, 1)
        while trace.alive or consumer.entangled:
            trace.consumer = consumer
            item = next(iterator, forms.NOTHING)
            trace.consumer = None
            if item is forms.NOTHING:
                break
            trace.copies = copies
            yield from self._turn(item)
            trace.copies = outer
        consumer.cells = []
        if not all(point.is_trivial for point in trace.jumps_since(self._exit.born)):
            trace.objects.freeze(iterator)  # the rows that jumped have left items in it

    def until(self, test: Callable[[], Truth | bool]) -> Iterator[None]:
        """Run turns in Python, until the test or a jump depends on the row."""
        trace = self._trace
        while trace.alive and not trace.jumps_since(self._exit.born):
            rewind, before = trace.checkpoint(), self._state.read()
            known = test()
            if isinstance(known, Truth):
                rewind()
                self._state.write(before)
                break
            if not known:
                return
            yield from self._turn(None)
        if trace.alive:
            yield from self._tested(lambda done: self._leave_unless(test(), done))

    def _leave_unless(self, test: Truth | bool, done: MergePoint) -> None:
        branch = self._frame.branch(())
        if branch.test(opposite(test)):
            done.arrive(self._state.read(), jump=True)
        branch.close()

    def _tested(
        self,
        begin: Callable[[MergePoint], Any],
        end: Callable[[MergePoint], None] | None = None,
        *,
        exact: bool = False,
    ) -> Iterator[Any]:
        """A real loop, which `begin` or `end` of a turn leaves by jumping to `done`."""
        done = self._open()
        yield from self._carried(
            lambda: _forever(self._trace), lambda _: begin(done), end and (lambda: end(done)), exact
        )
        self._merge(done)

    def _query(self, rows: QueryRows) -> Iterator[Any]:
        trace = self._trace
        facts = trace.facts
        yield from self._carried(lambda: visiting(trace, rows), lambda row: row, None, exact=False)
        trace.facts &= facts
        self._state.write(self._carrier.read())

    def _variable(
        self, start: ir.Value, values: range | None = None
    ) -> Callable[[Callable[[ir.Value], ir.Value]], ir.Value]:
        """A function that reads a new variable, and then sets it to what follows from that."""
        trace, variable, position = self._trace, ir.Variable(start.type, values), here()
        trace.emit(ir.Assign(variable, args=(start,), position=position))

        def advance(following: Callable[[ir.Value], ir.Value]) -> ir.Value:
            value = trace.emit(ir.Read(variable.type, variable, position=position))
            trace.emit(ir.Assign(variable, args=(following(value),), position=position))
            return value

        return advance

    def _counted(self, span: Range) -> Iterator[Any]:
        first, step, test, is_nonempty = span.progression()
        advance, goes_on = self._variable(first), is_nonempty and self._variable(is_nonempty)

        def begin(done: MergePoint) -> Any:
            index = advance(lambda number: op("add", number, step))
            inside = goes_on(lambda _: test(index)) if goes_on else test(index)
            self._leave_unless(Truth(inside), done)
            return Weak(index)

        return self._tested(begin)

    def _worth_rolling(self, span: range) -> bool:
        frame, trace = self._frame, self._trace
        if (frame.is_generator and frame.consumer is None) or not span[1:]:
            return False
        reached = max(abs(span.start), abs(span[:_MOST_TURNS][-1]))
        if reached >= 2**62 or abs(span[-1]) >= 2**63 or here() in trace.hints.unrolled:
            return False
        return _length(span) > LONG_RANGE or _length(span) * trace.copies > _MANY_COPIES

    def _rolled(self, span: range) -> Iterator[Any]:
        """Try a real loop. If anything fails, staging starts over and unrolls this range."""
        trace, position, oldest = self._trace, here(), self._trace.oldest_used
        trace.rolling.append(position)
        trace.rolled[position] = _length(span)
        trace.oldest_used = start = ir.tick()
        advance, step = self._variable(const(Scalar.I64, span.start), span), span.step
        low, high = sorted((span[0], span[-1]))
        indices: list[Any] = []

        def begin(_: MergePoint) -> Any:
            index = advance(lambda number: op("add", number, const(Scalar.I64, step)))
            indices.append(Weak(index, exact=True, bounds=(low, high)))
            return indices[-1]

        yield from self._tested(
            begin, lambda done: self._leave_unless(indices[-1] != span[-1], done), exact=True
        )
        if trace.oldest_used >= start:
            raise MustUnrollError("the loop touches no symbolic value, so it is plain Python")
        trace.oldest_used = min(oldest, trace.oldest_used)
        trace.rolling.pop()

    def _carried(
        self,
        looping: Callable[[], AbstractContextManager[Any]],
        begin: Callable[[Any], Any],
        end: Callable[[], None] | None,
        exact: bool,
    ) -> Iterator[Any]:
        """Stage a real loop's body repeatedly, until the carried names' forms stop changing."""
        trace, entry, known = self._trace, self._state.read(), self._trace.facts
        shapes = [
            _ONLY_INSIDE if isinstance(x, forms.Unset) else forms.loosen(forms.Same(x, trace.facts))
            for x in entry
        ]
        for _ in range(_MAX_ROUNDS):
            rewind, facts = trace.checkpoint(), trace.facts
            self._carrier = carrier = Carrier(shapes)
            with trace.inside(trace.draft, known):
                carrier.assign(entry)
            with looping() as row:
                values = carrier.read()
                for part, first in zip(carrier.split(values), carrier.split(entry), strict=True):
                    if exact and isinstance(part, Weak) and node_of(part).type is Scalar.I64:
                        part.exact = is_exact(first)
                self._state.write(values)
                item = begin(row)
                if trace.alive:
                    yield from self._turn(item)
                if trace.alive and end is not None:
                    end()
                unified, kept = shapes, facts & trace.facts if trace.alive else facts
                if trace.alive:
                    values = self._state.read()
                    found = (forms.form_of(value, trace.facts) for value in values)
                    unified = list(map(forms.unify, shapes, found))
                    if unified == shapes:
                        carrier.assign(values)
            if unified == shapes and kept == facts:
                return
            rewind()
            shapes, trace.facts = unified, kept  # a turn that writes a key undoes its test
        raise StagingError("the types of this loop's variables change with every turn")
