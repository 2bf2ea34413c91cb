"""Makes a `Spread` of a kernel's loop, if the loop only reduces."""

from __future__ import annotations

from collections.abc import Sequence

from relalg.staging import ir
from relalg.staging.analysis.accumulation import Uses, sums_of
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.operations import identity
from relalg.staging.ir.types import stored_as

_ARITHMETIC = ir.Op, ir.Extent, ir.Coordinate, ir.Cell


def spread(
    loop: ir.For, ranges: Sequence[ir.Value], row: ir.Input, uses: Uses
) -> list[ir.Node] | None:
    """The nodes that run a loop's body for the numbers in some ranges, side by side.

    The fields that the kernel writes on its own `row` must be in variables already. `uses` are
    those of the whole program. It gives None if the order of the turns matters.
    """
    nodes, sums = list(ir.walk(loop.blocks[0])), sums_of(loop, uses, may_fail=True)
    if sums is None or any(_needs_own_lane(node, row) for node in nodes):
        return None
    before, inside = list[ir.Node](), {loop.number, *nodes}
    inside |= {node.number for node in nodes if isinstance(node, ir.For)}
    assigned = {node.variable for node in nodes if isinstance(node, ir.Assign)}
    varying = set(inside)

    def is_at_hand(key: ir.Value) -> bool:
        """Whether a key is the same on each turn, and leads to a row whatever the loop tests."""
        return key not in inside or (isinstance(key, ir.LoadField | ir.Cell) and key not in varying)

    for node in nodes:
        if (
            (isinstance(node, _ARITHMETIC) and varying.isdisjoint(node.args))
            or (isinstance(node, ir.LoadField | ir.RowId) and is_at_hand(node.args[0]))
            or (isinstance(node, ir.LoadGlobal) and not node.args)
            or (isinstance(node, ir.Read) and node.variable not in assigned)
        ):
            before.append(node)
            varying.remove(node)

    start, end = Builder(), Builder()
    totals: dict[tuple[object, ...], ir.Variable] = {}

    def summed(store: ir.StoreField, how: ir.Reduction) -> ir.Block:
        """A sum in a variable, in place of a scatter to the own row at each turn."""
        kind, c = stored_as(store.args[1].type), Builder()
        if (place := (store.column, store.slot)) not in totals:
            totals[place] = start.variable(start.const(identity(how, kind), kind))
            sums[totals[place]] = how
            end.emit(changed(store, (row, end.read(totals[place])), ()))
        c.assign(totals[place], c.op(how, c.read(totals[place]), store.args[1]))
        return c.body

    def rest(block: ir.Block) -> ir.Block:
        kept = list[ir.Node]()
        for node in filter(varying.__contains__, block):
            if isinstance(node, ir.StoreField) and node.reduction and node.args[0] is row:
                kept += summed(node, node.reduction)
            else:
                kept.append(changed(node, node.args, tuple(map(rest, node.blocks))))
        return tuple(kept)

    blocks, ends = (rest(loop.blocks[0]),), tuple(ranges)
    new = ir.Spread(loop.number, (*sums.items(),), args=ends, blocks=blocks, position=loop.position)
    return [*before, *start.body, new, *end.body]


def _needs_own_lane(node: ir.Node, row: ir.Input) -> bool:
    """Whether a node's lowering takes each lane to be one row of the launch."""
    is_indexed = isinstance(node, ir.LoadFieldAt | ir.StoreFieldAt) and node.args[0] is row
    return is_indexed or isinstance(node, ir.ForEach)
