"""Loop-invariant code motion for query loops: what a loop reads of the kernel's own row, or from a
variable that it does not assign, is read once before it."""

from __future__ import annotations

from relalg.staging import ir
from relalg.staging.ir.nodes import changed
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild


@ir_pass
def hoist_reads(program: ir.Program) -> ir.Program:
    nodes = list(ir.walk(program.body))
    if not any(isinstance(node, ir.ForEach) for node in nodes):
        return program
    written = {n.column for n in nodes if isinstance(n, ir.StoreField | ir.StoreFieldAt | ir.Claim)}

    def replace(_: ir.Node, loop: ir.Node) -> list[ir.Node]:
        if not isinstance(loop, ir.ForEach):
            return [loop]
        inside = list(ir.walk(loop.blocks[0]))
        assigned = {node.variable for node in inside if isinstance(node, ir.Assign | ir.Claim)}
        fixed = [
            node
            for node in inside
            if (isinstance(node, ir.Read) and node.variable not in assigned)
            or (
                isinstance(node, ir.LoadField)
                and node.args == (program.row,)
                and node.column not in written
            )
        ]
        return [*fixed, _without(loop, set(fixed))]

    return eliminate_common_values(rebuild(program, replace))


def _without(node: ir.Node, gone: set[ir.Node]) -> ir.Node:
    blocks = (tuple(_without(x, gone) for x in block if x not in gone) for block in node.blocks)
    return changed(node, node.args, tuple(blocks))
