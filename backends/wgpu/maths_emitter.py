"""The operations of `elementary` in WGSL, written so that no driver can rearrange them.

Shader compilers treat floats as real numbers: they turn `(x + c) - c` into `x`, and assume that
nothing is infinite or NaN. So a value is held as its bits, and is a float for one operation only.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from string import Template

import numpy as np

from relalg.backends.elementary.values import FloatValue, Operation
from relalg.staging.ir.types import Scalar

# `m_hold` changes one NaN into another and nothing else, but a compiler cannot see through it.
PRIMITIVES = """
fn m_hold_$F(a: $F) -> $U { return min(bitcast<$U>(a), $ALMOST_ONES); }
fn m_add_$F(a: $U, b: $U) -> $U { return m_hold_$F(bitcast<$F>(a) + bitcast<$F>(b)); }
fn m_sub_$F(a: $U, b: $U) -> $U { return m_hold_$F(bitcast<$F>(a) - bitcast<$F>(b)); }
fn m_mul_$F(a: $U, b: $U) -> $U { return m_hold_$F(bitcast<$F>(a) * bitcast<$F>(b)); }
fn m_rough_div_$F(a: $U, b: $U) -> $U { return m_hold_$F(bitcast<$F>(a) / bitcast<$F>(b)); }
fn m_rough_sqrt_$F(a: $U) -> $U { return m_hold_$F(sqrt(bitcast<$F>(a))); }
fn m_fma_$F(a: $U, b: $U, c: $U) -> $U {
  return m_hold_$F(fma(bitcast<$F>(a), bitcast<$F>(b), bitcast<$F>(c)));
}
fn m_step_$F(a: $U, b: $U, c: $U) -> $U {
  return bitcast<$U>(fma(bitcast<$F>(a), bitcast<$F>(b), bitcast<$F>(c)));
}
fn m_ordered_$F(a: $U, b: $U) -> bool { return max(a & $SIZE, b & $SIZE) <= $INFINITY; }
fn m_less_$F(a: $U, b: $U) -> bool {
  return m_ordered_$F(a, b) & (bitcast<$F>(a) < bitcast<$F>(b));
}
fn m_equal_$F(a: $U, b: $U) -> bool {
  return m_ordered_$F(a, b) & (bitcast<$F>(a) == bitcast<$F>(b));
}
"""

_EXPRESSIONS: dict[Operation, str] = {
    "not": "!{0}",
    "differ": "{0} != {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "nonzero": "{0} != 0",
    "fadd": "m_add_$F({0}, {1})",
    "fsub": "m_sub_$F({0}, {1})",
    "fmul": "m_mul_$F({0}, {1})",
    "fdiv": "m_div_$F({0}, {1})",
    "fneg": "{0} ^ $SIGN",
    "fabs": "{0} & $SIZE",
    "sqrt": "m_sqrt_$F({0})",
    "copysign": "({0} & $SIZE) | ({1} & $SIGN)",
    "mul_add": "m_fma_$F({0}, {1}, {2})",
    "horner_step": "m_step_$F({0}, {1}, {2})",
    "less": "m_less_$F({0}, {1})",
    "greater": "m_less_$F({1}, {0})",
    "equal": "m_equal_$F({0}, {1})",
    "is_nan": "({0} & $SIZE) > $INFINITY",
    "sign_is_set": "{0} >= $SIGN",
    "select": "select({2}, {1}, {0})",
}
_AGAINST_INFINITY: dict[Operation, str] = {
    "less": "({0} != {1}) & (({0} & $SIZE) <= {1})",
    "equal": "{0} == {1}",
}


class Format:
    """How WGSL spells one floating-point type and its constants."""

    def __init__(self, kind: Scalar) -> None:
        self.dtype, self.width = kind.dtype, kind.bits
        self.fraction_bits = int(np.finfo(kind.dtype).nmant)
        self.bias = int(np.finfo(kind.dtype).maxexp) - 1

    def integer(self, number: int) -> str:
        return f"{number % (1 << self.width):#x}{'u' if self.width == 32 else 'lu'}"

    def real(self, number: float) -> str:
        return self.integer(int(np.array(number, self.dtype).view(f"u{self.width // 8}")))

    def fill(self, text: str, **more: object) -> str:
        sign = 1 << (self.width - 1)
        return Template(text).substitute(
            F=f"f{self.width}",
            U=f"u{self.width}",
            SIGN=self.integer(sign),
            SIZE=self.integer(sign - 1),
            INFINITY=self.real(math.inf),
            ALMOST_ONES=self.integer(-2),
            **more,
        )


class ShaderEmitter(Format):
    """Writes the body of one function. Its values are names and literals."""

    def __init__(self, kind: Scalar) -> None:
        super().__init__(kind)
        self.lines: list[str] = []

    def let(self, expression: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"  let {name} = {self.fill(expression)};")
        return name

    def shift(self, value: str, count: int) -> str:
        return self.let(f"{value} {'<<' if count > 0 else '>>'} {abs(count)}u")

    def apply(self, operation: Operation, *operands: str) -> str:
        if operation in ("as_bits", "as_real"):
            return operands[0]
        expression = _EXPRESSIONS[operation]
        if operands[-1] == self.real(math.inf):
            expression = _AGAINST_INFINITY.get(operation, expression)
        return self.let(expression.format(*operands))


def call(name: str, *arguments: FloatValue) -> FloatValue:
    """Call the helper `m_<name>` of the arguments' type."""
    emitter = arguments[0].emitter
    assert isinstance(emitter, ShaderEmitter)
    return FloatValue(emitter, emitter.let(f"m_{name}_$F({', '.join(x.value for x in arguments)})"))


def function(name: str, kind: Scalar, formula: Callable[..., FloatValue], arity: int) -> str:
    """The text of `formula` as the helper `m_<name>`, which takes and returns bits."""
    emitter, names = ShaderEmitter(kind), "xy"[:arity]
    result = formula(*(FloatValue(emitter, name) for name in names))
    parameters = ", ".join(f"{name}: $U" for name in names)
    head = emitter.fill(f"fn m_{name}_$F({parameters}) -> $U {{")
    return "\n".join([head, *emitter.lines, f"  return {result.value};", "}"])
