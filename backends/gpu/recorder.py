"""Schedules a list of commands as command lists, with few returns to the host between them.

A `While` is sent some turns at a time, under a predicate that the device clears. The host looks
once a batch, to learn whether to send another.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

from relalg.backends.commands import Command, Commands, Exchange, Repeat, Run, Task, When, While
from relalg.backends.device import Recording
from relalg.backends.gpu import fixed, status
from relalg.backends.gpu.command_list import CommandList, move
from relalg.backends.gpu.launch import BoundShader
from relalg.backends.gpu.queue import Queue, words
from relalg.backends.memory import Data
from relalg.backends.outline import Outline
from relalg.staging.errors import KernelError
from relalg.staging.ir.types import Register

Action = Callable[[], None]
_LONGEST = 512  # dispatches that a loop is unrolled to
_BATCH = 8  # turns
_AHEAD = 16  # lists that a long loop sends before it waits, so that Ctrl-C soon has effect


def _length(commands: Commands) -> float:
    """The dispatches, once unrolled."""
    total = 0.0
    for command in commands:
        match command:
            case Run() | Exchange():
                total += 1
            case Repeat():
                total += command.times * _length(command.body) if command.times else 0
            case When():
                total += 1 + _length(command.body) + _length(command.otherwise)
            case While():
                return math.inf
    return total


def _is_flat(command: Command) -> bool:
    """Whether a command fits in one command list, with no help from the host."""
    length = _length([command])
    if isinstance(command, When):  # a branch needs the host only if something in it does
        return all(map(_is_flat, (*command.body, *command.otherwise)))
    return length <= _LONGEST


class GpuRecorder:
    def __init__(self, queue: Queue, data: Data, bind: Callable[[Task], BoundShader]) -> None:
        self._queue, self._data, self._bind = queue, data, functools.cache(bind)

    def record(self, commands: Commands) -> Recording:
        outline = Outline()
        outline.add_all(commands)
        return Recording(self._block(commands), outline.lines)

    def _block(self, commands: Commands) -> Action:
        actions: list[Action] = []
        for is_flat, group in itertools.groupby(commands, _is_flat):
            alike = list(group)
            actions += [self._flat(alike)] if is_flat else map(self._driven, alike)

        def run() -> None:
            for action in actions:
                action()

        return actions[0] if len(actions) == 1 else run

    def _metered(self, command_list: CommandList, run: Action) -> Action:
        if not command_list.names:
            return run
        return self._queue.metered(
            self._data.meter(", ".join(command_list.names), command_list.traffic), run
        )

    def _flat(self, commands: Commands) -> Action:
        command_list = CommandList(self._queue, self._data, self._bind)
        command_list.add(commands)
        return self._metered(command_list, command_list.run)

    def _driven(self, command: Command) -> Action:
        if isinstance(command, Repeat):
            return self._repeat(command)
        if isinstance(command, When):
            body, otherwise = self._block(command.body), self._block(command.otherwise)
            return lambda: body() if self._holds(command.flag) else otherwise()
        assert isinstance(command, While)
        is_flat = all(map(_is_flat, command.body))
        return self._batches(command) if is_flat else self._turn_by_turn(command)

    def _holds(self, flag: Register) -> bool:
        self._queue.wait()
        return bool(self._data.register(flag).read()[0])

    def _repeat(self, command: Repeat) -> Action:
        turns = int(_LONGEST / _length(command.body))
        turns = max(turns - turns % 2, 1)  # an even number undoes a swap
        times, left = divmod(command.times, turns)
        body = self._block([Repeat(turns, command.body)] if turns > 1 else command.body)
        rest = self._flat([Repeat(left, command.body)])

        def run() -> None:
            for sent in range(1, times + 1):
                body()
                if not sent % _AHEAD:
                    self._queue.wait()
            rest()

        return run

    def _turn_by_turn(self, loop: While) -> Action:
        test, body = self._block(loop.test), self._block(loop.body)

        def run() -> None:
            for turns in itertools.count():
                test()
                if not self._holds(loop.flag):
                    return
                if turns == loop.limit:
                    raise KernelError(loop.message)
                body()

        return run

    def _batches(self, loop: While) -> Action:
        queue, command_list = self._queue, CommandList(self._queue, self._data, self._bind)
        batch = min(_BATCH, loop.limit + 1, int(_LONGEST / (_length(loop.body) + 2)) or 1)
        flag, moves = self._data.register(loop.flag), [dict(command_list.moves)]
        for _ in range(batch):
            command_list.add(loop.test, status.GOING)
            command_list.add_work(queue.fixed(fixed.next_turn(), [flag], words(status.GOING), 1))
            command_list.add(loop.body, status.GOING)
            moves.append(dict(command_list.moves))

        def run() -> None:
            left, turns = loop.limit, batch
            while turns == batch:
                queue.send(queue.fixed(fixed.begin_turns(), [], words(min(left, batch), 0), 1))
                command_list.send()
                try:
                    queue.driver.wait()
                finally:  # even after Ctrl-C, the swaps of the turns that ran must be made
                    head = queue.diagnostics.head()
                    turns = int(head[status.TURNS])
                    move(moves[turns])
                queue.diagnostics.check(head)
                left -= turns
            if head[status.HOLDS]:
                raise KernelError(loop.message)

        return self._metered(command_list, run)
