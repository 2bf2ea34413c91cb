"""The GPU driver interface on wgpu."""

from __future__ import annotations

import functools
import struct
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.backends.gpu.driver import Dispatch, Driver, Memory
from relalg.backends.wgpu import process
from relalg.backends.wgpu.adapter import open_device
from relalg.backends.wgpu.printer import wgsl
from relalg.backends.wgpu.programs import BoundPipeline, CompiledShader, PipelineCompiler
from relalg.backends.wgpu.queue import Command, WgpuQueue
from relalg.staging import ir
from relalg.staging.errors import DeviceError
from relalg.staging.ir.shaders import Address, Put, Shader
from relalg.staging.ir.types import Scalar

if TYPE_CHECKING:
    from wgpu import GPUBuffer

BLOCK = 256

_opening = threading.Lock()


def open_driver() -> Driver:
    """The one driver of this process."""
    process.enter()
    with _opening:
        return _shared()


@functools.cache
def _shared() -> Driver:
    return WgpuDriver()


class WgpuMemory(Memory):
    def __init__(self, driver: WgpuDriver, size: int) -> None:
        self.size, self._driver = size, driver
        with driver.queue.guard():
            self.buffer = driver.queue.buffer(size, "STORAGE|COPY_SRC")

    def upload(self, data: NDArray[np.uint8], offset: int = 0) -> None:
        queue, whole = self._driver.queue, len(data) & -4
        with queue.guard():
            queue.write(self.buffer, offset, np.ascontiguousarray(data[:whole]))
            if whole < len(data) == self.size - offset:
                queue.write(self.buffer, offset + whole, np.pad(data[whole:], (0, -len(data) % 4)))
                return
            for i in range(whole, len(data)):  # wgpu writes only whole words
                uniforms = struct.pack("<3Q", *divmod(offset + i, 16), int(data[i]))
                memories = self._driver.allocate(4), self
                self._driver.launch(Dispatch(_byte_writer(), memories, uniforms, 1))

    def download(self, into: NDArray[np.uint8]) -> None:
        self._driver.queue.read(self.buffer, into)


@functools.cache
def _byte_writer() -> Shader:
    uniforms = ir.Input(Scalar.I32), ir.Input(Scalar.I32), ir.Input(Scalar.U8)
    body = (Put(Address(1, 0, (16, 1)), args=uniforms),)
    return Shader("upload", 2, ir.Input(Scalar.I32), uniforms, body)


