"""Writes the library's own programs, with Python's operators. Nothing checks them for races."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias

from relalg.staging import ir
from relalg.staging.ir.types import Column, Register, Scalar, Table, Type, stored_as
from relalg.staging.ir.unit import ITEMS, TASKS
from relalg.staging.ir.writer import Writer
from relalg.staging.passes.dce import eliminate_dead_code

Operand: TypeAlias = "Expr | float"


def _binary(name: str, *, flipped: bool = False) -> Callable[[Expr, Operand], Expr]:
    def method(self: Expr, other: Operand) -> Expr:
        return self.code.op(name, other, self) if flipped else self.code.op(name, self, other)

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
        return self.code.op("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a program's value has no truth in Python")

    def to(self, kind: Type) -> Expr:
        """A conversion. To a table, it makes a position into a key."""
        if self.node.type is kind:
            return self
        return Expr(self.code, self.code.writer.emit(ir.Op(kind, "cast", args=(self.node,))))

    def pick(self, a: Operand, b: Operand) -> Expr:
        """`a` if this holds, and otherwise `b`."""
        kind = next((x.type for x in (a, b) if isinstance(x, Expr)), Scalar.I32)
        return self.code.op("select", self, *(self.code.value(x, kind) for x in (a, b)))


class Local:
    def __init__(self, code: Builder, variable: ir.Variable) -> None:
        self._code, self.variable = code, variable

    def get(self) -> Expr:
        return Expr(self._code, self._code.writer.read(self.variable))

    def set(self, value: Operand) -> None:
        self._code.writer.assign(self.variable, self._code.value(value, self.variable.type).node)


class Builder:
    """One program, which runs for each `item` from zero."""

    def __init__(self, table: Table = ITEMS) -> None:
        self.writer, self._row = Writer(), ir.Input(table)
        self.item = Expr(self, self._row)
        self.sums: dict[ir.Variable, ir.Reduction] = {}
        self._parameters: list[ir.Input] = []

    def program(self, name: str) -> ir.Program:
        contracts = self._row.type is not TASKS  # operations, views and invariants run as tasks
        parameters = tuple(self._parameters)
        return eliminate_dead_code(
            ir.Program(name, self._row, parameters, self.writer.body, contracts)
        )

    def parameter(self, kind: Type = Scalar.I32, name: str = "") -> Expr:
        self._parameters.append(ir.Input(kind))
        return Expr(self, self._parameters[-1])

    def parameters(self, count: int, kind: Type = Scalar.I32, name: str = "") -> list[Expr]:
        return [self.parameter(kind, name and f"{name}[{i}]") for i in range(count)]

    def named_parameters(self, *names: str) -> list[Expr]:
        return [self.parameter(name=name) for name in names]

    def value(self, value: Operand, kind: Type = Scalar.I32) -> Expr:
        return value if isinstance(value, Expr) else Expr(self, self.writer.const(value, kind))

    def op(self, name: str, *operands: Operand) -> Expr:
        kind = next(x.type for x in reversed(operands) if isinstance(x, Expr))
        return Expr(self, self.writer.op(name, *(self.value(x, kind).node for x in operands)))

    def var(self, initial: Operand, kind: Type = Scalar.I32) -> Local:
        return Local(self, self.writer.variable(self.value(initial, kind).node))

    def emit(self, node: ir.Value) -> Expr:
        return Expr(self, self.writer.emit(node))

    def load(self, column: Column, at: Operand, slot: int = 0) -> Expr:
        kind = stored_as(column.slots[slot])
        return self.emit(ir.LoadField(kind, column, slot, args=(self.value(at).node,)))

    def loads(self, column: Column, at: Operand) -> list[Expr]:
        return [self.load(column, at, slot) for slot in range(len(column.slots))]

    def store(self, column: Column, at: Operand, *values: Operand, first: int = 0) -> None:
        for slot, value in enumerate(values, first):
            args = self.value(at).node, self.value(value, column.slots[slot]).node
            self.writer.emit(ir.StoreField(column, slot, args=args))

    def reduce(
        self, column: Column, slot: int, reduction: ir.Reduction, row: Expr, value: Expr
    ) -> None:
        self.writer.emit(ir.StoreField(column, slot, reduction, args=(row.node, value.node)))

    def prefetch(self, column: Column, at: Expr, slot: int = 0) -> None:
        self.writer.emit(ir.Prefetch(column, slot, args=(at.node,)))

    def claim(self, column: Column, at: Expr) -> Expr:
        variable = ir.Variable(Scalar.I32)
        self.writer.emit(ir.Claim(column, 0, variable, args=(at.node,)))
        return Local(self, variable).get()

    def total(self, register: Register, slot: int, reduction: ir.Reduction, value: Operand) -> None:
        node = self.value(value, register.slots[slot]).node
        self.writer.emit(ir.StoreGlobal(register, slot, reduction, args=(node,)))

    def when(self, test: Expr) -> AbstractContextManager[None]:
        return self.writer.when(test.node)

    def scope(self) -> AbstractContextManager[ir.Label]:
        return self.writer.scope()

    def loop(self) -> AbstractContextManager[ir.Label]:
        return self.writer.loop()

    def leave(self, label: ir.Label) -> None:
        self.writer.emit(ir.Leave(label))

    def leave_if(self, test: Expr, label: ir.Label) -> None:
        self.writer.leave_if(test.node, label)

    @contextlib.contextmanager
    def range(self, first: Operand, stop: Operand) -> Iterator[Expr]:
        with self.writer.count(self.value(first).node, self.value(stop).node) as (number, _):
            yield Expr(self, number)

    @contextlib.contextmanager
    def spread(self, *ranges: Operand) -> Iterator[Expr]:
        """An `ir.Spread`, which may reduce into any of `sums`."""
        number, ends = ir.Input(Scalar.I32), tuple(self.value(x).node for x in ranges)
        with self.writer.block() as nodes:
            yield Expr(self, number)
        assigned = {node.variable for node in ir.walk(tuple(nodes)) if isinstance(node, ir.Assign)}
        sums = tuple(item for item in self.sums.items() if item[0] in assigned)
        self.writer.emit(ir.Spread(number, sums, args=ends, blocks=(tuple(nodes),)))

    def every(self, tests: Sequence[Expr]) -> Expr:
        result = tests[0] if tests else self.value(True, Scalar.BOOL)
        for test in tests[1:]:
            result &= test
        return result
