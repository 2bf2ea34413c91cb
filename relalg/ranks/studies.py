"""What is known of a program on ranks, whatever rows it runs over."""

from __future__ import annotations

import zlib
from collections.abc import Callable

from relalg.ranks import shortcuts
from relalg.ranks.localising import Localiser
from relalg.ranks.needs import Needs
from relalg.ranks.scouting import Scout
from relalg.staging import ir
from relalg.staging.printer import show
from relalg.staging.types import Column, Table


def fingerprint(program: ir.Program) -> int:
    """A checksum of the code, and of the values with which its globals start."""
    nodes = (n for n in ir.walk(program.body) if isinstance(n, ir.LoadGlobal | ir.StoreGlobal))
    initial = [node.register.initial[node.slot] for node in nodes]
    return zlib.crc32(f"{show(program)}{initial}".encode(errors="replace"))


class Study:
    def __init__(self, program: ir.Program, shape_of: Callable[[Table], tuple[int, ...]]) -> None:
        self._program, self._shape_of = program, shape_of
        self.digest = fingerprint(program)
        self.needs, self.code = Needs(program, shape_of), Localiser(program)
        shortcuts.drop_own_keys(self.needs.own)
        self.cell_keys = shortcuts.cell_keys(program)
        self._variants: dict[tuple[Column, ...], Study] = {}
        self.scout = Scout(program, self.needs) if self.needs.located else None
        self.guarded: list[Table] = []  # the grids whose windows' limits the code takes
        if self.scout is not None:
            if self.scout.rounds:
                self.code, self.guarded = Localiser(self.scout.guarded()), list(self.needs.windows)
            scouting = self.scout.program(homes=False)
            self.scouting = Localiser(scouting)
            self.homing = Localiser(self.scout.program(homes=True))
            self.scouted = {n.column for n in ir.walk(scouting.body) if isinstance(n, ir.Load)}

    def given_changing(self, keys: tuple[Column, ...]) -> Study:
        """For when these of the `cell_keys` keep changing. The code that runs is the same."""
        if keys and keys not in self._variants:
            variant = Study(shortcuts.as_located(self._program, keys), self._shape_of)
            variant.code, variant.guarded, self._variants[keys] = self.code, self.guarded, variant
        return self._variants.get(keys, self)
