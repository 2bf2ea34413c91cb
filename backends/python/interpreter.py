"""Runs a program one row after another, in the order of their ids, with NumPy's scalars."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from relalg.backends.commands import Task
from relalg.backends.device import Device, Launch, failure, parameter_struct
from relalg.backends.grid import GridAddressing
from relalg.backends.memory import BLOCK, Data, Selection
from relalg.backends.signals import held_back
from relalg.staging import ir
from relalg.staging.ir import operations
from relalg.staging.ir.operations import OPERATIONS
from relalg.staging.ir.types import NO_ROW, Column, Inverse, Register, Scalar, Table, stored_as
from relalg.staging.ir.unit import UNIT
from relalg.staging.passes.pipeline import check_runnable
from relalg.staging.tracing.text import render


class PythonDevice(Device):
    name = "python"
    optimises = False

    def bind(self, task: Task, data: Data) -> Launch:
        check_runnable(task.program)
        form, meter = parameter_struct(task.program), data.meter(task.program.name, task.traffic)
        pauses = any(isinstance(node, ir.Pause) for node in ir.walk(task.program.body))

        def run(*numbers: Any) -> None:
            start, parameters = time.perf_counter_ns(), form.unpack(form.pack(*numbers))
            with held_back() if pauses else contextlib.nullcontext(lambda: None) as pause:
                _Run(task.program, data, parameters, pause).over(task)
            meter.words[0] += time.perf_counter_ns() - start, 1

        return run

    def bind_range(self, program: ir.Program, data: Data) -> Launch:
        return lambda count, *numbers: self.bind(Task.bare(program, count), data)(*numbers)

    def describe(self) -> str:
        return "a plain interpreter, for checking and debugging"


def evaluate(block: ir.Block) -> list[ir.Const]:
    """The operands of the last node of a block that touches no store."""
    *body, last = block
    program = ir.Program("", ir.Input(UNIT), (), block, "scalar")
    run = _Run(program, cast("Data", None), (), lambda: None)
    with np.errstate(all="ignore"):
        run._block(tuple(body))
    return [x if isinstance(x, ir.Const) else ir.Const(x.type, run._values[x]) for x in last.args]


def _slot_at(node: ir.LoadFieldAt | ir.StoreFieldAt, index: Any) -> int:
    assert index >= 0
    return node.slots[int(index)]


def _slot(node: ir.LoadGlobal | ir.StoreGlobal, indices: list[Any]) -> int:
    slot = node.slot
    for (length, stride), index in zip(node.axes, indices, strict=False):
        assert 0 <= index < length, f"the index from {node.position} was not checked"
        slot += int(index) * stride
    return slot


class _Run:
    def __init__(
        self,
        program: ir.Program,
        data: Data,
        parameters: tuple[Any, ...],
        pause: Callable[[], None],
    ) -> None:
        self._program, self._data, self._pause = program, data, pause
        self._values: dict[object, Any] = {
            node: stored_as(node.type).dtype.type(value)
            for node, value in zip(program.parameters, parameters, strict=True)
        }
        self._views: dict[tuple[Column, int], NDArray[Any]] = {}
        self._referrers: dict[Inverse, dict[int, list[int]]] = {}
        self._reduced: dict[tuple[Register, int], Any] = {}

    def over(self, task: Task) -> None:
        rows = task.rows.positions()
        with np.errstate(all="ignore"):
            for position in rows if task.in_turn else self._in_order(self._program.table, rows):
                self._values[self._program.row] = np.int32(position)
                self._block(self._program.body)
            for place, total in self._reduced.items():
                self._global(*place)[0] = total

    def _in_order(self, table: Table, positions: NDArray[Any]) -> list[int]:
        ids = self._data.rows(table).ids_at(positions)
        return [int(position) for position in positions[np.argsort(ids)]]

    def _row_id(self, table: Table, position: int) -> Any:
        return np.int32(self._data.rows(table).ids_at(np.array([position]))[0])

    def _view(self, column: Column, slot: int) -> NDArray[Any]:
        if (column, slot) not in self._views:
            self._views[column, slot] = self._data.places(column)[slot].view()
        return self._views[column, slot]

    def _global(self, register: Register, slot: int) -> NDArray[Any]:
        return self._data.register(register).data[8 * slot :].view(register.slots[slot].dtype)

    def _referrers_of(self, inverse: Inverse, target: int) -> list[int]:
        """The referrers of a row, found by a scan so that storage's indices are checked too."""
        if inverse not in self._referrers:
            masks = self._data.rows(inverse.table).masks.data.view(np.uint16)
            every = Selection(np.arange(len(masks), dtype=np.int32), masks).positions()
            found = self._referrers[inverse] = {}
            for position in self._in_order(inverse.table, every):
                for key in {int(self._view(*k)[divmod(position, BLOCK)]) for k in inverse.keys}:
                    found.setdefault(key, []).append(position)
        return self._referrers[inverse].get(int(target), [])

    def _block(self, block: ir.Block) -> ir.Label | None:
        """Return the label that is being left, if any."""
        values = self._values
        for node in block:
            args = [arg.value if isinstance(arg, ir.Const) else values[arg] for arg in node.args]
            if isinstance(node, ir.Value):
                values[node] = self._compute(node, args)
            elif node.blocks or isinstance(node, ir.Leave):
                leaving = self._control(node, args)
                if leaving is not None:
                    return leaving
            else:
                self._effect(node, args)
        return None

    def _control(self, node: ir.Node, args: list[Any]) -> ir.Label | None:
        leaving = None
        match node:
            case ir.Leave():
                return node.label
            case ir.If():
                return self._block(node.blocks[0 if args[0] else 1])
            case ir.Scope():
                leaving = self._block(node.blocks[0])
                return None if leaving is node.label else leaving
            case ir.For():
                for number in range(int(args[0]), int(args[1]), node.step):
                    self._values[node.number] = stored_as(node.number.type).dtype.type(number)
                    if (leaving := self._block(node.blocks[0])) is not None:
                        break
            case ir.Descent():
                self._descend(node, -1, *map(int, args))
            case ir.Loop():
                while leaving is None:
                    leaving = self._block(node.blocks[0])
            case ir.ForEach():
                for row in self._referrers_of(node.inverse, args[0]):
                    self._values[node.row] = np.int32(row)
                    if (leaving := self._block(node.blocks[0])) is not None:
                        break
            case ir.Spread():
                for first, stop in zip(args[::2], args[1::2], strict=True):
                    for self._values[node.number] in np.arange(first, stop, dtype=np.int32):
                        if (leaving := self._block(node.blocks[0])) is not None:
                            return leaving
        return leaving

    def _descend(self, node: ir.Descent, at: int, first_leaf: int, entries: int) -> None:
        values, arity, children = self._values, node.arity, []
        values[node.is_entry] = at >= first_leaf
        first = arity * (at - first_leaf if at >= first_leaf else at + 1)
        stop = entries if at >= first_leaf else first_leaf - (-entries // arity)
        for number in range(first, min(first + arity, stop)):
            values[node.child] = values[node.entry] = np.int32(number)
            self._block(node.blocks[0])
            if at < first_leaf:
                children.append((values[node.bound], number))
        for bound, child in sorted(children):
            if bound <= values[node.limit]:
                self._descend(node, child, first_leaf, entries)

    def _compute(self, node: ir.Value, args: list[Any]) -> Any:
        match node:
            case ir.Op():
                return operations.evaluate(node, args)
            case ir.Read():
                return self._values[node.variable]
            case ir.LoadField():
                return self._view(node.column, node.slot)[divmod(args[0], BLOCK)]
            case ir.LoadFieldAt():
                return self._view(node.column, _slot_at(node, args[1]))[divmod(args[0], BLOCK)]
            case ir.LoadElement():
                return self._values[node.array, int(args[0])]
            case ir.LoadGlobal():
                return self._global(node.register, _slot(node, args))[0]
            case ir.Lookup():
                return node.numbers[args[0]]
            case ir.Require():
                if args[0] == NO_ROW:
                    self._fail(node, [])
                return args[0]
            case ir.RowId():
                return self._row_id(ir.table_of(node.args[0]), args[0])
            case ir.Extent():
                return np.int32(self._data.rows(node.table).shape[node.axis])
            case ir.Coordinate():
                cell = self._grid(ir.table_of(node.args[0])).cell_at(args[0])
                return np.int32(cell[node.axis])
        return np.int32(self._grid(ir.table_of(node)).position_of_cell(list(map(int, args))))

    def _grid(self, table: Table) -> GridAddressing:
        grid = self._data.rows(table).grid
        assert grid is not None
        return grid

    def _effect(self, node: ir.Node, args: list[Any]) -> None:
        match node:
            case ir.Assign():
                self._values[node.variable] = args[0]
            case ir.StoreElement():
                assert 0 <= args[0] < node.array.length
                self._values[node.array, int(args[0])] = args[1]
            case ir.StoreField() | ir.StoreFieldAt():
                slot = node.slot if isinstance(node, ir.StoreField) else _slot_at(node, args[1])
                view, where = self._view(node.column, slot), divmod(args[0], BLOCK)
                combine = OPERATIONS[node.reduction] if node.reduction else None
                view[where] = combine(view[where], args[-1]) if combine else args[-1]
            case ir.Claim():
                view, where = self._view(node.column, node.slot), divmod(args[0], BLOCK)
                self._values[node.variable] = view[where]
                view[where] += 1
            case ir.Append():
                counter, (room, _, *item) = self._global(node.counter, 0), args
                for slot, value in enumerate(item if counter[0] < room else ()):
                    self._view(node.column, slot)[divmod(counter[0], BLOCK)] = value
                counter[0] += 1
            case ir.StoreGlobal(reduction=None):
                self._global(node.register, _slot(node, args))[0] = args[-1]
            case ir.StoreGlobal():
                assert node.reduction is not None
                place = node.register, _slot(node, args)
                total = self._reduced.get(place, self._global(*place)[0])
                if node.reduction == "add" and node.args[-1].type is Scalar.F32:
                    total = np.float64(total)
                self._reduced[place] = OPERATIONS[node.reduction](total, args[-1])
            case ir.Pause():
                self._pause()
            case ir.Print():
                sys.stdout.write(render(node.template, args))
            case ir.Fail():
                self._fail(node, args)

    def _fail(self, node: ir.Fail | ir.Require, shown: list[Any]) -> None:
        program = self._program
        row_id = self._row_id(program.table, self._values[program.row])
        raise failure(program.name, program.kind, program.table, row_id, node, shown)
