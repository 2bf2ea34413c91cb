"""Lowers a program to a shader, with one row for each thread."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from dataclasses import dataclass

import numpy as np

from relalg.backends.gpu import diagnostics
from relalg.backends.gpu.cells import ShaderCells
from relalg.backends.gpu.diagnostics import Site, Sites
from relalg.backends.gpu.driver import Capabilities
from relalg.backends.gpu.frame import ShaderBuilder
from relalg.backends.gpu.hoisting import Hoisted
from relalg.backends.gpu.unrolling import avoid_types, save_turns
from relalg.backends.layout import Layout
from relalg.backends.memory import BLOCK, PLANAR, TAILED_WORDS, SliceForm
from relalg.backends.needs import Need, Word
from relalg.staging import ir
from relalg.staging.analysis.bins import binned_slots
from relalg.staging.errors import DeviceError
from relalg.staging.ir.shaders import (
    Address,
    Bins,
    Contribute,
    FetchAdd,
    GlobalReduction,
    Put,
    Shader,
)
from relalg.staging.ir.types import Column, Scalar, Table, stored_as
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.descents import expand_descents
from relalg.staging.passes.expand import expand, expand_globals
from relalg.staging.passes.fma import contract
from relalg.staging.passes.pipeline import check_runnable, ir_pass
from relalg.staging.passes.promote import promote_own_fields
from relalg.staging.passes.registers import promote_globals
from relalg.staging.source import NOWHERE


@dataclass(frozen=True)
class LoweredShader:
    shader: Shader
    hoisted: Hoisted
    buffers: list[Need]
    numbers: list[Need]
    sites: Sites


def lower(program: ir.Program, layout: Layout, capabilities: Capabilities) -> LoweredShader:
    check_runnable(program)
    lacking = {Scalar.F64} if not capabilities.float64 else set()
    lacking |= {Scalar.I64, Scalar.U64} if not capabilities.int64 else set()
    plain = expand_descents(contract(program))
    plain = avoid_types(plain, lacking) if lacking else plain
    plain = save_turns(plain) if capabilities.cuts_loops else plain
    plain = expand(plain, lambda node: isinstance(node, ir.For) or _spans_buffers(node, layout))
    if not capabilities.long_atomics:  # a reduction into a fixed slot needs none
        long = {x.register for x in binned_slots(plain).values() if x.type.bits == 64}
        plain = expand_globals(plain, long.__contains__)
    promoted = _loading_early(promote_own_fields(promote_globals(plain)))
    hoisted = Hoisted(promoted, is_needed=bool(lacking))
    halved = set(itertools.compress(hoisted.program.parameters, hoisted.halved))
    _refuse(hoisted.program, halved, lacking, capabilities.adapter)
    body = _Body(hoisted.program, halved, layout)
    f, sites = body.frame, Sites(program.name, program.kind, program.table, tuple(body.sites))
    shader = f.shader(program.name, body.parameters)
    return LoweredShader(shader, hoisted, list(f.buffers), list(f.numbers), sites)


def _spans_buffers(node: ir.Node, layout: Layout) -> bool:
    """Whether an index chooses among several buffers, which no address can."""
    if not isinstance(node, ir.LoadFieldAt | ir.StoreFieldAt):
        return False
    places = dict(layout.slots)[node.column]
    return len({places[slot][0] for slot in node.slots}) > 1


@ir_pass
def _loading_early(program: ir.Program) -> ir.Program:
    """Load before its queries what a row reads of itself in them. A GPU's compiler would not."""
    loops = tuple(node for node in ir.walk(program.body) if isinstance(node, ir.ForEach))
    own = (n for n in ir.walk(loops) if isinstance(n, ir.LoadField) and n.args[0] is program.row)
    loads = tuple(map(dataclasses.replace, own))
    return (
        eliminate_common_values(dataclasses.replace(program, body=loads + program.body))
        if loads
        else program
    )


def _refuse(program: ir.Program, halved: set[ir.Input], lacking: set[Scalar], adapter: str) -> None:
    found = [
        (node.position, value.type)
        for node in (ir.walk(program.body) if lacking else ())
        for value in (node, *node.args)
        if isinstance(value, ir.Value) and value.type in lacking and value not in halved
    ]
    for position, kind in sorted(found, key=lambda use: use[0] is NOWHERE):
        raise DeviceError(
            f"{program.name} computes in {kind}, which {adapter} does not have\n"
            f"{position.quote()}\nUse 32-bit types there, or another device"
        )


