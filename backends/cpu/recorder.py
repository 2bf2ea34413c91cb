"""Schedules a list of commands as one job, with temporal tiling and no needless barriers."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator

from relalg.backends.commands import Commands, Exchange, Repeat, Run, Task, When, While
from relalg.backends.cpu import scatter_strategy
from relalg.backends.cpu.assembler import Assembler
from relalg.backends.cpu.launch import BoundTask, Call, Phase, following
from relalg.backends.cpu.tiling import Tiling
from relalg.backends.device import Recording
from relalg.backends.memory import Buffer, Data
from relalg.backends.outline import Outline, heading
from relalg.staging.ir.types import Column
from relalg.staging.passes.elide_key_checks import can_stop


class CpuRecorder:
    def __init__(
        self,
        data: Data,
        bind: Callable[[Task, scatter_strategy.ScatterPlan | None], BoundTask],
        tile: Callable[[Commands, int], Tiling | None],
    ) -> None:
        self._data, self._bind, self._tile = data, bind, tile
        self._job = Assembler()
        self._bounds: dict[
            tuple[Task, int], BoundTask
        ] = {}  # launches of one task share its scratch
        self._outline = Outline()

    def record(self, commands: Commands) -> Recording:
        self._block(commands)
        return Recording(following(self._job.bounds, self._job.runner()), self._outline.lines)

    def _bound(self, task: Task, tiling: Tiling | None = None) -> BoundTask:
        key = task, tiling.division.parts if tiling else 0
        if key not in self._bounds:
            self._bounds[key] = self._bind(
                task, scatter_strategy.plain(tiling.division) if tiling else None
            )
            self._job.bounds[self._bounds[key]] = None
        return self._bounds[key]

    def _block(self, commands: Commands) -> None:
        together: list[Run] = []
        for command in commands:
            if not isinstance(command, Run) or not all(self._apart(command, r) for r in together):
                self._side_by_side(together)
                together = []
            match command:
                case Run():
                    together.append(command)
                case Exchange():
                    self._outline.add(heading(command))
                    self._job.exchange(command.pairs)
                case Repeat():
                    self._repeat(command)
                case When():
                    self._when(command)
                case While():
                    self._while(command)
        self._side_by_side(together)

    def _apart(self, a: Run, b: Run) -> bool:
        """Whether two launches may overlap. Fields that share records count as one."""
        if a.task is b.task or can_stop(a.task.program) or can_stop(b.task.program):
            return False
        (changed, touched), (changes, touches) = self._buffers(a.task), self._buffers(b.task)
        return changed.isdisjoint(touches) and changes.isdisjoint(touched)

    def _buffers(self, task: Task) -> tuple[set[Buffer], set[Buffer]]:
        changed: set[Buffer] = set()
        touched: set[Buffer] = set()
        for target, changes in {(a.target, a.changes) for a in task.effects.accesses}:
            if isinstance(target, Column):
                buffers = {place.buffer for place in self._data.places(target)}
            else:
                buffers = {self._data.register(target)}
            touched |= buffers
            changed |= buffers if changes else set()
        return changed, touched

    def _side_by_side(self, runs: list[Run]) -> None:
        if not runs:
            return
        bounds = [self._bound(run.task) for run in runs]
        each = [b.phases(b.arguments(run.numbers)) for b, run in zip(bounds, runs, strict=True)]
        phases: list[Phase] = [
            [list(itertools.chain(*calls)) for calls in itertools.zip_longest(*parts, fillvalue=[])]
            for parts in itertools.zip_longest(*each, fillvalue=[])
        ]
        name = " | ".join(run.task.program.name for run in runs)
        self._outline.add(name)
        self._job.phases(phases, self._data.meter(name, sum(run.task.traffic for run in runs)))

    @contextlib.contextmanager
    def _counted(self, command: Repeat) -> Iterator[None]:
        job, counter = self._job, self._job.words(0, command.times)
        job.control("rewind", counter)
        head, finish = job.here, job.jump("spent", counter)
        with self._outline.under(command):
            yield
        job.jump("always")(head)
        finish(job.here)

    def _repeat(self, command: Repeat) -> None:
        if not command.times or not command.body:
            return
        tiling = self._tile(command.body, command.times)
        if tiling is None:
            with self._counted(command):
                self._block(command.body)
            return
        tiles, rest = divmod(command.times, tiling.turns)
        with self._counted(Repeat(tiles, command.body)):
            self._tiled(command.body, tiling)
        self._repeat(Repeat(rest, command.body))

    def _tiled(self, body: Commands, tiling: Tiling) -> None:
        """Each sweep gets its buffers as the swaps before it leave them; the swaps come last."""
        swapped: dict[Buffer, Buffer] = {}
        sweeps: list[tuple[BoundTask, Call]] = []
        pairs: list[tuple[Buffer, Buffer]] = []
        for command in list(body) * tiling.turns:
            if isinstance(command, Run):
                bound = self._bound(command.task, tiling)
                sweeps.append((bound, bound.call(bound.arguments(command.numbers, swapped), 0)))
            elif isinstance(command, Exchange):
                pairs += command.pairs
                for a, b in command.pairs:
                    swapped[a], swapped[b] = swapped.get(b, b), swapped.get(a, a)
        phases = [
            [[sweeps[sweep][1]._replace(part=chunk) for sweep, chunk in thread] for thread in phase]
            for phase in tiling.order(len(sweeps))
        ]
        name = ", ".join(c.task.program.name for c in body if isinstance(c, Run))
        self._outline.add(f"{name}: {tiling.turns} turns, tiled in time")
        traffic = sum(bound.task.traffic for bound, _ in sweeps) // tiling.turns
        self._job.phases(phases, self._data.meter(name, traffic, tiling.turns))
        if pairs:
            self._job.exchange(pairs)

    def _unless(self, command: When | While) -> Callable[[int], None]:
        return self._job.jump("unless", self._job.words(self._data.register(command.flag).address))

    def _when(self, command: When) -> None:
        job, skip = self._job, self._unless(command)
        with self._outline.under(command):
            self._block(command.body)
        finish = job.jump("always")
        skip(job.here)
        if command.otherwise:
            with self._outline.under(command, otherwise=True):
                self._block(command.otherwise)
        finish(job.here)

    def _while(self, command: While) -> None:
        job, counter = self._job, self._job.words(0, command.limit)
        job.control("rewind", counter)
        head = job.here
        with self._outline.under(command):
            self._block(command.test)
            finish = self._unless(command)
            job.refuse("spent", counter, command.message)
            self._block(command.body)
        job.jump("always")(head)
        finish(job.here)
