"""Readies a block for either mode, so that its derivatives are right at singular points."""

from __future__ import annotations

from collections.abc import Sequence

from relalg.staging import ir
from relalg.staging.derivatives.partials import is_real
from relalg.staging.derivatives.repeated_values import corrected
from relalg.staging.derivatives.rules import hypot_rule, length_rule, marked, same_rule
from relalg.staging.ir.builder import Builder
from relalg.staging.ir.markers import Output, Rule, Ruled
from relalg.staging.passes.rebuild import rebuild_block


def prepared(block: ir.Block) -> ir.Block:
    """Prepare a block once for each time that it is differentiated. No value changes."""
    return corrected(rebuild_block(block, _with_lengths))


def _with_lengths(_: ir.Node, node: ir.Node) -> Sequence[ir.Node]:
    """Gives a length slope 0 at 0, and its square the derivatives of the sum of squares."""
    if not isinstance(node, ir.Op) or not is_real(node.type):
        return [node]
    a, b = node.args[0], node.args[-1]
    if node.name == "sqrt" and _is_sum_of_squares(a):
        return [node, *marked(node, length_rule, a)]
    if node.name == "hypot":
        return [node, *marked(node, hypot_rule, a, b)]
    if node.name != "mul":
        return [node]
    if a is b and isinstance(a, ir.Op) and a.name == "abs":
        return [ir.Op(node.type, "mul", args=a.args * 2, position=node.position)]
    for whole, length in (a, b), (b, a):
        if _rule_of(length) in (length_rule, hypot_rule):
            others = _other_factors(whole, length)
            if others is not None:
                code = Builder()
                product = _square(code, length)
                for factor in others:
                    product = code.op("mul", product, factor)
                return [*code.body, node, *marked(node, same_rule, product)]
    return [node]


def _rule_of(value: ir.Value) -> Rule | None:
    ruled = value.args[1] if isinstance(value, Output) else None
    return ruled.rule if isinstance(ruled, Ruled) else None


def _other_factors(product: ir.Value, factor: ir.Value, depth: int = 3) -> list[ir.Value] | None:
    """The rest of a product that has this factor."""
    if product is factor:
        return []
    if depth and isinstance(product, ir.Op) and product.name == "mul":
        for part, other in product.args, product.args[::-1]:
            if (rest := _other_factors(part, factor, depth - 1)) is not None:
                return [*rest, other]
    return None


def _square(code: Builder, length: ir.Value) -> ir.Value:
    a, b, *_ = length.args[1].args
    if _rule_of(length) is length_rule:
        return a
    return code.op("add", code.op("mul", a, a), code.op("mul", b, b))


def _is_sum_of_squares(value: ir.Value) -> bool:
    pending, seen = [value], set[ir.Value]()
    while pending:
        term = pending.pop()
        name = term.name if isinstance(term, ir.Op) else None
        if name == "add":
            pending += set(term.args) - seen
            seen.update(term.args)
        elif not (term.args[0] is term.args[1] if name == "mul" else _is_constant(term)):
            return False
    return True


def _is_constant(value: ir.Value) -> bool:
    return isinstance(value, ir.Const) and value.value >= 0
