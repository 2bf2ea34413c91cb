"""The IR's operations on vectors. None of them traps or gives poison, whatever a lane holds."""

from __future__ import annotations

from relalg.backends.cpu import vmath
from relalg.backends.cpu.llvm import DOUBLE, FLOAT, I1, Function, LlvmValue, Type, constant
from relalg.staging.ir.types import Scalar, Table, stored_as

_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_TESTS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
# `fmuladd` always fuses where the processor can. Where it cannot, `fma` would be a call a lane.
_INTRINSICS = {"abs": "fabs", "rint": "roundeven", "fma": "fmuladd"} | {
    name: name for name in ("sqrt", "floor", "ceil", "trunc", "copysign")
}
_BIAS, _BIAS_BITS = 1.5 * 2**52, 0x4338 << 48  # a double whose last bit stands for 1, and its bits


def element(kind: Scalar | Table) -> Type:
    scalar = stored_as(kind)
    if scalar.is_float:
        return FLOAT if scalar is Scalar.F32 else DOUBLE
    return I1 if scalar is Scalar.BOOL else Type(f"i{scalar.bits}")


def in_memory(kind: Type) -> Type:
    """The type in which a value is stored: a Bool takes a byte."""
    return kind.of("i8") if kind.element == "i1" else kind


def to_memory(fn: Function, value: LlvmValue) -> LlvmValue:
    return fn.cast("zext", value, in_memory(value.type))


def from_memory(fn: Function, value: LlvmValue, kind: Type) -> LlvmValue:
    return fn.compare("ne", value, 0) if kind.element == "i1" else value


def operate(fn: Function, name: str, kind: Scalar, *args: LlvmValue) -> LlvmValue:
    """Emit one of the IR's operations. `kind` is the type of the last operand."""
    if name == "select":
        return fn.select(*args)
    return (_on_floats if kind.is_float else _on_integers)(fn, name, kind, *args)


def _on_floats(fn: Function, name: str, _: Scalar, *args: LlvmValue) -> LlvmValue:
    a, b = args[0], args[-1]
    if name in _FLOAT_OPS:
        return fn.binary(_FLOAT_OPS[name], a, b)
    if name in _FLOAT_TESTS:
        return fn.compare(_FLOAT_TESTS[name], a, b)
    if name in _INTRINSICS:
        return fn.intrinsic(_INTRINSICS[name], *args)
    if name == "neg":
        return fn.let(a.type, f"fneg {a}")
    if name in vmath.NAMES:
        return vmath.emit(fn, name, *args)
    better = fn.select(fn.compare("olt" if name.startswith("min") else "ogt", b, a), b, a)
    return better if name in ("min", "max") else fn.select(fn.compare("uno", b, b), b, better)


def _on_integers(fn: Function, name: str, kind: Scalar, *args: LlvmValue) -> LlvmValue:
    a, b, sign = args[0], args[-1], "s" if kind.is_signed else "u"
    if name in ("lt", "le", "eq", "ne"):
        return fn.compare(sign + name if name[0] == "l" else name, a, b)
    if name.startswith(("min", "max")):
        return fn.intrinsic(sign + name[:3], a, b)
    if name == "not":
        return fn.binary("xor", a, -1)
    if name == "neg":
        return fn.binary("sub", constant(a.type, 0), a)
    if name == "abs":
        return fn.intrinsic("abs", a, constant(I1, 0)) if kind.is_signed else a
    if name in ("shl", "shr"):
        count = fn.intrinsic("umin", b, constant(b.type, kind.bits - 1))
        if name == "shr" and kind.is_signed:
            return fn.binary("ashr", a, count)
        shifted = fn.binary("shl" if name == "shl" else "lshr", a, count)
        return fn.select(fn.compare("ult", b, kind.bits), shifted, 0)
    if name in ("floordiv", "mod"):
        quotient = floor_divide(fn, kind, a, b)
        return (
            quotient if name == "floordiv" else fn.binary("sub", a, fn.binary("mul", quotient, b))
        )
    return fn.binary(name, a, b)


