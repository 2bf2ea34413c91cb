"""What `int`, `float`, `round`, `math` and NumPy's scalar functions do with symbolic values."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from relalg.staging.capture.calls import OVERRIDES, overriding, watched
from relalg.staging.ir.operations import ELEMENTARY
from relalg.staging.ir.types import Scalar
from relalg.staging.tracing.arithmetic import apply
from relalg.staging.tracing.indexing import choose
from relalg.staging.tracing.promotion import explicit, operand, scalar_of
from relalg.staging.tracing.symbolic_arrays import as_float
from relalg.staging.tracing.symbols import Symbol, Typed, Weak, is_symbolic, known_value
from relalg.staging.tracing.trace import may_raise


@overriding(float)
def _float(value: Any = 0.0, /) -> Any:
    if not isinstance(value, Symbol) or not is_symbolic(value):
        return float(value)
    if isinstance(value, Typed) and scalar_of(value).is_float:
        return float(known_value(value))  # refuses: the result would lose its precision silently
    return as_float(value)


@overriding(int)
def _int(value: Any = 0, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(value, Symbol) or not is_symbolic(value):
        return int(value, *args, **kwargs)
    if scalar_of(value).is_float:
        may_raise(ValueError, OverflowError)
    elif isinstance(value, Weak):
        return value
    return Weak(explicit(value, Scalar.I64))


def _extend(original: Any, function: Callable[..., Any], *counts: int) -> None:
    """Have `function` take the calls with so many scalars, if one of them is a symbol."""

    def extended(*values: Any, **options: Any) -> Any:
        scalars = all(operand(value) is not None for value in values)
        fits = scalars and not options and len(values) in counts
        if fits and any(isinstance(value, Symbol) for value in values):
            return function(*values)
        return watched(original, *values, **options)

    OVERRIDES[id(original)] = extended


def _rounded(name: str, value: Symbol) -> Any:
    return _int(apply(name, value) if scalar_of(value).is_float else value)


def _checked(name: str, *values: Any) -> Any:
    """Apply a function of `math`. Where that would raise, a kernel follows IEEE."""
    may_raise(ValueError, OverflowError)
    return apply(name, *values)


def _log(value: Any, base: Any = None) -> Any:
    return _checked("log", value) if base is None else _log(value) / _log(base)


def _clip(value: Any, low: Any, high: Any) -> Any:
    return apply("minimum", apply("maximum", value, low, real=False), high, real=False)


def _install() -> None:
    _extend(round, functools.partial(_rounded, "rint"), 1)
    for name in ("floor", "ceil", "trunc"):
        _extend(getattr(math, name), functools.partial(_rounded, name), 1)
        _extend(getattr(np, name), functools.partial(apply, name), 1)
    for name in (*ELEMENTARY, "sqrt", "copysign"):
        count = 2 if name in ("atan2", "hypot", "pow", "fmod", "copysign") else 1
        _extend(getattr(math, name), functools.partial(_checked, name), count)
        if name not in ("pow", "fmod"):  # NumPy keeps integers there
            _extend(getattr(np, name), functools.partial(apply, name), count)
    for name in ("minimum", "maximum", "abs"):
        function = functools.partial(apply, name, real=False)
        _extend(getattr(np, name), function, 1 if name == "abs" else 2)
    _extend(np.clip, _clip, 3)
    _extend(np.where, choose, 3)
    _extend(np.isscalar, lambda _: True, 1)
    _extend(np.square, lambda x: x * x, 1)
    _extend(math.log, _log, 1, 2)
    _extend(math.hypot, lambda *xs: functools.reduce(functools.partial(apply, "hypot"), xs), 2, 3)
    _extend(math.fabs, functools.partial(apply, "abs"), 1)
    _extend(math.radians, lambda x: x * (math.pi / 180), 1)
    _extend(math.degrees, lambda x: x * (180 / math.pi), 1)
    for module in (math, np):
        _extend(module.isnan, lambda x: x != x, 1)
        _extend(module.isinf, lambda x: abs(x) == math.inf, 1)
        _extend(module.isfinite, lambda x: abs(x) < math.inf, 1)


_install()
