"""The CPU device: compiles a program for a layout, and binds it to a store's buffers."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Iterator

from relalg.backends.commands import Commands, Task
from relalg.backends.cpu.lowering import lower
from relalg.backends.cpu.runtime import balance, jit, scatter_strategy, strips, tiling
from relalg.backends.cpu.runtime.assembler import Assembler
from relalg.backends.cpu.runtime.cores import default_threads
from relalg.backends.cpu.runtime.launch import BoundTask, Compiled, following
from relalg.backends.cpu.runtime.recorder import CpuRecorder
from relalg.backends.cpu.runtime.target import Target, host
from relalg.backends.device import Device, Launch, Recording, SlowPath, parameter_struct
from relalg.backends.layout import Layout
from relalg.backends.lowering_cache import LOWERING_CODE, cached
from relalg.backends.memory import BLOCK, Data, TableMemory
from relalg.backends.tuning import EAGER, USUAL
from relalg.staging import ir
from relalg.staging.passes.elide_key_checks import can_stop
from relalg.staging.source import NOWHERE

GRAIN = 8000  # vector instructions: less work than this is not worth another thread
LARGE = 16 << 20  # bytes: a launch that moves more finds only some of them in the caches
ALTERNATING = 1 << 20  # bytes: a part that moves more outgrows its core's own cache
UNCACHED = 48 << 20  # bytes: a launch that moves more leaves little of them in the caches

_compiled = weakref.WeakKeyDictionary[ir.Program, dict[tuple[Layout, Target], Compiled]]()
_directions = weakref.WeakKeyDictionary[TableMemory, Iterator[int]]()
LOWERING_CODE.watch()


class CpuDevice(Device):
    """The "cpu" device.

    Tests force what would not pay: a `grain` of 1 threads, reorders and tiles the smallest tables,
    and `scatter` names one of `scatter_strategy.STRATEGIES`, or "gather".
    """

    name = "cpu"
    optimises = reads_indices = spreads = follows_sizes = True
    forms = ("llvm", "assembly")

    def __init__(
        self,
        threads: int | None = None,
        target: Target | None = None,
        grain: int = GRAIN,
        scatter: str | None = None,
    ) -> None:
        self.threads = threads or default_threads()
        self._target, self.grain = target, grain
        self.tuning, self.scatter = EAGER if grain == 1 else USUAL, scatter

    @property
    def target(self) -> Target:
        return self._target or host()

    @property
    def lanes(self) -> int:
        return self.target.width

    def compile(self, program: ir.Program, data: Data, launch: Task | None = None) -> Compiled:
        """The code suits the size of a `launch`, which is not given for part of a tile."""
        layout = Layout.of(program, data)
        if program.table.is_grid and (grid := data.rows(program.table).grid):
            traffic, is_whole = (launch.traffic, launch.is_whole) if launch else (0, False)
            layout = dataclasses.replace(
                layout,
                pitches=grid.pitch_class,
                in_turn=bool(launch and launch.in_turn),
                is_large=traffic > LARGE,
                outgrows_caches=is_whole and traffic > UNCACHED and grid.pitch % BLOCK == 0,
            )
        elif program.table.is_sparse and launch and launch.is_whole:
            is_large, is_uncached = launch.traffic > LARGE, launch.traffic > UNCACHED
            layout = dataclasses.replace(layout, is_large=is_large, outgrows_caches=is_uncached)
        known, key = _compiled.setdefault(program, {}), (layout, self.target)
        if key not in known:
            lowered = cached(lower, program, key[0], self.target.width)
            known[key] = Compiled(lowered, jit.load(lowered.text, self.target, ["rows", "merge"]))
        return known[key]

    def _for_launch(self, task: Task, data: Data) -> Compiled:
        return self.compile(task.program, data, task)

    def _bound(
        self, data: Data, task: Task, plan: scatter_strategy.ScatterPlan | None = None
    ) -> BoundTask:
        compiled = self.compile(task.program, data) if plan else self._for_launch(task, data)
        if task.in_turn:
            plan = scatter_strategy.anywhere(task.rows, compiled.lowered.accumulators, data, 1)
        elif plan is None:
            blocks = balance.usual_blocks(task, turns := balance.turns_of(task, data))
            worth = min(blocks, blocks * compiled.lowered.cost // self.grain, self.threads)
            threads = 1 if compiled.lowered.diagnostics.prints else max(worth, 1)
            wanted = (
                self.scatter
                if self.scatter in scatter_strategy.STRATEGIES and threads > 1
                else None
            )
            plan = scatter_strategy.choose(
                task, compiled.lowered.accumulators, data, threads, wanted
            )
            plan = balance.balanced(plan, task, turns, compiled.lowered, data, self.grain)
            division = strips.ordered(plan.division, task, data, self._strips(task, data))
            plan = dataclasses.replace(plan, division=division)
        return BoundTask(task, compiled, data, plan)

    def _strips(self, task: Task, data: Data) -> int:
        return strips.count(task, data, self.threads, always=self.tuning.always_tiles)

    def bind(self, task: Task, data: Data) -> Launch:
        bound = self._bound(data, task)
        forwards = self._launch(bound, data)
        if not self._alternates(bound):
            return forwards
        plan = dataclasses.replace(bound.plan, division=bound.plan.division.backwards())
        reverse = BoundTask(task, self._for_launch(task, data), data, plan)
        launches = forwards, self._launch(reverse, data)
        directions = _directions.setdefault(data.rows(task.program.table), itertools.cycle((0, 1)))
        return lambda *numbers: launches[next(directions)](*numbers)

    def _alternates(self, bound: BoundTask) -> bool:
        """Whether launches go up and down the table in turn, so that each begins with the rows
        that the last has left in the caches. Their order must not show in the result."""
        task, lowered = bound.task, bound.lowered
        is_large = (
            task.traffic > ALTERNATING * bound.plan.division.parts or self.tuning.always_tiles
        )
        is_large &= task.traffic <= UNCACHED  # the last level then keeps a share either way
        is_ordered = lowered.accumulators or lowered.partials_size or lowered.diagnostics.prints
        is_plain = not (task.is_elastic or task.in_turn or task.effects.scratch or bound.plan.hubs)
        return is_large and is_plain and not (is_ordered or can_stop(task.program))

    def bind_range(self, program: ir.Program, data: Data) -> Launch:
        task, lowered = Task.bare(program), self.compile(program, data).lowered
        if program.kind == "task":  # each has a block to itself, and is worth a thread
            is_serial, size, cost = False, BLOCK, self.grain
        else:
            # In the order of their rows, claims need no atomics and always come out the same.
            is_serial = any(isinstance(node, ir.Claim | ir.Print) for node in ir.walk(program.body))
            size, cost = 1, lowered.cost
        known: dict[int, tuple[BoundTask, Launch]] = {}

        def run(count: int, *numbers: object) -> None:
            count *= size
            blocks = -(-count // BLOCK)
            worth = 1 if is_serial else max(min(blocks, blocks * cost // self.grain), 1)
            threads = self.threads if worth >= self.threads else 1 << (worth.bit_length() - 1)
            if threads not in known:
                plan = scatter_strategy.anywhere(task.rows, lowered.accumulators, data, threads)
                bound = self._bound(data, task, plan)
                known[threads] = bound, self._launch(bound, data)
            bound, launch = known[threads]
            bound.set_count(count)
            launch(*numbers)

        return run

    def _launch(self, bound: BoundTask, data: Data) -> Launch:
        task, job = bound.task, Assembler()
        words, job.bounds[bound] = bound.arguments(), None
        job.phases(bound.phases(words), data.meter(task.program.name, task.traffic))
        pack = functools.partial(parameter_struct(task.program).pack_into, words.data, 0)
        return following([bound], job.runner(pack))

    def record(self, commands: Commands, data: Data) -> Recording:
        tile = functools.partial(
            tiling.plan, data=data, threads=self.threads, always=self.tuning.always_tiles
        )
        return CpuRecorder(data, functools.partial(self._bound, data), tile).record(commands)

    def explain(self, task: Task, data: Data) -> dict[str, str]:
        bound = self._bound(data, task)
        plan, width = bound.plan, self._for_launch(task, data).lowered.width
        found = {
            "vector width": f"{width} lanes ({self.target.cpu})",
            "threads": f"{max(map(len, plan.phases))} of {self.threads}",
        }
        if plan.hubs:
            found["threads"] += ", which share the longest rows' referrers"
        if (count := self._strips(task, data)) > 1:
            found["tiling"] = f"{count} strips along the first axis, for the cache"
        if plan.windows:
            details = filter(None, (plan.strategy, plan.remark, f"{bound.scatter_bytes:,} bytes"))
            found["scatter"] = ", ".join(details)
            found["scatter"] += "; only touched rows are folded" if bound.keeps_flags else ""
        return found

    def slow_paths(self, task: Task, data: Data) -> list[SlowPath]:
        found = self._for_launch(task, data).lowered.slow_paths
        shortfall = self._bound(data, task).plan.shortfall
        return [*found, SlowPath(NOWHERE, shortfall)] if shortfall else found

    def code(self, task: Task, data: Data, form: str) -> str:
        text = self._for_launch(task, data).lowered.text
        return jit.assembly(text, self.target) if form == "assembly" else text

    def describe(self) -> str:
        return f"{self.target.cpu}, {self.target.width} lanes, {self.threads} threads"
