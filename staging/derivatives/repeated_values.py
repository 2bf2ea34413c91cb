"""Makes the derivatives through `svd` and `eigh` right where values repeat.

There the vectors have no derivative: they turn by `P / gap`, for a perturbation `P`. But in a use
that has one, such as `Q diag(f(w)) Q.T`, turning them changes the result only in proportion to the
gap. So the rule leaves such turns out, and this pass adds their limit by L'Hopital's rule: the
derivative by the gap of the derivative by the turn. It does that wherever a number leaves the
block. If turning the vectors changes that number by more than the gap and rounding explain, its
derivative is NaN.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, Protocol, runtime_checkable

from relalg.staging import ir
from relalg.staging.derivatives.forward import Direction, active_in, push_forward
from relalg.staging.derivatives.rules import Applied, Values, marked
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.liveness import without_dead_code
from relalg.staging.ir.markers import Output, Rule, Ruled, Stopped, Tangents
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.types import Scalar
from relalg.staging.passes.rebuild import rebuild_block

Probe = Literal["turn", "perturbed turn", "gap", "matrix", "error"]
"""A way to move a factorisation.

- turn: the vectors of repeated values turn among themselves.
- perturbed turn: likewise, by an angle of 0 whose derivative is `P` over the rate of "gap".
- gap: the values move apart.
- matrix: the matrix moves as if they had, and the factors stay.
- error: bounds on how far all these may be from an exact repetition.
"""


@runtime_checkable
class SpectralRule(Protocol):
    def probe(self, how: Probe) -> Rule: ...


def _is_spectral(node: ir.Node) -> bool:
    return isinstance(node, Ruled) and isinstance(node.rule, SpectralRule)


def _direction(how: Probe, wanted: Sequence[ir.Value], *, is_bound: bool = False) -> Direction:
    def instead(node: Ruled) -> Rule | None:
        return node.rule.probe(how) if isinstance(node.rule, SpectralRule) else None

    moves_inputs = how in ("matrix", "error")
    return Direction({}, {}, instead, moves_inputs, wanted, is_bound)


def _leaving(node: ir.Node) -> Sequence[ir.Value]:
    """The operands that leave the block, or go into another factorisation."""
    if isinstance(node, Ruled):
        return node.args[: node.inputs] if _is_spectral(node) else ()
    stays = ir.Value, ir.Assign, ir.StoreElement, ir.Print, ir.Fail
    return () if isinstance(node, stays) else node.args


def corrected(block: ir.Block) -> ir.Block:
    if not any(map(_is_spectral, ir.walk(block))):
        return block
    block = without_dead_code(block)
    leaving = [x for node in ir.walk(block) for x in _leaving(node)]
    turned, (turns, sizes, perturbed) = push_forward(
        block,
        [
            _direction("turn", leaving),
            _direction("turn", leaving, is_bound=True),
            _direction("perturbed turn", leaving),
        ],
    )
    if not (leaving := [x for x in leaving if x in turns]):
        return block
    exits = {node for node in ir.walk(turned) if _leaving(node)}
    turned, (gaps, moves, errors) = push_forward(
        turned,
        [
            _direction("gap", [perturbed[x] for x in leaving]),
            _direction("matrix", [turns[x] for x in leaving]),
            _direction("error", [sizes[x] for x in leaving], is_bound=True),
        ],
    )
    copies: dict[ir.Node, ir.Node] = {}

    def mended(code: Builder, value: ir.Value) -> ir.Value:
        def now(x: ir.Value) -> Expr:
            copy = copies.get(x, x)
            assert isinstance(copy, ir.Value)
            return Expr(code, copy)

        turn, is_right = turns[value], code.value(True, Scalar.BOOL)
        bound = now(errors[sizes[value]])
        for change in filter(None, (turn, moves.get(turn))):
            is_right &= ~(code.apply("abs", now(change)) > bound)
        factor = is_right.pick(code.value(1, value.type), math.nan).node
        limit = [now(gaps[perturbed[value]]).node] if perturbed[value] in gaps else []
        ruled, output = marked(now(value).node, _with_limit, factor, now(value).node, *limit)
        code.emit(ruled)
        return code.emit(output)

    def replace(original: ir.Node, node: ir.Node) -> Sequence[ir.Node]:
        code, args = Builder(), list(node.args)
        if original in exits:
            for k, value in enumerate(_leaving(original)):
                args[k] = mended(code, value) if value in turns else args[k]
        elif original in linear and isinstance(node, ir.Op) and node.name in ("mul", "div"):
            for k, value in enumerate(original.args):  # the angle is 0, so only it need vary
                if value not in linear and not isinstance(value, ir.Const):
                    args[k] = code.emit(Stopped(value.type, args=(args[k],)))
        copies[original] = changed(node, tuple(args), node.blocks)
        return [*code.body, copies[original]]

    angles = {x for x in ir.walk(turned) if isinstance(x, Output) and _is_angle(x)}
    linear = active_in(turned, Direction({x: x for x in angles.difference(ir.walk(block))}))
    return without_dead_code(rebuild_block(turned, replace))


def _is_angle(node: Output) -> bool:
    value, ruled = node.args
    return _is_spectral(ruled) and isinstance(value, ir.Const) and not value.value


def _with_limit(inputs: Values, outputs: Values, tangents: Tangents) -> Applied:
    """The inputs are 1 or NaN, the value, and perhaps the zero whose derivative is the limit."""
    code, (_, own, *limit) = Builder(), tangents
    terms = [code.op("mul", own, inputs[0])] if own else []
    terms += filter(None, limit)
    total = code.op("add", *terms) if len(terms) == 2 else next(iter(terms), None)
    return code.body, [total]
