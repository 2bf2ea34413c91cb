"""`with` and `try` statements, which stay Python's own as long as that gives Python's result."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from relalg.staging import ir
from relalg.staging.capture.calls import special
from relalg.staging.capture.convert import is_converted
from relalg.staging.capture.frame import Consumer, Frame, Names
from relalg.staging.capture.state import LocalNames, explain
from relalg.staging.errors import StagingError
from relalg.staging.tracing.forms import Unset
from relalg.staging.tracing.trace import current

_IN_BUILDER = Unset("is assigned in a builder's block. Hold it in a Var, or use `if` and `for`")


def _only_some_rows(kind: type[Any]) -> StagingError:
    return StagingError(
        f"this catches {kind.__name__}, which only some rows would raise. Test with `if` instead"
    )


class _Manager:
    """A user's context manager, whose code is rewritten."""

    def __init__(self, manager: Any, generator: FrameType | None) -> None:
        self._enter = special(manager, "__enter__") or manager.__enter__
        self._leave = special(manager, "__exit__") or manager.__exit__
        self._generator, self._trace = generator, current()
        self._depth = len(self._trace.drafts)

    def __enter__(self) -> Any:
        self._trace.consumer = Consumer(self._generator, [])  # it may yield in a builder's block
        return self._enter()

    def __exit__(self, *error: object) -> Any:
        trace = self._trace
        jumped = not trace.alive and len(trace.drafts) == self._depth
        trace.alive |= jumped  # rewritten code runs only on a live path
        swallows = self._leave(*error)
        trace.alive &= not jumped
        return swallows


class Region:
    """Watches one `with` or `try` statement.

    As a context manager, it stands just inside the user's, and sees how the body ends.
    """

    def __init__(self, frame: Frame) -> None:
        self._frame, self._trace = frame, frame.trace
        self._born, self._depth = ir.tick(), len(frame.trace.drafts)
        self._builder: tuple[LocalNames, list[Any]] | None = None
        self._error: BaseException | None = None
        self._suppressed: Any = ()
        self._size_at_end = 0
        self._was_alive, self._exposed = True, list(frame.trace.exposed)

    def managed(self, manager: Any) -> Any:
        if isinstance(manager, contextlib.suppress):
            self._suppressed = vars(manager).get("_exceptions", ())
        generator = getattr(getattr(manager, "gen", None), "gi_frame", None)  # @contextmanager's
        if generator is not None and is_converted(generator.f_code):
            return _Manager(manager, generator)
        if special(manager, "__enter__"):
            return _Manager(manager, None)
        self._trace.reads.escape(manager)
        return manager

    def __enter__(self) -> None:
        self._trace.handlers += bool(self._suppressed)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._trace.handlers -= bool(self._suppressed)
        self._error, self._size_at_end = error, self._trace.size

    def entered(self, rebound: Names, partly: Names) -> None:
        """Unbind the names that a builder's block assigns, since they do not follow the rows."""
        opened = self._trace.drafts[self._depth :]
        if not opened:
            return
        state = self._frame.state([*rebound, *self._frame.values_among(partly)])
        if any(draft.repeats for draft in opened):
            state.write([_IN_BUILDER] * len(state.cells))
        self._builder = state, state.read()

    def exited(self) -> None:
        self._check_hazards(lambda: self._suppressed)
        if self._error is not None:
            self._check_caught(self._error)
        elif self._builder is not None:
            state, before = self._builder
            pairs = zip(before, state.read(), strict=True)
            state.write([old if old is new else _IN_BUILDER for old, new in pairs])
        elif self._trace.size != self._size_at_end and self._trace.jumps_since(self._born):
            raise StagingError("a jump out of this `with` would skip what its exit does")

    @contextlib.contextmanager
    def catching(self, kinds: Callable[[], Any]) -> Iterator[None]:
        """The body of a `try` whose handlers take these kinds."""
        self._trace.handlers += 1
        try:
            yield
        finally:
            self._trace.handlers -= 1
            self._check_hazards(kinds)

    def caught(self) -> None:
        self._check_caught(sys.exception())

    def _check_hazards(self, kinds: Callable[[], Any]) -> None:
        for kind, time in self._trace.hazards.items():
            if time > self._born and issubclass(kind, kinds()):
                raise _only_some_rows(kind)

    def _check_caught(self, error: BaseException | None) -> None:
        """A handler must not hide that relalg could not stage something."""
        trace = self._trace
        if isinstance(error, BaseExceptionGroup):
            for part in error.exceptions:
                self._check_caught(part)
        ours = isinstance(error, StagingError | RecursionError) or explain(trace, error)
        if error is not None and (ours or not isinstance(error, Exception)):
            raise error
        if len(trace.drafts) != self._depth or trace.jumps_since(self._born):
            raise _only_some_rows(type(error))
        trace.exposed = list(self._exposed)  # the calls that the exception left are over

    def finalising(self) -> None:
        trace = self._trace
        self._was_alive = trace.alive
        if not all(point.is_trivial for point in trace.jumps_since(self._born)):
            raise StagingError("a jump that only some rows take cannot pass through `finally`")
        trace.alive = True

    def finalised(self) -> None:
        if not self._was_alive and not self._trace.alive:
            raise StagingError("a `finally` block cannot override a jump")
        self._trace.alive &= self._was_alive