class _Body:
    def __init__(self, program: ir.Program, halved: set[ir.Input], layout: Layout) -> None:
        self.frame = f = ShaderBuilder()
        self._parts: dict[ir.Value, list[ir.Input]] = {
            x: list(map(ir.Input, [Scalar.U32] * 2 if x in halved else [stored_as(x.type)]))
            for x in program.parameters
        }
        self.parameters = [part for parts in self._parts.values() for part in parts]
        self.sites: list[Site] = []
        self._program, self._layout, self._cells = program, layout, ShaderCells(f)
        self._values: dict[ir.Value, ir.Value] = {x: parts[0] for x, parts in self._parts.items()}
        self._variables: dict[ir.Variable, ir.Variable] = {}
        self._arrays: dict[ir.LocalArray, ir.LocalArray] = {}
        self._slots = dict(layout.slots)
        self._binned = binned_slots(program)
        self._owners: dict[int, tuple[Column, int]] = {}
        with f.scope() as self._end, contextlib.ExitStack() as loops:
            f.test_predicate(self._end)
            if layout.in_turn:
                turn, _ = loops.enter_context(f.count(f.const(0), f.number(Word.TURNS)))
            row = f.integer(turn, Word.BLOCKS) if layout.in_turn else self._own_row()
            self._values[program.row] = row
            if program.table.is_grid:
                self._cells.remember(program.table, row)
            self._block(program.body)

    def _own_row(self) -> ir.Value:
        f = self.frame
        row = f.variable(f.thread)
        with f.when(f.op("ne", f.number(Word.IS_SPARSE), 0)):
            entry, lane = f.block_and_lane(f.thread)
            block, mask = (
                f.fetch(Scalar.I32, Address(f.binding(Word.BLOCKS), offset, (8,)), entry)
                for offset in (0, 4)
            )
            f.leave_if(_is_hole(f, mask, lane), self._end)
            f.assign(row, f.op("add", f.op("mul", block, BLOCK), lane))
        return f.read(row)

    def _get(self, value: ir.Value) -> ir.Value:
        if isinstance(value, ir.Const):
            return self.frame.const(value.value, value.type)
        return self._values[value]

    def _variable(self, variable: ir.Variable) -> ir.Variable:
        return self._variables.setdefault(variable, ir.Variable(stored_as(variable.type)))

    def _slot(
        self, node: ir.LoadField | ir.StoreField | ir.Claim
    ) -> tuple[Address, *tuple[ir.Value, ...]]:
        return self._slot_at(node.column, node.slot, self._get(node.args[0]))

    def _slot_at(
        self, column: Column, slot: int, row: ir.Value
    ) -> tuple[Address, *tuple[ir.Value, ...]]:
        buffer, packing, _ = self._slots[column][slot]
        binding = self.frame.binding(Word.COLUMN, *self._owners.setdefault(buffer, (column, slot)))
        size = stored_as(column.slots[slot]).dtype.itemsize
        if packing.lanes == PLANAR:
            plane = self.frame.number(Word.PLANE, column.table)
            return Address(binding, 0, (packing.offset, size)), plane, row
        return self.frame.slot(binding, packing, size, row)

    def _indexed_slot(
        self, node: ir.LoadFieldAt | ir.StoreFieldAt, row: ir.Value, index: ir.Value
    ) -> tuple[Address, *tuple[ir.Value, ...]]:
        """The address of the lowest slot, with one more term that leads to the chosen one."""
        f, size = self.frame, stored_as(node.column.slots[node.slots[0]]).dtype.itemsize
        packings = [self._slots[node.column][slot][1] for slot in node.slots]
        offsets = np.array([packing.offset for packing in packings])
        lowest = self._slot_at(node.column, node.slots[int(offsets.argmin())], row)
        address, terms = lowest[0], lowest[1:]
        steps, gap = (offsets - offsets.min()) // size, size
        if steps[-1] and (steps == np.arange(len(steps)) * steps[1]).all():
            gap *= int(steps[1])
        else:
            index = f.emit(ir.Lookup(Scalar.I32, tuple(steps.astype(np.int32)), args=(index,)))
        if packings[0].lanes == PLANAR:  # counted in blocks, so that the term fits 32 bits
            blocks, _ = f.block_and_lane(f.number(Word.PLANE, node.column.table))
            index = f.op("mul", index, blocks)
        scales = *address.scales, gap * (packings[0].lanes or BLOCK)
        return Address(address.binding, address.offset, scales), *terms, index

    def _array(self, array: ir.LocalArray) -> ir.LocalArray:
        return self._arrays.setdefault(array, ir.LocalArray(stored_as(array.type), array.length))

    def _register(self, node: ir.LoadGlobal | ir.StoreGlobal) -> Address:
        scales = tuple(8 * stride for _, stride in node.axes)
        return Address(self.frame.binding(Word.REGISTER, node.register), 8 * node.slot, scales)

    def _block(self, block: ir.Block) -> None:
        for node in block:
            args = list(map(self._get, node.args))
            if isinstance(node, ir.Value):
                self._values[node] = self._compute(node, args)
            else:
                self._statement(node, args)

    def _nested(self, block: ir.Block) -> ir.Block:
        with self.frame.block() as nodes:
            self._block(block)
        return tuple(nodes)

    def _compute(self, node: ir.Value, args: list[ir.Value]) -> ir.Value:
        f, kind = self.frame, stored_as(node.type)
        match node:
            case ir.Op(name="cast"):
                return f.cast(args[0], kind)
            case ir.Op():
                return f.op(node.name, *args, to=kind)
            case ir.Read():
                return f.read(self._variable(node.variable))
            case ir.LoadField():
                return f.fetch(kind, *self._slot(node))
            case ir.LoadFieldAt():
                return f.fetch(kind, *self._indexed_slot(node, *args))
            case ir.LoadElement():
                return f.element(self._array(node.array), args[0])
            case ir.LoadGlobal():
                return f.fetch(kind, self._register(node), *args)
            case ir.Lookup():
                return f.emit(ir.Lookup(kind, node.numbers, args=tuple(args)))
            case ir.Require():
                with f.when(f.op("lt", args[0], 0)):
                    self._log(node)
                return args[0]
            case ir.RowId():
                return self._row_id(ir.table_of(node.args[0]), args[0])
            case ir.Extent():
                return f.number(Word.EXTENT, node.table, node.axis)
            case ir.Coordinate():
                return self._cells.coordinates(ir.table_of(node.args[0]), args[0])[node.axis]
        assert isinstance(node, ir.Cell)
        return self._cells.cell(ir.table_of(node), args)

    def _row_id(self, table: Table, row: ir.Value) -> ir.Value:
        if table.is_grid:
            return self._cells.row_id(table, row)
        is_moved = table in self._layout.renumbered
        return self.frame.integer(row, Word.ROW_IDS, table) if is_moved else row

    def _statement(self, node: ir.Node, args: list[ir.Value]) -> None:
        f = self.frame
        match node:
            case ir.Assign():
                f.assign(self._variable(node.variable), args[0])
            case ir.StoreField():
                f.put(*self._slot(node), args[1], reduction=node.reduction)
            case ir.StoreFieldAt():
                f.put(*self._indexed_slot(node, *args[:2]), args[2], reduction=node.reduction)
            case ir.StoreElement():
                f.set_element(self._array(node.array), *args)
            case ir.Claim():
                address, *terms = self._slot(node)
                old = f.emit(FetchAdd(Scalar.I32, address, "add", args=(*terms, f.const(1))))
                f.assign(self._variable(node.variable), old)
            case ir.Append():
                self._append(node, *args)
            case ir.StoreGlobal(reduction=None):
                f.put(self._register(node), *args)
            case ir.StoreGlobal() if node in self._binned:
                self._tally(node, args)
            case ir.StoreGlobal():
                assert node.reduction is not None
                total = GlobalReduction(
                    self._register(node), stored_as(args[0].type), node.reduction
                )
                f.emit(Contribute(total, args=(args[0],)))
            case ir.Print() | ir.Fail():
                self._log(node)
            case ir.ForEach():
                self._for_each(node, args[0])
            case ir.Spread():
                self._spread(node, args)
            case ir.Leave():
                f.emit(ir.Leave(node.label))
            case ir.Scope():
                f.emit(ir.Scope(node.label, blocks=(self._nested(node.blocks[0]),)))
            case ir.If() | ir.Loop():
                f.emit(type(node)(args=tuple(args), blocks=tuple(map(self._nested, node.blocks))))

    def _tally(self, node: ir.StoreGlobal, args: list[ir.Value]) -> None:
        f, (register, kind, how, slots) = self.frame, self._binned[node]
        address = Address(f.binding(Word.REGISTER, register), 8 * slots.start, (8,))
        at: ir.Value = f.const(node.slot - slots.start)
        for (_, stride), index in zip(node.axes, args, strict=False):
            at = f.op("add", f.op("mul", index, stride), at)
        f.emit(Put(address, how, Bins(address, len(slots), kind, how), args=(at, args[-1])))

    def _spread(self, node: ir.Spread, args: list[ir.Value]) -> None:
        f, (first, stop, *others) = self.frame, args
        with contextlib.ExitStack() as loops:
            if others:
                turn, _ = loops.enter_context(f.count(f.const(0), f.const(len(args) // 2)))
                for i, (a, b) in enumerate(zip(others[::2], others[1::2], strict=True), 1):
                    test = f.op("eq", turn, i)
                    first, stop = f.op("select", test, a, first), f.op("select", test, b, stop)
            self._values[node.number], _ = loops.enter_context(f.count(first, stop))
            self._block(node.blocks[0])

    def _append(self, node: ir.Append, room: ir.Value, limit: ir.Value, *values: ir.Value) -> None:
        f = self.frame
        counter = Address(f.binding(Word.REGISTER, node.counter))
        index = f.emit(FetchAdd(Scalar.I32, counter, "add", args=(f.const(1),)))
        # Each thread passes the limit only once, so the count stays within 32 bits.
        f.leave_if(f.op("lt", f.cast(limit, Scalar.U32), f.cast(index, Scalar.U32)), self._end)
        with f.when(f.op("lt", index, room)):
            for slot, value in enumerate(values):
                f.put(*self._slot_at(node.column, slot, index), value)

    def _log(self, site: Site) -> None:
        values: diagnostics.Shown = [
            self._parts.get(x) or (self._get(x),) for x in diagnostics.shown(site)
        ]
        row_id = self._row_id(self._program.table, self._values[self._program.row])
        write = diagnostics.log_line if isinstance(site, ir.Print) else diagnostics.log_failure
        write(self.frame, len(self.sites), row_id, values)
        self.sites.append(site)
        if not isinstance(site, ir.Print):
            self.frame.emit(ir.Leave(self._end))

    def _for_each(self, node: ir.ForEach, target: ir.Value) -> None:
        f, inverse = self.frame, node.inverse
        form = self._layout.form_of(inverse) if node.args[0] is self._program.row else None
        if form is SliceForm.PLAIN:
            block, lane = f.block_and_lane(target)
            first, stop = (f.integer(block, Word.SLICES, inverse, offset=k) for k in (0, 4))
            with f.count(first, stop) as (referrers, done):
                self._referrer(node, referrers, lane, done)
        elif form is not None:
            block, lane = f.block_and_lane(target)
            record = f.op("mul", block, TAILED_WORDS)
            first, middle = (f.integer(record, Word.SLICES, inverse, offset=k) for k in (0, 4))
            own = f.op("add", record, lane)
            tail, stop = (f.integer(own, Word.SLICES, inverse, offset=k) for k in (4, 8))
            depth, _ = f.block_and_lane(f.op("sub", middle, first))
            with f.count(f.op("neg", depth), f.op("sub", stop, tail)) as (k, done):
                in_slice = f.op("add", f.op("add", middle, lane), f.op("mul", k, BLOCK))
                position = f.op("select", f.op("lt", k, 0), in_slice, f.op("add", tail, k))
                self._referrer(node, *f.block_and_lane(position), done)
        else:
            first, stop = (f.integer(target, Word.STARTS, inverse, offset=k) for k in (0, 4))
            with f.count(first, stop) as (entry, _):
                self._values[node.row] = f.integer(entry, Word.ENTRIES, inverse)
                self._block(node.blocks[0])

    def _referrer(self, node: ir.ForEach, block: ir.Value, lane: ir.Value, done: ir.Label) -> None:
        f = self.frame
        masks = Address(f.binding(Word.MASKS, node.inverse.table), 0, (2,))
        mask = f.cast(f.fetch(Scalar.U16, masks, block), Scalar.I32)
        f.leave_if(_is_hole(f, mask, lane), done)  # a row's referrers leave no gaps
        self._values[node.row] = f.op("add", f.op("mul", block, BLOCK), lane)
        self._block(node.blocks[0])


def _is_hole(f: ShaderBuilder, mask: ir.Value, lane: ir.Value) -> ir.Value:
    return f.op("eq", f.op("and", f.op("shr", mask, lane), 1), 0)
