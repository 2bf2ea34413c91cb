"""NVIDIA's GPUs, through CuPy."""

from __future__ import annotations

import contextlib
import importlib
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakKeyDictionary

import numpy as np

from relalg.backends.cuda import nvrtc, printer
from relalg.backends.cuda.memory import CudaMemory
from relalg.backends.cuda.queue import FORKED, CudaQueue
from relalg.backends.gpu.driver import Capabilities, Dispatch, Driver, Memory
from relalg.staging import cache
from relalg.staging.errors import DeviceError
from relalg.staging.ir.shaders import Shader
from relalg.staging.ir.types import stored_as

if TYPE_CHECKING:
    from cupy import Api, RawKernel
    from cupy.cuda import Stream

_OLDEST = 60  # the first architecture that adds doubles atomically
_LARGEST_BLOCK = 1024
_SMALL_BLOCK = 64
_NOT_INITIALISED, _OLD_DRIVER = 3, 35

_opened: list[CudaDriver] = []
_opening = threading.Lock()


def open_driver() -> Driver:
    """The driver of the GPU that was CuPy's current one at the first call."""
    if not _opened:
        with _opening:
            if not _opened:
                driver = CudaDriver(_import_cupy(), nvrtc.build)
                nvrtc.version()  # so that its absence shows now, and not at the first launch
                _opened.append(driver)
    _opened[0].queue.check_process()
    return _opened[0]


def choose_gpu(turn: int) -> None:
    """Give a machine's GPUs to its processes round-robin.

    A process that has already opened its GPU, or left the first, keeps it.
    """
    runtime = _import_cupy().cuda.runtime
    with contextlib.suppress(RuntimeError):  # opening the driver will say what is wrong
        if not _opened and (count := runtime.getDeviceCount()) and runtime.getDevice() == 0:
            runtime.setDevice(turn % count)


