"""The modules, under CuPy's names. What is not modelled is absent, so its use is an error."""

from types import ModuleType

import numpy as np

from . import arrays, errors, kernels, memory, streams
from .errors import CUDARuntimeError
from .machine import api, gpu

MODULES = {}
NAME = b"CPU stand-in for a GPU"


def _module(name, *objects, **named):
    module = MODULES[name] = ModuleType(name)
    vars(module).update({each.__name__: each for each in objects}, **named)
    return module


@api
def _check_device(device):
    if device != 0:
        raise CUDARuntimeError(101)


def _properties(device):
    _check_device(device)
    major, minor = gpu.compute_capability
    sizes = {"multiProcessorCount": gpu.multiprocessors, "totalGlobalMem": gpu.capacity}
    return {"name": NAME, "major": major, "minor": minor, **sizes}


def _event_query(event):
    """It returns a fault's status, and does not raise it."""
    return gpu.failure or (0 if streams.events[event].done else 600)


@api
def _device_synchronize():
    for queue in gpu.capturing:
        gpu.refuse_capture(queue)
    gpu.synchronize_device()


_runtime = _module(
    "cupy.cuda.runtime",
    CUDARuntimeError,
    getDeviceCount=api(lambda: gpu.devices),
    getDevice=api(lambda: 0),
    setDevice=_check_device,
    getDeviceProperties=_properties,
    driverGetVersion=lambda: gpu.driver_version,
    deviceSynchronize=_device_synchronize,
    eventQuery=_event_query,
    memGetInfo=api(lambda: (gpu.free_memory(), gpu.capacity)),
    streamPerThread=streams.PER_THREAD,
    streamCaptureModeGlobal=0,
    streamCaptureModeThreadLocal=1,
    streamCaptureModeRelaxed=2,
)
_driver = _module(
    "cupy.cuda.driver",
    errors.CUDADriverError,
    occupancyMaxPotentialBlockSize=kernels.best_block,
    occupancyMaxActiveBlocksPerMultiprocessor=kernels.active_blocks,
)
_memory = (memory.Memory, memory.MemoryPointer, memory.UnownedMemory, memory.alloc)
_cuda = _module(
    "cupy.cuda",
    *_memory,
    memory.alloc_pinned_memory,
    streams.Stream,
    streams.Event,
    streams.Graph,
    streams.get_current_stream,
    runtime=_runtime,
    driver=_driver,
    memory=_module("cupy.cuda.memory", *_memory, errors.OutOfMemoryError),
    compiler=_module("cupy.cuda.compiler", errors.CompileException),
)
cupy = _module(
    "cupy",
    arrays.ndarray,
    arrays.asarray,
    arrays.asnumpy,
    arrays.full,
    kernels.RawKernel,
    kernels.RawModule,
    __version__="14.2.0",
    cuda=_cuda,
    fft=_module("cupy.fft", **{n: arrays.lifted(getattr(np.fft, n)) for n in arrays.TRANSFORMS}),
    empty=lambda shape, dtype=float: arrays.ndarray(shape, dtype),
    zeros=lambda shape, dtype=float: arrays.full(shape, 0, dtype),
    get_array_module=lambda *args: cupy if arrays.ndarray in map(type, args) else np,
    get_default_memory_pool=memory.MemoryPool,
    **{name: arrays.lifted(getattr(np, name)) for name in arrays.FUNCTIONS},
)
