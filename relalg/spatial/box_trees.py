"""The tree that `nearest` and `first_hit` descend: boxes round the rows of a BVH.

A node has as many children as the device tests at once, and is numbered as `ir.Descent` says. A
leaf's entries have copies of the numbers that the volume's function loads, so that a search finds
them side by side. The rows start in the BVH's order. Median splits give a better one, and are
made once there have been enough searches to repay them.

No search may prune a row that the user's arithmetic, with its own rounding, would let win. So each
box is widened in proportion to its coordinates, and each query in proportion to its own.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from relalg.frontend.specialiser import Resolve
from relalg.primitives.arrays import Form, array, integers
from relalg.spatial.functions import PureFunction, is_checked_by_host
from relalg.spatial.median_splits import split_order
from relalg.spatial.sides import Side
from relalg.spatial.tree_data import SIZES, TreeData
from relalg.spatial.trees import LEAVES, TreeState, Volumes
from relalg.staging import ir
from relalg.staging.capture import runtime
from relalg.staging.errors import StagingError
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Column, Scalar, stored_as
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.tracing.symbols import describe
from relalg.typed import kinds
from relalg.typed.vectors import Vec
from relalg.typed.volumes import Box2, Box3, Dop, Sphere

POSITIONS, SPLIT = integers("positions by id"), integers("ids by median splits")
_SLACK = 16  # units in the last place
_LEAST_ARITY = 4
_GPU_LEAD = 32  # a guess at how much faster than the host a GPU searches
_MOST_COPIED = 24  # numbers for each row

Path: TypeAlias = tuple[tuple[Column, int], ...]
"""The slots that are loaded in turn to reach a value from a row."""
Bound: TypeAlias = Callable[[Sequence[Expr]], Expr]
"""Takes a box, as its lowest corner and then its highest."""


def _box_of(volume: Any) -> Any:
    if isinstance(volume, Box2 | Box3):
        return volume
    if isinstance(volume, Sphere):
        return Box3.around(volume.centre, margin=volume.radius)
    if isinstance(volume, Dop):
        reach, half = list(volume.reach), len(volume.reach) // 2
        return Box3(-Vec(*reach[half : half + 3]), Vec(*reach[:3]))
    box = runtime.attribute(volume, "box") if hasattr(type(volume), "box") else None
    if not isinstance(box, Box2 | Box3):
        raise StagingError(
            f"nearest and first_hit need a box round each volume, so give {describe(volume)} a "
            "property `box` that returns a Box2 or a Box3"
        )
    return box


def paths_from(row: ir.Value, nodes: Iterator[ir.Node] | ir.Block) -> dict[ir.Node, Path]:
    """The loads that depend on a row alone, through keys that cannot be None."""
    paths: dict[ir.Node, Path] = {row: ()}
    for node in nodes:
        if isinstance(node, ir.LoadField) and node.args[0] in paths:
            paths[node] = (*paths[node.args[0]], (node.column, node.slot))
        elif isinstance(node, ir.Require) and is_checked_by_host(node) and node.args[0] in paths:
            paths[node] = paths[node.args[0]]
    return paths


def _room(numbers: Sequence[Expr]) -> Expr:
    """More than rounding and underflow take from a short computation on these."""
    limits = np.finfo(numbers[0].type.dtype)
    size = functools.reduce(Expr.max, (x.code.apply("abs", x) for x in numbers))
    return size * (_SLACK * float(limits.eps)) + _SLACK * math.sqrt(limits.smallest_normal)


def _offsets(point: Sequence[Expr]) -> Callable[[Sequence[Expr]], list[tuple[Expr, Expr]]]:
    """Gives the ways from a widened point to a box's lowest and highest face on each axis."""
    room, axes = _room(point), len(point)
    ends = [(x + room, x - room) for x in point]
    return lambda box: [(box[i] - a, box[axes + i] - b) for i, (a, b) in enumerate(ends)]


def squared_gap(point: Sequence[Expr]) -> Bound:
    """A lower bound on the squared distance from a point to a box."""
    offsets, zero = _offsets(point), point[0].code.value(0, point[0].type)

    def bound(box: Sequence[Expr]) -> Expr:
        gaps = [zero.max(low).max(zero.code.apply("neg", high)) for low, high in offsets(box)]
        return functools.reduce(Expr.__add__, (gap * gap for gap in gaps))

    return bound


def entry_time(origin: Sequence[Expr], direction: Sequence[Expr]) -> Bound:
    """A lower bound on when a ray enters a box, and infinity if it does not.

    A ray in the plane of a face gives a NaN, and may go either way: it is outside the true box.
    """
    c, real = origin[0].code, origin[0].type
    offsets, rates = _offsets(origin), [c.value(1, real) / x for x in direction]

    def bound(box: Sequence[Expr]) -> Expr:
        near, far = c.value(0, real), c.value(math.inf, real)
        for (low, high), rate in zip(offsets(box), rates, strict=True):
            a, b = low * rate, high * rate
            near, far = near.max(a.min(b)), far.min(a.max(b))
        return (near <= far).pick(near, math.inf)

    return bound


