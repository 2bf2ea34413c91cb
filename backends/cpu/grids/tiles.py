"""Reads the neighbours of a sparse grid's cells with plain loads and shuffles.

A tile is one vector of a block's cells.
`staging/passes/sparse_cells.py` writes such a position as `tile * width + lane`. The lane is a
constant for each of our lanes, and so is its choice among a few tiles, which are scalars.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from relalg.backends.cpu.access import Positions, Slot
from relalg.backends.cpu.cells import VectorCells
from relalg.backends.cpu.flow import cost
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I32, I64, LlvmValue, constant
from relalg.backends.cpu.runs import WriteBody
from relalg.backends.memory import ALIGNMENT
from relalg.staging import ir
from relalg.staging.ir import operations
from relalg.staging.ir.sparse import SIZE

# Bytes. Blocks are mostly in C order, and this is to reach past the next layer of them.
_AHEAD = 512 << 10
_MOST_UNROLLED = 2000  # operations


class TileCells(VectorCells):
    """For the tile that begins at `start`. Its `place` in its block may be known."""

    def __init__(
        self, lanes: Lanes, program: ir.Program, start: LlvmValue, place: int | None
    ) -> None:
        super().__init__(lanes)
        self._start, self._low = start, lanes.width.bit_length() - 1
        self._numbers: dict[ir.Node, list[Any]] = {}  # the values that depend on the lane alone
        self._shifts: dict[ir.Node, int] = {}
        self._constants: dict[ir.Node, int] = {}
        for node in ir.walk(program.body):
            match node:
                case ir.Op(args=(ir.Op(name="cast", args=(program.row,)), ir.Const(value=k))):
                    if node.name == "shr" and k >= self._low:
                        self._shifts[node] = int(k)
                    elif node.name == "and" and k == lanes.width - 1:
                        self._numbers[node] = list(np.arange(lanes.width, dtype=np.int32))
                case ir.Op(name="shr", args=(x, ir.Const(value=k))) if x in self._shifts:
                    self._shifts[node] = self._shifts[x] + int(k)
                case ir.Op(name="and", args=(x, ir.Const(value=k))) if x in self._shifts:
                    if place is not None and 0 <= int(k) << self._shifts[x] < SIZE:
                        self._constants[node] = (place >> self._shifts[x]) & int(k)
                case ir.Op() if any(x in self._numbers for x in node.args):
                    self._evaluate(node)
        self.uniform |= {*self._shifts, *self._constants}

    def _evaluate(self, node: ir.Op) -> None:
        width = self._lanes.width
        args = [
            [x.value] * width if isinstance(x, ir.Const) else self._numbers.get(x, [])
            for x in node.args
        ]
        if all(args):
            self._numbers[node] = [operations.evaluate(node, x) for x in zip(*args, strict=True)]

    def scalar(self, node: ir.Value, scalar_of: Callable[[ir.Value], LlvmValue]) -> LlvmValue:
        if node in self._constants:
            return constant(I32, self._constants[node])
        return self._fn.cast("trunc", self._fn.binary("lshr", self._start, self._shifts[node]), I32)

    def shuffled(
        self, key: ir.Op, vector: LlvmValue, scalars: dict[ir.Value, LlvmValue]
    ) -> Positions | None:
        match key.args:
            case (
                ir.Op(name="or", args=(ir.Op(name="shl", args=(tile, ir.Const(value=k))), lane)),
            ):
                places = [int(x) for x in self._numbers.get(lane, ())]
                tiles = [self._tile(tile, i) for i in range(len(places))]
                is_inside = places and min(places) >= 0 and max(places) < self._lanes.width
                if is_inside and k == self._low and all(x in scalars for x in tiles):
                    sources = [scalars[x] for x in tiles]
                    return Positions(vector, load=functools.partial(self._load, sources, places))
        return None

    def _tile(self, tile: ir.Value, lane: int) -> ir.Value:
        while isinstance(tile, ir.Op) and tile.name == "select" and tile.args[0] in self._numbers:
            tile = tile.args[1 if self._numbers[tile.args[0]][lane] else 2]
        return tile

    def _load(
        self, tiles: list[LlvmValue], places: list[int], slot: Slot, _: Callable[[], LlvmValue]
    ) -> LlvmValue:
        fn, lanes, width = self._fn, self._lanes, self._lanes.width

        def rows(tile: LlvmValue) -> Positions:
            return lanes.consecutive(fn.binary("shl", fn.cast("zext", tile, I64), self._low))

        if lanes.layout.is_large:
            self._prefetch(slot)
        result, picks = None, places
        for tile in dict.fromkeys(tiles):
            found = lanes.memory.once(("tile", tile), functools.partial(rows, tile))
            values = lanes.memory.load(slot, found, None)
            picks = [width + places[i] if x == tile else picks[i] for i, x in enumerate(tiles)]
            result, picks = fn.shuffle(result or values, values, picks), list(range(width))
        assert result is not None
        return result

    def _prefetch(self, slot: Slot) -> None:
        """The neighbours ahead have gaps, at which the processor's own prefetcher gives up."""
        fn, (offset, stride, lanes) = self._fn, slot.packing
        first, size = (0, stride) if lanes == 1 else (offset * lanes, slot.type.bits // 8)

        def emit() -> None:
            here = fn.offset(slot.base, self._start, stride)
            for line in range(0, self._lanes.width * size, ALIGNMENT):
                fn.prefetch(fn.offset(here, _AHEAD + first + line), 2)

        self._lanes.memory.once(("ahead", slot.base, first), emit)


def _is_light_stencil(program: ir.Program, width: int) -> bool:
    loads = (x for x in ir.walk(program.body) if isinstance(x, ir.LoadField))
    reads_others = any(
        x.column.table is program.table and x.args[0] is not program.row for x in loads
    )
    has_loops = any(isinstance(x, ir.Loop | ir.ForEach | ir.Spread) for x in ir.walk(program.body))
    return reads_others and not has_loops and cost(program.body) * SIZE <= _MOST_UNROLLED * width


def tile_loops(
    lanes: Lanes, program: ir.Program, run: tuple[LlvmValue, ...], body: WriteBody
) -> None:
    """Loop over a run's tiles. A light stencil is unrolled over each whole block, so that it is a
    constant whether a neighbour is in the same block."""
    fn, (begin, end, bits) = lanes.fn, run
    low, skipped = end, constant(I64, 0)  # the positions in whole blocks

    def tile(start: LlvmValue, bits: LlvmValue, place: int | None = None) -> None:
        mask, is_full = lanes.mask(bits, start), fn.compare("eq", bits, -1)
        body(TileCells(lanes, program, start, place), start, mask, is_full)

    if _is_light_stencil(program, lanes.width):
        aligned = fn.binary("and", fn.binary("add", begin, SIZE - 1), -SIZE)
        low = fn.select(fn.compare("eq", bits, -1), fn.intrinsic("smin", aligned, end), end)
        skipped = fn.binary("and", fn.binary("sub", end, low), -SIZE)
        with fn.count(low, fn.binary("add", low, skipped), SIZE) as first:
            for place in range(0, SIZE, lanes.width):
                tile(fn.binary("add", first, place), constant(bits.type, -1), place)
    with fn.count(begin, fn.binary("sub", end, skipped), lanes.width) as i:
        tile(fn.select(fn.compare("slt", i, low), i, fn.binary("add", i, skipped)), bits)
