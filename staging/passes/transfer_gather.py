"""Turns a scatter into another grid, which may be finer or coarser, into a gather over that grid.

Along each axis a cell `x` sends to `(stride * x + shift) // divisor`, or by steps from there. The
gather takes what no wall clamps or wraps on its way. The grids may have any sizes, so that a wall
may receive from any number of cells: what goes there is still scattered.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from relalg.staging import ir
from relalg.staging.analysis.conflicts import STORES
from relalg.staging.analysis.stencils import as_affine
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.inlining import Inliner
from relalg.staging.ir.types import Column, Register, Scalar, Table
from relalg.staging.ir.unit import UNIT
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild, rebuild_block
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

_RATIOS, _FARTHEST = (1, 2, 3, 4), 64
_SAVED_BY_STORE = 28  # operations, and three times as many if its lanes go one by one


class _Axis(NamedTuple):
    """A path along one axis. Its steps add up to `step`, and stay between `least` and `most`."""

    stride: int
    shift: int
    divisor: int
    step: int = 0
    least: int = 0
    most: int = 0

    def then(self, step: int) -> _Axis:
        to = self.step + step
        return self._replace(step=to, least=min(self.least, to), most=max(self.most, to))

    def senders(self) -> list[int]:
        """Each `c` for which the cell `(divisor * t + c) / stride` sends to `t`."""
        return [r - self.divisor * self.step - self.shift for r in range(self.divisor)]


_Path: TypeAlias = tuple[_Axis, ...]


class Transfer(NamedTuple):
    """Programs with the same parameters, which together do what one did to another grid."""

    gather: ir.Program  # over that grid
    test: ir.Program  # a scalar step with no parameters, which tells whether `walls` does anything
    flag: Register
    walls: ir.Program


def gather_transfers(program: ir.Program) -> tuple[list[Transfer], ir.Program]:
    """The transfers that pay, of a launch over a whole grid, and what is left to do after them."""
    rows = (x.args[0] for x in ir.walk(program.body) if isinstance(x, STORES))
    if not any(isinstance(row, ir.Cell) and row.type is not program.table for row in rows):
        return [], program
    plain = prepared(program)
    paths, groups = _paths(plain), defaultdict[object, dict[ir.StoreField, _Path]](dict)
    for node in ir.walk(plain.body):
        if isinstance(node, ir.StoreField) and node.reduction and node.args[0] in paths:
            path = paths[node.args[0]]
            groups[node.column.table, *((x.stride, x.divisor) for x in path)][node] = path
    found, taken = list[Transfer](), set[ir.Node]()
    for stores in groups.values():
        if transfer := _transfer(plain, stores, paths):
            found.append(transfer)
            taken.update(stores)
    rest = rebuild(plain, lambda original, node: [] if original in taken else [node])
    return found, eliminate_dead_code(rest) if found else program


def _first_step(cell: ir.Cell, row: ir.Value) -> _Path | None:
    inner, divisors = [], []
    for x in cell.args:
        match x:
            case ir.Op(name="floordiv", args=(x, ir.Const(value=divisor))):
                divisors.append(int(divisor))
            case _:
                divisors.append(1)
        inner.append(x)
    source, step = as_affine(dataclasses.replace(cell, args=tuple(inner))) or (None, None)
    if source is not row or step is None or len(inner) != ir.table_of(row).axes:
        return None
    if any(k for i, line in enumerate(step.matrix) for j, k in enumerate(line) if i != j):
        return None
    strides = (line[i] for i, line in enumerate(step.matrix))
    path = tuple(map(_Axis, strides, step.offset, divisors))
    ratios = (sorted((x.stride, x.divisor)) for x in path)
    return path if all(a == 1 and b in _RATIOS for a, b in ratios) else None


def _paths(program: ir.Program) -> dict[ir.Value, _Path]:
    found: dict[ir.Value, _Path] = {}
    for node in ir.walk(program.body):
        if not isinstance(node, ir.Cell) or node.type is program.table:
            continue
        path = _first_step(node, program.row) if ir.table_of(node).is_grid else None
        if (shift := shift_of(node)) and shift[0] in found:
            path = tuple(map(_Axis.then, found[shift[0]], shift[1]))
        if path and all(max(abs(x.shift), -x.least, x.most) <= _FARTHEST for x in path):
            found[node] = path
    return found


def _transfer(
    program: ir.Program, stores: Mapping[ir.StoreField, _Path], paths: Mapping[ir.Value, _Path]
) -> Transfer | None:
    sending, (store, path) = sliced(program, stores), next(iter(stores.items()))
    finer, coarser = math.prod(x.stride for x in path), math.prod(x.divisor for x in path)
    own = (x for x in ir.walk(program.body) if isinstance(x, STORES) and x.args[0] is program.row)
    reads = {x.column for x in ir.walk(sending) if isinstance(x, ir.LoadField | ir.LoadFieldAt)}
    if not is_repeatable(program, sending) or _reads_back(program, {x.column for x in own} & reads):
        return None
    if len(stores) * coarser > MOST_NODES // 8:
        return None
    gather = _gather(program, store.column.table, stores, paths)
    saving = _SAVED_BY_STORE * len(stores) * (1 if finer == coarser == 1 else 3)
    before = work_of(dataclasses.replace(program, body=sending)) + saving
    after = work_of(gather) * path[-1].stride  # a branch skips the senders on other lines
    if after > before * coarser or len(list(ir.walk(gather.body))) > MOST_NODES:
        return None
    flag, code = Register.zeros("a transfer meets a wall", Scalar.BOOL), Builder()
    sizes = [_size(code, program.table, i) for i in range(len(path))]
    ends = [code.const(0)] * len(path), [code.op("sub", size, 1) for size in sizes]
    meets = _meets_a_wall(code, store.column.table, stores.values(), *ends)
    code.emit(ir.StoreGlobal(flag, 0, args=(meets,)))
    test = ir.Program(f"test of {program.name}", ir.Input(UNIT), (), code.body, "scalar")
    return Transfer(gather, test, flag, _at_walls(program, stores))


@ir_pass
def _at_walls(program: ir.Program, stores: Mapping[ir.StoreField, _Path]) -> ir.Program:
    def where(paths: Iterable[_Path], block: ir.Block) -> ir.Block:
        code, axes = Builder(), range(program.table.axes)
        at = [code.emit(ir.Coordinate(Scalar.I32, i, args=(program.row,))) for i in axes]
        test = _meets_a_wall(code, next(iter(stores)).column.table, paths, at, at)
        return *code.body, ir.If(args=(test,), blocks=(block, ()))

    def guarded(original: ir.Node, node: ir.Node) -> ir.Block:
        return (
            where([stores[original]], (node,)) if isinstance(original, ir.StoreField) else (node,)
        )

    body = where(stores.values(), rebuild_block(sliced(program, stores), guarded))
    walls = dataclasses.replace(program, name=f"{program.name} at walls", body=body)
    return eliminate_common_values(walls)


def _reads_back(program: ir.Program, columns: set[Column]) -> bool:
    """Whether it may load one of some fields after it has stored that. No loop leads to a load."""
    stored = set[Column]()
    for node in ir.walk(program.body):
        if isinstance(node, STORES):
            stored.add(node.column)
        elif isinstance(node, ir.LoadField | ir.LoadFieldAt) and node.column in stored & columns:
            return True
    return False


def _meets_a_wall(
    code: Builder,
    table: Table,
    paths: Iterable[_Path],
    first: Sequence[ir.Value],
    last: Sequence[ir.Value],
) -> ir.Value:
    """Whether any of some paths leaves its grid, from any cell between two corners."""
    tests = []
    for i, axes in enumerate(zip(*paths, strict=True)):
        stride, divisor = axes[0].stride, axes[0].divisor
        least = min(x.shift + x.least * divisor for x in axes)
        most = max(x.shift + x.most * divisor for x in axes)
        room = code.op("sub", code.op("mul", _size(code, table, i), divisor), most + 1)
        tests.append(code.op("le", last[i], _quotient(code, room, stride)))
        if least < 0:
            tests.append(code.op("le", -(least // stride), first[i]))
    return code.op("not", all_of(code, tests))


def _quotient(code: Builder, x: ir.Value, divisor: int) -> ir.Value:
    if divisor == 1:
        return x
    return code.op("floordiv", x, 3) if divisor == 3 else code.op("shr", x, divisor // 2)


def _size(code: Builder, table: Table, axis: int) -> ir.Value:
    return code.emit(ir.Extent(Scalar.I32, table, axis))


class _Sender(Inliner):
    """Copies a slice for a cell of the other grid. `cell` gives those that are near the own."""

    def __init__(
        self,
        code: Builder,
        given: Mapping[ir.Value, ir.Value],
        cell: Callable[[ir.Cell], ir.Value | None],
        send: Callable[[ir.StoreField, ir.Value], None],
    ) -> None:
        super().__init__(code, given)
        self._cell, self._send = cell, send

    def node(self, node: ir.Node) -> bool:
        if isinstance(node, ir.StoreField):
            self._send(node, self.get(node.args[1]).node)
        elif isinstance(node, ir.Cell) and (near := self._cell(node)):
            self.values[node] = near
        else:
            return super().node(node)
        return True


@ir_pass
def _gather(
    program: ir.Program,
    table: Table,
    stores: Mapping[ir.StoreField, _Path],
    paths: Mapping[ir.Value, _Path],
) -> ir.Program:
    code, row, ratios = Builder(), ir.Input(table), next(iter(stores.values()))
    own, by_sender = Coordinates(code, row), defaultdict[Offset, set[ir.Node]](set)
    sums: dict[tuple[Column, int], ir.Variable] = {}
    for store, path in stores.items():
        if (place := (store.column, store.slot)) not in sums:
            old = code.emit(ir.LoadField(store.args[1].type, *place, args=(row,)))
            sums[place] = code.variable(old)
        for sender in itertools.product(*(axis.senders() for axis in path)):
            by_sender[sender].add(store)

    def coordinate(i: int, c: int) -> ir.Value:
        if ratios[i].divisor > 1:
            return code.op("add", code.op("mul", own.plus(i, 0), ratios[i].divisor), c)
        return _quotient(code, own.plus(i, c), ratios[i].stride)

    def exists(i: int, c: int) -> Iterator[ir.Value]:
        x, (stride, _, divisor, *_) = own.plus(i, 0), ratios[i]
        stop = code.op(
            "add", code.op("mul", _size(code, program.table, i), stride), divisor - 1 - c
        )
        yield code.op("lt", x, _quotient(code, stop, divisor))
        yield from own.is_inside(i, -(c // divisor), 0)
        if stride > 1:
            rest = code.op("mod", x, stride) if stride == 3 else code.op("and", x, stride - 1)
            yield code.op("eq", rest, -c % stride)

    def copy(sender: Offset, part: ir.Block) -> None:
        def cell(node: ir.Cell) -> ir.Value | None:
            path = paths.get(node) if node.type is table and not shift_of(node) else None
            if path is None or any(a[:3:2] != b[:3:2] for a, b in zip(path, ratios, strict=True)):
                return None
            pairs = zip(path, sender, strict=True)
            return own.cell(tuple((c + x.shift) // x.divisor for x, c in pairs))

        def send(store: ir.StoreField, value: ir.Value) -> None:
            old = code.read(total := sums[store.column, store.slot])
            new = code.op(str(store.reduction), old, value)
            tests = list(exists(len(sender) - 1, sender[-1]))
            for i, axis in enumerate(stores[store]):
                tests += own.is_inside(i, axis.step - axis.least, axis.most - axis.step)
            code.assign(total, code.op("select", all_of(code, tests), new, old))

        args = tuple(itertools.starmap(coordinate, enumerate(sender)))
        given: dict[ir.Value, ir.Value] = {x: x for x in program.parameters}
        given[program.row] = code.emit(ir.Cell(program.table, args=args))
        _Sender(code, given, cell, send).block(part)

    for sender, chosen in by_sender.items():
        # These tests are the same for a whole line, so a branch skips most senders.
        of_line = [test for i, c in enumerate(sender[:-1]) for test in exists(i, c)]
        with code.when(all_of(code, of_line)) if of_line else contextlib.nullcontext():
            copy(sender, sliced(program, chosen))
    for place, total in sums.items():
        code.emit(ir.StoreField(*place, args=(row, code.read(total))))
    name = f"{program.name} on {table}"
    result = dataclasses.replace(program, name=name, row=row, body=code.body)
    return eliminate_dead_code(eliminate_common_values(result))