class _Step(NamedTuple):
    """One dispatch as wgpu sees it. A shader with global reductions or spills may take several."""

    shader: Shader
    buffers: tuple[GPUBuffer, ...]
    partials: GPUBuffer | None
    uniforms: bytes
    threads: int
    block: int
    spills: GPUBuffer | None = None
    batch: slice = slice(None)  # of the workgroups

    @property
    def groups(self) -> range:
        return range(-(-self.threads // self.block))


class WgpuDriver(Driver):
    """The driver for wgpu.

    `without` names features to leave unused, and `limits` lowers wgpu's limits by name.
    """

    name = "wgpu"

    def __init__(
        self, without: Collection[str] = (), limits: Mapping[str, int] | None = None
    ) -> None:
        device, self.target, self.capabilities = open_device(without, limits or {})
        self.queue = WgpuQueue(device, self.target.largest_buffer)
        self._compiler = PipelineCompiler(self.queue, self.target)
        self._programs = weakref.WeakKeyDictionary[Shader, CompiledShader]()
        self._scratch: weakref.WeakValueDictionary[tuple[str, int], GPUBuffer]
        self._scratch = weakref.WeakValueDictionary()
        self._bound: dict[tuple[int, ...], tuple[BoundPipeline, list[weakref.ref[Any]]]] = {}

    def allocate(self, size: int) -> Memory:
        return WgpuMemory(self, size)

    def source(self, shader: Shader) -> str:
        with self.queue.guard():
            layout = self._compiler.layout(shader, self._program(shader), _small(shader))
            return wgsl(shader, layout, self.target, self._block(None))

    def compile(self, shader: Shader, block_size: int | None) -> dict[str, str]:
        with self.queue.guard():
            program, block = self._program(shader), self._block(block_size)
            layout = self._compiler.layout(shader, program, _small(shader))
            self._compiler.pipeline(shader, program, layout, block)
        topics = {"block size": str(block)}
        if layout.packed:
            topics["bindings"] = (
                f"over the adapter's {self.target.slots}, so the {len(layout.packed)} smallest "
                "are copied into one buffer for each launch"
            )
        return topics

    def launch(self, dispatch: Dispatch) -> None:
        queue = self.queue
        with queue.guard():
            steps = [(step, self._cached(step, dispatch)) for step in self._steps(dispatch)]
            for step, bound in steps:
                if len(queue.parameters) + self._room(step) > queue.parameter_buffer.size:
                    queue.submit()
                queue.add(self._commands([(step, bound)], queue.parameters))

    def record(self, dispatches: Sequence[Dispatch]) -> Callable[[], None]:
        queue, parameters = self.queue, bytearray()
        with queue.guard():
            steps = [step for dispatch in dispatches for step in self._steps(dispatch)]
            buffer = queue.buffer(sum(map(self._room, steps)), "UNIFORM|STORAGE")
            commands = self._commands([(s, self._bind(s, buffer)) for s in steps], parameters)
            queue.write(buffer, 0, np.frombuffer(parameters, np.uint8))

        def replay() -> None:  # wgpu's command lists are good for one use, so it encodes anew
            with queue.guard():
                queue.add(commands)
                queue.submit()

        return replay

    def wait(self) -> None:
        self.queue.wait()

    def _block(self, wanted: int | None) -> int:
        largest = self.target.largest_block
        if wanted is not None and wanted > largest:
            raise DeviceError(
                f"block_size is {wanted}, and this adapter's largest is {largest}. "
                "Lower it, or leave it out."
            )
        return wanted or min(BLOCK, largest)

    def _program(self, shader: Shader) -> CompiledShader:
        program = self._programs.get(shader)
        if program is None:
            program = self._programs[shader] = CompiledShader(shader, self.queue, self.target)
        return program

    def _steps(self, dispatch: Dispatch) -> Iterator[_Step]:
        shader, memories, uniforms, threads, block_size = dispatch
        buffers = tuple(memory.buffer for memory in memories if isinstance(memory, WgpuMemory))
        assert len(buffers) == shader.bindings
        block, program = self._block(block_size), self._program(shader)
        if program.next_stage is None:
            yield from self._batches(_Step(shader, buffers, None, uniforms, threads, block))
            return
        inputs, role = buffers, "odd"
        while True:
            groups = -(-threads // block)
            partials = self._borrow(role, 1 << (groups * program.row_bytes - 1).bit_length())
            yield from self._batches(_Step(shader, inputs, partials, uniforms, threads, block))
            if groups == 1:
                return
            shader, inputs, uniforms = program.next_stage, (*buffers, partials), b""
            threads, block, role = groups, self._block(None), "even" if role == "odd" else "odd"

    def _batches(self, whole: _Step) -> Iterator[_Step]:
        spills, groups = self._program(whole.shader).spills, whole.groups
        if not spills.offsets:
            yield whole
            return
        most = min(spills.groups(whole.block), len(groups), self.target.groups)
        buffer = self._borrow("spills", 1 << (most * whole.block * spills.stride - 1).bit_length())
        for first in groups[::most]:
            yield whole._replace(batch=slice(first, first + most), spills=buffer)

    def _borrow(self, role: str, size: int) -> GPUBuffer:
        """A buffer whose content matters only within one launch, so that all may share it."""
        buffer = self._scratch.get((role, size))
        if buffer is None:
            buffer = self._scratch[role, size] = self.queue.buffer(size, "STORAGE|COPY_SRC")
        return buffer

    def _cached(self, step: _Step, dispatch: Dispatch) -> BoundPipeline:
        """A step's bound pipeline, cached until the shader or any of the memory is freed."""
        key = (step.block, id(step.shader), *map(id, (step.spills, step.partials, *step.buffers)))
        entry = self._bound.get(key)
        if entry is None:
            known = self._bound

            def forget(_: object) -> None:
                known.pop(key, None)

            owners = (dispatch.shader, *dispatch.memories)
            bound = self._bind(step, self.queue.parameter_buffer)
            entry = known[key] = bound, [weakref.ref(owner, forget) for owner in owners]
        return entry[0]

    def _bind(self, step: _Step, parameters: GPUBuffer) -> BoundPipeline:
        program = self._program(step.shader)
        buffers = [*step.buffers, step.spills, program.tables, step.partials, None]
        sizes = [buffer.size if buffer else 0 for buffer in buffers]
        layout = self._compiler.layout(step.shader, program, sizes)
        if layout.packed:
            buffers[-1] = self._borrow("arena", sum(sizes[binding] for binding in layout.packed))
        pipeline = self._compiler.pipeline(step.shader, program, layout, step.block)
        return self._compiler.bind(program, pipeline, layout, buffers, parameters)

    def _room(self, step: _Step) -> int:
        """An upper bound on the bytes of a step's parameters."""
        return len(step.uniforms) + 4 * len(step.buffers) + 64 + self.target.alignment

    def _commands(
        self, steps: list[tuple[_Step, BoundPipeline]], parameters: bytearray
    ) -> list[Command]:
        """The commands for some steps. Their parameters are appended to `parameters`."""
        commands: list[Command] = []
        for step, bound in steps:
            groups, batch = len(step.groups), step.groups[step.batch]
            rows = -(-len(batch) // self.target.groups)
            parameters += bytes(-len(parameters) % self.target.alignment)
            commands += bound.commands(len(parameters), (-(-len(batch) // rows), rows))
            parameters += bound.parameters(step.threads, groups, batch.start, step.uniforms)
        return commands


def _small(shader: Shader) -> list[int]:
    """Sizes to assume while the memory is unknown."""
    return [16] * (shader.bindings + 4)
