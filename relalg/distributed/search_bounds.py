"""Marks a kernel's `Neighbours` loops, so that its inspector finds the points they search round."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from relalg.distributed.regions import Bounds
from relalg.distributed.searches import NearRows
from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild

_OUTSIDE_WINDOW = (
    "a difference in rounding took it to a point round which its rank had not fetched the rows of "
    "{}. Write the point to a field in one kernel, and search round it in the next"
)


class SearchBounds:
    """Before each such loop, a marked program reduces the point into its window's `bounds`, and
    fails if it is outside the `limits`. The `first` search also records the point, in `points`."""

    def __init__(self, program: ir.Program, searches: Sequence[NearRows]) -> None:
        self._twins = {search: search.twin() for search in searches}
        self.first = next((x[0] for x in map(self._site, ir.walk(program.body)) if x), None)
        self.points = self.first.new_column(program.table) if self.first else None

    def _site(self, node: ir.Node) -> tuple[NearRows, list[ir.Value]] | None:
        """If a node is the loop of a search: that search, and the point that it goes round."""
        for search, twin in self._twins.items():
            if isinstance(node, ir.For) and (point := twin.point_of(node)):
                return search, point
        return None

    def is_search(self, node: ir.Node) -> bool:
        return self._site(node) is not None

    @ir_pass
    def marked(self, program: ir.Program) -> ir.Program:
        recorded = next(filter(self.is_search, ir.walk(program.body)), None)

        def replace(original: ir.Node, node: ir.Node) -> Sequence[ir.Node]:
            if (site := self._site(node)) is None:
                return [node]
            c, (search, coordinates), outside = Builder(), site, list[Expr]()
            window, point = search.window, [Expr(c, x) for x in coordinates]
            with c.when(c.every([(x - x).eq(0) for x in point])):  # else it finds nothing
                for axis, x in enumerate(point) if original is recorded else ():
                    assert self.points is not None
                    c.reduce(self.points, axis, "maximum", Expr(c, program.row), x)
                for i, (axis, origin, period) in enumerate(window.views):
                    x = point[axis]
                    if period:
                        x = x - origin - c.apply("rint", (x - origin) * (1 / period)) * period
                    c.total(window.bounds, 2 * i, "minimum", x)
                    c.total(window.bounds, 2 * i + 1, "maximum", x)
                    low, high = (ir.LoadGlobal(x.type, window.limits, 2 * i + k) for k in (0, 1))
                    outside += x < c.compute(low), x > c.compute(high)
                with c.when(functools.reduce(operator.or_, outside)):
                    c.emit(ir.Fail((_OUTSIDE_WINDOW.format(search.name),), position=node.position))
            return [*c.body, node]

        return program if recorded is None else rebuild(program, replace)

    @ir_pass
    def guarded(self, program: ir.Program) -> ir.Program:
        """A marked program with only its checks."""

        def replace(_: ir.Node, node: ir.Node) -> list[ir.Node]:
            is_recording = isinstance(node, ir.StoreField) and node.column is self.points
            return [] if is_recording or is_bounding(node) else [node]

        return program if self.first is None else eliminate_dead_code(rebuild(program, replace))

    @ir_pass
    def cut_short(self, program: ir.Program) -> ir.Program:
        """Stop each row at the last search, unless it may come there again."""
        last = [*filter(self.is_search, ir.walk(program.body))][-1]
        loops = (node for node in ir.walk(program.body) if isinstance(node, ir.Loop | ir.ForEach))
        depth = sum(last in ir.walk(loop.blocks[0]) for loop in loops)
        site = self._site(last)
        if site and any(period for *_, period in site[0].window.views):
            depth -= 1  # the loop over a point's images, which a window takes for one point
        if depth > 0:
            return program
        return rebuild(program, lambda original, node: [ir.Fail(()) if original is last else node])


def is_bounding(node: ir.Node) -> bool:
    return isinstance(node, ir.StoreGlobal) and isinstance(node.register, Bounds)
