"""Checks that a user's rule is linear in its tangents. Otherwise the two modes would disagree."""

from __future__ import annotations

from collections.abc import Sequence

from relalg.staging import ir
from relalg.staging.derivatives.forward import Direction, active_in
from relalg.staging.derivatives.partials import is_real
from relalg.staging.errors import StagingError
from relalg.staging.ir.markers import Output
from relalg.staging.source import Position

_SUMS = "add", "sub", "neg", "select", "cast"
_STORES = ir.Assign, ir.StoreElement


def checked_linear(
    block: ir.Block, tangents: Sequence[ir.Value], results: Sequence[ir.Value], rule: Position
) -> set[ir.Value]:
    """The values that are zero, since the tangents that are left out are zeros."""
    linear, zeros = active_in(block, Direction({t: t for t in tangents})), _zeros(block)

    def is_term(x: ir.Value) -> bool:
        return x in linear or x in zeros

    for node in ir.walk(block):
        name = node.name if isinstance(node, ir.Op) else None
        terms = node.args[name == "select" :]
        count = sum(x in linear for x in terms)
        if name in ("mul", "div"):
            is_linear = count < 2 and (name == "mul" or terms[1] not in linear)
        elif name in _SUMS and (name != "cast" or node in linear):
            is_linear = not count or all(map(is_term, terms))
        elif isinstance(node, _STORES):
            is_linear = _home(node) not in linear or is_term(node.args[-1])
        else:
            is_linear = not count or isinstance(node, ir.Print | Output)
        if not is_linear:
            raise _refusal(node.position)
    if not all(x in linear or x in zeros or _is_zero(x) for x in results):
        raise _refusal(rule)
    return zeros - linear


def _home(node: ir.Node) -> object:
    return getattr(node, "variable", None) or getattr(node, "array", None)


def _is_zero(x: ir.Value) -> bool:
    return isinstance(x, ir.Const) and not x.value


def _zeros(block: ir.Block) -> set[ir.Value]:
    """A variable or an array counts as zero until something else is seen to be stored in it."""
    nodes, others = [*ir.walk(block)], set[object]()
    while True:
        zeros = {x for node in nodes for x in node.args if _is_zero(x)}
        for node in nodes:
            if isinstance(node, ir.Read | ir.LoadElement):
                zeros.update([node] * (is_real(node.type) and _home(node) not in others))
            elif isinstance(node, ir.Op) and is_real(node.type):
                found = [x in zeros for x in node.args[node.name == "select" :]]
                is_zero = {"mul": any(found), "div": found[0]}.get(node.name)
                zeros.update([node] * (is_zero or (node.name in _SUMS and all(found))))
        stored = {_home(x) for x in nodes if isinstance(x, _STORES) and x.args[-1] not in zeros}
        if stored <= others:
            return zeros
        others |= stored


def _refusal(position: Position) -> StagingError:
    return StagingError(
        "a rule must be linear in its tangents: a sum of terms, each of which is one tangent times "
        f"factors that do not depend on them. Start such a sum from zero\n{position.quote()}"
    )
