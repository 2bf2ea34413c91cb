# What relalg uses of CuPy, and no more. A test compares these stubs with the real package.
# Each class named ...Api is the type of a module, since CuPy is imported late and handed round.
from typing import Any

import numpy as np

from . import cuda as _cuda

class ndarray:
    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        memptr: _cuda.MemoryPointer,
        strides: tuple[int, ...],
    ) -> None: ...

class RawKernel:
    @property
    def kernel(self) -> _cuda.Function: ...
    @property
    def num_regs(self) -> int: ...
    @property
    def local_size_bytes(self) -> int: ...
    def __call__(
        self, grid: tuple[int], block: tuple[int], args: tuple[object, ...], *, stream: _cuda.Stream
    ) -> None: ...

class RawModule:
    def __init__(self, *, path: str) -> None: ...
    def get_function(self, name: str) -> RawKernel: ...

class CudaApi:
    Event: type[_cuda.Event]
    Memory: type[_cuda.Memory]
    MemoryPointer: type[_cuda.MemoryPointer]
    Stream: type[_cuda.Stream]
    driver: _cuda.DriverApi
    runtime: _cuda.RuntimeApi
    def get_current_stream(self) -> _cuda.Stream: ...

_Array = ndarray
_Module = RawModule

class Api:
    cuda: CudaApi
    RawModule: type[_Module]
    ndarray: type[_Array]
    def get_default_memory_pool(self) -> _cuda.MemoryPool: ...
