"""Makes a `Spread` of a kernel's loop, if the loop only reduces; and plain loops of a `Spread`."""

from __future__ import annotations

from collections.abc import Sequence

from relalg.staging import ir
from relalg.staging.analysis.accumulation import Uses, sums_of
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.types import Scalar
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild

_ARITHMETIC = ir.Op, ir.Extent, ir.Coordinate, ir.Cell
# These take each lane to be one row of the launch, or else cost as much for a lane that is off.
_BY_ROW = ir.ForEach, ir.LoadFieldAt, ir.StoreField, ir.StoreFieldAt


def spread(loop: ir.For, ranges: Sequence[ir.Value], uses: Uses) -> list[ir.Node] | None:
    """The values that no turn changes, and then a `Spread` of a loop's body over some ranges.

    The fields that the kernel writes on its own row must be in variables already. `uses` are
    those of the whole program.
    """
    nodes, sums = list(ir.walk(loop.blocks[0])), sums_of(loop, uses)
    if sums is None or any(isinstance(node, _BY_ROW) for node in nodes):
        return None
    inside = {*nodes, *(node.number for node in (loop, *nodes) if isinstance(node, ir.For))}
    assigned = {node.variable for node in nodes if isinstance(node, ir.Assign)}
    before, varying = list[ir.Node](), set(inside)
    for node in nodes:
        if (
            (isinstance(node, _ARITHMETIC) and varying.isdisjoint(node.args))
            or (isinstance(node, ir.LoadField | ir.RowId) and node.args[0] not in inside)
            or (isinstance(node, ir.LoadGlobal) and not node.args)
            or (isinstance(node, ir.Read) and node.variable not in assigned)
        ):
            before.append(node)
            varying.remove(node)

    def rest(block: ir.Block) -> ir.Block:
        return tuple(changed(x, x.args, tuple(map(rest, x.blocks))) for x in block if x in varying)

    blocks, ends = (rest(loop.blocks[0]),), tuple(ranges)
    new = ir.Spread(loop.number, (*sums.items(),), args=ends, blocks=blocks, position=loop.position)
    return [*before, new]


@ir_pass
def expand_spreads(program: ir.Program) -> ir.Program:
    """Go through each one's ranges in turn, for scalar code."""

    def replace(_: ir.Node, node: ir.Node) -> Sequence[ir.Node]:
        if not isinstance(node, ir.Spread):
            return [node]
        c, ends = Builder(), ir.LocalArray(Scalar.I32, len(node.args))
        for i, end in enumerate(node.args):
            c.emit(ir.StoreElement(ends, args=(c.const(i), end)))
        with c.counted(c.const(0), c.const(ends.length), 2) as at:
            args = c.element(ends, at), c.element(ends, c.op("add", at, c.const(1)))
            c.emit(ir.For(node.number, args=args, blocks=node.blocks, position=node.position))
        return c.body

    return rebuild(program, replace)
