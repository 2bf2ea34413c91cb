"""Finds the cells that lie at constant offsets from a grid kernel's own."""

from __future__ import annotations

import math
from collections.abc import Mapping

from relalg.backends.cpu.footprints import Offsets, displaced
from relalg.staging import ir
from relalg.staging.ir.types import Scalar, Table

_FARTHEST = 1 << 20
_MOST_LOADS = 32  # for one cell, which needs one for each distance that clamping may leave


def coordinate_plus(x: ir.Value) -> tuple[ir.Coordinate, int] | None:
    """Take a value apart as a coordinate and a constant, which is too small to overflow."""
    step, moved = 0, 0
    while x.type in (Scalar.I32, Scalar.I64) and moved < _FARTHEST:
        if isinstance(x, ir.Coordinate):
            return x, step
        if isinstance(x, ir.Op) and x.name == "cast":
            x = x.args[0]
        elif found := displaced(x):
            x, step, moved = found[0], step + found[1], moved + abs(found[1])
        else:
            break
    return None


def shifts(program: ir.Program, most_loads: int = _MOST_LOADS) -> dict[ir.Value, Offsets]:
    """The cells of a kernel's own grid that are at small constant offsets from its row."""
    table = program.table
    found: dict[ir.Value, Offsets] = {program.row: (0,) * table.axes}
    for node in ir.walk(program.body):
        if isinstance(node, ir.Cell) and node.type is table:
            steps = [_offset(x, axis, table, found) for axis, x in enumerate(node.args)]
            offsets = tuple(step for step in steps if step is not None)
            loads = (2 if wraps else abs(x) + 1 for x, wraps in zip(offsets, table.periodic) if x)  # noqa: B905
            if len(offsets) == table.axes and math.prod(loads) <= most_loads:
                found[node] = offsets
    return found


def _offset(x: ir.Value, axis: int, table: Table, known: Mapping[ir.Value, Offsets]) -> int | None:
    source, step = coordinate_plus(x) or (None, 0)
    if source is None or source.axis != axis or source.args[0] not in known:
        return None
    before = known[source.args[0]][axis]
    # A step back from a clamped cell does not undo the step to it.
    return before + step if table.periodic[axis] or before * step >= 0 else None
