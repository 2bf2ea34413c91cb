"""Keeps a cell list current for one kernel, and writes that kernel's walks through it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from relalg.primitives import scan
from relalg.runtime.auxiliaries import Auxiliary
from relalg.spatial import ordering, reads
from relalg.spatial.cell_lists import CellList, Copy
from relalg.spatial.cell_walks import Cells
from relalg.spatial.functions import is_checked_by_host
from relalg.staging import ir
from relalg.staging.analysis.accumulation import Uses, uses_in
from relalg.staging.analysis.effects import Access
from relalg.staging.errors import DataError
from relalg.staging.ir.builder import Builder, Expr
from relalg.staging.ir.nodes import changed
from relalg.staging.ir.types import Column, Register
from relalg.staging.ir.unit import ITEMS
from relalg.staging.passes.cse import eliminate_common_values
from relalg.staging.passes.dce import eliminate_dead_code
from relalg.staging.passes.promote import promote_own_fields
from relalg.staging.passes.rebuild import rebuild
from relalg.staging.passes.spread import spread
from relalg.staging.passes.substitute import substitute
from relalg.staging.source import Position


class Search(Auxiliary):
    """One kernel's use of a cell list, with the copies that its loops read."""

    def __init__(self, cells: CellList) -> None:
        super().__init__(cells.space.context, cells.staged.name)
        self.cells, self._copies = cells, dict[Copy, None]()
        self.entries = self._published(Copy(None))
        self._in_order: list[Position] = []
        self._keys: list[Column] = []  # that the loops take to be set

    def accesses(self, position: Position) -> list[Access]:
        staged = self.cells.staged
        targets = [access.target for access in staged.parts[0].effects.accesses]
        targets += [staged.reach.radius] if isinstance(staged.reach.radius, Register) else []
        return [Access(target, "read", False, None, position) for target in targets]

    def prepare(self) -> None:
        cells = self.cells
        cells.members.rows.refresh()
        reads.prepare(self.context.storage, cells.staged.parts, packs=False)
        for column in self._keys:
            if not self.context.storage.column(column).check_complete():
                raise DataError(f"{self.name} uses {column}, which was never loaded or written")
        cells.refresh()
        if ordering.follow(cells):
            cells.refresh()
        for copy in self._copies:
            cells.refresh_copy(copy)

    def finish(self) -> None:
        ordering.count_search(self.cells)

    def summary(self) -> str:
        copied = [str(copy.column) for copy in self._copies if copy.column]
        return self.cells.summary() + (f", with copies of {', '.join(copied)}" if copied else "")

    def slow_paths(self) -> Iterator[str]:
        yield from self.cells.slow_paths()
        yield from ordering.slow_paths(self.cells)
        for position in self._in_order:
            yield (
                f"{position}: this loop takes one neighbour a turn for each row, since it does "
                "more than reduce: it may stop early, prints, keeps a running value, or holds a "
                "query or a search"
            )

    def _published(self, copy: Copy) -> Column:
        return self.cells.space.published(self.cells.staged.array(copy))

    def adapt(self, program: ir.Program) -> ir.Program:
        if self.context.device.spreads:
            program = promote_own_fields(program)
        uses = uses_in(program.body)

        def replace(_: ir.Node, node: ir.Node) -> Sequence[ir.Node]:
            point = self._point_of(node) if isinstance(node, ir.For) else None
            if not (isinstance(node, ir.For) and point):
                return [node]
            c, starts = Builder(), self.cells.space.published(scan.COUNTS)
            runs = Cells(c, self.cells.staged.settings).runs(starts, [Expr(c, x) for x in point])
            found = self._spread(program, node, runs, uses) if self.context.device.spreads else None
            if found is None:
                self._one_by_one(c, program, node, runs)
            return [*c.body, *(found or ())]

        return eliminate_dead_code(eliminate_common_values(rebuild(program, replace)))

    def _point_of(self, loop: ir.For) -> list[ir.Value]:
        """What a loop subtracts from its entry's point, if it is one of ours."""
        return [
            node.args[1]
            for node in loop.blocks[0]
            if isinstance(node, ir.Op) and node.name == "sub" and self._is_entry(node.args[0], loop)
        ]

    def _is_entry(self, node: ir.Node, loop: ir.For) -> bool:
        is_load = isinstance(node, ir.LoadField) and node.column is self.entries
        return is_load and node.args[0] is loop.number

    def _spread(
        self, program: ir.Program, loop: ir.For, runs: list[Expr], uses: Uses
    ) -> list[ir.Node] | None:
        """The lanes share one row's candidates, whose fields they read from copies."""
        nodes, slots = list(ir.walk(loop.blocks[0])), dict[Column, set[int]]()
        for node in nodes:
            is_scratch = hasattr(node, "column") and node.column.table is ITEMS
            if is_scratch and not self._is_entry(node, loop):
                return self._refuse(loop)

        def is_copied(node: ir.Node) -> bool:
            key = node.args[0] if isinstance(node, ir.LoadField) else None
            return (
                isinstance(key, ir.Op) and key.name == "cast" and self._is_entry(key.args[0], loop)
            )

        for node in nodes:
            if isinstance(node, ir.LoadField) and is_copied(node):
                slots.setdefault(node.column, set()).add(node.slot)
        copies = {column: Copy(column, tuple(sorted(each))) for column, each in slots.items()}

        def instead(original: ir.Node, node: ir.Node) -> ir.Value | None:
            return node.args[0] if original in checks else None

        def replace(_: ir.Node, node: ir.Node) -> list[ir.Node]:
            if not (isinstance(node, ir.LoadField) and is_copied(node)):
                return [node]
            copy = copies[node.column]
            column, slot = self._published(copy), copy.slots.index(node.slot)
            return [dataclasses.replace(node, column=column, slot=slot, args=(loop.number,))]

        checks = [x for x in nodes if isinstance(x, ir.Require) and is_checked_by_host(x)]
        body = substitute(dataclasses.replace(program, body=loop.blocks[0]), instead)
        new = dataclasses.replace(loop, blocks=(rebuild(body, replace).body,))
        found = spread(new, [x.node for x in runs], program.row, uses)
        if found is None:
            return self._refuse(loop)
        self._copies |= dict.fromkeys((Copy(None), *copies.values()))
        self._keys += (x.args[0].column for x in checks if isinstance(x.args[0], ir.LoadField))
        return found

    def _refuse(self, loop: ir.For) -> list[ir.Node] | None:
        self._in_order.append(loop.position)
        return None

    def _one_by_one(self, c: Builder, program: ir.Program, loop: ir.For, runs: list[Expr]) -> None:
        """Each row walks its own runs. It gathers, so it takes the entries as records."""
        self._copies[records := Copy(None, form="records")] = None

        def replace(_: ir.Node, node: ir.Node) -> list[ir.Node]:
            if isinstance(node, ir.LoadField) and self._is_entry(node, loop):
                return [dataclasses.replace(node, column=self._published(records))]
            return [node]

        with c.counted(c.const(0), c.const(len(runs) // 2)) as turn:
            ends = runs[:2]
            for k in range(1, len(runs) // 2):
                ends = [*map(Expr(c, turn).eq(k).pick, runs[2 * k : 2 * k + 2], ends)]
            body = rebuild(dataclasses.replace(program, body=loop.blocks[0]), replace).body
            c.emit(changed(loop, tuple(x.node for x in ends), (body,)))
