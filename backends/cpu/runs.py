"""Emits the loop over one part's runs of blocks, as `schedule.py` lays them out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from relalg.backends.cpu.common import poll
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I16, I32, I64, LlvmValue
from relalg.backends.cpu.schedule import RUN_BYTES, RunWord
from relalg.backends.memory import BLOCK
from relalg.backends.needs import Word


class Run(NamedTuple):
    """The positions from `begin` up to `end`, and the mask of each of their blocks."""

    begin: LlvmValue
    end: LlvmValue
    bits: LlvmValue


def _word(lanes: Lanes, number: LlvmValue, word: RunWord) -> LlvmValue:
    fn = lanes.fn
    record = fn.offset(lanes.arguments.buffer(Word.RUNS), number, RUN_BYTES)
    return fn.cast("zext", fn.load(I32, fn.offset(record, 4 * word)), I64)


def share(lanes: Lanes) -> tuple[LlvmValue, LlvmValue]:
    """The number of this part's first run, and the one to stop at."""
    return _word(lanes, lanes.part, RunWord.FIRST), _word(lanes, lanes.part, RunWord.STOP)


def read_run(lanes: Lanes, number: LlvmValue) -> Run:
    fn = lanes.fn
    first, stop, mask = (_word(lanes, number, word) for word in RunWord)
    begin, end = (fn.binary("mul", block, BLOCK) for block in (first, stop))
    return Run(begin, end, fn.cast("trunc", mask, I16))


def blocks_in(lanes: Lanes, run: Run) -> LlvmValue:
    return lanes.fn.binary("udiv", lanes.fn.binary("sub", run.end, run.begin), BLOCK)


@contextlib.contextmanager
def each_run(lanes: Lanes, budget: LlvmValue) -> Iterator[Run]:
    with lanes.fn.count(*share(lanes)) as number:
        yield (run := read_run(lanes, number))
        poll(lanes, budget, blocks_in(lanes, run))
