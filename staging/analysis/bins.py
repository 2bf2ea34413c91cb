"""Groups the reductions into globals that a program reaches at a computed index."""

from __future__ import annotations

from typing import NamedTuple

from relalg.staging import ir
from relalg.staging.ir.types import Register, Scalar


class BinnedSlots(NamedTuple):
    """The span of a global's slots that are reduced with one type and operator."""

    register: Register
    type: Scalar
    reduction: ir.Reduction
    slots: range


def binned_slots(program: ir.Program) -> dict[ir.StoreGlobal, BinnedSlots]:
    """The span of each reduction into such a global, those into its fixed slots included."""
    stores = [node for node in ir.walk(program.body) if isinstance(node, ir.StoreGlobal)]
    indexed = {node.register for node in stores if node.axes}
    groups: dict[tuple[Register, Scalar, ir.Reduction], list[ir.StoreGlobal]] = {}
    for node in stores:
        if node.register in indexed and node.reduction:
            key = node.register, node.register.slots[node.slot], node.reduction
            groups.setdefault(key, []).append(node)
    found: dict[ir.StoreGlobal, BinnedSlots] = {}
    for key, nodes in groups.items():
        first = min(node.slot for node in nodes)
        last = max(n.slot + sum((count - 1) * stride for count, stride in n.axes) for n in nodes)
        found |= dict.fromkeys(nodes, BinnedSlots(*key, range(first, last + 1)))
    return found
