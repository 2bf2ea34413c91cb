"""Reductions into a global at a computed index, through a copy in each block's shared memory.

Float32 is summed in double: in the block, then in a cell for each bin, which the last block to
finish adds to the global. Launches never overlap, and each leaves those cells at zero.
"""

from __future__ import annotations

from relalg.backends.cuda.arithmetic import c_type, literal
from relalg.backends.cuda.reductions import FOLD, Reductions, carried_as, indented
from relalg.staging.ir.operations import identity
from relalg.staging.ir.shaders import Bins, Shader

_SHARED = 40 * 1024  # bytes, of the 48 KiB that a block may have


class BlockBins:
    def __init__(self, shader: Shader, reductions: Reductions) -> None:
        self._reductions = reductions
        self._shared: dict[Bins, str] = {}
        self._cells = {
            bins: f"cells{n}" for n, bins in enumerate(shader.bins) if carried_as(bins) != bins.type
        }
        room = _SHARED
        for n, bins in enumerate(shader.bins):
            size = bins.count * carried_as(bins).dtype.itemsize
            if bins.type.bits >= 32 and size <= room:
                self._shared[bins], room = f"bins{n}", room - size
        for bins, name in self._cells.items():
            reductions.definitions[name] = f"__device__ f64 {name}[{bins.count}];\n"
            reductions.definitions |= {"fold": FOLD, "counted": "__device__ u32 counted;\n"}

    def start(self) -> list[str]:
        lines = []
        for bins, name in self._shared.items():
            lines.append(f"__shared__ {c_type(carried_as(bins))} {name}[{bins.count}];")
            lines.append(f"{_each(bins)} {name}[k] = {_nothing(bins)};")
        return [*lines, "__syncthreads();"] if lines else []

    def add(self, bins: Bins, index: str, value: str) -> str:
        if bins not in self._shared:
            return self._send(bins, index, value)
        place = f"{self._shared[bins]} + {index}"
        return self._reductions.atomic(bins.reduction, carried_as(bins), place, value)

    def _send(self, bins: Bins, index: str, value: str) -> str:
        place = f"{self._cells[bins]} + {index}" if bins in self._cells else _slot(bins, index)
        return self._reductions.atomic(bins.reduction, carried_as(bins), place, value)

    def finish(self) -> list[str]:
        lines = ["__syncthreads();"] if self._shared else []
        for bins, name in self._shared.items():
            send = self._send(bins, "k", f"{name}[k]")
            lines.append(f"{_each(bins)} if ({name}[k] != {_nothing(bins)}) {send}")
        if not self._cells:
            return lines
        folds = [
            f"{_each(bins)} fold((f32*)({_slot(bins, 'k')}), {name} + k);"
            for bins, name in self._cells.items()
        ]
        is_last = "threadIdx.x == 0 && atomicAdd(&counted, 1u) == gridDim.x - 1"
        last = ["__threadfence();", *folds, "if (threadIdx.x == 0) atomicExch(&counted, 0u);"]
        lines += ["__threadfence();", "__syncthreads();", f"if (__syncthreads_or({is_last})) {{"]
        return [*lines, *indented(last), "}"]


def _each(bins: Bins) -> str:
    return f"for (u32 k = threadIdx.x; k < {bins.count}u; k += blockDim.x)"


def _nothing(bins: Bins) -> str:
    return literal(identity(bins.reduction, carried_as(bins)), carried_as(bins))


def _slot(bins: Bins, index: str) -> str:
    return f"b{bins.address.binding} + {bins.address.offset} + 8ull * (u32){index}"
