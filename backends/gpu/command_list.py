"""Turns commands with no loop left in them into one command list.

Swaps cost nothing: each dispatch is given the buffers as the swaps before it leave them, and the
host exchanges its own afterwards. A branch is a pair of predicates that the device sets, one for
each arm, and that the arm's dispatches test.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

from relalg.backends.commands import Commands, Exchange, Repeat, Run, Task, When
from relalg.backends.gpu import fixed, status
from relalg.backends.gpu.diagnostics import Sites
from relalg.backends.gpu.driver import Memory
from relalg.backends.gpu.launch import BoundShader
from relalg.backends.gpu.queue import Queue, Work, words
from relalg.backends.memory import Buffer, Data

Moves: TypeAlias = dict[Buffer, Buffer]  # whose bytes each buffer has by now
_MOST_RECORDINGS = 12  # swaps make the same buffers come round in several arrangements


class CommandList:
    """Dispatches that are sent together, recorded once for each arrangement of their buffers."""

    def __init__(self, queue: Queue, data: Data, bind: Callable[[Task], BoundShader]) -> None:
        self._queue, self._data, self._bind = queue, data, bind
        self._works: list[Work] = []
        self._counts: dict[int, Callable[[], int]] = {}  # for the works whose threads may change
        self._counted: list[int] = []
        self._tried: set[tuple[Memory, ...]] = set()
        self._has_fixed_counts = True  # no count has changed yet
        self._touched: dict[Buffer, None] = {}
        self._written: dict[Buffer, None] = {}
        self._reports: dict[int, Sites] = {}
        self._recordings: dict[tuple[Memory, ...], Callable[[], None]] = {}
        self.moves: Moves = {}
        self.names: dict[str, None] = {}
        self.traffic = 0  # of what is sure to run

    def add_work(self, work: Work, count: Callable[[], int] | None = None) -> None:
        moves = self.moves
        if count is not None:
            self._counts[len(self._works)] = count
            self._counted.append(work.threads)
        buffers = tuple(moves.get(b, b) if isinstance(b, Buffer) else b for b in work.buffers)
        self._works.append(work._replace(buffers=buffers))
        self._touched |= {buffer: None for buffer in buffers if isinstance(buffer, Buffer)}
        self._written |= {moves.get(buffer, buffer): None for buffer in work.written}

    def add(self, commands: Commands, predicate: int = 0, depth: int = 0) -> None:
        for command in commands:
            match command:
                case Run():
                    self._run(command, predicate)
                case Exchange():
                    for pair in command.pairs:
                        self._swap(*pair)
                case Repeat():
                    for _ in range(command.times):
                        self.add(command.body, predicate, depth)
                case When():
                    self._when(command, predicate, depth)

    def _run(self, run: Run, predicate: int) -> None:
        bound = self._bind(run.task)
        self.names[run.task.program.name] = None
        self.traffic += 0 if predicate else run.task.traffic
        if bound.threads or run.task.is_elastic:
            count = bound.follow if run.task.is_elastic else None
            self.add_work(bound.work(run.numbers, words(predicate)), count)
            self._reports |= bound.reports

    def _swap(self, a: Buffer, b: Buffer) -> None:
        self.moves[a], self.moves[b] = self.moves.get(b, b), self.moves.get(a, a)

    def _when(self, command: When, predicate: int, depth: int) -> None:
        first, flag = status.PREDICATES + 2 * depth, self._data.register(command.flag)
        self.add_work(self._queue.fixed(fixed.branch(), [flag], words(first, predicate), 1))
        for arm, commands in enumerate((command.body, command.otherwise), first):
            before = dict(self.moves)
            self.add(commands, arm, depth + 1)
            # The host cannot know whether this ran, so its swaps must move the values themselves.
            for a in list(self.moves):
                if self.moves[a] is not (home := before.get(a, a)):
                    b = next(b for b, held in self.moves.items() if held is home)
                    count = functools.partial(_pieces, a)
                    work = self._queue.fixed(fixed.exchange(), [a, b], words(arm), count())
                    self.add_work(work, count)
                    self._swap(a, b)

    def send(self) -> None:
        """Launch it all. The caller then makes the `moves`."""
        if not self._works:
            return
        queue = self._queue
        if self._counts:
            self._recount()
        key = queue.memories(list(self._touched))
        launch = self._recordings.get(key) or self._record(key)
        queue.will_write(list(self._written))
        queue.diagnostics.pending.update(self._reports)
        launch()

    def _recount(self) -> None:
        counts = [count() for count in self._counts.values()]
        if counts != self._counted:
            self._recordings.clear()
            self._tried.clear()
            for i, threads in zip(self._counts, counts, strict=True):
                self._works[i] = self._works[i]._replace(threads=threads)
            self._counted, self._has_fixed_counts = counts, False

    def _record(self, key: tuple[Memory, ...]) -> Callable[[], None]:
        """Record the dispatches.

        Where sizes keep changing, most recordings would serve once, so a first use records none.
        """
        driver = self._queue.driver
        dispatches = [self._queue.dispatch(work) for work in self._works if work.threads]
        if max(len(self._recordings), len(self._tried)) >= _MOST_RECORDINGS:
            self._recordings.clear()
            self._tried.clear()
        if self._has_fixed_counts or key in self._tried:
            self._recordings[key] = driver.record(dispatches)
            return self._recordings[key]
        self._tried.add(key)

        def one_by_one() -> None:
            for dispatch in dispatches:
                driver.launch(dispatch)

        return one_by_one

    def run(self) -> None:
        self.send()
        move(self.moves)


def _pieces(buffer: Buffer) -> int:
    return buffer.size // fixed.EXCHANGED


def move(moves: Moves) -> None:
    held = [(buffer, source.twin()) for buffer, source in moves.items() if buffer is not source]
    try:
        for buffer, twin in held:
            buffer.adopt(twin)
    except BaseException:  # Ctrl-C must not leave two buffers with the same bytes
        for buffer, twin in held:
            buffer.adopt(twin)
        raise
