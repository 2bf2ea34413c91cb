"""Turns a scatter through one key into a gather.

A kernel over edges that adds into `e.tail` becomes a kernel over vertices, with a loop over the
edges whose tail each is. What went to the tail is summed in a variable, and what was read there is
read once. Reductions through other keys remain scatters, unless a second loop is asked for: that
runs each row again, from its other end.
"""

from __future__ import annotations

import dataclasses
import functools

from relalg.staging import ir
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.inlining import Inliner
from relalg.staging.ir.operations import exact_identity
from relalg.staging.ir.types import Column, Inverse, stored_as
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.elide_key_checks import can_stop
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.rebuild import rebuild
from relalg.staging.passes.substitute import substitute


def gatherable(program: ir.Program) -> list[Inverse]:
    """The keys of the own row through which a program could gather in place of scattering."""
    nodes = list(ir.walk(program.body))
    stores = [node for node in nodes if isinstance(node, ir.StoreField)]
    if can_stop(program) or not all(store.reduction for store in stores):
        return []
    if any(isinstance(node, ir.ForEach | ir.Descent | ir.StoreFieldAt) for node in nodes):
        return []
    keys = (store.args[0] for store in stores)
    found = {
        Inverse(((key.column, key.slot),)): None
        for key in keys
        if isinstance(key, ir.LoadField)
        and key.args[0] is program.row
        and key.type is not program.table
    }
    return list(found)


def _is_key(program: ir.Program, inverse: Inverse, node: ir.Node) -> bool:
    if not isinstance(node, ir.LoadField) or node.args[0] is not program.row:
        return False
    return ((node.column, node.slot),) == inverse.keys


def other_end(program: ir.Program, inverse: Inverse) -> Inverse | None:
    """The one other key that a program scatters through, if it leads to the same table, and
    the program needs nothing of its own row but those two keys."""
    nodes = list(ir.walk(program.body))
    keys = [node.args[0] for node in nodes if isinstance(node, ir.StoreField)]
    others = [x for x in gatherable(program) if x != inverse]
    if len(others) != 1 or len({key.type for key in keys}) > 1:
        return None
    uses = [*keys, *(node for node in nodes if program.row in node.args)]
    is_all = all(any(_is_key(program, x, use) for x in (inverse, *others)) for use in uses)
    return others[0] if is_all else None


@ir_pass
def gather(program: ir.Program, inverse: Inverse, other: Inverse | None = None) -> ir.Program:
    """The program over the key's target. It runs for each referrer of the rows that it is given,
    and then for each by the `other` key, to reduce what goes through that."""
    if other is None:
        return _gathered(program, inverse)

    def only(*, through_other: bool) -> ir.Program:
        def kept(original: ir.Node, node: ir.Node) -> list[ir.Node]:
            is_other = isinstance(node, ir.StoreField) and _is_key(program, other, original.args[0])
            is_store = isinstance(node, ir.StoreField | ir.StoreGlobal)
            return [] if is_store and is_other != through_other else [node]

        return rebuild(program, kept)

    first = _gathered(only(through_other=False), inverse)
    second = _gathered(only(through_other=True), other)
    copier = Inliner(Builder(), {second.row: first.row} | {x: x for x in program.parameters})
    body = first.body + copier.nested(second.body)
    return eliminate_common_values(dataclasses.replace(first, body=body))


@ir_pass
def _gathered(program: ir.Program, inverse: Inverse) -> ir.Program:
    is_key = functools.partial(_is_key, program, inverse)

    key = next(node for node in ir.walk(program.body) if is_key(node))
    assert isinstance(key, ir.LoadField)
    row = ir.Input(key.type)
    moved = substitute(program, lambda _, node: row if is_key(node) else None)
    stores = [node for node in ir.walk(moved.body) if isinstance(node, ir.StoreField)]
    scattered = {store.column for store in stores if store.args[0] is not row}
    sums: dict[tuple[Column, int], tuple[ir.Variable, ir.StoreField]] = {}
    reads: list[ir.Node] = []

    def replace(_: ir.Node, node: ir.Node) -> list[ir.Node]:
        if isinstance(node, ir.LoadField) and node.args[0] is row:
            reads.append(ir.LoadField(node.type, node.column, node.slot, args=(row,)))
        if not isinstance(node, ir.StoreField) or node.args[0] is not row:
            return [node]
        kind = node.args[1].type
        variable = sums.setdefault((node.column, node.slot), (ir.Variable(kind), node))[0]
        old = ir.Read(kind, variable)
        new = ir.Op(kind, str(node.reduction), args=(old, node.args[1]))
        return [old, new, ir.Assign(variable, args=(new,))]

    body = rebuild(moved, replace).body
    before: list[ir.Node] = [*reads]  # CSE makes the loop's own loads use these
    after: list[ir.Node] = []
    for variable, store in sums.values():
        before.append(ir.Assign(variable, args=(_neutral(store),)))
        after += _finish(variable, store, shared=store.column in scattered)
    loop = ir.ForEach(inverse, program.row, args=(row,), blocks=(body,), position=key.position)
    result = dataclasses.replace(program, row=row, body=(*before, loop, *after))
    return eliminate_dead_code(eliminate_common_values(result))


def _neutral(store: ir.StoreField) -> ir.Const:
    kind = stored_as(store.args[1].type)
    assert store.reduction is not None
    return ir.Const(kind, exact_identity(store.reduction, kind))


def _finish(variable: ir.Variable, store: ir.StoreField, *, shared: bool) -> list[ir.Node]:
    row, place, position = store.args[0], (store.column, store.slot), store.position
    total = ir.Read(variable.type, variable)
    if shared:
        return [total, ir.StoreField(*place, store.reduction, args=(row, total), position=position)]
    old = ir.LoadField(variable.type, *place, args=(row,), position=position)
    new = ir.Op(variable.type, str(store.reduction), args=(old, total))
    return [total, old, new, ir.StoreField(*place, args=(row, new), position=position)]
