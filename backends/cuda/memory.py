"""Memory on a CUDA device."""

from __future__ import annotations

import gc
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from relalg.backends.cuda.printer import ALIGNMENT
from relalg.backends.cuda.queue import OUT_OF_MEMORY, CudaQueue
from relalg.backends.gpu.driver import Memory

if TYPE_CHECKING:
    from cupy import Api
    from cupy.cuda import MemoryPointer, Stream

_STAGED = 64 << 10  # bytes that CUDA takes from the host without waiting for earlier work


class CudaMemory(Memory):
    """Device memory from outside CuPy's pool, which would reuse it while another stream did."""

    def __init__(self, cupy: Api, queue: CudaQueue, size: int) -> None:
        self.size = size
        self._queue = queue
        # Wide loads, and atomics on narrow values, reach the bytes next to their own.
        padded = max(size + -size % ALIGNMENT, ALIGNMENT)

        def zeros(stream: Stream) -> MemoryPointer:
            try:
                memory = cupy.cuda.Memory(padded)
            except RuntimeError as error:
                if getattr(error, "status", None) != OUT_OF_MEMORY:
                    raise
                gc.collect()
                cupy.get_default_memory_pool().free_all_blocks()
                memory = cupy.cuda.Memory(padded)
            pointer = cupy.cuda.MemoryPointer(memory, 0)
            pointer.memset_async(0, padded, stream)
            return pointer

        self.pointer = queue.submit(zeros)

    def upload(self, data: NDArray[np.uint8], offset: int = 0) -> None:
        assert offset + data.nbytes <= self.size
        whole = np.ascontiguousarray(data)
        if whole.nbytes > _STAGED:
            self._queue.wait()  # where Ctrl-C works
        # CUDA has read pageable memory by the time that the call returns.
        copy = (self.pointer + offset).copy_from_host_async
        self._queue.submit(lambda stream: copy(whole.ctypes.data, whole.nbytes, stream))

    def download(self, into: NDArray[np.uint8]) -> None:
        assert into.nbytes <= self.size
        assert into.flags.c_contiguous
        assert into.flags.writeable

        def copy(stream: Stream) -> None:
            self.pointer.copy_to_host_async(into.ctypes.data, into.nbytes, stream)
            stream.synchronize()

        self._queue.wait()
        self._queue.submit(copy)
