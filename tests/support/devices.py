"""The devices that tests run on.

A test that takes `device`, itself or through a fixture, runs on each of `DEVICES`.
`@pytest.mark.devices(...)` names others. The runs on a GPU get the marker "wgpu" or "cuda", which
a test may also carry by hand. Such a test skips if the device is absent, or fails if `CI` is set.
"""

from dataclasses import replace

from relalg import Store
from relalg.backends.cpu.device import CpuDevice
from relalg.backends.cpu.runtime.target import Target, host
from relalg.backends.gpu.device import GpuDevice

GPUS = ("wgpu", "cuda")
COMPILED = ("cpu", *GPUS)
DEVICES = ("python", *COMPILED)

WIDTHS = (4, 8, 16)
EACH_WIDTH = tuple(f"cpu{width}" for width in WIDTHS)  # names that only `eager_store` knows
_X86 = "x86_64-unknown-linux-gnu"
X86_TARGETS = {
    4: Target(_X86, "x86-64", "", 4),
    8: Target(_X86, "x86-64-v3", "", 8),
    16: Target(_X86, "x86-64-v4", "", 16),
}


def target(width):
    """A processor that really has this width if the host can run its code, or else the host."""
    if host().triple.startswith("x86_64") and width < host().width:
        return replace(X86_TARGETS[width], triple=host().triple)
    return replace(host(), width=width)


def cpu_store(width=None, threads=3, scatter=None, comm=None):
    """It has a chosen vector width, and uses its threads even on tiny tables."""
    return Store(
        CpuDevice(threads, target(width or host().width), grain=1, scatter=scatter), comm=comm
    )


def driver_of(gpu):
    return Store(gpu)._context.device.driver


def waiting_store(device, threads=None):
    """A user's store, in which a launch raises its own errors."""
    return Store(device, synchronous=True) if device in GPUS else Store(device, threads=threads)


def eager_store(device, width=None, threads=3, scatter=None, *, synchronous=True, comm=None):
    """It treats tiny tables like large ones. Only "cpu" heeds `width`, `threads` and `scatter`."""
    if device == "python":
        return Store(device, comm=comm)
    if device in GPUS:
        return Store(GpuDevice(driver_of(device), eager=True, synchronous=synchronous), comm=comm)
    return cpu_store(int(device.removeprefix("cpu") or 0) or width, threads, scatter, comm)
