"""A GPU as a device, on any driver."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from typing import Any

from numpy.typing import NDArray

from relalg.backends.commands import Commands, Task
from relalg.backends.device import Device, Launch, Recording
from relalg.backends.gpu.driver import Capabilities, Driver
from relalg.backends.gpu.launch import BoundShader
from relalg.backends.gpu.lowering import LoweredShader, lower
from relalg.backends.gpu.queue import Queue
from relalg.backends.gpu.recorder import GpuRecorder
from relalg.backends.layout import Layout
from relalg.backends.memory import Buffer, Data
from relalg.backends.tuning import EAGER, USUAL
from relalg.staging import ir
from relalg.staging.ir.types import Column

_FORMS = {"cuda": ("cuda",), "wgpu": ("wgsl",)}
_lowered = weakref.WeakKeyDictionary[ir.Program, dict[tuple[Layout, Capabilities], LoweredShader]]()


class GpuDevice(Device):
    """A GPU, for one store. Tests make it `eager`, to reorder even the smallest tables."""

    optimises = has_own_memory = True
    least_colour, most_in_turn = 32, 256  # one thread is slow, and a driver may cut a long loop

    def __init__(
        self,
        driver: Driver,
        block_size: int | None = None,
        *,
        synchronous: bool = False,
        eager: bool = False,
        scatter: str | None = None,
    ) -> None:
        self.driver, self.name, self.forms = driver, driver.name, _FORMS[driver.name]
        self.tuning, self.scatter = EAGER if eager else USUAL, scatter
        self._queue = Queue(driver, block_size, synchronous=synchronous)

    def lower(self, program: ir.Program, data: Data, *, in_turn: bool = False) -> LoweredShader:
        known = _lowered.setdefault(program, {})
        layout = dataclasses.replace(Layout.of(program, data, names_rows=True), in_turn=in_turn)
        key = layout, self.driver.capabilities
        if key not in known:
            known[key] = lower(program, *key)
        return known[key]

    def _bound(self, data: Data, task: Task) -> BoundShader:
        lowered = self.lower(task.program, data, in_turn=task.in_turn)
        self.driver.compile(lowered.shader, self._queue.block_size)
        return BoundShader(self._queue, task, lowered, data)

    def bind(self, task: Task, data: Data) -> Launch:
        launch = self._bound(data, task).launch
        return self._queue.metered(data.meter(task.program.name, task.traffic), launch)

    def bind_range(self, program: ir.Program, data: Data) -> Launch:
        launch = self._bound(data, Task.bare(program)).launch_first
        return self._queue.metered(data.meter(program.name, 0), launch)

    def record(self, commands: Commands, data: Data) -> Recording:
        return GpuRecorder(self._queue, data, functools.partial(self._bound, data)).record(commands)

    def check(self) -> None:
        self._queue.diagnostics.check()

    def wait(self) -> None:
        self._queue.wait()

    def lend(self, buffer: Buffer, view: NDArray[Any]) -> Any:
        if not self.driver.capabilities.lends:
            return super().lend(buffer, view)
        offset = view.ctypes.data - buffer.unfetched().ctypes.data if view.size else 0
        memory = self._queue.mirror(buffer).memory
        return self.driver.view(memory, offset, view.shape, view.strides, view.dtype)

    def reclaim(self, buffer: Buffer) -> None:
        if self.driver.capabilities.lends:
            self._queue.will_write([buffer])
        else:
            super().reclaim(buffer)

    def renew(self, buffer: Buffer) -> None:
        if self.driver.capabilities.lends:
            self._queue.mirror(buffer)
        else:
            super().renew(buffer)

    def explain(self, task: Task, data: Data) -> dict[str, str]:
        shader = self.lower(task.program, data).shader
        found = dict(self.driver.compile(shader, self._queue.block_size))
        if any(a.reduces and isinstance(a.target, Column) for a in task.effects.accesses):
            found["scatter"] = "atomics"
        return found

    def code(self, task: Task, data: Data, form: str) -> str:
        return self.driver.source(self.lower(task.program, data).shader)

    def describe(self) -> str:
        return self.driver.capabilities.adapter
