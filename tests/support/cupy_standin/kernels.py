"""RawModule and RawKernel, after cupy/_core/raw.pyx and cupy/cuda/function.pyx.

CuPy passes each argument's bytes unseen. Here each is checked against the kernel's signature.
"""

import functools
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import native
from .arrays import ndarray
from .errors import CUDADriverError, MisuseError
from .machine import api, gpu
from .memory import MemoryPointer
from .streams import queue_of

_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_LARGEST_BLOCK = (1024, 1024, 64)
_PARAMETER_BYTES = 4096  # later versions allow more, on some GPUs
_SHARED_BYTES = 48 << 10
_PYTHON_SCALARS = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}
_functions = {}


class Launch(NamedTuple):
    name: str
    grid: tuple
    block: tuple


@functools.cache  # as in CuPy, a path is read only once, whatever is there later
def _load(code, path, options):
    if path is not None:
        code = Path(path).read_text(encoding="utf-8")
    gpu.counts.modules += 1
    return native.kernels(code, tuple(option for option in options if option.startswith("-D")))


def _checked(kernel, position, parameter, value):
    """An argument's bytes, and the allocation that it points into."""
    kind, size = parameter.kind, parameter.size

    def refuse(given):
        wanted = {"P": "a pointer", "V": f"a struct of {size} bytes"}.get(kind) or np.dtype(
            f"{kind}{size}"
        )
        raise MisuseError(f"argument {position} of {kernel.name} is {wanted}, but got {given}")

    if value is None or isinstance(value, ndarray | MemoryPointer):
        if kind != "P":
            refuse("a pointer")
        if isinstance(value, ndarray):
            element = (parameter.pointee_kind, parameter.pointee_size)
            if element[0] != "V" and element != (value.dtype.kind, value.itemsize):
                refuse(f"an array of {value.dtype}, which it does not point to")
            value = value.data
        address = 0 if value is None else value.ptr
        if address and not gpu.find(address):
            refuse("an address outside device memory")
        return struct.pack("P", address), gpu.find(address)
    if isinstance(value, np.ndarray) and value.size != 1:
        raise TypeError("Only numpy.ndarrays of size one can be passed by value")
    if type(value) in _PYTHON_SCALARS:
        value = _PYTHON_SCALARS[type(value)](value)
    if not isinstance(value, np.generic | np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if (value.dtype.kind, value.dtype.itemsize) != (kind, size) or not value.dtype.isnative:
        refuse(value.dtype)
    return value.tobytes(), None


def _extents(sizes):
    if not isinstance(sizes, tuple):
        raise TypeError(f"expected tuple, got {type(sizes).__name__}")
    if not all(isinstance(size, int | np.integer) for size in sizes):
        raise TypeError("an integer is required")
    if min(sizes) < 1:
        raise MisuseError(f"CuPy would launch {sizes} as if each were at least 1")
    return tuple(map(int, (*sizes, 1, 1)[:3]))


class Function:
    def __init__(self, kernel):
        self.ptr = id(kernel)
        self._kernel = _functions[self.ptr] = kernel
        end = 0
        for parameter in kernel.parameters:
            end += -end % min(parameter.size, 8) + parameter.size
        if end > _PARAMETER_BYTES or kernel.shared_bytes > _SHARED_BYTES:
            raise MisuseError(f"{kernel.name} has too many parameters, or too much shared memory")

    @api
    def __call__(self, grid, block, args, shared_mem=0, stream=None):
        kernel, grid, block = self._kernel, _extents(grid), _extents(block)
        limits = zip(grid + block, _LARGEST_GRID + _LARGEST_BLOCK, strict=True)
        threads = block[0] * block[1] * block[2]
        if threads > kernel.max_threads or any(size > limit for size, limit in limits):
            raise CUDADriverError(1)
        if len(args) != len(kernel.parameters):
            wanted = len(kernel.parameters)
            raise MisuseError(f"{kernel.name} takes {wanted} arguments, but got {len(args)}")
        pairs = enumerate(zip(kernel.parameters, args, strict=True))
        checked = [_checked(kernel, position, *pair) for position, pair in pairs]

        def action():
            for _, memory in checked:
                if memory:
                    memory.check()
            gpu.counts.kernels_run += 1
            kernel.run(grid, block, [data for data, _ in checked])

        queue = queue_of(stream)
        gpu.counts.launches += queue.captured is None
        gpu.launched.append(Launch(kernel.name, grid, block))
        gpu.submit(queue, action)


class RawKernel:
    num_regs = local_size_bytes = 0  # only NVRTC knows

    def __init__(self, code, name, options=()):
        if not isinstance(options, tuple):
            raise TypeError(f"expected tuple, got {type(options).__name__}")
        self.code, self.name, self.options, self.file_path = code, name, options, None

    def __call__(self, grid, block, args, **kwargs):
        self.kernel(grid, block, args, **kwargs)

    @functools.cached_property
    @api
    def kernel(self):
        gpu.refuse_unsafe()
        kernels = _load(self.code, self.file_path, self.options)
        if self.name not in kernels:
            raise CUDADriverError(500)
        return Function(kernels[self.name])


class RawModule:
    """A `path` holds CUDA text here, in place of a compiled image."""

    def __init__(self, *, code=None, path=None, options=()):
        if (code is None) == (path is None):
            raise TypeError("Exactly one of `code` and `path` keyword arguments must be given.")
        if not isinstance(path if code is None else code, str):
            raise TypeError("expected str")
        self.code, self.file_path, self.options = code, path, options

    def get_function(self, name):
        kernel = RawKernel(self.code, name, self.options)
        kernel.file_path = self.file_path
        _ = kernel.kernel  # loads it now
        return kernel


@api
def active_blocks(function, block, shared_bytes):
    """A multiprocessor of sm_75 holds 1024 threads, in at most 16 blocks."""
    return min(1024 // block, 16) if block <= _functions[function].max_threads else 0


@api
def best_block(function, shared_bytes, limit):
    block = min(limit or 1024, _functions[function].max_threads)
    return active_blocks(function, block, shared_bytes) * gpu.multiprocessors, block
