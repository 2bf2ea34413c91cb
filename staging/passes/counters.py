"""Takes out of real loops the 64-bit arithmetic that Python would have done while staging.

Unrolled, a range's number is a Python int, and what follows from it is a constant. Rolled, those
are 64-bit values, which are slow on most GPUs and missing on some. So floats that depend only on
the numbers of loops become tables, and integers that fit are computed in 32 bits.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relalg.staging import ir
from relalg.staging.analysis.indices import Indices
from relalg.staging.ir import operations
from relalg.staging.ir.array_values import flat_index
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.types import Scalar, Type, stored_as
from relalg.staging.passes.fold import fold
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild

_MOST_ENTRIES = 4096  # in a table that is larger than those it is made from
_ON_ARRAYS = ("add", "sub", "mul", "div", "neg")
_NARROWED = {"add", "sub", "mul", "neg", "min", "max", "minimum", "maximum", "select"}
_NARROWED |= {"floordiv", "mod", "and", *operations.COMPARISONS}


class _Tables:
    """The values that depend only on the numbers of loops."""

    def __init__(self, body: ir.Block) -> None:
        self.ranges: dict[ir.Value, range] = {}  # of each number
        self.axes: dict[ir.Node, tuple[ir.Value, ...]] = {}
        self.from_doubles: set[ir.Node] = set()
        self._entries: dict[ir.Value, NDArray[Any]] = {}
        for node in ir.walk(body):
            if isinstance(node, ir.For) and node.numbers and not node.numbers[_MOST_ENTRIES:]:
                self.ranges[node.number], self.axes[node.number] = node.numbers, (node.number,)
            elif isinstance(node, ir.Op | ir.Lookup) and isinstance(node.type, Scalar):
                self._see(node)

    def _see(self, node: ir.Op | ir.Lookup) -> None:
        args = [x for x in node.args if not isinstance(x, ir.Const)]
        if not args or not all(x in self.axes for x in args):
            return
        axes = tuple({axis: None for x in args for axis in self.axes[x]})
        if math.prod(self.shape(axes)) <= _MOST_ENTRIES:
            self.axes[node] = axes
            if node.type is Scalar.F64 or not self.from_doubles.isdisjoint(args):
                self.from_doubles.add(node)

    def shape(self, axes: Sequence[ir.Value]) -> tuple[int, ...]:
        return tuple(len(self.ranges[axis]) for axis in axes)

    def entries(self, node: ir.Value) -> NDArray[Any]:
        """A value at each number of its axes."""
        pending, needed = [node], set[ir.Value]()
        while pending:
            if (value := pending.pop()) not in needed and value not in self._entries:
                needed.add(value)
                pending += (x for x in value.args if x in self.axes)
        for value in (x for x in self.axes if isinstance(x, ir.Value) and x in needed):
            self._entries[value] = self._computed(value)
        return self._entries[node]

    def _computed(self, node: ir.Value) -> NDArray[Any]:
        if node in self.ranges:
            return np.array(self.ranges[node], stored_as(node.type).dtype)
        return _applied(node, [self._along(x, self.axes[node]) for x in node.args])

    def _along(self, value: ir.Value, axes: tuple[ir.Value, ...]) -> NDArray[Any]:
        own = self.axes.get(value, ())
        entries = np.asarray(value.value) if isinstance(value, ir.Const) else self._entries[value]
        entries = entries.transpose([own.index(axis) for axis in axes if axis in own])
        spread = entries.reshape([len(self.ranges[x]) if x in own else 1 for x in axes])
        return np.broadcast_to(spread, self.shape(axes))


def _applied(node: ir.Value, args: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """A node's value for arrays of operands. Where it would not be reached, anything will do."""
    kind = stored_as(node.type)
    if isinstance(node, ir.Lookup):
        return np.array(node.numbers, kind.dtype).take(args[0], mode="clip")
    assert isinstance(node, ir.Op)
    with np.errstate(all="ignore"):
        if node.name == "cast" and (kind.is_float or args[0].dtype.kind != "f"):
            return args[0].astype(kind.dtype)
        if node.name in _ON_ARRAYS:
            return np.asarray(operations.OPERATIONS[node.name](*args), kind.dtype)
        each = map(
            functools.partial(operations.evaluate, node), zip(*(x.flat for x in args), strict=True)
        )
        return np.fromiter(each, kind.dtype, args[0].size).reshape(args[0].shape)


@ir_pass
def tabulate_constants(program: ir.Program) -> ir.Program:
    """Look up each float that follows from the numbers of loops, and cast a table only once."""
    tables = _Tables(program.body)
    used = {
        value
        for node in ir.walk(program.body)
        if node not in tables.axes
        for value in node.args
        if value in tables.from_doubles and not isinstance(value, ir.Lookup)
    }

    def replace(original: ir.Node, node: ir.Node) -> list[ir.Node]:
        nodes, at = list[ir.Node](), node.position
        if isinstance(original, ir.Value) and original in used:
            axes = tables.axes[original]
            indices = [_turn(axis, tables.ranges[axis], nodes) for axis in axes]
            flat = flat_index(indices, tables.shape(axes), at, nodes.append)
            numbers = tuple(tables.entries(original).flat)
            return [*nodes, ir.Lookup(original.type, numbers, args=(flat,), position=at)]
        if isinstance(node, ir.Op) and node.name == "cast" and node.type is Scalar.F32:
            (table,) = node.args
            if isinstance(table, ir.Lookup):
                numbers = tuple(_applied(node, [np.array(table.numbers)]))
                return [ir.Lookup(node.type, numbers, args=table.args, position=at)]
        return [node]

    is_needed = any(isinstance(node, ir.For | ir.Lookup) for node in ir.walk(program.body))
    return rebuild(program, replace) if is_needed else program


