"""Loop fusion: makes two programs over one table into one, which runs both for each row."""

from __future__ import annotations

from relalg.staging import ir
from relalg.staging.analysis.effects import check_races, effects_of
from relalg.staging.errors import EffectError
from relalg.staging.ir.unit import ITEMS
from relalg.staging.passes.elide_key_checks import can_stop
from relalg.staging.passes.fma import contract
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.substitute import substitute


@ir_pass
def fuse(first: ir.Program, second: ir.Program) -> ir.Program | None:
    """The fused program, whose parameters are those of both; None if it would differ from them."""
    if first.table is not second.table or can_stop(first) or can_stop(second):
        return None
    if first.table is ITEMS or first.is_sweep or second.is_sweep:  # no race check covers those
        return None
    if not set(ir.walk(first.body)).isdisjoint(ir.walk(second.body)):  # a node stands only once
        return None
    if first.contracts != second.contracts:  # each keeps its own rounding
        first, second = contract(first), contract(second)
    later = substitute(second, lambda *_: None, {second.row: first.row})
    fused = ir.Program(
        f"{first.name} + {second.name}",
        first.row,
        first.parameters + second.parameters,
        first.body + later.body,
        first.kind,
        first.contracts and second.contracts,
    )
    if len(set(fused.parameters)) < len(fused.parameters):
        return None
    return fused if first.kind == "scalar" or _keeps_order(fused) else None


def _keeps_order(fused: ir.Program) -> bool:
    effects = effects_of(fused)
    if effects.scratch:  # no race check covers those
        return False
    try:
        check_races(fused.name, effects)
    except EffectError:
        return False
    # A reduction lands after the last row has run, even one into the kernel's own row.
    reduced = {a.target: a.mode for a in effects.accesses if a.reduces}
    return all(reduced.get(a.target, a.mode) == a.mode for a in effects.accesses)
