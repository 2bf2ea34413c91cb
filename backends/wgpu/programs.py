"""Compiles a shader to a pipeline, and binds its memory as a bind group."""

from __future__ import annotations

import itertools
import struct
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from relalg.backends.wgpu import global_reductions
from relalg.backends.wgpu.layout import ARENA, SPILLS, BindingLayout, arrange, uses_of
from relalg.backends.wgpu.printer import tables_of, wgsl
from relalg.backends.wgpu.queue import Command, Copy, QueuedDispatch, WgpuQueue
from relalg.backends.wgpu.spills import Spills
from relalg.backends.wgpu.target import AdapterLimits
from relalg.staging.errors import DeviceError
from relalg.staging.ir.shaders import Shader

if TYPE_CHECKING:
    from wgpu import GPUBindGroup, GPUBindGroupLayout, GPUBuffer, GPUComputePipeline

KEPT_PIPELINES = 512  # those of living shaders are kept besides


class Pipeline(NamedTuple):
    compiled: GPUComputePipeline
    slots: GPUBindGroupLayout


class CompiledShader:
    """What is known of one shader. It holds no reference to it, so that it can end with it."""

    def __init__(self, shader: Shader, queue: WgpuQueue, target: AdapterLimits) -> None:
        self.uses = uses_of(shader, target)
        self.written = {use.binding for use in self.uses if use.writes}
        self.spills = Spills(shader, target)
        self.row_bytes = global_reductions.row_bytes(shader.global_reductions)
        self.next_stage = global_reductions.next_stage(shader) if self.row_bytes else None
        self.pipelines: dict[tuple[BindingLayout, int], Pipeline] = {}
        self.tables = None
        if content := tables_of(shader)[0]:
            self.tables = queue.buffer(len(content), "STORAGE|COPY_SRC")
            queue.write(self.tables, 0, np.frombuffer(content, np.uint8))


@dataclass(frozen=True)
class BoundPipeline:
    """A pipeline with its buffers: all of a dispatch but its parameters."""

    pipeline: Pipeline
    layout: BindingLayout
    group: GPUBindGroup
    before: tuple[Copy, ...]
    after: tuple[Copy, ...]
    bases: bytes
    scratch: tuple[GPUBuffer | None, ...]  # kept, so that others can find and share it

    def parameters(self, threads: int, groups: int, first: int, uniforms: bytes) -> bytes:
        given = struct.pack("<5I", 0, threads, groups, 0, first) + uniforms + self.bases
        return given.ljust(self.layout.parameter_bytes, b"\0")

    def commands(self, offset: int, extent: tuple[int, int]) -> list[Command]:
        return [
            *self.before,
            QueuedDispatch(self.pipeline.compiled, self.group, offset, extent),
            *self.after,
        ]


class PipelineCompiler:
    def __init__(self, queue: WgpuQueue, target: AdapterLimits) -> None:
        self._queue, self._target = queue, target
        self._by_text: OrderedDict[str, Pipeline] = OrderedDict()

    def layout(
        self, shader: Shader, program: CompiledShader, sizes: Sequence[int]
    ) -> BindingLayout:
        return arrange(shader.name, program.uses, len(shader.uniforms), sizes, self._target)

    def pipeline(
        self, shader: Shader, program: CompiledShader, layout: BindingLayout, block: int
    ) -> Pipeline:
        if (layout, block) not in program.pipelines:
            text = wgsl(shader, layout, self._target, block)
            pipeline = self._by_text.pop(text, None) or self._compile(shader.name, text, layout)
            program.pipelines[layout, block] = self._by_text[text] = pipeline
            if len(self._by_text) > KEPT_PIPELINES:
                self._by_text.popitem(last=False)
        return program.pipelines[layout, block]

    def _compile(self, name: str, text: str, layout: BindingLayout) -> Pipeline:
        import wgpu

        device = self._queue.device
        first = "read-only-storage" if layout.stored else "uniform"
        kinds: list[dict[str, Any]] = [{"type": first, "has_dynamic_offset": True}]
        kinds += [
            {"type": "storage" if view.writable else "read-only-storage"}
            for _, view, _ in layout.slots()
        ]
        slots = device.create_bind_group_layout(
            entries=[
                {"binding": number, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": kind}
                for number, kind in enumerate(kinds)
            ]
        )
        try:
            compiled = device.create_compute_pipeline(
                layout=device.create_pipeline_layout(bind_group_layouts=[slots]),
                compute={"module": device.create_shader_module(code=text), "entry_point": "main"},
            )
        except wgpu.GPUValidationError as error:
            raise DeviceError(
                f"wgpu cannot compile {name} for this adapter. Try a newer driver or another "
                f"device.\n{error}"
            ) from error
        return Pipeline(compiled, slots)

    def bind(
        self,
        program: CompiledShader,
        pipeline: Pipeline,
        layout: BindingLayout,
        buffers: Sequence[GPUBuffer | None],
        parameters: GPUBuffer,
    ) -> BoundPipeline:
        def buffer(binding: int) -> GPUBuffer:
            found = buffers[binding]
            assert found is not None
            return found

        spans = [(parameters, 0, layout.parameter_bytes)]
        for _, view, index in layout.slots():
            whole, start = buffer(view.binding), index * self._target.piece
            spans.append((whole, start, min(whole.size - start, self._target.piece)))
        group = self._queue.device.create_bind_group(
            layout=pipeline.slots,
            entries=[
                {"binding": number, "resource": {"buffer": whole, "offset": start, "size": size}}
                for number, (whole, start, size) in enumerate(spans)
            ],
        )
        packed = [buffer(binding) for binding in layout.packed]
        starts = list(itertools.accumulate((own.size for own in packed), initial=0))[:-1]
        before, after = [], []
        for binding, own, start in zip(layout.packed, packed, starts, strict=True):
            before.append(Copy(own, 0, buffer(ARENA), start, own.size))
            if binding in program.written:
                after.append(Copy(buffer(ARENA), start, own, 0, own.size))
        bases = struct.pack(f"<{len(starts)}I", *(start // 4 for start in starts))
        return BoundPipeline(
            pipeline, layout, group, (*before,), (*after,), bases, (*buffers[SPILLS:],)
        )
