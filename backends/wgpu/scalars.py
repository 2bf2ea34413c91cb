"""How WGSL holds each scalar type, and the module text that grows as functions are asked for.

A type of 8 or 16 bits is held in 32, extended by its sign.

Shader compilers treat floats as real numbers: they fold `x * 0`, cancel `(a + b) - a` and regroup
constants. So constants, negations, roots, quotients and conversions go through a word that is zero
but comes from memory. That also keeps infinities from naga's evaluator, which refuses them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from relalg.staging.ir.types import Scalar


def word(index: int) -> str:
    """One word of a dispatch's parameters."""
    return f"given[{index // 4}].{'xyzw'[index % 4]}"


ZERO, THREADS, GROUPS, OTHER_ZERO, FIRST_GROUP = map(word, range(5))
HEADER_WORDS = 5  # the shader's uniforms follow, and then where each packed binding starts


class WgslModule:
    """Top-level declarations by name. WGSL takes them in any order."""

    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}

    def function(self, name: str, parameters: str, result: str | None, *lines: str) -> str:
        head = f"fn {name}({parameters})" + (f" -> {result}" if result else "")
        self.declarations[name] = "\n    ".join((head + " {", *lines)) + "\n}"
        return name

    def __str__(self) -> str:
        return "\n".join(self.declarations.values()) + "\n"


def tag(kind: Scalar) -> str:
    return kind.name.lower()


def held(kind: Scalar) -> str:
    """The WGSL type that holds a scalar."""
    return "bool" if kind is Scalar.BOOL else f"{kind.dtype.kind}{max(kind.bits, 32)}"


def unsigned(kind: Scalar) -> Scalar:
    """The type of `to_bits`."""
    return Scalar.U64 if kind.bits == 64 else Scalar.U32


def literal(kind: Scalar, value: Any) -> str:
    if kind is Scalar.BOOL:
        return "true" if value else "false"
    if kind.is_float:
        bits = np.array(value, kind.dtype).view(unsigned(kind).dtype)
        return from_bits(kind, _hidden(kind, int(bits), ZERO))
    number, suffix = int(value), "l" * (kind.bits == 64) + kind.dtype.kind
    if number == kind.lowest and number < 0:
        return f"({number + 1}{suffix} - 1{suffix})"
    return f"{number}{suffix}" if number >= 0 else f"({number}{suffix})"


def opaque(kind: Scalar, value: str, flipping: int = 0) -> str:
    """The value, hidden from the compiler's optimiser.

    `ZERO` might cancel out, so it uses another.
    """
    return from_bits(kind, f"({to_bits(kind, value)} ^ {_hidden(kind, flipping, OTHER_ZERO)})")


def _hidden(kind: Scalar, bits: int, zero: str) -> str:
    if kind.bits == 64:
        return f"({bits:#x}lu ^ {joined(zero, zero)})"
    return f"({bits:#x}u ^ {zero})"


def joined(low: str, high: str) -> str:
    return f"(u64({low}) | (u64({high}) << 32u))"


def wrapped(kind: Scalar, value: str) -> str:
    """An integer of the held type, cut to the bits of `kind`."""
    if kind.bits >= 32:
        return f"({value})"
    if kind.is_signed:
        return f"((({value}) << {32 - kind.bits}u) >> {32 - kind.bits}u)"
    return f"(({value}) & {kind.highest}u)"


def to_bits(kind: Scalar, value: str) -> str:
    """A value's bits as they are in memory, with zeros above."""
    if kind is Scalar.BOOL:
        return f"u32({value})"
    if kind.dtype.kind == "u":
        return value
    bits = f"bitcast<{held(unsigned(kind))}>({value})"
    return bits if kind.bits >= 32 else f"({bits} & {(1 << kind.bits) - 1}u)"


def from_bits(kind: Scalar, bits: str) -> str:
    """The inverse of `to_bits`. It ignores the bits above those of `kind`."""
    if kind is Scalar.BOOL:
        return f"(({bits} & 255u) != 0u)"
    value = bits if kind.dtype.kind == "u" else f"bitcast<{held(kind)}>({bits})"
    return value if kind.bits >= 32 else wrapped(kind, value)
