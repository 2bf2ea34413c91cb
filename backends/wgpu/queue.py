"""The device's queue: commands gathered into lists, transfers in order with them, and failures."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from relalg.backends.signals import held_back
from relalg.backends.wgpu import process
from relalg.staging.errors import DeviceError

if TYPE_CHECKING:
    from wgpu import GPUBindGroup, GPUBuffer, GPUComputePipeline, GPUDevice

BATCH = 32  # commands in a list: few enough that the device starts while more are being made
BACKLOG = 128  # lists that may be in flight
CHUNK = 64 << 20  # bytes in one transfer, and in the uploads that may be in flight

_FULL = (
    "The device is out of memory. Use fewer rows or smaller types, "
    "or close other programs that use the GPU."
)
_LOST = (
    "The GPU was lost, with the data on it. Systems reset a GPU when one launch takes seconds. "
    "Start the program again, with less work in each launch."
)


class QueuedDispatch(NamedTuple):
    pipeline: GPUComputePipeline
    group: GPUBindGroup
    offset: int  # of its parameters
    extent: tuple[int, int]


class Copy(NamedTuple):
    source: GPUBuffer
    source_offset: int
    destination: GPUBuffer
    destination_offset: int
    size: int


Command: TypeAlias = QueuedDispatch | Copy


class WgpuQueue:
    """Batches commands for one device.

    All methods but `read` and `wait` are for use within `guard`.
    """

    def __init__(self, device: GPUDevice, largest_buffer: int) -> None:
        self.device = device
        self._largest = largest_buffer
        self._chunk = min(CHUNK, largest_buffer)
        self._lock = threading.RLock()
        self._is_lost = False
        self._mapping: set[object] = set()  # an abandoned wait's callback must outlive its call
        self._commands: list[Command] = []
        self._lists = self._uploaded = 0  # since the device was last known to be idle
        self.parameters = bytearray()  # those of the commands that wait here
        with self.guard():
            usage = "UNIFORM|STORAGE|COPY_SRC"
            self.parameter_buffer = self.buffer(min(1 << 20, largest_buffer), usage)
        process.watch(self)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Hold the queue's lock, and turn wgpu's errors into ours."""
        import wgpu

        process.enter()
        if self._is_lost:
            raise DeviceError(_LOST)
        try:
            with self._lock:
                yield
        except wgpu.GPUError as error:
            if "device is lost" in str(error):
                self._is_lost = True
                raise DeviceError(_LOST) from error
            if isinstance(error, wgpu.GPUOutOfMemoryError) or "enough memory" in str(error):
                raise DeviceError(_FULL) from error
            raise DeviceError(f"wgpu refused the work: {error}") from error

    def buffer(self, size: int, usage: str) -> GPUBuffer:
        if size > self._largest:
            raise DeviceError(
                f"This needs a buffer of {size:,} bytes, and the adapter's largest has "
                f"{self._largest:,}. Use fewer rows or smaller types, or another device."
            )
        return self.device.create_buffer(size=max(size + 15 & -16, 16), usage=usage + "|COPY_DST")

    def add(self, commands: Sequence[Command]) -> None:
        self._commands += commands
        if len(self._commands) >= BATCH:
            self.submit()

    def submit(self) -> None:
        if self._lists >= BACKLOG or self._uploaded >= CHUNK:
            self._drain()
        if self._commands or self.parameters:
            self._send()

    @held_back()  # or the commands could be lost, or run twice
    def _send(self) -> None:
        encoder = self.device.create_command_encoder()
        runs = pipeline = None
        for command in self._commands:
            if isinstance(command, Copy):
                if runs is not None:
                    runs.end()
                    runs = pipeline = None
                encoder.copy_buffer_to_buffer(*command)
                continue
            if runs is None:
                runs = encoder.begin_compute_pass()
            if command.pipeline is not pipeline:
                runs.set_pipeline(pipeline := command.pipeline)
            runs.set_bind_group(0, command.group, (command.offset,))
            runs.dispatch_workgroups(*command.extent)
        if runs is not None:
            runs.end()
        if self.parameters:  # this lands after the earlier lists, so they may share the buffer
            self.device.queue.write_buffer(self.parameter_buffer, 0, bytes(self.parameters))
        self.device.queue.submit([encoder.finish()])
        self._commands, self.parameters = [], bytearray()
        self._lists += 1

    def write(self, buffer: GPUBuffer, offset: int, data: NDArray[np.uint8]) -> None:
        """Upload to a buffer. The offset and the length are multiples of 4."""
        for start in range(0, len(data), self._chunk):
            self.submit()  # a write goes ahead of the next list
            part = data[start : start + self._chunk]
            self.device.queue.write_buffer(buffer, offset + start, part)
            self._uploaded += max(len(part), CHUNK // 1024)

    def read(self, buffer: GPUBuffer, into: NDArray[np.uint8]) -> None:
        for start in range(0, len(into), self._chunk):
            part = into[start : start + self._chunk]
            with held_back(), self.guard():
                mirror = self._mirror(buffer, start, len(part))
            self._map(mirror)
            with held_back(), self.guard():
                part[:] = np.frombuffer(mirror.read_mapped(copy=False), np.uint8)[: len(part)]
                mirror.unmap()
                del mirror  # here, since Python drops a Ctrl-C that lands in a finaliser

    def wait(self) -> None:
        self.read(self.parameter_buffer, np.empty(4, np.uint8))

    def _drain(self) -> None:
        with held_back():
            mirror = self._mirror(self.parameter_buffer, 0, 4)
        self._map(mirror)
        with held_back():
            del mirror

    def _mirror(self, buffer: GPUBuffer, offset: int, size: int) -> GPUBuffer:
        """A copy that the host can map, made after all the work so far."""
        mirror = self.buffer(size, "MAP_READ")
        self._commands.append(Copy(buffer, offset, mirror, 0, size + 3 & -4))
        self._send()
        self._lists = self._uploaded = 0
        return mirror

    def _map(self, mirror: GPUBuffer) -> None:
        with held_back(), self.guard():  # or wgpu may call a callback that is freed
            promise = mirror.map_async("READ_NOSYNC")
            self._mapping.add(promise)
        try:
            promise.sync_wait()
            self._mapping.discard(promise)
        except RuntimeError as error:
            raise DeviceError(f"{_LOST} ({error})") from error
