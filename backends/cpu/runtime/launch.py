"""Binds a compiled task to its arguments and scratch memory, as calls for a job to make."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.backends.commands import Task
from relalg.backends.cpu.diagnostics import LOG_SIZE
from relalg.backends.cpu.inner_loops.hubs import HubWord
from relalg.backends.cpu.lowering import LoweredModule
from relalg.backends.cpu.reductions.accumulators import (
    DIRTY_READ,
    DIRTY_ROWS,
    SPARSE,
    Accumulator,
    ScatterWindow,
)
from relalg.backends.cpu.runtime import jit
from relalg.backends.cpu.runtime.scatter_strategy import ScatterPlan
from relalg.backends.cpu.schedule import RUN_BYTES, most_runs, round_robin
from relalg.backends.device import failure, parameter_struct
from relalg.backends.memory import BLOCK, Buffer, Data
from relalg.backends.needs import Word, in_store
from relalg.staging.ir.operations import identity
from relalg.staging.tracing.text import render

MERGE_GRAIN = 256  # blocks: fewer are not worth another thread
MERGED_BYTES = 256  # of a part's partial results, which take about as long to merge as a block


class Compiled(NamedTuple):
    lowered: LoweredModule
    library: jit.LoadedCode


class Call(NamedTuple):
    function: int
    arguments: int
    part: int
    parts: int


Phase = list[list[Call]]
"""For each thread, the calls that it makes in turn. A barrier follows."""


@functools.lru_cache(32)
def _runs(count: int, parts: int) -> Buffer:
    """The schedule for `count` positions, cached since one step's launches mostly share it."""
    return Buffer().fill(round_robin(count, parts))


def _clear(records: Buffer, sums: Accumulator) -> None:
    records.data.view(sums.kind.dtype)[:] = identity(sums.reduction, sums.kind)


def _hubs(plan: ScatterPlan, piece_size: int) -> Buffer:
    pieces = plan.division.parts - bool(plan.hubs)
    buffer = Buffer(8 * len(HubWord) + plan.hubs * pieces * piece_size)
    buffer.data.view(np.int64)[: len(HubWord)] = plan.hubs, pieces
    return buffer


