"""Turns the accesses to rows from `emit` and `merge` into the nodes of the join dialect."""

from __future__ import annotations

from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.ir.dialects import Fresh, ReadBack, Write
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.expand import expand
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild


@ir_pass
def name_new_rows(program: ir.Program) -> ir.Program:
    """Name each new row by its site. Any other use of one is refused."""

    def is_indexed(node: ir.Node) -> bool:
        is_at = isinstance(node, ir.LoadFieldAt | ir.StoreFieldAt)
        return is_at and isinstance(node.args[0], Fresh)

    def replace(_: ir.Node, node: ir.Node) -> list[ir.Node]:
        if isinstance(node, ir.LoadField | ir.StoreField) and isinstance(
            row := node.args[0], Fresh
        ):
            place = row.site, node.column, node.slot
            if isinstance(node, ir.LoadField):
                return [ReadBack(node.type, *place, position=node.position)]
            return [Write(*place, args=node.args[1:], position=node.position)]
        return [node]

    program = eliminate_dead_code(rebuild(expand(program, is_indexed), replace))
    for arg in (arg for node in ir.walk(program.body) for arg in node.args):
        if isinstance(arg, Fresh):
            maker = "kernel" if program.kind == "rows" else "join"
            raise StagingError(
                f"in {program.name}: the row from this {arg.site.verb} has no place in its table "
                f"until the {maker} ends, so only its fields can be used, under one name\n"
                + arg.position.quote()
            )
    return program
