"""Orders all the work on a GPU, whichever thread or stream gives it, and explains CUDA's errors."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from relalg.backends.cuda.nvrtc import INSTALL
from relalg.staging.errors import DeviceError

if TYPE_CHECKING:
    from cupy import Api
    from cupy.cuda import Stream

T = TypeVar("T")

OUT_OF_MEMORY = 2
_NOT_READY = 600
_UNFIT_IMAGE = 200, 209, 222
_SPIN = 2e-3  # seconds. A sleep would add much to a wait that is shorter

FORKED = (
    "CUDA does not work in a process that was forked after its first use. Start processes with "
    'multiprocessing.get_context("spawn"), or fork before the first Store("cuda")'
)


class CudaQueue:
    """Submits work on the caller's current stream, as CuPy does, so that the two stay in order.

    When that stream changes, the new one waits for the old.
    """

    def __init__(self, cupy: Api) -> None:
        self._cuda = cupy.cuda
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._stream = cupy.cuda.Stream.null
        self.device = cupy.cuda.runtime.getDevice()

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError(FORKED)

    def submit(self, work: Callable[[Stream], T]) -> T:
        """Call `work` with our GPU current, and no other thread at work."""
        self.check_process()  # first, since a fork may have copied the lock while it was held
        runtime = self._cuda.runtime
        with self._lock:
            try:
                theirs = runtime.getDevice()
                if theirs == self.device:
                    return work(self._turn())
                try:
                    runtime.setDevice(self.device)
                    return work(self._turn())
                finally:
                    runtime.setDevice(theirs)
            except RuntimeError as error:
                raise _explained(error) from error

    def wait(self) -> None:
        """Wait for all the work by polling, since Python sees no signal while CUDA blocks."""
        event = self.submit(lambda stream: stream.record(self._cuda.Event(disable_timing=True)))
        start = time.perf_counter()
        # `Event.done` would stay false for ever after a fault.
        while (status := self._cuda.runtime.eventQuery(event.ptr)) == _NOT_READY:
            waited = time.perf_counter() - start
            if waited > _SPIN:
                time.sleep(min(waited / 100, 0.01))
        if status:
            self.submit(lambda _: event.synchronize())  # raises the fault by its name

    def _turn(self) -> Stream:
        stream = self._cuda.get_current_stream()
        if stream.ptr == self._cuda.runtime.streamPerThread:
            # No other thread could name it. CUDA orders it with the null stream.
            stream = self._cuda.Stream.null
        if stream.ptr != self._stream.ptr:
            stream.wait_event(self._stream.record(self._cuda.Event(disable_timing=True)))
            self._stream = stream
        return stream


def _explained(error: RuntimeError) -> DeviceError:
    status = getattr(error, "status", None)
    if status in _UNFIT_IMAGE:
        return DeviceError(
            f"NVIDIA's driver cannot load what NVRTC compiled ({error}). Update the driver, or "
            f"keep only the CUDA packages that match it. {INSTALL}"
        )
    if status == OUT_OF_MEMORY:
        return DeviceError(
            f"the GPU's memory is full ({error}). Drop the stores that are no longer needed, end "
            "other programs that `nvidia-smi` lists, or make the problem smaller"
        )
    return DeviceError(
        f"CUDA failed ({error}). If a kernel faulted or was timed out by the display, this process "
        "cannot use the GPU again, and must be restarted"
    )
