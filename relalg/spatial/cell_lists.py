"""The cell list behind `Neighbours`: a set's points sorted into bins, and fields in that order."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relalg.backends.device import word_struct
from relalg.frontend.specialiser import Resolve
from relalg.primitives import grouping, sorting
from relalg.primitives.arrays import Counter, array, new_counter
from relalg.primitives.workspace import Workspace
from relalg.runtime.context import Context
from relalg.spatial import reads
from relalg.spatial.cell_walks import FARTHEST, Cells, Periods, Setting, new_settings, wrapped
from relalg.spatial.cells import MIXERS
from relalg.spatial.functions import PureFunction
from relalg.spatial.grids import BINS_PER_ENTRY, MOST_BIN_BITS, SPARE_BINS
from relalg.spatial.index_state import StagedRows
from relalg.spatial.ordering import BinnedRows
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
_Numbering = tuple[int, int, list[int]]  # of the bins: `Setting.LAYERS`, `OFFSET` and the strides


class Reach(NamedTuple):
    """What the user asked for, and where."""

    radius: float | Register
    period: float | Periods | None
    position: Position


def check_radius(name: str, reach: Reach, radius: float, real: Scalar) -> None:
    numbers = np.finfo(real.dtype)
    given = reach.radius.slots[0] if isinstance(reach.radius, Register) else real
    rounding = float(max(numbers.eps, np.finfo(stored_as(given).dtype).eps))
    periods = reach.period if isinstance(reach.period, tuple) else (reach.period,)
    shortest = min(filter(None, periods), default=math.inf)
    if not 0 < radius < math.inf:
        fault = "and must be finite and above 0"
    elif not math.sqrt(numbers.tiny) < radius < math.sqrt(numbers.max) / 2:
        fault = f"and must be such that a {real} can hold its square"
    elif radius > shortest / 2 * (1 + rounding):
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
        self.entries = array("entries", *self.described.slots, Scalar.I32, form="planes")
        self.settings = new_settings(f"the cells of {name}", self.real)
        ends = [(self.real, math.inf), (self.real, -math.inf)] * self.axes
        self.bounds: Counter = new_counter("the box round the points", *ends)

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

    def list_entries(self, side: Side, margin: int) -> ir.Program:
        """Build the program that lists each row's point and position, in the order of the bins."""
        c = Builder()
        handle = c.load(_PAIRS, c.item + margin, 1)
        key = side.key(handle).to(Scalar.I32)
        c.store(self.entries, c.item, *c.loads(self.described, handle), key)
        return c.program("gather")


class Copy:
    """Some slots of a field in the order of a cell list's entries, or else those as records.

    It has a workspace of its own, so that it is freed with the last kernel that reads it.
    """

    def __init__(self, cells: CellList, field: Column | None, slots: tuple[int, ...]) -> None:
        c, entries = Builder(), cells.staged.entries
        if field is None:
            self._array, values = array("entries", *entries.slots), c.loads(entries, c.item)
        else:
            types = tuple(stored_as(field.slots[slot]) for slot in slots)
            key = c.load(entries, c.item, cells.staged.axes).to(field.table)
            self._array = Column(f"{field} by cell", ITEMS, types, "planes")
            values = [c.load(field, key, slot) for slot in slots]
        c.store(self._array, c.item, *values)
        self._cells, self._gather = cells, c.program("gather")
        self._space = Workspace(cells.space.context, cells.staged.name)
        self._space.share(entries, cells.space.places(entries))
        self.field, self.slots, self.published = field, slots, self._space.published(self._array)
        self._version: list[Hashable] = []

    def refresh(self) -> None:
        """Gather it again, if its field or the order of the entries has changed."""
        cells, space, fields = self._cells, self._space, [self.field] if self.field else []
        version = [cells.version, *reads.versions(space.context.storage, fields)]
        if self._version != version:
            self._version = []
            space.reserve(self._array, max(cells.count, 1))
            space.run(self._gather, cells.count)
            self._version = version


