"""Checks that a user's rule is linear in its tangents. Otherwise the two modes would disagree."""

from __future__ import annotations

from collections.abc import Sequence

from relalg.staging import ir
from relalg.staging.derivatives.forward import Direction, active_in
from relalg.staging.errors import StagingError
from relalg.staging.ir.markers import Output
from relalg.staging.source import Position

_CARRIERS = ir.Assign, ir.StoreElement, ir.Print, Output


def need_linear(
    block: ir.Block, tangents: Sequence[ir.Value], results: Sequence[ir.Value], rule: Position
) -> None:
    """The tangents that are left out are zeros, which the block may have multiplied."""
    linear = active_in(block, Direction({t: t for t in tangents}))
    zeros: set[ir.Node] = set()

    def is_zero(x: ir.Value) -> bool:
        return not x.value if isinstance(x, ir.Const) else x in zeros

    for node in ir.walk(block):
        name = node.name if isinstance(node, ir.Op) else None
        terms = node.args[name == "select" :]
        count = sum(x in linear for x in terms)
        if name in ("mul", "div"):
            is_linear = count < 2 and (name == "mul" or terms[1] not in linear)
            zeros.update([node] * any(map(is_zero, terms)))
        elif name in ("add", "sub", "neg", "select") or (name == "cast" and node in linear):
            is_linear = not count or all(x in linear or is_zero(x) for x in terms)
            zeros.update([node] * all(map(is_zero, terms)))
        else:
            is_linear = not count or isinstance(node, _CARRIERS)
            zeros.update([node] * isinstance(node, ir.Read | ir.LoadElement))  # they may be
        if not is_linear:
            raise _refusal(node.position)
    if not all(x in linear or is_zero(x) for x in results):
        raise _refusal(rule)


def _refusal(position: Position) -> StagingError:
    return StagingError(
        "a rule must be linear in its tangents: a sum of terms, each of which is one tangent times "
        f"factors that do not depend on them\n{position.quote()}"
    )
