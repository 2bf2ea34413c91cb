"""Generates the programs that build a spatial hash: they find each row's cells, and bin
the rows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from relalg.frontend.specialiser import Resolve
from relalg.primitives import grouping, scan
from relalg.primitives.arrays import integers, new_counter, twin
from relalg.spatial.functions import PureFunction
from relalg.spatial.index_state import StagedIndex, entries
from relalg.spatial.sides import Side
from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Column, Scalar, Table, stored_as
from relalg.typed import kinds
from relalg.typed.kinds import KeyKind, Kind, Product, ScalarKind
from relalg.typed.vectors import Vec

MOST_CELLS = 1 << 15  # for one row
MOST_AXES = 3
_I32, _U32, _F32 = Scalar.I32, Scalar.U32, Scalar.F32
SEEN = new_counter(
    "the statistics of the rows' cells",
    (_I32, 0),  # rows that escape
    (_I32, _I32.highest),  # the first row with too many cells
    (_F32, 0),  # the cells of all rows
    *[(_I32, _I32.highest), (_I32, _I32.lowest)] * 6,  # for each axis: the low cells, and the spans
)
DIFFERS = new_counter("whether two indexes' cells differ", (_I32, 0))
MIXERS = 0xC13FA9A9, 0x91E10DA5  # the R2 sequence's steps, as fractions of 2**32


class SeenSlot(IntEnum):
    """The slots of `SEEN`. Those from `LOW` on are repeated for each axis."""

    ESCAPED = 0
    CULPRIT = 1
    CELLS = 2
    LOW = 3
    HIGH = 4
    LEAST_SPAN = 5
    MOST_SPAN = 6


SLOTS_PER_AXIS = len(SeenSlot) - SeenSlot.LOW


class BinningPlan(NamedTuple):
    """How a spatial hash is laid out, as chosen from the statistics in `SEEN`."""

    is_dense: bool  # each cell of a box has a bin of its own, with no hashing
    is_corner: bool  # a row is entered only in its lowest cell
    is_even: bool  # all ranges have one size


def _axes(kind: Kind) -> int:
    """How many coordinates a cell of this kind has, or 0 if it is no cell."""
    leaves = kinds.leaves(kind)
    is_vector = isinstance(kind, ScalarKind) or (
        isinstance(kind, Product) and issubclass(kind.cls, Vec)
    )
    is_whole = all(isinstance(leaf.type, Scalar) and leaf.type.is_integer for leaf in leaves)
    return len(leaves) if is_vector and is_whole and len(leaves) <= MOST_AXES else 0


def _narrowed(x: Expr) -> Expr:
    """Clamp an integer to 32 bits, which keeps the order."""
    low, high = max(x.type.lowest, _I32.lowest), min(x.type.highest, _I32.highest)
    return x if x.type is _I32 else x.max(low).min(high).to(_I32)


class CellCover(StagedIndex):
    """The staged functions of a `SpatialHash`, and the programs made from them.

    A row's description is its lowest cell, and then its number of cells along each axis. A point
    has only the first of those counts, which is zero for a row that escapes.
    """

    def __init__(
        self,
        name: str,
        table: Table,
        resolve: Resolve,
        cells: Callable[..., Any],
        hash: Callable[..., Any] | None = None,
        bins: int | None = None,
        huge: Callable[..., Any] | None = None,
        period: int | tuple[int | None, ...] | Literal["any"] | None = "any",
    ) -> None:
        """`period` is None on an axis that does not wrap. A `Scan` takes any period."""
        self._cells, self.bins = PureFunction(name, cells, [KeyKind(table)], resolve), bins
        kind = self._cells.kind
        self.is_range = isinstance(kind, Product) and kind.cls is tuple
        ends = kind.parts if isinstance(kind, Product) and self.is_range else (kind, kind)
        self.axes, self._cell = _axes(ends[0]), ends[0]
        if len(ends) != 2 or not self.axes or _axes(ends[1]) != self.axes:
            raise StagingError(
                f"{name} needs a cell, or a tuple of the lowest and the highest, and not {kind}. A "
                "cell is an integer or a vector of 2 or 3, as in floor(pos / width).astype(Int32)"
            )
        self._is_scan = period == "any"
        each = period if isinstance(period, tuple) else (period,) * self.axes
        self.period = tuple(x if isinstance(x, int) else 0 for x in each)
        if len(self.period) != self.axes:
            raise StagingError(
                f"the cells of {name} have {self.axes} coordinates, but its period has "
                f"{len(self.period)}"
            )
        self.hash = hash and PureFunction(name, hash, [self._cell], resolve)
        if self.hash and _axes(self.hash.kind) != 1:
            raise StagingError(f"the hash of {name} must give an integer, not {self.hash.kind}")
        self._huge = huge and PureFunction(name, huge, [KeyKind(table)], resolve)
        if self._huge and self._huge.kind != ScalarKind(bool):
            raise StagingError(f"`huge` of {name} must give a Bool, not {self._huge.kind}")
        super().__init__(name, [self._cells, self.hash, self._huge])
        self.can_escape = self.is_range or huge is not None
        self.described = integers("cells", self.axes + (self.axes if self.is_range else 1))

    def meet(self, right: StagedIndex, resolve: Resolve) -> None:
        assert isinstance(right, CellCover)
        if self.axes != right.axes:
            raise StagingError(
                f"the cells of {self.name} have {self.axes} coordinates, but those of {right.name} "
                f"have {right.axes}"
            )
        if self.period != right.period and not (self._is_scan or right._is_scan):
            raise StagingError(f"{self.name} and {right.name} must have the same period")
        for side in (self, right) if any(self.period + right.period) else ():
            types = (stored_as(leaf.type) for leaf in kinds.leaves(side._cells.kind))
            for wide in (x for x in types if x.highest > _I32.highest):  # they would be clamped
                raise StagingError(
                    f"cells with a period must fit Int32, but those of {side.name} are of {wide}"
                )

    def describe(self, c: Builder, side: Side, handle: Expr) -> list[Expr]:
        key, row_id = side.key(handle), side.row_id(handle)
        who = ["on ", *side.name(row_id), ": "]
        ends = list(map(_narrowed, self._cells(c, key, who=who)))
        low, high = ends[: self.axes], ends[-self.axes :]
        # A range that is upside down has wrapped round, far from the origin.
        held = c.every([a <= b for a, b in zip(low, high, strict=True)] if self.is_range else [])
        held = held & ~self._huge(c, key, who=who)[0] if self._huge else held
        spans = [b - a for a, b in zip(low, high, strict=True)] if self.is_range else [c.value(0)]
        c.total(SEEN, SeenSlot.ESCAPED, "add", held.pick(0, 1))
        with c.when(held):
            count = c.value(1, _F32)
            for span in spans if self.is_range else ():
                count *= span.to(_U32).to(_F32) + 1
            c.total(
                SEEN, SeenSlot.CULPRIT, "minimum", (count > MOST_CELLS).pick(row_id, _I32.highest)
            )
            c.total(SEEN, SeenSlot.CELLS, "add", count)
            for axis, (a, b) in enumerate(zip(low, high, strict=True)):
                lows = SeenSlot.LOW, SeenSlot.HIGH, a
                sizes = SeenSlot.LEAST_SPAN, SeenSlot.MOST_SPAN, b - a
                for least, most, x in (lows, sizes) if self.is_range else (lows,):
                    c.total(SEEN, least + SLOTS_PER_AXIS * axis, "minimum", x)
                    c.total(SEEN, most + SLOTS_PER_AXIS * axis, "maximum", x)
        return [*low, *(held.pick(span + 1, 0) for span in spans)]

    def is_escaped(self, item: Sequence[Expr]) -> Expr:
        return item[self.axes].eq(0)

    def ends(self, item: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
        """The lowest and the highest cell of a row that has not escaped."""
        low, counts = list(item[: self.axes]), item[self.axes :]
        return low, [
            a + (n - 1) for a, n in zip(low, counts, strict=True)
        ] if self.is_range else low

    def wrapped(self, cell: Sequence[Expr]) -> list[Expr]:
        return [x % n if n else x for x, n in zip(cell, self.period, strict=True)]

    def _entered(self, item: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
        """A row's `ends`, moved by whole periods until the lowest is in the first."""
        return self.ends([*self.wrapped(item[: self.axes]), *item[self.axes :]])

    def entries(self, plan: BinningPlan) -> Column:
        """The entries: a row's handle, the data of an overlap test, and the cell if hashed.

        A corner's test uses its range's highest cell. Any other entry's uses a bit for each axis on
        which it is its range's lowest. In a dense grid, one that needs no test holds its bin
        instead. With a period, the highest cell follows the bits.
        """
        test = int(plan.is_dense) if plan.is_even else self.axes
        if not plan.is_corner:
            test = 1 + self.axes * any(self.period)
        return entries(1 + test + (0 if plan.is_dense else self.axes))

    def hashed(self, c: Builder, cell: Sequence[Expr], box: Sequence[Expr]) -> Expr:
        """Emit the bin of a cell in a hashed grid.

        Left to itself, it hashes only where a line of cells starts, so that the line's bins follow
        one another. They wrap round at an odd number, which no regular stride divides.
        """
        bins, shift = box
        if self.hash:
            given = zip(cell, kinds.leaves(self._cell), strict=True)
            mixed = self.hash(c, *(x.to(leaf.type) for x, leaf in given))[0].to(_U32)
        else:
            mixed = c.value(0, _U32)
            for x, mixer in zip(cell[:-1], MIXERS, strict=False):
                mixed += x.to(_U32) * mixer
            if not self.bins:
                period = period_of(bins)
                total = (mixed >> shift.to(_U32)).to(_I32).min(period - 1) + cell[-1] % period
                return (total < period).pick(total, total - period)
            mixed = (mixed ^ (mixed >> 15)) + cell[-1].to(_U32)
        return (mixed % bins.to(_U32) if self.bins else mixed & (bins - 1).to(_U32)).to(_I32)

    def box_parameters(self, c: Builder, plan: BinningPlan) -> list[Expr]:
        """A dense grid's lowest cell and then its sizes; or a hashed grid's number of bins, and
        the bits of a hash that are too many for those."""
        if not plan.is_dense:
            return c.named_parameters("bins", "shift")
        return [*c.parameters(self.axes, name="origin"), *c.parameters(self.axes, name="sizes")]

    def _bin(
        self, c: Builder, plan: BinningPlan, box: Sequence[Expr], cell: Sequence[Expr]
    ) -> Expr:
        if plan.is_dense:
            return numbered([x - a for x, a in zip(cell, box, strict=False)], box)
        return self.hashed(c, cell, box)

    def list_corners(self, side: Side, plan: BinningPlan) -> ir.Program:
        """Build the program that lists each row's bin and handle, to be grouped by bin."""
        c = Builder()
        box, handle = self.box_parameters(c, plan), side.member(c.item)
        item, number = c.loads(self.described, handle), c.var(-1)
        with c.when(~self.is_escaped(item)):
            number.set(self._bin(c, plan, box, self._entered(item)[0]))
        c.store(grouping.ungrouped(2), c.item, number.get(), handle)
        return c.program("build")

    def enter_corners(self, plan: BinningPlan) -> ir.Program:
        """Build the program that makes the entries from that grouped list."""
        c = Builder()
        number, handle = c.loads(grouping.grouped(2), c.item + grouping.MARGIN)
        low, high = self._entered(c.loads(self.described, handle))
        test = [number] * plan.is_dense if plan.is_even else high
        entry = handle, *test, *([] if plan.is_dense else low)
        c.store(self.entries(plan), c.item, *entry)
        return c.program("build")

    def enter_cells(self, side: Side, plan: BinningPlan, places: bool) -> ir.Program:
        """Build one pass of a counting sort of all the rows' cells.

        The first pass counts each cell into the bin after its own. After a prefix sum, the pass
        that `places` writes the entries.
        """
        c = Builder()
        box, handle = self.box_parameters(c, plan), side.member(c.item)
        item = c.loads(self.described, handle)
        low, high = self._entered(item)
        last = [
            b.min(a + (n - 1)) if n else b for a, b, n in zip(low, high, self.period, strict=True)
        ]
        with c.when(~self.is_escaped(item)), each_cell(c, low, last) as unwrapped:
            cell = self.wrapped(unwrapped)
            place, firsts = c.claim(scan.COUNTS, self._bin(c, plan, box, cell) + 1), c.value(0)
            for axis, x in enumerate(cell):
                firsts |= x.eq(low[axis]).pick(1 << axis, 0)
            if places:
                test = [firsts, *high] if any(self.period) else [firsts]
                c.store(self.entries(plan), place, handle, *test, *([] if plan.is_dense else cell))
        return c.program("build")

    def compare(self, side: Side, described: Column) -> ir.Program:
        """Build a test of whether each row's lowest cells in two indexes differ by fixed
        offsets."""
        c = Builder()
        handle, theirs = side.member(c.item), twin(described, "another")
        offsets = c.parameters(self.axes, name="offsets")
        ends = zip(offsets, c.loads(self.described, handle), strict=False)
        same = [(x - c.load(theirs, handle, i)).eq(step) for i, (step, x) in enumerate(ends)]
        c.total(DIFFERS, 0, "or", c.every(same).pick(0, 1))
        return c.program("build")


def period_of(bins: Expr) -> Expr:
    """How many of a power of two of bins the library's own hash uses."""
    return (bins - 1).max(1)


@contextlib.contextmanager
def each_cell(c: Builder, low: Sequence[Expr], high: Sequence[Expr]) -> Iterator[list[Expr]]:
    """Loop over the cells from `low` to `high`. It counts from zero, as `high + 1` may overflow."""
    with contextlib.ExitStack() as loops:
        ends = zip(low, high, strict=True)
        yield [a if a is b else a + loops.enter_context(c.range(0, b - a + 1)) for a, b in ends]


def numbered(cell: Sequence[Expr], box: Sequence[Expr]) -> Expr:
    """The row-major index of a cell, given from a box's corner. `box` is that corner,
    then sizes."""
    number = cell[0]
    for x, size in zip(cell[1:], box[len(cell) + 1 :], strict=True):
        number = number * size + x
    return number
