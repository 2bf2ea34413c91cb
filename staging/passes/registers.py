"""Keeps the globals that a scalar step writes in variables, and stores each once, at the end.

One that is reached at a computed index stays in memory.
"""

from __future__ import annotations

import dataclasses

from relalg.staging import ir
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild


@ir_pass
def promote_globals(program: ir.Program) -> ir.Program:
    nodes = [n for n in ir.walk(program.body) if isinstance(n, ir.LoadGlobal | ir.StoreGlobal)]
    indexed = {node.register for node in nodes if node.axes}
    variables = {
        (node.register, node.slot): ir.Variable(node.args[0].type)
        for node in nodes
        if isinstance(node, ir.StoreGlobal) and not node.reduction and node.register not in indexed
    }

    def replace(_: ir.Node, node: ir.Node) -> list[ir.Node]:
        if isinstance(node, ir.LoadGlobal | ir.StoreGlobal):
            variable = variables.get((node.register, node.slot))
            if variable and isinstance(node, ir.LoadGlobal):
                return [ir.Read(node.type, variable)]
            if variable:
                return [ir.Assign(variable, args=node.args)]
        return [node]

    start: list[ir.Node] = []
    end: list[ir.Node] = []
    for place, variable in variables.items():
        old, new = ir.LoadGlobal(variable.type, *place), ir.Read(variable.type, variable)
        start += [old, ir.Assign(variable, args=(old,))]
        end += [new, ir.StoreGlobal(*place, args=(new,))]
    return dataclasses.replace(program, body=(*start, *rebuild(program, replace).body, *end))
