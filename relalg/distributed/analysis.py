"""Analyses a program for distributed launches, once for all the rows that it may run over."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from relalg.distributed import shortcuts
from relalg.distributed.inspector import Inspector
from relalg.distributed.localising import Localiser
from relalg.distributed.needs import HaloNeeds
from relalg.distributed.search_bounds import SearchBounds
from relalg.distributed.searches import FoundRows, NearRows
from relalg.staging import ir
from relalg.staging.ir.fingerprint import fingerprint
from relalg.staging.ir.types import Column, Table
from relalg.staging.ir.unit import ITEMS
from relalg.staging.passes.expand import expand


def checksum(program: ir.Program) -> int:
    """A checksum of the code, and of the values with which its globals start."""
    nodes = (n for n in ir.walk(program.body) if isinstance(n, ir.LoadGlobal | ir.StoreGlobal))
    initial = [register.initial for register in {node.register: None for node in nodes}]
    return int(fingerprint(program, initial)[:8], 16)


class ProgramAnalysis:
    """A program's checksum, its halo needs, its code for local tables, and its inspector if it
    calls `locate` or searches round points."""

    def __init__(
        self,
        program: ir.Program,
        shape_of: Callable[[Table], tuple[int, ...]],
        found: Sequence[FoundRows] = (),
    ) -> None:
        self.found, self.searches = found, [x for x in found if isinstance(x, NearRows)]
        self.visited = [x for x in found if x.is_visited_by(program)]
        self.bounds = bounds = SearchBounds(program, self.searches)
        self.digest, plain = checksum(program), expand(program, lambda x: not bounds.is_search(x))
        self.cell_keys = shortcuts.cell_keys(plain)
        # The analyses know only fixed slots, and name the cells of the very program that is run.
        if self.cell_keys or any(isinstance(node, ir.Cell) for node in ir.walk(plain.body)):
            program = plain
        self._program, self._shape_of, marked = program, shape_of, bounds.marked(plain)
        self.needs, code = HaloNeeds(marked, shape_of), bounds.marked(program)
        for search in self.searches:
            self.needs.found_in(search.table).reads[search.where] = None
        shortcuts.drop_own_keys(self.needs.own)
        self._variants: dict[tuple[Column, ...], ProgramAnalysis] = {}
        self.inspector: Inspector | None = None
        self.guarded: list[Table] = []  # the grids whose windows' limits the code takes
        if self.needs.located:
            self.inspector = Inspector(marked, self.needs, bounds.points)
            if self.inspector.rounds:
                code, self.guarded = self.inspector.guarded(), list(self.needs.windows)
        elif bounds.first:
            self.inspector = Inspector(bounds.cut_short(marked), self.needs, bounds.points)
        self.code = Localiser(bounds.guarded(code), found)
        if self.inspector is not None:
            inspecting = self.inspector.program(records=False)
            self.inspected = {
                n.column for n in ir.walk(inspecting.body) if isinstance(n, ir.LoadField)
            }
            if any(column.table is ITEMS for column in self.inspected):
                self.inspected |= {search.where for search in self.searches}
            self.inspecting = Localiser(inspecting, found)
            self.recording = Localiser(self.inspector.program(records=True), found)

    def given_changing(self, keys: tuple[Column, ...]) -> ProgramAnalysis:
        """The analysis to use while these of the `cell_keys` keep changing. The code that runs is
        the same."""
        if keys and keys not in self._variants:
            located = shortcuts.as_located(self._program, keys)
            variant = ProgramAnalysis(located, self._shape_of, self.found)
            variant.code, variant.guarded, self._variants[keys] = self.code, self.guarded, variant
        return self._variants.get(keys, self)
