"""Finds the best adapter, and opens a device on it."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from relalg.backends.gpu.driver import Capabilities
from relalg.backends.wgpu import process
from relalg.backends.wgpu.target import (
    EXACT_DIVISION,
    FEATURES,
    FLOAT64,
    FLOAT_ATOMICS,
    INT64,
    LONG_ATOMICS,
    SUBGROUPS,
    AdapterLimits,
)
from relalg.staging.errors import DeviceError

if TYPE_CHECKING:
    from wgpu import GPUAdapter, GPUDevice

_APIS = ("Vulkan", "Metal", "D3D12")
_KINDS = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")


def open_device(
    without: Collection[str], limits: Mapping[str, int]
) -> tuple[GPUDevice, AdapterLimits, Capabilities]:
    process.enter()
    adapter = choose(_adapters(), os.environ.get("RELALG_WGPU_ADAPTER", "").strip())
    features = frozenset(FEATURES) & adapter.features - set(without)
    if INT64 not in features:  # a Float64 is stored and tested through its bits
        features -= {FLOAT64, LONG_ATOMICS}
    # Some versions of naga ask for the smaller set of 64-bit atomics as well.
    implied = {"shader-int64-atomic-min-max"} if LONG_ATOMICS in features else set()
    try:
        device = adapter.request_device_sync(
            required_features=sorted(features | implied & adapter.features),
            required_limits={**adapter.limits, **limits},
        )
    except RuntimeError as error:
        raise DeviceError(
            f"wgpu cannot open {_title(adapter)}: {error}\n"
            "Update its driver, or name another adapter in RELALG_WGPU_ADAPTER."
        ) from error
    is_lavapipe = "llvmpipe" in adapter.info["device"]
    if is_lavapipe and EXACT_DIVISION not in without:
        features |= {EXACT_DIVISION}
    target = AdapterLimits.of(features, device.limits, cuts_loops=is_lavapipe)
    return device, target, _capabilities(adapter, target)


def choose(adapters: Sequence[GPUAdapter], wanted: str) -> GPUAdapter:
    """The most capable kind of adapter whose title contains `wanted`."""
    usable = [adapter for adapter in adapters if adapter.info["backend_type"] in _APIS]
    if not usable:
        raise DeviceError(
            "wgpu found no Vulkan, Metal or DirectX 12 adapter. Install your GPU's driver. "
            "Without a GPU, Debian's and Ubuntu's mesa-vulkan-drivers has a software adapter."
        )
    matches = [adapter for adapter in usable if wanted.lower() in _title(adapter).lower()]
    if not matches:
        raise DeviceError(
            f"RELALG_WGPU_ADAPTER is {wanted!r}, which is no adapter's name. Unset it, or set it "
            f"to a part of one of these: {'; '.join(map(_title, usable))}."
        )

    def rank(adapter: GPUAdapter) -> tuple[int, int]:
        kind = adapter.info["adapter_type"]
        kind = kind if kind in _KINDS else "Unknown"
        return _KINDS.index(kind), _APIS.index(adapter.info["backend_type"])

    return min(matches, key=rank)


def _adapters() -> list[GPUAdapter]:
    try:
        import wgpu
        from wgpu.backends.wgpu_native.extras import set_instance_extras
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(
            f'The "wgpu" device needs the wgpu package, which did not load ({error}). '
            'Install it with: pip install "relalg-sim[wgpu]"'
        ) from error
    with _runtime_folder():
        with suppress(RuntimeError):  # wgpu has been used already, and keeps its settings
            set_instance_extras(backends=("Primary",))
        return wgpu.gpu.enumerate_adapters_sync()


@contextmanager
def _runtime_folder() -> Iterator[None]:
    """Set XDG_RUNTIME_DIR for a while.

    Mesa looks there for a Wayland display, and complains on stderr if it has nowhere to look.
    """
    if sys.platform != "linux" or os.environ.get("XDG_RUNTIME_DIR", "").startswith("/"):
        yield
        return
    before = os.environ.get("XDG_RUNTIME_DIR")
    os.environ["XDG_RUNTIME_DIR"] = os.devnull
    try:
        yield
    finally:
        if before is None:
            del os.environ["XDG_RUNTIME_DIR"]
        else:
            os.environ["XDG_RUNTIME_DIR"] = before


def _title(adapter: GPUAdapter) -> str:
    software = ", a software adapter on the CPU," if adapter.info["adapter_type"] == "CPU" else ""
    return f"{adapter.info['device']}{software} through {adapter.info['backend_type']}"


def _capabilities(adapter: GPUAdapter, target: AdapterLimits) -> Capabilities:
    has = target.features
    details = {
        "driver": f"{adapter.info['vendor']} {adapter.info['description']}".strip(),
        "Float32 atomic add": "native" if FLOAT_ATOMICS in has else "by compare-and-swap",
        "64-bit atomics": "native" if LONG_ATOMICS in has else "only integer +=, &=, |= and ^=",
        "division and roots": "native" if EXACT_DIVISION in has else "refined in software",
        "global reductions": "by subgroup and workgroup" if SUBGROUPS in has else "by workgroup",
        "largest buffer": f"{target.largest_buffer:,} bytes",
        "bindings": f"{target.slots} of {target.piece:,} bytes",
        "largest block": f"{target.largest_block} threads",
    }
    if target.cuts_loops:
        details["loops"] = "65,535 turns in all for one row"
    return Capabilities(
        _title(adapter),
        float64=FLOAT64 in has,
        int64=INT64 in has,
        long_atomics=LONG_ATOMICS in has,
        cuts_loops=target.cuts_loops,
        details=tuple(details.items()),
    )
