"""Reductions in CUDA C: atomic ones into memory, and global ones over all of a launch's threads."""

from __future__ import annotations

from collections.abc import Sequence

from relalg.backends.cuda.arithmetic import c_type, from_bits, literal, operate, to_bits, word
from relalg.staging.ir import Reduction
from relalg.staging.ir.operations import identity
from relalg.staging.ir.shaders import Bins, GlobalReduction
from relalg.staging.ir.types import Scalar

_NATIVE = {
    "add": "atomicAdd",
    "minimum": "atomicMin",
    "maximum": "atomicMax",
    "and": "atomicAnd",
    "or": "atomicOr",
    "xor": "atomicXor",
}

# The hardware's addition flushes subnormals to zero. Beside a term this large, that never shows.
_ADD_F32 = """\
__device__ __forceinline__ void atomic_add_f32(f32* place, f32 b) {
    if (fabsf(b) >= 1e-30f) atomicAdd(place, b);
    else if (b != 0.0f) swap_add_f32(place, b);
}
"""

# A narrow value is replaced within its word. A neighbour's write makes the swap fail and repeat.
_SWAP = """\
__device__ {inlining} void {name}({type}* place, {type} b) {{
    const u32 byte = {byte};
    {word}* const home = ({word}*)((u8*)place - byte);
    const {word} mask = ({word}){mask:#x}ull << 8 * byte;
    for ({word} seen = *(volatile {word}*)home;;) {{
        const {type} a = {unpacked};
        const {type} c = {combined};
        const {word} wanted = (seen & ~mask) | ({packed} << 8 * byte & mask);
        if (wanted == seen) return;
        const {word} found = atomicCAS(home, seen, wanted);
        if (found == seen) return;
        seen = found;
    }}
}}
"""

_ACROSS_BLOCK = """\
__device__ __forceinline__ {type} {name}({type} a) {{
    __shared__ {type} warps[32];
    for (u32 step = 16; step; step /= 2) {{
        const {type} b = ({type})__shfl_down_sync(0xffffffffu, ({wide})a, step);
        a = {combined};
    }}
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = a;
    __syncthreads();
    if (threadIdx.x < 32) {{
        a = threadIdx.x < blockDim.x / 32 ? warps[threadIdx.x] : {identity};
        for (u32 step = 16; step; step /= 2) {{
            const {type} b = ({type})__shfl_down_sync(0xffffffffu, ({wide})a, step);
            a = {combined};
        }}
    }}
    __syncthreads();
    return a;
}}
"""

FOLD = """\
__device__ __forceinline__ void fold(f32* place, f64* sum) {
    const f64 found = __longlong_as_double((i64)atomicExch((u64*)sum, 0ull));
    if (found != 0.0) *(volatile f32*)place = (f32)(*(volatile f32*)place + found);
}
"""


def carried_as(total: GlobalReduction | Bins) -> Scalar:
    """The type of a global reduction's partial results."""
    return Scalar.F64 if (total.type, total.reduction) == (Scalar.F32, "add") else total.type


class Reductions:
    """Writes statements, and keeps the definitions that they need in order, by name."""

    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}

    def atomic(self, reduction: Reduction, kind: Scalar, place: str, value: str) -> str:
        """Reduce a value into what the pointer `place` points at."""
        if kind.is_integer and kind.bits >= 32 and reduction in _NATIVE:
            # CUDA has no signed form of some, and only the order depends on the sign.
            taken = c_type(kind if reduction in ("minimum", "maximum") else word(kind))
            return f"{_NATIVE[reduction]}(({taken}*)({place}), ({taken}){value});"
        if (kind, reduction) == (Scalar.F64, "add"):
            name = "atomicAdd"
        elif (kind, reduction) == (Scalar.F32, "add"):
            self._swap(reduction, kind, "__noinline__")
            name = "atomic_add_f32"
            self.definitions[name] = _ADD_F32
        else:
            name = self._swap(reduction, kind, "__forceinline__")
        return f"{name}(({c_type(kind)}*)({place}), {value});"

    def finish(self, reduced: Sequence[tuple[GlobalReduction, str, str]]) -> list[str]:
        """The kernel's epilogue, given each global reduction with its place and partial result."""
        lines, leader, folds = [], [], list[str]()
        for total, place, partial in reduced:
            kind = carried_as(total)
            lines.append(f"{partial} = {self._across_block(total.reduction, kind)}({partial});")
            if kind is not total.type:
                # Launches never overlap, so one cell serves them all. Each leaves it at zero.
                cell = f"sums + {len(folds)}"
                folds.append(f"fold((f32*)({place}), {cell});")
                place = cell
            nothing = literal(identity(total.reduction, kind), kind)
            update = self.atomic(total.reduction, kind, place, partial)
            leader.append(f"if ({partial} != {nothing}) {update}")
        if folds:
            self.definitions["fold"] = FOLD
            self.definitions["sums"] = f"__device__ f64 sums[{len(folds)}];\n"
            self.definitions["finished"] = "__device__ u32 finished;\n"
            last = ["__threadfence();", *folds, "atomicExch(&finished, 0u);"]
            leader += ["__threadfence();", "if (atomicAdd(&finished, 1u) == gridDim.x - 1) {"]
            leader += [*indented(last), "}"]
        return [*lines, "if (threadIdx.x == 0) {", *indented(leader), "}"]

    def _swap(self, reduction: Reduction, kind: Scalar, inlining: str) -> str:
        name = f"swap_{reduction}_{c_type(kind)}"
        self.definitions[name] = _SWAP.format(
            name=name,
            inlining=inlining,
            type=c_type(kind),
            word=c_type(word(kind)),
            byte="(u32)((u64)place % 4)" if kind.bits < 32 else "0",
            mask=(1 << kind.bits) - 1,
            unpacked=from_bits("(seen >> 8 * byte)", kind),
            combined=operate(reduction, kind, "a", "b"),
            packed=to_bits("c", kind),
        )
        return name

    def _across_block(self, reduction: Reduction, kind: Scalar) -> str:
        """The name of a function that gives a block's first thread the result of them all."""
        name = f"block_{reduction}_{c_type(kind)}"
        self.definitions[name] = _ACROSS_BLOCK.format(
            name=name,
            type=c_type(kind),
            wide=c_type(kind) if kind.bits >= 32 else "i32",
            combined=operate(reduction, kind, "a", "b"),
            identity=literal(identity(reduction, kind), kind),
        )
        return name


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]
