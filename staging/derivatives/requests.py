"""Expands each `Differentiate`, innermost first, into the code for its derivatives."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from relalg.staging import ir
from relalg.staging.derivatives.forward import Direction, push_forward
from relalg.staging.derivatives.preparation import prepared
from relalg.staging.derivatives.reverse import pull_back
from relalg.staging.errors import StagingError
from relalg.staging.ir.builder import Builder, Local
from relalg.staging.ir.dialects import Result
from relalg.staging.ir.liveness import without_dead_code
from relalg.staging.ir.markers import Differentiate, Stopped
from relalg.staging.ir.types import stored_as
from relalg.staging.passes.cse import without_common_values
from relalg.staging.passes.descents import as_loops
from relalg.staging.passes.rebuild import rebuild_block
from relalg.staging.passes.substitute import copied, substituted

_HARMLESS = ir.Value, ir.Assign, ir.StoreElement, ir.Leave, ir.Fail, Result


def expand_requests(body: ir.Block) -> ir.Block:
    """The block has no immutable arrays left."""

    def replace(original: ir.Node, node: ir.Node) -> ir.Block:
        if not isinstance(node, Differentiate):
            return (node,)
        _refuse_effects(original, body)
        return _expanded(node)

    return rebuild_block(without_dead_code(body), replace)


def _refuse_effects(request: ir.Node, body: ir.Block) -> None:
    inside = dict.fromkeys(ir.walk(request.blocks[0]))
    outer = {x.variable for x in ir.walk(body) if isinstance(x, ir.Assign) and x not in inside}
    for node in inside:
        is_known = node.blocks or isinstance(node, (*_HARMLESS, ir.Print))
        if not is_known or (isinstance(node, ir.Assign) and node.variable in outer):
            raise StagingError(
                "a function that is differentiated may only compute its result, but this one "
                f"changes something outside itself\n{node.position.quote()}\n"
                "Make that change in the caller"
            )


def _expanded(request: Differentiate) -> ir.Block:
    inputs, count = request.inputs, len(request.inputs)
    block = rebuild_block(
        request.blocks[0], lambda _, x: _winner_measured(x) if isinstance(x, ir.Descent) else (x,)
    )
    *nodes, result = prepared(without_dead_code(without_common_values(block)))
    found: Sequence[ir.Value]
    if request.is_reverse:
        pullback = pull_back(tuple(nodes), [(result.args[0], _number(result.args[0], 1))], inputs)
        block, found = pullback.body, pullback.adjoints
    else:
        starts = range(count, len(request.args), count)
        seeds = (zip(inputs, request.args[k:], strict=False) for k in starts)
        directions = [
            Direction({x: t for x, t in pairs if _moves(t)}, wanted=result.args) for pairs in seeds
        ]
        block, tangents = push_forward(tuple(nodes), directions)
        found = [of.get(y) or _number(y, 0) for of in tangents for y in result.args]
    pairs = zip(request.results, found, strict=True)
    block += tuple(
        ir.Assign(variable, args=(x,), position=request.position) for variable, x in pairs
    )
    return substituted(block, lambda *_: None, dict(zip(inputs, request.args, strict=False)))


def _winner_measured(descent: ir.Descent) -> ir.Block:
    """Loops that have no derivative, and then the winner's value again, which has."""
    c = Builder()
    least, winner = Local(c, descent.least), c.var(-1)
    within, (*turn, choice) = least.get(), descent.turn(is_entry=True)
    taken = next(x for x in choice.blocks[0] if getattr(x, "variable", None) is descent.least)

    def noted(original: ir.Node, node: ir.Node) -> ir.Block:
        if original is not taken:
            return (node,)
        value = Stopped(descent.least.type, args=node.args)
        note = ir.Assign(winner.variable, args=(descent.entry,))
        return value, ir.Assign(descent.least, args=(value,)), note

    blocks = (rebuild_block(descent.blocks[0], noted),)
    for node in as_loops(dataclasses.replace(descent, blocks=blocks)):
        c.emit(node)
    least.set(within)
    with c.when((entry := winner.get()) >= 0):
        for node in copied([*turn, taken], {descent.entry: entry.node}):
            c.emit(node)
    return c.body


def _moves(tangent: ir.Value) -> bool:
    return not isinstance(tangent, ir.Const) or bool(tangent.value)


def _number(like: ir.Value, number: int) -> ir.Const:
    return ir.Const(like.type, stored_as(like.type).dtype.type(number))
