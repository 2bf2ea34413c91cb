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


class Study:
    def __init__(self, program: ir.Program, shape_of: Callable[[Table], tuple[int, ...]]) -> None:
        self._program, self._shape_of = program, shape_of
        self.digest = zlib.crc32(show(program).encode(errors="replace"))
        self.needs, self.code = Needs(program, shape_of), Localiser(program)
        shortcuts.drop_own_keys(self.needs.own)
        self.cell_keys = shortcuts.cell_keys(program)
        self._variants: dict[tuple[Column, ...], Study] = {}
        self.scout = Scout(program, self.needs) if self.needs.located else None
        if self.scout is not None:
            scouting = self.scout.program(homes=False)
            self.scouting = Localiser(scouting)
            self.homing = Localiser(self.scout.program(homes=True))
            self.scouted = {n.column for n in ir.walk(scouting.body) if isinstance(n, ir.Load)}

    def given_changing(self, keys: tuple[Column, ...]) -> Study:
        """For when these of the `cell_keys` keep changing. The code that runs is the same."""
        if keys and keys not in self._variants:
            variant = Study(shortcuts.as_located(self._program, keys), self._shape_of)
            variant.code, self._variants[keys] = self.code, variant
        return self._variants.get(keys, self)
