"""Splits a kernel that activates cells of sparse grids into an inspector and an executor.

The inspector is the slice of the kernel that finds those cells. It changes nothing, so their blocks
can be allocated, or refused, before the executor reduces into them.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from relalg.staging import ir
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.sparse import ACTIVATE, IS_ACTIVE
from relalg.staging.ir.types import Column, Scalar, Table
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.expand import expand
from relalg.staging.passes.fma import contract
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.promote import promote_own_fields
from relalg.staging.passes.rebuild import rebuild

_STORES = ir.StoreField, ir.StoreFieldAt
_TRUE = ir.Const(Scalar.BOOL, np.True_)


def activation(cell: ir.Value) -> ir.StoreField:
    return ir.StoreField(ACTIVATE, 0, "or", args=(cell, _TRUE))


def _activates(node: ir.Node, row: ir.Value) -> bool:
    if not isinstance(node, _STORES) or node.args[0] is row:
        return False
    return node.column is ACTIVATE or node.column.table.is_sparse


def activated_grids(program: ir.Program) -> list[Table]:
    if not program.activates:
        return []
    nodes = (node for node in ir.walk(program.body) if _activates(node, program.row))
    return list({ir.table_of(node.args[0]): None for node in nodes})


@ir_pass
def within_active_cells(program: ir.Program) -> ir.Program:
    """Drop the reductions into cells that are not active. Those into one cell share a test."""

    def guarded(block: ir.Block) -> ir.Block:
        result, waiting = list[ir.Node](), dict[ir.Value, list[ir.Node]]()

        def flush() -> None:
            for cell, stores in waiting.items():
                result.append(test := ir.LoadField(Scalar.BOOL, IS_ACTIVE, 0, args=(cell,)))
                result.append(ir.If(args=(test,), blocks=(tuple(stores), ())))
            waiting.clear()

        for node in block:
            if _activates(node, program.row):
                if node.args[0] not in waiting:
                    flush()
                waiting.setdefault(node.args[0], []).append(node)
                continue
            if not isinstance(node, ir.Value):
                flush()
            result.append(changed(node, node.args, tuple(map(guarded, node.blocks))))
        flush()
        return tuple(result)

    if not activated_grids(program):
        return program
    return dataclasses.replace(program, body=guarded(program.body), activates=False)


@ir_pass
def _rounded(program: ir.Program) -> ir.Program:
    """Choose the multiply-adds before slicing, so that both parts find the same cells."""
    return dataclasses.replace(contract(program), contracts=False)


@ir_pass
def inspector(program: ir.Program) -> ir.Program:
    program, end, row = _rounded(program), ir.Label(), program.row
    wanted = [any(_activates(x, row) for x in ir.walk((node,))) for node in program.body]
    body = program.body[: len(wanted) - wanted[::-1].index(True)]
    loaded = {x.column for x in ir.walk(body) if isinstance(x, ir.LoadField | ir.LoadFieldAt)}
    searches = tuple(x for x in ir.walk(body) if isinstance(x, ir.Spread | ir.Descent))
    confined = set(ir.walk(searches))  # no jump leaves these

    def sliced(original: ir.Node, node: ir.Node) -> list[ir.Node]:
        if _activates(node, row):
            return [activation(node.args[0])]
        if isinstance(node, _STORES):  # what a row reads back of its own goes into variables below
            return [node] if node.args[0] is row and node.column in loaded else []
        if isinstance(node, ir.Fail) and original not in confined:  # the executor reports it
            return [ir.Leave(end)]
        return [] if isinstance(node, ir.StoreGlobal | ir.Print | ir.Append) else [node]

    program = rebuild(dataclasses.replace(program, body=body), sliced)
    written = {x.column for x in ir.walk(program.body) if isinstance(x, _STORES)}
    scoped = dataclasses.replace(program, body=(ir.Scope(end, blocks=(program.body,)),))
    program = promote_own_fields(expand(scoped, lambda x: getattr(x, "column", None) in written))
    body = tuple(x for x in program.body if not isinstance(x, _STORES) or _activates(x, row))
    name = f"{program.name} (inspector)"
    return eliminate_dead_code(dataclasses.replace(program, name=name, body=body))


def first_activation(block: ir.Block) -> ir.StoreField | None:
    """An inspector's first that is in no loop."""
    for node in block:
        if isinstance(node, ir.StoreField) and node.column is ACTIVATE:
            return node
        for inner in node.blocks if isinstance(node, ir.If | ir.Scope) else ():
            if found := first_activation(inner):
                return found
    return None


@ir_pass
def noting_cells(program: ir.Program, cells: Column) -> ir.Program:
    """An inspector whose rows each write the coordinates of their `first_activation`, or zeros."""
    first, axes = first_activation(program.body), range(len(cells.slots))

    def note(at: list[ir.Value]) -> list[ir.Node]:
        return [ir.StoreField(cells, axis, args=(program.row, x)) for axis, x in enumerate(at)]

    def replace(original: ir.Node, node: ir.Node) -> list[ir.Node]:
        if original is not first:
            return [node]
        at: list[ir.Value] = [ir.Coordinate(Scalar.I32, axis, args=node.args[:1]) for axis in axes]
        return [*at, *note(at), node]

    zeros = note([ir.Const(Scalar.I32, np.int32(0)) for _ in axes])
    return dataclasses.replace(program, body=(*zeros, *rebuild(program, replace).body))


@ir_pass
def executor(program: ir.Program, *, marks: bool) -> ir.Program:
    """With `marks` it activates the cells that it reduces into, in case it rounds otherwise than
    the inspector did."""

    def replace(_: ir.Node, node: ir.Node) -> list[ir.Node]:
        if isinstance(node, _STORES) and node.column is ACTIVATE:
            return []
        is_marked = marks and _activates(node, program.row)
        return [activation(node.args[0]), node] if is_marked else [node]

    return eliminate_dead_code(rebuild(_rounded(program), replace))
