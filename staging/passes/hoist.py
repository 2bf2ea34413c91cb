"""Loop-invariant code motion: what is the same on every turn of a loop is done once before it."""

from __future__ import annotations

from relalg.staging import ir
from relalg.staging.analysis.indices import Indices
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.types import Table
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild

_PURE = ir.Op, ir.Extent, ir.Coordinate
_LOADS = ir.Read, ir.Lookup, ir.LoadElement, ir.LoadField, ir.LoadFieldAt, ir.LoadGlobal
_GUARDS = ir.Leave, ir.Fail


@ir_pass
def hoist_reads(program: ir.Program) -> ir.Program:
    """From loops over rows: reads of the own row, and of the variables that they do not assign."""
    nodes = list(ir.walk(program.body))
    if not any(map(_is_over_rows, nodes)):
        return program
    written = {n.column for n in nodes if isinstance(n, ir.StoreField | ir.StoreFieldAt | ir.Claim)}

    def replace(_: ir.Node, loop: ir.Node) -> list[ir.Node]:
        if not _is_over_rows(loop):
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


def _is_over_rows(node: ir.Node) -> bool:
    """Whether this is a query's loop, or a counted one that turns positions into keys."""
    return isinstance(node, ir.ForEach) or (
        isinstance(node, ir.For)
        and any(
            isinstance(x, ir.Op) and x.name == "cast" and isinstance(x.type, Table)
            for x in node.blocks[0]
        )
    )


def _without(node: ir.Node, gone: set[ir.Node]) -> ir.Node:
    blocks = (tuple(_without(x, gone) for x in block if x not in gone) for block in node.blocks)
    return changed(node, node.args, tuple(blocks))


@ir_pass
def hoist_invariants(program: ir.Program) -> ir.Program:
    """From counted loops: arithmetic and loads, unless they stand under a branch."""
    indices = Indices(program.body)

    def replace(_: ir.Node, loop: ir.Node) -> list[ir.Node]:
        indices.see(loop)
        if not isinstance(loop, ir.For):
            return [loop]
        statements = (x for x in ir.walk(loop.blocks[0]) if not isinstance(x, ir.Value))
        written = {state for node in statements for state in _state(node)}
        before, kept, varying = list[ir.Node](), list[ir.Node](), set[ir.Node]([loop.number])
        is_guarded = False  # by an earlier check, on which a load's row or index may rely
        for node in loop.blocks[0]:
            is_load = isinstance(node, _LOADS) and written.isdisjoint(_state(node))
            may_move = isinstance(node, _PURE) or (
                is_load and (not is_guarded or _needs_no_check(node, program.row, indices))
            )
            if may_move and varying.isdisjoint(node.args):
                before.append(node)
            else:
                kept.append(node)
                varying.add(node)
                is_guarded = is_guarded or any(isinstance(x, _GUARDS) for x in ir.walk((node,)))
        return [*before, changed(loop, loop.args, (tuple(kept),))]

    return rebuild(program, replace)


def _state(node: ir.Node) -> list[object]:
    """What a node reads or writes."""
    names = "column", "array", "variable", "register"
    return [getattr(node, name) for name in names if hasattr(node, name)]


def _needs_no_check(load: ir.Node, row: ir.Value, indices: Indices) -> bool:
    match load:
        case ir.LoadElement():
            return indices.is_below(load.args[0], load.array.length)
        case ir.LoadFieldAt():
            return load.args[0] is row and indices.is_below(load.args[1], len(load.slots))
    return load.args in ((), (row,))
