"""Fits a program's cells of sparse grids to the blocks that a store has."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from relalg.staging import ir
from relalg.staging.analysis.sparse import fixed_offsets, interior, sparse_grids
from relalg.staging.ir.sparse import Geometry
from relalg.staging.ir.types import Table
from relalg.staging.passes.pipeline import ir_pass
from relalg.staging.passes.skip_inactive import skip_inactive
from relalg.staging.passes.sparse_cells import lower_sparse_cells
from relalg.staging.source import NOWHERE, Position
from relalg.storage.sparse import SparseRows
from relalg.storage.storage import Storage


class Lowering(NamedTuple):
    """All that the lowered code depends on."""

    shapes: tuple[tuple[Table, Geometry], ...]
    lanes: int
    at_walls: bool
    by_blocks: bool  # it runs over whole blocks, since ragged runs cost a wrong branch each

    @ir_pass
    def apply(self, program: ir.Program) -> ir.Program:
        program = skip_inactive(program) if self.by_blocks else program
        return lower_sparse_cells(program, dict(self.shapes), self.lanes, at_walls=self.at_walls)


def _grids(storage: Storage, program: ir.Program) -> Iterator[SparseRows]:
    for table in sparse_grids(program) if storage.sparse_grids else ():
        rows = storage.rows(table)
        assert isinstance(rows, SparseRows)
        yield rows


def lowering_for(
    storage: Storage, program: ir.Program, lanes: int, *, is_whole: bool
) -> Lowering | None:
    """None for a program that uses no sparse grid."""
    grids = list(_grids(storage, program))
    own = (rows for rows in grids if rows.table is program.table)
    at_walls = not all(rows.is_within(interior(program, rows.geometry)) for rows in own)
    shapes = tuple((rows.table, rows.geometry) for rows in grids)
    by_blocks = is_whole and lanes > 1 and program.table.is_sparse
    return Lowering(shapes, lanes, at_walls, by_blocks) if grids else None


def slow_paths(storage: Storage, program: ir.Program) -> Iterator[tuple[Position, str]]:
    """The cells that a kernel over a sparse grid finds lane by lane."""
    if not program.table.is_sparse:
        return
    linked = fixed_offsets(program)
    for node in ir.walk(program.body):
        if isinstance(node, ir.Cell) and node.type is program.table and node not in linked:
            why = "are looked up in its page table. Only a constant offset is a plain load"
            yield node.position, f"cells of {node.type} {why}"
    if (lowering := lowering_for(storage, program, 1, is_whole=False)) and lowering.at_walls:
        yield NOWHERE, f"blocks at the walls of {program.table} look up each neighbour"


class Premises:
    """What a binding of some programs assumes of the sparse grids that they use.

    It outlasts cells that come and go, unless it has their ids or a list of them.
    """

    def __init__(self, storage: Storage, programs: list[ir.Program], *, by_blocks: bool) -> None:
        self.grids = list({rows: None for x in programs for rows in _grids(storage, x)})
        nodes = [node for x in programs if self.grids for node in ir.walk(x.body)]
        named = [node.args[0] for node in nodes if isinstance(node, ir.RowId)]
        named += [value for x in programs for value in x.parameters]
        named += [] if by_blocks else [x.row for x in programs]
        self._listed = {value.type for value in named}
        pairs = itertools.product(self.grids, programs)
        self._interiors = [(x, interior(p, x.geometry)) for x, p in pairs if p.table is x.table]

    def now(self) -> Hashable:
        sizes = [(rows.capacity, rows.entries.capacity) for rows in self.grids]
        orders = [rows.orders for rows in self.grids if rows.table in self._listed]
        return *sizes, *orders, *[rows.is_within(bounds) for rows, bounds in self._interiors]
