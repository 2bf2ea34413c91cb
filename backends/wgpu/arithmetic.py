"""The IR's operations in WGSL, with the meaning that `operations` gives them.

Operands are names or calls, never literals, so that naga evaluates nothing. WGSL lets a compiler
assume that no float is NaN, so NaN is told by its bits.
"""

from __future__ import annotations

import numpy as np

from relalg.backends.wgpu.scalars import (
    WgslModule,
    from_bits,
    held,
    literal,
    opaque,
    tag,
    to_bits,
    unsigned,
    wrapped,
)
from relalg.staging.ir.operations import COMPARISONS, ELEMENTARY
from relalg.staging.ir.types import Scalar

_TESTS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_LOGIC = {
    **dict.fromkeys(("and", "mul", "min", "minimum"), "({0} & {1})"),
    **dict.fromkeys(("or", "add", "max", "maximum"), "({0} | {1})"),
    **dict.fromkeys(("xor", "ne"), "({0} != {1})"),
    "eq": "({0} == {1})",
    "lt": "(!{0} & {1})",
    "le": "(!{0} | {1})",
    "not": "(!{0})",
    "abs": "{0}",
}


def operate(module: WgslModule, name: str, kind: Scalar, *args: str) -> str:
    """The expression for one of the IR's operations. `kind` is the type of the last operand."""
    if name == "select":
        return f"select({args[2]}, {args[1]}, {args[0]})"
    if kind is Scalar.BOOL:
        return _LOGIC[name].format(*args)
    return (_on_floats if kind.is_float else _on_integers)(module, name, kind, *args)


def _call(module: WgslModule, name: str, kind: Scalar, args: tuple[str, ...], *lines: str) -> str:
    """Call a function of `a` and `b` whose last line is its result."""
    parameters = ", ".join(f"{letter}: {held(kind)}" for letter in "ab"[: len(args)])
    result = "bool" if name in COMPARISONS or name in ("nan", "finite") else held(kind)
    body = (*lines[:-1], f"return {lines[-1]};")
    return f"{module.function(f'{name}_{tag(kind)}', parameters, result, *body)}({', '.join(args)})"


def _magnitude(kind: Scalar, value: str) -> str:
    return f"({to_bits(kind, value)} & {literal(unsigned(kind), (1 << kind.bits - 1) - 1)})"


def _infinity(kind: Scalar) -> str:
    return literal(unsigned(kind), np.array(np.inf, kind.dtype).view(unsigned(kind).dtype))


def is_nan(module: WgslModule, kind: Scalar, value: str) -> str:
    return _call(module, "nan", kind, (value,), f"{_magnitude(kind, 'a')} > {_infinity(kind)}")


def is_finite(module: WgslModule, kind: Scalar, value: str) -> str:
    return _call(module, "finite", kind, (value,), f"{_magnitude(kind, 'a')} < {_infinity(kind)}")


def in_software(module: WgslModule, name: str, kind: Scalar, *args: str) -> str:
    from relalg.backends.wgpu import maths

    module.declarations.update(maths.definitions(name, kind))
    return opaque(kind, f"{name}_{tag(kind)}({', '.join(args)})")


def _on_floats(module: WgslModule, name: str, kind: Scalar, *args: str) -> str:
    a, b, sign = args[0], args[-1], 1 << kind.bits - 1
    if name in ELEMENTARY:
        return in_software(module, name, kind, *args)
    match name:
        case "add" | "mul":
            return f"({a} {_INFIX[name]} {b})"
        case "fma":
            return f"fma({', '.join(args)})"
        case "sub":
            return f"({a} + {_on_floats(module, 'neg', kind, b)})"
        case "ne":
            return f"(!{_on_floats(module, 'eq', kind, a, b)})"
        case "lt" | "le" | "eq":
            ordered = f"max({_magnitude(kind, 'a')}, {_magnitude(kind, 'b')}) <= {_infinity(kind)}"
            result = f"({ordered}) & (a {_TESTS[name]} b)"
        case "neg":
            result = opaque(kind, "a", flipping=sign)
        case "abs":
            result = from_bits(kind, _magnitude(kind, "a"))
        case "copysign":
            bit = f"({to_bits(kind, 'b')} & {literal(unsigned(kind), sign)})"
            result = from_bits(kind, f"{_magnitude(kind, 'a')} | {bit}")
        case "min" | "max" | "minimum" | "maximum":
            beats = _on_floats(module, "lt", kind, *("ba" if name.startswith("min") else "ab"))
            spoils = f" | {is_nan(module, kind, 'b')}" if name.endswith("imum") else ""
            result = f"select(a, b, {beats}{spoils})"
        case "sqrt" | "div":
            result = opaque(kind, "sqrt(a)" if name == "sqrt" else "a / b")
        case "floor" | "ceil" | "trunc" | "rint" if kind is Scalar.F64:
            return _call(module, name, kind, args, *_rounded(module, name))
        case "floor" | "ceil" | "trunc" | "rint":  # not every driver keeps the sign of a zero
            result = _on_floats(
                module, "copysign", kind, f"{name.replace('rint', 'round')}(a)", "a"
            )
        case _:
            raise AssertionError(f"{name} is not defined on {kind}")
    return _call(module, name, kind, args, result)


