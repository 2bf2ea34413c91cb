"""Defines what each `ir.Op` means, on NumPy scalars, for constant folding and the oracle.

Operands share one type, except for the test of `select`. Integers wrap. Dividing an integer by
zero gives zero; staging has put a `Fail` in front of it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relalg.staging.ir import Op, Reduction
from relalg.staging.ir.types import Scalar, stored_as

COMPARISONS: dict[str, Callable[..., Any]] = {
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
}

ELEMENTARY: dict[str, Callable[..., Any]] = {
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "cbrt": np.cbrt,
    "pow": operator.pow,
    "hypot": np.hypot,
    "fmod": np.fmod,
}

OPERATIONS: dict[str, Callable[..., Any]] = {
    **COMPARISONS,
    **ELEMENTARY,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "fma": lambda a, b, c: a * b + c,  # rounded only once, on a device that has the instruction
    "div": operator.truediv,
    "floordiv": operator.floordiv,  # of integers, like mod
    "mod": operator.mod,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "neg": operator.neg,
    "abs": operator.abs,
    "min": min,  # Python's: the first operand, unless the second beats it
    "max": max,
    "minimum": lambda a, b: b if b < a or np.isnan(b) else a,
    "maximum": lambda a, b: b if b > a or np.isnan(b) else a,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,
    "copysign": np.copysign,
    "select": lambda test, a, b: a if test else b,
}

ARITIES = {
    name: meaning.nin if isinstance(meaning, np.ufunc) else 2
    for name, meaning in OPERATIONS.items()
} | {"not": 1, "neg": 1, "abs": 1, "fma": 3, "select": 3}


def cast(value: Any, kind: Scalar) -> Any:
    """Convert a NumPy scalar. Floats truncate and saturate, and NaN becomes zero."""
    if kind.is_integer and isinstance(value, np.floating):
        number = 0.0 if math.isnan(value) else float(value)
        return kind.dtype.type(int(min(max(number, kind.lowest), kind.highest)))
    return (np.int32(value) if type(value) is int else value).astype(kind.dtype)  # `NO_ROW`


def evaluate(op: Op, args: Sequence[Any]) -> Any:
    kind = stored_as(op.type)
    return cast(args[0], kind) if op.name == "cast" else kind.dtype.type(OPERATIONS[op.name](*args))


def identity(reduction: Reduction, kind: Scalar) -> Any:
    """The value that a reduction ignores."""
    number: float
    if reduction == "minimum":
        number = math.inf if kind.is_float else kind.highest
    elif reduction == "maximum":
        number = -math.inf if kind.is_float else kind.lowest
    elif reduction == "and":
        number = -1 if kind.is_signed else kind.highest
    else:
        number = 1 if reduction == "mul" else 0
    return kind.dtype.type(number)


def exact_identity(reduction: Reduction, kind: Scalar) -> Any:
    """The same, but a sum of floats starts at -0.0, which keeps even the sign of a zero."""
    number = identity(reduction, kind)
    return -number if reduction == "add" and kind.is_float else number