def _import_cupy() -> Api:
    try:
        return cast("Api", importlib.import_module("cupy"))
    except (ImportError, OSError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            raise DeviceError(f"the cuda device needs CuPy. {nvrtc.INSTALL}") from None
        raise DeviceError(f"CuPy does not load. {nvrtc.INSTALL}. It says: {error}") from error


def _unavailable(error: RuntimeError) -> DeviceError:
    status = getattr(error, "status", None)
    if status == _NOT_INITIALISED:
        advice = FORKED
    elif status == _OLD_DRIVER:
        advice = (
            "NVIDIA's driver is missing, or too old for this CuPy. Install or update it; if "
            "`nvidia-smi` shows CUDA 12, install 'relalg-sim[cuda12]' in place of cuda13"
        )
    else:
        advice = "See that `nvidia-smi` lists a GPU, and that CUDA_VISIBLE_DEVICES does not hide it"
    return DeviceError(f"CUDA finds no GPU to use ({error}). {advice}")


class _Program:
    """A kernel, and how to launch it for one shader and choice of block size."""

    def __init__(self, kernel: RawKernel, shader: Shader, block: int, resident: int) -> None:
        self.kernel = kernel
        self.block = block
        self.resident = resident  # the blocks that the GPU runs at once
        self.has_global_reductions = bool(shader.global_reductions or shader.bins)
        self.has_uniforms_in_memory = printer.has_uniforms_in_memory(shader)
        self.uniforms: CudaMemory | None = None
        self._dtypes = [stored_as(uniform.type).dtype for uniform in shader.uniforms]
        self._layout = np.dtype(
            {
                "names": [str(n) for n in range(len(self._dtypes))],
                "formats": self._dtypes,
                "offsets": range(0, 8 * len(self._dtypes), 8),
                "itemsize": 8 * len(self._dtypes),
            }
        )
        self._last: tuple[bytes, tuple[object, ...]] = (b"", ())

    def scalars(self, uniforms: bytes) -> tuple[object, ...]:
        """The uniforms as NumPy scalars, since CuPy takes an argument's size from its type."""
        last = self._last
        if last[0] != uniforms:
            last = self._last = uniforms, tuple(np.frombuffer(uniforms, self._layout)[0])
        return last[1]


class CudaDriver(Driver):
    name = "cuda"

    def __init__(self, cupy: Api, build: Callable[[str, int], bytes]) -> None:
        """`build` compiles CUDA C for an architecture, into a file's worth for `RawModule`."""
        self._cupy, self._build = cupy, build
        runtime = cupy.cuda.runtime
        try:
            if not runtime.getDeviceCount():
                raise RuntimeError("it counts none")
            self.queue = CudaQueue(cupy)
            properties = runtime.getDeviceProperties(self.queue.device)
            major, minor = divmod(runtime.driverGetVersion() // 10, 100)
        except RuntimeError as error:
            raise _unavailable(error) from error
        adapter = properties["name"].decode(errors="replace")
        self._architecture = 10 * properties["major"] + properties["minor"]
        self._processors = properties["multiProcessorCount"]
        if self._architecture < _OLDEST:
            raise DeviceError(
                f"the cuda device needs sm_{_OLDEST} (Pascal) or later, and {adapter} is "
                f'sm_{self._architecture}. Choose another with CUDA_VISIBLE_DEVICES, or try "wgpu"'
            )
        self.capabilities = Capabilities(
            f"{adapter}, CUDA {major}.{minor}",
            lends=True,
            details=(
                ("architecture", f"sm_{self._architecture}"),
                ("multiprocessors", str(self._processors)),
                ("memory", f"{properties['totalGlobalMem'] / 2**30:.1f} GiB"),
            ),
        )
        self._kernels: dict[str, RawKernel] = {}
        self._programs = WeakKeyDictionary[Shader, dict[int | None, _Program]]()

    def allocate(self, size: int) -> CudaMemory:
        return CudaMemory(self._cupy, self.queue, size)

    def source(self, shader: Shader) -> str:
        return printer.source(shader)

    def compile(self, shader: Shader, block_size: int | None) -> dict[str, str]:
        program = self._program(shader, block_size)
        kernel = program.kernel
        registers, local = self.queue.submit(lambda _: (kernel.num_regs, kernel.local_size_bytes))
        chosen = "as asked" if block_size else "by occupancy, and fewer in a small launch"
        topics = {
            "block": f"{program.block} threads, {chosen}",
            "registers": f"{registers} a thread, and {local} bytes of local memory",
        }
        if program.has_global_reductions:
            topics["global reductions"] = (
                f"by warp, then by block, in at most {program.resident} blocks"
            )
        return topics

    def launch(self, dispatch: Dispatch) -> None:
        program = self._program(dispatch.shader, dispatch.block_size)

        def work(stream: Stream) -> None:
            if program.has_uniforms_in_memory:
                program.uniforms = self._uploaded(dispatch.uniforms, program.uniforms)
            self._enqueue(program, dispatch, program.uniforms, stream)

        self.queue.submit(work)

    def record(self, dispatches: Sequence[Dispatch]) -> Callable[[], None]:
        if not dispatches:
            return lambda: None
        steps = []  # nothing may be compiled or copied during the capture
        for dispatch in dispatches:
            program = self._program(dispatch.shader, dispatch.block_size)
            uniforms = self._uploaded(dispatch.uniforms) if program.has_uniforms_in_memory else None
            steps.append((program, dispatch, uniforms))

        def capture(_: Stream) -> Callable[[Stream], None]:
            stream = self._cupy.cuda.Stream(non_blocking=True)
            stream.begin_capture()
            try:
                for step in steps:
                    self._enqueue(*step, stream)
            finally:
                graph = stream.end_capture()
            return graph.launch

        return _Replay(self.queue, self.queue.submit(capture), steps)

    def wait(self) -> None:
        self.queue.wait()

    def view(
        self,
        memory: Memory,
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> Any:
        start = cast("CudaMemory", memory).pointer + offset
        return self.queue.submit(lambda _: self._cupy.ndarray(shape, dtype, start, strides))

    def _uploaded(self, data: bytes, memory: CudaMemory | None = None) -> CudaMemory:
        memory = memory or self.allocate(len(data))
        memory.upload(np.frombuffer(data, np.uint8))
        return memory

    def _enqueue(
        self, program: _Program, dispatch: Dispatch, uniforms: CudaMemory | None, stream: Stream
    ) -> None:
        threads, block = dispatch.threads, program.block
        if not dispatch.block_size and threads < block * self._processors:
            block = min(block, _SMALL_BLOCK)  # so that more multiprocessors get some
        blocks = -(-threads // block)
        if program.has_global_reductions:
            blocks = min(blocks, program.resident)
        memories = cast("tuple[CudaMemory, ...]", dispatch.memories)
        rest = (uniforms.pointer,) if uniforms else program.scalars(dispatch.uniforms)
        arguments = (np.uint32(threads), *[memory.pointer for memory in memories], *rest)
        program.kernel((blocks,), (block,), arguments, stream=stream)

    def _program(self, shader: Shader, block_size: int | None) -> _Program:
        try:
            return self._programs[shader][block_size]
        except KeyError:
            pass
        if block_size is not None and block_size not in range(32, _LARGEST_BLOCK + 1, 32):
            raise DeviceError(
                f"block_size is a multiple of 32 up to {_LARGEST_BLOCK} on CUDA, not {block_size}"
            )
        kernel = self._kernel(printer.source(shader, block_size), printer.entry_point(shader))

        def plan(_: Stream) -> _Program:
            api, function = self._cupy.cuda.driver, kernel.kernel.ptr
            best = api.occupancyMaxPotentialBlockSize(function, 0, printer.USUAL_BLOCK)[1]
            block = block_size or best
            each = api.occupancyMaxActiveBlocksPerMultiprocessor(function, block, 0)
            program = _Program(kernel, shader, block, max(each, 1) * self._processors)
            return self._programs.setdefault(shader, {}).setdefault(block_size, program)

        return self.queue.submit(plan)

    def _kernel(self, text: str, name: str) -> RawKernel:
        key = cache.digest(text)
        if key not in self._kernels:
            image = self._build(text, self._architecture)
            try:
                with tempfile.TemporaryDirectory(prefix="relalg-") as folder:
                    path = Path(folder, key)  # CuPy remembers a module by its path
                    path.write_bytes(image)
                    self._kernels[key] = self.queue.submit(
                        lambda _: self._cupy.RawModule(path=str(path)).get_function(name)
                    )
            except OSError as error:
                raise DeviceError(
                    f"CuPy loads a kernel from a temporary file, which cannot be written "
                    f"({error}). Set TMPDIR to a folder with room"
                ) from error
        return self._kernels[key]


class _Replay:
    """Launches a CUDA graph, and keeps alive the memory of which that holds only addresses."""

    def __init__(self, queue: CudaQueue, launch: Callable[[Stream], None], kept: object) -> None:
        self._queue, self._launch, self._kept = queue, launch, kept

    def __call__(self) -> None:
        self._queue.submit(self._launch)