class CellList(BinnedRows):
    """The data of one `Neighbours`, which all the kernels that use it share."""

    staged: Points

    def __init__(
        self, context: Context, staged: Points, rows: TableData, subset: Snapshot | None
    ) -> None:
        super().__init__(context, staged, rows, subset)
        if isinstance(staged.reach.radius, Register):
            self._read[staged.reach.radius] = None
        self.count = self._longest = self._bins = 0
        self._sizes: list[int] | None = None  # of the box, if the grid is dense
        self._form = word_struct(staged.settings.slots)
        self._copies = weakref.WeakValueDictionary[Hashable, Copy]()  # the kernels own them

    def copy(self, field: Column | None, slots: tuple[int, ...] = ()) -> Copy:
        if (found := self._copies.get((field, slots))) is None:
            found = self._copies[field, slots] = Copy(self, field, slots)
        return found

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
        self.count, self._longest = grouping.group(space, 2, count, self._bins)
        margin = grouping.MARGIN
        if not space.context.device.spreads:  # a GPU's threads fill a bin in no fixed order
            sorting.sort_segments(space, 2, self.count, self._longest)
            space.exchange(sorting.in_order(2), _PAIRS)
            margin = 0
        self._write(settings | {Setting.COUNT: self.count})
        space.reserve(staged.entries, max(self.count, 1))
        self.run("list_entries", self.count, about=(side, margin))
        self._measure_disorder(staged.entries, staged.axes, self.count)
        return 0

    def _choose_cells(self, radius: float, bounds: Sequence[float]) -> dict[int, float]:
        """The `Setting`s of a build. `bounds` has the least and greatest value on each axis."""
        periods, reach = self.staged.periods, radius * _SLACK
        error = 8 * float(np.finfo(self.staged.real.dtype).eps)
        scale = 2.0 ** -(math.floor(math.log2(reach)) + _TILE_BITS)
        columns = int(1 / (reach * scale))
        # At half the period, rounding must not let both images of a row in.
        limit = min([radius, *(x / 2 * (1 - error) for x in periods if x)])
        edges = (x * (0.5 - error) - reach if x else 0 for x in periods)
        is_bounded = all(abs(x * scale) < FARTHEST for x in bounds)
        box = [math.floor(x * scale * columns) for x in bounds] if is_bounded else None
        layers, offset, strides = (box and self._dense_bins(box)) or self._hashed_bins()
        mask = (1 << (self._bins - 1).bit_length()) - 1
        return {
            Setting.LIMIT: limit * limit,
            Setting.SCALE: scale,
            **dict(enumerate(edges, Setting.EDGE)),
            Setting.REACH: min((reach * scale * columns) ** 2, 1),
            Setting.COLUMNS: columns,
            Setting.LAYERS: layers,
            Setting.OFFSET: offset & mask,
            **dict(enumerate(strides, Setting.STRIDE)),
            Setting.MASK: mask,
            Setting.BINS: self._bins,
        }

    def _dense_bins(self, box: Sequence[int]) -> _Numbering | None:
        """Give each cell of a box a bin of its own, unless that would take too many."""
        count, low, high = self.members.count, box[::2], box[1::2]
        # Two spare columns allow for rounding, and keep an image's runs out of the next line.
        sizes = [b - a + 3 for a, b in zip(low, high, strict=True)]
        sizes[-1] += 1
        cells = math.prod(sizes)
        if cells > min(BINS_PER_ENTRY * count + SPARE_BINS, 1 << MOST_BIN_BITS - 1):
            return None
        layers = min(max((count + SPARE_BINS) // cells, 1), _MOST_LAYERS)
        self._sizes, self._bins = sizes, cells * layers
        strides = [math.prod(sizes[axis:]) * layers for axis in range(1, len(sizes))]
        offset = sum((1 - a) * x for a, x in zip(low, [*strides, layers], strict=True))
        return layers, offset, strides

    def _hashed_bins(self) -> _Numbering:
        bits = min((_HASHED_BINS * self.members.count + SPARE_BINS).bit_length(), MOST_BIN_BITS)
        self._sizes, self._bins = None, 1 << bits
        return _HASHED_LAYERS, 0, [x >> (32 - bits) | 1 for x in MIXERS]

    def _write(self, values: dict[int, float]) -> None:
        buffer, numbers = self.space.register(self.staged.settings), range(Setting.COUNT + 1)
        buffer.discard()
        self._form.pack_into(buffer.data.data, 0, *[values.get(slot, 0) for slot in numbers])

    def positions(self) -> list[NDArray[Any]]:
        held = self.space.read(self.staged.entries, self.count)[-1]
        if self.count == self.members.count:
            return [held]
        return [held, np.setdiff1d(self.members.rows.occupied(), held)]

    def summary(self) -> str:
        sizes = " x ".join(map(str, self._sizes or ()))
        bins = f"a box of {sizes} cells" if sizes else f"{self._bins:,} hashed bins"
        return f"{self.count:,} rows in {bins}"

    def slow_paths(self) -> Iterator[str]:
        name = self.staged.name
        if self.count and self._sizes is None:
            yield f"the rows of {name} fill too little of the box round them, so cells are hashed"
        if self._longest >= _CROWDED:
            yield f"one cell of {name} holds {self._longest:,} rows, which a search tries all of"
