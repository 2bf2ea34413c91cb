"""The partial derivatives of each `ir.Op`, which forward and reverse mode share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Scalar, Type

_Partial = Callable[..., Expr]  # of the factor `t`, the result `r`, and the operands


def is_real(kind: Type) -> bool:
    return isinstance(kind, Scalar) and kind.is_float


def _call(name: str, x: Expr, *others: Expr | float) -> Expr:
    return x.code.apply(name, x, *others)


def _neg(x: Expr) -> Expr:
    return _call("neg", x)


def _signed(t: Expr, x: Expr) -> Expr:
    """`t` times the sign of `x`. That is 0 at 0."""
    return t * (x > 0).pick(x.code.value(1, x.type), (x < 0).pick(x.code.value(-1, x.type), 0))


def _share(t: Expr, r: Expr, own: Expr, other: Expr) -> Expr:
    return own.eq(r).pick(own.eq(other).pick(t * 0.5, t), 0)


def _by_base(t: Expr, r: Expr, a: Expr, b: Expr) -> Expr:
    if not isinstance(b.node, ir.Const):
        return t * (b * _call("pow", (a.eq(0) & b.eq(0)).pick(1, a), b - 1))
    power = float(b.node.value) - 1
    if power == 0.5:
        return t * (b * _call("sqrt", a))
    return t * (b * (a if power == 1 else _call("pow", a, power))) if power else t


def _by_exponent(t: Expr, r: Expr, a: Expr, b: Expr) -> Expr:
    return t * (r * _call("log", (a.eq(0) & (b > 0)).pick(1, a)))


def _over_squares(x: Expr, a: Expr, b: Expr) -> Expr:
    size = _call("hypot", a, b)
    return x / size / size


def _arc(t: Expr, a: Expr) -> Expr:
    return t / _call("sqrt", (1 - a) * (1 + a))


_EXTREME: tuple[_Partial, ...] = (_share, lambda t, r, a, b: _share(t, r, b, a))
_PARTIALS: dict[str, tuple[_Partial | None, ...]] = {
    "add": (lambda t, r, a, b: t, lambda t, r, a, b: t),
    "sub": (lambda t, r, a, b: t, lambda t, r, a, b: _neg(t)),
    "mul": (lambda t, r, a, b: t * b, lambda t, r, a, b: t * a),
    "div": (lambda t, r, a, b: t / b, lambda t, r, a, b: _neg(t / b * r)),
    "fma": (lambda t, r, a, b, c: t * b, lambda t, r, a, b, c: t * a, lambda t, r, a, b, c: t),
    "neg": (lambda t, r, a: _neg(t),),
    "abs": (lambda t, r, a: _signed(t, a),),
    "copysign": (lambda t, r, a, b: _signed(_signed(t, a), r), None),
    "select": (None, lambda t, r, c, a, b: c.pick(t, 0), lambda t, r, c, a, b: c.pick(0, t)),
    **dict.fromkeys(("min", "max", "minimum", "maximum"), _EXTREME),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), (None,)),
    "sqrt": (lambda t, r, a: t / (r + r),),
    "cbrt": (lambda t, r, a: t / (3 * r * r),),
    "exp": (lambda t, r, a: t * r,),
    "exp2": (lambda t, r, a: t * (r * math.log(2)),),
    "expm1": (lambda t, r, a: t * _call("exp", a),),
    "log": (lambda t, r, a: t / a,),
    "log2": (lambda t, r, a: t / a * (1 / math.log(2)),),
    "log10": (lambda t, r, a: t / a * (1 / math.log(10)),),
    "log1p": (lambda t, r, a: t / (1 + a),),
    "sin": (lambda t, r, a: t * _call("cos", a),),
    "cos": (lambda t, r, a: t * _neg(_call("sin", a)),),
    "tan": (lambda t, r, a: t * (1 + r * r),),
    "asin": (lambda t, r, a: _arc(t, a),),
    "acos": (lambda t, r, a: _neg(_arc(t, a)),),
    "atan": (lambda t, r, a: t / (1 + a * a),),
    "sinh": (lambda t, r, a: t * _call("cosh", a),),
    "cosh": (lambda t, r, a: t * _call("sinh", a),),
    "tanh": (lambda t, r, a: t * ((1 - r) * (1 + r)),),
    "atan2": (
        lambda t, r, a, b: t * _over_squares(b, a, b),
        lambda t, r, a, b: t * _neg(_over_squares(a, a, b)),
    ),
    "hypot": (
        lambda t, r, a, b: t * (a / r.eq(0).pick(1, r)),
        lambda t, r, a, b: t * (b / r.eq(0).pick(1, r)),
    ),
    "pow": (_by_base, _by_exponent),
    "fmod": (lambda t, r, a, b: t, lambda t, r, a, b: t * _call("rint", (r - a) / b)),
}


def differentiable_operands(op: ir.Op) -> list[int]:
    """The places of the operands by which the partial derivative is not always zero."""
    if not is_real(op.type):
        return []
    if op.name == "cast":
        return [0] if is_real(op.args[0].type) else []
    if op.name not in _PARTIALS:
        raise StagingError(f"{op.name} has no derivative\n{op.position.quote()}")
    if op.name == "pow" and isinstance(op.args[1], ir.Const) and not op.args[1].value:
        return []
    return [k for k, partial in enumerate(_PARTIALS[op.name]) if partial]


def times_partial(
    code: Builder, name: str, k: int, factor: ir.Value, result: ir.Value, args: Sequence[ir.Value]
) -> ir.Value:
    """A tangent or an adjoint, times the partial derivative of `result` by `args[k]`.

    A cast takes the factor to whichever of its two types that does not have.
    """
    if name == "cast":
        kind = args[0].type if factor.type is result.type else result.type
        assert isinstance(kind, Scalar)
        return code.cast(factor, kind)
    partial = _PARTIALS[name][k]
    assert partial is not None
    return partial(*(Expr(code, x) for x in (factor, result, *args))).node
