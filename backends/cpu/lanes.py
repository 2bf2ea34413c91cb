"""The state that the parts of the lowering share while they write one function."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

from relalg.backends.cpu.access import Positions, VectorAccess
from relalg.backends.cpu.arguments import Arguments
from relalg.backends.cpu.footprints import Footprints
from relalg.backends.cpu.llvm import (
    I1,
    I8,
    I32,
    I64,
    PTR,
    LlvmModule,
    LlvmValue,
    Type,
    constant,
    constants,
)
from relalg.backends.device import SlowPath
from relalg.backends.layout import Layout
from relalg.backends.memory import BLOCK
from relalg.backends.needs import Need
from relalg.staging import ir
from relalg.staging.ir.types import Column


class Lanes:
    """The LLVM function being written, which runs one part of a launch, `width` rows at a time."""

    def __init__(
        self, module: LlvmModule, name: str, width: int, layout: Layout, needs: dict[Need, int]
    ) -> None:
        self.fn = fn = module.function(name, I32, [PTR, I64, I64, PTR])
        _, self.part, self.parts, self.context = fn.parameters
        self.width, self.layout = width, layout
        self.arguments = Arguments(fn, layout, needs)
        self.memory = VectorAccess(fn, width)
        self.is_widened = False  # it has more lanes than a register has for 32 bits
        self.bit = I1.times(width)
        self.no_lanes = constant(self.bit, 0)
        self.invariants = fn.spot()  # the insertion point for loop-invariant code
        self.slow_paths: list[SlowPath] = []
        self.footprints = Footprints()

    def slow(self, node: ir.Node, reason: str) -> None:
        """Record, for `explain`, why a node is not lowered the fast way."""
        self.slow_paths.append(SlowPath(node.position, reason))

    def splat(self, scalar: LlvmValue) -> LlvmValue:
        return self.fn.splat(scalar, self.width)

    def counting(self, first: LlvmValue) -> LlvmValue:
        """`first`, `first + 1`, ... in 32 bits."""
        start = self.splat(self.fn.cast("trunc", first, I32))
        return self.fn.binary("add", start, constants(I32, range(self.width)))

    def consecutive(
        self, start: LlvmValue, *, aligned: bool = True, streams: bool = False
    ) -> Positions:
        """The consecutive positions from `start`, one for each lane."""
        return Positions(self.counting(start), start, aligned, streams)

    def mask(self, bits: LlvmValue, start: LlvmValue) -> LlvmValue:
        """The lane mask of the vector at position `start`, taken from its block's 16-bit mask."""
        fn = self.fn
        if self.is_widened and self.width >= BLOCK:  # it lies in one run, or is cut short
            pair, lanes = fn.cast("bitcast", bits, I8.times(2)), range(self.width)
            each = constants(I8, [1 << lane % 8 for lane in lanes])
            halves = fn.shuffle(pair, pair, [lane // 8 % 2 for lane in lanes])
            return fn.compare("eq", fn.binary("and", halves, each), each)
        if self.width == BLOCK:
            return fn.cast("bitcast", bits, self.bit)
        # With no registers for masks, a cast would be done a bit at a time.
        first = fn.cast("trunc", fn.binary("and", start, BLOCK - 1), I32)
        ours = self.splat(fn.binary("lshr", fn.cast("zext", bits, I32), first))
        each = constants(I32, [1 << lane for lane in range(self.width)])
        return fn.compare("eq", fn.binary("and", ours, each), each)

    def first(self, count: LlvmValue) -> LlvmValue:
        """The mask of the first `count` lanes, for any count. Bytes compare the most at a time."""
        fn, (low, high) = self.fn, (constant(I64, end) for end in (0, self.width))
        count = fn.intrinsic("smin", fn.intrinsic("smax", count, low), high)
        numbers = constants(I8, range(self.width))
        return fn.compare("slt", numbers, self.splat(fn.cast("trunc", count, I8)))

    def bits(self, mask: LlvmValue) -> LlvmValue:
        return self.fn.cast("zext", self.fn.cast("bitcast", mask, Type(f"i{self.width}")), I64)

    @contextlib.contextmanager
    def each(self, bits: LlvmValue) -> Iterator[LlvmValue]:
        """Loop over the lanes whose bits are set."""
        fn, left = self.fn, self.fn.variable(I64)
        fn.store(bits, left)
        fn.fall_into(head := fn.label())
        bits = fn.load(I64, left)
        fn.jump_unless(fn.compare("ne", bits, 0), after := fn.label())
        fn.store(fn.binary("and", bits, fn.binary("sub", bits, 1)), left)
        yield fn.intrinsic("cttz", bits, constant(I1, 1))
        fn.jump(head)
        fn.begin(after)

    def variable(self, initial: LlvmValue) -> LlvmValue:
        place = self.fn.variable(initial.type)
        with self.fn.at_entry():
            self.fn.store(initial, place)
        return place

    def store(self, values: Mapping[tuple[Column, int], LlvmValue], rows: Positions) -> None:
        slots = {self.arguments.slot(*place): value for place, value in values.items()}
        self.memory.store(slots, rows, self.arguments.filled(list(values)))
