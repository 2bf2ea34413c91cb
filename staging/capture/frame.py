"""The run-time state of one call of a rewritten function: branches, asserts and returns."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CellType, FrameType
from typing import Any

from relalg.staging import ir
from relalg.staging.capture.assigning_tests import AssigningTest, assume, opposite
from relalg.staging.capture.state import LocalNames
from relalg.staging.errors import RelalgError, StagingError
from relalg.staging.source import Position, here
from relalg.staging.tracing.arithmetic import truth
from relalg.staging.tracing.forms import NOTHING, Unset
from relalg.staging.tracing.guards import contents
from relalg.staging.tracing.merge_points import MergePoint
from relalg.staging.tracing.objects import refusal
from relalg.staging.tracing.rows import unknown_length
from relalg.staging.tracing.symbols import Composite, Truth, node_of
from relalg.staging.tracing.text import joined, text_of
from relalg.staging.tracing.trace import Draft, Facts, Trace, current, may_raise

Names = tuple[str, ...]
Thunk = Callable[[], Any]


@dataclass
class Consumer:
    """A loop that takes items from a generator, and so may run inside the generator's own loops."""

    generator: FrameType | None
    cells: list[tuple[str, CellType]]
    entangled: bool = False  # the generator is paused in a symbolic branch or loop


class Frame:
    def __init__(self, names: Thunk, nonlocals: Names, exposed: Names) -> None:
        """Begin a call.

        `names` closes over every local name; it is never called.

        Closures assign the `exposed` names, so until this call ends every branch and loop, in
        whichever function, carries them.
        """
        self.trace = trace = current()
        trace.called()
        self.cells = dict(zip(names.__code__.co_freevars, names.__closure__ or (), strict=True))
        for name, cell in self.cells.items():
            if name not in nonlocals:
                trace.objects.made(cell)
        caller, waiting = sys._getframe(1), trace.consumer
        self.consumer: Consumer | None = None
        if waiting is not None and waiting.generator is caller:
            self.consumer, trace.consumer = waiting, None
            waiting.generator = None  # which holds this, in a cycle
        self._globals, self._nonlocals = caller.f_globals, nonlocals
        self.is_generator = bool(caller.f_code.co_flags & inspect.CO_GENERATOR)
        self._barrier, self._depth = trace.barrier(), len(trace.drafts)
        self._shared = self.state(nonlocals)
        self._exposed = [] if self.is_generator else [(name, self.cells[name]) for name in exposed]
        trace.exposed += self._exposed
        self._exit = MergePoint(trace)
        self.merge_points = [self._exit]  # of this call, and still open

    @property
    def alive(self) -> bool:
        return self.trace.alive

    def state(self, names: Sequence[str]) -> LocalNames:
        consumers_names = self.consumer.cells if self.consumer else []
        own = [(name, self.cells[name]) for name in names]
        return LocalNames(self.trace, [*own, *consumers_names, *self.trace.exposed])

    def values_among(self, names: Names) -> list[str]:
        """Those of `names` that hold a value, such as a vector, and so are rebound by `a.x = ...`.

        By contrast, `v.pos = ...` on a row changes no name.
        """
        held = zip(names, self.state(names).read(), strict=False)
        return [name for name, thing in held if _holds_values(thing)]

    def rebinding(self, name: str) -> None:
        """Allow or refuse an assignment to a global or nonlocal name."""
        objects, cell = self.trace.objects, self.cells.get(name)
        if any(cell is other for _, other in self.trace.exposed):
            return
        local = objects.is_local(cell)
        if not (objects.may_change(cell, self._barrier) if local else not self.trace.barrier()):
            raise refusal(f"{name}, which belongs to another function or module,")
        objects.note_change(cell)
        if cell is None:
            objects.kept(name, functools.partial(self._globals.get, name))
        elif not local:
            objects.kept(name, functools.partial(contents, cell))
        if cell is None and name in self._globals:
            restore = functools.partial(self._globals.__setitem__, name, self._globals[name])
            objects.on_undo((id(self._globals), name), restore)
        elif cell is not None and not local:
            state = LocalNames(self.trace, [(name, cell)])
            objects.on_undo(id(cell), functools.partial(state.write, state.read()))

    def bind(self, name: str, value: Any) -> Any:
        if name in self._nonlocals:
            self.rebinding(name)
        self.cells[name].cell_contents = value
        return value

    def branch(self, rebound: Names, partly: Names = ()) -> Branch:
        return Branch(self, rebound + partly)

    def choose(self, names: Names, test: Truth | bool, then: Thunk, otherwise: Thunk) -> Any:
        if not isinstance(test, Truth):
            return then() if test else otherwise()
        branch = self.branch(names)
        branch.test(test)
        branch.results = [then()]
        branch.rest()
        branch.results = [otherwise()]
        (value,) = branch.close() or [None]
        if isinstance(value, Unset):
            raise StagingError(f"this expression {value.reason}")
        return value

    def decide(self, names: Names, test: Truth | bool, then: Thunk, otherwise: Thunk) -> Any:
        """Like `choose`, between two tests that assign `names`."""
        if not isinstance(test, Truth):
            return then() if test else otherwise()
        state, branch = self.state(names), self.branch(names)
        branch.test(test)
        branch.results = self._outcomes(names, then())
        branch.rest()
        branch.results = self._outcomes(names, otherwise())
        result, *values = branch.close() or [False]
        if not isinstance(result, Truth):
            return result
        return AssigningTest(result, state, values[: len(state.cells)], values[len(state.cells) :])

    def _outcomes(self, names: Names, test: Truth | bool) -> list[Any]:
        """The test, then the names' values if it passes, then their values if it fails."""
        state, results = self.state(names), [test]
        either = state.read()
        for outcome in (True, False):
            assume(test, outcome)
            results += [NOTHING] * len(either) if test is (not outcome) else state.read()
        state.write(either)
        return results

    def and_(self, names: Names, first: Thunk, *rest: Thunk) -> Any:
        value = first()
        if not rest:
            return value
        test = tested(value)
        stopped = False if test is value else value
        return self.choose(names, test, lambda: self.and_(names, *rest), lambda: stopped)

    def or_(self, names: Names, first: Thunk, *rest: Thunk) -> Any:
        value = first()
        if not rest:
            return value
        test = tested(value)
        stopped = True if test is value else value
        return self.choose(names, test, lambda: stopped, lambda: self.or_(names, *rest))

    def check(self, test: Truth | bool, message: Thunk) -> None:
        """An `assert`."""
        trace = self.trace
        if test is True:
            return
        if test is False and not trace.barrier():
            detail = message()
            raise AssertionError("assert failed" if detail is None else detail)
        branch = self.branch(())
        branch.test(opposite(test))
        detail = message()
        self._fail(AssertionError, "assert failed", () if detail is None else (detail,))
        branch.close()

    def raises(self, error: Any) -> bool:
        """Whether Python should `raise` now. Where only some rows do, they stop the launch."""
        trace = self.trace
        error = error() if isinstance(error, type) else error
        # Protocols catch the first two, in code that is not rewritten.
        special = isinstance(error, StopIteration | AttributeError | RelalgError)
        if special or trace.handlers or not trace.barrier() or not isinstance(error, Exception):
            return True
        self._fail(type(error), type(error).__name__, error.args)
        return False

    def stopped(self) -> None:
        """After a statement that calls `abort`: if that was ours, nothing follows it."""
        if self.trace.last_stop and self.trace.draft.items[-1:] == [self.trace.last_stop]:
            self.trace.alive = False

    def _fail(self, kind: type[Exception], title: str, details: Sequence[Any]) -> None:
        shown = joined(map(text_of, (title, *details)), ": ")
        may_raise(kind)
        self.trace.emit(ir.Fail(shown.template, args=shown.values, position=here()))
        self.trace.alive = False

    def yielding(self, item: Any) -> Any:
        trace = self.trace
        entangled = len(trace.drafts) > self._depth or any(
            point in trace.merge_points for point in self.merge_points
        )
        if self.consumer is not None:
            self.consumer.entangled = entangled
        elif entangled:
            raise unknown_length()
        return item

    def resumed(self) -> None:
        """Record the depth at which a generator resumes: anywhere, if no loop drives it."""
        if self.consumer is None:
            self._depth = len(self.trace.drafts)

    def leave(self, value: Any) -> None:
        """A `return`."""
        self._exit.arrive([value, *self._shared.read()], jump=True)

    def result(self) -> Any:
        self._exit.arrive([None, *self._shared.read()])
        trivial, merged = self._exit.is_trivial, self._exit.close()
        ours = {id(cell) for _, cell in self._exposed}
        self.trace.exposed = [each for each in self.trace.exposed if id(each[1]) not in ours]
        if merged is None:
            revive(self.trace, self._exit.born)
            return NOTHING
        if not trivial:
            self._shared.write(merged[1:])
        if isinstance(merged[0], Unset):
            raise StagingError(f"what this function returns {merged[0].reason}")
        return merged[0]


