"""Chooses the loops over a grid, for a kernel that uses the coordinates of its cell.

There are two forms, and either is right for any shape: `line_loops.py`, and `thin_loops.py` for
short lines. A 1D grid is one line, whatever its length.
"""

from __future__ import annotations

from relalg.backends.cpu.grids.line_indices import LARGEST_STRIDE
from relalg.backends.cpu.grids.line_loops import by_lines
from relalg.backends.cpu.grids.shifts import shifts
from relalg.backends.cpu.grids.thin_loops import ThinLoops
from relalg.backends.cpu.lanes import Lanes
from relalg.backends.cpu.llvm import LlvmValue
from relalg.backends.cpu.runs import WriteBody
from relalg.backends.grid import SHORT_LINE, TINY_LINE
from relalg.backends.needs import Word
from relalg.staging import ir


def uses_coordinates(program: ir.Program) -> bool:
    return program.table.is_grid and any(
        isinstance(node, ir.Coordinate | ir.RowId) and node.args[0] is program.row
        for node in ir.walk(program.body)
    )


def _regular_cells(program: ir.Program) -> list[ir.Cell]:
    """The cells that follow the kernel's own, whatever the fields hold."""
    regular: set[ir.Node] = {program.row, *program.parameters}
    kinds = ir.Op | ir.Coordinate | ir.Cell | ir.Extent | ir.LoadGlobal
    nodes = list(ir.walk(program.body))
    for node in nodes:
        if isinstance(node, ir.For):
            regular.add(node.number)
        elif (isinstance(node, ir.Read) and node.variable.values is not None) or (
            isinstance(node, kinds)
            and all(isinstance(arg, ir.Const) or arg in regular for arg in node.args)
        ):
            regular.add(node)
    return [node for node in nodes if isinstance(node, ir.Cell) and node in regular]


def grid_loops(lanes: Lanes, budget: LlvmValue, program: ir.Program, body: WriteBody) -> None:
    """Write the form that suits the layout, or both if it leaves the length of lines open."""
    fn, pitches, shifted = lanes.fn, lanes.layout.pitches, shifts(program)
    others = [cell for cell in _regular_cells(program) if cell not in shifted]
    limit = TINY_LINE if others else SHORT_LINE
    if pitches.start >= limit or program.table.axes == 1:
        gathered = by_lines(lanes, budget, program, body).gathered
        for cell in filter(gathered.__contains__, others):
            lanes.slow(
                cell,
                f"cells of {cell.type} are gathered. A plain load needs an offset, a stride of up "
                f"to {LARGEST_STRIDE}, or a quotient by a constant, along the last axis",
            )
    elif pitches.stop <= limit:
        ThinLoops(lanes, program, shifted, body).write(budget)
        for cell in others:
            lanes.slow(
                cell,
                f"cells of {cell.type} are gathered, since the last axis of {program.table} has "
                f"under {TINY_LINE} cells. Make a longer axis the last",
            )
    else:
        is_thin = fn.compare("slt", lanes.arguments.size(Word.PITCH, program.table), limit)
        with fn.when(is_thin):
            ThinLoops(lanes, program, shifted, body).write(budget)
        with fn.when(fn.binary("xor", is_thin, 1)):
            by_lines(lanes, budget, program, body)
