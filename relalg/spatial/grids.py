"""The spatial hash: a counting sort of rows into bins, by the cells that they cover.

Where the cells in use fill a box of modest size, each has a bin of its own, and a query reads a
whole line of them as one run. Otherwise cells are hashed, and each entry says which it is in.

Ranges of much the same size are entered only at their lowest corners, and a query reaches further
down to make up for it. Others are entered in every cell, and meet a query in the lowest they share.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from relalg.primitives import grouping, scan
from relalg.primitives.arrays import twin
from relalg.spatial import history, log
from relalg.spatial.cells import DIFFERS, MIXERS, MOST_CELLS, SEEN, BinningPlan, CellCover
from relalg.spatial.index_state import ESCAPED, IndexState, SearchableIndex
from relalg.spatial.ordering import BinnedRows
from relalg.spatial.sides import Side
from relalg.spatial.walks import STARTS, GridWalk, LaterLines
from relalg.staging import messages
from relalg.staging.errors import DataError
from relalg.staging.ir.types import Column, Scalar

MARGIN = 1  # empty cells on each side of a box
MOST_FOR_CORNERS = 64  # cells in a range: a query looks up about as many more
MOST_LINES = 25  # of cells, whose entries a query packs into one loop
SPREAD = 4  # the largest range over the mean, in cells, up to which corners are entered
BINS_PER_ENTRY, SPARE_BINS = 12, 4096  # a box with more cells than these allow is hashed
MOST_BIN_BITS = 30
ENTRY_BYTES = 64  # the memory that an entry is taken to need


@functools.cache
def _least_gap(counts: tuple[int, ...]) -> float:
    """How near the hashes of two lines in a window of these sizes come, as a share of the bins."""
    lines = itertools.product(*map(range, counts))
    starts = sorted(sum(map(operator.mul, line, MIXERS)) % 2**32 for line in lines)
    return min(b - a for a, b in itertools.pairwise([*starts, 2**32])) / 2**32


def least_bins(counts: Sequence[int]) -> int:
    """The hashed bins that keep apart the lines of a window with so many cells on each axis."""
    *outer, length = counts
    return int((length + 4) / _least_gap(tuple(outer))) + 1


class HashGrid(IndexState, BinnedRows):
    """The data of a `SpatialHash` for one set."""

    staged: CellCover
    plan: BinningPlan
    _why_escaped = "are huge"
    _compared: tuple[object, ...] = ()

    def _describe_rows(self, side: Side) -> int:
        """Describe every row, choose the `plan` from their statistics, and count the escapes."""
        staged, self._is_built, self.disorder = self.staged, False, 0.0
        self.space.reset(SEEN)
        self.run("describe_rows", self.members.count, about=(side,))
        escaped, culprit, cells, *seen = self.space.read_counter(SEEN)
        if culprit != Scalar.I32.highest:
            raise DataError(
                messages.ROW_COVERS_TOO_MUCH.format(
                    index=staged.name, table=side.table, row=culprit, most=MOST_CELLS
                )
            )
        held = self.members.count - escaped
        low, high, least, self._spans = (seen[k : 4 * staged.axes : 4] for k in range(4))
        if not (staged.is_range and held):
            least = self._spans = [0] * staged.axes
        largest = math.prod(span + 1 for span in self._spans)
        is_corner = largest <= MOST_FOR_CORNERS and largest * held <= SPREAD * cells
        self._count = held if is_corner else cells
        if not is_corner:
            high = [
                min(x + span, Scalar.I32.highest) for x, span in zip(high, self._spans, strict=True)
            ]
        for axis in (axis for axis, length in enumerate(staged.period) if length):
            low[axis], high[axis] = 0, staged.period[axis] - 1
        self._has_margin = not any(staged.period) and (
            min(low) - MARGIN >= Scalar.I32.lowest and max(high) + MARGIN <= Scalar.I32.highest
        )
        low = [x - MARGIN * self._has_margin for x in low]
        sizes = [b + MARGIN * self._has_margin - a + 1 for a, b in zip(low, high, strict=True)]
        self._box, self._bins = [*low, *sizes], math.prod(sizes)
        most_bins = min(BINS_PER_ENTRY * self._count + SPARE_BINS, 1 << MOST_BIN_BITS)
        is_modest = held > 0 and self._bins <= most_bins
        is_dense = is_modest and not (staged.hash or staged.bins)
        if not is_dense:
            self._bins = staged.bins or 1 << min(int(self._count).bit_length(), MOST_BIN_BITS)
            self._box = [self._bins, min(33 - self._bins.bit_length(), 31)]
        self.plan = BinningPlan(is_dense, is_corner, is_corner and least == self._spans)
        return int(escaped)

    def _build(self) -> None:
        staged, space, count = self.staged, self.space, self.members.count
        if self._count > log.most_items(ENTRY_BYTES):
            raise DataError(messages.TOO_MANY_CELLS.format(index=staged.name, count=self._count))
        side, plan = self.side(), self.plan
        if plan.is_corner:
            space.reserve(grouping.ungrouped(2), count)
            self.run("list_corners", count, *self._box, about=(side, plan))
            grouping.group(space, 2, count, self._bins)
            space.reserve(staged.entries(plan), self._count)
            self.run("enter_corners", self._count, about=(plan,))
            self._measure_disorder(staged.entries(plan), 0, self._count)
        else:
            scan.clear(space, self._bins + 1)
            self.run("enter_cells", count, *self._box, about=(side, plan, False))
            scan.accumulate(space, self._bins + 1)
            self._count = scan.accumulated(space)[0]
            space.reserve(staged.entries(plan), self._count)
            self.run("enter_cells", count, *self._box, about=(side, plan, True))
        self._is_built = True

    def summary(self) -> str:
        sizes = " x ".join(map(str, self._box[self.staged.axes :]))
        bins = f"a box of {sizes} cells" if self.plan.is_dense else f"{self._bins:,} hashed bins"
        return f"built with {int(self._count):,} entries in {bins}"

    def slow_paths(self) -> Iterator[str]:
        yield from super().slow_paths()
        name, is_chosen = self.staged.name, self.staged.hash or self.staged.bins
        if self._is_built and is_chosen:
            yield f"{name} is given `hash` or `bins`, so each cell is looked up by itself"
        elif self._is_built and not self.plan.is_dense:
            yield (
                f"the rows of {name} fill too little of the box round them, so its cells are "
                "hashed, and each pair's are compared"
            )
        if self._is_built and not self.plan.is_corner:
            yield (
                f"the ranges of {name} are large or uneven, so a row is entered in each of its "
                "cells. Mark the largest as `huge`, or use a BVH"
            )

    def _offsets(self, query: HashGrid) -> list[int]:
        """The offset from a query's lowest cell to that of an indexed range with the same
        centre."""
        return [
            (theirs - ours) // 2 for ours, theirs in zip(self._spans, query._spans, strict=True)
        ]

    def mirrors(self, query: IndexState) -> bool:
        assert isinstance(query, HashGrid)
        if query is self:
            return self.plan.is_corner
        is_odd = any((a + b) % 2 for a, b in zip(self._spans, query._spans, strict=True))
        if (
            is_odd
            or self.escaped
            or query.escaped
            or not (self.plan.is_even and query.plan.is_even)
        ):
            return False
        if self._compared != (version := (self.version, query.space, query.version)):
            theirs = query.staged.described
            about = self.side(), theirs
            self.space.share(twin(theirs, "another"), query.space.places(theirs))
            self.space.reset(DIFFERS)
            self.run("compare", self.members.count, *self._offsets(query), about=about)
            self._is_centred, self._compared = not self.space.read_counter(DIFFERS)[0], version
        return self._is_centred

    def search(self, query: IndexState, query_role: int, *, is_half: bool) -> SearchableIndex:
        assert isinstance(query, HashGrid)
        if not self._is_built:
            self._build()
        if self.last_build() is None:
            self.record(history.Build())
        held, arrays = self.staged.entries(self.plan), {STARTS: scan.COUNTS}
        reach = [(a + b) // 2 for a, b in zip(self._spans, query._spans, strict=True)]
        is_regular = self.plan.is_even and self.plan.is_dense and self._has_margin
        if is_half and is_regular and max(reach) <= MARGIN:
            steps = self._steps(reach)
            lines, numbers = LaterLines(len(steps)), [2 * reach[-1] + 1, *steps]
            return SearchableIndex(
                lines, numbers, held, self._count, arrays, True, is_described=False
            )
        walk = GridWalk(self.staged, query.staged, self.plan, is_half, self._lines(query, is_half))
        numbers = [self._offsets(query)[0], *self._spans, *self._box]
        return SearchableIndex(walk, numbers, held, self._count, arrays, spreads=True)

    def _lines(self, query: HashGrid, is_half: bool) -> tuple[int, ...] | None:
        """The most cells that a query covers on each axis but the last, if one loop can take all
        those lines."""
        counts = [a + b + 1 for a, b in zip(self._spans, query._spans, strict=True)]
        if is_half and self.plan.is_dense and not self.staged.period[0]:
            counts[0] = query._spans[0] - self._offsets(query)[0] + 1
        outer = tuple(counts[:-1])
        is_few = math.prod(outer) <= MOST_LINES and self.space.context.device.spreads
        is_ours = not (self.staged.hash or self.staged.bins)
        if not (is_few and self.plan.is_corner and is_ours):
            return None
        return outer if self.plan.is_dense or self._bins >= least_bins(counts) else None

    def positions(self) -> list[NDArray[Any]]:
        held = self.space.read(self.staged.entries(self.plan), self._count)[0]
        return [held, *(self.space.read(ESCAPED, self.escaped) if self.escaped else ())]

    def _steps(self, reach: Sequence[int]) -> list[int]:
        """The offsets in bins to the start of the query's own line of cells, and of each
        later one."""
        lines, sizes = [0], self._box[len(reach) + 1 :]
        for far, size in zip(reach, sizes, strict=False):
            lines = [(line + step) * size for line in lines for step in range(-far, far + 1)]
        return [line - reach[-1] for line in lines if line >= 0]

    def order(self, *, insists: bool = False) -> Column | None:
        if not self.plan.is_corner or (self.last_build() is None and not insists):
            return None
        if not self._is_built:
            self._build()
        return self.staged.entries(self.plan)
