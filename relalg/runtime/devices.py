"""The devices that a store can be on. Each loads its libraries only when it needs them."""

from __future__ import annotations

import importlib
import numbers

from relalg.backends.cpu.device import CpuDevice
from relalg.backends.device import Device
from relalg.backends.python.interpreter import PythonDevice
from relalg.staging.errors import DeviceError

NAMES = ("cpu", "cuda", "wgpu", "python")
MAX_THREADS = 1024
_BLOCK_SIZES = range(32, 1025, 32)


def open_device(
    name: str,
    threads: int | None = None,
    block_size: int | None = None,
    *,
    synchronous: bool = False,
) -> Device:
    if block_size is not None and block_size not in _BLOCK_SIZES:
        raise DeviceError(f"block_size is a multiple of 32 from 32 to 1024, not {block_size!r}")
    valid = isinstance(threads, numbers.Integral) and 1 <= int(threads) <= MAX_THREADS
    if threads is not None and (not valid or isinstance(threads, bool)):
        raise DeviceError(f"threads is a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    if name == "cpu":
        return CpuDevice(threads and int(threads))
    if name == "python":
        return PythonDevice()
    if name not in NAMES:
        raise DeviceError(f"there is no device {name!r}. Use one of {', '.join(NAMES)}")
    from relalg.backends.gpu.device import GpuDevice

    driver = importlib.import_module(f"relalg.backends.{name}.driver").open_driver()
    return GpuDevice(driver, block_size and int(block_size), synchronous=synchronous)
