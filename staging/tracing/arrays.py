"""Emits immutable arrays, the operations on them, and the counted loops over them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from relalg.staging import ir
from relalg.staging.ir.array_values import (
    Array,
    ArrayVariable,
    Entry,
    Listed,
    Shape,
    Tabulate,
    Updated,
    index,
    known,
    listed_entry,
    shape_of,
)
from relalg.staging.ir.types import Scalar, Type
from relalg.staging.source import here
from relalg.staging.tracing.trace import current, emit

Indices: TypeAlias = Sequence[ir.Value]
Change: TypeAlias = tuple[Indices, ir.Value]  # where a part was put, and the part


@contextlib.contextmanager
def counting(first: int | ir.Value, stop: int | ir.Value, step: int = 1) -> Iterator[ir.Value]:
    """A counted loop of the library's, whose body is what the `with` block emits."""
    trace, position = current(), here()
    number = ir.Input(Scalar.I32, position=position)
    ends = tuple(index(end) if isinstance(end, int) else end for end in (first, stop))
    trace.open(repeats=True)
    yield number
    trace.emit(ir.For(number, step, args=ends, position=position), trace.close())


@contextlib.contextmanager
def each_index(shape: Shape) -> Iterator[Indices]:
    """Nested loops over every entry of a shape, row by row."""
    with contextlib.ExitStack() as loops:
        yield [loops.enter_context(counting(0, length)) for length in shape]


class Variable:
    """A scalar or an array that the library's loops carry."""

    def __init__(self, initial: ir.Value) -> None:
        self._variable = variable_for(initial.type, shape_of(initial))
        self.set(initial)

    def get(self) -> ir.Value:
        return emit(ir.Read(self._variable.type, self._variable, position=here()))

    def set(self, value: ir.Value) -> None:
        emit(ir.Assign(self._variable, args=(value,), position=here()))


def variable_for(kind: Type, shape: Shape) -> ir.Variable:
    if not shape:
        return ir.Variable(kind)
    current().has_arrays = True
    return ArrayVariable(kind, shape=shape)


def undefined(kind: Type, shape: Shape) -> ir.Value:
    """An array whose every entry is about to be replaced."""
    current().has_arrays = True
    return emit(Array(kind, shape, position=here()))


def listed(entries: Sequence[ir.Value], shape: Shape) -> ir.Value:
    current().has_arrays = True
    # It can be used wherever its entries can, so it counts as just as old.
    ages = (entry.born for entry in entries if not isinstance(entry, ir.Const))
    born = max(ages, default=ir.tick())
    return Listed(entries[0].type, shape, args=tuple(entries), position=here(), born=born)


def tabulate(shape: Shape, compute: Callable[[Indices], ir.Value]) -> ir.Value:
    """The array that has `compute(indices)` at each of its entries."""
    trace, position = current(), here()
    numbers = tuple(ir.Input(Scalar.I32, position=position) for _ in shape)
    trace.has_arrays = True
    trace.open(repeats=True)
    result = compute(numbers)
    body = trace.close().freeze()
    return trace.emit(
        Tabulate(result.type, shape, numbers, args=(result,), blocks=(body,), position=position)
    )


def stacked(parts: Sequence[ir.Value], shape: Shape) -> ir.Value:
    """The array of some scalars or arrays, which fill its first axes row by row."""
    inner = shape_of(parts[0])
    if all(isinstance(part, Listed) or not inner for part in parts):
        entries = [x for part in parts for x in part.args] if inner else parts
        return listed(entries, shape + inner)
    if all(part is parts[0] for part in parts):
        return tabulate(shape + inner, lambda at: part_of(parts[0], at[len(shape) :]))
    changes = ((unravelled(k, shape), part) for k, part in enumerate(parts))
    return updated(undefined(parts[0].type, shape + inner), *changes)


def unravelled(k: int, shape: Shape) -> Indices:
    return [*unravelled(k // shape[-1], shape[:-1]), index(k % shape[-1])] if shape else []


def part_of(array: ir.Value, indices: Indices) -> ir.Value:
    """An entry. With fewer indices than axes, the array of the entries there."""
    shape = shape_of(array)
    if len(indices) < len(shape):
        return tabulate(shape[len(indices) :], lambda at: part_of(array, [*indices, *at]))
    if isinstance(array, Listed):
        if (entry := listed_entry(array, indices)) is not None:
            return entry
        if (rows := _chosen_from(array)) is not None:
            return part_of(rows[0], [*indices, rows[1]])
    return emit(Entry(array.type, args=(array, *indices), position=here()))


def _chosen_from(array: Listed) -> tuple[ir.Value, ir.Value] | None:
    """If one index chose every entry from a list, an array with one more axis, and that index.

    So `rows[i][j]` of nested lists is one access, and `rows[i]` is never built.
    """
    columns: list[Sequence[ir.Value]] = []
    for entry in array.args:
        if isinstance(entry, ir.Lookup):
            columns.append([ir.Const(entry.type, number) for number in entry.numbers])
        elif isinstance(entry, Entry) and isinstance(entry.args[0], Listed) and not entry.args[2:]:
            columns.append(entry.args[0].args)
        else:
            return None
        if entry.args[-1] is not array.args[0].args[-1] or len(columns[-1]) != len(columns[0]):
            return None
    entries = [entry for column in columns for entry in column]
    return listed(entries, (*array.shape, len(columns[0]))), array.args[0].args[-1]


def updated(array: ir.Value, *changes: Change) -> ir.Value:
    """An array with parts replaced. Of a part that came from there, only changes are written."""
    new = array
    for indices, part in changes:
        since = changes_since(part, functools.partial(_is_part, array, indices))
        for inner, value in [((), part)] if since is None else since:
            args = new, *indices, *inner, value
            new = emit(Updated(array.type, shape_of(array), args=args, position=here()))
    return new


def changes_since(value: ir.Value, is_source: Callable[[ir.Value], bool]) -> list[Change] | None:
    """The updates, oldest first, that made a value of a source. None if it was made otherwise."""
    changes: list[Change] = []
    while isinstance(value, Updated):
        changes.append((value.args[1:-1], value.args[-1]))
        value = value.args[0]
    return changes[::-1] if is_source(value) else None


def _is_part(array: ir.Value, indices: Indices, value: ir.Value) -> bool:
    """Whether a value is what `part_of(array, indices)` gave."""
    if isinstance(value, Tabulate):
        indices, value = [*indices, *value.numbers], value.args[0]
    is_entry = isinstance(value, Entry) and value.args[0] is array
    return is_entry and [*map(known, value.args[1:])] == [*map(known, indices)]
