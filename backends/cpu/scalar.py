"""Lowers a program of the kind "task" to scalar code, which has branches in place of masks.

Values are vectors of one lane, so that the arithmetic of kernels serves here too.
"""

from __future__ import annotations

from relalg.backends.cpu import global_arrays
from relalg.backends.cpu.arithmetic import element, from_memory, in_memory, to_memory
from relalg.backends.cpu.cells import VectorCells
from relalg.backends.cpu.common import BodyLowering, Services, poll
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I32, I64, PTR, LlvmValue, constant
from relalg.backends.memory import BLOCK
from relalg.backends.needs import Need, Word
from relalg.staging import ir
from relalg.staging.ir.types import Column, stored_as

_AT = ir.LoadFieldAt | ir.StoreFieldAt


class ScalarBody(BodyLowering):
    def __init__(
        self, lanes: Lanes, services: Services, program: ir.Program, row: LlvmValue
    ) -> None:
        super().__init__(lanes, services, VectorCells(lanes), row)
        self._mask = constant(lanes.bit, 1)
        self._values = {program.row: lanes.counting(row)}
        self._places: dict[ir.Variable | ir.LocalArray, LlvmValue] = {}
        self._ends: dict[ir.Label, str] = {}
        self._copies: dict[tuple[ir.Value, Column, int], tuple[Need, LlvmValue]] = {}
        for i, node in enumerate(program.parameters):
            self._values[node] = self._parameter(i, node)

    def _place(self, owner: ir.Variable) -> LlvmValue:
        if owner not in self._places:
            self._places[owner] = self._fn.variable(element(owner.type).times(1))
        return self._places[owner]

    def _index(self, index: ir.Value) -> LlvmValue:
        return self._fn.cast("zext", self._fn.extract(self._get(index), 0), I64)

    def _element(self, node: ir.LoadElement | ir.StoreElement) -> LlvmValue:
        array, kind = node.array, in_memory(element(node.array.type))
        if array not in self._places:
            self._places[array] = self._fn.variable(kind, array.length)
        return self._fn.offset(self._places[array], self._index(node.args[0]), kind.bits // 8)

    def _chosen(self, node: _AT, first: LlvmValue) -> LlvmValue:
        """Where the slot that an index chooses starts, given where the first does."""
        fn, arguments, index = self._fn, self._lanes.arguments, self._index(node.args[1])
        if (gap := arguments.gap(node.column, node.slots)) is None:
            return fn.load(PTR, fn.offset(arguments.addresses(node.column, node.slots), index, 8))
        return fn.offset(first, fn.binary("mul", index, gap))

    def _address(
        self, node: ir.LoadField | ir.StoreField | ir.Claim | ir.Prefetch | _AT
    ) -> LlvmValue:
        fn, number = self._fn, node.slots[0] if isinstance(node, _AT) else node.slot
        slot = self._lanes.arguments.slot(node.column, number)
        row, (offset, stride, lanes) = self._index(node.args[0]), slot.packing
        start = fn.offset(slot.base, offset * lanes)
        start = self._chosen(node, start) if isinstance(node, _AT) else start
        if lanes == 1:
            return fn.offset(start, row, stride)
        block = fn.offset(start, fn.binary("and", row, -BLOCK), stride)
        return fn.offset(block, fn.binary("and", row, BLOCK - 1), in_memory(slot.type).bits // 8)

    def block(self, nodes: ir.Block) -> None:
        with self._lanes.memory.scope():  # the addressing of cells shares what it has computed
            for node in nodes:
                args = list(map(self._get, node.args))
                if isinstance(node, ir.Value):
                    self._values[node] = self._compute(node, args)
                else:
                    self._statement(node, args)

    def _item(self, array: Need, index: LlvmValue) -> LlvmValue:
        fn = self._fn
        place = fn.offset(self._lanes.arguments.buffer(*array), fn.cast("zext", index, I64), 4)
        return fn.load(I32, place)

    def loop(
        self, node: ir.ForEach, first: LlvmValue, stop: LlvmValue, entries: Need | None
    ) -> None:
        """Loop over a range of positions, or of the items of `entries`."""
        fn = self._fn
        first, stop = (fn.cast("zext", bound, I64) for bound in (first, stop))
        copies = {}
        if entries is not None and entries[0] is Word.ENTRIES:  # only these are all of keys
            copies = self._lanes.layout.copies_for(node.inverse, entries)
        poll(self._lanes, self._services.budget, fn.binary("sub", stop, first))
        with fn.count(first, stop) as index:
            row = self._item(entries, index) if entries else fn.cast("trunc", index, I32)
            self._values[node.row] = self._lanes.splat(row)
            for slot, need in copies.items():
                self._copies[node.row, *slot] = need, index
            self.block(node.blocks[0])

    def _compute(self, node: ir.Value, args: list[LlvmValue]) -> LlvmValue:
        fn, lanes, kind = self._fn, self._lanes, element(node.type).times(1)
        match node:
            case ir.LoadGlobal():
                place = global_arrays.first_address(lanes, node, args, self._mask)
                return global_arrays.load(lanes, place, stored_as(node.type))
            case ir.Lookup():
                table, index = fn.module.table(in_memory(kind).times(0), node.numbers), args[0]
                index = fn.cast("zext", fn.extract(index, 0), I64)
                place = fn.offset(table, index, in_memory(kind).bits // 8)
                return from_memory(fn, fn.load(in_memory(kind), place), kind)
            case ir.Require():
                self._services.diagnostics.fail(
                    lanes, node, fn.compare("slt", args[0], 0), self._start, ()
                )
                return args[0]
            case ir.RowId() if not (rows := ir.table_of(node.args[0])).is_grid:
                if rows not in lanes.layout.renumbered:
                    return args[0]
                return lanes.splat(self._item((Word.ROW_IDS, rows), fn.extract(args[0], 0)))
            case ir.RowId():
                return self._cells.row_id(node.args[0], args[0])
            case ir.Cell():
                return self._cells.cell(node, args).vector
            case ir.LoadField() if copy := self._copies.get((node.args[0], node.column, node.slot)):
                return lanes.splat(self._item(*copy))  # of a key
            case ir.LoadField() | ir.LoadFieldAt():
                return from_memory(fn, fn.load(in_memory(kind), self._address(node)), kind)
            case ir.LoadElement():
                return from_memory(fn, fn.load(in_memory(kind), self._element(node)), kind)
        return self._common_value(node, args)

    def _statement(self, node: ir.Node, args: list[LlvmValue]) -> None:
        fn, lanes, services = self._fn, self._lanes, self._services
        match node:
            case ir.Assign():
                fn.store(args[0], self._place(node.variable))
            case ir.StoreField(reduction=None) | ir.StoreFieldAt(reduction=None):
                fn.store(to_memory(fn, args[-1]), self._address(node))
            case ir.StoreElement():
                fn.store(to_memory(fn, args[1]), self._element(node))
            case ir.Claim():
                pointer = self._address(node)
                old = fn.load(I32.times(1), pointer)
                fn.store(fn.binary("add", old, 1), pointer)
                fn.store(old, self._place(node.variable))
            case ir.Prefetch():
                fn.prefetch(self._address(node))
            case ir.StoreGlobal(reduction=None):
                fn.store(
                    to_memory(fn, args[-1]),
                    global_arrays.first_address(lanes, node, args, self._mask),
                )
            case ir.Pause():
                poll(lanes, services.budget)
            case ir.If():
                otherwise, after = fn.label(), fn.label()
                fn.jump_unless(fn.extract(args[0], 0), otherwise)
                self.block(node.blocks[0])
                fn.jump(after)
                fn.begin(otherwise)
                self.block(node.blocks[1])
                fn.fall_into(after)
            case ir.Scope():
                self._ends[node.label] = fn.label()
                self.block(node.blocks[0])
                fn.fall_into(self._ends[node.label])
            case ir.Leave():
                fn.jump(self._ends[node.label])
                fn.begin(fn.label())
            case ir.For():
                counter, head, after = fn.variable(args[0].type), fn.label(), fn.label()
                fn.store(args[0], counter)
                fn.fall_into(head)
                number = self._values[node.number] = fn.load(args[0].type, counter)
                goes_on = fn.compare("slt" if node.step > 0 else "sgt", number, args[1])
                fn.jump_unless(fn.extract(goes_on, 0), after)
                fn.store(fn.binary("add", number, node.step), counter)
                self.block(node.blocks[0])
                fn.jump(head)
                fn.begin(after)
            case ir.ForEach():
                target = fn.extract(args[0], 0)
                bounds = (target, fn.binary("add", target, 1))
                first, stop = (self._item((Word.STARTS, node.inverse), x) for x in bounds)
                self.loop(node, first, stop, (Word.ENTRIES, node.inverse))
            case ir.Loop():
                fn.fall_into(head := fn.label())
                self.block(node.blocks[0])
                fn.jump(head)
                fn.begin(fn.label())
            case _:
                self._common_statement(node, args)
