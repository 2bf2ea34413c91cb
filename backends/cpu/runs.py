"""Emits the loop over one part's runs of blocks, as `schedule.py` lays them out."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from relalg.backends.cpu.cells import VectorCells
from relalg.backends.cpu.common import poll
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I16, I32, I64, LlvmValue
from relalg.backends.cpu.schedule import RUN_BYTES, RunWord
from relalg.backends.memory import BLOCK
from relalg.backends.needs import Word

WriteBody: TypeAlias = Callable[[VectorCells, LlvmValue, LlvmValue, LlvmValue], None]
"""Writes a kernel's body, given its cells, lane 0's position, the mask, and if that is full."""

_KINDS = I64, I64, I16  # of a `Run`


class Run(NamedTuple):
    """The positions from `begin` up to `end`, and the mask of each of their blocks."""

    begin: LlvmValue
    end: LlvmValue
    bits: LlvmValue


def _word(lanes: Lanes, number: LlvmValue, word: RunWord) -> LlvmValue:
    fn = lanes.fn
    record = fn.offset(lanes.arguments.buffer(Word.RUNS), number, RUN_BYTES)
    return fn.cast("zext", fn.load(I32, fn.offset(record, 4 * word)), I64)


def _share(lanes: Lanes) -> tuple[LlvmValue, LlvmValue]:
    """The number of this part's first run, and the one to stop at."""
    return _word(lanes, lanes.part, RunWord.FIRST), _word(lanes, lanes.part, RunWord.STOP)


def _read(lanes: Lanes, number: LlvmValue) -> tuple[Run, LlvmValue]:
    """A run, and how many blocks it has."""
    fn = lanes.fn
    first, stop, mask = (_word(lanes, number, word) for word in RunWord)
    begin, end = (fn.binary("mul", block, BLOCK) for block in (first, stop))
    return Run(begin, end, fn.cast("trunc", mask, I16)), fn.binary("sub", stop, first)


@contextlib.contextmanager
def each_run(lanes: Lanes, budget: LlvmValue) -> Iterator[Run]:
    with lanes.fn.count(*_share(lanes)) as number:
        run, blocks = _read(lanes, number)
        yield run
        poll(lanes, budget, blocks)


class RunCursor:
    """A place in the runs, for loops that do not nest in them. The last run jumps to `done`."""

    def __init__(self, lanes: Lanes, budget: LlvmValue) -> None:
        self._lanes, self._fn, self._budget, self.done = lanes, lanes.fn, budget, lanes.fn.label()
        self._next, self._places = lanes.fn.variable(I64), [*map(lanes.fn.variable, _KINDS)]
        first, self._stop = _share(lanes)
        lanes.fn.store(first, self._next)
        self.advance()

    def current(self) -> Run:
        """What is left of the present run."""
        return Run(*map(self._fn.load, _KINDS, self._places))

    def move_to(self, position: LlvmValue) -> None:
        self._fn.store(position, self._places[0])

    def advance(self) -> Run:
        fn, number = self._fn, self._fn.load(I64, self._next)
        fn.jump_unless(fn.compare("slt", number, self._stop), self.done)
        run, blocks = _read(self._lanes, number)
        poll(self._lanes, self._budget, blocks)
        fn.store(fn.binary("add", number, 1), self._next)
        for value, place in zip(run, self._places, strict=True):
            fn.store(value, place)
        return run
