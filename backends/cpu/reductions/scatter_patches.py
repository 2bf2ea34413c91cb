"""Scatters into a patch of neighbouring cells, as a particle deposits on a grid.

The values wait on the stack, and each lane in turn then updates its whole patch: one address leads
to all its cells, and small records in one line are updated together. A lane whose patch is
clamped or wrapped goes cell by cell. That is found out at run time, so `neighbourhood` only has to
make a good guess.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from relalg.backends.cpu import shuffles
from relalg.backends.cpu.access import CHUNK, Positions
from relalg.backends.cpu.arithmetic import element
from relalg.backends.cpu.footprints import Offsets
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I32, I64, LlvmValue, Spot, constant
from relalg.backends.cpu.reductions.accumulators import Accumulator, Window
from relalg.backends.needs import Word
from relalg.staging import ir


@dataclass
class Deposit:
    """What a vector of rows adds to one record each, by the number of the element."""

    key: ir.Value
    rows: Positions
    ready: Spot  # where all the values are known
    values: dict[int, LlvmValue] = field(default_factory=dict)


class _Piece(NamedTuple):
    """Adjacent elements of a line's records, which wait on the stack as a vector for each lane."""

    first: int
    length: int
    place: int  # in bytes, within a half of the stack area


class Patch:
    """The deposits of one mask of lanes, by their offsets from a common cell."""

    def __init__(self, lanes: Lanes, sums: Accumulator, cells: Mapping[Offsets, Deposit]) -> None:
        self._lanes, self._fn, self._sums = lanes, lanes.fn, sums
        self._cells = dict(sorted(cells.items()))
        self._size = sums.kind.dtype.itemsize
        self._order = {offsets: i for i, offsets in enumerate(cells)}  # of their last values
        lines: list[list[Offsets]] = []
        for at in self._cells:
            if lines and lines[-1][-1] == (*at[:-1], at[-1] - 1):
                lines[-1].append(at)
            else:
                lines.append([at])
        # One half of the area is filled while the updates in the other, from the last vector, wait.
        self._used = 4 * lanes.width  # by the patches' first positions
        self._half = -(-(self._used + len(cells) * sums.stride * lanes.width) // 64) * 64
        self._area = lanes.fn.variable(I64.times(8), 2 * self._half // 64)
        self._filling, self._waiting = (lanes.variable(constant(I64, 0)) for _ in range(2))
        self._lines = [(line, self._spill(line)) for line in lines]

    def _start(self, *, is_filling: bool) -> LlvmValue:
        fn, at = self._fn, self._fn.load(I64, self._filling)
        return fn.offset(self._area, at if is_filling else fn.binary("xor", at, self._half))

    def _spill(self, line: Sequence[Offsets]) -> list[_Piece]:
        """Transpose a line's values to the stack as soon as they are known, to free registers."""
        fn, sums, width = self._fn, self._sums, self._lanes.width
        pieces, first, total = [], 0, len(line) * sums.length
        while first < total:
            count = min(CHUNK // self._size, 1 << (total - first).bit_length() - 1)
            wanted = [divmod(k, sums.length) for k in range(first, first + count)]
            found = [self._cells[line[cell]].values.get(i) for cell, i in wanted]
            if any(found):
                latest = max((line[cell] for cell, _ in wanted), key=self._order.__getitem__)
                vectors = [value or sums.neutral(width) for value in found]
                place, self._used = self._used, self._used + count * width * self._size
                with fn.inserting(self._cells[latest].ready):
                    is_whole = count * self._size == CHUNK
                    mixed = (shuffles.transpose if is_whole else shuffles.interleave)(fn, vectors)
                    for i, vector in enumerate(mixed):
                        pointer = fn.offset(
                            self._start(is_filling=True), place + i * width * self._size
                        )
                        fn.do(f"store volatile {vector}, {pointer}, align {self._size}")
                pieces.append(_Piece(first, count, place))
            first += count
        return pieces

    def _shares(self, start: LlvmValue, lane: LlvmValue) -> dict[int, LlvmValue]:
        """Where a lane's vector would be in a piece at the `start`, by the piece's length."""
        fn, k, shares = self._fn, CHUNK // self._size, {}
        for count in sorted({piece.length for _, pieces in self._lines for piece in pieces}):
            if count == k:  # a transpose leaves lane `j * k + i` in chunk `j` of vector `i`
                vector = fn.binary("mul", fn.binary("and", lane, k - 1), self._lanes.width)
                within = fn.binary("add", vector, fn.binary("and", lane, -k))
            else:
                within = fn.binary("mul", lane, count)
            shares[count] = fn.offset(start, within, self._size)
        return shares

    def _load(self, piece: _Piece, share: LlvmValue, first: int, count: int) -> LlvmValue:
        fn = self._fn
        pointer = fn.offset(share, piece.place + (first - piece.first) * self._size)
        return fn.load(element(self._sums.kind).times(count if count > 1 else 0), pointer)

    def _distances(self) -> dict[Offsets, LlvmValue]:
        """How many positions each cell is after the first, if the patch is inside the grid."""
        fn, size, table = self._fn, self._lanes.arguments.size, self._sums.table
        origin, found = next(iter(self._cells)), {}
        for at in self._cells:
            total = constant(I64, at[0] - origin[0])
            for axis in range(1, table.axes):
                is_last = axis == table.axes - 1
                length = size(Word.PITCH, table) if is_last else size(Word.EXTENT, table, axis)
                total = fn.binary("add", fn.binary("mul", total, length), at[axis] - origin[axis])
            found[at] = fn.cast("sext", fn.cast("trunc", total, I32), I64)  # as it is compared
        return found

    def emit(self, mask: LlvmValue, window: Window) -> Callable[[], None]:
        """Update the records. Return what writes the code of the last vector's updates."""
        fn, lanes, base = self._fn, self._lanes, window.base
        with fn.inserting(lanes.invariants):
            distances = self._distances()
            ends = (
                functools.reduce(functools.partial(fn.intrinsic, way), distances.values())
                for way in ("smin", "smax")
            )
            steps, reach = (
                [lanes.splat(fn.cast("trunc", x, I32)) for x in numbers]
                for numbers in (distances.values(), ends)
            )
        origin, *others = (deposit.rows.vector for deposit in self._cells.values())
        whole = mask
        for rows, step in zip(others, steps[1:], strict=True):
            whole = fn.binary("and", whole, fn.compare("eq", fn.binary("sub", rows, origin), step))
        for step in reach:
            whole = fn.binary("and", whole, window.has(lanes, fn.binary("add", origin, step)))
        broken = fn.binary("xor", mask, whole)
        with fn.when(fn.any(broken), rarely=True):
            self._by_cell(broken, window)
        fn.store(origin, self._start(is_filling=True))
        self._by_line(base, distances)
        fn.store(lanes.bits(whole), self._waiting)
        fn.store(fn.binary("xor", fn.load(I64, self._filling), self._half), self._filling)
        return functools.partial(self._by_line, base, distances)

    def _spilled(self, vector: LlvmValue) -> LlvmValue:
        self._fn.store(vector, place := self._fn.variable(vector.type))
        return place

    def _by_line(self, base: LlvmValue, distances: Mapping[Offsets, LlvmValue]) -> None:
        """Make the updates that are waiting."""
        fn, sums, area = self._fn, self._sums, self._start(is_filling=False)
        with fn.inserting(self._lanes.invariants):
            starts = [fn.offset(base, distances[line[0]], sums.stride) for line, _ in self._lines]
        with self._lanes.each(fn.load(I64, self._waiting)) as lane:
            row = fn.cast("zext", fn.load(I32, fn.offset(area, lane, 4)), I64)
            shares, far = self._shares(area, lane), fn.binary("mul", row, sums.stride)
            for start, (_, pieces) in zip(starts, self._lines, strict=True):
                record = fn.offset(start, far)
                # Wider updates would overlap those of a near particle in part, and wait for them.
                for piece in pieces:
                    value = self._load(piece, shares[piece.length], piece.first, piece.length)
                    sums.reduce(self._lanes, fn.offset(record, piece.first * self._size), value)

    def _by_cell(self, mask: LlvmValue, window: Window) -> None:
        fn, sums, base = self._fn, self._sums, window.base
        places = {at: self._spilled(deposit.rows.vector) for at, deposit in self._cells.items()}
        with self._lanes.each(self._lanes.bits(mask)) as lane:
            shares = self._shares(self._start(is_filling=True), lane)
            for line, pieces in self._lines:
                for cell, at in enumerate(line):
                    row = fn.load(I32, fn.offset(places[at], lane, 4))
                    with fn.when(window.has(self._lanes, row)):
                        record = fn.offset(base, fn.cast("zext", row, I64), sums.stride)
                        for piece in pieces:
                            low = max(piece.first, cell * sums.length)
                            high = min(piece.first + piece.length, (cell + 1) * sums.length)
                            if low < high:
                                value = self._load(piece, shares[piece.length], low, high - low)
                                within = (low - cell * sums.length) * self._size
                                sums.reduce(self._lanes, fn.offset(record, within), value)
