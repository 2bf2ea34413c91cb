"""Device and pinned memory, and copies, after cupy/cuda/memory.pyx and CUDA's rules on waiting."""

import ctypes
import operator

import numpy as np

from .errors import OUT_OF_MEMORY, CUDARuntimeError, OutOfMemoryError
from .machine import POISON, api, gpu
from .streams import get_current_stream, queue_of


class PooledMemory:
    device_id = 0
    _block = None

    def __init__(self, size):
        self.size, self.ptr = size, 0
        if size:
            self._queue = queue_of(None)
            self._block = gpu.allocate(size)
            self.ptr = self._block.start

    def __del__(self):
        if self._block:
            gpu.dropped.append((self._block, self._queue))


class Memory(PooledMemory):
    """Straight from cudaMalloc."""

    @api
    def __init__(self, size):
        gpu.refuse_unsafe()
        try:
            super().__init__(_size(size))
        except OutOfMemoryError:
            raise CUDARuntimeError(OUT_OF_MEMORY) from None
        self._queue = None


class UnownedMemory:
    device_id = 0

    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner = ptr, size, owner


def _size(size):
    if not 0 <= operator.index(size) < 1 << 64:
        raise OverflowError("the size does not fit size_t")
    return int(size)


@api
def alloc(size):
    gpu.refuse_unsafe()  # the pool may have to grow
    return MemoryPointer(PooledMemory(_size(size)), 0)


def _outside_capture(stream=None):
    if (stream or get_current_stream()).is_capturing():
        raise RuntimeError("the current stream is capturing, so this call is disallowed")


def _address(host):
    return host if isinstance(host, int) else host.value


def _upload(target, source, size, queue):
    into, (view, pinned) = gpu.device_bytes(target, size), gpu.host_bytes(source, size)
    read = view if pinned else view().copy().view  # pageable memory is staged before the return
    gpu.counts.uploads += 1
    gpu.counts.uploaded += size
    gpu.submit(queue, lambda: np.copyto(into(), read()))


def _download(target, source, size, queue):
    (into, _), read = gpu.host_bytes(target, size), gpu.device_bytes(source, size)
    gpu.counts.downloads += 1
    gpu.counts.downloaded += size
    gpu.submit(queue, lambda: np.copyto(into(), read()))


class MemoryPointer:
    """The calls without "async" use the null stream, whichever stream is current."""

    device_id = 0

    def __init__(self, mem, offset):
        assert mem.ptr != 0 or offset == 0
        self.mem, self.ptr = mem, mem.ptr + operator.index(offset)

    def __int__(self):
        return self.ptr

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    @api
    def copy_from_device_async(self, src, size, stream=None):
        if size > 0:
            into, read = gpu.device_bytes(self.ptr, size), gpu.device_bytes(src.ptr, size)
            gpu.counts.copied += size
            gpu.submit(queue_of(stream), lambda: np.copyto(into(), read()))

    @api
    def copy_from_host(self, mem, size):
        _outside_capture()
        if size > 0:
            gpu.synchronize(gpu.null)
            _upload(self.ptr, _address(mem), size, gpu.null)  # it may return before the bytes land

    @api
    def copy_from_host_async(self, mem, size, stream=None):
        _outside_capture(stream)
        if size > 0:
            _upload(self.ptr, _address(mem), size, queue_of(stream))

    @api
    def copy_to_host(self, mem, size):
        _outside_capture()
        if size > 0:
            _download(_address(mem), self.ptr, size, gpu.null)
            gpu.synchronize(gpu.null)

    @api
    def copy_to_host_async(self, mem, size, stream=None):
        _outside_capture(stream)
        if size > 0:  # into pageable memory CUDA may block, but does not promise to
            _download(_address(mem), self.ptr, size, queue_of(stream))

    @api
    def memset(self, value, size):
        _outside_capture()
        self._fill(value, size, gpu.null)

    @api
    def memset_async(self, value, size, stream=None):
        self._fill(value, size, queue_of(stream))

    def _fill(self, value, size, queue):
        if size > 0:
            into = gpu.device_bytes(self.ptr, size)
            gpu.submit(queue, lambda: into().fill(value & 0xFF))


@api
def alloc_pinned_memory(size):
    """Like CuPy's, it has `ptr` and is a buffer. Its pool rounds the size up."""
    gpu.refuse_unsafe()
    size = -(-size // 512) * 512

    class PinnedMemoryPointer(ctypes.c_char * size):
        ptr = property(ctypes.addressof)

        def __del__(self):
            gpu.pinned.pop(self.ptr, None)

    memory = PinnedMemoryPointer()
    ctypes.memset(memory, POISON, size)
    gpu.pinned[memory.ptr] = size
    return memory


class MemoryPool:
    @api
    def free_all_blocks(self, stream=None):
        gpu.refuse_unsafe()
