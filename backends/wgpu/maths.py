"""Elementary functions in WGSL, whose own have loose bounds and no defined special values.

These are the formulas of `elementary`, and an exact `fmod`. Those for Float32 use no 64-bit type.
Those for Float64 need the features "shader-f64" and "shader-int64". None has a loop.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import cache, partial

from relalg.backends import elementary
from relalg.backends.elementary import arcs, exponential, trigonometric
from relalg.backends.elementary.values import Bits, FloatValue, Mask
from relalg.backends.wgpu.maths_emitter import PRIMITIVES, Format, call, function
from relalg.backends.wgpu.maths_integers import integer_routines
from relalg.staging.ir.types import Scalar

_BINARY = frozenset({"atan2", "pow", "hypot", "fmod", "div"})
_HELPER = re.compile(r"\bm_(\w+)_f\d\d\b")


def definitions(name: str, kind: Scalar) -> dict[str, str]:
    """The WGSL function `<name>_f32` or `<name>_f64` and all that it calls, callees first.

    The other names begin with `m_`. A name always has the same text, so results can be merged.
    """
    if not kind.is_float:
        raise TypeError(f"{name} takes Float32 or Float64, not {kind}")
    form, names = Format(kind), "xy"[: _arity(name)]
    parameters = ", ".join(f"{x}: $F" for x in names)
    arguments = ", ".join(f"bitcast<$U>({x})" for x in names)
    entry = form.fill(
        f"fn {name}_$F({parameters}) -> $F {{ return bitcast<$F>(m_{name}_$F({arguments})); }}"
    )
    found: dict[str, str] = {}

    def add(name: str, text: str) -> None:
        for callee in _HELPER.finditer(text):
            if callee[0] != name and callee[0] not in found:
                add(callee[0], _helper(callee[1], kind))
        found[name] = text

    add(form.fill(f"{name}_$F"), entry)
    return found


def _arity(name: str) -> int:
    return 2 if name in _BINARY else 1


@cache
def _helper(name: str, kind: Scalar) -> str:
    if name in _FORMULAS:
        return function(name, kind, _FORMULAS[name], _arity(name))
    return _handwritten(kind)[name]


@cache
def _handwritten(kind: Scalar) -> dict[str, str]:
    text = Format(kind).fill(PRIMITIVES) + integer_routines(kind)
    functions = re.finditer(
        r"^fn m_(\w+)_f\d\d\(.*?(?=\s*^fn |\s*\Z)", text, re.MULTILINE | re.DOTALL
    )
    return {match[1]: match[0] for match in functions}


def _divide(a: FloatValue, b: FloatValue) -> FloatValue:
    """A quotient, refined by one step.

    A device's quotient may be 2.5 ulp out. Its leading half leaves an exact remainder.
    """
    rough = call("rough_div", a, b)
    head, b_high = rough.leading(a.half_bits), b.leading(a.half_bits)
    rest = head.mul_add(b_high - b, head.mul_add(-b_high, a))
    refined = head + call("rough_div", rest, b)
    safe = _is_ample(a) & _is_ample(b) & _is_ample(rough) & (abs(refined) < math.inf)
    return rough.where(safe, refined)


def _sqrt(x: FloatValue) -> FloatValue:
    """A square root, refined as a quotient is, since a device's own is no better."""
    rough = call("rough_sqrt", x)
    head = rough.leading(x.half_bits)
    refined = head + call("rough_div", head.mul_add(-head, x), head + rough)
    return rough.where(_is_ample(x) & (abs(refined) < math.inf), refined)


def _is_ample(x: FloatValue) -> Mask:
    """Whether even the last bit of `x` is a normal number, which no device flushes to zero."""
    return abs(x) > 2.0 ** (x.fraction_bits + 3 - x.bias)


def _circular(name: str, x: FloatValue) -> FloatValue:
    size = abs(x)
    n, r = trigonometric.reduce(size)
    pair = call("mend_angle", size, n.as_real(), r).value
    n, r = Bits(x.emitter, f"{pair}.x"), FloatValue(x.emitter, f"{pair}.y")
    return elementary.OF_REDUCED_ANGLES[name](x, n, r)


def _tanh(x: FloatValue) -> FloatValue:
    # A device may multiply by a reciprocal, which is zero for the largest divisors.
    return exponential.tanh(x.clamp(-20, 20))


def _atan2(y: FloatValue, x: FloatValue) -> FloatValue:
    # Keep clear of those divisors too, and of differences that a device may flush to zero.
    step = 2.0 ** (x.bias // 2)
    rise, run = abs(y), abs(x)
    larger = run.where(rise > run, rise)
    scale = x.like(1).where(larger > step, 1 / step).where(larger < 1, step)
    # The smallest quotients are not refined. There the angle is the slope, and scales with it.
    flat, lift = rise * step < x, 2.0 ** (x.bias // 4)
    angle = arcs.atan2(y * scale.where(flat, scale * lift), x * scale)
    return angle.where(flat, angle * (1 / lift))


_FORMULAS: dict[str, Callable[..., FloatValue]] = {
    **elementary.FUNCTIONS,
    **{name: partial(_circular, name) for name in elementary.OF_REDUCED_ANGLES},
    "tanh": _tanh,
    "atan2": _atan2,
    "div": _divide,
    "sqrt": _sqrt,
}