class BoundTask:
    """A compiled task, bound to one store's buffers and to one division among threads."""

    def __init__(self, task: Task, compiled: Compiled, data: Data, plan: ScatterPlan) -> None:
        self.task, self.plan, self._data = task, plan, data
        self.lowered, self._library = lowered, _ = compiled
        self._rows, parts = data.rows(task.program.table), plan.division.parts
        self._kept: list[object] = []  # what the argument words hold only the address of
        self._scratch: dict[Any, Buffer] = {
            Word.RUNS: Buffer().fill(plan.division.runs()),
            Word.FAILURES: Buffer(parts * lowered.diagnostics.size),
            Word.PARTIALS: Buffer(parts * lowered.partials_size),
            Word.HUBS: _hubs(plan, lowered.piece_size),
            Word.LOG: Buffer(8 + LOG_SIZE if lowered.diagnostics.prints else 0),
        }
        self._records = {sums: self._accumulator(sums) for sums in lowered.accumulators}
        self.prints = lowered.diagnostics.prints
        self._count = -1

    def set_count(self, count: int) -> None:
        """From now on, run the positions below `count`."""
        if count != self._count:
            self._count = -1
            self._scratch[Word.RUNS].adopt(_runs(count, self.plan.division.parts))
            self._count = count

    def own_runs(self) -> Buffer:
        """Make room for a schedule of any number of rows, which native code will write."""
        runs, size = self._scratch[Word.RUNS], most_runs(self.plan.division.parts) * RUN_BYTES
        if runs.size != size:
            runs.allocate(size)
        return runs

    def follow(self) -> None:
        """Have an elastic task run the rows that its table has now."""
        self.set_count(self._rows.shape[0])

    @property
    def scatter_bytes(self) -> int:
        return sum(len(records.data) for records in self._records.values())

    @property
    def keeps_flags(self) -> bool:
        return any(map(self._is_sparse, self._records))

    def _accumulator(self, sums: Accumulator) -> Buffer:
        """Make room for the records, and describe each part's and each copy's to the code."""
        bounds = self.plan.windows[sums.table] * BLOCK
        used = bounds[bounds[:, 0] < bounds[:, 1]]
        lowest, highest = (used.min(), used.max()) if len(used) else (0, 0)
        windows = np.zeros((len(bounds), len(ScatterWindow)), np.int64)
        windows[:, [ScatterWindow.FIRST, ScatterWindow.STOP]] = bounds
        if self.plan.is_shared:
            for phase in self.plan.phases:
                for thread, parts in enumerate(phase):
                    windows[parts, ScatterWindow.IDLE] = highest + thread * BLOCK
            starts, size = np.array(-lowest), windows[:, ScatterWindow.IDLE].max() + BLOCK - lowest
        else:
            windows[:, ScatterWindow.IDLE] = bounds[:, 1]
            ends = np.cumsum(bounds[:, 1] - bounds[:, 0] + BLOCK)
            starts, size = ends - BLOCK - bounds[:, 1], ends[-1]
        records = Buffer(int(size) * sums.stride)
        windows[:, ScatterWindow.BASE] = records.data.ctypes.data + starts * sums.stride
        if self._is_sparse(sums):
            length = highest // DIRTY_ROWS + DIRTY_READ + 1
            self._kept.append(flags := Buffer(int(length) * len(windows)))
            windows[:, ScatterWindow.DIRTY] = flags.data.ctypes.data + length * np.arange(
                len(windows)
            )
        copies = [[windows[0, 0], lowest, highest, 0, 0]] if self.plan.is_shared else windows
        folds = np.concatenate([[[len(copies), lowest, highest, 0, 0]], copies])
        if identity(sums.reduction, sums.kind):  # zeros take no memory until they are touched
            _clear(records, sums)
        self._scratch[Word.WINDOWS, sums] = Buffer().fill(windows)
        self._scratch[Word.FOLDS, sums] = Buffer().fill(folds)
        return records

    def _is_sparse(self, sums: Accumulator) -> bool:
        """Whether flagging the touched records costs less than looking at them all."""
        deposits = len(self.task.rows.blocks) * sums.deposits
        is_known = not self.task.is_elastic and not self.plan.is_shared and deposits > 0
        room = np.diff(self.plan.windows[sums.table]).sum()
        return sums.keeps_flags and is_known and bool(SPARSE * deposits < room)

    def arguments(
        self, numbers: tuple[Any, ...] | None = None, swapped: Mapping[Buffer, Buffer] | None = None
    ) -> NDArray[np.uint64]:
        """New argument words. With `swapped`, each of its buffers is replaced by another."""
        words = np.zeros(len(self.task.program.parameters) + len(self.lowered.needs), np.uint64)
        for i, need in enumerate(self.lowered.needs, len(self.task.program.parameters)):
            word = self._word(*need)
            if isinstance(word, Buffer):
                self._kept.append(word := (swapped or {}).get(word, word))
            words[i] = word.address if isinstance(word, Buffer) else word
        if numbers is not None:
            parameter_struct(self.task.program).pack_into(words.data, 0, *numbers)
        self._kept.append(words)
        return words

    def _word(self, word: Word, *about: Any) -> Buffer | int:
        if word is Word.PARTS:
            return self.plan.division.parts
        if (found := in_store(self._data, word, *about)) is not None:
            return found
        return self._scratch[(word, *about) if about else word]

    def call(self, words: NDArray[np.uint64], part: int) -> Call:
        return Call(self._library["rows"], words.ctypes.data, part, self.plan.division.parts)

    def phases(self, words: NDArray[np.uint64]) -> list[Phase]:
        phases = [
            [[self.call(words, part) for part in parts] for parts in phase]
            for phase in self.plan.phases
        ]
        if self._records or self.lowered.partials_size:
            blocks = sum(int(np.ptp(window)) for window in self.plan.windows.values())
            blocks += self.lowered.partials_size // MERGED_BYTES
            parts = max(1, min(max(map(len, phases)), blocks // MERGE_GRAIN))
            merge, address = self._library["merge"], words.ctypes.data
            phases.append([[Call(merge, address, part, parts)] for part in range(parts)])
        return phases

    def reset(self) -> None:
        """Clear what a launch that was stopped has left behind."""
        for sums, records in self._records.items():
            _clear(records, sums)
        self._scratch[Word.FAILURES].data[:] = 0

    def _by_row(self, found: list[tuple[int, Any, list[Any]]]) -> list[tuple[int, Any, list[Any]]]:
        ids = self._rows.ids_at(np.array([position for position, _, _ in found], np.int64))
        return [(int(ids[i]), found[i][1], found[i][2]) for i in np.argsort(ids, kind="stable")]

    def failure(self) -> Exception | None:
        diagnostics, program = self.lowered.diagnostics, self.task.program
        each = self._scratch[Word.FAILURES].data.reshape(-1, diagnostics.size)
        found = self._by_row([lane for record in each for lane in diagnostics.read(record, most=1)])
        return failure(program.name, program.kind, program.table, *found[0]) if found else None

    def print(self) -> None:
        log = self._scratch[Word.LOG]
        wanted = int(log.data[:8].view(np.int64)[0])
        lines = self._by_row(list(self.lowered.diagnostics.read(log.data[8 : 8 + wanted])))
        log.data[: 8 + wanted] = 0
        sys.stdout.write("".join(render(site.template, shown) for _, site, shown in lines))
        if wanted > LOG_SIZE:
            sys.stdout.write(f"[{self.task.program.name} printed more than one launch can hold]\n")


def following(bounds: Iterable[BoundTask], run: Callable[..., None]) -> Callable[..., None]:
    """Wrap `run`, so that the elastic tasks are first scheduled for their tables' present sizes."""
    elastic = [bound for bound in bounds if bound.task.is_elastic]

    def follow(*numbers: Any) -> None:
        for bound in elastic:
            bound.follow()
        run(*numbers)

    return follow if elastic else run