def floor_divide(fn: Function, kind: Scalar, a: LlvmValue, b: LlvmValue) -> LlvmValue:
    one, literal = constant(b.type, 1), not b.name.startswith("%")
    if literal and b.name not in (constant(b.type, 0).name, constant(b.type, -1).name):
        return _floored(fn, kind, a, b)  # LLVM multiplies instead
    zero = fn.compare("eq", b, 0)
    if kind.bits <= 32:
        return _by_doubles(fn, kind, a, fn.select(zero, one, b))
    negates = fn.compare("eq", b, -1) if kind.is_signed else zero
    safe = fn.select(fn.binary("or", zero, negates), one, b)
    result = fn.variable(a.type)
    fn.store(_by_doubles(fn, kind, a, safe), result)
    # No processor divides vectors of 64 bits, so that is kept for the numbers that need it.
    sizes = fn.binary("or", *(_on_integers(fn, "abs", kind, x) for x in (a, safe)))
    large = fn.compare("ugt", sizes, 2**50)
    with fn.when(fn.any(large) if a.type.lanes else large, rarely=True):
        fn.store(_floored(fn, kind, a, safe), result)
    return fn.select(negates, _on_integers(fn, "neg", kind, a), fn.load(a.type, result))


def _by_doubles(fn: Function, kind: Scalar, a: LlvmValue, b: LlvmValue) -> LlvmValue:
    """Floor division through doubles.

    It is exact up to 2**50, where a quotient cannot round to the next integer. Only AVX-512
    converts vectors of 64 bits, so they pass through the low bits of a large double instead.
    """
    real, wide = a.type.of("double"), a.type.of("i64")

    def converted(x: LlvmValue) -> LlvmValue:
        if kind.bits < 64:
            return fn.cast("sitofp" if kind.is_signed else "uitofp", x, real)
        return fn.binary("fsub", fn.cast("bitcast", fn.binary("add", x, _BIAS_BITS), real), _BIAS)

    quotient = fn.intrinsic("floor", fn.binary("fdiv", converted(a), converted(b)))
    bits = fn.cast("bitcast", fn.binary("fadd", quotient, _BIAS), wide)
    return fn.binary("sub", bits, _BIAS_BITS) if kind.bits == 64 else fn.cast("trunc", bits, a.type)


def _floored(fn: Function, kind: Scalar, a: LlvmValue, b: LlvmValue) -> LlvmValue:
    if not kind.is_signed:
        return fn.binary("udiv", a, b)
    quotient = fn.binary("sdiv", a, b)
    rest = fn.binary("sub", a, fn.binary("mul", quotient, b))
    opposed = fn.compare("slt", fn.binary("xor", rest, b), 0)
    inexact = fn.binary("and", opposed, fn.compare("ne", rest, 0))
    return fn.binary("add", quotient, fn.cast("sext", inexact, a.type))


def convert(fn: Function, value: LlvmValue, source: Scalar, target: Scalar) -> LlvmValue:
    if source is target:
        return value
    kind = element(target).times(value.type.lanes)
    if target is Scalar.BOOL:
        return fn.compare("une" if source.is_float else "ne", value, 0)
    if source.is_float and target.is_float:
        return fn.cast("fpext" if target is Scalar.F64 else "fptrunc", value, kind)
    if target.is_float:
        return fn.cast("sitofp" if source.is_signed else "uitofp", value, kind)
    if source.is_float:
        return _saturated(fn, value, source, target)
    widen = "sext" if source.is_signed else "zext"
    return fn.cast(widen if kind.bits > value.type.bits else "trunc", value, kind)


def _saturated(fn: Function, value: LlvmValue, source: Scalar, target: Scalar) -> LlvmValue:
    """A saturating cast from float to integer. LLVM's own is done one lane at a time on x86."""
    kind, limit = element(target).times(value.type.lanes), float(target.highest + 1)
    inside = fn.select(fn.compare("ogt", value, target.lowest), value, target.lowest)
    whole = fn.cast("fptosi" if target.is_signed else "fptoui", inside, kind)  # poison if too large
    whole = fn.select(fn.compare("ord", value, value), whole, 0)
    return fn.select(fn.compare("oge", value, limit), constant(kind, target.highest), whole)


def reduce_at(fn: Function, how: str, kind: Scalar, pointer: LlvmValue, value: LlvmValue) -> None:
    """Reduce a scalar or a vector into the elements at an address."""
    old = from_memory(fn, fn.load(in_memory(value.type), pointer), value.type)
    fn.store(to_memory(fn, operate(fn, how, kind, old, value)), pointer)
