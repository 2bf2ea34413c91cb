"""The rules for a kernel over a worklist's round, and for `advance`.

They run as they always do. The rounds are constants, which the host saves and restores.
"""

from __future__ import annotations

import dataclasses

from typing_extensions import override

from relalg.gradients.launches import LaunchRule
from relalg.gradients.rounds import held
from relalg.gradients.rules import Adjoint, Derivation, Rule, Targets
from relalg.runtime.steps import Launch, Step, When, leaves
from relalg.staging.stage import Staged
from relalg.worklists.rounds import Rounds
from relalg.worklists.worklist import over_round


def rule_for(derivation: Derivation, step: Step) -> Rule | None:
    """On the CPU, each of these steps is a choice between two forms."""
    if not isinstance(step, Launch | When):
        return None
    first, *rest = (x for x in leaves([step]) if isinstance(x, Launch))
    code = first.stage()
    launch = rest[0] if rest and code.auxiliaries else first
    if launch.stage().over_round:
        return RoundRule(derivation, launch, step)
    for rounds in (x for x in code.auxiliaries if isinstance(x, Rounds)):
        if any(x.changes and x.target in rounds.now for x in launch.stage().effects.accesses):
            return AdvanceRule(derivation, rounds, step)
    return None


class RoundRule(LaunchRule):
    has_fixed_rows = False

    def __init__(self, derivation: Derivation, form: Launch, whole: Step) -> None:
        rounds, kernel = form.stage().over_round or (None, form.stage())
        assert isinstance(rounds, Rounds)
        self._rounds, self._whole, self._now = rounds, whole, held(derivation, rounds.now)
        super().__init__(derivation, dataclasses.replace(form, stage=lambda: kernel))
        self.reads |= self._now

    def _over_round(self, launch: Launch) -> Step:
        rounds = self._rounds
        return self.derivation.once(rounds, lambda: over_round(rounds))(launch)

    @override
    def forward(self, *, again: bool) -> list[Step]:
        (step,) = super().forward(again=again)
        assert isinstance(step, Launch)
        return [self._whole if step is self.step else self._over_round(step)]

    @override
    def on_its_rows(self, code: Staged) -> Step:
        return self._over_round(dataclasses.replace(self.step, stage=lambda: code, notice=None))

    @override
    def adjoint(self, wanted: Targets, useful: Targets, fresh: Targets) -> Adjoint:
        found = super().adjoint(wanted, useful, fresh)
        return dataclasses.replace(found, before=found.before | self._now)


class AdvanceRule(Rule):
    """A GPU advances in three launches. No checkpoint or adjoint comes between them."""

    def __init__(self, derivation: Derivation, rounds: Rounds, step: Step) -> None:
        self.name, self.sources, self._step = "advance", {}, step
        self.reads = self.changes = held(derivation, rounds.now + rounds.next)

    @override
    def forward(self, *, again: bool) -> list[Step]:
        return [self._step]

    @override
    def adjoint(self, wanted: Targets, useful: Targets, fresh: Targets) -> Adjoint:
        return Adjoint()
