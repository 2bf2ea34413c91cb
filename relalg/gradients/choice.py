"""Chooses the rule for each step, and refuses a step that has none."""

from __future__ import annotations

from collections.abc import Callable

from relalg.gradients import grids, tables, worklists
from relalg.gradients.emits import EmitRule
from relalg.gradients.joins import JoinRule
from relalg.gradients.launches import KeyLoadRule, LaunchRule, refusal
from relalg.gradients.rules import Derivation, Rule
from relalg.gradients.searches import KNOWN
from relalg.gradients.sweeps import SweepRule
from relalg.runtime.steps import (
    Deactivate,
    JoinStep,
    Launch,
    OnHost,
    Repeat,
    Step,
    Swap,
    When,
    While,
)

FINDERS: list[Callable[[Derivation, Step], Rule | None]] = [worklists.rule_for, grids.rule_for]
"""Each gives a rule for the steps of its own kind. Blocks are offered before their contents."""


def rule_for(derivation: Derivation, step: Step) -> Rule | None:
    """None for a swap or a block, which need no rule."""
    rule = _own_rule(derivation, step)
    return rule and tables.follow_rows(derivation, step, rule)


def _own_rule(derivation: Derivation, step: Step) -> Rule | None:
    if isinstance(step, Launch) and step.stage().effects.resized:
        _check(step)
        return EmitRule(derivation, step)
    for finder in FINDERS:
        if rule := finder(derivation, step):
            return rule
    if isinstance(step, Launch):
        _check(step)
        return (SweepRule if step.stage().program.is_sweep else LaunchRule)(derivation, step)
    if isinstance(step, OnHost) and step.target is not None:
        return KeyLoadRule(derivation, step)
    if isinstance(step, JoinStep):
        return JoinRule(derivation, step)
    if isinstance(step, Deactivate):
        return tables.DeactivateRule(derivation, step)
    if isinstance(step, OnHost):
        raise refusal(step.name)
    if type(step) not in (Swap, Repeat, When, While):
        raise refusal(f"a {type(step).__name__}")
    return None


def _check(step: Launch) -> None:
    staged = step.stage()
    program = staged.program
    if step.recover is not None:
        raise refusal("a gradient")
    reasons = {
        **{f"uses {x.name}": not isinstance(x, KNOWN) for x in staged.auxiliaries},
        "is the library's own": program.kind not in ("rows", "scalar"),
    }
    for reason in filter(reasons.get, reasons):
        raise refusal(f"{program.name}, which {reason},", program)
