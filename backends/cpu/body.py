"""Lowers a program's body for one vector of rows. Control flow becomes masks (if-conversion)."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from relalg.backends.cpu import arithmetic, global_arrays, unchecked_stores
from relalg.backends.cpu.access import Positions, Slot
from relalg.backends.cpu.arithmetic import element
from relalg.backends.cpu.cells import VectorCells
from relalg.backends.cpu.common import Services, poll
from relalg.backends.cpu.elements import Elements, written_in_place
from relalg.backends.cpu.flow import cost
from relalg.backends.cpu.grids import streams
from relalg.backends.cpu.grids.narrow import store_by_blocks
from relalg.backends.cpu.hoisting import Level
from relalg.backends.cpu.inner_loops.descents import Descents
from relalg.backends.cpu.inner_loops.queries import QueryLoops
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.large_fields import Prefetcher
from relalg.backends.cpu.llvm import LlvmValue, constant
from relalg.backends.cpu.sweep_stores import SweepStores
from relalg.backends.memory import BLOCK, Packing
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.analysis.indices import Indices
from relalg.staging.analysis.uniformity import Uniformity
from relalg.staging.ir.types import Column, Table, stored_as

_WORTH_SKIPPING = 24  # in operations: less than this is cheaper to run than to branch around
_MOST_SKIPS = 24  # of one block's rest. LLVM's time to allocate registers grows with their cube


class VectorBody(QueryLoops, Elements, Descents):
    def __init__(
        self,
        lanes: Lanes,
        services: Services,
        cells: VectorCells,
        program: ir.Program,
        start: LlvmValue,
    ) -> None:
        super().__init__(lanes, services, cells, start)
        self._program = program
        self._own = lanes.consecutive(start, streams=not program.table.is_grid)
        self._values = {program.row: self._own.vector}
        self._runs: dict[ir.Value, Positions] = {program.row: self._own}
        self._invariant: set[ir.Value] = set()
        self._places: dict[ir.Variable | ir.Label, LlvmValue] = {}
        self._uniformity, self._indices = Uniformity(program, cells.uniform), Indices(program.body)
        self._scalars, self._counters, self._arrays, self._moved = {}, {}, {}, {}
        self._swept = SweepStores(lanes, program)
        self._in_place, self._waiting = written_in_place(program) - self._swept.columns, {}
        self._ends: dict[ir.Label, str] = {}
        self._written = global_arrays.kept_in_memory(program)
        self._streams = streams.Streams(lanes, program, start)
        self._stores: dict[tuple[Column, int], LlvmValue] = {}

    def write(self, mask: LlvmValue, is_full: LlvmValue) -> None:
        fn, lanes = self._fn, self._lanes
        self._mask = self._first_mask = mask
        self._head = fn.spot()
        self._prefetcher = Prefetcher(lanes, self._program, self._start)
        with fn.inserting(lanes.invariants):
            for i, node in enumerate(self._program.parameters):
                self._hoisted(node, self._parameter(i, node))
        with lanes.memory.scope(), self._after_hubs() as rest:
            self._block(rest)
            if self._stores and not self._services.late.take(self._stores, self._start, mask):
                self._store_own(mask, is_full)

    def _store_own(self, mask: LlvmValue, is_full: LlvmValue) -> None:
        fn, lanes = self._fn, self._lanes
        if lanes.width > BLOCK:
            with fn.when(fn.binary("xor", is_full, 1), rarely=True):
                store_by_blocks(lanes, self._stores, self._start, mask)
                fn.jump(after := fn.label())
                fn.begin(fn.label())
            self._streams.store(self._stores, self._own)
            fn.fall_into(after)
            return
        places = {place: fn.variable(value.type) for place, value in self._stores.items()}
        for place, value in self._stores.items():
            fn.store(value, places[place])
        with fn.when(fn.binary("xor", is_full, 1), rarely=True), lanes.memory.scope():
            for place, value in self._stores.items():
                old = lanes.memory.load(lanes.arguments.slot(*place), self._own, None)
                fn.store(fn.select(mask, value, old), places[place])
        values = {p: fn.load(v.type, places[p]) for p, v in self._stores.items()}
        self._streams.store(values, self._own)

    def _hoisted(self, node: ir.Value, value: LlvmValue) -> None:
        self._values[node] = value
        if node not in self._scalars and self._is_scalar(node):
            self._scalars[node] = self._fn.extract(value, 0)
        self._invariant.add(node)
        self._cells.track_uniform(node, value, Level.LAUNCH)

    def _rows(self, key: ir.Value) -> Positions:
        return self._runs.get(key) or Positions(self._get(key))

    def _within_reach(self, key: ir.Value) -> Positions:
        """The rows of a key, made safe to load.

        With no lane on, items that are far ahead may be past their array's spare bytes.
        """
        fn, rows = self._fn, self._rows(key)
        match key:
            case ir.Op(args=(_, ir.Const(value=step))) if rows.start is not None and step > BLOCK:
                return Positions(rows.vector, fn.select(fn.any(self._mask), rows.start, 0))
        return rows

    def _block(self, block: ir.Block) -> None:
        outer, self._moved = self._moved, dict(self._moved)
        next_skip, done = 0, self._cells.shared(block, self._start, self._define, self._values)
        with contextlib.ExitStack() as stack:
            for i, node in enumerate(block):
                self._streams.prefetch(node)
                if node in done:
                    continue
                if isinstance(node, ir.Value):
                    self._define(node)
                elif not node.blocks:
                    self._statement(node)
                else:
                    self._flush()
                    self._compound(node)
                    may_skip = i >= next_skip and self._uniformity.loses_rows(node)
                    if may_skip and self._is_worth_skipping(block[i + 1 : i + 65]):
                        next_skip = i + len(block) // _MOST_SKIPS
                        stack.enter_context(self._unless_idle())
            self._flush()
        self._moved = outer

    def _is_worth_skipping(self, block: ir.Block) -> bool:
        least = _WORTH_SKIPPING * (4 if self._lanes.is_widened else 1)  # it is more seldom idle
        return cost(block, least + 1) > least

    @contextlib.contextmanager
    def _unless_idle(self) -> Iterator[None]:
        """Skip the enclosed code when no lane is on."""
        fn = self._fn
        after = fn.variable(self._mask.type)
        fn.store(self._mask, after)
        with fn.when(fn.any(self._mask)), self._lanes.memory.scope():
            self._assume_on()
            yield
            fn.store(self._mask, after)
        self._mask = fn.load(self._mask.type, after)

    def _define(self, node: ir.Value) -> None:
        is_steady = isinstance(node, ir.LoadGlobal) and node.register not in self._written
        fixed = (
            isinstance(node, ir.Extent)
            or (is_steady and not node.args)
            or (
                isinstance(node, ir.Op)
                and all(isinstance(arg, ir.Const) or arg in self._invariant for arg in node.args)
            )
        )
        if fixed:
            with self._fn.inserting(self._lanes.invariants):
                self._hoisted(node, self._compute(node))
        else:
            self._values[node] = self._compute(node)
            if not self._cells.track(node) and node in self._scalars:
                self._cells.track_uniform(node, self._scalars[node])
            if isinstance(node, ir.Op):
                self._track_run(node)

    def _track_run(self, op: ir.Op) -> None:
        """Record the rows that need no gather: `row + constant`, and a choice of two neighbours."""
        regular = self._cells.regular
        match op:
            case ir.Op(name="select", args=(test, a, b)) if isinstance(op.type, Table):
                self._runs.pop(op, None)
                regular.discard(op)
                if all(x in regular or x is self._program.row for x in (a, b)):
                    self._runs[op] = self._lanes.memory.either(
                        self._get(test), self._rows(a), self._rows(b)
                    )
                    regular.add(op)
            case ir.Op(name="cast") if rows := self._cells.shuffled(
                op, self._values[op], self._scalars
            ):
                self._runs[op] = rows
            case ir.Op(name="add", args=(row, ir.Const(value=step))) if row is self._program.row:
                start = self._fn.binary("add", self._start, int(step))
                self._runs[op] = Positions(self._values[op], start)

    def _compute(self, node: ir.Value) -> LlvmValue:
        fn, lanes, args = self._fn, self._lanes, list(map(self._get, node.args))
        kind = stored_as(node.type)
        self._scalars.pop(node, None)  # a query loop's body may be lowered twice
        if isinstance(node, ir.LoadField | ir.LoadFieldAt):
            self._swept.before_load(node.column)
        if self._uniformity.is_uniform(node) and (scalar := self._as_scalar(node)):
            self._scalars[node] = scalar
            return lanes.splat(scalar)
        match node:
            case ir.LoadElement():
                return self._load_element(node)
            case ir.LoadFieldAt():
                return self._load_slot(node)
            case ir.LoadField() if node.column in self._in_place:
                return self._load_slot(node)
            case ir.LoadField():
                slot = lanes.arguments.slot(node.column, node.slot)
                slot, rows = self._copy_of(node) or (slot, self._within_reach(node.args[0]))
                value = lanes.memory.load(slot, rows, self._mask)
                if isinstance(node.type, Table):
                    self._runs[node] = Positions(value, home=lanes.memory.side_by_side(slot, rows))
                return value
            case ir.LoadGlobal() if node.axes and node.register not in self._written:
                return global_arrays.gather(lanes, node, args, self._mask)
            case ir.LoadGlobal():
                pointer = global_arrays.first_address(lanes, node, args, self._mask)
                return lanes.splat(fn.extract(global_arrays.load(lanes, pointer, kind), 0))
            case ir.Lookup():
                spare = (0,) * 16  # a lane loads 16 bytes
                base = fn.module.table(arithmetic.in_memory(element(kind)), node.numbers + spare)
                table = Slot(base, Packing(0, kind.dtype.itemsize, 1), element(kind))
                return lanes.memory.load(table, Positions(args[0]), self._mask)
            case ir.Require():
                missing = fn.binary("and", self._mask, fn.compare("slt", args[0], 0))
                self._services.diagnostics.fail(lanes, node, missing, self._start, (), self._owner)
                self._runs[node] = self._rows(node.args[0])
                return args[0]
            case ir.RowId():
                return self._row_id(node.args[0])
            case ir.Cell():
                self._runs[node] = self._cells.cell(node, args)
                return self._runs[node].vector
        return self._common_value(node, args)

    def _row_id(self, key: ir.Value) -> LlvmValue:
        lanes, table = self._lanes, ir.table_of(key)
        if table.is_grid:
            return self._cells.row_id(key, self._get(key))
        if table not in lanes.layout.renumbered:
            return self._get(key)
        ids = lanes.arguments.array(Word.ROW_IDS, table)
        return lanes.memory.load(ids, self._rows(key), self._mask)

    def _place(self, owner: ir.Variable | ir.Label) -> LlvmValue:
        if owner not in self._places:
            lanes = self._lanes
            kind = element(owner.type) if isinstance(owner, ir.Variable) else lanes.bit
            self._places[owner] = self._fn.variable(kind.times(lanes.width))
            with self._fn.inserting(
                self._head
            ):  # a fresh start, so that no vector waits for the last
                self._fn.store(constant(kind.times(lanes.width), 0), self._places[owner])
        return self._places[owner]

    def _statement(self, node: ir.Node) -> None:
        fn, lanes, services, mask = self._fn, self._lanes, self._services, self._mask
        args = list(map(self._get, node.args))
        match node:
            case ir.Assign() if self._is_scalar(node.variable):
                fn.store(self._scalar(node.args[0]), self._counter(node.variable))
                fn.store(args[0], self._place(node.variable))  # for loops that go lane by lane
            case ir.Assign():
                place, value = self._place(node.variable), args[0]
                if mask != self._first_mask and self._uniformity.needs_mask(node):
                    value = fn.select(mask, value, fn.load(value.type, place))
                fn.store(value, place)
            case ir.StoreElement():
                self._store_element(node)
            case ir.StoreField() | ir.StoreFieldAt() if node.column in self._swept.columns:
                store = (
                    self._swept.add if isinstance(node, ir.StoreField) else self._swept.store_now
                )
                store(node.column, self._slot_of(node), self._rows(node.args[0]), args[-1], mask)
            case ir.StoreField() | ir.StoreFieldAt() if node.column in self._in_place:
                self._store_slot(node)
            case ir.StoreFieldAt():
                self._reduce_slot(node)
            case ir.StoreField(reduction=None) if node.args[0] is not self._program.row:
                unchecked_stores.store(
                    lanes, lanes.arguments.slot(node.column, node.slot), *args, mask=mask
                )
            case ir.Claim():
                place, slot = (
                    self._place(node.variable),
                    lanes.arguments.slot(node.column, node.slot),
                )
                old = unchecked_stores.claim(lanes, slot, args[0], mask)
                fn.store(fn.select(mask, old, fn.load(old.type, place)), place)
            case ir.Prefetch():
                slot = lanes.arguments.slot(node.column, node.slot)
                if slot.packing.lanes == 1:
                    record = lanes.memory.addresses(slot.base, args[0], slot.packing.stride)
                    for lane in range(lanes.width):
                        fn.prefetch(record(lane))
            case ir.Append():
                services.logs.append(node, args, mask)
            case ir.StoreField(reduction=None):
                self._stores[node.column, node.slot] = args[1]
            case ir.StoreField() if self._uniformity.is_uniform(node.args[0]):
                services.scatter.add_all(node, self._scalar(node.args[0]), args[1], mask)
            case ir.StoreField():
                services.scatter.add(node, self._rows(node.args[0]), args[1], mask)
            case ir.StoreGlobal(reduction=None):  # in a scalar step, whose row is in lane 0
                with fn.when(fn.any(mask)):
                    stored = arithmetic.to_memory(fn, fn.extract(args[-1], 0))
                    fn.store(stored, global_arrays.first_address(lanes, node, args, mask))
            case ir.StoreGlobal(axes=(_, *_)) if all(
                map(self._uniformity.is_uniform, node.args[:-1])
            ):
                pairs = zip(node.args, node.axes, strict=False)
                indices = [self._index(index, length) for index, (length, _) in pairs]
                services.reductions.bins.add_to_one(node, indices, args[-1], mask)
            case ir.Leave():
                self._flush()
                place = self._place(node.label)
                fn.store(fn.binary("or", fn.load(mask.type, place), mask), place)
                if self._uniformity.is_uniform(node):
                    fn.jump(self._ends[node.label])
                    fn.begin(fn.label())
                else:
                    self._mask = lanes.no_lanes
            case _:
                self._common_statement(node, args)

    def _flush(self) -> None:
        super()._flush()
        self._swept.flush()

    def _compound(self, node: ir.Node) -> None:
        fn, entering = self._fn, self._mask
        self._swept.before_compound(node)
        match node:
            case ir.If() if self._uniformity.is_uniform(node):
                self._branch(node)
            case ir.If():
                test, ends = self._get(node.args[0]), []
                for block, side in zip(node.blocks, (test, fn.binary("xor", test, 1)), strict=True):
                    self._mask = fn.binary("and", entering, side)
                    costly = self._is_worth_skipping(block)
                    with self._unless_idle() if costly else self._lanes.memory.scope():
                        self._block(block)
                    ends.append(self._mask)
                self._mask = fn.binary("or", *ends)
            case ir.Scope():
                place = self._place(node.label)
                fn.store(self._lanes.no_lanes, place)
                self._ends[node.label] = fn.label()
                with self._lanes.memory.scope():
                    self._block(node.blocks[0])
                fn.store(fn.binary("or", self._mask, fn.load(entering.type, place)), place)
                fn.fall_into(self._ends[node.label])
                self._mask = fn.load(entering.type, place)
            case ir.For():
                self._counted(node)
            case ir.Descent():
                self._descent(node)
            case ir.Loop():
                self._loop(node)
            case ir.ForEach():
                self._for_each(node)
            case ir.Spread():
                self._spread(node)
        if not self._uniformity.loses_rows(node):
            self._mask = entering

    def _loop(self, node: ir.Loop) -> None:
        fn = self._fn
        going, head, after = fn.variable(self._mask.type), fn.label(), fn.label()
        fn.store(self._mask, going)
        if self._uniformity.loses_rows(node):
            fn.fall_into(head)
            self._mask = fn.load(self._mask.type, going)
            fn.jump_unless(fn.any(self._mask), after)
        else:  # all lanes leave together, by a jump
            fn.jump_unless(fn.any(self._mask), after)
            fn.fall_into(head)
        with self._lanes.memory.scope():
            self._block(node.blocks[0])
        fn.store(self._mask, going)
        poll(self._lanes, self._services.budget)
        fn.jump(head)
        fn.begin(after)
        self._mask = self._lanes.no_lanes
