"""Assembles calls, buffer swaps and jumps into one job for the thread pool."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from relalg.backends.cpu.runtime import control
from relalg.backends.cpu.runtime.launch import BoundTask, Call, Phase
from relalg.backends.cpu.runtime.pool import Job, Step, jump
from relalg.backends.memory import Buffer, Meter
from relalg.staging.errors import KernelError


class Assembler:
    """Collects the steps of one job, and keeps their arguments alive."""

    def __init__(self) -> None:
        self.bounds: dict[BoundTask, None] = {}
        self._steps: list[Step] = []
        self._kept: list[object] = []
        self._exchanged: dict[Buffer, None] = {}
        self._refusals: dict[int, str] = {}
        self._raised: list[BaseException] = []  # by a call to Python

    @property
    def here(self) -> int:
        return len(self._steps)

    def words(self, *numbers: int) -> int:
        """Store an array of 64-bit words, and return its address."""
        self._kept.append(array := np.array(numbers, np.uint64))
        return array.ctypes.data

    def phases(self, phases: Sequence[Phase], meter: Meter) -> None:
        self._kept.append(meter)
        for i, phase in enumerate(phases):
            function, arguments = self._one_call(phase)
            self._steps.append(Step(function, arguments, len(phase), meter.address(counts=not i)))

    def _one_call(self, phase: Phase) -> tuple[int, int]:
        function, arguments, _, _ = phase[0][0]
        if phase == [[Call(function, arguments, part, len(phase))] for part in range(len(phase))]:
            return function, arguments
        calls = self.words(*itertools.chain.from_iterable(itertools.chain.from_iterable(phase)))
        ends = itertools.accumulate((8 * control.CALL_WORDS * len(c) for c in phase), initial=calls)
        return control.library()["sequence"], self.words(*ends)

    def control(self, name: str, arguments: int) -> None:
        self._steps.append(Step(control.library()[name], arguments, 1))

    def exchange(self, pairs: Sequence[tuple[Buffer, Buffer]]) -> None:
        buffers = [buffer for pair in pairs for buffer in pair]
        self._exchanged |= dict.fromkeys(buffers)
        self.control("exchange", self.words(len(pairs), *(buffer.address for buffer in buffers)))

    def refuse(self, test: str, arguments: int, message: str) -> None:
        """Stop with a `KernelError` if a test holds."""
        self._refusals[self.here] = message
        self.control(test, arguments)

    def jump(self, test: str, arguments: int = 0) -> Callable[[int], None]:
        """Add a jump that is taken if a test holds. Return a function that sets where it goes."""
        at, function = self.here, control.library()[test]
        self._steps.append(jump(function, arguments, at))
        return lambda target: self._steps.__setitem__(at, jump(function, arguments, target))

    def call_if(self, flag: Buffer, function: Callable[[], None]) -> None:
        """If a Bool is set, call Python to clear it. The job stops with any error of that."""
        raised = self._raised

        def call() -> int:
            try:
                function()
            except BaseException as error:
                raised.append(error)
            return len(raised)

        self._kept.append(callback := ctypes.CFUNCTYPE(ctypes.c_int32)(call))
        operands = self.words(flag.address)
        skips = [self.jump("unless", operands)]
        self._steps.append(Step(ctypes.cast(callback, ctypes.c_void_p).value or 0, 0, 1))
        skips.append(self.jump("unless", operands))
        self.refuse("always", 0, "the launch was stopped")  # ctypes drops a Ctrl-C outside `try`
        for skip in skips:
            skip(self.here)

    def job(self) -> Callable[[], int]:
        return Job(self._steps, max((step.parts for step in self._steps), default=1)).run

    def recover(self, status: int = 0) -> BaseException | None:
        """Tidy up after a job that stopped, and return the reason if it was one of its steps."""
        errors = [bound.failure() for bound in self.bounds]
        for bound in self.bounds:
            bound.reset()
        if self._raised:
            return self._raised.pop()
        if status - 1 in self._refusals:
            return KernelError(self._refusals[status - 1])
        return next(filter(None, errors), None)

    def runner(self, prepare: Callable[..., None] | None = None) -> Callable[..., None]:
        """A function that runs the job. `prepare` gets its arguments first."""
        job, printers = self.job(), [bound for bound in self.bounds if bound.prints]
        if self._exchanged:
            job = _following(job, list(self._exchanged))
        is_clean = True

        def run(*numbers: object) -> None:
            nonlocal is_clean
            if not is_clean:  # done here, since Ctrl-C could also stop a handler that did it
                self.recover()
            if numbers and prepare:
                prepare(*numbers)
            is_clean = False
            try:
                status = job()
            finally:
                for bound in printers:
                    bound.print()
            if status:
                raise self.recover(status) or KernelError("the launch was stopped")
            is_clean = True

        return run


def _following(job: Callable[[], int], buffers: list[Buffer]) -> Callable[[], int]:
    """Wrap a job that swaps buffers' cells, so that their arrays follow however it ends."""

    def moves() -> list[tuple[Buffer, Buffer]]:
        moved = {x.start: x for x in buffers if x.cell.item() != x.start}
        return [(buffer, moved[buffer.cell.item()].twin()) for buffer in moved.values()]

    def follow(pairs: list[tuple[Buffer, Buffer]]) -> None:
        for buffer, other in pairs:
            buffer.adopt(other)

    def run() -> int:
        pairs = None
        try:
            status = job()
            follow(pairs := moves())
        except BaseException:
            follow(moves() if pairs is None else pairs)
            raise
        return status

    return run
