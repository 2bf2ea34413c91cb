"""What the passes share that have a grid's cells compute again what others would send them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Container, Iterator, Sequence
from typing import TypeAlias

from relalg.staging import ir
from relalg.staging.analysis.conflicts import STORES
from relalg.staging.analysis.stencils import as_affine
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.liveness import without_dead_code
from relalg.staging.ir.operations import ELEMENTARY
from relalg.staging.ir.types import Column, Scalar, stored_as
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.fma import contract
from relalg.staging.passes.fold import fold
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild_block
from relalg.staging.passes.unroll import unroll

Offset: TypeAlias = tuple[int, ...]

MOST_NODES = 6000  # more take too long to compile
_HARMLESS = (
    *(ir.Op, ir.Extent, ir.Coordinate, ir.Cell, ir.RowId, ir.LoadField, ir.LoadGlobal),
    *(ir.Read, ir.Assign, ir.If, ir.Scope, ir.Leave),
)
_STEPS = "floor", "ceil", "trunc", "rint", "fmod", "copysign"
_INDEXED = ir.Lookup, ir.LoadFieldAt, ir.LoadElement, ir.StoreElement
_EFFECTS = *STORES, ir.StoreGlobal, ir.Fail, ir.Print


def sliced(program: ir.Program, stores: Container[ir.Node]) -> ir.Block:
    """Some of a program's stores, and what they depend on."""

    def kept(original: ir.Node, node: ir.Node) -> list[ir.Node]:
        return [] if isinstance(node, _EFFECTS) and original not in stores else [node]

    return without_dead_code(rebuild_block(program.body, kept))


def is_repeatable(program: ir.Program, part: ir.Block) -> bool:
    """Whether any cell may run a slice for any other. It has no checks, so it may need none."""
    may_fail = any(isinstance(x, ir.Fail) for x in ir.walk(program.body))

    def is_safe(node: ir.Node) -> bool:
        if isinstance(node, _INDEXED) or (isinstance(node, ir.LoadGlobal) and node.axes):
            return not may_fail
        if isinstance(node, ir.LoadField) and node.args[0] is not program.row:
            return isinstance(node.args[0], ir.Cell) or not may_fail
        return isinstance(node, (*_HARMLESS, ir.StoreField))

    return all(map(is_safe, ir.walk(part)))


@ir_pass
def prepared(program: ir.Program) -> ir.Program:
    """The program with no short counted loop round a scatter, and ready to be copied in parts."""
    if _decides_by_a_product(program):  # each copy must round alike, whatever uses it drops
        program = dataclasses.replace(contract(program), contracts=False)

    def turns(_: ir.For, loop: ir.For) -> int:
        count = len((loop.numbers or range(0))[:MOST_NODES])
        is_short = count * sum(1 for _ in ir.walk(loop.blocks[0])) <= MOST_NODES
        rows = (x.args[0] for x in ir.walk(loop.blocks[0]) if isinstance(x, STORES))
        return count if is_short and any(isinstance(row, ir.Cell) for row in rows) else 0

    if not any(isinstance(node, ir.For) for node in ir.walk(program.body)):
        return program
    return eliminate_dead_code(eliminate_common_values(fold(unroll(program, turns))))


def _decides_by_a_product(program: ir.Program) -> bool:
    rounded = set[ir.Node | ir.Variable | ir.LocalArray | Column]()
    for node in ir.walk(program.body):
        state = getattr(node, "variable", None) or getattr(node, "column", None)
        state = state or getattr(node, "array", None)
        is_product = isinstance(node, ir.Op) and node.name == "mul" and _is_float(node)
        if is_product or state in rounded or not rounded.isdisjoint(node.args):
            if isinstance(node, ir.Op) and (node.name in _STEPS or not _is_float(node)):
                return True
            rounded.add(node if isinstance(node, ir.Value) or not state else state)
    return False


def _is_float(value: ir.Value) -> bool:
    return stored_as(value.type).is_float


def work_of(program: ir.Program) -> int:
    """About how many vector instructions a cell takes, far from the walls."""
    computed = set[ir.Node]()  # from what fields hold, as the row of a gather is
    for node in ir.walk(program.body):
        is_loaded = isinstance(node, ir.LoadField | ir.LoadFieldAt | ir.Read)
        if is_loaded or not computed.isdisjoint(node.args):
            computed.add(node)

    def of(node: ir.Node) -> int:
        if isinstance(node, ir.Op) and _is_float(node):
            return 20 if node.name in ELEMENTARY else 6 if node.name in ("div", "sqrt") else 1
        if isinstance(node, ir.LoadField | ir.LoadFieldAt):
            return 16 if node.args[0] in computed else 1
        return isinstance(node, ir.Op) and node.name in ("mul", "floordiv", "mod", "xor")

    return sum(map(of, ir.walk(program.body)))


def all_of(code: Builder, tests: Sequence[ir.Value]) -> ir.Value:
    return functools.reduce(functools.partial(code.op, "and"), tests)


def shift_of(cell: ir.Node) -> tuple[ir.Value, Offset] | None:
    """The cell of the same grid that this one is at a constant offset from, and the offset."""
    if not isinstance(cell, ir.Cell) or (found := as_affine(cell)) is None:
        return None
    source, step = found
    is_shift = all(k == (i == j) for i, row in enumerate(step.matrix) for j, k in enumerate(row))
    is_near = all(abs(x) < 1 << 20 for x in step.offset)
    return (source, step.offset) if is_shift and is_near and source.type is cell.type else None


class Coordinates:
    """Tests of where the program's own cell is, in the forms that the CPU's interior settles."""

    def __init__(self, code: Builder, row: ir.Input) -> None:
        self._code, self._row, self._table = code, row, ir.table_of(row)
        axes = range(self._table.axes)
        self._own = [code.emit(ir.Coordinate(Scalar.I32, i, args=(self._row,))) for i in axes]
        self._sizes = [code.emit(ir.Extent(Scalar.I32, self._table, i)) for i in axes]

    def plus(self, axis: int, step: int) -> ir.Value:
        return self._code.op("add", self._own[axis], step) if step else self._own[axis]

    def cell(self, offset: Offset) -> ir.Value:
        args = tuple(itertools.starmap(self.plus, enumerate(offset)))
        return self._code.emit(ir.Cell(self._table, args=args)) if any(offset) else self._row

    def is_inside(self, axis: int, before: int, after: int) -> Iterator[ir.Value]:
        """Tests that the axis has so many cells before this one, and after it."""
        op, x = self._code.op, self._own[axis]
        if before > 0:
            yield op("ne", x, 0) if before == 1 else op("le", before, x)
        if after > 0:
            yield op("ne" if after == 1 else "lt", x, op("sub", self._sizes[axis], after))
