"""Lowers the loop over a query's rows, for one vector of the rows that they refer to."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Iterator

from relalg.backends.cpu.access import Positions
from relalg.backends.cpu.common import BodyLowering, poll
from relalg.backends.cpu.flow import leaves
from relalg.backends.cpu.llvm import I16, I32, I64, LlvmValue, constant
from relalg.backends.memory import BLOCK
from relalg.backends.needs import Word
from relalg.staging import ir


class QueryLoops(BodyLowering):
    """The part of the vector lowering that handles `ForEach`."""

    _program: ir.Program
    _runs: dict[ir.Value, Positions]

    @abstractmethod
    def _block(self, block: ir.Block) -> None:
        """Lower a block for the lanes that are on."""

    def _for_each(self, node: ir.ForEach) -> None:
        fn, lanes = self._fn, self._lanes
        sliced = node.args[0] is self._program.row and node.inverse in lanes.layout.sliced
        going = fn.variable(self._mask.type)
        fn.store(self._mask, going)
        with (self._slices if sliced else self._csr)(node, going) as (rows, present):
            self._values[node.row], self._runs[node.row] = rows.vector, rows
            self._mask = present
            self._block(node.blocks[0])
            if leaves(node.blocks[0]):
                left = fn.binary("xor", present, self._mask)
                fn.store(fn.binary("xor", fn.load(left.type, going), left), going)
        self._mask = fn.load(lanes.bit, going)

    @contextlib.contextmanager
    def _slices(self, node: ir.ForEach, going: LlvmValue) -> Iterator[tuple[Positions, LlvmValue]]:
        """Loop over the referrers of each lane's row, where they are stored as sliced ELL."""
        fn, lanes, buffer = self._fn, self._lanes, self._lanes.arguments.buffer
        bounds = fn.offset(
            buffer(Word.SLICES, node.inverse), fn.binary("udiv", self._start, BLOCK), 4
        )
        first, stop = (fn.cast("zext", fn.load(I32, fn.offset(bounds, k)), I64) for k in (0, 4))
        lane = fn.binary("and", self._start, BLOCK - 1) if lanes.width < BLOCK else constant(I64, 0)
        with fn.count(first, stop) as block, lanes.memory.scope():
            bits = fn.load(I16, fn.offset(buffer(Word.MASKS, node.inverse.table), block, 2))
            present = fn.binary("and", fn.load(lanes.bit, going), lanes.mask(bits, self._start))
            start = fn.binary("add", fn.binary("mul", block, BLOCK), lane)
            yield lanes.consecutive(start, streams=True), present
        poll(lanes, self._services.budget, fn.binary("sub", stop, first))

    @contextlib.contextmanager
    def _csr(self, node: ir.ForEach, going: LlvmValue) -> Iterator[tuple[Positions, LlvmValue]]:
        """Loop over the referrers of each lane's row, through the inverse's CSR."""
        fn, lanes, array = self._fn, self._lanes, self._lanes.arguments.array
        target = Positions(self._get(node.args[0]))
        first, stop = (
            lanes.memory.load(array(Word.STARTS, node.inverse, offset=k), target, self._mask)
            for k in (0, 4)
        )
        cursor, head, after = fn.variable(first.type), fn.label(), fn.label()
        fn.store(first, cursor)
        fn.fall_into(head)
        index = fn.load(first.type, cursor)
        present = fn.binary("and", fn.load(lanes.bit, going), fn.compare("slt", index, stop))
        fn.jump_unless(fn.any(present), after)
        with lanes.memory.scope():
            entries = array(Word.ENTRIES, node.inverse)
            yield Positions(lanes.memory.load(entries, Positions(index), present)), present
        fn.store(fn.select(present, fn.binary("add", index, 1), index), cursor)
        poll(lanes, self._services.budget)
        fn.jump(head)
        fn.begin(after)
