"""Type promotion: the type that an operation is computed in, and how each operand is converted."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.ir.types import Scalar
from relalg.staging.tracing.symbols import Symbol, Truth, Typed, Weak, describe, node_of, typed
from relalg.staging.tracing.trace import MustUnrollError, cast, const, fail_if, op

Operand: TypeAlias = Symbol | int | float
_SINGLE_OVERFLOW = 2.0**128 - 2.0**103  # the least magnitude that rounds to infinity


def operand(value: object) -> Operand | None:
    """A scalar that arithmetic accepts, or None. NumPy's scalars count as Python's."""
    if isinstance(value, np.ndarray) and value.shape == ():
        value = value[()]
    if isinstance(value, np.floating):
        return float(value)
    if isinstance(value, np.integer | np.bool_):
        value = value.item()
    return value if isinstance(value, Symbol | int | float) else None


def need_operand(value: object, user: str) -> Operand:
    number = operand(value)
    if number is None:
        raise StagingError(f"{user} needs a number, not {describe(value)}")
    return number


def scalar_of(value: Operand) -> Scalar:
    if isinstance(value, Symbol):
        kind = node_of(value).type
        assert isinstance(kind, Scalar)
        return kind
    if isinstance(value, bool):
        return Scalar.BOOL
    return Scalar.F64 if isinstance(value, float) else Scalar.I64


def mismatch(a: object, b: object) -> StagingError:
    return StagingError(
        f"{a} and {b} do not mix, since precision never changes silently. Convert one of them, "
        f"as in {a}(x) or v.astype({a})"
    )


def common(*values: Operand, real: bool = False) -> tuple[Scalar, bool]:
    """The type that an operation on `values` is computed in, and whether that is weak."""
    stated = [scalar_of(value) for value in values if isinstance(value, Typed)]
    candidates = [kind for kind in stated if kind.is_float] or stated
    for kind in candidates:
        if kind is not candidates[0]:
            raise mismatch(candidates[0], kind)
    if candidates and candidates[0].is_float:
        return candidates[0], False
    if real or any(scalar_of(value).is_float for value in values):
        return Scalar.F64, True
    return (candidates[0], False) if candidates else (Scalar.I64, True)


def _fits(number: float, kind: Scalar) -> bool:
    if kind.is_integer:
        return kind.lowest <= number <= kind.highest
    if isinstance(number, float) and not math.isfinite(number):
        return True
    return abs(number) < (_SINGLE_OVERFLOW if kind is Scalar.F32 else 2**1024 - 2**970)


def convert(value: Operand, kind: Scalar) -> ir.Value:
    """An operand in the type that `common` chose."""
    if not isinstance(value, Symbol):
        if not _fits(value, kind):
            raise StagingError(f"{value!r} does not fit in {kind}")
        return const(kind, value)
    if isinstance(value, Weak):
        if kind is Scalar.F32 and value.single is not None:
            return value.single
        if kind.is_integer and kind is not Scalar.I64:
            _check_range(value, kind)
    return cast(node_of(value), kind)


def always_fits(value: Weak, kind: Scalar) -> bool:
    return value.bounds is not None and all(_fits(bound, kind) for bound in value.bounds)


def _check_range(value: Weak, kind: Scalar) -> None:
    if always_fits(value, kind):
        return
    node, highest = node_of(value), min(kind.highest, Scalar.I64.highest)
    below = op("lt", node, const(Scalar.I64, kind.lowest))
    above = op("lt", const(Scalar.I64, highest), node)
    fail_if(op("or", below, above), (("", int), f" does not fit in {kind}"), node)


def meet(value: object, kind: Scalar, place: str) -> ir.Value:
    """A value to be kept in a `place` of type `kind`. Only weak values adapt."""
    number = operand(value)
    if number is not None:
        given = scalar_of(number)
        if given is kind and not isinstance(number, int | float):
            assert isinstance(number, Symbol)
            return node_of(number)
        if kind is Scalar.BOOL:
            if isinstance(number, int) and number in (0, 1):
                return const(kind, number)
        elif not isinstance(number, Typed) and (kind.is_float or not given.is_float):
            return convert(number, kind)
    advice = f". Convert it, as in {kind}(x)" if number is not None else ""
    raise StagingError(f"{place} holds {kind}, not {describe(value)}{advice}")


def explicit(value: object, kind: Scalar) -> ir.Value:
    """A cast that the user asked for: integers wrap, floats truncate and saturate."""
    number = need_operand(value, f"{kind}()")
    if isinstance(number, Symbol) and (kind.is_integer or not isinstance(number, Weak)):
        if isinstance(number, Weak) and number.bounds and not always_fits(number, kind):
            raise MustUnrollError(f"a loop's index may not fit in {kind}")
        return cast(node_of(number), kind)
    if isinstance(number, float) and kind.is_integer:
        return cast(const(Scalar.F64, number), kind)
    return convert(number, kind)


def varies(value: Operand) -> bool:
    """Whether a weak result that uses `value` is computed in the type that it meets."""
    if isinstance(value, Weak):
        return value.single is not None
    return isinstance(value, Typed | Truth) and not isinstance(node_of(value), ir.Const)


def single(value: Operand) -> ir.Value:
    """A weak value in single precision, in case it meets a Float32."""
    if isinstance(value, Symbol):
        return convert(value, Scalar.F32)
    return cast(convert(value, Scalar.F64), Scalar.F32)


def weak(node: ir.Value, twin: ir.Value | None = None) -> Any:
    if isinstance(node, ir.Const):
        return node.value.item()
    return Truth(node) if node.type is Scalar.BOOL else Weak(node, twin)


def lift(compute: Callable[..., ir.Value], *values: Operand, real: bool = False) -> Any:
    """Apply a function of nodes to operands, in their common type."""
    kind, is_weak = common(*values, real=real)
    node = compute(*(convert(value, kind) for value in values))
    if not is_weak:
        return typed(node)
    narrowable = all(isinstance(v, Symbol) or _fits(v, Scalar.F32) for v in values)
    if node.type is Scalar.F64 and narrowable and any(map(varies, values)):
        return weak(node, compute(*map(single, values)))
    return weak(node)
