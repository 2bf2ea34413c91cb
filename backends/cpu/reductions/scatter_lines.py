"""Scatters into cells that keep in step with a kernel's own, as a stencil's do, by whole vectors.

The deposits on one line of the grid are shifted in registers and added up, so that no load overlaps
part of the last store. Lanes that are out of step are found at run time, and go one by one.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from relalg.backends.cpu.access import Positions
from relalg.backends.cpu.arithmetic import operate
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import I32, I64, LlvmValue
from relalg.backends.cpu.reductions.accumulators import Accumulator, Window

OVERREACH = 3  # blocks: how far from a deposit records may be written back unchanged
_MOST_CLAMPED = 2  # the farthest offset whose clamped lanes stay in vectors


class Shift(NamedTuple):
    """The deposits at one offset along a line. Their accumulators have one slot each."""

    offset: int
    rows: Positions
    values: dict[Accumulator, LlvmValue]

    @property
    def leader(self) -> LlvmValue | None:
        return self.rows.leader or self.rows.start

    def landings(self, *, wraps: bool) -> range:
        """The offsets at which its lanes are looked for: clamping leaves some nearer."""
        if self.leader or wraps or abs(self.offset) > _MOST_CLAMPED:
            return range(self.offset, self.offset + 1)
        return range(min(self.offset, 0), max(self.offset, 0) + 1)


def update_line(
    lanes: Lanes, shifts: Sequence[Shift], mask: LlvmValue, windows: Mapping[Accumulator, Window]
) -> None:
    """Make deposits whose offsets are less than a vector apart."""
    fn, width, every = lanes.fn, lanes.width, {x: None for shift in shifts for x in shift.values}
    window, table = windows[next(iter(every))], next(iter(every)).table
    landings = [shift.landings(wraps=table.periodic[-1]) for shift in shifts]
    starts = _cover([offset for offsets in landings for offset in offsets], width)
    origin = _origin(lanes, min(shifts, key=lambda shift: abs(shift.offset)))
    ends = [fn.binary("add", origin, k) for k in (starts[0], starts[-1] + width - 1)]
    tests, in_step = [window.has(lanes, end) for end in ends], list[dict[int, LlvmValue]]()
    for shift, offsets in zip(shifts, landings, strict=True):
        if shift.leader:
            tests.append(fn.compare("eq", _origin(lanes, shift), origin))
            in_step.append({shift.offset: mask})
        else:
            moved = fn.binary("sub", shift.rows.vector, lanes.counting(origin))
            in_step.append({k: fn.binary("and", mask, fn.compare("eq", moved, k)) for k in offsets})
    found = [_fold(lanes, "or", masks.values()) for masks in in_step]
    fits = _fold(lanes, "and", [*tests, fn.any(_fold(lanes, "or", found))])
    with fn.when(fits):
        for sums in every:
            terms = [
                (offset - starts[0], fn.select(chosen, shift.values[sums], sums.neutral(width)))
                for shift, masks in zip(shifts, in_step, strict=True)
                for offset, chosen in (masks.items() if sums in shift.values else ())
            ]
            record = fn.offset(windows[sums].base, fn.cast("zext", ends[0], I64), sums.stride)
            _reduce(lanes, sums, record, terms)
    has_strays = fn.any(fn.binary("xor", mask, _fold(lanes, "and", found)))
    with fn.when(fn.binary("or", fn.binary("xor", fits, 1), has_strays)):
        for shift, chosen in zip(shifts, found, strict=True):
            left = fn.binary("xor", mask, fn.select(fits, chosen, 0))
            ours = fn.binary("and", left, window.has(lanes, shift.rows.vector))
            with lanes.each(lanes.bits(ours)) as lane:
                row = fn.cast("zext", fn.extract(shift.rows.vector, lane), I64)
                for sums, value in shift.values.items():
                    record = fn.offset(windows[sums].base, row, sums.stride)
                    sums.reduce(lanes, record, fn.extract(value, lane))


def _origin(lanes: Lanes, shift: Shift) -> LlvmValue:
    """Where lane 0 would deposit at no offset, judged by a lane that a line's start leaves be."""
    fn, lane = lanes.fn, min(max(-shift.offset, 0), lanes.width - 1)
    if shift.leader:
        return fn.binary("sub", fn.cast("trunc", shift.leader, I32), shift.offset)
    return fn.binary("sub", fn.extract(shift.rows.vector, lane), lane + shift.offset)


def _cover(offsets: Sequence[int], width: int) -> range:
    """Where the vectors start that cover those at some offsets. Several are aligned."""
    low, high = min(offsets), max(offsets)
    return range(low if low == high else low // width * width, high + width, width)


def _fold(lanes: Lanes, op: str, values: Iterable[LlvmValue]) -> LlvmValue:
    return functools.reduce(functools.partial(lanes.fn.binary, op), dict.fromkeys(values))


def _reduce(
    lanes: Lanes, sums: Accumulator, record: LlvmValue, terms: Sequence[tuple[int, LlvmValue]]
) -> None:
    """Reduce each vector into the records that start so many after this one."""
    fn, width, neutral = lanes.fn, lanes.width, sums.neutral(lanes.width)
    for start in _cover([offset for offset, _ in terms], width):
        moved = [
            fn.shuffle(x, neutral, [k if 0 <= k < width else width for k in range(at, at + width)])
            for offset, x in terms
            if abs(at := start - offset) < width
        ]
        total = functools.reduce(functools.partial(operate, fn, sums.reduction, sums.kind), moved)
        sums.reduce(lanes, fn.offset(record, start * sums.stride), total)
