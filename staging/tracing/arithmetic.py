"""Python's operators on symbolic scalars. Importing this module installs them on `Symbol`."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from relalg.staging import ir
from relalg.staging.derivatives.rules import same_rule
from relalg.staging.errors import StagingError
from relalg.staging.ir.types import Scalar
from relalg.staging.source import here
from relalg.staging.tracing.bounds import is_exact, keep_exact
from relalg.staging.tracing.derivatives import with_rule
from relalg.staging.tracing.promotion import (
    Operand,
    always_fits,
    common,
    lift,
    need_operand,
    operand,
    scalar_of,
)
from relalg.staging.tracing.symbols import (
    Symbol,
    Truth,
    Typed,
    Weak,
    describe,
    is_symbolic,
    key_of,
    known_value,
    node_of,
    typed,
)
from relalg.staging.tracing.trace import (
    Draft,
    MustUnrollError,
    active,
    cast,
    const,
    current,
    emit,
    fail_if,
    may_raise,
    op,
)

_BITWISE = ("and", "or", "xor", "shl", "shr")
_SMALL_POWER = 8  # up to here, repeated multiplication is as accurate as pow


def _is_float(node: ir.Value) -> bool:
    return isinstance(node.type, Scalar) and node.type.is_float


def _like(node: ir.Value, number: float) -> ir.Value:
    return const(node.type, number)


def _divide(name: str, a: ir.Value, b: ir.Value) -> ir.Value:
    """Python's `//` or `%`."""
    zero = _like(a, 0)
    if not _is_float(a):
        if active.trace is None and isinstance(b, ir.Const) and b.value == 0:
            raise ZeroDivisionError("integer division by zero")
        fail_if(op("eq", b, zero), ("integer division by zero",))
        return op(name, a, b)
    rest = op("fmod", a, b)
    opposed = op("and", op("ne", rest, zero), op("xor", op("lt", rest, zero), op("lt", b, zero)))
    if name == "mod":
        rest = op("select", opposed, op("add", rest, b), rest)
        return _with_slope_of(rest, op("copysign", rest, b))
    # `a - rest` is a multiple of b, so this quotient misses an integer only by rounding.
    whole = op("sub", op("rint", op("div", op("sub", a, rest), b)), cast(opposed, _scalar(a)))
    ratio = op("div", a, b)
    return op("select", op("eq", b, zero), ratio, op("copysign", whole, ratio))


def _with_slope_of(equal: ir.Value, value: ir.Value) -> ir.Value:
    return with_rule(same_rule, [equal], [value])[0]


def _scalar(node: ir.Value) -> Scalar:
    assert isinstance(node.type, Scalar)
    return node.type


