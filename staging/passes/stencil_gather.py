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
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from relalg.staging import ir
from relalg.staging.analysis.conflicts import STORES
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.inlining import Inliner
from relalg.staging.ir.sparse import IS_ACTIVE
from relalg.staging.ir.types import Column, Scalar
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.promote import promote_own_fields
from relalg.staging.passes.senders import (
    MOST_NODES,
    Coordinates,
    Offset,
    all_of,
    is_repeatable,
    prepared,
    shift_of,
    sliced,
    work_of,
)

Margins: TypeAlias = tuple[tuple[int, int], ...]
"""For each axis, how many cells a box leaves out at its start and at its end."""
_Steps: TypeAlias = tuple[int, ...]  # of a path, along one axis
_Path: TypeAlias = tuple[_Steps, ...]

_FARTHEST = 8  # cells, along a clamped axis
_MOST_TERMS = 1500
_WIDEST_MARGIN = 16  # cells. Each box has code of its own
_SAVED_BY_STORE = 28  # operations


class _Wall(NamedTuple):
    axis: int
    steps: _Steps
    is_high: bool


def scatters_on_its_grid(program: ir.Program) -> bool:
    """A quick test, which every program that can be gathered passes."""
    is_fixed = program.table.is_grid or (program.table.is_sparse and not program.activates)
    if not is_fixed or program.is_sweep:
        return False
    rows = (node.args[0] for node in ir.walk(program.body) if isinstance(node, STORES))
    return any(isinstance(row, ir.Cell) and row.type is program.table for row in rows)


@ir_pass
def gather_stencil(program: ir.Program, *, at_any_cost: bool = False) -> ir.Program | None:
    """The program with no scatter at fixed offsets, for a launch over its whole grid.

    It is None if what is sent is too costly to compute again, or reads what the program changes.
    """
    scatter = _Scatter(_if_active(program) if program.table.is_sparse else program)
    if scatter.conflicts or not scatter.is_repeatable:
        return None
    inside = scatter.gathered(with_walls=False)
    saving = _SAVED_BY_STORE * sum(any(path) for path in scatter.paths.values())
    if not at_any_cost and work_of(inside) > work_of(scatter.program) + saving:
        return None
    whole = scatter.gathered(with_walls=True) if len(scatter.terms) > 1 else inside
    return whole if sum(1 for _ in ir.walk(whole.body)) <= MOST_NODES else None


@ir_pass
def _if_active(program: ir.Program) -> ir.Program:
    """Only the active cells of a sparse grid send."""
    test = ir.LoadField(Scalar.BOOL, IS_ACTIVE, 0, args=(program.row,))
    return dataclasses.replace(program, body=(test, ir.If(args=(test,), blocks=(program.body, ()))))


def sent_and_changed(program: ir.Program) -> list[Column]:
    """The fields that a program changes, and on whose earlier values its scatter depends."""
    return _Scatter(program).conflicts


def margins_of(shape: tuple[int, ...], ids: NDArray[np.int64]) -> Margins | None:
    """What a subset leaves out at each wall, if it is a box with most of its grid's cells."""
    if 2 * len(ids) <= math.prod(shape):
        return None
    first, last = (list(map(int, np.unravel_index(x, shape))) for x in (ids.min(), ids.max()))
    ends = tuple((a, n - 1 - b) for a, b, n in zip(first, last, shape, strict=True))
    if max(map(max, ends)) > _WIDEST_MARGIN:
        return None
    is_chosen = np.zeros(shape, bool)
    is_chosen.reshape(-1)[ids] = True
    box = is_chosen[tuple(slice(a, b + 1) for a, b in zip(first, last, strict=True))]
    is_box = box.size == len(ids) and box.all()
    return ends if is_box else None


@ir_pass
def within(program: ir.Program, margins: Margins) -> ir.Program:
    """The program for a whole grid that does what this one does for a box of it."""
    if not any(map(any, margins)):
        return program
    cell = Coordinates(code := Builder(), program.row)
    tests = [x for axis, ends in enumerate(margins) for x in cell.is_inside(axis, *ends)]
    branch = ir.If(args=(all_of(code, tests),), blocks=(program.body, ()))
    return dataclasses.replace(program, body=(*code.body, branch))


def _paths(program: ir.Program) -> dict[ir.Value, _Path]:
    """How each near cell is reached. Steps that no wall can tell from one step are joined."""

    def longer(steps: _Steps, step: int, wraps: bool) -> _Steps:
        if steps and (wraps or steps[-1] * step >= 0):
            steps, step = steps[:-1], steps[-1] + step
        return (*steps, step) if step else steps

    periodic = program.table.periodic
    found: dict[ir.Value, _Path] = {program.row: ((),) * len(periodic)}
    for node in ir.walk(program.body):
        if isinstance(node, ir.Cell) and (shift := shift_of(node)) and shift[0] in found:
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


class _Walls(Coordinates):
    """Tests of which paths lead to the program's own cell."""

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
        own: Coordinates,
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
        if isinstance(node, ir.Cell) and (shift := shift_of(node)) and shift[0] is self._row:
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
        self.program = program = promote_own_fields(prepared(program))
        near, periodic = _paths(program), program.table.periodic
        stores = [node for node in ir.walk(program.body) if isinstance(node, STORES)]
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
        sending = sliced(program, {x for x, path in self.paths.items() if any(path)})
        loads = (x for x in ir.walk(sending) if isinstance(x, ir.LoadField | ir.LoadFieldAt))
        changed = {x.column for x in stores}
        self.is_repeatable = bool(self.terms) and is_repeatable(program, sending)
        self.conflicts = list({x.column: None for x in loads if x.column in changed})

    def gathered(self, *, with_walls: bool) -> ir.Program:
        code, program = Builder(), self.program
        cell, here = _Walls(code, program.row), (0,) * program.table.axes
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
                        new = code.op("select", all_of(code, tests), new, old)
                    code.assign(total, new)
                return store in self.paths

            _Neighbour(code, program, cell, move, send).block(block)

        copy(program.body, None, here)
        for move, stores in self.terms[None].items():
            if any(move):
                copy(sliced(program, stores), None, move)
        for wall, terms in self.terms.items():
            if wall and with_walls:
                with code.when(cell.is_at(wall)):
                    for move, stores in terms.items():
                        copy(sliced(program, stores), wall, move)
        for place, store in last.items():
            args = program.row, code.read(sums[place])
            code.emit(ir.StoreField(*place, args=args, position=store.position))
        result = eliminate_dead_code(dataclasses.replace(program, body=code.body))
        return eliminate_dead_code(eliminate_common_values(result))
