"""What an adapter offers, as far as the text of a shader and its dispatch depend on it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

FLOAT64 = "shader-f64"
INT64 = "shader-int64"
FLOAT_ATOMICS = "shader-float32-atomic"
LONG_ATOMICS = "shader-int64-atomic-all-ops"
SUBGROUPS = "subgroup"
EXACT_DIVISION = "exact-division"  # ours: WGSL lets a quotient or a root be 2.5 ulp out
FEATURES = (FLOAT64, INT64, FLOAT_ATOMICS, LONG_ATOMICS, SUBGROUPS, EXACT_DIVISION)


@dataclass(frozen=True)
class AdapterLimits:
    features: frozenset[str]
    cuts_loops: bool
    slots: int  # storage buffers in one shader
    piece: int  # bytes in one of them, a power of two
    largest_buffer: int
    largest_uniforms: int
    alignment: int  # of a dispatch's parameters in their buffer
    largest_block: int
    groups: int  # along one axis
    workgroup_bytes: int = 16384

    @staticmethod
    def of(features: frozenset[str], limits: Mapping[str, int], cuts_loops: bool) -> AdapterLimits:
        return AdapterLimits(
            features,
            cuts_loops,
            slots=min(
                limits["max-storage-buffers-per-shader-stage"],
                limits["max-bindings-per-bind-group"] - 1,
            ),
            piece=1 << min(limits["max-storage-buffer-binding-size"], 1 << 31).bit_length() - 1,
            largest_buffer=min(limits["max-buffer-size"], 1 << 34) & -16,  # words count in 32 bits
            largest_uniforms=limits["max-uniform-buffer-binding-size"],
            alignment=max(
                limits["min-uniform-buffer-offset-alignment"],
                limits["min-storage-buffer-offset-alignment"],
            ),
            largest_block=min(
                limits["max-compute-invocations-per-workgroup"],
                limits["max-compute-workgroup-size-x"],
            ),
            groups=limits["max-compute-workgroups-per-dimension"],
            workgroup_bytes=limits["max-compute-workgroup-storage-size"],
        )