def _repeated_product(base: ir.Value, count: int) -> ir.Value:
    if count < 2:
        return base if count else _like(base, 1)
    half = _repeated_product(op("mul", base, base), count // 2)
    return op("mul", half, base) if count % 2 else half


def _looped_product(base: ir.Value, exponent: ir.Value) -> ir.Value:
    """An integer power, by repeated squaring."""
    position, label, zero, one = here(), ir.Label(), _like(base, 0), _like(base, 1)
    message = "an integer has a negative exponent. Convert the base to a float"
    fail_if(op("lt", exponent, zero), (message,))
    variables = [ir.Variable(base.type) for _ in range(3)]

    def assign(*values: ir.Value) -> None:
        for variable, value in zip(variables, values, strict=True):
            emit(ir.Assign(variable, args=(value,), position=position))

    assign(one, base, exponent)
    current().open(repeats=True)
    product, square, bits = (emit(ir.Read(v.type, v, position=position)) for v in variables)
    emit(ir.If(args=(op("eq", bits, zero),), position=position), Draft([ir.Leave(label)]), Draft())
    factor = op("select", op("eq", op("and", bits, one), one), square, one)
    assign(op("mul", product, factor), op("mul", square, square), op("shr", bits, one))
    emit(ir.Scope(label), Draft([(ir.Loop(position=position), (current().close(),))]))
    return emit(ir.Read(base.type, variables[0], position=position))


def _power(base: ir.Value, exponent: ir.Value) -> ir.Value:
    known = exponent.value.item() if isinstance(exponent, ir.Const) else None
    if not _is_float(base):
        return _looped_product(base, exponent) if known is None else _repeated_product(base, known)
    if known is None or not abs(known) <= _SMALL_POWER or known % 0.5:
        return op("pow", base, exponent)
    result = _repeated_product(base, int(abs(known)))
    if known % 1:
        infinite = op("eq", base, _like(base, -math.inf))
        result = op("abs", _product(result, op("select", infinite, base, op("sqrt", base))))
        if known > 1:  # the root's slope is infinite at 0, where the power's is not
            result = _with_slope_of(op("pow", base, exponent), result)
    return result if known >= 0 else op("div", _like(base, 1), result)


def _product(a: ir.Value, b: ir.Value) -> ir.Value:
    for one, other in ((a, b), (b, a)):
        if isinstance(one, ir.Const) and one.value == 1:
            return other
    return op("mul", a, b)


_SPECIAL: dict[str, Callable[..., ir.Value]] = {
    "floordiv": functools.partial(_divide, "floordiv"),
    "mod": functools.partial(_divide, "mod"),
    "pow": _power,
    "mul": _product,
    "gt": lambda a, b: op("lt", b, a),
    "ge": lambda a, b: op("le", b, a),
}
# On two numbers of one stated type, these need no promotion and no check.
_PLAIN: dict[str, Callable[..., ir.Value]] = {
    "add": functools.partial(op, "add"),
    "sub": functools.partial(op, "sub"),
    "mul": _product,
}


def binary(name: str, left: object, right: object) -> Any:
    if isinstance(left, Typed) and isinstance(right, type(left)) and name in _PLAIN:
        return typed(_PLAIN[name](node_of(left), node_of(right)))
    a, b = operand(left), operand(right)
    if a is None or b is None:
        return NotImplemented
    if name in ("and", "or", "xor") and scalar_of(a) is scalar_of(b) is Scalar.BOOL:
        return _logic(name, truth(a), truth(b))
    if name in ("eq", "ne") and isinstance(a, Truth) and isinstance(b, bool):
        return a if b == (name == "eq") else negate(a)  # keeps what it tells about keys
    if name in _BITWISE and common(a, b)[0].is_float:
        raise StagingError(f"bit operations need integers, not {describe(a)} and {describe(b)}")
    if name in ("lt", "le", "gt", "ge", "eq", "ne"):
        a, b = _comparable(a, b), _comparable(b, a)
    compute = _SPECIAL.get(name) or functools.partial(op, name)
    number = b if not isinstance(b, Symbol) else None if is_symbolic(b) else known_value(b)
    if name in ("div", "floordiv", "mod") and not number:
        may_raise(ZeroDivisionError)
    if name == "pow" and number is None and is_exact(b) and not scalar_of(a).is_float:
        raise MustUnrollError("the sign of an exponent decides the type of an integer's power")
    inverts = name == "pow" and number is not None and number < 0
    result = lift(compute, a, b, real=name == "div" or inverts)
    if isinstance(result, Weak) and node_of(result).type is Scalar.I64:
        keep_exact(result, name, a, b)
    return result


def _comparable(value: Operand, other: Operand) -> Operand:
    """Widen an integer that is compared with a weak one, which need not fit its type."""
    if isinstance(value, Symbol) and isinstance(other, Weak) and scalar_of(other).is_integer:
        kind = scalar_of(value)
        if kind.is_integer and kind.bits < 64 and not always_fits(other, kind):
            return Weak(cast(node_of(value), Scalar.I64))
    return value


def _logic(name: str, a: Truth | bool, b: Truth | bool) -> Any:
    nodes = [node_of(x) if isinstance(x, Truth) else const(Scalar.BOOL, x) for x in (a, b)]
    result = typed(op(name, *nodes))
    if isinstance(a, Truth) and isinstance(b, Truth):
        if name == "and":
            result.if_true = a.if_true | b.if_true
        elif name == "or":
            result.if_false = a.if_false | b.if_false
    return result


def unary(name: str, value: Operand) -> Any:
    if isinstance(value, Weak) and value.exact:
        negated = binary("sub", -1 if name == "not" else 0, value)
        return binary("max", value, negated) if name == "abs" else negated
    if name == "not" and not scalar_of(value).is_integer:
        raise StagingError(
            f"~ needs an integer, not {describe(value)}. For a Bool, use `not` or `== False`"
        )
    return lift(functools.partial(op, name), value)


def apply(name: str, *values: object, real: bool = True) -> Any:
    """The operation `name` on scalars. With `real`, integers count as weak floats."""
    return lift(functools.partial(op, name), *(need_operand(v, name) for v in values), real=real)


def truth(value: object) -> Truth | bool:
    """What `if value:` tests."""
    if isinstance(value, Truth):
        return value
    if isinstance(value, Symbol):
        test: Truth | bool = typed(op("ne", node_of(value), _like(node_of(value), 0)))
        return test
    key = key_of(value)
    return bool(value) if key is None else negate(key.is_none())


def negate(test: Truth | bool) -> Truth | bool:
    if isinstance(test, Truth):
        return Truth(op("not", node_of(test)), test.if_false, test.if_true)
    return not test


def _equality(name: str) -> Callable[[Symbol, object], Any]:
    def method(self: Symbol, other: object) -> Any:
        foreign = isinstance(other, numbers.Number | np.ndarray) and operand(other) is None
        if foreign or key_of(other) is not None:  # Python's fallback would say "unequal"
            raise StagingError(f"{describe(self)} cannot be compared with {describe(other)}")
        return binary(name, self, other)

    return method


def _install() -> None:
    def both_ways(name: str, dunder: str) -> None:
        setattr(Symbol, f"__{dunder}__", lambda self, other: binary(name, self, other))
        setattr(Symbol, f"__r{dunder}__", lambda self, other: binary(name, other, self))

    renamed = {"div": "truediv", "shl": "lshift", "shr": "rshift"}
    for name in ("add", "sub", "mul", "div", "floordiv", "mod", "pow", *_BITWISE):
        both_ways(name, renamed.get(name, name))
    methods: dict[str, Callable[..., Any]] = {
        "lt": lambda self, other: binary("lt", self, other),
        "le": lambda self, other: binary("le", self, other),
        "gt": lambda self, other: binary("gt", self, other),
        "ge": lambda self, other: binary("ge", self, other),
        "eq": _equality("eq"),
        "ne": _equality("ne"),
        "neg": lambda self: unary("neg", self),
        "abs": lambda self: unary("abs", self),
        "invert": lambda self: unary("not", self),
        "pos": lambda self: binary("mul", self, 1),
        "divmod": lambda self, other: (self // other, self % other),
        "rdivmod": lambda self, other: (other // self, other % self),
        "float": lambda self: float(self._known()),
        "round": lambda self, *digits: round(self._known(), *digits),
        "int": lambda self: int(self._known()),
        "index": lambda self: operator.index(self._known()),
    }
    for dunder, method in methods.items():
        setattr(Symbol, f"__{dunder}__", method)


_install()
