"""The bounding volume hierarchy: a 4-ary tree over rows that are sorted along a Hilbert curve.

Nodes lie in the order of a depth-first walk. Each has its volume, the node that follows all of its
own, and what it is: the number of a leaf, `INNER`, or `UNBOUNDED` if its volume overflowed. So a
walk needs no stack (`tree_walks`).

When rows move, the order is kept and the volumes are refitted, until the order's wear, which
measures how far neighbours on the curve have drifted apart, is too great.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from relalg.frontend.specialiser import Resolve
from relalg.primitives import grouping, sorting
from relalg.primitives.arrays import array, new_counter
from relalg.spatial import hilbert, history
from relalg.spatial.functions import PureFunction
from relalg.spatial.index_state import IndexState, SearchableIndex, StagedIndex, entries
from relalg.spatial.sides import Side
from relalg.spatial.tree_walks import INNER, UNBOUNDED, TreeWalk, node_at
from relalg.staging import ir
from relalg.staging.capture import runtime
from relalg.staging.errors import StagingError
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.types import Column, Scalar, Table, stored_as
from relalg.staging.source import defined_at
from relalg.typed import kinds
from relalg.typed.kinds import KeyKind, Kind, Product, ScalarKind

LEAVES = entries(1)
SAMPLES = 512
MOST_BIN_BITS = 24  # of a code, by which the sort groups the rows
WEAR_FACTOR, WEAR_SLACK = 2, 4  # the rows are sorted again once their wear has grown by more
ESCAPES = new_counter("the rows that escape", (Scalar.I32, 0))
WEAR = new_counter("the wear of an order", (Scalar.F32, 0), (Scalar.I32, 0))


class WearSlot(IntEnum):
    SUM = 0
    ESCAPED = 1


def _method(name: str) -> Callable[..., Any]:
    def call(volume: Any, *others: Any) -> Any:
        found = runtime.attribute(volume, name)
        return runtime.callee(found)(*others) if callable(found) else found

    return call


def _is_finite(c: Builder, volume: Sequence[Expr]) -> Expr:
    return c.every([c.apply("abs", x) < math.inf for x in volume if x.type.is_float])


class Volumes(StagedIndex):
    """The staged functions of a `BVH`, and the programs made from them.

    A row's description is its volume. A row whose volume is not finite escapes.
    """

    def __init__(
        self, name: str, table: Table, resolve: Resolve, volume: Callable[..., Any]
    ) -> None:
        self.volume = PureFunction(name, volume, [KeyKind(table)], resolve)
        self.overlaps: dict[Kind, PureFunction] = {}  # by the kind of volume on the right
        self.kind = kind = self.volume.kind
        cls = kind.cls if isinstance(kind, Product) else object
        if not all(hasattr(cls, member) for member in ("union", "overlaps", "centre")):
            raise StagingError(
                f"{name} needs a volume, such as a Box3, and not {kind}. A Struct of your own is "
                "one if it has union(other), overlaps(other) and centre"
            )
        self._where = defined_at(volume)
        self._union = self._member("union", [kind, kind], resolve)
        if self._union.kind != kind:
            raise StagingError(f"{kind}.union must give a {kind}, not {self._union.kind}")
        self._centre = self._member("centre", [kind], resolve)
        super().__init__(name, [self.volume, self._union, self._centre])
        slots = [stored_as(leaf.type) for leaf in kinds.leaves(kind)]
        self.described = array("volumes", *slots)
        self.nodes = array("nodes", *slots, Scalar.I32, Scalar.I32)
        centre = [stored_as(leaf.type) for leaf in kinds.leaves(self._centre.kind)][:3]
        self.real = Scalar.F64 if Scalar.F64 in centre else Scalar.F32
        self.samples = array("samples", *[self.real] * len(centre))

    def _member(self, name: str, takes: Sequence[Kind], resolve: Resolve) -> PureFunction:
        """Stage a method of the volume. An error also quotes the user's function that made the
        volume.
        """
        try:
            return PureFunction(f"{self.kind}.{name}", _method(name), takes, resolve)
        except StagingError as error:
            message = f"{error}\n{self._where.quote()}      gives this {self.kind}"
            raise StagingError(message) from error.__cause__

    def meet(self, right: StagedIndex, resolve: Resolve) -> None:
        assert isinstance(right, Volumes)
        if right.kind not in self.overlaps:
            test = self._member("overlaps", [self.kind, right.kind], resolve)
            if test.kind != ScalarKind(bool):
                raise StagingError(f"{self.kind}.overlaps must give a Bool, not {test.kind}")
            self.parts.append(test.staged)
            self.overlaps[right.kind] = test

    def walk(self, query: Volumes, query_role: int, *, is_half: bool, spreads: bool) -> TreeWalk:
        left, right = (self, query) if query_role else (query, self)
        return TreeWalk(self.nodes, left.overlaps[right.kind], query_role, is_half, spreads)

    def describe(self, c: Builder, side: Side, row_id: Expr) -> list[Expr]:
        volume = self.volume(c, side.key(row_id), who=["on ", *side.name(row_id), ": "])
        c.total(ESCAPES, 0, "add", self.is_escaped(volume).pick(1, 0))
        return volume

    def is_escaped(self, item: Sequence[Expr]) -> Expr:
        return ~_is_finite(item[0].code, item)

    def _point(self, c: Builder, row_id: Expr) -> list[Expr]:
        return [x.to(self.real) for x in self._centre(c, *c.loads(self.described, row_id))[:3]]

    def sample(self, side: Side) -> ir.Program:
        """Build the program that samples the rows' centres, for `hilbert.frame`."""
        c = Builder()
        step, count = c.named_parameters("step", "count")
        scrambled = (c.item * 40503) % step  # rows may be in some regular order
        member = (c.item * step + scrambled).min(count - 1)
        c.store(self.samples, c.item, *self._point(c, side.member(member)))
        return c.program("build")

    def encode(self, side: Side) -> ir.Program:
        """Build the program that lists each row's Hilbert code and id, to be sorted."""
        c = Builder()
        shift = c.parameter(name="shift")
        centre = c.parameters(len(self.samples.slots), self.real, "centre")
        scale = c.parameter(self.real, "scale")
        row_id = side.member(c.item)
        point = [(x - at) * scale for x, at in zip(self._point(c, row_id), centre, strict=True)]
        high, low = hilbert.encode(c, point)
        first = self.is_escaped(c.loads(self.described, row_id)).pick(-1, high >> shift)
        c.store(grouping.ungrouped(4), c.item, first, high, low, row_id)
        return c.program("build")

    def keep_order(self) -> ir.Program:
        """Build the program that copies the sorted ids to `LEAVES`."""
        c = Builder()
        c.store(LEAVES, c.item, c.load(sorting.in_order(4), c.item, 3))
        return c.program("build")

    def wear(self) -> ir.Program:
        """Build the program that measures how far the order has decayed.

        It sums the squared distance from each row to the next, as a share of that to an unrelated
        row.

        That is like the area of the lowest nodes, whatever the scale and the outliers.
        """
        c = Builder()
        count, row_id = c.parameter(name="count"), c.load(LEAVES, c.item)
        half, own = count >> 1, self._point(c, row_id)

        def squared_distance(leaf: Expr) -> Expr:
            total = c.value(0, self.real)
            for a, b in zip(own, self._point(c, c.load(LEAVES, leaf)), strict=True):
                total += (a - b) * (a - b)
            return total

        near = squared_distance((c.item + 1).min(count - 1))
        far = squared_distance((c.item < half).pick(c.item + half, c.item - half))
        c.total(WEAR, WearSlot.SUM, "add", (near < far).pick(near / far, 1).to(Scalar.F32))
        is_escaped = self.is_escaped(c.loads(self.described, row_id))
        c.total(WEAR, WearSlot.ESCAPED, "add", is_escaped.pick(1, 0))
        return c.program("refit")

    def fit(self, is_lowest: bool) -> ir.Program:
        """Build the program that refits the nodes of one level, from the level below."""
        c = Builder()
        level, depth, count = c.named_parameters("level", "depth", "count")
        first = c.item << (2 * level)
        own = node_at(c, first, level, depth)
        after = node_at(c, first + (count - first).min(1 << (2 * level)), depth, depth)
        if is_lowest:
            leaf = c.loads(self.described, c.load(LEAVES, c.item))
            c.store(self.nodes, own, *leaf, after, c.item)
            return c.program("refit")
        *volume, child, what = map(c.var, c.loads(self.nodes, own + 1))
        with c.loop() as done:
            c.leave_if(child.get() >= after, done)
            *other, onward, kind = c.loads(self.nodes, child.get())
            joined = self._union(c, *(x.get() for x in volume), *other)
            for variable, x in zip(
                (*volume, child, what), (*joined, onward, kind.min(what.get())), strict=True
            ):
                variable.set(x)
        joined = [x.get() for x in volume]
        is_bounded = _is_finite(c, joined) & what.get().ne(UNBOUNDED)
        c.store(self.nodes, own, *joined, after, is_bounded.pick(INNER, UNBOUNDED))
        return c.program("refit")


