"""The processor that code is generated for."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from relalg.backends.cpu.runtime import toolchain


@dataclass(frozen=True)
class Target:
    """A processor, in LLVM's words. `width` is the number of 32-bit lanes in its vectors."""

    triple: str
    cpu: str
    features: str
    width: int


@functools.cache
def host() -> Target:
    """The processor that this process runs on."""
    with toolchain.entered("identify this processor"):
        from llvmlite import binding

        features = binding.get_host_cpu_features()
        width = 16 if features.get("avx512f") else 8 if features.get("avx2") else 4
        return Target(
            binding.get_process_triple(), binding.get_host_cpu_name(), features.flatten(), width
        )
