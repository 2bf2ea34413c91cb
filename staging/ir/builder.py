"""Builds the IR of the library's own programs and shaders. Nothing checks them for races."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from relalg.staging import ir
from relalg.staging.ir.liveness import without_dead_code
from relalg.staging.ir.operations import COMPARISONS
from relalg.staging.ir.types import Column, Register, Scalar, Type, stored_as
from relalg.staging.ir.unit import ITEMS

Operand: TypeAlias = "Expr | float"
_N = TypeVar("_N", bound=ir.Node)


def _binary(name: str, *, flipped: bool = False) -> Callable[[Expr, Operand], Expr]:
    def method(self: Expr, other: Operand) -> Expr:
        return self.code.apply(name, other, self) if flipped else self.code.apply(name, self, other)

    return method


class Expr:
    """A scalar of a program. A plain number takes the type of the value that it meets."""

    __slots__ = ("code", "node")

    def __init__(self, code: Builder, node: ir.Value) -> None:
        self.code, self.node = code, node

    @property
    def type(self) -> Scalar:
        return stored_as(self.node.type)

    __add__, __sub__, __mul__ = _binary("add"), _binary("sub"), _binary("mul")
    __radd__, __rsub__ = _binary("add"), _binary("sub", flipped=True)
    __rmul__ = _binary("mul")
    __truediv__, __mod__ = _binary("div"), _binary("mod")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __rlshift__ = _binary("shl", flipped=True)
    __lt__, __le__ = _binary("lt"), _binary("le")
    __gt__, __ge__ = _binary("lt", flipped=True), _binary("le", flipped=True)
    eq, ne, min, max = _binary("eq"), _binary("ne"), _binary("min"), _binary("max")

    def __invert__(self) -> Expr:
        return self.code.apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a program's value has no truth in Python")

    def to(self, kind: Type) -> Expr:
        """A conversion. To a table, it makes a position into a key."""
        if self.node.type is kind:
            return self
        return Expr(self.code, self.code.emit(ir.Op(kind, "cast", args=(self.node,))))

    def pick(self, a: Operand, b: Operand) -> Expr:
        """`a` if this holds, and otherwise `b`."""
        kind = next((x.type for x in (a, b) if isinstance(x, Expr)), Scalar.I32)
        return self.code.apply("select", self, *(self.code.value(x, kind) for x in (a, b)))


class Local:
    def __init__(self, code: Builder, variable: ir.Variable) -> None:
        self._code, self.variable = code, variable

    def get(self) -> Expr:
        return Expr(self._code, self._code.read(self.variable))

    def set(self, value: Operand) -> None:
        self._code.assign(self.variable, self._code.value(value, self.variable.type).node)


class Builder:
    """Builds one program, which runs for each `item` from zero.

    Equal operations are shared (CSE).
    """

    def __init__(self, kind: Literal["items", "task"] = "items") -> None:
        self.sums: dict[ir.Variable, ir.Reduction] = {}
        self.argmins: dict[ir.Variable, ir.Variable] = {}
        self._kind, self._row = kind, ir.Input(ITEMS)
        self._parameters: list[ir.Input] = []
        self._blocks: list[list[ir.Node]] = [[]]
        self._known: list[dict[Hashable, ir.Value]] = [{}]
        self._constants: dict[Hashable, ir.Const] = {}

    def program(self, name: str) -> ir.Program:
        contracts = self._kind != "task"  # operations, views and invariants run as tasks
        parameters, body = tuple(self._parameters), without_dead_code(self.body)
        return ir.Program(name, self._row, parameters, body, self._kind, contracts)

    @property
    def body(self) -> ir.Block:
        return tuple(self._blocks[0])

    # Nodes. A lowering, which has nodes in hand already, needs only these and the control flow.

    def emit(self, node: _N) -> _N:
        self._blocks[-1].append(node)
        return node

    def spot(self) -> Callable[[ir.Node], None]:
        """A function that adds a node here, at any later time while this block is open."""
        block, at = self._blocks[-1], len(self._blocks[-1])
        return lambda node: block.insert(at, node)

    def const(self, number: Any, kind: Type = Scalar.I32) -> ir.Const:
        scalar = stored_as(kind)
        value = scalar.dtype.type(number)
        return self._constants.setdefault((scalar, value.tobytes()), ir.Const(scalar, value))

    def op(self, name: str, *operands: ir.Value | int, to: Scalar | None = None) -> ir.Value:
        """A plain number takes the type of the last value among the operands."""
        kind = next(x.type for x in reversed(operands) if isinstance(x, ir.Value))
        args = tuple(x if isinstance(x, ir.Value) else self.const(x, kind) for x in operands)
        result = to or (Scalar.BOOL if name in COMPARISONS else stored_as(kind))
        key = name, args, result
        for known in self._known:
            if key in known:
                return known[key]
        self._known[-1][key] = self.emit(ir.Op(result, name, args=args))
        return self._known[-1][key]

    def cast(self, value: ir.Value, kind: Scalar) -> ir.Value:
        return value if value.type is kind else self.op("cast", value, to=kind)

    def variable(self, value: ir.Value) -> ir.Variable:
        variable = ir.Variable(stored_as(value.type))
        self.assign(variable, value)
        return variable

    def assign(self, variable: ir.Variable, value: ir.Value) -> None:
        self.emit(ir.Assign(variable, args=(value,)))

    def read(self, variable: ir.Variable) -> ir.Value:
        return self.emit(ir.Read(variable.type, variable))

    def element(self, array: ir.LocalArray, index: ir.Value) -> ir.Value:
        return self.emit(ir.LoadElement(array.type, array, args=(index,)))

    def set_element(self, array: ir.LocalArray, index: ir.Value, value: ir.Value) -> None:
        self.emit(ir.StoreElement(array, args=(index, value)))

    # Control flow

    @contextlib.contextmanager
    def block(self) -> Iterator[list[ir.Node]]:
        self._blocks.append([])
        self._known.append({})
        yield self._blocks[-1]
        self._blocks.pop()
        self._known.pop()

    @contextlib.contextmanager
    def when(self, test: Expr | ir.Value) -> Iterator[None]:
        with self.block() as nodes:
            yield
        node = test.node if isinstance(test, Expr) else test
        self.emit(ir.If(args=(node,), blocks=(tuple(nodes), ())))

    @contextlib.contextmanager
    def scope(self) -> Iterator[ir.Label]:
        label = ir.Label()
        with self.block() as nodes:
            yield label
        self.emit(ir.Scope(label, blocks=(tuple(nodes),)))

    def leave(self, label: ir.Label) -> None:
        self.emit(ir.Leave(label))

    def leave_if(self, test: Expr | ir.Value, label: ir.Label) -> None:
        with self.when(test):
            self.leave(label)

    @contextlib.contextmanager
    def loop(self) -> Iterator[ir.Label]:
        """Repeats its block until that leaves by the label."""
        with self.scope() as label:
            with self.block() as nodes:
                yield label
            self.emit(ir.Loop(blocks=(tuple(nodes),)))

    @contextlib.contextmanager
    def count(self, first: ir.Value, stop: ir.Value) -> Iterator[tuple[ir.Value, ir.Label]]:
        """A loop that gives each number in turn, and the label by which to leave it."""
        counter = self.variable(first)
        with self.loop() as label:
            number = self.read(counter)
            self.leave_if(self.op("le", stop, number), label)
            self.assign(counter, self.op("add", number, 1))
            yield number, label

    @contextlib.contextmanager
    def counted(self, first: ir.Value, stop: ir.Value, step: int = 1) -> Iterator[ir.Value]:
        """An `ir.For`, which gives its number."""
        number = ir.Input(stored_as(first.type))
        with self.block() as nodes:
            yield number
        self.emit(ir.For(number, step, args=(first, stop), blocks=(tuple(nodes),)))

    # Expressions, which have Python's operators

    @property
    def item(self) -> Expr:
        return Expr(self, self._row)

    def parameter(self, kind: Type = Scalar.I32, name: str = "") -> Expr:
        self._parameters.append(ir.Input(kind, name))
        return Expr(self, self._parameters[-1])

    def parameters(self, count: int, kind: Type = Scalar.I32, name: str = "") -> list[Expr]:
        return [self.parameter(kind, name and f"{name}[{i}]") for i in range(count)]

    def named_parameters(self, *names: str) -> list[Expr]:
        return [self.parameter(name=name) for name in names]

    def value(self, value: Operand, kind: Type = Scalar.I32) -> Expr:
        return value if isinstance(value, Expr) else Expr(self, self.const(value, kind))

    def apply(self, name: str, *operands: Operand) -> Expr:
        kind = next(x.type for x in reversed(operands) if isinstance(x, Expr))
        return Expr(self, self.op(name, *(self.value(x, kind).node for x in operands)))

    def var(self, initial: Operand, kind: Type = Scalar.I32) -> Local:
        return Local(self, self.variable(self.value(initial, kind).node))

    def compute(self, node: ir.Value) -> Expr:
        return Expr(self, self.emit(node))

    def load(self, column: Column, at: Operand, slot: int = 0) -> Expr:
        kind = stored_as(column.slots[slot])
        return self.compute(ir.LoadField(kind, column, slot, args=(self.value(at).node,)))

    def loads(self, column: Column, at: Operand) -> list[Expr]:
        return [self.load(column, at, slot) for slot in range(len(column.slots))]

    def store(self, column: Column, at: Operand, *values: Operand, first: int = 0) -> None:
        for slot, value in enumerate(values, first):
            args = self.value(at).node, self.value(value, column.slots[slot]).node
            self.emit(ir.StoreField(column, slot, args=args))

    def reduce(
        self, column: Column, slot: int, reduction: ir.Reduction, row: Expr, value: Expr
    ) -> None:
        self.emit(ir.StoreField(column, slot, reduction, args=(row.node, value.node)))

    def prefetch(self, column: Column, at: Expr, slot: int = 0) -> None:
        self.emit(ir.Prefetch(column, slot, args=(at.node,)))

    def claim(self, column: Column, at: Expr) -> Expr:
        variable = ir.Variable(Scalar.I32)
        self.emit(ir.Claim(column, 0, variable, args=(at.node,)))
        return Local(self, variable).get()

    def load_global(self, register: Register, slot: int = 0) -> Expr:
        return self.compute(ir.LoadGlobal(register.slots[slot], register, int(slot)))

    def store_global(self, register: Register, slot: int, value: Operand) -> None:
        node = self.value(value, register.slots[slot]).node
        self.emit(ir.StoreGlobal(register, int(slot), args=(node,)))

    def total(self, register: Register, slot: int, reduction: ir.Reduction, value: Operand) -> None:
        node = self.value(value, register.slots[slot]).node
        self.emit(ir.StoreGlobal(register, slot, reduction, args=(node,)))

    @contextlib.contextmanager
    def range(self, first: Operand, stop: Operand) -> Iterator[Expr]:
        with self.count(self.value(first).node, self.value(stop).node) as (number, _):
            yield Expr(self, number)

    @contextlib.contextmanager
    def spread(self, *ranges: Operand) -> Iterator[Expr]:
        """An `ir.Spread`, which may reduce into any of `sums` and `argmins`."""
        number, ends = ir.Input(Scalar.I32), tuple(self.value(x).node for x in ranges)
        with self.block() as nodes:
            yield Expr(self, number)
        assigned = {node.variable for node in ir.walk(tuple(nodes)) if isinstance(node, ir.Assign)}
        sums = tuple(item for item in self.sums.items() if item[0] in assigned)
        argmins = tuple(item for item in self.argmins.items() if item[0] in assigned)
        self.emit(ir.Spread(number, sums, argmins, args=ends, blocks=(tuple(nodes),)))

    def every(self, tests: Sequence[Expr]) -> Expr:
        result = tests[0] if tests else self.value(True, Scalar.BOOL)
        for test in tests[1:]:
            result &= test
        return result
