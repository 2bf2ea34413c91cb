"""A small writer of LLVM IR text, which is ten times quicker than `llvmlite.ir`."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, TypeAlias

_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "float": 32, "double": 64, "ptr": 64}
_LONGEST_BLOCK = 2048  # instructions


class Type(NamedTuple):
    """An LLVM scalar type, or a vector of `lanes` of them."""

    element: str
    lanes: int = 0

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def bits(self) -> int:
        return _BITS.get(self.element) or int(self.element[1:])

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def suffix(self) -> str:
        """How the names of overloaded intrinsics spell this type."""
        element = f"f{self.bits}" if self.is_float else self.element.replace("ptr", "p0")
        return f"v{self.lanes}{element}" if self.lanes else element

    def of(self, element: str) -> Type:
        """The type with the same lanes and another element."""
        return Type(element, self.lanes)

    def times(self, lanes: int) -> Type:
        return Type(self.element, lanes)


VOID, PTR, FLOAT, DOUBLE = Type("void"), Type("ptr"), Type("float"), Type("double")
I1, I8, I16, I32, I64 = Type("i1"), Type("i8"), Type("i16"), Type("i32"), Type("i64")


class LlvmValue(NamedTuple):
    """A register or a constant. It prints with its type, as operands do."""

    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def _literal(kind: Type, number: float) -> str:
    if kind.is_float:
        if kind.element == "float":
            number = struct.unpack("f", struct.pack("f", number))[0]
        return "0x" + struct.pack(">d", number).hex().upper()
    half = 1 << (kind.bits - 1)
    return str((int(number) + half) % (2 * half) - half)


def constant(kind: Type, number: float) -> LlvmValue:
    """`number` in every lane. Integers wrap to the type's width."""
    text = _literal(kind, number)
    return LlvmValue(kind, f"splat ({kind.element} {text})" if kind.lanes else text)


def constants(element: Type, numbers: Sequence[float]) -> LlvmValue:
    """A vector with one of `numbers` in each lane."""
    parts = ", ".join(f"{element} {_literal(element, number)}" for number in numbers)
    return LlvmValue(element.times(len(numbers)), f"<{parts}>")


class LlvmModule:
    """Functions, with the declarations and constant tables that they need."""

    def __init__(self) -> None:
        self.functions: list[Function] = []
        self.declarations: dict[str, str] = {}
        self._tables: dict[str, str] = {}

    def function(self, name: str, result: Type, parameters: Sequence[Type]) -> Function:
        self.functions.append(Function(self, name, result, parameters))
        return self.functions[-1]

    def table(self, element: Type, numbers: Sequence[float]) -> LlvmValue:
        """The address of a constant array."""
        parts = ", ".join(str(constant(element, number)) for number in numbers)
        text = f"[{len(numbers)} x {element}] [{parts}]"
        name = self._tables.setdefault(text, f"@table{len(self.declarations)}")
        self.declarations[name] = f"{name} = private constant {text}"
        return LlvmValue(PTR, name)

    def __str__(self) -> str:
        return "\n".join([*self.declarations.values(), *map(str, self.functions)]) + "\n"


Spot: TypeAlias = list["str | Spot"]
"""A place in a function, at which code can be added later."""


def _flattened(spot: Spot) -> Iterator[str]:
    for line in spot:
        if isinstance(line, str):
            yield line
        else:
            yield from _flattened(line)


