"""Generates the loops in which a query visits the bins of a spatial hash."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from relalg.backends.memory import BLOCK
from relalg.primitives import scan
from relalg.primitives.arrays import twin
from relalg.spatial.cells import BinningPlan, CellCover, each_cell, numbered, period_of
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Column, Scalar

STARTS = twin(scan.COUNTS, "the grid's")
_Found: TypeAlias = tuple[Expr, list[Expr], list[Expr]]
"""An entry, the cell being looked for, and for each axis whether that is the query's lowest."""


class _Piece(NamedTuple):
    """A part of a query's cells that does not wrap, with the query moved by periods to cover it."""

    start: list[Expr]  # where the walk would begin, were it not cut
    low: list[Expr]  # the query's lowest cell
    first: list[Expr]
    last: list[Expr]


def near_own(c: Builder) -> Expr:
    """Where a half walk may start. The queries of a block agree on it, and so can share a walk."""
    return c.item & -BLOCK


@dataclass(frozen=True)
class GridWalk:
    """The general walk over the bins that a query's cells cover.

    Its arguments are the first of `HashGrid._offsets`, each axis's largest span, and the box or the
    number of bins.
    """

    grid: CellCover
    query: CellCover
    plan: BinningPlan
    is_half: bool
    lines: tuple[int, ...] | None = None  # the most on each axis but the last, to walk them as one

    def _run(self, c: Builder, *ranges: tuple[Expr, Expr]) -> AbstractContextManager[Expr]:
        if self.is_half:
            ranges = tuple((first.max(near_own(c)), stop) for first, stop in ranges)
        return c.spread(*(end for ends in ranges for end in ends))

    @contextlib.contextmanager
    def __call__(self, c: Builder, item: Sequence[Expr], payload: Column) -> Iterator[Expr]:
        axes, plan, period = self.grid.axes, self.plan, self.grid.period
        low, high = self._ends(item)
        start, offset, spans = low, c.parameter(name="offset"), c.parameters(axes, name="spans")
        if plan.is_corner and self.grid.is_range:
            start = [x.max(s + Scalar.I32.lowest) - s for x, s in zip(low, spans, strict=True)]
        if self.is_half and plan.is_dense and not period[0]:  # lower planes hold earlier entries
            start = [low[0] + offset, *start[1:]]
        walk = (
            self._lines if plan.is_dense else self._cells if self.lines is None else self._wrapped
        )
        with self._pieces(c, start, low, high) as piece, walk(c, piece.first, piece.last) as found:
            entry, cell, are_lowest = found
            held = c.loads(payload, entry)[1 : len(self.grid.entries(plan).slots)]
            tests = list(map(Expr.eq, cell, held[-axes:]))
            if walk == self._wrapped:
                ends = zip(piece.first, piece.last, held[-axes:], strict=True)
                tests = [(x - a).to(Scalar.U32) <= (b - a).to(Scalar.U32) for a, b, x in ends]
            if plan.is_corner and not plan.is_even:
                tests += [a <= b for a, b in zip(piece.low, held, strict=False)]
            elif not plan.is_corner and self.query.is_range:
                for i, is_ours in enumerate(are_lowest):
                    is_theirs = (held[0] & (1 << i)).ne(0)
                    if period[i]:  # two ranges may each have the other's lowest cell
                        is_theirs &= held[1 + i] < piece.start[i] + period[i]
                        is_ours &= piece.start[i] >= 0
                    tests.append(is_ours | is_theirs)
            with c.when(c.every(tests)) if tests else contextlib.nullcontext():
                yield entry

    def _ends(self, item: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
        """The query's, moved by whole periods until the highest is in the first."""
        low, high = self.query.ends(item)
        top = self.grid.wrapped(high)
        if not self.query.is_range:
            return top, top
        ends = zip(low, high, top, self.grid.period, strict=True)
        return [x - (b - a) if length else a for a, b, x, length in ends], top

    @contextlib.contextmanager
    def _pieces(
        self, c: Builder, start: list[Expr], low: list[Expr], high: list[Expr]
    ) -> Iterator[_Piece]:
        """Cut the cells from `start` to `high` where they wrap. One period of them suffices."""
        piece = _Piece(list(start), list(low), list(start), list(high))
        with contextlib.ExitStack() as loops:
            for i, length in enumerate(self.grid.period):
                if length and start[i] is not high[i]:
                    first = start[i].max(high[i] - (length - 1))
                    shift = loops.enter_context(c.range(0, (first < 0).pick(2, 1))) * length
                    piece.start[i], piece.low[i] = first + shift, low[i] + shift
                    piece.first[i] = piece.start[i].max(0)
                    piece.last[i] = (high[i] + shift).min(length - 1)
            yield piece

    @contextlib.contextmanager
    def _lines(self, c: Builder, start: list[Expr], high: list[Expr]) -> Iterator[_Found]:
        """Walk a dense grid, in which each line of cells is one contiguous run of entries."""
        axes = self.grid.axes
        box, low, top = self.grid.box_parameters(c, self.plan), [], []
        with c.scope() as missed:
            for a, b, origin, size in zip(start, high, box[:axes], box[axes:], strict=True):
                first, last = a.max(origin), b.min(origin + (size - 1))
                c.leave_if(last < first, missed)
                low.append(first - origin)
                top.append(low[-1] if a is b else last - origin)
            if self.lines is not None:
                with self._run(c, *self._every_line(c, low, top, box)) as entry:
                    yield entry, [], []
                return
            with each_cell(c, low[:-1], top[:-1]) as outer:
                line = numbered([*outer, c.value(0)], box)
                first, second = (c.load(STARTS, line + low[-1] + i) for i in (0, 1))
                are_lowest = list(map(Expr.eq, outer, low))
                with self._run(c, (first, c.load(STARTS, line + top[-1] + 1))) as entry:
                    yield entry, [], [*are_lowest, entry < second]

    def _every_line(
        self, c: Builder, low: list[Expr], top: list[Expr], box: list[Expr]
    ) -> Iterator[tuple[Expr, Expr]]:
        """The range of entries in each of the `lines`. Those that a query lacks are empty."""
        for steps in itertools.product(*map(range, self.lines or ())):
            outer = [a + step for a, step in zip(low, steps, strict=False)]
            is_there = c.every([x <= b for x, b in zip(outer, top, strict=False)])
            line = numbered([*map(Expr.min, outer, top), c.value(0)], box)
            first, stop = (c.load(STARTS, line + x) for x in (low[-1], top[-1] + 1))
            yield first, is_there.pick(stop, first)

    @contextlib.contextmanager
    def _wrapped(self, c: Builder, start: list[Expr], high: list[Expr]) -> Iterator[_Found]:
        """Walk the lines of a hashed grid. No two share a bin, so at most one wraps round."""
        box, length, ranges = self.grid.box_parameters(c, self.plan), high[-1] - start[-1] + 1, []
        period, over = period_of(box[0]), c.value(0)
        for steps in itertools.product(*map(range, self.lines or ())):
            ends = list(zip(start, high, steps, strict=False))
            is_there = c.every([b - a >= step for a, b, step in ends])
            first = self.grid.hashed(c, [*(a + step for a, _, step in ends), start[-1]], box)
            stop = is_there.pick(first + length, first)
            ranges.append((c.load(STARTS, first), c.load(STARTS, stop.min(period))))
            over = over.max(stop - period)
        with self._run(c, *ranges, (c.value(0), c.load(STARTS, over))) as entry:
            yield entry, [], []

    @contextlib.contextmanager
    def _cells(self, c: Builder, start: list[Expr], high: list[Expr]) -> Iterator[_Found]:
        """Walk a hashed grid, one cell at a time."""
        box = self.grid.box_parameters(c, self.plan)
        with each_cell(c, start, high) as cell:
            number, are_lowest = self.grid.hashed(c, cell, box), list(map(Expr.eq, cell, start))
            with self._run(c, (c.load(STARTS, number), c.load(STARTS, number + 1))) as entry:
                yield entry, cell, are_lowest


@dataclass(frozen=True)
class LaterLines:
    """A half-shell walk, for a dense grid with a margin in which every row reaches equally far.

    Its arguments are the length of a line of cells, and the step from any query's bin to the start
    of each line.
    """

    count: int

    def __call__(self, c: Builder, item: Sequence[Expr], _: Column) -> AbstractContextManager[Expr]:
        length, steps = c.parameter(name="length"), c.parameters(self.count, name="steps")
        ends = [
            c.load(STARTS, x) for step in steps for x in (item[0] + step, item[0] + step + length)
        ]
        return c.spread(c.load(STARTS, item[0]).max(near_own(c)), *ends[1:])
