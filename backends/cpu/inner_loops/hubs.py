"""Emits the sharing of a hub's query loops among threads.

A block whose rows have a large share of all referrers comes first in every part. Each part runs the
kernel as far as its last loop, takes a piece of each long row, and saves its sums. After a barrier,
one more part runs the block to the end, with the short rows and with those sums.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from relalg.backends.cpu.arithmetic import element, from_memory, in_memory, operate, to_memory
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I64, LlvmValue, constant
from relalg.backends.layout import Layout
from relalg.backends.memory import BLOCK, SliceForm
from relalg.backends.needs import Word
from relalg.staging import ir
from relalg.staging.analysis.accumulation import PURE, Sums, sums_of, uses_in
from relalg.staging.ir.operations import exact_identity
from relalg.staging.ir.types import stored_as

_REPEATABLE = *PURE, ir.Assign, ir.If, ir.Scope, ir.Leave


class HubWord(IntEnum):
    """The words that the hubs' buffer starts with. The saved sums follow."""

    BLOCKS = 0
    PIECES = 1


class Split(NamedTuple):
    """A program's loops that can be run in pieces."""

    loops: dict[ir.Node, Sums]
    length: int  # of the start of the body, which holds them

    @property
    def size(self) -> int:
        """The bytes that a piece of one block saves. It is never zero."""
        return 8 * BLOCK * max(sum(map(len, self.loops.values())), 1)


def split_of(program: ir.Program, layout: Layout) -> Split | None:
    """Loops can be split if they only reduce, none needs another's sums, and the code around them
    has no effect that would be repeated.

    `hoist_reads` must have run, so that a loop reads no other loop's variable itself.
    """
    ends = [i + 1 for i, top in enumerate(program.body) if has_query(top)]
    if not ends or program.kind != "rows" or program.table.is_grid:
        return None
    nodes, uses = list(_outside_loops(program.body[: ends[-1]])), uses_in(program.body)
    queries = [node for node in nodes if isinstance(node, ir.ForEach)]
    if all(layout.form_of(loop.inverse) is SliceForm.PLAIN for loop in queries):
        return None
    loops = dict[ir.Node, Sums]()
    partial = set[ir.Node | ir.Variable]()  # what a piece gets wrong, since its sums are partial
    for node in nodes:
        if isinstance(node, ir.ForEach):
            sums, used = sums_of(node, uses), (x for n in ir.walk(node.blocks[0]) for x in n.args)
            if sums is None or node.args[0] is not program.row or not partial.isdisjoint(used):
                return None
            loops[node] = sums
            partial.update(sums)
        elif not isinstance(node, _REPEATABLE):
            return None
        elif not partial.isdisjoint([node.variable] if isinstance(node, ir.Read) else node.args):
            if node.blocks and len(loops) < len(queries):  # it decides whether a later loop runs
                return None
            partial.add(node.variable if isinstance(node, ir.Assign) else node)
    return Split(loops, ends[-1])


def has_query(top: ir.Node) -> bool:
    return any(isinstance(node, ir.ForEach) for node in ir.walk((top,)))


def _outside_loops(block: ir.Block) -> Iterator[ir.Node]:
    for node in block:
        yield node
        for inner in () if isinstance(node, ir.ForEach) else node.blocks:
            yield from _outside_loops(inner)


class Pieces:
    """What one vector of rows does about hubs."""

    def __init__(self, lanes: Lanes, split: Split) -> None:
        fn, head = lanes.fn, lanes.arguments.buffer(Word.HUBS)
        self._lanes, self.split = lanes, split
        with fn.at_entry():
            blocks, self._count = (fn.load(I64, fn.offset(head, 8 * word)) for word in HubWord)
        passed = lanes.variable(constant(I64, 0))
        before = fn.load(I64, passed)
        fn.store(fn.binary("add", before, lanes.width), passed)
        self._is_hub = fn.compare("slt", before, fn.binary("mul", blocks, BLOCK))
        self._is_last = fn.compare("eq", lanes.part, self._count)
        self.is_piece = fn.binary("and", self._is_hub, fn.binary("xor", self._is_last, 1))
        self._saved, self._before = fn.offset(head, 8 * len(HubWord)), before
        self._numbers = {
            place: number
            for number, place in enumerate((x, v) for x, sums in split.loops.items() for v in sums)
        }

    def share(self, first: LlvmValue, stop: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
        """This part's share of a range, or of one for each lane."""
        fn, part = self._lanes.fn, self._lanes.part
        places = [fn.variable(first.type) for _ in range(2)]
        for value, place in zip((first, stop), places, strict=True):
            fn.store(value, place)
        with fn.when(self._is_hub, rarely=True):

            def like_first(number: LlvmValue) -> LlvmValue:
                narrow = fn.cast("trunc", number, first.type.times(0))
                return self._lanes.splat(narrow) if first.type.lanes else narrow

            each = fn.binary("udiv", fn.binary("sub", stop, first), like_first(self._count))
            each = fn.binary("add", each, 1)
            for i, place in enumerate(places):  # so the last part's is empty
                number = like_first(fn.intrinsic("umin", fn.binary("add", part, i), self._count))
                bound = fn.binary("add", first, fn.binary("mul", each, number))
                fn.store(fn.intrinsic("umin", bound, stop), place)
        return fn.load(first.type, places[0]), fn.load(first.type, places[1])

    def turns(self, first: LlvmValue, stop: LlvmValue, whole: int) -> tuple[LlvmValue, LlvmValue]:
        """This part's share of a slice, whose first blocks stay `whole` for the last part."""
        fn = self._lanes.fn
        middle = fn.intrinsic("smin", fn.binary("add", first, whole), stop)
        begin, end = self.share(middle, stop)
        end = fn.select(self._is_last, middle, end)
        return fn.select(self.is_piece, begin, first), end

    @contextlib.contextmanager
    def around(
        self, loop: ir.ForEach, places: dict[ir.Variable, LlvmValue], mask: LlvmValue
    ) -> Iterator[None]:
        """Save the sums of a piece of the enclosed loop, or take in those of every piece."""
        fn, width, sums = self._lanes.fn, self._lanes.width, self.split.loops[loop]
        kinds = {variable: element(variable.type).times(width) for variable in sums}
        with fn.when(self.is_piece, rarely=True):
            for variable, reduction in sums.items():
                number = exact_identity(reduction, stored_as(variable.type))
                fn.store(constant(kinds[variable], number), places[variable])
        yield
        with fn.when(self.is_piece, rarely=True):
            for variable, vector in kinds.items():
                value = to_memory(fn, fn.load(vector, places[variable]))
                fn.store(value, self._address(loop, variable, self._lanes.part))
        is_finishing = fn.binary("and", self._is_hub, self._is_last)
        with fn.when(is_finishing, rarely=True), fn.count(constant(I64, 0), self._count) as piece:
            for variable, vector in kinds.items():
                saved = fn.load(in_memory(vector), self._address(loop, variable, piece))
                old, share = fn.load(vector, places[variable]), from_memory(fn, saved, vector)
                new = operate(fn, sums[variable], stored_as(variable.type), old, share)
                fn.store(fn.select(mask, new, old), places[variable])

    def _address(self, loop: ir.Node, variable: ir.Variable, piece: LlvmValue) -> LlvmValue:
        fn, width = self._lanes.fn, self._lanes.width
        row = fn.binary(
            "add", fn.binary("mul", self._before, self._count), fn.binary("mul", piece, width)
        )
        record = fn.offset(self._saved, row, self.split.size // BLOCK)
        return fn.offset(record, 8 * width * self._numbers[loop, variable])
