"""The cell list behind `Neighbours`: a set's points sorted into bins, and fields in that order."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.backends.device import word_struct
from relalg.frontend.specialiser import Resolve
from relalg.primitives import grouping, sorting
from relalg.primitives.arrays import Counter, Form, array, new_counter
from relalg.runtime.context import Context
from relalg.spatial import reads
from relalg.spatial.cell_walks import FARTHEST, Cells, Periods, Setting, new_settings, wrapped
from relalg.spatial.cells import JUMPS, MIXERS
from relalg.spatial.functions import PureFunction
from relalg.spatial.grids import BINS_PER_ENTRY, JUMP_POWER, MOST_BIN_BITS, SPARE_BINS
from relalg.spatial.index_state import RowIndex, StagedRows
from relalg.spatial.sides import Side
from relalg.staging import ir
from relalg.staging.errors import DataError, StagingError
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Column, Register, Scalar, Table, stored_as
from relalg.staging.ir.unit import ITEMS
from relalg.staging.source import Position
from relalg.storage.tables import TableData
from relalg.storage.versions import Snapshot
from relalg.typed import kinds
from relalg.typed.kinds import KeyKind, Product
from relalg.typed.vectors import Vec

_SLACK = 1 + 2**-10  # covers all rounding in the choice of cells
_TILE_BITS = 7  # a tile's side is from 64 to 128 radii
_MOST_LAYERS, _HASHED_LAYERS = 8, 2
_HASHED_BINS = 4  # for each row, at least
_CROWDED = 1024  # rows in one bin
_PAIRS = grouping.grouped(2)  # each entry's bin and handle, after the margin


class Reach(NamedTuple):
    """What the user asked for, and where."""

    radius: float | Register
    period: float | Periods | None
    position: Position


class Copy(NamedTuple):
    """Some slots of a field in the order of the entries. With no field, it is the entries
    themselves: each row's point, and then its key."""

    column: Column | None
    slots: tuple[int, ...] = ()
    form: Form = "planes"


def check_radius(name: str, reach: Reach, radius: float, real: Scalar) -> None:
    numbers = np.finfo(real.dtype)
    periods = reach.period if isinstance(reach.period, tuple) else (reach.period,)
    shortest = min(filter(None, periods), default=math.inf)
    if not 0 < radius < math.inf:
        fault = "and must be finite and above 0"
    elif not math.sqrt(numbers.tiny) < radius < math.sqrt(numbers.max) / 2:
        fault = f"and must be such that a {real} can hold its square"
    elif radius > shortest / 2 * (1 + float(numbers.eps)):
        fault = (
            f"which is above half the period of {shortest:g}. Use a smaller radius, or repeat the "
            "rows in a larger box"
        )
    else:
        return
    named = f", {reach.radius}," if isinstance(reach.radius, Register) else ""
    raise DataError(f"the radius of {name}{named} is {radius:g}, {fault}\n{reach.position.quote()}")


