"""Keeps a cell list current for one kernel, and writes that kernel's walks through it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from relalg.backends.cpu.flow import cost
from relalg.primitives import scan
from relalg.runtime.auxiliaries import Auxiliary
from relalg.spatial import ordering, reads
from relalg.spatial.cell_lists import CellList, Copy
from relalg.spatial.cell_walks import Cells
from relalg.staging import ir
from relalg.staging.analysis.accumulation import Uses, uses_in
from relalg.staging.analysis.effects import Access
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.dialects import Emit
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.types import Column, Register, Scalar
from relalg.staging.ir.unit import ITEMS
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.promote import promote_own_fields
from relalg.staging.passes.rebuild import rebuild, rebuild_block
from relalg.staging.passes.spread import spread
from relalg.staging.source import NOWHERE, Position

_Values = tuple[ir.Value, ...]
# In operations. Under a third of the candidates are near, so a heavier body runs only on the hits.
_LIGHT = 64


class Search(Auxiliary):
    """One kernel's use of a cell list, with the copies that its loops read."""

    def __init__(self, cells: CellList, *, copies_fields: bool = True) -> None:
        super().__init__(cells.space.context, cells.staged.name)
        self.cells, self._copies = cells, dict[Copy, None]()
        self.entries = cells.space.published(cells.staged.entries)
        self._in_order: list[Position] = []
        self._emits, self._copies_fields = False, copies_fields
        self.tables = [cells.members.rows.table]
        self.versions = [] if cells.members.subset is None else [cells.members.subset]

    def accesses(self, position: Position = NOWHERE) -> list[Access]:
        staged = self.cells.staged
        targets = [access.target for access in staged.parts[0].effects.accesses]
        targets += [staged.reach.radius] if isinstance(staged.reach.radius, Register) else []
        return [Access(target, "read", False, None, position) for target in targets]

    def for_few_rows(self) -> Search:
        """A copy of a field would be gathered whole after each change to it."""
        return Search(self.cells, copies_fields=False)

    def prepare(self) -> None:
        cells = self.cells
        cells.members.rows.refresh()
        reads.prepare(self.context.storage, cells.staged.parts, packs=False)
        cells.refresh()
        if ordering.follow(cells):
            cells.refresh()
        for copy in self._copies:
            copy.refresh()

    def finish(self) -> None:
        if not self._emits:  # no row may move between the two launches of such a kernel
            ordering.count_search(self.cells)

    def summary(self) -> str:
        copied = [str(copy.field) for copy in self._copies if copy.field]
        return self.cells.summary() + (f", with copies of {', '.join(copied)}" if copied else "")

    def slow_paths(self) -> Iterator[str]:
        yield from self.cells.slow_paths()
        yield from ordering.slow_paths(self.cells)
        for position in self._in_order:
            yield (
                f"{position}: this loop lists a row's neighbours and then gathers them one by one, "
                "since it does more than reduce into local names, its own row and globals"
            )

    @ir_pass
    def adapt(self, program: ir.Program) -> ir.Program:
        spreads = self.context.device.spreads and self._copies_fields
        program = promote_own_fields(program) if spreads else program
        uses = uses_in(program.body)
        self._emits = any(isinstance(node, Emit) for node in ir.walk(program.body))

        def replace(_: ir.Node, node: ir.Node) -> Sequence[ir.Node]:
            if not (isinstance(node, ir.For) and (point := self.point_of(node))):
                return [node]
            assert len(point) == self.cells.staged.axes
            c, starts = Builder(), self.cells.space.published(scan.COUNTS)
            runs = Cells(c, self.cells.staged.settings).runs(starts, [Expr(c, x) for x in point])
            ends = tuple(x.node for x in runs)
            found = self._side_by_side(node, ends, uses) if spreads else None
            return [*c.body, *(found or self._ordered(node, ends))]

        return eliminate_dead_code(eliminate_common_values(rebuild(program, replace)))

    def point_of(self, loop: ir.For) -> list[ir.Value]:
        """The point that a traced loop searches round, or nothing if it is some other loop."""
        return [
            node.args[1]
            for node in loop.blocks[0]
            if isinstance(node, ir.Op) and node.name == "sub" and self._is_entry(node.args[0], loop)
        ]

    def _is_entry(self, node: ir.Node, loop: ir.For) -> bool:
        is_load = isinstance(node, ir.LoadField) and node.column is self.entries
        return is_load and node.args[0] is loop.number

    def _side_by_side(self, loop: ir.For, ends: _Values, uses: Uses) -> list[ir.Node] | None:
        """The loop that runs the whole body on each vector of candidates, and reads their fields
        from copies. It is None if the body is too heavy, or does more than reduce."""
        nodes, slots = list(ir.walk(loop.blocks[0])), dict[Column, set[int]]()
        keys = {x for x in nodes if isinstance(x, ir.Op) and x.name == "cast"}
        keys = {key for key in keys if self._is_entry(key.args[0], loop)}
        # No key is copied, since it would change unseen when the table that it leads to moves.
        loads = [x for x in nodes if isinstance(x, ir.LoadField) and isinstance(x.type, Scalar)]
        loads = [load for load in loads if load.args[0] in keys]
        for load in loads:
            slots.setdefault(load.column, set()).add(load.slot)
        copies = {x: self.cells.copy(x, tuple(sorted(each))) for x, each in slots.items()}

        def replace(original: ir.Node, node: ir.Node) -> list[ir.Node]:
            if not (isinstance(node, ir.LoadField) and original in loads):
                return [node]
            copy = copies[node.column]
            column, slot = copy.published, copy.slots.index(node.slot)
            return [dataclasses.replace(node, column=column, slot=slot, args=(loop.number,))]

        body = rebuild_block(loop.blocks[0], replace)
        scratch = (x for x in nodes if hasattr(x, "column") and x.column.table is ITEMS)
        is_alone = all(self._is_entry(node, loop) for node in scratch)
        found = spread(dataclasses.replace(loop, blocks=(body,)), ends, uses) if is_alone else None
        if found is None:
            self._in_order.append(loop.position)
        elif _work(found[-1].blocks[0]) <= _LIGHT:
            self._copies |= dict.fromkeys(copies.values())
            return found
        return None

    def _ordered(self, loop: ir.For, ends: _Values) -> list[ir.Node]:
        """The loop that runs the body only on the hits. Its test reads the entries as planes, and
        its body gathers them again as records, which takes one cache line."""
        self._copies[records := self.cells.copy(None)] = None

        def replace(_: ir.Node, node: ir.Node) -> list[ir.Node]:
            if isinstance(node, ir.LoadField) and self._is_entry(node, loop):
                return [dataclasses.replace(node, column=records.published)]
            return [node]

        (*test, guard), (*again, inner) = loop.blocks[0], rebuild_block(loop.blocks[0], replace)
        fixed = [x for x in test if x in again]  # a tangent may be the same for every entry
        test, again = ([x for x in nodes if x not in fixed] for nodes in (test, again))
        block = *test, changed(guard, guard.args, ((*again, *inner.blocks[0]), ()))
        at = loop.position
        new = ir.Spread(loop.number, (), is_ordered=True, args=ends, blocks=(block,), position=at)
        return [*fixed, new]


def _work(block: ir.Block) -> int:
    """The cost of a block's arithmetic."""
    return cost(block) - cost(tuple(x for x in ir.walk(block) if isinstance(x, ir.LoadField)))
