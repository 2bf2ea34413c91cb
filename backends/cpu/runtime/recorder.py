"""Schedules a list of commands as one job, with temporal tiling and no needless barriers."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator

from relalg.backends.commands import (
    Command,
    Commands,
    Exchange,
    Repeat,
    Reserve,
    Run,
    Task,
    When,
    While,
)
from relalg.backends.cpu.runtime import scatter_strategy, wavefront
from relalg.backends.cpu.runtime.assembler import Assembler
from relalg.backends.cpu.runtime.launch import BoundTask, Call, Phase, following
from relalg.backends.cpu.runtime.stencil_chains import Chain, chained, flattened
from relalg.backends.cpu.runtime.tiling import Cuts, Tiling
from relalg.backends.device import Recording
from relalg.backends.memory import Buffer, Data
from relalg.backends.outline import Outline, heading
from relalg.staging.ir.types import Column, Register, Table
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
        # Launches of one task share its scratch.
        self._bounds: dict[tuple[Task, Cuts | None], BoundTask] = {}
        self._outline = Outline()
        self._sizes: dict[Table, Register] = {}

    def record(self, commands: Commands) -> Recording:
        self._sizes = dict(_sizes_in(commands))
        self._block(chained(commands))
        others = (bound for bound in self._job.bounds if not self._is_resized(bound.task))
        return Recording(following(others, self._job.runner()), self._outline.lines)

    def _is_resized(self, task: Task) -> bool:
        """Whether the job itself decides how many rows a task has."""
        return task.program.table in self._sizes

    def _bound(self, task: Task, cuts: Cuts | None = None) -> BoundTask:
        if (task, cuts) not in self._bounds:
            grid = self._data.rows(task.program.table).grid
            plan = scatter_strategy.plain(cuts.divide(task.rows, grid)) if cuts and grid else None
            self._bounds[task, cuts] = self._bind(task, plan)
            self._job.bounds[self._bounds[task, cuts]] = None
        return self._bounds[task, cuts]

    def _unchained(self, commands: Commands) -> Iterator[Command]:
        """The commands, with only those chains left whole that are worth tiling."""
        for command in commands:
            is_loose = isinstance(command, Chain) and self._tile(command.body, 1) is None
            yield from command.body if isinstance(command, Chain) and is_loose else [command]

    def _block(self, commands: Commands) -> None:
        together: list[Run] = []
        for command in self._unchained(commands):
            if not isinstance(command, Run) or not all(self._apart(command, r) for r in together):
                self._side_by_side(together)
                together = []
            match command:
                case Run():
                    together.append(command)
                case Exchange():
                    self._outline.add(heading(command))
                    self._job.exchange(command.pairs)
                case Reserve():
                    self._outline.add(heading(command))
                    self._job.call_if(self._data.register(command.is_short), command.grow)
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
        if self._is_resized(a.task) or self._is_resized(b.task):
            return False
        (changed, touched), (changes, touches) = self._buffers(a.task), self._buffers(b.task)
        return changed.isdisjoint(touches) and changes.isdisjoint(touched)

    def _buffers(self, task: Task) -> tuple[set[Buffer], set[Buffer]]:
        changed: set[Buffer] = set()
        touched: set[Buffer] = set()
        accesses = task.effects.accesses + task.effects.scratch
        for target, changes in {(a.target, a.changes) for a in accesses}:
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
        for bound in (bound for bound in bounds if self._is_resized(bound.task)):
            size = self._data.register(self._sizes[bound.task.program.table])
            words = size.address, bound.own_runs().address, bound.plan.division.parts
            self._job.control("round_robin", self._job.words(*words))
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
        if command.times == 1:
            self._tiled(command.body, tiling)
            return
        tiles, rest = divmod(command.times, tiling.turns)
        with self._counted(Repeat(tiles, command.body)):
            self._tiled(command.body, tiling)
        self._repeat(Repeat(rest, command.body))

    def _tiled(self, body: Commands, tiling: Tiling) -> None:
        tile: list[Run | Exchange] = []
        sweeps = 0
        for command in list(flattened(body)) * tiling.turns:
            if isinstance(command, Run):
                if sweeps == tiling.sweeps:
                    self._tile_of(tile, tiling)
                    tile, sweeps = [], 0
                sweeps += 1
            tile.append(command)
        self._tile_of(tile, tiling)

    def _tile_of(self, commands: list[Run | Exchange], tiling: Tiling) -> None:
        """Each sweep gets its buffers as the swaps before it leave them; the swaps come last."""
        swapped: dict[Buffer, Buffer] = {}
        calls: list[int] = []
        pairs: list[tuple[Buffer, Buffer]] = []
        for command in commands:
            if isinstance(command, Run):
                bound = self._bound(command.task, tiling.cuts)
                calls += bound.call(bound.arguments(command.numbers, swapped), 0)[:2]
            else:
                pairs += command.pairs
                for a, b in command.pairs:
                    swapped[a], swapped[b] = swapped.get(b, b), swapped.get(a, a)
        tasks = [command.task for command in commands if isinstance(command, Run)]
        wraps, bands = tiling.wraps, tiling.bands
        phases: list[Phase] = []
        for is_seam in range(1 + (bands > 1 or wraps[0])):
            streams = [] if is_seam else tiling.prefetched
            head = len(tasks), *tiling.cuts, tiling.strip, *wraps, is_seam, len(streams)
            tail = (word for x in streams for word in (x.buffer.address, x.start, x.size))
            words = self._job.words(*head, *calls, *tail)
            function = wavefront.library()["wavefront"]
            phases.append([[Call(function, words, band, bands)] for band in range(bands)])
        names, turns = _period([task.program.name for task in tasks])
        name = ", ".join(names)
        self._outline.add(f"{name}: {turns} turn{'s' * (turns > 1)}, tiled in time")
        traffic = sum(task.traffic for task in tasks) // turns
        self._job.phases(phases, self._data.meter(name, traffic, turns))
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


def _sizes_in(commands: Commands) -> Iterator[tuple[Table, Register]]:
    for command in commands:
        if isinstance(command, Reserve):
            yield from command.sizes.items()
        yield from _sizes_in([*getattr(command, "body", ()), *getattr(command, "otherwise", ())])


def _period(names: list[str]) -> tuple[list[str], int]:
    """The shortest list that makes up `names`, and how many times."""
    count = len(names)
    length = next(n for n in range(1, count + 1) if names[:n] * (count // n) == names)
    return names[:length], count // length
