"""Applies the rule of a marker, for either mode."""

from __future__ import annotations

from collections.abc import Sequence

from relalg.staging import ir
from relalg.staging.ir.markers import Output, Ruled, Tangents


def rule_block(
    ruled: Ruled, args: Sequence[ir.Value], tangents: Tangents
) -> tuple[ir.Block, Tangents]:
    """New code for the tangents of a rule's outputs, given those of its inputs, and those tangents.

    `args` stand for `ruled.args`. The code marks the outputs again, for higher derivatives.
    """
    at = ruled.position
    again = Ruled(ruled.type, ruled.rule, ruled.inputs, args=tuple(args), position=at)
    outputs = [
        Output(x.type, k, args=(x, again), position=at) for k, x in enumerate(args[ruled.inputs :])
    ]
    block, results = ruled.rule(args[: ruled.inputs], outputs, tangents)
    return (again, *outputs, *block), results
