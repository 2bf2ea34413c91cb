"""Prefetches the own row's large fields, a little on each turn of the kernel's main loop.

Such a kernel computes for a long time on one block, and then moves many kilobytes at once. Without
this the processor and the memory would take turns to be idle.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from relalg.backends.cpu.flow import cost
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I64, LlvmValue, constant
from relalg.backends.memory import ALIGNMENT, BLOCK
from relalg.staging import ir
from relalg.staging.ir.types import Column

_AHEAD = 4096  # bytes, at least
_FEW_LINES, _MOST_LINES = 4, 32  # of the cache, on one turn


class Prefetcher:
    """`columns` are the fields that it fetches, on the turns of one loop."""

    def __init__(self, lanes: Lanes, program: ir.Program, start: LlvmValue) -> None:
        self._lanes, self._start, touched = lanes, start, Counter[Column]()
        for node, turns in _repeated(program.body, 1):
            if isinstance(node, ir.LoadFieldAt | ir.StoreFieldAt) and node.args[0] is program.row:
                touched[node.column] += turns if getattr(node, "reduction", None) is None else 0
        self.columns = [x for x, n in touched.items() if 2 * n >= len(x.slots) and self._stride(x)]
        lines = sum(map(self._stride, self.columns)) * lanes.width // ALIGNMENT
        self._loop, self._turns, block = None, 1, program.body
        while lines > _FEW_LINES * self._turns and (loops := list(_counted(block))):
            self._loop = loop = max(loops, key=lambda loop: cost((loop,)))
            self._turns, block = self._turns * len(loop.numbers or ()), loop.blocks[0]
        if self._loop is None or lines > _MOST_LINES * self._turns:
            self.columns = []
        if self.columns:
            self._turn = lanes.fn.variable(I64)
            lanes.fn.store(constant(I64, 0), self._turn)

    def _stride(self, column: Column) -> int:
        """The bytes of a row, if all its slots lie together."""
        places = dict(self._lanes.layout.slots)[column]
        (first, packing, _), (last, _, _) = places[0], places[-1]
        return packing.stride if first == last and packing.lanes else 0

    def on_turn(self, loop: ir.For) -> None:
        if loop is not self._loop or not self.columns:
            return
        fn, lanes = self._lanes.fn, self._lanes
        turn = fn.load(I64, self._turn)
        fn.store(fn.binary("add", turn, 1), self._turn)
        for base, stride in {
            lanes.arguments.slot(x, 0).base: self._stride(x) for x in self.columns
        }.items():
            step = math.ceil(lanes.width * stride / self._turns)
            ahead = math.ceil(_AHEAD / (BLOCK * stride)) * BLOCK * stride
            first = fn.offset(fn.offset(base, self._start, stride), turn, step)
            for distance in range(ahead, ahead + step, ALIGNMENT):
                fn.prefetch(fn.offset(first, distance), locality=2)


def _repeated(block: ir.Block, turns: int) -> Iterator[tuple[ir.Node, int]]:
    """Each node, with how often the counted loops round it run it."""
    for node in block:
        yield node, turns
        count = len(node.numbers or ()) if isinstance(node, ir.For) else 1
        for inner in node.blocks:
            yield from _repeated(inner, turns * max(count, 1))


def _counted(block: ir.Block) -> Iterator[ir.For]:
    """The outermost loops of a known length, but for those inside other loops."""
    for node in block:
        if isinstance(node, ir.For) and node.numbers:
            yield node
        elif isinstance(node, ir.If | ir.Scope):
            for inner in node.blocks:
                yield from _counted(inner)
