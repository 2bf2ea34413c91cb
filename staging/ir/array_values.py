"""Arrays as immutable values, which is how tracing records large vectors and matrices.

Such an array is a `Value` whose `type` is that of its entries. It is an operand only of the nodes
here, and of `Assign` to an `ArrayVariable`. Indices are `Int32`s in range, one for each axis.
`passes/fuse_arrays.py` and `passes/allocate_arrays.py` turn all these into loops over local arrays,
straight after tracing. So the verifier refuses them, and nothing else needs to know them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from relalg.staging import ir
from relalg.staging.ir.nodes import slots_reached
from relalg.staging.ir.types import Column, Register, Scalar
from relalg.staging.source import Position

Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class ArrayVariable(ir.Variable):
    shape: Shape


@dataclass(frozen=True)
class Place:
    """The slots of a field or a global that make up an array."""

    owner: Column | Register
    first: int
    axes: ir.Axes

    @property
    def shape(self) -> Shape:
        return tuple(length for length, _ in self.axes)

    @property
    def slots(self) -> frozenset[int]:
        return slots_reached(self.first, self.axes)


@dataclass(frozen=True, eq=False)
class Array(ir.Value):
    """An array with nothing in it yet, and the base of the others."""

    shape: Shape


@dataclass(frozen=True, eq=False)
class Listed(Array):
    """The array with the entries `args`, row by row. Like a constant, it stands in no block."""


@dataclass(frozen=True, eq=False)
class Tabulate(Array):
    """The array whose entry at `numbers` is `args[0]`, which its block may compute."""

    numbers: tuple[ir.Input, ...]


@dataclass(frozen=True, eq=False)
class Updated(Array):
    """An array with one part replaced. `args = (array, *indices, part)`.

    With fewer indices than axes, the part is an array too.
    """


@dataclass(frozen=True, eq=False)
class MarkedArray(Array):
    """A `markers.Output` for each entry. `args = (array, ruled)`, and `ruled` may take arrays."""

    number: int  # of the first entry, among all the scalars that the rule gives


@dataclass(frozen=True, eq=False)
class Entry(ir.Value):
    """One entry of an array. `args = (array, *indices)`."""


@dataclass(frozen=True, eq=False)
class LoadSlot(ir.Value):
    """One slot of a place. `args = (row, *indices)`, with no row for a global."""

    place: Place


@dataclass(frozen=True, eq=False)
class StoreSlot(ir.Node):
    """Writes one slot of a place. `args = (row, *indices, value)`, with no row for a global."""

    place: Place


def shape_of(node: ir.Node) -> Shape:
    """The shape of an array, and () for any other node."""
    if isinstance(node, ir.Read) and isinstance(node.variable, ArrayVariable):
        return node.variable.shape
    return node.shape if isinstance(node, Array) else ()


def index(number: int) -> ir.Const:
    return ir.Const(Scalar.I32, np.int32(number))


def known(value: ir.Value) -> ir.Value | int:
    """An index in a form that compares equal wherever it is the same."""
    return int(value.value) if isinstance(value, ir.Const) else value


def strides_of(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def flat_index(
    indices: Sequence[ir.Value], shape: Shape, at: Position, emit: Callable[[ir.Node], object]
) -> ir.Value:
    """Where an entry lies, row by row. The constant term is added last, so that sums are shared."""

    def op(name: str, *args: ir.Value) -> ir.Value:
        emit(value := ir.Op(Scalar.I32, name, args=args, position=at))
        return value

    offset, total = 0, None
    for number, stride in zip(map(known, indices), strides_of(shape), strict=True):
        if isinstance(number, int):
            offset += number * stride
        else:
            term = number if stride == 1 else op("mul", number, index(stride))
            total = term if total is None else op("add", total, term)
    if total is None:
        return index(offset)
    return op("add", total, index(offset)) if offset else total


def listed_entry(array: Listed, indices: Sequence[ir.Value]) -> ir.Value | None:
    """The entry at some indices, if they are constants."""
    numbers = [int(x.value) for x in indices if isinstance(x, ir.Const)]
    if len(numbers) < len(indices):
        return None
    return array.args[sum(map(operator.mul, numbers, strides_of(array.shape)))]


def same_entries(entries: Sequence[ir.Value]) -> list[object]:
    """For each entry, something that is equal for equal constants and for one node."""
    return [repr(x.value) if isinstance(x, ir.Const) else x for x in entries]
