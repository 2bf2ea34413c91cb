"""Applies the rule of a marker, for either mode, and defines the rules for single numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from relalg.staging import ir
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.markers import Output, Rule, Ruled, Tangents
from relalg.staging.ir.types import Scalar

Values: TypeAlias = Sequence[ir.Value]
Applied: TypeAlias = tuple[ir.Block, Tangents]


def rule_block(
    ruled: Ruled, args: Values, tangents: Tangents, instead: Rule | None = None
) -> Applied:
    """New code for the tangents of a rule's outputs, given those of its inputs, and those tangents.

    `args` stand for `ruled.args`. The code marks the outputs again, for higher derivatives.
    """
    at = ruled.position
    again = Ruled(ruled.type, ruled.rule, ruled.inputs, args=tuple(args), position=at)
    outputs = [
        Output(x.type, k, args=(x, again), position=at) for k, x in enumerate(args[ruled.inputs :])
    ]
    block, results = (instead or ruled.rule)(args[: ruled.inputs], outputs, tangents)
    return (again, *outputs, *block), results


def marked(value: ir.Value, rule: Rule, *inputs: ir.Value) -> tuple[Ruled, Output]:
    ruled = Ruled(Scalar.BOOL, rule, len(inputs), args=(*inputs, value), position=value.position)
    return ruled, Output(value.type, 0, args=(value, ruled), position=value.position)


def same_rule(inputs: Values, outputs: Values, tangents: Tangents) -> Applied:
    """Each output has the derivative of the input in its place."""
    return (), tangents


def undefined_rule(inputs: Values, outputs: Values, tangents: Tangents) -> Applied:
    """For a constant, whose derivative by the other inputs is NaN where the first holds."""
    code, terms = Builder(), [t for t in tangents if t is not None]
    total = sum((Expr(code, t) for t in terms[1:]), Expr(code, terms[0]))
    test = Expr(code, inputs[0])
    result = test.pick(total * test.pick(code.value(math.nan, total.type), 0), 0)
    return code.body, [result.node]


def _over_length(code: Builder, length: Expr) -> Expr:
    """What to divide by for the slope of a length. At 0 that slope is 0, and has none itself."""
    is_zero = length.eq(0)
    infinity = code.const(math.inf, length.type)
    for node in (nodes := marked(infinity, undefined_rule, is_zero.node, length.node)):
        code.emit(node)
    return is_zero.pick(Expr(code, nodes[1]), length)


def length_rule(inputs: Values, outputs: Values, tangents: Tangents) -> Applied:
    """For the root of a sum of squares."""
    code, (tangent,) = Builder(), tangents
    assert tangent is not None
    result = Expr(code, tangent) * 0.5 / _over_length(code, Expr(code, outputs[0]))
    return code.body, [result.node]


def hypot_rule(inputs: Values, outputs: Values, tangents: Tangents) -> Applied:
    code = Builder()
    size = _over_length(code, Expr(code, outputs[0]))
    pairs = zip(inputs, tangents, strict=True)
    first, *rest = (Expr(code, x) / size * Expr(code, t) for x, t in pairs if t is not None)
    total = sum(rest, first)
    return code.body, [total.node]
