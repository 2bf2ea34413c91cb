"""The processor that code is generated for."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from relalg.backends.cpu import orc, toolchain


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
        triple, cpu, features = orc.processor()
    has = features.split(",")
    return Target(triple, cpu, features, 16 if "+avx512f" in has else 8 if "+avx2" in has else 4)
