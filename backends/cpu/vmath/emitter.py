"""The operations of `elementary` on LLVM vectors, and a few that only the CPU has."""

from __future__ import annotations

from dataclasses import dataclass

from relalg.backends.cpu.llvm import I32, Function, LlvmValue, Type, constant
from relalg.backends.elementary.values import Bits, FloatValue, Mask, Operation

_INTRINSICS = {
    "fabs": "fabs",
    "sqrt": "sqrt",
    "copysign": "copysign",
    "mul_add": "fmuladd",
    "horner_step": "fmuladd",
}
_PREDICATES = {"less": "olt", "greater": "ogt", "equal": "oeq"}


@dataclass(frozen=True)
class VectorEmitter:
    fn: Function
    reals: Type

    @property
    def width(self) -> int:
        return self.reals.bits

    @property
    def integers(self) -> Type:
        return self.reals.of(f"i{self.width}")

    def real(self, number: float) -> LlvmValue:
        return constant(self.reals, number)

    def integer(self, number: int) -> LlvmValue:
        return constant(self.integers, number)

    def shift(self, value: LlvmValue, count: int) -> LlvmValue:
        return self.fn.binary("shl" if count > 0 else "lshr", value, abs(count))

    def apply(self, operation: Operation, *operands: LlvmValue) -> LlvmValue:
        fn, first = self.fn, operands[0]
        if operation in _INTRINSICS:
            return fn.intrinsic(_INTRINSICS[operation], *operands)
        if operation in _PREDICATES:
            return fn.compare(_PREDICATES[operation], *operands)
        match operation:
            case "not":
                return fn.binary("xor", first, 1)
            case "differ":
                return fn.binary("xor", *operands)
            case "nonzero":
                return fn.compare("ne", first, 0)
            case "as_real":
                return fn.cast("bitcast", first, self.reals)
            case "as_bits":
                return fn.cast("bitcast", first, self.integers)
            case "fneg":
                return fn.let(self.reals, f"fneg {first}")
            case "is_nan":
                return fn.compare("uno", first, first)
            case "sign_is_set":
                return fn.compare("slt", self.apply("as_bits", first), 0)
            case "select":
                return fn.select(*operands)
            case _:
                return fn.binary(operation, *operands)


def as_real(fn: Function, value: LlvmValue) -> FloatValue:
    return FloatValue(VectorEmitter(fn, value.type), value)


def widen(x: FloatValue) -> FloatValue:
    fn = _function_of(x)
    return as_real(fn, fn.cast("fpext", x.value, x.value.type.of("double")))


def narrow(x: FloatValue) -> FloatValue:
    fn = _function_of(x)
    return as_real(fn, fn.cast("fptrunc", x.value, x.value.type.of("float")))


def low_half(bits: Bits) -> Bits:
    fn, kind = _function_of(bits), bits.value.type
    return Bits(VectorEmitter(fn, kind.of("float")), fn.cast("trunc", bits.value, kind.of("i32")))


def defer_to_libm(name: str, mask: Mask, result: FloatValue, *arguments: FloatValue) -> FloatValue:
    """`result`, with the lanes of `mask` computed by the C library, off the common path."""
    fn, kind = _function_of(result), result.value.type
    symbol = name + "f" if result.is_single else name
    slot = fn.variable(kind)
    fn.store(result.value, slot)
    with (
        fn.when(fn.any(mask.value), rarely=True),
        fn.count(constant(I32, 0), constant(I32, kind.lanes)) as lane,
        fn.when(fn.extract(mask.value, lane)),
    ):
        scalars = [fn.extract(argument.value, lane) for argument in arguments]
        answer = fn.call(symbol, kind.times(0), *scalars)
        fn.store(fn.insert(fn.load(kind, slot), answer, lane), slot)
    return as_real(fn, fn.load(kind, slot))


def _function_of(number: FloatValue | Bits) -> Function:
    assert isinstance(number.emitter, VectorEmitter)
    return number.emitter.fn