class Points(StagedRows):
    """The staged position function, and the programs that build a cell list."""

    def __init__(
        self, name: str, table: Table, resolve: Resolve, position: Callable[..., Any], reach: Reach
    ) -> None:
        self._position, self.reach = PureFunction(name, position, [KeyKind(table)], resolve), reach
        super().__init__(name, [self._position])
        kind, where = self._position.kind, reach.position.quote()
        self.real, self.axes = stored_as(kinds.leaves(kind)[0].type), len(kinds.leaves(kind))
        is_vector = isinstance(kind, Product) and issubclass(kind.cls, Vec)
        if not (is_vector and self.real.is_float and self.axes in (2, 3)):
            raise StagingError(
                f"{name} needs a Vec2f, Vec2d, Vec3f or Vec3d for a position, not {kind}\n{where}"
            )
        given = reach.period if isinstance(reach.period, tuple) else (reach.period,) * self.axes
        if len(given) != self.axes:
            raise StagingError(f"{name} has {len(given)} periods for a {kind}\n{where}")
        is_held = (x is None or x <= float(np.finfo(self.real.dtype).max) / 2 for x in given)
        if not all(is_held):
            raise DataError(f"the period of {name} is too large for a {self.real}\n{where}")
        self.periods: Periods = tuple(x and float(self.real.dtype.type(x)) for x in given)
        self.kind, self.described = kind, array("points", *[self.real] * self.axes)
        self.settings = new_settings(f"the cells of {name}", self.real)
        ends = [(self.real, math.inf), (self.real, -math.inf)] * self.axes
        self.bounds: Counter = new_counter("the box round the points", *ends)
        self._arrays: dict[Copy, Column] = {}

    def _is_finite(self, c: Builder, point: Sequence[Expr]) -> Expr:
        return c.every([c.apply("abs", x) <= float(np.finfo(self.real.dtype).max) for x in point])

    def describe(self, c: Builder, side: Side, handle: Expr) -> list[Expr]:
        who = ["on ", *side.name(side.row_id(handle)), ": "]
        point = wrapped(c, self._position(c, side.key(handle), who=who), self.periods)
        with c.when(self._is_finite(c, point)):
            for axis, x in enumerate(point):
                c.total(self.bounds, 2 * axis, "minimum", x)
                c.total(self.bounds, 2 * axis + 1, "maximum", x)
        return point

    def list_bins(self, side: Side) -> ir.Program:
        """Build the program that lists each row's bin and handle. One that is nowhere is a hole."""
        c = Builder()
        point = c.loads(self.described, handle := side.member(c.item))
        number = self._is_finite(c, point).pick(Cells(c, self.settings).bin(point), -1)
        c.store(grouping.ungrouped(2), c.item, number, handle)
        return c.program("build")

    def array(self, copy: Copy) -> Column:
        if copy.column is None:
            return array("entries", *self.described.slots, Scalar.I32, form=copy.form)
        slots = tuple(stored_as(copy.column.slots[slot]) for slot in copy.slots)
        new = Column(f"{copy.column} by cell", ITEMS, slots, copy.form)
        return self._arrays.setdefault(copy, new)

    def fill(self, side: Side, copy: Copy, margin: int) -> ir.Program:
        c = Builder()
        handle = c.load(_PAIRS, c.item + margin, 1)
        key = side.key(handle)
        if copy.column is None:
            values = [*c.loads(self.described, handle), key.to(Scalar.I32)]
        else:
            values = [c.load(copy.column, key, slot) for slot in copy.slots]
        c.store(self.array(copy), c.item, *values)
        return c.program("gather")

    def count_jumps(self) -> ir.Program:
        c = Builder()
        own, following = (c.load(_PAIRS, c.item + (grouping.MARGIN + i), 1) for i in (0, 1))
        is_far = c.apply("abs", following - own) > c.parameter(name="step")
        c.total(JUMPS, 0, "add", is_far.pick(1, 0))
        return c.program("build")


