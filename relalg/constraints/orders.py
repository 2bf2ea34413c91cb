"""Converts between comparisons of row ids and `Before` nodes.

Row ids shift as rows come and go, but their order does not. So edits may only compare them.
"""

from __future__ import annotations

from relalg.staging import ir
from relalg.staging.errors import StagingError
from relalg.staging.ir.dialects import Before
from relalg.staging.ir.types import Scalar
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild
from relalg.typed.relations import View


@ir_pass
def compare_rows(program: ir.Program) -> ir.Program:
    """Replace comparisons of ids by comparisons of rows, and refuse any other use of an id."""

    def replace(_: ir.Node, node: ir.Node) -> list[ir.Node]:
        match node:
            case ir.Op(args=(ir.RowId(args=(a,)), ir.RowId(args=(b,)))) if _are_ordered(a, b):
                at = node.position
                if node.name in ("eq", "ne"):
                    return [ir.Op(Scalar.BOOL, node.name, args=(a, b), position=at)]
                if node.name == "lt":
                    return [Before(Scalar.BOOL, args=(a, b), position=at)]
                if node.name == "le":
                    after = Before(Scalar.BOOL, args=(b, a), position=at)
                    return [after, ir.Op(Scalar.BOOL, "not", args=(after,), position=at)]
        return [node]

    program = eliminate_dead_code(rebuild(program, replace))
    for node in ir.walk(program.body):
        if isinstance(node, ir.RowId) and not ir.table_of(node.args[0]).is_grid:
            raise StagingError(
                f"in {program.name}: ids shift as rows come and go, so here they may only be "
                f"compared, as in row_id(a) < row_id(b), and not those of a view\n"
                f"{node.position.quote()}\nKeep a number in a field, if you need one. Random "
                "numbers come from ids too, so have a kernel draw them into a field"
            )
    return program


def _are_ordered(a: ir.Value, b: ir.Value) -> bool:
    table = ir.table_of(a)
    return b.type is table and not table.is_grid and not issubclass(table.relation, View)


@ir_pass
def as_kernel(program: ir.Program) -> ir.Program:
    """Undo `compare_rows`, for a program that runs as a kernel, outside any edit phase."""

    def replace(_: ir.Node, node: ir.Node) -> list[ir.Node]:
        if not isinstance(node, Before):
            return [node]
        ids = tuple(ir.RowId(Scalar.I32, args=(row,)) for row in node.args)
        return [*ids, ir.Op(Scalar.BOOL, "lt", args=ids)]

    return rebuild(program, replace)