def _short_blocks(lines: list[str]) -> list[str]:
    """Cut the longest basic blocks, on which LLVM's time grows with the square or the cube.

    It would join blocks again across a `br`. A `callbr` of no code keeps them apart for nothing.
    """
    if len(lines) <= _LONGEST_BLOCK or any(" = phi " in line for line in lines):
        return lines
    labels = [i for i, line in enumerate(lines) if line[-1] == ":"]  # the entry must stay whole
    cuts = [0]
    for start, stop in itertools.pairwise([*labels, len(lines)]):
        if (length := stop - start) > _LONGEST_BLOCK:
            pieces = 2 * length // _LONGEST_BLOCK
            cuts += (start + k * length // pieces for k in range(1, pieces))
    result: list[str] = []
    for start, stop in itertools.pairwise(cuts):
        result += lines[start:stop]
        result += f'  callbr void asm "", ""() to label %cut{stop} []', f"cut{stop}:"
    return result + lines[cuts[-1] :]


class Function:
    """One function, written instruction by instruction.

    Mutable state lives in `variable`s, which LLVM turns into registers. Wherever an operand may be
    a Python number, it becomes a constant of the other operand's type.
    """

    def __init__(
        self, module: LlvmModule, name: str, result: Type, parameters: Sequence[Type]
    ) -> None:
        self.module, self.name, self.result = module, name, result
        self.parameters = [LlvmValue(kind, f"%p{i}") for i, kind in enumerate(parameters)]
        self._entry: Spot = []
        self._body: Spot = []
        self._lines = self._body
        self._count = 0
        self.is_internal = False
        self.frame_bound = 0  # bytes, were every value spilled to a place of its own

    def __str__(self) -> str:
        parameters = ", ".join(map(str, self.parameters))
        # Without a width here, x86 splits 512-bit vectors in two. Large frames probe the stack.
        attributes = 'nounwind "min-legal-vector-width"="512" "probe-stack"="inline-asm"'
        linkage = "internal " if self.is_internal else ""
        head = f"define {linkage}{self.result} @{self.name}({parameters}) {attributes} {{"
        return "\n".join([head, *_short_blocks([*_flattened([self._entry, self._body])]), "}"])

    def do(self, instruction: str) -> None:
        self._lines.append("  " + instruction)

    def let(self, kind: Type, instruction: str) -> LlvmValue:
        self._count += 1
        self.frame_bound += _spilled(kind)
        self._lines.append(f"  %v{self._count} = {instruction}")
        return LlvmValue(kind, f"%v{self._count}")

    def spot(self) -> Spot:
        spot: Spot = []
        self._lines.append(spot)
        return spot

    def spots_among_products(self, count: int, phase: float) -> list[Spot]:
        """Spots in order, evenly spaced among the present block's recent products of floats.

        `phase`, from 0 to 1, moves them all by that much of a space.
        """
        lines, places = self._lines, []
        for i in reversed(range(max(len(lines) - _LONGEST_BLOCK, 0), len(lines))):
            if isinstance(line := lines[i], str) and line[-1] == ":":
                break
            if isinstance(line, str) and (" fmul " in line or "@llvm.fmuladd" in line):
                places.append(i)
        places = places or [len(lines)]
        spots: list[Spot] = [[] for _ in range(count)]
        for k, spot in enumerate(spots):  # from the last, so that the others' places hold
            lines.insert(places[int((k + phase) * len(places) / count)], spot)
        return spots[::-1]

    def at_entry(self) -> AbstractContextManager[None]:
        """Write straight-line code at the function's start, where every block can use it."""
        return self.inserting(self._entry)

    @contextmanager
    def inserting(self, spot: Spot) -> Iterator[None]:
        outer, self._lines = self._lines, spot
        yield
        self._lines = outer

    # Arithmetic

    def binary(self, op: str, a: LlvmValue, b: LlvmValue | float) -> LlvmValue:
        """`op` is an instruction with any flags: "add", "add nsw"."""
        return self.let(a.type, f"{op} {a}, {_operand(a.type, b).name}")

    def compare(self, predicate: str, a: LlvmValue, b: LlvmValue | float) -> LlvmValue:
        op = "fcmp" if a.type.is_float else "icmp"
        return self.let(a.type.of("i1"), f"{op} {predicate} {a}, {_operand(a.type, b).name}")

    def select(self, test: LlvmValue, a: LlvmValue, b: LlvmValue | float) -> LlvmValue:
        return self.let(a.type, f"select {test}, {a}, {_operand(a.type, b)}")

    def cast(self, op: str, a: LlvmValue, kind: Type) -> LlvmValue:
        return a if a.type == kind else self.let(kind, f"{op} {a} to {kind}")

    def call(self, name: str, result: Type, *arguments: LlvmValue) -> LlvmValue:
        """Call an intrinsic or a function of the C library, declaring it."""
        kinds = ", ".join(str(argument.type) for argument in arguments)
        self.module.declarations[name] = f"declare {result} @{name}({kinds})"
        text = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if result != VOID:
            return self.let(result, text)
        self.do(text)
        return LlvmValue(VOID, "")

    def intrinsic(self, name: str, *arguments: LlvmValue) -> LlvmValue:
        """Call `llvm.<name>`, overloaded on its first argument's type and returning that."""
        kind = arguments[0].type
        return self.call(f"llvm.{name}.{kind.suffix}", kind, *arguments)

    # Vectors

    def shuffle(self, a: LlvmValue, b: LlvmValue, picks: Sequence[int]) -> LlvmValue:
        return self.let(a.type.times(len(picks)), f"shufflevector {a}, {b}, {_picks(*picks)}")

    def extract(self, vector: LlvmValue, lane: LlvmValue | int) -> LlvmValue:
        return self.let(vector.type.times(0), f"extractelement {vector}, {_operand(I32, lane)}")

    def insert(self, vector: LlvmValue, element: LlvmValue, lane: LlvmValue | int) -> LlvmValue:
        return self.let(vector.type, f"insertelement {vector}, {element}, {_operand(I32, lane)}")

    def splat(self, scalar: LlvmValue, lanes: int) -> LlvmValue:
        first = self.insert(LlvmValue(scalar.type.times(lanes), "poison"), scalar, 0)
        return self.shuffle(first, first, [0] * lanes)

    def any(self, mask: LlvmValue) -> LlvmValue:
        return self.call(f"llvm.vector.reduce.or.{mask.type.suffix}", I1, mask)

    # Memory

    def variable(self, kind: Type, count: int = 1) -> LlvmValue:
        # The bound allows for most values sharing their places, which an array's elements do not.
        self.frame_bound += count * _spilled(kind) * (4 if count > 1 else 1)
        with self.at_entry():
            return self.let(PTR, f"alloca {kind}, i32 {count}, align 64")

    def offset(self, pointer: LlvmValue, distance: LlvmValue | int, unit: int = 1) -> LlvmValue:
        """The address `distance * unit` bytes on."""
        step = "i8" if unit == 1 else f"[{unit} x i8]"
        if isinstance(distance, int) and not distance:
            return pointer
        distance = _operand(I64, distance)
        kind = PTR.times(pointer.type.lanes or distance.type.lanes)
        return self.let(kind, f"getelementptr {step}, {pointer}, {distance}")

    def load(self, kind: Type, pointer: LlvmValue, *, volatile: bool = False) -> LlvmValue:
        load = "load volatile" if volatile else "load"
        return self.let(kind, f"{load} {kind}, {pointer}, align {max(kind.bits // 8, 1)}")

    def store(self, value: LlvmValue, pointer: LlvmValue) -> None:
        self.do(f"store {value}, {pointer}, align {max(value.type.bits // 8, 1)}")

    def prefetch(self, pointer: LlvmValue, locality: int = 3) -> None:
        """Into every cache, or with a `locality` of 2 into all but the first."""
        options = (constant(I32, number) for number in (0, locality, 1))  # to read, as data
        self.call("llvm.prefetch.p0", VOID, pointer, *options)

    # Control flow

    def label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    def begin(self, label: str) -> None:
        """Start a block. The one before it must have ended."""
        self._lines.append(f"{label}:")

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def fall_into(self, label: str) -> None:
        self.jump(label)
        self.begin(label)

    def branch(self, test: LlvmValue, then: str, otherwise: str) -> None:
        self.do(f"br {test}, label %{then}, label %{otherwise}")

    def jump_unless(self, test: LlvmValue, label: str) -> None:
        """Go on in a new block where `test` holds, and otherwise jump."""
        onward = self.label()
        self.do(f"br {test}, label %{onward}, label %{label}")
        self.begin(onward)

    @contextmanager
    def when(self, test: LlvmValue, *, rarely: bool = False) -> Iterator[None]:
        inside, after = self.label(), self.label()
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rarely else ""
        self.do(f"br {test}, label %{inside}, label %{after}{weights}")
        self.begin(inside)
        yield
        self.fall_into(after)

    @contextmanager
    def count(self, start: LlvmValue, stop: LlvmValue, step: int = 1) -> Iterator[LlvmValue]:
        """A loop over `range(start, stop, step)`."""
        counter, head, after = self.variable(start.type), self.label(), self.label()
        self.store(start, counter)
        self.fall_into(head)
        index = self.load(start.type, counter)
        self.jump_unless(self.compare("slt", index, stop), after)
        yield index
        self.store(self.binary("add", index, step), counter)
        self.jump(head)
        self.begin(after)


def _spilled(kind: Type) -> int:
    """The bytes that a value may take on the stack, where a mask has up to 32 bits a lane."""
    return max(kind.lanes * (8 if _BITS.get(kind.element) == 64 else 4), 16)


@functools.lru_cache(maxsize=1024)
def _picks(*lanes: int) -> str:
    return str(constants(I32, lanes))


def _operand(kind: Type, value: LlvmValue | float) -> LlvmValue:
    return value if isinstance(value, LlvmValue) else constant(kind, value)