class BoxTree(TreeData):
    """The boxes and entries for one set. An entry is a row's position, its id, and its copies."""

    def __init__(self, state: TreeState, resolve: Resolve) -> None:
        super().__init__(state)
        volumes: Volumes = state.staged
        self.box = PureFunction(f"{volumes.kind}.box", _box_of, [volumes.kind], resolve)
        self.parts.append(self.box.staged)
        assert isinstance(self.box.kind, kinds.Product)
        self.point = self.box.kind.parts[0]
        slots = [stored_as(leaf.type) for leaf in kinds.leaves(self.box.kind)]
        self.real, self.axes = slots[0], len(slots) // 2
        self.arity = max(self.context.device.lanes, _LEAST_ARITY)
        program = volumes.volume.staged.program
        paths = paths_from(program.parameters[0], program.body)
        loads = (x for x in paths if isinstance(x, ir.LoadField) and stored_as(x.type).is_float)
        self.copied = {paths[x]: stored_as(x.type) for x in list(loads)[:_MOST_COPIED]}
        form: Form = "blocks" if self.context.device.spreads else "records"
        self.boxes = array("boxes", *slots, form=form)
        self.entries = array("entries", Scalar.I32, Scalar.I32, *self.copied.values(), form=form)
        self._centres = array("centres", *slots[: self.axes], form="planes")
        self._build, self._order, self._searches = state.last_build(), LEAVES, 0

    def count_rows(self, count: int) -> None:
        self._searches += count

    def choose_order(self) -> Column:
        """No result depends on the order, so a checkpoint need not hold this choice."""
        state, device = self.state, self.context.device
        if self._build is not (build := state.last_build()):
            self._build, self._order, self._searches = build, LEAVES, 0
        count = state.members.count - state.escaped
        cost = device.tuning.tree_searches * count * (_GPU_LEAD if device.has_own_memory else 1)
        if self._order is LEAVES and self._searches > cost and count > self.arity:
            state.space.reserve(self._centres, count)
            self.run(self._centre, count)
            order = split_order(state.space.read(self._centres, count), self.arity)
            state.space.write(SPLIT, state.space.read(LEAVES, count)[0][order])
            state.space.reserve(self._centres, 0)
            self._order = SPLIT
        return self._order

    def summary(self) -> str:
        how = "along a Hilbert curve" if self._order is LEAVES else "by median splits"
        return f"{self.state.members.count:,} rows, {self.arity} to a node, {how}"

    def update(self, side: Side) -> None:
        state, space, arity = self.state, self.state.space, self.arity
        count = state.members.count
        counts = [-(-count // arity)]  # of nodes, by level from the leaves up
        while counts[-1] > arity:
            counts.append(-(-counts[-1] // arity))
        firsts = [(arity**depth - arity) // (arity - 1) for depth in range(len(counts), 0, -1)]
        space.reserve(self.entries, count)
        space.reserve(POSITIONS, state.members.rows.count)
        space.reserve(self.boxes, firsts[0] + counts[0] + arity)
        self.run(self._list, count, count - state.escaped, about=(side, self._order))
        below = 0, count
        for level, (first, nodes) in enumerate(zip(firsts, counts, strict=True)):
            self.run(self._fit, -(-nodes // arity) * arity, first, *below, about=(not level,))
            below = first, nodes
        space.write(SIZES, np.array([firsts[0], count]))

    def _centre(self) -> ir.Program:
        c = Builder()
        box = self.box(c, *c.loads(self.state.staged.described, c.load(LEAVES, c.item)))
        ends = zip(box[: self.axes], box[self.axes :], strict=True)
        c.store(self._centres, c.item, *(low / 2 + high / 2 for low, high in ends))
        return c.program("build")

    def _list(self, side: Side, order: Column) -> ir.Program:
        """Build the program that fills the entries."""
        c = Builder()
        row_id = self.id_at(c, order, c.item, c.parameter(name="held"))
        key = side.key(row_id)
        copies = [self.reached(c, key, path) for path in self.copied]
        c.store(self.entries, c.item, key.to(Scalar.I32), row_id, *copies)
        c.store(POSITIONS, row_id, key.to(Scalar.I32))
        return eliminate_common_values(c.program("refit"))

    def reached(self, c: Builder, row: Expr, path: Path) -> Expr:
        """Load the value at the end of a path."""
        for column, slot in path:
            kind = column.slots[slot]
            kind = kind if isinstance(kind, Scalar) else self.context.storage.resolve(kind)
            row = c.compute(ir.LoadField(kind, column, slot, args=(row.node,)))
        return row

    def _fit(self, is_leaf: bool) -> ir.Program:
        """Build the program that fits the boxes of one level. Spare nodes lie at infinity."""
        c, axes = Builder(), self.axes
        first, first_below, below = c.named_parameters("first", "first_below", "below")
        start = c.item * self.arity
        ends = [c.var(x, self.real) for x in (math.inf, -math.inf) for _ in range(axes)]
        with c.range(start, below.min(start + self.arity)) as i:
            if is_leaf:
                row_id = c.load(self.entries, i, 1)
                box = self.widened(c, c.loads(self.state.staged.described, row_id))
            else:
                box = c.loads(self.boxes, first_below + i)
            for k, (end, x) in enumerate(zip(ends, box, strict=True)):
                end.set(end.get().min(x) if k < axes else end.get().max(x))
        box = [(start < below).pick(end.get(), math.inf) for end in ends]
        c.store(self.boxes, first + c.item, *box)
        return c.program("refit")

    def widened(self, c: Builder, volume: Sequence[Expr]) -> list[Expr]:
        """The box round a volume. If that is not finite, it is all of space."""
        box = self.box(c, *volume)
        room, is_finite = _room(box), ~self.state.staged.is_escaped(box)
        lows = (is_finite.pick(x - room, -math.inf) for x in box[: self.axes])
        return [*lows, *(is_finite.pick(x + room, math.inf) for x in box[self.axes :])]
