"""Scalar promotion: keeps the fields that a kernel writes on its own row in variables.

Each is loaded at the start, unless every path overwrites it first, and stored once at the end.
The race check, or a sweep's colouring, has made sure that no other row can tell.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Container
from typing import TypeAlias

import numpy as np

from relalg.staging import ir
from relalg.staging.analysis.conflicts import aliased
from relalg.staging.ir.types import Column, Scalar
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild

_BARRIERS = ir.Require, ir.Fail, ir.LoadFieldAt, ir.StoreFieldAt
_Assigned: TypeAlias = set[ir.Variable] | None  # None where no path leads


@ir_pass
def promote_own_fields(program: ir.Program) -> ir.Program:
    stores = (n for n in ir.walk(program.body) if isinstance(n, ir.StoreField) and not n.reduction)
    chosen = (n for n in ir.walk(program.body) if isinstance(n, ir.LoadFieldAt | ir.StoreFieldAt))
    in_memory = {node.column for node in chosen} | aliased(program)
    writes = [n for n in stores if n.args[0] is program.row and n.column not in in_memory]
    positions = {(n.column, n.slot): n.position for n in writes}
    variables = {(n.column, n.slot): ir.Variable(n.args[1].type) for n in writes}

    def replace(_: ir.Node, node: ir.Node) -> list[ir.Node]:
        if isinstance(node, ir.LoadField | ir.StoreField) and (node.column, node.slot) in variables:
            variable = variables[node.column, node.slot]
            if program.is_sweep and node.args[0] is not program.row:
                return [node]
            if isinstance(node, ir.LoadField):
                return [ir.Read(node.type, variable, position=node.position)]
            return [ir.Assign(variable, args=node.args[1:], position=node.position)]
        return [node]

    body = list(rebuild(program, replace).body)
    for (column, slot), variable in variables.items():
        value, position = ir.Read(variable.type, variable), positions[column, slot]
        body += [value, ir.StoreField(column, slot, args=(program.row, value), position=position)]
    loaded, start = _read_unassigned(tuple(body)), list[ir.Node]()
    for (column, slot), variable in variables.items():
        if variable in loaded:
            start += _load(program, column, slot, variable)
    result = dataclasses.replace(program, body=(*start, *body))
    result = eliminate_dead_code(eliminate_common_values(result))
    # The load that kept a sweep's field in memory may have turned out to be dead.
    return promote_own_fields(result) if aliased(program) - aliased(result) else result


@ir_pass
def store_early(program: ir.Program, columns: Container[Column]) -> ir.Program:
    """Write each slot of some fields as soon as its value is known, and so not promote them.

    A value with more slots than there are registers would otherwise go through the stack.
    """
    after = defaultdict[int, list[ir.Node]](list)  # by the place in the body that they follow
    places: dict[object, int] = {}  # of each value, and of the last access to each slot
    barrier = -1
    for i, node in enumerate(program.body):
        place = i
        if isinstance(node, ir.StoreField) and node.column in columns and not node.reduction:
            before = (places.get(x, -1) for x in (*node.args, (node.column, node.slot)))
            place, slots = max(barrier, *before), range(node.slot, node.slot + 1)
            args = node.args[0], ir.Const(Scalar.I32, np.int32(0)), node.args[1]
            after[place].append(
                ir.StoreFieldAt(node.column, slots, args=args, position=node.position)
            )
        else:
            after[place].append(node)
        places[node] = place
        if isinstance(node, ir.LoadField | ir.StoreField):
            places[node.column, node.slot] = place
        elif node.blocks or isinstance(node, _BARRIERS):
            barrier = i
    body = tuple(node for place in sorted(after) for node in after[place])
    return dataclasses.replace(program, body=body)


def _load(program: ir.Program, column: Column, slot: int, variable: ir.Variable) -> list[ir.Node]:
    value = ir.LoadField(variable.type, column, slot, args=(program.row,))
    return [value, ir.Assign(variable, args=(value,))]


def _read_unassigned(body: ir.Block) -> set[ir.Variable]:
    """The variables that some path may read before it assigns them (definite assignment)."""
    found: set[ir.Variable] = set()
    leaving = defaultdict[ir.Label, list[_Assigned]](list)

    def after(block: ir.Block, assigned: _Assigned) -> _Assigned:
        assigned = None if assigned is None else set(assigned)
        for node in block:
            if assigned is None:
                break
            ends = [after(inner, assigned) for inner in node.blocks]
            match node:  # a loop may make no turn, so it assigns nothing
                case ir.Read() if node.variable not in assigned:
                    found.add(node.variable)
                case ir.Assign():
                    assigned.add(node.variable)
                case ir.If():
                    assigned = _on_every(ends)
                case ir.Scope():
                    assigned = _on_every(ends + leaving.pop(node.label, []))
                case ir.Leave():
                    leaving[node.label].append(assigned)
                    return None
        return assigned

    after(body, set())
    return found


def _on_every(paths: list[_Assigned]) -> _Assigned:
    reached = [assigned for assigned in paths if assigned is not None]
    return set.intersection(*reached) if reached else None
