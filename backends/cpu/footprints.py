"""Guesses how a kernel's computed cells and indices lie. Code checks each guess at run time."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

from relalg.staging import ir
from relalg.staging.ir.types import Table

FARTHEST = 7  # cells, from the first of a line to those that share its gather
_DEPTH = 32  # of the expression for a coordinate

Offsets: TypeAlias = tuple[int, ...]


class Footprints(NamedTuple):
    shared: frozenset[ir.Node] = frozenset()  # the cells that have others near them in their line
    clustered: frozenset[ir.Node] = frozenset()


def footprints(program: ir.Program) -> Footprints:
    lines: dict[object, dict[ir.Node, int]] = {}
    for node in ir.walk(program.body):
        if isinstance(node, ir.Cell):
            *outer, (root, offset) = map(guess, node.args)
            lines.setdefault((node.type, root, *outer), {})[node] = offset
    spans = ((cells, sorted(set(cells.values()))) for cells in lines.values())
    shared = (x for x, at in spans if any(b - a <= FARTHEST for a, b in itertools.pairwise(at)))
    return Footprints(frozenset().union(*shared), _clustered(program) if lines else frozenset())


def displaced(value: ir.Value) -> tuple[ir.Value, int] | None:
    """`value` as another one plus a whole number, which may overflow."""
    match value:
        case ir.Op(name="add", args=(x, ir.Const(value=k)) | (ir.Const(value=k), x)):
            return (x, int(k)) if float(k).is_integer() else None
        case ir.Op(name="sub", args=(x, ir.Const(value=k))) if float(k).is_integer():
            return x, -int(k)
    return None


def guess(value: ir.Value, depth: int = _DEPTH) -> tuple[ir.Value, int]:
    """A value, and how far from it this coordinate lies wherever nothing clamps or wraps it."""
    inner, step = displaced(value) or (None, 0)
    match value:
        case ir.Coordinate(args=(ir.Cell(args=coordinates),)):
            inner = coordinates[value.axis]
        case ir.Op(name="cast" | "floor" | "mod", args=(x, *_)):
            inner = x
        case ir.Op(name="min" | "max" | "minimum" | "maximum" | "and", args=choices):
            inner = next((x for x in choices if not _is_bound(x)), None)
        case ir.Op(name="select", args=(_, *choices)):
            inner = next((x for x in choices if not _is_bound(x)), None)
    if inner is None or not depth:
        return value, 0
    root, offset = guess(inner, depth - 1)
    return root, offset + step


def neighbourhood(key: ir.Value) -> tuple[tuple[Hashable, ...], Offsets]:
    """What each of a cell's coordinates is computed from, and the constants that are added."""
    if not isinstance(key, ir.Cell):
        axes = range(ir.table_of(key).axes)
        return tuple((key, axis) for axis in axes), (0,) * len(axes)
    roots, offsets = zip(*map(guess, key.args), strict=True)
    return tuple((x.args[0], x.axis) if isinstance(x, ir.Coordinate) else x for x in roots), offsets


def follows_line(key: ir.Value, row: ir.Input) -> bool:
    """Whether a cell seems to keep in step with a kernel's own along the last axis."""
    if not isinstance(key.type, Table):  # an item of a scratch array
        return False
    roots, offsets = neighbourhood(key)
    return roots[-1:] == ((row, ir.table_of(row).axes - 1),) and abs(offsets[-1]) < 1 << 20


def _is_bound(value: ir.Value, depth: int = 2) -> bool:
    if isinstance(value, ir.Op):
        return depth > 0 and all(_is_bound(arg, depth - 1) for arg in value.args)
    return isinstance(value, ir.Const | ir.Extent | ir.Input | ir.LoadGlobal)


def _clustered(program: ir.Program) -> frozenset[ir.Node]:
    """The cells that seem to lie in one line for all the lanes of a grid's kernel."""
    if not program.table.is_grid:
        return frozenset()
    nodes, last = list(ir.walk(program.body)), program.table.axes - 1
    varying: set[object] = {program.row}
    known = 0
    while known < len(varying):  # a variable may carry a value back round a loop
        known = len(varying)
        for node in nodes:
            is_outer = isinstance(node, ir.Coordinate) and node.axis < last
            place = getattr(node, "variable", None) or getattr(node, "array", None)
            if is_outer and node.args[0] is program.row:
                continue
            if place in varying or not varying.isdisjoint(node.args):
                varying |= {node, place or node}
    cells = (node for node in nodes if isinstance(node, ir.Cell))
    return frozenset(cell for cell in cells if varying.isdisjoint(cell.args[:-1]))
