"""One store's use of a GPU: it keeps buffers mirrored there, and sends work that needs them."""

from __future__ import annotations

import struct
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.backends.gpu import fixed
from relalg.backends.gpu.diagnostics_reader import DiagnosticsReader
from relalg.backends.gpu.driver import Dispatch, Driver, Memory
from relalg.backends.memory import Buffer, Meter, Mirror, Place
from relalg.staging.ir.shaders import Shader

NO_PREDICATE = bytes(8)


def words(*numbers: int) -> bytes:
    """Uniforms of 32 bits, none of them negative."""
    return struct.pack(f"<{len(numbers)}Q", *numbers)


class Work(NamedTuple):
    """A dispatch, before its buffers have been found on the device."""

    shader: Shader
    buffers: tuple[Buffer | Memory, ...]  # for each binding
    written: tuple[Buffer, ...]
    uniforms: bytes
    threads: int


class Queue:
    def __init__(self, driver: Driver, block_size: int | None, *, synchronous: bool) -> None:
        self.driver, self.block_size, self.synchronous = driver, block_size, synchronous
        self.diagnostics = DiagnosticsReader(driver)

    def mirror(self, buffer: Buffer) -> _Mirror:
        """The buffer's copy on the device, brought up to date with what the host has written."""
        mirror = buffer.mirror
        if mirror is None:
            mirror = _Mirror(self, self.driver.allocate(buffer.room))
            mirror.is_behind, buffer.mirror = not buffer.is_blank, mirror
        assert isinstance(mirror, _Mirror)
        if mirror.is_behind:
            mirror.memory.upload(buffer.unfetched())
            mirror.is_behind = False
        return mirror

    def memories(self, buffers: Sequence[Buffer | Memory]) -> tuple[Memory, ...]:
        return tuple([self.mirror(b).memory if isinstance(b, Buffer) else b for b in buffers])

    def will_write(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            self.mirror(buffer).is_ahead = True

    def dispatch(self, work: Work) -> Dispatch:
        memories = self.memories(work.buffers)
        return Dispatch(work.shader, memories, work.uniforms, work.threads, self.block_size)

    def send(self, work: Work) -> None:
        dispatch = self.dispatch(work)
        self.will_write(work.written)
        self.driver.launch(dispatch)

    def fixed(
        self, shader: Shader, operands: Sequence[Buffer], uniforms: bytes, threads: int
    ) -> Work:
        written = tuple(buffer for i, buffer in enumerate(operands, 1) if i in shader.written)
        return Work(shader, (self.diagnostics.memory, *operands), written, uniforms, threads)

    def wait(self) -> None:
        self.driver.wait()
        self.diagnostics.check()

    def metered(self, meter: Meter, run: Callable[..., None]) -> Callable[..., None]:
        def counted(*numbers: Any) -> None:
            run(*numbers)
            meter.words[0, 1] += 1

        def timed(*numbers: Any) -> None:
            start = time.perf_counter_ns()
            run(*numbers)
            self.wait()
            meter.words[0] += time.perf_counter_ns() - start, 1

        return timed if self.synchronous else counted


class _Mirror(Mirror):
    def __init__(self, queue: Queue, memory: Memory) -> None:
        self._queue, self.memory = queue, memory

    def download(self, into: NDArray[np.uint8]) -> None:
        self.memory.download(into)

    def upload(self, data: NDArray[np.uint8], offset: int) -> None:
        self.memory.upload(data, offset)

    def fill(self, places: Sequence[Place], values: Sequence[Any]) -> None:
        operands: dict[Buffer, int] = {}
        shader, uniforms = fixed.fill(_pieces(places, operands)), b""
        for place, value in zip(places, values, strict=True):
            data = np.asarray(value).astype(place.dtype).tobytes()
            uniforms += b"".join(data[i : i + 4].ljust(8, b"\0") for i in range(0, len(data), 4))
        self._send(shader, list(operands), uniforms, places[0])

    def copy(self, sources: Sequence[Place], targets: Sequence[Place]) -> None:
        operands: dict[Buffer, int] = {}
        shader = fixed.copy(_pieces(sources, operands), _pieces(targets, operands))
        self._send(shader, list(operands), b"", sources[0])

    def _send(self, shader: Shader, operands: list[Buffer], uniforms: bytes, place: Place) -> None:
        uniforms += NO_PREDICATE
        self._queue.send(self._queue.fixed(shader, operands, uniforms, place.positions))


def _pieces(places: Sequence[Place], operands: dict[Buffer, int]) -> fixed.Slots:
    return tuple(
        (operands.setdefault(place.buffer, len(operands)), place.resolved, place.dtype.itemsize)
        for place in places
    )
