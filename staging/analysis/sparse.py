"""Finds a program's cells of sparse grids, and those that are at fixed offsets from its own."""

from __future__ import annotations

from typing import TypeAlias

from relalg.staging import ir
from relalg.staging.ir.sparse import Geometry
from relalg.staging.ir.types import Scalar, Table

Offset: TypeAlias = tuple[int, ...]
FARTHEST = 1 << 20  # cells: sums of smaller offsets do not overflow


def is_sparse(kind: object) -> bool:
    return isinstance(kind, Table) and kind.is_sparse


def sparse_grids(program: ir.Program) -> dict[Table, ir.Node]:
    """The sparse grids that a program uses, each with a node that does."""
    nodes = (*ir.walk(program.body), program.row, *program.parameters)
    found: dict[Table, ir.Node] = {}
    for node in nodes:
        kinds = (x.type for x in (node, *node.args) if isinstance(x, ir.Value))
        for kind in (*kinds, getattr(node, "table", None)):
            if isinstance(kind, Table) and kind.is_sparse:
                found.setdefault(kind, node)
    return found


def displaced(value: ir.Value) -> tuple[ir.Value, int]:
    """A coordinate as another one plus a constant, in 32-bit arithmetic."""
    total = 0
    while value.type is Scalar.I32:
        match value:
            case ir.Op(name="add", args=(x, ir.Const(value=k)) | (ir.Const(value=k), x)):
                value, total = x, total + int(k)
            case ir.Op(name="sub", args=(x, ir.Const(value=k))):
                value, total = x, total - int(k)
            case _:
                break
    return value, total


def fixed_offsets(program: ir.Program) -> dict[ir.Value, Offset]:
    """The cells that are at a fixed offset from the kernel's own, unless a wall is in the way."""
    found: dict[ir.Value, Offset] = {program.row: (0,) * program.table.axes}
    for node in ir.walk(program.body):
        if isinstance(node, ir.Cell) and node.type is program.table:
            offset = [
                found[root.args[0]][axis] + step
                for axis, (root, step) in enumerate(map(displaced, node.args))
                if isinstance(root, ir.Coordinate) and root.axis == axis and root.args[0] in found
            ]
            if len(offset) == len(node.args) and max(map(abs, offset)) < FARTHEST:
                found[node] = tuple(offset)
    return found


def interior(program: ir.Program, geometry: Geometry) -> dict[int, tuple[int, int]]:
    """For some axes, the least and the greatest origin of a block from which links are right.

    Beyond those a cell may be clamped, or wrapped into another place of a block.
    """
    found, offsets = {}, fixed_offsets(program).values()
    for axis, size in enumerate(geometry.shape):
        low, high = (end(offset[axis] for offset in offsets) for end in (min, max))
        if low < high and not (program.table.periodic[axis] and size % geometry.side == 0):
            found[axis] = -low, size - high - geometry.side if high else size
    return found
