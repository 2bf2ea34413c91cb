"""Elementary functions on SIMD lanes, written inline as portable LLVM vector code.

LLVM turns its own vector `log`, `exp`, `sin`, `pow` and `frem` into one libm call a lane. These are
the formulas of `elementary` instead, and an exact `fmod`. No input yields poison, and no lane's
result depends on another lane.

Only finite extremes branch, to libm: `sin`, `cos` and `tan` beyond 2^23, and `fmod` with a quotient
beyond 2^26 or a dividend beyond 2^1023. So those four leave the function in a new basic block.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from relalg.backends import elementary
from relalg.backends.cpu.llvm import Function, LlvmValue
from relalg.backends.cpu.vmath import remainder, wide
from relalg.backends.cpu.vmath.emitter import as_real, defer_to_libm
from relalg.backends.elementary import power, trigonometric
from relalg.backends.elementary.values import FloatValue

__all__ = ["NAMES", "emit"]


def _circular(name: str, x: FloatValue) -> FloatValue:
    n, r = (wide.reduce if x.is_single else trigonometric.reduce)(abs(x))
    result = elementary.OF_REDUCED_ANGLES[name](x, n, r)
    size = abs(x)
    huge = (size > 2.0 ** trigonometric.REACH["double"]) & (size < math.inf)
    return defer_to_libm(name, huge, result, x)


def _power(x: FloatValue, y: FloatValue) -> FloatValue:
    return power.power(x, y, wide.positive_power if x.is_single else power.positive_power)


_FUNCTIONS: dict[str, Callable[..., FloatValue]] = {
    **elementary.FUNCTIONS,
    **{name: partial(_circular, name) for name in elementary.OF_REDUCED_ANGLES},
    "pow": _power,
    "fmod": remainder.fmod,
}

NAMES: frozenset[str] = frozenset(_FUNCTIONS)


def emit(fn: Function, name: str, *args: LlvmValue) -> LlvmValue:
    """Write `name(*args)` into `fn`. The arguments share one vector type, of floats or doubles."""
    kinds = {argument.type for argument in args}
    if len(kinds) != 1 or not all(kind.is_float and kind.lanes for kind in kinds):
        found = ", ".join(str(argument.type) for argument in args)
        raise TypeError(f"{name} takes floating-point vectors of one type, not ({found})")
    result: LlvmValue = _FUNCTIONS[name](*(as_real(fn, argument) for argument in args)).value
    return result