class TreeState(IndexState):
    """The data of a `BVH` for one set."""

    staged: Volumes
    _build: history.Build | None = None  # whose order `LEAVES` has
    _why_escaped = "have a NaN or an infinity in their volumes"
    _leaves = 0
    _ordered = _fitted = 0  # the versions for which that was done

    def _describe_rows(self, side: Side) -> int:
        self.space.reset(ESCAPES)
        self.run("describe_rows", self.members.count, about=(side,))
        return int(self.space.read_counter(ESCAPES)[0])

    def _wear(self) -> float:
        self.space.reset(WEAR)
        self.run("wear", self._leaves, self._leaves)
        wear, escaped = self.space.read_counter(WEAR)
        return math.inf if escaped else float(wear)

    def order(self, *, insists: bool = False) -> Column:
        build = self.last_build()
        if build is not self._build:
            self.version += self._ordered == self.version  # so that nothing keeps the old order
            self._adopt(build)
        if self._ordered != self.version:
            build, held = self._build, self.members.count - self.escaped
            if (
                build is None
                or self._leaves != held
                or self._wear() > WEAR_FACTOR * build.wear + WEAR_SLACK
            ):
                self._build = None
                self._leaves = self._sort()
                (leaves,) = self.space.read(LEAVES, self._leaves)
                self._build = self.record(history.Build(leaves, self._wear()))
            self._ordered = self.version
        return LEAVES

    def _adopt(self, build: history.Build | None) -> None:
        """Take over a recorded order. One from a checkpoint may hold rows outside the set, so
        check.
        """
        subset, self._build = self.members.subset, None
        if build is not None and (subset is None or np.isin(build.leaves, subset.ids()).all()):
            self.space.write(LEAVES, build.leaves)
            self._build, self._leaves = build, len(build.leaves)

    def _sort(self) -> int:
        space, count, side = self.space, self.members.count, self.members.side()
        samples = min(count, SAMPLES)
        space.reserve(self.staged.samples, samples)
        self.run("sample", samples, count // max(samples, 1), count, about=(side,))
        frame = hilbert.frame(np.array(space.read(self.staged.samples, samples)))
        bits = min(count.bit_length() + 1, MOST_BIN_BITS)
        space.reserve(grouping.ungrouped(4), count)
        self.run("encode", count, hilbert.WORD - bits, *frame, about=(side,))
        leaves = sorting.sort(space, 4, count, 1 << bits)
        space.reserve(LEAVES, leaves)
        self.run("keep_order", leaves)
        return leaves

    def summary(self) -> str:
        return f"built as a tree of {self._leaves:,} leaves"

    def mirrors(self, query: IndexState) -> bool:
        return query is self

    def search(self, query: IndexState, query_role: int, *, is_half: bool) -> SearchableIndex:
        assert isinstance(query, TreeState)
        spreads = self.space.context.device.spreads
        walk = self.staged.walk(query.staged, query_role, is_half=is_half, spreads=spreads)
        numbers = self.fit()
        arrays, held = {self.staged.nodes: self.staged.nodes}, self.staged.described
        return SearchableIndex(
            walk, numbers, LEAVES, self._leaves, arrays, spreads, held=held if spreads else None
        )

    def fit(self, spare: int = 0) -> tuple[int, int]:
        """Bring the nodes up to date, with room for `spare` more. Give their count and depth."""
        self.order()
        depth = (max(self._leaves - 1, 0).bit_length() + 1) // 2
        counts = [-(-self._leaves // 4**level) for level in range(depth + 1)]
        if self._fitted != self.version:
            self.space.reserve(self.staged.nodes, sum(counts) + spare)
            for level, count in enumerate(counts):
                self.run("fit", count, level, depth, self._leaves, about=(not level,))
            self._fitted = self.version
        return sum(counts), depth
