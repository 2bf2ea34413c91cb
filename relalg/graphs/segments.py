"""Compiles a sequence of graph steps that needs nothing from the host into one native call."""

from __future__ import annotations

import functools
from collections.abc import Callable

from relalg.backends import commands
from relalg.backends.commands import Run, Task
from relalg.graphs.native_emits import NativeEmits
from relalg.runtime import moves, steps
from relalg.runtime.auxiliaries import auxiliaries_of, prepare_all, run_with
from relalg.runtime.context import Context
from relalg.runtime.launch import LaunchHooks, positions, use_of
from relalg.runtime.size_classes import SizeClassCache
from relalg.runtime.specialise import specialise, task_of
from relalg.runtime.steps import Launch, Step, Swap
from relalg.staging import ir
from relalg.staging.analysis.effects import Effects, effects_of
from relalg.staging.ir.types import Column
from relalg.staging.passes.arguments import passed_checks
from relalg.staging.passes.fuse import fuse
from relalg.storage import layouts
from relalg.storage.hysteresis import Amortiser

_LARGEST_FUSED = 1500  # nodes: past this, spills and compile time outweigh a pass over the data


class Segment:
    """Such a sequence: it specialises and fuses the launches, and has the device record them."""

    def __init__(self, context: Context, body: list[Step]) -> None:
        every = [step.stage() for step in steps.leaves(body) if isinstance(step, Launch)]
        self._auxiliaries = list({x: None for each in every for x in auxiliaries_of(context, each)})
        if any(staged.effects.resized for staged in every):
            self._auxiliaries.append(emits := NativeEmits(context, body))
            body = emits.steps
        self._context, self._storage, self._body = context, context.storage, body
        self.epoch = -1
        self._run: Callable[[], None] | None = None
        self._tasks: dict[Launch, Task] = {}
        self._by_value: dict[Swap, Launch] = {}
        self._launches = list({x: None for x in steps.leaves(body) if isinstance(x, Launch)})
        self._versions = list(
            {version: None for step in self._launches for version in step.versions}
        )
        self._sizes = SizeClassCache[tuple[Callable[[], None] | None, list[str]]](
            context, has_subsets=any(step.subset for step in self._launches)
        )
        # These outlast a binding, so that the next one finds their code compiled.
        self._moves: dict[tuple[Column, Column], Launch] = {}
        self._programs: dict[tuple[ir.Program, ir.Program], tuple[ir.Program, Effects] | None] = {}
        self._fused: dict[tuple[Task, Task], Task | None] = {}
        self.outline: list[str] = []

    def ready(self) -> Callable[[], None] | None:
        """A function that runs the segment; None while it uses a key that is not yet set."""
        steps.check(self._versions)
        if self._auxiliaries:
            prepare_all(self._context, self._auxiliaries)
        if self.epoch != self._storage.epoch or self._run is None:
            found = self._sizes.find()
            self._run, self.outline = found if found and found[0] else self._bind()
            self._sizes.depend(self)
        return self._run

    def _bind(self) -> tuple[Callable[[], None] | None, list[str]]:
        self._amortiser().charge_ahead()
        self._arrange()
        effects = [task.effects for task in self._tasks.values()]
        swaps = (step for step in steps.leaves(self._body) if isinstance(step, Swap))
        swapped = [column for swap in swaps for column in (swap.a, swap.b)]
        hooks, run, outline = LaunchHooks(self._storage, effects, swapped), None, self.outline
        if not hooks.unsure:
            recording = self._context.device.record(self._commands(self._body), self._storage)
            run, outline = self._amortiser().around(hooks.around(recording.run)), recording.outline
            if self._auxiliaries:
                run = functools.partial(run_with, self._auxiliaries, run)
        return self._sizes.keep((run, outline), {step.stage(): None for step in self._tasks})

    def _amortiser(self) -> Amortiser:
        storage, runs = self._storage, steps.runs(self._body)
        return Amortiser(storage, (use_of(storage, step.stage(), step.ids, n) for step, n in runs))

    def _arrange(self) -> None:
        """Choose the layouts for every step, before any of them is compiled."""
        storage, leaves = self._storage, list(steps.leaves(self._body))
        launches = self._launches
        # No order or schedule can follow a key that changes in the middle of a native call.
        storage.expect_changes(x for step in launches for x in step.stage().effects.changed)
        swapped = (x for step in leaves if isinstance(step, Swap) for x in (step.a, step.b))
        storage.stop_copying(map(storage.column, swapped))
        epoch = None
        while epoch != storage.epoch:
            epoch, self._by_value, self._fused = storage.epoch, {}, {}
            for swap in (step for step in leaves if isinstance(step, Swap)):
                if not layouts.make_alike(storage, storage.column(swap.a), storage.column(swap.b)):
                    if (pair := (swap.a, swap.b)) not in self._moves:
                        name = f"swap {swap.a} and {swap.b}"
                        self._moves[pair] = moves.copy(name, pair, (swap.b, swap.a))
                    self._by_value[swap] = self._moves[pair]
            shared: dict[tuple[object, ...], Task] = {}
            self._tasks = {}
            for step in (*launches, *self._by_value.values()):
                passed = passed_checks(step.stage().program, step.numbers)
                key = step.stage(), step.subset, passed
                if key not in shared:
                    shared[key] = self._specialised(step, passed)
                self._tasks[step] = shared[key]
            prepare_all(self._context, self._auxiliaries)

    def _specialised(self, step: Launch, passed: frozenset[ir.Node]) -> Task:
        return specialise(self._context, step.stage(), step.ids, passed)

    def _run_of(self, step: Launch) -> Run:
        return Run(self._tasks[step], positions(step.numbers))

    def _commands(self, body: list[Step]) -> commands.Commands:
        result: list[commands.Command] = []
        apart: set[Run] = set()

        def add(run: Run, *, may_fuse: bool = True) -> None:
            last = result[-1] if result and may_fuse and result[-1] not in apart else None
            if isinstance(last, Run) and (task := self._fusion(last.task, run.task)):
                result[-1] = Run(task, last.numbers + run.numbers)
            else:
                result.append(run)
                apart.update(() if may_fuse else [run])

        for step in body:
            match step:
                case Launch() if colours := self._tasks[step].colours:
                    result += (Run(task, positions(step.numbers)) for task in colours)
                case Launch():
                    result += filter(None, [step.reserve])
                    add(self._run_of(step), may_fuse=step.may_fuse)
                case Swap() if step in self._by_value:
                    add(self._run_of(self._by_value[step]))
                case Swap():
                    a, b = (self._storage.column(column).buffers for column in (step.a, step.b))
                    result.append(commands.Exchange(tuple(zip(a, b, strict=True))))
                case steps.Repeat():
                    # A loop of nothing but jumps would never look for Ctrl-C.
                    if step.times and (turn := self._commands(step.body)):
                        result.append(commands.Repeat(step.times, turn))
                case steps.When():
                    add(self._run_of(step.test))
                    arms = self._commands(step.body), self._commands(step.otherwise)
                    result.append(commands.When(step.flag, *arms))
                case steps.While():
                    test, turn = [self._run_of(step.test)], self._commands(step.body)
                    result.append(commands.While(test, step.flag, turn, step.limit, step.message))
        return result

    def _fusion(self, a: Task, b: Task) -> Task | None:
        """One task for both, where they stream over some of the same fields."""
        if (a, b) not in self._fused:
            self._fused[a, b] = None
            same_rows = a.program.table is b.program.table and a.rows.equals(b.rows)
            overlap = set(a.effects.columns) & set(b.effects.columns)
            pays = a.program.kind == "scalar" or overlap
            alike = same_rows and a.is_elastic == b.is_elastic
            if alike and pays and (fused := self._program(a.program, b.program)):
                task = task_of(self._storage, *fused, a.rows, a.is_whole, is_elastic=a.is_elastic)
                self._fused[a, b] = task
        return self._fused[a, b]

    def _program(self, a: ir.Program, b: ir.Program) -> tuple[ir.Program, Effects] | None:
        if (a, b) not in self._programs:
            small = sum(1 for _ in ir.walk(a.body + b.body)) <= _LARGEST_FUSED
            program = fuse(a, b) if small else None
            self._programs[a, b] = (program, effects_of(program)) if program else None
        return self._programs[a, b]
