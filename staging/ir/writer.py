"""Builds IR directly, for code that comes from no user's function. Each operation is made once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from relalg.staging import ir
from relalg.staging.ir.operations import COMPARISONS
from relalg.staging.ir.types import Scalar, Type, stored_as

_N = TypeVar("_N", bound=ir.Node)


class Writer:
    def __init__(self) -> None:
        self._blocks: list[list[ir.Node]] = [[]]
        self._known: list[dict[Hashable, ir.Value]] = [{}]
        self._constants: dict[Hashable, ir.Const] = {}

    @property
    def body(self) -> ir.Block:
        return tuple(self._blocks[0])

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

    @contextlib.contextmanager
    def block(self) -> Iterator[list[ir.Node]]:
        self._blocks.append([])
        self._known.append({})
        yield self._blocks[-1]
        self._blocks.pop()
        self._known.pop()

    @contextlib.contextmanager
    def when(self, test: ir.Value) -> Iterator[None]:
        with self.block() as nodes:
            yield
        self.emit(ir.If(args=(test,), blocks=(tuple(nodes), ())))

    @contextlib.contextmanager
    def scope(self) -> Iterator[ir.Label]:
        label = ir.Label()
        with self.block() as nodes:
            yield label
        self.emit(ir.Scope(label, blocks=(tuple(nodes),)))

    def leave_if(self, test: ir.Value, label: ir.Label) -> None:
        with self.when(test):
            self.emit(ir.Leave(label))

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
