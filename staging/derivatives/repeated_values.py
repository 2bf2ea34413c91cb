"""Makes the derivatives through `svd` and `eigh` right where values repeat.

There the vectors have no derivative: they turn by `P / gap`, for a perturbation `P`. But in a use
that has one, such as `Q diag(f(w)) Q.T`, turning them changes the result only in proportion to the
gap. So the rule leaves such turns out, and this pass adds their limit by L'Hopital's rule: the
derivative by the gap of the derivative by the turn. It does that wherever a number leaves the
block. If turning the vectors changes that number by more than the gap and rounding explain, its
derivative is NaN. So it is if that would be so once the sources of the matrix had moved and the
factors had not, since then the number sees the gap by some other way than the values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, Protocol, runtime_checkable

from relalg.staging import ir
from relalg.staging.derivatives.forward import LOADS, Direction, active_in, push_forward
from relalg.staging.derivatives.partials import is_real
from relalg.staging.derivatives.rules import Applied, Values, marked
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.liveness import without_dead_code
from relalg.staging.ir.markers import Output, Rule, Ruled, Stopped, Tangents
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.types import Scalar, stored_as
from relalg.staging.passes.rebuild import rebuild_block

Probe = Literal["turn", "perturbed turn", "gap", "error"]
"""A way to move a factorisation.

- turn: the vectors of repeated values turn among themselves.
- perturbed turn: likewise, by an angle of 0 whose derivative is `P` over the rate of "gap".
- gap: the values move apart.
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

    return Direction({}, {}, instead, wanted, is_bound)


def _shift(
    sources: Sequence[ir.Value], wanted: Sequence[ir.Value], *, is_bound: bool = False
) -> Direction:
    """Each source moves at a rate of its own, and the factors stay."""

    def still(inputs: Values, outputs: Values, tangents: Tangents) -> Applied:
        return (), [None] * len(outputs)

    rates = (math.sin(1 + k * k) for k in range(len(sources)))
    seeds: dict[ir.Value, ir.Value] = {
        x: ir.Const(x.type, stored_as(x.type).dtype.type(abs(rate) if is_bound else rate))
        for x, rate in zip(sources, rates, strict=True)
    }
    return Direction(seeds, {}, lambda x: still if _is_spectral(x) else None, wanted, is_bound)


def _sources(block: ir.Block) -> list[ir.Value]:
    """What the matrices are made from: loads, values from outside, and earlier factors' results."""
    nodes = dict.fromkeys(ir.walk(block))
    used = {x: None for node in nodes for x in node.args if is_real(x.type)}
    given = [x for x in used if isinstance(x, LOADS) or not (x in nodes or isinstance(x, ir.Const))]
    markers = [*filter(_is_spectral, nodes)]
    entries = [x for marker in markers for x in _leaving(marker)]
    found = active_in(block, Direction({x: x for x in given}, wanted=entries)).intersection(given)
    from_factors = active_in(block, Direction(instead=_shift((), ()).instead))
    for marker in markers:  # no shift passes through the earlier factors, so it starts after them
        before, after = set(_leaving(marker)), {marker}
        for node in reversed(nodes):
            before.update(node.args if node in before and isinstance(node, ir.Op) else ())
        for node in nodes:
            if isinstance(node, ir.Op | Output) and not after.isdisjoint(node.args):
                after.add(node)
                found |= from_factors & before.intersection(node.args)
    return [x for x in used if x in found]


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
    sources = _sources(block)
    turned, (gaps, shifts, shift_sizes) = push_forward(
        turned,
        [
            _direction("gap", [perturbed[x] for x in leaving]),
            _shift(sources, [turns[x] for x in leaving]),
            _shift(sources, [sizes[x] for x in leaving], is_bound=True),
        ],
    )
    zeros = {x: [(turns[x], sizes[x])] for x in leaving}  # each with the size of its terms
    for x in zeros:
        zeros[x] += [(shifts[turns[x]], shift_sizes[sizes[x]])] if turns[x] in shifts else []
    bounded = [size for pairs in zeros.values() for _, size in pairs]
    turned, (errors,) = push_forward(turned, [_direction("error", bounded, is_bound=True)])
    copies: dict[ir.Node, ir.Node] = {}

    def mended(code: Builder, value: ir.Value) -> ir.Value:
        def now(x: ir.Value) -> Expr:
            copy = copies.get(x, x)
            assert isinstance(copy, ir.Value)
            return Expr(code, copy)

        is_right = code.value(True, Scalar.BOOL)
        for change, size in zeros[value]:
            bound = now(errors[size]) if size in errors else 0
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
