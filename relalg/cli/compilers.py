"""Compiles staged code for a GPU, with no data: the part of `relalg check` that has a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from unittest import mock

from relalg.backends.cuda import nvrtc, printer
from relalg.backends.gpu.device import GpuDevice
from relalg.backends.gpu.driver import Capabilities
from relalg.backends.gpu.lowering import lower
from relalg.backends.layout import Layout
from relalg.joins.body import JoinBody
from relalg.joins.emitting_kernels import EmitPlan
from relalg.joins.session import Session
from relalg.primitives.workspace import Workspace
from relalg.runtime.context import Context
from relalg.runtime.devices import open_device
from relalg.runtime.sparse_cells import lowering_for
from relalg.staging import ir
from relalg.staging.errors import DeviceError
from relalg.staging.ir.shaders import Shader
from relalg.staging.ir.types import Column
from relalg.staging.ir.unit import ITEMS
from relalg.staging.passes.activation import activated_grids, executor
from relalg.staging.passes.elide_key_checks import trust_keys
from relalg.staging.stage import Staged
from relalg.storage import layouts
from relalg.storage.storage import Storage

_USUAL_ARCHITECTURE = 75  # the oldest that CUDA 12 and 13 share


class DeviceCompiler(ABC):
    """Lowers staged kernels and joins to shaders, which a subclass compiles."""

    capabilities: Capabilities

    def compile(self, variants: Sequence[Staged]) -> str:
        """Raise DeviceError, or say what the most demanding of a kernel's variants needs."""
        return self._compile([self._lowered(staged) for staged in variants])

    def compile_joins(self, bodies: Sequence[JoinBody]) -> str:
        """Like `compile`, for a join's variants, run with no indexes."""
        return self._compile([shader for body in bodies for shader in self._of_join(body)])

    def _of_join(self, body: JoinBody) -> list[Shader]:
        """Go through a call on tables of one row, and lower each launch in place of making it."""
        context, shaders = Context(open_device("python")), dict[ir.Program, Shader]()
        storage = context.storage = Storage(optimises=True)
        touched = [table for part in body.parts for table in part.effects.tables]
        for table in dict.fromkeys([*body.tables, *touched, *(o.table for o in body.outputs)]):
            if table is not ITEMS:
                storage.add(table, (1,) * max(table.axes, 1))
        effects = [part.effects for part in body.parts]
        keys = [key for each in effects for inverse in each.inverses for key, _ in inverse.keys]
        keys += [key for each in effects for key in each.required]
        for key in (*keys, *(key for output in body.outputs for key in output.primary)):
            storage.column(key).is_complete = True

        def note(space: Workspace, program: ir.Program, *numbers: object) -> None:
            if program.name.partition(": ")[0] == body.name:  # and not the library's sorts and sums
                layout = Layout.of(program, space, names_rows=True)
                shaders[program] = lower(program, layout, self.capabilities).shader

        sides = [(storage.rows(table), None) for table in body.tables]
        with mock.patch.object(Workspace, "run", note):
            session = Session(context, body, sides, is_self=False)
            session.run([0] * len(body.parameters), [], [], verify=False)
        return list(shaders.values())

    @abstractmethod
    def _compile(self, shaders: Sequence[Shader]) -> str: ...

    def _lowered(self, staged: Staged) -> Shader:
        """Lower a kernel as for a new store, in which every key is set and no row has moved."""
        context, effects = Context(open_device("python")), staged.effects
        storage = context.storage = Storage(optimises=True)
        for table in effects.tables + effects.resized:
            storage.add(table, (0,) * max(table.axes, 1))
        if effects.resized:
            staged = EmitPlan(context, staged, None).prepare()
        space = Workspace(context, staged.program.name)
        for array in (a.target for a in effects.scratch if isinstance(a.target, Column)):
            storage.scratch[array] = space.places(array)
        layouts.pack_gathered(storage, effects)
        program = trust_keys(staged.program, frozenset(effects.required))
        if activated_grids(program):
            program = executor(program, marks=True)
        if lowering := lowering_for(storage, program, 1, is_whole=True):
            program = lowering.apply(program)
        layout = Layout.of(program, storage, names_rows=True)
        return lower(program, layout, self.capabilities).shader


class Nvrtc(DeviceCompiler):
    """Compiles for a CUDA architecture, with no GPU, and reports registers and spills."""

    def __init__(self, architecture: int | None) -> None:
        self._architecture = architecture or _USUAL_ARCHITECTURE
        known = nvrtc.architectures()
        if self._architecture not in known:
            raise DeviceError(
                f"NVRTC {nvrtc.version()} does not know sm_{self._architecture}. For --arch, "
                f"choose among {', '.join(map(str, known))}"
            )
        self.capabilities = Capabilities(f"sm_{self._architecture}")

    def _compile(self, shaders: Sequence[Shader]) -> str:
        texts = {printer.source(shader) for shader in shaders}
        usages = [nvrtc.usage(text, self._architecture) for text in texts]
        registers, spilled, _ = map(max, zip(*usages, strict=True))
        spills = f"{spilled:,} bytes spilled" if spilled else "no spills"
        return f"{self.capabilities.adapter}: {registers} registers, {spills}"


class OnAdapter(DeviceCompiler):
    """Compiles with the driver of this machine's GPU."""

    def __init__(self, name: str) -> None:
        device = open_device(name)
        assert isinstance(device, GpuDevice)
        self._driver, self.capabilities = device.driver, device.driver.capabilities

    def _compile(self, shaders: Sequence[Shader]) -> str:
        for shader in shaders:
            self._driver.compile(shader, None)
        return f"compiles on {self.capabilities.adapter}"
