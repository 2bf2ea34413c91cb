"""Lowers what is the same in every lane: scalar arithmetic, broadcasts, and real branches.

Such code may run while no lane is on, and so on numbers that no check has passed. It therefore
clamps the indices that it cannot show to be in range, and enters no loop then.
"""

from __future__ import annotations

from abc import abstractmethod

import numpy as np

from relalg.backends.cpu import arithmetic, global_arrays
from relalg.backends.cpu.access import Slot
from relalg.backends.cpu.arithmetic import element, from_memory, in_memory
from relalg.backends.cpu.common import BodyLowering, poll
from relalg.backends.cpu.flow import cost
from relalg.backends.cpu.large_fields import Prefetcher
from relalg.backends.cpu.llvm import I1, I64, LlvmValue, constant
from relalg.backends.memory import BLOCK
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.analysis.indices import Indices
from relalg.staging.analysis.uniformity import Uniformity
from relalg.staging.ir.operations import evaluate
from relalg.staging.ir.types import Scalar, stored_as

_BRIEF = 1 << 16  # in operations: a loop that takes fewer need not listen for Ctrl-C
_TRUTHS = {constant(I1, x): x for x in (False, True)}


class UniformCode(BodyLowering):
    """The part of the vector lowering that handles uniform values and control flow.

    A uniform value has a vector like any other, which is equal in all lanes, on or off. An integer,
    a key or a Bool also has a scalar. LLVM drops whichever is not used.
    """

    _uniformity: Uniformity
    _indices: Indices
    _prefetcher: Prefetcher
    _scalars: dict[ir.Value, LlvmValue]
    _counters: dict[ir.Variable, LlvmValue]  # where the variables that are scalars are kept

    @abstractmethod
    def _block(self, block: ir.Block) -> None:
        """Lower a block for the lanes that are on."""

    def _is_scalar(self, thing: ir.Value | ir.Variable) -> bool:
        return self._uniformity.is_uniform(thing) and not stored_as(thing.type).is_float

    def _scalar(self, value: ir.Value) -> LlvmValue:
        if isinstance(value, ir.Const):
            return constant(element(value.type), value.value)
        if value in self._scalars:
            return self._scalars[value]
        return self._fn.extract(self._get(value), 0)

    def _counter(self, variable: ir.Variable) -> LlvmValue:
        if variable not in self._counters:
            self._counters[variable] = self._lanes.variable(constant(element(variable.type), 0))
        return self._counters[variable]

    def _index(self, index: ir.Value, count: int) -> LlvmValue:
        """A uniform index as 64 bits, which is in range even if no lane is on."""
        fn, number = self._fn, self._scalar(index)
        number = fn.cast("zext", number, I64)
        if self._indices.is_below(index, count):
            return number
        return fn.intrinsic("umin", number, constant(I64, count - 1))

    def _as_scalar(self, node: ir.Value) -> LlvmValue | None:
        """Compute a uniform value once for all lanes, where that is the better way."""
        fn, lanes, kind = self._fn, self._lanes, stored_as(node.type)
        if node in self._cells.uniform:
            return self._cells.scalar(node, self._scalar)
        match node:
            case ir.Op() if all(map(self._is_scalar, (node, *node.args))):
                args, source = map(self._scalar, node.args), stored_as(node.args[-1].type)
                if kind is Scalar.BOOL is source and (known := self._known_test(node)):
                    return known
                if node.name == "cast":
                    return arithmetic.convert(fn, next(args), source, kind)
                return arithmetic.operate(fn, node.name, source, *args)
            case ir.Read() if self._is_scalar(node):
                return fn.load(element(kind), self._counter(node.variable))
            case ir.Lookup():
                table = fn.module.table(in_memory(element(kind)), node.numbers)
                index = self._index(node.args[0], len(node.numbers))
                return self._fetch(node, fn.offset(table, index, kind.dtype.itemsize))
            case ir.LoadGlobal():
                pointer = global_arrays.address(lanes, node.register, node.slot)
                for (length, stride), value in zip(node.axes, node.args, strict=True):
                    pointer = fn.offset(pointer, self._index(value, length), 8 * stride)
                return self._fetch(node, pointer)
            case ir.LoadField():
                return self._from_one_row(node, lanes.arguments.slot(node.column, node.slot))
            case ir.RowId() if (owner := ir.table_of(node.args[0])) in lanes.layout.renumbered:
                return self._from_one_row(node, lanes.arguments.array(Word.ROW_IDS, owner))
        return None

    def _known_test(self, node: ir.Op) -> LlvmValue | None:
        """The result of logic on constants, as the tests that a grid's interior settles are."""
        args = [_TRUTHS.get(self._scalar(x)) for x in node.args]
        return None if None in args else constant(I1, evaluate(node, list(map(np.bool_, args))))

    def _fetch(self, node: ir.Value, pointer: LlvmValue) -> LlvmValue:
        kind = element(node.type)
        return from_memory(self._fn, self._fn.load(in_memory(kind), pointer), kind)

    def _assume_on(self) -> None:
        """Note that some lane is on, until the end of the open scope."""
        self._lanes.memory.note(("any", self._mask), constant(I1, 1))

    def _from_one_row(self, node: ir.Value, slot: Slot) -> LlvmValue:
        fn, (offset, stride, lanes), key = self._fn, slot.packing, node.args[0]
        is_on = self._lanes.memory.once(("any", self._mask), lambda: fn.any(self._mask))
        row = fn.select(is_on, self._scalar(key), 0)
        row, start = fn.cast("zext", row, I64), fn.offset(slot.base, offset * lanes)
        if lanes == 1:
            return self._fetch(node, fn.offset(start, row, stride))
        block = fn.offset(start, fn.binary("and", row, -BLOCK), stride)
        size = in_memory(slot.type).bits // 8
        return self._fetch(node, fn.offset(block, fn.binary("and", row, BLOCK - 1), size))

    def _branch(self, node: ir.If) -> None:
        fn, entering = self._fn, self._mask
        if (holds := _TRUTHS.get(self._scalar(node.args[0]))) is not None:
            self._block(node.blocks[not holds])
            return
        staying, after = fn.variable(entering.type), fn.label()
        labels = fn.label(), fn.label()
        fn.do(f"br {self._scalar(node.args[0])}, label %{labels[0]}, label %{labels[1]}")
        for label, block in zip(labels, node.blocks, strict=True):
            fn.begin(label)
            self._mask = entering
            with self._lanes.memory.scope():
                self._block(block)
            fn.store(self._mask, staying)
            fn.jump(after)
        fn.begin(after)
        self._mask = fn.load(entering.type, staying)

    def _counted(self, node: ir.For) -> None:
        """Lower a counted loop with uniform bounds. The test is at its end."""
        fn, lanes, entering = self._fn, self._lanes, self._mask
        first, stop = map(self._scalar, node.args)
        counter, going = fn.variable(first.type), fn.variable(entering.type)
        head, after, precedes = fn.label(), fn.label(), "slt" if node.step > 0 else "sgt"
        is_brief = node.numbers is not None and len(node.numbers) * cost(node.blocks[0]) < _BRIEF
        fn.store(first, counter)
        fn.store(entering, going)
        if not (is_brief and node.numbers):
            starts = fn.binary("and", fn.compare(precedes, first, stop), fn.any(entering))
            fn.jump_unless(starts, after)
        fn.fall_into(head)
        number = self._scalars[node.number] = fn.load(first.type, counter)
        self._values[node.number] = lanes.splat(number)
        self._prefetcher.on_turn(node)
        self._cells.track_counter(node, number)
        if self._uniformity.loses_rows(node):
            self._mask = fn.load(entering.type, going)
        with lanes.memory.scope():
            if not (is_brief and node.numbers):
                self._assume_on()
            self._block(node.blocks[0])
        fn.store(self._mask, going)
        fn.store(following := fn.binary("add nsw", number, node.step), counter)
        if not is_brief:
            poll(lanes, self._services.budget)
        goes_on = fn.compare(precedes, following, stop)
        if self._uniformity.loses_rows(node):
            goes_on = fn.binary("and", goes_on, fn.any(self._mask))
        fn.do(f"br {goes_on}, label %{head}, label %{after}")
        fn.begin(after)
        self._mask = fn.load(entering.type, going)
