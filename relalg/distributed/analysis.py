"""Analyses a program for distributed launches, once for all the rows that it may run over."""

from __future__ import annotations

from collections.abc import Callable

from relalg.distributed import shortcuts
from relalg.distributed.inspector import Inspector
from relalg.distributed.localising import Localiser
from relalg.distributed.needs import HaloNeeds
from relalg.staging import ir
from relalg.staging.ir.fingerprint import fingerprint
from relalg.staging.ir.types import Column, Table
from relalg.staging.passes.expand import expand


def checksum(program: ir.Program) -> int:
    """A checksum of the code, and of the values with which its globals start."""
    nodes = (n for n in ir.walk(program.body) if isinstance(n, ir.LoadGlobal | ir.StoreGlobal))
    initial = [register.initial for register in {node.register: None for node in nodes}]
    return int(fingerprint(program, initial)[:8], 16)


class ProgramAnalysis:
    """A program's checksum, its halo needs, its code for local tables, and its inspector if it
    calls `locate`."""

    def __init__(self, program: ir.Program, shape_of: Callable[[Table], tuple[int, ...]]) -> None:
        self.digest, plain = checksum(program), expand(program)
        self.cell_keys = shortcuts.cell_keys(plain)
        # The analyses know only fixed slots, and name the cells of the very program that is run.
        if self.cell_keys or any(isinstance(node, ir.Cell) for node in ir.walk(plain.body)):
            program = plain
        self._program, self._shape_of = program, shape_of
        self.needs, self.code = HaloNeeds(plain, shape_of), Localiser(program)
        shortcuts.drop_own_keys(self.needs.own)
        self._variants: dict[tuple[Column, ...], ProgramAnalysis] = {}
        self.inspector = Inspector(program, self.needs) if self.needs.located else None
        self.guarded: list[Table] = []  # the grids whose windows' limits the code takes
        if self.inspector is not None:
            if self.inspector.rounds:
                self.code, self.guarded = (
                    Localiser(self.inspector.guarded()),
                    list(self.needs.windows),
                )
            inspecting = self.inspector.program(records_cells=False)
            self.inspecting = Localiser(inspecting)
            self.cell_recording = Localiser(self.inspector.program(records_cells=True))
            self.inspected = {
                n.column for n in ir.walk(inspecting.body) if isinstance(n, ir.LoadField)
            }

    def given_changing(self, keys: tuple[Column, ...]) -> ProgramAnalysis:
        """The analysis to use while these of the `cell_keys` keep changing. The code that runs is
        the same."""
        if keys and keys not in self._variants:
            variant = ProgramAnalysis(shortcuts.as_located(self._program, keys), self._shape_of)
            variant.code, variant.guarded, self._variants[keys] = self.code, self.guarded, variant
        return self._variants.get(keys, self)