def _rounded(module: WgslModule, name: str) -> tuple[str, ...]:
    """Round a Float64 by adding 2**52. lavapipe's own rounding leaves one above 2**24 as it is."""
    kind = Scalar.F64
    large, one = literal(kind, 2.0**52), literal(kind, 1)
    nearest = _on_floats(module, "sub", kind, opaque(kind, f"size + {large}"), large)
    down, up = (
        f"select(near, near - {one}, near > size)",
        f"select(near, near + {one}, near < size)",
    )
    whole = {
        "rint": "near",
        "trunc": down,
        "floor": f"select({down}, {up}, bitcast<i64>(a) < 0li)",
        "ceil": f"select({up}, {down}, bitcast<i64>(a) < 0li)",
    }[name]
    signed = _on_floats(module, "copysign", kind, whole, "a")
    return (
        f"let size = {_on_floats(module, 'abs', kind, 'a')};",
        f"let near = {nearest};",
        f"select(a, {signed}, {_on_floats(module, 'lt', kind, 'size', large)})",
    )


def _on_integers(module: WgslModule, name: str, kind: Scalar, *args: str) -> str:
    a, b, zero = args[0], args[-1], literal(kind, 0)
    match name:
        case "lt" | "le" | "eq" | "ne":
            return f"({a} {_TESTS[name]} {b})"
        case "and" | "or" | "xor":
            return f"({a} {_INFIX[name]} {b})"
        case "add" | "sub" | "mul":
            return wrapped(kind, f"{a} {_INFIX[name]} {b}")
        case "min" | "max" | "minimum" | "maximum":
            return f"{name[:3]}({a}, {b})"
        case "not":
            return wrapped(kind, f"~{a}")
        case "neg":
            return wrapped(kind, f"{zero} - {a}")
        case "abs":
            return wrapped(kind, f"abs({a})") if kind.is_signed else a
        case "shl" | "shr":
            return _call(module, name, kind, args, *_shift(name, kind))
        case "floordiv":
            return _call(module, name, kind, args, *_floor_divide(kind))
        case "mod":
            rest = wrapped(kind, f"a - {_on_integers(module, 'floordiv', kind, 'a', 'b')} * b")
            return _call(module, name, kind, args, f"select({rest}, {zero}, b == {zero})")
    raise AssertionError(f"{name} is not defined on {kind}")


def _shift(name: str, kind: Scalar) -> tuple[str, ...]:
    """A count that is negative or too large shifts every bit out."""
    last = literal(unsigned(kind), kind.bits - 1)
    count = f"let count = {to_bits(kind, 'b')};"
    shifted = wrapped(kind, f"a {'<<' if name == 'shl' else '>>'} u32(min(count, {last}))")
    if name == "shr" and kind.is_signed:
        return count, shifted
    return count, f"select({shifted}, {literal(kind, 0)}, count > {last})"


def _floor_divide(kind: Scalar) -> tuple[str, ...]:
    """Floor division.

    WGSL truncates, and gives `a` where that has no answer, which is right for the lowest number
    over -1.
    """
    zero = literal(kind, 0)
    if not kind.is_signed:
        return (f"select(a / b, {zero}, b == {zero})",)
    floored = wrapped(kind, f"q - {held(kind)}((rest != {zero}) & ((rest ^ b) < {zero}))")
    return "let q = a / b;", "let rest = a - q * b;", f"select({floored}, {zero}, b == {zero})"


def convert(module: WgslModule, value: str, source: Scalar, target: Scalar) -> str:
    if source is target:
        return value
    if target is Scalar.BOOL:
        bits = _magnitude(source, value) if source.is_float else to_bits(source, value)
        return f"({bits} != {literal(unsigned(source), 0)})"
    if source is Scalar.BOOL:
        return f"select({literal(target, 0)}, {literal(target, 1)}, {value})"
    if target.is_float:
        return opaque(target, f"{held(target)}({value})")
    if source.is_float:
        return f"{_saturation(module, source, target)}({value})"
    if source.bits < target.bits == 64:
        # naga would extend by the target's sign, and Mesa 22 misjudges `i64(n) < 2`.
        wide = Scalar.I64 if source.is_signed else Scalar.U64
        value = opaque(wide, f"{held(wide)}({value})")
    return wrapped(target, f"{held(target)}({value})")


def _saturation(module: WgslModule, source: Scalar, target: Scalar) -> str:
    low, high = literal(source, target.lowest), literal(source, float(target.highest + 1))
    inside = f"select({held(target)}(a), {literal(target, target.lowest)}, a <= {low})"
    return module.function(
        f"{tag(target)}_of_{tag(source)}",
        f"a: {held(source)}",
        held(target),
        f"let whole = select({inside}, {literal(target, target.highest)}, a >= {high});",
        f"return select(whole, {literal(target, 0)}, {is_nan(module, source, 'a')});",
    )


def quotient(module: WgslModule, n: str, magic: str, shift: str) -> str:
    """Divide by a magic multiplier. WGSL has no product's high word, so that is made of halves."""
    name = module.function(
        "quotient",
        "n: i32, magic: u32, shift: u32",
        "i32",
        "let a = vec2((u32(n) << 1u) & 0xffffu, u32(n) >> 15u);",
        "let b = vec2(magic & 0xffffu, magic >> 16u);",
        "let first = a.y * b.x + ((a.x * b.x) >> 16u);",
        "let second = a.x * b.y + (first & 0xffffu);",
        "return i32((a.y * b.y + (first >> 16u) + (second >> 16u)) >> shift);",
    )
    return f"{name}({n}, {magic}, {shift})"
