"""The IR's operations as CUDA C expressions. None has undefined behaviour, whatever it is given.

Operands are names or literals, so an expression may repeat them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from relalg.staging.ir.types import Scalar

TYPEDEFS = """\
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef unsigned long long u64; typedef float f32; typedef double f64;
"""

_TESTS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}


def c_type(kind: Scalar) -> str:
    return kind.name.lower()


def word(kind: Scalar) -> Scalar:
    """The unsigned type that holds a value's bits, and that C does not promote to a signed one."""
    return Scalar.U64 if kind.bits == 64 else Scalar.U32


def to_bits(value: str, kind: Scalar) -> str:
    """A value as its `word`. Bits beyond a narrow one's own are arbitrary."""
    if kind is Scalar.F32:
        return f"__float_as_uint({value})"
    if kind is Scalar.F64:
        return f"(u64)__double_as_longlong({value})"
    return f"({c_type(word(kind))}){value}"


def from_bits(bits: str, kind: Scalar) -> str:
    if kind is Scalar.F32:
        return f"__uint_as_float({bits})"
    if kind is Scalar.F64:
        return f"__longlong_as_double((i64){bits})"
    return f"(bool)(u8){bits}" if kind is Scalar.BOOL else f"({c_type(kind)}){bits}"


def bit_pattern(value: Any, kind: Scalar) -> str:
    bits = int.from_bytes(np.array(value, kind.dtype.newbyteorder("<")).tobytes(), "little")
    return f"{bits:#x}{'ull' if kind.bits == 64 else 'u'}"


def literal(value: Any, kind: Scalar) -> str:
    if kind is Scalar.BOOL:
        return "true" if value else "false"
    if kind.is_float:
        if not np.isfinite(value):
            return from_bits(bit_pattern(value, kind), kind)
        digits = np.format_float_scientific(kind.dtype.type(value), trim="0")
        text = digits.removesuffix("e+00") + ("f" if kind is Scalar.F32 else "")
    elif kind.bits < 32:
        return f"({c_type(kind)}){int(value)}"
    else:
        suffix = ("" if kind.is_signed else "u") + ("ll" if kind.bits == 64 else "")
        is_lowest = kind.is_signed and int(value) == kind.lowest  # its magnitude has no such type
        text = f"{int(value) + 1}{suffix} - 1" if is_lowest else f"{int(value)}{suffix}"
    return f"({text})" if text.startswith("-") else text


def operate(name: str, kind: Scalar, *args: str) -> str:
    """The expression for one of the IR's operations. `kind` is the type of the last operand."""
    a, b = args[0], args[-1]
    if name == "select":
        return f"{a} ? {args[1]} : {b}"
    if name in _TESTS:
        return f"{a} {_TESTS[name]} {b}"
    if name in ("min", "max", "minimum", "maximum"):
        passes_nan = kind.is_float and name in ("minimum", "maximum")
        beats = f"{b} {'<' if name.startswith('min') else '>'} {a}"
        return f"{beats}{f' || {b} != {b}' if passes_nan else ''} ? {b} : {a}"
    return _on_floats(name, kind, *args) if kind.is_float else _on_integers(name, kind, a, b)


def _on_floats(name: str, kind: Scalar, *args: str) -> str:
    if name in _SIGNS:
        return f" {_SIGNS[name]} ".join(args)
    if name == "neg":
        return f"-{args[0]}"
    function = ("fabs" if name == "abs" else name) + ("f" if kind is Scalar.F32 else "")
    return f"{function}({', '.join(args)})"


def _on_integers(name: str, kind: Scalar, a: str, b: str) -> str:
    to, x, y = f"({c_type(kind)})", to_bits(a, kind), to_bits(b, kind)
    negated = f"{to}(0 - {x})"
    if name in ("and", "or", "xor"):
        return f"{to}({a} {_SIGNS[name]} {b})"
    if name in ("add", "sub", "mul"):
        return f"{to}({x} {_SIGNS[name]} {y})"
    if name == "not":
        return f"!{a}" if kind is Scalar.BOOL else f"{to}~{a}"
    if name == "neg":
        return negated
    if name == "abs":
        return f"{a} < 0 ? {negated} : {a}" if kind.is_signed else a
    if name in ("shl", "shr"):
        if b.isdecimal() and int(b) < kind.bits:
            return f"{to}({x} << {b})" if name == "shl" else f"{a} >> {b}"
        count = f"({y} & {kind.bits - 1})"  # compilers warn of a wide shift even where it is dead
        if name == "shr" and kind.is_signed:
            return f"{to}({a} >> ({y} < {kind.bits} ? {count} : {kind.bits - 1}))"
        return f"{to}({y} < {kind.bits} ? {x} {'<<' if name == 'shl' else '>>'} {count} : 0)"
    assert name in ("floordiv", "mod"), name
    if not kind.is_signed:
        return f"{to}({b} == 0 ? 0 : {a} {'%' if name == 'mod' else '/'} {b})"
    # C rounds towards zero, and overflows on the lowest number over -1.
    rounded_up = f"{a} % {b} != 0 && ({a} ^ {b}) < 0"
    if name == "mod":
        return f"{to}({b} == 0 || {b} == -1 ? 0 : {a} % {b} + ({rounded_up} ? {b} : 0))"
    return f"{to}({b} == 0 ? 0 : {b} == -1 ? {negated} : {a} / {b} - ({rounded_up}))"


def convert(value: str, source: Scalar, target: Scalar) -> str:
    plain = f"({c_type(target)}){value}"
    if not (source.is_float and target.is_integer):
        return plain
    # Both bounds are zero or powers of two, so either float holds them exactly.
    low, high = (literal(float(bound), source) for bound in (target.lowest, target.highest + 1))
    lowest, highest, zero = (literal(n, target) for n in (target.lowest, target.highest, 0))
    outside = f"{value} >= {high} ? {highest} : {value} <= {low} ? {lowest} : {zero}"
    return f"{value} > {low} && {value} < {high} ? {plain} : {outside}"