class CellList(RowIndex):
    """The data of one `Neighbours`, which all the kernels that use it share."""

    by_position = True
    staged: Points
    disorder = 0.0  # as a `HashGrid`'s

    def __init__(
        self, context: Context, staged: Points, rows: TableData, subset: Snapshot | None
    ) -> None:
        super().__init__(context, staged, rows, subset)
        if isinstance(staged.reach.radius, Register):
            self._read[staged.reach.radius] = None
        self._count = self._longest = self._bins = self._margin = 0
        self._sizes: list[int] | None = None  # of the box, if the grid is dense
        self._form = word_struct(staged.settings.slots)
        self._copied: dict[Copy, list[Hashable]] = {}

    def radius(self) -> float:
        staged, radius = self.staged, self.staged.reach.radius
        if isinstance(radius, Register):
            held = self.space.register(radius).read().view(radius.slots[0].dtype)
            radius = float(held[0])
        check_radius(staged.name, staged.reach, radius, staged.real)
        return radius

    def _describe_rows(self, side: Side) -> int:
        space, staged, count, radius = self.space, self.staged, self.members.count, self.radius()
        space.reset(staged.bounds)
        self.run("describe_rows", count, about=(side,))
        settings = self._choose_cells(radius, space.read_counter(staged.bounds))
        self._write(settings)
        space.reserve(grouping.ungrouped(2), count)
        self.run("list_bins", count, about=(side,))
        self._count, self._longest = grouping.group(space, 2, count, self._bins)
        self._margin, device = grouping.MARGIN, space.context.device
        if not device.spreads:  # a GPU's threads take their places in a bin in no fixed order
            sorting.sort_segments(space, 2, self._count, self._longest)
            space.exchange(sorting.in_order(2), _PAIRS)
            self._margin = 0
        self._write(settings | {Setting.COUNT: self._count})
        self.disorder = 0.0
        if device.spreads and self._count >= device.tuning.large_table:
            space.reset(JUMPS)
            self.run("count_jumps", self._count - 1, int(self._count**JUMP_POWER))
            self.disorder = space.read_counter(JUMPS)[0] / self._count
        return 0

    def _choose_cells(self, radius: float, bounds: Sequence[float]) -> dict[int, float]:
        staged, count = self.staged, self.members.count
        error, reach = 8 * float(np.finfo(staged.real.dtype).eps), radius * _SLACK
        scale = 2.0 ** -(math.floor(math.log2(reach)) + _TILE_BITS)
        columns = int(1 / (reach * scale))
        # At half the period, rounding must not let both images of a row in.
        limit = min([radius, *(x / 2 * (1 - error) for x in staged.periods if x)])
        found: dict[int, float] = {
            Setting.LIMIT: limit * limit,
            Setting.SCALE: scale,
            Setting.REACH: min((reach * scale * columns) ** 2, 1),
            Setting.COLUMNS: columns,
        }
        for axis, period in enumerate(staged.periods):
            found[Setting.EDGE + axis] = period * (0.5 - error) - reach if period else 0
        self._sizes, layers, offset = None, _HASHED_LAYERS, 0
        if all(abs(x * scale) < FARTHEST for x in bounds):
            # Two spare columns allow for rounding, and keep an image's runs out of the next line.
            cells = [math.floor(x * scale * columns) for x in bounds]
            low, sizes = (
                cells[::2],
                [b - a + 3 for a, b in zip(cells[::2], cells[1::2], strict=True)],
            )
            sizes[-1] += 1
            if math.prod(sizes) <= min(BINS_PER_ENTRY * count + SPARE_BINS, 1 << MOST_BIN_BITS - 1):
                layers = min(max((count + SPARE_BINS) // math.prod(sizes), 1), _MOST_LAYERS)
                self._sizes, sizes[-1] = sizes.copy(), sizes[-1] * layers
                self._bins = math.prod(sizes)
                strides = [math.prod(sizes[axis:]) for axis in range(1, staged.axes)]
                offset = sum((1 - a) * x for a, x in zip(low, [*strides, layers], strict=True))
        if self._sizes is None:
            bits = min((_HASHED_BINS * count + SPARE_BINS).bit_length(), MOST_BIN_BITS)
            self._bins, strides = 1 << bits, [x >> (32 - bits) | 1 for x in MIXERS]
        mask = (1 << (self._bins - 1).bit_length()) - 1
        found |= {Setting.LAYERS: layers, Setting.OFFSET: offset & mask, Setting.MASK: mask}
        return found | {Setting.BINS: self._bins} | dict(enumerate(strides, Setting.STRIDE))

    def _write(self, values: dict[int, float]) -> None:
        buffer, numbers = self.space.register(self.staged.settings), range(Setting.COUNT + 1)
        buffer.discard()
        self._form.pack_into(buffer.data.data, 0, *[values.get(slot, 0) for slot in numbers])

    def refresh_copy(self, copy: Copy) -> None:
        """Gather a copy again, if its field or the order of the entries has changed."""
        columns = [copy.column] if copy.column else []
        version = [self.version, *reads.versions(self.space.context.storage, columns)]
        if self._copied.get(copy) != version:
            self._copied.pop(copy, None)
            self.space.reserve(self.staged.array(copy), max(self._count, 1))
            self.run("fill", self._count, about=(self.side(), copy, self._margin))
            self._copied[copy] = version

    def positions(self) -> list[NDArray[Any]]:
        """The positions of the entries' rows, and those of the rows that are nowhere."""
        held = self.space.read(_PAIRS, self._margin + self._count)[1][self._margin :]
        if self._count == self.members.count:
            return [held]
        return [held, np.setdiff1d(self.members.rows.occupied(), held)]

    def summary(self) -> str:
        sizes = " x ".join(map(str, self._sizes or ()))
        bins = f"a box of {sizes} cells" if sizes else f"{self._bins:,} hashed bins"
        return f"{self._count:,} rows in {bins}"

    def slow_paths(self) -> Iterator[str]:
        name = self.staged.name
        if self._count and self._sizes is None:
            yield f"the rows of {name} fill too little of the box round them, so cells are hashed"
        if self._longest >= _CROWDED:
            yield f"one cell of {name} holds {self._longest:,} rows, which a search tries all of"
