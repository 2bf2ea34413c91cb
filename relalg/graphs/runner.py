"""Runs a graph's steps: in native segments where the device can, and otherwise one by one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable

from relalg.graphs.native_emits import can_emit_natively
from relalg.graphs.preflight import Preflight, outputs_of
from relalg.graphs.segments import Segment
from relalg.runtime import steps
from relalg.runtime.auxiliaries import auxiliaries_of
from relalg.runtime.context import Context
from relalg.runtime.executor import Runnable
from relalg.runtime.specialise import tables_of
from relalg.runtime.steps import JoinStep, Launch, OnHost, Repeat, Step, Swap, When, While
from relalg.staging import ir
from relalg.staging.analysis.conflicts import conflicts_of, keys_of
from relalg.staging.errors import DataError, KernelError, SchemaError
from relalg.staging.ir.types import Register, Table
from relalg.staging.passes.activation import activated_grids
from relalg.typed.schemas import is_view

Action = Callable[[], None]


class Runner:
    """A graph's steps, ready to run. It is valid until a Python name that a step read is
    rebound."""

    def __init__(self, context: Context, body: list[Step]) -> None:
        body = steps.inlined(body)
        self._context, self._body = context, body
        self._staged = {s: s.stage() for s in steps.leaves(body) if isinstance(s, Launch)}
        every = self._staged.values()
        colour_keys = {
            x: {key for key, _ in keys_of(conflicts_of(x.effects))}
            for x in every
            if x.program.is_sweep
        }
        inverted = {key for x in every for inverse in x.effects.inverses for key, _ in inverse.keys}
        self._indexed_keys = inverted.union(*colour_keys.values())
        # These sweeps are bound again in each run. In a segment, all its other steps would be too.
        changed, outputs = {column for x in every for column in x.effects.changed}, outputs_of(body)
        self._recoloured = {
            x for x, keys in colour_keys.items() if keys & changed or outputs & {*x.effects.tables}
        }
        self._has_views = any(
            is_view(table) for staged in self._staged.values() for table in tables_of(staged)
        )
        self.segments: list[Segment] = []
        self._notices = list({step.notice: None for step in self._staged if step.notice})
        self._recoveries = list({step.recover: None for step in self._staged if step.recover})
        self._preflight = Preflight(context, body)
        self._run = self._block(body, native=context.executor.batches_launches)

    def run(self, due: list[steps.Notice]) -> None:
        """Run every step, and add to `due` the warnings that they ask for."""
        restore = self._preflight.check()
        try:
            self._run()
        except BaseException as error:
            for recover in self._recoveries:
                recover(error)
            if restore is not None and isinstance(error, DataError):
                restore()
            raise
        finally:
            for notice in self._notices:
                flag = self._context.storage.register(notice.flag)
                if flag.read()[0]:
                    flag.data[0] = 0
                    due.append(notice)

    def _needs_host(self, step: Step) -> bool:
        """Whether a step prints, is not a launch or a swap, or changes keys that the host must see.

        The host rebuilds an inverse, a view or a colouring between a key's change and its next use.
        """
        for leaf in steps.leaves([step]):
            if isinstance(leaf, Launch):
                staged = self._staged[leaf]
                prints = any(isinstance(node, ir.Print) for node in ir.walk(staged.program.body))
                if any(x.needs_host for x in auxiliaries_of(self._context, staged)):
                    return True
                if activated_grids(staged.program):  # the host allocates their blocks
                    return True
                if staged.effects.resized and (
                    self._has_views or not can_emit_natively(self._context, staged, self._body)
                ):
                    return True
                if staged in self._recoloured:
                    return True
                if prints or not self._indexed_keys.isdisjoint(staged.effects.changed):
                    return True
                slots = (kind for column in staged.effects.changed for kind in column.slots)
                if self._has_views and any(isinstance(kind, Table) for kind in slots):
                    return True
            elif not isinstance(leaf, Swap) or self._context.storage.column(leaf.a).key_slots:
                return True
        return False

    def _block(self, body: list[Step], *, native: bool) -> Action:
        actions: list[Action] = []
        for on_host, group in itertools.groupby(body, lambda s: not native or self._needs_host(s)):
            if on_host:
                actions += [self._step(step, native=native) for step in group]
            else:
                actions.append(self._segment(list(group)))
        return actions[0] if len(actions) == 1 else lambda: _run_all(actions)

    def _segment(self, body: list[Step]) -> Action:
        context, segment = self._context, Segment(self._context, body)
        one_by_one = self._block(body, native=False)
        self.segments.append(segment)

        def run() -> None:
            try:
                native = None if context.loans else segment.ready()
            except (DataError, SchemaError):  # it is an error only if that step is reached
                native = None
            (native or one_by_one)()

        return run

    def _step(self, step: Step, *, native: bool) -> Action:
        if isinstance(step, Launch):
            return self._launch(step)
        if isinstance(step, Swap):
            return functools.partial(self._context.executor.swap, step.a, step.b)
        if isinstance(step, OnHost | JoinStep):
            return lambda: _on_host(step)
        body = self._block(step.body, native=native)
        if isinstance(step, Repeat):
            return lambda: _run_all(itertools.repeat(body, step.times))
        holds = self._test(step.test, step.flag)
        if isinstance(step, When):
            otherwise = self._block(step.otherwise, native=native)
            return lambda: body() if holds() else otherwise()
        return lambda: _loop(step, holds, body)

    def _launch(self, step: Launch) -> Action:
        context, staged, plans = self._context, self._staged[step], list[Runnable]()

        def run() -> None:
            steps.check(step.versions)
            if not plans or not plans[0].renew(step.ids):
                plans[:] = [context.executor.plan(staged, step.ids)]
            plans[0].run(*step.numbers)

        return run

    def _test(self, test: Launch, flag: Register) -> Callable[[], bool]:
        launch, buffer = self._launch(test), self._context.storage.register(flag)
        device, storage = self._context.device, self._context.storage

        def holds() -> bool:
            storage.flush()  # an emit may have emptied a worklist, whose size is a global
            launch()
            device.check()
            return bool(buffer.read()[0])

        return holds


def _on_host(step: OnHost | JoinStep) -> None:
    steps.check(step.versions)
    if isinstance(step, OnHost):
        step.run()
    else:
        step.stage().run(step.numbers)


def _run_all(actions: Iterable[Action]) -> None:
    for action in actions:
        action()


def _loop(step: While, holds: Callable[[], bool], body: Action) -> None:
    turns = 0
    while holds():
        if turns == step.limit:
            raise KernelError(step.message)
        body()
        turns += 1
