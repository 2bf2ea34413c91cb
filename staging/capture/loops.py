"""Stages `for` and `while`: unrolled over Python values, and as real loops over symbolic ones.

Each method that drives a loop is a generator, and the user's body runs at each of its yields. A
real loop's body is staged again until the forms of its loop-carried names reach a fixed point.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import GeneratorType
from typing import Any, TypeAlias

from relalg.staging import ir
from relalg.staging.capture import effects, rolling
from relalg.staging.capture.assigning_tests import opposite
from relalg.staging.capture.calls import special
from relalg.staging.capture.frame import Consumer, Frame, Names, revive
from relalg.staging.capture.ranges import Range
from relalg.staging.errors import StagingError
from relalg.staging.ir.types import Scalar
from relalg.staging.source import here
from relalg.staging.tracing import forms
from relalg.staging.tracing.arrays import Variable
from relalg.staging.tracing.bounds import is_exact
from relalg.staging.tracing.indexing import part
from relalg.staging.tracing.merge_points import Carrier, MergePoint
from relalg.staging.tracing.rows import RowLoop
from relalg.staging.tracing.stored import LARGE
from relalg.staging.tracing.symbols import Composite, InArrays, Truth, Weak, node_of
from relalg.staging.tracing.trace import MustUnrollError, Trace, Turn, const, op

_Looping: TypeAlias = Callable[[], AbstractContextManager[Any]]

_MAX_ROUNDS = 50
_ONLY_INSIDE = forms.Unset("is set only inside a loop, which may not have run. Set it first")


@contextlib.contextmanager
def _forever(trace: Trace) -> Iterator[None]:
    position = here()
    trace.open(repeats=True)
    yield
    trace.emit(ir.Loop(position=position), trace.close())
    trace.alive = False


@contextlib.contextmanager
def _counting(trace: Trace, first: ir.Value, stop: ir.Value, step: int) -> Iterator[ir.Value]:
    position = here()
    number = ir.Input(Scalar.I64, position=position)
    trace.open(repeats=True)
    yield number
    trace.emit(ir.For(number, step, args=(first, stop), position=position), trace.close())


def is_long_vector(items: object) -> bool:
    """Whether a loop over a vector or an array may as well count through its parts."""
    if not isinstance(items, Composite) or not isinstance(items.__parts__, InArrays):
        return False
    is_ours = isinstance(items, Iterable) and not special(items, "__iter__")
    return is_ours and len(items.__shape__()) == 1 and len(items.__parts__) > LARGE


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
        self._trace.turns.pop(self, None)
        self._merge(self._exit)
        revive(self._trace, self._exit.born)

    def _turn(self, item: Any) -> Iterator[Any]:
        self._next = self._open()
        yield item
        self._merge(self._next)

    def over(self, items: Iterable[Any] | RowLoop) -> Iterator[Any]:
        if isinstance(items, RowLoop):
            return self._rows(items)
        if isinstance(items, Range):
            return self._counted(items)
        if isinstance(items, range):
            return self._ranged(items, lambda number: number)
        if isinstance(items, Composite) and is_long_vector(items):
            return self._ranged(range(len(items.__parts__)), functools.partial(part, items))
        return self._unrolled(items)

    def _ranged(self, span: range, pick: Callable[[Any], Any]) -> Iterator[Any]:
        """A loop that takes `pick(number)` for each number of a plain range."""
        frame, trace, position = self._frame, self._trace, here()
        may_roll = rolling.can_count(span) and position not in trace.hints.unrolled
        is_collected = frame.is_generator and frame.consumer is None
        may_roll &= not is_collected
        if may_roll and rolling.is_rolled_at_once(trace, span):
            yield from self._rolled(span, pick)
            return
        trial, before = rolling.Trial(trace, span, may_roll=may_roll), self._state.read()
        turn = trace.turns[self] = trial.turn
        for number in span:
            turn.is_on_trial = trial.is_open
            turn.copies = 1 if trial.is_open else rolling.length(span)
            yield from self._turn(pick(number))
            turn.number += 1
            if trial.is_too_costly():
                del trace.turns[self]
                trial.forget(before, self._state.read())
                self._state.write(before)
                yield from self._rolled(span, pick)
                return
            if not trace.alive:
                break
        del trace.turns[self]
        trial.report(is_collected=is_collected)

    def _unrolled(self, items: Any) -> Iterator[Any]:
        trace, method = self._trace, special(items, "__iter__")
        iterator = method() if method else iter(items)
        trace.reads.iterated(iterator if method else items)
        if isinstance(iterator, RowLoop | Range):
            yield from self.over(iterator)
            return
        if iterator is items or method:
            effects.advance(iterator)
        frame = iterator.gi_frame if isinstance(iterator, GeneratorType) else None
        consumer = Consumer(frame, self._state.cells)
        del frame  # from Python 3.12 on it comes to refer to this one, which would make a cycle
        turn = trace.turns[self] = Turn(here(), trace.work)
        while trace.alive or consumer.entangled:
            trace.consumer = consumer
            item = next(iterator, forms.NOTHING)
            trace.consumer = None
            if item is forms.NOTHING:
                break
            if isinstance(iterator, GeneratorType):  # it may stage one turn several times
                turn.number = ir.tick()
            yield from self._turn(item)
            turn.number += 1
        consumer.cells = []
        if not isinstance(iterator, GeneratorType):
            rolling.report(trace, turn, f"it is over a {type(items).__name__}, and not a range")
        if not all(point.is_trivial for point in trace.jumps_since(self._exit.born)):
            trace.objects.freeze(iterator)  # the rows that jumped have left items in it

    def until(self, test: Callable[[], Truth | bool]) -> Iterator[None]:
        """Run turns in Python, until the test or a jump depends on the row."""
        trace = self._trace
        turn = trace.turns[self] = Turn(here(), trace.work)
        while trace.alive and not trace.jumps_since(self._exit.born):
            rewind, before = trace.checkpoint(), self._state.read()
            known = test()
            if isinstance(known, Truth):
                rewind()
                self._state.write(before)
                break
            if not known:
                rolling.report(trace, turn, "its test is plain Python. Use a range")
                return
            yield from self._turn(None)
            turn.number += 1
        if trace.alive:
            yield from self._tested(lambda done: self._leave_unless(test(), done))

    def _leave_unless(self, test: Truth | bool, done: MergePoint) -> None:
        branch = self._frame.branch(())
        if branch.test(opposite(test)):
            done.arrive(self._state.read(), jump=True)
        branch.close()

    def _tested(self, begin: Callable[[MergePoint], Any], *, exact: bool = False) -> Iterator[Any]:
        """A real loop, which `begin` of a turn leaves by jumping to `done`."""
        done = self._open()
        yield from self._carried(lambda: _forever(self._trace), lambda _: begin(done), exact=exact)
        self._merge(done)

    def _rows(self, rows: RowLoop) -> Iterator[Any]:
        return self._perhaps_never(lambda: rows.__visit__(self._trace), lambda row: row)

    def _perhaps_never(
        self, looping: _Looping, begin: Callable[[Any], Any], *, exact: bool = False
    ) -> Iterator[Any]:
        """A real loop that ends by itself, and may make no turn."""
        trace, facts, entry = self._trace, self._trace.facts, self._state.read()
        yield from self._carried(looping, begin, exact=exact)
        trace.alive = True
        trace.facts &= facts
        self._state.write(self._read(entry, exact=exact))

    def _variable(self, start: ir.Value) -> Callable[[Callable[[ir.Value], ir.Value]], ir.Value]:
        """A function that reads a new variable, and then sets it to what follows from that."""
        variable = Variable(start)

        def advance(following: Callable[[ir.Value], ir.Value]) -> ir.Value:
            variable.set(following(value := variable.get()))
            return value

        return advance

    def _counted(self, span: Range) -> Iterator[Any]:
        first, step, test, is_nonempty, stop = span.progression()
        if stop is not None and isinstance(step, ir.Const) and step.value:
            looping = functools.partial(_counting, self._trace, first, stop, int(step.value))
            return self._perhaps_never(looping, span.number, exact=span.is_exact)
        advance, goes_on = self._variable(first), is_nonempty and self._variable(is_nonempty)

        def begin(done: MergePoint) -> Any:
            index = advance(lambda number: op("add", number, step))
            inside = goes_on(lambda _: test(index)) if goes_on else test(index)
            self._leave_unless(Truth(inside), done)
            return span.number(index)

        return self._tested(begin, exact=span.is_exact)

    def _rolled(self, span: range, pick: Callable[[Any], Any]) -> Iterator[Any]:
        """Try a real loop. If anything fails, staging starts over and unrolls this range."""
        trace, position, oldest = self._trace, here(), self._trace.oldest_used
        trace.rolling.append(position)
        trace.last_rolled = ir.tick()
        trace.rolled[position] = rolling.length(span)
        trace.oldest_used = start = ir.tick()
        low, high = sorted((span[0], span[-1]))
        last = rolling.reachable(span)[-1]
        first, stop = const(Scalar.I64, span[0]), const(Scalar.I64, last + span.step)
        done = self._open()  # every turn arrives here, so the last one's values go on
        yield from self._carried(
            functools.partial(_counting, trace, first, stop, span.step),
            lambda number: pick(Weak(number, exact=True, bounds=(low, high))),
            done.arrive,
            exact=True,
        )
        self._merge(done)
        if trace.oldest_used >= start:
            raise MustUnrollError("the loop touches no symbolic value, so it is plain Python")
        trace.oldest_used = min(oldest, trace.oldest_used)
        trace.rolling.pop()

    def _read(self, entry: list[Any], *, exact: bool) -> list[Any]:
        """The carried values. In an `exact` loop, Python's ints are still held to be such."""
        carrier, values = self._carrier, self._carrier.read()
        for found, first in zip(carrier.split(values), carrier.split(entry), strict=True):
            if exact and isinstance(found, Weak) and node_of(found).type is Scalar.I64:
                found.exact = is_exact(first)
        return values

    def _carried(
        self,
        looping: _Looping,
        begin: Callable[[Any], Any],
        end: Callable[[list[Any]], None] = lambda _: None,
        *,
        exact: bool,
    ) -> Iterator[Any]:
        """Stage a real loop's body repeatedly, until the carried names' forms stop changing.

        Where an outer loop is staged again, this one goes on from the forms that it found last
        time. Otherwise the work would double with each level of nesting.
        """
        trace, entry, known = self._trace, self._state.read(), self._trace.facts
        site = rolling.site(trace)
        shapes = least = [
            _ONLY_INSIDE if isinstance(x, forms.Unset) else forms.loosen(forms.Same(x, trace.facts))
            for x in entry
        ]
        if trace.earlier.get(site) and not trace.hints.plain:
            shapes = rolling.widened(least, trace.earlier[site].pop(0))
        is_guess = shapes != least
        trace.has_guessed |= is_guess
        for _ in range(_MAX_ROUNDS):
            rewind, facts = trace.checkpoint(), trace.facts
            self._carrier = carrier = Carrier(shapes)
            with trace.inside(trace.draft, known):
                carrier.assign(entry)
            with looping() as row:
                self._state.write(self._read(entry, exact=exact))
                item = begin(row)
                if trace.alive:
                    yield from self._turn(item)
                unified, kept = shapes, facts & trace.facts if trace.alive else facts
                if trace.alive:
                    values = self._state.read()
                    found = (forms.form_of(value, trace.facts) for value in values)
                    unified = list(map(forms.unify, shapes, found))
                    if unified == shapes and kept == facts:
                        carrier.assign(values)
                        end(values)
            if unified == shapes and kept == facts:
                trace.settled.append((site, list(map(rolling.outline, shapes))))
                return
            rewind()
            if is_guess and any(map(rolling.is_lost, shapes, unified)):
                unified, is_guess = least, False
            shapes, trace.facts = unified, kept  # a turn that writes a key undoes its test
        raise StagingError("the types of this loop's variables change with every turn")
