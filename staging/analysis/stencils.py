"""Stencil analysis: the paths from a kernel's own row to the rows that it touches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from relalg.staging import ir
from relalg.staging.ir.types import Column, Inverse, Table

_MAX_PATHS = 16384
_MAX_DEPTH = 8  # of the expression for one coordinate


@dataclass(frozen=True)
class Follow:
    """A step along a key."""

    column: Column
    slot: int


@dataclass(frozen=True)
class Affine:
    """To the cell `matrix @ index + offset` of a grid, clamped or wrapped."""

    table: Table
    matrix: tuple[tuple[int, ...], ...]
    offset: tuple[int, ...]


Path: TypeAlias = tuple[Follow | Inverse | Affine, ...]
Stencil: TypeAlias = frozenset[Path] | None
"""None where the rows are not known before the launch."""

OWN: Stencil = frozenset([()])
_Linear: TypeAlias = dict[tuple[ir.Value, int] | None, int]  # by (cell, axis); None is the constant


class Stencils:
    """Derives the stencil of each key in a program."""

    def __init__(self, program: ir.Program) -> None:
        self._known: dict[object, Stencil] = {program.row: OWN}
        self._loops: dict[ir.Value, ir.ForEach] = {}
        self._assigned: dict[ir.Variable | ir.LocalArray, list[ir.Value]] = {}
        self._numbers: dict[ir.Value, range] = {}
        self._written: set[Column] = set()
        for node in ir.walk(program.body):
            if isinstance(node, ir.ForEach):
                self._loops[node.row] = node
            elif isinstance(node, ir.Assign):
                self._assigned.setdefault(node.variable, []).append(node.args[0])
            elif isinstance(node, ir.Claim):  # it may give any number
                self._assigned.setdefault(node.variable, []).append(ir.Input(node.variable.type))
            elif isinstance(node, ir.StoreElement):
                self._assigned.setdefault(node.array, []).append(node.args[1])
            elif isinstance(node, ir.For) and node.numbers is not None:
                self._numbers[node.number] = node.numbers
            elif isinstance(node, ir.StoreField | ir.StoreFieldAt):
                self._written.add(node.column)
        for node in ir.walk(program.body):  # in order, so that long chains of keys recurse little
            if isinstance(node, ir.Value) and isinstance(node.type, Table):
                self.of(node)

    def of(self, row: ir.Value) -> Stencil:
        source: object = row
        if isinstance(row, ir.Read | ir.LoadElement):
            source = row.variable if isinstance(row, ir.Read) else row.array
        if source not in self._known:
            self._known[source] = None  # what a key carried round a loop will find
            self._known[source] = self._derive(row)
        return self._known[source]

    def _derive(self, row: ir.Value) -> Stencil:
        match row:
            case ir.Const():
                return frozenset()
            case ir.Require(args=(key,)):
                return self.of(key)
            case ir.LoadField(column=column, slot=slot, args=(source,)) if (
                column not in self._written
            ):
                return self._extend(source, Follow(column, slot))
            case ir.LoadFieldAt(column=column, args=(source, _)) if column not in self._written:
                return _union(self._extend(source, Follow(column, slot)) for slot in row.slots)
            case ir.Input() if row in self._loops:
                return self._extend(self._loops[row].args[0], self._loops[row].inverse)
            case ir.Read(variable=owner) | ir.LoadElement(array=owner):
                return _union(map(self.of, self._assigned[owner]))
            case ir.Op(name="select", args=(_, *choices)):
                return _union(map(self.of, choices))
            case ir.Cell():
                return self._cells(row)
        return None

    def _cells(self, cell: ir.Cell) -> Stencil:
        steps = affine_steps(cell, self._numbers)
        return None if steps is None else _union(self._extend(*step) for step in steps)

    def _extend(self, source: ir.Value, step: Follow | Inverse | Affine) -> Stencil:
        paths = self.of(source)
        return None if paths is None else frozenset((*path, step) for path in paths)


def _union(stencils: Iterable[Stencil]) -> Stencil:
    paths: set[Path] = set()
    for stencil in stencils:
        if stencil is None:
            return None
        paths |= stencil
    return frozenset(paths) if len(paths) <= _MAX_PATHS else None


def affine_steps(
    cell: ir.Cell, numbers: Mapping[ir.Value, range] | None = None
) -> list[tuple[ir.Value, Affine]] | None:
    """`as_affine` at each turn of the counted loops that the cell's index depends on.

    `numbers` has those of each `For` round the cell.
    """
    counters, found = _counters(cell, numbers or {}), []
    if math.prod(map(len, counters.values())) > _MAX_PATHS:
        return None
    for at in itertools.product(*counters.values()):
        if (step := as_affine(cell, dict(zip(counters, at, strict=True)))) is None:
            return None
        found.append(step)
    return found


def as_affine(
    cell: ir.Cell, turn: Mapping[ir.Value, int] | None = None
) -> tuple[ir.Value, Affine] | None:
    """The cell from whose index this one's is an affine function, and that function."""
    rows = [row for arg in cell.args if (row := _linear(arg, turn or {})) is not None]
    sources = {key[0] for row in rows for key in row if key is not None}
    if len(rows) != len(cell.args) or len(sources) != 1:
        return None
    (source,) = sources
    axes = range(ir.table_of(source).axes)
    matrix = tuple(tuple(row.get((source, axis), 0) for axis in axes) for row in rows)
    return source, Affine(ir.table_of(cell), matrix, tuple(row.get(None, 0) for row in rows))


def _counters(
    value: ir.Value, numbers: Mapping[ir.Value, range], depth: int = _MAX_DEPTH + 1
) -> dict[ir.Value, range]:
    if value in numbers:
        return {value: numbers[value]}
    if isinstance(value, ir.Read) and value.variable.values is not None:
        return {value: value.variable.values}
    args = value.args if depth and isinstance(value, ir.Op | ir.Cell) else ()
    return {read: span for arg in args for read, span in _counters(arg, numbers, depth - 1).items()}


def _linear(
    value: ir.Value, turn: Mapping[ir.Value, int], depth: int = _MAX_DEPTH
) -> _Linear | None:
    if value in turn:
        return {None: turn[value]}
    if isinstance(value, ir.Const):
        return {None: int(value.value)}
    if isinstance(value, ir.Coordinate):
        return {(value.args[0], value.axis): 1}
    wide = all(str(v.type) in ("Int32", "Int64") for v in (value, *value.args))
    if not isinstance(value, ir.Op) or not wide or not depth:
        return None
    terms = [term for arg in value.args if (term := _linear(arg, turn, depth - 1)) is not None]
    if len(terms) != len(value.args):
        return None
    if value.name == "cast":
        return terms[0]
    if value.name in ("add", "sub"):
        (a, b), sign = terms, 1 if value.name == "add" else -1
        return {key: a.get(key, 0) + sign * b.get(key, 0) for key in {*a, *b}}
    if value.name == "mul":
        for factor, other in (terms, terms[::-1]):
            if set(factor) == {None}:
                return {key: factor[None] * size for key, size in other.items()}
    return None
