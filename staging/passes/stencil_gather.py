"""Turns a scatter at fixed offsets on a grid into a gather.

Each cell runs the kernel again for every neighbour that may send to it, as far as what is sent
depends on it, and combines that in variables. So a cell changes only itself.

On a periodic axis one cell sends by each path. On a clamped one, any path of steps that add up to
`d` leads from `x` to `clamp(x + d, low, high)`, where `low` and `high` are where it leads from the
two ends. So those two *walls* may receive from several cells, and have branches of their own.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from relalg.staging import ir
from relalg.staging.analysis.stencils import as_affine
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.inlining import Inliner
from relalg.staging.ir.liveness import without_dead_code
from relalg.staging.ir.operations import ELEMENTARY
from relalg.staging.ir.types import Column, Scalar, stored_as
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.fold import fold
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.promote import promote_own_fields
from relalg.staging.passes.rebuild import rebuild_block
from relalg.staging.passes.unroll import unroll

Offset: TypeAlias = tuple[int, ...]
Margins: TypeAlias = tuple[tuple[int, int], ...]
"""For each axis, how many cells a box leaves out at its start and at its end."""
_Steps: TypeAlias = tuple[int, ...]  # of a path, along one axis
_Path: TypeAlias = tuple[_Steps, ...]

_FARTHEST = 8  # cells, along a clamped axis
_MOST_NODES, _MOST_TERMS = 6000, 1500  # more take too long to compile
_SAVED_BY_STORE = 28  # operations
_HARMLESS = (
    *(ir.Op, ir.Extent, ir.Coordinate, ir.Cell, ir.RowId, ir.LoadField, ir.LoadGlobal),
    *(ir.Read, ir.Assign, ir.If, ir.Scope, ir.Leave),
)
_INDEXED = ir.Lookup, ir.LoadFieldAt, ir.LoadElement, ir.StoreElement
_STORES = ir.StoreField, ir.StoreFieldAt
_EFFECTS = *_STORES, ir.StoreGlobal, ir.Fail, ir.Print


class _Wall(NamedTuple):
    axis: int
    steps: _Steps
    is_high: bool


def scatters_on_its_grid(program: ir.Program) -> bool:
    """A quick test, which every program that can be gathered passes."""
    return program.table.is_grid and not program.is_sweep and _scatters(program, program.body)


def _scatters(program: ir.Program, block: ir.Block) -> bool:
    rows = (node.args[0] for node in ir.walk(block) if isinstance(node, _STORES))
    return any(isinstance(row, ir.Cell) and row.type is program.table for row in rows)


@ir_pass
def gather_stencil(program: ir.Program, *, at_any_cost: bool = False) -> ir.Program | None:
    """The program with no scatter at fixed offsets, for a launch over its whole grid.

    It is None if what is sent is too costly to compute again, or reads what the program changes.
    """
    scatter = _Scatter(program)
    if scatter.conflicts or not scatter.is_repeatable:
        return None
    inside = scatter.gathered(with_walls=False)
    saving = _SAVED_BY_STORE * sum(any(path) for path in scatter.paths.values())
    if not at_any_cost and _work(inside) > _work(scatter.program) + saving:
        return None
    whole = scatter.gathered(with_walls=True) if len(scatter.terms) > 1 else inside
    return whole if sum(1 for _ in ir.walk(whole.body)) <= _MOST_NODES else None


def sent_and_changed(program: ir.Program) -> list[Column]:
    """The fields that a program changes, and on whose earlier values its scatter depends."""
    return _Scatter(program).conflicts


@ir_pass
def within(program: ir.Program, margins: Margins) -> ir.Program:
    """The program for a whole grid that does what this one does for a box of it."""
    code = Builder()
    cell = _Coordinates(code, program)
    tests = [x for axis, ends in enumerate(margins) for x in cell.is_inside(axis, *ends)]
    branch = ir.If(args=(_all(code, tests),), blocks=(program.body, ()))
    return dataclasses.replace(program, body=(*code.body, branch))


def _work(program: ir.Program) -> int:
    """About how many vector instructions a cell takes, far from the walls."""

    def of(node: ir.Node) -> int:
        if isinstance(node, ir.Op) and stored_as(node.type).is_float:
            return 20 if node.name in ELEMENTARY else 6 if node.name in ("div", "sqrt") else 1
        if isinstance(node, ir.LoadField | ir.LoadFieldAt):
            row = node.args[0]
            return 1 if row is program.row or (isinstance(row, ir.Cell) and as_affine(row)) else 16
        return isinstance(node, ir.Op) and node.name in ("mul", "floordiv", "mod", "xor")

    return sum(map(of, ir.walk(program.body)))


def _all(code: Builder, tests: Sequence[ir.Value]) -> ir.Value:
    return functools.reduce(functools.partial(code.op, "and"), tests)


def _shift(cell: ir.Node) -> tuple[ir.Value, Offset] | None:
    """The cell of the same grid that this one is at a constant offset from, and the offset."""
    if not isinstance(cell, ir.Cell) or (found := as_affine(cell)) is None:
        return None
    source, step = found
    is_shift = all(k == (i == j) for i, row in enumerate(step.matrix) for j, k in enumerate(row))
    is_near = all(abs(x) < 1 << 20 for x in step.offset)
    return (source, step.offset) if is_shift and is_near and source.type is cell.type else None


def _paths(program: ir.Program) -> dict[ir.Value, _Path]:
    """How each near cell is reached. Steps that no wall can tell from one step are joined."""

    def longer(steps: _Steps, step: int, wraps: bool) -> _Steps:
        if steps and (wraps or steps[-1] * step >= 0):
            steps, step = steps[:-1], steps[-1] + step
        return (*steps, step) if step else steps

    periodic = program.table.periodic
    found: dict[ir.Value, _Path] = {program.row: ((),) * len(periodic)}
    for node in ir.walk(program.body):
        if isinstance(node, ir.Cell) and (shift := _shift(node)) and shift[0] in found:
            path = tuple(map(longer, found[shift[0]], shift[1], periodic))
            lengths = (sum(map(abs, x)) for x, p in zip(path, periodic, strict=True) if not p)
            if max(lengths, default=0) <= _FARTHEST:
                found[node] = path
    return found


@functools.cache
def _moves(steps: _Steps, wraps: bool) -> list[int]:
    """How far a path may lead, from any cell of an axis of any length."""
    if wraps:
        return [sum(steps)]
    found = set()
    for length in range(1, sum(map(abs, steps)) + 2):
        for start in range(length):
            at = start
            for step in steps:
                at = min(max(at + step, 0), length - 1)
            found.add(at - start)
    return sorted(found)


def _walls(path: _Path, move: Offset) -> Iterator[_Wall]:
    """Those that stop a path which leads only so far."""
    for axis, (steps, by) in enumerate(zip(path, move, strict=True)):
        if by != sum(steps):
            yield _Wall(axis, steps if len(steps) > 1 else (), by < sum(steps))


class _Coordinates:
    """Tests of where the program's own cell is, in the forms that the CPU's interior settles."""

    def __init__(self, code: Builder, program: ir.Program) -> None:
        self._code, self._row, self._table = code, program.row, program.table
        axes = range(program.table.axes)
        self._own = [code.emit(ir.Coordinate(Scalar.I32, i, args=(self._row,))) for i in axes]
        self._sizes = [code.emit(ir.Extent(Scalar.I32, program.table, i)) for i in axes]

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

    def _place(self, wall: _Wall) -> ir.Value:
        op, last = self._code.op, self._code.op("sub", self._sizes[wall.axis], 1)
        at = last if wall.is_high else self._code.const(0)
        for step in wall.steps:
            at = op("min", op("max", op("add", at, step), 0), last)
        return at

    def is_at(self, wall: _Wall) -> ir.Value:
        return self._code.op("eq", self._own[wall.axis], self._place(wall))

    def receives(self, path: _Path, move: Offset, known: _Wall | None) -> Iterator[ir.Value]:
        """Tests that there is a cell `move` before this one, from which the path leads here."""
        yield from (self.is_at(wall) for wall in _walls(path, move) if wall != known)
        for axis, (steps, by) in enumerate(zip(path, move, strict=True)):
            if not self._table.periodic[axis]:
                yield from self.is_inside(axis, by, -by)
            if len(steps) > 1 and by == sum(steps):
                low, high = (self._place(_Wall(axis, steps, x)) for x in (False, True))
                yield self._code.op("le", low, self._own[axis])
                yield self._code.op("le", self._own[axis], high)


class _Neighbour(Inliner):
    """Copies a block for the cell `move` before the program's own.

    If that is beyond a wall, it computes something harmless, which `send` has to ignore.
    """

    def __init__(
        self,
        code: Builder,
        program: ir.Program,
        own: _Coordinates,
        move: Offset,
        send: Callable[[ir.StoreField, ir.Value], bool],
    ) -> None:
        self._row, self._cell, self._send = program.row, own, send
        self._back = tuple(-x for x in move)
        given: dict[ir.Value, ir.Value] = {x: x for x in program.parameters}
        super().__init__(code, given | {program.row: own.cell(self._back)})

    def node(self, node: ir.Node) -> bool:
        if isinstance(node, ir.StoreField) and self._send(node, self.get(node.args[1]).node):
            return True
        if isinstance(node, ir.Cell) and (shift := _shift(node)) and shift[0] is self._row:
            offset = tuple(a + b for a, b in zip(shift[1], self._back, strict=True))
            self.values[node] = self._cell.cell(offset)
            return True
        if isinstance(node, ir.Coordinate) and node.args[0] is self._row:
            step = self._back[node.axis]
            if not (step and ir.table_of(self._row).periodic[node.axis]):
                self.values[node] = self._cell.plus(node.axis, step)
                return True
        return super().node(node)


class _Scatter:
    """A program's reductions into the fields that it changes at fixed offsets, and nowhere else."""

    def __init__(self, program: ir.Program) -> None:
        self.program = program = promote_own_fields(_unrolled(program))
        near, periodic = _paths(program), program.table.periodic
        stores = [node for node in ir.walk(program.body) if isinstance(node, _STORES)]
        columns = {x.column for x in stores if x.args[0] is not program.row}
        plain = [x for x in stores if isinstance(x, ir.StoreField) and x.reduction]
        paths = {x: near[x.args[0]] for x in plain if x.args[0] in near}
        columns -= {x.column for x in stores if x not in paths}
        self.paths = {x: path for x, path in paths.items() if x.column in columns}
        # By the first wall at which a path stops, if any, and by how far it leads.
        self.terms = defaultdict[_Wall | None, dict[Offset, set[ir.Node]]](dict)
        moves = {x: list(map(_moves, path, periodic)) for x, path in self.paths.items()}
        if sum(math.prod(map(len, x)) for x in moves.values()) <= _MOST_TERMS:
            for store, path in self.paths.items():
                for move in itertools.product(*moves[store]):
                    wall = next(_walls(path, move), None)
                    self.terms[wall].setdefault(move, set()).add(store)
        self._sending = self._slice({x for x, path in self.paths.items() if any(path)})
        loads = (x for x in ir.walk(self._sending) if isinstance(x, ir.LoadField | ir.LoadFieldAt))
        changed = {x.column for x in stores}
        self.conflicts = list({x.column: None for x in loads if x.column in changed})

    @property
    def is_repeatable(self) -> bool:
        """A cell does not repeat its neighbours' checks, so no index or key may rely on one."""
        may_fail = any(isinstance(x, ir.Fail) for x in ir.walk(self.program.body))

        def is_safe(node: ir.Node) -> bool:
            if isinstance(node, _INDEXED) or (isinstance(node, ir.LoadGlobal) and node.axes):
                return not may_fail
            if isinstance(node, ir.LoadField) and node.args[0] is not self.program.row:
                return isinstance(node.args[0], ir.Cell) or not may_fail
            return isinstance(node, _HARMLESS) or node in self.paths

        return bool(self.terms) and all(map(is_safe, ir.walk(self._sending)))

    def _slice(self, stores: Container[ir.Node]) -> ir.Block:
        """What some of the stores depend on, with those stores."""

        def kept(original: ir.Node, node: ir.Node) -> list[ir.Node]:
            return [] if isinstance(node, _EFFECTS) and original not in stores else [node]

        return without_dead_code(rebuild_block(self.program.body, kept))

    def gathered(self, *, with_walls: bool) -> ir.Program:
        code, program = Builder(), self.program
        cell, here = _Coordinates(code, program), (0,) * program.table.axes
        last = {(x.column, x.slot): x for x in self.paths}
        sums = {
            place: code.variable(
                code.emit(ir.LoadField(x.args[1].type, *place, args=(program.row,)))
            )
            for place, x in last.items()
        }

        def copy(block: ir.Block, wall: _Wall | None, move: Offset) -> None:
            def send(store: ir.StoreField, value: ir.Value) -> bool:
                if store in self.terms[wall].get(move, ()):
                    total = sums[store.column, store.slot]
                    old = code.read(total)
                    new = code.op(str(store.reduction), old, value)
                    if tests := list(cell.receives(self.paths[store], move, wall)):
                        new = code.op("select", _all(code, tests), new, old)
                    code.assign(total, new)
                return store in self.paths

            _Neighbour(code, program, cell, move, send).block(block)

        copy(program.body, None, here)
        for move, stores in self.terms[None].items():
            if any(move):
                copy(self._slice(stores), None, move)
        for wall, terms in self.terms.items():
            if wall and with_walls:
                with code.when(cell.is_at(wall)):
                    for move, stores in terms.items():
                        copy(self._slice(stores), wall, move)
        for place, store in last.items():
            args = program.row, code.read(sums[place])
            code.emit(ir.StoreField(*place, args=args, position=store.position))
        result = eliminate_dead_code(dataclasses.replace(program, body=code.body))
        return eliminate_dead_code(eliminate_common_values(result))


def _unrolled(program: ir.Program) -> ir.Program:
    """The program with no short counted loop round a scatter."""

    def turns(original: ir.For, loop: ir.For) -> int:
        count = len((loop.numbers or range(0))[:_MOST_NODES])
        is_short = count * sum(1 for _ in ir.walk(loop.blocks[0])) <= _MOST_NODES
        return count if is_short and _scatters(program, original.blocks[0]) else 0

    if not any(isinstance(node, ir.For) for node in ir.walk(program.body)):
        return program
    return eliminate_dead_code(eliminate_common_values(fold(unroll(program, turns))))
