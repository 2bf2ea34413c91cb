"""The implementations that run_gpu.py compares. Each is opened in a process of its own.

relalg, Warp and Taichi run the programs of their impl_*.py, which are written for the CPU, on
another device. A step may return before its work is done, and `wait` waits for it.
"""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Implementation(NamedTuple):
    device: str
    variants: Callable  # a workload's name -> {variant: function of the inputs}
    wait: Callable


def _variants(module, choices):
    def variants(name):
        function = getattr(module, name)
        named = {v: functools.partial(function, variant=v) for v in choices.get(name, ())}
        return named or {"": function}

    return variants


def open_cupy():
    import cupy
    import gpu_cupy

    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    variants = _variants(gpu_cupy, gpu_cupy.VARIANTS)
    return Implementation(name, variants, cupy.cuda.runtime.deviceSynchronize)


def open_relalg(device):
    import impl_relalg

    from relalg import DeviceError, Store

    latest = Store(device)
    adapter = latest._context.device.describe()
    if "software adapter" in adapter:
        raise DeviceError(f"there is only {adapter}")

    def new_store():
        nonlocal latest
        latest = Store(device)
        return latest

    impl_relalg.Store = new_store
    return Implementation(adapter, _variants(impl_relalg, {}), lambda: latest.synchronize())


def open_warp(device="cuda:0"):
    import impl_warp
    import warp as wp

    wp.set_device(device)
    plain = _variants(impl_warp, impl_warp.VARIANTS)

    def captured(function, d):
        step, result = function(d)
        with wp.ScopedCapture(force_module_load=False) as capture:  # recording has loaded them
            step()
        return lambda kept=step: wp.capture_launch(capture.graph), result  # it holds the arrays

    def variants(name):
        found = plain(name)
        return found | {"graph": functools.partial(captured, next(iter(found.values())))}

    return Implementation(wp.get_device().name, variants, wp.synchronize_device)


def open_taichi(arch="cuda"):
    os.environ.pop("TI_ARCH", None)  # it would override the choice below
    import impl_taichi
    import taichi as ti

    ti.init(getattr(ti, arch), enable_fallback=False, fast_math=True, log_level=ti.ERROR)

    @ti.kernel
    def sweep(u: ti.template(), out: ti.template()):
        for i, j in u:
            last = u.shape[0] - 1
            across = u[ti.max(i - 1, 0), j] + u[ti.min(i + 1, last), j]
            out[i, j] = 0.2 * (
                u[i, j] + across + u[i, ti.max(j - 1, 0)] + u[i, ti.min(j + 1, last)]
            )

    def jacobi(d):
        u, spare = impl_taichi._field(d["u"], 2), impl_taichi._field(np.zeros_like(d["u"]), 2)

        def step():
            for _ in range(d["sweeps"] // 2):
                sweep(u, spare)
                sweep(spare, u)

        return step, lambda: {"u": u.to_numpy()}

    # Its Jacobi for the CPU gives a thread a whole row, and its other variants use one thread.
    impl_taichi.jacobi = jacobi
    return Implementation(arch, _variants(impl_taichi, {}), ti.sync)


OPENERS = {
    "cupy": open_cupy,
    "cuda": functools.partial(open_relalg, "cuda"),
    "wgpu": functools.partial(open_relalg, "wgpu"),
    "warp": open_warp,
    "taichi": open_taichi,
}