def _turn(number: ir.Value, numbers: range, nodes: list[ir.Node]) -> ir.Value:
    """How many turns a loop has made, as an `Int32`."""
    kind = stored_as(number.type)
    for name, operand, neutral in ("sub", numbers.start, 0), ("floordiv", numbers.step, 1):
        if operand != neutral:
            args = number, ir.Const(kind, kind.dtype.type(operand))
            nodes.append(number := ir.Op(kind, name, args=args, position=number.position))
    if kind is not Scalar.I32:
        nodes.append(number := ir.Op(Scalar.I32, "cast", args=(number,), position=number.position))
    return number


@ir_pass
def narrow_counters(program: ir.Program) -> ir.Program:
    """Count in 32 bits where the numbers fit, and compute so with them."""
    nodes = ir.walk(program.body)
    if not any(isinstance(x, ir.For) and x.number.type is Scalar.I64 for x in nodes):
        return program
    program = fold(program)  # which drops most checks of indices, and their wide sums
    return dataclasses.replace(program, body=_Narrowing(program.body).block(program.body, []))


class _Narrowing:
    def __init__(self, body: ir.Block) -> None:
        self._indices = Indices(body)
        self._values: dict[ir.Value, ir.Value] = {}
        self._narrow: dict[ir.Value, ir.Value] = {}  # the same number, as an `Int32`

    def _fits(self, value: ir.Value, margin: int = 0) -> bool:
        low, high = self._indices.bounds(value)
        return Scalar.I32.lowest + margin <= low and high <= Scalar.I32.highest - margin

    def _narrowed(self, values: Sequence[ir.Value]) -> tuple[ir.Value, ...] | None:
        """The operands with every `Int64` narrowed, if there is one and all can be."""
        found = []
        for value in values:
            if value.type is not Scalar.I64:
                found.append(self._values.get(value, value))
            elif isinstance(value, ir.Const) and self._fits(value):
                found.append(ir.Const(Scalar.I32, np.int32(value.value)))
            elif value in self._narrow:
                found.append(self._narrow[value])
        is_wide = any(value.type is Scalar.I64 for value in values)
        return tuple(found) if is_wide and len(found) == len(values) else None

    def _widened(self, original: ir.Value, narrow: ir.Value) -> ir.Value:
        """The `Int64` again, for the users that need it."""
        self._narrow[original] = narrow
        self._values[original] = _cast(narrow, Scalar.I64)
        return self._values[original]

    def block(self, nodes: ir.Block, result: list[ir.Node]) -> ir.Block:
        for node in nodes:
            args = tuple(self._values.get(value, value) for value in node.args)
            if isinstance(node, ir.Value):
                result += self._value(node, changed(node, args, ()))
            elif isinstance(node, ir.Fail):  # it shows an index alike at either width
                result.append(changed(node, self._narrowed(node.args) or args, ()))
            elif isinstance(node, ir.For) and (ends := self._ends(node)):
                number = ir.Input(Scalar.I32, position=node.number.position)
                body = self.block(node.blocks[0], [self._widened(node.number, number)])
                result.append(dataclasses.replace(node, number=number, args=ends, blocks=(body,)))
            else:
                result.append(changed(node, args, tuple(self.block(x, []) for x in node.blocks)))
        return tuple(result)

    def _ends(self, loop: ir.For) -> tuple[ir.Value, ...] | None:
        margin = abs(loop.step) - 1  # the step past the last number must not wrap
        return self._narrowed(loop.args) if self._fits(loop.args[1], margin) else None

    def _value(self, original: ir.Value, node: ir.Value) -> list[ir.Node]:
        self._values[original], is_wide = node, node.type is Scalar.I64
        if isinstance(node, ir.Lookup) and is_wide and self._fits(original):
            numbers = tuple(map(np.int32, node.numbers))
            table = dataclasses.replace(node, type=Scalar.I32, numbers=numbers)
            return [table, self._widened(original, table)]
        if not isinstance(node, ir.Op):
            return [node]
        if node.name == "cast" and is_wide and node.args[0].type is Scalar.I32:
            self._narrow[original] = node.args[0]
        args = self._narrowed(original.args)
        if args is None or (is_wide and not self._fits(original)):
            return [node]
        if node.name == "cast":
            self._values[original] = new = _cast(args[0], node.type)
            return [] if new is args[0] else [new]
        if node.name not in _NARROWED:
            return [node]
        new = dataclasses.replace(node, type=Scalar.I32 if is_wide else node.type, args=args)
        self._values[original] = new
        return [new, self._widened(original, new)] if is_wide else [new]


def _cast(value: ir.Value, kind: Type) -> ir.Value:
    return (
        value if value.type is kind else ir.Op(kind, "cast", args=(value,), position=value.position)
    )