def tested(value: Any) -> Truth | bool:
    current().reads.tested(value)
    return truth(value)


def _holds_values(thing: object) -> bool:
    if type(thing) is tuple:
        return any(map(_holds_values, thing))
    return isinstance(thing, Composite)


def revive(trace: Trace, since: int) -> None:
    """Stage what follows code that never ends, since no guard is there to skip it."""
    if not trace.jumps_since(since):
        trace.alive = True


@dataclass
class _Test:
    """A symbolic test whose `If` is still open."""

    truth: Truth
    position: Position
    values: list[Any]
    facts: Facts
    then: Draft | None = None


class Branch:
    """An `if` with all its `elif`s. It costs nothing until a test is symbolic."""

    def __init__(self, frame: Frame, names: Names) -> None:
        self._frame, self._names = frame, names
        self._taken = False
        self._tests: list[_Test] = []
        self.results: list[Any] = []  # of the present arm, where the branch is an expression

    def test(self, test: Truth | bool) -> bool:
        """Whether Python should run this test's body now."""
        if not isinstance(test, Truth):
            self._taken = test
            return test
        trace = self._frame.trace
        if not self._tests:
            self._state, self._merge_point = self._frame.state(self._names), MergePoint(trace)
        self._tests.append(_Test(test, here(), self._state.read(), trace.facts))
        trace.open()
        trace.facts |= test.if_true
        assume(test, True)
        return True

    def rest(self) -> bool:
        """Whether any row goes on to the next `elif` or `else`."""
        if self._tests and self._tests[-1].then is None:
            trace, test = self._frame.trace, self._tests[-1]
            self._merge_point.arrive([*self.results, *self._state.read()])
            test.then = trace.close()
            trace.open()
            trace.alive, trace.facts = True, test.facts | test.truth.if_false
            self._state.write(test.values)
            assume(test.truth, False)
        return not self._taken

    def close(self) -> list[Any]:
        """The merged results, if any path goes on."""
        if not self._tests:
            return []
        trace = self._frame.trace
        self.rest()
        self._merge_point.arrive([*self.results, *self._state.read()])
        for test in reversed(self._tests):
            assert test.then is not None
            otherwise = trace.close()
            trace.emit(
                ir.If(args=(node_of(test.truth),), position=test.position), test.then, otherwise
            )
        merged = self._merge_point.close()
        if merged is None:
            return []
        self._state.write(merged[len(self.results) :])
        return merged[: len(self.results)]
